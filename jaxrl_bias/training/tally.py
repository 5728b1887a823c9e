"""Running totals of what happens between two records."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxrl_bias.core.control import compensated_add, select
from jaxrl_bias.core.settings import Scalar


class Mean(NamedTuple):
    """A mean that stays right past 2^24 terms, where a plain float32 sum stops growing."""

    total: Array
    lost: Array  # Kahan's compensation
    terms: Array

    @classmethod
    def empty(cls, shape: tuple[int, ...] = ()) -> "Mean":
        return cls(jnp.zeros(shape), jnp.zeros(shape), jnp.zeros(shape, jnp.int32))

    def add(self, value: Scalar, counts: Scalar) -> "Mean":
        added = compensated_add(self.total, self.lost, value)
        total, lost = select(counts, added, (self.total, self.lost))
        return Mean(total, lost, self.terms + jnp.int32(counts))

    def value(self) -> Array:
        """NaN, which means missing, if nothing was added."""
        return self.total / self.terms


class FirstActions(NamedTuple):
    """Counts of episodes' first actions, by start state if there are few and else all together."""

    current: Array  # of the episode under way: twice its start's index, plus one if optimal
    finished: Array  # [2 * starts]: how many finished episodes began in each way

    @classmethod
    def empty(cls, starts: int) -> "FirstActions":
        return cls(jnp.int32(0), jnp.zeros(2 * max(starts, 1), jnp.int32))

    def add(self, kind: Array, is_first: Array, is_last: Array) -> "FirstActions":
        current = jnp.where(is_first, kind, self.current)
        ended = jnp.where(is_last, current, -1)
        return FirstActions(current, self.finished + (jnp.arange(len(self.finished)) == ended))

    def shares(self) -> dict[str, Array]:
        """The share of optimal first actions, and that of each start if there are several."""
        counts = self.finished.reshape(-1, 2)
        by_start = {"optimal_action_by_start": counts[:, 1] / counts.sum(1)}
        return {
            "optimal_action": counts[:, 1].sum() / counts.sum(),
            **(by_start if len(counts) > 1 else {}),
        }
