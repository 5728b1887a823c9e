"""Gymnasium's spaces: which of them an agent can use, and how their values become numbers."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from jaxrl_bias.core.errors import require

MAX_STATES = 2**22  # discrete observations with more become a vector
_LARGEST_IMAGE = 4_096  # bytes; a larger one would need convolutions, and a replay of its own


def leaves(space: Any) -> list[Any]:
    """The spaces inside any Dicts and Tuples, in the order of `gymnasium.spaces.flatten`."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        inner = space.values() if isinstance(space, spaces.Dict) else space
        return [leaf for own in inner for leaf in leaves(own)]
    return [space]


def parts(space: Any, value: Any) -> Iterator[Any]:
    """What `value` holds for each of the `leaves`."""
    if isinstance(space, spaces.Dict):
        for key, own in space.items():
            yield from parts(own, value[key] if isinstance(value, Mapping) else getattr(value, key))
    elif isinstance(space, spaces.Tuple):
        for own, part in zip(space, value, strict=True):
            yield from parts(own, part)
    else:
        yield value


def is_discrete(leaf: Any) -> bool:
    return isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete)


def choices(leaf: Any) -> list[int]:
    """How many values each number of a discrete space can take."""
    return np.ravel(leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec).tolist()


def factors(space: Any) -> tuple[int, ...]:
    """The choices that together make a state's number. Empty if states cannot be numbered."""
    if not all(map(is_discrete, leaves(space))):
        return ()
    sizes = tuple(size for leaf in leaves(space) for size in choices(leaf))
    return sizes if math.prod(sizes) <= MAX_STATES else ()


def encode(space: Any, observation: Any, sizes: tuple[int, ...]) -> Any:
    """One observation as its state's number, given its `factors`; given none, as a vector."""
    digits: list[int] = []
    for leaf, part in zip(leaves(space), parts(space, observation), strict=True):
        if np.size(part) != math.prod(leaf.shape) or not is_within(
            leaf, np.reshape(part, leaf.shape)
        ):
            raise ValueError(f"the observation {part!r} is not in its space, {leaf}")
        if sizes:
            digits.extend(map(int, np.ravel(part) - np.ravel(leaf.start)))
    if sizes:
        return np.ravel_multi_index(digits, sizes)
    return spaces.flatten(space, observation)


def is_within(leaf: Any, values: np.ndarray) -> bool:
    """Whether discrete values are in range. A Box's bounds are often loose, and are not checked."""
    if not is_discrete(leaf):
        return True
    digits = values - leaf.start
    return bool(
        ((digits >= 0) & (digits < np.reshape(choices(leaf), leaf.shape)) & (digits % 1 == 0)).all()
    )


def as_action(space: Any, numbers: np.ndarray) -> Any:
    """Actions in the type of their space, and within the bounds that rounding may have crossed."""
    if isinstance(space, spaces.Discrete):
        return numbers.astype(np.int64)[()]
    return np.clip(numbers.astype(space.dtype), space.low, space.high)


def require_observable(space: Any) -> None:
    for leaf in leaves(space):
        require(
            is_discrete(leaf) or isinstance(leaf, spaces.Box | spaces.MultiBinary),
            "observations must be Box, Discrete, MultiDiscrete or MultiBinary, or Dicts and Tuples "
            f"of those, but these hold a {type(leaf).__name__}",
        )
        require(
            leaf.dtype != np.uint8
            or len(leaf.shape) < 2
            or math.prod(leaf.shape) <= _LARGEST_IMAGE,
            f"observations are images {list(leaf.shape)}, and of those only envpool's Atari frames "
            f"and images of at most {_LARGEST_IMAGE:,} bytes are supported",
        )


def require_actable(space: Any) -> None:
    if isinstance(space, spaces.Discrete):
        return
    is_box = isinstance(space, spaces.Box)
    kind = f"a Box of {space.dtype}" if is_box else type(space).__name__
    require(
        is_box and space.dtype.kind == "f",
        f"actions must be Discrete or a Box of floats, but they are {kind}",
    )
    require_bounded(space.low, space.high)


def require_bounded(low: Any, high: Any) -> None:
    largest = float(max(np.abs(low).max(), np.abs(high).max()))
    require(largest < float(np.finfo(np.float32).max), "actions must be bounded, and these are not")
