"""One program for a grid, whose runs depend on their seeds alone."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxrl_bias as jb
from jaxrl_bias.engine import pacing, plan
from jaxrl_bias.engine.runner import program_of
from jaxrl_bias.engine.sweep import Sweep
from jaxrl_bias.experiment.expansion import expand
from jaxrl_bias.experiment.seeds import Seeds
from jaxrl_bias.results import moments

EBQL = {"rule": "ebql", "members": 3}
METRICS = ["bias", "rmse", "return", "optimal_action", "target_bias"]


def experiment(agents, **more):
    return jb.Experiment(
        **{
            "episodes": 40,
            "records": 4,
            "seeds": 4,
            "env": {"name": "meta_chain"},
            "agents": agents,
        }
        | more
    )


@pytest.fixture
def run(tmp_path):
    def run(agents, out="out", **more):
        return jb.run(experiment(agents, **more), out=tmp_path / out, report=False)

    return run


def test_a_mixed_grid_compiles_one_training_program(run, caplog):
    agents = {
        "QL": {"sweep": {"epsilon": np.linspace(0, 1, 50)}},
        "EBQL": {"rule": "ebql", "sweep": {"members": [2, 3]}},
        "TQC": {"rule": "tqc", "members": 2, "atoms": 4, "sweep": {"drop": [0, 0.5, 1]}},
    }
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        dataset = run(agents, env={"name": "chain", "sweep": {"mean": [-1, 1]}}, seeds=20)
    assert dataset.sizes["config"] == 110
    assert sum(message.startswith("Compiling jit(advance)") for message in caplog.messages) == 1


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_program_lowers_for_accelerators(platform):
    deep = {"widths": [8], "replay_capacity": 10}
    agents = {"T": {"rule": "tqc"}, "R": {"type": "rainbow", **deep}}
    continuous = {"T": {"rule": "tqc", "replay_capacity": 10}}
    for env, own in (("chain", agents), ("gymnax/Pendulum-v1", continuous)):
        sweep = Sweep(expand(jb.Experiment(steps=10, env={"name": env}, agents=own)))
        program = program_of(sweep, *sweep.lay_out())
        exported = jax.export.export(program.advance, platforms=[platform])(
            *program.argument_shapes()
        )
        assert exported.platforms == (platform,)
        assert "stablehlo.while" in exported.mlir_module()


@pytest.mark.slow
def test_seed_seven_is_the_same_everywhere(run):
    alone = run({"E": EBQL}, "alone", seeds="7:8")
    crowd = run({"E": EBQL}, "crowd", seeds=1000)
    grid = run(
        {"Q": {}, "E": EBQL | {"sweep": {"epsilon": [0.5, 0.1]}}}, "grid", seeds="5:9", records=8
    )
    agent = jb.agents.Tabular(rule=jb.rules.EBQL(members=3))
    _, trained = jb.train(agent, jb.envs.MetaChain(), jax.random.key(7), episodes=40, records=4)
    for metric in METRICS:
        expected = alone[metric].sel(config=0, seed=7)
        np.testing.assert_allclose(crowd[metric].sel(config=0, seed=7), expected, atol=1e-6)
        np.testing.assert_allclose(trained[metric], expected, atol=1e-6)
    np.testing.assert_allclose(
        grid["rmse"].sel(config=2, seed=7)[1::2], alone["rmse"][0, 0], atol=1e-6
    )
    assert len(np.unique(crowd["rmse"][0, :, -1])) > 990


def test_waves_change_nothing_and_statistics_cover_the_seeds_not_kept(run):
    agents = {"E": EBQL | {"sweep": {"epsilon": [0.1, 0.3, 0.5]}}}
    tight = {"memory_gigabytes": 1e-4, "curves_megabytes": 0.005}
    assert jb.plan(experiment(agents, seeds=23, **tight)).groups[0].waves > 5
    one, many = run(agents, "one", seeds=23), run(agents, "many", seeds=23, **tight)
    assert 0 < many.sizes["seed"] < 23
    xr.testing.assert_allclose(many[METRICS], one[METRICS].sel(seed=many["seed"]), atol=1e-6)
    for metric in METRICS:
        curves = one[metric].astype(float)
        np.testing.assert_allclose(many[f"{metric}_mean"], curves.mean("seed"), atol=1e-6)
        np.testing.assert_allclose(
            many[f"{metric}_sem"], curves.std("seed", ddof=1) / 23**0.5, atol=1e-6
        )
    np.testing.assert_allclose(many["q_mean"], one["q_mean"], atol=1e-6)


@pytest.mark.slow
def test_environments_of_different_lengths_and_many_records_share_a_program(run):
    env = {"sweep": {"name": ["chain", "grid_world"]}}
    dataset = run(
        {"Q": {}}, env=env, episodes=300, records=300, when={"grid_world": {"episodes": 7}}, seeds=1
    )
    assert dataset["rmse_count"].sum("episode").values.tolist() == [300, 7]
    for config, (task, episodes) in enumerate([(jb.envs.Chain(), 300), (jb.envs.GridWorld(), 7)]):
        _, trained = jb.train(
            jb.agents.Tabular(), task, jax.random.key(0), episodes=episodes, records=300
        )
        np.testing.assert_allclose(
            dataset["return"][config, 0, :episodes], trained["return"], atol=1e-5
        )


@pytest.mark.slow
def test_deep_runs_are_those_of_train_and_their_policies_can_be_loaded(tmp_path):
    table = {
        "actor_widths": [8],
        "critic_widths": [8],
        "warmup_steps": 10,
        "batch_size": 4,
        "replay_capacity": 50,
    }
    env = {
        "name": "gymnax/Pendulum-v1",
        "time_limit": 20,
        "discount": 0.5,
        "sweep": {"g": [5.0, 10.0]},
    }
    source = jb.Experiment(
        steps=60, records=2, seeds=2, env=env, agents={"S": table}, keep_parameters=True
    )
    assert len(jb.plan(source).groups) == 1
    dataset = jb.run(source, out=tmp_path, report=False)
    agent, task = (
        jb.agents.SAC(**table),
        jb.envs.make("gymnax/Pendulum-v1", time_limit=20, discount=0.5, g=5.0),
    )
    state, metrics = jb.train(agent, task, jax.random.key(1), steps=60, records=2)
    for name in ("return", "eval_return", "bias", "critic_loss"):
        np.testing.assert_allclose(dataset[name].sel(config=0, seed=1), metrics[name], rtol=1e-3)
    observation = np.array([1.0, 0.0, 0.5])
    loaded = jb.load_policy(tmp_path, seed=1, g=5)
    np.testing.assert_allclose(
        loaded(observation), jb.policy(agent, task, state)(observation), atol=1e-4
    )


def test_a_diverged_run_is_counted_and_left_out_of_the_mean(run):
    class Fragile(jb.rules.QL):
        def evaluate(self, z, k, key):
            return jnp.where(z[0] > 0.25, jnp.nan, z[0])

    dataset = run({"F": {"rule": Fragile}}, env={"name": "chain", "mean": 0.0}, seeds=40).isel(
        config=0, episode=-1
    )
    lost = int(dataset["diverged"].sum())
    assert 0 < lost < 40
    assert (dataset["bias_count"], dataset["diverged_mean"]) == (
        40 - lost,
        pytest.approx(lost / 40),
    )
    assert dataset["bias_mean"] == pytest.approx(np.nanmean(dataset["bias"]), abs=1e-6)


def test_the_summary_and_the_callback(tmp_path):
    records = []
    agents = {"=1+1": {}, "b,\n": {"sweep": {"learners": ["one", "all"]}}}
    source = experiment(agents, env={"name": "chain", "sweep": {"mean": [-1, 0.5]}})
    dataset = jb.run(source, out=tmp_path, report=False, callback=records.append)
    summary = pd.read_csv(tmp_path / "summary.csv")
    assert list(summary) == [
        "agent",
        "env",
        "env.mean",
        "learners",
        "episode",
        "metric",
        "mean",
        "sem",
        "seeds",
    ]
    assert set(summary["agent"]) == {"'=1+1", "b,\n"}
    np.testing.assert_allclose(
        summary.query("metric == 'bias'")["mean"], dataset["bias_mean"].values.ravel()
    )
    assert len(records) == 6 * 4
    last = [r for r in records if r.agent == "=1+1" and r.settings == {"env.mean": 0.5}][-1]
    assert (last.time, last.seeds, last.metrics["bias"]) == (40, 4, dataset["bias_mean"][3, -1])
    xr.testing.assert_equal(jb.load(tmp_path), dataset)


@pytest.mark.parametrize(("offset", "spread"), [(0, 1), (1e4, 1e-2), (-1e30, 1e25)])
def test_statistics_of_ten_million_runs_agree_with_float64(offset, spread):
    values = (offset + spread * np.random.default_rng(0).standard_normal((40, 250_000))).astype(
        np.float32
    )
    total = moments.Moments.empty(())
    for wave in values:
        total = total.merge(
            moments.Moments.from_device(jax.jit(moments.reduce)(wave, np.ones(len(wave), bool)))
        )
    exact = values.astype(np.float64)
    assert total.size == 10**7
    assert abs(total.mean - exact.mean()) < 1e-6 * spread
    assert total.sem() == pytest.approx(exact.std(ddof=1) / 10**3.5, rel=1e-5)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.lists(st.integers(1, 200), min_size=1, max_size=6), st.integers(1, 8), st.integers(11, 3_000)
)
def test_waves_fit_and_cover_each_run_once_however_they_are_resumed(counts, devices, memory):
    demand = plan.Demand(counts, run=plan.Memory(10), block=plan.Memory(1), most_runs=64)
    (shape,) = plan.fit([demand], devices, plan.Memory(memory))
    assert plan.wave_bytes(demand, shape).device <= memory
    whole, left = shape._replace(blocks=shape.blocks * devices), [Seeds.parse(n) for n in counts]
    waves = list(plan.cut(left, whole))
    assert len(waves) == plan.count_waves(demand, shape, devices)
    for wave in waves:
        assert next(plan.cut(left, whole)) == wave
        for configuration, seeds in wave:
            assert not seeds - left[configuration]
            left[configuration] -= seeds
    assert not any(left)


@pytest.mark.slow
def test_groups_too_large_to_share_a_program_get_their_own(run):
    agents = {"A": EBQL | {"members": 50}, "B": EBQL | {"members": 51}}
    assert "2 compiled programs" in str(jb.plan(experiment(agents, memory_gigabytes=2e-4)))
    assert (run(agents, seeds=2, memory_gigabytes=2e-4)["bias_count"] == 2).all()


@pytest.mark.slow
def test_a_trial_times_the_plan():
    assert 0 < jb.plan(experiment({"Q": {}}), trial=True).seconds < np.inf


def test_calls_grow_with_care_and_shrink_at_once():
    def after(asked, done, seconds):
        pace = pacing.Pace()
        pace.adjust(1, 1e-3)
        pace.amount = asked
        pace.adjust(done, seconds)
        return pace.amount

    assert after(asked=10, done=10, seconds=1e-6) == 80
    assert after(asked=1_000, done=1_000, seconds=100) == 10
    assert after(asked=1_000, done=2, seconds=1e-3) == 1_000


@pytest.mark.parametrize(("fixed", "step"), [(1.2, 1e-4), (3, 1e-2), (0.5, 1e-6)])
def test_a_fixed_cost_stays_a_small_share_of_each_call(fixed, step):
    pace = pacing.Pace()
    for _ in range(12):
        pace.adjust(pace.amount, fixed + step * pace.amount)
    assert 4 * fixed < step * pace.amount < 16
