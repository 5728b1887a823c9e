"""Tabular Q-learning with any rule, and SARSA."""

from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_bias.agents import exploration
from jaxrl_bias.agents.base import Agent, Decision, Transition
from jaxrl_bias.agents.blending import blend
from jaxrl_bias.agents.exploration import Exploration
from jaxrl_bias.core import randomness
from jaxrl_bias.core.control import batch_max, compensated_add, only_if, select
from jaxrl_bias.core.errors import require
from jaxrl_bias.core.settings import Fraction, NonNegative, Scalar
from jaxrl_bias.envs.base import Environment

_CACHED_ATOMS = 4_096  # of all runs' targets, that are blended within a core's first cache


class TabularState(NamedTuple):
    values: Array  # [states, actions, members, atoms]
    lost: Array  # likewise: what rounding has kept out of each value so far
    updates: Array  # [states, actions, members]
    acting: Array  # [states, actions]: `rule.act` of the values, kept so that acting reads one row
    visits: Array  # [states]
    planned: Array | None = None  # SARSA's next action, or -1
    member: Array | None = None  # the one that acts in this episode
    extra: Any = ()


class Tabular(Agent):
    """Tables of values, ε-greedy on the rule's acting value."""

    learning_rate: Fraction = 0.1
    learning_rate_power: NonNegative = 0.0
    epsilon: Fraction = 0.1
    epsilon_power: NonNegative = 0.0
    initial_value: float = 0.0
    initial_std: NonNegative = 0.0
    learners: Literal["one", "all"] = "one"
    exploration: Exploration = "epsilon"
    ucb_scale: float = 1.0

    def check(self) -> None:
        exploration.check(self.exploration, self.rule)
        self.rule.require_one_set("a table")

    def resolve(self, env: Environment) -> Self:
        require(
            env.spaces.observations == "index",
            "a tabular agent needs a finite MDP, or Discrete actions with observations that are "
            "Discrete or MultiDiscrete, or Tuples or Dicts of those",
        )
        return self

    def init(self, env: Environment, key: Array) -> TabularState:
        shape = (*env.spaces.shape, env.spaces.actions, self.rule.members)
        # Drawing a table's noise costs as much as hundreds of steps, and is seldom wanted.
        is_noisy = batch_max(jnp.asarray(self.initial_std) > 0)
        noise = only_if(is_noisy, lambda: jax.random.normal(key, shape), 0.0)
        values = (self.initial_value + self.initial_std * noise)[..., None].repeat(
            self.rule.atoms, -1
        )
        acting = jax.vmap(jax.vmap(self.rule.act))(values)
        return TabularState(
            values,
            jnp.zeros_like(values),
            jnp.zeros(shape, jnp.int32),
            acting,
            jnp.zeros(shape[0], jnp.int32),
            member=exploration.first_member(self.exploration, self.rule, randomness.child(key, 0)),
            extra=self.initial_extra(env, randomness.child(key, 1)),
        )

    def act(
        self, state: TabularState, env: Environment, observation: Array, step: Array, key: Array
    ) -> Decision:
        return Decision(self._behave(state, env, observation, 1, key))

    def explore(
        self, state: Any, env: Environment, observation: Array, z: Array, key: Array
    ) -> Array:
        """Scores [actions] that training is ε-greedy on, from `z` [members, actions, atoms]."""
        return exploration.scores(self.exploration, self.rule, z, state.member, self.ucb_scale, key)

    def observe(
        self,
        state: TabularState,
        env: Environment,
        transition: Transition,
        memo: Any,
        step: Array,
        key: Array,
    ) -> TabularState:
        return self._update(state, env, transition, env.legal(transition.next_observation), key)

    def atoms(
        self, state: TabularState, env: Environment, observation: Array, action: Array
    ) -> Array:
        return state.values[observation, action]

    def value(
        self, state: TabularState, env: Environment, observation: Array, action: Array
    ) -> Array:
        # From the row that acting has read. Another read of the values would make XLA copy them.
        return self._acting(state, observation)[action]

    def table(self, state: TabularState, env: Environment) -> Array:
        return state.values.swapaxes(1, 2)

    def cpu_runs(self) -> tuple[int, int]:
        if self.rule.atoms == 1:
            return 128, 256  # more tables would leave a core's share of the cache
        return 16, max(16, _CACHED_ATOMS // (self.rule.members * self.rule.atoms))

    def is_finite(self, state: TabularState) -> Array:
        return jnp.isfinite(state.acting).all()

    def parameters(self, state: TabularState) -> Array:
        return state.values

    def restored(self, parameters: Array) -> TabularState:
        return TabularState._make([parameters, *[None] * (len(TabularState._fields) - 1)])

    def policy(
        self, parameters: Array, env: Environment, observation: Array, greedy: Scalar, key: Array
    ) -> Decision:
        values = jax.vmap(self.rule.act)(parameters[observation])
        return Decision(randomness.greedy(values, env.legal(observation), key))

    def _behave(
        self,
        state: TabularState,
        env: Environment,
        observation: Array,
        unseen: Scalar,
        key: Array,
    ) -> Array:
        """An ε-greedy action, in a state that has had `unseen` visits not yet counted."""
        epsilon = _decayed(self.epsilon, state.visits[observation] + unseen, self.epsilon_power)
        if self.exploration == "epsilon" and not self.overrides("explore"):
            scores = self._acting(state, observation)
        else:
            z = state.values[observation].swapaxes(0, 1)
            scores = self.explore(state, env, observation, z, randomness.child(key, 2))
        return exploration.action(scores, env.legal(observation), epsilon, key)

    def _acting(self, state: TabularState, observation: Array) -> Array:
        # Since a cell was written, the rule may have adapted, or a hook changed its values.
        has_adapted = self.rule.overrides("observe") and self.rule.overrides("act")
        if has_adapted or self.overrides("after_step") or state.acting is None:
            return jax.vmap(self.rule.act)(state.values[observation])
        return state.acting[observation]

    def _update(
        self,
        state: TabularState,
        env: Environment,
        transition: Transition,
        legal: Array,
        key: Array,
    ) -> TabularState:
        """Learn from a transition, bootstrapping from the best of the `legal` next actions."""
        member_key, rule_key, episode_key = randomness.branch(key, 3)
        pair = transition.observation, transition.action

        def learnt(k: Array) -> tuple[Array, Array, Array]:
            following = self._target(state, transition.next_observation, legal, k, rule_key)
            following = jnp.where(transition.terminated, 0, following)
            count = state.updates[*pair, k] + jnp.int32(transition.active)
            rate = _decayed(self.learning_rate, count, self.learning_rate_power)
            own, lost = state.values[*pair, k], state.lost[*pair, k]
            # The target r + γz is taken relative to the value, so that it is not rounded to the
            # precision of a large one. Its rounding would be a bias, and grow by 1 / (1 − γ).
            target = (following - own[0]) + (transition.reward - env.discount_gap() * following)
            masses = self.rule.masses(len(target))
            change = blend(own - own[0], target, masses, rate, self.rule.has_sorted_target())
            return *select(
                transition.active, compensated_add(own, lost, change), (own, lost)
            ), count

        cell: tuple[Array, ...]
        if self.learners == "all" or self.rule.members == 1:
            cell, (atoms, lost, count) = pair, jax.vmap(learnt)(jnp.arange(self.rule.members))
        else:
            k = randomness.integer(member_key, self.rule.members)
            cell, (atoms, lost, count) = (*pair, k), learnt(k)
        # Else each of the three writes would read all three tables, and XLA would copy them.
        atoms, lost, count = jax.lax.optimization_barrier((atoms, lost, count))
        values = state.values.at[cell].set(atoms)
        # Counts are set from what was read, not added to: XLA copies a table unless each write
        # depends on the reads before it.
        visits = state.visits[transition.observation] + jnp.int32(transition.active)
        acting = select(transition.active, self.rule.act(values[pair]), state.acting[pair])
        return state._replace(
            values=values,
            lost=state.lost.at[cell].set(lost),
            updates=state.updates.at[cell].set(count),
            acting=state.acting.at[pair].set(acting),
            visits=state.visits.at[transition.observation].set(visits),
            member=exploration.next_member(state.member, self.rule, transition, episode_key),
        )

    def _target(
        self, state: TabularState, following: Array, legal: Array, k: Array, key: Array
    ) -> Array:
        rule = self.rule
        if rule.overrides("target"):
            row = state.values[following].swapaxes(0, 1)
            return rule.target(row, row, legal, k, key)
        # `Rule.target`, reading from the table only the cells that it needs.
        if rule.overrides("select"):
            scores = jax.vmap(rule.select, (0, None))(state.values[following], k)
        else:
            scores = self._acting(state, following)
        return rule.evaluate(state.values[following, randomness.greedy(scores, legal, key)], k, key)


class Sarsa(Tabular):
    """The tabular agent on-policy: it bootstraps from the action that it will take next."""

    def check(self) -> None:
        super().check()
        self.rule.require_one_action("SARSA")

    def init(self, env: Environment, key: Array) -> TabularState:
        return super().init(env, key)._replace(planned=jnp.int32(-1))

    def act(
        self, state: TabularState, env: Environment, observation: Array, step: Array, key: Array
    ) -> Decision:
        assert state.planned is not None
        fresh = self._behave(state, env, observation, 1, key)
        return Decision(jnp.where(state.planned < 0, fresh, state.planned))

    def observe(
        self,
        state: TabularState,
        env: Environment,
        transition: Transition,
        memo: Any,
        step: Array,
        key: Array,
    ) -> TabularState:
        plan_key, key = randomness.branch(key, 2)
        following = transition.next_observation
        action = self._behave(
            state, env, following, 1 + (following == transition.observation), plan_key
        )
        state = self._update(state, env, transition, jnp.arange(env.spaces.actions) == action, key)
        planned = jnp.where(transition.over, -1, action)
        return state._replace(planned=select(transition.active, planned, state.planned))

    def interrupt(self, state: TabularState, env: Environment, step: Array) -> TabularState:
        return state._replace(planned=jnp.int32(-1))


def _decayed(rate: Scalar, count: Array, power: Scalar) -> Array:
    """rate / count^power. XLA vectorises exp and log on a CPU, but not pow."""
    return rate * jnp.exp(-power * jnp.log(count))
