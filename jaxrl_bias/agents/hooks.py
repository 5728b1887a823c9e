"""Guards on the hooks that a user's agent overrides."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_bias.core.control import select
from jaxrl_bias.core.errors import require
from jaxrl_bias.core.settings import Scalar

_OF_SOME_AGENTS = ("explore", "replay_fields", "before_update", "after_update")


def require_called(agent: Any) -> None:
    """Refuse a hook that this kind of agent would never call."""
    ours = [cls for cls in type(agent).__mro__ if cls.__module__.startswith("jaxrl_bias.")]
    for hook in _OF_SOME_AGENTS:
        require(
            not hasattr(agent, hook) or any(hook in vars(cls) for cls in ours),
            f"{ours[0].__name__} has no hook {hook}, so it would never be called. "
            "Every agent has after_step, by which time a table has made its update",
        )


def applied[T](hook: str, state: T, changed: T, active: Scalar) -> T:
    """The state that a hook has returned, if the step is `active`."""
    problem = "" if changed is state else difference(state, changed)
    require(not problem, f"{hook} must return the state, and {problem}")
    return select(active, changed, state)


def difference(state: Any, changed: Any) -> str:
    """What a loop's state must do, where `changed` does not. Empty if it does."""
    before, after = (dict(jax.tree.leaves_with_path(tree)) for tree in (state, changed))
    for path in before | after:
        old, new = _type_of(before.get(path)), _type_of(after.get(path))
        if old != new:
            name = f"state{jax.tree_util.keystr(path)}"
            return f"keep the shape and type of {name}, not {old} and then {new}"
    return ""


def _type_of(leaf: Any) -> str:
    if leaf is None:
        return "nothing"
    leaf = leaf if hasattr(leaf, "dtype") else jnp.asarray(leaf)
    return f"{leaf.dtype}{list(leaf.shape)}"
