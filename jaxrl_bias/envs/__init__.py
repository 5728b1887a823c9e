"""Environments: finite MDPs with their exact Q*, and adapters for other libraries."""

from jaxrl_bias.envs.base import Environment
from jaxrl_bias.envs.classic import Chain, GridWorld, MetaChain, Roulette
from jaxrl_bias.envs.finite import Finite, FiniteMDP
from jaxrl_bias.envs.garnet import Garnet
from jaxrl_bias.envs.registry import ENVIRONMENTS, make
from jaxrl_bias.envs.tables import make_tables

__all__ = [
    "ENVIRONMENTS",
    "Chain",
    "Environment",
    "Finite",
    "FiniteMDP",
    "Garnet",
    "GridWorld",
    "MetaChain",
    "Roulette",
    "make",
    "make_tables",
]
