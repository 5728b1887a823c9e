"""Twin Delayed DDPG."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_bias.agents.actor_critic import ActorCritic, ActorCriticState
from jaxrl_bias.agents.base import Diagnostics
from jaxrl_bias.core.randomness import branch
from jaxrl_bias.core.settings import Count, NonNegative, Scalar
from jaxrl_bias.envs.base import Environment


class TD3(ActorCritic):
    """Twin Delayed DDPG. Its actor follows member 0 whatever the rule. Noise is in half-ranges."""

    actor_period: Count = 2
    exploration_noise: NonNegative = 0.1
    target_noise: NonNegative = 0.2
    target_noise_clip: NonNegative = 0.5

    def _published(self) -> Mapping[str, Any]:
        return {**self.rule.agent_defaults, "warmup_steps": 25_000}

    def _networks(self, env: Environment, key: Array) -> dict[str, Any]:
        networks = super()._networks(env, key)
        target = networks["actor"].parameters if self.target_networks else None
        return networks | {"target_actor": target}

    def _actor_outputs(self, env: Environment) -> int:
        return env.spaces.actions

    def _choice(self, actor: Any, env: Environment, observations: Array) -> Array:
        return jnp.tanh(self._outputs(actor, env, observations)[0])

    def _sample(
        self, actor: Any, env: Environment, observations: Array, noise: Scalar, key: Array
    ) -> tuple[Array, Array]:
        actions, limit = self._choice(actor, env, observations), self.target_noise_clip
        smoothing = jnp.clip(
            self.target_noise * jax.random.normal(key, actions.shape), -limit, limit
        )
        return jnp.clip(actions + noise * smoothing, -1, 1), jnp.zeros(len(actions))

    def _behave(
        self, actor: Any, env: Environment, observations: Array, key: Array
    ) -> tuple[Array, Array]:
        actions = self._choice(actor, env, observations)
        noise = self.exploration_noise * jax.random.normal(key, actions.shape)
        return jnp.clip(actions + noise, -1, 1), jnp.zeros(len(actions))

    def _learn_actor(
        self,
        state: ActorCriticState,
        env: Environment,
        observations: Array,
        key: Array,
        active: Scalar,
    ) -> tuple[ActorCriticState, Diagnostics]:
        first = jax.tree.map(lambda leaf: leaf[:1], state.critics.parameters)
        dropout, critic_key = branch(key, 2)

        def loss(actor: Any) -> tuple[Array, Any]:
            outputs, moved = self._outputs(actor, env, observations, dropout)
            return -self._fixed_values(
                first, observations, jnp.tanh(outputs), critic_key
            ).mean(), moved

        (total, moved), gradients = jax.value_and_grad(loss, has_aux=True)(state.actor.parameters)
        actor = self.apply_gradients(state.actor, gradients, active, moved=moved)
        return self._after_gradients(state._replace(actor=actor), active), {"actor_loss": total}
