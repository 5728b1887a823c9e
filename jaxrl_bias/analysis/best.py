"""Each agent's best swept setting, and the experiment that confirms it."""

import json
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
    WINDOWS,
    Source,
    agent_results,
    choose_metric,
    direction,
    mean_scores,
    merit,
    seed_scores,
    window_records,
)
from jaxrl_bias.analysis.sizes import ranked_by
from jaxrl_bias.core.errors import UserError, located, match_name, require
from jaxrl_bias.core.text import listing
from jaxrl_bias.experiment.axes import Section
from jaxrl_bias.experiment.document import Experiment
from jaxrl_bias.experiment.precedence import DEFAULTS, keep_only, subsection
from jaxrl_bias.experiment.seeds import Seeds
from jaxrl_bias.results.dataset import (
    infinite_runs,
    swept_by_agent,
    swept_names,
    time_axis,
    tuned_names,
)
from jaxrl_bias.results.directory import EXPERIMENT
from jaxrl_bias.results.migration import legacy_note
from jaxrl_bias.results.naming import config_labels, panel_labels, setting_title, value_text
from jaxrl_bias.results.subsets import selection_note
from jaxrl_bias.rules import RULES

_COLUMNS = ["env", "agent", "settings", "score", "diverged", "tried", "edges"]
_SIGNS = {"higher": 1, "lower": -1}


@dataclass(frozen=True, repr=False, eq=False)
class Winners:
    """docs/comparing.md lists the columns of `winners`."""

    metric: str
    window: str
    winners: pd.DataFrame  # a row for each environment and agent
    experiment: Experiment  # runs the winners on fresh seeds
    remarks: list[str]


def pick(
    source: Source, metric: str | None, window: str, seeds: Any, better: str | None
) -> Winners:
    dataset = agent_results(source)
    require(swept_names(dataset, "agent"), "nothing to tune: no agent's setting is swept")
    require(dataset.attrs["complete"], "the sweep is unfinished; run it again to finish it")
    metric, window = choose_metric([dataset], metric), match_name(window, WINDOWS, "window")
    require(not (better and direction(metric)), f"better: a {direction(metric)} {metric} is better")
    sign = _SIGNS[match_name(better or "higher", _SIGNS, "direction")]

    candidates = _candidates(dataset, metric, window)
    winners = _winners(candidates, metric, sign)
    for row in winners[winners["score"].isna()].itertuples():
        raise UserError(
            f"no setting of {row.agent} has a score on {row.env}: its runs diverged, have no "
            f"{metric} in the window, or kept no curves"
        )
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
    return Winners(metric, window, winners[_COLUMNS], experiment, notes)


def find_winners(dataset: xr.Dataset, metric: str, window: str) -> pd.DataFrame:
    """A row for each environment and agent, with the `label` of its best setting."""
    return _winners(_candidates(dataset, metric, window), metric, 1)


def tuned_after(dataset: xr.Dataset) -> dict[str, list[str]]:
    """By agent: the settings that have been tuned, once this sweep's winners are picked too."""
    earlier = tuned_names(dataset)
    return {
        agent: list(dict.fromkeys([*earlier.get(agent, ()), *map(setting_title, swept)]))
        for agent, swept in swept_by_agent(dataset).items()
    }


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
    if dataset.sizes["seed"] < len(Seeds.parse(dataset.attrs["seeds"])):
        counts = dataset[f"{metric}_count"].values * window_records(dataset, window)
        return mean_scores(dataset, metric, window), counts.max(1)
    values = pd.DataFrame([own.values for own in seed_scores(dataset, metric, window)])
    return values.mean(axis=1).to_numpy(), values.count(axis=1).to_numpy()


def _as_written(coordinate: float | str) -> Any:
    """A coordinate holds whole numbers as floats, and lists and booleans as JSON."""
    if not isinstance(coordinate, str):
        return int(coordinate) if coordinate % 1 == 0 else coordinate
    with suppress(ValueError):
        return json.loads(coordinate)
    return coordinate


def _winners(candidates: pd.DataFrame, metric: str, sign: int) -> pd.DataFrame:
    merits = sign * merit(metric, candidates["score"])
    ranked = candidates.assign(merit=merits, unscored=np.isnan(merits))
    return pd.DataFrame(_winner(grid) for _, grid in ranked.groupby(["env", "agent"], sort=False))


def _winner(grid: pd.DataFrame) -> dict[str, Any]:
    """The best of the settings that diverged least, since only their survivors have a score."""
    order = grid.sort_values(["unscored", "diverged", "merit"], ascending=[True, True, False])
    winner = order.iloc[0].to_dict()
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
    def names(rows: pd.DataFrame, counted: str = "") -> str:
        form = "{label} on {env}" + (counted and f" ({{{counted}:,}} of {{runs:,}})")
        return listing(form.format(**row) for row in rows.to_dict("records"))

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
    is_partial = candidates["scored"].between(0, candidates["runs"], inclusive="neither")
    if fewer := names(candidates[is_partial], "scored"):
        yield f"Scored over only the runs that have a {metric}, and did not diverge: {fewer}."
    if infinite := names(candidates[candidates["infinite"] > 0], "infinite"):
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
    """The stored experiment, as far as it was selected, with the winners in place of sweeps."""
    require(
        len(winners) == winners["env"].nunique() * winners["agent"].nunique(),
        "an experiment runs every agent in every environment; select the same agents in each",
    )
    file = dataset.encoding.get("source")
    folder = Path(file).parent if file else Path("results", dataset.attrs.get("name", ""))
    tuning = Experiment.stored(dataset.attrs["experiment"], folder / EXPERIMENT)
    name, envs = f"{tuning.name}_confirmation", winners["env"].unique().tolist()
    changes: Section = {
        "name": f"{name}_again" if name == folder.name else name,
        "seeds": str(seeds),
        "tuned": tuned_after(dataset),
    }
    if "name" in map(str.casefold, subsection(tuning.document, ("env", "sweep"))):
        changes["env.sweep.name"] = envs
    _drop_losers(tuning.document, dataset, winners)
    for env, own in winners.groupby("env", sort=False):
        scope = f"when.{_quoted(env)}." if len(envs) > 1 or "when" in tuning.document else ""
        selected = _selected(dataset.isel(config=dataset["env"].values == env))
        for row in own.itertuples():
            selected |= {f"agents.{_quoted(row.agent)}.{k}": v for k, v in row.settings.items()}
        changes |= {scope + key: value for key, value in selected.items()}
    return tuning.override(changes)


def _selected(dataset: xr.Dataset) -> Section:
    """Overrides that leave one environment only the swept values and the time that it has here."""
    changes: Section = {}
    for name in swept_names(dataset, "env"):
        if values := [x for x in dict.fromkeys(dataset[name].values.tolist()) if value_text(x)]:
            changes[f"env.sweep.{setting_title(name)}"] = list(map(_as_written, values))
    unit = time_axis(dataset)
    if dataset[unit].max() < dataset.attrs["last_time"]:
        changes[f"{unit}s"] = int((dataset[unit] * dataset["recorded"]).max())
    return changes


def _drop_losers(document: Section, dataset: xr.Dataset, winners: pd.DataFrame) -> None:
    """Take out the agents not selected, their sweeps, and the defaults that no winner takes."""
    taken: set[str] = set()
    for settings in dataset["settings"].values[winners["config"]]:
        agent = json.loads(settings)["agent"]
        taken |= agent.keys() - set(getattr(RULES.get(agent["rule"]), "defining", ()))
    for scope in (document, *subsection(document, ("when",)).values()):
        keep_only(subsection(scope, DEFAULTS), list(taken))
        keep_only(agents := subsection(scope, ("agents",)), winners["agent"].tolist())
        for agent in agents.values():
            keep_only(agent, [key for key in agent if key.casefold() != "sweep"])


def _quoted(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)
