import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_bias as jb
from jaxrl_bias.agents import Sarsa, Tabular
from jaxrl_bias.agents.blending import blend
from jaxrl_bias.envs import Chain, FiniteMDP, GridWorld, MetaChain, Roulette
from jaxrl_bias.rules import DQL, EBQL, QL, TQC, AdaptiveTQC, Averaged, Maxmin, Rule
from jaxrl_bias.training.exact import exact_metrics
from jaxrl_bias.training.tally import Mean

KEY = jax.random.key(0)
DECAYING = {"learning_rate": 1.0, "learning_rate_power": 0.8, "epsilon": 1.0, "epsilon_power": 0.5}
LOOP = FiniteMDP(next_state=[[0]], reward=1.0, discount=0.5, time_limit=3)


def seeds(agent, env, count, **options):
    keys = jax.vmap(jax.random.key)(jnp.arange(count))
    return jax.vmap(lambda key: jb.train(agent, env, key, **options)[1])(keys)


def agrees(values, expected, error):
    """Within four standard errors, ours and those of the independent simulation together."""
    return abs(values.mean() - expected) < 4 * np.hypot(values.std() / len(values) ** 0.5, error)


def test_three_steps_by_hand():
    # At step size 1/n the targets are 1, 1.5 and 1.625, and the value is their mean.
    agent = Tabular(learning_rate=1.0, learning_rate_power=1.0)
    _, metrics = jb.train(agent, LOOP, KEY, steps=3)
    np.testing.assert_allclose(metrics["value"], [1, 1.25, 1.375], rtol=1e-6)
    np.testing.assert_allclose(metrics["value_error"], [-1, -0.75, -0.625], rtol=1e-6)
    np.testing.assert_array_equal(metrics["return"], [np.nan, np.nan, 3])


@pytest.mark.parametrize(
    "agent", [Tabular(rule=DQL()), Tabular(rule=TQC(members=2, atoms=4, drop=1.0)), Sarsa()]
)
def test_a_time_limit_is_not_a_termination(agent):
    assert jb.train(agent, LOOP, KEY, steps=3_000, records=1)[1]["value"] == pytest.approx(
        2, abs=1e-3
    )


def test_blending_atoms_by_hand():
    # The mixture has a quarter at each of 0, 1, 4 and 9; its halves have means 0.5 and 6.5.
    own = jnp.array([0.0, 4.0])
    change = blend(own, jnp.array([1.0, 9.0, 50.0]), jnp.array([0.5, 0.5, 0.0]), 0.5)
    assert (own + change).tolist() == [0.5, 6.5]


@pytest.mark.parametrize(("atoms", "is_sorted"), [(3, False), (25, False), (25, True)])
def test_blending_gives_the_means_of_the_mixtures_bins_at_each_runs_rate(atoms, is_sorted):
    rng, rates = np.random.default_rng(0), np.float32([1e-6, 0.1, 0.5, 1])
    own = np.sort(np.float32(rng.normal(size=(4, atoms)).round(1)))  # with ties
    target = np.float32(rng.normal(size=(4, 5 * atoms)).round(1))
    target, masses = np.sort(target) if is_sorted else target, rng.dirichlet(np.ones(5 * atoms))
    changes = jax.vmap(lambda x, z, r: blend(x, z, masses, r, is_sorted))(own, target, rates)
    for x, z, rate, change in zip(own, target, np.float64(rates), changes, strict=True):
        values, weights = np.r_[x, z], np.r_[np.full(atoms, (1 - rate) / atoms), rate * masses]
        order = values.argsort()
        mass, integral = (np.r_[0, y[order].cumsum()] for y in (weights, weights * values))
        means = atoms * np.diff(np.interp(np.linspace(0, 1, atoms + 1), mass, integral))
        np.testing.assert_allclose(change / rate, (means - x) / rate, atol=3e-5)


@pytest.mark.parametrize("is_sorted", [False, True])
def test_atoms_that_rounding_has_swapped_still_blend_to_the_right_mean(is_sorted):
    rng, masses = np.random.default_rng(0), np.full(30, 1 / 30)

    def nearly_sorted(size):
        atoms = np.sort(rng.integers(0, 2, (500, size)), 1) + 1.0
        return np.float32(atoms + 1e-7 * rng.integers(-2, 3, atoms.shape))

    own, target = nearly_sorted(10), nearly_sorted(30)
    change = jax.vmap(lambda x, z: blend(x, z, masses, 0.1, is_sorted))(own, target)
    np.testing.assert_allclose(change.mean(1), 0.1 * (target.mean(1) - own.mean(1)), atol=1e-5)


@pytest.mark.slow
def test_tqc_without_truncation_is_averaged():
    rules = TQC(members=2, atoms=7, drop=0.0), Averaged(members=2)
    curves = [
        jb.train(Tabular(rule=rule, epsilon=1.0), Chain(), KEY, steps=500)[1]["rmse"]
        for rule in rules
    ]
    np.testing.assert_allclose(*curves, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("rule", [Averaged(members=2), Maxmin(members=3), EBQL(members=3)])
def test_members_that_all_learn_from_equal_tables_are_ql(rule):
    curves = [
        jb.train(Tabular(rule=r, learners="all"), Chain(), KEY, steps=300)[1]["rmse"]
        for r in (rule, QL())
    ]
    np.testing.assert_allclose(*curves, atol=1e-6)


def test_the_metrics_by_hand():
    env = MetaChain(means=(-1.0, 2.0), actions=2).prepare()
    first = [[0.0, 1.0], [1.0, 0.0], [3.0, -1.0], [0.0, 4.0]]
    second = [[2.0, 1.0], [1.0, 0.0], [-1.0, 1.0], [2.0, 0.0]]
    metrics = exact_metrics(DQL(), jnp.array([first, second]).swapaxes(0, 1)[..., None], env, KEY)
    # Acting values (1, 1), (1, 0), (1, 0), (1, 2) against Q* (−1, 0), (2, 0), (−1, −1), (2, 2).
    # At the Bs the members bootstrap from (−1, −1) against −1, and from (0, 0) against 2.
    expected = {
        "value": 1, "value_error": 0, "bias": 0.5, "bias_by_start": [1.5, -0.5],
        "value_error_by_start": [1, -1], "rmse": (12 / 8) ** 0.5,
        "target_bias": -1, "target_rmse": 2**0.5,
    }  # fmt: skip
    for name, value in expected.items():
        np.testing.assert_allclose(metrics[name], value, atol=1e-6, err_msg=name)


def test_illegal_actions_are_never_taken():
    state, _ = jb.train(Tabular(epsilon=1.0), Chain(actions=5), KEY, steps=500)
    assert ((state.agent.updates[..., 0] > 0) == ~jnp.isnan(Chain(actions=5).q_star())).all()


def test_reward_noise_reaches_the_table_but_not_the_return():
    metrics = seeds(
        Tabular(learning_rate=1.0),
        LOOP.replace(discount=0.0, reward_noise=2.0),
        2_000,
        steps=3,
        records=1,
    )
    assert metrics["value"].std() == pytest.approx(2, rel=0.05)
    assert (metrics["return"] == 3).all()


# The expected figures below come from an independent simulation.


@pytest.mark.parametrize(
    ("rule", "left"), [(QL(), [0.82, 0.46, 0.12]), (DQL(), [0.14, 0.09, 0.07])]
)
def test_sutton_and_bartos_example(rule, left):
    optimal = seeds(Tabular(rule=rule), Chain(mean=-0.1), 4_000, episodes=300, records=300)[
        "optimal_action"
    ]
    assert all(
        agrees(1 - optimal[:, t - 1], x, 0.006) for t, x in zip((50, 100, 300), left, strict=True)
    )


def matches_the_meta_chain(rule, actions, early, late, bias):
    metrics = seeds(
        Tabular(rule=rule, **DECAYING), MetaChain(actions=actions), 128, episodes=5_000, records=10
    )
    optimal = metrics["optimal_action"]
    return (
        agrees(optimal[:, 1], early, 0.003)
        and agrees(optimal[:, 9], late, 0.003)
        and agrees(metrics["bias"][:, 9], bias, 0.002)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "row",
    [
        (QL(), 10, 0.889, 0.981, 0.070),
        (DQL(), 10, 0.671, 0.564, -0.197),
        (EBQL(members=3), 10, 0.728, 0.612, -0.102),
        (EBQL(members=10), 10, 0.840, 0.879, 0.013),
        (Averaged(members=10), 10, 0.824, 0.982, 0.095),
        (Maxmin(members=10), 10, 0.532, 0.506, -0.223),
        (TQC(members=2, atoms=10, drop=1.0), 10, 0.929, 0.960, 0.026),
        (TQC(members=2, atoms=10, drop=2.0), 10, 0.902, 0.823, -0.019),
        (QL(), 100, 0.500, 0.942, 0.119),
        (EBQL(members=25), 100, 0.858, 0.957, 0.039),
        (TQC(members=2, atoms=10, drop=1.0), 100, 0.499, 0.980, 0.078),
    ],
    ids=lambda row: f"{row[0]}-{row[1]}",
)
def test_the_meta_chain(row):
    assert matches_the_meta_chain(*row)


@pytest.mark.slow
def test_a_rule_that_lets_the_selector_evaluate_too_fails_that_test():
    class Leaky(EBQL):
        evaluate = Rule.evaluate

    assert not matches_the_meta_chain(Leaky(members=10), 10, 0.840, 0.879, 0.013)


@pytest.mark.parametrize(
    ("rule", "power", "value"),
    [(QL(), 1.0, 14.62), (QL(), 0.8, 6.71), (DQL(), 1.0, -4.91), (DQL(), 0.8, -3.35)],
)
def test_the_grid_world(rule, power, value):
    agent = Tabular(rule=rule, **DECAYING | {"learning_rate_power": power})
    assert agrees(seeds(agent, GridWorld(), 256, steps=10_000, records=1)["value"], value, 0.06)


@pytest.mark.slow
@pytest.mark.parametrize(("rule", "value", "error"), [(QL(), 94, 2), (DQL(), 0.6, 0.2)])
def test_roulette(rule, value, error):
    agent = Tabular(rule=rule, learning_rate=1.0, learning_rate_power=1.0, epsilon=1.0)
    assert agrees(seeds(agent, Roulette(), 32, steps=100_000, records=1)["value"], value, error)


@pytest.mark.slow
@pytest.mark.parametrize(("agent", "earned"), [(Tabular, -50.5), (Sarsa, -26.6)])
def test_cliff_walking(agent, earned):
    env = jb.envs.make("gymnasium/CliffWalking-v1")
    assert agrees(
        seeds(agent(learning_rate=0.5), env, 256, episodes=500, records=5)["return"][:, -1],
        earned,
        0.2,
    )


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["steps", "episodes"])
@pytest.mark.parametrize(
    "agent",
    [
        Sarsa(),
        Tabular(
            rule=AdaptiveTQC(
                members=2, atoms=6, observe_after=0, observe_every=7, observe_window=14
            )
        ),
    ],
)
def test_a_run_depends_on_neither_records_nor_pauses_nor_its_neighbours(unit, agent):
    env, keys = MetaChain(), jax.random.split(KEY, 4)
    together = jax.vmap(lambda key: jb.train(agent, env, key, records=7, **{unit: 200})[0])(keys)
    half, _ = jb.train(agent, env, keys[2], records=1, **{unit: 100})
    alone, _ = jb.train(agent, env, keys[2], records=1, state=half, **{unit: 100})
    np.testing.assert_array_equal(alone.agent.updates, together.agent.updates[2])
    np.testing.assert_allclose(alone.agent.values, together.agent.values[2], atol=1e-5)


def test_train_can_be_jitted_and_vmapped_over_seeds_and_settings():
    def final_bias(key, epsilon, mean):
        return jb.train(Tabular(epsilon=epsilon), Chain(mean=mean), key, episodes=50, records=1)[1][
            "bias"
        ][0]

    grid = jax.jit(jax.vmap(jax.vmap(final_bias, (0, None, None)), (None, 0, 0)))
    keys = jax.random.split(KEY, 3)
    biases = grid(keys, jnp.array([0.1, 0.9]), jnp.array([-1.0, 0.5]))
    assert biases[1, 2] == pytest.approx(float(final_bias(keys[2], 0.9, 0.5)), abs=1e-6)
    assert len(np.unique(biases)) == 6


def test_train_checks_what_is_concrete():
    with pytest.raises(jb.UserError, match="epsilon: expected float <= 1"):
        jb.train(Tabular(epsilon=2), Chain(), KEY, steps=1)
    with pytest.raises(jb.UserError, match="members must be at least 2"):
        jax.vmap(
            lambda e: jb.train(Tabular(rule=EBQL(members=1), epsilon=e), Chain(), KEY, steps=1)
        )(jnp.ones(2))


def test_an_adaptive_rule_sees_value_minus_return():
    class Listening(QL):
        heard: float = 0.0
        observe_every = observe_window = 6
        observe_after = 0
        adapts = ("heard",)

        def observe(self, bias):
            return self.replace(heard=bias)

    frozen = Tabular(rule=Listening(), learning_rate=0.0, initial_value=5.0)
    line = FiniteMDP(
        next_state=[[1], [2], [0]], reward=[1, 2, 4], terminated=[0, 0, 1], discount=0.5
    )
    # The returns are 3, 4 and 4. Cut by the time limit, they are 1 + 0.5 + 1.25 and 1 + 2.5.
    for env, returns in ((line, [3, 4, 4]), (LOOP, [2.75, 3.5])):
        heard = jb.train(frozen, env, KEY, steps=6, records=[5, 6])[1]["adapted_heard"]
        np.testing.assert_allclose(heard, [0, 5 - np.mean(returns)], rtol=1e-6)


def test_counts_and_means_stay_right_past_two_to_the_24():
    state, _ = jb.train(Tabular(), LOOP, KEY, steps=1)
    old = state._replace(agent=state.agent._replace(updates=state.agent.updates + 2**24))
    assert jb.train(Tabular(), LOOP, KEY, steps=3, state=old)[0].agent.updates.item() == 2**24 + 4
    full = Mean(jnp.float32(2**24), jnp.float32(0), jnp.int32(2**24))
    assert jax.lax.fori_loop(0, 2**20, lambda _, mean: mean.add(1.0, True), full).value() == 1


def test_a_run_that_overflows_is_marked_and_missing_from_then_on():
    class Explosive(QL):
        def evaluate(self, z, k, key):
            return 1e6 * z[0]

    _, metrics = jb.train(Tabular(rule=Explosive()), LOOP, KEY, steps=30, records=[3, 30])
    assert metrics["diverged"].tolist() == [0, 1]
    assert np.isnan(metrics["return"]).tolist() == [False, True]


@pytest.mark.slow
def test_a_user_who_has_enabled_float64_gets_the_same_run():
    def curve(epsilon):
        agent = Tabular(rule=TQC(members=2, atoms=10), epsilon=epsilon)
        return jb.train(agent, Chain(mean=-epsilon), jax.random.key(3), episodes=30)[1]["bias"]

    expected = curve(0.25)
    with jax.enable_x64(True):
        np.testing.assert_allclose(
            jax.jit(jax.vmap(curve))(jnp.array([0.25]))[0], expected, atol=1e-6
        )


@pytest.mark.slow
def test_tables_start_at_the_given_value_and_spread():
    def first_table(std):
        agent = Tabular(rule=Averaged(), learning_rate=0.0, initial_value=3.0, initial_std=std)
        return jb.train(agent, Chain(actions=200), KEY, steps=1)[0].agent.values

    flat, noisy = jax.vmap(first_table)(jnp.array([0.0, 2.0]))
    assert (flat == 3).all()
    np.testing.assert_allclose([noisy.mean(), noisy.std()], [3, 2], atol=0.15)
