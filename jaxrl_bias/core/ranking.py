"""Order statistics of short vectors, in ways that vectorise over runs where XLA's sort does not."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap

from jaxrl_bias.core.control import sum_over

_MOST_COMPARED = 256  # beyond this the n² comparisons lose to a real sort
_MOST_RANKED_ON_CPU = 32


def sum_over_pairs(
    term: Callable[..., Array], rows: Sequence[Array], columns: Sequence[Array]
) -> Array:
    """For each j, the sum over i of `term(*(x[i] for x in rows), *(y[j] for y in columns))`.

    `term` must work element by element.
    """

    def total(rows: Any, columns: Any) -> Array:
        return sum_over(lambda *row: term(*row, *columns), *rows)

    return _with_runs_last(total, list(rows), list(columns))


def mass_before(x: Array, mass: Array) -> Array:
    """For each element, the total mass of those that a stable sort would put before it."""
    if len(x) > _MOST_COMPARED:
        order = jnp.argsort(x)
        return jnp.empty_like(mass).at[order].set(jnp.cumsum(mass[order]) - mass[order])

    def mass_if_before(
        value: Array, place: Array, mass: Array, own: Array, own_place: Array
    ) -> Array:
        return jnp.where(jnp.where(place < own_place, value <= own, value < own), mass, 0)

    index = jnp.arange(len(x))
    return sum_over_pairs(mass_if_before, (x, index, mass), (x, index))


def ranks(x: Array) -> Array:
    return mass_before(x, jnp.ones(len(x), jnp.int32))


def running_max(x: Array) -> Array:
    """`lax.cummax`, in log₂ n steps that each vectorise."""
    for shift in (2**step for step in range((len(x) - 1).bit_length())):
        x = jnp.maximum(x, jnp.pad(x[:-shift], (shift, 0), constant_values=-jnp.inf))
    return x


def sort(x: Array) -> Array:
    """By ranks, in one kernel. For many elements a CPU is faster with a sorting network."""

    def by_ranks(x: Array) -> Array:
        return jnp.full_like(x, jnp.nan).at[ranks(x)].set(x)

    if len(x) <= _MOST_RANKED_ON_CPU:
        return by_ranks(x)
    return jax.lax.platform_dependent(x, cpu=_by_network, default=by_ranks)


@jax.custom_jvp
def _by_network(x: Array) -> Array:
    return _with_runs_last(_bitonic_sort, x)


_by_network.defjvps(lambda tangent, _, x: tangent[jnp.argsort(x)])


def _bitonic_sort(x: Array) -> Array:
    """Batcher's network, along the first axis."""
    levels = (len(x) - 1).bit_length()
    index = np.arange(2**levels)
    stages = [(2 << level, 1 << step) for level in range(levels) for step in range(level, -1, -1)]
    partners = np.array([index ^ distance for _, distance in stages], np.int32)
    takes_min = np.array([(index & size > 0) == (index & gap > 0) for size, gap in stages])

    def exchange(x: Array, stage: Any) -> tuple[Array, None]:
        other = x.at[stage[0]].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return jnp.where(stage[1][:, None], jnp.minimum(x, other), jnp.maximum(x, other)), None

    padded = jnp.pad(x, ((0, len(index) - len(x)), (0, 0)), constant_values=jnp.inf)
    return jax.lax.scan(exchange, padded, (partners, takes_min))[0][: len(x)]


def _with_runs_last(function: Callable[..., Array], *vectors: Any) -> Array:
    """`function` of arrays [elements, runs], on one run's vectors. No gradient flows through.

    vmap would put the runs first. Last, they fill a CPU's vector registers, as a few atoms do not.
    """
    whole = custom_vmap(function)

    @whole.def_vmap
    def _(size: int, batched: Any, *arrays: Any) -> tuple[Array, bool]:
        def joined(x: Array, is_batched: bool) -> Array:
            x = x if is_batched else jnp.broadcast_to(x, (size, *x.shape))
            return jax.lax.collapse(x.swapaxes(0, 1), 1)

        result = whole(*jax.tree.map(joined, list(arrays), batched))
        return result.reshape(len(result), size, -1).swapaxes(0, 1), True

    return whole(*jax.tree.map(lambda x: x[:, None], jax.lax.stop_gradient(vectors)))[:, 0]
