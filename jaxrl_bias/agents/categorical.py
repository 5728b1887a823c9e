"""C51: each value as probabilities over a support, wide enough for returns that are known."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_bias import losses
from jaxrl_bias.core.settings import Scalar
from jaxrl_bias.core.validation import eagerly, is_concrete
from jaxrl_bias.envs.base import Environment
from jaxrl_bias.rules import Rule

_MARGIN = 1.1  # a softmax reaches its last atom only in the limit


def widened(
    support: tuple[float, float], env: Environment, scale: Scalar | None
) -> tuple[Any, Any]:
    """`support`, moved out at either end where a finite MDP's scaled returns lie beyond it."""
    with eagerly((env, scale)):
        if (known := env.return_range()) is None:
            return support
        low, high = known if scale is None else (scale * end for end in known)
        low = jnp.where(low < support[0], _MARGIN * low, support[0])
        high = jnp.where(high > support[1], _MARGIN * high, support[1])
    return (float(low), float(high)) if is_concrete((low, high)) else (low, high)


def expected(logits: Array, support: Array) -> Array:
    """[..., 1]: all that a rule sees of a distribution."""
    return (jax.nn.softmax(logits) * support).sum(-1, keepdims=True)


def target(
    rule: Rule,
    support: Array,
    selecting: Array,
    logits: Array,
    legal: Array,
    reward: Array,
    discount: Array,
    key: Array,
) -> tuple[Array, dict[str, Array]]:
    """The rule mixes the members' probabilities, and the reward moves their support."""
    mixed = losses.rule_target(rule, selecting, jax.nn.softmax(logits), legal, 0, 1, key)
    moved = reward + discount * support
    clipped = {"clipped_share": _clipped_share(moved, mixed, support)}
    return losses.categorical_projection(moved, mixed, support), clipped


def _clipped_share(atoms: Array, probabilities: Array, support: Array) -> Array:
    """[...]: the probability of the `atoms` [n] that a projection would move in to the support."""
    slack = 1e-3 * (support[1] - support[0])  # an atom that is only rounded past an end
    is_outside = (atoms < support[0] - slack) | (atoms > support[-1] + slack)
    return jnp.where(is_outside, probabilities, 0).sum(-1)
