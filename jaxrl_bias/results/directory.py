"""A results folder's files. We rewrite or remove only those that we wrote, and never half a file.

A file with a name that anyone might choose is ours if the ledger lists its very content. The many
files of parameters, states and arrays have hashes for names, and are known by those.
"""

import io
import itertools
import json
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import filelock
import numpy as np
import xarray as xr

from jaxrl_bias.core.digests import digest
from jaxrl_bias.core.errors import UserError, require
from jaxrl_bias.experiment import REPLACED
from jaxrl_bias.experiment.arrays import FILE_NAME
from jaxrl_bias.results.store import RESULTS, load, to_bytes
from jaxrl_bias.results.summary import summary_csv

log = logging.getLogger("jaxrl_bias")

SUMMARY, REPORT, FIGURES = "summary.csv", "report.html", "figures"
EXPERIMENT, OUR_EXPERIMENT = "experiment.toml", "experiment.used.toml"
PARAMETERS, STATES, ARRAYS = "parameters", "states", "arrays"
CHECKPOINT, TENSORBOARD = "checkpoint", "tensorboard"
LOCK = ".lock"

_LEDGER = ".written.json"
_SUBFOLDERS = CHECKPOINT, STATES, PARAMETERS, ARRAYS, FIGURES, REPLACED
_ELSEWHERE = "move it, or give another --out"
_HASH = "[0-9a-f]{24}"
_HASHED = {
    PARAMETERS: re.compile(rf"{_HASH}(-[0-9a-f]{{8}})?/\d+\.msgpack"),
    STATES: re.compile(rf"{_HASH}\.(final|wave)"),
    ARRAYS: re.compile(rf"{_HASH}\.npy"),
}

Contents = Mapping[str, bytes | memoryview]  # by the file's name within the folder


class Directory:
    def __init__(self, path: Path, needs_ledger: bool = False) -> None:
        """Unless it `needs_ledger`, results that were stored without one count as ours."""
        self.path, self.needs_ledger = path, needs_ledger
        self._aside: Path | None = None

    def listed(self) -> list[str]:
        """The files in the ledger that are still as we wrote them."""
        return [name for name, digests in self._ledger().items() if self._digest(name) in digests]

    def hashed(self, *subfolders: str) -> list[str]:
        """Our files in these subfolders, or in all three."""
        return [
            file.relative_to(self.path).as_posix()
            for subfolder in subfolders or _HASHED
            for file in sorted((self.path / subfolder).rglob("*"))
            if _HASHED[subfolder].fullmatch(file.relative_to(self.path / subfolder).as_posix())
        ]

    def read(self, name: str = RESULTS) -> list[xr.Dataset]:
        """The dataset in a file that we wrote, or none if there is no such file."""
        return [load(self.path / name)] if self.is_ours(name) else []

    def is_ours(self, name: str) -> bool:
        return self._digest(name) in self._ledger().get(name, ())

    def contents(self, dataset: xr.Dataset) -> Contents:
        """The files that hold a dataset. The user's own experiment.toml is left as it is."""
        name = OUR_EXPERIMENT if self._has_users(EXPERIMENT) else EXPERIMENT
        return {
            RESULTS: to_bytes(dataset),
            SUMMARY: summary_csv(dataset),
            name: dataset.attrs["experiment"].encode(),
        }

    def write(
        self, contents: Contents, before_replacing: Callable[[], None] = lambda: None
    ) -> None:
        """Write all of the files, or on a full disk none. Another's file in the way is moved aside.

        `before_replacing` is called once they are all safely on the disk.
        """
        with ExitStack() as stack:
            drafts = {name: stack.enter_context(_draft(self.path / name)) for name in contents}
            for name, draft in drafts.items():
                with _synced(draft) as file:
                    file.write(contents[name])
            ours = {name: [self._digest(name)] for name in self.listed()}
            new = {name: [*ours.get(name, ()), digest(contents[name])] for name in contents}
            with atomically(self.path / _LEDGER) as file:
                file.write(json.dumps(ours | new).encode())
            before_replacing()
            for name, draft in drafts.items():
                if name not in ours and (self.path / name).exists():
                    log.warning("Your %s was in the way, and is now in %s", name, self.aside())
                    move(self.path / name, self.aside() / name)
                draft.replace(self.path / name)

    def write_arrays(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name, array in arrays.items():
            if not (self.path / name).exists():
                content = io.BytesIO()
                np.save(content, array)
                with atomically(self.path / name) as file:
                    file.write(content.getbuffer())

    def replace_results(
        self, dataset: xr.Dataset, is_wanted: Callable[[str], bool], set_aside: bool
    ) -> None:
        """Put complete results in the place of the earlier ones, which stay until then.

        Of the hashed files, those that the new results need stay. All else goes with the old.
        """
        contents, old = self.contents(dataset), self.listed()
        is_same = RESULTS in old and self._digest(RESULTS) == digest(contents[RESULTS])
        hashed = self.hashed()
        wanted = {*filter(is_wanted, hashed), *self._arrays_of_the_users_experiment()}
        unwanted = [name for name in hashed if name not in wanted]
        if set_aside:
            self.copy_aside([name for name in hashed if name in wanted])

        def clear() -> None:
            if set_aside:
                self.move_aside([*old, *unwanted])
            else:
                self.remove([name for name in old if name not in contents and not is_same])
                self.remove(unwanted)

        self.write(contents, clear)

    def aside(self) -> Path:
        """A new `replaced/<n>`, and the same one from then on."""
        places = (self.path / REPLACED / str(number) for number in itertools.count(1))
        self._aside = self._aside or next(place for place in places if not place.exists())
        return self._aside

    def copy_aside(self, names: list[str]) -> None:
        """What both the earlier results and the new ones need. Final states are not worth it."""
        for name in names:
            if STATES not in Path(name).parts:
                (self.aside() / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self.path / name, self.aside() / name)

    def move_aside(self, names: list[str]) -> None:
        for name in names:
            move(self.path / name, self.aside() / name)
        self._remove_empty_folders(names)
        log.warning("Earlier results were moved to %s", self.aside())

    def remove(self, names: list[str]) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)
        self._remove_empty_folders(names)

    def all_files(self) -> list[str]:
        """Ours, the ledger and the drafts that a killed process left included."""
        drafts = (file.relative_to(self.path) for file in self.path.rglob(".*.jaxrl_bias"))
        ledger = [_LEDGER] if (self.path / _LEDGER).exists() else []
        return [*self.listed(), *self.hashed(), *map(str, drafts), *ledger]

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the folder's only writer. The system frees the lock if the process dies."""
        for folder in (self.path, *(self.path / name for name in _SUBFOLDERS)):
            require(not folder.is_file(), f"{folder} is a file, not a folder; {_ELSEWHERE}")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = filelock.FileLock(self.path / LOCK, blocking=False).acquire()
        except filelock.Timeout:
            raise UserError(
                f"{self.path} is being written by another process; "
                "wait for it, or give another --out"
            ) from None
        with held:
            yield

    def _ledger(self) -> dict[str, list[str | None]]:
        with suppress(FileNotFoundError, ValueError):  # a damaged ledger is as good as none
            return json.loads((self.path / _LEDGER).read_bytes())
        names = [] if self.needs_ledger else self._recognised()
        return {name: [self._digest(name)] for name in names}

    def _arrays_of_the_users_experiment(self) -> list[str]:
        """They may have edited our experiment.toml, which makes it theirs and needs its arrays."""
        if not self._has_users(EXPERIMENT):
            return []
        return FILE_NAME.findall((self.path / EXPERIMENT).read_text("utf-8", "replace"))

    def _has_users(self, name: str) -> bool:
        return (self.path / name).is_file() and not self.is_ours(name)

    def _recognised(self) -> list[str]:
        """Our files where there is no ledger: in an early release's folder, or in a copy."""
        try:
            dataset = load(self.path / RESULTS)
        except UserError:
            return []
        expected = {SUMMARY: summary_csv(dataset), EXPERIMENT: dataset.attrs["experiment"].encode()}
        names = [name for name, text in expected.items() if self._digest(name) == digest(text)]
        page = (self.path / REPORT).read_bytes() if (self.path / REPORT).is_file() else b""
        if b"jaxrl_bias</title>" in page:
            stems = map(bytes.decode, re.findall(rb"<code>(figures/\w+)\.pdf</code>", page))
            names += [REPORT, *(f"{stem}.{kind}" for stem in stems for kind in ("pdf", "svg"))]
        return [RESULTS, *(name for name in names if (self.path / name).is_file())]

    def _digest(self, name: str) -> str | None:
        return digest((self.path / name).read_bytes()) if (self.path / name).is_file() else None

    def _remove_empty_folders(self, names: list[str]) -> None:
        folders = {parent for name in names for parent in Path(name).parents[:-1]}
        for folder in sorted(folders, reverse=True):
            with suppress(OSError):  # it holds something else
                (self.path / folder).rmdir()


@contextmanager
def atomically(path: Path) -> Iterator[BinaryIO]:
    """After a crash or on a full disk, `path` is the old file or the new one, never a part."""
    with _draft(path) as draft:
        with _synced(draft) as file:
            yield file
        draft.replace(path)


def move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(source, target)  # a subfolder may be a link to another disk


@contextmanager
def _draft(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.jaxrl_bias")
    try:
        yield draft
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def _synced(path: Path) -> Iterator[BinaryIO]:
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
