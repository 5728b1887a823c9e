"""The wrappers round a Gymnasium environment, and the changes that we make to one."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

HARMLESS = (TimeLimit, OrderEnforcing, PassiveEnvChecker)  # which change no transition


def wrappers_of(env: Any) -> list[Any]:
    """The outermost first."""
    return [env, *wrappers_of(env.env)] if isinstance(env, gymnasium.Wrapper) else []


def time_limits(env: gymnasium.Env) -> list[Any]:
    """Those that count the agent's own steps. A wrapper outside one may take several at once."""
    outermost = itertools.takewhile(lambda wrapper: type(wrapper) in HARMLESS, wrappers_of(env))
    return [wrapper for wrapper in outermost if type(wrapper) is TimeLimit]


def without_time_limit(make: Callable[..., gymnasium.Env], **options: Any) -> gymnasium.Env:
    """The training loop applies the limit, which is then a setting."""
    env = make(**options)
    for wrapper in time_limits(env):
        wrapper._max_episode_steps = math.inf
    return env


def rendering(make: Callable[..., gymnasium.Env], takes_render_mode: bool) -> gymnasium.Env:
    env = make(render_mode="rgb_array") if takes_render_mode else make()
    env.unwrapped.render_mode = "rgb_array"
    return env
