"""Configurations of one static structure, which run under one vmap."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_bias.core.errors import located
from jaxrl_bias.experiment.expansion import Configuration
from jaxrl_bias.training.runnable import Footprint, Metrics, Runnable, in_order
from jaxrl_bias.training.schedule import Schedule


@dataclass(frozen=True, eq=False)
class Group:
    indices: list[int]  # of its configurations in the grid
    first: Configuration
    stacked: Runnable  # with a leading axis over the configurations

    @property
    def schedule(self) -> Schedule:
        return self.first.schedule

    @property
    def runnable(self) -> Runnable:
        """The first configuration's, for what is static and so the same in all."""
        return self.first.runnable

    @functools.cached_property
    def state(self) -> Any:
        """The shapes of one run's state."""
        return self._shapes(type(self.runnable).start, jax.eval_shape(jax.random.key, 0))

    @functools.cached_property
    def footprint(self) -> Footprint:
        return self.runnable.footprint(self.state)

    @functools.cached_property
    def metrics(self) -> dict[str, tuple[int, ...]]:
        """Each metric's shape, in the order of a packed record."""
        _, shapes = self._shapes(type(self.runnable).measure, self.state, True, True)
        return {name: shapes[name].shape for name in in_order(shapes)}

    @property
    def scalars(self) -> list[str]:
        return [name for name, shape in self.metrics.items() if not shape]

    @property
    def columns(self) -> int:
        return sum(map(math.prod, self.metrics.values()))

    def pack(self, metrics: Metrics) -> Array:
        return jnp.concatenate([metrics[name].ravel() for name in self.metrics])

    @functools.cached_property
    def places(self) -> dict[str, int | slice]:
        """Where each metric lies in a packed record."""
        ends = np.cumsum([math.prod(shape) for shape in self.metrics.values()]).tolist()
        return {
            name: slice(end - shape[0], end) if shape else end - 1
            for (name, shape), end in zip(self.metrics.items(), ends, strict=True)
        }

    def _shapes(self, method: Any, *arguments: Any) -> Any:
        with located(f"agents.{self.first.label}"):
            return jax.eval_shape(method, self.runnable, *arguments)


def make_groups(configurations: Sequence[Configuration]) -> list[Group]:
    alike: dict[Any, list[int]] = {}
    for index, configuration in enumerate(configurations):
        alike.setdefault(configuration.structure, []).append(index)
    return [
        Group(
            indices,
            configurations[indices[0]],
            jax.tree.map(_stack, *(configurations[index].runnable for index in indices)),
        )
        for indices in alike.values()
    ]


def _stack(*leaves: Any) -> np.ndarray:
    stacked = np.stack([np.asarray(leaf) for leaf in leaves])
    return stacked.astype(jax.dtypes.canonicalize_dtype(stacked.dtype))
