"""Soft Actor-Critic. TQC and REDQ are it with a rule, and DroQ and CrossQ with settings."""

import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_bias.agents.actor_critic import ActorCritic, ActorCriticState
from jaxrl_bias.agents.base import Diagnostics
from jaxrl_bias.agents.replay import Batch
from jaxrl_bias.core.randomness import branch
from jaxrl_bias.core.settings import AUTO, NonNegative, Positive, Scalar
from jaxrl_bias.envs.base import Environment
from jaxrl_bias.rules import REDQ, Rule

_LOG_STD_RANGE = (-20.0, 2.0)


class SAC(ActorCritic):
    """Soft Actor-Critic."""

    temperature: NonNegative | None = None  # a fixed one; by default it is learnt
    initial_temperature: Positive = 1.0
    target_entropy: float = AUTO  # by default, minus the number of action dimensions

    actor_diagnostics = ("actor_loss", "temperature", "entropy")

    def resolve(self, env: Environment) -> Self:
        agent, task = super().resolve(env), env.name.rpartition("/")[2].partition("-v")[0]
        entropy = self._published().get("target_entropies", {}).get(task, -env.spaces.actions)
        once_a_step = max(agent.updates_per_step // agent.update_period, 1)
        return agent.with_defaults(target_entropy=float(entropy), actor_period=once_a_step)

    def _actor_outputs(self, env: Environment) -> int:
        return 2 * env.spaces.actions

    def _with_extras(self, network: Any) -> dict[str, Any]:
        learnt = {"log_temperature": jnp.log(jnp.float32(self.initial_temperature))}
        return {"network": network} | (learnt if self.temperature is None else {})

    def _temperature(self, actor: Any) -> Scalar:
        return jnp.exp(actor["log_temperature"]) if self.temperature is None else self.temperature

    def _sample(
        self, actor: Any, env: Environment, observations: Array, noise: Scalar, key: Array
    ) -> tuple[Array, Array]:
        return _draw(self._outputs(actor, env, observations)[0], noise, key)

    def _learn_critics(
        self, state: ActorCriticState, env: Environment, batch: Batch, key: Array, active: Scalar
    ) -> tuple[ActorCriticState, Diagnostics]:
        state, diagnostics = super()._learn_critics(state, env, batch, key, active)
        return self._after_gradients(state, active), diagnostics

    def _learn_actor(
        self,
        state: ActorCriticState,
        env: Environment,
        observations: Array,
        key: Array,
        active: Scalar,
    ) -> tuple[ActorCriticState, Diagnostics]:
        temperature = jnp.float32(self._temperature(state.actor.parameters))
        dropout, critic_key = branch(key, 2)

        def loss(actor: Any) -> tuple[Array, tuple[Any, Diagnostics]]:
            outputs, moved = self._outputs(actor, env, observations, dropout)
            actions, entropies = _draw(outputs, 1.0, key)
            z = self._fixed_values(state.critics.parameters, observations, actions, critic_key)
            entropy = entropies.mean()
            values = self._scaled(jax.vmap(self.rule.act)(self._in_task_units(z)))
            climbing = -values.mean() - temperature * entropy
            excess = jax.lax.stop_gradient(entropy - self.target_entropy)
            seen = {"actor_loss": climbing, "temperature": temperature, "entropy": entropy}
            return climbing + actor.get("log_temperature", 0) * excess, (moved, seen)

        gradients, (moved, diagnostics) = jax.grad(loss, has_aux=True)(state.actor.parameters)
        actor = self.apply_gradients(state.actor, gradients, active, moved=moved)
        return state._replace(actor=actor), diagnostics


class DroQ(SAC):
    """SAC with dropout and layer norm in two critics, and twenty updates of them a step."""

    rule: Rule = REDQ(members=2)  # the minimum evaluates, and the actor climbs the mean
    dropout: float = 0.01
    critic_layer_norm: bool = True

    def _published(self) -> Mapping[str, Any]:
        return REDQ.agent_defaults


class CrossQ(SAC):
    """SAC with batch renormalisation in the place of target networks, and wide critics."""

    batch_norm: bool = True
    target_networks: bool = False
    adam_beta1: float = 0.5
    actor_period: int = 3

    def _published(self) -> Mapping[str, Any]:
        return {"critic_widths": (2_048, 2_048), "learning_rate": 1e-3}


def squashed_gaussian(mean: Array, log_std: Array, normal: Array) -> tuple[Array, Array]:
    """tanh(mean + std * normal) and its log-density, which stays finite where tanh saturates."""
    log_std = jnp.clip(log_std, *_LOG_STD_RANGE)
    x = mean + jnp.exp(log_std) * normal
    log_slope = 2 * (math.log(2) - x - jax.nn.softplus(-2 * x))
    return jnp.tanh(x), (jax.scipy.stats.norm.logpdf(normal) - log_std - log_slope).sum(-1)


def _draw(outputs: Array, noise: Scalar, key: Array) -> tuple[Array, Array]:
    """Actions, and minus their log-densities."""
    mean, log_std = jnp.split(outputs, 2, -1)
    actions, log_density = squashed_gaussian(
        mean, log_std, noise * jax.random.normal(key, mean.shape)
    )
    return actions, -log_density
