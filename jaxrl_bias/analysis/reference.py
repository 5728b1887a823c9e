"""The reference: each task's low and high score, which put different tasks on one scale."""

import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from jaxrl_bias.analysis.scores import merit
from jaxrl_bias.core.errors import UserError, located, match_name, require

Reference = Mapping[str, Sequence[float]] | str | os.PathLike[str]

_NUMBER = re.compile(r"(?<=[=\[,])[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?(?=[\s,\]]|$)")


def reference_merits(
    reference: Reference, tasks: Mapping[str, str], metric: str
) -> dict[str, np.ndarray]:
    """The merits that count as 0 and 1 in each task. `tasks` gives each one's environment."""
    scores = _read(reference)
    with located("reference"):
        keys: dict[tuple[str, ...], str] = {}
        for key in map(str, scores):
            same = keys.setdefault(task_meaning(key), key)
            require(same == key, f"{same!r} and {key!r} are the same task")
        chosen = {
            task: keys.get(task_meaning(task))
            or keys.get(task_meaning(env))
            or match_name(task, scores, "task")
            for task, env in tasks.items()
        }
        names = dict.fromkeys([*tasks, *tasks.values()])
        for meaning in keys.keys() - map(task_meaning, names):
            match_name(keys[meaning], names, "task")
        return {task: _ends(key, scores[key], metric) for task, key in chosen.items()}


def _read(reference: Reference) -> Mapping[str, object]:
    if isinstance(reference, Mapping):
        return reference
    try:
        return tomllib.loads(Path(reference).expanduser().read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"{reference}: cannot be read as TOML: {error}") from None


def task_meaning(name: str) -> tuple[str, ...]:
    """A task's name, whatever its case, its spaces, its settings' order and their numbers' form."""
    text = re.sub(r"\s*([=,\[])\s*|\s+(?=\])", r"\1", name.casefold().replace("−", "-"))
    words = _NUMBER.sub(lambda number: f"{float(number[0]):z.12g}", text).split()
    return (*words[:1], *sorted(word.removeprefix("env.") for word in words[1:]))


def _ends(name: str, given: object, metric: str) -> np.ndarray:
    try:
        worst, best = ends = np.sort(merit(metric, np.array(given, float)))
    except (TypeError, ValueError):
        raise UserError(f"{name}: expected [low, high], got {given!r}") from None
    require(
        ends.ndim == 1 and np.isfinite(ends).all() and worst < best,
        f"{name}: expected two finite scores, one better than the other, got {given!r}",
    )
    return ends
