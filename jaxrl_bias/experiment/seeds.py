"""Sets of seeds, held as ranges so that a billion cost no more than ten."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxrl_bias.core.errors import UserError, require

MAX_SEED = 2**31 - 1


@dataclass(frozen=True)
class Seeds:
    ranges: tuple[range, ...] = ()  # ascending, with gaps between them

    @classmethod
    def of(cls, ranges: Iterable[range]) -> "Seeds":
        joined: list[range] = []
        for part in sorted(filter(None, ranges), key=lambda part: part.start):
            if joined and part.start <= joined[-1].stop:
                joined[-1] = range(joined[-1].start, max(joined[-1].stop, part.stop))
            else:
                joined.append(part)
        return cls(tuple(joined))

    @classmethod
    def of_array(cls, seeds: np.ndarray) -> "Seeds":
        """From distinct seeds in ascending order."""
        parts = np.split(seeds, np.flatnonzero(np.diff(seeds) > 1) + 1)
        return cls(tuple(range(int(part[0]), int(part[-1]) + 1) for part in parts if len(part)))

    @classmethod
    def stored(cls, text: str) -> "Seeds":
        """The inverse of `str`, which gives no text for no seeds."""
        return cls.parse(text) if text else cls()

    @classmethod
    def parse(cls, given: Any) -> "Seeds":
        """From a count, "A:B", or several such ranges with commas between them."""
        ranges = []
        for part in str(given).split(","):
            start, colon, end = part.rpartition(":")
            try:
                first, stop = float(start if colon else 0), float(end)
            except ValueError:
                raise UserError(f'expected a count or a range "A:B", got {given!r}') from None
            require(colon or part == str(given), f'expected a count or "A:B", got {given!r}')
            require(first % 1 == stop % 1 == 0, f"expected whole numbers, got {given!r}")
            require(0 <= first < stop, f"{given!r} holds no seed; a range A:B needs 0 <= A < B")
            require(stop <= MAX_SEED + 1, f"seeds go up to {MAX_SEED:,}, got {given!r}")
            ranges.append(range(int(first), int(stop)))
        return cls.of(ranges)

    def __len__(self) -> int:
        return sum(map(len, self.ranges))

    def __contains__(self, seed: int) -> bool:
        return any(seed in part for part in self.ranges)

    def __str__(self) -> str:
        return ",".join(f"{part.start}:{part.stop}" for part in self.ranges)

    def __or__(self, other: "Seeds") -> "Seeds":
        return Seeds.of(self.ranges + other.ranges)

    def __and__(self, other: "Seeds") -> "Seeds":
        pairs = ((a, b) for a in self.ranges for b in other.ranges)
        return Seeds.of(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)

    def __sub__(self, other: "Seeds") -> "Seeds":
        edges = [
            0,
            *(edge for part in other.ranges for edge in (part.start, part.stop)),
            MAX_SEED + 1,
        ]
        return self & Seeds.of(map(range, edges[::2], edges[1::2]))

    def first(self, count: int) -> "Seeds":
        taken = []
        for part in self.ranges:
            taken.append(part[:count])
            count -= len(taken[-1])
        return Seeds.of(taken)

    def locate(self, seeds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For those of `seeds` that are in this set: their places there, and in `array()`."""
        starts, sizes = np.array([(0, 0), *((part.start, len(part)) for part in self.ranges)]).T
        part = np.searchsorted(starts, seeds, "right") - 1
        inside = np.flatnonzero(seeds - starts[part] < sizes[part])
        return inside, (seeds - starts[part] + (np.cumsum(sizes) - sizes)[part])[inside]

    def array(self) -> np.ndarray:
        return np.concatenate([np.arange(0), *(np.arange(r.start, r.stop) for r in self.ranges)])
