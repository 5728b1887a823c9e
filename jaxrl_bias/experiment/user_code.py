"""The user's own code, named as `module:name` and found beside the experiment file."""

import importlib
import pkgutil
import re
import sys
from pathlib import Path
from typing import Any

from jaxrl_bias.core.errors import UserError

_REFERENCE = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")
_imported: set[str] = set()  # modules that were found beside some experiment


def is_reference(value: Any) -> bool:
    return isinstance(value, str) and _REFERENCE.fullmatch(value) is not None


def forget_modules() -> None:
    """Read the files afresh: they may have been edited, or belong to another experiment."""
    while _imported:
        sys.modules.pop(_imported.pop(), None)
    importlib.invalidate_caches()


def resolve(reference: str, folder: Path) -> Any:
    before, wrote_bytecode = set(sys.modules), sys.dont_write_bytecode
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True  # bytecode can outlive an edit made within the same second
    try:
        return pkgutil.resolve_name(reference)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise UserError(f"cannot import {reference!r} from {folder}: {cause}") from error
    finally:
        sys.dont_write_bytecode = wrote_bytecode
        sys.path.remove(str(folder))
        _imported.update(name for name in set(sys.modules) - before if _lies_in(folder, name))


def _lies_in(folder: Path, module: str) -> bool:
    top = module.partition(".")[0]
    return (folder / f"{top}.py").exists() or (folder / top / "__init__.py").exists()


def name_of(code: Any) -> str:
    """How a file would name a class or function."""
    named = code if hasattr(code, "__qualname__") else type(code)
    return f"{named.__module__}:{named.__qualname__}"
