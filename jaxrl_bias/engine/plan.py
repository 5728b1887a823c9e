"""Which runs train together: programs, the shape of their waves, and the memory that they take."""

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax

from jaxrl_bias.core.errors import require
from jaxrl_bias.core.text import size_text
from jaxrl_bias.core.tracing import bytes_of
from jaxrl_bias.engine import devices
from jaxrl_bias.engine.groups import Group
from jaxrl_bias.experiment.seeds import Seeds
from jaxrl_bias.results import moments

RECORDS_PER_CALL = 128
_USABLE_SHARE = 0.7  # of the free memory
_CPU_CACHE_BYTES = 24 * 10**6  # a CPU is fastest when the runs in hand stay in its cache
_ACCELERATOR_RUNS = 2**20


class Demand(NamedTuple):
    """What one group asks of a device."""

    seeds: list[int]  # how many are left, for each configuration
    run_bytes: int
    block_bytes: int  # settings and MDPs, which the seeds of a block share
    most_runs: int  # at once; more would be no faster


class Shape(NamedTuple):
    """A group's runs in a wave: `blocks` of `width` seeds each."""

    blocks: int
    width: int


class Block(NamedTuple):
    """Some seeds of one configuration."""

    configuration: int  # within its group
    seeds: Seeds


class Layout(NamedTuple):
    """The plan of one compiled program."""

    groups: list[int]
    shapes: list[Shape]  # on each device
    devices: int

    def whole_shapes(self) -> list[Shape]:
        return [Shape(shape.blocks * self.devices, shape.width) for shape in self.shapes]

    def devices_here(self) -> int:
        """A layout made for other devices runs on as many as divide it."""
        common = math.gcd(*(shape.blocks for shape in self.whole_shapes()))
        most = min(self.devices, jax.device_count())
        return max(count for count in range(1, most + 1) if common % count == 0)


def demand_of(group: Group, remaining: Sequence[Seeds]) -> Demand:
    footprint, segments = group.footprint, segments_per_call(group)
    fewest, most = footprint.cpu_runs
    in_cache = min(max(_CPU_CACHE_BYTES // footprint.update, fewest), most)
    working = footprint.update + footprint.measuring + footprint.host * devices.on_cpu()
    return Demand(
        seeds=[len(remaining[index]) for index in group.indices],
        run_bytes=bytes_of(group.state) + working + 2 * 4 * segments * len(group.scalars),
        block_bytes=bytes_of(group.stacked) // len(group.indices)
        + 2 * 4 * moments.ROWS * segments * group.columns,
        most_runs=in_cache if devices.on_cpu() else _ACCELERATOR_RUNS,
    )


def segments_per_call(group: Group) -> int:
    """One up to each record that a call may cross, and one after the last."""
    return min(len(group.schedule.times), RECORDS_PER_CALL) + 1


def usable_memory(gigabytes: float | None) -> int:
    return int(gigabytes * 1e9 if gigabytes else _USABLE_SHARE * devices.free_memory())


def make_layouts(groups: Sequence[Group], remaining: Sequence[Seeds], memory: int) -> list[Layout]:
    """Lay out the `remaining` seeds of each configuration within `memory` bytes."""
    demands = {i: demand_of(group, remaining) for i, group in enumerate(groups)}
    demands = {i: demand for i, demand in demands.items() if any(demand.seeds)}
    if not demands:
        return []
    fewest = jax.device_count() if jax.process_count() > 1 else 1  # every host must take part
    least = {i: wave_bytes(demand, Shape(1, 1)) for i, demand in demands.items()}
    for i, size in least.items():
        require(
            size * _sharers(fewest) <= memory,
            f"one run of {groups[i].first} needs {size_text(size * _sharers(fewest))}, and "
            f"{size_text(memory)} is available; lower one of {groups[i].footprint.settings}, "
            "or raise memory_gigabytes",
        )
    count = max(fewest, min(jax.device_count(), max(sum(d.seeds) for d in demands.values())))
    while max(least.values()) * _sharers(count) > memory:
        count -= 1
    memory //= _sharers(count)
    return [
        Layout(own, fit([demands[i] for i in own], count, memory), count)
        for own in _pack(least, memory)
    ]


def layout_bytes(layout: Layout, groups: Sequence[Group], remaining: Sequence[Seeds]) -> int:
    """What a wave takes of each accelerator, or of all of a host's CPU devices."""
    demands = [demand_of(groups[index], remaining) for index in layout.groups]
    count = layout.devices_here()
    return sum(map(wave_bytes, demands, layout.whole_shapes())) // count * _sharers(count)


def wave_bytes(demand: Demand, shape: Shape) -> int:
    return shape.blocks * (shape.width * demand.run_bytes + demand.block_bytes)


def count_waves(demand: Demand, shape: Shape, devices: int) -> int:
    return _ceil(sum(_ceil(seeds, shape.width) for seeds in demand.seeds), shape.blocks * devices)


def fit(demands: Sequence[Demand], devices: int, memory: int) -> list[Shape]:
    """The shapes that need the fewest waves. One run of each group must fit."""
    waves = 1
    while True:
        shapes = [_shape(demand, devices, waves) for demand in demands]
        if sum(map(wave_bytes, demands, shapes)) <= memory or set(shapes) == {(1, 1)}:
            return shapes
        waves = max(waves + 1, int(waves * 1.1))


def cut(remaining: Sequence[Seeds], shape: Shape) -> Iterator[list[Block]]:
    """The blocks of each wave, lowest seeds first.

    So configurations fill up together, and a resumed sweep cuts what is left as it did before.
    """
    queues = (_blocks(i, seeds, shape.width) for i, seeds in enumerate(remaining))
    blocks = heapq.merge(*queues, key=lambda block: block.seeds.ranges[0].start)
    while wave := list(itertools.islice(blocks, shape.blocks)):
        yield wave


def _blocks(configuration: int, seeds: Seeds, width: int) -> Iterator[Block]:
    while first := seeds.first(width):
        yield Block(configuration, first)
        seeds -= first


def _pack(least: dict[int, int], memory: int) -> list[list[int]]:
    """The groups of each program: all in one, unless one run of each cannot fit together."""
    programs: list[list[int]] = []
    for index, size in least.items():
        if not programs or size + sum(least[i] for i in programs[-1]) > memory:
            programs.append([])
        programs[-1].append(index)
    return programs


def _shape(demand: Demand, devices: int, waves: int) -> Shape:
    """The shape, of about a `waves`-th of the runs, that wastes least on padding."""
    runs = min(demand.most_runs, _ceil(sum(demand.seeds), devices * waves))
    most = max(demand.seeds)
    fewest_blocks = _ceil(most, runs)

    def cut_into(blocks_each: int) -> Shape:
        width = _ceil(most, blocks_each)
        roomiest = Shape(runs // width, width)
        blocks = sum(_ceil(seeds, width) for seeds in demand.seeds)
        return Shape(_ceil(blocks, devices * count_waves(demand, roomiest, devices)), width)

    def cost(shape: Shape) -> tuple[int, int]:
        count = count_waves(demand, shape, devices)
        # Starting a wave takes time too, counted here as that of an eighth of its runs.
        return count * (8 * shape.blocks * shape.width + runs), -shape.width

    return min(map(cut_into, range(fewest_blocks, fewest_blocks + 2 * devices)), key=cost)


def _sharers(count: int) -> int:
    """How many of `count` devices share one memory."""
    return min(count, jax.local_device_count()) if devices.on_cpu() else 1


def _ceil(a: int, b: int) -> int:
    return -(-a // b)
