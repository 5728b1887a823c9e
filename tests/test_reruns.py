"""A rerun computes only what is new, and never destroys anything."""

import errno
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import jaxrl_bias as jb
from jaxrl_bias.engine.sweep import Sweep
from jaxrl_bias.experiment.expansion import expand
from jaxrl_bias.results.directory import Directory

FILE = """
episodes = 20
records = 2
seeds = 4
env.name = "chain"
agents.Q.sweep.epsilon = [0.1, 0.2]
"""
OUT = Path("results/e")


def run(**options):
    """The dataset, and how many runs were trained for it."""
    work = [0]
    dataset = jb.run("e.toml", report=False, progress=lambda p: work.append(p.total), **options)
    return dataset, work[-1] // 20


def assert_same(a, b):
    xr.testing.assert_allclose(a, b, atol=1e-6)


def identity(experiment):
    with experiment.reading_code():
        return Sweep(expand(experiment)).digest


@pytest.mark.slow
def test_only_what_is_new_is_computed(write):
    write("e.toml", FILE)
    assert [run()[1], run()[1], run(seeds=8)[1]] == [8, 0, 8]
    write("e.toml", FILE.replace("0.1,", "0.1, 0.5,") + 'agents.D.rule = "dql"')
    grown, trained = run(seeds=8)
    assert trained == 16
    assert_same(grown, run(seeds=8, out="fresh")[0])
    assert not (OUT / "replaced").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "trained"),
    [({"seeds": 2}, 4), ({"set": {"agents.Q.epsilon": 0.2}}, 0), ({"set": {"env.std": 2}}, 8)],
)
def test_results_that_would_be_lost_are_moved_aside(write, caplog, change, trained):
    write("e.toml", FILE)
    first, _ = run()
    mine = write(OUT / "notes.txt", "mine")
    assert run(**change)[1] == trained
    xr.testing.assert_equal(jb.load(OUT / "replaced/1"), first)
    assert str(OUT / "replaced/1") in caplog.text
    assert mine.read_text() == "mine"


def test_overwrite_neither_reuses_nor_keeps(write):
    write("e.toml", FILE)
    run()
    assert run(overwrite=True)[1] == 8
    assert not (OUT / "replaced").exists()


def test_a_strangers_files_are_not_overwritten(write):
    write("e.toml", FILE)
    write(OUT / "results.nc", "not ours")
    run()
    assert (OUT / "replaced/1/results.nc").read_text() == "not ours"


USERS_CODE = """
import jaxrl_bias as jb
from helper import SCALE

class Scaled(jb.rules.QL):
    shift: float = 0.0

    def evaluate(self, z, k, key):
        return SCALE * z[0] + self.shift

class Line(jb.envs.Finite):
    prize: float = 1.0

    def tables(self):
        return jb.envs.make_tables(next_state=[[1], [0]], reward=self.prize, terminated=[0, 1])

def visits(agent, env, state):
    return state.visits.sum()
"""


def test_the_users_own_code_runs_sweeps_and_decides_reuse(write):
    write("lab/mine.py", USERS_CODE)
    write("lab/helper.py", "SCALE = 1.0")
    text = """
        episodes = 20
        seeds = 1
        records = 1
        metrics.visits = "mine:visits"
        env = { name = "mine:Line", prize = 2, discount = 0.5 }
        defaults.learning_rate = 1
        agents.QL = {}
        agents.Mine = { rule = "mine:Scaled", sweep.shift = [0, 1] }
    """
    write("lab/e.toml", text)
    first = jb.run("lab/e.toml", report=False)
    assert first["value"].squeeze().values.tolist() == [3, 3, 3.5]
    assert (first["visits"] == 40).all()

    trained = []
    write("lab/helper.py", "SCALE = 1.0  # a comment changes nothing")
    jb.run(OUT / "experiment.toml", report=False, callback=trained.append)
    assert not trained
    write("lab/helper.py", "SCALE = 2.0")
    second = jb.run("lab/e.toml", report=False, callback=trained.append)
    assert {record.agent for record in trained} == {"Mine"}
    assert second["value"].squeeze().values.tolist() == [3, 4, 4.5]
    assert (
        jb.Experiment.load(OUT / "replaced/1/experiment.toml").code_folder == Path("lab").resolve()
    )


def test_another_version_reuses_nothing(write, monkeypatch):
    write("e.toml", FILE)
    run()
    monkeypatch.setattr(
        "jaxrl_bias.experiment.identity.library_versions", lambda: {"jaxrl_bias": "9"}
    )
    assert run()[1] == 8


def test_merged_jobs_equal_one_job(write):
    write("e.toml", FILE)
    for seeds in ("4:8", "0:4", "2:6"):
        run(seeds=seeds, out=seeds[0])
    merged = jb.merge("4", "0", out=OUT, report=False)
    assert_same(merged, run(seeds=8, out="whole")[0])
    assert run(seeds=8)[1] == 0
    with pytest.raises(jb.UserError, match=r"^2: its seeds 2:4 overlap"):
        jb.merge("0", "2", out="no")
    run(seeds="8:12", out="other", set={"env.mean": 1})
    with pytest.raises(jb.UserError, match="different experiment"):
        jb.merge("0", "other", out="no")
    assert not Path("no").exists()


def test_a_second_writer_is_refused(write):
    write("e.toml", FILE)
    with (
        Directory(OUT).locked(),
        pytest.raises(jb.UserError, match="being written by another process"),
    ):
        run()


def test_a_full_disk_leaves_the_last_good_state(write, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    write("e.toml", FILE)
    first, _ = run()
    with monkeypatch.context() as patched, pytest.raises(OSError, match="No space"):
        patched.setattr(os, "fsync", full)
        run(seeds=8)
    xr.testing.assert_equal(jb.load(OUT), first)
    assert not list(OUT.rglob(".*.jaxrl_bias"))
    assert run(seeds=8)[1] == 8


@pytest.mark.slow
def test_closures_and_a_notebooks_globals_decide_reuse_too():
    scale = [1.0]

    class Scaled(jb.rules.QL):
        def evaluate(self, z, k, key):
            return scale[0] * z[0]

    class Line(jb.envs.Finite):
        def tables(self):
            return jb.envs.make_tables(next_state=[[0]], reward=scale[0], terminated=True)

    def metric(agent, env, state):
        return scale[0]

    def fingerprints(rate):
        variants = [
            {"agents": {"A": jb.agents.Tabular(rule=Scaled())}},
            {"env": Line()},
            {"metrics": {"m": metric}},
            {"agents": {"A": {"type": "dqn", "learning_rate": lambda count: rate}}},
        ]
        base = {"steps": 5, "env": "chain", "agents": {"A": {}}}
        return np.array([identity(jb.Experiment(**base | v)) for v in variants])

    before = fingerprints(0.1)
    scale[0] = 2.0
    assert (fingerprints(0.2) != before).all()


@pytest.mark.slow
def test_a_smaller_grid_reuses_runs_whose_curves_were_not_kept(write):
    write("e.toml", "curves_megabytes = 5e-4" + FILE)
    assert run()[0].sizes["seed"] == 2
    assert run(set={"agents.Q.epsilon": 0.2})[1] == 0
    dataset, trained = run(set={"agents.Q.epsilon": 0.2, "curves_megabytes": 1})
    assert (dataset.sizes["seed"], trained) == (4, 4)


def test_a_checkpoint_that_no_longer_fits_is_neither_used_nor_lost_unasked(write, monkeypatch):
    def stop(progress):
        os.kill(os.getpid(), signal.SIGTERM)

    write("e.toml", FILE)
    with pytest.raises(KeyboardInterrupt):
        jb.run("e.toml", progress=stop)
    monkeypatch.setattr("jaxrl_bias.engine.devices.free_memory", lambda: 9_000)
    with pytest.raises(jb.UserError, match="Resume on a larger machine"):
        run()
    dataset, trained = run(set={"memory_gigabytes": 9e-6})
    assert trained == 8 and dataset.attrs["complete"]


@pytest.mark.slow
def test_a_signal_in_the_last_call_lets_the_sweep_finish(write):
    def stop(record):
        os.kill(os.getpid(), signal.SIGTERM)

    write("e.toml", FILE.replace("records = 2", "records = 1"))
    jb.run("e.toml", report=False, callback=stop)
    assert jb.load(OUT).attrs["complete"]
