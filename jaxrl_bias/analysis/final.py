"""Means over seeds, and where each configuration ended."""

from typing import NamedTuple

import numpy as np
import xarray as xr

from jaxrl_bias.analysis.intervals import Estimate
from jaxrl_bias.results.dataset import has_values, metric_names


class Ending(NamedTuple):
    """For each configuration, the last record that any run has reached."""

    record: np.ndarray
    seeds: np.ndarray  # how many runs have reached it
    diverged: np.ndarray  # how many of those have diverged


def estimate(dataset: xr.Dataset, metric: str) -> Estimate:
    """[configs, records, ...], over all seeds."""
    return Estimate(*(dataset[f"{metric}_{part}"].values for part in ("mean", "sem", "count")))


def ending(dataset: xr.Dataset) -> Ending:
    count, share = dataset["diverged_count"].values, dataset["diverged_mean"].fillna(0).values
    last = _last(count > 0)
    return Ending(last[1], count[last], np.rint(count * share)[last].astype(int))


def runs_begun(dataset: xr.Dataset) -> np.ndarray:
    """[configs]: how many runs a mean would cover if none were missing."""
    always_measured = "bias" if dataset.attrs.get("kind") == "estimators" else "diverged"
    return dataset[f"{always_measured}_count"].values.max(1)


def final_records(dataset: xr.Dataset, metric: str) -> tuple[np.ndarray, np.ndarray]:
    """The index of each configuration's latest record at which any run has a value."""
    return _last(dataset[f"{metric}_count"].values > 0)


def final_estimate(dataset: xr.Dataset, metric: str) -> Estimate:
    """[configs]: the latest that was measured, or NaN where every run has diverged since."""
    latest = estimate(dataset, metric).at(final_records(dataset, metric))
    end = ending(dataset)
    return Estimate(*np.where(end.diverged < end.seeds, latest, np.nan))


def measured_metrics(dataset: xr.Dataset) -> list[str]:
    """The metrics that have a value somewhere."""
    return [name for name in metric_names(dataset) if has_values(dataset, name).any()]


def lacks_rmse(dataset: xr.Dataset) -> bool:
    """Whether `return_rmse` must stand in for it somewhere, as on simulators on the host."""
    return bool((has_values(dataset, "return_rmse") & ~has_values(dataset, "rmse")).any())


def _last(present: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The index of each row's last true entry."""
    rows, columns = present.shape
    return np.arange(rows), columns - 1 - present[:, ::-1].argmax(1)
