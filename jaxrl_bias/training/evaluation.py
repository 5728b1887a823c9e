"""Metrics against the policy's own return, from rollouts that never touch training."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_bias.agents.base import DeepAgent
from jaxrl_bias.core.control import batch_max, select, strongly_typed
from jaxrl_bias.envs.base import Environment
from jaxrl_bias.training.task import Evaluation

METRICS = ("eval_return", "value", "bias", "normalized_bias", "rmse")
NEGLIGIBLE = 1e-4  # the weight of the tail at which a return counts as whole
MAX_TAIL = 20_000  # steps; reaches NEGLIGIBLE for discounts up to 0.9995


class Rollout(NamedTuple):
    score: Array
    values: Array  # [pairs]: the agent's Q of each of the first pairs
    returns: Array  # [pairs]: the discounted return that has followed it so far
    weights: Array  # [pairs]: the weight of the next reward in that return
    pairs: Array
    done: Array


def evaluate(
    agent: DeepAgent, state: Any, env: Environment, evaluation: Evaluation, key: Array
) -> dict[str, Array]:
    """Greedy episodes give the return; as many of the critic's own policy give the bias."""
    count = evaluation.episodes
    greedy = jnp.arange(2 * count) < count
    rollouts = jax.vmap(lambda *lane: _roll_out(agent, state, env, evaluation, *lane))(
        greedy, jax.random.split(key, 2 * count)
    )
    scored = jax.tree.map(lambda x: x[count:], rollouts)
    taken = jnp.arange(scored.values.shape[1]) < scored.pairs[:, None]
    whole = taken & (scored.weights < NEGLIGIBLE)
    error = scored.values - scored.returns
    bias = error.mean(where=whole)
    size = jnp.abs(scored.returns.mean(where=whole))
    return {
        "eval_return": rollouts.score[:count].mean(),
        "value": scored.values.mean(where=whole),
        "bias": bias,
        "normalized_bias": jnp.where(size > 0, bias / size, jnp.nan),
        "rmse": jnp.sqrt(jnp.square(error).mean(where=whole)),
    }


def _roll_out(
    agent: DeepAgent,
    state: Any,
    env: Environment,
    evaluation: Evaluation,
    greedy: Array,
    key: Array,
) -> Rollout:
    """One episode. Unless `greedy`, it rolls on past the time limit until its returns are whole."""
    limit = min(env.time_limit, evaluation.max_steps)
    pairs = min(limit, evaluation.pairs)
    reset_key, key = jax.random.split(key)

    def step(carry: tuple[Array, Any, Array, Rollout]) -> tuple[Array, Any, Array, Rollout]:
        t, env_state, observation, so_far = carry
        act_key, env_key, restart_key = jax.random.split(jax.random.fold_in(key, t), 3)
        decision = agent.policy(agent.parameters(state), env, observation, greedy, act_key)
        value = jax.lax.cond(
            t < pairs,
            lambda: agent.value(state, env, observation, decision.action),
            lambda: jnp.zeros(()),
        )
        env_state, outcome = env.receive(env.send(env_state, decision.action, env_key))
        is_new = jnp.arange(pairs) == t
        # A pair's own action is given, so its bonus counts only for the pairs before it.
        returns = so_far.returns + so_far.weights * decision.bonus
        weights = jnp.where(is_new, 1.0, so_far.weights)
        returns += weights * outcome.reward
        weights *= jnp.where(outcome.terminated, 0.0, env.discount)
        is_whole = (t + 1 >= pairs) & ((weights.max() < NEGLIGIBLE) | (t >= pairs + MAX_TAIL))
        following = Rollout(
            score=so_far.score + outcome.score,
            values=jnp.where(is_new, value, so_far.values),
            returns=returns,
            weights=weights,
            pairs=jnp.minimum(t + 1, pairs),
            done=outcome.over | jnp.where(greedy, t + 1 >= limit, is_whole),
        )
        # A finished rollout idles through new episodes until the rest of the batch is done.
        env_state, observation = env.restart(
            env_state, outcome.observation, outcome.over, restart_key
        )
        return t + 1, env_state, observation, select(so_far.done, so_far, following)

    blank = jnp.zeros(pairs)
    empty = Rollout(jnp.zeros(()), blank, blank, blank, jnp.int32(0), jnp.bool(False))
    first = (jnp.int32(0), *strongly_typed(env.reset(reset_key)), empty)
    _, env_state, _, rollout = jax.lax.while_loop(lambda c: batch_max(~c[3].done), step, first)
    env.close(env_state)
    return rollout
