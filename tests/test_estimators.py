import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats

from jaxrl_bias import estimators, rules
from jaxrl_bias.core.errors import UserError
from jaxrl_bias.rules.adaptive import two_gaussian_mse

KEY = jax.random.key(0)
# The first variable has the largest mean, the second the best first half, the third the best start.
X = np.array([[0, 0, 0, 9, 9, 9], [1, 1, 4, 1, 2, 0], [3, 0, 0, -1, -2, -6]], float)


def by_quadrature(means, stds, samples, split):
    """W-DE's MSE from its definition, in float64."""
    means, stds = np.array(means, float), np.array(stds, float)
    spreads = stds / np.sqrt(split)
    mse = 0.0
    for a in range(len(means)):
        others = np.arange(len(means)) != a
        gaps = (means[a] - means[others]) / spreads[a]
        widths = spreads[others] / spreads[a]
        edges = np.clip([-gaps - 6 * widths, -gaps + 6 * widths], -8, 8).ravel()
        chance, _ = integrate.quad(
            lambda z, g=gaps, w=widths: stats.norm.pdf(z) * stats.norm.cdf((z + g) / w).prod(),
            -9,
            9,
            points=edges,
        )
        mse += chance * (stds[a] ** 2 / (samples - split) + (means.max() - means[a]) ** 2)
    return mse


def test_hand_worked_estimates():
    assert estimators.single(X) == 4.5
    assert estimators.double(X) == 1
    assert estimators.ensemble(X, members=3) == -2.25
    assert estimators.weighted_double(X, split=1) == pytest.approx(-1.8)
    assert estimators.double(X[:, :5]) == -1  # two samples select, and three evaluate
    assert estimators.estimate(rules.Maxmin(members=2), X) == 1
    # The first variable's parts are 0 0 0 9 9 9, of which the largest two are dropped.
    assert estimators.estimate(rules.TQC(members=2, atoms=3, drop=1), X) == 2.25


@pytest.mark.parametrize("members", [3, 12])
def test_the_ensemble_is_the_weighted_double_estimator_at_one_part(members):
    x = jax.random.normal(KEY, (4, 25, 7, 12))
    expected = estimators.weighted_double(x, split=12 // members)
    assert expected.shape == (4, 25)
    np.testing.assert_allclose(estimators.ensemble(x, members), expected, atol=1e-6)


def test_an_ensemble_of_two_is_the_double_estimator():
    x = jax.random.normal(KEY, (4, 25, 7, 12))
    np.testing.assert_allclose(estimators.ensemble(x, 2), estimators.double(x), atol=1e-6)


def test_ties_are_broken_uniformly():
    tied = jnp.array([[1, 0], [1, 1], [0, 9], [1, 2]])
    by_key = jax.vmap(estimators.double, (None, 0))(tied, jax.random.split(KEY, 9000))
    by_place = estimators.double(jnp.broadcast_to(tied, (9000, 4, 2)))
    for picks in (by_key, by_place):
        np.testing.assert_allclose(np.bincount(picks.astype(int)) / 9000, [1 / 3] * 3, atol=0.02)


def test_a_missing_sample_is_not_passed_over():
    assert np.isnan(estimators.single([[1.0], [np.nan]]))


def test_splits_and_a_rules_fields_may_be_traced():
    by_split = jax.jit(jax.vmap(estimators.weighted_double, (None, 0)))(X, jnp.array([1, 3]))
    np.testing.assert_allclose(by_split, [-1.8, 1], 1e-6)
    by_drop = jax.vmap(lambda d: estimators.estimate(rules.TQC(members=2, atoms=3, drop=d), X))
    np.testing.assert_allclose(by_drop(jnp.array([0.0, 1.0])), [4.5, 2.25])


def test_single_overestimates_and_the_others_underestimate():
    def errors(estimator):
        return estimators.monte_carlo(estimator, [0.5, 0, 0, 0], 1, 10, KEY, 5_000)

    assert errors(estimators.single).bias > 0.03
    assert errors(rules.EBQL(members=5)).bias < errors(estimators.double).bias < -0.1


@pytest.mark.parametrize(("actions", "members"), [(10, 1), (4, 8)])
def test_thrun_and_schwartz(actions, members):
    noise = jax.random.uniform(KEY, (40_000, actions, members), minval=-2, maxval=2)
    bias = estimators.estimate(rules.Maxmin(members=members), noise).mean()
    t = np.prod([j / (j + 1 / members) for j in range(1, actions + 1)])
    expected = (actions - 1) / (actions + 1) if members == 1 else 1 - 2 * t
    assert bias == pytest.approx(2 * expected, abs=0.015)


@pytest.mark.parametrize("split", [None, 3])
def test_exact_errors_agree_with_monte_carlo(split):
    means, stds = [10.3, 10.0, 9.5, 10.2], [0.5, 1.0, 3.0, 0.0]
    estimator = functools.partial(estimators.weighted_double, split=split) if split else rules.QL()
    sampled = estimators.monte_carlo(estimator, means, stds, 8, KEY, trials=100_001)
    exact = estimators.exact_errors(means, stds, 8, split)
    assert exact.bias == pytest.approx(float(sampled.bias), abs=0.01)
    assert exact.variance == pytest.approx(float(sampled.variance), rel=0.03)
    assert exact.mse == pytest.approx(float(sampled.mse), rel=0.03)


def test_monte_carlo_counts_exactly_the_trials_asked_for():
    def place_in_batch(x):
        return jnp.arange(len(x), dtype=float)

    # Two trials fill a batch, so three are numbered 0 1 0.
    errors = estimators.monte_carlo(place_in_batch, [0], 1, 2**19, KEY, trials=3)
    np.testing.assert_allclose([*errors, errors.mse], [1 / 3, 2 / 9, 1 / 3], 1e-6)


def test_two_gaussians_agree_with_the_closed_form():
    gaps, splits = np.array([0, 0.01, 0.5, 2, 10, 1e4]), np.arange(1, 20)[:, None]
    exact = jax.jit(estimators.exact_mse)(np.outer(gaps, [1, 0]), 1.5, 20, splits)
    np.testing.assert_allclose(exact, two_gaussian_mse(gaps, 1.5**2, 20, splits), 1e-5)


@pytest.mark.parametrize("stds", [[1, 2, 3], [1e-3, 1, 50], [5, 1e-5, 1e-4], [1e-6, 1e-6, 2]])
def test_unequal_stds_agree_with_quadrature(stds):
    means = [0.5, 0.25, -1]
    expected = by_quadrature(means, stds, 20, 4)
    assert estimators.exact_mse(means, stds, 20, 4) == pytest.approx(expected, rel=2e-5)


def test_constants():
    assert estimators.exact_mse([1, 1, 0], 0, 20, 4) == 0
    assert estimators.exact_mse([1, 1, 0], 0, 20) == pytest.approx(0, abs=1e-30)
    picked = stats.norm.cdf(-1)  # the noisy variable, whose selecting mean has a spread of 1
    assert estimators.exact_mse([1, 0, 1], [0, 2, 0], 20, 4) == pytest.approx(picked * 1.25, 1e-5)


def test_the_expected_maximum_of_standard_normals():
    two = estimators.exact_errors([0, 0], 2, 4)
    np.testing.assert_allclose([*two], [np.pi**-0.5, 1 - 1 / np.pi], 1e-5)
    assert estimators.exact_errors(np.zeros(1000), 1, 1).bias == pytest.approx(3.24144, abs=1e-4)


@pytest.mark.parametrize(("samples", "std"), list(itertools.product([12, 100], [1e-25, 1, 1e10])))
def test_the_best_split_is_below_half_and_tends_to_one(samples, std):
    snrs = np.array([0, 1e-9, *np.geomspace(0.1, 100, 25), 1e9, 1e25])
    gaps = snrs / np.sqrt(samples)
    best = np.array(estimators.optimal_split(np.outer(gaps * std, [1, 0]), std, samples))
    assert samples / 5 < best.max() < samples / 2
    assert best[[0, 1, -2, -1]].tolist() == [1, 1, 1, 1]
    splits = np.arange(1, samples)[:, None]
    mse = 1 / (samples - splits) + gaps**2 * stats.norm.cdf(-gaps * np.sqrt(splits / 2))
    np.testing.assert_allclose(mse[best - 1, np.arange(len(gaps))], mse.min(0), 1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: estimators.single([1, 2]), r"\[..., variables, samples\]"),
        (lambda: estimators.single([[1, 2], [3]]), "rectangular"),
        (lambda: estimators.double([[1], [2]]), "at least 2 samples"),
        (lambda: estimators.ensemble(X, members=4), "6 samples do not divide into 4"),
        (lambda: estimators.ensemble(X, members=1), "at least 2"),
        (lambda: estimators.weighted_double(X, split=6), "from 1 to 5"),
        (lambda: estimators.weighted_double(X, split=1.5), "whole number"),
        (lambda: jax.jit(estimators.ensemble)(X, 3), "members: .* static"),
        (lambda: estimators.double(X, 3), "key must be"),
        (lambda: estimators.estimate("ql", X), "expected a rule"),
        (lambda: estimators.exact_mse([0, 1], [1, 1, 1], 20, 4), "one for each mean"),
        (lambda: estimators.exact_mse([0, 1], -1, 20, 4), "stds must be"),
        (lambda: estimators.exact_mse([0, np.nan], 1, 20, 4), "means must be finite"),
        (lambda: estimators.exact_mse([0, 1], 1, 20, 0), "from 1 to 19"),
        (lambda: estimators.exact_mse(np.eye(2), 1, 20, [1, 2, 3]), "fit the batch"),
        (lambda: estimators.optimal_split([0, 1], 1, 1), "at least 2 samples"),
        (lambda: estimators.monte_carlo(rules.QL(), [0, 1], 1, 4, KEY, 0), "trials"),
        (lambda: estimators.monte_carlo(jnp.max, [0, 1], 1, 4, KEY), r"into \[trials\]"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(UserError, match=message):
        call()
