"""`jb.best`: each agent's best swept setting, and the experiment that confirms it."""

import json
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from jaxrl_bias.analysis.final import runs_begun
from jaxrl_bias.analysis.scores import (
    Source,
    agent_results,
    choose_metric,
    choose_window,
    describe_score,
    direction,
    mean_scores,
    merit,
    seed_scores,
    window_records,
)
from jaxrl_bias.analysis.sizes import ranked_by
from jaxrl_bias.core.errors import located, match_name, require
from jaxrl_bias.experiment.document import Experiment
from jaxrl_bias.experiment.objects import Table
from jaxrl_bias.experiment.overrides import shorten, subtable
from jaxrl_bias.experiment.seeds import Seeds
from jaxrl_bias.report.text import Tabulated, listing, number_text
from jaxrl_bias.results.dataset import infinite_runs, swept_names, time_axis
from jaxrl_bias.results.migration import legacy_note
from jaxrl_bias.results.naming import config_labels, panel_labels, setting_title, value_text
from jaxrl_bias.results.subsets import selection_note
from jaxrl_bias.rules import RULES

_COLUMNS = ["env", "agent", "settings", "score", "diverged", "tried", "edges"]
_SIGNS = {"higher": 1, "lower": -1}


@dataclass(frozen=True, repr=False, eq=False)
class Best(Tabulated):
    """docs/comparing.md lists the columns of `winners`."""

    metric: str
    window: str
    winners: pd.DataFrame  # a row for each environment and agent
    experiment: Experiment  # runs the winners on fresh seeds
    _notes: tuple[str, ...]

    def tables(self) -> dict[str, pd.DataFrame]:
        score = "mean size" if direction(self.metric) == "nearer zero" else "mean"
        cells = (
            {
                "env": row.env,
                "agent": row.agent,
                "best setting": " ".join(f"{k}={value_text(v)}" for k, v in row.settings.items()),
                score: number_text(row.score),
                "settings tried": f"{row.tried:,}",
                "at the grid's edge": ", ".join(row.edges),
            }
            for row in self.winners.itertuples()
        )
        return {f"Best by {describe_score(self.metric, self.window)}": pd.DataFrame(cells)}

    def notes(self) -> list[str]:
        return list(self._notes)


def best(
    source: Source,
    metric: str | None = None,
    window: str = "last_tenth",
    seeds: int | str | range | None = None,
    *,
    better: str | None = None,
) -> Best:
    """Pick each agent's best swept setting in each environment, from a dataset or its folder.

    `seeds` confirm the winners: a count or "A:B", by default as many as the tuning used. `better`
    is "higher" or "lower", for a metric of the user's own.
    """
    dataset = agent_results(source)
    require(swept_names(dataset, "agent"), "nothing to tune: no agent's setting is swept")
    require(dataset.attrs["complete"], "the sweep is unfinished; run it again to finish it")
    metric, window = choose_metric([dataset], metric), choose_window(window)
    require(not (better and direction(metric)), f"better: a {direction(metric)} {metric} is better")
    sign = _SIGNS[match_name(better or "higher", _SIGNS, "direction")]

    candidates = _candidates(dataset, metric, window)
    candidates["merit"] = sign * merit(metric, candidates["score"])
    grids = candidates.groupby(["env", "agent"], sort=False)
    winners = pd.DataFrame(_winner(grid, metric) for _, grid in grids)
    with located("seeds"):
        fresh = _fresh_seeds(Seeds.parse(dataset.attrs["seeds"]), seeds)
    notes = [
        "A winner's score is flattered by its having been picked. To measure it fairly, run "
        f".experiment, which uses the fresh seeds {fresh}.",
        *_warnings(dataset, candidates, winners, metric),
    ]
    if not (better or direction(metric)):
        notes.append(f'The highest {metric} was taken as the best; else give better="lower".')
    experiment = _confirmation(dataset, winners, fresh)
    return Best(metric, window, winners[_COLUMNS], experiment, tuple(notes))


def _candidates(dataset: xr.Dataset, metric: str, window: str) -> pd.DataFrame:
    """A row for each environment and setting of an agent, averaged over the environment's tasks.

    [when] cannot tell one environment's tasks apart, so they must share a winner.
    """
    axes = {name: dataset[name].values.tolist() for name in swept_names(dataset, "agent")}
    scores, scored = _scores(dataset, metric, window)
    configs = pd.DataFrame({
        "env": dataset["env"].values,
        "agent": dataset["agent"].values,
        "label": config_labels(dataset),
        "config": range(dataset.sizes["config"]),
        "score": scores,
        "task": panel_labels(dataset),
        "scored": scored,
        "infinite": (infinite_runs(dataset, metric) * window_records(dataset, window)).max(1),
        "runs": runs_begun(dataset),
        "diverged": mean_scores(dataset, "diverged", "end"),
    })  # fmt: skip
    candidates = configs.groupby(["env", "agent", "label"], sort=False, as_index=False).agg(
        config=("config", "first"),
        score=("score", lambda scores: scores.mean(skipna=False)),
        tasks=("task", frozenset),
        scored=("scored", "sum"),
        infinite=("infinite", "sum"),
        runs=("runs", "sum"),
        diverged=("diverged", "mean"),
    )
    require(
        candidates.groupby("env")["tasks"].nunique().max() == 1,
        "these settings were not all scored on the same tasks; select the same tasks for each",
    )
    candidates["settings"] = [
        {
            name.removeprefix("agent."): _as_written(values[config])
            for name, values in axes.items()
            if value_text(values[config])
        }
        for config in candidates["config"]
    ]
    return candidates


def _scores(dataset: xr.Dataset, metric: str, window: str) -> tuple[np.ndarray, np.ndarray]:
    """[config]: what `compare` would rank by, and how many runs that covers.

    Where some runs' curves were not kept, it comes from the statistics of all seeds.
    """
    dataset, metric = ranked_by(dataset, metric)
    runs = seed_scores(dataset, metric, window)
    if any(len(own.seeds) < own.finished for own in runs):
        counts = dataset[f"{metric}_count"].values * window_records(dataset, window)
        return mean_scores(dataset, metric, window), counts.max(1)
    values = pd.DataFrame([own.values for own in runs])
    return values.mean(axis=1).to_numpy(), values.count(axis=1).to_numpy()


def _as_written(coordinate: float | str) -> Any:
    """A coordinate holds whole numbers as floats, and lists and booleans as JSON."""
    if not isinstance(coordinate, str):
        return int(coordinate) if coordinate % 1 == 0 else coordinate
    with suppress(ValueError):
        return json.loads(coordinate)
    return coordinate


def _winner(grid: pd.DataFrame, metric: str) -> dict[str, Any]:
    """The best of the settings that diverged least, since only their survivors have a score."""
    scored, first = grid.dropna(subset="merit"), grid.iloc[0]
    require(
        len(scored),
        f"no setting of {first['agent']} has a score on {first['env']}: its runs diverged, have no "
        f"{metric} in the window, or kept no curves",
    )
    winner = scored.sort_values(["diverged", "merit"], ascending=[True, False]).iloc[0].to_dict()
    axes = {name: [own.get(name) for own in grid["settings"]] for name in winner["settings"]}
    edges = [name for name, axis in axes.items() if _is_edge(winner["settings"][name], axis)]
    return winner | {"tried": len(grid), "edges": edges}


def _is_edge(value: Any, axis: list[Any]) -> bool:
    numbers = {number for number in axis if type(number) in (int, float)}
    is_number = type(value) in (int, float)
    return is_number and len(numbers) > 1 and value in (min(numbers), max(numbers))


def _warnings(
    dataset: xr.Dataset, candidates: pd.DataFrame, winners: pd.DataFrame, metric: str
) -> Iterator[str]:
    def names(rows: pd.DataFrame) -> str:
        return listing(rows["label"] + " on " + rows["env"])

    if at_edge := names(winners[winners["edges"].map(bool)]):
        yield f"At the edge of its grid, so a better setting may lie beyond: {at_edge}."
    if winners["tried"].groupby(winners["env"]).nunique().max() > 1:
        yield "Some agents tried more settings than others, which favours them."
    if len(candidates) < dataset.sizes["config"]:
        yield "Scores are averaged over an environment's swept settings, which share one winner."
    if diverged := names(candidates[candidates["diverged"] > 0]):
        yield f"Runs diverged in {diverged}. A setting that diverged less wins, whatever its score."
    if unscored := names(candidates[candidates["score"].isna()]):
        yield f"Passed over for lack of a score: {unscored}."

    def counted(rows: pd.DataFrame, column: str) -> str:
        counts = zip(rows["label"], rows["env"], rows[column], rows["runs"], strict=True)
        return listing(f"{label} on {env} ({n:,} of {runs:,})" for label, env, n, runs in counts)

    is_partial = candidates["scored"].between(0, candidates["runs"], inclusive="neither")
    if fewer := counted(candidates[is_partial], "scored"):
        yield f"Scored over only the runs that have a {metric}, and did not diverge: {fewer}."
    if infinite := counted(candidates[candidates["infinite"] > 0], "infinite"):
        yield f"Infinite runs make a score infinite, and the first of equals wins: {infinite}."
    yield from filter(None, (legacy_note(dataset), selection_note(dataset)))


def _fresh_seeds(used: Seeds, wanted: int | str | range | None) -> Seeds:
    text = f"{wanted.start}:{wanted.stop}" if isinstance(wanted, range) else str(wanted)
    seeds = used if wanted is None else Seeds.parse(text)
    if ":" in text:
        require(not seeds & used, f"{seeds & used} picked the winners, so cannot confirm them")
        return seeds
    start = used.ranges[-1].stop
    return Seeds.parse(f"{start}:{start + len(seeds)}")


def _confirmation(dataset: xr.Dataset, winners: pd.DataFrame, seeds: Seeds) -> Experiment:
    """The stored experiment, with each winner's settings in place of the agents' sweeps."""
    tuning = Experiment(**tomllib.loads(dataset.attrs["experiment"]))
    file = dataset.encoding.get("source")
    folder = Path(file).parent if file else Path("results", tuning.name)
    document, name = tuning.document, f"{tuning.name}_confirmation"
    document["name"] = f"{name}_again" if name == folder.name else name
    if "code_folder" in document:  # stored relative to the results
        document["code_folder"] = str((folder / document["code_folder"]).resolve())

    _keep_selected(document, dataset, winners)
    taken = _defaults_taken(dataset, winners)
    for scope in (document, *document.get("when", {}).values()):
        _drop_sweeps(scope, taken)
    changes: Table = {"seeds": str(seeds)}
    for row in winners.itertuples():
        when = ("when", row.env) if winners["env"].nunique() > 1 else ()
        for key, value in row.settings.items():
            path = (json.dumps(part, ensure_ascii=False) for part in (*when, "agents", row.agent))
            changes[".".join([*path, key])] = value
    return tuning.override(changes)


def _keep_selected(document: Table, dataset: xr.Dataset, winners: pd.DataFrame) -> None:
    """Take out the agents, environments, swept values and times that a selection left out."""
    require(
        len(winners) == winners["env"].nunique() * winners["agent"].nunique(),
        "an experiment runs every agent in every environment; select the same agents in each",
    )
    kept = {"name": winners["env"].tolist()} | {
        setting_title(name): list(map(_as_written, dataset[name].values.tolist()))
        for name in swept_names(dataset, "env")
    }
    unit = time_axis(dataset)
    last = int(dataset[unit].max())
    _keep_keys(subtable(document, ["when"]), kept["name"])
    for scope in (document, *document.get("when", {}).values()):
        if last < dataset.attrs["last_time"]:
            shorten(scope, f"{unit}s", last)
        _keep_keys(subtable(scope, ["agents"]), winners["agent"].tolist())
        axes = subtable(scope, ["env", "sweep"])
        for key, values in axes.items():
            wanted = next((own for name, own in kept.items() if _is_same(name, key)), [])
            axes[key] = [v for v in values if any(_is_same(v, w) for w in wanted)] or values


def _keep_keys(table: Table, wanted: list[str]) -> None:
    exact = [name for name in wanted if name in table]  # two labels may differ only in case
    for key in list(table):
        if key not in exact and not any(_is_same(key, n) for n in wanted if n not in exact):
            del table[key]


def _is_same(written: Any, stored: Any) -> bool:
    """Names are case-insensitive, and arrays are stored in float32."""
    if isinstance(written, str) or isinstance(stored, str):
        return str(written).casefold() == str(stored).casefold()
    return np.array_equal(np.float32(written), np.float32(stored))


def _defaults_taken(dataset: xr.Dataset, winners: pd.DataFrame) -> set[str]:
    """The settings that some winner would take from [defaults]."""
    taken: set[str] = set()
    for settings in dataset["settings"].values[winners["config"]]:
        agent = json.loads(settings)["agent"]
        taken |= agent.keys() - set(getattr(RULES.get(agent["rule"]), "defining", ()))
    return taken


def _drop_sweeps(scope: Table, taken: set[str]) -> None:
    """Also drop the defaults that are not `taken`, since one that nobody takes is refused."""
    defaults = subtable(scope, ["defaults"])
    for table in (defaults, *subtable(scope, ["agents"]).values()):
        for key in list(table):
            is_idle = table is defaults and key.casefold() not in taken
            if is_idle or key.casefold() == "sweep":
                del table[key]
