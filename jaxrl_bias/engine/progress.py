"""What a running sweep tells its caller."""

from typing import Any, NamedTuple


class Record(NamedTuple):
    """One configuration at one record, over the seeds that have reached it."""

    agent: str
    env: str
    settings: dict[str, Any]  # the swept ones
    time: int  # the step or episode
    seeds: int
    metrics: dict[str, float]  # means


class Progress(NamedTuple):
    """Steps or episodes, summed over runs."""

    done: float
    total: int
    unit: str
    seconds: float  # of training, without compilation


def duration_text(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("h", 3_600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"
