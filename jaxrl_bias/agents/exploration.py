"""What an agent with discrete actions is ε-greedy on while it trains. No metric reads it."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_bias.agents.base import Transition
from jaxrl_bias.core import randomness
from jaxrl_bias.core.errors import require
from jaxrl_bias.core.settings import Scalar
from jaxrl_bias.rules import Rule

Exploration = Literal["epsilon", "member", "ucb"] | Callable[..., Any]


def check(exploration: Exploration, rule: Rule) -> None:
    require(
        exploration not in ("member", "ucb") or rule.members > 1,
        f"exploration = {exploration!r} needs a rule with several members",
    )


def scores(
    exploration: Exploration, rule: Rule, z: Array, member: Any, ucb_scale: Scalar, key: Array
) -> Array:
    """[actions], from values `z` [members, actions, atoms]."""
    if callable(exploration):
        return exploration(z, key)
    if exploration == "member":
        return z[member].mean(1)
    acting = jax.vmap(rule.act, 1)(z)
    return acting + ucb_scale * z.mean(2).std(0) if exploration == "ucb" else acting


def action(scores: Array, legal: Array, epsilon: Scalar, key: Array) -> Array:
    require(
        jnp.shape(scores) == legal.shape,
        f"exploration must give a score for each of the {len(legal)} actions, "
        f"but it gave shape {list(jnp.shape(scores))}",
    )
    return randomness.epsilon_greedy(scores, legal, epsilon, key)


def first_member(exploration: Exploration, rule: Rule, key: Array) -> Array | None:
    """The one that acts throughout an episode, if any does."""
    return randomness.integer(key, rule.members) if exploration == "member" else None


def next_member(member: Array | None, rule: Rule, transition: Transition, key: Array) -> Any:
    if member is None:
        return None
    return jnp.where(transition.over, randomness.integer(key, rule.members), member)
