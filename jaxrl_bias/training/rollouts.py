"""A trained policy at play, on environments and randomness that never touch learning."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_bias.agents.base import Agent, Decision
from jaxrl_bias.core.control import (
    CHUNK,
    accumulate_back,
    batch_max,
    repeat_while,
    select,
    strongly_typed,
    when,
)
from jaxrl_bias.core.randomness import branch, fold_in
from jaxrl_bias.core.settings import MAX_COUNT, Scalar
from jaxrl_bias.envs.base import Environment, Outcome

NEGLIGIBLE = 1e-4  # a return is whole once the next reward would weigh less than this
MAX_TAIL = 400 * CHUNK  # 20,000 steps, which reach NEGLIGIBLE for discounts up to 0.9995
MOST_CUTS = 16  # truncated episodes that a rollout scores; each has a tail to play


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


class Walk(NamedTuple):
    """Where a rollout stands."""

    position: Position
    age: Array  # of the episode. From the time limit on, steps are played only for earlier returns
    weight: Array  # of the next reward, in the return of the last pair that was scored

    def is_live(self, limit: int) -> Array:
        return (self.age < limit) | (self.weight >= NEGLIGIBLE)


class Row(NamedTuple):
    """One step of a rollout. All zeros stand for a step that no return needs."""

    pair: Pairs  # with the reward in the place of the return
    is_scored: Array
    bonus: Array
    discount: Array
    cut_at: Array  # the episode's length, if the task truncates it here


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
            position, outcome = self._move(position, action, env_key, ~over)
            score += jnp.where(over, 0, outcome.score)
            return t + 1, position, score, over | outcome.over | (t + 1 >= limit)

        first = jnp.int32(0), self._reset(reset_key), jnp.zeros(()), jnp.bool(False)
        _, last, score, _ = repeat_while(lambda carry: ~carry[3], step, first, self.env.is_pure)
        self.env.close(last.env)
        return score

    def visit(self, steps: int, parts: int, limit: int, key: Array) -> tuple[Pairs, Array | None]:
        """The first `steps` pairs of the critic's own policy, in as many episodes as that takes.

        Stopping at a termination would make the number of pairs depend on their returns. Short
        episodes would then weigh too much in a mean, however many seeds were averaged.

        An episode that reaches the time limit has to play on for its returns. So the next one
        begins in another environment, and these `parts` are played side by side and then joined.
        A task that truncates its own episodes may need more parts, and has fewer pairs that count.
        """

        def joined(key: Array, is_wanted: Scalar) -> tuple[Pairs, Array, Array]:
            play = jax.vmap(lambda key: self._part(steps, limit, key, is_wanted))
            pairs, is_scored, cut_at = play(jax.random.split(key, parts))
            part, step = jnp.nonzero(is_scored, size=steps) if parts > 1 else (0, slice(None))
            return jax.tree.map(lambda x: x[part, step], pairs), is_scored.sum(), cut_at.min()

        if self.env.may_truncate:
            pairs, counted = _in_rounds(joined, steps, key)
        else:
            pairs, counted = joined(key, True)[0], None
        if pairs.positions is None:
            return pairs, counted
        # Only the pairs that were kept, and many at a time.
        visited = pairs.positions.observation, pairs.actions
        values, members = jax.lax.map(lambda pair: self._values(*pair), visited, batch_size=CHUNK)
        return pairs._replace(values=values, members=members), counted

    def continuation(self, position: Position, action: Array, wanted: Array, key: Array) -> Array:
        """Another return of a visited pair, independent of the first. Zero unless `wanted`."""
        given = action if self.agent.values_actions else None
        return self._play_on(position, jnp.float32(wanted), given, key)[1]

    def _part(
        self, steps: int, limit: int, key: Array, is_wanted: Scalar
    ) -> tuple[Pairs, Array, Array]:
        """The pairs of `steps` steps; which come before the first truncation; and the length of the
        episode that the task itself truncated, if it did."""
        env = self.env
        reset_key, tail_key, key = jax.random.split(key, 3)

        def step(walk: Walk, t: Array) -> tuple[Walk, Row]:
            position, age, weight = walk
            is_scored, is_live = age < limit, walk.is_live(limit)
            act_key, env_key, restart_key = branch(fold_in(key, t), 3)
            action, bonus, _ = self._decide(position, False, act_key)
            after, outcome = self._move(position, action, env_key, is_live)
            values: Any = (
                (None, None) if env.is_pure else self._values(position.observation, action)
            )
            discount = jnp.where(outcome.terminated, 0.0, env.discount)
            live = outcome.reward, bonus, discount
            reward, bonus, discount = (jnp.where(is_live, x, 0) for x in live)
            ends = is_scored & outcome.over & outcome.terminated
            is_cut = is_scored & outcome.over & ~outcome.terminated
            following = Walk(
                Position(*env.restart(after.env, after.observation, ends, restart_key)),
                jnp.where(ends, 0, jnp.where(is_cut, limit, jnp.minimum(age, limit - 1) + 1)),
                jnp.where(is_scored, 1.0, weight) * discount,
            )
            pair = Pairs(position if env.is_pure else None, action, values[0], values[1], reward)
            row = Row(pair, is_scored, jnp.float32(bonus), discount, jnp.where(is_cut, age + 1, 0))
            return following, row

        first = Walk(self._reset(reset_key), jnp.where(is_wanted, 0, limit), jnp.zeros(()))
        walking = step if env.is_pure else _unless_all_done(step, first, limit)
        (last, _, weight), rows = jax.lax.scan(walking, first, jnp.arange(steps))
        last, tail = self._play_on(last, jnp.where(weight < NEGLIGIBLE, 0, weight), None, tail_key)
        env.close(last.env)
        tail *= rows.discount[-1] / jnp.maximum(weight, NEGLIGIBLE)
        # A pair's own action is given, so its bonus counts only for the pairs before it.
        rewards = rows.pair.returns + jnp.append(rows.discount[:-1] * rows.bonus[1:], tail)
        pairs = rows.pair._replace(returns=accumulate_back(rewards, rows.discount))
        return pairs, rows.is_scored, rows.cut_at.min(where=rows.cut_at > 0, initial=MAX_COUNT)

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
            position, outcome = self._move(position, action, env_key, weight > 0)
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

    def _move(
        self, position: Position, action: Array, key: Array, is_used: Array
    ) -> tuple[Position, Outcome]:
        env = self.env
        state, outcome = env.receive(env.send(env.awake(position.env, is_used), action, key))
        return Position(state, outcome.observation), outcome

    def _values(self, observation: Array, action: Array) -> tuple[Array, Array]:
        """The acting value of a pair, and each member's."""
        pair = self.state, self.env, observation, action
        if self.agent.rule.members == 1:
            value = self.agent.value(*pair)
            return value, value[None]
        z = self.agent.atoms(*pair)
        return self.agent.rule.act(z), z.mean(1)


def _unless_all_done(step: Callable[[Walk, Array], Any], first: Walk, limit: int) -> Any:
    """`step`, without calling the host once no rollout of the batch needs another."""
    step = jax.jit(step)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, first, jnp.int32(0))[1])
    return lambda walk, t: when(
        batch_max(walk.is_live(limit)), lambda x: step(x[0], t), (walk, blank)
    )


def _in_rounds(play: Callable[..., Any], steps: int, key: Array) -> tuple[Pairs, Array]:
    """Join the pairs of rounds of `play` until there are enough, and say which of them count.

    Enough are as many as a time limit of the length of the first truncated episode would give.
    """
    play, index = jax.jit(play), jnp.arange(steps)

    def another(carry: tuple[Array, Pairs, Array, Array]) -> tuple[Array, Pairs, Array, Array]:
        number, pairs, count, enough = carry
        new, found, cut_at = play(jax.random.fold_in(key, number), count < enough)
        joined = jax.vmap(select)(
            index < count, pairs, jax.tree.map(lambda x: x[index - count], new)
        )
        at_first = jnp.minimum(steps, MOST_CUTS * jnp.minimum(cut_at, steps))
        return number + 1, joined, count + found, jnp.where(number == 0, at_first, enough)

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(play, key, jnp.bool(True))[0])
    first = jnp.int32(0), blank, jnp.int32(0), jnp.int32(steps)
    _, pairs, _, enough = repeat_while(lambda c: c[2] < c[3], another, first, in_chunks=False)
    return pairs, index < enough
