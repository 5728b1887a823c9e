"""Which runs train together: programs, the shape of their waves, and the memory that they take."""

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax

from jaxrl_bias.core.errors import require
from jaxrl_bias.core.integers import ceil_div
from jaxrl_bias.core.text import size_text
from jaxrl_bias.core.tracing import bytes_of
from jaxrl_bias.engine import devices
from jaxrl_bias.engine.groups import Group
from jaxrl_bias.experiment.seeds import Seeds
from jaxrl_bias.results import moments

RECORDS_PER_CALL = 128
_USABLE_SHARE = 0.7  # of the free memory
_HOST_SHARE = 0.15  # for what the host keeps of a CPU's runs, which take the same memory
_CPU_CACHE_BYTES = 24 * 10**6  # a CPU is fastest when the runs in hand stay in its cache
_ACCELERATOR_RUNS = 2**20
_BUSY_BYTES = 2 * 10**9  # that the steps of a batch must work on, to keep an accelerator busy


@dataclass(frozen=True)
class Memory:
    """Bytes on one accelerator, or on all of a host's CPU devices; and on the host beside that."""

    device: float = 0
    host: float = 0

    def __add__(self, other: "Memory") -> "Memory":
        return Memory(self.device + other.device, self.host + other.host)

    def __mul__(self, count: float) -> "Memory":
        return Memory(self.device * count, self.host * count)

    def __le__(self, other: "Memory") -> bool:
        return self.device <= other.device and self.host <= other.host

    def on_each_of(self, count: int) -> "Memory":
        """What it adds up to when each of `count` devices takes this much."""
        on_a_host = min(count, devices.count() // jax.process_count())
        return Memory(self.device * (on_a_host if devices.on_cpu() else 1), self.host * on_a_host)

    def for_each_of(self, count: int) -> "Memory":
        """What each of `count` devices may take of it."""
        sharing = Memory(1, 1).on_each_of(count)
        return Memory(self.device / sharing.device, self.host / sharing.host)


class Demand(NamedTuple):
    """What one group asks of a device."""

    seeds: list[int]  # how many are left, for each configuration
    run: Memory
    block: Memory  # of settings and MDPs, which the seeds of a block share, and of statistics
    most_runs: int  # at once; more would be no faster
    enough_runs: int = 1  # at once, before the rest of the memory goes to other groups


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
        most = min(self.devices, devices.count())
        return max(count for count in range(1, most + 1) if common % count == 0)


def demand_of(group: Group, remaining: Sequence[Seeds]) -> Demand:
    footprint, segments, scale = group.footprint, segments_per_call(group), group.memory_scale
    fewest, most = footprint.cpu_runs
    in_cache = min(max(_CPU_CACHE_BYTES // footprint.update, fewest), most)
    schedules = group.schedule if group.keeps_states else None, group.shorter
    state = bytes_of([group.state, *(group.history(s) for s in schedules if s)])
    curves, sums = 4 * len(group.scalars), 4 * moments.ROWS * group.columns  # of one record
    settings = sum(leaf.values[0].nbytes for leaf in group.leaves if not leaf.is_shared)
    parameters = bytes_of(group.runnable.parameters(group.state)) if group.keeps_parameters else 0
    on_device = state + footprint.update + footprint.measuring + 2 * segments * curves
    on_host = jax.process_count() * parameters  # every host gathers all
    # A CPU's memory is the host's, so there `memory_gigabytes` has to cover simulators too.
    simulators = Memory(footprint.host) if devices.on_cpu() else Memory(host=footprint.host)
    return Demand(
        seeds=list(map(len, remaining)),
        run=Memory(scale * on_device, on_host) + simulators,
        block=Memory(scale * (settings + 2 * segments * sums), len(group.schedule.times) * sums),
        most_runs=in_cache if devices.on_cpu() else _ACCELERATOR_RUNS,
        enough_runs=1 if devices.on_cpu() else ceil_div(_BUSY_BYTES, footprint.update),
    )


def segments_per_call(group: Group) -> int:
    """One up to each record that a call may cross, and one after the last."""
    return min(len(group.schedule.times), RECORDS_PER_CALL) + 1


def usable_memory(gigabytes: float | None) -> Memory:
    free = devices.free_memory()
    host = (_HOST_SHARE if devices.on_cpu() else _USABLE_SHARE) * devices.free_host_memory()
    return Memory(gigabytes * 1e9 if gigabytes else _USABLE_SHARE * free, host)


def make_layouts(
    groups: Sequence[Group], demands: Sequence[Demand], memory: Memory
) -> list[Layout]:
    """Lay out the runs that are left within `usable_memory`."""
    least = {i: wave_bytes(d, Shape(1, 1)) for i, d in enumerate(demands) if any(d.seeds)}
    if not least:
        return []
    fewest = devices.count() if jax.process_count() > 1 else 1  # every host must take part
    for i, size in least.items():
        _require_room(groups[i], size.on_each_of(fewest), memory)
    count = max(fewest, min(devices.count(), max(sum(d.seeds) for d in demands)))
    while not all(size.on_each_of(count) <= memory for size in least.values()):
        count -= 1
    memory = memory.for_each_of(count)
    wanted = {i: wave_bytes(demands[i], _busy_shape(demands[i], count)) for i in least}
    may_fail = {i for i in least if groups[i].runnable.simulator_version() is None}
    return [
        Layout(own, fit([demands[i] for i in own], count, memory), count)
        for own in _pack(wanted, memory, may_fail)
    ]


def layout_bytes(layout: Layout, demands: Sequence[Demand]) -> Memory:
    """What a wave takes of `usable_memory`."""
    own, count = [demands[index] for index in layout.groups], layout.devices_here()
    return (_total(own, layout.whole_shapes()) * (1 / count)).on_each_of(count)


def wave_bytes(demand: Demand, shape: Shape) -> Memory:
    return (demand.run * shape.width + demand.block) * shape.blocks


def count_waves(demand: Demand, shape: Shape, devices: int) -> int:
    return ceil_div(
        sum(ceil_div(seeds, shape.width) for seeds in demand.seeds), shape.blocks * devices
    )


def total_waves(layouts: Sequence[Layout], demands: Sequence[Demand]) -> int:
    """Summed over the groups."""
    return sum(
        count_waves(demands[index], shape, layout.devices)
        for layout in layouts
        for index, shape in zip(layout.groups, layout.shapes, strict=True)
    )


def fit(demands: Sequence[Demand], devices: int, memory: Memory) -> list[Shape]:
    """The shapes that need the fewest waves. One run of each group must fit."""
    waves = 1
    while True:
        shapes = [_shape(demand, devices, waves) for demand in demands]
        if _total(demands, shapes) <= memory or set(shapes) == {(1, 1)}:
            return shapes
        waves = max(waves + 1, int(waves * 1.1))


def cut(remaining: Sequence[Seeds], shape: Shape) -> Iterator[list[Block]]:
    """The blocks of each wave, lowest seeds first.

    So configurations fill up together, and a resumed sweep cuts what is left as it did before.
    """
    queues = (_blocks(i, seeds, shape.width) for i, seeds in enumerate(remaining))
    blocks = heapq.merge(*queues, key=lambda block: block.seeds.ranges[0].start)
    return map(list, itertools.batched(blocks, shape.blocks))


def _blocks(configuration: int, seeds: Seeds, width: int) -> Iterator[Block]:
    while first := seeds.first(width):
        yield Block(configuration, first)
        seeds -= first


def _busy_shape(demand: Demand, devices: int) -> Shape:
    """The smallest that keeps a device busy, or else holds all the runs."""
    return _shape(demand._replace(most_runs=min(demand.most_runs, demand.enough_runs)), devices, 1)


def _pack(wanted: dict[int, Memory], memory: Memory, may_fail: set[int]) -> list[list[int]]:
    """The groups of each program: all in one, unless what they want cannot fit together.

    A program's groups train one after another, so many runs of one beat one run of many. A user's
    simulator has a program to itself, so that an exception in it costs no other group its work.
    """
    programs: list[list[int]] = []
    for index, size in sorted(wanted.items(), key=lambda item: item[0] in may_fail):
        if (
            not programs
            or index in may_fail
            or not sum((wanted[i] for i in programs[-1]), size) <= memory
        ):
            programs.append([])
        programs[-1].append(index)
    return programs


def _shape(demand: Demand, devices: int, waves: int) -> Shape:
    """The shape, of about a `waves`-th of the runs, that wastes least on padding."""
    runs = min(demand.most_runs, ceil_div(sum(demand.seeds), devices * waves))
    most = max(demand.seeds)
    fewest_blocks = ceil_div(most, runs)

    def cut_into(blocks_each: int) -> Shape:
        width = ceil_div(most, blocks_each)
        roomiest = Shape(runs // width, width)
        blocks = sum(ceil_div(seeds, width) for seeds in demand.seeds)
        return Shape(ceil_div(blocks, devices * count_waves(demand, roomiest, devices)), width)

    def cost(shape: Shape) -> tuple[int, int]:
        count = count_waves(demand, shape, devices)
        # Starting a wave takes time too, counted here as that of an eighth of its runs.
        return count * (8 * shape.blocks * shape.width + runs), -shape.width

    return min(map(cut_into, range(fewest_blocks, fewest_blocks + 2 * devices)), key=cost)


def _require_room(group: Group, needed: Memory, memory: Memory) -> None:
    settings = group.footprint.size_settings
    require(
        needed.device <= memory.device,
        f"one run of {group.first} needs {size_text(needed.device)}, and "
        f"{size_text(memory.device)} is available; lower one of {settings}, or raise "
        "memory_gigabytes",
    )
    require(
        needed.host <= memory.host,
        f"one run of {group.first} needs {size_text(needed.host)} on the host, and "
        f"{size_text(memory.host)} is available; lower records or evaluation.episodes",
    )


def _total(demands: Sequence[Demand], shapes: Sequence[Shape]) -> Memory:
    return sum(map(wave_bytes, demands, shapes), Memory())
