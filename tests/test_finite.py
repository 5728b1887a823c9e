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
    gamma = float(np.float32(discount))
    constraints = (gamma * probability - np.eye(6)[:, None]).reshape(-1, 6)
    v = optimize.linprog(np.ones(6), constraints, -reward.ravel(), bounds=(None, None)).x
    q = FiniteMDP(probability=probability, reward=reward, discount=discount).q_star()
    np.testing.assert_allclose(q, reward + gamma * probability @ v, rtol=3e-6, atol=2e-6)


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
    with pytest.raises(jb.UserError, match=message):
        validated(FiniteMDP(reward=1.0, **arrays))


def test_an_endless_loop_that_cannot_be_reached_does_no_harm():
    env = validated(
        FiniteMDP(next_state=[[0], [1]], reward=[[3], [1]], terminated=[[1], [0]], discount=1.0)
    )
    np.testing.assert_array_equal(env.q_star(), [[3], [np.nan]])


def test_the_truth_can_be_vmapped_over_settings():
    values = jax.vmap(lambda mean: Chain(mean=mean).q_star()[0, 0])(jnp.array([-1.0, 2.0]))
    assert values.tolist() == [-1, 2]
