"""Tiny gymnax-style tasks whose values are known."""

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces


@struct.dataclass
class Params(environment.EnvParams):
    max_steps_in_episode: int = 5
    pay: float = 1.0


class Constant(environment.Environment):
    """Every step pays `pay`, for ever. The observation shows whether an episode has just begun."""

    @property
    def default_params(self):
        return Params()

    def reset_env(self, key, params):
        return jnp.zeros(1), environment.EnvState(time=0)

    def step_env(self, key, state, action, params):
        return (
            jnp.ones(1),
            environment.EnvState(time=state.time + 1),
            self.reward(state, action, params),
            False,
            {},
        )

    def reward(self, state, action, params):
        return params.pay

    def action_space(self, params):
        return spaces.Box(-1.0, 1.0, (1,))

    def observation_space(self, params):
        return spaces.Box(0.0, 1.0, (1,))


class RichStart(Constant):
    """Only an episode's first step pays, so bootstrapping from a reset's observation would show."""

    def reward(self, state, action, params):
        return params.pay * (state.time == 0)


class Aim(Constant):
    """One step, best at the action (7, −2.5) within uneven bounds."""

    def step_env(self, key, state, action, params):
        reward = -jnp.sum(jnp.square((action - jnp.array([7.0, -2.5])) / jnp.array([2.0, 0.5])))
        return jnp.zeros(1), state, reward, True, {}

    def action_space(self, params):
        return spaces.Box(jnp.array([4.0, -3.0]), jnp.array([8.0, -2.0]), (2,))


class RandomStart(Constant):
    """One step, which pays the number that the episode began with."""

    def reset_env(self, key, params):
        number = jax.random.uniform(key)
        return number[None], number

    def step_env(self, key, state, action, params):
        return state[None], state, state, True, {}


class Nested(Constant):
    def observation_space(self, params):
        return spaces.Dict({"x": spaces.Box(0.0, 1.0, (1,))})
