"""The user's own Gymnasium or gymnax task: a class, a function that makes one, or an object."""

import functools
from contextlib import closing
from typing import Any

import gymnasium

from jaxrl_bias.core.errors import UserError
from jaxrl_bias.envs import gymnasium_tasks
from jaxrl_bias.envs.base import Environment
from jaxrl_bias.envs.foreign import Adapted, Signature, Source, call, signature_of


def users_class(origin: Any) -> type[Environment]:
    """Never cached, since the same object may have changed since it was last given."""
    signature = signature_of(origin) if callable(origin) else Signature({})

    def adapt(changed: dict[str, Any]) -> Adapted:
        if isinstance(origin, gymnasium.Env):
            return gymnasium_tasks.adapt(origin, gymnasium_tasks.copies_of(origin), False)
        make = functools.partial(call, origin, changed)
        made = make() if callable(origin) else origin
        if isinstance(made, gymnasium.Env):
            with closing(made):
                return gymnasium_tasks.adapt(made, make, signature.takes_render_mode)
        return _adapt_gymnax(*made if isinstance(made, tuple) and len(made) == 2 else [made])

    name = getattr(origin if callable(origin) else type(origin), "__name__", "task")
    return Source(name, signature, adapt, origin, is_users=True).unmade


def _adapt_gymnax(task: Any, params: Any = None) -> Adapted:
    if not hasattr(task, "default_params"):
        raise UserError(
            "expected an environment's name, a finite MDP, a single gymnasium.Env or a "
            f"gymnax-style one, got {task!r}"
        )
    from jaxrl_bias.envs import gymnax_tasks  # which takes a second

    return gymnax_tasks.adapt(task, params)
