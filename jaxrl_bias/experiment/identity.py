"""A hash of everything that decides a configuration's runs, by which stored work is reused."""

import functools
import hashlib
import json
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import jaxrl_bias
from jaxrl_bias.experiment.expansion import Configuration, Grid
from jaxrl_bias.experiment.objects import as_sections, values_in
from jaxrl_bias.training.runnable import Runnable

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "gymnax", "gymnasium", "numpy")
_DECIDING = ("core", "rules", "losses.py", "estimators.py", "envs", "agents", "training", "studies")


@functools.cache
def library_versions() -> dict[str, str]:
    return {"jaxrl_bias": jaxrl_bias.__version__} | {n: metadata.version(n) for n in _LIBRARIES}


def fingerprints(grid: Grid) -> list[str]:
    """One for each configuration."""
    traced = {c.structure: c.runnable for c in grid.configurations if _has_users_code(c)}
    code = {structure: _traced_code(runnable) for structure, runnable in traced.items()}

    def fingerprint(c: Configuration) -> str:
        deciding = [c.settings, c.schedule, grid.options.keep_parameters, code.get(c.structure)]
        deciding += [library_versions(), _own_source()]
        deciding.append(c.runnable.is_pure or metadata.version("envpool"))
        arrays = (np.asarray(array).tobytes() for array in jax.tree.leaves(c.runnable.data()))
        return digest(json.dumps(deciding, sort_keys=True).encode(), *arrays)

    return list(map(fingerprint, grid.configurations))


def digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:24]


def _has_users_code(configuration: Configuration) -> bool:
    values = values_in(as_sections(configuration.parts))
    return any(callable(v) or isinstance(v, optax.GradientTransformation) for v in values)


@functools.cache
def _own_source() -> str:
    """Our version number does not change between releases, but a checkout's code does."""
    root = Path(jaxrl_bias.__file__).parent
    files = [f for f in sorted(root.rglob("*.py")) if f.relative_to(root).parts[0] in _DECIDING]
    return digest(*(file.read_text(encoding="utf-8").encode() for file in files))


def _traced_code(runnable: Runnable) -> str:
    """What the user's code computes, with whatever helpers, constants and data it reads."""

    def run(runnable: Runnable, seed: int) -> Any:
        trained = runnable.advance(runnable.start(jax.random.key(seed)), seed)
        return runnable.measure(trained, True, seed > 0)

    lowered = jax.jit(run).trace(runnable, 0).lower(lowering_platforms=("cpu",))
    return digest(lowered.as_text().encode())
