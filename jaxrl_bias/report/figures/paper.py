"""What a user may ask of any figure: its printed width, and their own labels."""

import numbers
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from jaxrl_bias.core.errors import match_name, require
from jaxrl_bias.report.labels import Labels, relabeller

Width = str | float  # "column", "page", or inches

WIDTHS = {"column": 3.25, "page": 6.75}  # those of ICML's two columns
_NARROWEST, _WIDEST = 2, 40


class Paper(NamedTuple):
    width: float | None  # in inches. Without one, a figure is as wide as suits a screen
    relabel: Callable[[str], str]


_SCREEN = Paper(None, str)
_paper = ContextVar("paper", default=_SCREEN)


def paper() -> Paper:
    return _paper.get()


@contextmanager
def on_paper(
    width: Width | None, labels: Labels | None, agents: Iterable[str] = ()
) -> Iterator[None]:
    """For every figure that is drawn inside, as with matplotlib's own settings."""
    inches = None if width is None else _inches(width)
    token = _paper.set(Paper(inches, relabeller(labels, agents)))
    try:
        yield
    finally:
        _paper.reset(token)


def _inches(width: Width) -> float:
    if isinstance(width, str):
        return WIDTHS[match_name(width, WIDTHS, "width")]
    require(
        isinstance(width, numbers.Real) and _NARROWEST <= width <= _WIDEST,
        f'width: expected "column", "page" or {_NARROWEST} to {_WIDEST} inches, got {width!r}',
    )
    return float(width)
