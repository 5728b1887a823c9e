"""Agents: pure functions over a state, each of which takes any rule."""

from jaxrl_bias.agents.base import Agent
from jaxrl_bias.agents.dqn import DQN, Rainbow
from jaxrl_bias.agents.sac import SAC
from jaxrl_bias.agents.tabular import Sarsa, Tabular
from jaxrl_bias.agents.td3 import TD3
from jaxrl_bias.agents.truly_ppo import TrulyPPO

AGENTS: dict[str, type[Agent]] = {
    "tabular": Tabular,
    "sarsa": Sarsa,
    "dqn": DQN,
    "rainbow": Rainbow,
    "sac": SAC,
    "td3": TD3,
    "truly_ppo": TrulyPPO,
}

__all__ = ["AGENTS", "DQN", "SAC", "TD3", "Agent", "Rainbow", "Sarsa", "Tabular", "TrulyPPO"]
