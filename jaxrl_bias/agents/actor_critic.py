"""SAC and TD3, with any rule for their critics. TQC and REDQ are SAC with those rules."""

import math
from typing import Any, ClassVar, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrl_bias import losses
from jaxrl_bias.agents.base import Decision, Diagnostics
from jaxrl_bias.agents.deep import (
    Code,
    Optimizer,
    ReplayAgent,
    Trained,
    Widths,
    build,
    require_continuous,
)
from jaxrl_bias.agents.replay import Batch, Rows
from jaxrl_bias.core.control import when
from jaxrl_bias.core.errors import require
from jaxrl_bias.core.randomness import branch
from jaxrl_bias.core.settings import Auto, Count, Fraction, NonNegative, Positive, Scalar
from jaxrl_bias.envs.base import Environment
from jaxrl_bias.rules import REDQ, TQC, Maxmin, Rule

_SMALL_TASK = 8  # fewer observed numbers than this, as in Pendulum
_LOG_STD_RANGE = (-20.0, 2.0)


class ActorCriticState(NamedTuple):
    actor: Trained  # of {"network": ...}, and SAC's "log_temperature"
    critics: Trained
    target_critics: Any
    target_actor: Any  # TD3's
    rows: Rows


class ActorCritic(ReplayAgent):
    """What SAC and TD3 share: an ensemble of critics, and an actor that climbs them."""

    rule: Rule = Maxmin(members=2)
    optimizer: Optimizer = "adam"
    optimizer_epsilon: Positive = 1e-8
    batch_size: Count = 256
    replay_capacity: Count = 1_000_000

    actor_widths: Widths | Auto = None
    critic_widths: Widths | Auto = None
    actor: Code | None = None  # actor(outputs): a Flax module of observations
    critic: Code | None = None  # critic(atoms): a Flax module of observations and actions
    polyak: Fraction = 0.005
    updates_per_step: Count | Auto = None  # of the critics
    actor_period: Count | Auto = None  # in updates of the critics

    def resolve(self, env: Environment) -> Self:
        require_continuous(self, env)
        agent = self
        if env.spaces.shape[0] < _SMALL_TASK:
            small = (128, 128)
            agent = agent.with_defaults(
                actor_widths=small, critic_widths=small, learning_rate=1e-3, warmup_steps=1_000
            )
        agent = agent.with_defaults(
            actor_widths=(256, 256),
            critic_widths=(512, 512, 512) if isinstance(self.rule, TQC) else (256, 256),
            learning_rate=3e-4,
            updates_per_step=20 if isinstance(self.rule, REDQ) else 1,
        )
        agent.require_room(env)
        return agent

    def init(self, env: Environment, key: Array) -> ActorCriticState:
        actor_key, critic_key = jax.random.split(key)
        observation, action = env.spaces.blank_observation()[None], env.spaces.blank_action()[None]
        actor = _initialised(
            "actor", self._actor(env), self._actor_outputs(env), actor_key, observation
        )
        critics = jax.vmap(
            lambda key: _initialised(
                "critic", self._critic(), self.rule.atoms, key, observation, action
            )
        )(jax.random.split(critic_key, self.rule.members))
        return ActorCriticState(
            actor=self.untrained(self._with_extras(actor)),
            critics=self.untrained(critics),
            target_critics=critics,
            target_actor=None,
            rows=self.replay(env).init(),
        )

    def parameters(self, state: ActorCriticState) -> Any:
        return {"actor": state.actor.parameters, "critics": state.critics.parameters}

    def act(
        self, state: ActorCriticState, env: Environment, observation: Array, step: Array, key: Array
    ) -> Decision:
        random_key, key = branch(key, 2)
        decision = self._explore(state.actor.parameters, env, observation, key)
        random = jax.random.uniform(random_key, (env.spaces.actions,), minval=-1)
        return decision._replace(
            action=jnp.where(step < self.warmup_steps, random, decision.action)
        )

    def policy(
        self, parameters: Any, env: Environment, observation: Array, greedy: Scalar, key: Array
    ) -> Decision:
        action, bonus = self._sample(
            parameters["actor"], env, observation[None], 1 - jnp.float32(greedy), key
        )
        return Decision(action[0], bonus[0])

    def value(
        self, state: ActorCriticState, env: Environment, observation: Array, action: Array
    ) -> Array:
        return self.rule.act(
            self._values(state.critics.parameters, observation[None], action[None])[0]
        )

    def updates(self, step: Array) -> Array:
        return jnp.where(step >= self.first_update(), self.updates_per_step, 0)

    def learn(
        self, state: ActorCriticState, env: Environment, step: Array, index: Array, key: Array
    ) -> tuple[ActorCriticState, Diagnostics]:
        sample_key, critic_key, actor_key = branch(key, 3)
        replay = self.replay(env)
        batch = replay.batch(
            state.rows, replay.draw(step, self.batch_size, sample_key), env.discount
        )
        state, of_critics = self._learn_critics(state, env, batch, critic_key)

        def learn_actor(
            carry: tuple[ActorCriticState, Diagnostics],
        ) -> tuple[ActorCriticState, Diagnostics]:
            return self._learn_actor(carry[0], env, batch.observation, actor_key)

        skipped = dict.fromkeys(self.actor_diagnostics, jnp.float32(jnp.nan))
        if self.actor_period == 1:
            state, of_actor = learn_actor((state, skipped))
        else:
            done = step % self.actor_period * self.updates_per_step + index + 1
            state, of_actor = when(done % self.actor_period == 0, learn_actor, (state, skipped))
        return state, of_critics | of_actor

    def _learn_critics(
        self, state: ActorCriticState, env: Environment, batch: Batch, key: Array
    ) -> tuple[ActorCriticState, Diagnostics]:
        action_key, rule_key = branch(key, 2)
        actor = state.actor.parameters if state.target_actor is None else state.target_actor
        action, bonus = self._sample(actor, env, batch.next_observation, 1.0, action_key)
        following = self._values(state.target_critics, batch.next_observation, action)
        targets = jax.vmap(
            lambda z, reward, discount: losses.action_target(
                self.rule, z, reward, discount, rule_key
            )
        )(following, batch.reward + batch.discount * bonus, batch.discount)

        def loss(critics: Any) -> tuple[Array, Array]:
            predicted = self._values(critics, batch.observation, batch.action)
            each = losses.regression(predicted, targets, self.rule.masses(targets.shape[-1]))
            return (batch.weight[:, None] * each).mean(), predicted

        (total, predicted), gradients = jax.value_and_grad(loss, has_aux=True)(
            state.critics.parameters
        )
        state = state._replace(critics=self.descend(state.critics, gradients))
        return state, {"critic_loss": total} | self.ensemble_diagnostics(predicted, following)

    def _actor(self, env: Environment) -> nn.Module:
        outputs = self._actor_outputs(env)
        return build(self.actor, outputs) if self.actor else self.mlp(self.actor_widths, outputs)

    def _critic(self) -> nn.Module:
        atoms = self.rule.atoms
        return build(self.critic, atoms) if self.critic else self.mlp(self.critic_widths, atoms)

    def _values(self, critics: Any, observations: Array, actions: Array) -> Array:
        """[batch, members, atoms]."""
        z = jax.vmap(lambda own: self._critic().apply(own, observations, actions), out_axes=1)(
            critics
        )
        return jnp.float32(z)

    def _follow(self, trained: Trained, target: Any) -> Any:
        return optax.incremental_update(trained.parameters, target, self.polyak)

    # What the two differ in.

    actor_diagnostics: ClassVar[tuple[str, ...]] = ("actor_loss",)

    def _actor_outputs(self, env: Environment) -> int:
        raise NotImplementedError

    def _with_extras(self, network: Any) -> dict[str, Any]:
        return {"network": network}

    def _sample(
        self, actor: Any, env: Environment, observations: Array, noise: Scalar, key: Array
    ) -> tuple[Array, Array]:
        """Actions of the policy that the critics value, and their bonuses. `noise` 0 is greedy."""
        raise NotImplementedError

    def _explore(self, actor: Any, env: Environment, observation: Array, key: Array) -> Decision:
        return self.policy({"actor": actor}, env, observation, False, key)

    def _learn_actor(
        self, state: ActorCriticState, env: Environment, observations: Array, key: Array
    ) -> tuple[ActorCriticState, Diagnostics]:
        raise NotImplementedError


class SAC(ActorCritic):
    """Soft Actor-Critic, with a learnt temperature."""

    warmup_steps: int = 1_000
    initial_temperature: Positive = 1.0
    target_entropy: float | Auto = None  # by default, minus the number of action dimensions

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
        self, state: ActorCriticState, env: Environment, batch: Batch, key: Array
    ) -> tuple[ActorCriticState, Diagnostics]:
        state, diagnostics = super()._learn_critics(state, env, batch, key)
        return state._replace(
            target_critics=self._follow(state.critics, state.target_critics)
        ), diagnostics

    def _learn_actor(
        self, state: ActorCriticState, env: Environment, observations: Array, key: Array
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
        return state._replace(actor=self.descend(state.actor, gradients)), diagnostics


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
        self, state: ActorCriticState, env: Environment, observations: Array, key: Array
    ) -> tuple[ActorCriticState, Diagnostics]:
        first = jax.tree.map(lambda leaf: leaf[:1], state.critics.parameters)

        def loss(actor: Any) -> Array:
            return -self._values(first, observations, self._choice(actor, env, observations)).mean()

        total, gradients = jax.value_and_grad(loss)(state.actor.parameters)
        actor = self.descend(state.actor, gradients)
        return state._replace(
            actor=actor,
            target_actor=self._follow(actor, state.target_actor),
            target_critics=self._follow(state.critics, state.target_critics),
        ), {"actor_loss": total}


def squashed_gaussian(mean: Array, log_std: Array, normal: Array) -> tuple[Array, Array]:
    """tanh(mean + std * normal) and its log-density, which stays finite where tanh saturates."""
    log_std = jnp.clip(log_std, *_LOG_STD_RANGE)
    x = mean + jnp.exp(log_std) * normal
    log_slope = 2 * (math.log(2) - x - jax.nn.softplus(-2 * x))
    return jnp.tanh(x), (jax.scipy.stats.norm.logpdf(normal) - log_std - log_slope).sum(-1)


def _initialised(role: str, module: nn.Module, outputs: int, key: Array, *inputs: Array) -> Any:
    output, variables = module.init_with_output(key, *inputs)
    shape = list(getattr(output, "shape", ()))
    require(
        shape == [1, outputs],
        f"the {role} must return [batch, {outputs}]; for a batch of 1 it returned {shape}",
    )
    require(set(variables) <= {"params"}, f"the {role} may hold only params, not {set(variables)}")
    return variables
