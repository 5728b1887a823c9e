"""An accelerator's loops, run on the CPU: chunks of constant length change no result."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import probes
import pytest

import jaxrl_bias as jb
from jaxrl_bias.agents import DQN, SAC, TD3, CrossQ, Rainbow, Sarsa, Tabular, TrulyPPO
from jaxrl_bias.core import control, randomness
from jaxrl_bias.envs import GridWorld, MetaChain, make
from jaxrl_bias.experiment.user_code import traced_anew
from jaxrl_bias.rules import EBQL, AdaptiveTQC
from jaxrl_bias.studies.one_state import OneState
from jaxrl_bias.training import loop

KEY = jax.random.key(3)
REPLAY = {"batch_size": 4, "warmup_steps": 13, "replay_capacity": 70}
Q, ACTOR = REPLAY | {"widths": (8,)}, REPLAY | {"actor_widths": (4,), "critic_widths": (4,)}
PPO = {"minibatches": 1, "epochs": 1, "actor_widths": (4,), "critic_widths": (4,)}
ENSEMBLE = Q | {"rule": EBQL(), "exploration": "member", "bootstrap_probability": 0.5}
ADAPTIVE = AdaptiveTQC(members=2, atoms=6, observe_after=0, observe_every=7, observe_window=14)
GRID, AIM = GridWorld(time_limit=9), make(probes.PaysTheAction, discount=0.5)
OFF = {"evaluation": {"episodes": 0}}
# Batch normalisation cancels a bias before it, so that bias's gradient is only rounding. With its
# usual epsilon, Adam would scale that up to whole steps.
CROSS = ACTOR | {"optimizer_epsilon": 1e-3}


@pytest.fixture
def in_chunks(monkeypatch):
    """Call a function as it would be lowered for an accelerator."""

    def in_chunks(function):
        with monkeypatch.context() as patch, traced_anew():
            for module in (control, loop):
                patch.setattr(module, "lowered_for_cpu", lambda: jnp.bool(False))
            patch.setattr(loop, "_LONGEST_CYCLE", 20)
            return function()

    return in_chunks


def test_an_accelerator_fills_each_chunk_with_inactive_turns(in_chunks):
    def count(turn, active, counts):
        return counts + jnp.array([1, active, jnp.where(active, turn, 0)])

    def counts():
        return control.repeat_in_chunks(70, count, jnp.zeros(3, int)).tolist()

    assert counts() == [70, 70, sum(range(70))]
    assert in_chunks(counts) == [100, 70, sum(range(70))]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "env", "options"),
    [
        (Sarsa(rule=ADAPTIVE), GRID, {}),
        (Tabular(rule=EBQL()), MetaChain(), {"steps": None, "episodes": 157}),
        (Tabular(), GridWorld(size=12, discount=0.5), {}),  # regret by sweeps
        (DQN(target_period=45, **Q), make(probes.Fleeting, time_limit=7), {}),
        (Rainbow(update_period=3, target_period=10, categories=5, **Q), GRID, {}),
        (SAC(updates_per_step=4, actor_period=6, **ACTOR), AIM, OFF),
        (TD3(**ACTOR), AIM, OFF),
        (CrossQ(n_step=2, normalize_observations=True, reset_period=60, **CROSS), AIM, OFF),
        (DQN(snapshots=2, target_period=7, reset_period=45, **ENSEMBLE), GRID, {}),
        (TrulyPPO(rollout_steps=64, **PPO), AIM, OFF),
    ],
    ids=lambda value: type(value).__name__,
)
def test_chunks_change_no_result(in_chunks, agent, env, options):
    def train():
        given = {"steps": 157, "records": [5, 18, 100, 157]} | options
        return jax.vmap(lambda key: jb.train(agent, env, key, **given))(jax.random.split(KEY))

    chex.assert_trees_all_close(in_chunks(train), train(), rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_chunks_change_no_result_of_the_one_state_task(in_chunks):
    critics = OneState(widths=(4,)).runnable(EBQL(members=2), 0)

    def train():
        return critics.advance(critics.start(KEY), 7).parameters

    chex.assert_trees_all_close(in_chunks(train), train(), rtol=1e-4, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("period", [10, 40])
def test_the_target_is_copied_after_each_period(period):
    agent = DQN(target_period=period, **Q)
    copied, _ = jb.train(agent, GRID, KEY, steps=81, records=1)
    later, _ = jb.train(agent, GRID, KEY, steps=80 + period, records=[33])
    chex.assert_trees_all_close(later.agent.target, copied.agent.online.parameters, atol=1e-6)
    with pytest.raises(AssertionError):
        chex.assert_trees_all_close(later.agent.target, later.agent.online.parameters, atol=1e-4)


@pytest.mark.parametrize(("per_step", "period", "expected"), [(1, 2, 9), (4, 6, 12), (3, 3, 17)])
def test_the_actor_learns_once_in_its_period(per_step, period, expected):
    # Steps 13 to 29 learn. The period counts updates as if they had begun at step 0.
    agent = TD3(updates_per_step=per_step, actor_period=period, **ACTOR)
    state = jb.train(agent, AIM, KEY, steps=30, records=1, **OFF)[0].agent
    assert (state.critics.optimizer[0].count, state.actor.optimizer[0].count) == (
        17 * per_step,
        expected,
    )


def test_our_fold_in_is_jaxs():
    keys, steps = jax.random.split(KEY, 4), jnp.array([0, 1, 12_345, 2**31 - 1])
    ours, theirs = (jax.vmap(f)(keys, steps) for f in (randomness.fold_in, jax.random.fold_in))
    np.testing.assert_array_equal(*map(jax.random.key_data, (ours, theirs)))
