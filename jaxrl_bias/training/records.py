"""A record: every metric of a run at one time."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_bias.agents.base import DeepAgent
from jaxrl_bias.core.control import select, when
from jaxrl_bias.core.errors import require
from jaxrl_bias.core.settings import Scalar
from jaxrl_bias.envs.finite import Solved
from jaxrl_bias.training import evaluation
from jaxrl_bias.training.exact import exact_metrics
from jaxrl_bias.training.loop import MEASURING, Run, current_agent
from jaxrl_bias.training.task import Task

Metrics = dict[str, Array]  # scalars, or vectors named `<metric>_by_<axis>`


@jax.jit
def record(task: Task, run: Run, recorded: Scalar, evaluated: Scalar) -> tuple[Run, Metrics]:
    """Measure a run. Unless `recorded`, its totals run on into the next record."""
    metrics = _measure(task, run, evaluated)
    overflowed = jnp.stack([jnp.isinf(x).any() for x in metrics.values()]).any()
    diverged = run.diverged | overflowed | ~task.agent.is_finite(run.agent)
    metrics |= _users_metrics(task, run, [*metrics, "diverged"])
    metrics = {name: jnp.where(diverged, jnp.nan, x) for name, x in metrics.items()}
    metrics["diverged"] = diverged.astype(jnp.float32)

    totals = run.returns, run.diagnostics, run.openings and run.openings.finished
    returns, diagnostics, finished = jax.tree.map(lambda x: jnp.where(recorded, 0, x), totals)
    return run._replace(
        diverged=select(recorded, diverged, run.diverged),
        returns=returns,
        diagnostics=diagnostics,
        openings=run.openings and run.openings._replace(finished=finished),
    ), metrics


def _measure(task: Task, run: Run, evaluated: Scalar) -> Metrics:
    agent, env = current_agent(task, run), task.env
    key = jax.random.fold_in(run.stream(MEASURING), run.steps)
    metrics = {"return": run.returns.value()}
    if isinstance(env, Solved):
        assert run.openings
        metrics["optimal_action"], by_start = run.openings.optimal_share()
        if env.shown_starts:
            metrics["optimal_action_by_start"] = by_start
        metrics |= exact_metrics(agent.rule, agent.table(run.agent, env), env, key)
    elif isinstance(agent, DeepAgent) and task.evaluation.episodes:
        metrics |= when(
            evaluated,
            lambda _: evaluation.evaluate(agent, run.agent, env, task.evaluation, key),
            dict.fromkeys(evaluation.METRICS, jnp.float32(jnp.nan)),
        )
    metrics |= {name: mean.value() for name, mean in run.diagnostics.items()}
    return metrics | {f"adapted_{name}": getattr(agent.rule, name) for name in agent.rule.adapts}


def _users_metrics(task: Task, run: Run, taken: list[str]) -> Metrics:
    metrics = {}
    for name, metric in task.metrics:
        value = jnp.asarray(metric(current_agent(task, run), task.env, run.agent), jnp.float32)
        require(name not in taken, f"the metric name {name!r} is taken")
        require(value.shape == (), f"metric {name!r} must return one number, not {value.shape}")
        metrics[name] = value
    return metrics
