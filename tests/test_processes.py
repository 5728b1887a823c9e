"""The command line as a process: its answers, its deaths, and its many devices and hosts."""

import signal
import socket
from pathlib import Path

import jax
import numpy as np
import pytest
import xarray as xr

import jaxrl_bias as jb
from jaxrl_bias.engine import devices

TABULAR = """
episodes = 300
records = 6
seeds = 7
memory_gigabytes = 1e-4
checkpoint_seconds = 0
env.name = "meta_chain"
agents.E = { rule = "ebql", members = 3, sweep.epsilon = [0.1, 0.5] }
"""
DEEP = """
steps = 100
records = 4
seeds = 2
checkpoint_seconds = 0
env.name = "grid_world"
defaults = { widths = [8], batch_size = 4, warmup_steps = 10, replay_capacity = 40 }
agents.D = { type = "dqn", prioritized = true }
"""
# Runs the experiment, and signals itself just before the n-th call of some function of `os`.
DYING = """
import os, signal, sys
name, count, number = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
real, calls = getattr(os, name), []

def counted(*args, **kwargs):
    calls.append(name)
    if len(calls) == count:
        os.kill(os.getpid(), number)
    return real(*args, **kwargs)

setattr(os, name, counted)
from jaxrl_bias.cli import main
sys.argv[1:] = ["run", "e.toml", "--no-report"]
main()
"""
ONE_DEVICE = {"JAX_NUM_CPU_DEVICES": "1"}


@pytest.fixture
def one_device(monkeypatch):
    """This process then has the devices of `ONE_DEVICE`, and so gives the same bits."""
    monkeypatch.setattr(devices, "all_devices", jax.devices)


def cluster_of(hosts):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    return {
        "JAX_COORDINATOR_ADDRESS": address,
        "JAX_COORDINATOR_BIND_ADDRESS": address,
        "JAX_NUM_PROCESSES": str(hosts),
        **ONE_DEVICE,
    }


HOLLOW = """
import jax.numpy as jnp
import probes

class Hollow(probes.Fleeting):
    def reset_env(self, key, params):
        return jnp.zeros(1), jnp.zeros(0)
"""


@pytest.mark.slow
@pytest.mark.parametrize("env", ["gymnax/SpaceInvaders-MinAtar", "hollow:Hollow"])
def test_a_task_that_holds_an_empty_array_compiles_for_several_devices(write, command, env):
    # As a constant or as state, one crashed the compiler of jax 0.11.
    write("hollow.py", HOLLOW)
    write(
        "e.toml",
        f'steps = 2\nseeds = 4\nenv.name = "{env}"\n'
        "evaluation.episodes = 0\nagents.DQN.replay_capacity = 10",
    )
    tests = str(Path(__file__).parent)
    command("run", "e.toml", "--no-report", JAX_NUM_CPU_DEVICES="2", PYTHONPATH=tests)


def test_a_run_ends_with_a_table_and_a_report_and_compiles_only_once(write, command):
    write(
        "e.toml",
        'episodes = 5\nenv.name = "chain"\nagents."[b]Q".rule = "ql"\nagents.D.rule = "dql"',
    )
    arguments = "run", "e.toml", "--seeds", "10:20", "--episodes", "1e1", "--set", "env.mean=0.5"
    first = command(*arguments, JAX_COMPILATION_CACHE_DIR="cache")
    assert "100%" in first and "[b]Q" in first and "±" in first
    assert first.rstrip().endswith(f"Report: {Path('results/e/report.html')}")
    compiled = sorted(Path("cache").glob("*-cache"))
    command(*arguments, "--overwrite", "--no-report", JAX_COMPILATION_CACHE_DIR="cache")
    assert sorted(Path("cache").glob("*-cache")) == compiled
    assert sum("advance" in path.name for path in compiled) == 1
    dataset = jb.load("results/e")
    assert (dataset["seed"][0], dataset["episode"][-1], dataset["v_star"][0]) == (10, 10, 0.5)
    assert r"\begin{tabular}" in command("compare", "results/e", "--format", "latex")
    assert "[b]Q" in command("report", "results/e", PYTHONIOENCODING="ascii")


def test_a_mistake_is_one_line_and_status_two(write, command):
    write("e.toml", TABULAR)
    output = command("run", "e.toml", "--set", "agents.E.members=1", status=2)
    assert (
        output == "error: e.toml: agents.E: members must be at least 2: "
        "one selects and another evaluates\n"
    )
    assert not Path("results").exists()


def test_list_shows_settings_and_defaults(command):
    output = command("list")
    assert all(
        text in output for text in ("meta_chain", "truly_ppo", "members=5 atoms=25 drop=2.0")
    )


def test_help_needs_no_jax_and_importing_changes_none_of_its_settings(spawn):
    script = """if True:
        import os, sys, jaxrl_bias.cli
        assert "jax" not in sys.modules
        import jax, jaxrl_bias as jb
        before = dict(jax.config.values), dict(os.environ)
        [getattr(jb, name) for name in jb.__all__]
        assert not jax._src.xla_bridge.backends_are_initialized()
        assert before[0] == {name: jax.config.values[name] for name in before[0]}
        assert before[1] == dict(os.environ)
    """
    process = spawn("-c", script)
    assert (process.communicate()[0], process.returncode) == ("", 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "deaths"),
    [
        # fsync ends the writing of a file, and replace puts it in its place.
        (
            TABULAR,
            [
                ("fsync", 9, signal.SIGKILL),
                ("replace", 10, signal.SIGKILL),
                ("fsync", 5, signal.SIGINT),
            ],
        ),
        (
            DEEP,
            [
                ("replace", 9, signal.SIGKILL),
                ("fsync", 3, signal.SIGTERM),
                ("fsync", 4, signal.SIGKILL),
            ],
        ),
    ],
    ids=["tabular", "deep"],
)
def test_a_killed_sweep_resumes_to_the_uninterrupted_result(write, spawn, one_device, text, deaths):
    write("e.toml", text)
    outputs = ""
    for name, count, number in deaths:
        process = spawn("-c", DYING, name, count, int(number), **ONE_DEVICE)
        outputs += process.communicate()[0]
        assert process.returncode == (-number if number == signal.SIGKILL else 128 + number), (
            outputs
        )
    assert "Resuming" in outputs and "the same command resumes" in outputs
    assert not jb.load("results/e").attrs["complete"]
    resumed = jb.run("e.toml", report=False)
    xr.testing.assert_equal(
        resumed, jb.run("e.toml", out="whole", report=False, set={"checkpoint_seconds": 1e6})
    )
    assert sorted(path.name for path in Path("results/e").glob("[!.]*")) == [
        "experiment.toml",
        "results.nc",
        "states",
        "summary.csv",
    ]


@pytest.mark.slow
def test_four_devices_and_two_hosts_give_what_one_device_does(write, spawn, command):
    write("e.toml", TABULAR.replace("1e-4", "1").replace("seconds = 0", "seconds = 1e6"))
    expected, totals = jb.run("e.toml", report=False), []

    # Stopped on four devices, and finished on one.
    saving = ["--set", "checkpoint_seconds=0", "--out", "four"]
    script = DYING.replace('"--no-report"', f'"--no-report", *{saving}')
    assert (
        spawn("-c", script, "fsync", 1, int(signal.SIGTERM), JAX_NUM_CPU_DEVICES="4").wait() == 143
    )
    assert "unfinished" in command("report", "four")
    xr.testing.assert_allclose(jb.run("e.toml", out="four", report=False), expected, atol=1e-6)

    cluster = cluster_of(2)
    script = DYING.replace(
        '"--no-report"',
        '"--no-report", "--distributed", "--out", "two", "--set", "checkpoint_seconds=0"',
    )
    for count, status in ((1, 143), (0, 0)):  # a signal to one host stops both, and both resume
        hosts = [
            spawn("-c", script, "fsync", count * (i == 0), 15, JAX_PROCESS_ID=str(i), **cluster)
            for i in range(2)
        ]
        outputs = [host.communicate(timeout=200)[0] for host in hosts]
        assert [host.returncode for host in hosts] == [status] * 2, outputs
    assert "Resuming" in outputs[0]
    assert "on 2 hosts" in jb.load("two").attrs["device"]
    xr.testing.assert_allclose(jb.load("two"), expected, atol=1e-6)
    assert np.isfinite(expected["bias"]).all()

    # The final states of two hosts, and of four devices, go on here on one.
    longer, *gone_on = (
        jb.run("e.toml", episodes=600, out=out, report=False, progress=totals.append)
        for out in ("fresh", "two", "four")
    )
    assert {progress.total for progress in totals} == {14 * 600, 14 * 300}
    assert totals[-1].total == 14 * 300
    for dataset in gone_on:
        xr.testing.assert_allclose(dataset, longer, atol=1e-6)


@pytest.mark.slow
def test_a_study_resumes_after_a_kill_reuses_its_cases_and_calls_back(
    write, spawn, caplog, one_device
):
    rules = {"TQC": {"members": 2, "atoms": 5, "sweep": {"drop": [0, 2]}}}
    small = {"steps": 60, "records": 6, "seeds": 2, "task.widths": [8], "agents": rules}
    study = jb.Experiment.load("tqc_toy").override(small | {"checkpoint_seconds": 0})
    write("e.toml", study.override({"name": "e"}).to_toml())
    assert spawn("-c", DYING, "fsync", 9, int(signal.SIGKILL), **ONE_DEVICE).wait() == -9

    records = []
    with caplog.at_level("INFO", "jaxrl_bias"):
        resumed = jb.run("e.toml", report=False, callback=records.append)
    assert "Resuming" in caplog.text
    xr.testing.assert_equal(resumed, jb.run("e.toml", out="whole", report=False))
    assert records[-1][:5] == ("TQC", "task", {"drop": 2}, 60, 2)
    assert records[-1].metrics["bias"] == resumed["bias_mean"][1, -1]

    records.clear()
    more = {"agents.TQC.sweep.drop": [0, 1, 2]}
    jb.run("e.toml", set=more, report=False, callback=records.append)
    assert {record.settings["drop"] for record in records} == {1}
    longer, fresh = (
        jb.run("e.toml", set=more, steps=120, out=out, report=False, callback=records.append)
        for out in ("results/e", "whole2")
    )
    assert {record.time for record in records[6:15]} == {80, 100, 120}
    xr.testing.assert_allclose(longer, fresh, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_a_distributed_run_that_is_compiling(write, spawn, number):
    write("e.toml", DEEP)
    arguments = "-m", "jaxrl_bias", "run", "e.toml", "--distributed"
    host = spawn(*arguments, JAX_PROCESS_ID="0", **cluster_of(1))
    assert any(line == "Compiling\n" for line in host.stdout)
    host.send_signal(number)
    assert host.wait() == -number
