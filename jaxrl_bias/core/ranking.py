"""Order statistics of short vectors by comparing all pairs, which vectorises where sorts do not."""

import jax.numpy as jnp
import numpy as np
from jax import Array

_MOST_COMPARED = 256  # beyond this the n² comparisons lose to a real sort


def mass_before(x: Array, mass: Array) -> Array:
    """For each element, the total mass of those that a stable sort would put before it."""
    if len(x) > _MOST_COMPARED:
        order = jnp.argsort(x)
        return jnp.empty_like(mass).at[order].set(jnp.cumsum(mass[order]) - mass[order])
    index = np.arange(len(x))
    precedes = jnp.where(index[:, None] < index, x[:, None] <= x, x[:, None] < x)
    return jnp.where(precedes, mass[:, None], 0).sum(0)


def ranks(x: Array) -> Array:
    return mass_before(x, jnp.ones(len(x), jnp.int32))


def sort(x: Array) -> Array:
    if len(x) > _MOST_COMPARED:
        return jnp.sort(x)
    return jnp.where(ranks(x)[:, None] == np.arange(len(x)), x[:, None], 0).sum(0)
