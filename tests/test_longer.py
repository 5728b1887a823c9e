"""A longer run goes on from a finished one, and equals the run that was that long at once."""

import logging
import os
import shutil
import signal
from pathlib import Path

import jax
import numpy as np
import pytest
import xarray as xr

import jaxrl_bias as jb
from jaxrl_bias.engine import states

TABLES = {"env": "meta_chain", "seeds": 3, "agents": {"EBQL": {"members": 3}, "Sarsa": {}}}
SMALL = {"widths": [8], "batch_size": 4, "warmup_steps": 10}


@pytest.fixture
def run(write, caplog):
    """The dataset, and the steps or episodes that were trained for it."""
    caplog.set_level(logging.INFO, "jaxrl_bias")

    def run(document, out="out", **changes):
        totals = [0]
        dataset = jb.run(
            jb.Experiment(**document | changes),
            out=out,
            report=False,
            progress=lambda progress: totals.append(progress.total),
        )
        return dataset, totals[-1]

    return run


def assert_same(a, b):
    xr.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["steps", "episodes"])
def test_at_the_defaults_twice_and_then_six_times_as_long(run, caplog, unit):
    first, _ = run(TABLES, **{unit: 150})
    assert run(TABLES, **{unit: 300})[1] == 6 * 150
    longest, trained = run(TABLES, **{unit: 900})
    assert trained == 6 * 600
    assert f"3 runs of EBQL on meta_chain go on from {unit[:-1]} 300" in caplog.text
    assert_same(longest, run(TABLES, "fresh", **{unit: 900})[0])
    xr.testing.assert_equal(jb.load("out/replaced/1"), first)


@pytest.mark.slow
def test_returns_that_are_held_over_records_and_a_regret_that_is_seldom_measured(run):
    # Episodes outlast many records, and 36 states make regret costly.
    slow = {"env": {"name": "grid_world", "size": 6, "time_limit": 70}, "agents": {"QL": {}}}
    run(slow, steps=200)
    longer, trained = run(slow, steps=1000)
    assert trained == 5 * 800
    assert (longer["regret_count"] > 0).sum() == 20
    assert_same(longer, run(slow, "fresh", steps=1000)[0])


@pytest.mark.slow
def test_steps_after_the_last_record_count_in_the_next(run):
    run(TABLES, steps=50, records=[10, 20])
    longer, trained = run(TABLES, steps=70, records=[20, 60])
    assert trained == 6 * 20
    assert_same(longer, run(TABLES, "fresh", steps=70, records=[20, 60])[0])


@pytest.mark.slow
def test_new_seeds_and_agents_start_while_the_others_go_on(run):
    run(TABLES, episodes=20, records=2)
    grown = {"episodes": 60, "records": 3, "seeds": 5, "agents": TABLES["agents"] | {"DQL": {}}}
    longer, trained = run(TABLES, memory_gigabytes=2e-4, **grown)
    assert trained == 6 * 40 + 9 * 60
    assert_same(longer, run(TABLES, "fresh", **grown)[0])


@pytest.mark.slow
def test_a_short_replay_grows_and_then_wraps_as_if_it_had_been_whole(run, monkeypatch):
    monkeypatch.setattr(states, "PIECE_BYTES", 200)
    rainbow = SMALL | {"replay_capacity": 1100, "categories": 5}
    document = {
        "env": {"name": "gymnax/CartPole-v1", "time_limit": 12, "discount": 0.5},
        "seeds": 2,
        "evaluation": {"pairs": 10, "continuations": 0},
        "agents": {"Rainbow": rainbow},
    }
    run(document, steps=300, records=4)
    longer, trained = run(document, steps=1200, records=8)
    assert trained == 2 * 900

    agent = jb.agents.Rainbow(**rainbow)  # `train` always holds the whole replay
    env = jb.envs.make(**document["env"])
    options = {"steps": 1200, "records": 8, "evaluation": document["evaluation"]}
    _, expected = jb.train(agent, env, jax.random.key(1), **options)
    for name in ("return", "loss", "bias", "eval_return"):
        np.testing.assert_allclose(longer[name][0, 1], expected[name], rtol=2e-3, atol=1e-4)


@pytest.mark.slow
def test_a_longer_run_that_is_stopped_resumes_and_leaves_the_shorter_in_place(run):
    first, _ = run(TABLES, episodes=100)
    with pytest.raises(KeyboardInterrupt):
        jb.run(
            jb.Experiment(**TABLES, episodes=200),
            out="out",
            progress=lambda _: os.kill(os.getpid(), signal.SIGTERM),
        )
    xr.testing.assert_equal(jb.load("out"), first)
    assert not jb.load("out/checkpoint").attrs["complete"]
    longer, trained = run(TABLES, episodes=200)
    assert trained < 6 * 100
    assert_same(longer, run(TABLES, "fresh", episodes=200)[0])
    assert not Path("out/checkpoint").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "then", "reason"),
    [
        ({"state_megabytes": 0.01}, {"episodes": 400}, "the final states were not kept"),
        ({}, {"episodes": 300}, "not at the times that this run needs"),
        ({}, {"episodes": 100}, "the run is shorter"),
    ],
)
def test_where_it_cannot_go_on_it_says_so_before_training(run, caplog, first, then, reason):
    document = TABLES | {"agents": {"EBQL": {"members": 3}}}
    run(document, episodes=200, **first)
    assert run(document, **then)[1] == 3 * then["episodes"]
    *_, warned, compiling, _ = (record.message for record in caplog.records)
    assert warned.startswith("Training EBQL on meta_chain from the start") and reason in warned
    assert compiling == "Compiling"


@pytest.mark.slow
def test_truly_ppo_goes_on(run):
    document = {
        "env": "gymnax/Pendulum-v1",
        "seeds": 1,
        "evaluation": {"episodes": 0},
        "agents": {"TrulyPPO": {"rollout_steps": 8, "minibatches": 1, "epochs": 1}},
    }
    run(document, steps=20)
    assert run(document, steps=40)[1] == 20


@pytest.mark.slow
def test_the_plan_says_which_states_are_kept_and_the_folder_holds_that_much(run):
    document = TABLES | {"episodes": 5, "seeds": 1, "state_megabytes": 0.005}
    plan = jb.plan(jb.Experiment(**document))
    assert [group.keeps_states for group in plan.groups] == [False, True]
    assert "of at most 5 kB (state_megabytes)" in str(plan) and "not kept" in str(plan)
    run(document)
    size = sum(file.stat().st_size for file in Path("out/states").iterdir())
    assert size == pytest.approx(plan.groups[1].final_bytes, abs=1_000)  # the header


@pytest.mark.slow
def test_states_may_be_deleted_or_cut_short(run):
    run(TABLES, episodes=10)
    shutil.copytree("out", "cut")
    shutil.rmtree("out/states")
    for file, size in zip(Path("cut/states").iterdir(), (10, 5_000), strict=True):
        os.truncate(file, size)
    assert [run(TABLES, out, episodes=20)[1] for out in ("out", "cut")] == [6 * 20] * 2


@pytest.mark.parametrize("records", [25, 70])
def test_twice_as_long_goes_on_whatever_the_number_of_records(run, records):
    costly = {"env": {"name": "grid_world", "size": 6}, "agents": {"QL": {}}, "records": records}
    run(costly, steps=333)
    longer, trained = run(costly, steps=666)
    assert trained == 5 * 333
    assert_same(longer, run(costly, "fresh", steps=666)[0])


@pytest.mark.slow
def test_states_go_with_the_runs_that_they_belong_to(run):
    for seeds in ("0:3", "1:4", "2:5"):
        run(TABLES, episodes=5, seeds=seeds)
        assert len(list(Path("out/states").iterdir())) == 2
    run(TABLES, episodes=5, seeds="2:5", state_megabytes=0)
    assert not Path("out/states").exists()
