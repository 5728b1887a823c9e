"""A gymnax task does here what its own `step` and `reset` do."""

import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import probes
import pytest
from gymnax.environments import spaces
from gymnax.wrappers.purerl import GymnaxWrapper, LogWrapper, StickyActionWrapper
from test_evaluation import Preset, readings

import jaxrl_bias as jb
from jaxrl_bias.core.randomness import branch
from jaxrl_bias.envs import make
from jaxrl_bias.envs.gymnax_tasks import Wrapped
from jaxrl_bias.training.task import Task

KEY = jax.random.key(0)


class Tenfold(GymnaxWrapper):
    """Of rewards and observations. Like most wrappers, it leaves `info` as it is."""

    def reset(self, key, params=None):
        observation, state = self._env.reset(key, params)
        return 10 * observation, state

    def step(self, key, state, action, params=None):
        observation, state, reward, *rest = self._env.step(key, state, action, params)
        return 10 * observation, state, 10 * reward, *rest


class PaysTheChoice(probes.Fleeting):
    def step_env(self, key, state, action, params):
        return jnp.zeros(1), state.replace(time=state.time + 1), 1.0 * action, False, {}


def played(env, steps):
    """A run after some steps, and its transitions."""
    agent = Preset(replay_capacity=steps + 1, warmup_steps=10**6).resolve(env)
    task = Task(agent=agent, env=env)
    run = jax.jit(lambda: task.advance(task.start(KEY), steps))()
    return run, agent.replay(env).batch(run.agent.rows, jnp.arange(steps - 1), 1.0)


def test_a_wrappers_rewards_and_observations_are_learnt_from_and_evaluated():
    env = make(Tenfold(probes.Clock()), discount=0.9, time_limit=3)
    _, batch = played(env, 5)
    assert batch.reward.tolist() == [10] * 4 and batch.discount.all()
    np.testing.assert_array_equal(batch.next_observation, 10 * np.eye(4)[[1, 2, 3, 1]])
    # Q^π is 100, and the errors up to the limit are 30, −10 and −10.
    metrics = readings(Preset(level=100.0, weights=((3.0, -1.0, -1.0, 7.0),)), env, 1)
    found = [metrics[name][0] for name in ("eval_return", "bias", "rmse")]
    assert found == pytest.approx([30, 10 / 3, (1_100 / 3) ** 0.5], abs=0.02)


def test_sticky_actions_stick():
    _, batch = played(make(StickyActionWrapper(PaysTheChoice(), 0.5)), 2_000)
    assert (batch.reward != batch.action).mean() == pytest.approx(0.25, abs=0.03)


@pytest.mark.slow
def test_a_wrapper_keeps_its_memory_through_the_time_limit():
    run, _ = played(make(LogWrapper(probes.Clock()), time_limit=3), 7)
    assert run.episode.env.task.returned_episode_returns == 3


@pytest.mark.slow
def test_its_own_truncation_is_bootstrapped_through():
    class Early(probes.Clock):
        def is_truncated(self, state, params):
            return state.time >= 2

    env = make(Early, discount=0.9, time_limit=50)
    run, batch = played(env, 6)
    assert run.episodes == 3 and batch.discount.all()
    np.testing.assert_array_equal(batch.next_observation, np.eye(4)[[1, 2, 1, 2, 1]])
    metrics = readings(Preset(level=10.0, weights=((3.0, -1.0, 50.0, 50.0),)), env, 1)
    assert (metrics["bias"][0], metrics["rmse"][0]) == pytest.approx((1, 5**0.5), abs=2e-3)


@pytest.mark.slow
def test_a_wrapper_that_cuts_episodes_short_leaves_the_bias_missing():
    class Capped(GymnaxWrapper):
        def step(self, key, state, action, params=None):
            return self._env.step(key, state, action, params.replace(max_steps_in_episode=2))

    metrics = readings(Preset(), make(Capped(probes.Clock()), discount=0.5), 1)
    assert np.isnan(metrics["bias"]) and metrics["eval_return"] == 2


@pytest.mark.slow
def test_a_horizon_that_the_agent_sees_is_a_real_end():
    env = make("gymnax/DiscountingChain-bsuite", time_limit=10)
    _, batch = played(env, 12)
    assert batch.discount.tolist() == [1] * 9 + [0, 1]
    np.testing.assert_allclose(batch.observation[:10, 1], np.arange(10) / 10)


@pytest.mark.slow
def test_a_constructors_arguments_are_settings(tmp_path):
    sea = make("gymnax/DeepSea-bsuite", size=3)
    assert (sea.time_limit, sea.replace(size=20).time_limit) == (3, 20)
    assert sea.replace(time_limit=9).replace(size=4).time_limit == 9
    source = jb.Experiment(
        steps=12, seeds=1, records=1, evaluation={"episodes": 0}, keep_parameters=True,
        env={"name": "gymnax/DeepSea-bsuite", "sweep": {"size": [2, 5]}}, agents={"DQN": {}},
    )  # fmt: skip
    jb.run(source, out=tmp_path, report=False)
    assert jb.load_policy(tmp_path, size=5).values(np.zeros((7, 5, 5))).shape == (7, 2)


@pytest.mark.slow
def test_a_table_learns_gymnaxs_lake():
    env = make("gymnax/FrozenLake-misc", desc=["SFF", "FHG"], is_slippery=False)
    agent = jb.agents.Tabular(epsilon=1.0, learning_rate=1.0)
    _, metrics = jb.train(agent, env, KEY, steps=2_000, records=1)
    assert metrics["eval_return"] == 1 and metrics["rmse"] < 1e-5
    assert metrics["value"] == pytest.approx(0.99, abs=1e-3)  # of 0.9801, 0.99 and 1


def test_nested_observations_are_flattened_as_gymnasium_does():
    seen = {"z": (2, np.ones((2, 2))), "a": np.array([0.5])}

    class Nested(probes.Constant):
        def reset_env(self, key, params):
            return jax.tree.map(jnp.asarray, seen), ()

        def step_env(self, key, state, action, params):
            return *self.reset_env(key, params), 1.0, False, {}

        def observation_space(self, params):
            pair = spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (2, 2))])
            return spaces.Dict({"z": pair, "a": spaces.Box(0, 1, (1,))})

    space = spaces.gymnax_space_to_gym_space(Nested().observation_space(None))
    np.testing.assert_array_equal(make(Nested).reset(KEY)[1], gymnasium.spaces.flatten(space, seen))


@pytest.mark.slow
@pytest.mark.parametrize("name", gymnax.registered_envs)
def test_every_registered_task_trains_with_its_own_rewards_and_endings(name, monkeypatch):
    digits = np.zeros((3, 2, 2), np.uint8), np.arange(3)
    monkeypatch.setattr("gymnax.utils.load_mnist.load_mnist", lambda: (digits, digits))
    if name == "SimpleBandit-bsuite":
        with pytest.raises(jb.UserError, match="nothing to learn"):
            make(f"gymnax/{name}")
        return
    options = {"sticky_actions": 0.0} if "MinAtar" in name else {}
    env = make(f"gymnax/{name}", time_limit=25, **options)
    task, params, step_env = env.made.task, env.made.params, env.made.task.step_env
    params = params.replace(max_steps_in_episode=type(params.max_steps_in_episode)(25))

    def both(state, key):
        action = env.spaces.blank_action() + jax.random.randint(key, (), 0, 2)
        following, outcome = env.send(state, action, key)
        if isinstance(env, Wrapped):
            theirs = task.step(key, state.task, env.native_action(action), params)
        else:  # `step` hands on a key of its own making, so its `step_env` is given ours
            own, ours = (state[0], branch(key, 2)[1]) if options else (state, key)
            with monkeypatch.context() as patch:
                patch.setattr(task, "step_env", lambda _, *rest: step_env(ours, *rest))
                theirs = type(task).step.__wrapped__(
                    task, key, own, env.native_action(action), params
                )
        _, _, reward, terminated, truncated, _ = theirs
        ends = terminated | (truncated & env.finite_horizon)
        following, _ = env.restart(following, outcome.observation, terminated | truncated, key)
        return following, ((outcome.reward, outcome.terminated), (jnp.ravel(reward)[0], ends))

    play = jax.jit(lambda: jax.lax.scan(both, env.reset(KEY)[0], jax.random.split(KEY, 60))[1])
    np.testing.assert_allclose(*map(np.array, play()), atol=1e-5)
    small = {"warmup_steps": 2, "batch_size": 2, "replay_capacity": 9}
    actor = jb.agents.SAC(actor_widths=(), critic_widths=(), **small)
    agent = actor if env.spaces.continuous else jb.agents.DQN(widths=(), **small)
    _, metrics = jb.train(agent, env, KEY, steps=25, records=1, evaluation={"episodes": 0})
    assert np.isfinite(metrics["return"]) and not metrics["diverged"]
