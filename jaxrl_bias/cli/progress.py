"""A live bar on a terminal, and plain lines anywhere else."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console

from jaxrl_bias.engine.forecast import duration_text
from jaxrl_bias.engine.runner import Progress

_LINE_SECONDS = 5.0


@contextmanager
def showing_progress() -> Iterator[Callable[[Progress], None]]:
    if not sys.stderr.isatty():
        yield _plain_lines()
        return
    columns = bars.BarColumn(), bars.TextColumn("{task.description}")
    bar = bars.Progress(*columns, console=Console(stderr=True))
    task = bar.add_task("")

    def show(progress: Progress) -> None:
        bar.update(task, total=progress.total, completed=progress.done, description=_text(progress))
        bar.start()

    try:
        yield show
    finally:
        bar.stop()


def _plain_lines() -> Callable[[Progress], None]:
    due = time.monotonic()

    def show(progress: Progress) -> None:
        nonlocal due
        if (progress.seconds > 0.5 and time.monotonic() >= due) or _is_done(progress):
            print(_text(progress), file=sys.stderr, flush=True)
            # An overnight log gets a line a minute or so, not thousands.
            due = time.monotonic() + min(max(_LINE_SECONDS, progress.seconds / 20), 60)

    return show


def _is_done(progress: Progress) -> bool:
    return progress.done >= progress.total * (1 - 1e-9) - 0.5


def _text(progress: Progress) -> str:
    rate = progress.done / progress.seconds
    left = (progress.total - progress.done) / max(rate, 1e-9)
    timing = (
        f"took {duration_text(progress.seconds)}"
        if _is_done(progress)
        else f"{duration_text(left)} left"
    )
    return f"{progress.done / progress.total:4.0%}  {rate:,.0f} {progress.unit}s/s  {timing}"
