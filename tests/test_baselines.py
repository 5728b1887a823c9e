"""The later baselines, and the settings that all replay agents share."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import probes
import pytest
from test_deep import KEY, NO_EVALUATION, PROBE, SMALL_ACTOR, SMALL_DQN, trained
from test_evaluation import Held, Preset

import jaxrl_bias as jb
from jaxrl_bias.agents import DQN, SAC, TD3, CrossQ, DroQ, Rainbow, Tabular
from jaxrl_bias.agents.base import Update
from jaxrl_bias.agents.networks import MLP, BatchRenorm
from jaxrl_bias.envs import FiniteMDP, make
from jaxrl_bias.envs.base import Environment, Spaces
from jaxrl_bias.experiment.expansion import expand
from jaxrl_bias.rules import QL, REDQ, TQC, Averaged, Pessimistic

CONSTANT = make(probes.Constant, discount=0.5)
COLD = SMALL_ACTOR | {"temperature": 0.0}
# Running statistics are a batch's own only if that is large, and the weights have come to rest.
SETTLING = {"batch_size": 256, "learning_rate": optax.linear_schedule(5e-3, 0, 700)}


class Normed(nn.Module):
    """A user's network, with both dropout and batch statistics."""

    outputs: int = 16

    @nn.compact
    def __call__(self, *inputs, train):
        x = nn.Dense(32)(jnp.concatenate(inputs, -1))
        x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(x)
        return nn.Dense(self.outputs)(nn.Dropout(0.01, deterministic=not train)(nn.relu(x)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "agent",
    [
        DroQ(updates_per_step=2, **COLD),
        CrossQ(rule=Averaged(members=2), **COLD | SETTLING),  # its own minimum reads a little low
        CrossQ(rule=TQC(members=2, atoms=5, drop=1.0), **COLD | SETTLING),
        SAC(
            rule=Pessimistic(),
            n_step=3,
            update_period=2,
            updates_per_step=2,
            bootstrap_probability=0.5,
            **COLD,
        ),
        SAC(critic=Normed, actor=Normed, **COLD | SETTLING),
        TD3(target_period=10, reset_period=450, **SMALL_ACTOR | {"polyak": None}),
    ],
    ids=["droq", "crossq", "crossq with tqc", "shared settings", "own networks", "hard targets"],
)
def test_actor_critics_learn_the_probes_value(agent):
    _, metrics = trained(agent, CONSTANT, 800)
    assert metrics["value"] == pytest.approx(2, abs=0.08)
    assert metrics["bias"] == pytest.approx(metrics["value"] - 2, abs=0.005)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"snapshots": 3, "dropout": 0.01, "reset_period": 900},
        {"rule": Averaged(members=3), "bootstrap_probability": 0.5, "exploration": "member"},
        {"target_period": None, "polyak": 0.05, "update_period": 2, "updates_per_step": 2},
        {"categorical": True, "snapshots": 2, "reward_scale": 10.0, "support": (-5.0, 25.0)},
    ],
    ids=lambda settings: " ".join(settings),
)
def test_q_networks_learn_the_probes_values(settings):
    assert trained(DQN(**SMALL_DQN | settings), PROBE, 1_700)[1]["rmse"] < 0.05


@pytest.mark.slow
def test_a_users_torso_keeps_batch_statistics_and_must_be_told_when_to():
    state, metrics = trained(DQN(torso=Normed, **SMALL_DQN | SETTLING), PROBE, 1_200)
    statistics = state.agent.online.parameters["trunk"]["batch_stats"]["torso"]["BatchNorm_0"]
    assert metrics["rmse"] < 0.1 and statistics["mean"].any()
    with pytest.raises(jb.UserError, match="must take an argument `train`"):
        trained(DQN(torso=nn.Sequential([nn.Dropout(0.5, deterministic=False)])), PROBE, 1)


def test_softmax_lowers_a_deep_agents_bias_as_theory_says():
    # The actions pay 1 and 0 and go on. Their gap stays 1, so the softmax is 1 / (1 + e^τ) below
    # the maximum, and at a discount of a half, so is Q below Q*.
    env, taus = (
        FiniteMDP(next_state=[[0, 0]], reward=[[1, 0]], discount=0.5),
        jnp.array([0.0, 1.0, 30.0]),
    )

    def bias(tau):
        agent = DQN(rule=jb.rules.Softmax(inverse_temperature=tau), **SMALL_DQN)
        return jb.train(agent, env, KEY, steps=1_000, records=1)[1]["bias"][0]

    np.testing.assert_allclose(jax.vmap(bias)(taus), -1 / (1 + np.exp(taus)), atol=0.02)


@pytest.mark.slow
def test_the_target_is_the_mean_of_the_last_copies():
    agent = DQN(snapshots=3, **SMALL_DQN | {"target_period": 40})
    copies = [jb.train(agent, PROBE, KEY, steps=41, records=1)[0]]
    for _ in range(3):
        copies.append(jb.train(agent, PROBE, KEY, steps=40, records=1, state=copies[-1])[0])
    newest_first = [run.agent.online.parameters for run in copies[:0:-1]]
    state, env = copies[-1].agent, PROBE.prepare()
    chex.assert_trees_all_close(state.target, jax.tree.map(lambda *x: jnp.stack(x), *newest_first))

    agent = agent.resolve(env)
    batch = agent.replay(env).batch(state.rows, jnp.arange(20), env.discount)
    values = np.mean([agent.network(env)(own, batch.next_observation) for own in newest_first], 0)
    expected = batch.reward + batch.discount * values[:, 0, 0, 0]  # state 1 has one legal action
    np.testing.assert_allclose(
        agent._targets(state, env, batch, KEY)[0].ravel(), expected, rtol=1e-5
    )


@pytest.mark.slow
def test_a_reset_renews_networks_and_optimisers_and_keeps_the_replay():
    agent = SAC(reset_period=100, **SMALL_ACTOR)
    before, _ = trained(agent, CONSTANT, 100, evaluation=NO_EVALUATION)
    after, _ = trained(agent, CONSTANT, 1, evaluation=NO_EVALUATION, state=before)
    assert [run.agent.critics.optimizer[0].count for run in (before, after)] == [50, 0]
    assert (
        after.agent.actor.parameters["log_temperature"] == 0
        and after.agent.rows.rewards.sum() == 101
    )
    chex.assert_trees_all_equal(after.agent.target_critics, after.agent.critics.parameters)


@pytest.mark.slow
def test_a_member_learns_only_from_the_rows_whose_stored_mask_allows_it():
    agent = DQN(
        rule=Averaged(members=40), bootstrap_probability=0.3, **SMALL_DQN | {"warmup_steps": 999}
    )
    state, env = trained(agent, PROBE, 200)[0].agent, PROBE.prepare()
    (masks,) = state.rows.extras.values()
    assert masks[:200].mean() == pytest.approx(0.3, abs=0.02)
    assert abs(np.corrcoef(masks[:200].T)[np.triu_indices(40, 1)]).mean() < 0.07
    # With two steps written, only the first can be drawn.
    learnt, _ = agent.resolve(env).learn(state, env, Update(2, 0, KEY, True))
    biases = [jax.tree.leaves(s.online.parameters["members"])[-2] for s in (state, learnt)]
    np.testing.assert_array_equal((biases[0] != biases[1]).any(1), masks[0])


@pytest.mark.slow
def test_an_n_step_return_has_the_entropy_of_the_steps_between():
    # Q = α H (γ + γ² + ...), where H is log 2 at best.
    agent = SAC(n_step=3, temperature=1.0, **SMALL_ACTOR)
    _, metrics = trained(agent, make(probes.Constant, discount=0.8, pay=0.0, time_limit=50), 1_000)
    assert metrics["value"] == pytest.approx(4 * 0.68, abs=0.1)


@pytest.mark.slow
def test_the_critics_have_a_learning_rate_of_their_own():
    settings = SMALL_ACTOR | {
        "learning_rate": 0.0,
        "critic_learning_rate": 3e-3,
        "temperature": 0.0,
    }
    state, metrics = trained(SAC(**settings), CONSTANT, 800)
    first = (
        SAC(**settings)
        .resolve(CONSTANT)
        .init(CONSTANT, jax.random.split(jax.random.fold_in(KEY, 0))[0])
    )
    assert metrics["value"] == pytest.approx(2, abs=0.08)
    chex.assert_trees_all_close(state.agent.actor.parameters, first.actor.parameters, atol=1e-6)


def test_dropout_drops_its_share_and_keeps_the_mean():
    mlp, x = MLP((4_000,), activation=lambda x: x, dropout=0.25), jnp.ones((5, 1))
    variables = mlp.init(KEY, x)
    ratio = mlp.apply(variables, x, train=True, rngs={"dropout": KEY}) / mlp.apply(variables, x)
    np.testing.assert_allclose(np.unique(ratio.round(4)), [0, 4 / 3], atol=1e-4)
    assert (ratio == 0).mean() == pytest.approx(0.25, abs=0.01) and (ratio[0] != ratio[1]).any()


@pytest.mark.parametrize(("updates", "expected"), [(0, [-1, 1]), (100_000, [1, 5])])
def test_batch_renormalisation_by_hand(updates, expected):
    # The batch has mean 3 and deviation 2, and the running statistics are 0 and 1.
    layer, x = BatchRenorm(epsilon=0.0), jnp.array([[1.0], [5.0]])
    variables = layer.init(KEY, x)
    variables["batch_stats"]["updates"] += updates

    def forward(x):
        return layer.apply(variables, x, True, mutable="batch_stats")

    y, moved = forward(x)
    assert y.ravel().tolist() == expected
    assert not jax.grad(lambda x: forward(x)[0].sum())(x).any()  # the batch's own mean cancels
    found = [moved["batch_stats"][name].item() for name in ("mean", "variance")]
    assert found == pytest.approx([0.03, 1.03])


@pytest.mark.parametrize("kind", [Tabular, DQN])
def test_exploring_by_ucb_acts_on_the_bonus_and_leaves_the_values_alone(kind):
    env = FiniteMDP(next_state=[[0, 0]], reward=0.0, discount=0.5).prepare()
    z = jnp.array(
        [[[1.0], [-2.0]], [[1.0], [2.0]]]
    )  # the means are 1 and 0, the deviations 0 and 2
    plain = kind(rule=Averaged(members=2)).resolve(env)
    state = plain.init(env, KEY)
    for exploration, scores in (
        ("epsilon", [1, 0]),
        ("ucb", [1, 3]),
        (lambda z, key: -z[0, :, 0], [-1, 2]),
    ):
        agent = plain.replace(exploration=exploration, ucb_scale=1.5)
        assert agent.explore(state, env, 0, z, KEY).tolist() == scores


def test_exploration_does_not_move_the_bias():
    def run(**settings):
        agent = Tabular(
            rule=Averaged(), initial_std=1.0, learning_rate=0.0, epsilon=0.0, **settings
        )
        train = jax.vmap(
            lambda key: jb.train(agent, jb.envs.Chain(), key, episodes=20, records=1)[1]
        )
        return train(jax.random.split(KEY, 32))

    plain, bold = run(), run(exploration="ucb", ucb_scale=50.0)
    np.testing.assert_array_equal(plain["bias"], bold["bias"])
    assert (plain["optimal_action"] != bold["optimal_action"]).any()


def test_one_member_acts_for_a_whole_episode():
    class Stubborn(DQN):
        def init(self, env, key):  # member k prefers action k
            state = super().init(env, key)
            weights = jax.tree.map(lambda x: jnp.eye(3) if x.ndim == 2 else 0 * x, state.target)
            return state._replace(online=self.with_optimizer(weights))

    agent = Stubborn(
        rule=Averaged(members=3), exploration="member", widths=(), random_warmup=False,
        epsilon_start=0.0, epsilon=0.0,
    )  # fmt: skip
    env = FiniteMDP(next_state=[[0, 0, 0]], reward=0.0, time_limit=3)
    actions = np.asarray(trained(agent, env, 900)[0].agent.rows.actions[:900]).reshape(-1, 3)
    assert (actions == actions[:, :1]).all()
    np.testing.assert_allclose(np.bincount(actions[:, 0]), 100, atol=25)


def test_a_rule_that_needs_two_sets_of_values_gets_them_or_is_refused():
    class Correcting(QL):
        needs_double = True

    assert DQN(rule=Correcting()).resolve(PROBE.prepare()).double
    for agent in (DQN(double=False), Tabular(), SAC()):
        with pytest.raises(jb.UserError, match="needs selecting and evaluating to differ"):
            trained(agent.replace(rule=Correcting()), PROBE, 1)


@pytest.mark.slow
def test_each_quantile_learns_as_fast_as_a_scalar_would():
    # Every error is 3: the Huber loss has slope 1, and a quantile's has slope τ.
    def moved(rule):
        agent = Preset(
            rule=rule, loss="huber", optimizer=optax.sgd, learning_rate=1.0, warmup_steps=0
        )
        env = make(probes.Fleeting, discount=0.0, pay=3.0)
        state, _ = trained(agent, env, 3, evaluation=NO_EVALUATION)
        return jax.tree.leaves(state.agent.online.parameters)[0].reshape(2, -1).sum(0)

    np.testing.assert_allclose(moved(QL()), [1])
    np.testing.assert_allclose(
        moved(TQC(members=1, atoms=4, drop=0.0)), [1 / 8, 3 / 8, 5 / 8, 7 / 8]
    )


def test_the_published_defaults():
    class Hopper(Environment):
        name, spaces = "envpool/Hopper-v4", Spaces("vector", (11,), 3, continuous=True)

    class Atari(Environment):
        spaces = Spaces("frames", (4, 84, 84), 6)

    def has(agent, env, **expected):
        assert {name: getattr(agent.resolve(env), name) for name in expected} == expected

    has(SAC(rule=REDQ()), Hopper(), warmup_steps=5_000, target_entropy=-1)
    has(DroQ(rule=TQC()), Hopper(), updates_per_step=20, critic_widths=(256, 256), dropout=0.01)
    has(CrossQ(rule=REDQ()), Hopper(), updates_per_step=1, critic_widths=(2_048,) * 2, polyak=None)
    has(DQN(rule=REDQ()), Atari(), updates_per_step=1, random_warmup=False, target_period=10_000)
    has(DQN(rule=TQC()), Atari(), optimizer="adam", learning_rate=5e-5, optimizer_epsilon=0.01 / 32)
    has(
        Rainbow(),
        Atari(),
        noise_scale=0.1,
        epsilon_start=0,
        random_warmup=False,
        target_period=8_000,
    )


@pytest.mark.envpool
def test_mujocos_ant_and_humanoid_feel_contact_forces():
    grid = expand(jb.Experiment.load("mujoco"))
    sizes = {
        c.env.spaces.shape[0] for c in grid.configurations if getattr(c.env, "post_constraint", 0)
    }
    assert sizes >= {111, 376}


def test_crossqs_target_comes_from_the_critics_themselves():
    # The critics say 3, so the target is 1 + 3 / 2, and no gradient flows through it.
    agent = CrossQ(
        critic=Held((3.0,)),
        temperature=0.0,
        warmup_steps=0,
        optimizer=optax.sgd,
        learning_rate=1.0,
        replay_capacity=9,
    )
    state, metrics = trained(agent, CONSTANT, 3, evaluation=NO_EVALUATION)
    assert metrics["critic_loss"] == 0.5**2 / 2 and state.agent.target_critics is None
    assert jax.tree.leaves(state.agent.critics.parameters)[0].tolist() == [[2.75], [2.75]]


def test_a_reward_scale_leaves_a_rules_settings_in_the_tasks_units():
    env = FiniteMDP(next_state=[[0, 0]], reward=[[1, 0]], discount=0.5)
    agent = DQN(rule=jb.rules.Softmax(inverse_temperature=1.0), reward_scale=0.2, **SMALL_DQN)
    _, metrics = trained(agent, env, 1_000)
    assert metrics["bias"] == pytest.approx(-1 / (1 + np.e), abs=0.02)
    assert metrics["target_bias"] == pytest.approx(-2 / (1 + np.e), abs=0.03)


@pytest.mark.parametrize(("period", "updates", "expected"), [(1, 20, 20), (50, 50, 1), (4, 1, 1)])
def test_sacs_actor_learns_once_a_step_however_updates_are_gathered(period, updates, expected):
    assert (
        SAC(update_period=period, updates_per_step=updates).resolve(CONSTANT).actor_period
        == expected
    )
