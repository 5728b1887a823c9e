"""From the entries of a table to checked values, classes and the user's own code."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxrl_bias.core.errors import UserError, located, match_name, require
from jaxrl_bias.core.validation import accepts_code, convert, validated
from jaxrl_bias.experiment import user_code
from jaxrl_bias.experiment.axes import Entries, Entry
from jaxrl_bias.experiment.objects import Table, is_ours, name_of, storable


class Reader(NamedTuple):
    folder: Path  # where `module:name` is looked for first

    def settings(self, point: Entries, hints: Mapping[str, Any]) -> tuple[Table, Table]:
        """A point's checked values, and the swept ones as they are shown."""
        settings, swept = {}, {}
        for entry in point.values():
            with located(entry.table):
                name = match_name(entry.key, hints, "key")
            with located(f"{entry.table}.{name}"):
                (value,) = entry.values
                code = self.code(value) if accepts_code(hints[name]) else value
                settings[name] = convert(code, hints[name])
            if entry.swept:
                swept[name] = storable(settings[name] if code is value else value)
        return settings, swept

    def subclass(self, entry: Entry | None, known: Mapping[str, type], base: type) -> Any:
        """The class that an entry names: one of the `known`, or the user's own."""
        if entry is None:
            return None
        with located(f"{entry.table}.{entry.key}"):
            cls = self.code(entry.values[0])
            if isinstance(cls, str):
                return known[match_name(cls, known, base.__name__.lower())]
            require(
                isinstance(cls, type) and issubclass(cls, base),
                f"expected a name or a subclass of {base.__name__}, got {entry.values[0]!r}",
            )
            return cls

    def code(self, value: Any) -> Any:
        return user_code.resolve(value, self.folder) if user_code.is_reference(value) else value


def construct(cls: Any, settings: Table) -> Any:
    """A checked instance."""
    for field in dataclasses.fields(cls):
        if field.name not in settings and field.default is field.default_factory:  # both MISSING
            raise UserError(f"needs a value for {field.name}")
    return validated(cls(**settings))


def spelt(entry: Entry, cls: type) -> str:
    """Our own name for a class, and the user's for theirs."""
    return name_of(cls) if is_ours(cls) else storable(entry.values[0])
