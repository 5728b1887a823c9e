"""Figures for scripts and notebooks.

Each function draws on `ax` and returns it, or without one returns a new pyplot figure. `width` is
"column", "page" or inches, and `labels` gives your own names for ours. Other keywords pick
configurations: `agent="EBQL"`, `env="chain"`, `members=[3, 10]`. So does any xarray selection.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any

import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxrl_bias.analysis.scores import Source, agent_results, match_metric
from jaxrl_bias.core.errors import match_name, require
from jaxrl_bias.report.figures.against import against_panels
from jaxrl_bias.report.figures.curves import curve_panels
from jaxrl_bias.report.figures.maps import draw_map, draw_maps, find_leads
from jaxrl_bias.report.figures.panels import Panel, draw_rows, draw_together
from jaxrl_bias.report.figures.paper import Width, on_paper
from jaxrl_bias.report.figures.selection import select
from jaxrl_bias.report.figures.sheet import flowing
from jaxrl_bias.report.figures.style import StyledFigure, styled
from jaxrl_bias.report.figures.sweeps import sweep_panels
from jaxrl_bias.report.labels import Labels
from jaxrl_bias.results.dataset import metric_names, swept_names
from jaxrl_bias.results.naming import match_setting, setting_title


def plot(
    dataset: Source,
    metric: str,
    ax: Axes | None = None,
    *,
    width: Width | None = None,
    labels: Labels | None = None,
    **which: Any,
) -> Axes | Figure:
    """A metric's mean and 95% interval over training, with a panel for each environment."""
    dataset = agent_results(dataset)
    metric, selection = _metric(dataset, metric), select(dataset, which)
    panels = list(chain(*curve_panels(dataset, metric, selection).values()))
    require(panels, f"{metric} has no values for these configurations")
    with _drawing(dataset, ax, width, labels):
        return _show(panels, selection.note, ax)


def plot_sweep(
    dataset: Source,
    metric: str,
    setting: str,
    ax: Axes | None = None,
    *,
    width: Width | None = None,
    labels: Labels | None = None,
    **which: Any,
) -> Axes | Figure:
    """A final metric against a swept setting. Agents without that setting are levels."""
    dataset = agent_results(dataset)
    metric, setting = _scalar_metric(dataset, metric), _setting(dataset, setting)
    selection = select(dataset, which, without=[setting])
    with _drawing(dataset, ax, width, labels):
        return _show(sweep_panels(dataset, metric, setting, selection), selection.note, ax)


def plot_against(
    dataset: Source,
    y: str,
    x: str,
    ax: Axes | None = None,
    *,
    width: Width | None = None,
    labels: Labels | None = None,
    **which: Any,
) -> Axes | Figure:
    """One final metric against another, such as return against bias, with 95% intervals."""
    dataset = agent_results(dataset)
    y, x, selection = _scalar_metric(dataset, y), _scalar_metric(dataset, x), select(dataset, which)
    with _drawing(dataset, ax, width, labels):
        return _show(against_panels(dataset, y, x, selection), selection.note, ax)


def plot_map(
    dataset: Source,
    metric: str,
    x: str,
    y: str,
    ax: Axes | None = None,
    *,
    width: Width | None = None,
    labels: Labels | None = None,
    **which: Any,
) -> Axes | Figure:
    """Which agent ends best over two swept settings; for one agent, the metric itself."""
    dataset = agent_results(dataset)
    metric, x, y = _scalar_metric(dataset, metric), _setting(dataset, x), _setting(dataset, y)
    require(x != y, f"a map needs two different settings, got {x!r} twice")
    found = find_leads(dataset, metric, x, y, which)
    with _drawing(dataset, ax, width, labels):
        if ax is None:
            return draw_maps(found, _pyplot_figure)
        draw_map(ax, found)
        return ax


def plot_any(source: Source, metric: str, against: str | None, **options: Any) -> Any:
    """Against time, a swept setting or another metric, as the command line is told."""
    dataset = agent_results(source)
    if against is None:
        return plot(dataset, metric, **options)
    settings = [*swept_names(dataset), *map(setting_title, swept_names(dataset))]
    against = match_name(against, [*settings, *metric_names(dataset)], "setting or metric")
    return (plot_sweep if against in settings else plot_against)(
        dataset, metric, against, **options
    )


@contextmanager
def _drawing(
    dataset: xr.Dataset, ax: Axes | None, width: Width | None, labels: Labels | None
) -> Iterator[None]:
    """The user's own axes keep the user's own style."""
    require(ax is None or width is None, "give ax or width, not both: your figure has its size")
    require(
        not isinstance(width, int | float | list | tuple) or "width" not in swept_names(dataset),
        'width is a swept setting here. Write Width= for it, and "column" or "page" for the figure',
    )
    with (
        on_paper(width, labels, dataset["agent"].values.tolist()),
        styled() if ax is None else nullcontext(),
    ):
        yield


def _show(panels: list[Panel], note: str, ax: Axes | None) -> Axes | Figure:
    if ax is None:
        return draw_rows(flowing(panels), note, _pyplot_figure)
    draw_together(ax, panels, note)
    return ax


def _pyplot_figure(**options: Any) -> Figure:
    from matplotlib import pyplot  # on demand, because it picks a backend for the whole process

    return pyplot.figure(FigureClass=StyledFigure, **options)


def _metric(dataset: xr.Dataset, name: str) -> str:
    offered = metric_names(dataset)
    require(
        name in offered or not name.endswith(("_by_start", "_by_member")),
        f"there is no {name} here: these runs have none, or a selection of seeds has left it out",
    )
    return match_metric(name, offered, [dataset])


def _scalar_metric(dataset: xr.Dataset, name: str) -> str:
    metric = _metric(dataset, name)
    require(metric in dataset, f"{metric} has several values a record; pick a metric that has one")
    return metric


def _setting(dataset: xr.Dataset, name: str) -> str:
    return match_setting(name, swept_names(dataset))
