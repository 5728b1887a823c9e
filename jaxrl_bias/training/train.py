"""`jb.train`: one run, as a pure function."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxrl_bias.agents.base import Agent
from jaxrl_bias.core.control import reproducible, strongly_typed
from jaxrl_bias.core.errors import located, require
from jaxrl_bias.core.settings import field_hints
from jaxrl_bias.core.validation import match_keys, validated
from jaxrl_bias.envs.base import Environment
from jaxrl_bias.training.evaluation import Evaluation
from jaxrl_bias.training.loop import Run
from jaxrl_bias.training.runnable import Metrics
from jaxrl_bias.training.schedule import make_schedule
from jaxrl_bias.training.task import Metric, Task, make_task


@reproducible()
def train(
    agent: Agent,
    env: Environment,
    key: Array,
    *,
    steps: int | None = None,
    episodes: int | None = None,
    records: int | Sequence[int] | None = None,
    state: Run | None = None,
    evaluation: Evaluation | Mapping[str, Any] | None = None,
    metrics: Mapping[str, Metric] | None = None,
) -> tuple[Run, Metrics]:
    """Train one run, and return its state and each metric at each record.

    It is pure: `jit` it, and `vmap` it over keys and over float settings. With `state`, the run
    goes on for this many more steps or episodes, on the randomness of its first key, exactly as if
    it had never stopped. Deep runs that go on under one `vmap` must be equally old.
    """
    require(isinstance(agent, Agent), "agent: expected one such as jb.agents.Tabular()")
    require(isinstance(env, Environment), "env: expected one such as jb.envs.make('chain')")
    require(not isinstance(key, int), "key: expected one such as jax.random.key(0)")
    require(env.is_pure, "simulators on the host are not pure functions: train with jb.run")
    evaluation = checked_evaluation(evaluation or {})
    schedule = make_schedule(steps, episodes, records, evaluation.every)
    agent, env = validated(agent), validated(env).prepare()
    task = make_task(agent, env, schedule, evaluation, metrics or {})
    count = len(schedule.times)
    ends = sorted({*schedule.times, schedule.length})
    segments = (
        np.diff(ends, prepend=0).astype(np.int32),
        np.arange(len(ends)) < count,
        np.array([*schedule.evaluated, False][: len(ends)]),
    )
    state, curves = _train(strongly_typed(task), key, state, segments)
    return state, {name: curve[:count] for name, curve in curves.items()}


def checked_evaluation(given: Any) -> Evaluation:
    with located("evaluation"):
        if isinstance(given, Mapping):
            given = Evaluation(**match_keys(given, field_hints(Evaluation)))
        require(isinstance(given, Evaluation), f"expected a dict or a jb.Evaluation, got {given!r}")
        return validated(given)


@jax.jit
def _train(task: Task, key: Array, run: Run | None, segments: Any) -> tuple[Run, Metrics]:
    def to_next_record(run: Run, segment: Any) -> tuple[Run, Metrics]:
        amount, recorded, evaluated = segment
        return task.measure(task.advance(run, amount), recorded, evaluated)

    return jax.lax.scan(to_next_record, task.start(key) if run is None else run, segments)
