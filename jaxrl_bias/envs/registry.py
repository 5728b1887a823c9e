"""Environments by name."""

import pkgutil
from typing import Any

from jaxrl_bias.core.errors import UserError, match_name
from jaxrl_bias.core.settings import field_hints, field_values
from jaxrl_bias.core.validation import match_keys
from jaxrl_bias.envs.base import Environment
from jaxrl_bias.envs.classic import Chain, GridWorld, MetaChain, Roulette
from jaxrl_bias.envs.finite import FiniteMDP

ENVIRONMENTS: dict[str, type[Environment]] = {
    "chain": Chain,
    "meta_chain": MetaChain,
    "grid_world": GridWorld,
    "roulette": Roulette,
    "finite_mdp": FiniteMDP,
}
# Each library takes seconds to import, so its adapter is loaded only when it is asked for.
LIBRARIES = {
    "gymnasium": "jaxrl_bias.envs.gymnasium_tables:gymnasium_class",
    "gymnax": "jaxrl_bias.envs.gymnax_tasks:gymnax_class",
    "envpool": "jaxrl_bias.envs.envpool_tasks:envpool_class",
}


def make(name: Any, **settings: Any) -> Environment:
    """An environment, by a name such as "chain" or "gymnax/Pendulum-v1".

    `name` may also be an `Environment` or a gymnax-style environment, or the class of either.
    """
    cls, given = lookup(name)
    return cls(**given | match_keys(settings, field_hints(cls)))


def lookup(name: Any) -> tuple[type[Environment], dict[str, Any]]:
    """The class that `name` stands for, and the settings that it brings with it."""
    if isinstance(name, str):
        library, slash, task = name.partition("/")
        if slash:
            adapter = LIBRARIES[match_name(library, LIBRARIES, "library")]
            return pkgutil.resolve_name(adapter)(task), {}
        known = [*ENVIRONMENTS, *(f"{library}/..." for library in LIBRARIES)]
        return ENVIRONMENTS[match_name(name, known, "environment")], {}
    if isinstance(name, Environment):
        return type(name), field_values(name)
    if isinstance(name, type) and issubclass(name, Environment):
        return name, {}
    if hasattr(name, "step_env"):
        task = name() if isinstance(name, type) else name
        wrap = pkgutil.resolve_name("jaxrl_bias.envs.gymnax_tasks:class_around")
        return wrap(task, type(task).__name__), {}
    raise UserError(
        f"expected an environment's name, a finite MDP or a gymnax-style one, got {name!r}"
    )
