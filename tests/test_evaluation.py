"""Deep agents' readings at the default evaluation, on tasks whose Q^π is known by hand.

The agents' values are set by hand too, and no run is long enough to learn.
"""

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import probes
import pytest
from scipy import stats

import jaxrl_bias as jb
from jaxrl_bias.agents import DQN, SAC, TD3, Rainbow, TrulyPPO
from jaxrl_bias.agents.base import Update
from jaxrl_bias.envs import make
from jaxrl_bias.rules import Averaged

KEY, SEEDS = jax.random.key(0), 64


class Preset(DQN):
    """Linear Q-networks, whose values are `level` plus `weights` [members, observed numbers]."""

    level: float = 0.0
    weights: tuple[tuple[float, ...], ...] = ((0.0,),)
    widths = ()
    replay_capacity = 10

    def init(self, env, key):
        def preset(x):
            return jnp.broadcast_to(
                jnp.array(self.weights)[..., None] if x.ndim == 3 else self.level, x.shape
            )

        state = super().init(env, key)
        parameters = jax.tree.map(preset, state.target)
        return state._replace(online=self.with_optimizer(parameters), target=parameters)


class Held(nn.Module):
    """A network that always gives these outputs."""

    outputs: tuple

    @nn.compact
    def __call__(self, observations, *actions):
        outputs = self.param("outputs", lambda _: jnp.array(self.outputs, float))
        return jnp.tile(outputs, (len(observations), 1))


def readings(agent, env, seeds=SEEDS, **options):
    """Each seed's last record."""
    keys = jax.vmap(jax.random.key)(jnp.arange(seeds))
    train = jax.vmap(lambda key: jb.train(agent, env, key, steps=1, **options)[1])
    return {name: np.asarray(curves[:, -1]) for name, curves in train(keys).items()}


def assert_reads(metrics, spread, **expected):
    """Within a tenth of the returns' standard deviation, and with the seeds to tell."""
    for name, value in expected.items():
        assert abs(metrics[name].mean() - value) < spread / 10, name
        assert stats.sem(metrics[name]) < spread / 30, name


@pytest.mark.parametrize(
    ("task", "noise", "error"),
    [
        (probes.Fleeting, 0.0, 0.5),
        (probes.Fleeting, 0.0, 0.0),
        (probes.Fleeting, 3.0, -2.0),
        (probes.Lottery, 3.0, 0.0),
        (probes.Lottery, 3.0, 4.0),
    ],
)
def test_episodes_of_varying_length_with_noisy_rewards(task, noise, error):
    # Q = 1 + 0.9 γ Q, and the mean square of a return is M = 1 + noise² + 2 · 0.9 γ Q + 0.9 γ² M.
    q = 1 / (1 - 0.9 * 0.95)
    spread = np.sqrt((1 + noise**2 + 1.8 * 0.95 * q) / (1 - 0.9 * 0.95**2) - q**2)
    metrics = readings(Preset(level=q + error), make(task, discount=0.95, noise=noise))
    assert_reads(
        metrics, spread, value=q + error, bias=error, rmse=abs(error),
        return_rmse=np.hypot(error, spread),
    )  # fmt: skip
    assert abs(metrics["bias"].mean() - error) < 3 * stats.sem(metrics["bias"])
    if not noise:
        assert metrics["normalized_bias"].mean() == pytest.approx(error / q, abs=0.02)
        assert metrics["eval_return"].mean() == pytest.approx(10, abs=2.5)


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0.0, 1.0])
def test_pairs_end_at_the_time_limit_and_their_returns_do_not(noise):
    # Q^π is 10 at every step. The errors are 3, −1, −1 and −3 up to the limit, and 0 after it.
    agent = Preset(level=10.0, weights=((3.0, -1.0, -1.0, -3.0),))
    metrics = readings(agent, make(probes.Clock, discount=0.9, noise=noise))
    spread = noise / np.sqrt(1 - 0.9**2)
    assert_reads(
        metrics, spread or 0.02, bias=-0.5, rmse=5**0.5, return_rmse=np.sqrt(5 + spread**2)
    )


@pytest.mark.slow
@pytest.mark.parametrize("time_limit", [3, 4, 50, 1_000])
def test_a_time_limit_that_is_never_reached_changes_nothing(time_limit):
    # The returns are 3, 2 and 1, so the errors are 3, 0 and 0.
    env = make(probes.Countdown, discount=1.0, time_limit=time_limit)
    metrics = readings(Preset(weights=((6.0, 2.0, 1.0, 0.0),)), env, 1)
    assert (metrics["bias"][0], metrics["rmse"][0]) == pytest.approx((1, 3**0.5), abs=0.035)


@pytest.mark.slow
def test_episodes_that_end_and_that_are_cut_short_weigh_as_in_training():
    class Aging(probes.Clock):
        def step_env(self, key, state, action, params):
            observation, state, reward, _, info = super().step_env(key, state, action, params)
            return observation, state, reward, jax.random.bernoulli(key), info

    # Q^π is 2. The four steps up to the limit are visited 8 : 4 : 2 : 1. The last is wrong.
    agent = Preset(level=2.0, weights=((0.0, 0.0, 0.0, 15.0),))
    metrics = readings(agent, make(Aging, discount=1.0), 256)
    assert_reads(metrics, 2**0.5, bias=1)


@pytest.mark.slow
def test_members_errors_are_correlated_without_the_noise_of_returns():
    # Errors (2, 2, −2, −2) and (2.8, −0.4, 0.4, −2.8) correlate at 0.6. With the returns' noise,
    # which both share, they would at 0.83.
    weights = (2.0, 2.0, -2.0, -2.0), (2.8, -0.4, 0.4, -2.8)
    agent = Preset(rule=Averaged(members=2), level=11.0, weights=weights)
    for noise, tolerance in ((0.0, 1e-3), (1.0, 0.04)):
        found = readings(agent, make(probes.Clock, discount=0.9, noise=noise))
        assert found["member_correlation"].mean() == pytest.approx(0.6, abs=tolerance)


def test_sacs_entropy_counts_from_the_next_action_on():
    # The policy is tanh(N(0, 1/e²)), at temperature 2. Q = α H (γ + γ² + ...).
    def bonus(x):
        return -2 * (stats.norm(0, 1 / np.e).logpdf(x) + 2 * np.log(np.cosh(x)))

    policy = stats.norm(0, 1 / np.e)
    mean = policy.expect(bonus, lb=-5, ub=5)
    variance = policy.expect(lambda x: (bonus(x) - mean) ** 2, lb=-5, ub=5)
    q, spread = mean * 0.8 / 0.2, np.sqrt(variance * 0.64 / 0.36)
    agent = SAC(
        actor=Held((0.0, -1.0)), critic=Held((q + 0.4,)), initial_temperature=2.0,
        replay_capacity=10,
    )  # fmt: skip
    metrics = readings(agent, make(probes.Constant, discount=0.8, pay=0.0))
    assert_reads(metrics, spread, bias=0.4, rmse=0.4, return_rmse=np.hypot(0.4, spread))


@pytest.mark.slow
def test_a_critic_of_actions_is_charged_for_the_first_actions_worth():
    # TD3's smoothed action a is N(0, 0.2²) clipped at ±0.5. Q^π(a) = a, and the critic says 0.
    std = np.sqrt(stats.norm(0, 0.2).expect(lambda a: min(a * a, 0.25)))
    agent = TD3(actor=Held((0.0,)), critic=Held((0.0,)), replay_capacity=10)
    metrics = readings(agent, make(probes.PaysTheAction, discount=0.5))
    assert_reads(metrics, std * np.sqrt(4 / 3), bias=0, rmse=std, return_rmse=std * np.sqrt(4 / 3))


@pytest.mark.slow
def test_a_critic_of_states_is_not():
    class Blank(TrulyPPO):
        def init(self, env, key):
            state = super().init(env, key)
            return state._replace(trained=jax.tree.map(jnp.zeros_like, state.trained))

    # The action is N(0, 1) clipped at ±1. V^π = 0, as the critic says.
    spread = np.sqrt(stats.norm.expect(lambda a: min(a * a, 1)) * 4 / 3)
    metrics = readings(Blank(rollout_steps=32), make(probes.PaysTheAction, discount=0.5))
    assert_reads(metrics, spread, bias=0, rmse=0, return_rmse=spread)


@pytest.mark.slow
def test_returns_of_both_signs_do_not_inflate_the_normalized_bias():
    # Returns are N(0, 1) at discount 0, so their mean is zero and their mean size √(2/π).
    env = make(probes.Fleeting, discount=0.0, pay=0.0, noise=1.0)
    found = readings(Preset(level=1.0), env, 512)["normalized_bias"] / np.sqrt(np.pi / 2)
    # Of 2,000 independent returns, the mean has variance 1 and the relative size π/2 − 1.
    assert found.mean() == pytest.approx(1, abs=0.004)
    assert found.std() == pytest.approx(np.sqrt(np.pi / 2 / 2_000), rel=0.1)
    assert abs(readings(DQN(), make("gymnax/Catch-bsuite"), 8)["normalized_bias"]).max() < 1.5


@pytest.mark.slow
def test_a_return_that_never_becomes_whole_leaves_the_bias_missing():
    metrics = readings(Preset(level=1.0), make(probes.Clock, discount=1.0), 1)
    assert np.isnan([metrics["bias"], metrics["rmse"]]).all()
    assert (metrics["eval_return"], metrics["diverged"]) == (4, 0)


@pytest.mark.slow
def test_a_reading_does_not_depend_on_the_runs_beside_it():
    agent, env = Preset(level=9.0), make(probes.Fleeting, discount=0.95)
    alone, together = readings(agent, env, 1), readings(agent, env)
    for name in ("eval_return", "bias", "rmse"):
        assert alone[name][0] == pytest.approx(together[name][0], rel=1e-4)


@pytest.mark.slow
@pytest.mark.envpool
def test_on_envpool_the_bias_is_that_of_an_independent_simulation(tmp_path):
    # With tied values the policy is uniform, and CartPole's episodes last from 8 to 100 steps.
    env, returns = gymnasium.make("CartPole-v1").unwrapped, []
    env.reset(seed=0)
    for action in np.random.default_rng(0).integers(2, size=(3_000, 200)):
        env.reset()
        length = 1 + next(t for t, a in enumerate(action) if env.step(a)[2])
        returns += list((1 - 0.99 ** np.arange(1, length + 1)) / 0.01)
    source = jb.Experiment(
        steps=1, seeds=8, env="envpool/CartPole-v1", agents={"A": Preset(level=20.0)}
    )
    last = jb.run(source, out=tmp_path, report=False).isel(config=0, step=-1)
    error = 20 - np.array(returns)
    assert abs(last["bias_mean"] - error.mean()) < error.std() / 10
    assert abs(last["return_rmse_mean"] - np.sqrt(np.square(error).mean())) < error.std() / 10
    assert last["rmse_count"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("way", ["train", "run"])
def test_evaluations_are_computed_only_when_due(way, tmp_path):
    resets = []

    def count(numbers):
        resets.append(numbers.size)
        return np.zeros(numbers.shape, np.float32)

    class Counted(probes.Fleeting):
        # A pure callback: one with an effect would stop the compiler from moving the work at all.
        def reset_env(self, key, params):
            shape = jax.ShapeDtypeStruct((), jnp.float32)
            number = jax.random.uniform(key)
            zero = jax.pure_callback(count, shape, number, vmap_method="broadcast_all")
            return zero[None], super().reset_env(key, params)[1]

    def resets_with(**evaluation):
        resets.clear()
        agent, env = Preset(), make(Counted, time_limit=50)
        if way == "train":
            options = {"steps": 100, "evaluation": jb.Evaluation(**evaluation)}
            jax.block_until_ready(jb.train(agent, env, KEY, **options))
        else:
            source = jb.Experiment(
                steps=100, seeds=1, env=env, agents={"A": agent}, evaluation=evaluation
            )
            jb.run(source, out=tmp_path, report=False, overwrite=True)
        return sum(resets)

    training = resets_with(episodes=0)
    assert resets_with() - training == 20 * (resets_with(every=100) - training) > 0


@pytest.mark.parametrize(
    ("env", "returns"),
    [
        (jb.envs.FiniteMDP(next_state=[[0, 0]], reward=[[5, 5]]), (500, 500)),
        (jb.envs.FiniteMDP(next_state=[[0]], reward=-1.0, discount=0.999), (-1_000, -1_000)),
        (jb.envs.Chain(std=100.0), (-400, 400)),
        (make("gymnasium/CliffWalking-v1"), (-113, -1)),
    ],
)
def test_the_default_support_holds_a_finite_mdps_returns(env, returns):
    low, high = Rainbow().resolve(env.prepare()).support
    assert min(1.25 * returns[0], -100) <= low < returns[0]
    assert returns[1] < high <= max(1.25 * returns[1], 100)


@pytest.mark.slow
def test_rainbow_learns_a_value_beyond_a_hundred():
    env = jb.envs.FiniteMDP(next_state=[[0, 0]], reward=[[250, 250]], discount=0.5)
    _, metrics = jb.train(Rainbow(), env, KEY, steps=3_000, records=2)
    assert abs(metrics["bias"][-1]) < 5 and metrics["clipped_share"][-1] < 0.01


@pytest.mark.slow
def test_clipping_is_measured():
    # Five equally likely atoms from −2 to 2 move to 1.5, 2, 2.5, 3 and 3.5.
    agent = Preset(
        categorical=True, categories=5, support=(-2.0, 2.0), warmup_steps=0, learning_rate=0.0
    )
    _, metrics = jb.train(agent, make(probes.Clock, discount=0.5, pay=2.5), KEY, steps=9, records=1)
    assert metrics["clipped_share"] == pytest.approx(0.6)
    assert metrics["loss"] == pytest.approx(0.1 * np.log(0.5) + 0.9 * np.log(4.5), rel=1e-4)


@pytest.mark.slow
def test_a_q_networks_diagnostics():
    # Members value every pair at 1 and 5, so the target is 1 + 3 / 2 and the errors 1.5 and 2.5.
    agent = Preset(
        rule=Averaged(members=2), weights=((1.0,) * 4, (5.0,) * 4), warmup_steps=0,
        learning_rate=0.0, target_period=1,
    )  # fmt: skip
    env = make(probes.Clock, discount=0.5, time_limit=3)
    _, metrics = jb.train(agent, env, KEY, steps=9, records=[5, 9])
    assert metrics["loss"][1] == pytest.approx((1.5**2 + 2.5**2) / 2)
    assert metrics["spread"][1] == pytest.approx(2)


@pytest.mark.slow
def test_an_actor_critics_diagnostics():
    # The actor is as in the test of the entropy term, the critics say 3, and nothing follows.
    policy = stats.norm(0, 1 / np.e)
    entropy = policy.entropy() - 2 * policy.expect(lambda x: np.log(np.cosh(x)), lb=-5, ub=5)
    agent = SAC(
        actor=Held((0.0, -1.0)), critic=Held((3.0,)), initial_temperature=2.0, warmup_steps=0,
        learning_rate=0.0, replay_capacity=50,
    )  # fmt: skip
    _, metrics = jb.train(agent, make(probes.Constant, discount=0.0), KEY, steps=50, records=1)
    expected = {
        "critic_loss": 2,
        "temperature": 2,
        "entropy": entropy,
        "actor_loss": -3 - 2 * entropy,
    }
    assert {name: metrics[name][0] for name in expected} == pytest.approx(expected, abs=0.03)


@pytest.mark.slow
def test_which_members_atoms_tqc_drops():
    # Three of four atoms go: both of the higher member's, and one of the lower's.
    rule = jb.rules.TQC(members=2, atoms=2, drop=1.5)
    agent = Preset(
        rule=rule,
        weights=((1.0,) * 4, (5.0,) * 4),
        warmup_steps=0,
        learning_rate=0.0,
        target_period=1,
    )
    _, metrics = jb.train(agent, make(probes.Clock, time_limit=3), KEY, steps=9, records=[5, 9])
    np.testing.assert_allclose(metrics["dropped_share_by_member"][1], [1 / 3, 2 / 3], rtol=1e-5)


@pytest.mark.slow
def test_trulyppos_kl_is_from_the_policy_that_acted():
    agent, env = TrulyPPO(rollout_steps=32, learning_rate=0.0), make(probes.Constant)
    state, _ = jb.train(agent, env, KEY, steps=32, records=1)
    wider = state.agent.trained.parameters | {"log_std": jnp.log(jnp.array([2.0]))}
    agent_state = state.agent._replace(trained=state.agent.trained._replace(parameters=wider))
    _, seen = agent.learn(agent_state, env, Update(32, 0, KEY, True))
    assert seen["kl"] == pytest.approx(np.log(2) + 1 / 8 - 1 / 2)
    assert seen["entropy"] == pytest.approx(stats.norm(0, 2).entropy())
