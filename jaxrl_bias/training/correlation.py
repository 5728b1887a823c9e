"""Whether an ensemble is one: how alike its members' errors are."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_bias.core.settings import Scalar

_ROUNDING = 1e-6  # of float32 errors, relative


def member_correlation(errors: Array, scored: Array | None = None, noise: Scalar = 0.0) -> Array:
    """The mean pairwise correlation of `errors` [members, pairs], over the `scored` pairs.

    `noise` is the variance that sampled returns have added to all members' errors alike. The
    result is NaN if some member's error does not vary.
    """
    members = len(errors)
    mean = errors.mean(1, where=scored, keepdims=True)
    centred = errors - mean
    variance = jnp.square(centred).mean(1, where=scored, keepdims=True) - noise
    scale = jnp.where(variance > jnp.square(_ROUNDING * mean), jax.lax.rsqrt(variance), jnp.nan)
    # The variance of a sum is the sum of all covariances, so no two members need be paired.
    total = jnp.square((scale * centred).sum(0)).mean(where=scored) - noise * scale.sum() ** 2
    return jnp.clip((total - members) / (members * (members - 1)), -1, 1)
