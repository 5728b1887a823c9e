"""Third parties' tasks as `Settings` classes, whose arguments are then checked and swept."""

import copy
import inspect
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import numpy as np

from jaxrl_bias.core.errors import TaskError, UserError, located, require, users_traceback
from jaxrl_bias.core.settings import STATIC, field_hints, field_values, frozen
from jaxrl_bias.core.validation import convert, is_concrete
from jaxrl_bias.envs.base import Environment

REQUIRED = inspect.Parameter.empty
# A task's own setting with one of these names gets the prefix "task_".
_TAKEN = (
    "name", "sweep", "finite_horizon", "workers", "source", "made", "observation_space",
    "action_space",
)  # fmt: skip


class Adapted(NamedTuple):
    """How one of our classes runs a task."""

    base: type["Foreign"]
    members: dict[str, Any]  # class attributes, and new defaults for the fields of `base`
    traced: Mapping[str, Any] = {}  # the defaults of further settings, which JAX sees


class Signature(NamedTuple):
    """Of what makes a task."""

    defaults: dict[str, Any]  # of its arguments; `REQUIRED` for one that has none
    is_open: bool = False  # whether it takes any others too, by **kwargs
    takes_render_mode: bool = False  # which is no setting


class Source:
    """Where a task comes from. What it is, and its other defaults, may depend on its arguments."""

    def __init__(
        self,
        name: str,
        signature: Signature,
        adapt: Callable[[dict[str, Any]], Adapted],
        origin: Any = None,
        is_users: bool = False,
    ) -> None:
        """`adapt` gets those arguments that differ from their defaults.

        The `origin` is the user's class, function or object, unless a file knows it by `name`.
        """
        self.name, self.signature, self.adapt = name, signature, adapt
        self.origin, self.is_users = origin, is_users
        self._classes: dict[Any, type[Foreign]] = {}
        self.unmade = self._subclass(Foreign, {}, {})  # which stands for it until they are known

    def class_for(self, settings: Mapping[str, Any]) -> type["Foreign"]:
        defaults, changed = self.signature.defaults, {}
        by_field = {field_name(argument).casefold(): argument for argument in defaults}
        for key, given in settings.items():
            is_further = self.signature.is_open and field_name(key.casefold()) == key.casefold()
            argument = by_field.get(key.casefold(), key if is_further else None)
            if argument is None or given is None:
                continue
            default = defaults.get(argument)
            with located(key):
                value = convert(given, _hint(default))
                if frozen(value) != _shown(default):
                    changed[argument] = _like(default, value)
        for argument, default in defaults.items():
            is_missing = default is REQUIRED and argument not in changed
            require(not is_missing, f"needs a value for {field_name(argument)}")
        arguments = frozen({argument: _shown(value) for argument, value in changed.items()})
        if arguments not in self._classes:
            self._classes[arguments] = self._made(changed)
        return self._classes[arguments]

    def _made(self, changed: dict[str, Any]) -> type["Foreign"]:
        defaults = self.signature.defaults
        with self.reported("cannot be made"), jax.core.eval_context():  # it outlives any trace
            base, members, traced = self.adapt(changed)
        unclear = ", ".join(traced.keys() & changed.keys() - defaults.keys())
        require(not unclear, f"{unclear} is a parameter, but **kwargs would take it; name those")
        traced = {field_name(k): v for k, v in traced.items() if k not in defaults}
        arguments = {field_name(k): _shown(v) for k, v in (defaults | changed).items()}
        hints = {field_name(k): _hint(defaults.get(k)) for k in defaults | changed}
        hints |= {field: type(value) for field, value in traced.items()}
        return self._subclass(base, hints, arguments | traced | members | {"_arguments": arguments})

    def _subclass(self, base: type["Foreign"], hints: dict, members: dict) -> type["Foreign"]:
        body: dict[str, Any] = {
            "__annotations__": hints,
            "__module__": base.__module__,
            "__doc__": base.__doc__,
        }
        body |= {"name": self.name, "source": self, "has_users_code": self.is_users} | members
        return types.new_class(self.name, (base,), exec_body=lambda space: space.update(body))

    @contextmanager
    def reported(self, failure: str) -> Iterator[None]:
        """An exception in the user's code comes with its traceback, and a library's as a line."""
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            if self.is_users:
                raise TaskError(users_traceback(error)) from error
            raise UserError(f"{self.name} {failure}: {type(error).__name__}: {error}") from error


class Foreign(Environment):
    """A third party's task. Its constructor's arguments are settings, and each value compiles."""

    source: ClassVar[Source]
    _arguments: ClassVar[dict[str, Any]] = {}  # the fields that it was made with

    @classmethod
    def for_settings(cls, settings: Mapping[str, Any]) -> type[Environment]:
        others = field_hints(cls).keys() - cls._arguments.keys()
        given = {key: value for key, value in settings.items() if key not in others}
        return cls.source.class_for(cls._arguments | given)

    @classmethod
    def made_from(cls) -> Any:
        return cls.source.origin

    def implied(self) -> dict[str, Any]:
        usual = {field_name(k): _shown(v) for k, v in self.source.signature.defaults.items()}
        usual, own = usual | {"finite_horizon": False}, field_values(self)
        return {name: x for name, x in usual.items() if name in own and frozen(own[name]) == x}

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


def signature_of(maker: Any, **defaults: Any) -> Signature:
    """Of a function, or of a class and the bases that its **kwargs reach. `defaults` win."""
    is_class, functions = isinstance(maker, type), [maker]
    if is_class:
        functions = [
            vars(base)["__init__"] for base in maker.__mro__[:-1] if "__init__" in vars(base)
        ]
    found: dict[str, Any] = {}
    is_open = False
    for function in functions:
        parameters = _parameters(function)[is_class:]  # without self
        for p in parameters:
            is_named = p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
            if is_named and (function is functions[0] or p.default is not REQUIRED):
                found.setdefault(p.name, p.default)
        if not (is_open := any(p.kind == p.VAR_KEYWORD for p in parameters)):
            break
    found |= defaults
    return Signature(
        {k: v for k, v in found.items() if k != "render_mode"}, is_open, "render_mode" in found
    )


def _parameters(function: Any) -> list[inspect.Parameter]:
    """Their annotations stay unevaluated, since they may name what only a type checker imports."""
    options: dict[str, Any] = {}
    if sys.version_info >= (3, 14):
        import annotationlib

        options["annotation_format"] = annotationlib.Format.STRING
    return list(inspect.signature(function, **options).parameters.values())


def call(maker: Any, arguments: dict[str, Any], **more: Any) -> Any:
    """With its own copy of the arguments, since a constructor may change a dict or a list."""
    return maker(**copy.deepcopy(arguments), **more)


def _shown(value: Any) -> Any:
    """As the value of a field. A default that a file could not hold is None, and shows as auto."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    return frozen(value) if _is_data(value) else None


def _is_data(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_data, value.values() if isinstance(value, dict) else value))
    return type(value) in (bool, int, str) or (type(value) is float and abs(value) < 1e38)


def _hint(default: Any) -> Any:
    """`gravity=10` seldom means that 9.8 is wrong, so a whole number's kind is any number."""
    kinds = {bool: bool, str: str, float: float, int: int | float}
    return Annotated[kinds.get(type(default), Any), STATIC]


def _like(default: Any, value: Any) -> Any:
    """A file has only lists, where a constructor may expect a tuple or an array."""
    require(
        _is_data(value), f"expected numbers, flags, text, or lists or tables of them, got {value!r}"
    )
    if isinstance(default, np.ndarray):
        return np.array(value, default.dtype if default.dtype.kind == "f" else None)
    value = _thawed(value)
    return tuple(value) if isinstance(default, tuple) and isinstance(value, list) else value


def _thawed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _thawed(item) for key, item in value.items()}
    return list(map(_thawed, value)) if isinstance(value, list | tuple) else value
