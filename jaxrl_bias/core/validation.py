"""Checks of concrete values against the annotations of `Settings` fields."""

import functools
import math
import operator
import typing
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import chex
import jax
import msgspec
import numpy as np

from jaxrl_bias.core.errors import UserError, located, match_name, require
from jaxrl_bias.core.settings import (
    Settings,
    field_hints,
    field_values,
    is_settings_class,
    options_of,
)

AUTO_TEXT = "auto"
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_DATA = (bool, int, float, str, list, dict, type(None))


def accepts_code(hint: Any) -> bool:
    """Whether a field may hold a user's own object, which a file names as `module:name`."""
    return any(typing.get_origin(o) is Callable or is_settings_class(o) for o in options_of(hint))


def can_be_auto(hint: Any) -> bool:
    """Whether a file may leave a field to its agent or task, by the word "auto"."""
    return type(None) in options_of(hint) and str not in options_of(hint)


def convert(value: Any, hint: Any) -> Any:
    """`value` as the type `hint`, or a `UserError` that says what is allowed."""
    if isinstance(value, str) and value.casefold() == AUTO_TEXT and can_be_auto(hint):
        return None
    if jax.Array in options_of(hint) and value is not None:
        return _numeric_array(value)
    if is_settings_class(hint):
        if not isinstance(value, hint):
            raise UserError(f"expected an instance of {hint.__name__}, got {value!r}")
        return validated(value)
    plain = _plain(value)
    if accepts_code(hint) and not isinstance(plain, _DATA):
        return value
    options = [option for option in options_of(hint) if not accepts_code(option)]
    for option in options:
        if typing.get_origin(option) is Literal and isinstance(plain, str):
            plain = match_name(plain, typing.get_args(option), "value")
    try:
        return msgspec.convert(plain, functools.reduce(operator.or_, options))
    except msgspec.ValidationError as error:
        expected = str(error).replace("`", "").split(", got ")[0].replace(" | null", "")
        if options == [type(None)]:
            expected = "expected your own code, as 'module:name'"
        raise UserError(f"{expected[0].lower()}{expected[1:]}, got {value!r}") from None


def match_keys(
    given: Mapping[str, Any], known: Collection[str], kind: str = "key"
) -> dict[str, Any]:
    """`given` with each key in its proper spelling."""
    matched = {}
    for key, value in given.items():
        name = match_name(key, known, kind)
        require(name not in matched, f"{name} is given twice")
        matched[name] = value
    return matched


def convert_table(given: Mapping[str, Any], hints: Mapping[str, Any]) -> dict[str, Any]:
    """`convert` each value, under its key's proper spelling."""
    converted = {}
    for name, value in match_keys(given, hints).items():
        with located(name):
            converted[name] = convert(value, hints[name])
    return converted


def validated[S: Settings](settings: S) -> S:
    """`settings` with every concrete field checked and in its declared type. Tracers pass."""
    hints = field_hints(type(settings))
    checked = {}
    for name, value in field_values(settings).items():
        hint = hints[name]
        with located(name):
            if is_settings_class(hint) or is_concrete(value):
                checked[name] = convert(value, hint)
    settings = settings.replace(**checked)
    if is_concrete(settings):
        with eagerly(settings):
            settings.check()
    return settings


def require_shape(name: str, array: Any, shape: tuple[Any, ...]) -> None:
    """`None` in `shape` is an axis of any size, and `...` is any number of them."""
    try:
        chex.assert_shape(array, shape)
    except AssertionError:
        wanted = ", ".join("..." if n is ... else "any" if n is None else str(n) for n in shape)
        raise UserError(f"{name}: expected [{wanted}], got {list(array.shape)}") from None


def require_batch(batch: tuple[int, ...], **arrays: Any) -> None:
    """Refuse what would enlarge the batch in silence, as rewards of shape [batch, 1] would."""
    for name, array in arrays.items():
        try:
            chex.assert_is_broadcastable(np.shape(array), batch)
        except AssertionError:
            shape = list(np.shape(array))
            raise UserError(
                f"{name}: the batch is {list(batch)}, and {shape} does not fit it"
            ) from None


def is_concrete(tree: Any) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def eagerly(tree: Any) -> AbstractContextManager[Any]:
    """If `tree` is concrete, what is computed inside is too, even under a user's own jit."""
    return jax.core.eval_context() if is_concrete(tree) else nullcontext()


def _plain(value: Any) -> Any:
    """Arrays as lists, and whole floats as ints, so that `1e6` is a count."""
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return _plain(value.tolist())
    if type(value) in (list, tuple, range):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        if math.isnan(value) or abs(value) > _FLOAT32_MAX:
            raise UserError(f"expected a finite float32 number, got {value}")
        return int(value) if value.is_integer() else value
    return value


def _numeric_array(value: Any) -> np.ndarray:
    try:
        array = np.asarray(value, np.float32)
    except (TypeError, ValueError):
        raise UserError("expected a rectangular array of numbers") from None
    if not np.isfinite(array).all():
        raise UserError("expected finite numbers")
    return array
