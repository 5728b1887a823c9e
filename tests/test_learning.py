"""Agents trained to known levels. Minutes each: `make test-learning`."""

import numpy as np
import pytest

import jaxrl_bias as jb

pytestmark = pytest.mark.learning


def run(tmp_path, source=None, **document):
    return jb.run(source or jb.Experiment(**document), out=tmp_path, report=False)


def by_agent(values):
    figures = dict(zip(values["agent"].values.tolist(), values.values.tolist(), strict=True))
    print(figures)
    return figures


def test_every_discrete_agent_balances_the_pole(tmp_path):
    best = run(tmp_path, "cartpole")["eval_return"].max("step").mean("seed")
    assert min(by_agent(best).values()) >= 450


def test_every_continuous_agent_swings_the_pendulum_up(tmp_path):
    last = run(tmp_path, "pendulum")["eval_return_mean"].isel(step=-1)
    assert min(by_agent(last).values()) >= -200


def test_dqn_overestimates_more_than_ddqn_and_ebql(tmp_path):
    dataset = run(
        tmp_path,
        steps=5_000,
        seeds=32,
        records=1,
        env={"name": "grid_world"},
        defaults={
            "type": "dqn",
            "widths": [32, 32],
            "learning_rate": 1e-2,
            "batch_size": 32,
            "warmup_steps": 500,
            "target_period": 100,
            "epsilon": 1.0,
        },
        agents={"DQN": {}, "DDQN": {"double": True}, "EBQL": {"rule": "ebql"}},
    )
    bias = dataset["bias"].isel(step=-1)
    by_agent(bias.mean("seed"))
    gaps = bias.values[0] - bias.values[1:]
    print(gaps.mean(1), gaps.std(1, ddof=1) / np.sqrt(32))
    assert (gaps.mean(1) > 3).all()


def test_dqn_reaches_the_published_score_on_minatar_breakout(tmp_path):
    dataset = run(
        tmp_path,
        steps=1e6,
        seeds=2,
        records=10,
        env={"name": "gymnax/Breakout-MinAtar"},
        agents={"DQN": {}},
    )
    print(dataset["return"].values)
    assert 7.5 <= dataset["return_mean"].values[0, -1] <= 9  # Young and Tian's figure shows 8.0


@pytest.mark.envpool
@pytest.mark.parametrize(
    ("agent", "steps"), [({"rule": "tqc"}, 20_000), ({"type": "truly_ppo"}, 100_000)]
)
def test_the_inverted_pendulum_is_held_up(tmp_path, agent, steps):
    dataset = run(
        tmp_path,
        steps=steps,
        seeds=2,
        records=10,
        env={"name": "envpool/InvertedPendulum-v4"},
        agents={"A": agent},
    )
    print(dataset["eval_return"].values)
    assert (dataset["eval_return"].max("step") > 900).all()


@pytest.mark.parametrize(("agent", "steps"), [("DroQ", 6_000), ("CrossQ", 15_000)])
def test_the_later_baselines_swing_the_pendulum_up(tmp_path, agent, steps):
    dataset = run(
        tmp_path, steps=steps, seeds=4, records=6, env="gymnax/Pendulum-v1",
        evaluation={"episodes": 20}, agents={agent: {}},
    )  # fmt: skip
    print(dataset["eval_return"].values, dataset["bias"].values[..., -1])
    assert dataset["eval_return_mean"].values[0, -1] >= -200


@pytest.mark.envpool
def test_sac_balances_dm_controls_pole(tmp_path):
    dataset = run(
        tmp_path,
        steps=40_000,
        seeds=2,
        records=8,
        env="envpool/CartpoleBalance-v1",
        agents={"SAC": {}},
    )
    print(dataset["eval_return"].values)
    assert dataset["eval_return_mean"].values[0, -1] > 900
