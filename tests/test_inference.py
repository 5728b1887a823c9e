"""Run as a script, this prints the coverage tables of docs/comparing.md."""

import functools
import math

import numpy as np
import pytest
from scipy import stats

from jaxrl_bias.analysis.intervals import (
    Estimate,
    interquartile_estimates,
    mean_estimate,
    probability_of_improvement,
)

NOISES = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "heavy tails": lambda rng, shape: rng.standard_t(3, shape),
    "skewed": lambda rng, shape: rng.lognormal(size=shape),
    "0 or 1": lambda rng, shape: 1.0 * (rng.random(shape) < 0.5),
    "rare failures": lambda rng, shape: rng.normal(0, 0.02, shape) - (rng.random(shape) < 0.1),
}


def draw(noise, rng, tasks, seeds, shared=False):
    """[2, tasks, seeds]: a baseline, and an agent with a higher level and three times its noise."""
    noises = NOISES[noise](rng, (2, 1 if shared else tasks, seeds))
    levels = np.linspace(0, 2, tasks)[:, None]
    return np.stack([levels + noises[0], levels + 1 + 3 * noises[1]])


@functools.cache
def population(noise, tasks):
    """The true difference of means, the agent's true IQM and the true difference of IQMs."""
    scores = draw(noise, np.random.default_rng(1), tasks, 2_000_000 // tasks).reshape(2, -1)
    baseline, agent = stats.trim_mean(scores, 0.25, axis=1)
    return (scores[1] - scores[0]).mean(), agent, agent - baseline


def covers(estimate, truth):
    low, high = estimate.interval(0.05)
    return low <= truth <= high


def paired_coverage(noise, seeds, trials):
    rng, (truth, _, _) = np.random.default_rng(seeds), population(noise, 1)
    samples = (draw(noise, rng, 1, seeds)[:, 0] for _ in range(trials))
    return np.mean([covers(mean_estimate(agent - baseline), truth) for baseline, agent in samples])


def iqm_coverage(noise, seeds, trials, shared=False, tasks=5):
    """Of the agent's IQM, and of its difference from the baseline's."""
    rng, (_, iqm, difference) = np.random.default_rng(seeds), population(noise, tasks)
    hits = []
    for _ in range(trials):
        own, gains = interquartile_estimates(draw(noise, rng, tasks, seeds, shared))
        hits.append([covers(own[1], iqm), covers(gains[1], difference)])
    return np.mean(hits, axis=0)


def false_alarms(noise, seeds, comparisons, trials):
    """How often any of several identical agents is told from their one baseline."""
    scores = NOISES[noise](np.random.default_rng(seeds), (trials, 1 + comparisons, seeds))
    alarms = 0
    for baseline, *agents in scores:
        intervals = (mean_estimate(x - baseline).interval(0.05 / comparisons) for x in agents)
        alarms += any(low > 0 or high < 0 for low, high in intervals)
    return alarms / trials


@pytest.mark.parametrize("seeds", [3, 10, 100])
def test_paired_intervals_cover(seeds):
    assert paired_coverage("normal", seeds, 4000) == pytest.approx(0.95, abs=0.012)


@pytest.mark.parametrize("shared", [False, True], ids=["independent tasks", "correlated tasks"])
@pytest.mark.parametrize("seeds", [3, 10])
def test_iqm_intervals_cover(seeds, shared):
    assert iqm_coverage("normal", seeds, 800, shared) == pytest.approx(0.95, abs=0.025)


def test_iqm_error_at_many_seeds_is_the_asymptotic_one():
    # Tukey and McLaughlin: the winsorised deviation, over the share kept and the root of n.
    scores = np.random.default_rng(0).normal(size=20_000)
    expected = np.clip(scores, *np.quantile(scores, [0.25, 0.75])).std() / 0.5 / 20_000**0.5
    (iqm,), _ = interquartile_estimates(scores[None, None])
    assert iqm.error == pytest.approx(expected, rel=0.07)


def test_iqm_difference_is_paired():
    baseline = np.random.default_rng(0).normal(size=(4, 8))
    (_, own), (_, gain) = interquartile_estimates(np.stack([baseline, baseline + 0.5]))
    assert own.error > 0.05
    assert gain == pytest.approx((0.5, 0, 8), abs=1e-9)


@pytest.mark.parametrize("noise", ["normal", "skewed", "0 or 1"])
def test_identical_agents_are_rarely_told_apart(noise):
    assert false_alarms(noise, seeds=3, comparisons=20, trials=800) < 0.065


@pytest.mark.parametrize("size", range(2, 14))
def test_the_interquartile_mean_drops_a_quarter_at_each_end(size):
    values = np.random.default_rng(size).lognormal(size=(3, size))
    found = [estimate.value for estimate in interquartile_estimates(values[:, None])[0]]
    assert found == pytest.approx(np.sort(values)[:, size // 4 : size - size // 4].mean(1))


def test_interval_is_scipys():
    values = np.array([0.3, -1.2, 2.5, 0.9])
    expected = stats.ttest_1samp(values, 0).confidence_interval(0.9)
    assert mean_estimate(values).interval(0.1) == pytest.approx(expected)


def test_unanimous_seeds_convince_only_as_a_sign_test_would():
    # Five seeds agree by chance once in 16 times, and six once in 32.
    five, six = (mean_estimate(np.ones(seeds)) for seeds in (5, 6))
    assert five.interval(0.05) == (-math.inf, math.inf)
    assert five.seeds_needed(0.05) == 6
    assert six.interval(0.05) == (1, 1)


@pytest.mark.parametrize(("effect", "seeds"), [(1.0, 10), (-0.5, 34), (0.2, 200), (0, math.inf)])
def test_seeds_needed_are_those_of_power_tables(effect, seeds):
    # A paired t test at 80% power needs 10, 34 and 199 pairs for Cohen's d of 1, 0.5 and 0.2.
    assert Estimate(3 * effect, error=1.5, seeds=4).seeds_needed(0.05) == seeds


def test_probability_of_improvement_is_mann_whitneys():
    rng = np.random.default_rng(0)
    scores, baseline = rng.integers(1, 6, 30), rng.integers(0, 5, 17)
    expected = stats.mannwhitneyu(scores, baseline).statistic / (30 * 17)
    assert probability_of_improvement(scores, baseline) == pytest.approx(expected)


if __name__ == "__main__":
    measures = {
        "paired difference": lambda noise, n: [paired_coverage(noise, n, 10_000)],
        "IQM / its difference": lambda noise, n: iqm_coverage(noise, n, 2000),
        "the same, correlated tasks": lambda noise, n: iqm_coverage(noise, n, 2000, shared=True),
        "false alarms in 1 / 20 comparisons": lambda noise, n: [
            false_alarms(noise, n, comparisons, 4000) for comparisons in (1, 20)
        ],
    }
    for title, measure in measures.items():
        print(f"{title}, at 3, 10 and 30 seeds")
        for noise in NOISES:
            cells = (" / ".join(f"{100 * x:.1f}" for x in measure(noise, n)) for n in (3, 10, 30))
            print(f"| {noise} | {' | '.join(cells)} |", flush=True)
