"""A dataset as a netCDF file, and back, whichever release wrote it."""

import os
from pathlib import Path

import xarray as xr

from jaxrl_bias.core.errors import UserError, require
from jaxrl_bias.results.dataset import FORMAT_VERSION
from jaxrl_bias.results.migration import from_format_1

RESULTS = "results.nc"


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


def to_bytes(dataset: xr.Dataset) -> memoryview:
    """Built in memory, because HDF5 does not survive a full disk."""
    return dataset.to_netcdf(engine="h5netcdf")
