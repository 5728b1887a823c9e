"""An experiment's large arrays, which are held once and stored as files named by their content."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl_bias.core.digests import array_digest
from jaxrl_bias.core.errors import UserError

LARGE = 1_000  # elements; a smaller array is written out as a list
FILE_NAME = re.compile(r"arrays/[0-9a-f]{24}\.npy")


def is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and not isinstance(value, type)


def as_large(value: Any) -> np.ndarray | None:
    """A large array, or nested lists of numbers that make one, in float32 as runs use it."""
    is_nested = type(value) is list and bool(value) and isinstance(value[0], list)
    if not (is_nested or is_array(value)):
        return None
    try:
        array = np.asarray(value)
    except ValueError:  # not rectangular, which is reported when the setting is checked
        return None
    if array.size <= LARGE or array.dtype.kind not in "biuf":
        return None
    is_exact = array.dtype.kind == "f" or abs(array.astype(float)).max() <= 2**24
    return array.astype(np.float32, copy=False) if is_exact else None


def file_name(array: np.ndarray) -> str:
    return f"arrays/{array_digest(array)}.npy"


def loaded(value: Any, folder: Path) -> Any:
    """A document with the arrays in place of their files' names."""
    if isinstance(value, dict):
        return {key: loaded(item, folder) for key, item in value.items()}
    if isinstance(value, list):
        return [loaded(item, folder) for item in value]
    if not (isinstance(value, str) and FILE_NAME.fullmatch(value)):
        return value
    try:
        return np.load(folder / value)
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"cannot read {value}, which belongs beside this file: {error}") from None
