"""What SAC and TD3 share, with any rule for their critics."""

import functools
import math
from typing import Any, ClassVar, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrl_bias import losses
from jaxrl_bias.agents.base import Decision, Diagnostics, Update, UpdateSchedule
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
from jaxrl_bias.core.control import repeat, select
from jaxrl_bias.core.errors import require
from jaxrl_bias.core.randomness import branch
from jaxrl_bias.core.settings import AUTO, Count, Fraction, Positive, Scalar
from jaxrl_bias.envs.base import Environment
from jaxrl_bias.rules import Maxmin, Rule

_SMALL_TASK = 8  # fewer observed numbers than this, as in Pendulum


class ActorCriticState(NamedTuple):
    actor: Trained  # of {"network": ...}, and SAC's "log_temperature"
    critics: Trained
    target_critics: Any
    target_actor: Any  # TD3's
    rows: Rows


class ActorCritic(ReplayAgent):
    """An ensemble of critics, and an actor that climbs them."""

    rule: Rule = Maxmin(members=2)
    optimizer: Optimizer = "adam"
    optimizer_epsilon: Positive = 1e-8
    batch_size: Count = 256
    replay_capacity: Count = 1_000_000

    actor_widths: Widths = AUTO
    critic_widths: Widths = AUTO
    actor: Code | None = None  # actor(outputs): a Flax module of observations
    critic: Code | None = None  # critic(atoms): a Flax module of observations and actions
    polyak: Fraction = 0.005
    updates_per_step: Count = AUTO  # of the critics
    actor_period: Count = AUTO  # in updates of the critics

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
            critic_widths=self.rule.agent_defaults.get("critic_widths", (256, 256)),
            learning_rate=3e-4,
            updates_per_step=self.rule.agent_defaults.get("updates_per_step", 1),
        )
        agent.require_room(env)
        return agent

    def init(self, env: Environment, key: Array) -> ActorCriticState:
        actor_key, critic_key = jax.random.split(key)
        observation, action = env.spaces.blank_observation()[None], env.spaces.blank_action()[None]
        outputs = self._actor_outputs(env)
        actor = _initialised("actor", self._actor(env), outputs, actor_key, observation)

        def critic(key: Array) -> Any:
            return _initialised("critic", self._critic(), self.rule.atoms, key, observation, action)

        critics = jax.vmap(critic)(jax.random.split(critic_key, self.rule.members))
        return ActorCriticState(
            actor=self.with_optimizer(self._with_extras(actor)),
            critics=self.with_optimizer(critics),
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
        action = jnp.where(step < self.warmup_steps, random, decision.action)
        return decision._replace(action=action)

    def policy(
        self, parameters: Any, env: Environment, observation: Array, greedy: Scalar, key: Array
    ) -> Decision:
        noise = 1 - jnp.float32(greedy)
        action, bonus = self._sample(parameters["actor"], env, observation[None], noise, key)
        return Decision(action[0], bonus[0])

    def atoms(
        self, state: ActorCriticState, env: Environment, observation: Array, action: Array
    ) -> Array:
        return self._values(state.critics.parameters, observation[None], action[None])[0]

    def update_schedule(self) -> UpdateSchedule:
        calls = self.updates_per_step // self._updates_per_call()
        return UpdateSchedule(first=max(self.warmup_steps, 2), calls=calls)

    def learn(
        self, state: ActorCriticState, env: Environment, update: Update
    ) -> tuple[ActorCriticState, Diagnostics]:
        """Some updates of the critics, and then one of the actor if it is due."""
        replay, rows, count = self.replay(env), state.rows, self._updates_per_call()

        def learn_critics(state: ActorCriticState, index: Array) -> tuple[ActorCriticState, Any]:
            sample_key, key, _ = branch(update.key(index), 3)
            steps = replay.draw(update.step, self.batch_size, sample_key)
            batch = replay.batch(rows, steps, env.discount)
            state, diagnostics = self._learn_critics(state, env, batch, key, update.active)
            return state, (batch.observation, diagnostics)

        indices = count * update.number + jnp.arange(count)
        state, (observations, of_critics) = jax.lax.scan(learn_critics, state, indices)
        *_, actor_key = branch(update.key(indices[-1]), 3)
        skipped = dict.fromkeys(self.actor_diagnostics, jnp.float32(jnp.nan))

        def learn_actor(_: Any, active: Scalar, carry: Any) -> Any:
            state, seen = self._learn_actor(carry[0], env, observations[-1], actor_key, active)
            return state, select(active, seen, skipped)

        if self.actor_period == count:
            state, of_actor = learn_actor(0, update.active, (state, skipped))
        else:
            done = update.step % self.actor_period * self.updates_per_step
            is_due = (done + indices[-1] + 1) % self.actor_period == 0
            state, of_actor = repeat(
                jnp.int32(is_due & update.active), learn_actor, (state, skipped), 1
            )
        return state, {name: jnp.nanmean(x, 0) for name, x in of_critics.items()} | of_actor

    def _updates_per_call(self) -> int:
        """Of the critics: as many as can never have an update of the actor between them."""
        return math.gcd(self.updates_per_step, self.actor_period)

    def _learn_critics(
        self, state: ActorCriticState, env: Environment, batch: Batch, key: Array, active: Scalar
    ) -> tuple[ActorCriticState, Diagnostics]:
        action_key, rule_key = branch(key, 2)
        actor = state.actor.parameters if state.target_actor is None else state.target_actor
        action, bonus = self._sample(actor, env, batch.next_observation, 1.0, action_key)
        following = self._values(state.target_critics, batch.next_observation, action)
        reward = batch.reward + batch.discount * bonus
        target = functools.partial(losses.action_target, self.rule, key=rule_key)
        targets = jax.vmap(target)(following, reward, batch.discount)

        def loss(critics: Any) -> tuple[Array, Array]:
            predicted = self._values(critics, batch.observation, batch.action)
            each = losses.regression(predicted, targets, self.rule.masses(targets.shape[-1]))
            return (batch.weight[:, None] * each).mean(), predicted

        critics = state.critics.parameters
        (total, predicted), gradients = jax.value_and_grad(loss, has_aux=True)(critics)
        state = state._replace(critics=self.apply_gradients(state.critics, gradients, active))
        return state, {"critic_loss": total} | self.ensemble_diagnostics(predicted, following)

    def _actor(self, env: Environment) -> nn.Module:
        outputs = self._actor_outputs(env)
        return build(self.actor, outputs) if self.actor else self.mlp(self.actor_widths, outputs)

    def _critic(self) -> nn.Module:
        atoms = self.rule.atoms
        return build(self.critic, atoms) if self.critic else self.mlp(self.critic_widths, atoms)

    def _values(self, critics: Any, observations: Array, actions: Array) -> Array:
        """[batch, members, atoms]."""
        apply = jax.vmap(self._critic().apply, (0, None, None), out_axes=1)
        return jnp.float32(apply(critics, observations, actions))

    def _follow(self, trained: Trained, target: Any, active: Scalar) -> Any:
        return select(
            active, optax.incremental_update(trained.parameters, target, self.polyak), target
        )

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
        self,
        state: ActorCriticState,
        env: Environment,
        observations: Array,
        key: Array,
        active: Scalar,
    ) -> tuple[ActorCriticState, Diagnostics]:
        raise NotImplementedError


def _initialised(role: str, module: nn.Module, outputs: int, key: Array, *inputs: Array) -> Any:
    output, variables = module.init_with_output(key, *inputs)
    shape = list(getattr(output, "shape", ()))
    require(
        shape == [1, outputs],
        f"the {role} must return [batch, {outputs}]; for a batch of 1 it returned {shape}",
    )
    require(set(variables) <= {"params"}, f"the {role} may hold only params, not {set(variables)}")
    return variables
