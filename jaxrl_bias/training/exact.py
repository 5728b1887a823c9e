"""Metrics against a finite MDP's exact Q*."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_bias.core import randomness
from jaxrl_bias.envs.finite import Solved
from jaxrl_bias.rules import Rule
from jaxrl_bias.training.correlation import member_correlation


def acting_values(rule: Rule, table: Array) -> Array:
    """[states, actions], from a table [states, members, actions, atoms]."""
    return jax.vmap(jax.vmap(rule.act, 1))(table)


def exact_metrics(rule: Rule, table: Array, env: Solved, key: Array) -> dict[str, Array]:
    truth, legal, start = env.truth, env.tables.legal, env.tables.start
    acting = acting_values(rule, table)
    error = acting - truth.q
    value = jnp.where(legal, acting, -jnp.inf).max(1)
    by_state = {
        "value": value,
        "value_error": value - truth.v,
        "bias": error.mean(1, where=legal),
    }
    states = jnp.asarray(env.successors)
    target_error = (
        _next_values(rule, table[states], legal[states], states, key) - truth.v[states, None]
    )
    if rule.needs_double:  # with one table for both sets of values, it would be a plainer rule
        target_error = jnp.full_like(target_error, jnp.nan)
    scored = env.scored_pairs()
    at_starts = by_state | {f"absolute_{n}": jnp.abs(by_state[n]) for n in ("bias", "value_error")}
    metrics = _means(at_starts, start)
    if env.shown_starts:
        shown = np.array(env.shown_starts)
        metrics |= {f"{name}_by_start": x[shown] for name, x in by_state.items()}
    if rule.members > 1:
        errors = (table.mean(3).swapaxes(0, 1) - truth.q).reshape(rule.members, -1)
        metrics["member_correlation"] = member_correlation(errors, scored.ravel())
    of_targets = {
        "target_bias": target_error.mean(1),
        "absolute_target_bias": jnp.abs(target_error.mean(1)),
        "target_rmse": jnp.square(target_error).mean(1),
    }
    metrics |= _means(of_targets, truth.successor[states])
    return metrics | {
        "rmse": jnp.sqrt(jnp.square(error).mean(where=scored)),
        "target_rmse": jnp.sqrt(metrics["target_rmse"]),
    }


def _means(by_state: dict[str, Array], weights: Array | np.ndarray) -> dict[str, Array]:
    """Weighted means over states, in one reduction: each is several kernels to compile."""
    weighted = jnp.where(weights > 0, weights * jnp.stack(list(by_state.values())), 0)
    return dict(zip(by_state, weighted.sum(1) / weights.sum(), strict=True))


def _next_values(rule: Rule, table: Array, legal: Array, states: Array, key: Array) -> Array:
    """[states, members]: what each member would bootstrap from at each state."""

    def at_state(z: Array, legal: Array, state: Array) -> Array:
        own = randomness.child(key, state)
        targets = jax.vmap(lambda k: rule.target(z, z, legal, k, own))(jnp.arange(rule.members))
        return rule.expectation(targets)

    return jax.vmap(at_state)(table, legal, states)
