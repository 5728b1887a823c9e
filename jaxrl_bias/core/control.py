"""Control flow that stays real under `vmap`.

A loop or branch on a batched predicate copies the whole state at every step. These helpers give
all the runs of a batch one predicate, so code written for one run stays fast under any `vmap`.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap
from jax.typing import ArrayLike

T = TypeVar("T")


@custom_vmap
def batch_max(x: Array) -> Array:
    """The largest `x` among all runs under the enclosing vmaps. For a flag: is it set anywhere?"""
    return x


@batch_max.def_vmap
def _batch_max_rule(size: int, batched: Any, x: Array) -> tuple[Array, bool]:
    return batch_max(x.max(0)), False


def when(condition: ArrayLike, change: Callable[[T], T], state: T) -> T:
    """Apply `change` if the shared `condition` holds. Unlike `lax.cond`, it works in place."""
    return jax.lax.fori_loop(0, jnp.int32(condition), lambda _, state: change(state), state)


def select(condition: ArrayLike, if_true: T, if_false: T) -> T:
    """`jnp.where` over a pytree."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def strongly_typed(tree: T) -> T:
    """Python scalars and weak types as plain arrays, so that a state keeps one type for good."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), tree)
