"""The suite's ranking: normalised scores, with intervals that include the luck of tuning."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
import xarray as xr

from jaxrl_bias.analysis.intervals import RESAMPLES, Estimate
from jaxrl_bias.analysis.scores import seed_scores
from jaxrl_bias.envs import make
from jaxrl_bias.training.regret import regret

# What the suite ranks by, and over which records. Regret counts how soon a rule acts well.
RANKED = {"regret": "all", "rmse": "last_tenth"}
FLOOR = -1.0  # twice the error of learning nothing. A diverged run scores this too
RISK = 0.05


class Trials(NamedTuple):
    """One rule on one task, as normalised scores."""

    tuning: np.ndarray  # [candidates, seeds]: larger is better, and not cut off at the floor
    judged: np.ndarray  # [candidates, other seeds]
    winner: np.ndarray  # [other seeds]


@functools.cache
def references(task: str) -> dict[str, float]:
    """The regret and RMSE of a table of zeros, whose greedy policy acts at random."""
    env = make(task)
    truth = np.asarray(env.q_star())  # type: ignore[attr-defined]
    blank = float(jax.jit(regret)(np.zeros_like(truth), env.prepare()))
    return {"regret": blank, "rmse": float(np.sqrt(np.nanmean(np.square(truth))))}


def trials(tried: xr.Dataset, winners: xr.Dataset, metric: str) -> dict[str, Trials]:
    """By task, from a rule's sweep and from what `held_out` made of it."""
    every, won = (_gains(dataset, metric) for dataset in (tried, winners))
    half = tried.sizes["seed"] // 2
    return {
        task: Trials(
            # As `best` does: the setting that diverged least wins, whatever its score.
            np.nan_to_num(np.maximum(own[:, :half], -1e6), nan=-1e12),
            np.fmax(own[:, half:], FLOOR),
            np.fmax(won[task][0], FLOOR),
        )
        for task, own in every.items()
    }


def rank(rules: Mapping[str, Sequence[Trials]]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The ranking, best first, and whether each rule (a row) beats each other: 1, 0 or −1.

    A rule's rank is a span: all the places that the rules which it ties with could push it to.
    """
    scores, beats = _estimate(*_mean_scores(rules)), contests(rules, RISK)
    margins = scores.margin(RISK)
    ranking = pd.DataFrame({
        "rule": list(rules),
        "score": scores.value,
        "low": scores.value - margins,
        "high": scores.value + margins,
        "best_rank": 1 + (beats < 0).sum(axis=1).to_numpy(),
        "worst_rank": len(rules) - (beats > 0).sum(axis=1).to_numpy(),
    })  # fmt: skip
    return ranking.sort_values("score", ascending=False, kind="stable", ignore_index=True), beats


def contests(rules: Mapping[str, Sequence[Trials]], risk: float) -> pd.DataFrame:
    """1, 0 or −1 for each pair. `risk` is shared among one rule's rivals."""
    values, resampled, seeds = _mean_scores(rules)
    gaps = _estimate(values[:, None] - values, resampled[:, None] - resampled, seeds)
    is_clear = np.abs(gaps.value) > gaps.margin(risk / (len(rules) - 1))
    return pd.DataFrame(np.sign(gaps.value).astype(int) * is_clear, list(rules), list(rules))


def _mean_scores(rules: Mapping[str, Sequence[Trials]]) -> tuple[np.ndarray, np.ndarray, int]:
    """Over tasks: [rules], the same [rules, RESAMPLES], and the number of judging seeds."""
    values = np.array([np.mean([task.winner for task in own]) for own in rules.values()])
    resampled = np.array([np.mean(list(map(_resampled, own)), 0) for own in rules.values()])
    return values, resampled, len(next(iter(rules.values()))[0].winner)


def _estimate(values: np.ndarray, resampled: np.ndarray, seeds: int) -> Estimate:
    return Estimate(values, resampled.std(-1, ddof=1) * np.sqrt(seeds / (seeds - 1)), seeds)


def _gains(dataset: xr.Dataset, metric: str) -> dict[str, np.ndarray]:
    """By task, [configurations, seeds]: 1 is no error, and 0 is that of learning nothing."""
    errors = np.array([own.values for own in seed_scores(dataset, metric, RANKED[metric])])
    tasks = dataset["env"].values
    return {
        task: 1 - errors[tasks == task] / references(task)[metric]
        for task in dict.fromkeys(tasks.tolist())
    }


def _resampled(task: Trials) -> np.ndarray:
    """[RESAMPLES]: the score had the tuning and the judging both been done on other seeds."""
    picks = (task.tuning @ _weights(task.tuning.shape[1], 0)).argmax(0)
    return (task.judged @ _weights(task.judged.shape[1], 1))[picks, np.arange(RESAMPLES)]


@functools.lru_cache(maxsize=2)
def _weights(seeds: int, stream: int) -> np.ndarray:
    """[seeds, RESAMPLES]. All rules and tasks share them, as runs of one seed are correlated."""
    random = np.random.default_rng(stream)
    return random.multinomial(seeds, np.full(seeds, 1 / seeds), RESAMPLES).T / seeds
