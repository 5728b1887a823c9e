"""Agents by tasks: each mean with its interval, and which agents may be the best."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxrl_bias.analysis.compare import UNCLEAR, differences_from_first
from jaxrl_bias.analysis.held_out import held_out
from jaxrl_bias.analysis.intervals import mean_estimate
from jaxrl_bias.analysis.outside import Outside
from jaxrl_bias.analysis.pool import Entry, by_task, named_results, pool, pool_notes
from jaxrl_bias.analysis.scores import WINDOWS, Source, choose_metric, direction
from jaxrl_bias.analysis.sizes import SIGNED, cancels, ranked_by, size_name
from jaxrl_bias.core.errors import UserError, match_name, require
from jaxrl_bias.results.dataset import swept_names


@dataclass(frozen=True, repr=False, eq=False)
class Means:
    """docs/papers.md lists the frames' columns."""

    metric: str
    window: str
    cells: pd.DataFrame  # a row for each agent and task
    runs: pd.DataFrame  # a row for each run
    remarks: list[str]

    @property
    def tasks(self) -> list[str]:
        return self.cells["task"].unique().tolist()

    def matrices(self) -> dict[str, np.ndarray]:
        return run_matrices(self.runs)


def run_matrices(runs: pd.DataFrame) -> dict[str, np.ndarray]:
    """By agent, its scores [runs, tasks], as rliable takes them. None may be missing."""
    tasks, matrices = runs["task"].unique(), {}
    for agent, own in runs.groupby("agent", sort=False):
        matrix = own.pivot(index="seed", columns="task", values="score").reindex(columns=tasks)
        require(
            matrix.notna().all(axis=None),
            f"{agent} lacks a score for some runs on {matrix.isna().any().idxmax()}, as when they "
            "diverged. A matrix has no gaps, so decide what those count as in .runs",
        )
        matrices[str(agent)] = matrix.to_numpy()
    return matrices


def tabulate(
    sources: Sequence[Source | Sequence[Source]],
    metric: str | None,
    window: str,
    each_setting: bool = False,
    outside: Outside | None = None,
) -> Means:
    datasets, window = named_results(sources), match_name(window, WINDOWS, "window")
    metric = choose_metric([*datasets.values()], metric)
    notes = ["Each cell is the mean over seeds ± half of its 95% Student interval."]
    if metric in SIGNED and any(cancels(dataset).any() for dataset in datasets.values()):
        notes.append(f"Start states would cancel in {metric}, so its size is shown.")
        sized = {name: ranked_by(dataset, metric) for name, dataset in datasets.items()}
        datasets, metric = {name: own for name, (own, _) in sized.items()}, size_name(metric)
    for name, dataset in datasets.items():
        if swept_names(dataset, "agent") and not each_setting:
            datasets[name] = held_out(dataset, metric, window)
            notes.append(
                "In each task, an agent has its best setting on the first half of the seeds, and "
                f"is measured on the others, {datasets[name].attrs['seeds']}."
            )
    entries = pool(datasets, metric, window, outside)
    leaders = _leaders(entries, metric)
    if leaders:
        best = "the least mean size" if direction(metric) == "nearer zero" else "the best mean"
        notes.append(
            f"Bold or starred: {best}, and any that is not clearly worse, by differences that hold "
            "together at 95%. A cell with only one run, or with some missing, takes no part."
        )
    notes += pool_notes(datasets.values(), entries, metric, "means")
    cells = pd.DataFrame(_cell(e) | {"leads": (e.task, e.label) in leaders} for e in entries)
    runs = pd.concat(map(_runs, entries), ignore_index=True)
    return Means(metric, window, cells, runs, list(dict.fromkeys(notes)))


def _cell(entry: Entry) -> dict[str, Any]:
    values = entry.scores.values[~np.isnan(entry.scores.values)]
    mean, margin = values[0] if len(values) else math.nan, math.nan
    if len(values) > 1:
        with np.errstate(invalid="ignore"):  # infinite scores have no spread
            estimate = mean_estimate(values)
        mean, margin = estimate.value, float(estimate.margin())
    return {
        "agent": entry.label,
        "task": entry.task,
        "mean": mean,
        "margin": margin,
        "seeds": len(values),
        "runs": len(entry.scores.values),
        "settings": entry.tuned,
    }


def _runs(entry: Entry) -> pd.DataFrame:
    own = {"seed": entry.scores.seeds, "score": entry.scores.values}
    return pd.DataFrame({"agent": entry.label, "task": entry.task} | own)


def _leaders(entries: Sequence[Entry], metric: str) -> set[tuple[str, str]]:
    """As (task, label). Missing runs flatter a mean, and a single run has no interval."""
    whole = [e for e in entries if len(e.scores.merits) > 1 and np.isfinite(e.scores.merits).all()]
    tasks = [sorted(own, key=lambda e: -e.scores.merits.mean()) for own in by_task(whole).values()]
    if direction(metric) and any(rivals for _, *rivals in tasks):
        with suppress(UserError):  # there are too few seeds to test any difference
            differences = differences_from_first(tasks, metric, 0.05)
            close = differences[differences["verdict"] == UNCLEAR]
            firsts = {(first.task, first.label) for first, *_ in tasks}
            return firsts | set(zip(close["task"], close["agent"], strict=True))
    return set()
