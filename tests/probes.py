"""Tiny gymnax-style tasks whose values are known."""

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces


@struct.dataclass
class Params(environment.EnvParams):
    max_steps_in_episode: int = 5
    pay: float = 1.0
    noise: float = 0.0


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


class Fleeting(Constant):
    """One state that pays `pay` plus `noise`, and ends with probability 0.1."""

    @property
    def default_params(self):
        return Params(max_steps_in_episode=1_000)

    def step_env(self, key, state, action, params):
        end_key, pay_key = jax.random.split(key)
        reward = params.pay + params.noise * self.draw(pay_key)
        return jnp.zeros(1), state, reward, jax.random.uniform(end_key) < 0.1, {}

    def draw(self, key):
        return jax.random.normal(key)

    def action_space(self, params):
        return spaces.Discrete(2)


class Lottery(Fleeting):
    """Its noise has mean 0 and variance 1 too, but comes from one step in 401."""

    def draw(self, key):
        return jnp.where(jax.random.uniform(key) < 1 / 401, 20, -0.05)


class Clock(Constant):
    """Pays `pay` plus `noise` for ever, and shows which of the first four steps this is."""

    @property
    def default_params(self):
        return Params(max_steps_in_episode=4)

    def reset_env(self, key, params):
        return jax.nn.one_hot(0, 4), environment.EnvState(time=0)

    def step_env(self, key, state, action, params):
        time, reward = state.time + 1, params.pay + params.noise * jax.random.normal(key)
        return jax.nn.one_hot(time, 4), environment.EnvState(time=time), reward, False, {}

    def action_space(self, params):
        return spaces.Discrete(2)


class Countdown(Clock):
    """Ends after three steps."""

    def step_env(self, key, state, action, params):
        observation, state, reward, _, info = super().step_env(key, state, action, params)
        return observation, state, reward, state.time == 3, info


class PaysTheAction(Constant):
    def reward(self, state, action, params):
        return params.pay * action[0]
