"""An experiment as its author wrote it: a file or Python dicts, and overrides of them."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from jaxrl_bias.core.errors import UserError, located, match_name, require
from jaxrl_bias.experiment import user_code
from jaxrl_bias.experiment.axes import Section
from jaxrl_bias.experiment.objects import as_sections, storable, values_in
from jaxrl_bias.experiment.precedence import override, split_key

_PACKAGE = Path(__file__).parents[1]
# Inside the package in a wheel, beside it in a checkout.
BUNDLED = next(p for p in (_PACKAGE / "experiments", _PACKAGE.parent / "experiments") if p.is_dir())
MAX_FILE_BYTES = 16 * 2**20
REPLACED = "replaced"  # in a results folder, where earlier results are moved with their experiment


class Experiment:
    """The keyword arguments are an experiment file's keys, with dicts for its tables.

    Wherever a file has a name or a table for a rule, agent or environment, Python may give the
    object itself.
    """

    def __init__(self, /, **document: Any) -> None:
        self.document: Section = as_sections(
            {key.lower(): value for key, value in document.items()}
        )
        self.path: Path | None = None

    @classmethod
    def load(cls, source: "str | os.PathLike[str] | Experiment") -> "Experiment":
        """From a path, or the name of one of the bundled experiments."""
        if isinstance(source, Experiment):
            return source
        path = _find(os.fspath(source))
        with located(path):
            try:
                require(path.stat().st_size <= MAX_FILE_BYTES, "is larger than the limit of 16 MiB")
                experiment = cls(**tomllib.loads(path.read_text(encoding="utf-8-sig")))
            except UnicodeDecodeError:
                raise UserError("is not UTF-8 text; save it as UTF-8") from None
            except (OSError, tomllib.TOMLDecodeError) as error:
                raise UserError(f"cannot be read as TOML: {error}") from None
        experiment.path = path
        return experiment

    @classmethod
    def stored(cls, text: str, path: Path) -> "Experiment":
        """From the text that `to_toml` wrote for the file `path`."""
        experiment = cls(**tomllib.loads(text))
        experiment.path = path
        return experiment

    @property
    def name(self) -> str:
        return str(self.document.get("name", self.path.stem if self.path else "experiment"))

    @property
    def origin(self) -> str:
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

    def override(self, changes: Mapping[str, Any]) -> "Experiment":
        """A copy in which dotted keys such as "agents.EBQL.members" have the last word."""
        changed = Experiment(**self.document)
        changed.path = self.path
        for key, value in changes.items():
            with located(f"{self.origin}: {key}"):
                override(changed.document, split_key(key), as_sections(value))
        changed.document = as_sections(changed.document)
        return changed

    def to_toml(self, folder: Path | None = None) -> str:
        """A file that reruns this experiment from within `folder`."""
        document = {"name": self.name} | storable(self.document)
        if any(map(user_code.is_reference, values_in(document))):
            code = self.code_folder
            document["code_folder"] = (
                os.path.relpath(code, folder.resolve()) if folder else str(code)
            )
        return tomli_w.dumps(document)

    def __repr__(self) -> str:
        return self.to_toml()


def bundled_names() -> list[str]:
    return sorted(path.stem for path in BUNDLED.glob("*.toml"))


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
