"""Tables on the terminal. Nothing is ever cut short: a wide table is printed in parts."""

import re
import sys

import pandas as pd
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

_GAP = 2
_NUMBER = re.compile(r"[-+−\[<]?\.?\d|n/a$|$")


def print_table(frame: pd.DataFrame, title: str | None = None) -> None:
    """Print a frame of text. Each part of a wide one repeats the columns that name the rows."""
    room = Console().width
    console = Console(width=sys.maxsize, markup=False, emoji=False, highlight=False)
    frame = frame.astype(str)
    common = _common_columns(frame) if _width(frame) > room else []
    if title:
        console.print(title, style="bold")
    for i, part in enumerate(_parts(frame.drop(columns=common), room)):
        console.line(1 if i else 0)
        console.print(_table(part))
    if common:
        shared = ", ".join(f"{name} {frame[name].iloc[0]}" for name in common)
        console.print(f"In every row: {shared}")


def _common_columns(frame: pd.DataFrame) -> list[str]:
    """Those after the first that say the same in several rows."""
    return [name for name in frame.columns[1:] if len(frame) > 1 and frame[name].nunique() == 1]


def _parts(frame: pd.DataFrame, room: int) -> list[pd.DataFrame]:
    names = list(frame.columns)
    count = next((n for n in range(1, len(names)) if not frame.duplicated(names[:n]).any()), 1)
    keys, parts = names[:count], [names[: count + 1]]
    for name in names[count + 1 :]:
        if _width(frame[[*parts[-1], name]]) > room:
            parts.append(keys.copy())
        parts[-1].append(name)
    return [frame[part] for part in parts]


def _width(frame: pd.DataFrame) -> int:
    return sum(max(map(cell_len, [name, *frame[name]])) + _GAP for name in frame.columns) - _GAP


def _table(frame: pd.DataFrame) -> Table:
    columns = [
        Column(Text(name), justify="right" if all(map(_NUMBER.match, frame[name])) else "left")
        for name in frame.columns
    ]
    table = Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
    )
    for row in frame.itertuples(index=False):
        table.add_row(*map(Text, row))
    return table
