"""Changes to an experiment from the command line or from Python, which have the last word."""

import tomllib
from contextlib import suppress
from typing import Any

from jaxrl_bias.core.errors import UserError, match_name, require
from jaxrl_bias.experiment.objects import UNITS, Table


def override(document: Table, dotted: str, value: Any) -> None:
    """Set a key, and change every table that would otherwise win over it."""
    *owner, key = _key_path(dotted)
    is_sweep = len(owner) > 1 and owner[-1].lower() == "sweep"
    owner = [part.lower() for part in owner[:1]] + owner[1 : -1 if is_sweep else None]
    if owner[:1] == ["agents"] and len(owner) > 1:
        owner[1] = match_name(owner[1], subtable(document, ["agents"]), "agent")
    key = key if owner else key.lower()
    is_length = not owner and key in UNITS

    for scope in [document, *_subtables(document, "when")]:
        for name in UNITS if is_length else [key]:
            _unset(subtable(scope, owner), name)
        for agent in _subtables(scope, "agents") if owner == ["defaults"] else []:
            if _unset(agent, key):
                _set(agent, ["sweep"] * is_sweep, key, value)
        if is_length:
            _cut_records(scope, value)
    _set(document, owner + ["sweep"] * is_sweep, key, value)
    if owner == ["env"] and key.lower() == "name":
        _keep_cases(document, value if isinstance(value, list) else [value])


def shorten(scope: Table, unit: str, length: int) -> None:
    """End the runs of the document, or of one of its [when] tables, by `length` at the latest."""
    key, records = _spelling(scope, unit), _spelling(scope, "records")
    if key in scope:
        scope[key] = min(scope[key], length)
    if isinstance(scope.get(records), list):
        scope[records] = [time for time in scope[records] if time <= length]


def _set(table: Table, path: list[str], key: str, value: Any) -> None:
    for part in path:
        table = table.setdefault(_spelling(table, part), {})
        require(isinstance(table, dict), f"{part} is not a table")
    table[key] = value


def _unset(table: Table, key: str) -> bool:
    """Remove a setting, fixed or swept. Returns whether it was there."""
    removed = [t.pop(_spelling(t, key), None) for t in (table, subtable(table, ["sweep"]))]
    return any(value is not None for value in removed)


def _cut_records(scope: Table, length: Any) -> None:
    key = _spelling(scope, "records")
    with suppress(KeyError, TypeError):  # a wrong type is reported when the experiment is checked
        scope[key] = [time for time in scope[key] if time < length] + [length]


def _keep_cases(document: Table, names: list[Any]) -> None:
    """Drop the [when] tables of environments that are no longer run."""
    cases, wanted = subtable(document, ["when"]), {str(name).casefold() for name in names}
    for name in [name for name in cases if name.casefold() not in wanted]:
        del cases[name]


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


def subtable(table: Any, path: list[str]) -> Table:
    for part in path:
        table = table.get(_spelling(table, part))
        if not isinstance(table, dict):
            return {}
    return table


def _subtables(table: Table, key: str) -> list[Table]:
    return [value for value in subtable(table, [key]).values() if isinstance(value, dict)]
