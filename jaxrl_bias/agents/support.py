"""C51's support: wide enough for a task's returns where they are known."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxrl_bias.core.validation import eagerly, is_concrete
from jaxrl_bias.envs.base import Environment

_MARGIN = 1.1  # a softmax reaches its last atom only in the limit


def widened(support: tuple[float, float], env: Environment) -> tuple[Any, Any]:
    """`support`, moved out at either end where a finite MDP's returns lie beyond it."""
    with eagerly(env):
        if (known := env.return_range()) is None:
            return support
        low, high = known
        low = jnp.where(low < support[0], _MARGIN * low, support[0])
        high = jnp.where(high > support[1], _MARGIN * high, support[1])
    return (float(low), float(high)) if is_concrete((low, high)) else (low, high)


def clipped_share(atoms: Array, probabilities: Array, support: Array) -> Array:
    """[...]: the probability of the `atoms` [n] that a projection would move in to the support."""
    slack = 1e-3 * (support[1] - support[0])  # an atom that is only rounded past an end
    is_outside = (atoms < support[0] - slack) | (atoms > support[-1] + slack)
    return jnp.where(is_outside, probabilities, 0).sum(-1)
