"""The user's own code: named as `module:name`, found beside the experiment, and read anew."""

import functools
import importlib
import inspect
import itertools
import pickle
import pkgutil
import re
import site
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any

import jax

from jaxrl_bias.core.errors import UserError

_NAME = r"[^\W\d][\w.]*"
_REFERENCE = re.compile(f"{_NAME}:{_NAME}")
# Never imported twice, even from a checkout: their objects pass between our code and the user's.
_SHARED = ("jaxrl_bias", "jax", "jaxlib", "numpy", "flax", "optax", "gymnax", "gymnasium", "xarray")
_DESCRIPTION = re.compile(rf"{_NAME}:[\w.]*[<(].*", re.DOTALL)  # of what has no such name

# It is part of the key of every cache of JAX's, so under a new value nothing traced is reused.
_generation = jax.make_user_context()
_generations = itertools.count()


def is_reference(value: Any) -> bool:
    return isinstance(value, str) and _REFERENCE.fullmatch(value) is not None


def names_a_module(value: Any) -> bool:
    """Whether it is a reference, or a Gymnasium id after the module that registers it."""
    is_id = isinstance(value, str) and value.casefold().startswith("gymnasium/") and ":" in value
    return is_id or is_reference(value)


def is_description(value: Any) -> bool:
    """Whether `reference_to` could only describe some code, so that it cannot be imported again."""
    return isinstance(value, str) and _DESCRIPTION.fullmatch(value) is not None


def resolve(reference: str) -> Any:
    """Call it within `modules_from`."""
    try:
        return pkgutil.resolve_name(reference)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise UserError(f"cannot import {reference!r} from {sys.path[0]}: {cause}") from error


def reference_to(code: Any) -> str:
    """How a file names a class, a function, or an object that its class alone would make again.

    Any other object is described, as in `module:DeepSea(size=2)`.
    """
    if hasattr(code, "__qualname__") and not inspect.ismethod(code):
        return f"{code.__module__}:{code.__qualname__}"
    name = f"{type(code).__module__}:{type(code).__qualname__}"
    if spec := getattr(code, "spec", None):  # of what `gymnasium.make` made
        return f"{name}({code}, {getattr(spec, 'kwargs', '')})"
    if _is_default(code):
        return name
    fields = getattr(code, "__dict__", {}).items()
    shown = (f"{k}={v}" for k, v in fields if type(v) in (bool, int, float, str) and k[0] != "_")
    return f"{name}({', '.join(shown)})"


def traced_anew() -> AbstractContextManager[Any]:
    """A function may be the same object as before, and yet read a global that has changed."""
    return _generation(next(_generations))


@contextmanager
def modules_from(folder: Path) -> Iterator[None]:
    """Import from `folder` first, and from the sources as they are now.

    The user's modules that are already imported are hidden meanwhile. At the end they are put
    back, and the new ones are forgotten.
    """
    importlib.invalidate_caches()
    hidden, finder = _pop_packages(_users_packages()), _SourceFinder()
    sys.path.insert(0, str(folder))
    sys.meta_path.insert(sys.meta_path.index(PathFinder), finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        sys.path.remove(str(folder))
        _pop_packages(_users_packages())
        sys.modules.update(hidden)


class _SourceLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> Any:
        """Never from cached bytecode, which outlives an edit made within the same second."""
        return self.source_to_code(self.get_data(self.path), self.path)


class _SourceFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: Any = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, SourceFileLoader) and _is_users(spec):
            spec.loader = _SourceLoader(name, spec.loader.path)
        return spec


def _users_packages() -> set[str]:
    """The top-level names of the imported modules that are not part of a library."""
    modules = {name: module for name, module in sys.modules.copy().items() if "." not in name}
    specs = {name: inspect.getattr_static(m, "__spec__", None) for name, m in modules.items()}
    return {name for name, spec in specs.items() if spec and name == spec.name and _is_users(spec)}


def _is_users(spec: ModuleSpec) -> bool:
    if spec.name.partition(".")[0] in (*_SHARED, "__main__", *sys.stdlib_module_names):
        return False
    places = [spec.origin] if spec.has_location else list(spec.submodule_search_locations or [])
    libraries = _library_folders(tuple(sys.path))
    is_installed = (Path(str(p)).is_relative_to(lib) for p in places for lib in libraries)
    return bool(places) and not any(is_installed)


@functools.cache
def _library_folders(search_path: tuple[str, ...]) -> list[Path]:
    """Python's own, and any other that an installer has filled, as `pip install --target` does."""
    filled = [entry for entry in search_path if any(Path(entry).glob("*.dist-info"))]
    folders = *site.getsitepackages(), site.getusersitepackages(), *filled
    return [Path(folder).absolute() for folder in folders]


def _pop_packages(packages: set[str]) -> dict[str, Any]:
    names = [name for name in sys.modules.copy() if name.partition(".")[0] in packages]
    return {name: sys.modules.pop(name) for name in names}


def _is_default(instance: Any) -> bool:
    with suppress(Exception):  # it may need arguments, or hold what cannot be compared
        default = type(instance)()
        return default == instance or pickle.dumps(vars(default)) == pickle.dumps(vars(instance))
    return False
