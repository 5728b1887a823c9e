"""Means over seeds with their 95% intervals, and where each configuration ended."""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import stdtrit

from jaxrl_bias.analysis.medians import last_medians, median_text
from jaxrl_bias.analysis.sizes import uncancelled
from jaxrl_bias.report.text import MISSING
from jaxrl_bias.results.dataset import infinite_runs, metric_names, time_axis, users_metrics
from jaxrl_bias.results.naming import config_labels, panel_labels

_ONE_STATE_METRICS = ("bias", "variance", "action_error")
_TABLE_METRICS = (
    "regret", "eval_return", "absolute_bias", "bias", "legacy_bias", "rmse", "return_rmse",
    "legacy_rmse", "return", "optimal_action", "member_correlation", "clipped_share",
)  # fmt: skip


class Estimate(NamedTuple):
    mean: np.ndarray
    margin: np.ndarray  # half of the 95% Student-t interval; NaN with fewer than two seeds

    def at(self, index: Any) -> "Estimate":
        return Estimate(self.mean[index], self.margin[index])


class Ending(NamedTuple):
    """For each configuration, the last record that any run has reached."""

    record: np.ndarray
    seeds: np.ndarray  # how many runs have reached it
    diverged: np.ndarray  # how many of those have diverged


def estimate(dataset: xr.Dataset, metric: str) -> Estimate:
    """[configs, records, ...], over all seeds."""
    mean, sem, count = (dataset[f"{metric}_{part}"].values for part in ("mean", "sem", "count"))
    counts, places = np.unique(count, return_inverse=True)  # the quantile is slow; counts are few
    return Estimate(mean, sem * stdtrit(counts - 1, 0.975)[places])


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
    return [name for name in metric_names(dataset) if dataset[f"{name}_count"].values.any()]


def lacks_rmse(dataset: xr.Dataset) -> bool:
    """Whether `return_rmse` must stand in for it somewhere, as on envpool."""
    sampled, own = (dataset[f"{n}_count"].values.any(1) for n in ("return_rmse", "rmse"))
    return bool((sampled & ~own).any())


def final_table(dataset: xr.Dataset) -> pd.DataFrame:
    """Each configuration's final figures with their 95% intervals, as text."""
    if dataset.attrs["kind"] != "agents":
        return study_table(dataset)
    dataset = uncancelled(dataset)
    end, unit, measured = ending(dataset), time_axis(dataset), measured_metrics(dataset)
    columns = {"agent": config_labels(dataset), "env": panel_labels(dataset)}
    if (end.record != dataset.sizes[unit] - 1).any() or not end.seeds.all():
        columns[unit] = _counts(np.where(end.seeds, dataset[unit].values[end.record], 0))
    for metric in (*_TABLE_METRICS, *users_metrics(dataset)):
        if metric in measured and (metric != "return_rmse" or lacks_rmse(dataset)):
            columns[metric] = _final_cells(dataset, metric)
    return pd.DataFrame(columns | {"seeds": _counts(end.seeds), "diverged": _counts(end.diverged)})


def study_table(dataset: xr.Dataset) -> pd.DataFrame:
    """Each configuration at the most variables or the last step, with 95% intervals, as text."""
    columns = {"agent": config_labels(dataset), "env": panel_labels(dataset)}
    if dataset.attrs["kind"] == "estimators":
        columns["variables"] = [str(dataset["variables"].values[-1])] * dataset.sizes["config"]
        for metric in ("bias", "mse"):
            last = estimate(dataset, metric).at(np.s_[:, -1])
            columns[metric] = list(map(interval_text, *last))
        counts = {"seeds": dataset["bias_count"].values[:, -1]}
    else:
        for metric in _ONE_STATE_METRICS:
            columns[f"median {metric}"] = list(map(median_text, *last_medians(dataset, metric)))
        end = ending(dataset)
        counts = {"seeds": end.seeds, "diverged": end.diverged}
    return pd.DataFrame(columns | {name: [f"{n:,}" for n in ns] for name, ns in counts.items()})


def interval_text(mean: float, margin: float) -> str:
    """As in "0.123 ± 0.004": the digits that the margin leaves meaningful, and at most five."""
    if math.isnan(mean):
        return MISSING
    if not margin > 0:
        return f"{mean:z.5g} ± 0" if margin == 0 else f"{mean:z.4g}"
    size = max(abs(mean), margin)
    if not 1e-5 < size < 1e7:
        return f"{mean:z.3g} ± {margin:.2g}"
    decimals = max(-math.floor(math.log10(max(margin / 2, size / 1e4))), 0)
    return f"{mean:z.{decimals}f} ± {margin:.{decimals}f}"


def _final_cells(dataset: xr.Dataset, metric: str) -> list[str]:
    """A figure says so if it lacks runs that did not diverge, or is older than the last record."""
    end, unit, at = ending(dataset), time_axis(dataset), final_records(dataset, metric)
    counts, infinite = dataset[f"{metric}_count"].values[at], infinite_runs(dataset, metric)[at]
    cells = []
    for config, (mean, margin) in enumerate(zip(*final_estimate(dataset, metric), strict=True)):
        count, runs, record = counts[config], end.seeds[config], at[1][config]
        remarks = {
            f"{count:,} of {runs:,} runs": count < runs - end.diverged[config],
            f"{infinite[config]:,} infinite": infinite[config],
            f"at {unit} {dataset[unit].values[record]:,}": record < end.record[config],
        }
        has_figure = infinite[config] or not math.isnan(mean)
        said = ", ".join(remark for remark, holds in remarks.items() if holds and has_figure)
        cells.append(interval_text(mean, margin) + (said and f" ({said})"))
    return cells


def _last(present: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The index of each row's last true entry."""
    rows, columns = present.shape
    return np.arange(rows), columns - 1 - present[:, ::-1].argmax(1)


def _counts(numbers: np.ndarray) -> list[str]:
    return [f"{number:,}" for number in numbers]
