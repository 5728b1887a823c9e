"""Agents: pure functions over a state, each of which takes any rule."""

from jaxrl_bias.agents.base import Agent
from jaxrl_bias.agents.tabular import Sarsa, Tabular

AGENTS: dict[str, type[Agent]] = {
    "tabular": Tabular,
    "sarsa": Sarsa,
}
