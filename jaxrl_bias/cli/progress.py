"""A live bar on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import logging
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich import progress as bars
from rich.console import Console

from jaxrl_bias.core.text import duration_text

if TYPE_CHECKING:
    from jaxrl_bias.engine.runner import Progress

_FIRST_LINE_SECONDS, _LINE_SECONDS = 1.0, 5.0
_REMEMBERED = 20


@contextmanager
def showing_progress() -> Iterator[Callable[[Progress], None]]:
    if not sys.stderr.isatty():
        yield _plain_lines()
        return
    columns = bars.BarColumn(), bars.TextColumn("{task.description}")
    bar = bars.Progress(*columns, console=Console(stderr=True))
    task = bar.add_task("")

    describe = _describer()

    def show(progress: Progress) -> None:
        bar.update(
            task, total=progress.total, completed=progress.done, description=describe(progress)
        )
        bar.start()

    try:
        yield show
    finally:
        bar.stop()


@contextmanager
def showing_rules() -> Iterator[Callable[[str, float], None]]:
    """For `score`: the rule in training, in the place of each experiment's own messages."""
    log = logging.getLogger("jaxrl_bias")
    level, console, shown = log.level, Console(stderr=True), set()
    columns = (
        bars.BarColumn(),
        bars.TimeElapsedColumn(),
        bars.TextColumn("{task.description}", markup=False),
    )
    bar = bars.Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task("", total=1)

    def show(rule: str, share: float) -> None:
        bar.update(task, completed=share, description=rule)
        if bar.disable and rule not in shown:
            print(f"{share:4.0%}  {rule}", file=sys.stderr, flush=True)
        shown.add(rule)

    log.setLevel(logging.WARNING)
    try:
        with bar:
            yield show
    finally:
        log.setLevel(level)


def _plain_lines() -> Callable[[Progress], None]:
    due, describe = 0.0, _describer()

    def show(progress: Progress) -> None:
        nonlocal due
        text, due = describe(progress), due or progress.seconds + _FIRST_LINE_SECONDS
        if progress.seconds >= due or _is_done(progress):
            print(text, file=sys.stderr, flush=True)
            # An overnight log gets a line a minute, not thousands.
            due = progress.seconds + min(max(_LINE_SECONDS, progress.seconds / 20), 60)

    return show


def _describer() -> Callable[[Progress], str]:
    """The rate is that of the last calls, since a warm-up says nothing of what follows it."""
    recent: deque[tuple[float, float]] = deque(maxlen=_REMEMBERED)

    def describe(progress: Progress) -> str:
        done, seconds = recent[0] if recent and not _is_done(progress) else (0.0, 0.0)
        recent.append((progress.done, progress.seconds))
        rate = (progress.done - done) / (progress.seconds - seconds)
        left = duration_text((progress.total - progress.done) / max(rate, 1e-9))
        timing = f"took {duration_text(progress.seconds)}" if _is_done(progress) else f"{left} left"
        return f"{progress.done / progress.total:4.0%}  {rate:,.0f} {progress.unit}s/s  {timing}"

    return describe


def _is_done(progress: Progress) -> bool:
    return progress.done >= progress.total * (1 - 1e-9) - 0.5
