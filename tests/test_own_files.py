"""We rewrite or remove only what we wrote, and old results stay until the new ones are whole."""

import errno
import os
import shutil
import signal
from pathlib import Path

import pytest
import xarray as xr

import jaxrl_bias as jb

FILE = """# my own words
episodes = 60
records = 2
seeds = 2
keep_parameters = true
env.name = "chain"
agents.QL = {}
"""
OUT = Path("results/e")
THEIRS = (
    "checkpoint/epoch_3.ckpt", "checkpoint/states/notes.txt", "figures/poster.svg",
    "parameters/best/0.msgpack", "states/alabama.csv", "arrays/mine.npy", "replaced.txt",
)  # fmt: skip


def snapshot(folder):
    files = (file for file in Path(folder).rglob("[!.]*") if file.is_file())
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def stop(_):
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.fixture
def first(write):
    write("e.toml", FILE)
    return jb.run("e.toml", report=False)


def test_the_users_files_stay_where_they_are_whatever_is_run(write):
    write("e.toml", FILE)
    theirs = [write(OUT / name, name) for name in THEIRS]
    jb.run("e.toml")
    with pytest.raises(KeyboardInterrupt):
        jb.run("e.toml", set={"env.std": 3}, progress=stop)
    jb.run("e.toml", set={"env.std": 2}, report=False)
    jb.run("e.toml", seeds="2:4", out="other", report=False)
    jb.run("e.toml", overwrite=True, report=False)
    jb.merge("other", out=OUT, overwrite=True, report=False)
    assert [file.read_text() for file in theirs] == list(THEIRS)
    ours = {name.split("/")[0] for name in snapshot(OUT).keys() - set(THEIRS)}
    assert ours == {"results.nc", "summary.csv", "experiment.toml", "parameters", "replaced"}
    assert [file.stem for file in sorted(OUT.glob("parameters/*-*/*"))] == ["2", "3"]


@pytest.mark.slow
def test_an_experiment_file_among_its_results_is_never_rewritten(write):
    source = write("experiment.toml", FILE)
    for changes in ({}, {"seeds": 3}, {"seeds": 1, "overwrite": True}, {"set": {"env.std": 2}}):
        dataset = jb.run("experiment.toml", out=".", report=False, **changes)
        assert source.read_text() == FILE
    xr.testing.assert_equal(jb.run("experiment.used.toml", out="again", report=False), dataset)


def test_our_own_file_becomes_the_users_once_they_edit_it(first):
    source = OUT / "experiment.toml"
    source.write_text(edited := source.read_text() + "# try more seeds\n")
    (OUT / "summary.csv").write_text("annotated")
    jb.run(source, overwrite=True, report=False)
    assert source.read_text() == edited
    assert snapshot(OUT / "replaced") == {"1/summary.csv": b"annotated"}


@pytest.mark.slow
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_disk_that_fills_at_any_write_leaves_the_old_results(first, monkeypatch, overwrite):
    before, real = snapshot(OUT), os.fsync
    for room in range(100):
        writes = iter(range(room))

        def fsync(descriptor, writes=writes):
            if next(writes, None) is None:
                raise OSError(errno.ENOSPC, "No space left on device")
            real(descriptor)

        monkeypatch.setattr(os, "fsync", fsync)
        try:
            new = jb.run("e.toml", set={"env.std": 2}, overwrite=overwrite, report=False)
            break
        except OSError:
            assert before.items() <= snapshot(OUT).items()
    assert room > 4 and not new.equals(first)
    assert (OUT / "replaced").exists() != overwrite


@pytest.mark.slow
def test_a_full_disk_during_a_checkpoint_is_one_line(first, spawn):
    script = """if True:
        import resource, signal, sys
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        sys.argv[1:] = "run e.toml --overwrite --seeds 500 --set checkpoint_seconds=0".split()
        from jaxrl_bias.cli import main
        main()
    """
    process = spawn("-c", script, JAX_ENABLE_COMPILATION_CACHE="false")
    compiling, error = process.communicate()[0].splitlines()
    assert (compiling, process.returncode) == ("Compiling", 1)
    assert error.startswith("error: ") and "What was saved before is intact" in error
    xr.testing.assert_equal(jb.load(OUT), first)


def test_a_report_stays_only_as_long_as_its_results_do(first):
    jb.run("e.toml", set={"agents.QL.sweep.epsilon": [0.1, 0.2]})
    drawn = snapshot(OUT)
    assert "figures/sweep_epsilon.pdf" in drawn
    jb.run("e.toml", set={"agents.QL.sweep.epsilon": [0.1, 0.2]}, report=False)
    assert snapshot(OUT) == drawn
    jb.run("e.toml", set={"agents.QL.sweep.epsilon": [0.1, 0.2]}, seeds=3, report=False)
    assert not (OUT / "report.html").exists() and not (OUT / "figures").exists()


def test_results_that_are_moved_aside_keep_their_parameters(first):
    jb.run("e.toml", seeds=1, report=False)
    assert jb.load_policy(OUT / "replaced/1", seed=1).parameters.any()
    assert jb.load_policy(OUT / "replaced/1", seed=0).parameters.any()
    assert jb.load_policy(OUT, seed=0).parameters.any()


def test_parameters_that_are_gone_are_made_again(first, caplog):
    shutil.rmtree(OUT / "parameters")
    jb.run("e.toml", report=False)
    assert "the parameters that are now wanted were not kept" in caplog.text
    assert jb.load_policy(OUT, seed=1).parameters.any()


@pytest.mark.slow
def test_a_sweep_that_was_stopped_is_not_lost_to_another(write, caplog):
    write("e.toml", FILE)
    with pytest.raises(KeyboardInterrupt):
        jb.run("e.toml", progress=stop)
    jb.run("e.toml", set={"env.std": 2}, report=False)
    with caplog.at_level("INFO", "jaxrl_bias"):
        resumed = jb.run("e.toml", out=OUT / "replaced/1", report=False)
    assert "Resuming" in caplog.text
    xr.testing.assert_equal(resumed, jb.run("e.toml", out="fresh", report=False))


def test_the_first_releases_folder_is_recognised_without_a_ledger(write):
    shutil.copytree(Path(__file__).parent / "stored/format_1_deep", OUT)
    write("e.toml", FILE)
    stored, mine = snapshot(OUT), write(OUT / "report.html", "<title>mine</title>")
    jb.run("e.toml", report=False)
    assert snapshot(OUT / "replaced/1") == stored
    assert mine.read_text() == "<title>mine</title>"


def test_results_that_the_user_keeps_in_checkpoint_stay(first):
    (OUT / "checkpoint").mkdir()
    shutil.copy(OUT / "results.nc", OUT / "checkpoint")
    jb.run("e.toml", seeds=3, report=False)
    xr.testing.assert_equal(jb.load(OUT / "checkpoint"), first)

    jb.run("e.toml", out="other/checkpoint", report=False)
    before = snapshot("other")
    with pytest.raises(jb.UserError, match="checkpoint holds results of its own"):
        jb.run("e.toml", out="other")
    assert snapshot("other") == before


@pytest.mark.parametrize("name", ["checkpoint", "states", "figures"])
def test_a_file_in_the_place_of_a_subfolder_is_refused_before_training(write, name):
    write("e.toml", FILE)
    write(OUT / name, "mine")
    with pytest.raises(jb.UserError, match=f"{name} is a file, not a folder; move it"):
        jb.run("e.toml", progress=pytest.fail)
    assert snapshot(OUT) == {name: b"mine"}


@pytest.mark.slow
def test_an_edited_experiment_file_keeps_its_arrays(write):
    env = {"name": "finite_mdp", "next_state": [[0] * 1001], "reward": 0}
    jb.run(jb.Experiment(steps=1, seeds=1, env=env, agents={"QL": {}}), out=OUT, report=False)
    source = OUT / "experiment.toml"
    source.write_text(source.read_text() + "# mine now\n")
    jb.run(write("e.toml", FILE), overwrite=True, report=False)
    assert jb.plan(source).seeds == 1


@pytest.mark.slow
@pytest.mark.parametrize("damage", [os.remove, lambda file: os.truncate(file, 20)])
def test_a_damaged_checkpoint_or_ledger_costs_only_time(first, caplog, damage):
    damage(OUT / ".written.json")
    with pytest.raises(KeyboardInterrupt):
        jb.run("e.toml", seeds=4, progress=stop)
    damage(next(OUT.glob("checkpoint/states/*.wave")))
    resumed = jb.run("e.toml", seeds=4, report=False)
    assert "the runs under way start again" in caplog.text
    xr.testing.assert_allclose(resumed, jb.run("e.toml", seeds=4, out="fresh", report=False))


def test_finished_results_need_no_memory_to_train(first):
    again = jb.run("e.toml", set={"memory_gigabytes": 1e-9}, report=False)
    xr.testing.assert_equal(again, first)
