"""What a few steps show of a Gymnasium environment. An exception is left for training to report."""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils.env_checker import data_equivalence

_SLOW_SECONDS = 5e-4  # of a step: several times what a message to a worker and back takes
_STEPS = 5


def is_slow(make: Callable[[], gymnasium.Env]) -> bool:
    """Whether workers would repay their messages."""
    with suppress(Exception), closing(make()) as env:
        return min(_play(env)[1]) > _SLOW_SECONDS
    return False


def is_drawn_when_made(make: Callable[[], gymnasium.Env]) -> bool:
    """Whether one of them repeats itself from a seed, and yet a second plays otherwise."""
    with suppress(Exception), closing(make()) as one, closing(make()) as other:
        first, again, second = (_play(env)[0] for env in (one, one, other))
        return data_equivalence(first, again) and not data_equivalence(first, second)
    return False


def _play(env: gymnasium.Env) -> tuple[list[Any], list[float]]:
    """What is seen and paid, and how long each step takes."""
    seen, seconds = [], []
    with _global_generators_seeded():
        env.action_space.seed(0)
        seen.append(gymnasium.spaces.flatten(env.observation_space, env.reset(seed=0)[0]))
        for _ in range(_STEPS):
            action, began = env.action_space.sample(), time.perf_counter()
            observation, reward, terminated, truncated, _ = env.step(action)
            seconds.append(time.perf_counter() - began)
            seen += [gymnasium.spaces.flatten(env.observation_space, observation), np.array(reward)]
            if terminated or truncated:
                env.reset()
    return seen, seconds


@contextmanager
def _global_generators_seeded() -> Iterator[None]:
    pythons, numpys = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(0)
    try:
        yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
