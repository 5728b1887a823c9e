"""A pool of Gymnasium's simulators: in this process, or each in a worker of its own."""

import functools
import math
import multiprocessing
import signal
import sys
import threading
import time
import types
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from jaxrl_bias.core.errors import TaskError, users_traceback
from jaxrl_bias.simulators.pools import Step
from jaxrl_bias.simulators.spaces import as_action, encode

_WAIT, _STEP, _RESTART = range(3)
_SLOW_SECONDS = 5e-4  # of a step: several times what a message to a worker and back takes
_TIMED_STEPS = 5
_starting = threading.Lock()


class Recipe(NamedTuple):
    """All that a worker needs to know of a task."""

    make: Callable[[], gymnasium.Env]
    observations: Any
    actions: Any
    factors: tuple[int, ...]
    time_limit: int
    finite_horizon: bool


class GymnasiumPool:
    def __init__(self, recipe: Recipe, in_workers: bool, size: int) -> None:
        makers: Any = [functools.partial(_Simulator, recipe)] * size
        self.envs: Any = _workers(makers) if in_workers else SyncVectorEnv(makers)
        self.commands, self.in_workers = (
            np.zeros((size, 1 + math.prod(recipe.actions.shape))),
            in_workers,
        )

    def start(self, seeds: np.ndarray) -> np.ndarray:
        return _step_of(*self.envs.reset(seed=seeds.tolist())).observation

    def send(self, actions: np.ndarray, awake: np.ndarray) -> None:
        self.commands[:, 1:] = actions.reshape(len(actions), -1)
        self._begin(np.where(awake, _STEP, _WAIT))

    def receive(self) -> Step:
        rows, *_, info = self.envs.step_wait() if self.in_workers else self.envs.step(self.commands)
        return _step_of(rows, info)

    def restart(self, over: np.ndarray) -> np.ndarray:
        self._begin(np.where(over, _RESTART, _WAIT))
        return self.receive().observation[over]

    def render(self) -> np.ndarray:
        return self.envs.render()[0]

    def close(self) -> None:
        with suppress(EOFError, OSError):  # a worker has died, which was reported when it did
            self.envs.close()

    def _begin(self, commands: np.ndarray) -> None:
        self.commands[:, 0] = commands
        if self.in_workers:
            self.envs.step_async(self.commands)


def is_slow(make: Callable[[], gymnasium.Env]) -> bool:
    """Whether workers would repay their messages. An error is left for training to report."""
    seconds = []
    with suppress(Exception), closing(make()) as env:
        env.reset(seed=0)
        for _ in range(_TIMED_STEPS):
            action, began = env.action_space.sample(), time.perf_counter()
            _, _, terminated, truncated, _ = env.step(action)
            seconds.append(time.perf_counter() - began)
            if terminated or truncated:
                env.reset()
    return min(seconds, default=0) > _SLOW_SECONDS


class _Simulator(gymnasium.Env):
    """The user's environment, as a vector environment sees it.

    A vector environment steps all of its members and resets any that ends, where we must hold some
    back and play others on. So the action is a command, and the observation is the whole reply.
    """

    def __init__(self, recipe: Recipe) -> None:
        size = 1 if recipe.factors else gymnasium.spaces.flatdim(recipe.observations)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (size + 3,))
        self.action_space = gymnasium.spaces.Box(
            -np.inf, np.inf, (1 + math.prod(recipe.actions.shape),), np.float64
        )
        self.recipe, self.metadata, self.reply = recipe, {}, np.zeros(size + 3, np.float32)
        self.env: Any = None
        if multiprocessing.current_process().name.startswith("Worker<"):
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the sweep, which must save

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        """With a new environment, so that nothing is left of what the last one remembered."""
        try:
            self.close()
            self.env = self.recipe.make()
            self._restart(seed)
        except Exception as error:
            return self.reply, {"failure": users_traceback(error)}
        return self.reply, {}

    def step(self, command: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        info = {}
        try:
            if command[0] == _RESTART:
                self._restart(None)
            elif command[0] == _STEP:
                self._step(command[1:].reshape(self.recipe.actions.shape))
        except Exception as error:
            if command[0] == _STEP and self.is_cut:
                # Only an evaluation plays on past a truncation. Its return is then unknown.
                self.reply[-3:] = np.nan, True, False
            else:
                info["failure"] = users_traceback(error)
        return self.reply, 0.0, False, False, info

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        if self.env is not None:
            self.env.close()

    def _restart(self, seed: int | None) -> None:
        self.age, self.is_cut = 0, False
        observation, _ = self.env.reset() if seed is None else self.env.reset(seed=seed)
        self.reply[:-3] = encode(self.recipe.observations, observation, self.recipe.factors)

    def _step(self, numbers: np.ndarray) -> None:
        recipe = self.recipe
        observation, *outcome, _ = self.env.step(as_action(recipe.actions, numbers))
        reward, terminated, truncated = (np.asarray(x).item() for x in outcome)
        self.reply[:-3] = encode(recipe.observations, observation, recipe.factors)
        self.age += 1
        self.is_cut |= bool(truncated) or self.age >= recipe.time_limit
        is_end = bool(terminated) or (self.is_cut and recipe.finite_horizon)
        self.reply[-3:] = float(reward), is_end, bool(truncated)


def _step_of(rows: np.ndarray, info: dict[str, Any]) -> Step:
    if "failure" in info:
        raise TaskError(info["failure"][info["_failure"]][0])
    terminated, truncated = rows[:, -2] > 0, rows[:, -1] > 0
    return Step(rows[:, :-3], rows[:, -3], terminated, truncated, np.zeros_like(terminated))


def _workers(makers: list[Callable[[], gymnasium.Env]]) -> AsyncVectorEnv:
    """Spawned, since a fork of JAX's threads can deadlock."""
    with _starting, _without_main():
        return AsyncVectorEnv(makers, shared_memory=False, context="spawn")


@contextmanager
def _without_main() -> Iterator[None]:
    """Else each worker would run the user's script again. Its classes are sent by value anyway."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
