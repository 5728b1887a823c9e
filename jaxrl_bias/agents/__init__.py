"""Agents: pure functions over a state, each of which takes any rule."""

from jaxrl_bias.agents.base import Agent, Decision, Transition
from jaxrl_bias.agents.dqn import DQN
from jaxrl_bias.agents.rainbow import Rainbow
from jaxrl_bias.agents.replay import Batch
from jaxrl_bias.agents.sac import SAC, CrossQ, DroQ
from jaxrl_bias.agents.tabular import Sarsa, Tabular
from jaxrl_bias.agents.td3 import TD3
from jaxrl_bias.agents.truly_ppo import TrulyPPO

AGENTS: dict[str, type[Agent]] = {
    "tabular": Tabular,
    "sarsa": Sarsa,
    "dqn": DQN,
    "rainbow": Rainbow,
    "sac": SAC,
    "droq": DroQ,
    "crossq": CrossQ,
    "td3": TD3,
    "truly_ppo": TrulyPPO,
}

__all__ = [
    "AGENTS",
    "DQN",
    "SAC",
    "TD3",
    "Agent",
    "Batch",
    "CrossQ",
    "Decision",
    "DroQ",
    "Rainbow",
    "Sarsa",
    "Tabular",
    "Transition",
    "TrulyPPO",
]
