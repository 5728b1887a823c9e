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

from jaxrl_bias.agents.base import DeepAgent
from jaxrl_bias.core.errors import located
from jaxrl_bias.envs.finite import Solved
from jaxrl_bias.experiment.expansion import Configuration
from jaxrl_bias.training import loop, records
from jaxrl_bias.training.schedule import Schedule
from jaxrl_bias.training.task import Task

MAX_SHOWN_PAIRS = 2_048  # the largest MDP whose learnt table is reported


@dataclass(frozen=True, eq=False)
class Group:
    indices: list[int]  # of its configurations in the grid
    first: Configuration
    tasks: Task  # with a leading axis over the configurations

    @property
    def schedule(self) -> Schedule:
        return self.first.schedule

    @property
    def name(self) -> str:
        return f"{self.first.label} on {self.first.env_name}"

    @property
    def shows_table(self) -> bool:
        env = self.first.task.env
        return isinstance(env, Solved) and env.tables.legal.size <= MAX_SHOWN_PAIRS

    @property
    def first_update(self) -> int:
        agent = self.first.task.agent
        return agent.first_update() if isinstance(agent, DeepAgent) else 0

    @functools.cached_property
    def run(self) -> loop.Run:
        """The shapes of one run's state."""
        with located(f"agents.{self.first.label}"):
            return jax.eval_shape(loop.start, self.first.task, jax.eval_shape(jax.random.key, 0))

    @functools.cached_property
    def metrics(self) -> dict[str, tuple[int, ...]]:
        """Each metric's shape, in the order of a packed record."""
        with located(f"agents.{self.first.label}"):
            _, shapes = jax.eval_shape(records.record, self.first.task, self.run, True, True)
        return {name: shapes[name].shape for name in records.in_order(shapes)}

    @property
    def scalars(self) -> list[str]:
        return [name for name, shape in self.metrics.items() if not shape]

    @property
    def columns(self) -> int:
        return sum(map(math.prod, self.metrics.values()))

    def pack(self, metrics: dict[str, Array]) -> Array:
        return jnp.concatenate([metrics[name].ravel() for name in self.metrics])

    @functools.cached_property
    def places(self) -> dict[str, int | slice]:
        """Where each metric lies in a packed record."""
        ends = np.cumsum([math.prod(shape) for shape in self.metrics.values()]).tolist()
        return {
            name: slice(end - shape[0], end) if shape else end - 1
            for (name, shape), end in zip(self.metrics.items(), ends, strict=True)
        }


def make_groups(configurations: Sequence[Configuration]) -> list[Group]:
    members: dict[Any, list[int]] = {}
    for index, configuration in enumerate(configurations):
        leaves, structure = jax.tree.flatten(configuration.task)
        key = structure, tuple(map(np.shape, leaves)), configuration.schedule
        members.setdefault(key, []).append(index)
    return [
        Group(
            indices,
            configurations[indices[0]],
            jax.tree.map(_stack, *(configurations[index].task for index in indices)),
        )
        for indices in members.values()
    ]


def bytes_of(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _stack(*leaves: Any) -> np.ndarray:
    stacked = np.stack([np.asarray(leaf) for leaf in leaves])
    return stacked.astype(jax.dtypes.canonicalize_dtype(stacked.dtype))
