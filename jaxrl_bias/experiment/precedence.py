"""Which section of a document wins, for reading a setting and for overriding one."""

import itertools
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from jaxrl_bias.core.errors import UserError, match_name, require
from jaxrl_bias.experiment.axes import Entries, Section, entries_of

Keys = tuple[str, ...]  # the way to a section, as ("when", "chain", "agents", "QL")

UNITS = ("steps", "episodes")
DEFAULTS = ("defaults",)


def weakest_first(subject: Keys, env: str | None) -> list[Keys]:
    """The sections that can set one of `subject`'s keys in an environment. A later one wins.

    A subject is ("agents", label), ("defaults",), ("env",), ("evaluation",), or () for the top.
    """
    scopes = [()] if env is None else [(), ("when", env)]
    within = [DEFAULTS, subject] if subject[:1] == ("agents",) and len(subject) > 1 else [subject]
    return [(*scope, *section) for scope in scopes for section in within]


def settled(document: Section, subject: Keys, env: str) -> Entries:
    """Each key that a section of `subject` itself names, with the value that wins in `env`."""
    own: Entries = {}
    winners: Entries = {}
    for keys in weakest_first(subject, env):
        entries = entries_of(_find(document, keys), ".".join(keys))
        for rival in [rival for key in entries for rival in _rivals(subject, key) if rival != key]:
            own.pop(rival, None)
        winners |= entries
        own |= entries if keys in (subject, ("when", env, *subject)) else {}
    return {key: winners[key] for key in own}


def strength(keys: Keys) -> tuple[bool, bool]:
    """Orders overrides among themselves, as `weakest_first` orders the sections that they name."""
    is_special = keys[0].lower() == "when"
    return is_special, "".join(keys[2 * is_special :][:1]).lower() != DEFAULTS[0]


def gives(section: Section, key: str) -> bool:
    """Whether an agent's section fixes or sweeps a key."""
    return bool(_holders(section, DEFAULTS, key))


def override(document: Section, keys: Keys, value: Any) -> None:
    """Set a key, or replace a section, so that it wins over all that the document says.

    The document is edited, and not given one more layer, so that the stored file reruns it.
    """
    leaves = list(_leaves(keys, value)) if isinstance(value, dict) else []
    for leaf in [(keys, value), *leaves]:
        _set(document, *leaf)


def _set(document: Section, keys: Keys, value: Any) -> None:
    *section, key = _spelt(document, keys)
    is_sweep = len(section) > 1 and section[-1].lower() == "sweep"
    place = tuple(section[: -1 if is_sweep else None])
    env = place[1] if place[:1] == ("when",) and len(place) > 1 else None
    subject = place if env is None else place[2:]

    cleared, written = [place], [place]
    for stronger in _stronger(document, subject, env):
        if not _holders(subsection(document, stronger), subject, key):
            continue
        if subject == DEFAULTS:
            # Overwritten and not cleared, since the agent might not take this key from [defaults].
            written.append(stronger)
        elif stronger[2:] == DEFAULTS:
            # Other agents still need this default, so it stays, and a stronger section is written.
            written.append((*stronger[:2], *subject))
        else:
            cleared.append(stronger)
    for keys in cleared + written:
        for holder, name in _holders(subsection(document, keys), subject, key):
            del holder[name]
    for keys in written:
        _section(document, keys + ("sweep",) * is_sweep)[key] = value
    if not subject and key in UNITS:
        _cut_records(document, env, value)
    if place == ("env",) and key.lower() == "name":
        keep_only(subsection(document, ("when",)), value if isinstance(value, list) else [value])


def _stronger(document: Section, subject: Keys, env: str | None) -> Iterator[Keys]:
    """The sections that win over `subject`'s at the top, or over its section in `env`'s [when]."""
    place = subject if env is None else ("when", env, *subject)
    agents = [("agents", label) for label in subsection(document, ("agents",))]
    envs: list[Any] = [env] if env else list(subsection(document, ("when",))) or [None]
    for reached, name in itertools.product(agents if subject == DEFAULTS else [subject], envs):
        order = weakest_first(reached, name)
        yield from order[order.index(place) + 1 :]


def _leaves(keys: Keys, section: Section) -> Iterator[tuple[Keys, Any]]:
    for key, value in section.items():
        yield from (
            _leaves((*keys, key), value) if isinstance(value, dict) else [((*keys, key), value)]
        )


def _rivals(subject: Keys, key: str) -> tuple[str, ...]:
    """The keys that one displaces: itself, and for a length the other kind of length."""
    return UNITS if not subject and key in UNITS else (key,)


def _holders(section: Section, subject: Keys, key: str) -> list[tuple[Section, str]]:
    """Where a section fixes or sweeps a key, and how it spells it."""
    places = section, subsection(section, ("sweep",))
    return [(s, k) for s in places for r in _rivals(subject, key) if (k := _as_written(s, r)) in s]


def _cut_records(document: Section, env: str | None, length: Any) -> None:
    """End the lists of records at a new length."""
    cases = subsection(document, ("when",))
    scopes = [subsection(cases, (env,))] if env else [document, *cases.values()]
    for scope in scopes:
        with suppress(TypeError):  # a wrong type is reported by the expansion
            key = _as_written(scope, "records")
            times: Any = scope.get(key, document.get("records") if env else None)
            scope[key] = [time for time in times if time < length] + [length]


def keep_only(section: Section, names: list[Any]) -> None:
    wanted = {_as_written(section, str(name)) for name in names}
    for name in section.keys() - wanted:
        del section[name]


def split_key(key: str) -> Keys:
    """A dotted key's parts, which may be quoted as in TOML."""
    if '"' not in key and "'" not in key:
        return tuple(part.strip() for part in key.split("."))
    try:
        section: Any = tomllib.loads(f"{key} = 0")
    except tomllib.TOMLDecodeError:
        raise UserError(f"{key}: is not a dotted key") from None
    parts = []
    while isinstance(section, dict):
        ((part, section),) = section.items()
        parts.append(part)
    return tuple(parts)


def subsection(section: Any, keys: Keys) -> Section:
    """The section there, in whatever case it was typed, or else an empty one."""
    for key in keys:
        section = section.get(_as_written(section, key))
        if not isinstance(section, dict):
            return {}
    return section


def _spelt(document: Section, keys: Keys) -> Keys:
    """With our own words in lower case, and an agent's label as the document has it."""
    scope = ("when", keys[1]) if keys[0].lower() == "when" and len(keys) > 2 else ()
    first, *rest = keys[len(scope) :]
    if first.lower() == "agents" and len(rest) > 1:
        rest[0] = match_name(rest[0], subsection(document, ("agents",)), "agent")
    elif first.lower() == "agents" and rest:  # a whole section, which may be a new one
        rest[0] = _as_written(subsection(document, ("agents",)), rest[0])
    return (*scope, first.lower(), *rest)


def _find(document: Any, keys: Keys) -> Any:
    """In a document whose keys have been checked. What is found may not be a section."""
    for key in keys:
        document = document.get(key, {})
    return document


def _section(section: Section, keys: Keys) -> Section:
    """The section there, made if need be."""
    for key in keys:
        section = section.setdefault(_as_written(section, key), {})
        require(isinstance(section, dict), f"{key} is not a table")
    return section


def _as_written(section: Section, key: str) -> str:
    same = [name for name in section if name.casefold() == key.casefold()]
    return key if key in section or not same else same[0]
