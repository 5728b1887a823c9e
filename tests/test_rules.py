from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxrl_bias as jb
from jaxrl_bias.core import randomness, ranking
from jaxrl_bias.core.validation import validated
from jaxrl_bias.rules import (
    DQL,
    EBQL,
    QL,
    REDQ,
    RULES,
    TQC,
    AdaptiveEBQL,
    AdaptiveTQC,
    Averaged,
    Maxmin,
    Mellowmax,
    Pessimistic,
    Rule,
    Softmax,
    WeightedDouble,
)
from jaxrl_bias.rules.shapes import check_shapes, is_linear

KEY = jax.random.key(0)
# Three members' values of four actions. The last action is an illegal decoy.
VALUES = jnp.array([[1.0, 5.0, 2.0, 90.0], [7.0, 0.0, 3.0, 91.0], [2.0, 1.0, 4.0, 92.0]])[..., None]
LEGAL = jnp.array([True, True, True, False])


def target(rule, k=0, selecting=VALUES, evaluating=VALUES, key=KEY):
    members = slice(rule.members)
    return rule.expectation(rule.target(selecting[members], evaluating[members], LEGAL, k, key))


@pytest.mark.parametrize(
    ("rule", "k", "expected"),
    [
        (QL(), 0, 5),
        (DQL(), 0, 0),  # member 0 picks action 1, which member 1 values at 0
        (DQL(), 1, 1),
        (EBQL(members=3), 0, 0.5),
        (EBQL(members=3), 1, 1.5),
        (EBQL(members=3), 2, 2.5),
        (EBQL(members=3, split=2), 0, 2),  # members 0 and 1 pick action 0 by means 4, 2.5, 2.5
        (EBQL(members=3, split=2), 1, 1),
        (Averaged(members=3), 0, 10 / 3),
        (Maxmin(members=3), 0, 2),  # the minima are 1, 0, 2
        (REDQ(members=3, subset=3), 0, 1),  # the mean picks action 0
        (TQC(members=3, atoms=1, drop=1 / 3), 0, 1.5),  # of 1, 2 and 7
        (Softmax(inverse_temperature=np.log(2)), 0, (2 + 5 * 32 + 2 * 4) / 38),
        (Softmax(members=2, inverse_temperature=0.0), 0, 3),
        (Softmax(inverse_temperature=1e4), 0, 5),
        (Mellowmax(inverse_temperature=np.log(2)), 0, np.log2(38 / 3)),
        (Mellowmax(inverse_temperature=1e-7), 0, 8 / 3),
        (Mellowmax(inverse_temperature=1e4), 0, 5 - np.log(3) / 1e4),
        # Member 0's best and worst are actions 1 and 0, which the other has 7 apart: β is 7 / 8.
        (WeightedDouble(), 0, 7 / 8 * 5),
        (WeightedDouble(c=4.0), 1, (7 + 1) / 2),
        (Pessimistic(pessimism=1.0), 0, 2),  # as Maxmin
        (Pessimistic(pessimism=0.25), 0, 4 - 0.75),
    ],
)
def test_hand_worked_targets(rule, k, expected):
    assert target(rule, k) == pytest.approx(expected)


def test_one_set_of_values_selects_and_the_other_evaluates():
    assert target(QL(), selecting=-VALUES, evaluating=10 * VALUES) == 10


def test_the_soft_rules_weigh_what_evaluates_by_what_selects():
    shares = np.array([2, 32, 4]) / 38
    other = {"evaluating": jnp.array([[[3.0], [0.0], [1.0], [50.0]]])}
    assert target(Softmax(inverse_temperature=np.log(2)), **other) == pytest.approx(10 / 38)
    penalty = (shares * np.log2(3 * shares)).sum()  # the softmax's divergence from uniform, over τ
    found = target(Mellowmax(inverse_temperature=np.log(2)), **other)
    assert found == pytest.approx(10 / 38 - penalty, abs=1e-5)


def test_an_actor_can_climb_pessimistic_members_that_agree():
    assert jax.grad(Pessimistic().act)(jnp.ones((2, 1))).tolist() == [[0.5], [0.5]]


def test_tqc_pools_sorts_and_drops_a_fraction():
    rule, z = TQC(members=2, atoms=3, drop=0.75), jnp.array([[5.0, 1.0, 9.0], [2.0, 8.0, 3.0]])
    assert rule.evaluate(z, 0, KEY).tolist() == [1, 2, 3, 5, 8, 9]
    assert rule.weights(6).tolist() == [1, 1, 1, 1, 0.5, 0]
    np.testing.assert_allclose(rule.diagnostics(z)["dropped_share_by_member"], [2 / 3, 1 / 3])


def test_redq_draws_every_subset_equally_often():
    z = jnp.arange(4.0)[:, None]
    minima = jax.vmap(lambda key: REDQ(members=4).evaluate(z, 0, key)[0])(
        jax.random.split(KEY, 12_000)
    )
    counts = np.bincount(np.asarray(minima, int), minlength=4)
    assert counts[3] == 0
    assert stats.chisquare(counts[:3], [6_000, 4_000, 2_000]).pvalue > 0.001


@pytest.mark.parametrize("gap", [0.01, 0.7, 1.5, 2.5, 30.0])
def test_adaptive_ebql_takes_the_split_of_least_mse(gap):
    noise = np.random.default_rng(0).standard_normal((10, 2))
    noise = (noise - noise.mean(0)) / noise.std(0, ddof=1)
    splits = np.arange(1, 10)
    mse = 1 / (10 - splits) + gap**2 * stats.norm.cdf(-gap * np.sqrt(splits / 2))
    chosen = AdaptiveEBQL(members=10).best_split(
        jnp.array(noise + np.array([gap, 0])), jnp.ones(2, bool)
    )
    assert chosen == splits[mse.argmin()]


def test_adaptive_tqc_moves_drop_against_the_bias():
    once = AdaptiveTQC().observe(jnp.float32(4))
    twice = once.observe(jnp.float32(-24))  # the scale becomes 0.95 * 4 + 0.05 * 24 = 5
    assert (once.drop, twice.drop) == pytest.approx((2.6, 2.6 - 0.1 * 24 / 5))
    assert AdaptiveTQC(drop=5.0).observe(jnp.float32(1)).drop == 5


@pytest.mark.parametrize("rule", [*(cls() for cls in RULES.values()), EBQL(split=3)], ids=repr)
def test_every_rule_keeps_the_contract(rule):
    jb.testing.check_rule(rule)


class SeesIllegalActions(Rule):
    def target(self, selecting, evaluating, legal, k, key):
        return evaluating.mean(0).max(0)


class Shrinks(Rule):
    def evaluate(self, z, k, key):
        return 0.9 * z.mean(0)


@pytest.mark.parametrize(("rule", "duty"), [(SeesIllegalActions(), "illegal"), (Shrinks(), "-3.5")])
def test_the_contract_catches_a_broken_rule(rule, duty):
    with pytest.raises(AssertionError, match=duty):
        jb.testing.check_rule(rule)


def test_a_wrong_shape_is_told_in_the_rules_own_terms():
    class Scalar(Rule):
        def evaluate(self, z, k, key):
            return z.mean()

    with pytest.raises(
        jb.UserError, match=r"Scalar.evaluate must return a vector.*\[5, 1\].*shape \[\]"
    ):
        check_shapes(Scalar())


def test_only_means_of_members_are_linear():
    linear = {name for name, cls in RULES.items() if is_linear(cls(atoms=1))}
    assert linear == {"ql", "softmax", "dql", "ebql", "averaged", "adaptive_ebql"}


def test_floats_are_traced_and_the_rest_is_static():
    class Mine(Rule):
        members = 3
        weight: float = 0.5
        depth: int = 2

    assert jax.tree.leaves(Mine()) == [0.5]
    assert jax.tree.map(lambda x: 2 * x, Mine(depth=4)) == Mine(members=3, weight=1.0, depth=4)


@pytest.mark.parametrize("count", [2, 10, 171])
@pytest.mark.parametrize(
    "keys",
    [jax.random.split(KEY, 60_000), jax.vmap(jax.random.key)(jnp.arange(60_000))],
    ids=["split", "consecutive"],
)
def test_ties_are_broken_uniformly_among_the_legal(count, keys):
    legal = np.arange(count + 2) != 1
    values = jnp.zeros(count + 2).at[:2].set(jnp.array([-1.0, 5.0]))
    counts = np.bincount(jax.vmap(lambda key: randomness.greedy(values, legal, key))(keys))
    assert counts[:2].sum() == 0
    assert stats.chisquare(counts[2:]).pvalue > 0.001


def test_the_draws_of_one_step_are_uniform_and_independent():
    def draws(key):
        keys = [
            leaf
            for first in randomness.branch(key, 3)
            for leaf in [first, *randomness.branch(first, 2)]
        ]
        return jnp.stack([randomness.uniform(key) for key in keys])

    cells = np.asarray(jax.vmap(draws)(jax.random.split(KEY, 50_000)) * 8, int)
    for i, j in zip(*np.triu_indices(9, 1), strict=True):
        assert stats.chisquare(np.bincount(8 * cells[:, i] + cells[:, j])).pvalue > 1e-5


def test_normal_draws_are_normal_and_finite_at_the_extremes(monkeypatch):
    assert (
        stats.kstest(jax.vmap(randomness.normal)(jax.random.split(KEY, 100_000)), "norm").pvalue
        > 0.001
    )
    monkeypatch.setattr(randomness, "_word", lambda key: jnp.array([0, 2**32 - 1], jnp.uint32))
    np.testing.assert_allclose(
        randomness.normal(KEY), stats.norm.ppf([2**-24, 1 - 2**-24]), rtol=1e-3
    )


@pytest.mark.parametrize("size", [1, 7, 125, 300])
def test_ranking_agrees_with_a_stable_sort(size):
    x = np.random.default_rng(size).integers(0, 20, size).astype(np.float32)
    np.testing.assert_array_equal(ranking.sort(jnp.array(x)), np.sort(x))
    np.testing.assert_array_equal(ranking.ranks(jnp.array(x)), stats.rankdata(x, "ordinal") - 1)


def test_a_type_alias_means_what_it_stands_for():
    type Rate = float
    type Side = Literal["low", "high"]

    class Bounds(NamedTuple):
        low: Rate

    class Aliased(Rule):
        plain: Rate = 1.0
        optional: Rate | None = 2.0
        several: tuple[Rate, ...] = (3.0, 4.0)
        bounds: Bounds = Bounds(5.0)
        side: Side = "LOW"

    rule = validated(Aliased())
    assert jax.tree.leaves(rule) == [1, 2, 3, 4, 5]  # traced, so that a sweep compiles once
    assert rule.side == "low"
