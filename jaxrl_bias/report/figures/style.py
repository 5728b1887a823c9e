"""How figures look: type, colours, dashes and markers."""

import warnings
from collections.abc import Iterator, Mapping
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
DASHES = ("-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2)), (0, (8, 2)))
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
    "lines.markersize": 3.5,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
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


TRUTH = Look(INK, (0, (3, 2)))


@contextmanager
def styled() -> Iterator[None]:
    """Make or save figures in this style, and leave matplotlib's settings as they were."""
    fonts = ["sans-serif", *sorted(set(_FALLBACK_FONTS).intersection(get_font_names()))]
    with mpl.rc_context(_SETTINGS | {"font.family": fonts}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        yield


def looks(families: Mapping[str, int]) -> dict[str, Look]:
    """A look for each label. A numbered family has one hue, unless it is alone and large."""
    found = vary({label: PALETTE[family % len(PALETTE)] for label, family in families.items()})
    if len(set(families.values())) > 1 or len(found) <= _MOST_SHADES:
        return found
    ramp = mpl.colormaps["viridis"](np.linspace(0, 0.9, len(found)))
    return {
        label: look._replace(color=to_hex(color))
        for (label, look), color in zip(found.items(), ramp, strict=True)
    }


def vary(hues: Mapping[str, str]) -> dict[str, Look]:
    """Tell apart the labels of one hue by shade, dash and marker."""
    found: dict[str, Look] = {}
    for label, hue in hues.items():
        alike = [other for other in hues if hues[other] == hue]
        rank = alike.index(label)
        lightness = np.linspace(-0.2, 0.4, len(alike))[rank] if len(alike) > 1 else 0
        first_marker = PALETTE.index(hue) if hue in PALETTE else len(found)
        marker = MARKERS[(first_marker + rank) % len(MARKERS)]
        found[label] = Look(shade(hue, lightness), DASHES[rank % len(DASHES)], marker)
    return found


def shade(color: str, lightness: float) -> str:
    """From black at −1, through the colour itself, to white at 1."""
    red, green, blue = (np.interp(lightness, (-1, 0, 1), (0, part, 1)) for part in to_rgb(color))
    return to_hex((red, green, blue))
