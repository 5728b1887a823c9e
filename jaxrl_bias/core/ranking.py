"""Order statistics of short vectors by comparing all pairs, which vectorises where sorts do not."""

import jax.numpy as jnp
from jax import Array

from jaxrl_bias.core.control import sum_over

_MOST_COMPARED = 256  # beyond this the n² comparisons lose to a real sort


def mass_before(x: Array, mass: Array) -> Array:
    """For each element, the total mass of those that a stable sort would put before it."""
    if len(x) > _MOST_COMPARED:
        order = jnp.argsort(x)
        return jnp.empty_like(mass).at[order].set(jnp.cumsum(mass[order]) - mass[order])
    index = jnp.arange(len(x))

    def mass_if_before(value: Array, own_mass: Array, place: Array) -> Array:
        return jnp.where((value < x) | ((value == x) & (place < index)), own_mass, 0)

    return sum_over(mass_if_before, x, mass, index)


def ranks(x: Array) -> Array:
    return mass_before(x, jnp.ones(len(x), jnp.int32))


def sort(x: Array) -> Array:
    return jnp.full_like(x, jnp.nan).at[ranks(x)].set(x)
