"""Count, mean and squared deviations: reduced on the device, merged on the host in float64."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array


class Moments(NamedTuple):
    """Arrays of one shape. Where nothing was counted, all three are zero."""

    size: np.ndarray
    mean: np.ndarray
    squares: np.ndarray  # the sum of squared deviations from the mean

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Moments":
        return cls(*np.zeros((3, *shape)))

    @classmethod
    def from_device(cls, reduced: np.ndarray) -> "Moments":
        """Finish what `reduce` began."""
        size, pivot, scale, first, second = np.asarray(reduced, np.float64)
        shift = first / np.maximum(size, 1)
        return cls(size, pivot + scale * shift, scale**2 * np.maximum(second - first * shift, 0))

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both samples together (Chan, Golub and LeVeque)."""
        size = self.size + other.size
        share, gap = other.size / np.maximum(size, 1), other.mean - self.mean
        squares = self.squares + other.squares + gap**2 * self.size * share
        return Moments(size, self.mean + gap * share, squares)

    def at(self, index: Any) -> "Moments":
        return Moments(*(part[index] for part in self))

    def shown_mean(self) -> np.ndarray:
        return np.where(self.size > 0, self.mean, np.nan)

    def sem(self) -> np.ndarray:
        pairs = self.size * (self.size - 1)
        return np.sqrt(self.squares / np.where(pairs > 0, pairs, np.nan))


def reduce(values: Array, counted: Array) -> Array:
    """[5, ...] sums over the `counted` rows of `values` [runs, ...], leaving out what is missing.

    They are taken about a rough mean and on a scale of one, so that float32 neither loses a small
    spread beside a large offset nor overflows.
    """
    counted = jnp.expand_dims(counted, range(1, values.ndim)) & jnp.isfinite(values)
    size = counted.sum(0).astype(values.dtype)
    pivot = jnp.where(counted, values / size, 0).sum(0)
    deviations = jnp.where(counted, values - pivot, 0)
    scale = jnp.abs(deviations).max(0)
    scaled = deviations / jnp.where(scale > 0, scale, 1)
    return jnp.stack([size, pivot, scale, scaled.sum(0), jnp.square(scaled).sum(0)])
