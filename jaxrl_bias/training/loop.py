"""The one training loop, for every agent and environment. It is written for a single run."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_bias.agents import hooks
from jaxrl_bias.agents.base import Agent, Periodic, Transition, Update
from jaxrl_bias.core.control import (
    CHUNK,
    Turn,
    batch_max,
    lowered_for_cpu,
    repeat,
    repeat_in_chunks,
    repeat_while,
    select,
    strongly_typed,
)
from jaxrl_bias.core.integers import ceil_div
from jaxrl_bias.core.randomness import branch, fold_in
from jaxrl_bias.core.settings import Scalar
from jaxrl_bias.training.calibration import Calibration
from jaxrl_bias.training.tally import FirstActions, Mean

if TYPE_CHECKING:
    from jaxrl_bias.training.task import Task

# Independent streams of a seed's randomness. Each is indexed by the run's own step count.
INITIALISING, TRAINING, MEASURING, RESTARTING = range(4)

_SHORTEST_CHUNK = 32  # steps; a change that is due more often is made inside the chunk
_LONGEST_CYCLE = 1_024  # steps; a longer one is not worth filling up, and the host waits for it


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
        _, diagnostics = Agent.traced_learn.eval_shape(agent, state, env, Update.blank())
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
    if task.agent.learns_in_updates:
        # One clock for the batch keeps warm-up, update periods and replay positions unbatched.
        now = batch_max(run.steps)
        return _advance_in_cycles(task, run, now, now + amount, key)
    if task.unit == "step":
        return repeat_in_chunks(
            amount, lambda _, active, run: _step(task, run, run.steps, key, active), run
        )
    stop = run.episodes + amount
    return repeat_while(
        lambda run: run.episodes < stop,
        lambda run: _step(task, run, run.steps, key, run.episodes < stop),
        run,
    )


def reopen(task: Task, run: Run) -> Run:
    """Go on with a restored run whose simulator is lost, from a new episode."""
    return run._replace(
        agent=task.agent.interrupt(run.agent, task.env, batch_max(run.steps)),
        episode=_first_episode(task, fold_in(run.stream(RESTARTING), run.steps)),
        calibration=run.calibration and run.calibration.forget_episode(),
    )


def current_agent(task: Task, run: Run) -> Agent:
    """The task's agent, with its rule as it has adapted."""
    return task.agent.replace(rule=run.calibration.rule) if run.calibration else task.agent


def _stream(seed: Array, purpose: int) -> Array:
    return fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), purpose)


def _first_episode(task: Task, key: Array) -> Episode:
    return strongly_typed(Episode(*task.env.reset(key), age=jnp.int32(0), score=jnp.zeros(())))


def _advance_in_cycles(task: Task, run: Run, now: Array, stop: Array, key: Array) -> Run:
    """Chunks of cycles. A chunk ends where a periodic change is due, so no step has to ask."""
    period, changes = task.agent.update_schedule().period, _changes(task, are_rare=True)
    steps = CHUNK
    if changes:  # equal chunks that fill the time between two changes, which may cut a cycle
        gap = min(change.period for change in changes)
        steps = ceil_div(gap, max(gap // CHUNK, 1)) + period - 1
    cycles = ceil_div(steps, period) if _is_counted(task) else None

    def chunk(carry: tuple[Array, Run]) -> tuple[Array, Run]:
        now, run = carry
        size = stop - now
        for change in changes:
            size = jnp.minimum(size, -now % change.period + 1)
        if cycles:
            size = jnp.where(
                lowered_for_cpu(), size, jnp.minimum(size, cycles * period - now % period)
            )

        def cycle(number: Array, active: Scalar, run: Run) -> Run:
            first = now - now % period + number * period
            return _cycle(task, run, first, now, now + size, key, active)

        run = repeat((now % period + size - 1) // period + 1, cycle, run, cycles)
        return now + size, _change_if_due(run, changes, now + size - 1, key, True)

    return jax.lax.while_loop(lambda carry: carry[0] < stop, chunk, (now, run))[1]


def _cycle(
    task: Task, run: Run, first: Array, start: Array, stop: Array, key: Array, active: Scalar
) -> Run:
    """The step `first`, which learns, and those up to the next that does: all within start:stop."""
    period, changes = task.agent.update_schedule().period, _changes(task, are_rare=False)

    def steps_from(step: Array, learns: bool) -> Turn[Run]:
        def take(offset: Array, active: Scalar, run: Run) -> Run:
            # An inactive step still reads and rewrites its row of replay, which has to exist.
            now = jnp.clip(step + offset, start, stop - 1)
            run = _step(task, run, now, key, active, learns)
            return _change_if_due(run, changes, now, key, active)

        return take

    if period == 1:
        return steps_from(first, True)(jnp.int32(0), active, run)
    is_counted, second = _is_counted(task), jnp.maximum(first + 1, start)
    is_due = jnp.int32((start <= first) & (first < stop))
    run = repeat(is_due, steps_from(first, True), run, 1 if is_counted else None)
    others = jnp.minimum(period, stop - first) - (second - first)
    if task.env.is_pure and not is_counted:
        return repeat_in_chunks(others, steps_from(second, False), run)
    return repeat(others, steps_from(second, False), run, period - 1 if is_counted else None)


def _is_counted(task: Task) -> bool:
    """Whether an accelerator always takes whole cycles. A simulator's step cannot be masked."""
    return task.env.is_pure and task.agent.update_schedule().period <= _LONGEST_CYCLE


def _changes(task: Task, are_rare: bool) -> list[Periodic]:
    changes = task.agent.periodic(task.env)
    return [change for change in changes if (change.period >= _SHORTEST_CHUNK) == are_rare]


def _change_if_due(
    run: Run, changes: list[Periodic], step: Array, stream: Array, active: Scalar
) -> Run:
    state, key = run.agent, _step_keys(stream, step)[-1]
    for period, change in changes:
        state = select((step % period == 0) & (step > 0) & active, change(state, key), state)
    return run._replace(agent=state)


def _step_keys(stream: Array, step: Array) -> list[Array]:
    return branch(fold_in(stream, step), 8)


def _step(
    task: Task, run: Run, step: Array, stream: Array, active: Scalar, learns: bool = False
) -> Run:
    """Act, send, learn, receive, observe. A run that is not `active` changes nothing."""
    agent, env, episode = current_agent(task, run), task.env, run.episode
    keys = _step_keys(stream, step)
    act_key, env_key, learn_key, noise_key, observe_key, reset_key, hook_key, _ = keys

    decision = agent.act(run.agent, env, episode.observation, step, act_key)
    pending = env.send(env.awake(episode.env, active), decision.action, env_key)
    if learns:
        update = Update(step, jnp.int32(0), learn_key, active)
        pending, run, step = _learn_meanwhile(agent, task, run, pending, update)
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
    state = agent.observe(run.agent, env, transition, decision.memo, step, observe_key)
    return run._replace(
        agent=hooks.applied(
            "after_step", state, agent.after_step(state, env, transition, hook_key), active
        ),
        episode=select(active, following, episode),
        steps=run.steps + jnp.int32(active),
        episodes=run.episodes + over,
        returns=run.returns.add(score, over),
        first_actions=task.count_first_action(run.first_actions, transition),
    )


def _learn_meanwhile(
    agent: Agent, task: Task, run: Run, pending: Any, update: Update
) -> tuple[Any, Run, Array]:
    """Make this step's updates. `pending` and the step come back unchanged, but only after them.

    XLA orders work by data alone. Were the next write to replay not made to wait for these reads,
    it would copy the whole buffer; and a host simulator would not step while the device trains.
    """

    def learn(number: Array, active: Scalar, carry: Any) -> tuple[Array, Any, dict[str, Mean]]:
        done, state, means = carry
        state, seen = agent.learn(state, task.env, update._replace(number=number, active=active))
        means = {name: means[name].add(x, active & ~jnp.isnan(x)) for name, x in seen.items()}
        return done + jnp.int32(active), state, means

    schedule, on_host = agent.update_schedule(), not task.env.is_pure
    count = jnp.where(update.active & (update.step >= schedule.first), schedule.calls, 0)
    if on_host:  # `pending` is a handle of non-negative integers
        count += batch_max(jnp.minimum(pending.min(), 0))
    first = jnp.int32(0), run.agent, run.diagnostics
    done, state, diagnostics = repeat(count, learn, first, None if on_host else schedule.calls)
    done, state = jax.lax.optimization_barrier((done, state))
    zero = done - count
    run = run._replace(agent=state, diagnostics=diagnostics)
    return pending + zero if on_host else pending, run, update.step + zero
