"""How figures look: type, colours, dashes and markers."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font_names
from matplotlib.rcsetup import cycler

INK = "#222222"
# Okabe and Ito's colours for colour-blind readers, with indigo and grey for yellow and black.
PALETTE = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#332288", "#56B4E9", "#777777")
DASHES = (
    "-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2)), (0, (8, 2)), (0, (2, 2.5)),
    (0, (4, 1, 1, 1, 1, 1)),
)  # fmt: skip
MARKERS = "os^DvPX<>p*h"
FONT_SIZE = 8.5

_MOST_SHADES = 3
_FALLBACK_FONTS = ("Noto Sans CJK JP", "Noto Sans CJK SC", "Arial Unicode MS", "Microsoft YaHei")
_SETTINGS: dict[Any, Any] = {
    "font.size": FONT_SIZE,
    "text.color": INK,
    "text.usetex": False,
    "axes.titlesize": FONT_SIZE + 0.5,
    "axes.titlelocation": "left",
    "axes.titley": 1.0,  # a fixed place saves measuring the axes at every draw
    "axes.labelcolor": INK,
    "axes.edgecolor": "#888888",
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(color=PALETTE),
    "axes.formatter.limits": (-4, 5),
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "lines.markersize": 4,
    "lines.markeredgewidth": 0.8,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "savefig.dpi": 300,
    "svg.fonttype": "none",  # the browser sets the text, in whatever script it is
    "svg.hashsalt": "jaxrl_bias",  # the same results give the same file
}


class ReportFigure(NamedTuple):
    """A figure of the report."""

    name: str  # a safe stem for its files
    title: str
    caption: str
    figure: Figure


class Look(NamedTuple):
    """How one series is drawn. The fields are keywords of `Axes.plot`."""

    color: str
    linestyle: Any = "-"
    marker: str = ""
    markerfacecolor: str = "none"  # hollow, so that a marker hides nothing


TRUTH = Look(INK, (0, (3, 2)))


@contextmanager
def styled() -> Iterator[None]:
    """Make or save figures in this style, and leave matplotlib's settings as they were."""
    fonts = ["sans-serif", *sorted(set(_FALLBACK_FONTS).intersection(get_font_names()))]
    with mpl.rc_context(_SETTINGS | {"font.family": fonts}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        yield


class StyledFigure(Figure):
    """Is saved with our fonts and resolution, wherever the user saves it."""

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with styled():
            super().savefig(*arguments, **options)


def look(family: int, rank: int = 0, size: int = 1, is_alone: bool = False) -> Look:
    """Of one among a family's `size` series. They share a hue, unless they are many and alone."""
    place = rank / max(size - 1, 1)
    color = shade(PALETTE[family % len(PALETTE)], 0.6 * place - 0.2 if size > 1 else 0)
    if is_alone and size > _MOST_SHADES:
        color = to_hex(mpl.colormaps["viridis"](0.9 * place))
    dash = DASHES[(family // len(PALETTE) + rank) % len(DASHES)]
    return Look(color, dash, MARKERS[(family + rank) % len(MARKERS)])


def shade(color: str, lightness: float) -> str:
    """From black at −1, through the colour itself, to white at 1."""
    red, green, blue = (np.interp(lightness, (-1, 0, 1), (0, part, 1)) for part in to_rgb(color))
    return to_hex((red, green, blue))
