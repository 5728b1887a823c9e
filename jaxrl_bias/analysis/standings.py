"""From every rule's runs on the suite to where each one stands."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd
import xarray as xr

from jaxrl_bias.analysis.held_out import held_out, side_by_side
from jaxrl_bias.analysis.ranking import RANKED, RISK, Trials, contests, rank, trials
from jaxrl_bias.envs.suite import TASKS, short_name
from jaxrl_bias.results.subsets import as_if_run

OUTCOMES = {1: "win", 0: "tie", -1: "loss"}


class Tuned(NamedTuple):
    """One rule on some tasks, tuned for one metric."""

    winners: xr.Dataset  # on the judging seeds
    trials: dict[str, Trials]  # by task


@dataclass(frozen=True, repr=False, eq=False)
class Standings:
    """Each field but the first is by metric. docs/scoring.md lists the frames' columns."""

    scored: list[str]  # the rules that the user asked about
    ranking: dict[str, pd.DataFrame]  # a row for each rule, best first
    beats: dict[str, pd.DataFrame]  # 1, 0 or −1: the row's rule against the column's
    verdicts: dict[str, pd.DataFrame]  # a row for each scored rule, rival and task
    scores: dict[str, pd.DataFrame]  # normalised, with a row for each run
    runs: dict[str, xr.Dataset]  # each rule at its best setting, on the judging seeds


def tuned(sweep: xr.Dataset) -> dict[str, Tuned]:
    """By metric: all that is needed of a rule's sweep, which is far larger."""
    sweep = as_if_run(sweep)
    winners = {metric: held_out(sweep, metric, window) for metric, window in RANKED.items()}
    return {metric: Tuned(own, trials(sweep, own, metric)) for metric, own in winners.items()}


def standings(rules: Mapping[str, Sequence[dict[str, Tuned]]], scored: list[str]) -> Standings:
    """`rules` gives each label's parts of the suite."""
    found = Standings(scored, {}, {}, {}, {}, {})
    for metric in RANKED:
        parts = {label: [part[metric] for part in own] for label, own in rules.items()}
        tried = {
            label: {task: x for part in own for task, x in part.trials.items()}
            for label, own in parts.items()
        }
        found.ranking[metric], found.beats[metric] = rank(
            {label: list(own.values()) for label, own in tried.items()}
        )
        winners = [part.winners for own in parts.values() for part in own]
        runs = found.runs[metric] = side_by_side(winners, {t: short_name(t) for t in TASKS})
        found.verdicts[metric] = _verdicts(tried, scored)
        found.scores[metric] = _scores(tried, runs["seed"].values.tolist())
    return found


def _scores(tried: Mapping[str, dict[str, Trials]], seeds: list[int]) -> pd.DataFrame:
    rows = [
        (label, short_name(task), seed, score)
        for label, tasks in tried.items()
        for task, own in tasks.items()
        for seed, score in zip(seeds, own.winner, strict=True)
    ]
    return pd.DataFrame(rows, columns=["agent", "task", "seed", "score"])


def _verdicts(tried: Mapping[str, dict[str, Trials]], scored: list[str]) -> pd.DataFrame:
    """All of one rule's verdicts hold together."""
    tasks, rows = list(next(iter(tried.values()))), []
    for task in tasks:
        beats = contests({label: [own[task]] for label, own in tried.items()}, RISK / len(tasks))
        rows += [
            (rule, rival, short_name(task), OUTCOMES[beats.at[rule, rival]])
            for rule in scored
            for rival in tried
            if rival != rule
        ]
    return pd.DataFrame(rows, columns=["rule", "rival", "task", "verdict"])
