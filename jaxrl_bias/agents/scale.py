"""Running statistics, by which observations and returns are normalised."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

CLIP = 10.0  # standard deviations


class Scale(NamedTuple):
    mean: Array
    variance: Array

    @classmethod
    def unit(cls, shape: tuple[int, ...] = ()) -> "Scale":
        return cls(jnp.zeros(shape), jnp.ones(shape))

    def add(self, x: Array, count: Array) -> "Scale":
        """With the `count`-th value, counting from 1."""
        gap, share = x - self.mean, 1.0 / count
        return Scale(self.mean + share * gap, (1 - share) * (self.variance + share * gap**2))

    def std(self) -> Array:
        return jnp.sqrt(self.variance + 1e-8)


def normalized(scale: Scale | None, x: Array) -> Array:
    """Without a `scale`, as it is."""
    return x if scale is None else jnp.clip((x - scale.mean) / scale.std(), -CLIP, CLIP)
