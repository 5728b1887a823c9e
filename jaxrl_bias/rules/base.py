"""The rule: how an ensemble's values at the next state become a target."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_bias.core.errors import require
from jaxrl_bias.core.randomness import greedy
from jaxrl_bias.core.settings import Scalar, Settings, Size


class Rule(Settings):
    """Averaged Q-learning, from which every other rule differs in a method or two.

    `z` is [members, atoms] at one action; scalar critics have one atom. `k` is the index of the
    member that learns, and may be traced.
    """

    members: Size = 5
    atoms: Size = 1

    # When `observe` is called, in steps. A subclass annotates these to make them settings.
    observe_every = 1_000
    observe_after = 25_000
    observe_window = 5_000
    adapts: ClassVar[tuple[str, ...]] = ()  # the fields to record as `observe` changes them
    # The fields that make a rule what it is, and that an experiment's [defaults] leave alone.
    defining: ClassVar[tuple[str, ...]] = ("atoms",)
    # Defaults of an agent that were published together with the rule.
    agent_defaults: ClassVar[Mapping[str, Any]] = {}
    # What `score` tunes, by field: (low, high), three or more values to try, or one to keep to.
    # The built-in rules' are part of the suite's version.
    ranges: ClassVar[Mapping[str, Any]] = MappingProxyType({"members": (2, 5, 10)})
    # What `target` needs if it is to be more than a plainer rule. An agent that lacks it refuses.
    needs_double: ClassVar[bool] = False  # `selecting` and `evaluating` differ
    needs_actions: ClassVar[bool] = False  # there are several next actions to weigh

    def act(self, z: Array) -> Array:
        """The value to act on, or for an actor to climb."""
        return z.mean()

    def select(self, z: Array, k: Scalar) -> Array:
        """What member `k` ranks next actions by."""
        return self.act(z)

    def evaluate(self, z: Array, k: Scalar, key: Array) -> Array:
        """Member `k`'s target atoms at the chosen action."""
        return z.mean(0)

    def weights(self, n: int) -> Array:
        """The weights of `n` target atoms, on any scale."""
        return jnp.ones(n)

    def target(
        self, selecting: Array, evaluating: Array, legal: Array, k: Scalar, key: Array
    ) -> Array:
        """Member `k`'s target atoms, from two sets of values [members, actions, atoms]."""
        scores = jax.vmap(self.select, (1, None))(selecting, k)
        return self.evaluate(evaluating[:, greedy(scores, legal, key)], k, key)

    def observe(self, bias: Array) -> "Rule":
        """An adaptive rule's next self, given the bias seen in its recent training episodes."""
        return self

    def diagnostics(self, z: Array) -> dict[str, Array]:
        """Figures about one target, for deep agents to record beside their own."""
        return {}

    def masses(self, n: int) -> Array:
        """`weights`, summing to one."""
        weights = self.weights(n)
        return weights / weights.sum()

    def expectation(self, atoms: Array) -> Array:
        """The value that target atoms [..., n] stand for."""
        return (atoms * self.masses(atoms.shape[-1])).sum(-1)

    def has_sorted_target(self) -> bool:
        """Whether the target atoms are known to come in ascending order."""
        return False

    def require_one_set(self, user: str) -> None:
        """Refuse a `user` that has only one set of values, if the rule needs two."""
        require(
            not self.needs_double,
            f"{type(self).__name__} needs selecting and evaluating to differ, and in {user} they "
            "are the same. Use dqn with double = true",
        )

    def require_one_action(self, user: str) -> None:
        """Refuse a `user` that chooses the next action itself, if the rule needs them all."""
        require(
            not self.needs_actions,
            f"{type(self).__name__} weighs the next actions against each other, and {user} shows "
            "it only one. Use a tabular agent or dqn",
        )
