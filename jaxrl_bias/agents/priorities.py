"""Prioritised sampling from a wide sum tree, in time logarithmic in its size."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_bias.agents.replay import Replay
from jaxrl_bias.core.control import select
from jaxrl_bias.core.integers import ceil_div
from jaxrl_bias.core.settings import Scalar

_BRANCHES = 32


class Priorities(NamedTuple):
    levels: tuple[Array, ...]  # each [nodes, branches], from the leaves up to the single root
    largest: Array  # ever set, which a new transition gets

    @classmethod
    def empty(cls, capacity: int) -> "Priorities":
        nodes = [ceil_div(capacity, _BRANCHES)]
        while nodes[-1] > 1:
            nodes.append(ceil_div(nodes[-1], _BRANCHES))
        return cls(tuple(jnp.zeros((count, _BRANCHES)) for count in nodes), jnp.ones(()))

    def trimmed(self, rows: int) -> "Priorities":
        """Only the nodes above the first `rows`. Every level stays, and so every draw does."""
        nodes = (rows // _BRANCHES ** (height + 1) + 1 for height in range(len(self.levels)))
        return self._replace(levels=tuple(x[:n] for x, n in zip(self.levels, nodes, strict=True)))

    def set(self, rows: Array, priorities: Array, active: Scalar = True) -> "Priorities":
        levels, sums = [], priorities
        for level in self.levels:
            rows, branch = jnp.divmod(rows, _BRANCHES)
            levels.append(level.at[rows, branch].set(select(active, sums, level[rows, branch])))
            sums = levels[-1][rows].sum(1)  # summed afresh, so that rounding never builds up
        largest = select(active, jnp.maximum(self.largest, priorities.max()), self.largest)
        return Priorities(tuple(levels), largest)

    def after_writing(self, replay: Replay, step: Array, active: Scalar) -> "Priorities":
        """One step has just come within the span that can be sampled, and one is about to leave."""
        entering, leaving = step - replay.n_step, step + replay.depth - 1
        fresh = jnp.where(entering >= 0, self.largest, 0)
        rows = jnp.stack([entering, leaving]) % replay.capacity
        return self.set(rows, jnp.stack([fresh, 0]), active)

    def draw(self, count: int, exponent: Scalar, key: Array) -> tuple[Array, Array]:
        """Rows in proportion to their priorities, and importance weights of at most 1."""
        rows = jnp.zeros(count, jnp.int32)
        uniforms = jax.random.uniform(key, (len(self.levels), count, 1), maxval=1 - 1e-6)
        for level, uniform in zip(self.levels[::-1], uniforms, strict=True):
            children = level[rows]
            cumulative = jnp.cumsum(children, 1)
            branch = ((children > 0) & (cumulative >= uniform * cumulative[:, -1:])).argmax(1)
            rows = rows * _BRANCHES + branch
        chosen = children[jnp.arange(count), branch]
        return rows, (chosen.min() / chosen) ** exponent
