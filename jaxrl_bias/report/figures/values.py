"""The learnt Q(s, a) of a small MDP beside Q*."""

import functools
from collections.abc import Callable

import numpy as np
import xarray as xr

from jaxrl_bias.analysis.final import estimate
from jaxrl_bias.analysis.intervals import Estimate
from jaxrl_bias.report.cautions import figure_cautions
from jaxrl_bias.report.figures.panels import Panel, Series
from jaxrl_bias.report.figures.paper import paper
from jaxrl_bias.report.figures.selection import Selection
from jaxrl_bias.report.figures.style import INK, Look
from jaxrl_bias.results.dataset import TABLE
from jaxrl_bias.results.naming import state_name

_MOST_NAMED = 25


def value_panels(dataset: xr.Dataset, selection: Selection) -> list[Panel]:
    """A panel for each environment whose table was kept."""
    learnt, truths = estimate(dataset, TABLE), dataset["q_star"].values
    panels, cautions = [], figure_cautions(dataset, TABLE, selection.configs())
    for place, own in selection.panels.items():
        tables = {label: learnt.at(configs[0]) for label, configs in own.items()}
        config = next(iter(own.values()))[0]
        truth, names = truths[config], functools.partial(_state_name, dataset, config)
        if np.isfinite(truth).any():
            panels.append(
                _panel(place, tables, truth, selection.looks, names)._replace(cautions=cautions)
            )
    return panels


def _panel(
    title: str,
    tables: dict[str, Estimate],
    truth: np.ndarray,
    looks: dict[str, Look],
    name: Callable[[int], str],
) -> Panel:
    legal = np.isfinite(truth)
    states, actions = np.nonzero(legal)
    if np.ptp(states) == 0:
        x, widths = actions.astype(float), np.ones(len(actions))
        x_label, named = "Action", actions
        name = str
    else:  # a state's actions share the room about its number
        widths = 0.84 / legal.sum(1)[states]
        x = states - 0.42 + widths * (legal.cumsum(1)[legal] - 0.5)
        x_label, named = "State, with its actions in order", np.unique(states)

    series = [
        Series(label, looks[label]._replace(linestyle="none"), x, table.at(legal), separate=True)
        for label, table in tables.items()
    ]
    # One dash for each pair; a NaN breaks the line between them.
    ends = (x[:, None] + widths[:, None] * [-0.5, 0.5, np.nan]).ravel()
    levels = Estimate(truth[legal].repeat(3), *np.full((2, len(ends)), np.nan))
    series.append(Series("Q*", Look(INK), ends, levels))
    ticks = {float(n): name(n) for n in named.tolist()} if len(named) <= _MOST_NAMED else None
    return Panel(title, x_label, "Q(s, a)", series, ticks=ticks)


def _state_name(dataset: xr.Dataset, config: int, place: int) -> str:
    """The user's label for "state <number>", or else the task's own name, or else the number."""
    state = int(dataset["state"].values[place])
    label = paper().relabel(key := f"state {state}")
    return label if label != key else state_name(dataset, config, state) or str(state)
