import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

import jaxrl_bias as jb
from jaxrl_bias.core.validation import validated
from jaxrl_bias.envs import Chain, FiniteMDP, GridWorld, MetaChain, Roulette, make
from jaxrl_bias.experiment.expansion import expand


def test_the_chain():
    q = Chain(mean=-0.3, actions=3).q_star()
    np.testing.assert_allclose(q, [[-0.3, 0, np.nan], [-0.3, -0.3, -0.3]])


def test_the_meta_chain():
    q = MetaChain(means=(-1.0, 2.0), actions=1).q_star()
    np.testing.assert_allclose(q, [[-1, 0], [2, 0], [-1, np.nan], [2, np.nan]])


def test_the_grid_world_is_four_steps_and_a_prize():
    assert GridWorld().q_star()[0].max() == pytest.approx(
        5 * 0.95**4 - sum(0.95**t for t in range(4)), abs=2e-6
    )


def test_every_bet_at_roulette_loses():
    # The house keeps 2/38 of a stake, and 3/38 of one on five pockets.
    edges = [0, *[2] * 135, *[3] * 12, *[2] * 23]
    np.testing.assert_allclose(Roulette().q_star(), -np.array([edges]) / 38, atol=1e-6)


def test_cliff_walking_is_undiscounted():
    assert make("GYMNASIUM/cliffwalking-v1").q_star()[36].tolist() == [-13, -113, -14, -14]


def test_a_gymnasium_task_brings_its_time_limit_and_options():
    lake = make("gymnasium/FrozenLake-v1", is_slippery=False)
    assert lake.time_limit == 100
    assert lake.q_star()[0].max() == pytest.approx(0.99**5)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.integers(0, 1000), st.sampled_from([0.0, 0.5, 0.9, 0.999]))
def test_the_solver_agrees_with_linear_programming(seed, discount):
    rng = np.random.default_rng(seed)
    probability, reward = rng.dirichlet(np.ones(6), (6, 3)), 1 + rng.normal(size=(6, 3))
    constraints = (discount * probability - np.eye(6)[:, None]).reshape(-1, 6)
    v = optimize.linprog(np.ones(6), constraints, -reward.ravel(), bounds=(None, None)).x
    q = FiniteMDP(probability=probability, reward=reward, discount=discount).q_star()
    np.testing.assert_allclose(q, reward + discount * probability @ v, rtol=3e-6, atol=2e-6)


def test_outcomes_and_starts_follow_their_probabilities():
    env = FiniteMDP(
        probability=np.tile([0.2, 0.0, 0.8], (3, 1, 1)),
        reward=np.array(2.0),
        reward_std=np.array(3.0),
        start=np.array([0, 0.25, 0.75]),
    ).prepare()
    keys = jax.random.split(jax.random.key(0), 40_000)
    following, outcome = jax.vmap(lambda key: env.send(0, 0, key))(keys)
    np.testing.assert_allclose(np.bincount(following) / len(keys), [0.2, 0, 0.8], atol=0.006)
    np.testing.assert_allclose(
        np.bincount(jax.vmap(env.reset)(keys)[0]) / len(keys), [0, 0.25, 0.75], atol=0.006
    )
    assert stats.kstest(outcome.reward, stats.norm(2, 3).cdf).pvalue > 0.001


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"probability": [[[0.5, 0.4]], [[0, 1]]]}, "do not sum to one, at state 0, action 0"),
        ({"probability": [[[1.5, -0.5]], [[0, 1]]]}, "negative"),
        ({"next_state": [[1], [2]]}, "next_state is outside 0..1, at state 1"),
        ({"next_state": [[0.5], [0]]}, "whole numbers"),
        ({"next_state": [[1], [0]], "start": [0.5, 0.6]}, "start does not sum to one"),
        ({"next_state": [[1], [0]], "legal_actions": [[1], [0]]}, "no action is legal, at state 1"),
        ({"next_state": [[1], [0]], "reward_std": [1, 2, 3]}, "shapes do not fit"),
        ({"next_state": [[1], [0, 1]]}, "rectangular"),
        ({"next_state": [[1], [0]], "discount": 1.0}, "no finite value"),
        ({}, "give probability, next_state or both"),
    ],
)
def test_a_broken_mdp_is_refused(arrays, message):
    env = FiniteMDP(reward=1.0, **arrays)
    with pytest.raises(jb.UserError, match=message):
        validated(env)
    with pytest.raises(jb.UserError, match=message):
        env.q_star()


def test_an_endless_loop_that_cannot_be_reached_does_no_harm():
    env = validated(
        FiniteMDP(next_state=[[0], [1]], reward=[[3], [1]], terminated=[[1], [0]], discount=1.0)
    )
    np.testing.assert_array_equal(env.q_star(), [[3], [np.nan]])


def test_the_truth_can_be_vmapped_over_settings():
    values = jax.vmap(lambda mean: Chain(mean=mean).q_star()[0, 0])(jnp.array([-1.0, 2.0]))
    assert values.tolist() == [-1, 2]


def test_staying_in_a_free_loop_beats_a_prize_that_costs_more():
    env = FiniteMDP(
        next_state=[[0, 1], [1, 1]], reward=[[0, 1], [-2, -2]], terminated=[0, 1], discount=1.0
    )
    np.testing.assert_array_equal(env.q_star(), [[0, -1], [-2, -2]])


def test_a_fair_bet_is_a_free_loop():
    for discount in (1.0, 0.99999):
        env = FiniteMDP(
            probability=[[[0.3, 0.7], [1, 0]]], next_state=0, reward=[[[7, -3], [-1, 0]]],
            terminated=[[0, 1]], discount=discount,
        )  # fmt: skip
        np.testing.assert_array_equal(env.q_star(), [[0, -1]])


@pytest.mark.parametrize("discount", [0.99, 0.9999, 0.99999, 0.999999])
def test_a_discount_near_one(discount):
    q = FiniteMDP(next_state=[[0, 0]], reward=[[1.0, 0.999]], discount=discount).q_star()
    np.testing.assert_allclose(q, 1 / (1 - discount) - np.array([[0, 0.001]]), rtol=1e-6)


@pytest.mark.parametrize(
    ("next_state", "reward", "terminated", "discount", "cause"),
    [
        ([[0]], 1.0, 0, 1.0, "from state 0 the rewards never stop"),
        ([[0, 0]], [[1e-6, 5]], [[0, 1]], 1.0, "a loop pays for ever"),
        ([[1, 0], [1, 1]], [[0, 0], [-1, -1]], [[0, 1], [0, 0]], 1.0, "from state 1"),
        ([[1, 0], [0, 0]], [[1, -5], [-1, -5]], [[0, 1]], 1.0, "never settles"),
        ([[0]], 1.0, 0, 1 - 1e-9, "cannot be computed accurately"),
        ([[0]], 1e38, 0, 0.9, "overflow"),
    ],
)
def test_a_task_without_a_value_is_refused(next_state, reward, terminated, discount, cause):
    env = FiniteMDP(next_state=next_state, reward=reward, terminated=terminated, discount=discount)
    with pytest.raises(jb.UserError, match=cause):
        env.q_star()


def total_rewards(probability, reward, ends):
    """Q* without a discount, from trying every policy at a discount all but one."""
    onward, states = probability * (1 - ends)[..., None], np.arange(len(reward))
    values = [
        np.linalg.solve(np.eye(len(states)) - (1 - 1e-9) * onward[states, p], reward[states, p])
        for p in map(list, itertools.product(range(reward.shape[1]), repeat=len(states)))
    ]
    return reward + onward @ np.max(values, 0)


def test_undiscounted_tasks_with_many_free_loops_are_right_or_refused():
    rng, solved, cancelling = np.random.default_rng(0), 0, []
    for _ in range(300):
        probability = np.eye(4)[rng.integers(4, size=(rng.choice([1, 2]), 4, 3))].mean(0)
        reward, ends = rng.choice([0, 0, 0, -1, -2, 1], (4, 3)), rng.random((4, 3)) < 0.25
        env = FiniteMDP(
            probability=probability, reward=reward, terminated=ends, start=[0.25] * 4, discount=1.0
        )
        expected = total_rewards(probability, reward, ends)
        try:
            np.testing.assert_allclose(env.q_star(), expected, atol=1e-5)
            solved += 1
        except jb.UserError as error:
            cancelling += [str(error)] * int(abs(expected).max() < 1e6)
    # A discount gives a value to a loop that pays +1 and −1 by turns. A total does not.
    assert all("never settles" in error or "never stop" in error for error in cancelling)
    assert len(cancelling) < solved / 5


def test_an_undiscounted_slippery_corridor():
    # Each step costs 1, and goes the way that was meant nine times in ten.
    cells = np.arange(60)[:, None, None]
    following = np.maximum(cells + np.array([[1, -1], [-1, 1]]), 0)
    env = FiniteMDP(
        probability=[[[0.9, 0.1]]], next_state=np.minimum(following, 59), reward=-1.0,
        terminated=following == 60, discount=1.0,
    )  # fmt: skip
    # Gaining cell i + 1 takes 1.25 − 1.25 / 9^(i + 1) steps.
    assert env.q_star()[0].max() == pytest.approx(-1.25 * (60 - 1 / 8), rel=1e-6)


@pytest.mark.parametrize(("discount", "ending"), [(0.999, 0.0), (1.0, 0.01)])
def test_a_large_well_connected_task(discount, ending):
    # Rewards are built from the values: action 0 is optimal, and action 1 is worse by a half.
    rng = np.random.default_rng(0)
    following, v = rng.integers(20_000, size=(20_000, 2, 3)), 50 + rng.random(20_000)
    probability, q = np.array([0.5, 0.5 - ending, ending]), v[:, None] - [0, 0.5]
    reward = q - discount * v[following[..., :2]] @ probability[:2]
    env = FiniteMDP(
        probability=probability[None, None], next_state=following, reward=reward,
        terminated=[[[0, 0, 1]]], start=np.full(20_000, 1 / 20_000), discount=discount,
    )  # fmt: skip
    np.testing.assert_allclose(env.q_star(), q, rtol=1e-5)


def test_under_vmap_a_setting_without_a_value_gives_nan_and_says_why(caplog):
    def solve_and_train(discount, chance):
        env = FiniteMDP(probability=chance[None, None], reward=1.0, discount=discount)
        _, metrics = jb.train(jb.agents.Tabular(), env, jax.random.key(0), steps=2, records=1)
        return env.q_star()[0, 0], metrics["value"][0]

    discounts, chances = jnp.array([[0.5, 1 - 2**-17, 1, 0.5], [1, 1, 1, 0.7]])
    q, value = jax.jit(jax.vmap(solve_and_train))(discounts, chances[:, None])
    np.testing.assert_allclose(q, [2, 2**17, np.nan, np.nan], rtol=1e-6)
    assert np.isnan(value).tolist() == [False, False, True, True]
    assert "no finite value" in caplog.text and "do not sum to one" in caplog.text


@pytest.mark.parametrize("branching", [1, 3, 6])
def test_a_garnet_is_what_its_settings_say(branching):
    tables = jb.envs.Garnet(states=7, actions=2_000, branching=branching).tables()
    following = np.asarray(tables.next_state)
    assert following.shape == (7, 2_000, branching) and np.diff(np.sort(following)).all()
    np.testing.assert_allclose(np.bincount(following.ravel()) / following.size, 1 / 7, atol=0.01)
    assert (tables.reward.mean(), tables.reward.std()) == pytest.approx((0, 1), abs=0.03)


def test_garnets_differ_by_their_seed_alone_and_compile_once():
    first, again, other = (jb.envs.Garnet(seed=seed).q_star() for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert not np.allclose(first, other, equal_nan=True)
    grid = expand(jb.Experiment.load("garnet"))
    assert len({c.structure for c in grid.configurations}) == 5
    with pytest.raises(jb.UserError, match="the limit is"):
        jb.envs.Garnet(states=10**9).q_star()
