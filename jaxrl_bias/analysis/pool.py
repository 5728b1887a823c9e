"""The scores of several results, and any from outside, matched up by task."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from jaxrl_bias.analysis.outside import Outside, outside_scores
from jaxrl_bias.analysis.scores import Scores, Source, agent_results, merit, seed_scores
from jaxrl_bias.core.errors import require
from jaxrl_bias.core.text import listing
from jaxrl_bias.results.dataset import tuned_names
from jaxrl_bias.results.migration import legacy_note
from jaxrl_bias.results.naming import config_labels, panel_labels
from jaxrl_bias.results.subsets import selection_note


class Entry(NamedTuple):
    """One configuration in its task."""

    task: str
    env: str
    label: str
    agent: str  # the label without its swept settings
    scores: Scores
    tuned: dict[str, Any]  # the settings that an earlier sweep picked

    def __str__(self) -> str:
        return f"{self.label} on {self.task}"


def named_results(sources: Sequence[Source | Sequence[Source]]) -> dict[str, xr.Dataset]:
    each: list[Any] = [s for x in sources for s in (x if isinstance(x, list | tuple) else [x])]
    require(each, "give at least one dataset or results folder")
    datasets = list(map(agent_results, each))
    return dict(zip(_source_names(each), datasets, strict=True))


def pool(
    datasets: Mapping[str, xr.Dataset], metric: str, window: str, outside: Outside | None
) -> list[Entry]:
    entries = _own_entries(datasets, metric, window)
    return entries if outside is None else entries + _outside_entries(entries, outside, metric)


def by_task(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    tasks: dict[str, list[Entry]] = {}
    for entry in entries:
        tasks.setdefault(entry.task, []).append(entry)
    return tasks


def pool_notes(
    datasets: Iterable[xr.Dataset], entries: Sequence[Entry], metric: str, lacking: str
) -> Iterator[str]:
    """Every way in which these scores rest on less than all that was planned.

    `lacking` is what a diverged run is left out of.
    """
    if unfinished := sum(entry.scores.unfinished for entry in entries):
        yield f"Unfinished runs are left out: {unfinished:,} of them."
    if cut := [e.scores for e in entries if len(e.scores.seeds) < e.scores.finished]:
        yield (
            f"Only {len(cut[0].seeds):,} of {cut[0].finished:,} seeds are used: those whose own "
            "curves were kept. Raise curves_megabytes in the experiment to keep more."
        )
    if diverged := listing(str(entry) for entry in entries if entry.scores.diverged_in_all):
        effect = f" They are left out of {lacking}."
        yield f"Runs diverged in {diverged}.{'' if metric == 'diverged' else effect}"
    if missing := _counted(entries, lambda s: np.isnan(s.values) & ~s.diverged):
        yield f"Runs with no {metric} in the window are left out, in: {missing}."
    if infinite := _counted(entries, lambda s: np.isinf(s.values)):
        yield f"Infinite scores count in means and in P, but not in differences: {infinite}."
    if uneven := listing(
        task
        for task, (first, *rest) in by_task(entries).items()
        if any(entry.scores.records != first.scores.records for entry in rest)
    ):
        yield f"Agents were scored at different times, which may be unfair, in: {uneven}."
    if outside := listing(entry.label for entry in entries if entry.scores.is_outside):
        yield f"Taken as given, and compared without pairing seeds: {outside}."
    said = (note(dataset) for dataset in datasets for note in (legacy_note, selection_note))
    yield from filter(None, dict.fromkeys(said))


def _source_names(sources: Sequence[Source]) -> list[str]:
    """The shortest of three kinds of name that tells the sources apart."""
    paths = [s.attrs.get("name", "") if isinstance(s, xr.Dataset) else str(s) for s in sources]
    kinds = [Path(path).name for path in paths], paths, [f"#{i + 1}" for i in range(len(paths))]
    return next(names for names in kinds if len(set(names) - {""}) == len(sources))


def _own_entries(datasets: Mapping[str, xr.Dataset], metric: str, window: str) -> list[Entry]:
    """Sources share a task if its settings are equal, whether or not they swept them."""
    tasks: dict[str, str] = {}  # the names of earlier sources' tasks, by their settings
    pooled, old_keys = [], _keys_of_format_1(datasets.values())
    for source, dataset in datasets.items():
        found, taken, picked = {}, set(tasks.values()), tuned_names(dataset)
        for panel, label, scores, (env, agent, settings) in zip(
            panel_labels(dataset),
            config_labels(dataset),
            seed_scores(dataset, metric, window),
            np.transpose([dataset[name].values for name in ("env", "agent", "settings")]).tolist(),
            strict=True,
        ):
            stored = json.loads(settings)
            key, own = _task_key(stored, old_keys.get(env)) or panel, stored.get("agent", {})
            tuned = {name: own[name] for name in picked.get(agent, ()) if name in own}
            found[key] = tasks.get(key, f"{panel} ({source})" if panel in taken else panel)
            pooled.append((source, Entry(found[key], env, label, agent, scores, tuned)))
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


def _outside_entries(ours: Sequence[Entry], outside: Outside, metric: str) -> list[Entry]:
    """Their runs take the numbers of our seeds, so that comparing across tasks can line them up."""
    firsts = {task: own[0] for task, own in by_task(ours).items()}
    given = outside_scores(outside, {task: first.env for task, first in firsts.items()})
    taken, entries = {name for entry in ours for name in (entry.label, entry.agent)}, []
    for (agent, task), values in given.items():
        label, first, runs = agent + " (outside)" * (agent in taken), firsts[task], len(values)
        more = first.scores.seeds.max(initial=-1) + 1 + np.arange(runs)
        scores = Scores(
            seeds=np.r_[first.scores.seeds, more][:runs],
            values=values,
            merits=merit(metric, values),
            diverged=np.zeros(runs, bool),
            records=first.scores.records,
            finished=runs,
            unfinished=0,
            diverged_in_all=0,
            is_outside=True,
        )
        entries.append(Entry(task, first.env, label, label, scores, {}))
    return entries


def _counted(entries: Sequence[Entry], chosen: Callable[[Scores], np.ndarray]) -> str:
    """The entries that have any `chosen` runs, each with how many."""
    runs = ((entry, chosen(entry.scores)) for entry in entries)
    return listing(f"{entry} ({own.sum():,} of {len(own):,})" for entry, own in runs if own.any())
