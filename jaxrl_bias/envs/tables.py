"""The tables of a finite MDP: made from arrays that broadcast, and checked."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_bias.core.errors import UserError, require

_FRACTIONAL = np.iinfo(np.int32).min  # stands for a next state that was not a whole number


class Tables(NamedTuple):
    """The first five are [states, actions, outcomes]."""

    probability: Array
    next_state: Array
    reward: Array
    reward_std: Array
    terminated: Array
    legal: Array  # [states, actions]
    start: Array  # [states], the first state's distribution


def make_tables(
    *,
    next_state: object,
    reward: object,
    probability: object = 1.0,
    reward_std: object = 0.0,
    terminated: object = False,
    legal: object = True,
    start: object = None,
) -> Tables:
    """`Tables` from arrays that broadcast from the left. Episodes start in state 0 by default."""
    if next_state is None:
        next_state = jnp.arange(len(jnp.asarray(probability)))[None, None]
    next_state = jnp.asarray(next_state)
    given = {
        "probability": jnp.asarray(probability, jnp.float32),
        "next_state": jnp.where(next_state % 1 == 0, next_state.astype(jnp.int32), _FRACTIONAL),
        "reward": jnp.asarray(reward, jnp.float32),
        "reward_std": jnp.asarray(reward_std, jnp.float32),
        "terminated": jnp.asarray(terminated).astype(bool),
        "legal": jnp.asarray(legal).astype(bool),
    }
    try:
        *outcomes, mask = jnp.broadcast_arrays(
            *(x.reshape(x.shape + (1,) * (3 - x.ndim)) for x in given.values())
        )
        states, _, _ = mask.shape
    except (TypeError, ValueError):
        shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in given.items() if x.ndim)
        raise UserError(f"shapes do not fit [states, actions, outcomes]: {shapes}") from None
    first = jnp.eye(1, states)[0] if start is None else jnp.asarray(start, jnp.float32)
    require(first.shape == (states,), f"start needs a probability for each of the {states} states")
    return Tables._make([*outcomes, mask[..., 0], first])


def check_tables(tables: Tables) -> None:
    def nowhere(wrong: np.ndarray, message: str) -> None:
        if wrong.any():
            place = zip(("state", "action"), np.argwhere(wrong)[0], strict=False)
            raise UserError(f"{message}, at " + ", ".join(f"{axis} {i}" for axis, i in place))

    probability, next_state, reward, std, terminated, legal, start = map(np.asarray, tables)
    used = legal[..., None] & (probability != 0)
    nowhere(used & ~np.isfinite(probability + reward + std), "a number is not finite")
    nowhere(used & (probability < 0), "a probability is negative")
    nowhere(legal & (abs(probability.sum(2) - 1) > 1e-4), "probabilities do not sum to one")
    nowhere(used & (std < 0), "reward_std is negative")
    nowhere(used & (next_state == _FRACTIONAL), "next_state must be whole numbers")
    outside = (next_state < 0) | (next_state >= len(start))
    nowhere(used & outside, f"next_state is outside 0..{len(start) - 1}")
    require((start >= 0).all() and abs(start.sum() - 1) < 1e-4, "start does not sum to one")
    entered = start > 0
    entered[next_state[used & ~terminated]] = True
    nowhere(entered & ~legal.any(1), "no action is legal")
