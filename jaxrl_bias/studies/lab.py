"""The estimator lab: one backup of a rule on noisy values whose true maximum is zero."""

from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from msgspec import Meta

from jaxrl_bias import estimators
from jaxrl_bias.core.settings import Count, NonNegative, Settings
from jaxrl_bias.rules import Rule

METRICS = ("bias", "mse")
SNRS = np.geomspace(0.1, 100, 121)


class Values(Settings):
    """A source of noisy values."""

    def draw(self, rule: Rule, variables: int, key: Array) -> Array:
        """[variables, members, atoms]. Fewer variables are the first rows of more."""
        raise NotImplementedError

    def check_rule(self, rule: Rule) -> None:
        """Raise `UserError` if there are no values for this rule."""


class Gaussians(Values):
    """Sampling error. One variable leads the others by `gap`; the rule divides the samples."""

    samples: Count = 120
    std: NonNegative = 1.0
    gap: NonNegative = 0.0

    def draw(self, rule: Rule, variables: int, key: Array) -> Array:
        # The mean of a part is itself Gaussian, so its samples need not be drawn.
        spread = self.std * estimators.part_size(rule, self.samples) ** -0.5
        means = jnp.where(jnp.arange(variables) == 0, 0.0, -self.gap)[:, None, None]
        return means + spread * jax.random.normal(key, (variables, rule.members, rule.atoms))

    def check_rule(self, rule: Rule) -> None:
        estimators.part_size(rule, self.samples)


class Noise(Values):
    """Approximation error alone (Thrun and Schwartz): equal values, each off by up to ±`size`."""

    size: NonNegative = 1.0

    def draw(self, rule: Rule, variables: int, key: Array) -> Array:
        shape = (variables, rule.members, rule.atoms)
        return self.size * jax.random.uniform(key, shape, minval=-1, maxval=1)


def trial(source: Values, rule: Rule, key: Array, variables: tuple[int, ...]) -> dict[str, Array]:
    """The error and its square, for each of an increasing list of numbers of variables."""
    values_key, rule_key = jax.random.split(key)
    values = source.draw(rule, variables[-1], values_key)
    legal = jnp.arange(variables[-1]) < jnp.array(variables)[:, None]
    error = jax.vmap(estimators.largest, (None, None, 0, None))(rule, values, legal, rule_key)
    return {"bias": error, "mse": jnp.square(error)}


def footprint(rule: Rule, variables: tuple[int, ...]) -> int:
    """About how many numbers one trial holds. A rule may compare all pairs of its atoms."""
    parts = rule.members * rule.atoms
    return len(variables) * parts * (variables[-1] + min(parts, 256))


class Splits(Settings):
    """W-DE on two Gaussians of unit variance, exactly. SNR is their gap times √samples."""

    samples: Annotated[int, Meta(ge=2, le=2_000)] = 100
    snrs: Annotated[
        tuple[Annotated[float, Meta(ge=0, le=1e6)], ...], Meta(min_length=1, max_length=8)
    ] = (1.0, 2.0, 4.0, 8.0)

    def mse(self) -> Array:
        """[snrs, splits], for the splits from 1 to `samples` − 1."""
        means = self._means(np.array(self.snrs))[:, None]
        return estimators.exact_mse(means, 1.0, self.samples, np.arange(1, self.samples))

    def best(self) -> Array:
        """The best split at each of `SNRS`."""
        return estimators.optimal_split(self._means(SNRS), 1.0, self.samples)

    def _means(self, snrs: np.ndarray) -> np.ndarray:
        return np.outer(snrs / self.samples**0.5, [1, 0])
