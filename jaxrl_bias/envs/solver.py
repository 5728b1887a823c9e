"""The tables of a finite MDP, and its exact solution."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_bias.core.settings import Scalar

MAX_SWEEPS = 200_000
OPTIMAL_TOLERANCE = 1e-5  # relative above 1
_TWO_ULPS = 2.0**-22


class Tables(NamedTuple):
    """The first five are [states, actions, outcomes]."""

    probability: Array
    next_state: Array
    reward: Array
    reward_std: Array
    terminated: Array
    legal: Array  # [states, actions]
    start: Array  # [states], the first state's distribution


class Truth(NamedTuple):
    q: Array  # Q* [states, actions], zero at illegal actions
    v: Array  # V* [states]
    optimal: Array  # [states, actions]
    reachable: Array  # [states] in which an agent can come to act
    successor: Array  # [states] from which a target can be bootstrapped
    converged: Array


def solve(tables: Tables, discount: Scalar) -> Truth:
    """Value iteration, then the same again on what rounding left over."""
    onward = jnp.where(tables.terminated, 0.0, tables.probability)
    successor = _successors(tables, onward > 0)
    reachable = successor | (tables.start > 0)

    def best(q: Array) -> Array:
        return jnp.where(reachable, jnp.where(tables.legal, q, -jnp.inf).max(1), 0.0)

    def iterate(reward: Array, tolerance: float, most: Scalar) -> tuple[Array, Array, Array]:
        def backup(v: Array) -> Array:
            return reward + discount * (onward * v[tables.next_state]).sum(2)

        v, settled, sweeps = _fixed_point(
            lambda v: best(backup(v)), jnp.zeros(len(reward)), tolerance, most
        )
        return backup(v), settled, sweeps

    reward = (tables.probability * tables.reward).sum(2)
    rough, converged, sweeps = iterate(reward, _TWO_ULPS, MAX_SWEEPS)
    # float32 stalls about ε/(1 − γ) from the answer. Written in differences of values, the
    # advantages are nearly exact, and an MDP with them as rewards has the error as its value.
    v = best(rough)
    following = jnp.where(tables.terminated, 0.0, v[tables.next_state])
    change = (tables.probability * (following - v[:, None, None])).sum(2)
    advantage = reward + discount * change - (1 - discount) * v[:, None]
    error, settled, _ = iterate(advantage, 1e-5, 2 * sweeps)
    # Undiscounted, a loop with a rounding error for a reward grows without end.
    q = jnp.where(settled | (discount < 1), v[:, None] + error, rough)
    q = jnp.where(tables.legal & reachable[:, None], q, 0.0)
    v = best(q)
    slack = OPTIMAL_TOLERANCE * jnp.maximum(1, jnp.abs(v))
    optimal = tables.legal & (q >= (v - slack)[:, None])
    return Truth(q, v, optimal, reachable, successor, converged)


def _successors(tables: Tables, continues: Array) -> Array:
    def expand(found: Array) -> Array:
        acting = (found | (tables.start > 0))[:, None] & tables.legal
        return found.at[tables.next_state].max(acting[..., None] & continues)

    none = jnp.zeros(len(tables.start))
    return _fixed_point(lambda x: jnp.float32(expand(x > 0)), none, 0, len(none) + 1)[0] > 0


def _fixed_point(
    update: Callable[[Array], Array], start: Array, tolerance: float, most: Scalar
) -> tuple[Array, Array, Array]:
    """The last iterate, whether it settled, and how many sweeps were made."""

    def sweep(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        x, _, count = carry
        new = update(x)
        return new, jnp.abs(new - x).max() <= tolerance * jnp.abs(new).max(), count + 1

    first = start, jnp.bool(False), jnp.int32(0)
    return jax.lax.while_loop(lambda carry: ~carry[1] & (carry[2] < most), sweep, first)
