"""envpool's tasks, with their options as settings."""

import functools
import warnings
from importlib import metadata
from typing import Annotated, Any, ClassVar

import jax.numpy as jnp
import numpy as np

from jaxrl_bias.core.errors import UserError, match_name, require
from jaxrl_bias.core.settings import STATIC, Fraction, Whole
from jaxrl_bias.envs.base import Environment, Outcome, Spaces
from jaxrl_bias.envs.foreign import Adapted, Signature, Source
from jaxrl_bias.envs.hosted import Hosted
from jaxrl_bias.simulators import pools
from jaxrl_bias.simulators.envpool_pool import EnvpoolPool, library
from jaxrl_bias.simulators.spaces import require_actable, require_observable

_NO_LIMIT = 2**28  # the loop applies time limits, and an evaluation rolls on past them
_POOL_OPTIONS = {
    "num_envs", "batch_size", "num_threads", "max_num_players", "thread_affinity_offset",
    "base_path", "seed", "gym_reset_return_info", "max_episode_steps", "reward_threshold",
}  # fmt: skip
# These end by a clock of their own, or pay by the time left, which a few steps would not show.
_TIMED_FAMILIES = ("envpool.highway", "envpool.jumanji", "envpool.minigrid")
_PROBED_STEPS = 3


class Envpool(Hosted):
    """An envpool task. Its own options are settings, though each value compiles anew."""

    _changed: ClassVar[dict[str, Any]]
    _reads_its_limit: ClassVar[bool]

    def check(self) -> None:
        super().check()
        require(
            self.finite_horizon or not self._reads_its_limit,
            f"{self.name} depends on its time limit, so finite_horizon must be true",
        )

    def simulator_version(self) -> str:
        return metadata.version("envpool")

    def _opener(self) -> pools.Opener:
        task = self.name.removeprefix("envpool/")
        return functools.partial(EnvpoolPool, task, self._options(), self._factors())

    def _options(self) -> dict[str, Any]:
        limit = min(self.time_limit, _NO_LIMIT) if self.finite_horizon else _NO_LIMIT
        rendering = {"render_mode": "rgb_array"} if self._renders else {}
        return self._changed | rendering | {"max_episode_steps": limit}


class Atari(Envpool):
    """A game under DQN's protocol. Clipping and lost lives shape learning, but never the score."""

    sticky_actions: Annotated[Fraction, STATIC] = 0.0
    noop_max: Whole = 30
    use_fire_reset: bool = False
    clip_rewards: bool = True
    life_loss_terminal: bool = True

    @property
    def spaces(self) -> Spaces:
        return Spaces("frames", self.observation_space.shape, int(self.action_space.n))

    def _outcome(self, step: Any) -> Outcome:
        reward = jnp.sign(step.reward) if self.clip_rewards else step.reward
        terminated = step.terminated | (step.life_lost & self.life_loss_terminal)
        return Outcome(step.observation, reward, step.reward, terminated, step.terminated)

    def _options(self) -> dict[str, Any]:
        return super()._options() | {
            "repeat_action_probability": self.sticky_actions,
            # envpool crashes at 0. At 1 every game begins alike, after the frame of its reset.
            "noop_max": max(self.noop_max, 1),
            "use_fire_reset": self.use_fire_reset,
        }


def envpool_class(task: str) -> type[Environment]:
    return _source(match_name(task, library().list_all_envs(), "envpool task")).unmade


@functools.cache
def _source(task: str) -> Source:
    try:
        config = library().make_spec(task).config._asdict()
    except ImportError as error:
        raise UserError(f"cannot make envpool/{task}: {error}") from error
    require(config["max_num_players"] == 1, f"envpool/{task} is a game for several players")
    is_atari = "noop_max" in config
    offered = {"full_action_space"} if is_atari else config.keys() - _POOL_OPTIONS
    options = {k: v for k, v in config.items() if k in offered and np.isscalar(v)}

    def adapt(changed: dict[str, Any]) -> Adapted:
        spec = library().make_spec(task, **changed)
        with warnings.catch_warnings(action="ignore"):  # that bounds in float64 are rounded
            spaces = spec.observation_space, spec.action_space
        if not is_atari:
            require_observable(spaces[0])
            require_actable(spaces[1])
        is_timed = not is_atari and _depends_on_its_limit(task, spaces[1].shape)
        limit = {"time_limit": config["max_episode_steps"], "finite_horizon": is_timed}
        own = {"observation_space": spaces[0], "action_space": spaces[1], "_changed": changed}
        return Adapted(Atari if is_atari else Envpool, own | limit | {"_reads_its_limit": is_timed})

    return Source(f"envpool/{task}", Signature(options), adapt)


@functools.cache
def _depends_on_its_limit(task: str, action_shape: tuple[int, ...]) -> bool:
    """Whether it plays otherwise with no time limit, as one that observes its own clock does."""

    def play(**options: int) -> list[np.ndarray]:
        pool = EnvpoolPool(task, options, (), 1)
        seen = [pool.start(np.zeros(1, int))]
        for _ in range(_PROBED_STEPS):
            pool.send(np.zeros((1, *action_shape)), np.ones(1, bool))
            seen += [np.array(x) for x in pool.receive()[:2]]
        return seen

    own, unlimited = play(), play(max_episode_steps=_NO_LIMIT)
    is_same = all(np.allclose(a, b, equal_nan=True) for a, b in zip(own, unlimited, strict=True))
    return not is_same or library().registration.registry.specs[task][0] in _TIMED_FAMILIES
