"""The keys of one section, in which `sweep.` makes an axis."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl_bias.core.digests import array_digest
from jaxrl_bias.core.errors import located, require
from jaxrl_bias.core.settings import Settings

Section = dict[str, Any]  # a TOML table of an experiment

MAX_CONFIGURATIONS = 100_000
TOGETHER = "together"  # `sweep.together = true` pairs a section's lists, and does not cross them


class Entry(NamedTuple):
    key: str  # as it was written
    values: list[Any]  # one, unless swept
    swept: bool
    section: str  # where it was written
    together: bool = False  # it varies in step with the section's other sweeps


Entries = dict[str, Entry]  # by lower-case key


def require_section(value: Any) -> Section:
    require(isinstance(value, dict), f"expected a table, got {value!r}")
    return value


def entries_of(section: Any, where: str) -> Entries:
    entries: Entries = {}

    def add(key: str, values: list[Any], swept: bool, together: bool = False) -> None:
        require(key.casefold() not in entries, f"{key} is given twice, or both set and swept")
        entries[key.casefold()] = Entry(key, values, swept, where, together)

    with located(where):
        for key, value in require_section(section).items():
            if key.casefold() != "sweep":
                add(key, [value], swept=False)
                continue
            require(isinstance(value, dict), "write a sweep as sweep.<setting> = [...]")
            axes, together = _axes(value)
            for name, values in axes.items():
                add(name, values, swept=True, together=together)
    return entries


def points(entries: Entries) -> Iterator[Entries]:
    """Each combination of the swept values, as entries of one value."""
    require_size(count_points(entries))
    axes = _places(entries)
    for places in itertools.product(*axes.values()):
        place = dict(zip(axes, places, strict=True))
        yield {k: e._replace(values=[e.values[place[_axis_of(e)]]]) for k, e in entries.items()}


def count_points(entries: Entries) -> int:
    return math.prod(map(len, _places(entries).values()))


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


def _axis_of(entry: Entry) -> tuple[str, str]:
    return entry.section, "" if entry.together else entry.key


def _places(entries: Entries) -> dict[tuple[str, str], Sequence[int]]:
    """Along each axis. An agent that takes only some of the lists in step may find repeats."""
    places: dict[tuple[str, str], Sequence[int]] = {}
    for entry in entries.values():
        axis = _axis_of(entry)
        places[axis] = range(len(entry.values))
        if entry.together:
            lists = (map(_comparable, e.values) for e in entries.values() if _axis_of(e) == axis)
            places[axis] = list({row: i for i, row in enumerate(zip(*lists, strict=True))}.values())
    return places


def _axes(sweep: Section) -> tuple[dict[str, list[Any]], bool]:
    """A sweep's lists by setting, and whether they go together."""
    axes, together = {}, False
    for name, given in sweep.items():
        with located(f"sweep.{name}"):
            if name.casefold() == TOGETHER and isinstance(given, bool):
                together = given
            else:
                axes[name] = _axis(given)
    if together:
        _require_in_step(axes)
        return axes, True
    for name, values in axes.items():
        distinct = set(map(_comparable, values))
        require(len(distinct) == len(values), f"sweep.{name}: the sweep holds a value twice")
    return axes, False


def _require_in_step(axes: dict[str, list[Any]]) -> None:
    with located(f"sweep.{TOGETHER}"):
        kinds = {"name", "type", "rule"} & set(map(str.casefold, axes))
        require(not kinds, f"{' and '.join(sorted(kinds))} cannot go in step with settings")
        lengths = ", ".join(f"{name} has {len(values)}" for name, values in axes.items())
        require(len(set(map(len, axes.values()))) < 2, f"the lists differ in length: {lengths}")
        rows = [tuple(map(_comparable, row)) for row in zip(*axes.values(), strict=True)]
        require(len(set(rows)) == len(rows), "the sweep holds a combination twice")


def _axis(values: Any) -> list[Any]:
    require(isinstance(values, list | tuple | range), f"expected a list of values, got {values!r}")
    require(len(values), "the sweep is empty")
    require_size(len(values))
    require(
        not any(isinstance(value, Settings) for value in values),
        "sweep names or classes and their settings, not ready-made objects",
    )
    return list(values)


def _comparable(value: Any) -> str:
    if isinstance(value, np.ndarray):  # whose repr leaves out the middle
        return array_digest(value)
    return repr(float(value) if type(value) is int else value)
