"""Text tables for the terminal, Markdown and LaTeX. A label is never taken for markup."""

import functools
import math
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

import pandas as pd
from rich.cells import cell_len

_NUMBER = re.compile(r"(\* )?[-+−\[<]?\.?\d|n/a$|$")
_GAP = "  "
_MARKDOWN_SPECIALS = re.compile(r"[\\`*_<>|&~$#]|(?<=\])\(")  # brackets alone make no link
_SYMBOLS = {
    "±": "pm", "≤": "le", "≥": "ge", "≠": "ne", "≈": "approx", "∞": "infty", "∈": "in", "√": "surd",
    "λ": "lambda", "Λ": "Lambda", "ϵ": "epsilon", "ϕ": "phi", "∆": "Delta",
}  # fmt: skip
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
        "−": "$-$",
    }
    | {symbol: f"$\\{name}$" for symbol, name in _SYMBOLS.items()}
    | {  # pdfLaTeX has Greek only as mathematics, and only the letters that Latin lacks
        letter: f"$\\{name.capitalize() if letter.isupper() else name}$"
        for letter in "αβγδεζηθικμνξπρστυφχψωΓΔΘΞΠΣΦΨΩ"
        for name in [unicodedata.name(letter).split()[-1].lower()]
    }
)
_LATEX_MINUS = re.compile(r"(?<![\w}])-(?=\d)")
# booktabs's rules, or plain ones in a document that does not load it.
_LATEX_RULES = "".join(rf"\providecommand{{\{n}rule}}{{\hline}}" for n in ("top", "mid", "bottom"))
PAGE_LETTERS, _PAGE_ROWS = 76, 50  # that fit on a page of LaTeX's article class


class Bold(str):
    """A cell that stands out. Its frame needs the dtype `object`, or pandas makes it plain."""


class Tabulated(ABC):
    """A finding that shows itself as tables, with notes on how to read them."""

    remarks: list[str]
    latex_letters: ClassVar[float] = math.inf  # a wider table is split between its columns

    @abstractmethod
    def tables(self) -> dict[str, pd.DataFrame]:
        """Each table by its title. The cells are text, and the index means nothing."""

    def notes(self) -> list[str]:
        return list(self.remarks)

    def to_markdown(self) -> str:
        return self._document(_markdown_table, lambda note: f"- {_markdown(note)}")

    def to_latex(self) -> str:
        """With booktabs's rules. It also compiles without that package."""
        show_table = functools.partial(_latex_table, width=self.latex_letters)
        return f"{_LATEX_RULES}\n" + self._document(show_table, lambda note: rf"{_latex(note)}\par")

    def to_text(self, width: float = math.inf) -> str:
        return self._document(functools.partial(plain_table, width=width), str).rstrip()

    def __repr__(self) -> str:
        return self.to_text()

    def _document(
        self, show_table: Callable[[str, pd.DataFrame], str], show_note: Callable[[str], str]
    ) -> str:
        tables = [show_table(title, table) for title, table in self.tables().items()]
        return "\n\n".join([*tables, "\n".join(map(show_note, self.notes()))]) + "\n"


def plain_table(title: str, table: pd.DataFrame, width: float = math.inf) -> str:
    """Nothing is cut short. A table wider than `width` comes in parts that each name their rows."""
    others = table.columns[1:] if _width(table) > width and len(table) > 1 else []
    common = [name for name in others if table[name].nunique() == 1]
    parts = "\n\n".join("\n".join(_lines(p)) for p in _parts(table.drop(columns=common), width))
    shared = ", ".join(f"{name} {table[name].iloc[0]}" for name in common)
    return "\n".join(filter(None, [title, parts, shared and f"In every row: {shared}"]))


def _parts(table: pd.DataFrame, width: float) -> list[pd.DataFrame]:
    names = list(table.columns)
    count = next((n for n in range(1, len(names)) if not table.duplicated(names[:n]).any()), 1)
    keys, parts = names[:count], [names[: count + 1]]
    for name in names[count + 1 :]:
        if width < math.inf and _width(table[[*parts[-1], name]]) > width:
            parts.append(keys.copy())
        parts[-1].append(name)
    return [table[part] for part in parts]


def _width(table: pd.DataFrame) -> int:
    return len(_lines(table)[1])


def _lines(table: pd.DataFrame) -> list[str]:
    """The header, a rule and the rows. Columns of numbers are aligned to the right."""
    columns = []
    for cells in zip(*_rows(table, _one_line, "* {}"), strict=True):
        width, is_numbers = max(map(cell_len, cells)), all(map(_NUMBER.match, cells[1:]))
        padded = ((" " * (width - cell_len(cell)), cell) for cell in cells)
        header, *rest = ("".join(pair if is_numbers else pair[::-1]) for pair in padded)
        columns.append([header, "-" * width, *rest])
    return [_GAP.join(row).rstrip() for row in zip(*columns, strict=True)]


def _markdown_table(title: str, table: pd.DataFrame) -> str:
    header, *rows = _rows(table, _markdown, "**{}**")
    lines = (f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
    return "\n".join([f"### {_markdown(title)}", "", *lines])


def _latex_table(title: str, table: pd.DataFrame, width: float) -> str:
    """One too wide for a page is folded, and one too long goes on in a further float."""
    pages = (table[row : row + _PAGE_ROWS] for row in range(0, len(table), _PAGE_ROWS))
    parts = [part for page in pages for part in _parts(page, width)]
    count = max(_PAGE_ROWS // (len(parts[0]) + 2), 1)
    return "\n\n".join(
        _latex_float(title + " (continued)" * bool(first), parts[first : first + count], width)
        for first in range(0, len(parts), count)
    )


def _latex_float(title: str, parts: list[pd.DataFrame], width: float) -> str:
    kind = "table*" if max(map(_width, parts)) > 0.6 * width else "table"  # across two columns
    opening = [rf"\begin{{{kind}}}[htp]", r"\centering", rf"\caption{{{_latex(title)}}}"]
    tabulars = "\n\\par\\medskip\n".join(map(_latex_tabular, parts))
    return "\n".join([*opening, r"\footnotesize", tabulars, rf"\end{{{kind}}}"])


def _latex_tabular(table: pd.DataFrame) -> str:
    header, *rows = (" & ".join(row) + r" \\" for row in _rows(table, _latex, r"\textbf{{{}}}"))
    body = [r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([rf"\begin{{tabular}}{{{'l' * table.shape[1]}}}", *body, r"\end{tabular}"])


def _rows(table: pd.DataFrame, escape: Callable[[str], str], bold: str) -> list[list[str]]:
    """The header, then the rest. `bold` is the format of a `Bold` cell."""
    return [
        [(bold if isinstance(cell, Bold) else "{}").format(escape(cell)) for cell in row]
        for row in (table.columns, *table.to_numpy())
    ]


def _markdown(text: str) -> str:
    return _MARKDOWN_SPECIALS.sub(r"\\\g<0>", _one_line(text))


def _latex(text: str) -> str:
    return _LATEX_MINUS.sub("−", _one_line(text)).translate(_LATEX_ESCAPES)


def _one_line(text: str) -> str:
    return " ".join(text.split())
