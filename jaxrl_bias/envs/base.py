"""The one interface that the training loop sees of any environment."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_bias.core.control import select
from jaxrl_bias.core.errors import UserError
from jaxrl_bias.core.randomness import normal
from jaxrl_bias.core.settings import Count, Fraction, NonNegative, Scalar, Settings


class Spaces(NamedTuple):
    """What an agent must know of an environment to shape itself."""

    # index: a state's number. grid: zeros and ones [height, width, channels].
    # frames: the last few screens, uint8 [frames, height, width].
    observations: Literal["index", "vector", "grid", "frames"]
    shape: tuple[int, ...]  # for an index, (states,)
    actions: int  # how many; if continuous, how many dimensions, each in [-1, 1]
    continuous: bool = False
    factors: tuple[int, ...] = ()  # the choices that make up an index, if there are several

    def blank_observation(self) -> Array:
        dtype = {"index": jnp.int32, "vector": jnp.float32, "grid": bool, "frames": jnp.uint8}
        return jnp.zeros(
            () if self.observations == "index" else self.shape, dtype[self.observations]
        )

    def text(self) -> str:
        seen = "states" if self.observations == "index" else "observed numbers"
        actions = "continuous actions" if self.continuous else "actions"
        sizes = " × ".join(map(str, self.factors or self.shape))
        return f"{sizes} {seen} and {self.actions} {actions}"

    def blank_action(self) -> Array:
        return jnp.zeros(self.actions) if self.continuous else jnp.int32(0)


class Outcome(NamedTuple):
    """What follows an action. The observation is the real next one, never a reset's."""

    observation: Array
    reward: Array  # what the agent learns from
    score: Array  # the raw reward, which `return` adds up
    terminated: Array  # nothing is bootstrapped past this step
    over: Array  # the episode has ended: not at a lost life, but also when the task truncates it


class Environment(Settings):
    """A task. The training loop applies the time limit."""

    discount: Fraction = 0.99
    time_limit: Count = 1_000
    reward_noise: NonNegative | None = None

    name: ClassVar[str] = ""  # of a third party's task
    is_pure = True  # False for simulators that live on the host
    may_truncate = False  # whether it can cut an episode short by itself, at any step
    has_users_code = False  # which its name does not show

    @classmethod
    def for_settings(cls, settings: Mapping[str, Any]) -> type["Environment"]:
        """The class that takes these settings. A third party's task has one for its arguments."""
        return cls

    @property
    def spaces(self) -> Spaces:
        raise NotImplementedError

    def implied(self) -> dict[str, Any]:
        """The settings that only say what a third party's task does anyway."""
        return {}

    def discount_gap(self) -> Scalar:
        """One minus the discount."""
        return 1 - self.discount

    def prepare(self) -> "Environment":
        """The form that runs, with whatever all seeds share computed once."""
        return self

    def reset(self, key: Array) -> tuple[Any, Array]:
        """A first state and observation."""
        raise NotImplementedError

    def awake(self, state: Any, is_awake: Scalar) -> Any:
        """Unless `is_awake`, the next step's outcome is not used, and a simulator must skip it."""
        return state

    def send(self, state: Any, action: Array, key: Array) -> Any:
        """Begin a step. A pure environment finishes it too, and returns its state and `Outcome`."""
        raise NotImplementedError

    def receive(self, pending: Any) -> tuple[Any, Outcome]:
        return pending

    def restart(self, state: Any, observation: Array, over: Array, key: Array) -> tuple[Any, Array]:
        """A new episode where the last is `over`, and no change elsewhere."""
        return select(over, self.reset(key), (state, observation))

    def native_action(self, action: Array) -> Array:
        """An agent's action in the task's own units."""
        return action

    def learning_reward(self, outcome: Outcome, key: Array) -> Array:
        if self.reward_noise is None:
            return outcome.reward
        return outcome.reward + self.reward_noise * normal(key)

    def close(self, state: Any) -> None:
        """Free what `reset` took."""

    def host_bytes(self) -> int:
        """Of one simulator on the host."""
        return 0

    def simulator_version(self) -> str | None:
        """What identifies the code that runs on the host. None if nothing can."""
        return ""

    def for_rendering(self) -> "Environment":
        """The prepared form that has a `frame`."""
        raise UserError("the task cannot be rendered")

    def frame(self, state: Any, observation: Array) -> np.ndarray:
        """A picture, uint8 [height, width, 3]."""
        raise NotImplementedError

    def return_range(self) -> tuple[Array, Array] | None:
        """Bounds on the return of any pair under an optimal policy, if they are known."""
        return None

    def legal(self, observation: Array) -> Array:
        """A mask of the discrete actions allowed."""
        return jnp.ones(self.spaces.actions, bool)


def from_unit_range(action: Array, low: Scalar, high: Scalar) -> Array:
    """An action in [-1, 1], within a task's own bounds."""
    return low + (action + 1) * (jnp.asarray(high) - low) / 2
