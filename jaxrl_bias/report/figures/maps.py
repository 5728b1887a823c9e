"""Which agent ends best where, over two swept settings."""

from collections.abc import Mapping
from itertools import chain, product
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure

from jaxrl_bias.analysis.final import ending, final_estimate
from jaxrl_bias.analysis.scores import merit
from jaxrl_bias.analysis.sizes import ranked_by
from jaxrl_bias.core.errors import require
from jaxrl_bias.report.cautions import figure_cautions
from jaxrl_bias.report.figures.paper import paper
from jaxrl_bias.report.figures.selection import (
    MOST_PANELS,
    looks,
    showing,
    spread,
)
from jaxrl_bias.report.figures.sheet import (
    NewFigure,
    flowing,
    legend,
    set_ticks,
    set_words,
    sheet,
    wrapped,
)
from jaxrl_bias.report.figures.style import Look, shade
from jaxrl_bias.results.dataset import swept_names
from jaxrl_bias.results.naming import (
    matching,
    metric_title,
    panel_labels,
    setting_texts,
    setting_title,
    swept_values,
)

_UNCLEAR = "lead not clear"


class Lead(NamedTuple):
    agent: str
    value: float
    clear: bool


class Map(NamedTuple):
    metric: str
    x: str
    y: str
    columns: list[str]  # the values of x
    rows: list[str]
    facets: dict[str, dict[tuple[int, int], Lead]]  # by environment, and then by row and column
    looks: dict[str, Look]  # by agent
    note: str


def find_leads(
    dataset: xr.Dataset, metric: str, x: str, y: str, which: Mapping[str, Any] | None = None
) -> Map:
    """Each agent enters a cell at the best of its other swept settings.

    A lead is clear if none of the leader's runs diverged, and the gap to every other agent is
    wider than their two 95% margins added in quadrature. A signed error is ranked by its size.
    """
    ranked, ranking = ranked_by(dataset, metric)
    mean, final = final_estimate(dataset, metric).value, final_estimate(ranked, ranking)
    score, margin, diverged = merit(ranking, final.value), final.margin(), ending(dataset).diverged
    agents, places = np.array(setting_texts(dataset, "agent")), panel_labels(dataset, (x, y))
    configs = matching(dataset, which or {})

    def lead(entrants: np.ndarray) -> Lead:
        best = entrants[score[entrants].argmax()]
        rivals = entrants[agents[entrants] != agents[best]]
        ahead = score[best] - score[rivals] > np.hypot(margin[best], margin[rivals])
        return Lead(str(agents[best]), float(mean[best]), bool(ahead.all() and not diverged[best]))

    def facet(place: str) -> dict[tuple[int, int], Lead]:
        here = np.array([c for c in configs if places[c] == place and not np.isnan(score[c])], int)
        cells = product(enumerate(in_row[:, here]), enumerate(in_column[:, here]))
        return {(i, j): lead(here[a & b]) for (i, a), (j, b) in cells if (a & b).any()}

    in_row, in_column = _entrants(dataset, y), _entrants(dataset, x)
    offered = list(dict.fromkeys(places[config] for config in configs))
    facets = {place: facet(place) for place in spread(offered, MOST_PANELS)}
    key = looks(dataset, {str(agents[c]): c for c in configs}, without=swept_names(dataset))
    # One agent's map shows the metric itself, and a contest what it is ranked by.
    cautions = figure_cautions(ranked, ranking if len(key) > 1 else metric, configs, final=True)
    note = " ".join([showing(environments=(len(facets), len(offered))), *cautions]).strip()
    return Map(metric, x, y, swept_values(dataset, x), swept_values(dataset, y), facets, key, note)


def draw_maps(found: Map, new_figure: NewFigure = Figure) -> Figure:
    lengths = [len(row) for row in flowing(list(found.facets))]
    figure, axes = sheet(lengths, _key(found), new_figure, note=found.note)
    for place, ax in zip(found.facets, chain(*axes), strict=True):
        _draw(ax, found, place)
    return figure


def draw_map(ax: Axes, found: Map) -> None:
    places = list(found.facets)
    require(
        len(places) == 1,
        f"one axes holds one map, and there are several ({'; '.join(places[:3])}...): "
        "pick one by env or by a swept setting, or leave out ax",
    )
    _draw(ax, found, places[0])
    legend(ax, _key(found), wrapped(found.note), loc="upper left", bbox_to_anchor=(1, 1))


def _entrants(dataset: xr.Dataset, setting: str) -> np.ndarray:
    """[values, configs]: a configuration without the setting enters at every value."""
    texts = np.array(setting_texts(dataset, setting))
    require((texts != "").any(), f"none of these configurations has the setting {setting}")
    return (texts == np.array(swept_values(dataset, setting))[:, None]) | (texts == "")


def _key(found: Map) -> dict[str, Look]:
    if len(found.looks) == 1:
        return {}
    key = {agent: look._replace(linestyle="none") for agent, look in found.looks.items()}
    return key | {_UNCLEAR: Look("#777777", "none", "x")}


def _draw(ax: Axes, found: Map, place: str) -> None:
    (_paint_leaders if len(found.looks) > 1 else _paint_values)(ax, found, found.facets[place])
    set_words(ax, place, setting_title(found.x), setting_title(found.y))
    set_ticks(ax.xaxis, dict(enumerate(found.columns)))
    set_ticks(ax.yaxis, dict(enumerate(found.rows)))


def _paint_leaders(ax: Axes, found: Map, leads: dict[tuple[int, int], Lead]) -> None:
    """A clear lead has the agent's colour and marker; another is pale and crossed."""
    colors = np.ones((len(found.rows), len(found.columns), 4))
    marked: dict[Look, list[tuple[int, int]]] = {}
    for cell, lead in leads.items():
        color, _, marker, _ = found.looks[lead.agent]
        colors[cell] = to_rgba(color if lead.clear else shade(color, 0.65))
        mark = Look("white", "none", marker, "white") if lead.clear else Look(color, "none", "x")
        marked.setdefault(mark, []).append(cell)
    _paint(ax, colors)
    size = min(6, 80 / max(colors.shape[:2]))
    for mark, cells in marked.items():
        ax.plot(*np.transpose(cells)[::-1], **mark._asdict(), markersize=size)


def _paint_values(ax: Axes, found: Map, leads: dict[tuple[int, int], Lead]) -> None:
    """With one agent there is no contest, so show the metric itself."""
    values = np.full((len(found.rows), len(found.columns)), np.nan)
    for cell, lead in leads.items():
        values[cell] = lead.value
    bar = ax.figure.colorbar(_paint(ax, values), ax=ax, fraction=0.25)
    bar.set_label(paper().relabel(metric_title(found.metric)), parse_math=False)


def _paint(ax: Axes, cells: np.ndarray) -> QuadMesh:
    rows, columns = (np.arange(size + 1) - 0.5 for size in cells.shape[:2])
    return ax.pcolormesh(columns, rows, cells, edgecolor="white", linewidth=0.5)
