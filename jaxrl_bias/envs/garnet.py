"""Random finite MDPs, for testing a claim on a population of tasks."""

import numpy as np

from jaxrl_bias.core.errors import require
from jaxrl_bias.core.settings import Count, Fraction, NonNegative, Size, Whole
from jaxrl_bias.envs.base import Spaces
from jaxrl_bias.envs.finite import Finite, require_size
from jaxrl_bias.envs.tables import Tables, make_tables


class Garnet(Finite):
    """A random MDP. Each pair leads to `branching` states, and has a Gaussian mean reward."""

    discount: Fraction = 0.95
    time_limit: Count = 100
    states: Count = 20
    actions: Size = 4
    branching: Count = 3
    reward_std: NonNegative = 1.0
    seed: Whole = 0  # of the task, and not of a run

    @property
    def spaces(self) -> Spaces:
        return Spaces("index", (self.states,), self.actions)

    def tables(self) -> Tables:
        require(self.branching <= self.states, "branching must be at most states")
        require_size(self.states * self.actions * self.branching)
        random = np.random.RandomState(self.seed)  # whose draws NumPy promises never to change
        pairs = self.states, self.actions
        return make_tables(
            reward=random.standard_normal(pairs),
            probability=random.dirichlet(np.ones(self.branching), pairs),
            next_state=self._distinct_states(random),
            reward_std=self.reward_std,
        )

    def _checked_tables(self) -> Tables:
        return self.tables()  # under jit, each seed would be compiled

    def _distinct_states(self, random: np.random.RandomState) -> np.ndarray:
        pairs = self.states, self.actions
        if 2 * self.branching > self.states:
            return random.random((*pairs, self.states)).argsort(kind="stable")[
                ..., : self.branching
            ]
        drawn = np.sort(random.randint(self.states, size=(*pairs, self.branching), dtype=np.int32))
        while (is_repeat := np.diff(drawn, prepend=-1) == 0).any():
            drawn[is_repeat] = random.randint(self.states, size=is_repeat.sum(), dtype=np.int32)
            drawn.sort()
        return drawn
