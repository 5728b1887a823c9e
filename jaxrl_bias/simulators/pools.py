"""Pools of simulators, which a compiled program knows only by number."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import numpy as np


class Step(NamedTuple):
    """Each field has a row for each simulator. The rows of those that did not step mean nothing."""

    observation: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    life_lost: np.ndarray


class Pool(Protocol):
    """The simulators of a batch of runs, each of which depends on its own seed alone."""

    def start(self, seeds: np.ndarray) -> np.ndarray:
        """Make the simulators anew, and give their first observations."""

    def send(self, actions: np.ndarray, awake: np.ndarray) -> None:
        """Begin a step of those that are `awake`."""

    def receive(self) -> Step: ...

    def restart(self, over: np.ndarray) -> np.ndarray:
        """The first observations of new episodes, for just those that are `over`."""

    def render(self) -> np.ndarray:
        """A picture of the first simulator."""

    def close(self) -> None: ...


Opener = Callable[[int], Pool]  # from the number of simulators

POOLS: dict[int, Pool] = {}
FAILURES: list[Exception] = []  # a running program cannot raise them, so its caller does
# Workers take a second to start, so each evaluation uses the pools of the one before.
_idle: dict[tuple[Opener, int], list[int]] = defaultdict(list)
_kinds: dict[int, tuple[Opener, int]] = {}
_numbers, _lock = itertools.count(), threading.Lock()


def take(opener: Opener, size: int) -> int:
    """The number of a pool that nothing else is using."""
    with _lock:
        if _idle[opener, size]:
            return _idle[opener, size].pop()
    number = next(_numbers)
    POOLS[number], _kinds[number] = opener(size), (opener, size)
    return number


def give_back(number: int) -> None:
    with _lock:
        _idle[_kinds[number]].append(number)


def raise_failure() -> None:
    if FAILURES:
        raise FAILURES[0]


@contextmanager
def released_after() -> Iterator[None]:
    """Close the pools that are opened inside, and raise what has gone wrong in any of them."""
    earlier = set(POOLS)
    try:
        yield
        raise_failure()
    finally:
        FAILURES.clear()
        _idle.clear()
        for number in set(POOLS) - earlier:
            del _kinds[number]
            POOLS.pop(number).close()
