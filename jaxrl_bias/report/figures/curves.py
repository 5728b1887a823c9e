"""A metric over the course of training."""

import numpy as np
import xarray as xr

from jaxrl_bias.analysis.final import estimate
from jaxrl_bias.analysis.intervals import Estimate
from jaxrl_bias.analysis.sizes import SIGNED, size_name
from jaxrl_bias.report.cautions import figure_cautions
from jaxrl_bias.report.figures.panels import Panel, Series
from jaxrl_bias.report.figures.selection import Selection
from jaxrl_bias.results.dataset import time_axis
from jaxrl_bias.results.naming import metric_title, start_label

_ERRORS = ("regret", "rmse", "target_rmse", *SIGNED, *map(size_name, SIGNED))
_TRUTHS = {"optimal_action": 1.0} | dict.fromkeys(_ERRORS, 0.0)


def curve_panels(dataset: xr.Dataset, metric: str, selection: Selection) -> dict[str, list[Panel]]:
    """By environment: one panel, or one for each start. Members share their agent's panel."""
    unit = time_axis(dataset)
    times, estimates = dataset[unit].values, estimate(dataset, metric)
    by_start = metric.endswith("_by_start")
    if estimates.value.ndim == 2:
        estimates = estimates.at((..., None))
    elif not by_start:  # a band for every member would hide them all
        estimates = estimates._replace(error=np.full_like(estimates.error, np.nan))

    def curve(label: str, y: Estimate) -> Series:
        present = np.isfinite(y.value)
        return Series(label, selection.looks[label], times[present], y.at(present))

    panels, cautions = {}, figure_cautions(dataset, metric, selection.configs())
    for place, own in selection.panels.items():
        labelled = [(label, config) for label, configs in own.items() for config in configs]
        configs = [config for _, config in labelled]
        counts = dataset[f"{metric}_count"].values[configs]
        present = np.flatnonzero(counts.any((0, 1))).tolist()
        parts = [
            [curve(label, estimates.at(np.s_[config, :, part])) for label, config in labelled]
            for part in present
        ]
        blank = blank_panel(dataset, metric, configs, place, unit.capitalize())
        blank = blank._replace(cautions=cautions)
        if by_start:
            names = [start_label(dataset, configs[0], part) for part in present]
            panels[place] = [
                blank._replace(subtitle=name, series=series)
                for name, series in zip(names, parts, strict=True)
            ]
        else:
            panels[place] = [blank._replace(series=[one for part in parts for one in part])]
    return panels


def blank_panel(
    dataset: xr.Dataset, metric: str, configs: list[int], title: str, x_label: str
) -> Panel:
    """A metric's panel with its true values and no series yet."""
    name = metric.removesuffix("_by_start")
    truths = [_TRUTHS[name]] if name in _TRUTHS else []
    if metric == "value" and "v_star" in dataset:
        truths = [v for v in dataset["v_star"].values[configs].tolist() if np.isfinite(v)]
    is_share = name in ("optimal_action", "diverged")
    return Panel(title, x_label, metric_title(metric), [], truths, is_share=is_share)
