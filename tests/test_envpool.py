import builtins
import os
import signal

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_bias as jb
from jaxrl_bias.engine.pacing import Interrupted
from jaxrl_bias.envs import envpool_tasks
from jaxrl_bias.simulators import pools
from jaxrl_bias.simulators.envpool_pool import library
from jaxrl_bias.training import loop
from jaxrl_bias.training.task import Task

SMALL = {"actor_widths": [8], "critic_widths": [8], "batch_size": 4, "replay_capacity": 200}


def played(agent, env, seeds, steps):
    """The runs after some steps of random actions."""
    task = Task(agent=agent.resolve(env), env=env)
    with pools.released_after():
        play = jax.vmap(
            lambda seed: loop.advance(task, loop.start(task, jax.random.key(seed)), steps)
        )
        return task.agent, jax.device_get(jax.jit(play)(jnp.array(seeds)))


@pytest.mark.slow
@pytest.mark.envpool
def test_no_stored_transition_joins_two_episodes_and_seeds_stand_alone():
    env, agent = jb.envs.make("envpool/InvertedPendulum-v4", time_limit=6), jb.agents.TD3(**SMALL)
    agent, runs = played(agent, env, [0, 1, 7], 150)
    rows = jax.tree.map(lambda x: jnp.array(x[2]), runs.agent.rows)
    np.testing.assert_array_equal(played(agent, env, [7], 150)[1].agent.rows.frames[0], rows.frames)
    assert (runs.agent.rows.frames[0] != runs.agent.rows.frames[1])[:150].all()

    batch = agent.replay(env).batch(rows, jnp.arange(149), 1.0)
    goes_on = np.asarray(batch.discount > 0)
    assert (batch.reward == 1).all()  # envpool's reset row would pay 0
    assert (~goes_on).sum() > 3 and (rows.endings == 2).sum() > 3
    # Positions follow from velocities over the 0.04 s of a step. Across a reset they would jump.
    before, after = batch.observation[goes_on], batch.next_observation[goes_on]
    np.testing.assert_allclose(
        after[:, :2] - before[:, :2], 0.02 * (before + after)[:, 2:], atol=2e-3
    )
    starts = np.asarray(rows.frames[:150][rows.ages[:150] == 0])
    assert abs(starts).max() <= 0.01 and len(np.unique(starts[:, 0])) == len(starts)


@pytest.mark.slow
@pytest.mark.envpool
def test_atari_follows_the_protocol_and_replay_rebuilds_its_stacks():
    env = jb.envs.make("envpool/SpaceInvaders-v5")
    replay = jb.agents.DQN(replay_capacity=1_000).resolve(env).replay(env)

    def step(carry, t):
        state, observation, age, rows = carry
        state, outcome = env.receive(env.send(state, t // 8 % 6, None))
        transition = jb.agents.base.Transition(
            observation,
            0,
            outcome.reward,
            outcome.observation,
            outcome.terminated,
            outcome.over,
            age,
            True,
        )
        restarted = env.restart(state, outcome.observation, outcome.over, None)
        return (*restarted, jnp.where(outcome.over, 0, age + 1), replay.add(rows, transition, t)), (
            observation,
            outcome,
        )

    with pools.released_after():
        first = (*env.reset(jax.random.key(0)), 0, replay.init())
        (*_, rows), (seen, outcomes) = jax.block_until_ready(
            jax.lax.scan(step, first, jnp.arange(1_000))
        )
    end = int(outcomes.over.argmax())
    assert outcomes.terminated[: end + 1].sum() == 3  # lives, in one game
    assert outcomes.reward.max() == 1 and outcomes.score.max() >= 10
    np.testing.assert_array_equal(replay.batch(rows, jnp.arange(999), 1.0).observation, seen[:999])


@pytest.mark.slow
@pytest.mark.envpool
def test_pong_trains_end_to_end(tmp_path):
    agent = {
        "rule": "ebql",
        "members": 2,
        "widths": [32],
        "batch_size": 8,
        "warmup_steps": 100,
        "replay_capacity": 250,
    }
    experiment = jb.Experiment(
        steps=300, seeds=1, records=2,
        env={"name": "envpool/Pong-v5", "discount": 0.8, "time_limit": 140},
        evaluation={"episodes": 1, "every": 2, "pairs": 20}, agents={"EBQL": agent},
    )  # fmt: skip
    last = jb.run(experiment, out=tmp_path, report=False).isel(config=0, seed=0, step=-1)
    assert -4 <= last["return"] < 0 and last["eval_return"] < 0
    assert last["loss"] > 0 and np.isfinite(last["bias"])
    assert not pools.POOLS


@pytest.mark.slow
@pytest.mark.envpool
def test_a_resumed_run_restarts_its_episode_and_says_so(tmp_path):
    experiment = jb.Experiment(
        steps=120, seeds=2, records=4, env={"name": "envpool/Hopper-v4", "time_limit": 10},
        evaluation={"episodes": 0}, agents={"SAC": SMALL | {"warmup_steps": 20}},
    )  # fmt: skip
    stopped = []

    def stop(record):
        if not stopped:
            stopped.append(record)
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(Interrupted):
        jb.run(experiment, out=tmp_path, report=False, callback=stop)
    dataset = jb.run(experiment, out=tmp_path, report=False)
    assert dataset["restarts"].item() == 2
    assert dataset["return_mean"][0, 0] == stopped[0].metrics["return"]
    assert (dataset["return_count"] == 2).all()


@pytest.mark.slow
@pytest.mark.envpool
@pytest.mark.parametrize(
    ("task", "is_timed"),
    [
        ("Acrobot-v1", False), ("AlohaHandOver-v1", True), ("CheetahRun-v1", False),
        ("FetchReachDense-v4", False), ("FrozenLake-v1", False), ("LunarLander-v3", False),
        ("MetaWorld/Reach-v3", False), ("MiniGrid-Empty-5x5-v0", True), ("Roundabout-v0", True),
        ("Snake-v1", True), ("Swimmer-v4", False), ("myoElbowPose1D6MRandom-v0", False),
    ],
)  # fmt: skip
def test_each_family_trains_with_its_own_observations_rewards_and_endings(task, is_timed):
    env = jb.envs.make(f"envpool/{task}")
    small = {"warmup_steps": 10, "batch_size": 4, "replay_capacity": 50}
    agent = jb.agents.SAC(**SMALL | small) if env.spaces.continuous else jb.agents.DQN(**small)
    agent, runs = played(agent, env, [0], 31)
    rows = jax.tree.map(lambda x: x[0], runs.agent.rows)
    assert env.finite_horizon == is_timed and runs.diagnostics.popitem()[1].terms == 21

    key = jax.random.split(jax.random.fold_in(jax.random.key(0), loop.INITIALISING))[1]
    seed = int(jax.random.randint(key, (), 0, 2**31 - 1))
    theirs = library().make(task, env_type="gymnasium", num_envs=1, seed=[seed])
    observation, _ = theirs.reset()
    for t in range(30):
        own = jax.tree.map(lambda x: x[0], observation)
        if env.spaces.observations != "index":
            own = gymnasium.spaces.flatten(theirs.observation_space, own)
        np.testing.assert_allclose(rows.frames[t], own, rtol=1e-3, atol=1e-4)
        action = np.asarray(env.native_action(rows.actions[t]))[None]
        observation, reward, terminated, truncated, _ = theirs.step(action)
        assert rows.rewards[t] == pytest.approx(reward[0], rel=1e-3, abs=1e-4)
        assert rows.endings[t] == (terminated | truncated)[0]
        if rows.endings[t]:
            observation, _ = theirs.reset()


@pytest.mark.envpool
@pytest.mark.parametrize(
    ("task", "options", "reason"),
    [
        ("CarRacing-v3", {}, "are images"),
        ("gfootball/11_vs_11_competition-v1", {}, "are images"),
        ("D1Basic-v1", {}, "are images"),
        ("BigfishEasy-v0", {}, "are images|Qt"),
        ("BinPack-v2", {}, "a Box of int32"),
        ("Go9x9-v1", {}, "several players"),
        ("MiniGrid-Empty-5x5-v0", {"finite_horizon": False}, "depends on its time limit"),
    ],
)
def test_the_other_families_are_refused_with_their_reason(task, options, reason):
    with pytest.raises(jb.UserError, match=reason):
        jb.envs.make(f"envpool/{task}", **options).check()


@pytest.mark.envpool
def test_without_no_ops_every_game_begins_alike():
    def firsts(**options):
        env = jb.envs.make("envpool/SpaceInvaders-v5", **options)
        with pools.released_after():
            return np.asarray(jax.vmap(env.reset)(jax.random.split(jax.random.key(0), 4))[1])

    assert len(np.unique(firsts(noop_max=0), axis=0)) == 1 < len(np.unique(firsts(), axis=0))


@pytest.mark.parametrize(
    ("error", "mend"),
    [
        (ModuleNotFoundError(name="envpool"), "make setup-envpool"),
        (ImportError("libEGL.so.1"), "apt-get install libegl1 libopengl0"),
    ],
)
def test_a_missing_library_comes_with_the_command_that_mends_it(monkeypatch, error, mend):
    real = builtins.__import__

    def failing(name, *arguments):
        if name == "envpool":
            raise error
        return real(name, *arguments)

    monkeypatch.setattr(builtins, "__import__", failing)
    with pytest.raises(jb.UserError, match=mend):
        envpool_tasks.envpool_class("Hopper-v4")
