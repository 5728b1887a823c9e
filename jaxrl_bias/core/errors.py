"""The error for mistakes in what a user gave us, and lookups that explain a miss."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_MOST_NAMES_LISTED = 40


class UserError(ValueError):
    """A mistake that the user can mend. The command line prints it as one line, with status 2."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


@contextmanager
def located(where: object) -> Iterator[None]:
    """Prefix any `UserError` raised inside with the file, table or key that it concerns."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{where}: {error}") from error.__cause__


def match_name(name: object, known: Iterable[str], kind: str) -> str:
    """The known name that equals `name` but for case, or an error that offers the nearest."""
    known = list(known)
    if name in known:
        return str(name)
    folded = {candidate.casefold(): candidate for candidate in known}
    wanted = str(name).casefold()
    if wanted in folded:
        return folded[wanted]
    message = f"unknown {kind} {name!r}."
    if nearest := difflib.get_close_matches(wanted, folded, n=1, cutoff=0.5):
        message += f" Did you mean {folded[nearest[0]]!r}?"
    if len(folded) <= _MOST_NAMES_LISTED:
        message += f" Allowed: {', '.join(folded.values()) or 'none'}"
    raise UserError(message)
