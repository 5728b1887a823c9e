"""Readings on finite MDPs, against values known by hand or from a plain float64 computation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxrl_bias as jb
from jaxrl_bias.agents import Tabular
from jaxrl_bias.envs import Chain, FiniteMDP, GridWorld, MetaChain, make
from jaxrl_bias.rules import QL, TQC, Averaged

KEY = jax.random.key(0)
MEANS = np.array([-0.6, -0.4, -0.2, 0.2, 0.4, 0.6])


def of_table(env, values, rule=None):
    """The last record of an agent that keeps to these `values` [states, actions, members]."""
    agent = Tabular(rule=rule or QL(), learning_rate=0.0)
    state, _ = jb.train(agent, env, KEY, steps=1)
    table = jnp.reshape(jnp.array(values, float), state.agent.values.shape)
    state = state._replace(agent=state.agent._replace(values=table))
    return jax.tree.map(lambda x: x[-1], jb.train(agent, env, KEY, steps=1, state=state)[1])


def test_an_agent_that_learns_nothing_shows_no_bias_but_much_absolute_bias_and_regret():
    _, metrics = jb.train(Tabular(learning_rate=0.0), MetaChain(), KEY, steps=200)
    # In each chain it is wrong by the mean on one first action of two, and picks at random.
    expected = {
        "bias": 0, "absolute_bias": 0.2, "regret": 0.2, "value": 0, "value_error": -0.2,
        "absolute_value_error": 0.2, "target_bias": 0, "absolute_target_bias": 0.4,
        "bias_by_start": -MEANS / 2, "target_rmse": np.sqrt(np.mean(MEANS**2)),
        "rmse": np.sqrt(np.mean(MEANS**2) * 11 / 12), "diverged": 0,
    }  # fmt: skip
    for name, value in expected.items():
        np.testing.assert_allclose(metrics[name] - value, 0, atol=1e-6, err_msg=name)


def test_absolute_errors_are_weighted_by_the_start_distribution():
    env = FiniteMDP(next_state=[[0], [1]], reward=0.0, terminated=True, start=[0.25, 0.75])
    metrics = of_table(env, [[6], [-2]])
    assert (metrics["bias"], metrics["absolute_bias"], metrics["absolute_value_error"]) == (0, 3, 3)


def test_member_correlation_is_the_mean_over_pairs_of_members():
    env, values = Chain(actions=5), np.random.default_rng(0).normal(size=(2, 5, 3))
    values[0, 2:] = 99  # illegal, and so not scored
    q = np.asarray(env.q_star())
    correlations = np.corrcoef((values - q[..., None])[~np.isnan(q)].T)
    found = of_table(env, values, Averaged(members=3))["member_correlation"]
    assert found == pytest.approx(correlations[np.triu_indices(3, 1)].mean(), abs=1e-5)


def test_members_that_all_learn_alike_are_no_ensemble():
    agent = Tabular(rule=Averaged(members=3), learners="all")
    _, metrics = jb.train(agent, GridWorld(), KEY, steps=500)
    np.testing.assert_allclose(metrics["member_correlation"], 1, atol=1e-5)


@pytest.mark.slow
def test_regret_of_walking_into_a_wall_for_ever():
    up = np.tile([1, 0, 0, 0], (48, 1))
    assert of_table(make("gymnasium/CliffWalking-v1"), up)["regret"] == 1_000 - 13
    assert of_table(make("gymnasium/CliffWalking-v1", time_limit=77), up)["regret"] == 77 - 13
    best = 5 * 0.95**4 - sum(0.95**t for t in range(4))
    assert of_table(GridWorld(), up[:9])["regret"] == pytest.approx(best + 20, rel=1e-6)


def test_regret_keeps_its_precision_at_a_discount_near_one():
    env = FiniteMDP(next_state=[[0, 0]], reward=[[1, 1 - 2**-10]], discount=0.99999)
    assert of_table(env, [0, 1])["regret"] == pytest.approx(2**-10 * 1e5, rel=1e-5)
    assert of_table(env, [1, 0])["regret"] == 0


@pytest.mark.parametrize(
    ("states", "discount"), [(7, 0.9), (7, 0.9999), (7, 1.0), (40, 0.9999), (200, 0.9), (200, 1.0)]
)
def test_regret_agrees_with_a_direct_evaluation_of_the_policy(states, discount):
    rng = np.random.default_rng(0)
    following, reward = rng.integers(states, size=(states, 3, 2)), -rng.random((states, 3))
    ends, start = rng.random((states, 3)) < [0.3, 0, 0], rng.dirichlet(np.ones(states))
    env = FiniteMDP(
        probability=[[[0.25, 0.75]]], next_state=following, reward=reward, terminated=ends,
        start=start, discount=discount, time_limit=23,
    )  # fmt: skip

    def train(key):
        # Values that start equal leave many ties.
        return jb.train(Tabular(), env, key, steps=3 * states, records=1)

    runs, metrics = jax.vmap(train)(jax.random.split(KEY, 3))
    onward = discount * ~ends[..., None] * ([0.25, 0.75] @ np.eye(states)[following])
    for values, regret in zip(np.array(runs.agent.acting), metrics["regret"], strict=True):
        policy = values == values.max(1, keepdims=True)
        policy = policy / policy.sum(1, keepdims=True)
        step, paid = np.einsum("sa,sat->st", policy, onward), (policy * reward).sum(1)
        if discount < 1:
            value = np.linalg.solve(np.eye(states) - step, paid)
        else:
            value = sum(np.linalg.matrix_power(step, t) @ paid for t in range(23))
        assert regret == pytest.approx(
            start @ (np.array(env.q_star()).max(1) - value), rel=2e-5, abs=1e-5
        )


@pytest.mark.slow
def test_a_large_mdps_regret_is_measured_as_often_as_evaluations_are(tmp_path):
    source = jb.Experiment(
        steps=100, seeds=2, env="gymnasium/Taxi-v4", agents={"A": {"learning_rate": 0}}
    )
    last = jb.run(source, out=tmp_path, report=False).isel(config=0)
    assert (last["regret_count"].sum(), last["rmse_count"].sum()) == (2 * 20, 2 * 100)
    tables = make("gymnasium/Taxi-v4").prepare().tables
    onward = 0.99 * (np.eye(500)[tables.next_state] * ~tables.terminated[..., None]).mean((1, 2))
    value = np.linalg.solve(np.eye(500) - onward, np.array(tables.reward).mean((1, 2)))
    assert last["regret_mean"][-1].item() == pytest.approx(
        float(last["v_star"].item() - tables.start @ value), rel=2e-5
    )


def test_a_runs_last_return_stands_until_another_episode_ends():
    # Episodes take three steps. The first action is always optimal, since there is only one.
    env = FiniteMDP(next_state=[[0]], reward=1.0, reward_std=1.0, time_limit=3)
    _, metrics = jb.train(Tabular(), env, KEY, steps=7)
    first, second = metrics["return"][2], metrics["return"][5]
    np.testing.assert_array_equal(metrics["return"], [np.nan] * 2 + [first] * 3 + [second] * 2)
    np.testing.assert_array_equal(metrics["optimal_action"], [np.nan] * 2 + [1] * 5)
    assert first != second


@pytest.mark.slow
def test_every_run_counts_in_the_grid_worlds_return(tmp_path):
    last = jb.run("grid_world", seeds=200, out=tmp_path, report=False).isel(step=-1)
    assert (last["return_count"] == 200).all() and (last["optimal_action_count"] == 200).all()


def test_optimal_action_is_kept_for_each_start():
    # A frozen agent picks at random. One of two actions is optimal in state 0, and both in state 1.
    env = FiniteMDP(next_state=0, reward=[[1, 0], [1, 1]], terminated=True, start=[0.5, 0.5])
    _, metrics = jb.train(Tabular(learning_rate=0.0), env, KEY, episodes=40_000, records=1)
    np.testing.assert_allclose(metrics["optimal_action_by_start"][0], [0.5, 1], atol=0.015)


def test_optimal_action_counts_exploration_and_regret_does_not():
    env = FiniteMDP(next_state=0, reward=[[1, 0]], terminated=True)
    _, metrics = jb.train(Tabular(epsilon=0.5), env, KEY, episodes=40_000, records=2)
    assert metrics["optimal_action"][1] == pytest.approx(0.75, abs=0.01)
    assert metrics["regret"][1] == 0


@pytest.mark.parametrize("rule", [QL(), TQC(members=1, atoms=3, drop=0.0)], ids=["scalar", "atoms"])
@pytest.mark.parametrize("sign", [1, -1])
def test_small_steps_do_not_round_away(rule, sign):
    # At step size 1/n a value is the mean of its rewards. After 2^30 rewards of 101, it must move
    # by their share toward the mean of those that follow.
    env = FiniteMDP(
        probability=[[[0.99, 0.01]]], next_state=0, reward=[[[sign * 100, sign * 300]]],
        terminated=True,
    )  # fmt: skip
    agent, steps = Tabular(rule=rule, learning_rate=1.0, learning_rate_power=1.0), 2**18
    state, _ = jb.train(agent, env, KEY, steps=1)
    values, updates = jnp.full_like(state.agent.values, sign * 101), state.agent.updates + 2**30
    state = state._replace(agent=state.agent._replace(values=values, updates=updates))
    _, metrics = jb.train(agent, env, KEY, steps=steps, records=1, state=state)
    moved = (metrics["return"].item() - sign * 101) * steps / (2**30 + steps)
    assert metrics["value"][0] - sign * 101 == pytest.approx(moved, abs=1e-5)


def test_a_constant_step_size_does_not_stall_short_of_a_large_value():
    env = FiniteMDP(next_state=[[0]], reward=1.0, discount=0.999)
    assert abs(jb.train(Tabular(), env, KEY, steps=200_000)[1]["bias"][-1]) < 1e-3


@pytest.mark.parametrize("actions", [200, 3_000, 100_000])
def test_ties_and_exploration_are_uniform_over_many_actions(actions):
    def draw(key):
        return jb.rules.greedy(jnp.zeros(actions), True, key)

    drawn = jax.lax.map(draw, jax.random.split(KEY, 2_000), batch_size=50)
    assert stats.chisquare(np.bincount(drawn * 4 // actions)).pvalue > 0.001
