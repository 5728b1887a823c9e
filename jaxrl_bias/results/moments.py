"""Count, mean and squared deviations: reduced on the device, merged on the host in float64."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

ROWS = 6  # of what `reduce` returns


class Moments(NamedTuple):
    """Arrays of one shape. Where nothing was counted, all are zero.

    A NaN is missing, and is not counted. An infinite value is, and the mean is then not finite.
    """

    size: np.ndarray
    mean: np.ndarray
    squares: np.ndarray  # the sum of squared deviations from the mean
    infinite: np.ndarray | int = 0  # how many of the values are

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Moments":
        return cls(*np.zeros((4, *shape)))

    @classmethod
    def of(cls, values: np.ndarray, axis: int) -> "Moments":
        present, infinite = ~np.isnan(values), np.isinf(values).sum(axis)
        size = present.sum(axis)
        with np.errstate(invalid="ignore"):
            mean = values.sum(axis, np.float64, where=present) / np.maximum(size, 1)
            squares = np.square(values - np.expand_dims(mean, axis)).sum(axis, where=present)
        return cls(size, mean, np.where(infinite, np.inf, squares), infinite)

    @classmethod
    def from_device(cls, reduced: np.ndarray) -> "Moments":
        """Finish what `reduce` began."""
        size, infinite, pivot, scale, first, second = np.asarray(reduced, np.float64)
        shift = first / np.maximum(size, 1)
        squares = np.where(infinite, np.inf, scale**2 * np.maximum(second - first * shift, 0))
        return cls(size, pivot + scale * shift, squares, infinite)

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both samples together (Chan, Golub and LeVeque)."""
        size, infinite = self.size + other.size, self.infinite + other.infinite
        with np.errstate(invalid="ignore"):
            share, gap = other.size / np.maximum(size, 1), other.mean - self.mean
            squares = self.squares + other.squares + gap**2 * self.size * share
            mean = self.mean + np.where(infinite, other.mean, gap * share)
        return Moments(size, mean, np.where(infinite, np.inf, squares), infinite)

    def at(self, index: Any) -> "Moments":
        return Moments(*(part[index] for part in np.broadcast_arrays(*self)))

    def shown_mean(self) -> np.ndarray:
        return np.where(self.size > 0, self.mean, np.nan)

    def sem(self) -> np.ndarray:
        pairs = self.size * (self.size - 1)
        return np.sqrt(self.squares / np.where((pairs > 0) & (self.infinite == 0), pairs, np.nan))


def reduce(values: Array, counted: Array) -> Array:
    """[ROWS, ...] sums over the `counted` rows of `values` [runs, ...], without what is missing.

    They are taken about a rough mean and on a scale of one, so that float32 neither loses a small
    spread beside a large offset nor overflows.
    """
    counted = jnp.expand_dims(counted, range(1, values.ndim)) & ~jnp.isnan(values)
    # Sums are stacked, because each reduction is several kernels to compile.
    terms = jnp.stack([jnp.ones_like(values), jnp.isinf(values), values / len(values)])
    size, infinite, share = jnp.where(counted, terms, 0).sum(1)
    pivot = share * (len(values) / jnp.maximum(size, 1))
    deviations = jnp.where(counted & (infinite == 0), values - pivot, 0)
    scale = jnp.abs(deviations).max(0)
    scaled = deviations / jnp.where(scale > 0, scale, 1)
    return jnp.stack([size, infinite, pivot, scale, *jnp.stack([scaled, scaled**2]).sum(1)])
