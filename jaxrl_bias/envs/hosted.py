"""Tasks whose simulators run on the host while the device trains.

A run's state is a handle: its pool's number, and whether it is to take the next step. Each call
takes the handle and gives it back, which keeps the calls in order.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback

from jaxrl_bias.core.control import batch_max, when
from jaxrl_bias.core.errors import TaskError, users_traceback
from jaxrl_bias.core.settings import MAX_COUNT, Scalar, field_values
from jaxrl_bias.envs.base import Environment, Outcome, Spaces, from_unit_range
from jaxrl_bias.envs.foreign import Foreign
from jaxrl_bias.envs.observations import spaces_of
from jaxrl_bias.simulators import pools
from jaxrl_bias.simulators import spaces as gym

_HANDLE = jax.ShapeDtypeStruct((2,), jnp.int32)
_NUMBER, _FLAG = jax.ShapeDtypeStruct((), jnp.float32), jax.ShapeDtypeStruct((), bool)


class Hosted(Foreign):
    finite_horizon: bool = False  # whether an episode that is cut short has really ended

    observation_space: ClassVar[Any]  # Gymnasium's
    action_space: ClassVar[Any]
    _renders = False
    is_pure = False

    @property
    def spaces(self) -> Spaces:
        actions = self.action_space
        gym.require_actable(actions)
        if isinstance(actions, gymnasium.spaces.Discrete):
            return spaces_of(self.observation_space, int(actions.n), False)
        return spaces_of(self.observation_space, math.prod(actions.shape), True)

    def check(self) -> None:
        _ = self.spaces

    def reset(self, key: Array) -> tuple[Array, Array]:
        seed = jax.random.randint(key, (), 0, MAX_COUNT)
        opening = functools.partial(_open, self._opener())
        return _on_host(opening, (_HANDLE, self._observation()))(seed)

    def awake(self, state: Array, is_awake: Scalar) -> Array:
        return state if is_awake is True else state.at[1].set(jnp.int32(is_awake))

    def send(self, state: Array, action: Array, key: Array) -> Array:
        return _on_host(_send, _HANDLE)(state, self.native_action(action))

    def receive(self, pending: Array) -> tuple[Array, Outcome]:
        shapes = _HANDLE, pools.Step(self._observation(), _NUMBER, _FLAG, _FLAG, _FLAG)  # type: ignore[arg-type]
        state, step = _on_host(_receive, shapes)(pending)
        return state, self._outcome(step)

    def restart(
        self, state: Array, observation: Array, over: Array, key: Array
    ) -> tuple[Array, Array]:
        call = _on_host(_restart, (_HANDLE, self._observation()))
        return when(batch_max(over), lambda now: call(*now, over), (state, observation))

    def close(self, state: Array) -> None:
        _on_host(_close, _HANDLE)(state)

    def native_action(self, action: Array) -> Array:
        space = self.action_space
        if isinstance(space, gymnasium.spaces.Discrete):
            return action + int(space.start)
        low, high = (jnp.asarray(end, jnp.float32) for end in (space.low, space.high))
        return from_unit_range(action.reshape(space.shape), low, high)

    def host_bytes(self) -> int:
        return 20 * 10**6

    def for_rendering(self) -> Environment:
        return type(self.name, (type(self),), {"_renders": True})(**field_values(self))

    def frame(self, state: Array, observation: Array) -> np.ndarray:
        with self.source.reported("cannot be rendered here"):
            return pools.POOLS[int(state[0])].render()

    def _opener(self) -> pools.Opener:
        raise NotImplementedError

    def _outcome(self, step: Any) -> Outcome:
        over = step.terminated | step.truncated
        return Outcome(step.observation, step.reward, step.reward, step.terminated, over)

    def _factors(self) -> tuple[int, ...]:
        return gym.factors(self.observation_space) if self.spaces.observations == "index" else ()

    def _observation(self) -> jax.ShapeDtypeStruct:
        return jax.eval_shape(self.spaces.blank_observation)


def _open(opener: pools.Opener, seeds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    number = pools.take(opener, len(seeds))
    return np.tile([number, 1], (len(seeds), 1)), pools.POOLS[number].start(seeds)


def _send(handles: np.ndarray, actions: np.ndarray) -> np.ndarray:
    pools.POOLS[handles[0, 0]].send(actions, handles[:, 1] > 0)
    return np.maximum(handles, (0, 1))


def _receive(handles: np.ndarray) -> tuple[np.ndarray, pools.Step]:
    return handles, pools.POOLS[handles[0, 0]].receive()


def _restart(
    handles: np.ndarray, observations: np.ndarray, over: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    fresh = pools.POOLS[handles[0, 0]].restart(over)
    observations[over] = fresh.reshape(-1, *observations.shape[1:])
    return handles, observations


def _close(handles: np.ndarray) -> np.ndarray:
    pools.give_back(handles[0, 0])
    return handles


def _on_host(
    function: Callable[..., Any], shapes: Any, batch: tuple[int, ...] = ()
) -> Callable[..., Any]:
    """`function` of a flat batch of runs, as one of a single run. Under vmap it is called once."""
    leaves, structure = jax.tree.flatten(shapes)
    batched = [jax.ShapeDtypeStruct(batch + leaf.shape, leaf.dtype) for leaf in leaves]

    def flat(*arguments: Any) -> list[np.ndarray]:
        # Copies, since XLA reuses its buffers while a simulator may still read an action.
        rows = [np.asarray(x).reshape(-1, *x.shape[len(batch) :]).copy() for x in arguments]
        try:
            if not pools.FAILURES:
                results = zip(jax.tree.leaves(function(*rows)), batched, strict=True)
                return [np.array(x, like.dtype).reshape(like.shape) for x, like in results]
        except Exception as error:
            is_told = isinstance(error, TaskError)
            pools.FAILURES.append(error if is_told else TaskError(users_traceback(error)))
        # Every episode ends at once, so the program soon returns. Its results are thrown away.
        return [np.full(like.shape, like.dtype == bool, like.dtype) for like in batched]

    def in_place(context: Any, outputs: Any, *arguments: Any) -> None:
        for output, result in zip(outputs, flat(*arguments), strict=True):
            np.copyto(np.asarray(output), result)

    @custom_vmap
    def call(*arguments: Array) -> Any:
        if jax.default_backend() == "cpu":  # whose buffers are the host's, at a tenth of the cost
            results = buffer_callback(in_place, batched, has_side_effect=True)(*arguments)
        else:
            results = io_callback(flat, batched, *arguments)
        return jax.tree.unflatten(structure, results)

    @call.def_vmap
    def _(size: int, is_batched: list[bool], *arguments: Array) -> tuple[Any, Any]:
        whole = [
            x if b else jnp.broadcast_to(x, (size, *x.shape))
            for x, b in zip(arguments, is_batched, strict=True)
        ]
        results = _on_host(function, shapes, (size, *batch))(*whole)
        return results, jax.tree.map(lambda _: True, shapes)

    return call
