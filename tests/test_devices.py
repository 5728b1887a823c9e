"""Waves sized for an accelerator, precision, and what a CPU gets with no set-up."""

import os
import signal
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import probes
import pytest
import xarray as xr

import jaxrl_bias as jb
from jaxrl_bias.core import ranking
from jaxrl_bias.core.cores import usable_cores
from jaxrl_bias.core.tracing import equations
from jaxrl_bias.engine import devices
from jaxrl_bias.engine.program import Program
from jaxrl_bias.engine.wave import Wave

HIGH, HIGHEST = jax.lax.Precision.HIGH, jax.lax.Precision.HIGHEST
TABLES = {"episodes": 10, "records": 2, "seeds": 64, "env": "chain", "agents": {"QL": {}}}


@pytest.fixture
def widths(write, monkeypatch):
    """Plan as for an accelerator, and list the runs in a wave of each program that is compiled."""
    monkeypatch.setattr(devices, "on_cpu", lambda: False)
    widths, compile = [], Program.compile

    def noting(program):
        widths.append(sum(shape.blocks * shape.width for shape in program.shapes))
        compile(program)

    monkeypatch.setattr(Program, "compile", noting)
    return widths


def run(out="out", **changes):
    return jb.run(jb.Experiment(**TABLES | changes), out=out, report=False)


@pytest.mark.slow
@pytest.mark.parametrize(("bytes_a_run", "most"), [(100, 64), (7_000, 4)])
def test_waves_are_sized_by_what_the_compiler_says(widths, monkeypatch, bytes_a_run, most):
    monkeypatch.setattr(Program, "needed_bytes", lambda _: bytes_a_run * widths[-1])
    assert (run(memory_gigabytes=3e-5)["bias_count"] == 64).all()
    estimated, resized = widths
    assert 8 < estimated < 64 and most // 2 <= resized <= most


def stop(_):
    os.kill(os.getpid(), signal.SIGTERM)


def test_enlarged_waves_resume_and_running_out_then_loses_nothing(widths, monkeypatch, caplog):
    monkeypatch.setattr(Program, "needed_bytes", lambda _: 100 * widths[-1])
    source = jb.Experiment(**TABLES, memory_gigabytes=3e-5)
    with pytest.raises(KeyboardInterrupt):
        jb.run(source, progress=stop)

    def exhausted(program):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: while tuning")

    with monkeypatch.context() as patch, pytest.raises(jb.UserError, match="ran out of memory"):
        patch.setattr(Program, "compile", exhausted)
        jb.run(source)
    with caplog.at_level("INFO", "jaxrl_bias"):
        jb.run(source, report=False)
    assert widths[1:] == [64, 64] and "Resuming" in caplog.text and "again" not in caplog.text


def run_out_of_memory(monkeypatch, is_too_much):
    advance = Wave.advance

    def failing(wave, amount):
        if is_too_much(wave):
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        advance(wave, amount)

    monkeypatch.setattr(Wave, "advance", failing)


def test_a_device_that_runs_out_gets_smaller_waves(widths, monkeypatch, caplog):
    expected = run("whole")
    run_out_of_memory(monkeypatch, lambda _: widths[-1] > 40)
    xr.testing.assert_allclose(run(), expected, atol=1e-6)
    assert widths[1] == 64 and widths[-1] <= 32 and "ran out of memory" in caplog.text


def test_running_out_never_throws_training_away(widths, monkeypatch):
    run_out_of_memory(monkeypatch, lambda wave: wave.time > 0)
    with pytest.raises(jb.UserError, match="a device ran out of memory"):
        run()
    assert widths == [64]


def test_many_runs_of_one_group_come_before_one_run_of_many(widths):
    agents = {"DQN": {"replay_capacity": 10**6, "sweep": {"batch_size": [4, 5, 6, 7, 8, 9]}}}
    source = jb.Experiment(steps=10**6, seeds=5, env="chain", agents=agents)
    size = jb.plan(source).groups[0].run_bytes
    groups = jb.plan(source.override({"memory_gigabytes": 11 * size / 1e9})).groups
    assert [(g.program, g.runs_per_wave) for g in groups] == [(n, 5) for n in (1, 1, 2, 2, 3, 3)]


@pytest.mark.slow
def test_only_kept_curves_leave_the_device(widths, monkeypatch):
    fetched, fetch = [], devices.fetch
    monkeypatch.setattr(devices, "fetch", lambda x: fetched.append(np.size(x)) or fetch(x))
    dataset = run(seeds=20_000, records=10, curves_megabytes=0.1)
    kept = sum(curve.size for curve in dataset.data_vars.values() if "seed" in curve.dims)
    assert dataset.sizes["seed"] < 200 and kept < sum(fetched) < 2 * kept


@pytest.mark.parametrize("game", ["Breakout", "Freeway", "Seaquest", "SpaceInvaders", "Asterix"])
def test_only_asterix_has_a_loop_of_its_own_that_the_host_waits_for(game):
    env, key = jb.envs.make(f"gymnax/{game}-MinAtar"), jax.random.key(0)
    traced = jax.make_jaxpr(lambda key: env.send(env.reset(key)[0], 0, key))(key)
    assert any(e.primitive.name == "while" for e in equations(traced.jaxpr)) == (game == "Asterix")


@pytest.mark.slow
def test_a_compiler_option_that_is_unknown_is_left_out(write, monkeypatch):
    monkeypatch.setitem(devices._CPU_OPTIONS, "xla_cpu_renamed_since", 1)
    options = devices.compiler_options(devices.all_devices())
    assert set(devices._CPU_OPTIONS) - set(options) == {"xla_cpu_renamed_since"}
    assert run().attrs["complete"]


@pytest.mark.slow
def test_a_plain_script_uses_every_core_and_keeps_its_own_devices(write, spawn):
    script = f"""if True:
        import jax, jaxrl_bias as jb
        before = jax.devices(), dict(jax.config.values)
        print(jb.run(jb.Experiment(**{TABLES}), report=False).attrs["device"])
        assert before[0] == jax.devices() and before[1].items() <= jax.config.values.items()
    """
    assert spawn("-c", script).communicate()[0] == f"{usable_cores()} x cpu\n"
    assert spawn("-c", script, JAX_NUM_CPU_DEVICES="3").communicate()[0] == "3 x cpu\n"


class Mixing(jb.rules.Maxmin):
    def evaluate(self, z, k, key):
        return jnp.full(self.members, 1 / self.members) @ z


@pytest.mark.parametrize(
    ("precision", "hidden"),
    [
        ({}, ("float32", HIGH)),
        ({"precision": "float32"}, ("float32", HIGHEST)),
        ({"precision": "bfloat16"}, ("bfloat16", jax.lax.Precision.DEFAULT)),
    ],
)
def test_precision_reaches_hidden_layers_only(precision, hidden):
    # The matmuls of the two hidden layers, forward and back, are those with an axis of 13.
    sizes = {"actor_widths": (13, 11), "critic_widths": (13, 11), "batch_size": 7}
    agent, env = (
        jb.agents.SAC(rule=Mixing(members=3), **sizes, **precision),
        jb.envs.make(probes.Aim),
    )
    with jax.default_matmul_precision("bfloat16"):
        traced = jax.make_jaxpr(lambda key: jb.train(agent, env, key, steps=5))(jax.random.key(0))
    found = {True: set(), False: set()}
    for dot in (e for e in equations(traced.jaxpr) if e.primitive.name == "dot_general"):
        is_hidden = any(13 in x.aval.shape for x in (*dot.invars, *dot.outvars))
        found[is_hidden].add((dot.invars[0].aval.dtype.name, dot.params["precision"][0]))
    assert found == {True: {hidden}, False: {("float32", HIGHEST)}}


@pytest.mark.slow
def test_the_precision_is_recorded_and_decides_reuse(write, caplog):
    small = {"steps": 1, "episodes": None, "seeds": 1, "agents": {"DQN": {"widths": [2]}}}
    assert '"precision": "tensorfloat32"' in run(**small)["settings"].item()
    run(**small, defaults={"precision": "float32"})
    assert "precision was tensorfloat32 and is float32" in caplog.text


@pytest.mark.parametrize("size", [5, 33, 125, 300])
def test_atoms_are_sorted_and_differentiable_at_any_size(size):
    x = np.random.default_rng(size).normal(size=(2, 3, size)).round(1).astype(np.float32)
    np.testing.assert_array_equal(jax.vmap(jax.vmap(ranking.sort))(x), np.sort(x))
    gradient = jax.grad(lambda x: ranking.sort(x) @ jnp.arange(size, dtype=float))(x[0, 0])
    np.testing.assert_array_equal(gradient, x[0, 0].argsort(kind="stable").argsort())
    assert jnp.isnan(ranking.sort(jnp.array(x[0, 0]).at[2].set(jnp.nan))).any()


@pytest.mark.parametrize(
    ("cards", "extra"),
    [
        ("580.65.06, 9.0", "cuda13"),
        ("575.57.08, 9.0", "cuda12"),
        ("590.44, 12.0\n590.44, 7.0", "cuda12"),
    ],
)
def test_set_up_picks_the_cuda_that_the_driver_supports(write, cards, extra):
    smi = write("bin/nvidia-smi", f"#!/bin/sh\necho '{cards}'\n")
    smi.chmod(0o755)
    environment = {"PATH": f"{smi.parent}:{os.environ['PATH']}"}
    make = ["make", "--dry-run", "--always-make", "setup"]
    said = subprocess.check_output(make, cwd=Path(__file__).parents[1], env=environment, text=True)
    assert f".[dev,{extra}]" in said
