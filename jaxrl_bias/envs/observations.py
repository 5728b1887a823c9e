"""A task's own observations as an agent sees them, in JAX."""

import functools
import math
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_bias.core.errors import UserError, require
from jaxrl_bias.core.validation import is_concrete
from jaxrl_bias.envs.base import Environment, Spaces
from jaxrl_bias.simulators import spaces as gym


def spaces_of(observations: Any, actions: int, continuous: bool) -> Spaces:
    """From a Gymnasium space of observations. Actor-critics take only vectors."""
    gym.require_observable(observations)
    if continuous or not (sizes := gym.factors(observations)):
        return Spaces("vector", (int(gymnasium.spaces.flatdim(observations)),), actions, continuous)
    return Spaces("index", (math.prod(sizes),), actions, factors=sizes if sizes[1:] else ())


def any_numbers(shape: tuple[int, ...]) -> Any:
    return gymnasium.spaces.Box(-np.inf, np.inf, shape)


def observed(spaces: Spaces, space: Any, parts: list[Any]) -> Array:
    """One observation, from its `parts`. A vector is as `gymnasium.spaces.flatten` makes it."""
    columns, sizes = [], []
    for leaf, part in zip(gym.leaves(space), parts, strict=True):
        if not gym.is_discrete(leaf):
            columns.append(jnp.ravel(part))
            continue
        digits = jnp.int32(jnp.ravel(part) - np.ravel(leaf.start))
        for digit, size in zip(digits, gym.choices(leaf), strict=True):
            sizes.append(size)
            columns.append(digit if spaces.observations == "index" else jax.nn.one_hot(digit, size))
    if spaces.observations == "index":
        return jnp.ravel_multi_index(columns, sizes, mode="clip")
    blank = jax.eval_shape(spaces.blank_observation)
    return jnp.concatenate(columns).reshape(blank.shape).astype(blank.dtype)


class Reader:
    """Of the observations that a user gives: as the task has them, or already flattened."""

    def __init__(self, env: Environment) -> None:
        spaces = env.spaces
        is_index = spaces.observations == "index"
        plain = (
            gymnasium.spaces.Discrete(spaces.shape[0]) if is_index else any_numbers(spaces.shape)
        )
        own = getattr(env, "observation_space", plain)
        self._forms = [
            (space, jax.jit(jax.vmap(functools.partial(observed, spaces, space))))
            for space in ([own] if is_index or gym.factors(own) else [own, plain])
        ]

    def read(self, observation: Any) -> tuple[Array, tuple[int, ...]]:
        """As an agent sees them, along one leading axis; and the shape of the batch as given."""
        for space, observe in self._forms:
            if found := _fitted(space, observation):
                (parts, batch), leaves = found, gym.leaves(space)
                rows = map(_checked_rows, leaves, parts, [math.prod(batch)] * len(parts))
                return observe(list(rows)), batch
        expected, got = _sketch(self._forms[0][0]), _shown(observation)
        raise UserError(f"observation: expected {expected} or a batch of them, got {got}")


def _checked_rows(leaf: Any, part: Any, rows: int) -> Any:
    if is_concrete(part):
        require(np.isfinite(part).all(), "observation: a number is not finite")
        if not gym.is_within(leaf, part):
            raise UserError(f"observation: {part} is outside {leaf}")
    return part.reshape(rows, *leaf.shape)


def _fitted(space: Any, observation: Any) -> tuple[list[Any], tuple[int, ...]] | None:
    """The parts and the batch's shape, or None if the observation has not the form of `space`."""
    try:
        if _is_listed(space, observation):
            each = (list(gym.parts(space, one)) for one in observation)
            given: Any = zip(*each, strict=True)
        else:
            given = gym.parts(space, observation)
        parts = [(np if is_concrete(part) else jnp).asarray(part) for part in given]
    except (AttributeError, KeyError, TypeError, ValueError):
        return None
    shapes = [leaf.shape for leaf in gym.leaves(space)]
    batch = parts[0].shape[: max(parts[0].ndim - len(shapes[0]), 0)]
    fits = [part.shape for part in parts] == [batch + shape for shape in shapes]
    return (parts, batch) if fits and all(part.dtype.kind in "biuf" for part in parts) else None


def _is_listed(space: Any, observation: Any) -> bool:
    """Whether a batch is a list of tuples or dicts, and not a tuple or dict of batches."""
    is_nested = isinstance(space, gymnasium.spaces.Dict | gymnasium.spaces.Tuple)
    is_list = isinstance(observation, list) and bool(observation)
    return is_nested and is_list and isinstance(observation[0], tuple | dict)


def _sketch(space: Any) -> str:
    if isinstance(space, gymnasium.spaces.Dict):
        return "{" + ", ".join(f"{key}: {_sketch(own)}" for key, own in space.items()) + "}"
    if isinstance(space, gymnasium.spaces.Tuple):
        return f"({', '.join(map(_sketch, space))})"
    return str(space) if gym.is_discrete(space) else f"shape {list(space.shape)}"


def _shown(observation: Any) -> str:
    return (
        f"shape {list(observation.shape)}"
        if hasattr(observation, "shape")
        else f"{observation!r:.80}"
    )
