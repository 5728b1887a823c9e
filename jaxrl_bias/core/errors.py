"""The error for mistakes in what a user gave us, and lookups that explain a miss."""

import difflib
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

_MOST_NAMES_LISTED = 40


class UserError(ValueError):
    """A mistake that the user can mend. The command line prints it as one line, with status 2."""


class TaskError(UserError):
    """An exception in the code of a task. The message ends with that code's own traceback."""


def users_traceback(error: BaseException) -> str:
    """For a `TaskError`: without the frames of ours that led to the user's."""
    report, ours = (
        traceback.TracebackException.from_exception(error),
        str(Path(__file__).parents[1]),
    )
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    return "the task raised an exception:\n" + "".join(report.format()).rstrip()


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


@contextmanager
def located(where: object) -> Iterator[None]:
    """Prefix any `UserError` raised inside with the file, table or key that it concerns."""
    try:
        yield
    except UserError as error:
        kind = TaskError if isinstance(error, TaskError) else UserError
        raise kind(f"{where}: {error}") from error.__cause__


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
