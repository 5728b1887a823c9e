"""C51's support: wide enough for a task's returns where they are known."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_bias.core.settings import Scalar
from jaxrl_bias.core.validation import eagerly, is_concrete
from jaxrl_bias.envs.base import Environment
from jaxrl_bias.envs.finite import Solved

_SWEEPS = 300
_DEVIATIONS = 4.0  # of Gaussian rewards' sum
_MARGIN = 1.1  # a softmax reaches its last atom only in the limit


def widened(support: tuple[float, float], env: Environment) -> tuple[Any, Any]:
    """`support`, moved out at either end where a finite MDP's returns lie beyond it."""
    if not isinstance(env, Solved):
        return support
    with eagerly(env):
        low, high = _return_range(env)
        low = jnp.where(low < support[0], _MARGIN * low, support[0])
        high = jnp.where(high > support[1], _MARGIN * high, support[1])
    return (float(low), float(high)) if is_concrete((low, high)) else (low, high)


def clipped_share(atoms: Array, probabilities: Array, support: Array) -> Array:
    """[...]: the probability of the `atoms` [n] that a projection would move in to the support."""
    slack = 1e-3 * (support[1] - support[0])  # an atom that is only rounded past an end
    is_outside = (atoms < support[0] - slack) | (atoms > support[-1] + slack)
    return jnp.where(is_outside, probabilities, 0).sum(-1)


@jax.jit
def _return_range(env: Solved) -> tuple[Array, Array]:
    """Bounds on the return of any pair, when optimal actions follow it."""
    tables = env.tables
    possible = env.scored_pairs()[..., None] & (tables.probability > 0)
    followed = possible & env.truth.optimal[..., None]

    def largest(reward: Array, discount: Scalar) -> Array:
        def backup(v: Array) -> Array:
            return reward + discount * jnp.where(tables.terminated, 0, v[tables.next_state])

        def sweep(v: Array) -> Array:
            best = backup(v).max((1, 2), where=followed, initial=-jnp.inf)
            return jnp.where(env.truth.reachable, best, 0)

        v = jax.lax.fori_loop(0, _SWEEPS, lambda _, v: sweep(v), jnp.zeros(len(possible)))
        # Each later sweep would add at most the discount times what the one before it did.
        later = jnp.where(discount < 1, jnp.maximum(sweep(v) - v, 0).max() / (1 - discount), 0)
        return backup(v + later).max(where=possible, initial=-jnp.inf)

    added = 0.0 if env.reward_noise is None else env.reward_noise
    variance = jnp.square(tables.reward_std) + jnp.square(added)
    noise = _DEVIATIONS * jnp.sqrt(largest(variance, env.discount**2))
    low, high = -largest(-tables.reward, env.discount), largest(tables.reward, env.discount)
    return jnp.minimum(low, env.truth.q.min()) - noise, jnp.maximum(high, env.truth.q.max()) + noise
