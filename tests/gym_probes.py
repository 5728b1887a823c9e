"""Tiny Gymnasium environments whose values are known. Workers import this, so it needs no JAX."""

import os
import time
from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces


class Fleeting(gymnasium.Env):
    """The twin of `probes.Fleeting`. It truncates by itself, and objects to being misused."""

    observation_space = spaces.Box(0.0, 1.0, (1,))
    action_space = spaces.Discrete(2, start=5)

    def __init__(self, pay=1, noise=0.0, ending=0.1, length=1_000, strict=False):
        self.pay, self.noise, self.ending, self.length, self.strict = (
            pay,
            noise,
            ending,
            length,
            strict,
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.is_over = 0, False
        return self.seen(), {}

    def step(self, action):
        assert self.action_space.contains(action) and not self.is_over
        self.time += 1
        terminated, truncated = self.np_random.random() < self.ending, self.time >= self.length
        self.is_over = terminated or (truncated and self.strict)
        return self.seen(), self.reward(action), terminated, truncated, {}

    def seen(self):
        return np.zeros(1, np.float32)

    def reward(self, action):
        return self.pay + self.noise * self.np_random.normal()


class Clock(Fleeting):
    """Shows which of the first four steps this is."""

    observation_space = spaces.Box(0.0, 1.0, (4,))

    def seen(self):
        return np.float32(np.arange(4) == self.time)


class RichStart(Fleeting):
    """Only the first step pays, so bootstrapping from a reset's observation would show."""

    def seen(self):
        return np.full(1, self.time > 0, np.float32)

    def reward(self, action):
        return self.time == 1


class Slow(Fleeting):
    """Leaves the number of its process in the working directory."""

    def step(self, action):
        time.sleep(0.001)
        open(f"{os.getpid()}.pid", "w").close()  # noqa: PTH123
        return super().step(action)


class Fragile(Fleeting):
    def __init__(self, breaks=False, **options):
        super().__init__(**options)
        self.breaks, self.steps = breaks, 0

    def reward(self, action):
        self.steps += 1
        return {}["wheel"] if self.breaks and self.steps > 30 else 1.0


class Corridor(gymnasium.Env):
    """Walk to the goal, which is at either end. Each step costs 1."""

    metadata: ClassVar = {"render_modes": ["rgb_array"]}
    action_space = spaces.Discrete(3, start=-1)

    def __init__(self, size, render_mode=None):
        self.size, self.render_mode = size, render_mode
        self.observation_space = spaces.Dict(
            place=spaces.Discrete(2 * size + 1, start=-size), goal=spaces.MultiDiscrete([2])
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal, self.time = 0, self.np_random.integers(2), 0
        return self.seen(), {}

    def step(self, action):
        self.place, self.time = np.clip(self.place + action, -self.size, self.size), self.time + 1
        is_there = self.place == (2 * self.goal - 1) * self.size
        return self.seen(), -1, is_there, self.time >= 10 * self.size, {}

    def seen(self):
        return {"place": self.place, "goal": np.array([self.goal])}

    def render(self):
        assert self.render_mode == "rgb_array"
        row = 255 * np.uint8(np.arange(-self.size, self.size + 1) == self.place)
        return np.tile(row[None, :, None], (2, 1, 3))


def doubled_lake(is_slippery=False):
    lake = gymnasium.make("FrozenLake-v1", desc=["SG"], is_slippery=is_slippery)
    return gymnasium.wrappers.TransformReward(lake, lambda reward: 2 * reward)
