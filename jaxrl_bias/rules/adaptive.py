"""Rules that set their own degree of pessimism."""

from types import MappingProxyType

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtr

from jaxrl_bias.core.errors import require
from jaxrl_bias.core.randomness import greedy
from jaxrl_bias.core.settings import Count, Fraction, NonNegative, Scalar, Whole
from jaxrl_bias.rules.published import EBQL, TQC, mean_of


def two_gaussian_mse(gap: Scalar, variance: Scalar, samples: int, split: Scalar) -> Array:
    """The MSE of the larger of two means, when `split` samples select and the rest evaluate."""
    spread = jnp.sqrt(2 * jnp.maximum(variance, 1e-30) / split)
    return variance / (samples - split) + jnp.square(gap) * ndtr(-gap / spread)


class AdaptiveEBQL(EBQL):
    """EBQL that picks, at each update, the split with the least estimated MSE.

    The members stand in for samples. The gap is between the two best actions' means, and the
    variance is the members' about those means. `split` is the fewest members that may select.
    """

    def target(
        self, selecting: Array, evaluating: Array, legal: Array, k: Scalar, key: Array
    ) -> Array:
        chosen = self.selectors(k, self.best_split(selecting.mean(2), legal))
        scores = jax.vmap(mean_of, (1, None))(selecting, chosen).mean(1)
        return mean_of(evaluating[:, greedy(scores, legal, key)], ~chosen)

    def best_split(self, values: Array, legal: Array) -> Array:
        """The split for `values` [members, actions]."""
        means = jnp.where(legal, values.mean(0), -jnp.inf)
        first = means.argmax()
        rest = jnp.where(jnp.arange(len(means)) == first, -jnp.inf, means)
        # With one legal action there is nothing to select, and a gap of zero says so.
        gap = jnp.where(jnp.sum(legal) > 1, means.max() - rest.max(), 0.0)
        variances = values.var(0, ddof=1)
        variance = (variances[first] + variances[rest.argmax()]) / 2
        splits = jnp.arange(self.split, self.members)
        return self.split + two_gaussian_mse(gap, variance, self.members, splits).argmin()


class AdaptiveTQC(TQC):
    """TQC that moves `drop` against the bias seen in its own recent episodes (ACC)."""

    drop: NonNegative = 2.5
    max_drop: NonNegative = 5.0
    drop_rate: NonNegative = 0.1
    scale_decay: Fraction = 0.95
    bias_scale: NonNegative = 0.0  # the running mean of |bias|; the first one seen replaces a zero
    observe_every: Count = 1_000
    observe_after: Whole = 25_000
    observe_window: Count = 5_000
    adapts = ("drop",)
    # The suite's runs are short, so there it adapts sooner.
    ranges = MappingProxyType(
        {"drop": (0, 5), "observe_after": 200, "observe_every": 100, "observe_window": 500}
    )

    def observe(self, bias: Array) -> "AdaptiveTQC":
        size = jnp.abs(bias)
        blended = self.scale_decay * self.bias_scale + (1 - self.scale_decay) * size
        scale = jnp.where(self.bias_scale > 0, blended, size)
        drop = self.drop + self.drop_rate * bias / jnp.maximum(scale, 1e-30)
        return self.replace(drop=jnp.clip(drop, 0, self.max_drop), bias_scale=scale)

    def check(self) -> None:
        require(
            self.drop <= self.max_drop < self.atoms,
            f"drop ({self.drop:g}) <= max_drop ({self.max_drop:g}) < atoms ({self.atoms}) fails",
        )
