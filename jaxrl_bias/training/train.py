"""`jb.train`: one run, as a pure function."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxrl_bias.agents.base import Agent
from jaxrl_bias.core.control import strongly_typed
from jaxrl_bias.core.errors import require
from jaxrl_bias.core.validation import validated
from jaxrl_bias.envs.base import Environment
from jaxrl_bias.training import loop
from jaxrl_bias.training.loop import Run
from jaxrl_bias.training.records import Metrics, advance_and_measure
from jaxrl_bias.training.schedule import make_schedule
from jaxrl_bias.training.task import Evaluation, Metric, Task, make_task


def train(
    agent: Agent,
    env: Environment,
    key: Array,
    *,
    steps: int | None = None,
    episodes: int | None = None,
    records: int | Sequence[int] | None = None,
    state: Run | None = None,
    evaluation: Evaluation | None = None,
    metrics: Mapping[str, Metric] | None = None,
) -> tuple[Run, Metrics]:
    """Train one run, and return its state and each metric at each record.

    It is pure: `jit` it, and `vmap` it over keys and over float settings. With `state`, the run
    goes on for this many more steps or episodes, on the randomness of its first key, exactly as if
    it had never stopped. Deep runs that go on under one `vmap` must be equally old.
    """
    require(env.is_pure, "envpool's simulators are not pure functions: train on them with jb.run")
    evaluation = validated(evaluation or Evaluation())
    schedule = make_schedule(steps, episodes, records, evaluation)
    task = make_task(
        validated(agent), validated(env).prepare(), schedule.unit, evaluation, metrics or {}
    )
    count = len(schedule.times)
    ends = sorted({*schedule.times, schedule.length})
    legs = (
        np.diff(ends, prepend=0).astype(np.int32),
        np.arange(len(ends)) < count,
        np.array([*schedule.evaluated, False][: len(ends)]),
    )
    state, curves = _train(strongly_typed(task), key, state, legs)
    return state, {name: curve[:count] for name, curve in curves.items()}


def policy(agent: Agent, env: Environment, state: Run) -> Callable[..., Array]:
    """The greedy policy of a trained run: `act(observation)`, in the task's own action units."""
    prepared = validated(env).prepare()
    resolved = validated(agent).resolve(prepared)
    return greedy_policy(resolved, prepared, resolved.parameters(state.agent))


def greedy_policy(agent: Agent, env: Environment, parameters: Any) -> Callable[..., Array]:
    @jax.jit
    def act(parameters: Any, observation: Array, key: Array) -> Array:
        return env.native_action(agent.policy(parameters, env, observation, True, key).action)

    parameters = jax.device_put(parameters)
    return lambda observation, key=None: act(
        parameters, observation, jax.random.key(0) if key is None else key
    )


@jax.jit
def _train(task: Task, key: Array, run: Run | None, legs: Any) -> tuple[Run, Metrics]:
    run = loop.start(task, key) if run is None else run
    return jax.lax.scan(lambda run, leg: advance_and_measure(task, run, *leg), run, legs)
