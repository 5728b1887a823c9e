"""The tabular peer: EBQL on the meta chain as one scan, vmapped over seeds, with no metrics.

python -m benchmarks.plain_vmap MEMBERS SEEDS STEPS [EPSILON]
"""

import json
import sys
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

CHAIN_MEANS = jnp.linspace(-0.6, 0.6, 7)[jnp.array([0, 1, 2, 4, 5, 6])]
CHAINS, ACTIONS = 6, 10
# The first six states are the As, with two actions. The Bs follow.
LEGAL = jnp.ones((2 * CHAINS, ACTIONS), bool).at[:CHAINS, 2:].set(False)


class Learner(NamedTuple):
    q: Array  # [members, states, actions]
    updates: Array
    visits: Array
    state: Array


def any_of(key: Array, mask: Array) -> Array:
    return jnp.where(mask, jax.random.uniform(key, (ACTIONS,)), -1).argmax()


def best_of(key: Array, values: Array, state: Array) -> Array:
    masked = jnp.where(LEGAL[state], values, -jnp.inf)
    return any_of(key, masked == masked.max())


def step(learner: Learner, key: Array, epsilon: float) -> Learner:
    q, updates, visits, state = learner
    keys, members = jax.random.split(key, 7), len(q)
    visits = visits.at[state].add(1)
    explores = jax.random.uniform(keys[0]) < epsilon * visits[state] ** -0.5
    action = jnp.where(
        explores, any_of(keys[1], LEGAL[state]), best_of(keys[2], q[:, state].sum(0), state)
    )

    chain, pays = state % CHAINS, state >= CHAINS
    reward = jnp.where(pays, CHAIN_MEANS[chain] + jax.random.normal(keys[3]), 0)
    ends, b = pays | (action == 1), chain + CHAINS

    k = jax.random.randint(keys[4], (), 0, members)
    opinions = q[:, b, best_of(keys[5], q[k, b], b)]
    onward = (opinions.sum() - opinions[k]) / (members - 1) if members > 1 else opinions[0]
    cell = k, state, action
    updates = updates.at[cell].add(1)
    q = q.at[cell].add(updates[cell] ** -0.8 * (reward + jnp.where(ends, 0, onward) - q[cell]))
    return Learner(
        q, updates, visits, jnp.where(ends, jax.random.randint(keys[6], (), 0, CHAINS), b)
    )


def train(key: Array, members: int, steps: int, epsilon: float = 1.0) -> Array:
    start_key, key = jax.random.split(key)
    table, start = jnp.zeros((members, *LEGAL.shape)), jax.random.randint(start_key, (), 0, CHAINS)
    first = Learner(table, table, jnp.zeros(len(LEGAL)), start)
    last, _ = jax.lax.scan(
        lambda *now: (step(*now, epsilon), None), first, jax.random.split(key, steps)
    )
    return last.q[:, :CHAINS, 0].mean(0)


def main(members: int, seeds: int, steps: int, epsilon: float = 1.0) -> None:
    keys = jax.random.split(jax.random.key(0), seeds)
    began = time.perf_counter()
    compiled = (
        jax.jit(jax.vmap(lambda key: train(key, members, steps, epsilon))).lower(keys).compile()
    )
    ready = time.perf_counter()
    compiled(keys).block_until_ready()
    print(
        json.dumps(
            {"rate": seeds * steps / (time.perf_counter() - ready), "compile": ready - began}
        )
    )


if __name__ == "__main__":
    main(*map(json.loads, sys.argv[1:]))
