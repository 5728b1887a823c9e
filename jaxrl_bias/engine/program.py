"""The compiled program: every group, vmapped over its blocks and seeds, on every device."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrl_bias.core.cores import usable_cores
from jaxrl_bias.engine import devices as machine
from jaxrl_bias.engine.groups import Group
from jaxrl_bias.engine.layout import Shape
from jaxrl_bias.envs.finite import Solved
from jaxrl_bias.results import moments
from jaxrl_bias.training import loop, records
from jaxrl_bias.training.exact import acting_values
from jaxrl_bias.training.loop import Run
from jaxrl_bias.training.task import Task

_SHARED, _SPLIT = PartitionSpec(), PartitionSpec("blocks")
_CPU_OPTIONS = {
    # By default XLA hands small reductions to a library whose calls cost more than our steps do.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    # Level 3 unrolls the gathers of a step, and is slower both to compile and to run.
    "xla_backend_optimization_level": 2,
    "xla_cpu_prefer_vector_width": 512,
}


class Lanes(NamedTuple):
    """What each of a group's blocks runs in one wave."""

    configuration: Any  # [blocks]
    seeds: Any  # [blocks, width]; -1 pads


class Report(NamedTuple):
    """What one call found, for each block."""

    moments: Any  # [blocks, moments.ROWS, legs, columns]
    curves: Any  # [blocks, width, legs, scalars]
    table: Any  # [blocks, moments.ROWS, states, actions], or None


class Program:
    """`start` makes a wave's state, and `advance` trains it through a list of legs.

    A group's legs are rows of (amount, recorded, evaluated), ended by an amount of zero. They are
    data, as seeds and settings are, so one compilation serves a whole sweep.
    """

    def __init__(self, groups: Sequence[Group], shapes: Sequence[Shape], devices: int) -> None:
        self.groups, self.shapes = groups, shapes
        self.mesh = Mesh(np.array(jax.devices()[:devices]), ("blocks",))
        self.split = NamedSharding(self.mesh, _SPLIT)
        self.tasks = machine.place([g.tasks for g in groups], NamedSharding(self.mesh, _SHARED))
        self.start = self._jit("start", _start, _SPLIT)
        self.reopen = self._jit("reopen", _reopen, _SPLIT, _SPLIT)
        self.advance = self._jit("advance", _advance, _SPLIT, _SPLIT, _SHARED)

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
            compiler_options=_cpu_options(len(self.mesh.local_devices))
            if machine.on_cpu()
            else None,
        )


def _cpu_options(devices: int) -> dict[str, Any]:
    # With a device on every core, a matmul's own threads would only get in each other's way.
    return _CPU_OPTIONS | {"xla_cpu_multi_thread_eigen": devices < usable_cores()}


def _each_run(function: Callable[..., Any], tasks: Task, lanes: Lanes, per_run: Any) -> Any:
    """`function(task, x)` over blocks and seeds. The seeds of a block share one task."""
    of_blocks = jax.tree.map(lambda leaf: leaf[lanes.configuration], tasks)
    return jax.vmap(jax.vmap(function, (None, 0)))(of_blocks, per_run)


def _start(group: Group, tasks: Task, lanes: Lanes) -> Run:
    return _each_run(lambda task, s: loop.start(task, jax.random.key(s)), tasks, lanes, lanes.seeds)


def _reopen(group: Group, tasks: Task, lanes: Lanes, runs: Run) -> Run:
    return _each_run(loop.reopen, tasks, lanes, runs)


def _advance(group: Group, tasks: Task, lanes: Lanes, runs: Run, legs: Array) -> tuple[Run, Report]:
    counted = lanes.seeds >= 0
    reduce = functools.partial(jax.vmap(moments.reduce), counted=counted)
    scalars = len(group.scalars)

    def leg(i: Array, carry: tuple[Run, Array, Array]) -> tuple[Run, Array, Array]:
        runs, sums, curves = carry
        amount, recorded, evaluated = legs[i]

        def one(task: Task, run: Run) -> tuple[Run, Array]:
            run = loop.advance(task, run, amount)
            run, metrics = records.record(task, run, recorded > 0, evaluated > 0)
            return run, group.pack(metrics)

        runs, packed = _each_run(one, tasks, lanes, runs)
        return runs, sums.at[i].set(reduce(packed)), curves.at[i].set(packed[..., :scalars])

    blocks, width = counted.shape
    sums = jnp.zeros((len(legs), blocks, moments.ROWS, group.columns))
    curves = jnp.zeros((len(legs), blocks, width, scalars))
    count = jnp.where(counted.any(), jnp.count_nonzero(legs[:, 0]), 0)  # an idle device skips
    runs, sums, curves = jax.lax.fori_loop(0, count, leg, (runs, sums, curves))
    table = reduce(_each_run(_acting_table, tasks, lanes, runs)) if group.shows_table else None
    return runs, Report(jnp.moveaxis(sums, 0, 2), jnp.moveaxis(curves, 0, 2), table)


def _acting_table(task: Task, run: Run) -> Array:
    assert isinstance(task.env, Solved)
    agent = loop.current_agent(task, run)
    values = acting_values(agent.rule, agent.table(run.agent, task.env))
    return jnp.where(task.env.scored_pairs() & ~run.diverged, values, jnp.nan)
