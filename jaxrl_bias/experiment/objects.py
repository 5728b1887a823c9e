"""Between the tables of an experiment file and the objects that they describe."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl_bias.agents import AGENTS, Agent
from jaxrl_bias.core.settings import Settings, field_values
from jaxrl_bias.envs import ENVIRONMENTS, Environment
from jaxrl_bias.experiment import user_code
from jaxrl_bias.rules import RULES, Rule

Table = dict[str, Any]

UNITS = ("steps", "episodes")
_NAMES = {cls: name for known in (AGENTS, ENVIRONMENTS, RULES) for name, cls in known.items()}


def is_ours(cls: type) -> bool:
    """Whether a file knows the class by a name, and not as `module:name`."""
    return cls in _NAMES or (issubclass(cls, Environment) and "/" in vars(cls).get("name", ""))


def name_of(cls: Any) -> str:
    """What a file calls a rule, agent or environment."""
    return (_NAMES.get(cls) or cls.name) if is_ours(cls) else user_code.name_of(cls)


def as_tables(value: Any) -> Any:
    """A copy of a document in which each object has become the table that describes it."""
    if isinstance(value, Settings):
        return table_of(value)
    if not isinstance(value, Mapping):
        return value
    if isinstance(seeds := value.get("seeds"), range) and seeds.step == 1:
        value = {**value, "seeds": f"{seeds.start}:{seeds.stop}"}
    given = [v for key, v in value.items() if key in ("rule", "name") and isinstance(v, Settings)]
    table = {str(key): as_tables(v) for key, v in value.items() if not any(v is x for x in given)}
    return {key: v for x in given for key, v in table_of(x).items()} | table


def table_of(settings: Settings) -> Table:
    """Every field that is set, so that no [defaults] table changes what an object says."""
    cls = type(settings)
    keys = {Agent: "type", Rule: "rule", Environment: "name"}
    table = {
        key: name_of(cls) if is_ours(cls) else cls
        for base, key in keys.items()
        if issubclass(cls, base)
    }
    for name, value in field_values(settings).items():
        if isinstance(value, Rule):
            table |= table_of(value)
        elif value is not None:
            table[name] = value
    return table


def storable(value: Any) -> Any:
    """`value` in the types of TOML and JSON, with code by its `module:name`."""
    if isinstance(value, Mapping):
        return {key: storable(item) for key, item in value.items() if item is not None}
    if isinstance(value, range):
        return list(value)
    if type(value) in (list, tuple):
        return [storable(item) for item in value]
    if isinstance(value, bool | int | float | str):
        return value
    if hasattr(value, "__array__") and not isinstance(value, type):
        return np.asarray(value).tolist()
    return name_of(value) if isinstance(value, type) else user_code.name_of(value)
