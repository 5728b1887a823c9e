"""Scores that were measured elsewhere, such as a paper's or another library's."""

import csv
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxrl_bias.analysis.reference import task_meaning
from jaxrl_bias.core.errors import UserError, located, match_name, require

# A CSV file or a frame with a row for each run; or by agent, a matrix [runs, tasks].
type Outside = str | os.PathLike[str] | pd.DataFrame | Mapping[str, ArrayLike]

_COLUMNS = ["agent", "task", "score"]


def outside_scores(outside: Outside, tasks: Mapping[str, str]) -> dict[tuple[str, str], np.ndarray]:
    """Each run's score, by agent and task. `tasks` are ours, each with its environment."""
    with located(outside if isinstance(outside, str | os.PathLike) else "outside"):
        if isinstance(outside, Mapping):
            return {
                (str(agent), task): runs
                for agent, matrix in outside.items()
                for task, runs in zip(tasks, _matrix(agent, matrix, list(tasks)).T, strict=True)
            }
        rows = _checked(outside if isinstance(outside, pd.DataFrame) else _read(outside))
        names = {name: _task(name, tasks) for name in rows["task"].unique()}
        groups = rows.groupby(["agent", rows["task"].map(names)], sort=False)["score"]
        return {key: runs.to_numpy(float) for key, runs in groups}


def _matrix(agent: str, given: ArrayLike, tasks: list[str]) -> np.ndarray:
    expected = f"{agent}: expected [runs, {len(tasks)}] numbers, for {'; '.join(tasks)} in turn"
    try:
        matrix = np.array(given, float)
    except (TypeError, ValueError):
        raise UserError(expected) from None
    matrix = matrix[:, None] if matrix.ndim == 1 and len(tasks) == 1 else matrix
    require(matrix.size and matrix.shape[1:] == (len(tasks),), f"{expected}, got {[*matrix.shape]}")
    return matrix


def _read(path: str | os.PathLike[str]) -> pd.DataFrame:
    try:
        rows = pd.read_csv(
            Path(path).expanduser(),
            sep=None,
            engine="python",
            encoding="utf-8-sig",
            dtype=str,
            keep_default_na=False,
            header=None,  # so that a row with too many cells is an error
        )
    except UnicodeDecodeError:
        raise UserError("is not UTF-8 text; save it as CSV UTF-8") from None
    except (OSError, TypeError, ValueError, csv.Error) as error:
        raise UserError(f"cannot be read as CSV: {error}") from None
    return rows[1:].set_axis(rows.iloc[0], axis=1)


def _checked(frame: pd.DataFrame) -> pd.DataFrame:
    """The three columns, without blank rows. A blank score is a run that has none."""
    frame = frame.rename(columns=lambda name: str(name).strip().lower())
    found = [name for name in frame.columns if name in _COLUMNS]
    require(
        sorted(found) == sorted(_COLUMNS),
        f"needs one column each of agent, task and score, and has {', '.join(frame.columns)}",
    )
    cells = frame.astype(object).fillna("").map(lambda cell: str(cell).strip())
    rows = cells[(cells[_COLUMNS] != "").any(axis=1)]
    if "seed" in rows:  # as in a file of learning curves
        is_repeat = rows.duplicated(["agent", "task", "seed"]) & (rows["seed"] != "")
        require(not is_repeat.any(), "a seed has several rows; give one score for each run")
    require(len(rows), "holds no scores")
    require((rows[["agent", "task"]] != "").all(axis=None), "a row has no agent, or no task")
    return rows.assign(score=rows["score"].map(_number))


def _number(text: str) -> float:
    try:
        return float(text.replace("−", "-") or "nan")
    except ValueError:
        raise UserError(f"the score {text!r} is not a number such as -3250.5") from None


def _task(name: str, tasks: Mapping[str, str]) -> str:
    """An environment's name will do if it has only one task."""
    same = [task for task in tasks if task_meaning(task) == task_meaning(name)]
    same = same or [task for task, env in tasks.items() if task_meaning(env) == task_meaning(name)]
    return same[0] if len(same) == 1 else match_name(name, tasks, "task")
