"""Twin Delayed DDPG."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_bias.agents.actor_critic import ActorCritic, ActorCriticState
from jaxrl_bias.agents.base import Decision, Diagnostics
from jaxrl_bias.core.settings import Count, NonNegative, Scalar
from jaxrl_bias.envs.base import Environment


class TD3(ActorCritic):
    """Twin Delayed DDPG. Its actor follows member 0 whatever the rule. Noise is in half-ranges."""

    actor_period: Count = 2
    exploration_noise: NonNegative = 0.1
    target_noise: NonNegative = 0.2
    target_noise_clip: NonNegative = 0.5

    def resolve(self, env: Environment) -> Self:
        return super().resolve(env).with_defaults(warmup_steps=25_000)

    def init(self, env: Environment, key: Array) -> ActorCriticState:
        state = super().init(env, key)
        return state._replace(target_actor=state.actor.parameters)

    def _actor_outputs(self, env: Environment) -> int:
        return env.spaces.actions

    def _choice(self, actor: Any, env: Environment, observations: Array) -> Array:
        return jnp.tanh(jnp.float32(self._actor(env).apply(actor["network"], observations)))

    def _sample(
        self, actor: Any, env: Environment, observations: Array, noise: Scalar, key: Array
    ) -> tuple[Array, Array]:
        actions, limit = self._choice(actor, env, observations), self.target_noise_clip
        smoothing = jnp.clip(
            self.target_noise * jax.random.normal(key, actions.shape), -limit, limit
        )
        return jnp.clip(actions + noise * smoothing, -1, 1), jnp.zeros(len(actions))

    def _explore(self, actor: Any, env: Environment, observation: Array, key: Array) -> Decision:
        action = self._choice(actor, env, observation[None])[0]
        return Decision(
            jnp.clip(action + self.exploration_noise * jax.random.normal(key, action.shape), -1, 1)
        )

    def _learn_actor(
        self,
        state: ActorCriticState,
        env: Environment,
        observations: Array,
        key: Array,
        active: Scalar,
    ) -> tuple[ActorCriticState, Diagnostics]:
        first = jax.tree.map(lambda leaf: leaf[:1], state.critics.parameters)

        def loss(actor: Any) -> Array:
            return -self._values(first, observations, self._choice(actor, env, observations)).mean()

        total, gradients = jax.value_and_grad(loss)(state.actor.parameters)
        actor = self.apply_gradients(state.actor, gradients, active)
        return state._replace(
            actor=actor,
            target_actor=self._follow(actor, state.target_actor, active),
            target_critics=self._follow(state.critics, state.target_critics, active),
        ), {"actor_loss": total}
