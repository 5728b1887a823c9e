"""A replay or an MDP is held once, and the plan counts the host's share too."""

import tracemalloc
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxrl_bias as jb
from jaxrl_bias.core.tracing import bytes_of
from jaxrl_bias.engine import devices, states
from jaxrl_bias.engine.runner import program_of
from jaxrl_bias.engine.sweep import Sweep
from jaxrl_bias.experiment.expansion import expand
from jaxrl_bias.experiment.seeds import Seeds
from jaxrl_bias.training.schedule import make_schedule


def deep(steps, **agent):
    agents = {"Rainbow": {"widths": [4], "categories": 3, "batch_size": 2} | agent}
    env = "gymnax/CartPole-v1"
    return jb.Experiment(steps=steps, seeds=2, env=env, evaluation={"episodes": 0}, agents=agents)


def test_a_short_run_holds_only_the_rows_that_it_can_fill():
    def size(steps):
        return jb.plan(deep(steps, replay_capacity=10**9)).groups[0].state_bytes

    row = 4 * 4 + 4 + 4 + 1 + 1 + 4  # observation, action, reward, ending, age and priority
    assert size(100) < 20_000
    assert size(100_100) - size(100) == pytest.approx(100_000 * row, rel=0.01)


@pytest.mark.slow
def test_neither_the_start_nor_a_call_has_a_second_replay():
    sweep = Sweep(expand(deep(10**6, replay_capacity=10**6)))
    program = program_of(sweep, *sweep.lay_out())
    program.compile()
    state = bytes_of(program.state_shapes()) / program.mesh.size
    start, call = program.start.memory_analysis(), program.advance.memory_analysis()
    assert start.temp_size_in_bytes < 0.05 * state
    assert (
        call.temp_size_in_bytes + call.output_size_in_bytes - call.alias_size_in_bytes
        < 0.05 * state
    )


def test_states_go_to_a_file_and_back_in_pieces_and_in_any_order(tmp_path, monkeypatch):
    monkeypatch.setattr(states, "PIECE_BYTES", 2**16)
    sharding = NamedSharding(Mesh(np.array(jax.devices()[:1]), "blocks"), PartitionSpec("blocks"))
    keys = jax.random.split(jax.random.key(0), (2, 3))
    saved = {
        "replay": jnp.arange(6 * 40_000 * 5, dtype=jnp.float32).reshape(2, 3, 40_000, 5),
        "half": jnp.arange(6, dtype=jnp.bfloat16).reshape(2, 3),
        "keys": keys,
        "nothing": jnp.zeros((2, 3, 0)),
    }
    owners = [("a", Seeds.parse("0:3")), ("b", Seeds.parse("4:6"))]
    wanted = [("b", Seeds.parse("5:6")), ("a", Seeds.parse("1:2"))]
    expected = jax.tree.map(lambda x: x[np.array([[1], [0]]), 1], saved)
    expected["replay"] = jnp.pad(expected["replay"], [(0, 0), (0, 0), (0, 7), (0, 0)])
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), expected
    )

    def there_and_back():
        states.save(tmp_path / "file", saved, owners, make_schedule(1, None, None))
        return states.load([states.StateFile.open(tmp_path / "file")], wanted, shapes)

    there_and_back()  # compiles
    tracemalloc.start()
    loaded = there_and_back()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < expected["replay"].nbytes / 3
    assert (loaded.pop("keys") == expected.pop("keys")).all()
    chex.assert_trees_all_equal(loaded, expected, strict=True)


def test_no_device_holds_anothers_share_of_the_states_that_are_read_back(spawn):
    script = """if True:
        import pathlib, jax, numpy as np
        from jaxrl_bias.engine import states
        from jaxrl_bias.experiment.seeds import Seeds
        from jaxrl_bias.training.schedule import make_schedule

        states.PIECE_BYTES, path = 2**10, pathlib.Path("file")
        split = jax.NamedSharding(jax.make_mesh((2,), ("blocks",)), jax.P("blocks"))
        replay = np.arange(2_000, dtype=np.float32).reshape(2, 1, -1)
        owners = [("a", Seeds.parse("0:1")), ("a", Seeds.parse("1:2"))]
        states.save(path, jax.device_put(replay, split), owners, make_schedule(1, None, None))
        shape = jax.ShapeDtypeStruct(replay.shape, replay.dtype, sharding=split)
        with jax.transfer_guard_device_to_device("disallow_explicit"):
            loaded = states.load([states.StateFile.open(path)], owners, shape)
        print(np.array_equal(loaded, replay))
    """
    assert spawn("-c", script, JAX_NUM_CPU_DEVICES="2").communicate()[0] == "True\n"


def test_on_an_accelerator_the_hosts_memory_bounds_a_wave_too(monkeypatch):
    monkeypatch.setattr(devices, "on_cpu", lambda: False)
    experiment = jb.Experiment(
        episodes=1000, seeds=10**6, memory_gigabytes=80, env="meta_chain", agents={"DQL": {}}
    ).override({"keep_parameters": True})
    assert jb.plan(experiment).groups[0].waves == 1
    monkeypatch.setattr(devices, "free_host_memory", lambda: 10**8)
    plan = jb.plan(experiment)
    assert plan.groups[0].waves > 5 and "on the host" in str(plan)


@pytest.mark.slow
def test_a_dense_mdp_is_deduplicated_and_stored_once_as_an_array(write):
    rng = np.random.default_rng(0)
    probability = rng.dirichlet(np.ones(60), (60, 2))
    env = {"name": "finite_mdp", "probability": probability.tolist(), "reward": rng.random((60, 2))}
    experiment = jb.Experiment(
        steps=20,
        records=2,
        seeds=2,
        env=env | {"sweep": {"discount": [0.5, 0.7, 0.9]}},
        agents={"QL": {"sweep": {"epsilon": [0.1, 0.2]}}},
    )
    (group,) = Sweep(expand(experiment)).groups
    assert bytes_of(group.leaves) < 7 * 4 * probability.size  # five tables and a running sum
    dataset = jb.run(experiment, out="out", report=False)
    (stored,) = Path("out/arrays").iterdir()
    np.testing.assert_array_equal(np.load(stored), np.float32(probability))
    assert len(dataset.attrs["experiment"]) < 8_000 > len(dataset["settings"].values[0])
    xr.testing.assert_equal(jb.run("out/experiment.toml", out="again", report=False), dataset)
    assert len(expand(jb.best("out").experiment).configurations) == 3
    jb.merge("out", out="merged", report=False)
    assert jb.plan("merged/experiment.toml").groups[0].configurations == 6

    agent, mdp = jb.agents.Tabular(epsilon=0.2), jb.envs.make(**env, discount=0.9)
    _, alone = jb.train(agent, mdp, jax.random.key(1), steps=20, records=2)
    for name in ("rmse", "regret"):
        np.testing.assert_allclose(dataset[name][5, 1], alone[name], rtol=1e-5)
