"""How a table's atoms move toward a target's."""

import jax.numpy as jnp
from jax import Array

from jaxrl_bias.core import ranking
from jaxrl_bias.core.ranking import sum_over_pairs
from jaxrl_bias.core.settings import Scalar


def blend(own: Array, target: Array, masses: Array, rate: Scalar, is_sorted: bool = False) -> Array:
    """The change that moves a member's sorted atoms toward the target's, as a scalar would move.

    The two are mixed with weights 1 − rate and rate, and the mixture is cut into bins of equal
    mass. The bins' means are the new atoms. It is faster if the target `is_sorted` too.
    """
    bins = len(own)
    if bins == 1:
        return rate * ((target * masses).sum() - own)
    # With a bin as the unit, an own atom has mass 1 − rate, and a target atom a multiple of rate.
    # Whole units and multiples of the rate are added up apart, or a small rate would round away.
    units = jnp.concatenate([jnp.ones(bins), jnp.zeros_like(target)])
    rates = jnp.concatenate([-jnp.ones(bins), bins * masses])
    units_before, target_mass_before = _places(own, target, masses, is_sorted)
    rates_before = bins * target_mass_before - units_before
    rows = (
        jnp.concatenate([own, target]),
        jnp.minimum(units + rate * rates, 1),
        jnp.float32(units_before),
        rate * rates_before,
        units,
        rate * (rates_before + rates),
    )
    return sum_over_pairs(_pull, rows, (jnp.arange(bins, dtype=jnp.float32), own))


def _places(own: Array, target: Array, masses: Array, is_sorted: bool) -> tuple[Array, Array]:
    """For each own atom and then each target's: the own atoms and the target's mass before it."""
    among_targets = (
        jnp.cumsum(masses) - masses if is_sorted else ranking.mass_before(target, masses)
    )
    # Rounding can swap atoms that have converged. Merged as they are, their masses would overlap.
    own, target = ranking.running_max(own), ranking.running_max(target) if is_sorted else target
    below_own = sum_over_pairs(
        lambda z, mass, x: jnp.where(z < x, mass, 0), (target, masses), [own]
    )
    own_before = sum_over_pairs(lambda x, z: jnp.int32(x <= z), [own], [target])
    return (
        jnp.concatenate([jnp.arange(len(own)), own_before]),
        jnp.concatenate([below_own, among_targets]),
    )


def _pull(
    atom: Array,
    mass: Array,
    units_before: Array,
    start: Array,
    units: Array,
    end: Array,
    index: Array,
    own: Array,
) -> Array:
    """What one atom adds to a bin: its distance, times the mass that it has there."""
    offset = units_before - index
    past_start, before_end = (offset + units) + end, (1 - offset) - start
    return jnp.clip(jnp.minimum(past_start, before_end), 0, mass) * (atom - own)
