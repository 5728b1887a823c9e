"""Frozen pytree dataclasses, in which a field's annotation says whether it is traced."""

import dataclasses
import functools
import operator
import types
import typing
from typing import Annotated, Any, ClassVar, Self, dataclass_transform

import jax
from msgspec import Meta

MAX_COUNT = 2**31 - 1  # counters are int32
STATIC = "static"  # Annotated[float, STATIC] is a float that is not traced

Scalar = jax.Array | float  # a number or flag that may be traced
# The default of a field that `resolve` fills in. It is None until then, and is read only after.
AUTO: Any = None

Count = Annotated[int, Meta(ge=1, le=MAX_COUNT)]
Size = Annotated[int, Meta(ge=1, le=100_000)]  # of an axis
Whole = Annotated[int, Meta(ge=0, le=MAX_COUNT)]
Positive = Annotated[float, Meta(gt=0)]
NonNegative = Annotated[float, Meta(ge=0)]
Fraction = Annotated[float, Meta(ge=0, le=1)]


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Settings:
    """Base of rules, agents and environments. Subclassing it is all the declaration needed.

    Fields annotated with floats, arrays or other `Settings` are traced, so sweeping them compiles
    nothing. The rest (ints, bools, strings, code) fix shapes and schedules, and are static.
    Constructors may be given tracers, so they check nothing; see `core.validation`.
    """

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    _flax_dataclass: ClassVar[bool]

    def __init_subclass__(cls) -> None:
        # A new default for an inherited field needs no annotation.
        inherited = {
            name: hint for name, hint in _inherited_hints(cls).items() if name in vars(cls)
        }
        cls.__annotations__ = inherited | cls.__annotations__
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)
        # Out of habit, users add @flax.struct.dataclass or @dataclass(frozen=True). The first
        # passes over a class with this mark, and the second needs these two methods to be free.
        cls._flax_dataclass = True
        del cls.__setattr__, cls.__delattr__
        jax.tree_util.register_pytree_with_keys(cls, _flatten, functools.partial(_unflatten, cls))

    def __setattr__(self, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError(f"settings are frozen; use .replace({name}=...)")

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @classmethod
    def made_from(cls) -> Any:
        """What a file must name to get this class: the class, or an object that it is made from."""
        return cls

    def with_defaults(self, **defaults: Any) -> Self:
        """Fill the fields that are still None."""
        return self.replace(**{k: v for k, v in defaults.items() if getattr(self, k) is None})

    def overrides(self, method: str) -> bool:
        """Whether a subclass has replaced the method since it was first defined."""
        return sum(method in vars(cls) for cls in type(self).__mro__) > 1

    def check(self) -> None:
        """Raise `UserError` if fields contradict each other. Sees only concrete values."""


def is_settings_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, Settings)


def field_hints(cls: type) -> dict[str, Any]:
    return _field_hints(cls)


@functools.cache
def _field_hints(cls: Any) -> dict[str, Any]:
    hints, inherited = typing.get_type_hints(cls, include_extras=True), _inherited_hints(cls)
    found = {}
    for field in dataclasses.fields(cls):
        hint = _unaliased(hints[field.name])
        if hint in map(_without_range, options_of(inherited.get(field.name))):
            hint = inherited[field.name]  # `members: int = 3` only repeats the type
        if not field.metadata.get("pytree_node", True):  # Flax's word for static
            hint = Annotated[hint, STATIC]
        found[field.name] = hint | None if field.default is AUTO else hint
    return found


def _inherited_hints(cls: type) -> dict[str, Any]:
    bases = filter(dataclasses.is_dataclass, reversed(cls.__bases__))
    return {name: hint for base in bases for name, hint in _field_hints(base).items()}


def _unaliased(hint: Any) -> Any:
    """With what each `type` statement stands for."""
    if isinstance(hint, typing.TypeAliasType):
        return _unaliased(hint.__value__)
    parts = tuple(map(_unaliased, typing.get_args(hint)))
    if parts == typing.get_args(hint):
        return hint
    is_union = len(options_of(hint)) > 1
    return functools.reduce(operator.or_, parts) if is_union else typing.get_origin(hint)[parts]


def _without_range(hint: Any) -> Any:
    return hint.__origin__ if typing.get_origin(hint) is Annotated else hint


def options_of(hint: Any) -> tuple[Any, ...]:
    """The types of a union, or the one type."""
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return typing.get_args(hint) if is_union else (hint,)


def field_values(settings: Settings) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in field_hints(type(settings))}


class FrozenDict(dict):
    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


def frozen(value: Any) -> Any:
    """Hashable: with tuples in the place of lists, and frozen dicts in the place of dicts."""
    if type(value) in (list, tuple):
        return tuple(map(frozen, value))
    if type(value) in (dict, FrozenDict):
        return FrozenDict({key: frozen(item) for key, item in value.items()})
    return value


def _is_traced(hint: Any) -> bool:
    if STATIC in getattr(hint, "__metadata__", ()):
        return False
    if hint in (float, jax.Array) or is_settings_class(hint):
        return True
    is_named_tuple = hasattr(hint, "_fields")
    parts = typing.get_type_hints(hint).values() if is_named_tuple else typing.get_args(hint)
    return any(_is_traced(_unaliased(part)) for part in parts)


@functools.cache
def _traced_fields(cls: Any) -> frozenset[str]:
    return frozenset(name for name, hint in field_hints(cls).items() if _is_traced(hint))


def _flatten(settings: Settings) -> tuple[list[tuple[Any, Any]], Any]:
    cls: Any = type(settings)
    traced, static = {}, {}
    for name, value in field_values(settings).items():
        # A number may be replaced by code, as a learning rate is by a schedule.
        if name in _traced_fields(cls) and not callable(value):
            traced[name] = value
        else:
            static[name] = frozen(value)
    children = [(jax.tree_util.GetAttrKey(name), value) for name, value in traced.items()]
    return children, (tuple(traced), tuple(static.items()))


def _unflatten(cls: type[Settings], structure: Any, children: Any) -> Settings:
    traced, static = structure
    return cls(**dict(zip(traced, children, strict=True)), **dict(static))
