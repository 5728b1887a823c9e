"""Wall-clock matters of a running sweep: the length of a call, periodic tasks, and signals."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

CALL_SECONDS = 1.0  # between chances to show progress and to answer a signal
_LONGEST_SECONDS = 15.0  # of training in one call, whatever its fixed cost
_TRAINING_PER_FIXED_COST = 9
_GROWTH = 8
_PERIODIC_SHARE = 0.02


class Interrupted(KeyboardInterrupt):
    """A signal stopped the sweep, and its state is saved."""

    def __init__(self, number: int) -> None:
        super().__init__("stopped and saved; the same command resumes")
        self.signal = number


class Pace:
    """How much training to ask of a program, so that a call takes about `CALL_SECONDS`.

    A call may have a fixed cost that less training would not lower. The shortest call so far
    bounds that cost, and calls are made long enough for it to be a small share of them.
    """

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        """Forget the calls so far, as when steps are about to cost more."""
        self.amount, self._shortest = 1, math.inf

    def adjust(self, done: int, seconds: float) -> None:
        """After a call that took `seconds` for `done`, which may be less than was asked."""
        self._shortest = min(self._shortest, seconds)
        training = min(_TRAINING_PER_FIXED_COST * self._shortest, _LONGEST_SECONDS)
        fitting = int(done * max(self._shortest + training, CALL_SECONDS) / max(seconds, 1e-9))
        self.amount = max(1, min(fitting, max(self.amount, _GROWTH * done)))


class Periodic:
    """A task done now and then: at a `period`, or else as often as keeps it cheap."""

    def __init__(self, shortest: float, period: float | None = None) -> None:
        self._shortest, self._period = shortest, period
        self._due = time.monotonic() + (shortest if period is None else period)

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def postpone(self, seconds: float) -> None:
        self._due += seconds

    @contextmanager
    def doing(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        now = time.monotonic()
        affordable = max(self._shortest, (now - began) / _PERIODIC_SHARE)
        self._due = now + (affordable if self._period is None else self._period)


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collect SIGTERM and Ctrl-C in a list. A second Ctrl-C has its usual effect at once."""
    received: list[int] = []
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    previous = {number: signal.getsignal(number) or signal.SIG_DFL for number in numbers}

    def note(number: int, frame: FrameType | None) -> None:
        received.append(number)
        if number == signal.SIGINT:
            signal.signal(number, previous[signal.SIGINT])

    for number in numbers:
        signal.signal(number, note)
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
