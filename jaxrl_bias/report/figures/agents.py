"""The figures that the report of an experiment with agents holds, and their captions."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain, combinations

import numpy as np
import xarray as xr

from jaxrl_bias.analysis.final import ending, lacks_rmse, measured_metrics
from jaxrl_bias.analysis.sizes import uncancelled
from jaxrl_bias.report.figures.curves import curve_panels
from jaxrl_bias.report.figures.maps import draw_maps, find_leads
from jaxrl_bias.report.figures.panels import Panel, draw_rows
from jaxrl_bias.report.figures.selection import MOST_PANELS, Selection, select
from jaxrl_bias.report.figures.sheet import FULL_WIDTH, in_rows
from jaxrl_bias.report.figures.style import ReportFigure
from jaxrl_bias.report.figures.sweeps import sweep_panels
from jaxrl_bias.report.figures.values import value_panels
from jaxrl_bias.results.dataset import TABLE, swept_names
from jaxrl_bias.results.naming import (
    metric_title,
    panel_labels,
    setting_texts,
    setting_title,
    swept_values,
)

_MOST_DETAILED_PANELS = 5
_SAMPLED_PANELS = 3
_BANDS = "Lines are means over seeds, and bands their 95% intervals."
_BY_START = [f"{name}_by_start" for name in ("value", "value_error", "bias", "optimal_action")]
_READINGS = {
    "regret": "Regret is what the greedy policy loses against the best one.",
    "absolute_bias": "Absolute bias is taken start by start, so that starts cannot cancel.",
    "bias": "Errors of opposite sign cancel in the bias, but not in the RMSE.",
    "return_rmse": "The RMSE against returns includes their noise.",
}


def agent_figures(dataset: xr.Dataset) -> Iterator[ReportFigure]:
    dataset = uncancelled(dataset)
    measured = measured_metrics(dataset)
    headline = _headline_metrics(dataset, measured)
    if not measured:
        return
    detailed = _all_or_sample(dataset, _MOST_DETAILED_PANELS)
    yield _overview(dataset, headline)
    if "bias_by_start" in measured:
        yield _by_start(dataset, measured, detailed)
    varied = [name for name in swept_names(dataset) if len(swept_values(dataset, name)) > 1]
    if pair := _map_settings(dataset, varied):
        yield from (
            _map(dataset, metric, *pair) for metric in headline if not metric.endswith("bias")
        )
    yield from (_sweep(dataset, headline, setting) for setting in varied)
    if f"{TABLE}_mean" in dataset and "q_star" in dataset:
        yield from _values(dataset, detailed)
    rest = [name for name in measured if name not in headline and name not in _BY_START]
    if rest := [name for name in rest if name != "diverged" or ending(dataset).diverged.any()]:
        yield _diagnostics(dataset, rest, detailed)


def _headline_metrics(dataset: xr.Dataset, measured: Sequence[str]) -> list[str]:
    """The errors, which are only ever shown together, and the best measure of performance."""
    stand_in = ["return_rmse"] if "return_rmse" in measured and lacks_rmse(dataset) else []
    errors = [name for name in ("absolute_bias", "bias", "rmse", *stand_in) if name in measured]
    if "regret" in measured:
        return ["regret", *errors, *{"eval_return"}.intersection(measured)]
    scores = ("optimal_action", "eval_return", "return", "diverged")
    return errors + [name for name in scores if name in measured][:1]


def _all_or_sample(dataset: xr.Dataset, most: int, without: Sequence[str] = ()) -> Selection:
    """Every environment if there are at most so many, or else just a few to give the idea."""
    fits = len(set(panel_labels(dataset, without))) <= most
    return select(dataset, without=without, most_panels=most if fits else _SAMPLED_PANELS)


def _overview(dataset: xr.Dataset, metrics: Sequence[str]) -> ReportFigure:
    selection = _all_or_sample(dataset, MOST_PANELS)
    figure = draw_rows(_curve_rows(dataset, metrics, selection), selection.note)
    caption = " ".join([_BANDS, *(_READINGS[metric] for metric in metrics if metric in _READINGS)])
    return ReportFigure("overview", "Overview", caption, figure)


def _by_start(dataset: xr.Dataset, measured: Sequence[str], selection: Selection) -> ReportFigure:
    metrics = [name for name in ("bias_by_start", "optimal_action_by_start") if name in measured]
    by_metric = [curve_panels(dataset, metric, selection) for metric in metrics]
    lines = [panels[place] for place in selection.panels for panels in by_metric]
    rows = [row for line in lines if line for row in in_rows(line, 6)]
    caption = f"Each start state by itself: on the meta chain, each chain. {_BANDS}"
    figure = draw_rows(rows, selection.note, share_y=True)
    return ReportFigure("by_start", "Start by start", caption, figure)


def _values(dataset: xr.Dataset, selection: Selection) -> Iterator[ReportFigure]:
    if rows := [[panel] for panel in value_panels(dataset, selection)]:
        caption = "The acting values at the end of training, as means over seeds, beside Q*."
        figure = draw_rows(rows, selection.note, width=FULL_WIDTH)
        yield ReportFigure("values", "Learnt values", caption, figure)


def _sweep(dataset: xr.Dataset, metrics: Sequence[str], setting: str) -> ReportFigure:
    selection = _all_or_sample(dataset, _MOST_DETAILED_PANELS, without=[setting])
    columns = [sweep_panels(dataset, metric, setting, selection) for metric in metrics]
    rows = [[panel for panel in row if _has_figures(panel)] for row in zip(*columns, strict=True)]
    figure = draw_rows([row for row in rows if row] or [columns[0][:1]], selection.note)
    caption = "Final means with their 95% intervals."
    if not all(setting_texts(dataset, setting)):
        caption += f" Level lines are the agents that do not sweep {setting}."
    return ReportFigure(
        _stem(f"sweep_{setting}"), f"Against {setting_title(setting)}", caption, figure
    )


def _map(dataset: xr.Dataset, metric: str, x: str, y: str) -> ReportFigure:
    found = find_leads(dataset, metric, x, y)
    caption = "The final mean, at the best of any other swept settings."
    if len(found.looks) > 1:
        caption = (
            "The agent that ends best, each at the best of its other swept settings. A pale, "
            "crossed cell has a lead within the 95% margins, or a leader with diverged runs. "
            "The margins are not corrected for the number of cells."
        )
    title = f"{metric_title(metric)} over {setting_title(x)} and {setting_title(y)}"
    return ReportFigure(f"map_{metric}", title, caption, draw_maps(found))


def _diagnostics(dataset: xr.Dataset, metrics: Sequence[str], selection: Selection) -> ReportFigure:
    caption = _BANDS
    if any(dataset[f"{metric}_mean"].ndim > 2 for metric in metrics):
        caption += " A vector, as one by member, has a line for each element, and no band."
    figure = draw_rows(_curve_rows(dataset, metrics, selection), selection.note)
    return ReportFigure("diagnostics", "Other metrics", caption, figure)


def _curve_rows(
    dataset: xr.Dataset, metrics: Sequence[str], selection: Selection
) -> list[list[Panel]]:
    """For each environment, its metrics side by side."""
    by_metric = [curve_panels(dataset, metric, selection) for metric in metrics]
    lines = (chain(*[panels[place] for panels in by_metric]) for place in selection.panels)
    filled = [[panel for panel in line if panel.series] for line in lines]
    return [row for line in filled if line for row in in_rows(line, 3)]


def _has_figures(panel: Panel) -> bool:
    return any(np.isfinite(series.y.value).any() for series in panel.series)


def _map_settings(dataset: xr.Dataset, varied: Sequence[str]) -> tuple[str, str] | None:
    """The finest pair that is swept together: both the environment's if so, or both an agent's."""
    for owner in ("env", "agent"):
        names = [name for name in swept_names(dataset, owner) if name in varied]
        names.sort(key=lambda name: -len(swept_values(dataset, name)))
        for x, y in combinations(names, 2):
            if any(
                map(all, zip(setting_texts(dataset, x), setting_texts(dataset, y), strict=True))
            ):
                return x, y
    return None


def _stem(name: str) -> str:
    return re.sub(r"\W", "_", name)
