"""The user's own names for agents, tasks, settings, metrics and states."""

import re
from collections.abc import Callable, Iterable, Mapping

from jaxrl_bias.core.errors import require
from jaxrl_bias.results.naming import metric_title

Labels = Mapping[str, str]  # from our name to theirs


def relabeller(labels: Labels | None, known: Iterable[str] = ()) -> Callable[[str], str]:
    """Replaces whole names wherever they stand, so "members" renames "EBQL members=10" too.

    A `known` name is not taken apart, so "TQC" leaves "Adaptive TQC" alone.
    """
    if not labels:
        return str
    require(
        isinstance(labels, Mapping) and all(isinstance(x, str) and x for x in labels),
        f'labels: expected a dict such as {{"EBQL": "Ours"}}, got {labels!r}',
    )
    names = {name: name for name in known}
    names |= {metric_title(old): new for old, new in labels.items()} | dict(labels)
    any_name = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    pattern = re.compile(rf"(?<![\w/.-])(?:{any_name})(?![\w/-]|\.\d)")
    return lambda text: pattern.sub(lambda found: str(names[found[0]]), text)
