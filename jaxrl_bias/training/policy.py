"""A trained agent, to act with and to score."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_bias import envs
from jaxrl_bias.agents.base import Agent
from jaxrl_bias.core.control import reproducible
from jaxrl_bias.core.errors import located, require
from jaxrl_bias.core.settings import Whole
from jaxrl_bias.core.validation import convert, is_concrete, validated
from jaxrl_bias.envs import observations
from jaxrl_bias.envs.base import Environment
from jaxrl_bias.envs.finite import Solved
from jaxrl_bias.simulators import pools
from jaxrl_bias.simulators.spaces import as_action
from jaxrl_bias.training.evaluation import Evaluation, errors, greedy_returns
from jaxrl_bias.training.loop import Run
from jaxrl_bias.training.rollouts import Player
from jaxrl_bias.training.task import FiniteTask
from jaxrl_bias.training.train import checked_evaluation


class Policy:
    """Call it on an observation or a batch of them, as the task gives them, for greedy actions.

    It gives NumPy values that the task's own `step` takes, and under jit or vmap, JAX's.
    """

    def __init__(self, agent: Agent, env: Environment, parameters: Any) -> None:
        self.agent, self.env, self.parameters = agent, env, jax.device_put(parameters)
        self._prepared, self._spaces = env.prepare(), env.spaces
        self._reader = observations.Reader(env)
        self._actions, self._values = jax.jit(self._actions_of), jax.jit(self._values_of)

    @reproducible()
    def __call__(self, observation: Any, key: Array | None = None) -> Any:
        """`key` only breaks ties, and is needed only if they should differ between calls."""
        seen, batch = self._reader.read(observation)
        actions = self._actions(self.parameters, seen, key)
        if not is_concrete(actions):
            return actions.reshape(batch + actions.shape[1:])
        numbers = np.array(actions).reshape(batch + actions.shape[1:])
        space = getattr(self.env, "action_space", None)
        return numbers[()] if space is None else as_action(space, numbers)

    @reproducible()
    def values(self, observation: Any, action: Any = None) -> Any:
        """Q in the task's own units: of the `action`, as the task takes it.

        Without one: of each discrete action, NaN if it is illegal; or of the policy's own.
        """
        require(self.agent.values_actions, f"{type(self.agent).__name__} has no Q-values")
        seen, batch = self._reader.read(observation)
        actions = None if action is None else self._read_actions(action, batch)
        values = self._values(self.parameters, seen, actions)
        values = np.array(values) if is_concrete(values) else values
        return values.reshape(batch + values.shape[1:])[()]

    def _read_actions(self, action: Any, batch: tuple[int, ...]) -> Array:
        """As the agent has them, with one leading axis."""
        spaces, blank = self._spaces, self._spaces.blank_action()
        ends = (blank - 1, blank + 1) if spaces.continuous else (blank, blank + spaces.actions - 1)
        low, high = map(self.env.native_action, ends)
        actions, shape = jnp.asarray(action), list(batch + low.shape)
        require(
            list(actions.shape) == shape,
            f"action: expected shape {shape}, got {list(actions.shape)}",
        )
        if is_concrete((actions, low)):
            is_whole = spaces.continuous or (actions % 1 == 0).all()
            is_within = ((low <= actions) & (actions <= high)).all()
            require(
                is_whole and is_within, f"action: expected one from {low} to {high}, got {action}"
            )
        own = 2 * (actions - low) / (high - low) - 1 if spaces.continuous else actions - low
        return own.reshape(math.prod(batch), *blank.shape).astype(blank.dtype)

    def _greedy(self, parameters: Any, seen: Array, key: Array | None = None) -> Array:
        key = jax.random.key(0) if key is None else key
        return self.agent.policy(parameters, self._prepared, seen, True, key).action

    def _actions_of(self, parameters: Any, seen: Array, key: Array | None) -> Array:
        return jax.vmap(lambda x: self.env.native_action(self._greedy(parameters, x, key)))(seen)

    def _values_of(self, parameters: Any, seen: Array, actions: Array | None) -> Array:
        value = functools.partial(self.agent.value, self.agent.restored(parameters), self._prepared)

        def of_one(seen: Array, action: Array | None) -> Array:
            if self._spaces.continuous:
                return value(seen, self._greedy(parameters, seen) if action is None else action)
            each = jax.vmap(value, (None, 0))(seen, jnp.arange(self._spaces.actions))
            each = jnp.where(self._prepared.legal(seen), each, jnp.nan)
            return each if action is None else each[action]

        return jax.vmap(of_one)(seen, actions)


@reproducible()
def policy(agent: Agent, env: Environment, state: Run) -> Policy:
    """The greedy policy of a state that `train` returned."""
    env = validated(env)
    resolved = validated(agent).resolve(env.prepare())
    return Policy(resolved, env, resolved.parameters(state.agent))


@reproducible()
def evaluate(act: Policy, env: Any = None, *, seed: int = 0, **evaluation: Any) -> dict[str, Any]:
    """A policy's metrics on its own task, or on any other with the same spaces.

    `evaluation` are the keys of a `jb.Evaluation`, with 10 `episodes` unless they are given.
    `returns` holds each greedy episode's.
    """
    require(isinstance(act, Policy), "expected a policy from jb.load_policy or jb.policy")
    settings = checked_evaluation({"episodes": 10} | evaluation)
    require(settings.episodes, "episodes: expected at least 1")
    with located("seed"):
        key = jax.random.key(convert(seed, Whole))
    player = Player(act.agent, act.agent.restored(act.parameters), task_for(act, env).prepare())
    with pools.released_after():
        metrics = jax.device_get(_evaluate(player, settings, key))
    return {name: x if x.ndim else float(x) for name, x in metrics.items()}


def task_for(act: Policy, env: Any) -> Environment:
    """The policy's own task, or another that it can act in."""
    task = act.env if env is None else envs.make(env)
    if task is not act.env and task.discount == type(task).discount:
        task = task.replace(discount=act.env.discount)  # which its values were learnt with
    task = validated(task)
    require(
        task.spaces == act.env.spaces,
        f"the policy is for {act.env.spaces.text()}, but this task has {task.spaces.text()}",
    )
    return task


@jax.jit
def _evaluate(player: Player, evaluation: Evaluation, key: Array) -> dict[str, Array]:
    (agent, state, env), keys = player, jax.random.split(key, 3)
    returns = greedy_returns(player, evaluation, keys[0])
    if isinstance(env, Solved):
        metrics = FiniteTask(agent=agent, env=env).errors(agent, state, True, keys[1])
    else:
        metrics = errors(player, evaluation, keys[1], keys[2])
    return {"eval_return": returns.mean(), "returns": returns} | metrics
