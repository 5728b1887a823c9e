"""Readings on this machine's devices, against values that are known by hand."""

import tempfile
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxrl_bias as jb
from benchmarks.harness import row, table
from jaxrl_bias.agents.networks import MLP
from jaxrl_bias.envs.base import Environment, Outcome, Spaces

Reading = tuple[str, float, float, float]  # what, as found, as known, and the tolerance

# From state 0, action 0 ends with 0.5 and action 1 moves on. State 1 pays 1 for ever, so at a
# discount of 0.5 it is worth 2, and the start is worth 1.
PROBE = {
    "name": "finite_mdp", "next_state": [[0, 1], [1, 1]], "reward": [[0.5, 0], [1, 1]],
    "terminated": [[1, 0], [0, 0]], "discount": 0.5, "time_limit": 4,
}  # fmt: skip
QUICK = {"learning_rate": 3e-3, "batch_size": 32, "warmup_steps": 50, "replay_capacity": 300}


class Constant(Environment):
    """Every step pays 1, whatever the action."""

    spaces = Spaces("vector", (1,), 1, continuous=True)

    def reset(self, key: Array) -> tuple[Any, Array]:
        return (), jnp.ones(1)

    def send(self, state: Any, action: Array, key: Array) -> tuple[Any, Outcome]:
        return state, Outcome(jnp.ones(1), jnp.ones(()), jnp.ones(()), jnp.bool(0), jnp.bool(0))


def run(**document: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        return jb.run(jb.Experiment(**document), out=folder, report=False)


def output_layer() -> Iterator[Reading]:
    x, layer = jax.random.normal(jax.random.key(0), (256, 512)), MLP((), 64, precision="bfloat16")
    variables = layer.init(jax.random.key(1), x)
    weights = jax.tree.map(np.float64, jax.device_get(variables["params"]["Dense_0"]))
    exact = np.asarray(x, np.float64) @ weights["kernel"] + weights["bias"]
    error = np.abs(np.asarray(jax.jit(layer.apply)(variables, x)) - exact).max()
    yield "an output layer's largest error, against float64", error, 0, 2e-5


def estimators() -> Iterator[Reading]:
    lab = run(kind="estimators", seeds=100_000, variables=9, agents={"QL": {}, "DQL": {}})
    single, double = lab["bias_mean"].values[lab["env"].values == "noise", -1]
    yield "the largest of 9 uniform errors, (n − 1) / (n + 1)", single, 0.8, 0.003
    yield "the double estimator of the same", double, 0, 0.01


def tables() -> Iterator[Reading]:
    agents = {"EBQL": {}, "TQC": {"members": 2, "atoms": 20}}
    found = run(episodes=3_000, seeds=64, env=PROBE, defaults={"epsilon": 1}, agents=agents)
    for label, value in zip(agents, found["value_mean"].values[:, -1], strict=True):
        yield f"tabular {label}: the start's value", value, 1, 1e-4
    few, many = (
        run(steps=1_037, records=records, seeds=seeds, env="meta_chain", agents={"EBQL": {}})
        for records, seeds in ((3, 8), (100, 500))
    )
    gap = np.abs(few["rmse"].values[0, :, -1] - many["rmse"].values[0, :8, -1]).max()
    yield "a seed's `rmse`, among other seeds and at other records", gap, 0, 1e-5


def networks() -> Iterator[Reading]:
    dqn = QUICK | {"widths": [32], "target_period": 40, "epsilon": 1}
    found = run(steps=1_500, seeds=4, env=PROBE, agents={"DQN": dqn})
    yield "DQN: `rmse` against Q*", found["rmse"].values[0, :, -1].max(), 0, 0.05
    sac = QUICK | {"polyak": 0.05, "initial_temperature": 1e-7, "critic_widths": [32, 32]}
    env = Constant(discount=0.5, time_limit=5)
    last = run(steps=800, seeds=4, env=env, agents={"SAC": sac}).isel(config=0, step=-1)
    yield "SAC: the value of 1 for ever", float(last["value_mean"]), 2, 0.08
    returns = float(last["value_mean"] - last["bias_mean"])
    yield "SAC: the return that evaluation finds", returns, 2, 0.005


if __name__ == "__main__":
    table("Known values", "reading", "found", "known", "within", "verdict")
    for readings in (output_layer, estimators, tables, networks):
        for name, found, known, tolerance in readings():
            verdict = "ok" if abs(found - known) <= tolerance else "**WRONG**"
            row(name, f"{found:.6g}", known, f"{tolerance:g}", verdict)
