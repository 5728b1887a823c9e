"""The simulators that live on the host, which a compiled program knows only by number."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

POOLS: dict[int, Any] = {}
_numbers = itertools.count()


def register(pool: Any) -> int:
    number = next(_numbers)
    POOLS[number] = pool
    return number


@contextmanager
def released_after() -> Iterator[None]:
    """Free the pools that are opened inside."""
    earlier = set(POOLS)
    try:
        yield
    finally:
        for number in set(POOLS) - earlier:
            del POOLS[number]
