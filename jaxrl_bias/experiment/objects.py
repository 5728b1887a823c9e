"""Between the sections of an experiment file and the objects that they describe."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxrl_bias.agents import AGENTS, Agent
from jaxrl_bias.core.errors import UserError, located, match_name, require
from jaxrl_bias.core.settings import Settings, field_hints, field_values, is_settings_class
from jaxrl_bias.core.validation import AUTO_TEXT, accepts_code, can_be_auto, convert, validated
from jaxrl_bias.envs import ENVIRONMENTS, Environment
from jaxrl_bias.experiment import arrays, user_code
from jaxrl_bias.experiment.axes import Entries, Entry, Section
from jaxrl_bias.rules import RULES, Rule

_NAMES = {cls: name for known in (AGENTS, ENVIRONMENTS, RULES) for name, cls in known.items()}


def is_ours(cls: type) -> bool:
    """Whether a file knows the class by a name, and not as `module:name`."""
    is_adapter = cls.__module__.startswith("jaxrl_bias.") and "/" in vars(cls).get("name", "")
    return cls in _NAMES or is_adapter


def name_of(cls: Any) -> str:
    """What a file calls a rule, agent or environment, or any other class."""
    if is_ours(cls):
        return _NAMES.get(cls) or cls.name
    return user_code.reference_to(cls.made_from() if issubclass(cls, Settings) else cls)


def as_sections(value: Any, within: str = "") -> Any:
    """A copy of a document in which each object has become the section that describes it.

    `within` is the key that holds `value`. An object that is itself a setting, such as a rule
    inside another, stays an object.
    """
    if isinstance(value, Settings):
        return section_of(value, auto=isinstance(value, Agent | Rule))
    if not isinstance(value, Mapping):
        return value if (array := arrays.as_large(value)) is None else array
    section: Section = {}
    for key, item in value.items():
        if key in ("rule", "name") and isinstance(item, Settings):
            section = as_sections(item) | section
        elif key == "seeds" and isinstance(item, range) and item.step == 1:
            section[key] = f"{item.start}:{item.stop}"
        elif str(key).casefold() == "sweep" and isinstance(item, Mapping):
            section[key] = {str(name): _as_axis(axis) for name, axis in item.items()}
        elif isinstance(item, Settings) and not _names_a_section(str(key), within):
            section[str(key)] = item
        else:
            section[str(key)] = as_sections(item, str(key))
    return section


def _names_a_section(key: str, within: str) -> bool:
    return within.casefold() == "agents" or key.casefold() in ("env", "evaluation", "defaults")


def _as_axis(axis: Any) -> Any:
    if isinstance(axis, np.ndarray | jax.Array) and axis.ndim:
        axis = np.asarray(axis).tolist() if axis.ndim == 1 else list(np.asarray(axis))
    if type(axis) not in (list, tuple):
        return axis
    return [value if isinstance(value, Settings) else as_sections(value) for value in axis]


def section_of(settings: Settings, auto: bool = False) -> Section:
    """Every field that is set. With `auto` the others too, so that no [defaults] fill them in."""
    cls = type(settings)
    keys = {Agent: "type", Rule: "rule", Environment: "name"}
    section: Section = {
        key: name_of(cls) if is_ours(cls) else cls
        for base, key in keys.items()
        if issubclass(cls, base)
    }
    for name, value in field_values(settings).items():
        if name == "rule" and isinstance(settings, Agent) and isinstance(value, Rule):
            section |= section_of(value, auto)
        elif name in section:
            raise UserError(f"{cls.__name__}: no field may be called {name}; rename it")
        elif value is not None:
            section[name] = value if isinstance(value, Settings) else as_sections(value)
        elif auto and can_be_auto(field_hints(cls)[name]):
            section[name] = AUTO_TEXT
    return section


def storable(value: Any, large: Callable[[np.ndarray], Any] = arrays.file_name) -> Any:
    """`value` in the types of TOML and JSON: code by its name, and an array as `large` gives it."""
    if isinstance(value, Mapping):
        return {key: storable(item, large) for key, item in value.items() if item is not None}
    if type(value) in (list, tuple, range):
        return [storable(item, large) for item in value]
    if isinstance(value, bool | int | float | str):
        return value
    if is_code(value):
        return name_of(value) if isinstance(value, type) else user_code.reference_to(value)
    array = arrays.as_large(value)
    return np.asarray(value).tolist() if array is None else large(array)


def is_code(value: Any) -> bool:
    """Whether one of a document's values is an object of the user's, and not data."""
    is_plain = isinstance(value, bool | int | float | str | range | None)
    return not (is_plain or arrays.is_array(value))


def values_in(value: Any) -> Iterator[Any]:
    """Every single value of a document."""
    if type(value) in (dict, list, tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from values_in(item)
    else:
        yield value


def read_settings(point: Entries, hints: Mapping[str, Any]) -> tuple[Section, Section]:
    """A point's checked values, and the swept ones as they are shown."""
    settings, swept = {}, {}
    for entry in point.values():
        with located(entry.section):
            name = match_name(entry.key, hints, "key")
        with located(f"{entry.section}.{name}"):
            (value,) = entry.values
            code = read_code(value) if accepts_code(hints[name]) else value
            code = code() if is_settings_class(code) else code  # a file names it by its class
            settings[name] = convert(code, hints[name])
        if entry.swept:
            is_shown_as_given = code is not value or settings[name] is None
            swept[name] = storable(value if is_shown_as_given else settings[name])
    return settings, swept


def read_class(entry: Entry | None, known: Mapping[str, type], base: type) -> Any:
    """The class that an entry names: one of the `known`, or the user's own."""
    if entry is None:
        return None
    with located(f"{entry.section}.{entry.key}"):
        cls = read_code(entry.values[0])
        if isinstance(cls, str):
            return known[match_name(cls, known, base.__name__.lower())]
        require(
            isinstance(cls, type) and issubclass(cls, base),
            f"expected a name or a subclass of {base.__name__}, got {entry.values[0]!r}",
        )
        return cls


def read_code(value: Any) -> Any:
    if user_code.is_description(value):
        raise UserError(
            f"{value} was a Python object that no file can make again. Run the experiment from "
            "Python, or give the object a name in a module and write that here as module:name. "
            "jb.load_policy takes a task's object as env"
        )
    return user_code.resolve(value) if user_code.is_reference(value) else value


def construct(cls: Any, settings: Section) -> Any:
    """A checked instance."""
    for field in dataclasses.fields(cls):
        if field.name not in settings and field.default is field.default_factory:  # both MISSING
            raise UserError(f"needs a value for {field.name}")
    return validated(cls(**settings))


def shown_name(entry: Entry, cls: type) -> str:
    """Our own name for a class, and the user's for theirs."""
    return name_of(cls) if is_ours(cls) else storable(entry.values[0])
