"""The small tasks on which estimation bias was first shown."""

from typing import Annotated

import jax.numpy as jnp
import numpy as np
from msgspec import Meta

from jaxrl_bias.core.settings import Fraction, NonNegative, Scalar, Size
from jaxrl_bias.envs.finite import Finite, few_starts
from jaxrl_bias.envs.tables import Tables, make_tables

# (how many such bets, pockets covered, net win)
_BETS = [
    (38, 1, 35), (58, 2, 17), (15, 3, 11), (24, 4, 8),
    (12, 5, 6), (11, 6, 5), (6, 12, 2), (6, 18, 1),
]  # fmt: skip
_POCKETS = 38


class Chain(Finite):
    """From A, action 0 leads to B and action 1 ends. B's actions all pay N(mean, std²) and end."""

    discount: Fraction = 1.0
    mean: float = -0.2
    std: NonNegative = 1.0
    actions: Size = 10

    def tables(self) -> Tables:
        return _chains([self.mean], self.std, self.actions)


class MetaChain(Finite):
    """Each episode starts in one of several chains. State i is A of chain i; the Bs follow."""

    discount: Fraction = 1.0
    means: Annotated[tuple[float, ...], Meta(min_length=1)] = (-0.6, -0.4, -0.2, 0.2, 0.4, 0.6)
    std: NonNegative = 1.0
    actions: Size = 10

    def tables(self) -> Tables:
        return _chains(self.means, self.std, self.actions)

    def start_states(self) -> tuple[int, ...]:
        return few_starts(np.ones(len(self.means)))


class GridWorld(Finite):
    """Cross a square grid to the far corner. Steps pay −12 or +10; acting in the goal pays +5."""

    discount: Fraction = 0.95
    size: Annotated[int, Meta(ge=2, le=1_000)] = 3

    def tables(self) -> Tables:
        cells = np.stack(np.divmod(np.arange(self.size**2), self.size), 1)
        moved = np.clip(cells[:, None] + [(-1, 0), (0, 1), (1, 0), (0, -1)], 0, self.size - 1)
        in_goal = (cells == self.size - 1).all(1)
        return make_tables(
            probability=0.5,
            next_state=moved @ [self.size, 1],
            reward=np.where(in_goal[:, None, None], 5.0, [-12.0, 10.0]),
            terminated=in_goal,
        )


class Roulette(Finite):
    """One state. Action 0 leaves the table; each of the other 170 bets 1 on 38 pockets."""

    discount: Fraction = 0.95

    def tables(self) -> Tables:
        counts, covered, win = np.transpose(_BETS)
        chance = np.r_[1.0, np.repeat(covered / _POCKETS, counts)]
        prize = np.r_[0.0, np.repeat(win, counts)]
        return make_tables(
            probability=np.stack([chance, 1 - chance], 1)[None],
            next_state=0,
            reward=np.stack([prize, -np.ones_like(prize)], 1)[None],
            terminated=(np.arange(len(prize)) == 0)[None],
        )


def _chains(means: object, std: Scalar, actions: int) -> Tables:
    means = jnp.asarray(means, jnp.float32)
    chains = len(means)
    # In JAX and not in NumPy, so that the size can be checked before anything is allocated.
    state, action = jnp.arange(2 * chains)[:, None], jnp.arange(max(actions, 2))[None]
    at_b = state >= chains
    return make_tables(
        next_state=chains + state % chains,
        reward=jnp.concatenate([jnp.zeros(chains), means]),
        reward_std=at_b * jnp.asarray(std),
        terminated=at_b | (action != 0),
        legal=action < jnp.where(at_b, actions, 2),
        start=~at_b[:, 0] / chains,
    )
