"""One wave: its runs on the devices, and their records on the host until it is done."""

import bisect
import functools
import hashlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxrl_bias.engine import devices as machine
from jaxrl_bias.engine.groups import Group
from jaxrl_bias.engine.layout import Block, Shape
from jaxrl_bias.engine.plan import legs_per_call
from jaxrl_bias.engine.program import Lanes, Program, Report
from jaxrl_bias.experiment.seeds import Seeds
from jaxrl_bias.results.moments import ROWS, Moments
from jaxrl_bias.results.result import Result
from jaxrl_bias.training.loop import Run


class Part:
    """One group's share of a wave. Groups of unequal length advance in proportion, by ticks."""

    def __init__(
        self, group: Group, blocks: list[Block], shape: Shape, kept: Seeds, ticks: int
    ) -> None:
        self.group, self.blocks, self.ticks = group, blocks, ticks
        self.lanes = Lanes(np.zeros(shape.blocks, np.int32), np.full(shape, -1, np.int32))
        for i, block in enumerate(blocks):
            self.lanes.configuration[i] = block.configuration
            self.lanes.seeds[i, : len(block.seeds)] = block.seeds.array()
        # Kept seeds are the experiment's first, so they are the first of any block too.
        self.kept = [len(block.seeds & kept) for block in blocks]
        self.is_kept = np.arange(shape.width) < np.array(self.kept, int)[:, None]
        records = len(group.schedule.times)
        self.sums = np.zeros((len(blocks), ROWS, records, group.columns), np.float32)
        self.curves = np.full((sum(self.kept), records, len(group.scalars)), np.nan, np.float32)
        self.table: np.ndarray | None = None

    def time_at(self, tick: int) -> int:
        return tick * self.group.schedule.length // self.ticks

    def tick_at(self, time: int) -> int:
        return -(-time * self.ticks // self.group.schedule.length)

    def records_by(self, tick: int) -> int:
        return bisect.bisect_right(self.group.schedule.times, self.time_at(tick))

    def furthest(self, tick: int) -> int:
        """The last tick that one call can reach."""
        times = self.group.schedule.times
        beyond = self.records_by(tick) + legs_per_call(self.group) - 1
        return self.tick_at(times[beyond - 1]) if beyond < len(times) else self.ticks

    def legs(self, start: int, stop: int) -> np.ndarray:
        schedule = self.group.schedule
        due = slice(self.records_by(start), self.records_by(stop))
        amounts = np.diff([self.time_at(start), *schedule.times[due], self.time_at(stop)])
        legs = np.zeros((legs_per_call(self.group), 3), np.int32)
        legs[: len(amounts), 0] = amounts
        legs[: len(amounts) - 1, 1] = 1
        legs[: len(amounts) - 1, 2] = schedule.evaluated[due]
        return legs

    def take(self, report: Report, start: int, stop: int) -> None:
        first, last = self.records_by(start), self.records_by(stop)
        used = len(self.blocks)
        if used and last > first:
            self.sums[:, :, first:last] = machine.fetch(report.moments)[:used, :, : last - first]
            if self.curves.size:
                curves = machine.fetch(report.curves)[:used, :, : last - first]
                self.curves[:, first:last] = curves[self.is_kept]
        if used and stop == self.ticks and report.table is not None:
            self.table = machine.fetch(report.table)

    def add_to(self, results: Sequence[Result]) -> None:
        """Add what has been recorded so far to the results of the whole grid."""
        group = self.group
        curves = np.split(self.curves, np.cumsum(self.kept))
        for i, block in enumerate(self.blocks):
            result = results[group.indices[block.configuration]]
            packed = Moments.from_device(self.sums[i])
            result.add_moments(
                {name: packed.at((slice(None), place)) for name, place in group.places.items()},
                None if self.table is None else Moments.from_device(self.table[i]),
            )
            if self.kept[i]:
                own = dict(zip(group.scalars, np.moveaxis(curves[i], 2, 0), strict=True))
                result.add_curves(self.lanes.seeds[i, : self.kept[i]], own)

    def owners(self) -> Iterator[tuple[int, Seeds]]:
        """Each block's configuration in the whole grid, and its seeds."""
        return ((self.group.indices[block.configuration], block.seeds) for block in self.blocks)


class Wave:
    def __init__(self, program: Program, blocks: Sequence[list[Block]], kept: Seeds) -> None:
        self.program = program
        self.ticks = max(group.schedule.length for group in program.groups)
        self.tick = 0
        self.restarts = 0
        self.parts = [
            Part(group, own, shape, kept, self.ticks)
            for group, own, shape in zip(program.groups, blocks, program.shapes, strict=True)
        ]
        self.lanes = machine.place([part.lanes for part in self.parts], program.split)
        self.runs: Any = None

    @property
    def done(self) -> bool:
        return self.tick == self.ticks

    @property
    def work(self) -> int:
        """Its steps or episodes, summed over runs."""
        return sum(
            len(s) * part.group.schedule.length for part in self.parts for _, s in part.owners()
        )

    @property
    def identity(self) -> str:
        owners = [[(i, str(seeds)) for i, seeds in part.owners()] for part in self.parts]
        return hashlib.sha256(repr((owners, self.program.shapes)).encode()).hexdigest()

    def compile(self) -> None:
        """Compile the program now, so that training's clock and signals need not wait for it."""
        program = self.program
        legs = [part.legs(0, 0) for part in self.parts]
        with ThreadPoolExecutor(1) as pool:  # XLA compiles one while Python traces the other
            start = pool.submit(program.start.lower(program.tasks, self.lanes).compile)
            advance = program.advance.lower(program.tasks, self.lanes, self.shapes(), legs)
            program.advance, program.start = advance.compile(), start.result()

    def shapes(self) -> list[Run]:
        """The shapes of its state."""

        def batched(shape: Shape, leaf: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(
                (*shape, *leaf.shape), leaf.dtype, sharding=self.program.split
            )

        pairs = zip(self.program.groups, self.program.shapes, strict=True)
        return [
            jax.tree.map(functools.partial(batched, shape), group.run) for group, shape in pairs
        ]

    def skip_warm_up(self) -> None:
        """For timing only: wind the clocks on to where every agent learns."""
        self.tick = min(max(self.dearer_at(), default=0), self.ticks - 1)
        clocks = zip(self.runs, self.parts, strict=True)
        self.runs = [r._replace(steps=r.steps + part.time_at(self.tick)) for r, part in clocks]

    def begin(self) -> None:
        self.runs = self.program.start(self.program.tasks, self.lanes)

    def reopen(self) -> None:
        """After a restore: give the runs that have lost their simulators new ones."""
        if not all(group.first.task.env.is_pure for group in self.program.groups):
            self.runs = self.program.reopen(self.program.tasks, self.lanes, self.runs)
            self.restarts += 1

    def dearer_at(self) -> list[int]:
        """The ticks at which some group begins to learn."""
        return [
            part.tick_at(part.group.first_update) for part in self.parts if part.group.first_update
        ]

    def advance(self, ticks: int) -> None:
        """Train for at most this many ticks."""
        start = self.tick
        ahead = [tick for tick in self.dearer_at() if tick > start]
        stop = min(start + ticks, *ahead, *(part.furthest(start) for part in self.parts))
        legs = [part.legs(start, stop) for part in self.parts]
        outputs = self.program.advance(self.program.tasks, self.lanes, self.runs, legs)
        self.runs = [runs for runs, _ in outputs]
        for part, (runs, report) in zip(self.parts, outputs, strict=True):
            runs.steps.block_until_ready()
            part.take(report, start, stop)
        self.tick = stop

    def add_to(self, results: Sequence[Result]) -> None:
        for part in self.parts:
            part.add_to(results)
            for index, seeds in part.owners():
                if self.done:
                    results[index].finished |= seeds
                if not part.group.first.task.env.is_pure:
                    results[index].restarts += self.restarts * len(seeds)

    def buffers(self) -> list[np.ndarray]:
        """What the host holds of it, to be saved or filled in place."""
        return [array for part in self.parts for array in (part.sums, part.curves) if array.size]
