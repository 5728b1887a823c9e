"""Which differences between agents are real. docs/comparing.md has the method."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from jaxrl_bias.analysis import intervals
from jaxrl_bias.analysis.outside import Outside
from jaxrl_bias.analysis.pool import Entry, by_task, named_results, pool, pool_notes
from jaxrl_bias.analysis.reference import Reference, reference_merits
from jaxrl_bias.analysis.scores import WINDOWS, Source, choose_metric, direction
from jaxrl_bias.core.errors import UserError, match_name, require
from jaxrl_bias.core.text import listing

UNCLEAR = "no clear difference"
UNTESTED = "too few shared seeds"
_LEFT_OUT_OF = "means and differences, and count as losses in P"
FEW_SEEDS = 30  # with fewer, intervals lean on the scores being roughly normal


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
    sources: Sequence[Source | Sequence[Source]],
    metric: str | None,
    baseline: str | None,
    window: str,
    reference: Reference | None = None,
    confidence: float = 0.95,
    outside: Outside | None = None,
) -> Verdicts:
    require(0 < confidence < 1, f"confidence lies between 0 and 1, as 0.95 does; got {confidence}")
    datasets = named_results(sources)
    metric, window = (
        choose_metric([*datasets.values()], metric),
        match_name(window, WINDOWS, "window"),
    )
    entries = pool(datasets, metric, window, outside)
    tasks = _baseline_first(entries, baseline)
    differences = differences_from_first(tasks, metric, 1 - confidence)
    notes = [
        *_method_notes(differences, metric, confidence),
        *pool_notes(datasets.values(), entries, metric, _LEFT_OUT_OF),
    ]
    compared = {first.task for first, *_ in tasks}
    if skipped := listing(entry.task for entry in entries if entry.task not in compared):
        notes.append(f"Left out, because the baseline was not run there: {skipped}.")
    aggregate = None
    if reference is not None:
        ends = reference_merits(reference, {task[0].task: task[0].env for task in tasks}, metric)
        aggregate, more = _aggregate(tasks, ends, metric, 1 - confidence)
        notes += more
    scores = pd.DataFrame(_score_row(entry) for task in tasks for entry in task)
    return Verdicts(metric, window, confidence, scores, differences, aggregate, notes)


def _baseline_first(entries: Sequence[Entry], baseline: str | None) -> list[list[Entry]]:
    """The entries of each task that has the baseline. An agent stands for its first setting."""
    names = dict.fromkeys(name for entry in entries for name in (entry.label, entry.agent))
    name = entries[0].agent if baseline is None else match_name(baseline, names, "baseline")
    tasks = []
    for task in by_task(entries).values():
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


def _contrast(baseline: Entry, rival: Entry) -> tuple[dict[str, Any], intervals.Estimate | None]:
    """What a difference rests on, and the rival's gain in merit if enough runs have one."""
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
    if scored.sum() < 2:
        return row, None
    if baseline.scores.is_outside or rival.scores.is_outside:  # unpaired, so every run counts
        sides = [(entry.scores.merits, entry.scores.diverged) for entry in (baseline, rival)]
        gain = intervals.unpaired_estimate(*(runs[np.isfinite(runs)] for runs, _ in sides[::-1]))
    else:
        sides = list(zip(merits, diverged, strict=True))
        gain = intervals.mean_estimate(merits[1, scored] - merits[0, scored])
    theirs, ours = (_with_losses(*side) for side in sides)
    return row | {"improvement": intervals.probability_of_improvement(ours, theirs)}, gain


def _with_losses(merits: np.ndarray, diverged: np.ndarray) -> np.ndarray:
    """The runs that have a score, and those that diverged without one as the worst possible."""
    return np.where(np.isnan(merits), -np.inf, merits)[diverged | ~np.isnan(merits)]


def differences_from_first(tasks: Sequence[list[Entry]], metric: str, risk: float) -> pd.DataFrame:
    """A row for each entry but the first of its task. `risk` is shared among all the rows."""
    pairs = [(baseline, rival) for baseline, *rivals in tasks for rival in rivals]
    rows, gains = [], {}
    for index, (baseline, rival) in enumerate(pairs):
        row, gain = _contrast(baseline, rival)
        rows.append(row)
        if gain is not None:
            gains[index] = gain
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
