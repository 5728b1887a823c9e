"""Order statistics of short vectors, in ways that vectorise over runs where XLA's sort does not."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap

from jaxrl_bias.core.control import sum_over

_MOST_COMPARED = 256  # beyond this the n² comparisons lose to a real sort
_MOST_RANKED_ON_CPU = 32


def mass_before(x: Array, mass: Array) -> Array:
    """For each element, the total mass of those that a stable sort would put before it."""
    if len(x) > _MOST_COMPARED:
        order = jnp.argsort(x)
        return jnp.empty_like(mass).at[order].set(jnp.cumsum(mass[order]) - mass[order])

    def total(x: Array, mass: Array, index: Array) -> Array:
        def mass_if_before(value: Array, mass: Array, place: Array) -> Array:
            return jnp.where(jnp.where(place < index, value <= x, value < x), mass, 0)

        return sum_over(mass_if_before, x, mass, index)

    return with_runs_last(total, x, mass, jnp.arange(len(x)))


def ranks(x: Array) -> Array:
    return mass_before(x, jnp.ones(len(x), jnp.int32))


def running_max(x: Array) -> Array:
    """`lax.cummax` along the first axis, in log₂ n steps that each vectorise."""
    shifts = 2 ** np.arange((len(x) - 1).bit_length())
    earlier = np.maximum(np.arange(len(x)) - shifts[:, None], 0).astype(np.int32)
    return jax.lax.scan(lambda x, index: (jnp.maximum(x, _rows(x, index)), None), x, earlier)[0]


def sort(x: Array) -> Array:
    """By ranks, in one kernel. For many elements a CPU is faster with a sorting network."""

    def by_ranks(x: Array) -> Array:
        return jnp.full_like(x, jnp.nan).at[ranks(x)].set(x)

    if len(x) <= _MOST_RANKED_ON_CPU:
        return by_ranks(x)
    return jax.lax.platform_dependent(x, cpu=_by_network, default=by_ranks)


@jax.custom_jvp
def _by_network(x: Array) -> Array:
    return with_runs_last(_bitonic_sort, x)


_by_network.defjvps(lambda tangent, _, x: tangent[jnp.argsort(x)])


def _bitonic_sort(x: Array) -> Array:
    """Batcher's network, along the first axis."""
    levels = (len(x) - 1).bit_length()
    index = np.arange(2**levels)
    stages = [(2 << level, 1 << step) for level in range(levels) for step in range(level, -1, -1)]
    partners = np.array([index ^ distance for _, distance in stages], np.int32)
    takes_min = np.array([(index & size > 0) == (index & gap > 0) for size, gap in stages])

    def exchange(x: Array, stage: Any) -> tuple[Array, None]:
        other = _rows(x, stage[0])
        return jnp.where(stage[1][:, None], jnp.minimum(x, other), jnp.maximum(x, other)), None

    padded = jnp.pad(x, ((0, len(index) - len(x)), (0, 0)), constant_values=jnp.inf)
    return jax.lax.scan(exchange, padded, (partners, takes_min))[0][: len(x)]


def _rows(x: Array, index: Array | np.ndarray) -> Array:
    return x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def with_runs_last(function: Callable[..., Array], *vectors: Any) -> Array:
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
