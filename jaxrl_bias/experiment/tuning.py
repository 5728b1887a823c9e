"""The settings that `score` tries for a rule: equally many for each, spread over its ranges."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import qmc

from jaxrl_bias.core.errors import UserError, located, require
from jaxrl_bias.core.settings import field_hints
from jaxrl_bias.core.validation import convert, match_keys
from jaxrl_bias.experiment.axes import Section
from jaxrl_bias.experiment.objects import construct
from jaxrl_bias.rules import Rule

_DRAWS = 64  # for each candidate, of which the first valid ones are taken


class Range(NamedTuple):
    low: float
    high: float

    def at(self, share: float) -> float:
        """Evenly spaced, or geometrically if the range spans a factor of ten. To two digits."""
        if 0 < 10 * self.low <= self.high:
            value = self.low * (self.high / self.low) ** share
        else:
            value = self.low + (self.high - self.low) * share
        digits = 1 - math.floor(math.log10(min(abs(value) or 1, self.high - self.low)))
        return min(max(round(value, digits), self.low), self.high)


class Choice(NamedTuple):
    values: Sequence[Any]

    def at(self, share: float) -> Any:
        return self.values[int(share * len(self.values))]


Space = Mapping[str, Range | Choice]  # by setting


def rule_space(rule: type[Rule], ends_only: bool) -> dict[str, Range | Choice]:
    """A class's own `ranges`, and those of its bases for the fields that it leaves as they were.

    Each value of a whole number is compiled. With `ends_only`, just its least and most are tried.
    """
    declared: Section = {}
    for cls in reversed(rule.__mro__):
        kept = {name: given for name, given in declared.items() if not _changes(cls, name)}
        declared = kept | _own_ranges(cls)
    hints, space = field_hints(rule), {}
    for name, given in sorted(declared.items()):
        with located(f"ranges: {name}"):
            space[name] = _read(given, hints[name], ends_only)
    return space


def candidates(
    rule: type[Rule], fixed: Section, of_agent: Space, of_rule: Space, count: int
) -> list[Section]:
    """The first `count` points of Sobol's sequence that make a valid rule.

    The agent's settings come first, so every rule meets the same step sizes and explorations.
    """
    space = {**of_agent, **of_rule}
    tuned = [name for name, axis in space.items() if axis != Choice([axis.at(0)])]
    # Half a cell further, so that a point stands for the cell about it.
    draws = (qmc.Sobol(len(tuned), scramble=False).random(_DRAWS * count) + 0.5 / count) % 1
    found, refusals = [], []
    for draw in draws.tolist():
        shares = dict(zip(tuned, draw, strict=True))
        point = {name: axis.at(shares.get(name, 0)) for name, axis in space.items()}
        try:
            construct(rule, fixed | {name: point[name] for name in of_rule})
        except UserError as error:
            refusals.append(error)
            continue
        if point not in found:
            found.append(point)
        if len(found) == count:
            return found
    raise UserError(f"too few settings within its ranges are valid: {refusals[0]}")


def _changes(cls: type, name: str) -> bool:
    """Whether a class gives an inherited field another default."""
    inherited = [getattr(base, name) for base in cls.__bases__ if hasattr(base, name)]
    return name in vars(cls) and inherited[:1] != [vars(cls)[name]]


def _own_ranges(cls: type) -> Section:
    hints = field_hints(cls) if issubclass(cls, Rule) else {}
    require("ranges" not in hints, "write ranges = {...} without an annotation")
    given = vars(cls).get("ranges", {})
    with located("ranges"):
        require(isinstance(given, Mapping), 'expected a dict, as in {"caution": (0, 1)}')
        return match_keys(given, hints, "field") if hints else dict(given)


def _read(given: Any, hint: Any, ends_only: bool) -> Range | Choice:
    """Two numbers are the ends of a range. Any other list holds the values to try."""
    is_list = isinstance(given, list | tuple | range | np.ndarray)
    values = [convert(value, hint) for value in (given if is_list else [given])]
    require(values, "has no values")
    kinds = set(map(type, values))
    if len(values) == 2 and kinds in ({float}, {int}):
        require(values[0] < values[1], f"expected (low, high), got {given!r}")
        if kinds == {float}:
            return Range(*values)
        values = sorted({*values, round(Range(*values).at(0.5))})
    return Choice(sorted({min(values), max(values)}) if ends_only and kinds == {int} else values)
