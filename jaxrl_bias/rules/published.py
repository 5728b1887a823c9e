"""The rules of the literature."""

from types import MappingProxyType
from typing import Annotated

import jax.numpy as jnp
from jax import Array
from msgspec import Meta

from jaxrl_bias.core import ranking
from jaxrl_bias.core.errors import require
from jaxrl_bias.core.randomness import branch, greedy
from jaxrl_bias.core.settings import Count, NonNegative, Positive, Scalar, Size
from jaxrl_bias.rules.base import Rule

_REDQ_ENTROPIES = {"Hopper": -1, "HalfCheetah": -3, "Walker2d": -3, "Ant": -4, "Humanoid": -2}


class QL(Rule):
    """Q-learning: one member selects and evaluates."""

    members: Size = 1
    defining = ("members", "atoms")

    def check(self) -> None:
        require(self.members == 1, "ql has 1 member; for the mean of several, use 'averaged'")


class Averaged(Rule):
    """The members' mean selects and evaluates."""


class EBQL(Rule):
    """Ensemble Bootstrapped Q-learning: `split` members select, and the rest evaluate."""

    split: Count = 1
    agent_defaults = MappingProxyType({"double": True})

    def select(self, z: Array, k: Scalar) -> Array:
        if isinstance(self.split, int) and self.split == 1:  # a subclass may have it traced
            return z[k].mean()
        return mean_of(z, self.selectors(k, self.split)).mean()

    def evaluate(self, z: Array, k: Scalar, key: Array) -> Array:
        return mean_of(z, ~self.selectors(k, self.split))

    def selectors(self, k: Scalar, split: Scalar) -> Array:
        """A mask of member `k` and those that follow it round the ensemble, `split` in all."""
        distance = jnp.arange(self.members) - k
        return jnp.where(distance < 0, distance + self.members, distance) < split

    def check(self) -> None:
        require(self.members >= 2, "members must be at least 2: one selects and another evaluates")
        require(
            self.split < self.members,
            f"split ({self.split}) must be below members ({self.members}), or none evaluates",
        )


class DQL(EBQL):
    """Double Q-learning: EBQL with two members."""

    members: Size = 2
    defining = ("members", "atoms", "split")

    def check(self) -> None:
        require(self.members == 2, "dql has 2 members; for more, use 'ebql'")
        super().check()


class WeightedDouble(Rule):
    """Weighted double Q: the learner evaluates too, the more so the clearer its choice is."""

    members: Size = 2
    c: Positive = 1.0  # the gap between best and worst action at which both members weigh the same
    ranges = MappingProxyType({"c": (0.1, 10)})
    defining = ("members", "atoms")
    agent_defaults = EBQL.agent_defaults
    needs_actions = True

    def target(
        self, selecting: Array, evaluating: Array, legal: Array, k: Scalar, key: Array
    ) -> Array:
        own, (best_key, worst_key) = selecting[k].mean(1), branch(key, 2)
        best, worst = greedy(own, legal, best_key), greedy(-own, legal, worst_key)
        other = evaluating[1 - k]
        gap = jnp.abs(other[best].mean() - other[worst].mean())
        return other[best] + gap / (self.c + gap) * (evaluating[k, best] - other[best])

    def check(self) -> None:
        require(self.members == 2, "weighted_double has 2 members")


class Pessimistic(Rule):
    """The members' mean, less `pessimism` standard deviations, acts, selects and evaluates."""

    members: Size = 2
    pessimism: float = 0.5
    ranges = MappingProxyType({"members": (2, 5, 10), "pessimism": (0, 1)})

    def act(self, z: Array) -> Array:
        return z.mean() - self.pessimism * deviation(z.mean(1))

    def evaluate(self, z: Array, k: Scalar, key: Array) -> Array:
        return z.mean(0) - self.pessimism * deviation(z)


class Maxmin(Rule):
    """The members' minimum selects and evaluates. With two under an actor: clipped double Q."""

    def act(self, z: Array) -> Array:
        return z.mean(1).min()

    def evaluate(self, z: Array, k: Scalar, key: Array) -> Array:
        return z.min(0)


class REDQ(Rule):
    """The mean selects; the minimum of a random `subset` of members evaluates."""

    members: Size = 10
    subset: Annotated[int, Meta(ge=1, le=100)] = 2
    ranges = MappingProxyType({"members": (2, 5, 10)})
    agent_defaults = MappingProxyType(
        {"updates_per_step": 20, "warmup_steps": 5_000, "target_entropies": _REDQ_ENTROPIES}
    )

    def evaluate(self, z: Array, k: Scalar, key: Array) -> Array:
        if isinstance(self.subset, int) and self.subset == self.members:
            return z.min(0)
        left = jnp.ones(self.members, bool)
        for draw in branch(key, self.subset):
            left &= jnp.arange(self.members) != greedy(jnp.zeros(self.members), left, draw)
        return jnp.where(left[:, None], jnp.inf, z).min(0)

    def check(self) -> None:
        require(
            self.subset <= self.members,
            f"subset ({self.subset}) must be at most members ({self.members})",
        )


class TQC(Rule):
    """Truncated Quantile Critics: pool all atoms, and drop the largest `drop` per member."""

    atoms: Size = 25
    drop: NonNegative = 2.0
    ranges = MappingProxyType({"members": 2, "atoms": 10, "drop": (0, 5)})  # as usual in a table
    defining = ()
    agent_defaults = MappingProxyType({"critic_widths": (512, 512, 512)})

    def evaluate(self, z: Array, k: Scalar, key: Array) -> Array:
        return ranking.sort(z.ravel())

    def weights(self, n: int) -> Array:
        return jnp.clip(n - self.drop * self.members - jnp.arange(n), 0.0, 1.0)

    def has_sorted_target(self) -> bool:
        return type(self).evaluate is TQC.evaluate and not self.overrides("target")

    def diagnostics(self, z: Array) -> dict[str, Array]:
        dropped = (1 - self.weights(z.size))[ranking.ranks(z.ravel())].reshape(z.shape).sum(1)
        return {
            "dropped_share_by_member": dropped / dropped.sum()
        }  # missing where nothing is dropped

    def check(self) -> None:
        require(
            self.drop < self.atoms,
            f"drop ({self.drop:g}) must be below atoms ({self.atoms}), or no atom is kept",
        )


def deviation(values: Array) -> Array:
    """The members' standard deviation. Where they agree its gradient is zero, and not NaN."""
    variance = values.var(0)
    return jnp.where(variance > 0, jnp.sqrt(jnp.where(variance > 0, variance, 1)), variance)


def mean_of(z: Array, chosen: Array) -> Array:
    """The mean of `z` [members, atoms] over the chosen members."""
    return jnp.where(chosen[:, None], z, 0).sum(0) / chosen.sum()
