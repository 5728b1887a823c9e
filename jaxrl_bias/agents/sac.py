"""Soft Actor-Critic. TQC and REDQ are this agent with those rules."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_bias.agents.actor_critic import ActorCritic, ActorCriticState
from jaxrl_bias.agents.base import Diagnostics
from jaxrl_bias.agents.replay import Batch
from jaxrl_bias.core.settings import AUTO, Positive, Scalar
from jaxrl_bias.envs.base import Environment

_LOG_STD_RANGE = (-20.0, 2.0)


class SAC(ActorCritic):
    """Soft Actor-Critic, with a learnt temperature."""

    warmup_steps: int = 1_000
    initial_temperature: Positive = 1.0
    target_entropy: float = AUTO  # by default, minus the number of action dimensions

    actor_diagnostics = ("actor_loss", "temperature", "entropy")

    def resolve(self, env: Environment) -> Self:
        agent = super().resolve(env)
        return agent.with_defaults(
            target_entropy=-float(env.spaces.actions), actor_period=agent.updates_per_step
        )

    def _actor_outputs(self, env: Environment) -> int:
        return 2 * env.spaces.actions

    def _with_extras(self, network: Any) -> dict[str, Any]:
        return {
            "network": network,
            "log_temperature": jnp.log(jnp.float32(self.initial_temperature)),
        }

    def _draw(
        self, actor: Any, env: Environment, observations: Array, noise: Scalar, key: Array
    ) -> tuple[Array, Array]:
        mean, log_std = jnp.split(
            jnp.float32(self._actor(env).apply(actor["network"], observations)), 2, -1
        )
        return squashed_gaussian(mean, log_std, noise * jax.random.normal(key, mean.shape))

    def _sample(
        self, actor: Any, env: Environment, observations: Array, noise: Scalar, key: Array
    ) -> tuple[Array, Array]:
        action, log_density = self._draw(actor, env, observations, noise, key)
        return action, -jnp.exp(actor["log_temperature"]) * log_density

    def _learn_critics(
        self, state: ActorCriticState, env: Environment, batch: Batch, key: Array, active: Scalar
    ) -> tuple[ActorCriticState, Diagnostics]:
        state, diagnostics = super()._learn_critics(state, env, batch, key, active)
        targets = self._follow(state.critics, state.target_critics, active)
        return state._replace(target_critics=targets), diagnostics

    def _learn_actor(
        self,
        state: ActorCriticState,
        env: Environment,
        observations: Array,
        key: Array,
        active: Scalar,
    ) -> tuple[ActorCriticState, Diagnostics]:
        temperature = jnp.exp(state.actor.parameters["log_temperature"])

        def loss(actor: Any) -> tuple[Array, Diagnostics]:
            actions, log_density = self._draw(actor, env, observations, 1.0, key)
            values = jax.vmap(self.rule.act)(
                self._values(state.critics.parameters, observations, actions)
            )
            entropy = -log_density.mean()
            climbing = -values.mean() - temperature * entropy
            tuning = actor["log_temperature"] * jax.lax.stop_gradient(entropy - self.target_entropy)
            return climbing + tuning, {
                "actor_loss": climbing,
                "temperature": temperature,
                "entropy": entropy,
            }

        gradients, diagnostics = jax.grad(loss, has_aux=True)(state.actor.parameters)
        actor = self.apply_gradients(state.actor, gradients, active)
        return state._replace(actor=actor), diagnostics


def squashed_gaussian(mean: Array, log_std: Array, normal: Array) -> tuple[Array, Array]:
    """tanh(mean + std * normal) and its log-density, which stays finite where tanh saturates."""
    log_std = jnp.clip(log_std, *_LOG_STD_RANGE)
    x = mean + jnp.exp(log_std) * normal
    log_slope = 2 * (math.log(2) - x - jax.nn.softplus(-2 * x))
    return jnp.tanh(x), (jax.scipy.stats.norm.logpdf(normal) - log_std - log_slope).sum(-1)
