"""Configurations of one static structure, which run under one vmap."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_bias.core.errors import located
from jaxrl_bias.core.tracing import bytes_of
from jaxrl_bias.experiment.arrays import LARGE
from jaxrl_bias.experiment.expansion import Configuration, Grid
from jaxrl_bias.experiment.seeds import Seeds
from jaxrl_bias.training.runnable import Footprint, Metrics, Runnable, in_order
from jaxrl_bias.training.schedule import Schedule


class Stacked(NamedTuple):
    """One leaf of a group's runnables. A large array that several have is held only once."""

    values: Any  # along the first axis
    rows: Any  # [configurations]: which is whose; None if each has its own, in order

    @classmethod
    def of(cls, leaves: Sequence[Any]) -> "Stacked":
        if np.size(leaves[0]) <= LARGE:
            return cls(_stack(leaves), None)
        distinct = {id(leaf): leaf for leaf in leaves}
        row = {key: number for number, key in enumerate(distinct)}
        return cls(_stack(distinct.values()), np.array([row[id(x)] for x in leaves], np.int32))

    @property
    def is_shared(self) -> bool:
        return self.rows is not None and len(self.values) == 1

    def of_blocks(self, configurations: Array) -> Array:
        """With a leading axis over the blocks, unless it `is_shared`."""
        if self.is_shared:
            return self.values[0]
        return self.values[configurations if self.rows is None else self.rows[configurations]]


@dataclass(eq=False)
class Group:
    indices: list[int]  # of its configurations in the grid
    first: Configuration
    leaves: list[Stacked]
    seeds: list[Seeds]  # for each configuration
    keeps_parameters: bool
    keeps_states: bool = False  # the final ones, for a longer run to go on from
    shorter: Schedule | None = None  # of the finished runs that these go on from
    memory_scale: float = 1.0  # corrects our estimate of its memory on an accelerator

    @property
    def schedule(self) -> Schedule:
        return self.first.schedule

    @property
    def runnable(self) -> Runnable:
        """The first configuration's, for what is static and so the same in all."""
        return self.first.runnable

    @property
    def start_time(self) -> int:
        return self.shorter.length if self.shorter else 0

    @property
    def work(self) -> int:
        """Of one run, in the schedule's `work_unit`."""
        return self.schedule.work - self.start_time

    def start(self, runnable: Runnable, key: Array) -> Any:
        return runnable.trimmed(runnable.start(key), self.schedule.length)

    @functools.cached_property
    def state(self) -> Any:
        """The shapes of one run's state."""
        with located(f"agents.{self.first.label}"):
            return jax.eval_shape(self.start, self.runnable, jax.eval_shape(jax.random.key, 0))

    def history(self, schedule: Schedule) -> jax.ShapeDtypeStruct:
        """A row for each of a run's records: its packed metrics, then the totals behind its means.

        One more row takes the writes of segments that end at no record, and is never read.
        """
        totals = sum(leaf.size for leaf in jax.tree.leaves(self.runnable.totals(self.state)))
        return jax.ShapeDtypeStruct((len(schedule.times) + 1, self.columns + totals), jnp.float32)

    @property
    def final_bytes(self) -> int:
        """What keeping the final states of all its runs takes."""
        return bytes_of([self.state, self.history(self.schedule)]) * sum(map(len, self.seeds))

    @functools.cached_property
    def footprint(self) -> Footprint:
        return self.runnable.footprint(self.state)

    @functools.cached_property
    def metrics(self) -> dict[str, tuple[int, ...]]:
        """Each metric's shape, in the order of a packed record."""
        state = self.state
        with located(f"agents.{self.first.label}"):
            shapes = self.runnable.metric_shapes(state)
        return {name: shapes[name].shape for name in in_order(shapes)}

    @property
    def scalars(self) -> list[str]:
        return [name for name, shape in self.metrics.items() if not shape]

    @property
    def columns(self) -> int:
        return sum(map(math.prod, self.metrics.values()))

    def pack(self, metrics: Metrics) -> Array:
        return jnp.concatenate([metrics[name].ravel() for name in self.metrics])

    def unpack(self, packed: Array) -> Metrics:
        return {name: packed[place] for name, place in self.places.items()}

    @functools.cached_property
    def places(self) -> dict[str, int | slice]:
        """Where each metric lies in a packed record."""
        ends = np.cumsum([math.prod(shape) for shape in self.metrics.values()]).tolist()
        return {
            name: slice(end - shape[0], end) if shape else end - 1
            for (name, shape), end in zip(self.metrics.items(), ends, strict=True)
        }


def make_groups(grid: Grid, reusable: Sequence[bool]) -> list[Group]:
    """The grid's groups. Those with the smallest final states keep them, while there is room."""
    alike: dict[Any, list[int]] = {}
    for index, configuration in enumerate(grid.configurations):
        alike.setdefault(configuration.structure, []).append(index)
    groups = []
    for indices in alike.values():
        own = [grid.configurations[index] for index in indices]
        leaves = zip(*(jax.tree.leaves(c.runnable) for c in own), strict=True)
        stacked, seeds = list(map(Stacked.of, leaves)), [grid.seeds] * len(own)
        groups.append(Group(indices, own[0], stacked, seeds, grid.options.keep_parameters))
    room = grid.options.state_megabytes * 1e6
    for group in sorted(groups, key=lambda group: group.final_bytes):
        if group.runnable.can_extend and reusable[group.indices[0]]:
            room -= group.final_bytes
            group.keeps_states = room >= 0
    return groups


def _stack(leaves: Iterable[Any]) -> np.ndarray:
    stacked = np.stack([np.asarray(leaf) for leaf in leaves])
    return stacked.astype(jax.dtypes.canonicalize_dtype(stacked.dtype), copy=False)
