"""The keys of one section, in which `sweep.` makes an axis."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxrl_bias.core.digests import array_digest
from jaxrl_bias.core.errors import located, require
from jaxrl_bias.core.settings import Settings

Section = dict[str, Any]  # a TOML table of an experiment

MAX_CONFIGURATIONS = 100_000


class Entry(NamedTuple):
    key: str  # as it was written
    values: list[Any]  # one, unless swept
    swept: bool
    section: str  # where it was written


Entries = dict[str, Entry]  # by lower-case key


def require_section(value: Any) -> Section:
    require(isinstance(value, dict), f"expected a table, got {value!r}")
    return value


def entries_of(section: Any, where: str) -> Entries:
    entries: Entries = {}

    def add(key: str, values: list[Any], swept: bool) -> None:
        require(key.casefold() not in entries, f"{key} is given twice, or both set and swept")
        entries[key.casefold()] = Entry(key, values, swept, where)

    with located(where):
        for key, value in require_section(section).items():
            if key.casefold() != "sweep":
                add(key, [value], swept=False)
                continue
            require(isinstance(value, dict), "write a sweep as sweep.<setting> = [...]")
            for name, axis in value.items():
                with located(f"sweep.{name}"):
                    add(name, _axis(axis), swept=True)
    return entries


def points(entries: Entries) -> Iterator[Entries]:
    """Each combination of the swept values, as entries of one value."""
    require_size(count_points(entries))
    for values in itertools.product(*(entry.values for entry in entries.values())):
        chosen = zip(entries.items(), values, strict=True)
        yield {key: entry._replace(values=[value]) for (key, entry), value in chosen}


def count_points(entries: Entries) -> int:
    return math.prod(len(entry.values) for entry in entries.values())


def partition(entries: Entries, keys: Iterable[str]) -> tuple[Entries, Entries]:
    """The entries with these keys, and the rest."""
    wanted = {key.casefold() for key in keys}
    inside = {key: entry for key, entry in entries.items() if key in wanted}
    return inside, {key: entry for key, entry in entries.items() if key not in inside}


def require_size(configurations: int) -> None:
    require(
        configurations <= MAX_CONFIGURATIONS,
        f"the sweeps make {configurations:,} configurations or more, and the limit is "
        f"{MAX_CONFIGURATIONS:,}; sweep fewer values",
    )


def _axis(values: Any) -> list[Any]:
    require(isinstance(values, list | tuple | range), f"expected a list of values, got {values!r}")
    require(len(values), "the sweep is empty")
    require_size(len(values))
    require(
        not any(isinstance(value, Settings) for value in values),
        "sweep names or classes and their settings, not ready-made objects",
    )
    distinct = set(map(_comparable, values))
    require(len(distinct) == len(values), "the sweep holds a value twice")
    return list(values)


def _comparable(value: Any) -> str:
    if isinstance(value, np.ndarray):  # whose repr leaves out the middle
        return array_digest(value)
    return repr(float(value) if type(value) is int else value)
