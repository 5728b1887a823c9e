"""The table of where each configuration ended."""

import math

import numpy as np
import pandas as pd
import xarray as xr

from jaxrl_bias.analysis.final import (
    ending,
    estimate,
    final_estimate,
    final_records,
    lacks_rmse,
    measured_metrics,
)
from jaxrl_bias.analysis.intervals import medians
from jaxrl_bias.analysis.sizes import uncancelled
from jaxrl_bias.report.numbers import MISSING, interval_text, margin_text
from jaxrl_bias.results.dataset import infinite_runs, time_axis, users_metrics
from jaxrl_bias.results.naming import config_labels, panel_labels

_ONE_STATE_METRICS = ("bias", "variance", "action_error")
_TABLE_METRICS = (
    "regret", "eval_return", "absolute_bias", "bias", "legacy_bias", "rmse", "return_rmse",
    "legacy_rmse", "return", "optimal_action", "member_correlation", "clipped_share",
)  # fmt: skip


def final_table(dataset: xr.Dataset) -> pd.DataFrame:
    """Each configuration's final figures with their 95% intervals, as text."""
    if dataset.attrs["kind"] != "agents":
        return _study_table(dataset)
    dataset = uncancelled(dataset)
    end, unit, measured = ending(dataset), time_axis(dataset), measured_metrics(dataset)
    columns = {"agent": config_labels(dataset), "env": panel_labels(dataset)}
    if (end.record != dataset.sizes[unit] - 1).any() or not end.seeds.all():
        columns[unit] = _counts(np.where(end.seeds, dataset[unit].values[end.record], 0))
    for metric in (*_TABLE_METRICS, *users_metrics(dataset)):
        if (
            metric in measured
            and metric in dataset
            and (metric != "return_rmse" or lacks_rmse(dataset))
        ):
            columns[metric] = final_cells(dataset, metric)
    return pd.DataFrame(columns | {"seeds": _counts(end.seeds), "diverged": _counts(end.diverged)})


def _study_table(dataset: xr.Dataset) -> pd.DataFrame:
    """Each configuration at the most variables or the last step, with 95% intervals, as text."""
    columns = {"agent": config_labels(dataset), "env": panel_labels(dataset)}
    if dataset.attrs["kind"] == "estimators":
        columns["variables"] = [str(dataset["variables"].values[-1])] * dataset.sizes["config"]
        for metric in ("bias", "mse"):
            last = estimate(dataset, metric).at(np.s_[:, -1])
            columns[metric] = list(map(margin_text, last.value, last.margin()))
        counts = {"seeds": dataset["bias_count"].values[:, -1]}
    else:
        for metric in _ONE_STATE_METRICS:
            texts = map(interval_text, *medians(dataset[metric].values[:, :, -1]))
            columns[f"median {metric}"] = [text or MISSING for text in texts]
        end = ending(dataset)
        counts = {"seeds": end.seeds, "diverged": end.diverged}
    return pd.DataFrame(columns | {name: _counts(ns) for name, ns in counts.items()})


def final_cells(dataset: xr.Dataset, metric: str) -> list[str]:
    """A figure says so if it lacks runs that did not diverge, or is older than the last record."""
    end, unit, at = ending(dataset), time_axis(dataset), final_records(dataset, metric)
    counts, infinite = dataset[f"{metric}_count"].values[at], infinite_runs(dataset, metric)[at]
    final, cells = final_estimate(dataset, metric), []
    for config, (mean, margin) in enumerate(zip(final.value, final.margin(), strict=True)):
        count, runs, record = counts[config], end.seeds[config], at[1][config]
        remarks = {
            f"{count:,} of {runs:,} runs": count < runs - end.diverged[config],
            f"{infinite[config]:,} infinite": infinite[config],
            f"at {unit} {dataset[unit].values[record]:,}": record < end.record[config],
        }
        has_figure = infinite[config] or not math.isnan(mean)
        said = ", ".join(remark for remark, holds in remarks.items() if holds and has_figure)
        cells.append(margin_text(mean, margin) + (said and f" ({said})"))
    return cells


def _counts(numbers: np.ndarray) -> list[str]:
    return [f"{number:,}" for number in numbers]
