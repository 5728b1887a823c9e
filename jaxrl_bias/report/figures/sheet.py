"""A grid of axes under one legend, laid out by arithmetic: measuring would double the time.

All words are set as plain text, so a label such as `$x$` or `_a` is shown as it was typed.
"""

import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from jaxrl_bias.report.figures.style import FONT_SIZE, INK, Look

T = TypeVar("T")
NewFigure = Callable[..., Figure]  # `Figure`, or `pyplot.figure` for one that is to be shown

# In inches: the whole sheet's width, the room around each axes, and the parts of a legend.
FULL_WIDTH, _WIDEST_CELL = 9.6, 4.8
_LEFT, _RIGHT, _ABOVE, _BELOW = 0.68, 0.14, 0.42, 0.42
_LETTER, _LINE, _HANDLE = 0.074, 0.19, 0.62
_MOST_TICKS = 12


def sheet(
    lengths: Sequence[int],
    key: Mapping[str, Look],
    new_figure: NewFigure = Figure,
    width: float | None = None,
    note: str = "",
    share_y: bool = False,
) -> tuple[Figure, list[list[Axes]]]:
    """A figure with rows of axes of these `lengths`, under a `note` and the legend of `key`.

    With `share_y`, the axes of a row have one scale.
    """
    rows, columns = len(lengths), max(lengths)
    entry = _HANDLE + _LETTER * max(map(len, key), default=0)
    width = max(width or min(FULL_WIDTH, _WIDEST_CELL * columns), entry)
    key_rows = math.ceil(len(key) / (width // entry))
    gap = _RIGHT + (0.06 if share_y else _LEFT)
    inner_width = (width - _LEFT - _RIGHT + gap) / columns - gap
    inner_height = min(max(0.75 * inner_width, 1.3), 2.4)
    grid_height = rows * (_ABOVE + inner_height + _BELOW)
    note = wrapped(note, width)
    height = grid_height + _LINE * (key_rows + len(note.splitlines())) + 0.06

    figure = new_figure(figsize=(width, height), layout="none")
    grid = figure.add_gridspec(
        rows,
        columns,
        left=_LEFT / width,
        right=1 - _RIGHT / width,
        bottom=_BELOW / height,
        top=(grid_height - _ABOVE) / height,
        wspace=gap / inner_width,
        hspace=(_ABOVE + _BELOW) / inner_height,
    )
    legend(figure, key, note, loc="upper center", ncols=math.ceil(len(key) / max(key_rows, 1)))
    axes = [[figure.add_subplot(grid[row, i]) for i in range(n)] for row, n in enumerate(lengths)]
    for ax in figure.axes:
        ax.tick_params(labelsize=FONT_SIZE - 0.5, length=2.5, color="#888888", labelcolor=INK)
        ax.locator_params(nbins=6, steps=[1, 2, 5, 10])
        ax.locator_params("x", nbins=6 if inner_width > 1.5 else 4)
        ax.xaxis.set_label_coords(0.5, -0.25 / inner_height)
        ax.yaxis.set_label_coords(-0.5 / inner_width, 0.5)
    for first, *others in axes if share_y else []:
        for ax in others:
            ax.sharey(first)
            ax.tick_params(labelleft=False)
    return figure, axes


def wrapped(note: str, width: float = _WIDEST_CELL) -> str:
    return textwrap.fill(note, int(width / _LETTER))


def legend(owner: Figure | Axes, key: Mapping[str, Look], note: str = "", **placement: Any) -> None:
    if not key and not note:
        return
    handles = [Line2D([], [], **look._asdict()) for look in key.values()]
    box = owner.legend(
        handles, [""] * len(key), title=note, handlelength=3, columnspacing=1.4, **placement
    )
    box.get_title().set_parse_math(False)
    for text, label in zip(box.get_texts(), key, strict=True):
        text.set(text=label, parse_math=False)


def set_words(ax: Axes, title: str = "", x: str = "", y: str = "", subtitle: str = "") -> None:
    """A title above a subtitle heads its whole row; any other is wrapped to its own axes."""
    lines = [title, subtitle] if subtitle else textwrap.wrap(title, _letters_across(ax) + 4)
    if lines:
        ax.set_title("\n".join(lines), parse_math=False)
    ax.set_xlabel(x, parse_math=False)
    ax.set_ylabel(y, parse_math=False)


def set_ticks(axis: Axis, ticks: Mapping[float, str]) -> None:
    """Name these places, or every second or third of them if the names would collide."""
    most = _MOST_TICKS
    if isinstance(axis, XAxis):
        most = max(_letters_across(axis.axes) // (max(map(len, ticks.values())) + 1), 2)
    places = list(ticks)[:: math.ceil(len(ticks) / most)]
    axis.set_ticks(places, [ticks[place] for place in places], parse_math=False)


def in_rows(items: Sequence[T], most: int) -> list[list[T]]:
    """As few rows of at most `most` items as will do, about equally long."""
    length = math.ceil(len(items) / math.ceil(len(items) / most))
    return [list(items[first : first + length]) for first in range(0, len(items), length)]


def _letters_across(ax: Axes) -> int:
    return int(ax.bbox.width / ax.figure.dpi / _LETTER)
