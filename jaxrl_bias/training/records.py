"""A record: every metric of a run at one time."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxrl_bias.core.control import only_if, select
from jaxrl_bias.core.errors import require
from jaxrl_bias.core.settings import Scalar
from jaxrl_bias.training.loop import MEASURING, Run, current_agent
from jaxrl_bias.training.runnable import Metrics, in_order

if TYPE_CHECKING:
    from jaxrl_bias.training.task import Task


@jax.jit
def record(task: Task, run: Run, recorded: Scalar, evaluated: Scalar) -> tuple[Run, Metrics]:
    """Measure a run. Unless `recorded`, its totals run on into the next record."""
    metrics = _measure(task, run, evaluated)
    overflowed = functools.reduce(jnp.logical_or, (jnp.isinf(x).any() for x in metrics.values()))
    diverged = run.diverged | overflowed | task.has_diverged(run)
    if task.metrics:
        taken = [*metrics, "diverged"]
        metrics |= only_if(recorded, lambda: _users_metrics(task, run, taken), jnp.nan)
    metrics = _missing_if(diverged, metrics | {"diverged": diverged.astype(jnp.float32)})

    totals = run.returns, run.diagnostics, run.first_actions and run.first_actions.finished
    returns, diagnostics, finished = jax.tree.map(lambda x: jnp.where(recorded, 0, x), totals)
    return run._replace(
        diverged=select(recorded, diverged, run.diverged),
        returns=returns,
        held=select(recorded, run.episode_metrics(), run.held),
        diagnostics=diagnostics,
        first_actions=run.first_actions and run.first_actions._replace(finished=finished),
    ), metrics


def _missing_if(diverged: Array, metrics: Metrics) -> Metrics:
    """Masked as one vector in its packed order, which compiles much faster than one by one."""
    names = in_order(metrics)
    figures, unravel = ravel_pytree([metrics[name] for name in names])
    is_missing = diverged & (jnp.arange(len(figures)) != names.index("diverged"))
    return dict(zip(names, unravel(jnp.where(is_missing, jnp.nan, figures)), strict=True))


def _measure(task: Task, run: Run, evaluated: Scalar) -> Metrics:
    agent = current_agent(task, run)
    key = jax.random.fold_in(run.stream(MEASURING), run.steps)
    metrics = run.episode_metrics() | task.errors(agent, run.agent, evaluated, key)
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
