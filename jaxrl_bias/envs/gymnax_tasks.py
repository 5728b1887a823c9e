"""gymnax environments, with their parameters and their constructors' arguments as settings."""

import dataclasses
import functools
import math
from typing import Any, ClassVar, NamedTuple

import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import environment, spaces
from jax import Array

from jaxrl_bias.core.control import select
from jaxrl_bias.core.errors import UserError, match_name, require
from jaxrl_bias.core.randomness import branch, uniform
from jaxrl_bias.core.settings import MAX_COUNT, Fraction, Scalar
from jaxrl_bias.envs.base import Environment, Outcome, Spaces, from_unit_range
from jaxrl_bias.envs.foreign import Adapted, Foreign, Source, field_name, signature_of
from jaxrl_bias.envs.observations import any_numbers, observed, spaces_of
from jaxrl_bias.envs.pictures import figure_picture, grid_picture
from jaxrl_bias.simulators import spaces as gym

_LIMIT = "max_steps_in_episode"
_MINATAR = "-MinAtar"
# These show the agent their clock, so their time limit is a real end.
_TIMED = (
    "DiscountingChain-bsuite", "BernoulliBandit-misc", "GaussianBandit-misc", "MetaMaze-misc",
    "PointRobot-misc",
)  # fmt: skip


class Made(NamedTuple):
    task: Any
    params: Any
    options: tuple[str, ...]  # the fields of `params` that are settings


class Gymnax(Foreign):
    """A gymnax task. Its constructor's arguments and the fields of its `EnvParams` are settings."""

    finite_horizon: bool = False  # whether an episode that is cut short has really ended

    made: ClassVar[Made]

    @property
    def spaces(self) -> Spaces:
        actions = self._actions()
        if isinstance(actions, spaces.Discrete):
            return spaces_of(self.observation_space, int(actions.n), False)
        require(
            isinstance(actions, spaces.Box),
            f"actions must be Discrete or a Box, but they are {type(actions).__name__}",
        )
        return spaces_of(self.observation_space, math.prod(actions.shape), True)

    @property
    def observation_space(self) -> Any:
        """Gymnasium's."""
        first, _ = Gymnax._reset.eval_shape(self, jax.eval_shape(jax.random.key, 0))
        return _as_gymnasiums(self.made.task.observation_space(self._params()), first)

    def check(self) -> None:
        if self.spaces.continuous:
            space = self._actions()
            gym.require_bounded(space.low, space.high)

    def reset(self, key: Array) -> tuple[Any, Array]:
        observation, state = self._reset(key)
        return _in_stable_types(state, self._state_types(key)), self._observed(observation)

    def send(self, state: Any, action: Array, key: Array) -> tuple[Any, Outcome]:
        observation, following, *outcome = self._step(key, state, action, None)
        return _in_stable_types(following, state), self._outcome(observation, *outcome)

    def native_action(self, action: Array) -> Array:
        space = self._actions()
        if isinstance(space, spaces.Discrete):
            return action
        return from_unit_range(action.reshape(space.shape), space.low, space.high)

    def for_rendering(self) -> Environment:
        require(
            hasattr(self.made.task, "render"),
            "the task cannot be rendered. If Gymnasium has the same one, play on that with --on",
        )
        return self

    def frame(self, state: Any, observation: Array) -> np.ndarray:
        figure, _ = self.made.task.render(state, self._params())
        return figure_picture(figure)

    def _actions(self) -> Any:
        """gymnax's space."""
        return self.made.task.action_space(self._params())

    def _params(self, limit: Scalar | None = None) -> Any:
        _, params, options = self.made
        changes = {option: getattr(self, field_name(option)) for option in options}
        if hasattr(params, _LIMIT):
            own = type(getattr(params, _LIMIT))(self.time_limit)
            changes[_LIMIT] = own if limit is None else limit
        return dataclasses.replace(params, **changes)

    @jax.jit  # a game takes a second to trace, and many loops of many groups play it
    def _reset(self, key: Array) -> tuple[Any, Any]:
        return self._own_reset(key, self._params())

    @jax.jit
    def _step(self, key: Array, state: Any, action: Array, limit: Scalar | None) -> tuple[Any, ...]:
        """The observation, state, reward, and whether it has terminated and been truncated."""
        return self._own_step(key, state, self.native_action(action), self._params(limit))

    def _own_reset(self, key: Array, params: Any) -> tuple[Any, Any]:
        return self.made.task.reset_env(key, params)

    def _own_step(self, key: Array, state: Any, action: Array, params: Any) -> tuple[Any, ...]:
        """All that gymnax's `step` does, but for the reset that it computes at every step."""
        observation, state, reward, terminated, _ = self.made.task.step_env(
            key, state, action, params
        )
        asks = self.may_truncate or self.finite_horizon
        return (
            observation,
            state,
            reward,
            terminated,
            asks and self.made.task.is_truncated(state, params),
        )

    def _outcome(self, observation: Any, reward: Any, terminated: Any, truncated: Any) -> Outcome:
        reward, terminated = jnp.float32(reward).reshape(()), jnp.bool(terminated).reshape(())
        over = terminated | jnp.bool(truncated).reshape(())
        ends = over if self.finite_horizon else terminated
        return Outcome(self._observed(observation), reward, reward, ends, over)

    @jax.jit
    def _observed(self, observation: Any) -> Array:
        space = self.observation_space
        return observed(self.spaces, space, list(gym.parts(space, observation)))

    def _state_types(self, key: Array) -> Any:
        """The state's types after a step: some tasks reset a float to the integer 0."""
        _, state = Gymnax._reset.eval_shape(self, key)
        return Gymnax._step.eval_shape(self, key, state, self.spaces.blank_action(), None)[1]


class MinAtar(Gymnax):
    """A MinAtar game as published: all six actions, sticky, and with no cap on its length."""

    sticky_actions: Fraction = 0.1

    @property
    def spaces(self) -> Spaces:
        return super().spaces._replace(observations="grid", shape=self.observation_space.shape)

    def reset(self, key: Array) -> tuple[Any, Array]:
        state, observation = super().reset(key)
        return (state, jnp.int32(0)), observation

    def send(self, state: Any, action: Array, key: Array) -> tuple[Any, Outcome]:
        game, last_action = state
        coin_key, key = branch(key, 2)
        action = jnp.where(uniform(coin_key) < self.sticky_actions, last_action, action)
        game, outcome = super().send(game, action, key)
        return (game, action), outcome

    def for_rendering(self) -> Environment:
        return self

    def frame(self, state: Any, observation: Array) -> np.ndarray:
        return grid_picture(np.asarray(observation))


class WrappedState(NamedTuple):
    task: Any  # as it would be had no time limit ended the episode
    age: Array
    fresh: tuple[Any, Array]  # the state and the observation that the task's `step` gave
    has_reset: Array  # whether those begin a new episode
    is_lost: Array  # the task has truncated itself, and cannot be played on


class Wrapped(Gymnax):
    """A gymnax task with a `step` or `reset` of its own, as a wrapper has."""

    may_truncate = True

    def reset(self, key: Array) -> tuple[WrappedState, Array]:
        state, observation = super().reset(key)
        return _begun(state, observation), observation

    def send(self, state: WrappedState, action: Array, key: Array) -> tuple[WrappedState, Outcome]:
        # At the time limit `step` resets, and wrappers seldom mend the last observation that it
        # hands on. So the step is also taken with a later limit, which evaluation needs anyway.
        first, fresh, reward, terminated, truncated, _ = self._step(key, state.task, action, None)
        later = jnp.maximum(self.time_limit, state.age + 2)
        _, task, *going_on, last = self._step(key, state.task, action, later)
        given = select(
            state.age < self.time_limit, (reward, terminated, truncated), tuple(going_on)
        )
        outcome = self._outcome(last, *given)
        unknown = self._outcome(last, jnp.nan, True, True)
        following = WrappedState(
            task=task,
            age=state.age + 1,
            fresh=(fresh, self._observed(first)),
            has_reset=outcome.over,
            is_lost=going_on[2],
        )
        return _in_stable_types(following, state), select(state.is_lost, unknown, outcome)

    def restart(
        self, state: WrappedState, observation: Array, over: Array, key: Array
    ) -> tuple[WrappedState, Array]:
        """By the task's own reset within `step`, through which a wrapper may keep its memory."""
        task, first = select(state.has_reset, state.fresh, super().reset(key))
        return select(over, (_begun(task, first), first), (state, observation))

    def frame(self, state: WrappedState, observation: Array) -> np.ndarray:
        inner = state.task
        while hasattr(inner, "env_state"):
            inner = inner.env_state
        return super().frame(inner, observation)

    def _own_reset(self, key: Array, params: Any) -> tuple[Any, Any]:
        return self.made.task.reset(key, params)

    def _own_step(self, key: Array, state: Any, action: Array, params: Any) -> tuple[Any, ...]:
        """And last, the real next observation."""
        results = self.made.task.step(key, state, action, params)
        require(
            len(results) == 6,
            "step must return obs, state, reward, terminated, truncated and info, as in gymnax 1.1",
        )
        observation, _, _, _, truncated, info = results
        last = info.get("final_observation", observation)
        is_alike = jax.tree.map(jnp.shape, last) == jax.tree.map(jnp.shape, observation)
        return *results[:5], select(truncated, last, observation) if is_alike else observation


def gymnax_class(task: str) -> type[Environment]:
    task = match_name(task, gymnax.registered_envs, "gymnax task")
    require(
        task != "SimpleBandit-bsuite",
        f"gymnax's {task} shuffles its arms at every step, so there is nothing to learn; use chain",
    )
    return _source(task).unmade


def adapt(task: Any, params: Any = None) -> Adapted:
    """Of any object with gymnax's spaces and parameters, and its `step_env` or its `step`."""
    params = task.default_params if params is None else params
    defaults = {field.name: getattr(params, field.name) for field in dataclasses.fields(params)}
    limit = int(defaults.pop(_LIMIT, Environment.time_limit))
    options = {k: v for k, v in defaults.items() if type(v) in (bool, int, float, str)}
    members = {
        "made": Made(task, params, tuple(options)),
        "time_limit": limit,
        "finite_horizon": getattr(task, "name", None) in _TIMED,
    }
    if _has_own(task, "step") or _has_own(task, "reset"):
        return Adapted(Wrapped, members, options)
    return Adapted(Gymnax, members | {"may_truncate": _has_own(task, "is_truncated")}, options)


@functools.cache
def _source(task: str) -> Source:
    is_game = task.endswith(_MINATAR)
    published = {"use_minimal_action_set": False} if is_game else {}

    def adapt_with(changed: dict[str, Any]) -> Adapted:
        adapted = adapt(*gymnax.make(task, **published | changed))
        if not is_game or adapted.base is Wrapped:
            return adapted
        # Freeway's clock is part of the game; the others' cap is gymnax's own addition.
        limit = {} if "Freeway" in task else {"time_limit": MAX_COUNT}
        return adapted._replace(base=MinAtar, members=adapted.members | limit)

    creator = gymnax.registration._registry[task]
    is_users = not creator.__module__.startswith("gymnax.")
    return Source(
        f"gymnax/{task}", signature_of(creator, **published), adapt_with, is_users=is_users
    )


def _has_own(task: Any, method: str) -> bool:
    """Whether it has that method, and not the one that gymnax's base class gives it."""
    inherited = getattr(environment.Environment, method)
    own = getattr(task, method, inherited)
    return getattr(own, "__func__", own) is not inherited


def _as_gymnasiums(space: Any, first: Any) -> Any:
    """With the shapes of a `first` observation, since several tasks declare others."""
    if isinstance(space, spaces.Dict):
        part = first.__getitem__ if hasattr(first, "keys") else functools.partial(getattr, first)
        return gymnasium.spaces.Dict(
            {k: _as_gymnasiums(own, part(k)) for k, own in space.spaces.items()}
        )
    if isinstance(space, spaces.Tuple):
        return gymnasium.spaces.Tuple(list(map(_as_gymnasiums, space.spaces, first)))
    if not hasattr(first, "shape"):
        raise UserError(
            f"observations are a {type(first).__name__}, but their space is not a Dict or Tuple"
        )
    is_state = isinstance(space, spaces.Discrete) and not first.shape
    return gymnasium.spaces.Discrete(int(space.n)) if is_state else any_numbers(first.shape)


def _begun(task: Any, observation: Array) -> WrappedState:
    return WrappedState(task, jnp.int32(0), (task, observation), jnp.bool(False), jnp.bool(False))


def _in_stable_types(state: Any, like: Any) -> Any:
    return jax.tree.map(lambda x, y: jnp.asarray(x, y.dtype).reshape(y.shape), state, like)
