"""Trained policies: acting, values, scores, films; and the live curves."""

from pathlib import Path

import gym_probes
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import probes
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_deep import PROBE, SMALL_ACTOR, SMALL_DQN
from test_evaluation import Preset

import jaxrl_bias as jb
from jaxrl_bias.cli.commands import app
from jaxrl_bias.envs import make
from jaxrl_bias.training.policy import Policy

KEY = jax.random.key(0)


def untrained(agent, env):
    agent = agent.resolve(env.prepare())
    return Policy(agent, env, agent.parameters(agent.init(env.prepare(), KEY)))


@pytest.fixture(scope="module")
def on_the_lake():
    env = make("gymnasium/FrozenLake-v1", is_slippery=False)
    agent = jb.agents.Tabular(epsilon=1.0, learning_rate=1.0)
    return jb.policy(agent, env, jb.train(agent, env, KEY, steps=200_000, records=1)[0])


def test_a_tables_actions_go_straight_into_gymnasium(on_the_lake):
    env = gymnasium.make("FrozenLake-v1", is_slippery=False)
    observation, _ = env.reset()
    for _ in range(6):
        observation, reward, *_ = env.step(on_the_lake(observation))
    assert reward == 1
    assert on_the_lake(np.arange(4)).tolist() == [on_the_lake(state) for state in range(4)]
    assert jax.jit(jax.vmap(on_the_lake))(jnp.arange(4)).shape == (4,)
    np.testing.assert_allclose(
        on_the_lake.values([0, 14]), on_the_lake.env.q_star()[np.array([0, 14])], rtol=1e-5
    )
    assert on_the_lake.values(14, 2) == 1


@pytest.mark.parametrize("observation", [63, -1, 0.5, [3, 16], "left", {"x": 1}, None])
def test_a_state_that_does_not_exist_is_refused(on_the_lake, observation):
    with pytest.raises(jb.UserError, match=r"observation: .*Discrete\(16\)"):
        on_the_lake(observation)


@pytest.mark.slow
def test_continuous_actions_are_in_the_tasks_space_for_one_or_a_batch():
    act, env = (
        untrained(jb.agents.SAC(), make("gymnasium/Pendulum-v1")),
        gymnasium.make("Pendulum-v1"),
    )
    observation, _ = env.reset(seed=0)
    action = act(observation)
    assert env.action_space.contains(action)
    np.testing.assert_allclose(
        act(np.tile(observation, (2, 5, 1))), np.tile(action, (2, 5, 1)), atol=1e-6
    )
    assert act.values(observation) == pytest.approx(act.values(observation, action), abs=1e-6)
    assert act.values(observation) != act.values(observation, [2.0])
    for wrong, message in ((np.zeros(4), r"shape \[3\]"), ([0, np.nan, 0], "not finite")):
        with pytest.raises(jb.UserError, match=message):
            act(wrong)
    with pytest.raises(jb.UserError, match="action: expected one from"):
        act.values(observation, [2.5])


def test_illegal_actions_have_no_value():
    assert np.isnan(untrained(jb.agents.DQN(), PROBE).values(1)).tolist() == [False, True]


def test_a_policy_is_scored_on_its_own_task_and_on_a_changed_one(on_the_lake):
    own = jb.evaluate(on_the_lake)
    assert (own["eval_return"], own["regret"], own["returns"].shape) == (1, 0, (10,))
    slippery = jb.evaluate(on_the_lake, "gymnasium/FrozenLake-v1", episodes=500)
    assert slippery["eval_return"] < 0.2 and slippery["regret"] > 0.3
    with pytest.raises(jb.UserError, match="for 16 states and 4 actions, but this task has 64"):
        jb.evaluate(on_the_lake, "gymnasium/FrozenLake8x8-v1")

    act = untrained(Preset(level=10.0, weights=((0.0,) * 4,)), make(probes.Clock, discount=0.9))
    richer = jb.evaluate(act, make(gym_probes.Clock, pay=2, ending=0, length=4), episodes=1)
    assert (richer["eval_return"], richer["bias"]) == pytest.approx((8, -10), abs=0.005)


class FarAway(probes.Clock):
    """Pays which step this is, and shows it as a small change in a large number."""

    def reset_env(self, key, params):
        return jnp.array([500.0]), super().reset_env(key, params)[1]

    def step_env(self, key, state, action, params):
        _, state, *_ = super().step_env(key, state, action, params)
        return jnp.array([500 + state.time / 8]), state, 100.0 * state.time, state.time == 3, {}


@pytest.mark.slow
def test_trained_statistics_and_the_tasks_own_units_reach_evaluation_and_policies(tmp_path):
    # The values are 100 + 200 / 2 + 300 / 4, 200 + 300 / 2, and 300.
    agent = SMALL_DQN | {"normalize_observations": True, "reward_scale": 0.01}
    source = jb.Experiment(
        steps=2_000, seeds=1, records=1, keep_parameters=True, agents={"A": agent},
        env=make(FarAway, discount=0.5),
    )  # fmt: skip
    dataset = jb.run(source, out=tmp_path, report=False)
    assert dataset["rmse"].item() < 5 and dataset["value"].item() == pytest.approx(308, abs=5)
    values = jb.load_policy(tmp_path).values([[500], [500.125], [500.25]])
    np.testing.assert_allclose(values.max(1), [275, 350, 300], atol=8)


@pytest.mark.slow
def test_sacs_entropy_is_in_the_tasks_units_too():
    # Q = 2 + (α / scale) H (γ + γ² + ...), where H is log 2 at best.
    agent = jb.agents.SAC(
        temperature=10.0, reward_scale=5.0, normalize_observations=True, **SMALL_ACTOR
    )
    _, metrics = jb.train(agent, make(probes.Constant, discount=0.5), KEY, steps=1_500, records=2)
    assert metrics["value"][-1] == pytest.approx(2 + 2 * 0.68, abs=0.1)
    assert abs(metrics["bias"][-1]) < 0.1 and metrics["temperature"][-1] == pytest.approx(10)


def play(env, *options, agent=None):
    source = jb.Experiment(
        steps=500, seeds="3:4", env=env, keep_parameters=True, evaluation={"episodes": 0},
        agents={"A": agent or {}},
    )  # fmt: skip
    jb.run(source, out="out", report=False)
    app(["play", "out", *options], standalone_mode=False)
    return Image.open("out/play.gif")


def test_play_films_the_greedy_episode(write):
    with play({"name": gym_probes.Corridor, "size": 2}, agent={"learning_rate": 1}) as gif:
        places = [
            gif.seek(i) or np.asarray(gif.convert("L"))[0].argmax() for i in range(gif.n_frames)
        ]
    assert places in ([2, 1, 0], [2, 3, 4])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "options"),
    [
        ("gymnasium/FrozenLake-v1", ()),
        ("gymnax/Breakout-MinAtar", ()),
        ("gymnax/Catch-bsuite", ()),
        ("gymnax/CartPole-v1", ("--on", "gymnasium/CartPole-v1")),
        pytest.param("envpool/CartPole-v1", (), marks=pytest.mark.envpool),
    ],
)
def test_play_films_each_kind_of_task(write, env, options):
    with play(env, "--steps", "8", *options) as gif:
        assert gif.n_frames > 1 and min(gif.size) > 100


def test_play_says_where_it_cannot(write):
    with pytest.raises(jb.UserError, match="cannot be rendered"):
        play("chain")


def test_live_curves_and_each_seeds_values(write):
    def curves():
        runs = sorted(Path("out/tensorboard").iterdir())
        return [
            [(e.step, e.value) for e in EventAccumulator(str(run)).Reload().Scalars("bias")]
            for run in runs
        ]

    agents = {"../QL": {}, "X": {"sweep": {"epsilon": [0.5]}}}
    source, seen = jb.Experiment(steps=90, records=3, seeds="4:7", env="chain", agents=agents), []
    options = {"out": "out", "report": False, "tensorboard": True}
    dataset = jb.run(source, callback=lambda record: seen.append((record, curves())), **options)
    record, live = seen[-1]
    assert record.by_seed["bias"].to_dict() == dict(
        zip((4, 5, 6), dataset["bias"].values[1, :, -1], strict=True)
    )
    expected = [np.c_[[30, 60, 90], means] for means in dataset["bias_mean"].values]
    np.testing.assert_allclose(live, expected, rtol=1e-6)
    jb.run(source, **options)  # which trains nothing
    np.testing.assert_allclose(curves(), expected, rtol=1e-6)
    jb.run(source, steps=30, out="out", report=False)
    assert not Path("out/tensorboard").exists()
