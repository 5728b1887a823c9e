"""A results folder on disk: atomic writes, one writer at a time, and nothing ever destroyed."""

import itertools
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock
import xarray as xr

from jaxrl_bias.core.errors import UserError, require
from jaxrl_bias.results.dataset import FORMAT_VERSION
from jaxrl_bias.results.migration import from_format_1
from jaxrl_bias.results.summary import summary_csv

log = logging.getLogger("jaxrl_bias")

RESULTS = "results.nc"
SUMMARY = "summary.csv"
EXPERIMENT = "experiment.toml"
REPORT = "report.html"
FIGURES = "figures"
PARAMETERS = "parameters"
CHECKPOINT = "checkpoint"
REPLACED = "replaced"
OWNED = (RESULTS, SUMMARY, EXPERIMENT, REPORT, FIGURES, PARAMETERS, CHECKPOINT)


def results_file(path: str | os.PathLike[str]) -> Path:
    file = Path(path).expanduser()
    file = file / RESULTS if file.is_dir() else file
    require(file.is_file(), f"{path}: no results here (looked for {file})")
    return file


def load(path: str | os.PathLike[str]) -> xr.Dataset:
    """The results in a folder that `run` wrote, or in a results.nc."""
    file = results_file(path)
    try:
        dataset = xr.load_dataset(file, engine="h5netcdf")
    except (OSError, ValueError) as error:
        raise UserError(f"{file}: not a readable results file ({error})") from error
    version = dataset.attrs.get("format_version", 0)
    require(version, f"{file}: not written by jaxrl_bias")
    require(
        version <= FORMAT_VERSION, f"{file}: has format {version}; upgrade jaxrl_bias to read it"
    )
    return from_format_1(dataset) if version == 1 else dataset


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    """After a crash or on a full disk, `path` is the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.partial")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_dataset(path: Path, dataset: xr.Dataset) -> None:
    # Built in memory, because HDF5 does not survive a full disk.
    write_atomically(path, dataset.to_netcdf(engine="h5netcdf"))


def publish(folder: Path, dataset: xr.Dataset) -> None:
    write_dataset(folder / RESULTS, dataset)
    write_atomically(folder / EXPERIMENT, dataset.attrs["experiment"].encode())
    write_atomically(folder / SUMMARY, summary_csv(dataset))


def occupied(folder: Path) -> bool:
    return any((folder / name).exists() for name in OWNED)


def make_way(folder: Path, overwrite: bool) -> Path | None:
    """Clear what a run would replace. Returns where it was moved to, if anywhere."""
    if overwrite and (folder / RESULTS).exists():
        for path in (folder / name for name in OWNED if name != EXPERIMENT):
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        return None
    if not occupied(folder):
        return None
    places = (folder / REPLACED / str(number) for number in itertools.count(1))
    place = next(place for place in places if not place.exists())
    place.mkdir(parents=True)
    for name in OWNED:
        if (folder / name).exists():
            (folder / name).rename(place / name)
    log.warning("Earlier results were moved to %s", place)
    return place


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the folder's only writer. The system frees the lock if the process dies."""
    require(folder.is_dir() or not folder.exists(), f"{folder} is a file, not a folder")
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock", blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UserError(
            f"{folder} is being written by another process; wait for it, or give another --out"
        ) from None
    try:
        yield
    finally:
        lock.release()
