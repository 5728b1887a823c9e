"""A `Settings` class for a third party's task, whose options are then checked and swept."""

import types
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from jaxrl_bias.core.settings import STATIC, field_hints
from jaxrl_bias.envs.base import Environment

E = TypeVar("E", bound=Environment)


def with_options(
    base: type[E], name: str, options: Mapping[str, Any], *, traced: bool = True, **members: Any
) -> type[E]:
    """A subclass of `base` with a field for each option whose default is a number, flag or text.

    `members` are class attributes, and new defaults for the fields of `base`. Options that
    the host reads, and JAX never sees, must not be `traced`.
    """
    fields = {
        option: default
        for option, default in options.items()
        if type(default) in (bool, int, float, str) and not hasattr(base, option)
    }
    body = {
        "__annotations__": {
            option: type(default) if traced else Annotated[type(default), STATIC]
            for option, default in fields.items()
        },
        "__module__": base.__module__,
        "__doc__": base.__doc__,
        "name": name,
        **fields,
        **members,
    }
    return types.new_class(name, (base,), exec_body=lambda namespace: namespace.update(body))


def given_options(env: Environment, base: type[Environment]) -> dict[str, Any]:
    """The values of the fields that `with_options` added to `base`."""
    added = [name for name in field_hints(type(env)) if name not in field_hints(base)]
    return {name: getattr(env, name) for name in added}
