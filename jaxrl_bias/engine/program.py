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
from jaxrl_bias.engine import devices
from jaxrl_bias.engine.groups import Group
from jaxrl_bias.engine.plan import Shape
from jaxrl_bias.results import moments
from jaxrl_bias.training.runnable import Runnable

_SHARED, _SPLIT = PartitionSpec(), PartitionSpec("blocks")
_CPU_OPTIONS = {
    # By default XLA hands small reductions to a library whose calls cost more than our steps do.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    # Level 3 unrolls the gathers of a step, and is slower both to compile and to run.
    "xla_backend_optimization_level": 2,
    "xla_cpu_prefer_vector_width": 512,
}


class Blocks(NamedTuple):
    """What each of a group's blocks runs in one wave."""

    configuration: Any  # [blocks]
    seeds: Any  # [blocks, width]; -1 pads


class Records(NamedTuple):
    """What one call found, for each block."""

    moments: Any  # [blocks, moments.ROWS, segments, columns]
    curves: Any  # [blocks, width, segments, scalars]
    q_values: Any  # [blocks, moments.ROWS, states, actions], or None


class Program:
    """`start` makes a wave's state, and `advance` trains it through a list of segments.

    A group's segments are rows of (amount, recorded, evaluated), ended by an amount of zero.
    They are data, as seeds and settings are, so one compilation serves a whole sweep.
    """

    def __init__(self, groups: Sequence[Group], shapes: Sequence[Shape], count: int) -> None:
        self.groups, self.shapes = groups, shapes
        self.mesh = Mesh(np.array(jax.devices()[:count]), ("blocks",))
        self.split = NamedSharding(self.mesh, _SPLIT)
        self.stacked = devices.place([g.stacked for g in groups], NamedSharding(self.mesh, _SHARED))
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
            if devices.on_cpu()
            else None,
        )


def _cpu_options(count: int) -> dict[str, Any]:
    # With a device on every core, a matmul's own threads would only get in each other's way.
    return _CPU_OPTIONS | {"xla_cpu_multi_thread_eigen": count < usable_cores()}


def _each_run(function: Callable[..., Any], stacked: Runnable, blocks: Blocks, x: Any) -> Any:
    """`function(runnable, x)` over blocks and seeds. The seeds of a block share one runnable."""
    of_blocks = jax.tree.map(lambda leaf: leaf[blocks.configuration], stacked)
    return jax.vmap(jax.vmap(function, (None, 0)))(of_blocks, x)


def _start(group: Group, stacked: Runnable, blocks: Blocks) -> Any:
    return _each_run(lambda r, seed: r.start(jax.random.key(seed)), stacked, blocks, blocks.seeds)


def _reopen(group: Group, stacked: Runnable, blocks: Blocks, states: Any) -> Any:
    return states if stacked.is_pure else _each_run(type(stacked).reopen, stacked, blocks, states)


def _advance(
    group: Group, stacked: Runnable, blocks: Blocks, states: Any, segments: Array
) -> tuple[Any, Records]:
    counted = blocks.seeds >= 0
    reduce = functools.partial(jax.vmap(moments.reduce), counted=counted)
    scalars = len(group.scalars)

    def segment(i: Array, carry: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
        states, sums, curves = carry
        amount, recorded, evaluated = segments[i]

        def one(runnable: Runnable, state: Any) -> tuple[Any, Array]:
            state = runnable.advance(state, amount)
            state, metrics = runnable.measure(state, recorded > 0, evaluated > 0)
            return state, group.pack(metrics)

        states, packed = _each_run(one, stacked, blocks, states)
        return states, sums.at[i].set(reduce(packed)), curves.at[i].set(packed[..., :scalars])

    sums = jnp.zeros((len(segments), len(counted), moments.ROWS, group.columns))
    curves = jnp.zeros((len(segments), *counted.shape, scalars))
    count = jnp.where(counted.any(), jnp.count_nonzero(segments[:, 0]), 0)  # an idle device skips
    states, sums, curves = jax.lax.fori_loop(0, count, segment, (states, sums, curves))
    q_values = jax.tree.map(reduce, _each_run(type(stacked).q_values, stacked, blocks, states))
    return states, Records(jnp.moveaxis(sums, 0, 2), jnp.moveaxis(curves, 0, 2), q_values)
