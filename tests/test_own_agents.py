"""An agent of the user's own, on public names only, and the contract that it must keep."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from test_deep import PROBE, SMALL_DQN, trained

import jaxrl_bias as jb
from jaxrl_bias.agents import AGENTS, DQN, Tabular


class Bookkeeper(DQN):
    """Stores each step's number, and pays it nothing. It counts its steps and updates."""

    def initial_extra(self, env, key):
        return {"steps": 0, "updates": 0, "latest": 0}

    def after_step(self, state, env, transition, key):
        return state._replace(extra=state.extra | {"steps": state.extra["steps"] + 1})

    def replay_fields(self, state, env, transition, key):
        return {"step": state.extra["steps"], "bonus": 1 - transition.reward}

    def before_update(self, state, env, batch, key):
        return batch._replace(reward=batch.reward + batch.extras["bonus"])

    def after_update(self, state, env, batch, key):
        latest = jnp.maximum(state.extra["latest"], batch.extras["step"].max())
        return state._replace(
            extra=state.extra | {"updates": state.extra["updates"] + 1, "latest": latest}
        )


def test_the_hooks_keep_state_and_fields_and_change_what_is_learnt():
    agent = Bookkeeper(updates_per_step=2, **SMALL_DQN)
    state, _ = trained(agent, PROBE, 900)
    assert (state.agent.extra["steps"], state.agent.extra["updates"]) == (900, 1_700)
    assert 880 < state.agent.extra["latest"] < 899
    # Every step now pays 1.
    values = jb.policy(agent, PROBE, state).values([0, 1])
    np.testing.assert_allclose(values, [[1, 2], [2, np.nan]], atol=0.05)
    jb.testing.check_agent(agent)


@pytest.mark.slow
@pytest.mark.parametrize("name", AGENTS)
def test_the_built_in_agents_keep_the_contract(name):
    small = {"actor_widths": (4,), "critic_widths": (4,), "batch_size": 4, "widths": (4,)}
    jb.testing.check_agent(
        AGENTS[name](**{k: v for k, v in small.items() if hasattr(AGENTS[name], k)})
    )


class Careless(Tabular):
    def observe(self, state, env, transition, memo, step, key):
        state = super().observe(state, env, transition, memo, step, key)
        return state._replace(visits=state.visits + 1)


class Drifting(Tabular):
    def initial_extra(self, env, key):
        return 0

    def after_step(self, state, env, transition, key):
        return state._replace(extra=state.extra + transition.reward)


class Lawless(Tabular):
    def policy(self, parameters, env, observation, greedy, key):
        return jb.agents.Decision(jnp.int32(5))


@pytest.mark.parametrize(
    ("agent", "duty"),
    [
        (Careless(), "not `active`"),
        (Drifting(), r"state.extra, not int32\[\] and then float32"),
        (Lawless(), "only legal actions"),
        (Tabular(learning_rate=0.0), "change its parameters"),
    ],
)
def test_a_broken_agent_is_told_what_it_breaks(agent, duty):
    with pytest.raises(AssertionError, match=duty):
        jb.testing.check_agent(agent)


def visits(agent, env, state):
    return state.visits


@pytest.mark.slow
def test_a_users_metric_may_be_a_vector(tmp_path):
    source = jb.Experiment(
        episodes=10, records=2, seeds=3, env="chain", agents={"QL": {}, "DQL": {}},
        metrics={"visits_by_state": visits, "sum_by_hand": lambda *given: visits(*given).sum()},
    )  # fmt: skip
    dataset = jb.run(source, out=tmp_path)
    assert dataset["visits_by_state_mean"].values[0, :, 0].tolist() == [5, 10]
    assert "visits_by_state[1]" in (tmp_path / "summary.csv").read_text(encoding="utf-8")
    assert len(jb.plot(dataset.isel(config=0), "visits_by_state").axes[0].lines) >= 2
    assert jb.compare(dataset.sel(seed=[0, 1]), metric="sum_by_hand").scores["seeds"].tolist() == [
        2,
        2,
    ]


def test_a_table_acts_on_the_values_that_a_hook_leaves():
    class Contrary(Tabular):
        def initial_extra(self, env, key):
            return key, jnp.nan

        def after_step(self, state, env, transition, key):
            return state._replace(values=state.values.at[0, 0].set(9))

    _, metrics = jb.train(Contrary(epsilon=0.0), PROBE, jax.random.key(0), steps=20, records=2)
    assert metrics["optimal_action"][1] == 0
    jb.testing.check_agent(Contrary())


def test_training_names_a_hook_that_is_wrong_or_would_not_be_called():
    class Unheard(Tabular):
        def after_update(self, state, env, batch, key):
            return state

    for agent, message in ((Unheard(), "no hook after_update"), (Drifting(), "after_step must")):
        with pytest.raises(jb.UserError, match=message):
            trained(agent, PROBE, 1)
