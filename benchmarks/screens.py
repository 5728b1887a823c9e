"""Atari's shapes without its emulator, and the Nature torso from Flax's own convolutions."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxrl_bias.agents.q_network import CONVOLUTIONS
from jaxrl_bias.envs.base import Environment, Outcome, Spaces


class Screens(Environment):
    spaces = Spaces("frames", (4, 84, 84), 6)

    def reset(self, key: Array) -> tuple[Array, Array]:
        return jnp.uint8(0), self.spaces.blank_observation()

    def send(self, state: Array, action: Array, key: Array) -> tuple[Array, Outcome]:
        reward, no = jnp.float32(action == 0), jnp.bool(False)
        return state + 1, Outcome(self.spaces.blank_observation() + state, reward, reward, no, no)


class PlainTorso(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        for features, kernel, stride in CONVOLUTIONS["frames"]:
            x = nn.relu(nn.Conv(features, (kernel, kernel), stride, "VALID", precision="high")(x))
        return x


class Corner(nn.Module):
    """A torso that costs next to nothing, for filling a replay quickly."""

    def __call__(self, x: Array) -> Array:
        return x[:, 0, 0]
