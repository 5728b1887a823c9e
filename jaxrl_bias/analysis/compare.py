"""Which differences between agents are real. docs/comparing.md has the method."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from jaxrl_bias.analysis import intervals
from jaxrl_bias.analysis.reference import Reference, reference_merits
from jaxrl_bias.analysis.scores import (
    WINDOWS,
    Scores,
    Source,
    agent_results,
    choose_metric,
    direction,
    seed_scores,
)
from jaxrl_bias.core.errors import UserError, match_name, require
from jaxrl_bias.core.text import listing
from jaxrl_bias.results.migration import legacy_note
from jaxrl_bias.results.naming import config_labels, panel_labels
from jaxrl_bias.results.subsets import selection_note

UNCLEAR = "no clear difference"
UNTESTED = "too few shared seeds"
FEW_SEEDS = 30  # with fewer, intervals lean on the scores being roughly normal


class Entry(NamedTuple):
    """One configuration in its task."""

    task: str
    env: str
    label: str
    agent: str  # the label without its swept settings
    scores: Scores

    def __str__(self) -> str:
        return f"{self.label} on {self.task}"


@dataclass(frozen=True, repr=False, eq=False)
class Verdicts:
    """docs/comparing.md lists the frames' columns."""

    metric: str
    window: str
    confidence: float
    scores: pd.DataFrame  # a row for each task and agent
    differences: pd.DataFrame  # likewise, except for the baselines
    aggregate: pd.DataFrame | None  # a row for each agent, if a reference was given
    remarks: list[str]


def judge(
    sources: Sequence[Source],
    metric: str | None,
    baseline: str | None,
    window: str,
    reference: Reference | None,
    confidence: float,
) -> Verdicts:
    require(sources, "give at least one dataset or results folder")
    require(0 < confidence < 1, f"confidence lies between 0 and 1, as 0.95 does; got {confidence}")
    datasets = [agent_results(source) for source in sources]
    metric, window = choose_metric(datasets, metric), match_name(window, WINDOWS, "window")
    entries = _pool(dict(zip(_source_names(sources), datasets, strict=True)), metric, window)
    tasks = _baseline_first(entries, baseline)
    differences = _differences(tasks, metric, 1 - confidence)
    notes = [*_method_notes(differences, metric, confidence), *_data_notes(entries, tasks, metric)]
    notes += filter(
        None, dict.fromkeys(note(d) for d in datasets for note in (legacy_note, selection_note))
    )
    aggregate = None
    if reference is not None:
        ends = reference_merits(reference, {task[0].task: task[0].env for task in tasks}, metric)
        aggregate, more = _aggregate(tasks, ends, metric, 1 - confidence)
        notes += more
    scores = pd.DataFrame(_score_row(entry) for task in tasks for entry in task)
    return Verdicts(metric, window, confidence, scores, differences, aggregate, notes)


def _source_names(sources: Sequence[Source]) -> list[str]:
    """The shortest of three kinds of name that tells the sources apart."""
    paths = [s.attrs.get("name", "") if isinstance(s, xr.Dataset) else str(s) for s in sources]
    kinds = [Path(path).name for path in paths], paths, [f"#{i + 1}" for i in range(len(paths))]
    return next(names for names in kinds if len(set(names) - {""}) == len(sources))


def _pool(datasets: Mapping[str, xr.Dataset], metric: str, window: str) -> list[Entry]:
    """Sources share a task if its settings are equal, whether or not they swept them."""
    tasks: dict[str, str] = {}  # the names of earlier sources' tasks, by their settings
    pooled, old_keys = [], _keys_of_format_1(datasets.values())
    for source, dataset in datasets.items():
        found, taken = {}, set(tasks.values())
        for panel, label, scores, (env, agent, settings) in zip(
            panel_labels(dataset),
            config_labels(dataset),
            seed_scores(dataset, metric, window),
            np.transpose([dataset[name].values for name in ("env", "agent", "settings")]).tolist(),
            strict=True,
        ):
            key = _task_key(json.loads(settings), old_keys.get(env)) or panel
            found[key] = tasks.get(key, f"{panel} ({source})" if panel in taken else panel)
            pooled.append((source, Entry(found[key], env, label, agent, scores)))
        tasks |= found
    uses = Counter((entry.task, entry.label) for _, entry in pooled)
    clashing = {label for (_, label), count in uses.items() if count > 1}
    return [
        entry._replace(label=f"{entry.label} ({source})") if entry.label in clashing else entry
        for source, entry in pooled
    ]


def _keys_of_format_1(datasets: Iterable[xr.Dataset]) -> dict[str, set[str]]:
    """By environment: the settings that its results stored, which are fewer than today's."""
    return {
        str(env): set(json.loads(settings)["env"])
        for dataset in datasets
        if "legacy" in dataset.attrs
        for env, settings in zip(dataset["env"].values, dataset["settings"].values, strict=True)
    }


def _task_key(stored: dict[str, Any], old_keys: set[str] | None) -> str:
    """A setting that older results lack does not tell tasks apart, if they implied its value."""
    ignored = set() if old_keys is None else stored.get("implied", {}).keys() - old_keys
    own = {key: value for key, value in stored.get("env", {}).items() if key not in ignored}
    return json.dumps(own, sort_keys=True) if own else ""


def _baseline_first(entries: Sequence[Entry], baseline: str | None) -> list[list[Entry]]:
    """The entries of each task that has the baseline. An agent stands for its first setting."""
    names = dict.fromkeys(name for entry in entries for name in (entry.label, entry.agent))
    name = entries[0].agent if baseline is None else match_name(baseline, names, "baseline")
    by_task: dict[str, list[Entry]] = {}
    for entry in entries:
        by_task.setdefault(entry.task, []).append(entry)
    tasks = []
    for task in by_task.values():
        matches = [e for e in task if e.label == name] + [e for e in task if e.agent == name]
        if matches:
            tasks.append([matches[0], *(entry for entry in task if entry is not matches[0])])
    require(
        any(rivals for _, *rivals in tasks),
        f"nothing to compare: no task has a second agent or setting beside {name}",
    )
    return tasks


def _score_row(entry: Entry) -> dict[str, Any]:
    scored = ~np.isnan(entry.scores.values)
    values, merits = entry.scores.values[scored], entry.scores.merits[scored]
    with np.errstate(invalid="ignore"):  # infinite scores of both signs have no mean
        mean, size = (x.mean() if len(x) else math.nan for x in (values, np.abs(merits)))
    return {
        "task": entry.task,
        "agent": entry.label,
        "mean": mean,
        "mean_size": size,
        "seeds": len(values),
        "runs": entry.scores.finished,
        "diverged": entry.scores.diverged_in_all,
    }


def _on_shared_seeds(entries: Sequence[Entry]) -> tuple[np.ndarray, np.ndarray]:
    """Merits [entries, seeds], and which runs lack one because they diverged."""
    scores = [entry.scores for entry in entries]
    shared = reduce(lambda a, b: np.intersect1d(a, b, True), (own.seeds for own in scores))
    runs = [(own, np.searchsorted(own.seeds, shared)) for own in scores]
    merits = np.array([own.merits[rows] for own, rows in runs])
    return merits, np.isnan(merits) & [own.diverged[rows] for own, rows in runs]


def _differences(tasks: Sequence[list[Entry]], metric: str, risk: float) -> pd.DataFrame:
    pairs = [(baseline, rival) for baseline, *rivals in tasks for rival in rivals]
    rows, gains = [], {}
    for index, (baseline, rival) in enumerate(pairs):
        merits, diverged = _on_shared_seeds((baseline, rival))
        scored = np.isfinite(merits).all(0)
        row = {
            "task": rival.task,
            "agent": rival.label,
            "baseline": baseline.label,
            "pairs": scored.sum(),
            "diverged_pairs": diverged.any(0).sum(),
            "infinite_pairs": np.isinf(merits).any(0).sum(),
        }
        if scored.sum() > 1:
            gains[index] = intervals.mean_estimate(merits[1, scored] - merits[0, scored])
            theirs, ours = (runs[~np.isnan(runs)] for runs in np.where(diverged, -np.inf, merits))
            row["improvement"] = intervals.probability_of_improvement(ours, theirs)
        rows.append(row)
    if not gains:
        raise UserError(f"nothing to compare: {_why_untested(*pairs[0], metric)}")

    shared_risk = risk / len(gains)  # Bonferroni's correction
    falling = direction(metric) in ("lower", "nearer zero")
    for index, gain in gains.items():
        rows[index] |= _verdict(gain, shared_risk, metric, sign=-1 if falling else 1)
        rows[index]["seeds_needed"] = gain.seeds_needed(shared_risk)
    return pd.DataFrame(rows).fillna({"verdict": UNTESTED})


def _verdict(gain: intervals.Estimate, risk: float, metric: str, sign: int = 1) -> dict[str, Any]:
    """The verdict is read off the interval. `sign` turns merit back into the metric's units."""
    least, most = gain.interval(risk)
    better, worse = verdict_words(metric)
    low, high = sorted((sign * least, sign * most))
    verdict = better if least > 0 else worse if most < 0 else UNCLEAR
    return {"difference": sign * gain.value, "low": low, "high": high, "verdict": verdict}


def verdict_words(metric: str) -> tuple[str, str]:
    return ("better", "worse") if direction(metric) else ("higher", "lower")


def _why_untested(baseline: Entry, rival: Entry, metric: str) -> str:
    for entry in (baseline, rival):
        scores = entry.scores
        if scores.finished < 2:
            cure = "finish the run" if scores.unfinished else "run at least 2"
            return f"{entry} has {'one' if scores.finished else 'no'} finished seed; {cure}"
        if len(scores.seeds) < 2:
            return f"{entry} kept the curves of fewer than 2 seeds; raise curves_megabytes"
        if np.isfinite(scores.values).sum() < 2:
            cause = (
                "diverged" if scores.diverged.any() else f"have no finite {metric} in the window"
            )
            return f"the runs of {entry} {cause}"
    return f"{baseline.label} and {rival} have fewer than 2 shared seeds; run them on the same ones"


def _aggregate(
    tasks: Sequence[list[Entry]], ends: Mapping[str, np.ndarray], metric: str, risk: float
) -> tuple[pd.DataFrame, list[str]]:
    """The interquartile means of the agents that every task has, and notes on them."""
    labelled = [{entry.label: entry for entry in task} for task in tasks]
    labels = [label for label in labelled[0] if all(label in task for task in labelled)]
    require(
        tasks[0][0].label in labels and len(labels) > 1,
        "reference: comparing across tasks needs the baseline and another agent in every task",
    )
    entries = [task[label] for label in labels for task in labelled]
    merits, diverged = (x.reshape(len(labels), len(tasks), -1) for x in _on_shared_seeds(entries))
    worst, best = np.transpose([ends[task[0].task] for task in tasks])
    scores = (merits - worst[:, None]) / (best - worst)[:, None]
    scores = np.where(diverged, np.nanmin(scores, (0, 2), keepdims=True, initial=0), scores)
    scores = scores[..., np.isfinite(scores).all((0, 1))]
    require(scores.shape[2] > 1, "reference: the tasks and agents have fewer than 2 shared seeds")

    rows: list[dict[str, Any]] = []
    estimates = intervals.interquartile_estimates(scores)
    for label, own, iqm, gain in zip(labels, scores, *estimates, strict=True):
        low, high = iqm.interval(risk)
        row = {
            "agent": label,
            "seeds": iqm.seeds,
            "iqm": iqm.value,
            "iqm_low": low,
            "iqm_high": high,
        }
        if rows:
            row |= _verdict(gain, risk / (len(labels) - 1), metric)
            chances = map(intervals.probability_of_improvement, own, scores[0])
            row["improvement"] = np.mean(list(chances))
        rows.append(row)
    notes = [
        "Across tasks, each task's reference scores count as 0 (the worse) and 1, and only seeds "
        "with a finite score in every task are used. Intervals come from a stratified bootstrap; "
        "those of the differences are corrected for their own number."
    ]
    if diverged.any():
        notes.append("There a diverged run scores 0, or its task's worst score if that is lower.")
    if partial := listing(label for task in labelled for label in task if label not in labels):
        notes.append(f"Not in every task, and so left out there: {partial}.")
    return pd.DataFrame(rows), notes


def _method_notes(differences: pd.DataFrame, metric: str, confidence: float) -> Iterator[str]:
    tested = differences[differences["verdict"] != UNTESTED]
    corrected = f", corrected so that all {len(tested):,} hold together" if len(tested) > 1 else ""
    better, _ = verdict_words(metric)
    yield (
        f"Differences are from {listing(differences['baseline'])}, paired by seed, with "
        f"{100 * confidence:g}% intervals{corrected}. P({better}) is the chance that "
        f"one run is {better} than one of the baseline's."
    )
    yield {
        None: f"It is not known whether more {metric} is better, so verdicts say higher or lower.",
        "nearer zero": f"Nearer zero is better, so the mean size of {metric} is compared. Signs "
        "cannot cancel in it between runs, records or start states, as they do in the mean.",
    }.get(direction(metric), f"The {direction(metric)} the {metric}, the better.")
    if (tested["verdict"] == UNCLEAR).any():
        yield (
            "No clear difference does not mean equal. The number of seeds that would tell is "
            "rough: it takes the measured difference for the true one."
        )
    if np.isinf(tested["low"]).any():
        yield "An interval is unbounded where a few seeds all gave the very same difference."
    if tested["pairs"].min() < FEW_SEEDS:
        yield f"Below {FEW_SEEDS} seeds, rare failures or skewed scores can fool an interval."


def _data_notes(
    entries: Sequence[Entry], tasks: Sequence[list[Entry]], metric: str
) -> Iterator[str]:
    """Every way in which the comparison rests on less than all that was planned."""
    if unfinished := sum(entry.scores.unfinished for entry in entries):
        yield f"Unfinished runs are left out: {unfinished:,} of them."
    if cut := [e.scores for e in entries if len(e.scores.seeds) < e.scores.finished]:
        yield (
            f"Only {len(cut[0].seeds):,} of {cut[0].finished:,} seeds are used: those whose own "
            "curves were kept. Raise curves_megabytes in the experiment to keep more."
        )
    if diverged := listing(str(entry) for entry in entries if entry.scores.diverged_in_all):
        effect = " They are left out of means and differences, and count as losses in P."
        yield f"Runs diverged in {diverged}.{'' if metric == 'diverged' else effect}"
    if missing := _counted(entries, lambda s: np.isnan(s.values) & ~s.diverged):
        yield f"Runs with no {metric} in the window are left out, in: {missing}."
    if infinite := _counted(entries, lambda s: np.isinf(s.values)):
        yield f"Infinite scores count in means and in P, but not in differences: {infinite}."
    if uneven := listing(
        first.task
        for first, *rest in tasks
        if any(entry.scores.records != first.scores.records for entry in rest)
    ):
        yield f"Agents were scored at different times, which may be unfair, in: {uneven}."
    compared = {baseline.task for baseline, *_ in tasks}
    if skipped := listing(entry.task for entry in entries if entry.task not in compared):
        yield f"Left out, because the baseline was not run there: {skipped}."


def _counted(entries: Sequence[Entry], chosen: Callable[[Scores], np.ndarray]) -> str:
    """The entries that have any `chosen` runs, each with how many."""
    runs = ((entry, chosen(entry.scores)) for entry in entries)
    return listing(f"{entry} ({own.sum():,} of {len(own):,})" for entry, own in runs if own.any())
