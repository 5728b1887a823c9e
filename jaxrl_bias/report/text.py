"""Tables and their notes as plain text, Markdown and LaTeX. A label is never taken for markup."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

import pandas as pd

_MARKDOWN_SPECIALS = re.compile(r"[\\`*_<>|&~$#]|(?<=\])\(")  # brackets alone make no link
_LATEX_ESCAPES = str.maketrans(
    {special: f"\\{special}" for special in "&%$#_{}"}
    | {bracket: f"{{{bracket}}}" for bracket in "[]*"}  # a row's `\\` would take them as options
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "|": r"\textbar{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
    }
)
MISSING = "n/a"


class Tabulated(ABC):
    """A finding that shows itself as tables, with notes on how to read them."""

    @abstractmethod
    def tables(self) -> dict[str, pd.DataFrame]:
        """Each table by its title. The cells are text, and the index means nothing."""

    @abstractmethod
    def notes(self) -> list[str]: ...

    def to_markdown(self) -> str:
        return self._document(_markdown_table, lambda note: f"- {_markdown(note)}")

    def to_latex(self) -> str:
        """Needs no LaTeX package."""
        return self._document(_latex_table, lambda note: rf"{_latex(note)}\par")

    def __repr__(self) -> str:
        return self._document(_plain_table, str).rstrip()

    def _document(
        self, show_table: Callable[[str, pd.DataFrame], str], show_note: Callable[[str], str]
    ) -> str:
        tables = [show_table(title, table) for title, table in self.tables().items()]
        return "\n\n".join([*tables, "\n".join(map(show_note, self.notes()))]) + "\n"


def number_text(value: float, digits: int = 4, sign: str = "-") -> str:
    """To so many significant digits, and empty if missing. `sign` is as in a format string."""
    return "" if math.isnan(value) else f"{float(f'{value:.{digits}g}'):{sign}zg}"


def interval_text(value: float, low: float, high: float, sign: str = "-") -> str:
    if math.isnan(value):
        return ""
    middle, *ends = (number_text(number, 3, sign) for number in (value, low, high))
    return f"{middle} [{', '.join(ends)}]"


def listing(names: Iterable[str], most: int = 5) -> str:
    names = list(dict.fromkeys(names))
    return "; ".join(names[:most]) + (f"; and {len(names) - most} more" if names[most:] else "")


def _plain_table(title: str, table: pd.DataFrame) -> str:
    rows = _rows(table, _one_line)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n  ".join([title, *lines])


def _markdown_table(title: str, table: pd.DataFrame) -> str:
    header, *rows = _rows(table, _markdown)
    lines = (f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
    return "\n".join([f"### {_markdown(title)}", "", *lines])


def _latex_table(title: str, table: pd.DataFrame) -> str:
    header, *rows = (" & ".join(row) + r" \\" for row in _rows(table, _latex))
    opening = [r"\begin{table}[ht]", r"\centering", rf"\caption{{{_latex(title)}}}"]
    body = [r"\hline", header, r"\hline", *rows, r"\hline"]
    tabular = [rf"\begin{{tabular}}{{{'l' * table.shape[1]}}}", *body, r"\end{tabular}"]
    return "\n".join([*opening, *tabular, r"\end{table}"])


def _rows(table: pd.DataFrame, escape: Callable[[str], str]) -> list[list[str]]:
    """The header, then the rest."""
    return [list(map(escape, row)) for row in (table.columns, *table.to_numpy())]


def _markdown(text: str) -> str:
    return _MARKDOWN_SPECIALS.sub(r"\\\g<0>", _one_line(text))


def _latex(text: str) -> str:
    return _one_line(text).translate(_LATEX_ESCAPES)


def _one_line(text: str) -> str:
    return " ".join(text.split())
