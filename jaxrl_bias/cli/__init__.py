"""The command line. JAX is imported only once a command needs it."""

from jaxrl_bias.cli.commands import main

__all__ = ["main"]
