"""When a run is recorded and evaluated."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from jaxrl_bias.core.errors import located, require
from jaxrl_bias.core.integers import ceil_div
from jaxrl_bias.core.settings import Count
from jaxrl_bias.core.validation import convert

Unit = Literal["step", "episode", "variables"]  # the last is the estimator lab's

DEFAULT_RECORDS = 100
DEFAULT_EVALUATIONS = 20
MAX_RECORDS = 100_000


class Schedule(NamedTuple):
    unit: Unit
    length: int
    times: tuple[int, ...]  # of the records
    evaluated: tuple[bool, ...]  # for each record

    @property
    def work(self) -> int:
        """What one run counts for in a sweep's progress, in `work_unit`s."""
        return 1 if self.unit == "variables" else self.length

    @property
    def work_unit(self) -> str:
        return "trial" if self.unit == "variables" else self.unit


def make_schedule(
    steps: Any, episodes: Any, records: int | Sequence[int] | None, every: int | None = None
) -> Schedule:
    """`every` is the number of records from one evaluation to the next."""
    require((steps is None) != (episodes is None), "give exactly one of steps and episodes")
    unit: Unit = "episode" if steps is None else "step"
    with located(f"{unit}s"):
        length = convert(episodes if steps is None else steps, Count)
    with located("records"):
        times = _record_times(convert(records, Count | list[Count] | None), length)
    every = every or ceil_div(len(times), DEFAULT_EVALUATIONS)
    # Counted from the start, so that a run several times as long evaluates at none but these times.
    evaluated = tuple(n % every == 0 or n == len(times) for n in range(1, len(times) + 1))
    return Schedule(unit, length, times, evaluated)


def _record_times(records: int | list[int] | None, length: int) -> tuple[int, ...]:
    if isinstance(records, list):
        require(records, "the list is empty")
        require(all(a < b for a, b in pairwise(records)), "the times must increase")
        require(records[-1] <= length, f"{records[-1]} is past the run's end, {length}")
    count = len(records) if isinstance(records, list) else min(records or DEFAULT_RECORDS, length)
    require(count <= MAX_RECORDS, f"at most {MAX_RECORDS:,} are allowed, got {count:,}")
    if isinstance(records, list):
        return tuple(records)
    return tuple(length * (i + 1) // count for i in range(count))
