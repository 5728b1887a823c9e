"""Environments by name."""

import pkgutil
from typing import Any

from jaxrl_bias.core.errors import match_name
from jaxrl_bias.core.settings import field_hints
from jaxrl_bias.core.validation import match_keys
from jaxrl_bias.envs.base import Environment
from jaxrl_bias.envs.classic import Chain, GridWorld, MetaChain, Roulette
from jaxrl_bias.envs.finite import FiniteMDP
from jaxrl_bias.envs.garnet import Garnet

ENVIRONMENTS: dict[str, type[Environment]] = {
    "chain": Chain,
    "meta_chain": MetaChain,
    "grid_world": GridWorld,
    "roulette": Roulette,
    "garnet": Garnet,
    "finite_mdp": FiniteMDP,
}
# A library may take seconds to import, so its adapter is loaded only when it is asked for.
LIBRARIES = {
    "gymnasium": "jaxrl_bias.envs.gymnasium_tasks:gymnasium_class",
    "gymnax": "jaxrl_bias.envs.gymnax_tasks:gymnax_class",
    "envpool": "jaxrl_bias.envs.envpool_tasks:envpool_class",
    "suite": "jaxrl_bias.envs.suite:suite_class",
}


def make(name: Any, **settings: Any) -> Environment:
    """An environment, by a name such as "chain" or "gymnax/Pendulum-v1".

    `name` may also be one of ours, of Gymnasium's or of gymnax's, or what makes one when called.
    """
    if isinstance(name, Environment):
        return name.replace(**match_keys(settings, field_hints(type(name))))
    cls = lookup(name).for_settings(settings)
    return cls(**match_keys(settings, field_hints(cls)))


def lookup(name: Any) -> type[Environment]:
    """The class that `name` stands for. Its `for_settings` gives the one to construct."""
    if isinstance(name, str):
        library, slash, task = name.partition("/")
        if slash:
            adapter = LIBRARIES[match_name(library, LIBRARIES, "library")]
            return pkgutil.resolve_name(adapter)(task)
        known = [*ENVIRONMENTS, *(f"{library}/..." for library in LIBRARIES)]
        return ENVIRONMENTS[match_name(name, known, "environment")]
    if isinstance(name, type) and issubclass(name, Environment):
        return name
    return pkgutil.resolve_name("jaxrl_bias.envs.users_tasks:users_class")(name)
