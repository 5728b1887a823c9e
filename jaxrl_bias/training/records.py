"""A record: every metric of a run at one time."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxrl_bias.core.control import only_if, select
from jaxrl_bias.core.errors import require
from jaxrl_bias.core.randomness import fold_in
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
    run = run._replace(diverged=select(recorded, diverged, run.diverged))
    return _closed(run, recorded), metrics


def totals(run: Run) -> Any:
    """What a run has added up since its last record."""
    return run.returns, run.diagnostics, run.first_actions and run.first_actions.finished


def keep_records(
    task: Task, run: Run, metrics: Metrics, added: Any, recorded: Array, evaluated: Array
) -> tuple[Run, Metrics, Any]:
    """Go through a finished run's records again, and keep only the `recorded` ones.

    The totals of a record that is left out go into the next, as if it had never been taken.
    """

    def again(run: Run, earlier: Any) -> tuple[Run, Any]:
        metrics, added, recorded, evaluated = earlier
        run = _with_totals(run, jax.tree.map(jnp.add, totals(run), added))
        costly = metrics.keys() & task.evaluated_metrics()
        metrics |= {name: jnp.where(evaluated, metrics[name], jnp.nan) for name in costly}
        metrics = _missing_if(metrics["diverged"] > 0, metrics | _averages(run))
        return _closed(run, recorded), (metrics, totals(run))

    unrecorded = _closed(run, True)._replace(held=jax.tree.map(lambda x: x * jnp.nan, run.held))
    earlier = metrics, added, recorded, evaluated
    replayed, (metrics, added) = jax.lax.scan(again, unrecorded._replace(agent=None), earlier)
    since_the_last = jax.tree.map(jnp.add, totals(replayed), totals(run))
    return _with_totals(run._replace(held=replayed.held), since_the_last), metrics, added


def _with_totals(run: Run, totals: Any) -> Run:
    returns, diagnostics, finished = totals
    first_actions = run.first_actions and run.first_actions._replace(finished=finished)
    return run._replace(returns=returns, diagnostics=diagnostics, first_actions=first_actions)


def _closed(run: Run, recorded: Scalar) -> Run:
    """If `recorded`, with its totals begun again."""
    held = select(recorded, run.episode_metrics(), run.held)
    emptied = jax.tree.map(lambda x: jnp.where(recorded, 0, x), totals(run))
    return _with_totals(run._replace(held=held), emptied)


def _averages(run: Run) -> Metrics:
    return run.episode_metrics() | {name: mean.value() for name, mean in run.diagnostics.items()}


def _missing_if(diverged: Array, metrics: Metrics) -> Metrics:
    """Masked as one vector in its packed order, which compiles much faster than one by one."""
    names = in_order(metrics)
    figures, unravel = ravel_pytree([metrics[name] for name in names])
    is_missing = diverged & (jnp.arange(len(figures)) != names.index("diverged"))
    return dict(zip(names, unravel(jnp.where(is_missing, jnp.nan, figures)), strict=True))


def _measure(task: Task, run: Run, evaluated: Scalar) -> Metrics:
    agent = current_agent(task, run)
    key = fold_in(run.stream(MEASURING), run.steps)
    metrics = task.errors(agent, run.agent, evaluated, key) | _averages(run)
    adapted = {f"adapted_{name}": getattr(agent.rule, name) for name in agent.rule.adapts}
    return metrics | jax.tree.map(jnp.float32, adapted)


def _users_metrics(task: Task, run: Run, taken: list[str]) -> Metrics:
    metrics = {}
    for name, metric in task.metrics:
        value = jnp.asarray(metric(current_agent(task, run), task.env, run.agent), jnp.float32)
        require(name not in taken, f"the metric name {name!r} is taken")
        require(
            value.ndim <= 1 and value.size,
            f"metric {name!r} must return a number or a vector, not shape {list(value.shape)}",
        )
        metrics[name] = value
    return metrics
