"""An agent in an environment, as something that the engine can run."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_bias.agents import hooks
from jaxrl_bias.agents.base import Agent, Transition
from jaxrl_bias.core.control import only_if
from jaxrl_bias.core.errors import require
from jaxrl_bias.core.settings import Scalar, field_hints
from jaxrl_bias.core.tracing import bytes_of
from jaxrl_bias.envs.base import Environment
from jaxrl_bias.envs.finite import Solved
from jaxrl_bias.rules.shapes import check_shapes
from jaxrl_bias.training import loop, records, regret
from jaxrl_bias.training.evaluation import Evaluation, evaluate, evaluated_metrics
from jaxrl_bias.training.exact import acting_values, exact_metrics
from jaxrl_bias.training.loop import Run
from jaxrl_bias.training.runnable import Footprint, Metrics, Runnable
from jaxrl_bias.training.schedule import Schedule, Unit
from jaxrl_bias.training.tally import FirstActions

Metric = Callable[[Agent, Environment, Any], Array]  # (agent, env, the agent's state) -> a number

MAX_STORED_PAIRS = 2_048  # of an MDP whose learnt values are stored
_SIZES = ("replay_capacity", "batch_size")


class Task(Runnable):
    """An agent whose errors are measured against sampled returns."""

    agent: Agent  # resolved
    env: Environment  # prepared
    unit: Unit = "step"
    evaluation: Evaluation = Evaluation()
    metrics: tuple[tuple[str, Any], ...] = ()  # the user's own, by name

    def start(self, key: Array) -> Run:
        return loop.start(self, key)

    def advance(self, state: Run, amount: Scalar) -> Run:
        return loop.advance(self, state, amount)

    def measure(self, state: Run, recorded: Scalar, evaluated: Scalar) -> tuple[Run, Metrics]:
        return records.record(self, state, recorded, evaluated)

    def metric_shapes(self, state: Run) -> Metrics:
        """Rollouts take seconds to trace, and each of their metrics is known to be one number."""
        number: Any = jax.ShapeDtypeStruct((), jnp.float32)
        unevaluated = self.replace(evaluation=Evaluation(episodes=0))
        shapes = Runnable.metric_shapes(unevaluated, state)
        for name in self.evaluated_metrics():
            require(name not in shapes, f"the metric name {name!r} is taken")
        return shapes | dict.fromkeys(self.evaluated_metrics(), number)

    def errors(self, agent: Agent, state: Any, evaluated: Scalar, key: Array) -> Metrics:
        """The metrics against the truth, of `agent` as it has adapted and its own `state`."""
        if not self.evaluation.episodes:
            return {}
        rollouts = functools.partial(evaluate, agent, state, self.env, self.evaluation, key)
        return only_if(evaluated, rollouts, jnp.nan)

    def has_diverged(self, state: Run) -> Array:
        return ~self.agent.is_finite(state.agent)

    def first_actions(self) -> FirstActions | None:
        """An empty count of episodes' first actions, if it is known which are optimal."""
        return None

    def count_first_action(self, counts: Any, transition: Transition) -> Any:
        return counts

    def footprint(self, state: Run) -> Footprint:
        _, parts = self.evaluation.rollout(self.env)
        simulators = 1 + self.evaluation.episodes * (1 + parts)
        sizes = [name for name in _SIZES if name in field_hints(type(self.agent))]
        return Footprint(
            update=self.agent.update_bytes(state.agent, self.env),
            cpu_runs=self.agent.cpu_runs(),
            size_settings=", ".join([*sizes, "members", "atoms"]),
            measuring=self._measuring_bytes(state),
            compiling=(6 if self.agent.learns_in_updates else 1) * 10**8,
            host=simulators * self.env.host_bytes(),
        )

    def _measuring_bytes(self, state: Run) -> int:
        """An evaluation keeps the environment's state at every pair, to play on from."""
        pairs = self.evaluation.episodes * math.prod(self.evaluation.rollout(self.env))
        return 2 * pairs * bytes_of(state.episode) * self.env.is_pure

    @property
    def is_pure(self) -> bool:
        return self.env.is_pure

    def simulator_version(self) -> str | None:
        return self.env.simulator_version()

    def reopen(self, state: Run) -> Run:
        return loop.reopen(self, state)

    def trimmed(self, state: Run, length: int) -> Run:
        return state._replace(agent=self.agent.trimmed(state.agent, self.env, length))

    def totals(self, state: Run) -> Any:
        return records.totals(state)

    def evaluated_metrics(self) -> tuple[str, ...]:
        return evaluated_metrics(self.agent) if self.evaluation.episodes else ()

    def keep_records(
        self, state: Run, metrics: Metrics, totals: Any, recorded: Array, evaluated: Array
    ) -> tuple[Run, Metrics, Any]:
        return records.keep_records(self, state, metrics, totals, recorded, evaluated)

    def first_update(self) -> int:
        return self.agent.update_schedule().first

    def skip(self, state: Run, amount: int) -> Run:
        return state._replace(steps=state.steps + amount)

    def parameters(self, state: Run) -> Any:
        return self.agent.parameters(state.agent)


class FiniteTask(Task):
    """An agent whose errors are measured against a finite MDP's exact Q*."""

    env: Solved

    metric_shapes = Runnable.metric_shapes

    def errors(self, agent: Agent, state: Any, evaluated: Scalar, key: Array) -> Metrics:
        table = agent.table(state, self.env)
        metrics = exact_metrics(agent.rule, table, self.env, key)
        lost = functools.partial(regret.regret, acting_values(agent.rule, table), self.env)
        is_costly = regret.is_costly(self.env)
        return metrics | {"regret": only_if(evaluated, lost, jnp.nan) if is_costly else lost()}

    def has_diverged(self, state: Run) -> Array:
        # A task with traced settings and no Q* cannot raise an error, so its runs count as lost.
        return super().has_diverged(state) | jnp.isnan(self.env.truth.v[0])

    def evaluated_metrics(self) -> tuple[str, ...]:
        return ("regret",) if regret.is_costly(self.env) else ()

    def first_actions(self) -> FirstActions:
        return FirstActions.empty(len(self.env.shown_starts))

    def count_first_action(self, counts: FirstActions, transition: Transition) -> FirstActions:
        state = transition.observation
        start = sum(jnp.int32(state >= start) for start in self.env.shown_starts[1:])
        kind = 2 * start + self.env.truth.optimal[state, transition.action]
        return counts.add(kind, (transition.age == 0) & transition.active, transition.over)

    def _measuring_bytes(self, state: Run) -> int:
        return regret.working_bytes(self.env)

    def data(self) -> Any:
        return self.agent, self.env.tables  # not Q*, whose last digit may differ between machines

    def truth(self) -> dict[str, np.ndarray]:
        start, v = np.asarray(self.env.tables.start, np.float64), np.asarray(self.env.truth.v)
        truth = {"v_star": start @ v, "several_starts": np.float64(np.count_nonzero(start) > 1)}
        if self._is_small():
            truth["q_star"] = np.where(self.env.scored_pairs(), self.env.truth.q, np.nan)
        return truth

    def q_values(self, state: Run) -> Array | None:
        if not self._is_small():
            return None
        agent = loop.current_agent(self, state)
        values = acting_values(agent.rule, agent.table(state.agent, self.env))
        return jnp.where(self.env.scored_pairs() & ~state.diverged, values, jnp.nan)

    def _is_small(self) -> bool:
        return self.env.tables.legal.size <= MAX_STORED_PAIRS


def make_task(
    agent: Agent,
    env: Environment,
    schedule: Schedule,
    evaluation: Evaluation,
    metrics: Mapping[str, Metric],
) -> Task:
    """Fit a validated agent to a prepared environment."""
    require(
        schedule.unit == "step" or not agent.learns_in_updates,
        f"episodes are for the tabular agents; give {type(agent).__name__} a number of steps",
    )
    check_shapes(agent.rule)
    hooks.require_called(agent)
    kind: type[Task] = FiniteTask if isinstance(env, Solved) else Task
    return kind(
        agent=agent.resolve(env),
        env=env,
        unit=schedule.unit,
        evaluation=evaluation,
        metrics=tuple(metrics.items()),
    )
