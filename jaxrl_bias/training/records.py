"""A record: every metric of a run at one time."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxrl_bias.agents.base import DeepAgent
from jaxrl_bias.core.control import only_if, select
from jaxrl_bias.core.errors import require
from jaxrl_bias.core.settings import Scalar
from jaxrl_bias.envs.finite import Solved
from jaxrl_bias.training.evaluation import evaluate
from jaxrl_bias.training.exact import acting_values, exact_metrics
from jaxrl_bias.training.loop import MEASURING, Run, current_agent
from jaxrl_bias.training.regret import is_costly, regret
from jaxrl_bias.training.task import Task

Metrics = dict[str, Array]  # scalars, or vectors named `<metric>_by_<axis>`


@jax.jit
def record(task: Task, run: Run, recorded: Scalar, evaluated: Scalar) -> tuple[Run, Metrics]:
    """Measure a run. Unless `recorded`, its totals run on into the next record."""
    metrics = _measure(task, run, evaluated)
    overflowed = functools.reduce(jnp.logical_or, (jnp.isinf(x).any() for x in metrics.values()))
    diverged = run.diverged | overflowed | ~task.agent.is_finite(run.agent)
    if isinstance(task.env, Solved):  # a traced task that has no Q* could not raise an error
        diverged |= jnp.isnan(task.env.truth.v[0])
    if task.metrics:
        taken = [*metrics, "diverged"]
        metrics |= only_if(recorded, lambda: _users_metrics(task, run, taken), jnp.nan)
    metrics = _missing_if(diverged, metrics | {"diverged": diverged.astype(jnp.float32)})

    totals = run.returns, run.diagnostics, run.openings and run.openings.finished
    returns, diagnostics, finished = jax.tree.map(lambda x: jnp.where(recorded, 0, x), totals)
    return run._replace(
        diverged=select(recorded, diverged, run.diverged),
        returns=returns,
        held=select(recorded, run.episode_metrics(), run.held),
        diagnostics=diagnostics,
        openings=run.openings and run.openings._replace(finished=finished),
    ), metrics


def in_order(metrics: Mapping[str, Any]) -> list[str]:
    """The names in the order of a packed record: the scalars first."""
    return sorted(metrics, key=lambda name: (metrics[name].ndim, name))


def _missing_if(diverged: Array, metrics: Metrics) -> Metrics:
    """Masked as one vector in its packed order, which compiles much faster than one by one."""
    names = in_order(metrics)
    figures, unravel = ravel_pytree([metrics[name] for name in names])
    is_missing = diverged & (jnp.arange(len(figures)) != names.index("diverged"))
    return dict(zip(names, unravel(jnp.where(is_missing, jnp.nan, figures)), strict=True))


def _measure(task: Task, run: Run, evaluated: Scalar) -> Metrics:
    agent, env = current_agent(task, run), task.env
    key = jax.random.fold_in(run.stream(MEASURING), run.steps)
    metrics = run.episode_metrics()
    if isinstance(env, Solved):
        table = agent.table(run.agent, env)
        metrics |= exact_metrics(agent.rule, table, env, key)
        lost = functools.partial(regret, acting_values(agent.rule, table), env)
        metrics["regret"] = only_if(evaluated, lost, jnp.nan) if is_costly(env) else lost()
    elif isinstance(agent, DeepAgent) and task.evaluation.episodes:
        metrics |= only_if(
            evaluated, lambda: evaluate(agent, run.agent, env, task.evaluation, key), jnp.nan
        )
    metrics |= {name: mean.value() for name, mean in run.diagnostics.items()}
    adapted = {f"adapted_{name}": getattr(agent.rule, name) for name in agent.rule.adapts}
    return metrics | jax.tree.map(jnp.float32, adapted)


def _users_metrics(task: Task, run: Run, taken: list[str]) -> Metrics:
    metrics = {}
    for name, metric in task.metrics:
        value = jnp.asarray(metric(current_agent(task, run), task.env, run.agent), jnp.float32)
        require(name not in taken, f"the metric name {name!r} is taken")
        require(value.shape == (), f"metric {name!r} must return one number, not {value.shape}")
        metrics[name] = value
    return metrics
