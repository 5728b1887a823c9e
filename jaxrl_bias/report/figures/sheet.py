"""A grid of axes under one legend, laid out by arithmetic: measuring would double the time.

All words are set as plain text, so a label such as `$x$` or `_a` is shown as it was typed.
"""

import functools
import itertools
import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path

from jaxrl_bias.report.figures.paper import paper
from jaxrl_bias.report.figures.style import FONT_SIZE, INK, Look

NewFigure = Callable[..., Figure]  # `Figure`, or `pyplot.figure` for one that is to be shown

# In inches: the whole sheet's width, the room around each axes, and the parts of a legend.
FULL_WIDTH, _WIDEST_CELL = 9.6, 4.8
_LEFT, _RIGHT, _ABOVE, _BELOW = 0.68, 0.14, 0.42, 0.42
_LETTER, _LINE, _HANDLE = 0.074, 0.165, 0.53
_NARROWEST_AXES, _LOWEST_AXES = 1.2, 1.3
_PAGE_HEIGHT, _PANEL_AREA = 9.0, 6.0
_LEGEND_SPACING: dict[str, Any] = {"handlelength": 2.4, "columnspacing": 1.2, "labelspacing": 0.3}


def sheet(
    lengths: Sequence[int],
    key: Mapping[str, Look],
    new_figure: NewFigure = Figure,
    width: float | None = None,
    note: str = "",
    share_y: bool = False,
    height: float | None = None,
    left: float = _LEFT,
) -> tuple[Figure, list[list[Axes]]]:
    """A figure with rows of axes of these `lengths`, under a `note` and the legend of `key`.

    With `share_y`, the axes of a row have one scale. A row too long for the paper is folded.
    `height` is that of each axes, and `left` the room for its labels, in inches.
    """
    gap = _RIGHT + (0.06 if share_y else left)
    printed, most, lowest = paper().width, max(lengths), _LOWEST_AXES
    if printed:
        # So many panels that they would not fit a page at their usual size get smaller ones.
        is_crowded = sum(lengths) > _PAGE_HEIGHT * printed / _PANEL_AREA
        narrowest, lowest = (0.75, 0.85) if is_crowded else (_NARROWEST_AXES, lowest)
        most = max(int((printed - left - _RIGHT + gap) / (narrowest + gap)), 1)
    folded = [in_rows(range(length), most) for length in lengths]
    rows, columns = sum(map(len, folded)), max(len(line) for own in folded for line in own)
    width = printed or width or min(FULL_WIDTH, _WIDEST_CELL * columns)
    inner_width = (width - left - _RIGHT + gap) / columns - gap
    inner_height = height or min(max(0.75 * inner_width, lowest), 2.0 if printed else 2.4)
    grid_height = rows * (_ABOVE + inner_height + _BELOW)
    note, (key_columns, key_lines) = wrapped(note, width), _legend_shape(key, width)
    height = grid_height + _LINE * (key_lines + len(note.splitlines())) + 0.1

    figure = new_figure(figsize=(width, height), layout="none")
    grid = figure.add_gridspec(
        rows,
        columns,
        left=left / width,
        right=1 - _RIGHT / width,
        bottom=_BELOW / height,
        top=(grid_height - _ABOVE) / height,
        wspace=gap / inner_width,
        hspace=(_ABOVE + _BELOW) / inner_height,
    )
    legend(figure, key, note, width, loc="upper center", ncols=key_columns)
    lines = enumerate(line for own in folded for line in own)
    cells = (grid[row, i] for row, line in lines for i in range(len(line)))
    axes = [[figure.add_subplot(next(cells)) for _ in range(length)] for length in lengths]
    for ax in figure.axes:
        ax.tick_params(labelsize=FONT_SIZE - 0.5, length=2.5, color="#888888", labelcolor=INK)
        ax.locator_params(nbins=6, steps=[1, 2, 5, 10])
        ax.locator_params("x", nbins=6 if inner_width > 1.9 else 4 if inner_width > 1 else 2)
        ax.xaxis.set_label_coords(0.5, -0.25 / inner_height)
        ax.yaxis.set_label_coords(-0.5 / inner_width, 0.5)
    for first, *others in axes if share_y else []:
        for ax in others:
            ax.sharey(first)
            ax.tick_params(labelleft=starts_row(ax))
    return figure, axes


def starts_row(ax: Axes) -> bool:
    place = ax.get_subplotspec()
    return place is None or place.is_first_col()


def wrapped(note: str, width: float = _WIDEST_CELL) -> str:
    return textwrap.fill(note, int(width / _LETTER))


def legend(
    owner: Figure | Axes,
    key: Mapping[str, Look],
    note: str = "",
    width: float = FULL_WIDTH,
    **placement: Any,
) -> None:
    if not key and not note:
        return
    handles = [Line2D([], [], **look._asdict()) for look in key.values()]
    box = owner.legend(handles, [""] * len(key), title=note, **_LEGEND_SPACING, **placement)
    box.get_title().set_parse_math(False)
    for text, label in zip(box.get_texts(), _legend_labels(key, width), strict=True):
        text.set(text=label, parse_math=False)


def legend_clear_of_data(ax: Axes, key: Mapping[str, Look], note: str) -> None:
    """Inside the axes, in room that is made above the data. One too large for that goes above."""
    width, height = _size(ax)
    note, (columns, lines) = wrapped(note, width), _legend_shape(key, width)
    share = (_LINE * (lines + len(note.splitlines())) + 0.1) / height
    options = {"fontsize": FONT_SIZE, "title_fontsize": FONT_SIZE, "ncols": columns}
    if share > 0.6:
        above = 0.5, 1 + _ABOVE / 2 / height
        legend(ax, key, note, width, loc="lower center", bbox_to_anchor=above, **options)
        return
    legend(ax, key, note, width, loc="upper center", **options)
    scale = ax.yaxis.get_transform()
    low, high = scale.transform(np.array(ax.get_ylim()))
    ax.set_ylim(*scale.inverted().transform(np.array([low, low + (high - low) / (1 - share)])))


def set_words(ax: Axes, title: str = "", x: str = "", y: str = "", subtitle: str = "") -> None:
    """A title above a subtitle heads its whole row; any other is wrapped to its own axes."""
    title, x, y, subtitle = map(paper().relabel, (title, x, y, subtitle))
    lines = [title, subtitle] if subtitle else textwrap.wrap(title, int(_size(ax)[0] / _LETTER) + 4)
    if lines:
        ax.set_title("\n".join(lines), parse_math=False)
    ax.set_xlabel(x, parse_math=False)
    ax.set_ylabel(y, parse_math=False)


def set_ticks(axis: Axis, ticks: Mapping[float, str]) -> None:
    """Name these places, or every second or third of them if the names would collide."""
    ticks = {place: paper().relabel(name) for place, name in ticks.items()}
    width, height = _size(axis.axes)
    if isinstance(axis, XAxis):
        most = max(int(width / (max(map(inches, ticks.values())) + _LETTER)), 2)
    else:
        most = int(height * 72 / FONT_SIZE)
    places = list(ticks)[:: math.ceil(len(ticks) / most)]
    axis.set_ticks(places, [ticks[place] for place in places], parse_math=False)


def in_rows[T](items: Sequence[T], most: int) -> list[list[T]]:
    """As few rows of at most `most` items as will do, about equally long."""
    length = math.ceil(len(items) / math.ceil(len(items) / most))
    return list(map(list, itertools.batched(items, length)))


def flowing[T](items: Sequence[T]) -> list[list[T]]:
    """Rows of panels that may break anywhere. On paper, `sheet` decides how many fit."""
    return [list(items)] if paper().width else in_rows(items, 3)


def _legend_labels(key: Mapping[str, Look], width: float) -> list[str]:
    return [wrapped(paper().relabel(label), width - _HANDLE) for label in key]


def _legend_shape(key: Mapping[str, Look], width: float) -> tuple[int, int]:
    """As many columns as fit in `width`, and the lines of text in the longest."""
    labels = np.array(_legend_labels(key, width), object)
    for count in range(len(labels), 0, -1):
        columns = ["\n".join(column).split("\n") for column in np.array_split(labels, count)]
        if count == 1 or sum(_HANDLE + max(map(inches, column)) for column in columns) <= width:
            return count, max(map(len, columns))
    return 1, 0


@functools.lru_cache(maxsize=256)
def inches(text: str) -> float:
    font = FontProperties(size=FONT_SIZE)
    return text_to_path.get_text_width_height_descent(text, font, ismath=False)[0] / 72


def _size(ax: Axes) -> np.ndarray:
    """Its width and height in inches."""
    return np.divide(ax.bbox.size, ax.figure.dpi)
