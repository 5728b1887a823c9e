"""From curves to scores: which way is better, and what each run scored over a window."""

import os
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from jaxrl_bias.analysis.sizes import SIGNED, ranked_by, size_name
from jaxrl_bias.core.errors import match_name, require
from jaxrl_bias.experiment.seeds import Seeds
from jaxrl_bias.results import store
from jaxrl_bias.results.dataset import has_values, metric_names, time_axis, users_metrics
from jaxrl_bias.results.migration import LEGACY, legacy_note
from jaxrl_bias.results.subsets import as_if_run

Direction = Literal["higher", "lower", "nearer zero"]
Source = xr.Dataset | str | os.PathLike[str]


class Window(NamedTuple):
    phrase: str
    holds: Callable[[np.ndarray, np.ndarray], np.ndarray]  # of the records' times, and the last


WINDOWS = {
    "end": Window("at the end", lambda times, last: times == last),
    "last_tenth": Window("over the last tenth", lambda times, last: 10 * times > 9 * last),
    "all": Window("over the whole run", lambda times, last: times <= last),
}
_DIRECTIONS: dict[str, Direction] = {
    **dict.fromkeys(("return", "eval_return", "optimal_action"), "higher"),
    **dict.fromkeys(("regret", "rmse", "return_rmse", "target_rmse"), "lower"),
    **dict.fromkeys(("loss", "clipped_share", "diverged", *map(size_name, SIGNED)), "lower"),
    **dict.fromkeys(SIGNED, "nearer zero"),
}
_USUAL_METRICS = ("regret", "eval_return", "optimal_action", "return")


def direction(metric: str) -> Direction | None:
    """Which values are better, if that is known. Any `<name>_loss` is a loss."""
    return _DIRECTIONS.get("loss" if metric.endswith("_loss") else metric)


def merit(metric: str, values: ArrayLike) -> np.ndarray:
    """The values on a scale where larger is better.

    A metric with no known `direction` is left as it is, so its winner is the highest, and callers
    should say "higher" and not "better".
    """
    values = np.asarray(values)
    if direction(metric) == "nearer zero":
        return -np.abs(values)
    return -values if direction(metric) == "lower" else values


class Scores(NamedTuple):
    """One configuration's finished runs. The arrays hold those whose own curves were kept."""

    seeds: np.ndarray
    values: np.ndarray  # NaN if the run diverged, or has no value in the window
    merits: np.ndarray  # larger is better. Of a signed error, minus its mean size
    diverged: np.ndarray
    records: tuple[str, list[int]]  # the window's unit and times
    finished: int
    unfinished: int
    diverged_in_all: int
    is_outside: bool = False  # measured elsewhere, so its seeds only number its runs


def seed_scores(dataset: xr.Dataset, metric: str, window: str) -> list[Scores]:
    """Each run's mean over those records of the window at which it has a value."""
    unit, seeds = time_axis(dataset), dataset["seed"].values
    times = dataset[unit].values
    planned = len(Seeds.stored(dataset.attrs.get("seeds", "")))
    ranked, ranking = ranked_by(dataset, metric)
    scores = []
    for config, records in enumerate(window_records(dataset, window)):
        finished = Seeds.stored(dataset["finished_seeds"].values[config])
        (rows, _), last = finished.locate(seeds), records.nonzero()[0][-1]
        shown = np.stack(
            [ranked[n].values[config][np.ix_(rows, records)] for n in (metric, ranking)]
        )
        means = _weighted_mean(shown, ~np.isnan(shown))
        diverged = dataset["diverged"].values[config, rows, last] > 0
        if metric != "diverged":  # a run's records from before it diverged would flatter it
            means[:, diverged] = np.nan
        share, count = (dataset[f"diverged_{n}"].values[config, last] for n in ("mean", "count"))
        scores.append(
            Scores(
                seeds=seeds[rows],
                values=means[0],
                merits=merit(ranking, means[1]),
                diverged=diverged,
                records=(unit, times[records].tolist()),
                finished=len(finished),
                unfinished=0 if dataset.attrs.get("complete") else max(planned - len(finished), 0),
                diverged_in_all=round(np.nan_to_num(share * count)),
            )
        )
    return scores


def mean_scores(dataset: xr.Dataset, metric: str, window: str) -> np.ndarray:
    """[config]: the mean over the window's records and over all seeds, kept or not."""
    counts = dataset[f"{metric}_count"].values * window_records(dataset, window)
    return _weighted_mean(dataset[f"{metric}_mean"].values, counts)


def window_records(dataset: xr.Dataset, window: str) -> np.ndarray:
    """[config, time]: which of its own records each configuration has in the window."""
    times, recorded = dataset[time_axis(dataset)].values, dataset["recorded"].values
    last = (times * recorded).max(1, keepdims=True)
    return recorded & WINDOWS[window].holds(times, last)


def describe_score(metric: str, window: str) -> str:
    return f"{metric} {WINDOWS[window].phrase}"


def agent_results(source: Source) -> xr.Dataset:
    """Agents' runs: a results folder's, a dataset's, or those of any selection from one."""
    require(
        isinstance(source, xr.Dataset | str | os.PathLike),
        f"expected a dataset or a results folder, got a {type(source).__name__}",
    )
    dataset = source if isinstance(source, xr.Dataset) else store.load(source)
    require("metrics" in dataset.attrs, "the dataset has lost its attributes, or is not a result")
    kind = dataset.attrs.get("kind", "agents")
    require(kind == "agents", f"the {kind} study has no agents to compare or plot; see its report")
    return as_if_run(dataset)


def match_metric(name: str, offered: list[str], datasets: list[xr.Dataset]) -> str:
    for dataset in datasets:
        is_renamed = LEGACY + name.casefold() in dataset and name.casefold() not in offered
        require(not is_renamed, f"there is no {name}. {legacy_note(dataset)}")
        is_vector = name in metric_names(dataset) and name not in dataset and name not in offered
        require(not is_vector, f"{name} has several values a record; pick a metric that has one")
    return match_name(name, offered, "metric")


def choose_metric(datasets: list[xr.Dataset], metric: str | None) -> str:
    """The user's metric, or else the first of the usual ones that fewest configurations lack."""
    offered = [name for name in metric_names(datasets[0]) if all(name in d for d in datasets)]
    if metric is not None:
        return match_metric(metric, offered, datasets)
    usual = [n for n in _USUAL_METRICS if n in offered and n not in users_metrics(datasets[0])]
    require(usual, f"pick a metric: {', '.join(offered)}")
    return min(usual, key=lambda name: sum((~has_values(d, name)).sum() for d in datasets))


def _weighted_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Along the last axis, and NaN where nothing has weight."""
    total = weights.sum(-1)
    weighted = np.where(weights > 0, values, 0) * weights
    with np.errstate(invalid="ignore"):  # infinite values of both signs have no mean
        return weighted.sum(-1, dtype=np.float64) / np.where(total > 0, total, np.nan)
