"""Rules that put a smooth average of the next actions in the place of their maximum."""

from types import MappingProxyType

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_bias.core.settings import NonNegative, Positive, Scalar, Size
from jaxrl_bias.rules.base import Rule


class Softmax(Rule):
    """The next actions' values, weighted by the softmax of `inverse_temperature` times them."""

    members: Size = 1
    inverse_temperature: NonNegative = 5.0
    ranges = MappingProxyType({"inverse_temperature": (1, 100)})
    needs_actions = True

    def target(
        self, selecting: Array, evaluating: Array, legal: Array, k: Scalar, key: Array
    ) -> Array:
        shares = jax.nn.softmax(self.inverse_temperature * selecting.mean((0, 2)), where=legal)
        return (shares[:, None] * evaluating.mean(0)).sum(0, where=legal[:, None])


class Mellowmax(Softmax):
    """log(mean(exp(τQ))) / τ over the next actions, where τ is `inverse_temperature`."""

    inverse_temperature: Positive = 5.0

    def target(
        self, selecting: Array, evaluating: Array, legal: Array, k: Scalar, key: Array
    ) -> Array:
        q, tau = selecting.mean((0, 2)), self.inverse_temperature
        best = q.max(where=legal, initial=-jnp.inf)
        # expm1 and log1p keep the digits that a small τ would lose.
        value = best + jnp.log1p(jnp.expm1(tau * (q - best)).mean(where=legal)) / tau
        # Its gradient is the softmax, so that weighs what `evaluating` adds to those values.
        return value + super().target(selecting, evaluating - q[:, None], legal, k, key)
