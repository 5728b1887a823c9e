"""A pool of Gymnasium's simulators: in this process, or shared out among workers."""

import functools
import math
import multiprocessing
import signal
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from jaxrl_bias.core.cores import usable_cores
from jaxrl_bias.core.errors import TaskError, users_traceback
from jaxrl_bias.core.integers import ceil_div
from jaxrl_bias.simulators.pools import Step
from jaxrl_bias.simulators.spaces import as_action, encode

_WAIT, _START, _STEP, _RESTART = range(4)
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
        members = min(size, usable_cores()) if in_workers else 1
        makers: Any = [functools.partial(_Member, recipe, ceil_div(size, members))] * members
        envs: Any = _workers(makers) if in_workers else SyncVectorEnv(makers, copy=False)
        self.envs: Any = envs
        self.in_workers, self.commands = in_workers, np.zeros(envs.action_space.shape)
        self.rows = self.commands.reshape(-1, self.commands.shape[2])[:size]  # a view of them

    def start(self, seeds: np.ndarray) -> np.ndarray:
        self.rows[:, 1] = seeds
        self._begin(_START)
        return self.receive().observation

    def send(self, actions: np.ndarray, awake: np.ndarray) -> None:
        self.rows[:, 1:] = actions.reshape(len(actions), -1)
        self._begin(np.where(awake, _STEP, _WAIT))

    def receive(self) -> Step:
        replies, *_, info = (
            self.envs.step_wait() if self.in_workers else self.envs.step(self.commands)
        )
        if "failure" in info:
            raise TaskError(info["failure"][info["_failure"]][0])
        rows = replies.reshape(-1, replies.shape[2])[: len(self.rows)]
        terminated, truncated = rows[:, -2] > 0, rows[:, -1] > 0
        return Step(rows[:, :-3], rows[:, -3], terminated, truncated, np.zeros_like(terminated))

    def restart(self, over: np.ndarray) -> np.ndarray:
        self._begin(np.where(over, _RESTART, _WAIT))
        return self.receive().observation[over]

    def render(self) -> np.ndarray:
        return self.envs.render()[0]

    def close(self) -> None:
        with suppress(EOFError, OSError):  # a worker has died, which was reported when it did
            self.envs.close()

    def _begin(self, commands: np.ndarray | int) -> None:
        self.rows[:, 0] = commands
        if self.in_workers:
            self.envs.step_async(self.commands)


class _Member(gymnasium.Env):
    """Some simulators, as one member of a vector environment.

    That steps all of its members and resets any that ends, where we must hold some simulators back
    and play others on. So the action is a command for each, and the observation is their replies.
    """

    def __init__(self, recipe: Recipe, count: int) -> None:
        seen = 1 if recipe.factors else gymnasium.spaces.flatdim(recipe.observations)
        commands = count, 1 + math.prod(recipe.actions.shape)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (count, seen + 3))
        self.action_space = gymnasium.spaces.Box(-np.inf, np.inf, commands, np.float64)
        self.replies, self.metadata = np.zeros((count, seen + 3), np.float32), {}
        self.simulators = [_Simulator(recipe, reply) for reply in self.replies]
        if multiprocessing.current_process().name.startswith("Worker<"):
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the sweep, which must save

    def step(self, commands: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        try:
            for simulator, command in zip(self.simulators, commands, strict=True):
                simulator.obey(int(command[0]), command[1:])
        except Exception as error:
            return self.replies, 0.0, False, False, {"failure": users_traceback(error)}
        return self.replies, 0.0, False, False, {}

    def render(self) -> Any:
        return self.simulators[0].env.render()

    def close(self) -> None:
        for simulator in self.simulators:
            simulator.close()


class _Simulator:
    """The user's environment. It writes its observation, reward and two flags into `reply`."""

    def __init__(self, recipe: Recipe, reply: np.ndarray) -> None:
        self.recipe, self.reply = recipe, reply
        self.env: Any = None

    def obey(self, command: int, numbers: np.ndarray) -> None:
        if command == _START:  # with a new one, so that nothing is left of what the last remembered
            self.close()
            self.env = self.recipe.make()
            self._begin(self.env.reset(seed=int(numbers[0])))
        elif command == _RESTART:
            self._begin(self.env.reset())
        elif command == _STEP and self.is_cut:
            # Only an evaluation plays on past a truncation. If that fails, its return is unknown.
            self.reply[-3:] = np.nan, True, False
            with suppress(Exception):
                self._step(numbers)
        elif command == _STEP:
            self._step(numbers)

    def close(self) -> None:
        if self.env is not None:
            self.env.close()

    def _begin(self, results: Any) -> None:
        if not (
            isinstance(results, tuple)
            and len(results) == 2
            and isinstance(results[1], Mapping | None)
        ):
            raise TypeError("reset must return the observation and a dict of info")
        self.age, self.is_cut = 0, False
        self.reply[:-3] = encode(self.recipe.observations, results[0], self.recipe.factors)

    def _step(self, numbers: np.ndarray) -> None:
        recipe = self.recipe
        results = self.env.step(as_action(recipe.actions, numbers.reshape(recipe.actions.shape)))
        if len(results) != 5:
            raise TypeError("step must return observation, reward, terminated, truncated and info")
        reward, terminated, truncated = (np.asarray(x).item() for x in results[1:4])
        self.reply[:-3] = encode(recipe.observations, results[0], recipe.factors)
        self.age += 1
        self.is_cut |= bool(truncated) or self.age >= recipe.time_limit
        is_end = bool(terminated) or (self.is_cut and recipe.finite_horizon)
        self.reply[-3:] = float(reward), is_end, bool(truncated)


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
