"""A trained policy at play, on environments and randomness that never touch learning."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_bias.agents.base import Agent, Decision
from jaxrl_bias.core.control import CHUNK, accumulate_back, repeat_while, select, strongly_typed
from jaxrl_bias.core.randomness import branch, fold_in
from jaxrl_bias.envs.base import Environment, Outcome

NEGLIGIBLE = 1e-4  # a return is whole once the next reward would weigh less than this
MAX_TAIL = 400 * CHUNK  # 20,000 steps, which reach NEGLIGIBLE for discounts up to 0.9995


class Position(NamedTuple):
    env: Any  # the environment's state
    observation: Array


class Pairs(NamedTuple):
    """The state-action pairs that a policy visited. Each field has a leading axis over them."""

    positions: Position | None  # None where a simulator cannot be copied
    actions: Array
    values: Array  # the acting value
    members: Array  # [pairs, members]: each member's own value
    returns: Array  # the discounted return that followed; NaN if it never became whole


class Player(NamedTuple):
    agent: Agent
    state: Any
    env: Environment

    def score(self, limit: int, key: Array) -> Array:
        """The raw return of one greedy episode of at most `limit` steps."""
        reset_key, key = jax.random.split(key)

        def step(carry: tuple[Array, Position, Array, Array]) -> tuple[Array, Any, Array, Array]:
            t, position, score, over = carry
            act_key, env_key = branch(fold_in(key, t), 2)
            action = self._decide(position, True, act_key).action
            position, outcome = self._move(position, action, env_key)
            score += jnp.where(over, 0, outcome.score)
            return t + 1, position, score, over | outcome.over | (t + 1 >= limit)

        first = jnp.int32(0), self._reset(reset_key), jnp.zeros(()), jnp.bool(False)
        _, last, score, _ = repeat_while(lambda carry: ~carry[3], step, first, self.env.is_pure)
        self.env.close(last.env)
        return score

    def visit(self, steps: int, parts: int, limit: int, key: Array) -> Pairs:
        """The first `steps` pairs of the critic's own policy, in as many episodes as that takes.

        Stopping at a termination would make the number of pairs depend on their returns. Short
        episodes would then weigh too much in a mean, however many seeds were averaged.

        An episode that reaches the time limit has to play on for its returns. So the next one
        begins in another environment, and these `parts` are played side by side and then joined.
        """
        pairs, is_scored = jax.vmap(lambda key: self._part(steps, limit, key))(
            jax.random.split(key, parts)
        )
        part, step = jnp.nonzero(is_scored, size=steps) if parts > 1 else (0, slice(None))
        pairs = jax.tree.map(lambda x: x[part, step], pairs)
        if pairs.positions is None:
            return pairs
        # Only the pairs that were kept, and many at a time.
        visited = pairs.positions.observation, pairs.actions
        values, members = jax.lax.map(lambda pair: self._values(*pair), visited, batch_size=CHUNK)
        return pairs._replace(values=values, members=members)

    def continuation(self, position: Position, action: Array, wanted: Array, key: Array) -> Array:
        """Another return of a visited pair, independent of the first. Zero unless `wanted`."""
        given = action if self.agent.values_actions else None
        return self._play_on(position, jnp.float32(wanted), given, key)[1]

    def _part(self, steps: int, limit: int, key: Array) -> tuple[Pairs, Array]:
        """The pairs of `steps` steps, and which come before an episode first reaches `limit`."""
        env = self.env
        reset_key, tail_key, key = jax.random.split(key, 3)

        def step(carry: tuple[Position, Array, Array], t: Array) -> tuple[Any, Any]:
            position, age, weight = carry  # of this step's reward, in the last scored pair's return
            act_key, env_key, restart_key = branch(fold_in(key, t), 3)
            action, bonus, _ = self._decide(position, False, act_key)
            after, outcome = self._move(position, action, env_key)
            copy = position if env.is_pure else None
            values: Any = (
                (None, None) if env.is_pure else self._values(position.observation, action)
            )
            pair = Pairs(copy, action, values[0], values[1], outcome.reward)
            is_scored, discount = age < limit, jnp.where(outcome.terminated, 0.0, env.discount)
            following = (
                Position(*env.restart(after.env, after.observation, outcome.over, restart_key)),
                jnp.where(outcome.over & is_scored, 0, age + 1),
                jnp.where(is_scored, 1.0, weight) * discount,
            )
            return following, (pair, is_scored, jnp.float32(bonus), discount)

        first = self._reset(reset_key), jnp.int32(0), jnp.ones(())
        (last, _, weight), rows = jax.lax.scan(step, first, jnp.arange(steps))
        pairs, is_scored, bonuses, discounts = rows
        last, tail = self._play_on(last, jnp.where(weight < NEGLIGIBLE, 0, weight), None, tail_key)
        env.close(last.env)
        tail *= discounts[-1] / jnp.maximum(weight, NEGLIGIBLE)
        # A pair's own action is given, so its bonus counts only for the pairs before it.
        rewards = pairs.returns + jnp.append(discounts[:-1] * bonuses[1:], tail)
        return pairs._replace(returns=accumulate_back(rewards, discounts)), is_scored

    def _play_on(
        self, position: Position, weight: Array, first_action: Array | None, key: Array
    ) -> tuple[Position, Array]:
        """`weight` times the return from here. The critic knows no time limit, so none applies."""

        def step(carry: tuple[Array, Position, Array, Array]) -> tuple[Array, Any, Array, Array]:
            t, position, weight, total = carry
            act_key, env_key = branch(fold_in(key, t), 2)
            action, bonus, _ = self._decide(position, False, act_key)
            if first_action is not None:
                action, bonus = select(t == 0, (first_action, 0.0), (action, bonus))
            position, outcome = self._move(position, action, env_key)
            total += jnp.where(weight > 0, weight * (bonus + outcome.reward), 0)
            weight *= self.env.discount
            weight = jnp.where(outcome.terminated | (weight < NEGLIGIBLE), 0, weight)
            return t + 1, position, weight, total

        _, last, weight, total = repeat_while(
            lambda carry: (carry[0] < MAX_TAIL) & (carry[2] > 0),
            step,
            (jnp.int32(0), position, jnp.float32(weight), jnp.zeros(())),
            self.env.is_pure,
        )
        return last, jnp.where(weight > 0, jnp.nan, total)

    def _reset(self, key: Array) -> Position:
        return strongly_typed(Position(*self.env.reset(key)))

    def _decide(self, position: Position, greedy: bool, key: Array) -> Decision:
        parameters = self.agent.parameters(self.state)
        return self.agent.policy(parameters, self.env, position.observation, greedy, key)

    def _move(self, position: Position, action: Array, key: Array) -> tuple[Position, Outcome]:
        state, outcome = self.env.receive(self.env.send(position.env, action, key))
        return Position(state, outcome.observation), outcome

    def _values(self, observation: Array, action: Array) -> tuple[Array, Array]:
        """The acting value of a pair, and each member's."""
        pair = self.state, self.env, observation, action
        if self.agent.rule.members == 1:
            value = self.agent.value(*pair)
            return value, value[None]
        z = self.agent.atoms(*pair)
        return self.agent.rule.act(z), z.mean(1)
