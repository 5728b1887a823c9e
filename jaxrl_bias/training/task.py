"""All that decides a run but its seed and its length."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from jax import Array

from jaxrl_bias.agents.base import Agent
from jaxrl_bias.core.errors import require
from jaxrl_bias.core.settings import Count, Settings, Whole
from jaxrl_bias.envs.base import Environment
from jaxrl_bias.rules.shapes import check_shapes

Unit = Literal["step", "episode"]
Metric = Callable[[Agent, Environment, Any], Array]  # (agent, env, the agent's state) -> a number

_MOST_TIME_LIMITS = 16  # that a rollout scores; each may have a tail to play


class Evaluation(Settings):
    """Separate rollouts that score a deep agent where no exact Q* is known."""

    episodes: Whole = 2  # greedy ones, and rollouts for the bias; 0 turns evaluation off
    every: Count | None = None  # in records; by default, what makes about 20 evaluations
    max_steps: Count = 27_000  # ends an episode that the time limit has not
    pairs: Count = 1_000  # that each rollout scores
    continuations: Whole = 1_024  # the most second returns that are played for `rmse`

    def limit(self, env: Environment) -> int:
        return min(env.time_limit, self.max_steps)

    def rollout(self, env: Environment) -> tuple[int, int]:
        """The steps that a rollout scores, and the most parts that time limits can cut it into."""
        steps = min(self.pairs, _MOST_TIME_LIMITS * self.limit(env))
        return steps, -(-steps // self.limit(env))


class Task(Settings):
    agent: Agent  # resolved
    env: Environment  # prepared
    unit: Unit = "step"
    evaluation: Evaluation = Evaluation()
    metrics: tuple[tuple[str, Any], ...] = ()


def make_task(
    agent: Agent,
    env: Environment,
    unit: Unit,
    length: int,
    evaluation: Evaluation,
    metrics: Mapping[str, Metric],
) -> Task:
    """Fit a validated agent to a prepared environment."""
    require(
        unit == "step" or agent.learns_in_episodes,
        f"episodes are for the tabular agents; give {type(agent).__name__} a number of steps",
    )
    check_shapes(agent.rule)
    return Task(
        agent=agent.resolve(env).lasting(length),
        env=env,
        unit=unit,
        evaluation=evaluation,
        metrics=tuple(metrics.items()),
    )
