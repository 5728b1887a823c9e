"""gymnax environments, with their parameters as settings."""

import dataclasses
import functools
import math
from typing import Any, ClassVar

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import spaces
from jax import Array

from jaxrl_bias.core.errors import UserError, match_name, require
from jaxrl_bias.core.randomness import branch, uniform
from jaxrl_bias.core.settings import MAX_COUNT, Fraction
from jaxrl_bias.envs.base import Environment, Outcome, Spaces, from_unit_range
from jaxrl_bias.envs.settings_class import given_options, with_options

_MINATAR = "-MinAtar"


class Gymnax(Environment):
    """A gymnax task. The fields of its `EnvParams` are settings."""

    task: ClassVar[Any]

    @classmethod
    def made_from(cls) -> Any:
        return cls.task if "task" in vars(cls) else cls

    @property
    def params(self) -> Any:
        return self.task.default_params.replace(**self._options())

    @property
    def spaces(self) -> Spaces:
        return _spaces(self)

    def reset(self, key: Array) -> tuple[Any, Array]:
        observation, state = self._reset_env(key)
        return _in_stable_types(state, self._state_types(key)), self._observed(observation)

    def send(self, state: Any, action: Array, key: Array) -> tuple[Any, Outcome]:
        observation, following, reward, terminated = self._step_env(key, state, action)
        reward, terminated = jnp.float32(reward).reshape(()), jnp.bool(terminated).reshape(())
        outcome = Outcome(self._observed(observation), reward, reward, terminated, terminated)
        return _in_stable_types(following, state), outcome

    def native_action(self, action: Array) -> Array:
        space = self.task.action_space(self.params)
        if isinstance(space, spaces.Discrete):
            return action
        return from_unit_range(action.reshape(space.shape), space.low, space.high)

    def check(self) -> None:
        if self.spaces.continuous:
            space = self.task.action_space(self.params)
            bounds = np.hstack([np.ravel(space.low), np.ravel(space.high)])
            require(
                np.isfinite(bounds).all(), f"actions must be bounded, but {self.name}'s are not"
            )

    @jax.jit  # a game takes a second to trace, and many loops of many groups play it
    def _reset_env(self, key: Array) -> tuple[Array, Any]:
        return self.task.reset_env(key, self.params)

    @jax.jit
    def _step_env(self, key: Array, state: Any, action: Array) -> tuple[Any, ...]:
        return self.task.step_env(key, state, self.native_action(action), self.params)[:4]

    def _options(self) -> dict[str, Any]:
        return given_options(self, Gymnax)

    def _observed(self, observation: Array) -> Array:
        return jnp.asarray(observation, jnp.float32).ravel()

    def _state_types(self, key: Array) -> Any:
        """The state's types after a step: some tasks reset a float to the integer 0."""
        _, state = Gymnax._reset_env.eval_shape(self, key)
        return Gymnax._step_env.eval_shape(self, key, state, self.spaces.blank_action())[1]


class MinAtar(Gymnax):
    """A MinAtar game as published: all six actions, sticky, and with no cap on its length."""

    sticky_actions: Fraction = 0.1

    def reset(self, key: Array) -> tuple[Any, Array]:
        state, observation = super().reset(key)
        return (state, jnp.int32(0)), observation

    def send(self, state: Any, action: Array, key: Array) -> tuple[Any, Outcome]:
        game, last_action = state
        coin_key, key = branch(key, 2)
        action = jnp.where(uniform(coin_key) < self.sticky_actions, last_action, action)
        game, outcome = super().send(game, action, key)
        return (game, action), outcome

    def _options(self) -> dict[str, Any]:
        return given_options(self, MinAtar)

    def _observed(self, observation: Array) -> Array:
        return observation.astype(bool)


def gymnax_class(task: str) -> type[Environment]:
    return _registered_class(match_name(task, gymnax.registered_envs, "gymnax task"))


def class_around(task: Any, name: str) -> type[Environment]:
    """The class of any object with gymnax's `reset_env`, `step_env`, spaces and parameters."""
    params = task.default_params
    defaults = {field.name: getattr(params, field.name) for field in dataclasses.fields(params)}
    limit = int(defaults.pop("max_steps_in_episode", Environment.time_limit))
    return _class_with(task, name, limit, *((k, v) for k, v in defaults.items() if np.isscalar(v)))


@functools.cache
def _class_with(task: Any, name: str, limit: int, *defaults: tuple[str, Any]) -> type[Environment]:
    """One class for as long as the task's defaults stay the same, so that traces are reused."""
    options = dict(defaults)
    if not name.endswith(_MINATAR):
        return with_options(Gymnax, name, options, task=task, time_limit=limit)
    # Freeway's clock is part of the game; the others' cap is gymnax's own addition.
    limit = limit if "Freeway" in name else MAX_COUNT
    return with_options(MinAtar, name, options, task=task, time_limit=limit)


@functools.cache
def _registered_class(task: str) -> type[Environment]:
    options = {"use_minimal_action_set": False} if task.endswith(_MINATAR) else {}
    with jax.core.eval_context():  # the task outlives any trace that first asks for it
        return class_around(gymnax.make(task, **options)[0], f"gymnax/{task}")


def _spaces(env: Gymnax) -> Spaces:
    cls, params = type(env), env.params
    seen, actions = cls.task.observation_space(params), cls.task.action_space(params)
    require(
        isinstance(seen, spaces.Box),
        f"observations must be a Box of numbers, but {cls.name} has {type(seen).__name__}",
    )
    # Several tasks declare a shape other than the one that they return.
    first, _ = cls._reset_env.eval_shape(env, jax.eval_shape(jax.random.key, 0))
    is_grid = issubclass(cls, MinAtar)
    observing = Spaces("grid", first.shape, 0) if is_grid else Spaces("vector", (first.size,), 0)
    if isinstance(actions, spaces.Discrete):
        return observing._replace(actions=int(actions.n))
    if isinstance(actions, spaces.Box):
        return observing._replace(actions=math.prod(actions.shape), continuous=True)
    raise UserError(
        f"actions must be Discrete or a Box, but {cls.name} has {type(actions).__name__}"
    )


def _in_stable_types(state: Any, like: Any) -> Any:
    return jax.tree.map(lambda x, y: jnp.asarray(x, y.dtype).reshape(y.shape), state, like)
