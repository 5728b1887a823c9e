"""An ensemble of Q-networks: heads on one trunk, or separate networks."""

from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_bias.agents import modules
from jaxrl_bias.envs.base import Spaces

# (features, kernel, stride) of each convolution
CONVOLUTIONS = {"grid": ((16, 3, 1),), "frames": ((32, 8, 4), (64, 4, 2), (64, 3, 1))}


class Trunk(nn.Module):
    spaces: Spaces
    torso: nn.Module | None
    hidden: nn.Module

    def __call__(self, observations: Array, train: bool = False) -> Array:
        match self.spaces.observations:
            case "index":
                sizes = self.spaces.factors or self.spaces.shape
                digits = jnp.unravel_index(observations, sizes) if sizes[1:] else [observations]
                x = jnp.concatenate(list(map(jax.nn.one_hot, digits, sizes)), 1)
            case "frames":
                x = jnp.moveaxis(observations, 1, -1) / 255
            case _:
                x = observations.astype(jnp.float32)
        x = x if self.torso is None else self.torso(x, **modules.mode(self.torso, train))
        return self.hidden(x.reshape(len(x), -1), train=train)


class Head(nn.Module):
    """Features to [batch, actions, outputs]. With a `baseline` stream it is duelling."""

    actions: int
    advantages: nn.Module
    baseline: nn.Module | None

    def __call__(self, features: Array, train: bool = False) -> Array:
        x = self.advantages(features, train=train).reshape(len(features), self.actions, -1)
        if self.baseline is None:
            return x
        return self.baseline(features, train=train)[:, None] + x - x.mean(1, keepdims=True)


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
            features, trunk = modules.initialise(self.trunk, trunk_key, blank)
            return {"trunk": trunk, "head": self.head.init(head_key, features)}

        members = jax.vmap(member)(jax.random.split(key, self.members))
        shared = {"trunk": members.pop("trunk")} if self.shared_trunk else {}
        return {"members": members, **jax.tree.map(lambda x: x[0], shared)}

    def __call__(self, parameters: dict[str, Any], observations: Array, **keys: Any) -> Array:
        """[batch, members, actions, outputs]."""
        return self.forward(parameters, observations, **keys)[0]

    def forward(self, parameters: dict[str, Any], observations: Array, **keys: Any) -> Any:
        """As `modules.forward`, with the same `keys`."""

        def through(module: nn.Module, variables: Any, x: Array, draw: Any) -> Any:
            own = jax.tree.map(lambda key: jax.random.fold_in(key, draw), keys)
            return modules.forward(module, variables, x, **own)

        shared = {}
        if self.shared_trunk:
            common, shared["trunk"] = through(self.trunk, parameters["trunk"], observations, 0)

        def member(own: dict[str, Any], k: Array) -> tuple[Array, dict[str, Any]]:
            moved = {}
            if self.shared_trunk:
                features = common
            else:
                features, moved["trunk"] = through(self.trunk, own["trunk"], observations, 2 * k)
            outputs, moved["head"] = through(self.head, own["head"], features, 2 * k + 1)
            return outputs, moved

        each = jax.vmap(member, out_axes=(1, 0))
        outputs, members = each(parameters["members"], jnp.arange(self.members))
        return outputs, {"members": members, **shared}


def only_members(learns: Array, new: Any, old: Any) -> Any:
    """Leave unchanged the members that do not learn. The optimiser's momentum would move them."""

    def keep(path: Any, new: Array, old: Array) -> Array:
        if jax.tree_util.DictKey("members") not in path or new.shape[:1] != learns.shape:
            return new
        return jnp.where(jnp.expand_dims(learns, range(1, new.ndim)), new, old)

    return jax.tree.map_with_path(keep, new, old)
