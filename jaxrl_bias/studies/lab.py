"""The estimator lab: one backup of a rule on noisy values whose true maximum is zero."""

from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from msgspec import Meta

from jaxrl_bias import estimators
from jaxrl_bias.core.settings import Count, NonNegative, Scalar, Settings
from jaxrl_bias.rules import Rule
from jaxrl_bias.training.runnable import Footprint, Metrics, Runnable

SNRS = np.geomspace(0.1, 100, 121)


class Values(Settings):
    """A source of noisy values."""

    def draw(self, rule: Rule, variables: int, key: Array) -> Array:
        """[variables, members, atoms]. Fewer variables are the first rows of more."""
        raise NotImplementedError

    def runnable(self, rule: Rule, length: int) -> Runnable:
        return Trial(source=self, rule=rule, variables=length)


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

    def runnable(self, rule: Rule, length: int) -> Runnable:
        estimators.part_size(rule, self.samples)  # refuses a rule that cannot divide the samples
        return super().runnable(rule, length)


class Noise(Values):
    """Approximation error alone (Thrun and Schwartz): equal values, each off by up to ±`size`."""

    size: NonNegative = 1.0

    def draw(self, rule: Rule, variables: int, key: Array) -> Array:
        shape = (variables, rule.members, rule.atoms)
        return self.size * jax.random.uniform(key, shape, minval=-1, maxval=1)


class Drawn(NamedTuple):
    values: Array  # [variables, members, atoms]
    key: Array  # the rule's
    offered: Array  # how many of the variables the rule may choose among


class Trial(Runnable):
    """Nothing is trained: to advance is to offer the rule more of the variables."""

    source: Values
    rule: Rule
    variables: int  # the most

    def start(self, key: Array) -> Drawn:
        values_key, rule_key = jax.random.split(key)
        values = self.source.draw(self.rule, self.variables, values_key)
        return Drawn(values, rule_key, jnp.int32(0))

    def advance(self, state: Drawn, amount: Scalar) -> Drawn:
        return state._replace(offered=state.offered + amount)

    def measure(self, state: Drawn, recorded: Scalar, evaluated: Scalar) -> tuple[Drawn, Metrics]:
        legal = jnp.arange(self.variables) < state.offered
        error = estimators.largest(self.rule, state.values, legal, state.key)
        return state, {"bias": error, "mse": jnp.square(error)}

    @property
    def can_extend(self) -> bool:
        return False

    def footprint(self, state: Drawn) -> Footprint:
        parts = self.rule.members * self.rule.atoms  # a rule may compare all pairs of them
        numbers = parts * (4 * self.variables + min(parts, 256))
        return Footprint(4 * numbers, (1, 2**14), "variables, members, atoms")


class Splits(Settings):
    """W-DE on two Gaussians of unit variance, exactly. SNR is their gap times √samples."""

    samples: Annotated[int, Meta(ge=2, le=2_000)] = 100
    snrs: Annotated[
        tuple[Annotated[float, Meta(ge=0, le=1e6)], ...], Meta(min_length=1, max_length=8)
    ] = (1.0, 2.0, 4.0, 8.0)

    def variables(self) -> dict[str, Any]:
        """For the dataset: the MSE of every split at `snrs`, and the best one at each of `SNRS`."""
        splits = np.arange(1, self.samples)
        means = self._means(np.array(self.snrs))[:, None]
        mse = estimators.exact_mse(means, 1.0, self.samples, splits)
        best = estimators.optimal_split(self._means(SNRS), 1.0, self.samples)
        return {
            "split": ("split", splits),
            "shown_snr": ("shown_snr", list(self.snrs)),
            "snr": ("snr", SNRS),
            "split_mse": (("shown_snr", "split"), np.asarray(mse)),
            "best_split": ("snr", np.asarray(best)),
        }

    def _means(self, snrs: np.ndarray) -> np.ndarray:
        return np.outer(snrs / self.samples**0.5, [1, 0])
