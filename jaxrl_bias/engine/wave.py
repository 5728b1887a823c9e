"""One wave: its runs on the devices, and their records on the host until it is done."""

import bisect
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl_bias.core.digests import json_digest
from jaxrl_bias.core.integers import ceil_div
from jaxrl_bias.engine import devices
from jaxrl_bias.engine.groups import Group
from jaxrl_bias.engine.plan import Block, Shape, segments_per_call
from jaxrl_bias.engine.program import Assignment, Output, Program, State
from jaxrl_bias.experiment.seeds import Seeds
from jaxrl_bias.results.moments import ROWS, Moments
from jaxrl_bias.results.result import Result
from jaxrl_bias.simulators import pools


class GroupRuns:
    """One group's runs in a wave.

    Groups may differ in length. Each is always as far through its own as the wave is through `end`.
    """

    def __init__(
        self, group: Group, blocks: list[Block], shape: Shape, kept: Seeds, end: int
    ) -> None:
        self.group, self.blocks, self.end = group, blocks, end
        configurations, seeds = np.zeros(shape.blocks, np.int32), np.full(shape, -1, np.int32)
        for i, block in enumerate(blocks):
            configurations[i] = block.configuration
            seeds[i, : len(block.seeds)] = block.seeds.array()
        self.padded: Any = configurations, seeds
        # Kept seeds are the experiment's first, so they are the first of any block too.
        self.kept = [len(block.seeds & kept) for block in blocks]
        self.is_kept = np.arange(shape.width) < np.array(self.kept, int)[:, None]
        records = len(group.schedule.times)
        self.sums = np.zeros((len(blocks), ROWS, records, group.columns), np.float32)
        self.curves = np.full((sum(self.kept), records, len(group.scalars)), np.nan, np.float32)
        self.q_values: np.ndarray | None = None

    def own_time(self, wave_time: int) -> int:
        return self.group.start_time + wave_time * _span(self.group) // self.end

    def wave_time(self, own_time: int) -> int:
        return ceil_div((own_time - self.group.start_time) * self.end, _span(self.group))

    def records_by(self, wave_time: int) -> int:
        return bisect.bisect_right(self.group.schedule.times, self.own_time(wave_time))

    def furthest(self, wave_time: int) -> int:
        """Where one call must stop, since it has room for only so many records."""
        times = self.group.schedule.times
        beyond = self.records_by(wave_time) + segments_per_call(self.group) - 1
        return self.wave_time(times[beyond - 1]) if beyond < len(times) else self.end

    def segments(self, start: int, stop: int) -> np.ndarray:
        schedule = self.group.schedule
        due = slice(self.records_by(start), self.records_by(stop))
        amounts = np.diff([self.own_time(start), *schedule.times[due], self.own_time(stop)])
        segments = np.zeros((segments_per_call(self.group), 3), np.int32)
        segments[: len(amounts), 0] = amounts
        segments[: len(amounts), 1] = [*range(due.start, due.stop), -1]
        segments[: len(amounts) - 1, 2] = schedule.evaluated[due]
        return segments

    def take(self, records: Output, first: int, wave_time: int) -> None:
        """Fetch the records from number `first` up to this time."""
        used, last = len(self.blocks), self.records_by(wave_time)
        if used and last > first:
            self.sums[:, :, first:last] = devices.fetch_part(
                records.moments, used, ROWS, last - first
            )
            if self.curves.size:
                blocks, seeds = (int(index.max()) + 1 for index in self.is_kept.nonzero())
                curves = devices.fetch_part(records.curves, blocks, seeds, last - first)
                self.curves[:, first:last] = curves[self.is_kept[:blocks, :seeds]]
        if used and wave_time == self.end and records.q_values is not None:
            self.q_values = np.asarray(devices.fetch(records.q_values))

    def add_to(self, results: Sequence[Result]) -> None:
        """Add what has been recorded so far to the results of the whole grid."""
        group = self.group
        curves = np.split(self.curves, np.cumsum(self.kept))
        for i, (index, _) in enumerate(self.run_sets()):
            packed = Moments.from_device(self.sums[i])
            results[index].add_moments(
                {name: packed.at((slice(None), place)) for name, place in group.places.items()},
                None if self.q_values is None else Moments.from_device(self.q_values[i]),
            )
            if self.kept[i]:
                own = dict(zip(group.scalars, np.moveaxis(curves[i], 2, 0), strict=True))
                results[index].add_curves(self.blocks[i].seeds.first(self.kept[i]).array(), own)

    def run_sets(self) -> Iterator[tuple[int, Seeds]]:
        """Each block's configuration in the whole grid, and its seeds."""
        return ((self.group.indices[block.configuration], block.seeds) for block in self.blocks)


class Wave:
    """Its `time` counts the steps or episodes of its longest group."""

    def __init__(self, program: Program, blocks: Sequence[list[Block]], kept: Seeds) -> None:
        self.program = program
        self.time, self.end = 0, max(map(_span, program.groups))
        self.restarts = 0
        self.groups = [
            GroupRuns(group, own, shape, kept, self.end)
            for group, own, shape in zip(program.groups, blocks, program.shapes, strict=True)
        ]
        self.blocks = devices.place(
            [Assignment(*runs.padded) for runs in self.groups], program.split
        )
        self.states: Any = None

    @property
    def done(self) -> bool:
        return self.time == self.end

    @property
    def work(self) -> int:
        """Its steps or episodes, summed over runs."""
        return sum(len(s) * runs.group.work for runs in self.groups for _, s in runs.run_sets())

    @property
    def digest(self) -> str:
        run_sets = [[(i, str(seeds)) for i, seeds in runs.run_sets()] for runs in self.groups]
        return json_digest([run_sets, self.program.shapes])

    def skip_warm_up(self) -> None:
        """For timing only: move the clocks on to where every agent learns."""
        self.time = min(max(self.first_updates()), self.end - 1)
        self.states = [
            state._replace(run=runs.group.runnable.skip(state.run, runs.own_time(self.time)))
            for runs, state in zip(self.groups, self.states, strict=True)
        ]

    def begin(self, final_states: Sequence[State | None] = ()) -> None:
        """`final_states` has the final state of the shorter runs, for each group that goes on."""
        self.states = self.program.start(self.program.leaves, self.blocks)
        if not any(final_states):
            return
        earlier = zip(*(state or (None, None) for state in final_states), strict=True)
        outputs = self.program.extend(self.program.leaves, self.blocks, *map(list, earlier))
        for i, output in enumerate(outputs):
            if output:
                self.states[i], records = output
                self.groups[i].take(records, 0, 0)

    def reopen(self) -> None:
        """After a restore: give the runs that have lost their simulators new ones."""
        if not all(group.runnable.is_pure for group in self.program.groups):
            self.states = self.program.reopen(self.program.leaves, self.blocks, self.states)
            self.restarts += 1

    def first_updates(self) -> list[int]:
        """The times at which its groups begin to learn."""
        return [runs.wave_time(runs.group.runnable.first_update()) for runs in self.groups]

    def advance(self, amount: int) -> None:
        """One call of the program, which trains for at most this long."""
        start = self.time
        ahead = [time for time in self.first_updates() if time > start]
        stop = min(start + amount, *ahead, *(runs.furthest(start) for runs in self.groups))
        segments = [runs.segments(start, stop) for runs in self.groups]
        outputs = self.program.advance(self.program.leaves, self.blocks, self.states, segments)
        self.states = [state for state, _ in outputs]
        jax.block_until_ready([records.moments for _, records in outputs])
        pools.raise_failure()
        for runs, (_, records) in zip(self.groups, outputs, strict=True):
            runs.take(records, runs.records_by(start), stop)
        self.time = stop

    def add_to(self, results: Sequence[Result]) -> None:
        for runs in self.groups:
            runs.add_to(results)
            for index, seeds in runs.run_sets():
                if self.done:
                    results[index].finished |= seeds
                if not runs.group.runnable.is_pure:
                    results[index].restarts += self.restarts * len(seeds)

    def buffers(self) -> list[np.ndarray]:
        """What the host holds of it, to be saved or filled in place."""
        return [array for runs in self.groups for array in (runs.sums, runs.curves) if array.size]


def _span(group: Group) -> int:
    return group.schedule.length - group.start_time
