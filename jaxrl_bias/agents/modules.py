"""Calling a Flax module, ours or the user's, that may have dropout and batch statistics.

Batch statistics lie among the weights, so that target networks, resets and kept parameters have
them too. No gradient reaches them: an update takes them from its forward pass.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import flax.errors
import flax.linen as nn
import jax
from jax import Array

from jaxrl_bias.core.errors import UserError, require

_STATISTICS = "batch_stats"
# The arguments by which modules are told that they are learning, each with its value then.
_FLAGS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


def build(code: Any, *arguments: Any) -> nn.Module:
    """The user's Flax module: as it is, or made by calling its class or factory."""
    module = code if isinstance(code, nn.Module) else code(*arguments)
    require(isinstance(module, nn.Module), f"expected a flax.linen module, got {module!r}")
    return module


def mode(module: nn.Module, train: bool) -> dict[str, Any]:
    """The keyword arguments that tell a module whether it is learning."""
    taken = inspect.signature(type(module).__call__).parameters
    return {name: train == value for name, value in _FLAGS.items() if name in taken}


def initialise(module: nn.Module, key: Array, *inputs: Array) -> tuple[Any, Any]:
    """The output and the variables."""
    with _explained():
        output, variables = module.init_with_output(key, *inputs, **mode(module, False))
    others = ", ".join(set(variables) - {"params", _STATISTICS})
    require(not others, f"a network may hold only params and {_STATISTICS}, not {others}")
    return output, variables


def forward(
    module: nn.Module,
    variables: Any,
    *inputs: Array,
    dropout: Array | None = None,
    noise: Array | None = None,
) -> tuple[Any, Any]:
    """The output, and the variables with their statistics moved on.

    Given a `dropout` key the module is learning. Given a `noise` key its noisy layers are noisy.
    """
    train = dropout is not None
    rngs = {name: key for name, key in (("dropout", dropout), ("noise", noise)) if key is not None}
    with _explained():
        output, moved = module.apply(
            variables, *inputs, rngs=rngs, mutable=[_STATISTICS] * train, **mode(module, train)
        )
    return output, {**variables, **moved}


def unless_statistics(variables: Any, dropout: Array) -> Array | None:
    """The key for a pass that a network does not learn from, such as a target's.

    Dropout is on there, as in DroQ. Batch statistics are the running ones, as in CrossQ.
    """
    paths = (path for path, _ in jax.tree.leaves_with_path(variables))
    return None if any(map(_is_statistic, paths)) else dropout


def with_statistics(variables: Any, moved: Any) -> Any:
    """The weights of `variables`, with the batch statistics of `moved`."""
    return jax.tree.map_with_path(lambda p, a, b: b if _is_statistic(p) else a, variables, moved)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (flax.errors.InvalidRngError, flax.errors.ModifyScopeVariableError, ValueError) as error:
        if isinstance(error, ValueError) and "must be passed to the constructor" not in str(error):
            raise
        raise UserError(
            "a network with dropout or batch statistics must take an argument `train`, and use "
            f"them only if it is true ({str(error).partition(' (http')[0]})"
        ) from error


def _is_statistic(path: Any) -> bool:
    return jax.tree_util.DictKey(_STATISTICS) in path
