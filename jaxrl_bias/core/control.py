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
    """Apply `change` if the shared `condition` holds. Unlike `lax.cond`, it works in place.

    It is a loop of no turns or one. XLA moves out of a loop whatever does not depend on its state,
    and then computes that every time. For work that ignores `state`, use `only_if`.
    """
    return jax.lax.fori_loop(0, jnp.int32(condition), lambda _, state: change(state), state)


def only_if(condition: Scalar, compute: Callable[[], T], otherwise: float) -> T:
    """`compute()` if the shared `condition` holds, and else arrays filled with `otherwise`."""
    compute = jax.jit(compute)  # so that it is traced once
    traced, shapes = jax.make_jaxpr(compute, return_shape=True)()
    filled = jax.tree.map(lambda s: jnp.full(s.shape, otherwise, s.dtype), shapes)
    if traced.effects:  # vmap refuses a `cond` that calls the host, and XLA moves no such call
        return when(condition, lambda _: compute(), filled)
    return jax.lax.cond(condition, compute, lambda: filled)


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


def accumulate_back(terms: Array, decays: Array) -> Array:
    """y[t] = terms[t] + decays[t] * y[t + 1]: rewards into returns, TD errors into advantages."""

    def back(later: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        total = row[0] + row[1] * later
        return total, total

    return jax.lax.scan(back, jnp.zeros(()), (terms, decays), reverse=True)[1]


def compensated_add(total: Array, lost: Array, term: Scalar) -> tuple[Array, Array]:
    """Kahan's sum: the new total, and what rounding has kept out of it, for the next term to add.

    A plain float32 sum ignores a term below half of its own last digit.
    """
    term = term + lost
    new = total + term
    return new, term - (new - total)


def select(condition: Scalar, if_true: T, if_false: T) -> T:
    """`jnp.where` over a pytree."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def strongly_typed(tree: T) -> T:
    """Python scalars and weak types as plain arrays, so that a state never changes its types."""
    return jax.tree.map(lambda x: jnp.asarray(x, canonicalize_dtype(jnp.result_type(x))), tree)


@contextmanager
def reproducible() -> Iterator[None]:
    """JAX's own defaults for types and random draws, so that a seed means one run everywhere."""
    with (
        jax.enable_x64(False),
        jax.default_prng_impl("threefry2x32"),
        jax.threefry_partitionable(True),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield
