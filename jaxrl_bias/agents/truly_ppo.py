"""TrulyPPO: on-policy, with a rollback term in place of PPO's clipping."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.stats import norm

from jaxrl_bias.agents.base import Decision, Diagnostics, Transition, Update, UpdateSchedule
from jaxrl_bias.agents.deep import (
    Code,
    NetworkAgent,
    Optimizer,
    Trained,
    Widths,
    require_continuous,
)
from jaxrl_bias.agents.networks import Activation
from jaxrl_bias.agents.scale import CLIP, Scale, normalized
from jaxrl_bias.core.control import accumulate_back, select, set_row
from jaxrl_bias.core.errors import require
from jaxrl_bias.core.randomness import child
from jaxrl_bias.core.settings import Count, Fraction, NonNegative, Positive, Scalar
from jaxrl_bias.envs.base import Environment
from jaxrl_bias.rules import QL


class Choice(NamedTuple):
    """An action before it is clipped, with what the policy saw and what it drew from."""

    seen: Array
    action: Array
    mean: Array
    log_std: Array


class Step(NamedTuple):
    choice: Choice
    reward: Array
    next_seen: Array
    terminated: Array
    cut: Array  # the next row belongs to another episode


class PPOState(NamedTuple):
    trained: Trained
    observations: Scale | None
    returns: Scale
    running_return: Any = None
    rollout: Any = None
    extra: Any = ()


class TrulyPPO(NetworkAgent):
    """Wang, He and Tan's PPO. Its critic gives V(s), and it takes no rule."""

    learning_rate: NonNegative | Code = 3e-4
    optimizer: Optimizer = "adam"
    optimizer_epsilon: Positive = 1e-5
    max_gradient_norm: NonNegative = 0.5
    activation: Activation | Code = "tanh"
    normalize_observations: bool = True

    actor_widths: Widths = (64, 64)
    critic_widths: Widths = (64, 64)
    rollout_steps: Count = 2_048
    minibatches: Count = 32
    epochs: Count = 10
    gae_lambda: Fraction = 0.95
    kl_limit: NonNegative = 0.03
    rollback: NonNegative = 5.0
    value_clip: Positive = 0.2  # how far a value may move in one rollout's updates
    initial_log_std: float = 0.0
    anneal_steps: Positive | None = None  # the learning rate falls to 0 over these

    values_actions = False

    def check(self) -> None:
        require(
            type(self.rule) is QL and self.rule.atoms == 1,
            "truly_ppo has no Q-values, and takes no rule",
        )
        require(self.rollout_steps % self.minibatches == 0, "minibatches must divide rollout_steps")

    def resolve(self, env: Environment) -> Self:
        require_continuous(self, env)
        return self

    def init(self, env: Environment, key: Array) -> PPOState:
        seen, action = env.spaces.blank_observation(), env.spaces.blank_action()
        actor_key, critic_key = jax.random.split(key)
        parameters = {
            "actor": self.mlp(self.actor_widths, len(action)).init(actor_key, seen),
            "critic": self.mlp(self.critic_widths, 1).init(critic_key, seen),
            "log_std": action + self.initial_log_std,
        }
        zero, false = jnp.zeros(()), jnp.bool(False)
        step = Step(Choice(seen, action, action, action), zero, seen, false, false)
        return PPOState(
            trained=self.with_optimizer(parameters),
            observations=self.first_scale(env),
            returns=Scale.unit(),
            running_return=zero,
            rollout=jax.tree.map(lambda x: x[None].repeat(self.rollout_steps, 0), step),
            extra=self.initial_extra(env, child(key, 1)),
        )

    def parameters(self, state: PPOState) -> Any:
        scales = {"observations": state.observations, "returns": state.returns}
        return {"networks": state.trained.parameters} | scales

    def restored(self, parameters: Any) -> PPOState:
        unknown = jax.tree.map(lambda x: x * jnp.nan, Scale.unit())  # format 1 did not keep it
        trained = Trained(parameters["networks"], None)
        return PPOState(trained, parameters["observations"], parameters.get("returns", unknown))

    def act(
        self, state: PPOState, env: Environment, observation: Array, step: Array, key: Array
    ) -> Decision:
        return self.policy(self.parameters(state), env, observation, False, key)

    def policy(
        self, parameters: Any, env: Environment, observation: Array, greedy: Scalar, key: Array
    ) -> Decision:
        networks, seen = (
            parameters["networks"],
            normalized(parameters["observations"], observation),
        )
        mean, log_std = self._mean(networks, seen), networks["log_std"]
        action = mean + jnp.where(greedy, 0, jnp.exp(log_std) * jax.random.normal(key, mean.shape))
        return Decision(jnp.clip(action, -1, 1), memo=Choice(seen, action, mean, log_std))

    def value(self, state: PPOState, env: Environment, observation: Array, action: Array) -> Array:
        seen = normalized(state.observations, observation)
        return self._value(state.trained.parameters, seen) * state.returns.std()

    def observe(
        self,
        state: PPOState,
        env: Environment,
        transition: Transition,
        memo: Any,
        step: Array,
        key: Array,
    ) -> PPOState:
        next_seen = normalized(state.observations, transition.next_observation)
        row = Step(memo, transition.reward, next_seen, transition.terminated, transition.over)
        running = env.discount * state.running_return + transition.reward
        counted = state._replace(
            observations=state.observations
            and state.observations.add(transition.observation, step + 1),
            returns=state.returns.add(running, step + 1),
            running_return=jnp.where(transition.over, 0, running),
        )
        rollout = set_row(state.rollout, step % self.rollout_steps, row, transition.active)
        return select(transition.active, counted, state)._replace(rollout=rollout)

    def interrupt(self, state: PPOState, env: Environment, step: Array) -> PPOState:
        cut = state.rollout.cut.at[(step - 1) % self.rollout_steps].set(True)
        return state._replace(rollout=state.rollout._replace(cut=cut), running_return=jnp.zeros(()))

    def update_schedule(self) -> UpdateSchedule:
        return UpdateSchedule(first=self.rollout_steps, period=self.rollout_steps)

    def learn(
        self, state: PPOState, env: Environment, update: Update
    ) -> tuple[PPOState, Diagnostics]:
        rollout, networks = state.rollout, state.trained.parameters
        values = self._value(networks, rollout.choice.seen)
        following = jnp.where(rollout.terminated, 0, self._value(networks, rollout.next_seen))
        rewards = jnp.clip(rollout.reward / state.returns.std(), -CLIP, CLIP)
        errors = rewards + env.discount * following - values
        advantages = accumulate_back(
            errors, jnp.where(rollout.cut, 0, env.discount * self.gae_lambda)
        )
        standardised = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        data, rate = (rollout.choice, standardised, advantages + values, values), jnp.ones(())
        if self.anneal_steps is not None:
            rate = jnp.maximum(1 - (update.step - self.rollout_steps) / self.anneal_steps, 0)

        def on_minibatch(trained: Trained, rows: Array) -> tuple[Trained, Diagnostics]:
            minibatch = jax.tree.map(lambda x: x[rows], data)
            gradients, seen = jax.grad(self._loss, has_aux=True)(trained.parameters, *minibatch)
            return self.apply_gradients(trained, gradients, update.active, scale=rate), seen

        orders = jax.vmap(lambda key: jax.random.permutation(key, self.rollout_steps))(
            jax.random.split(update.key(update.number), self.epochs)
        )
        trained, seen = jax.lax.scan(
            on_minibatch, state.trained, orders.reshape(self.epochs * self.minibatches, -1)
        )
        return state._replace(trained=trained), jax.tree.map(jnp.mean, seen)

    def objective(self, ratio: Array, advantage: Array, kl: Array) -> Array:
        """The surrogate, pulled back where the policy has gained by moving too far."""
        gain = ratio * advantage
        return gain - jnp.where((kl >= self.kl_limit) & (gain > advantage), self.rollback * kl, 0)

    def value_loss(self, values: Array, old_values: Array, returns: Array) -> Array:
        """A value gains nothing by moving further than `value_clip` toward its return."""
        near = jnp.clip(values, old_values - self.value_clip, old_values + self.value_clip)
        return jnp.maximum(jnp.square(values - returns), jnp.square(near - returns)).mean() / 4

    def _loss(
        self, networks: Any, old: Choice, advantages: Array, returns: Array, old_values: Array
    ) -> tuple[Array, Diagnostics]:
        mean, log_std = self._mean(networks, old.seen), networks["log_std"]
        std, old_std = jnp.exp(log_std), jnp.exp(old.log_std)
        log_ratio = norm.logpdf(old.action, mean, std) - norm.logpdf(old.action, old.mean, old_std)
        kl = (
            log_std - old.log_std + (old_std**2 + (old.mean - mean) ** 2) / (2 * std**2) - 0.5
        ).sum(-1)
        actor = -self.objective(jnp.exp(log_ratio.sum(-1)), advantages, kl).mean()
        critic = self.value_loss(self._value(networks, old.seen), old_values, returns)
        entropy = (log_std + jnp.log(2 * jnp.pi * jnp.e) / 2).sum()
        return actor + critic, {
            "actor_loss": actor,
            "critic_loss": critic,
            "kl": kl.mean(),
            "entropy": entropy,
        }

    def _mean(self, networks: Any, seen: Array) -> Array:
        return self.mlp(self.actor_widths, len(networks["log_std"])).apply(networks["actor"], seen)

    def _value(self, networks: Any, seen: Array) -> Array:
        return self.mlp(self.critic_widths, 1).apply(networks["critic"], seen)[..., 0]
