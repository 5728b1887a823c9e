"""Third parties' tasks as `Settings` classes, whose arguments are then checked and swept."""

import inspect
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, NamedTuple

import jax

from jaxrl_bias.core.errors import TaskError, UserError, located, require, users_traceback
from jaxrl_bias.core.settings import STATIC, field_hints, field_values, frozen
from jaxrl_bias.core.validation import convert, is_concrete
from jaxrl_bias.envs.base import Environment

REQUIRED = inspect.Parameter.empty
_SIMPLE = (bool, int, float, str)
# A task's own setting with one of these names gets the prefix "task_".
_TAKEN = (
    "name",
    "sweep",
    "finite_horizon",
    "workers",
    "source",
    "made",
    "observation_space",
    "action_space",
)


class Adapted(NamedTuple):
    """How one of our classes runs a task."""

    base: type["Foreign"]
    members: dict[str, Any]  # class attributes, and new defaults for the fields of `base`
    traced: Mapping[str, Any] = {}  # the defaults of further settings, which JAX sees


class Source:
    """Where a task comes from. What it is, and its other defaults, may depend on its arguments."""

    def __init__(
        self,
        name: str,
        defaults: Mapping[str, Any],
        adapt: Callable[[dict[str, Any]], Adapted],
        origin: Any = None,
        is_users: bool = False,
    ) -> None:
        """`adapt` gets those arguments that differ from their `defaults`.

        The `origin` is the user's class, function or object, unless a file knows it by `name`.
        """
        self.name, self.adapt, self.origin, self.is_users = name, adapt, origin, is_users
        self.defaults = {k: v for k, v in defaults.items() if v is REQUIRED or _is_data(v)}
        self.arguments = {field_name(argument): argument for argument in self.defaults}
        self._classes: dict[Any, type[Foreign]] = {}
        self.unmade = self._subclass(Foreign, {}, {})  # which stands for it until they are known

    def class_for(self, settings: Mapping[str, Any]) -> type["Foreign"]:
        given = {key.casefold(): value for key, value in settings.items() if value is not None}
        changed = {}
        for field, argument in self.arguments.items():
            default = self.defaults[argument]
            require(
                default is not REQUIRED or field.casefold() in given, f"needs a value for {field}"
            )
            if field.casefold() in given:
                with located(field):
                    value = convert(given[field.casefold()], _hint(default))
                if frozen(value) != frozen(default):
                    changed[argument] = _like(default, value)
        key = frozen(changed)
        if key not in self._classes:
            self._classes[key] = self._made(changed)
        return self._classes[key]

    def _made(self, changed: dict[str, Any]) -> type["Foreign"]:
        with self._reported(), jax.core.eval_context():  # it outlives any trace that asks for it
            base, members, traced = self.adapt(changed)
        traced = {field_name(k): v for k, v in traced.items() if k not in self.defaults}
        values = self.defaults | changed
        hints = {field: _hint(self.defaults[own]) for field, own in self.arguments.items()}
        fields = {field: frozen(values[own]) for field, own in self.arguments.items()}
        hints |= {field: type(value) for field, value in traced.items()}
        return self._subclass(base, hints, fields | traced | members)

    def _subclass(self, base: type["Foreign"], hints: dict, members: dict) -> type["Foreign"]:
        body: dict[str, Any] = {
            "__annotations__": hints,
            "__module__": base.__module__,
            "__doc__": base.__doc__,
        }
        body |= {"name": self.name, "source": self, "has_users_code": self.is_users} | members
        return types.new_class(self.name, (base,), exec_body=lambda space: space.update(body))

    @contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            if self.is_users:
                raise TaskError(users_traceback(error)) from error
            raise UserError(f"cannot make {self.name}: {type(error).__name__}: {error}") from error


class Foreign(Environment):
    """A third party's task. Its constructor's arguments are settings, and each value compiles."""

    source: ClassVar[Source]

    @classmethod
    def for_settings(cls, settings: Mapping[str, Any]) -> type[Environment]:
        own = {field: getattr(cls, field) for field in cls.source.arguments if hasattr(cls, field)}
        return cls.source.class_for(own | dict(settings))

    @classmethod
    def made_from(cls) -> Any:
        return cls.source.origin

    def replace(self, **changes: Any) -> Any:
        """With other arguments it is another class, and takes that one's defaults."""
        cls = self.for_settings(changes)
        if cls is type(self):
            return super().replace(**changes)
        chosen = {
            name: value
            for name, value in field_values(self).items()
            if not is_concrete(value) or frozen(value) != getattr(type(self), name)
        }
        unknown = ", ".join((chosen | changes).keys() - field_hints(cls).keys())
        require(not unknown, f"with these arguments {self.name} has no setting {unknown}")
        return cls(**chosen | changes)


def field_name(argument: str) -> str:
    is_taken = argument in _TAKEN or hasattr(Environment, argument) or argument.startswith("_")
    return f"task_{argument}" if is_taken else argument


def defaults_of(maker: Any) -> dict[str, Any]:
    """Of a function's or a class's arguments, and of those that **kwargs hands to its bases."""
    functions, skipped = [maker], 0
    if isinstance(maker, type):
        functions, skipped = (
            [vars(b)["__init__"] for b in maker.__mro__[:-1] if "__init__" in vars(b)],
            1,
        )
    defaults: dict[str, Any] = {}
    for function in functions:
        parameters = list(inspect.signature(function).parameters.values())[skipped:]
        for p in parameters:
            is_named = p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
            if is_named and (function is functions[0] or p.default is not REQUIRED):
                defaults.setdefault(p.name, p.default)
        if not any(p.kind == p.VAR_KEYWORD for p in parameters):
            break
    return defaults


def _is_data(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        items = value.values() if isinstance(value, dict) else value
        return all(item is not None and _is_data(item) for item in items)
    is_infinite = isinstance(value, float) and not abs(value) < 1e38
    return value is None or (type(value) in _SIMPLE and not is_infinite)


def _hint(default: Any) -> Any:
    """`gravity=10` seldom means that 9.8 is wrong, so a whole number's kind is any number."""
    kinds = {bool: bool, str: str, float: float, int: int | float}
    return Annotated[kinds.get(type(default), Any), STATIC]


def _like(default: Any, value: Any) -> Any:
    return tuple(value) if isinstance(default, tuple) and isinstance(value, list) else value
