"""Control flow that stays real under `vmap`.

A loop or branch on a batched predicate copies the whole state at every step. These helpers give
all the runs of a batch one predicate, so code written for one run stays fast under any `vmap`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap
from jax.dtypes import canonicalize_dtype

from jaxrl_bias.core.settings import Scalar

T = TypeVar("T")

_FUSED_ON_CPU = 16  # terms
_UNROLL = 5


@custom_vmap
def batch_max(x: Array) -> Array:
    """The largest `x` among all runs under the enclosing vmaps. For a flag: is it set anywhere?"""
    return x


@batch_max.def_vmap
def _batch_max_rule(size: int, batched: Any, x: Array) -> tuple[Array, bool]:
    return batch_max(x.max(0)), False


def when(condition: Scalar, change: Callable[[T], T], state: T) -> T:
    """Apply `change` if the shared `condition` holds. Unlike `lax.cond`, it works in place."""
    return jax.lax.fori_loop(0, jnp.int32(condition), lambda _, state: change(state), state)


def sum_over(term: Callable[..., T], *arrays: Any) -> T:
    """The sum of `term` over the leading axis of `arrays`, without storing the terms.

    Accelerators fuse a sum with what it adds up. XLA's CPU backend writes every term to memory
    first, and is many times faster with a loop.
    """

    def fused() -> T:
        return jax.tree.map(lambda terms: terms.sum(0, terms.dtype), jax.vmap(term)(*arrays))

    def add(total: T, row: tuple[Array, ...]) -> tuple[T, None]:
        return jax.tree.map(jnp.add, total, term(*row)), None

    def looped() -> T:
        shapes = jax.eval_shape(term, *(array[0] for array in arrays))
        zeros = jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), shapes)
        return jax.lax.scan(add, zeros, arrays, unroll=_UNROLL)[0]

    if len(arrays[0]) <= _FUSED_ON_CPU:
        return fused()
    return jax.lax.platform_dependent(cpu=looped, default=fused)


def select(condition: Scalar, if_true: T, if_false: T) -> T:
    """`jnp.where` over a pytree."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def strongly_typed(tree: T) -> T:
    """Python scalars and weak types as plain arrays, so that a state keeps one type for good."""
    return jax.tree.map(lambda x: jnp.asarray(x, canonicalize_dtype(jnp.result_type(x))), tree)


@contextmanager
def in_float32() -> Iterator[None]:
    """Compute in 32 bits even where a user has enabled 64, so that a seed means one run."""
    with jax.enable_x64(False):
        yield
