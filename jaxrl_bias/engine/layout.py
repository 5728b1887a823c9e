"""How runs are cut into blocks, and blocks into waves that fit the devices' memory."""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxrl_bias.experiment.seeds import Seeds


class Demand(NamedTuple):
    """What one group asks of a device."""

    seeds: list[int]  # how many are left, for each configuration
    run_bytes: int
    block_bytes: int  # settings and tables, which the seeds of a block share
    most_runs: int  # at once; more would be no faster


class Shape(NamedTuple):
    """A group's part of a wave: `blocks` of `width` seeds of one configuration."""

    blocks: int
    width: int


class Block(NamedTuple):
    configuration: int  # within its group
    seeds: Seeds


def least_bytes(demand: Demand) -> int:
    return demand.run_bytes + demand.block_bytes


def wave_bytes(demand: Demand, shape: Shape) -> int:
    return shape.blocks * (shape.width * demand.run_bytes + demand.block_bytes)


def count_waves(demand: Demand, shape: Shape, devices: int) -> int:
    return _ceil(sum(_ceil(seeds, shape.width) for seeds in demand.seeds), shape.blocks * devices)


def pack(demands: Sequence[Demand], memory: int) -> list[list[int]]:
    """The groups of each program: all in one, unless one run of each cannot fit together."""
    programs: list[list[int]] = []
    free = 0
    for index, demand in enumerate(demands):
        if not programs or least_bytes(demand) > free:
            programs.append([])
            free = memory
        programs[-1].append(index)
        free -= least_bytes(demand)
    return programs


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
    while piece := seeds.first(width):
        yield Block(configuration, piece)
        seeds -= piece


def _shape(demand: Demand, devices: int, waves: int) -> Shape:
    """The shape, of about a `waves`-th of the runs, that wastes least on padding."""
    runs = min(demand.most_runs, _ceil(sum(demand.seeds), devices * waves))
    most = max(demand.seeds)
    fewest_pieces = _ceil(most, runs)

    def with_pieces(pieces: int) -> Shape:
        width = _ceil(most, pieces)
        roomiest = Shape(runs // width, width)
        blocks = sum(_ceil(seeds, width) for seeds in demand.seeds)
        return Shape(_ceil(blocks, devices * count_waves(demand, roomiest, devices)), width)

    def cost(shape: Shape) -> tuple[int, int]:
        count = count_waves(demand, shape, devices)
        # A wave has a price of its own, here that of an eighth of its runs.
        return count * (8 * shape.blocks * shape.width + runs), -shape.width

    return min(map(with_pieces, range(fewest_pieces, fewest_pieces + 2 * devices)), key=cost)


def _ceil(a: int, b: int) -> int:
    return -(-a // b)
