"""A deep agent's metrics against its policy's own value Q^π, estimated from sampled returns.

docs/results.md defines them, and says how precise they are.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_bias.agents.base import Agent
from jaxrl_bias.core.control import batch_max
from jaxrl_bias.core.integers import ceil_div
from jaxrl_bias.core.settings import Count, Settings, Whole
from jaxrl_bias.envs.base import Environment
from jaxrl_bias.training.correlation import member_correlation
from jaxrl_bias.training.rollouts import MOST_CUTS, Pairs, Player

# Continuations that are played side by side. A small network is a third cheaper for each with many,
# but a deterministic task needs only one round, and a game's is dear.
_ROUND, _ROUND_OF_GRIDS = 64, 16
_PRECISION = 0.1  # the relative standard error of a squared error at which they stop


class Evaluation(Settings):
    """Separate rollouts that score a deep agent where no exact Q* is known."""

    episodes: Whole = 2  # greedy ones, and rollouts for the bias; 0 turns evaluation off
    every: Count | None = None  # in records; by default, what makes about 20 evaluations
    max_steps: Count = 27_000  # ends an episode that the time limit has not
    pairs: Count = 1_000  # that each rollout scores
    continuations: Whole = 1_024  # the most second returns that are played for `rmse`

    def limit(self, env: Environment) -> int:
        return min(env.time_limit, self.max_steps)

    def rollout(self, env: Environment) -> tuple[int, int]:
        """The steps that a rollout scores, and the most parts that time limits can cut it into."""
        steps = min(self.pairs, MOST_CUTS * self.limit(env))
        return steps, ceil_div(steps, self.limit(env))


def evaluated_metrics(agent: Agent) -> tuple[str, ...]:
    """The names of what `evaluate` gives."""
    names = "eval_return", "value", "bias", "normalized_bias", "return_rmse", "rmse"
    return (*names, "member_correlation") if agent.rule.members > 1 else names


def evaluate(
    agent: Agent, state: Any, env: Environment, evaluation: Evaluation, key: Array
) -> dict[str, Array]:
    """Greedy episodes give the return, and rollouts of the critic's own policy all the rest."""
    player, keys = Player(agent, state, env), jax.random.split(key, 3)
    scores = greedy_returns(player, evaluation, keys[0])
    return {"eval_return": scores.mean()} | errors(player, evaluation, keys[1], keys[2])


def greedy_returns(player: Player, evaluation: Evaluation, key: Array) -> Array:
    score = functools.partial(player.score, evaluation.limit(player.env))
    return jax.vmap(score)(jax.random.split(key, evaluation.episodes))


def errors(
    player: Player, evaluation: Evaluation, key: Array, noise_key: Array
) -> dict[str, Array]:
    env = player.env
    visit = functools.partial(player.visit, *evaluation.rollout(env), evaluation.limit(env))
    visited = jax.vmap(visit)(jax.random.split(key, evaluation.episodes))
    pairs, counted = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), visited)

    error, size = pairs.values - pairs.returns, jnp.abs(pairs.returns).mean(where=counted)
    bias, squared = error.mean(where=counted), jnp.square(error).mean(where=counted)
    in_square, in_variance = _noise(player, pairs, counted, evaluation.continuations, noise_key)
    metrics = {
        "value": pairs.values.mean(where=counted),
        "bias": bias,
        "normalized_bias": jnp.where(size > 0, bias / size, jnp.nan),
        "return_rmse": jnp.sqrt(squared),
        "rmse": jnp.sqrt(jnp.clip(squared - in_square, 0, squared)),
    }
    if player.agent.rule.members > 1:
        of_members = pairs.members.T - pairs.returns
        metrics["member_correlation"] = member_correlation(of_members, counted, in_variance)
    return metrics


def _noise(player: Player, pairs: Pairs, counted: Array | None, most: int, key: Array) -> Array:
    """[2]: what the noise of the returns G₁ adds to the mean square of Q − G₁, and to its variance.

    With a second, independent return G₂, E[(Q − G₁)(Q − G₂)] = (Q − Q^π)². So the noise adds
    E[(Q − G₁)(G₂ − G₁)], which is exactly zero in a deterministic task. A G₂ for every pair would
    cost more than training does. Pairs are drawn for one instead, in rounds, until what is left of
    the error is known well enough or `most` have been played.
    """
    if pairs.positions is None or not most:
        return jnp.full(2, jnp.nan)
    error = pairs.values - pairs.returns
    centred = error - error.mean(where=counted)
    # Two figures are estimated side by side: `rmse` needs the first, and members the second.
    factors = jnp.stack([error, centred])
    least_variance = (pairs.members.T - pairs.returns).var(1, where=counted).min()
    with_noise = jnp.stack([jnp.square(error).mean(where=counted), least_variance])
    is_needed = jnp.array([True, player.agent.rule.members > 1])
    # Outlying errors are drawn more often and weigh less, so that no rare large reward is missed.
    weights = jnp.square(centred) + jnp.square(centred).mean(where=counted) + 1e-30
    weights = weights if counted is None else jnp.where(counted, weights, 0)
    weights /= weights.mean(where=counted)
    size = min(most, _ROUND_OF_GRIDS if player.env.spaces.observations == "grid" else _ROUND)

    def is_unsure(count: Array, sums: Array) -> Array:
        mean, square = sums / count
        is_rough = jnp.sqrt(jnp.abs(square - mean**2) / count) > _PRECISION * (with_noise - mean)
        return (count < most) & (is_rough & is_needed).any()

    def play_round(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, sums, wanted = carry  # sums of the terms, and of their squares
        draw_key, play_key = jax.random.split(jax.random.fold_in(key, count))
        drawn = jax.random.choice(draw_key, len(error), (size,), p=weights / weights.sum())
        positions, actions = jax.tree.map(lambda x: x[drawn], (pairs.positions, pairs.actions))
        second = jax.vmap(player.continuation, (0, 0, None, 0))(
            positions, actions, wanted, jax.random.split(play_key, size)
        )
        terms = factors[:, drawn] * (second - pairs.returns[drawn]) / weights[drawn]
        sums += jnp.where(wanted, jnp.stack([terms, jnp.square(terms)]).sum(2), 0)
        count += size * wanted
        return count, sums, wanted & is_unsure(count, sums)

    first = jnp.int32(0), jnp.zeros((2, 2)), jnp.isfinite(with_noise[0])
    count, sums, _ = jax.lax.while_loop(lambda carry: batch_max(carry[2]), play_round, first)
    return sums[0] / count
