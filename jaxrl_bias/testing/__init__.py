"""The contracts that rules and agents keep, to run on your own."""

from jaxrl_bias.testing.agents import check_agent
from jaxrl_bias.testing.rules import CONTRACT, check_rule

__all__ = ["CONTRACT", "check_agent", "check_rule"]
