"""envpool's simulators, which run on the host while the device trains.

A run's state is a handle: its pool's number and its own index in that pool. Each call takes the
handle and gives it back, which keeps the calls in order.
"""

import functools
import math
from collections.abc import Callable
from typing import Annotated, Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback

from jaxrl_bias.core.control import batch_max, when
from jaxrl_bias.core.errors import UserError, match_name, require
from jaxrl_bias.core.settings import MAX_COUNT, STATIC, Fraction
from jaxrl_bias.envs import simulators
from jaxrl_bias.envs.base import Environment, Outcome, Spaces, from_unit_range
from jaxrl_bias.envs.settings_class import given_options, with_options

_HANDLE = jax.ShapeDtypeStruct((2,), jnp.int32)
_NUMBER, _FLAG = jax.ShapeDtypeStruct((), jnp.float32), jax.ShapeDtypeStruct((), bool)
_NO_LIMIT = 2**28  # the loop applies time limits, and an evaluation rolls on past them
_POOL_OPTIONS = {
    "num_envs", "batch_size", "num_threads", "max_num_players", "thread_affinity_offset",
    "base_path", "seed", "gym_reset_return_info", "max_episode_steps", "reward_threshold",
}  # fmt: skip


class Envpool(Environment):
    """An envpool task. Its own options are settings, though each value compiles anew."""

    is_pure = False
    host_bytes = 20 * 10**6

    @property
    def spaces(self) -> Spaces:
        seen, actions = self._host_spaces()
        require(
            isinstance(seen, gymnasium.spaces.Box) and len(seen.shape) == 1,
            f"observations must be a vector or Atari's frames, but {self.name} has {_kind(seen)}",
        )
        if isinstance(actions, gymnasium.spaces.Discrete):
            return Spaces("vector", seen.shape, int(actions.n))
        require(
            isinstance(actions, gymnasium.spaces.Box) and actions.is_bounded(),
            f"actions must be Discrete or a bounded Box, but {self.name} has {_kind(actions)}",
        )
        return Spaces("vector", seen.shape, math.prod(actions.shape), continuous=True)

    def check(self) -> None:
        _ = self.spaces

    def reset(self, key: Array) -> tuple[Array, Array]:
        seed = jax.random.randint(key, (), 0, MAX_COUNT)
        opening = functools.partial(_open, self._task(), self._options())
        return _on_host(opening, (_HANDLE, self._observation()))(seed)

    def send(self, state: Array, action: Array, key: Array) -> Array:
        return _on_host(_send, _HANDLE)(state, self.native_action(action))

    def receive(self, pending: Array) -> tuple[Array, Outcome]:
        shapes = _HANDLE, self._observation(), _NUMBER, _FLAG, _FLAG
        state, observation, score, over, life_lost = _on_host(_receive, shapes)(pending)
        return state, self._outcome(observation, score, over, life_lost)

    def restart(
        self, state: Array, observation: Array, over: Array, key: Array
    ) -> tuple[Array, Array]:
        # Left to itself, envpool would spend the next step on the reset, and call it a transition.
        call = _on_host(_restart, (_HANDLE, self._observation()))
        return when(batch_max(over), lambda now: call(*now, over), (state, observation))

    def close(self, state: Array) -> None:
        _on_host(_close, _HANDLE)(state)

    def native_action(self, action: Array) -> Array:
        _, space = self._host_spaces()
        if isinstance(space, gymnasium.spaces.Discrete):
            return action
        return from_unit_range(
            action.reshape(space.shape), jnp.float32(space.low), jnp.float32(space.high)
        )

    def _outcome(self, observation: Array, score: Array, over: Array, life_lost: Array) -> Outcome:
        return Outcome(observation, score, score, over, over)

    def _task(self) -> str:
        return self.name.removeprefix("envpool/")

    def _options(self) -> dict[str, Any]:
        return given_options(self, Envpool)

    def _host_spaces(self) -> tuple[Any, Any]:
        return _host_spaces(self._task(), tuple(self._options().items()))

    def _observation(self) -> jax.ShapeDtypeStruct:
        return jax.eval_shape(self.spaces.blank_observation)


class Atari(Envpool):
    """A game under DQN's protocol. Clipping and lost lives shape learning, but never the score."""

    sticky_actions: Annotated[Fraction, STATIC] = 0.0
    clip_rewards: bool = True
    life_loss_terminal: bool = True

    @property
    def spaces(self) -> Spaces:
        seen, actions = self._host_spaces()
        return Spaces("frames", seen.shape, int(actions.n))

    def _outcome(self, observation: Array, score: Array, over: Array, life_lost: Array) -> Outcome:
        reward = jnp.sign(score) if self.clip_rewards else score
        return Outcome(
            observation, reward, score, over | (life_lost & self.life_loss_terminal), over
        )

    def _options(self) -> dict[str, Any]:
        return given_options(self, Atari) | {"repeat_action_probability": self.sticky_actions}


def envpool_class(task: str) -> type[Environment]:
    return _class_of(match_name(task, _envpool().list_all_envs(), "envpool task"))


@functools.cache
def _class_of(task: str) -> type[Environment]:
    config = _envpool().make_spec(task).config._asdict()
    is_atari = "noop_max" in config
    offered = (
        {"noop_max", "full_action_space", "use_fire_reset"}
        if is_atari
        else config.keys() - _POOL_OPTIONS
    )
    options = {name: value for name, value in config.items() if name in offered}
    base = Atari if is_atari else Envpool
    return with_options(
        base, f"envpool/{task}", options, traced=False, time_limit=config["max_episode_steps"]
    )


def _envpool() -> Any:
    try:
        import envpool
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "envpool":
            mend = "run `make setup-envpool` in a checkout, or `pip install envpool`"
        else:
            mend = "on Debian or Ubuntu, run `sudo apt-get install libegl1 libopengl0`"
        raise UserError(f"envpool cannot be imported ({error}); {mend}") from error
    return envpool


@functools.cache
def _host_spaces(task: str, options: tuple[tuple[str, Any], ...]) -> tuple[Any, Any]:
    spec = _envpool().make_spec(task, **dict(options))
    return spec.observation_space, spec.action_space


def _kind(space: Any) -> str:
    return f"{type(space).__name__} {list(space.shape or [])}"


class _Pool:
    """The simulators of a batch of runs, each seeded by its own run alone."""

    def __init__(self, task: str, options: dict[str, Any], seeds: np.ndarray) -> None:
        self.envs = _envpool().make(
            task, env_type="gymnasium", num_envs=len(seeds), seed=seeds.tolist(),
            max_episode_steps=_NO_LIMIT, **options,
        )  # fmt: skip
        self.lives = np.zeros(len(seeds), np.int32)

    def reset(self, ids: np.ndarray) -> np.ndarray:
        observations, info = self.envs.reset(ids)
        self.lives[ids] = info.get("lives", 0)
        return observations


def _open(task: str, options: dict[str, Any], seeds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    pool, ids = _Pool(task, options, seeds), np.arange(len(seeds), dtype=np.int32)
    return np.stack([np.full_like(ids, simulators.register(pool)), ids], 1), pool.reset(ids)


def _send(handles: np.ndarray, actions: np.ndarray) -> np.ndarray:
    simulators.POOLS[handles[0, 0]].envs.send(actions, handles[:, 1].copy())
    return handles


def _receive(handles: np.ndarray) -> tuple[np.ndarray, ...]:
    pool = simulators.POOLS[handles[0, 0]]
    observations, rewards, terminated, truncated, info = pool.envs.recv()
    lives, pool.lives = pool.lives, np.array(info.get("lives", pool.lives))
    return handles, observations, rewards, terminated | truncated, pool.lives < lives


def _restart(
    handles: np.ndarray, observations: np.ndarray, over: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    observations = observations.copy()
    observations[over] = simulators.POOLS[handles[0, 0]].reset(handles[over, 1])
    return handles, observations


def _close(handles: np.ndarray) -> np.ndarray:
    del simulators.POOLS[handles[0, 0]]
    return handles


def _on_host(
    function: Callable[..., Any], shapes: Any, batch: tuple[int, ...] = ()
) -> Callable[..., Any]:
    """`function` of a flat batch of runs, as one of a single run. Under vmap it is called once."""

    def flat(*arguments: Any) -> Any:
        results = function(*(np.asarray(x).reshape(-1, *x.shape[len(batch) :]) for x in arguments))
        return jax.tree.map(
            lambda x, s: np.asarray(x, s.dtype).reshape(batch + s.shape), results, shapes
        )

    def in_place(context: Any, outputs: Any, *arguments: Any) -> None:
        # Copies, since XLA reuses its buffers while a simulator may still read an action.
        results = flat(*(np.asarray(x).copy() for x in arguments))
        jax.tree.map(lambda output, x: np.copyto(np.asarray(output), x), outputs, results)

    @custom_vmap
    def call(*arguments: Array) -> Any:
        batched = jax.tree.map(lambda s: jax.ShapeDtypeStruct(batch + s.shape, s.dtype), shapes)
        if jax.default_backend() == "cpu":  # whose buffers are the host's, at a tenth of the cost
            return buffer_callback(in_place, batched, has_side_effect=True)(*arguments)
        return io_callback(flat, batched, *arguments)

    @call.def_vmap
    def _(size: int, is_batched: list[bool], *arguments: Array) -> tuple[Any, Any]:
        whole = [
            x if b else jnp.broadcast_to(x, (size, *x.shape))
            for x, b in zip(arguments, is_batched, strict=True)
        ]
        return _on_host(function, shapes, (size, *batch))(*whole), jax.tree.map(
            lambda _: True, shapes
        )

    return call
