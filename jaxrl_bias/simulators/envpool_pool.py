"""A pool of envpool's simulators, which step in threads of their own."""

import warnings
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate

from jaxrl_bias.core.errors import UserError
from jaxrl_bias.simulators.pools import Step
from jaxrl_bias.simulators.spaces import encode


def library() -> Any:
    try:
        import envpool
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "envpool":
            mend = "run `make setup-envpool` in a checkout, or `pip install envpool`"
        else:
            mend = "on Debian or Ubuntu, run `sudo apt-get install libegl1 libopengl0`"
        raise UserError(f"envpool cannot be imported ({error}); {mend}") from error
    return envpool


class EnvpoolPool:
    def __init__(
        self, task: str, options: dict[str, Any], factors: tuple[int, ...], size: int
    ) -> None:
        self.task, self.options, self.factors, self.size = task, options, factors, size
        self.envs: Any = None

    def start(self, seeds: np.ndarray) -> np.ndarray:
        self.envs = library().make(
            self.task, env_type="gymnasium", num_envs=self.size, seed=seeds.tolist(), **self.options
        )
        with warnings.catch_warnings(action="ignore"):  # that bounds in float64 are rounded
            self.space = self.envs.observation_space
        self.batched_space = (
            self.space if isinstance(self.space, spaces.Box) else batch_space(self.space)
        )
        self.lives, self.stepping = np.zeros(self.size, np.int32), np.arange(0)
        first = self.restart(np.ones(self.size, bool))
        flags = (np.zeros(self.size, bool) for _ in range(3))
        self.last = Step(first.copy(), np.zeros(self.size), *flags)
        return first

    def send(self, actions: np.ndarray, awake: np.ndarray) -> None:
        self.stepping = np.flatnonzero(awake)
        if len(self.stepping):
            self.envs.send(actions[self.stepping], self.stepping)

    def receive(self) -> Step:
        if len(rows := self.stepping):
            observations, rewards, terminated, truncated, info = self.envs.recv()
            lives = info.get("lives", 0)
            self.last.observation[rows], self.last.reward[rows] = (
                self._encoded(observations),
                rewards,
            )
            # envpool is given a time limit only where that is the task's real end.
            self.last.terminated[rows] = terminated | truncated
            self.last.life_lost[rows], self.lives[rows] = lives < self.lives[rows], lives
        return self.last

    def restart(self, over: np.ndarray) -> np.ndarray:
        """Left to itself, envpool would spend a step on the reset, and call it a transition."""
        observations, info = self.envs.reset(np.flatnonzero(over))
        self.lives[over] = info.get("lives", 0)
        return self._encoded(observations)

    def render(self) -> np.ndarray:
        return self.envs.render()[0]

    def close(self) -> None:
        self.envs = None

    def _encoded(self, observations: Any) -> np.ndarray:
        if isinstance(self.space, spaces.Box):
            return observations.reshape(len(observations), -1)
        each = iterate(self.batched_space, observations)
        return np.stack([encode(self.space, one, self.factors) for one in each])
