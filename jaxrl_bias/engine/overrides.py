"""Changes to an experiment from the command line or from Python, which have the last word."""

import tomllib
from contextlib import suppress
from typing import Any

from jaxrl_bias.core.errors import UserError, match_name, require
from jaxrl_bias.engine.tables import UNITS, Table


def override(document: Table, dotted: str, value: Any) -> None:
    """Set a key, and take it out of every table that would otherwise win over it."""
    path = _key_path(dotted)
    section, *parents, key = (
        [path[0].lower(), *path[1:]] if len(path) > 1 else ["", path[0].lower()]
    )
    owner = [section, *parents] if section else []
    is_sweep = len(owner) > 1 and owner[-1].lower() == "sweep"
    owner = owner[:-1] if is_sweep else owner
    if section == "agents" and len(owner) > 1:
        owner[1] = match_name(owner[1], _subtable(document, ["agents"]), "agent")

    for scope in [document, *_subtables(document, "when")]:
        rivals = [_subtable(scope, owner)]
        rivals += _subtables(scope, "agents") if section == "defaults" else []
        for rival in rivals:
            for name in UNITS if not owner and key in UNITS else [key]:
                _discard(rival, name)
                _discard(_subtable(rival, ["sweep"]), name)

    table = document
    for part in [*owner, "sweep"] if is_sweep else owner:
        table = table.setdefault(_spelling(table, part), {})
        require(isinstance(table, dict), f"{part} is not a table")
    table[key] = value
    if not owner and key in UNITS and isinstance(document.get("records"), list):
        with suppress(TypeError):  # a wrong type is reported when the experiment is checked
            document["records"] = [t for t in document["records"] if t < value] + [value]


def _key_path(key: str) -> list[str]:
    """A dotted key's parts, which may be quoted as in TOML."""
    if '"' not in key and "'" not in key:
        return [part.strip() for part in key.split(".")]
    try:
        table: Any = tomllib.loads(f"{key} = 0")
    except tomllib.TOMLDecodeError:
        raise UserError("is not a dotted key") from None
    path = []
    while isinstance(table, dict):
        ((part, table),) = table.items()
        path.append(part)
    return path


def _spelling(table: Table, key: str) -> str:
    same = [name for name in table if name.casefold() == key.casefold()]
    return key if key in table or not same else same[0]


def _discard(table: Table, key: str) -> None:
    table.pop(_spelling(table, key), None)


def _subtable(table: Any, path: list[str]) -> Table:
    for part in path:
        table = table.get(_spelling(table, part))
        if not isinstance(table, dict):
            return {}
    return table


def _subtables(table: Table, key: str) -> list[Table]:
    return [value for value in _subtable(table, [key]).values() if isinstance(value, dict)]
