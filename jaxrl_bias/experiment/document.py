"""An experiment as its author wrote it: a file or Python dicts, and overrides of them."""

import copy
import itertools
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from jaxrl_bias.agents import AGENTS, Agent
from jaxrl_bias.core.errors import UserError, located, match_name, require
from jaxrl_bias.core.settings import field_hints, is_settings_class
from jaxrl_bias.experiment import REPLACED, arrays, user_code
from jaxrl_bias.experiment.axes import Section
from jaxrl_bias.experiment.objects import as_sections, is_code, storable, values_in
from jaxrl_bias.experiment.precedence import gives, override, split_key, strength, subsection
from jaxrl_bias.rules import RULES

_PACKAGE = Path(__file__).parents[1]
# Inside the package in a wheel, beside it in a checkout.
BUNDLED = next(p for p in (_PACKAGE / "experiments", _PACKAGE.parent / "experiments") if p.is_dir())
MAX_FILE_BYTES = 16 * 2**20


class Experiment:
    """The keyword arguments are an experiment file's keys, with dicts for its tables.

    Wherever a file has a name or a table for a rule, agent or environment, Python may give the
    object itself.
    """

    def __init__(self, /, **document: Any) -> None:
        self.document = _normalised(document)
        self.path: Path | None = None
        self._apply_label_names(subsection(self.document, ("agents",)))

    @classmethod
    def load(cls, source: "str | os.PathLike[str] | Experiment") -> "Experiment":
        """From a path, or the name of one of the bundled experiments."""
        if isinstance(source, Experiment):
            return source
        path = _find(os.fspath(source))
        with located(path):
            try:
                require(path.stat().st_size <= MAX_FILE_BYTES, "is larger than the limit of 16 MiB")
                document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
            except UnicodeDecodeError:
                raise UserError("is not UTF-8 text; save it as UTF-8") from None
            except (OSError, tomllib.TOMLDecodeError) as error:
                raise UserError(f"cannot be read as TOML: {error}") from None
            experiment = cls(**arrays.loaded(document, path.parent))
        experiment.path = path
        return experiment

    @classmethod
    def stored(cls, text: str, path: Path) -> "Experiment":
        """From the text that `to_toml` wrote for the file `path`, whose labels imply nothing."""
        experiment = cls()
        with located(path):
            experiment.document = _normalised(arrays.loaded(tomllib.loads(text), path.parent))
        experiment.path = path
        return experiment

    @property
    def name(self) -> str:
        return str(self.document.get("name", self.path.stem if self.path else "experiment"))

    @property
    def location(self) -> str:
        """What an error message calls it."""
        return str(self.path or self.name)

    @property
    def kind(self) -> str:
        return str(self.document.get("kind", "agents")).lower()

    @property
    def code_folder(self) -> Path:
        """Where `module:name` is looked for first."""
        beside = self.path.parent if self.path else Path()
        if "code_folder" in self.document and beside.parent.name == REPLACED:
            beside = beside.parent.parent  # where it was written, before it was set aside
        return (beside / str(self.document.get("code_folder", "."))).resolve()

    @contextmanager
    def reading_code(self) -> Iterator[None]:
        """Inside, the user's own code is what it is now, whatever was imported or traced before."""
        values = list(values_in(self.document))
        with ExitStack() as stack:
            if has_references := any(map(user_code.names_a_module, values)):
                for cls in filter(is_settings_class, values):
                    field_hints(cls)  # which may need its module, and that is about to be hidden
                stack.enter_context(user_code.modules_from(self.code_folder))
            if has_references or any(map(is_code, values)):
                stack.enter_context(user_code.traced_anew())
            yield

    def override(self, changes: Mapping[str, Any]) -> "Experiment":
        """A copy in which dotted keys such as "agents.EBQL.members" have the last word."""
        changed = copy.copy(self)
        changed.document = _normalised(self.document)
        with located(self.location):
            paths = {key: split_key(key) for key in changes}
        for key in sorted(changes, key=lambda key: strength(paths[key])):
            with located(f"{self.location}: {key}"):
                value = arrays.loaded(changes[key], self.path.parent if self.path else Path())
                before = dict(subsection(changed.document, ("agents",)))
                if isinstance(value, Mapping | Agent):
                    value = as_sections(value, within=paths[key][-1])
                override(changed.document, paths[key], value)
                agents = subsection(changed.document, ("agents",))
                changed._apply_label_names(
                    {k: v for k, v in agents.items() if v is not before.get(k)}
                )
        changed.document = _normalised(changed.document)
        return changed

    def to_toml(self, folder: Path | None = None) -> str:
        """A file that reruns this experiment from within `folder`, or that says that it cannot.

        In a folder, large arrays go by the names that `large_arrays` gives them.
        """
        large: Any = arrays.file_name if folder else np.ndarray.tolist
        document = {"name": self.name} | storable(self.document, large)
        values = list(values_in(document))
        if any(map(user_code.names_a_module, values)):
            code = self.code_folder
            document["code_folder"] = (
                os.path.relpath(code, folder.resolve()) if folder else str(code)
            )
        warnings = (
            f"# This file cannot rerun the experiment: {value!r} was a Python object.\n"
            for value in dict.fromkeys(filter(user_code.is_description, values))
        )
        return "".join(warnings) + tomli_w.dumps(document)

    def large_arrays(self) -> dict[str, np.ndarray]:
        found: list[np.ndarray] = []
        storable(self.document, found.append)
        return {arrays.file_name(array): array for array in found}

    def _apply_label_names(self, agents: Section) -> None:
        """Write down the rule or the type that a label names, unless its section gives one."""
        known: Section = {"rule": RULES} | ({"type": AGENTS} if self.kind == "agents" else {})
        for (label, section), key in itertools.product(agents.items(), known):
            names = [name for name in known[key] if _letters(name) == _letters(label)]
            if names and isinstance(section, dict) and not gives(section, key):
                section[key] = names[0]

    def __repr__(self) -> str:
        return self.to_toml()


def bundled_names() -> list[str]:
    return sorted(path.stem for path in BUNDLED.glob("*.toml"))


def _normalised(document: Section) -> Section:
    """A copy with sections in place of objects, and in place of an environment's bare name."""
    document = as_sections({key.lower(): value for key, value in document.items()})
    if not isinstance(document.get("env", {}), dict):
        document["env"] = {"name": document["env"]}
    return document


def _letters(name: str) -> str:
    return re.sub(r"[-_\s]", "", name).casefold()


def _find(source: str) -> Path:
    """The user's own file comes before a bundled one of the same name."""
    path = Path(source).expanduser()
    is_bare = path.name == source
    places = [path, Path(f"{path}.toml"), *[Path("experiments", f"{path}.toml")] * is_bare]
    if found := next(filter(Path.is_file, places), None):
        return found
    require(is_bare, f"{source}: no such file")
    name = match_name(source.removesuffix(".toml"), bundled_names(), "file or experiment")
    return BUNDLED / f"{name}.toml"
