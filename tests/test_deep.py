import re

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import probes
import pytest
from scipy import stats

import jaxrl_bias as jb
from jaxrl_bias.agents import DQN, SAC, TD3, Rainbow, TrulyPPO
from jaxrl_bias.agents.base import Agent, Decision
from jaxrl_bias.agents.networks import Convolutions, Dense
from jaxrl_bias.agents.sac import squashed_gaussian
from jaxrl_bias.agents.scale import Scale
from jaxrl_bias.core.control import accumulate_back
from jaxrl_bias.envs import FiniteMDP, make
from jaxrl_bias.rules import EBQL, REDQ, RULES, TQC, AdaptiveTQC, Averaged, Maxmin
from jaxrl_bias.training import loop
from jaxrl_bias.training.evaluation import evaluate
from jaxrl_bias.training.task import Task

KEY = jax.random.key(0)
NO_EVALUATION = jb.Evaluation(episodes=0)
QUICK = {"learning_rate": 3e-3, "batch_size": 32, "warmup_steps": 50, "replay_capacity": 300}
SMALL_DQN = QUICK | {"widths": (32,), "target_period": 25, "epsilon": 1.0}
SMALL_ACTOR = QUICK | {"actor_widths": (16,), "critic_widths": (32, 32), "polyak": 0.05}
SMALL_PPO = {
    "rollout_steps": 64,
    "minibatches": 2,
    "epochs": 8,
    "learning_rate": 3e-3,
    "actor_widths": (16,),
    "critic_widths": (16,),
}

# From state 0, action 0 ends with 0.5 and action 1 moves on. In state 1, action 0 pays 1 for ever,
# cut only by the time limit, and action 1 is illegal. So Q* is (0.5, 1) and (2, -).
PROBE = FiniteMDP(
    next_state=[[0, 1], [1, 1]], reward=[[0.5, 0], [1, 9]], terminated=[[1, 0], [0, 0]],
    legal_actions=[[1, 1], [1, 0]], discount=0.5, time_limit=4,
)  # fmt: skip
SMALL_RULES = {
    "ebql": {"members": 3},
    "redq": {"members": 3},
    "tqc": {"members": 2, "atoms": 6},
    "softmax": {"inverse_temperature": 30.0},
    "mellowmax": {"inverse_temperature": 30.0},
    "adaptive_tqc": {"members": 2, "atoms": 6},
}


def trained(agent, env, steps, **options):
    state, metrics = jb.train(agent, env, KEY, steps=steps, records=1, **options)
    return state, {name: np.asarray(curve[0]) for name, curve in metrics.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    "agent",
    [
        *(DQN(rule=cls(**SMALL_RULES.get(name, {})), **SMALL_DQN) for name, cls in RULES.items()),
        DQN(
            rule=Maxmin(members=2),
            learners="one",
            shared_trunk=False,
            **SMALL_DQN | {"widths": (16, 16)},
        ),
        DQN(
            double=True,
            dueling=True,
            prioritized=True,
            n_step=2,
            layer_norm=True,
            precision="bfloat16",
            **SMALL_DQN,
        ),
        Rainbow(rule=EBQL(members=2), support=(-1.0, 3.0), categories=9, **SMALL_DQN),
    ],
    ids=lambda agent: f"{type(agent).__name__}-{type(agent.rule).__name__}",
)
def test_q_networks_learn_the_probes_values(agent):
    assert trained(agent, PROBE, 1_500)[1]["rmse"] < 0.05


def test_a_member_that_does_not_learn_does_not_move():
    agent = DQN(rule=Averaged(members=3), learners="one", **SMALL_DQN)
    before, _ = trained(agent, PROBE, 60)
    after, _ = trained(agent, PROBE, 1, state=before)
    changes = jax.tree.map(
        lambda a, b: (a != b).reshape(3, -1).any(1),
        *(s.agent.online.parameters["members"] for s in (before, after)),
    )
    assert np.any(jax.tree.leaves(changes), 0).sum() == 1


@pytest.mark.parametrize(("double", "expected"), [(False, 1 + 0.5 * 7), (True, 1 + 0.5 * 3)])
def test_double_lets_the_online_network_select(double, expected):
    env = FiniteMDP(next_state=[[0, 0]], reward=1.0, discount=0.5).prepare()
    agent = DQN(widths=(), double=double).resolve(env)
    state = agent.init(env, KEY)

    def valuing(values):
        return jax.tree.map(lambda x: jnp.array([values]) if x.ndim == 2 else 0 * x, state.target)

    state = state._replace(
        online=agent.with_optimizer(valuing([9.0, 0.0])), target=valuing([3.0, 7.0])
    )
    rows = state.rows._replace(rewards=state.rows.rewards + 1)
    batch = agent.replay(env).batch(rows, jnp.array([0]), env.discount)
    assert agent._targets(state, env, batch, KEY)[0].item() == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "agent",
    [
        SAC(initial_temperature=1e-7, **SMALL_ACTOR),
        SAC(rule=TQC(members=2, atoms=5, drop=1.0), initial_temperature=1e-7, **SMALL_ACTOR),
        SAC(rule=REDQ(members=3), updates_per_step=2, initial_temperature=1e-7, **SMALL_ACTOR),
        TD3(rule=EBQL(members=3), **SMALL_ACTOR),
        TrulyPPO(**SMALL_PPO),
    ],
    ids=lambda agent: f"{type(agent).__name__}-{type(agent.rule).__name__}",
)
def test_actors_bootstrap_through_a_time_limit(agent):
    _, metrics = trained(
        agent, make(probes.Constant, discount=0.5), 3_000 if isinstance(agent, TrulyPPO) else 800
    )
    assert metrics["value"] == pytest.approx(2, abs=0.08)
    assert metrics["bias"] == pytest.approx(metrics["value"] - 2, abs=0.005)
    assert metrics["eval_return"] == metrics["return"] == 5


def test_the_real_last_observation_is_bootstrapped_from():
    # Q is 1 at the start and 0 after it. Bootstrapping from a reset would raise both.
    _, metrics = trained(
        TD3(**SMALL_ACTOR), make(probes.RichStart, discount=0.8, time_limit=2), 800
    )
    assert metrics["rmse"] < 0.05
    assert metrics["value"] == pytest.approx(0.5, abs=0.05)


@pytest.mark.slow
def test_the_entropy_term_is_in_both_the_critic_and_the_measured_return():
    agent = SAC(target_entropy=0.68, **SMALL_ACTOR | {"learning_rate": 1e-3})
    _, metrics = trained(
        agent,
        make(probes.Constant, discount=0.5, pay=0.0),
        800,
        evaluation=jb.Evaluation(episodes=100),
    )
    # Q = α H (γ + γ² + ...) = α H.
    assert metrics["value"] == pytest.approx(metrics["temperature"] * 0.68, abs=0.08)
    assert metrics["value"] > 0.4 and abs(metrics["bias"]) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    "agent",
    [SAC(initial_temperature=0.05, **SMALL_ACTOR), TD3(**SMALL_ACTOR), TrulyPPO(**SMALL_PPO)],
    ids=type,
)
def test_actions_are_scaled_to_uneven_bounds(agent):
    env = make(probes.Aim)
    state, _ = trained(
        agent, env, 10_000 if isinstance(agent, TrulyPPO) else 2_000, evaluation=NO_EVALUATION
    )
    error = (jb.policy(agent, env, state)(np.zeros(1)) - np.array([7, -2.5])) / np.array([2, 0.5])
    assert abs(error).max() < 0.15


@pytest.mark.slow
def test_every_episode_has_a_start_of_its_own():
    _, metrics = jb.train(
        TD3(**SMALL_ACTOR), make(probes.RandomStart), KEY, steps=40, evaluation=NO_EVALUATION
    )
    assert len(set(metrics["return"].tolist())) == 40


class Fixed(Agent):
    """Values every pair at 12, with a bonus of 0.5 a step."""

    def parameters(self, state):
        return state

    def policy(self, parameters, env, observation, greedy, key):
        return Decision(jnp.zeros(1), 0.5)

    def value(self, state, env, observation, action):
        return jnp.float32(12)


def test_evaluation_rolls_on_past_the_time_limit():
    # The true value is 1 / 0.1 of reward and 0.5 * 0.9 / 0.1 of bonus.
    metrics = evaluate(Fixed(), None, make(probes.Constant, discount=0.9), jb.Evaluation(), KEY)
    expected = {
        "eval_return": 5,
        "value": 12,
        "bias": -2.5,
        "rmse": 2.5,
        "return_rmse": 2.5,
        "normalized_bias": -2.5 / 14.5,
    }
    assert {name: float(x) for name, x in metrics.items()} == pytest.approx(expected, abs=2e-3)


@pytest.mark.slow
def test_evaluation_and_pauses_never_change_learning():
    agent, env = (
        SAC(rule=AdaptiveTQC(members=2, atoms=6, observe_after=0, observe_every=10), **SMALL_ACTOR),
        make(probes.Constant),
    )
    whole, metrics = jb.train(agent, env, KEY, steps=120, records=4)
    half, _ = trained(agent, env, 60, evaluation=NO_EVALUATION)
    resumed, _ = trained(agent, env, 60, evaluation=NO_EVALUATION, state=half)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), whole.agent, resumed.agent
    )
    assert metrics["adapted_drop"][-1] < 2  # untrained critics underestimate
    assert metrics["dropped_share_by_member"][-1].sum() == pytest.approx(1)


@pytest.mark.slow
def test_the_users_own_networks_and_optimiser():
    class Linear(nn.Module):
        outputs: int

        @nn.compact
        def __call__(self, *inputs):
            return nn.Dense(self.outputs, name="mine")(jnp.concatenate(inputs, -1))

    schedule = optax.piecewise_constant_schedule(0.2, {300: 0.0})
    agent = TD3(
        actor=Linear,
        critic=Linear,
        optimizer=optax.sgd,
        **SMALL_ACTOR | {"learning_rate": schedule, "polyak": 0.5},
    )
    env = make(probes.Constant, discount=0.5)
    state, metrics = trained(agent, env, 400)
    later, _ = trained(agent, env, 400, state=state)
    assert metrics["value"] == pytest.approx(2, abs=0.15)
    assert "mine" in state.agent.critics.parameters["params"]
    jax.tree.map(
        np.testing.assert_array_equal,
        state.agent.critics.parameters,
        later.agent.critics.parameters,
    )
    assert trained(DQN(torso=Linear(8), **SMALL_DQN), PROBE, 1_000)[1]["rmse"] < 0.05
    with pytest.raises(jb.UserError, match=r"the critic must return \[batch, 1\]"):
        trained(TD3(critic=Linear(3)), env, 1)


@pytest.mark.parametrize(
    ("agent", "env", "message"),
    [
        (SAC(), PROBE, "needs continuous actions"),
        (DQN(), probes.Constant, "needs discrete actions"),
        (jb.agents.Tabular(), probes.Constant, "needs a finite MDP"),
        (SAC(rule=jb.rules.Softmax()), probes.Constant, "shows it only one"),
        (DQN(normalize_observations=True), PROBE, "for vectors only"),
        (DQN(exploration="ucb"), PROBE, "several members"),
        (DQN(snapshots=2, polyak=0.5), PROBE, "unset polyak"),
        (Rainbow(rule=Maxmin()), PROBE, "C51 needs"),
        (DQN(replay_capacity=1), PROBE, "replay_capacity must be at least 2"),
    ],
)
def test_a_mismatch_is_refused(agent, env, message):
    with pytest.raises(jb.UserError, match=message):
        trained(agent, make(env), 1)


def test_unset_settings_are_the_published_ones():
    class Hopper(jb.envs.Environment):
        spaces = jb.envs.base.Spaces("vector", (11,), 3, continuous=True)

    tqc, redq, td3 = (
        agent.resolve(Hopper()) for agent in (SAC(rule=TQC()), SAC(rule=REDQ()), TD3())
    )
    assert (tqc.critic_widths, tqc.actor_widths, tqc.learning_rate, tqc.target_entropy) == (
        (512,) * 3,
        (256,) * 2,
        3e-4,
        -3,
    )
    assert (redq.updates_per_step, redq.actor_period, redq.critic_widths) == (20, 20, (256, 256))
    assert (td3.warmup_steps, td3.actor_period, td3.rule) == (25_000, 2, Maxmin(members=2))


def test_minatar_is_the_published_benchmark():
    env = make("gymnax/Breakout-MinAtar")
    assert (env.spaces.actions, env.time_limit > 10**9) == (6, True)
    state, _ = env.reset(KEY)
    (_, taken), _ = jax.vmap(lambda key: env.send(state, 3, key))(jax.random.split(KEY, 5_000))
    assert (taken == 0).mean() == pytest.approx(0.1, abs=0.015)


def test_the_squashed_gaussian_is_right_and_stays_finite():
    action, log_density = squashed_gaussian(
        jnp.array([0.3]), jnp.log(jnp.array([0.5])), jnp.array([1.0])
    )
    assert action == pytest.approx(np.tanh(0.8))
    assert log_density == pytest.approx(
        stats.norm(0.3, 0.5).logpdf(0.8) - np.log(1 - np.tanh(0.8) ** 2), rel=1e-5
    )
    saturated = jax.value_and_grad(lambda *x: squashed_gaussian(*x, jnp.ones(2))[1], (0, 1))
    assert np.isfinite(
        np.hstack(jax.tree.leaves(saturated(jnp.array([1e3, -1e3]), jnp.array([50.0, -50.0]))))
    ).all()


@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (4, 2), (8, 4)])
def test_patches_and_a_matmul_are_a_convolution(kernel, stride):
    images, layer = (
        jax.random.normal(KEY, (2, 12, 16, 3)),
        Convolutions([(5, kernel, stride)], lambda x: x),
    )
    variables = layer.init(KEY, images)
    dense, span = variables["params"]["Dense_0"], kernel // stride
    weights = (
        dense["kernel"]
        .reshape(span, span, stride, stride, 3, 5)
        .swapaxes(1, 2)
        .reshape(kernel, kernel, 3, 5)
    )
    expected = nn.Conv(5, (kernel, kernel), stride, "VALID").apply(
        {"params": dense | {"kernel": weights}}, images
    )
    np.testing.assert_allclose(layer.apply(variables, images), expected.reshape(2, -1), atol=1e-5)


def test_our_dense_layer_has_the_gradients_of_flaxs():
    x = jax.random.normal(KEY, (2, 3, 4))
    variables = Dense(5).init(KEY, x)
    gradients = [
        jax.grad(lambda *a, m=module: jnp.sin(m.apply(*a)).sum(), (0, 1))(variables, x)
        for module in (Dense(5), nn.Dense(5))
    ]
    chex.assert_trees_all_close(*gradients, rtol=1e-7, atol=1e-5)


def test_trulyppos_parts_by_hand():
    ratio, advantage, kl = jnp.array(
        [[1.2, 1.2, 0.8, 0.8], [1.0, 1.0, 1.0, -1.0], [0.01, 0.1, 0.1, 0.1]]
    )
    np.testing.assert_allclose(
        TrulyPPO().objective(ratio, advantage, kl), [1.2, 0.7, 0.8, -1.3], rtol=1e-6
    )
    assert accumulate_back(jnp.array([1.0, 2.0, 4.0]), jnp.array([0.5, 0.0, 0.5])).tolist() == [
        2,
        2,
        4,
    ]
    assert Scale(0.0, 1.0).add(4.0, 1).add(1.0, 2) == (2.5, 2.25)
    # Clipped at 0.2, the first value is 0.8 from its return. The second has overshot by 2.
    loss = TrulyPPO().value_loss(jnp.array([0.9, 3.0]), jnp.zeros(2), jnp.ones(2))
    assert loss == pytest.approx((0.64 + 4) / 2 / 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "env"),
    [(Rainbow(rule=AdaptiveTQC(), categorical=False), PROBE), (TD3(), probes.Constant)],
    ids=["rainbow", "td3"],
)
def test_a_step_never_copies_the_replay(agent, env):
    env = make(env).prepare()
    task = Task(agent=agent.replace(replay_capacity=32 * 777).resolve(env), env=env)
    runs = jax.eval_shape(jax.vmap(lambda key: loop.start(task, key)), jax.random.split(KEY, 2))
    advance = jax.jit(jax.vmap(loop.advance, (None, 0, None)), donate_argnums=1)
    code = advance.lower(task, runs, 1).compile().as_text()
    large = rf"\[2,({32 * 777}|777,32)[,\]]\S* "
    assert re.search(large, code)
    assert not re.findall(large + r"copy\(.*", code)
