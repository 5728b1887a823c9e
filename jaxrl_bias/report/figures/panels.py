"""Series of estimates beside the truth: as plain data, and drawn."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from jaxrl_bias.analysis.intervals import Estimate
from jaxrl_bias.report.figures.sheet import (
    NewFigure,
    legend_clear_of_data,
    set_ticks,
    set_words,
    sheet,
    starts_row,
)
from jaxrl_bias.report.figures.style import DASHES, TRUTH, Look, shade

_MARKS = 5  # on a curve, to tell it from the others without colour
_MOST_VECTOR_POINTS = 250  # more are drawn as pixels, or the files grow to megabytes
_BLOWN_UP = 1_000  # times the size of the typical series


class Series(NamedTuple):
    label: str
    look: Look
    x: np.ndarray | None  # None for a level across the whole panel
    y: Estimate
    separate: bool = False  # points with bars, not a curve with a band
    x_margin: np.ndarray | None = None


class Panel(NamedTuple):
    title: str
    x_label: str
    y_label: str
    series: list[Series]
    truths: Sequence[float] = ()
    subtitle: str = ""
    ticks: Mapping[float, str] | None = None
    logarithmic: bool = False  # in x
    is_share: bool = False  # y lies between 0 and 1
    cautions: Sequence[str] = ()  # for the note above the figure
    x_truths: Sequence[float] = ()


def draw_rows(
    rows: Sequence[Sequence[Panel]],
    note: str = "",
    new_figure: NewFigure = Figure,
    width: float | None = None,
    share_y: bool = False,
) -> Figure:
    """Words that repeat those to their left are left out."""
    panels = [panel for row in rows for panel in row]
    key, note = _key(panels), _note(note, panels)
    figure, axes = sheet([len(row) for row in rows], key, new_figure, width, note, share_y)
    for row, row_axes in zip(rows, axes, strict=True):
        for i, (panel, ax) in enumerate(zip(row, row_axes, strict=True)):
            left = row[0]._replace(title="", y_label="") if starts_row(ax) else row[i - 1]
            title = "" if panel.title == left.title else panel.title
            y_label = "" if panel.y_label == left.y_label else panel.y_label
            _draw(ax, panel._replace(title=title, y_label=y_label))
    return figure


def draw_together(ax: Axes, panels: Sequence[Panel], note: str = "") -> None:
    """Several panels on one axes, with their titles moved into the labels."""
    panel = panels[0]
    if len(panels) > 1:
        series = [
            one._replace(
                label=f"{one.label}, {own.title} {own.subtitle}".rstrip(),
                look=_in_panel(one.look, i),
            )
            for i, own in enumerate(panels)
            for one in own.series
        ]
        truths = [truth for own in panels for truth in own.truths]
        panel = panel._replace(title="", subtitle="", series=series, truths=truths)
    _draw(ax, panel)
    legend_clear_of_data(ax, _key([panel]), _note(note, panels))


def _in_panel(look: Look, number: int) -> Look:
    """Colour and marker stay the series's own, and the dashes tell its panels apart."""
    turns, dash = divmod(number, len(DASHES))
    if look.linestyle == "none":  # points have no dashes, so their shade must
        return look._replace(color=shade(look.color, 0.8 * number / (number + 2)))
    return look._replace(color=shade(look.color, 0.8 * turns / (turns + 2)), linestyle=DASHES[dash])


def _note(note: str, panels: Sequence[Panel]) -> str:
    return " ".join([note, *dict.fromkeys(c for panel in panels for c in panel.cautions)]).strip()


def _key(panels: Sequence[Panel]) -> dict[str, Look]:
    key = {series.label: series.look for panel in panels for series in panel.series}
    has_truth = any(panel.truths or panel.x_truths for panel in panels)
    return key | {"truth": key.get("truth", TRUTH)} if has_truth else key


def _draw(ax: Axes, panel: Panel) -> None:
    set_words(ax, panel.title, panel.x_label, panel.y_label, panel.subtitle)
    for i, series in enumerate(panel.series):
        _draw_series(ax, series, stagger=i / len(panel.series))
    for truth in set(panel.truths):
        ax.axhline(truth, **TRUTH._asdict(), linewidth=0.8, zorder=1.5)
    for truth in panel.x_truths:
        ax.axvline(truth, **TRUTH._asdict(), linewidth=0.8, zorder=1.5)
    _scale_x(ax, panel)
    _scale_y(ax, panel)


def _draw_series(ax: Axes, series: Series, stagger: float) -> None:
    x, mean, margin, color = series.x, series.y.value, series.y.margin(), series.look.color
    low, high = mean - margin, mean + margin
    line: dict[str, Any] = series.look._asdict() | {"label": series.label}
    band: dict[str, Any] = {"color": color, "linewidth": 0}
    if x is None:
        if np.isfinite(margin):
            ax.axhspan(float(low), float(high), **band, alpha=0.07)
        ax.axhline(float(mean), **line, linewidth=0.8, zorder=1.8)
        return
    is_dense = len(x) > _MOST_VECTOR_POINTS
    if series.separate or len(x) == 1:
        if not is_dense:
            ax.vlines(x, low, high, color=color, linewidth=0.8)
        if series.x_margin is not None:
            ax.hlines(mean, x - series.x_margin, x + series.x_margin, color=color, linewidth=0.8)
        ax.plot(x, mean, **line, markersize=1.8 if is_dense else None, rasterized=is_dense)
    else:
        stride = max(len(x) // _MARKS, 1)
        ax.fill_between(x, low, high, **band, alpha=0.16, rasterized=is_dense)
        ax.plot(x, mean, **line, markevery=(int(stagger * stride), stride))


def _scale_x(ax: Axes, panel: Panel) -> None:
    if panel.logarithmic:
        ax.set_xscale("log")
        ax.minorticks_off()
    if panel.ticks:
        set_ticks(ax.xaxis, panel.ticks)
    elif ax.dataLim.xmax >= 10_000:
        ax.xaxis.set_major_formatter(EngFormatter(sep=""))


def _scale_y(ax: Axes, panel: Panel) -> None:
    """One series that blows up must not flatten the others."""
    sizes = sorted(np.abs(np.nan_to_num(one.y.value)).max(initial=0) for one in panel.series)
    if panel.is_share:
        ax.set(ylim=(-0.03, 1.03), yticks=np.linspace(0, 1, 5))
    elif sizes and 1 < sizes[-1] / _BLOWN_UP > (typical := sizes[(len(sizes) - 1) // 2]):
        ax.set_yscale("symlog", linthresh=10 ** np.ceil(np.log10(max(typical, 1))), linscale=3)
        ax.locator_params("y", numticks=6)
    elif sizes and sizes[-1] >= 10_000:  # a power of ten above the axis would run into the title
        ax.yaxis.set_major_formatter(EngFormatter(sep=""))
