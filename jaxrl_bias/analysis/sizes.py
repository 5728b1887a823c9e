"""The sizes of signed errors. Signs cancel in a mean, so nothing is ranked by one."""

import numpy as np
import xarray as xr

from jaxrl_bias.core.errors import require
from jaxrl_bias.results.dataset import STATISTICS, has_values, statistics_of_curves

SIGNED = ("bias", "value_error", "target_bias", "normalized_bias")


def size_name(metric: str) -> str:
    return f"absolute_{metric}"


def cancels(dataset: xr.Dataset) -> np.ndarray:
    """[config]: whether one run's signed error is already a mean over several start states."""
    if "several_starts" not in dataset:
        return np.zeros(dataset.sizes["config"], bool)
    return dataset["several_starts"].values == 1


def ranked_by(dataset: xr.Dataset, metric: str) -> tuple[xr.Dataset, str]:
    """A dataset and its metric that ranks runs as `metric` should: for a signed error, its size.

    A finite MDP records that size, state by state. Elsewhere it is taken from each run's curve.
    """
    if metric not in SIGNED:
        return dataset, metric
    name = size_name(metric)
    lacks = ~has_values(dataset, name)
    require(
        not (lacks & cancels(dataset) & has_values(dataset, metric)).any(),
        f"{metric} cancels between start states here, and {name} is missing; "
        "keep it in a selection, rank by rmse, or run older results again",
    )
    sizes = abs(dataset[metric].variable)
    derived = {name: sizes, **statistics_of_curves(name, sizes)}
    where = xr.Variable("config", lacks)
    return dataset.assign(
        {n: x.where(where, dataset[n].variable) if n in dataset else x for n, x in derived.items()}
    ), name


def uncancelled(dataset: xr.Dataset) -> xr.Dataset:
    """What a report shows: sizes where start states could cancel, and signed errors elsewhere."""
    several, shown = xr.Variable("config", cancels(dataset)), {}
    for metric in SIGNED:
        for name, is_shown in ((metric, ~several), (size_name(metric), several)):
            for part in STATISTICS:
                if (variable := dataset.variables.get(f"{name}_{part}")) is not None:
                    blank = np.nan if variable.dtype.kind == "f" else 0
                    shown[f"{name}_{part}"] = variable.where(is_shown, blank)
    return dataset.assign(shown)
