"""A grid of axes under one legend, laid out by arithmetic: measuring would double the time.

All words are set as plain text, so a label such as `$x$` or `_a` is shown as it was typed.
"""

import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from jaxrl_bias.results.figures.style import FONT_SIZE, INK, Look

T = TypeVar("T")
NewFigure = Callable[..., Figure]  # `Figure`, or `pyplot.figure` for one that is to be shown

# In inches: the whole sheet's width, the room around each axes, and the parts of a legend.
_WIDTH, _WIDEST_CELL = 9.6, 4.8
_LEFT, _RIGHT, _ABOVE, _BELOW = 0.68, 0.14, 0.36, 0.44
_LETTER, _LINE, _HANDLE = 0.074, 0.19, 0.62


def sheet(
    lengths: Sequence[int],
    key: Mapping[str, Look],
    new_figure: NewFigure = Figure,
    width: float | None = None,
) -> tuple[Figure, list[list[Axes]]]:
    """A figure with rows of axes of these `lengths`, and `key` as its legend."""
    rows, columns = len(lengths), max(lengths)
    entry = _HANDLE + _LETTER * max(map(len, key), default=0)
    width = max(width or min(_WIDTH, _WIDEST_CELL * columns), entry)
    key_rows = math.ceil(len(key) / (width // entry))
    inner_width = width / columns - _LEFT - _RIGHT
    inner_height = min(max(0.75 * inner_width, 1.3), 2.4)
    grid_height = rows * (_ABOVE + inner_height + _BELOW)
    height = grid_height + _LINE * key_rows + 0.06

    figure = new_figure(figsize=(width, height), layout="none")
    grid = figure.add_gridspec(
        rows,
        columns,
        left=_LEFT / width,
        right=1 - _RIGHT / width,
        bottom=_BELOW / height,
        top=(grid_height - _ABOVE) / height,
        wspace=(_LEFT + _RIGHT) / inner_width,
        hspace=(_ABOVE + _BELOW) / inner_height,
    )
    if key:
        legend(figure, key, loc="upper center", ncols=math.ceil(len(key) / key_rows))
    axes = [[figure.add_subplot(grid[row, i]) for i in range(n)] for row, n in enumerate(lengths)]
    for ax in figure.axes:
        ax.tick_params(labelsize=FONT_SIZE - 0.5, length=2.5, color="#888888", labelcolor=INK)
        ax.locator_params(nbins=5 if inner_width > 1.5 else 3, steps=[1, 2, 5, 10])
        ax.xaxis.set_label_coords(0.5, -0.25 / inner_height)
        ax.yaxis.set_label_coords(-0.5 / inner_width, 0.5)
    return figure, axes


def legend(owner: Figure | Axes, key: Mapping[str, Look], **placement: Any) -> None:
    handles = [Line2D([], [], **look._asdict()) for look in key.values()]
    box = owner.legend(handles, [""] * len(key), handlelength=3, columnspacing=1.4, **placement)
    for text, label in zip(box.get_texts(), key, strict=True):
        text.set(text=label, parse_math=False)


def set_words(ax: Axes, title: str = "", x: str = "", y: str = "", letters: int = 40) -> None:
    """A title of more than `letters` is broken into lines."""
    if title:
        ax.set_title(textwrap.fill(title, letters), parse_math=False)
    ax.set_xlabel(x, parse_math=False)
    ax.set_ylabel(y, parse_math=False)


def in_rows(items: Sequence[T], most: int) -> list[list[T]]:
    """As few rows of at most `most` items as will do, about equally long."""
    length = math.ceil(len(items) / math.ceil(len(items) / most))
    return [list(items[first : first + length]) for first in range(0, len(items), length)]
