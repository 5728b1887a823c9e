"""Regret: V* minus the exact value of a table's greedy policy, at the start.

It is the value of that policy in a task whose rewards are the gaps V* − Q*. They are never
negative, so nothing cancels, and float32 keeps its precision even where V* is large.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap

from jaxrl_bias.core.control import batch_max, repeat_while
from jaxrl_bias.core.settings import Scalar
from jaxrl_bias.envs.finite import Solved

_FEW_STATES = 32  # cheap enough to measure at every record
MOST_DENSE_STATES = 2_048
MOST_SWEEPS = 20_000
_SWEEP_COST = 5  # of one entry, in multiplications of a matmul


class Chain(NamedTuple):
    """The Markov chain that a policy makes of an MDP. The discount is a chance of ending."""

    moves: Array  # [states, actions, outcomes]: the chance of each way to go on
    ends: Array  # [states]: the chance of none. One minus their sum would lose it to rounding
    gaps: Array  # [states]


def is_costly(env: Solved) -> bool:
    return env.spaces.shape[0] > _FEW_STATES


def regret(acting: Array, env: Solved) -> Array:
    """Of the policy that is greedy on `acting` [states, actions], and shares ties equally."""
    is_undiscounted, states = env.one_minus_discount == 0, len(acting)
    steps = jnp.where(is_undiscounted, env.time_limit, _discounted_steps(env.one_minus_discount))
    # An undiscounted episode that the time limit cuts short also forgoes V* of its last state.
    forgone = jnp.where(is_undiscounted, env.truth.v, 0)
    given = _greedy_chain(acting, env), env.tables.next_state, forgone, steps
    if states <= _FEW_STATES:
        regrets = _by_squaring(*given)
    elif states > MOST_DENSE_STATES:
        regrets = _by_sweeps(*given)
    else:
        sweeping = _SWEEP_COST * env.tables.next_state.size * jnp.float32(steps)
        is_dense = (steps > MOST_SWEEPS) | (sweeping > float(states) ** 3 * jnp.log2(steps))
        regrets = jax.lax.cond(batch_max(is_dense), _by_squaring, _by_sweeps, *given)
    return (env.tables.start * regrets).sum()


def working_bytes(env: Solved) -> int:
    """About what `regret` takes for one run."""
    states = env.spaces.shape[0]
    return 4 * (env.tables.next_state.size + 3 * states**2 * (states <= MOST_DENSE_STATES))


def _discounted_steps(one_minus_discount: Scalar) -> Array:
    """The steps after which a reward weighs less than float32 can tell."""
    return jnp.minimum(16 / jnp.float32(one_minus_discount), 2**30).astype(jnp.int32)


def _greedy_chain(acting: Array, env: Solved) -> Chain:
    tables, scored = env.tables, env.scored_pairs()
    # Computed once: two copies that rounded differently would leave no value equal to the maximum.
    values = jax.lax.optimization_barrier(jnp.where(scored, acting, -jnp.inf))
    is_best = scored & (values == values.max(1, keepdims=True))
    policy = is_best / jnp.maximum(is_best.sum(1, keepdims=True), 1)
    going_on = env.discount * jnp.where(tables.terminated, 0, tables.probability)
    terminating = jnp.where(tables.terminated, tables.probability, 0).sum(2)
    return Chain(
        moves=policy[..., None] * going_on,
        ends=env.one_minus_discount + env.discount * (policy * terminating).sum(1),
        gaps=(policy * env.truth.gap).sum(1),
    )


def _by_squaring(chain: Chain, next_state: Array, last: Array, steps: Array) -> Array:
    """Each state's gaps over `steps`, and then `last`, from the chain over 1, 2, 4, ... steps."""
    states = len(last)
    rows = jnp.arange(states)[:, None, None]

    def double(carry: tuple[Array, Chain, Array]) -> tuple[Array, Chain, Array]:
        steps, (moves, ends, gaps), total = carry
        # Rows that summed to one plus a rounding error would grow with every squaring.
        moves *= ((1 - ends) / jnp.maximum(moves.sum(1), 1e-30))[:, None]
        after = jnp.matmul(moves, jnp.column_stack([moves, ends, gaps, total]), precision="highest")
        doubled = Chain(after[:, :states], ends + after[:, -3], gaps + after[:, -2])
        return steps // 2, doubled, jnp.where(steps % 2 == 1, gaps + after[:, -1], total)

    matrix = jnp.zeros((states, states)).at[rows, next_state].add(chain.moves)
    steps, chain, total = jax.lax.while_loop(
        lambda carry: batch_max((carry[0] > 0) & (carry[1].moves.max() > 0)),
        double,
        (steps, chain._replace(moves=matrix), last),
    )
    return jnp.where(steps > 0, chain.gaps, total)


def _sweep(chain: Chain, next_state: Array, last: Array, steps: Array) -> Array:
    """The same, a step at a time. Runs may lie along further axes."""

    def step(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, total, _ = carry
        longer = chain.gaps + (chain.moves * total[next_state]).sum((1, 2))
        longer = jnp.where(count < steps, longer, total)
        return count + 1, longer, (longer != total).any() & (count < steps) & (steps <= MOST_SWEEPS)

    # With too many steps every run is missing, and not just those whose policies never settle.
    first = jnp.int32(0), jnp.broadcast_to(last, chain.gaps.T.shape).T, steps <= MOST_SWEEPS
    _, total, _ = repeat_while(lambda carry: carry[2], step, first)
    return jnp.where(steps <= MOST_SWEEPS, total, jnp.nan)


_by_sweeps = custom_vmap(_sweep)


@_by_sweeps.def_vmap
def _sweep_together(size: int, batched: Any, chain: Chain, *task: Array) -> tuple[Array, bool]:
    """Runs that share a task go along the last axis, where a CPU reads many at once."""
    if any(batched[1:]):
        axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, batched)
        return jax.vmap(_sweep, axes)(chain, *task), True
    chain = jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), chain)
    return jnp.moveaxis(_by_sweeps(chain, *task), -1, 0), True
