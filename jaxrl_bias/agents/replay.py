"""Replay on the device, which stores each frame once.

Step t lives in row t % capacity. A transition's next observation is the next row's, and frame
stacks are rebuilt from the rows before. Only a truncation needs more: the episode's last frame,
kept in a ring of its own, which is small if truncations are known to be far apart.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_bias.agents.base import Transition
from jaxrl_bias.core.control import set_row
from jaxrl_bias.core.settings import Scalar
from jaxrl_bias.envs.base import Spaces

GOES_ON, TERMINATED, TRUNCATED, INTERRUPTED = range(4)


class Rows(NamedTuple):
    frames: Array
    actions: Array
    rewards: Array
    endings: Array
    ages: Array  # how many rows back the episode began, up to the depth of a stack
    last_frames: Array
    extras: dict[str, Array]


class Batch(NamedTuple):
    observation: Array
    action: Array
    reward: Array  # the discounted sum over up to n steps
    discount: Array  # of the value at `next_observation`; zero after a termination
    next_observation: Array
    weight: Array  # zero for a transition whose outcome was lost with its simulator
    extras: dict[str, Array]  # what was stored with the first of the n steps
    later_extras: dict[str, Array]  # the discounted sums of what was stored with the others


@dataclass(frozen=True)
class Replay:
    spaces: Spaces
    capacity: int
    truncation_gap: int  # the fewest steps from one truncation to the next
    n_step: int = 1

    @property
    def depth(self) -> int:
        """The frames in an observation."""
        return self.spaces.shape[0] if self.spaces.observations == "frames" else 1

    def init(self, /, **extras: Any) -> Rows:
        """`extras` give the shapes and types of further fields of a row."""
        frame = jax.eval_shape(lambda: self._encode(self.spaces.blank_observation()))
        action = self.spaces.blank_action()
        return Rows(
            frames=jnp.zeros((self.capacity, *frame.shape), frame.dtype),
            actions=jnp.zeros((self.capacity, *action.shape), action.dtype),
            rewards=jnp.zeros(self.capacity),
            endings=jnp.zeros(self.capacity, jnp.uint8),
            ages=jnp.zeros(self.capacity, jnp.uint8),
            last_frames=jnp.zeros(
                (self.capacity // self.truncation_gap + 2, *frame.shape), frame.dtype
            ),
            extras=jax.tree.map(lambda x: jnp.zeros((self.capacity, *x.shape), x.dtype), extras),
        )

    def trimmed(self, rows: Rows, steps: int) -> Rows:
        """Only the rows that the first `steps` steps write and read. Their numbers stay."""
        last_frames = rows.last_frames[: steps // self.truncation_gap + 1]
        return jax.tree.map(lambda x: x[:steps], rows)._replace(last_frames=last_frames)

    def add(self, rows: Rows, transition: Transition, step: Array, /, **extras: Any) -> Rows:
        ending = jnp.select(
            [transition.terminated, transition.over], [TERMINATED, TRUNCATED], GOES_ON
        )
        row, slot, active = step % self.capacity, self._slot(rows, step), transition.active
        frame, last = map(self._encode, (transition.observation, transition.next_observation))
        return Rows(
            frames=set_row(rows.frames, row, frame, active),
            actions=set_row(rows.actions, row, transition.action, active),
            rewards=set_row(rows.rewards, row, transition.reward, active),
            endings=set_row(rows.endings, row, ending, active),
            ages=set_row(rows.ages, row, jnp.minimum(transition.age, self.depth), active),
            last_frames=set_row(rows.last_frames, slot, last, (ending == TRUNCATED) & active),
            extras=set_row(rows.extras, row, extras, active),
        )

    def interrupt(self, rows: Rows, written: Array) -> Rows:
        row = (written - 1) % self.capacity
        goes_on = rows.endings[row] == GOES_ON
        return rows._replace(endings=set_row(rows.endings, row, INTERRUPTED, goes_on))

    def span(self, written: Array) -> tuple[Array, Array]:
        """The first step that can be sampled and the one after the last, once `written` are in."""
        overwritten = written - self.capacity
        return jnp.where(overwritten > 0, overwritten + self.depth - 1, 0), written - self.n_step

    def draw(self, written: Array, count: int, key: Array) -> Array:
        """Uniformly drawn steps."""
        return jax.random.randint(key, (count,), *self.span(written))

    def batch(self, rows: Rows, steps: Array, discount: Scalar) -> Batch:
        return jax.vmap(lambda step: self._transition(rows, step, discount))(steps)

    def _transition(self, rows: Rows, step: Array, discount: Scalar) -> Batch:
        ahead = jnp.arange(self.n_step)
        window = (step + ahead) % self.capacity
        endings = rows.endings[window]
        taken = (endings != GOES_ON).at[-1].set(True).argmax()  # beyond the first
        ending, last = endings[taken], step + taken
        following = jnp.where(
            ending == TRUNCATED,
            rows.last_frames[self._slot(rows, last)],
            rows.frames[(last + 1) % self.capacity],
        )
        discounts = jnp.cumprod(jnp.full(self.n_step + 1, discount).at[0].set(1))
        later = jnp.where((ahead > 0) & (ahead <= taken), discounts[:-1], 0)
        return Batch(
            observation=self._decode(self._stack(rows, step, self.depth)),
            action=rows.actions[window[0]],
            reward=jnp.where(ahead <= taken, discounts[:-1] * rows.rewards[window], 0).sum(),
            discount=jnp.where(ending == TERMINATED, 0, discounts[taken + 1]),
            next_observation=self._decode(
                jnp.concatenate([self._stack(rows, last, self.depth - 1), following[None]])
            ),
            weight=jnp.float32(ending != INTERRUPTED),
            extras=jax.tree.map(lambda x: x[window[0]], rows.extras),
            later_extras=jax.tree.map(lambda x: (later * x[window].T).T.sum(0), rows.extras),
        )

    def _stack(self, rows: Rows, step: Array, depth: int) -> Array:
        """The last `depth` frames up to `step`; an episode's first stands in for any before."""
        back = jnp.minimum(jnp.arange(depth)[::-1], rows.ages[step % self.capacity])
        return rows.frames[(step - back) % self.capacity]

    def _slot(self, rows: Rows, step: Array) -> Array:
        return step // self.truncation_gap % len(rows.last_frames)

    def _encode(self, observation: Array) -> Array:
        match self.spaces.observations:
            case "frames":
                return observation[-1]
            case "grid":
                return jnp.packbits(observation.ravel())
        return observation

    def _decode(self, stack: Array) -> Array:
        shape = self.spaces.shape
        match self.spaces.observations:
            case "frames":
                return stack
            case "grid":
                return jnp.unpackbits(stack[0], count=math.prod(shape)).reshape(shape).astype(bool)
        return stack[0]
