import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from jaxrl_bias.agents import DQN
from jaxrl_bias.agents.base import Transition
from jaxrl_bias.agents.priorities import Priorities
from jaxrl_bias.agents.replay import Replay
from jaxrl_bias.core.tracing import bytes_of
from jaxrl_bias.envs.base import Environment, Spaces

KEY = jax.random.key(0)
LIMIT = 4


class Screens(Environment):
    spaces = Spaces("frames", (3, 1, 1), 2)


REPLAY = Replay(Screens.spaces, capacity=10, truncation_gap=LIMIT, n_step=2)
add, batch = jax.jit(REPLAY.add), jax.jit(REPLAY.batch)


def history(events):
    """Transitions whose frames count up. An event is "." (go on), "x" (end) or "l" (lost life)."""
    stack, age, frame, transitions = [1] * 3, 0, 1, []
    for step, event in enumerate(events):
        frame += 1
        following, over = [*stack[1:], frame], event == "x" or age + 1 == LIMIT
        seen, next_seen = (np.array(x, np.uint8).reshape(3, 1, 1) for x in (stack, following))
        transitions.append(
            Transition(seen, step, 10.0 + step, next_seen, event != ".", over, age, True)
        )
        frame += over
        stack, age = ([frame] * 3, 0) if over else (following, age + 1)
    return transitions


def filled(transitions):
    rows = REPLAY.init()
    for step, transition in enumerate(transitions):
        rows = add(rows, transition, step)
    return rows


def test_stacks_and_two_step_returns_by_hand():
    # Frames 1 2 3 | 4 5 6 7 8 | 9 10: the first episode terminates and the second is cut short.
    got = batch(filled(history(".x......")), jnp.array([0, 1, 2, 4, 5]), 0.5)
    assert got.observation.squeeze().tolist() == [
        [1, 1, 1],
        [1, 1, 2],
        [4, 4, 4],
        [4, 5, 6],
        [5, 6, 7],
    ]
    assert got.reward.tolist() == [10 + 5.5, 11, 12 + 6.5, 14 + 7.5, 15]
    assert got.discount.tolist() == [0, 0, 0.25, 0.25, 0.5]
    assert got.next_observation.squeeze()[2:].tolist() == [[4, 5, 6], [6, 7, 8], [6, 7, 8]]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.text(".....xl", min_size=3, max_size=45))
def test_every_sample_is_a_real_transition_before_and_after_wrapping(events):
    transitions = history(events)
    steps = REPLAY.draw(len(events), 200, KEY)
    first = 0 if len(events) <= 10 else len(events) - 8  # two older frames make its stack
    assert set(steps.tolist()) == set(range(first, len(events) - 2))
    got = jax.device_get(batch(filled(transitions), steps, 0.5))
    for i, step in enumerate(steps.tolist()):
        start = transitions[step]
        taken = [start] if start.terminated or start.over else [start, transitions[step + 1]]
        assert (got.observation[i] == start.observation).all()
        assert got.action[i] == step
        assert got.reward[i] == sum(0.5**n * t.reward for n, t in enumerate(taken))
        assert got.discount[i] == (0 if taken[-1].terminated else 0.5 ** len(taken))
        assert taken[-1].terminated or (got.next_observation[i] == taken[-1].next_observation).all()


def test_nothing_is_learnt_across_a_lost_simulator():
    rows = REPLAY.interrupt(filled(history("...")), 3)
    assert batch(rows, jnp.arange(3), 0.5).weight.tolist() == [1, 0, 0]


def test_grids_come_back_from_their_bits():
    replay = Replay(Spaces("grid", (3, 3, 5), 2), capacity=4, truncation_gap=1)
    first, last = np.random.default_rng(0).random((2, 3, 3, 5)) < 0.5
    rows = replay.add(
        replay.init(), Transition(first, 1, 0.0, last, False, True, 0, True), jnp.int32(0)
    )
    got = replay.batch(rows, jnp.array([0]), 1.0)
    assert (got.observation[0] == first).all() and (got.next_observation[0] == last).all()


def test_each_frame_is_stored_once():
    atari = Replay(Spaces("frames", (4, 84, 84), 6), 10**6, 27_000)
    minatar = Replay(Spaces("grid", (10, 10, 4), 6), 10**5, 2**31 - 1)
    assert bytes_of(jax.eval_shape(atari.init)) < 7.1e9
    assert bytes_of(jax.eval_shape(minatar.init)) < 6.1e6


@pytest.mark.parametrize("capacity", [5, 3_000])
def test_priorities_set_frequencies_and_weights(capacity):
    rows = jnp.array([0, 2, capacity - 1])
    tree = (
        Priorities.empty(capacity)
        .set(rows, jnp.array([9.0, 9.0, 4.0]))
        .set(rows[:2], jnp.array([1.0, 3.0]))
    )
    drawn, weights = tree.draw(8_000, 0.5, KEY)
    values, first, counts = np.unique(drawn, return_index=True, return_counts=True)
    assert values.tolist() == rows.tolist()
    assert stats.chisquare(counts, [1_000, 3_000, 4_000]).pvalue > 0.001
    np.testing.assert_allclose(weights[first], [1, 3**-0.5, 0.5], rtol=1e-6)
    assert tree.largest == 9


def test_only_rows_that_can_be_sampled_have_a_priority():
    class Flat(DQN):
        def network(self, env):
            return type("Nothing", (), {"init": lambda key: {}})

    env = Screens(time_limit=LIMIT)
    agent = Flat(prioritized=True, n_step=2, replay_capacity=10).resolve(env)
    state, observe = agent.init(env, KEY), jax.jit(agent.observe)
    for step, transition in enumerate(history("." * 25)):
        state = observe(state, env, transition, (), step, KEY)
        allowed = {s % 10 for s in range(*map(int, REPLAY.span(jnp.int32(step + 1))))}
        positive = set(np.flatnonzero(state.priorities.levels[0]).tolist())
        assert positive <= allowed and len(allowed - positive) <= 2
