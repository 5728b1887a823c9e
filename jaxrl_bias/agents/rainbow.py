"""Rainbow, which is DQN with every switch on."""

from typing import Any

from jaxrl_bias.agents import dqn_defaults
from jaxrl_bias.agents.deep import Optimizer
from jaxrl_bias.agents.dqn import DQN
from jaxrl_bias.agents.q_network import CONVOLUTIONS
from jaxrl_bias.envs.base import Spaces


class Rainbow(DQN):
    """Double selection, duelling, noisy layers, C51, three-step returns and prioritised replay."""

    double: bool = True
    dueling: bool = True
    noisy: bool = True
    noise_scale: float = 0.1
    categorical: bool = True
    prioritized: bool = True
    n_step: int = 3
    optimizer: Optimizer = "adam"

    def _defaults(self, spaces: Spaces) -> dict[str, Any]:
        defaults = dqn_defaults.usual(spaces) | {"optimizer_epsilon": 1.5e-4}
        if self.noisy and spaces.observations in CONVOLUTIONS:
            defaults |= dqn_defaults.BY_NOISE_ALONE
        return defaults | (dqn_defaults.RAINBOW_ON_ATARI if spaces.observations == "frames" else {})
