"""The compiled program: every group, vmapped over its blocks and seeds, on every device."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrl_bias.engine import devices
from jaxrl_bias.engine.groups import Group, Stacked
from jaxrl_bias.engine.plan import Shape, segments_per_call
from jaxrl_bias.results import moments
from jaxrl_bias.training.runnable import Runnable

_SHARED, _SPLIT = PartitionSpec(), PartitionSpec("blocks")


class Assignment(NamedTuple):
    """What each of a group's blocks runs in one wave."""

    configuration: Array  # [blocks]
    seeds: Array  # [blocks, width]; -1 pads


class Output(NamedTuple):
    """What one call found, for each block."""

    moments: Array  # [blocks, moments.ROWS, segments, columns]
    curves: Array  # [blocks, seeds that may be kept, segments, scalars]
    q_values: Array | None  # [blocks, moments.ROWS, states, actions]


class State(NamedTuple):
    """Of a group's runs in a wave. Each array begins with the axes [blocks, width]."""

    run: Any
    history: Any  # each run's own records, if final states are kept; see `Group.history`


class Program:
    """`start` makes a wave's state, and `advance` trains it through a list of segments.

    A group's segments are rows of (amount, record, evaluated), where the record is -1 for none,
    ended by an amount of zero. They are data, as seeds and settings are, so one compilation serves
    a whole sweep.
    """

    def __init__(
        self, groups: Sequence[Group], shapes: Sequence[Shape], on: Sequence[Any], kept: int
    ) -> None:
        """It runs `on` these devices, and gives the curves of each block's first `kept` seeds."""
        self.groups, self.shapes = groups, shapes
        self.mesh = Mesh(np.array(on), ("blocks",))
        self.split, self.shared = (NamedSharding(self.mesh, spec) for spec in (_SPLIT, _SHARED))
        self.start = self._jit("start", _start, _SPLIT)
        self.reopen = self._jit("reopen", _reopen, _SPLIT, _SPLIT)
        self.extend = self._jit("extend", _extend, _SPLIT, _SPLIT, _SPLIT)
        advance = functools.partial(_advance, kept=kept)
        self.advance = self._jit("advance", advance, _SPLIT, _SPLIT, _SHARED)

    @functools.cached_property
    def leaves(self) -> list[list[Stacked]]:
        return devices.place([group.leaves for group in self.groups], self.shared)

    def compile(self, options: dict[str, Any] | None = None) -> None:
        """Compile it now, so that training's clock and signals need not wait for it."""
        leaves, blocks, *rest = self.argument_shapes()
        with ThreadPoolExecutor(1) as pool:  # XLA compiles one while Python traces the other
            start = pool.submit(self.start.lower(leaves, blocks).compile, options)
            advance = self.advance.lower(leaves, blocks, *rest).compile(options)
            self.start, self.advance = start.result(), advance

    def needed_bytes(self) -> int:
        """On each device, by XLA's own account of the compiled program."""
        return max(
            m.argument_size_in_bytes
            + m.output_size_in_bytes
            - m.alias_size_in_bytes
            + m.temp_size_in_bytes
            for m in (self.start.memory_analysis(), self.advance.memory_analysis())
        )

    def argument_shapes(self) -> tuple[Any, ...]:
        """Of `advance`."""

        def integers(sharding: NamedSharding, *shape: int) -> Any:
            return jax.ShapeDtypeStruct(shape, jnp.int32, sharding=sharding)

        leaves = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self.shared),
            [group.leaves for group in self.groups],
        )
        blocks = [
            Assignment(integers(self.split, s.blocks), integers(self.split, *s))
            for s in self.shapes
        ]
        segments = [integers(self.shared, segments_per_call(group), 3) for group in self.groups]
        return leaves, blocks, self.state_shapes(), segments

    def state_shapes(self, of_shorter: bool = False) -> list[State]:
        """Of a wave's states; or of the shorter runs' that they go on from."""

        def batched(shape: Shape, leaf: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((*shape, *leaf.shape), leaf.dtype, sharding=self.split)

        def of_group(group: Group, shape: Shape) -> State:
            schedule = group.shorter if of_shorter else group.keeps_states and group.schedule
            state = State(group.state, group.history(schedule) if schedule else None)
            return jax.tree.map(functools.partial(batched, shape), state)

        return list(map(of_group, self.groups, self.shapes))

    def _jit(self, name: str, of_group: Callable[..., Any], *specs: PartitionSpec) -> Any:
        def of_all(*arguments: Any) -> list[Any]:
            # An empty input of a shard_map crashes the compiler of jax 0.11. So none is read, and
            # the inner jit below keeps a task's constants from becoming inputs.
            arguments = jax.tree.map(lambda x: x if x.size else jnp.zeros_like(x), arguments)
            return list(map(of_group, self.groups, *arguments))

        of_all.__name__ = name
        sharded = jax.shard_map(
            jax.jit(of_all),
            mesh=self.mesh,
            in_specs=(_SHARED, *specs),
            out_specs=_SPLIT,
            check_vma=False,
        )
        return jax.jit(
            sharded,
            donate_argnums=(2,) if len(specs) > 1 else (),
            compiler_options=devices.compiler_options(self.mesh.devices),
        )


def _each_run(
    function: Callable[..., Any],
    group: Group,
    leaves: list[Stacked],
    blocks: Assignment,
    *per_run: Any,
) -> Any:
    """`function(runnable, *per_run)` over blocks and seeds. A block's seeds share one runnable."""
    structure = jax.tree.structure(group.runnable)

    def of_block(own: list[Array], per_run: Any) -> Any:
        return jax.vmap(functools.partial(function, jax.tree.unflatten(structure, own)))(*per_run)

    axes = [None if leaf.is_shared else 0 for leaf in leaves]
    own = [leaf.of_blocks(blocks.configuration) for leaf in leaves]
    return jax.vmap(of_block, (axes, 0))(own, per_run)


def _start(group: Group, leaves: list[Stacked], blocks: Assignment) -> State | None:
    def one(runnable: Runnable, seed: Array) -> State:
        history = jnp.zeros(group.history(group.schedule).shape) if group.keeps_states else None
        return State(group.start(runnable, jax.random.key(seed)), history)

    return None if group.shorter else _each_run(one, group, leaves, blocks, blocks.seeds)


def _reopen(group: Group, leaves: list[Stacked], blocks: Assignment, state: State) -> State:
    if group.runnable.is_pure:
        return state
    reopen = type(group.runnable).reopen
    return state._replace(run=_each_run(reopen, group, leaves, blocks, state.run))


def _extend(
    group: Group, leaves: list[Stacked], blocks: Assignment, runs: Any, history: Array
) -> tuple[State, Output] | None:
    """The state and the records so far, from those of shorter runs with their own schedule."""
    if not group.shorter:
        return None
    schedule, times = group.schedule, np.array(group.shorter.times)
    recorded = np.isin(times, schedule.times)
    evaluated = np.isin(times, np.compress(schedule.evaluated, schedule.times))

    def one(runnable: Runnable, run: Any, history: Array) -> tuple[State, Array]:
        packed, totals = jax.vmap(ravel_pytree(_blank_row(group))[1])(history[:-1])
        run, metrics, totals = runnable.keep_records(
            run, jax.vmap(group.unpack)(packed), totals, recorded, evaluated
        )
        rows = jax.vmap(_row)(jax.vmap(group.pack)(metrics), totals)[recorded]
        history = jnp.zeros(group.history(schedule).shape).at[: len(rows)].set(rows)
        return State(run, history if group.keeps_states else None), rows[:, : group.columns]

    state, packed = _each_run(one, group, leaves, blocks, runs, history)
    sums = jax.vmap(moments.reduce)(packed, blocks.seeds >= 0)
    return state, Output(sums, packed[..., : len(group.scalars)], None)


def _advance(
    group: Group,
    leaves: list[Stacked],
    blocks: Assignment,
    state: State,
    segments: Array,
    kept: int,
) -> tuple[State, Output]:
    counted = blocks.seeds >= 0
    reduce = functools.partial(jax.vmap(moments.reduce), counted=counted)
    scalars = len(group.scalars)

    def segment(i: Array, carry: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
        (runs, history), sums, curves = carry
        amount, record, evaluated = segments[i]

        def one(runnable: Runnable, run: Any) -> tuple[Any, Array, Array]:
            run = runnable.advance(run, amount)
            measured, metrics = runnable.measure(run, record >= 0, evaluated > 0)
            return measured, group.pack(metrics), _row(group.pack(metrics), runnable.totals(run))

        runs, packed, rows = _each_run(one, group, leaves, blocks, runs)
        if group.keeps_states:
            history = jax.lax.dynamic_update_index_in_dim(history, rows, record, axis=2)
        sums, curves = sums.at[i].set(reduce(packed)), curves.at[i].set(packed[:, :kept, :scalars])
        return State(runs, history), sums, curves

    sums = jnp.zeros((len(segments), len(counted), moments.ROWS, group.columns))
    curves = jnp.zeros((len(segments), *counted[:, :kept].shape, scalars))
    count = jnp.where(counted.any(), jnp.count_nonzero(segments[:, 0]), 0)  # an idle device skips
    state, sums, curves = jax.lax.fori_loop(0, count, segment, (state, sums, curves))
    q_values = _each_run(type(group.runnable).q_values, group, leaves, blocks, state.run)
    sums, curves = jnp.moveaxis(sums, 0, 2), jnp.moveaxis(curves, 0, 2)
    return state, Output(sums, curves, jax.tree.map(reduce, q_values))


def _row(packed: Array, totals: Any) -> Array:
    """One record of a history."""
    return ravel_pytree((packed, totals))[0]


def _blank_row(group: Group) -> tuple[Array, Any]:
    totals = jax.tree.map(jnp.zeros_like, group.runnable.totals(group.state))
    return jnp.zeros(group.columns), totals
