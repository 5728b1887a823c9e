"""The one training loop, for every agent and environment. It is written for a single run."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_bias.agents.base import Agent, Transition
from jaxrl_bias.core.control import batch_max, select, strongly_typed
from jaxrl_bias.core.randomness import branch
from jaxrl_bias.core.settings import Scalar
from jaxrl_bias.training.calibration import Calibration
from jaxrl_bias.training.tally import FirstActions, Mean

if TYPE_CHECKING:
    from jaxrl_bias.training.task import Task

# Independent streams of a seed's randomness. Each is indexed by the run's own step count.
INITIALISING, TRAINING, MEASURING, RESTARTING = range(4)


class Episode(NamedTuple):
    env: Any  # the environment's state
    observation: Array
    age: Array  # steps so far
    score: Array  # raw return so far


class Run(NamedTuple):
    """The whole state of a run."""

    agent: Any
    episode: Episode
    seed: Array  # the data of the run's key
    steps: Array
    episodes: Array
    diverged: Array
    returns: Mean
    first_actions: FirstActions | None
    held: dict[str, Array]  # the last record's `episode_metrics`
    diagnostics: dict[str, Mean]
    calibration: Calibration | None

    def stream(self, purpose: int) -> Array:
        return _stream(self.seed, purpose)

    def episode_metrics(self) -> dict[str, Array]:
        """Of the episodes that have ended since the last record; if none has, as they were then.

        Were they missing instead, a mean over seeds would cover only the runs with short episodes.
        """
        fresh = {
            "return": self.returns.value(),
            **(self.first_actions.shares() if self.first_actions else {}),
        }
        return {n: jnp.where(jnp.isnan(x), self.held.get(n, x), x) for n, x in fresh.items()}


def start(task: Task, key: Array) -> Run:
    agent, env = task.agent, task.env
    seed = jax.random.key_data(key)[-2:]
    agent_key, env_key = jax.random.split(_stream(seed, INITIALISING))
    state = strongly_typed(agent.init(env, agent_key))
    zero = jnp.int32(0)
    diagnostics = {}
    if agent.learns_in_updates:
        _, diagnostics = jax.eval_shape(agent.learn, state, env, zero, zero, agent_key)
    run = Run(
        agent=state,
        episode=_first_episode(task, env_key),
        seed=seed,
        steps=zero,
        episodes=zero,
        diverged=jnp.bool(False),
        returns=Mean.empty(),
        first_actions=task.first_actions(),
        held={},
        diagnostics={name: Mean.empty(value.shape) for name, value in diagnostics.items()},
        calibration=Calibration.start(agent.rule) if agent.rule.overrides("observe") else None,
    )
    return run._replace(held=run.episode_metrics())


def advance(task: Task, run: Run, amount: Scalar) -> Run:
    """Train for `amount` more steps or episodes, a number that the whole batch shares."""
    key = run.stream(TRAINING)
    if task.unit == "episode":
        stop = run.episodes + amount
        return jax.lax.while_loop(
            lambda run: batch_max(run.episodes < stop),
            lambda run: _step(task, run, run.steps, key, run.episodes < stop),
            run,
        )
    if not task.agent.learns_in_updates:
        return jax.lax.fori_loop(0, amount, lambda _, run: _step(task, run, run.steps, key), run)
    # One clock for the batch keeps warm-up, update periods and replay positions unbatched.
    now = batch_max(run.steps)
    return jax.lax.fori_loop(now, now + amount, lambda step, run: _step(task, run, step, key), run)


def reopen(task: Task, run: Run) -> Run:
    """Go on with a restored run whose simulator is lost, from a new episode."""
    return run._replace(
        agent=task.agent.interrupt(run.agent, task.env, batch_max(run.steps)),
        episode=_first_episode(task, jax.random.fold_in(run.stream(RESTARTING), run.steps)),
        calibration=run.calibration and run.calibration.forget_episode(),
    )


def current_agent(task: Task, run: Run) -> Agent:
    """The task's agent, with its rule as it has adapted."""
    return task.agent.replace(rule=run.calibration.rule) if run.calibration else task.agent


def _stream(seed: Array, purpose: int) -> Array:
    return jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), purpose)


def _first_episode(task: Task, key: Array) -> Episode:
    return strongly_typed(Episode(*task.env.reset(key), age=jnp.int32(0), score=jnp.zeros(())))


def _step(task: Task, run: Run, step: Array, stream: Array, active: Array | bool = True) -> Run:
    """Act, send, learn, receive, observe. A run that is not `active` changes nothing."""
    agent, env, episode = current_agent(task, run), task.env, run.episode
    keys = branch(jax.random.fold_in(stream, step), 6)
    act_key, env_key, learn_key, noise_key, observe_key, reset_key = keys

    decision = agent.act(run.agent, env, episode.observation, step, act_key)
    pending = env.send(episode.env, decision.action, env_key)
    if agent.learns_in_updates:
        pending, run, step = _learn_meanwhile(agent, task, run, pending, step, learn_key)
    env_state, outcome = env.receive(pending)

    over = (outcome.over | (episode.age + 1 >= env.time_limit)) & active
    transition = Transition(
        observation=episode.observation,
        action=decision.action,
        reward=env.learning_reward(outcome, noise_key),
        next_observation=outcome.observation,
        terminated=outcome.terminated,
        over=over,
        age=episode.age,
        active=active,
    )
    if run.calibration:
        value = agent.value(run.agent, env, episode.observation, decision.action)
        seen = run.calibration.add(value, decision.bonus, transition, env.discount)
        run = run._replace(calibration=select(active, seen.adapt(step + 1), run.calibration))

    score = episode.score + outcome.score
    following = Episode(
        *env.restart(env_state, outcome.observation, over, reset_key),
        age=jnp.where(over, 0, episode.age + 1),
        score=jnp.where(over, 0, score),
    )
    return run._replace(
        agent=agent.observe(run.agent, env, transition, decision.memo, step, observe_key),
        episode=following if active is True else select(active, following, episode),
        steps=run.steps + jnp.int32(active),
        episodes=run.episodes + over,
        returns=run.returns.add(score, over),
        first_actions=task.count_first_action(run.first_actions, transition),
    )


def _learn_meanwhile(
    agent: Agent, task: Task, run: Run, pending: Any, step: Array, key: Array
) -> tuple[Any, Run, Array]:
    """Make this step's updates. `pending` and `step` come back unchanged, but only after them.

    XLA orders work by data alone. Were the next write to replay not made to wait for these reads,
    it would copy the whole buffer; and a host simulator would not step while the device trains.
    """

    def update(carry: tuple[Array, Any, dict[str, Mean]]) -> tuple[Array, Any, dict[str, Mean]]:
        index, state, means = carry
        state, seen = agent.learn(state, task.env, step, index, jax.random.fold_in(key, index))
        return (
            index + 1,
            state,
            {name: means[name].add(x, ~jnp.isnan(x)) for name, x in seen.items()},
        )

    on_host = not task.env.is_pure  # then `pending` is a handle of non-negative integers
    count = agent.updates(step) + (batch_max(jnp.minimum(pending.min(), 0)) if on_host else 0)
    first = jnp.int32(0), run.agent, run.diagnostics
    done, state, diagnostics = jax.lax.while_loop(lambda carry: carry[0] < count, update, first)
    zero = done - count
    run = run._replace(agent=state, diagnostics=diagnostics)
    return pending + zero if on_host else pending, run, step + zero
