"""An ensemble of Q-networks: heads on one trunk, or separate networks."""

from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_bias.envs.base import Spaces

# (features, kernel, stride) of each convolution
CONVOLUTIONS = {"grid": ((16, 3, 1),), "frames": ((32, 8, 4), (64, 4, 2), (64, 3, 1))}


class Trunk(nn.Module):
    spaces: Spaces
    torso: nn.Module | None
    hidden: nn.Module

    def __call__(self, observations: Array) -> Array:
        match self.spaces.observations:
            case "index":
                x = jax.nn.one_hot(observations, *self.spaces.shape)
            case "frames":
                x = jnp.moveaxis(observations, 1, -1) / 255
            case _:
                x = observations.astype(jnp.float32)
        x = x if self.torso is None else self.torso(x)
        return self.hidden(x.reshape(len(x), -1))


class Head(nn.Module):
    """Features to [batch, actions, outputs]. With a `baseline` stream it is duelling."""

    actions: int
    advantages: nn.Module
    baseline: nn.Module | None

    def __call__(self, features: Array) -> Array:
        x = self.advantages(features).reshape(len(features), self.actions, -1)
        if self.baseline is None:
            return x
        return self.baseline(features)[:, None] + x - x.mean(1, keepdims=True)


@dataclass(frozen=True)
class QNetwork:
    """Whatever is under a "members" key in its parameters has a leading axis of members."""

    trunk: Trunk
    head: Head
    members: int
    shared_trunk: bool

    def init(self, key: Array) -> dict[str, Any]:
        def member(key: Array) -> dict[str, Any]:
            trunk_key, head_key = jax.random.split(key)
            blank = self.trunk.spaces.blank_observation()[None]
            features, trunk = self.trunk.init_with_output(trunk_key, blank)
            return {"trunk": trunk, "head": self.head.init(head_key, features)}

        members = jax.vmap(member)(jax.random.split(key, self.members))
        shared = {"trunk": members.pop("trunk")} if self.shared_trunk else {}
        return {"members": members, **jax.tree.map(lambda x: x[0], shared)}

    def __call__(
        self, parameters: dict[str, Any], observations: Array, noise: Array | None = None
    ) -> Array:
        """[batch, members, actions, outputs]. Noisy layers are noisy only given a `noise` key."""

        def apply(module: nn.Module, variables: Any, x: Array, draw: Any) -> Any:
            rngs = {} if noise is None else {"noise": jax.random.fold_in(noise, draw)}
            return module.apply(variables, x, rngs=rngs)

        def member(own: dict[str, Any], k: Array) -> Array:
            # A shared trunk does not depend on the member, so vmap computes it once.
            trunk, draw = (parameters["trunk"], 0) if self.shared_trunk else (own["trunk"], 2 * k)
            return apply(
                self.head, own["head"], apply(self.trunk, trunk, observations, draw), 2 * k + 1
            )

        return jax.vmap(member, out_axes=1)(parameters["members"], jnp.arange(self.members))
