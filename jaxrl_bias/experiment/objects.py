"""Between the sections of an experiment file and the objects that they describe."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxrl_bias.agents import AGENTS, Agent
from jaxrl_bias.core.errors import UserError, located, match_name, require
from jaxrl_bias.core.settings import Settings, field_values
from jaxrl_bias.core.validation import accepts_code, convert, validated
from jaxrl_bias.envs import ENVIRONMENTS, Environment
from jaxrl_bias.experiment import user_code
from jaxrl_bias.experiment.axes import Entries, Entry, Section
from jaxrl_bias.rules import RULES, Rule

_NAMES = {cls: name for known in (AGENTS, ENVIRONMENTS, RULES) for name, cls in known.items()}


def is_ours(cls: type) -> bool:
    """Whether a file knows the class by a name, and not as `module:name`."""
    return cls in _NAMES or (issubclass(cls, Environment) and "/" in vars(cls).get("name", ""))


def name_of(cls: Any) -> str:
    """What a file calls a rule, agent or environment."""
    return (_NAMES.get(cls) or cls.name) if is_ours(cls) else user_code.name_of(cls)


def as_sections(value: Any) -> Any:
    """A copy of a document in which each object has become the section that describes it."""
    if isinstance(value, Settings):
        return section_of(value)
    if not isinstance(value, Mapping):
        return value
    if isinstance(seeds := value.get("seeds"), range) and seeds.step == 1:
        value = {**value, "seeds": f"{seeds.start}:{seeds.stop}"}
    given = [v for key, v in value.items() if key in ("rule", "name") and isinstance(v, Settings)]
    section = {
        str(key): as_sections(v) for key, v in value.items() if not any(v is x for x in given)
    }
    return {key: v for x in given for key, v in section_of(x).items()} | section


def section_of(settings: Settings) -> Section:
    """Every field that is set, so that no [defaults] section changes what an object says."""
    cls = type(settings)
    keys = {Agent: "type", Rule: "rule", Environment: "name"}
    section = {
        key: name_of(cls) if is_ours(cls) else cls
        for base, key in keys.items()
        if issubclass(cls, base)
    }
    for name, value in field_values(settings).items():
        if isinstance(value, Rule):
            section |= section_of(value)
        elif value is not None:
            section[name] = value
    return section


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


def values_in(value: Any) -> Iterator[Any]:
    """Every single value of a document."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from values_in(item)
    else:
        yield value


class Reader(NamedTuple):
    """From entries to checked values, classes and the user's own code."""

    folder: Path  # where `module:name` is looked for first

    def settings(self, point: Entries, hints: Mapping[str, Any]) -> tuple[Section, Section]:
        """A point's checked values, and the swept ones as they are shown."""
        settings, swept = {}, {}
        for entry in point.values():
            with located(entry.section):
                name = match_name(entry.key, hints, "key")
            with located(f"{entry.section}.{name}"):
                (value,) = entry.values
                code = self.code(value) if accepts_code(hints[name]) else value
                settings[name] = convert(code, hints[name])
            if entry.swept:
                swept[name] = storable(settings[name] if code is value else value)
        return settings, swept

    def subclass(self, entry: Entry | None, known: Mapping[str, type], base: type) -> Any:
        """The class that an entry names: one of the `known`, or the user's own."""
        if entry is None:
            return None
        with located(f"{entry.section}.{entry.key}"):
            cls = self.code(entry.values[0])
            if isinstance(cls, str):
                return known[match_name(cls, known, base.__name__.lower())]
            require(
                isinstance(cls, type) and issubclass(cls, base),
                f"expected a name or a subclass of {base.__name__}, got {entry.values[0]!r}",
            )
            return cls

    def code(self, value: Any) -> Any:
        return user_code.resolve(value, self.folder) if user_code.is_reference(value) else value


def construct(cls: Any, settings: Section) -> Any:
    """A checked instance."""
    for field in dataclasses.fields(cls):
        if field.name not in settings and field.default is field.default_factory:  # both MISSING
            raise UserError(f"needs a value for {field.name}")
    return validated(cls(**settings))


def shown_name(entry: Entry, cls: type) -> str:
    """Our own name for a class, and the user's for theirs."""
    return name_of(cls) if is_ours(cls) else storable(entry.values[0])
