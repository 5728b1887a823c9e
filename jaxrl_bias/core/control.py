"""Control flow that stays real under `vmap`, and that an accelerator can run without the host.

A loop or branch on a batched predicate copies the whole state at every step. These helpers give
all the runs of a batch one predicate, so code written for one run stays fast under any `vmap`.

On a GPU the host waits for the device at every branch, and at every turn of a loop whose length is
not a constant. So there our loops run in chunks of constant length, and mask the turns left over.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap
from jax.dtypes import canonicalize_dtype, prng_key

from jaxrl_bias.core.settings import Scalar

type Turn[T] = Callable[[Array, Scalar, T], T]

CHUNK = 50  # turns of a loop between two waits of the host
_FUSED_ON_CPU = 16  # terms
_UNROLL = 5


@custom_vmap
def batch_max(x: Array) -> Array:
    """The largest `x` among all runs under the enclosing vmaps. For a flag: is it set anywhere?"""
    return x


@batch_max.def_vmap
def _batch_max_rule(size: int, batched: Any, x: Array) -> tuple[Array, bool]:
    return batch_max(x.max(0)), False


def lowered_for_cpu() -> Array:
    """A traced flag. It is a constant once a program is lowered, so XLA drops the other case."""
    return jax.lax.platform_dependent(cpu=lambda: True, default=lambda: False)


def repeat[T](turns: Scalar, body: Turn[T], state: T, most: int | None) -> T:
    """`state = body(turn, active, state)`, a shared number of times.

    Given the `most` that `turns` can be, an accelerator always takes that many. Those past `turns`
    are not `active`, and must change nothing. On a CPU, or without `most`, every turn is active.
    """
    if most is None:
        return jax.lax.fori_loop(0, turns, lambda turn, state: body(turn, True, state), state)

    def take_turn(carry: tuple[Array, T]) -> tuple[Array, T]:
        turn, state = carry
        return turn + 1, body(turn, lowered_for_cpu() | (turn < turns), state)

    def goes_on(carry: tuple[Array, T]) -> Array:
        return carry[0] < jnp.where(lowered_for_cpu(), turns, most)

    with jax.named_scope("counted"):  # by which a reader of the compiled program finds it
        return jax.lax.while_loop(goes_on, take_turn, (jnp.int32(0), state))[1]


def repeat_in_chunks[T](turns: Scalar, body: Turn[T], state: T) -> T:
    """`repeat`, for any number of turns. A CPU takes them all as one chunk."""

    def chunk(carry: tuple[Array, T]) -> tuple[Array, T]:
        done, state = carry
        size = jnp.where(lowered_for_cpu(), turns, jnp.minimum(turns - done, CHUNK))
        return done + size, repeat(size, lambda i, *rest: body(done + i, *rest), state, CHUNK)

    return jax.lax.while_loop(lambda carry: carry[0] < turns, chunk, (jnp.int32(0), state))[1]


def repeat_while[T](
    goes_on: Callable[[T], Array], body: Callable[[T], T], state: T, in_chunks: bool = True
) -> T:
    """Apply `body` until no run of the batch `goes_on`. It must leave a finished run as it is."""

    def chunk(state: T) -> T:
        return repeat(1, lambda _, __, state: body(state), state, CHUNK)

    return jax.lax.while_loop(lambda s: batch_max(goes_on(s)), chunk if in_chunks else body, state)


def when[T](condition: Scalar, change: Callable[[T], T], state: T) -> T:
    """Apply `change` if the shared `condition` holds. Unlike `lax.cond`, it works in place.

    It is a loop of no turns or one. XLA moves out of a loop whatever does not depend on its state,
    and then computes that every time. For work that ignores `state`, use `only_if`.
    """
    return jax.lax.fori_loop(0, jnp.int32(condition), lambda _, state: change(state), state)


def only_if[T](condition: Scalar, compute: Callable[[], T], otherwise: float) -> T:
    """`compute()` if the shared `condition` holds, and else arrays filled with `otherwise`."""
    compute = jax.jit(compute)  # so that it is traced once
    traced, shapes = jax.make_jaxpr(compute, return_shape=True)()
    filled = jax.tree.map(lambda s: jnp.full(s.shape, otherwise, s.dtype), shapes)
    if traced.effects:  # vmap refuses a `cond` that calls the host, and XLA moves no such call
        return when(condition, lambda _: compute(), filled)
    return jax.lax.cond(condition, compute, lambda: filled)


def sum_over[T](term: Callable[..., T], *arrays: Any) -> T:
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


def select[T](condition: Scalar, if_true: T, if_false: T) -> T:
    """`jnp.where` over a pytree."""
    if condition is True:
        return if_true
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), if_true, if_false)


def set_row[T](rows: T, index: Array, row: Any, active: Scalar = True) -> T:
    """Write one row of each array in place. Unless `active`, it is written as it was."""

    def written(array: Array, value: Any) -> Array:
        old = jax.lax.dynamic_index_in_dim(array, index, keepdims=False)
        new = select(active, jnp.asarray(value, array.dtype), old)
        return jax.lax.dynamic_update_index_in_dim(array, new, index, 0)

    return jax.tree.map(written, rows, row)


def strongly_typed[T](tree: T) -> T:
    """Python scalars and weak types as plain arrays, so that a state never changes its types."""

    def strong(x: Any) -> Array:
        dtype = jnp.result_type(x)
        return x if jnp.issubdtype(dtype, prng_key) else jnp.asarray(x, canonicalize_dtype(dtype))

    return jax.tree.map(strong, tree)


@contextmanager
def reproducible() -> Iterator[None]:
    """JAX's own defaults for types and random draws, so that a seed means one run everywhere.

    A matmul that asks for no less is in full float32, which is not the default on accelerators.
    """
    with (
        jax.default_matmul_precision("highest"),
        jax.enable_x64(False),
        jax.default_prng_impl("threefry2x32"),
        jax.threefry_partitionable(True),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield
