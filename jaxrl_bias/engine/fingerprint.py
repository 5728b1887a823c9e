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
from jaxrl_bias.core.settings import field_values
from jaxrl_bias.engine.groups import Group
from jaxrl_bias.envs.finite import Solved
from jaxrl_bias.experiment.expansion import Configuration
from jaxrl_bias.experiment.objects import storable, table_of
from jaxrl_bias.training import loop, records
from jaxrl_bias.training.task import Task

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "gymnax", "gymnasium", "numpy")
_DECIDING_PACKAGES = ("core", "rules", "losses.py", "envs", "agents", "training")


@functools.cache
def library_versions() -> dict[str, str]:
    return {"jaxrl_bias": jaxrl_bias.__version__} | {n: metadata.version(n) for n in _LIBRARIES}


def settings_of(configuration: Configuration) -> dict[str, Any]:
    """Every setting, defaults included."""
    task = configuration.task
    tables = {"agent": task.agent, "env": configuration.env, "evaluation": task.evaluation}
    described = {name: table_of(value) for name, value in tables.items()}
    return storable(described | {"metrics": dict(task.metrics)})


def fingerprint(configuration: Configuration, group: Group, keeps_parameters: bool) -> str:
    settings = settings_of(configuration)
    deciding: list[Any] = [settings, configuration.schedule, keeps_parameters]
    deciding += [library_versions(), _own_source()]
    if not configuration.task.env.is_pure:
        deciding.append(metadata.version("envpool"))
    if isinstance(env := configuration.task.env, Solved):
        deciding.append(digest(*(np.asarray(table).tobytes() for table in env.tables)))
    if _has_users_code(configuration):
        deciding.append(_traced_code(group))
    return digest(json.dumps(deciding, sort_keys=True).encode())


def digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:24]


def _has_users_code(configuration: Configuration) -> bool:
    agent = configuration.task.agent
    parts = agent, agent.rule, configuration.env
    homes = {type(part).__module__.partition(".")[0] for part in parts}
    values = (value for part in parts for value in field_values(part).values())
    is_code = (callable(v) or isinstance(v, optax.GradientTransformation) for v in values)
    return bool(configuration.task.metrics or homes - {"jaxrl_bias", "gymnax"} or any(is_code))


@functools.cache
def _own_source() -> str:
    """Our version number does not change between releases, but a checkout's code does."""
    root = Path(jaxrl_bias.__file__).parent
    files = [
        file
        for file in sorted(root.rglob("*.py"))
        if file.relative_to(root).parts[0] in _DECIDING_PACKAGES
    ]
    return digest(*(file.read_text(encoding="utf-8").encode() for file in files))


@functools.lru_cache(maxsize=64)
def _traced_code(group: Group) -> str:
    """What the user's code computes, with whatever helpers, constants and data it reads."""

    def run(task: Task, seed: int) -> Any:
        trained = loop.advance(task, loop.start(task, jax.random.key(seed)), seed)
        return records.record(task, trained, True, seed > 0)

    lowered = jax.jit(run).trace(group.first.task, 0).lower(lowering_platforms=("cpu",))
    return digest(lowered.as_text().encode())
