"""Hashes of everything that decides a configuration's runs, by which stored work is reused."""

import functools
import os
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import jax

import jaxrl_bias
from jaxrl_bias.core.digests import array_digest, digest, json_digest
from jaxrl_bias.core.tracing import equations
from jaxrl_bias.experiment.expansion import Configuration
from jaxrl_bias.training.runnable import Runnable
from jaxrl_bias.training.schedule import Schedule

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "gymnax", "gymnasium", "numpy")
_DECIDING = (
    "core", "rules", "losses.py", "estimators.py", "simulators", "envs", "agents", "training",
    "studies",
)  # fmt: skip
_HOST_CALLS = ("pure_callback", "io_callback", "ffi_call", "buffer_callback")


class Identity(NamedTuple):
    training: str  # of all but the schedule, so runs of any length share it
    is_complete: bool  # False if the program calls the user's code on the host, which no hash sees

    def fingerprint(self, schedule: Schedule) -> str:
        return f"{self.training}-{json_digest(schedule)[:8]}"


def training_of(fingerprint: str) -> str:
    return fingerprint.partition("-")[0]


@functools.cache
def library_versions() -> dict[str, str]:
    return {"jaxrl_bias": jaxrl_bias.__version__} | {n: metadata.version(n) for n in _LIBRARIES}


def arithmetic() -> dict[str, str]:
    """The back end, and whatever outside an experiment changes the precision that it uses."""
    flags = os.environ.get("XLA_FLAGS", "").split()
    return {
        "back end": jax.default_backend(),
        "NVIDIA_TF32_OVERRIDE": os.environ.get("NVIDIA_TF32_OVERRIDE", "unset"),
        "XLA_FLAGS": " ".join(sorted(f for f in flags if "fast_m" in f or "precision" in f)),
    }


def identities(configurations: Sequence[Configuration]) -> list[Identity]:
    """Built-in code is known by its source, and the user's by the program that it traces to."""
    shared = json_digest([library_versions(), arithmetic(), _own_source()])
    to_trace = {c.structure: c.runnable for c in configurations if c.has_users_code}
    traced = {structure: _traced(runnable) for structure, runnable in to_trace.items()}
    data = [jax.tree.leaves(c.runnable.data()) for c in configurations]
    distinct = {id(array): array for arrays in data for array in arrays}
    digests = {key: array_digest(array) for key, array in distinct.items()}

    def identity(c: Configuration, arrays: list[Any]) -> Identity:
        code, is_complete = traced[c.structure] if c.has_users_code else ("", True)
        simulator = c.runnable.simulator_version()
        # `every` says only which records are evaluated, and the schedule holds that.
        settings = c.settings | {"evaluation": c.settings.get("evaluation", {}) | {"every": None}}
        own = [settings, c.schedule.unit, code, simulator, [digests[id(a)] for a in arrays]]
        return Identity(json_digest([shared, own]), is_complete and simulator is not None)

    return list(map(identity, configurations, data))


@functools.cache
def _own_source() -> str:
    """Our version number does not change between releases, but a checkout's code does."""
    root = Path(jaxrl_bias.__file__).parent
    files = [f for f in sorted(root.rglob("*.py")) if f.relative_to(root).parts[0] in _DECIDING]
    return json_digest([file.read_text(encoding="utf-8") for file in files])


def _traced(runnable: Runnable) -> tuple[str, bool]:
    """A hash of what a run computes, with every helper and constant, and whether it covers all."""

    def run(runnable: Runnable, seed: int) -> Any:
        trained = runnable.advance(runnable.start(jax.random.key(seed)), seed)
        return runnable.measure(trained, True, seed > 0)

    traced = jax.jit(run).trace(runnable, 0)
    calls = [e for e in equations(traced.jaxpr.jaxpr) if e.primitive.name in _HOST_CALLS]
    text = traced.lower(lowering_platforms=("cpu",)).as_text()
    return digest(text.encode()), all(map(_calls_our_own_code, calls))


def _calls_our_own_code(equation: Any) -> bool:
    callback = equation.params.get("callback")
    function = getattr(callback, "callback_func", callback)
    return str(getattr(function, "__module__", "")).startswith("jaxrl_bias.")
