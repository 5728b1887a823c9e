"""How a table's atoms move toward a target's."""

import functools

import jax.numpy as jnp
from jax import Array

from jaxrl_bias.core import ranking
from jaxrl_bias.core.control import sum_over
from jaxrl_bias.core.settings import Scalar


def blend(own: Array, target: Array, masses: Array, rate: Scalar, is_sorted: bool = False) -> Array:
    """The change that moves a member's sorted atoms toward the target's, as a scalar would move.

    The two are mixed with weights 1 − rate and rate, and the mixture is cut into bins of equal
    mass. The bins' means are the new atoms. It is faster if the target `is_sorted` too.
    """
    if len(own) == 1:
        return rate * ((target * masses).sum() - own)
    before = jnp.cumsum(masses) - masses if is_sorted else ranking.mass_before(target, masses)
    change = functools.partial(_change, is_sorted)
    return ranking.with_runs_last(change, own, target, masses, before, jnp.full(1, rate))


def _change(
    is_sorted: bool, own: Array, target: Array, masses: Array, before: Array, rate: Array
) -> Array:
    """`blend` of arrays [atoms, runs]. `before` is the target's mass before each of its atoms."""
    bins = len(own)
    index = jnp.arange(bins, dtype=jnp.float32)[:, None]
    own_before_target, mass_before_own = _interleaved(own, target, masses, is_sorted)

    # With a bin as the unit, an own atom has mass 1 − rate, and a target atom a multiple of rate.
    # Whole units and multiples of the rate are added up apart, or a small rate would round away.
    def pull(atoms: Array, units: int, rates: Scalar, units_before: Array, mass: Array) -> Array:
        """What these atoms add to each bin. Each has the target's `mass` before it."""

        def of_one(atom: Array, most: Array, whole: Array, start: Array, end: Array) -> Array:
            offset = whole - index
            overlap = jnp.minimum((offset + units) + end, (1 - offset) - start)
            return jnp.clip(overlap, 0, most) * (atom - own)

        rates_before = bins * mass - units_before
        start, end = rate * rates_before, rate * (rates_before + rates)
        most = jnp.minimum(units + rate * rates, 1)
        return sum_over(of_one, *jnp.broadcast_arrays(atoms, most, units_before, start, end))

    of_own = pull(own, 1, -1, index, mass_before_own)
    return of_own + pull(target, 0, bins * masses, own_before_target, before)


def _interleaved(own: Array, target: Array, masses: Array, is_sorted: bool) -> tuple[Array, Array]:
    """The own atoms before each of the target's, and the target's mass before each own atom."""
    # Rounding can swap atoms that have converged. Merged as they are, their masses would overlap.
    own, target = ranking.running_max(own), ranking.running_max(target) if is_sorted else target
    return (
        sum_over(lambda x: jnp.float32(x <= target), own),
        sum_over(lambda z, mass: jnp.where(z < own, mass, 0), target, masses),
    )
