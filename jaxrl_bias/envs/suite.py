"""The tasks that `score` uses, each of which isolates one difficulty. docs/scoring.md has them all.

A released task never changes, since scores must stay comparable. A new one gets a new version.
"""

from typing import Annotated, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from msgspec import Meta

from jaxrl_bias.core.errors import match_name
from jaxrl_bias.core.settings import STATIC, Count, Fraction, NonNegative, Size
from jaxrl_bias.envs.finite import Finite, Solved, require_size
from jaxrl_bias.envs.garnet import Garnet
from jaxrl_bias.envs.tables import Tables, make_tables

_RARE = 0.1  # the chance of a skewed reward's long tail


class SuiteTask(Finite):
    """Padded with unreachable states and illegal actions, so that all compile to one program."""

    time_limit: Count = 50
    padded_shape: ClassVar[tuple[int, int, int]] = (24, 32, 2)  # states, actions, outcomes

    def own_tables(self) -> Tables:
        raise NotImplementedError

    def tables(self) -> Tables:
        tables = self.own_tables()
        missing = np.maximum(np.subtract(self.padded_shape, tables.probability.shape), 0)
        return jax.tree.map(lambda x: jnp.pad(x, [(0, n) for n in missing[: x.ndim]]), tables)

    def prepare(self) -> Solved:
        solved = super().prepare()
        return solved.replace(successors=np.arange(solved.spaces.shape[0], dtype=np.int32))


class Both(SuiteTask):
    """Take a noisy gamble or leave it. Half are worth taking, so either bias loses.

    An episode starts before one of the gambles. Action 0 takes it and action 1 ends with nothing.
    A gamble lasts `length` steps. At each, one action pays its mean and the rest −|mean|.
    """

    name = "suite/both-v1"
    discount: Fraction = 1.0
    means: Annotated[tuple[float, ...], Meta(min_length=1), STATIC] = (-0.4, -0.2, 0.2, 0.4)
    std: Annotated[NonNegative, STATIC] = 1.0
    actions: Annotated[int, Meta(ge=2, le=100_000)] = 8
    length: Size = 1
    skewed: bool = False  # a good gamble wins rarely and much, and a bad one loses so

    def own_tables(self) -> Tables:
        gambles = len(self.means)
        states = gambles * (self.length + 1)
        require_size(states * self.actions * 2)
        state, action = np.arange(states)[:, None, None], np.arange(self.actions)[:, None]
        stage, mean = state // gambles, np.array(self.means)[state % gambles]
        is_playing = stage > 0
        reward = np.where(action == 0, mean, -np.abs(mean))
        odds = np.sqrt((1 - _RARE) / _RARE)
        tails = np.sign(mean) * self.std * np.array([odds, -1 / odds])  # of mean 0, variance std²
        return make_tables(
            probability=np.array([[[_RARE, 1 - _RARE]]]),
            next_state=(state + gambles) % states,
            reward=is_playing * (reward + self.skewed * tails),
            reward_std=is_playing * self.std * (not self.skewed),
            terminated=np.where(is_playing, stage == self.length, action != 0),
            legal=is_playing | (action < 2),
            start=~is_playing.ravel() / gambles,
        )


class Optimism(Both):
    """No gamble is worth taking, so overestimating loses."""

    name = "suite/optimism-v1"
    means = (-0.4, -0.2)


class Pessimism(Both):
    """Every gamble is worth taking, so underestimating loses."""

    name = "suite/pessimism-v1"
    means = (0.2, 0.4)


class Actions(Both):
    """Gambles with four times the actions."""

    name = "suite/actions-v1"
    actions = 32


class Noise(Both):
    """Gambles with three times the noise."""

    name = "suite/noise-v1"
    std = 3.0


class Skew(Both):
    """Gambles whose worth lies in their rare rewards."""

    name = "suite/skew-v1"
    skewed = True


class Horizon(Both):
    """Gambles of eleven steps, along which a bias adds up."""

    name = "suite/horizon-v1"
    means = (-0.2, 0.2)
    actions = 4
    length = 11


class Network(Both):
    """Gambles of three steps, for a Q-network."""

    name = "suite/network-v1"
    means = (-0.4, 0.4)
    actions = 4
    length = 3
    padded_shape = (0, 0, 0)


class Random(SuiteTask):
    """Three random MDPs that never end. An episode starts in one of them."""

    name = "suite/random-v1"
    discount: Fraction = 0.9

    def own_tables(self) -> Tables:
        count, states = 3, 8
        parts = (Garnet(states=states, branching=2, seed=seed).tables() for seed in range(count))
        moved = [
            part._replace(next_state=part.next_state + i * states, start=part.start / count)
            for i, part in enumerate(parts)
        ]
        return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *moved)


TASKS = {
    task.name: task
    for task in (Optimism, Pessimism, Both, Actions, Noise, Skew, Horizon, Random, Network)
}


def suite_class(task: str) -> type[SuiteTask]:
    return TASKS[match_name(f"suite/{task}", TASKS, "task")]


def short_name(task: str) -> str:
    return task.removeprefix("suite/").rpartition("-")[0]
