"""Estimates from a few seeds or many, with intervals. docs/comparing.md gives their coverage.

`risk` is the chance that an interval misses: 0.05 for a 95% interval on its own.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from scipy import special

POWER = 0.8  # the chance that `seeds_needed` seeds show a difference
RESAMPLES = 1000
LARGEST_RESAMPLE = 100  # seeds
_ROUNDING = 1e-6  # of float32 curves, relative
# Every number of two significant digits, up to a billion.
_SEED_COUNTS = np.unique(np.outer(10 ** np.arange(8), np.arange(2, 101)))


class Estimate(NamedTuple):
    """A number with its uncertainty, or arrays of them."""

    value: Any
    error: Any  # its standard error
    seeds: Any

    def at(self, index: Any) -> "Estimate":
        return Estimate(*(part[index] for part in self))

    def margin(self, risk: float = 0.05) -> Any:
        """Half of Student's interval; NaN with fewer than two seeds."""
        counts, places = np.unique(self.seeds, return_inverse=True)  # the quantile is slow
        return self.error * -special.stdtrit(counts - 1, risk / 2)[places]

    def interval(self, risk: float) -> tuple[float, float]:
        """Student's interval of one number, for a verdict.

        Discrete scores often agree on a few seeds by chance, which must not pass for certainty.
        Without any spread, the interval is unbounded until a sign test would be convinced.
        """
        if self._lacks_spread() and self.seeds < _unanimous_seeds(risk):
            return -math.inf, math.inf
        return self.value - self.margin(risk), self.value + self.margin(risk)

    def seeds_needed(self, risk: float) -> float:
        """About how many seeds would tell the value from zero, were it and its spread the truth."""
        if self.value == 0:
            return math.inf
        if self._lacks_spread():
            return _unanimous_seeds(risk)
        spread = self.error * math.sqrt(self.seeds)
        enough = _SEED_COUNTS[_detectable_effects(risk) * spread <= abs(self.value)]
        return float(enough[0]) if len(enough) else math.inf

    def _lacks_spread(self) -> bool:
        return self.error <= _ROUNDING * abs(self.value)


def mean_estimate(values: np.ndarray) -> Estimate:
    return Estimate(values.mean(), values.std(ddof=1) / math.sqrt(len(values)), len(values))


def unpaired_estimate(values: np.ndarray, baseline: np.ndarray) -> Estimate:
    """A difference with Welch's error, and the smaller sample's freedom, which errs to be wide."""
    ours, theirs = mean_estimate(values), mean_estimate(baseline)
    error = math.hypot(ours.error, theirs.error)
    return Estimate(ours.value - theirs.value, error, min(ours.seeds, theirs.seeds))


def medians(rows: np.ndarray) -> np.ndarray:
    """[3, rows]: the median of each row's finite values, and the ends of its 95% sign interval."""
    from scipy import stats  # half a second to import, which most reports need not pay

    finite = [row[np.isfinite(row)] for row in rows]
    return np.transpose([
        (np.median(x), *stats.quantile_test(x).confidence_interval()) if len(x) else [np.nan] * 3
        for x in finite
    ])  # fmt: skip


def probability_of_improvement(scores: np.ndarray, baseline: np.ndarray) -> float:
    """The chance that a run of one beats a run of the other, a tie counting half (Mann-Whitney)."""
    ordered = np.sort(baseline)
    beaten, not_lost_to = (np.searchsorted(ordered, scores, side) for side in ("left", "right"))
    return float((beaten + not_lost_to).mean() / (2 * len(baseline)))


def interquartile_estimates(scores: np.ndarray) -> tuple[list[Estimate], list[Estimate]]:
    """Each agent's IQM of `scores` [agents, tasks, seeds], and its difference from the first's.

    The bootstrap is stratified: each task keeps its share of every resample. One draw of seeds
    serves all agents and tasks, because runs that share a seed are not independent.
    """
    from scipy import stats

    interquartile_mean = functools.partial(stats.trim_mean, proportiontocut=0.25, axis=-1)
    agents, tasks, seeds = scores.shape
    size = min(seeds, LARGEST_RESAMPLE)
    draws = np.random.default_rng(0).integers(seeds, size=(RESAMPLES, size))
    # Some millions of scores at a time, however many agents and tasks there are.
    batches = np.array_split(draws, min(RESAMPLES, 1 + agents * tasks * draws.size // 2**21))
    by_seed = np.ascontiguousarray(scores.swapaxes(1, 2))
    resampled = np.hstack(
        [interquartile_mean(by_seed[:, batch].reshape(agents, len(batch), -1)) for batch in batches]
    )

    def estimates(values: np.ndarray, resampled: np.ndarray) -> list[Estimate]:
        # Resamples of m out of n seeds have (n - 1) / m times the variance of the estimate.
        errors = resampled.std(1, ddof=1) * math.sqrt(size / (seeds - 1))
        return [Estimate(*pair, seeds) for pair in zip(values, errors, strict=True)]

    values = interquartile_mean(scores.reshape(agents, -1))
    return estimates(values, resampled), estimates(values - values[0], resampled - resampled[0])


def _unanimous_seeds(risk: float) -> int:
    """The fewest seeds that all fall on one side by chance no more often than `risk`."""
    return math.ceil(1 - math.log2(risk))


@functools.lru_cache(maxsize=8)
def _detectable_effects(risk: float) -> np.ndarray:
    """The smallest mean that each of `_SEED_COUNTS` detects, in standard deviations."""
    freedom = _SEED_COUNTS - 1
    errors = special.stdtrit(freedom, POWER) - special.stdtrit(freedom, risk / 2)
    return errors / np.sqrt(_SEED_COUNTS)
