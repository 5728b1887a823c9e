"""What SAC, TD3 and their kin share, with any rule for their critics."""

import functools
import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrl_bias import losses
from jaxrl_bias.agents import modules
from jaxrl_bias.agents.base import Decision, Diagnostics, Transition, Update, UpdateSchedule
from jaxrl_bias.agents.deep import Code, Optimizer, Trained, Widths, require_continuous
from jaxrl_bias.agents.replay import Batch
from jaxrl_bias.agents.replay_agent import ReplayAgent
from jaxrl_bias.agents.scale import Scale, normalized
from jaxrl_bias.core.control import repeat, select
from jaxrl_bias.core.errors import require
from jaxrl_bias.core.randomness import branch, child
from jaxrl_bias.core.settings import AUTO, Count, NonNegative, Positive, Scalar
from jaxrl_bias.envs.base import Environment
from jaxrl_bias.rules import Maxmin, Rule

_SMALL_TASK = 8  # fewer observed numbers than this, as in Pendulum
_ON_SMALL_TASKS = {
    "actor_widths": (128, 128), "critic_widths": (128, 128), "learning_rate": 1e-3,
    "warmup_steps": 1_000,
}  # fmt: skip
_USUAL = {
    "actor_widths": (256, 256), "critic_widths": (256, 256), "learning_rate": 3e-4,
    "warmup_steps": 1_000, "updates_per_step": 1,
}  # fmt: skip
_ENTROPY = "_entropy"


class ActorCriticState(NamedTuple):
    actor: Trained  # of {"network": ...}, and SAC's "log_temperature"
    critics: Trained
    target_critics: Any = None
    target_actor: Any = None  # TD3's
    rows: Any = None
    observations: Scale | None = None
    extra: Any = ()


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
    critic_learning_rate: NonNegative | Code | None = None  # by default, `learning_rate`
    critic_layer_norm: bool = False  # `layer_norm`, for the critics alone
    batch_norm: bool = False
    target_networks: bool = True  # without them, the next pairs join the batch
    actor_period: Count = AUTO  # in updates of the critics

    _state = ActorCriticState

    def check(self) -> None:
        super().check()
        self.rule.require_one_set("an actor-critic")
        self.rule.require_one_action("an actor-critic")
        is_ready_made = isinstance(self.optimizer, optax.GradientTransformation)
        require(
            self.critic_learning_rate is None or not is_ready_made,
            "critic_learning_rate needs an optimizer that is a name, or a function of the rate",
        )

    def resolve(self, env: Environment) -> Self:
        require_continuous(self, env)
        published = {name: x for name, x in self._published().items() if name in _USUAL}
        small = _ON_SMALL_TASKS if env.spaces.shape[0] < _SMALL_TASK else {}
        agent = self.with_defaults(**_USUAL | published | small)
        if not self.target_networks:
            return agent.replace(target_period=None, polyak=None)._resolved(env)
        return agent._resolved(env, polyak=0.005)

    def parameters(self, state: ActorCriticState) -> Any:
        networks = {"actor": state.actor.parameters, "critics": state.critics.parameters}
        return self._with_scale(state, networks)

    def restored(self, parameters: Any) -> ActorCriticState:
        actor, critics = (Trained(parameters[name], None) for name in ("actor", "critics"))
        return ActorCriticState(actor, critics, observations=parameters.get("observations"))

    def act(
        self, state: ActorCriticState, env: Environment, observation: Array, step: Array, key: Array
    ) -> Decision:
        """The memo is minus the action's log-density."""
        random_key, key = branch(key, 2)
        actor, size = state.actor.parameters, env.spaces.actions
        seen, is_early = normalized(state.observations, observation), step < self.warmup_steps
        actions, entropies = self._behave(actor, env, seen[None], key)
        action = jnp.where(is_early, jax.random.uniform(random_key, (size,), minval=-1), actions[0])
        entropy = jnp.where(is_early, size * math.log(2), entropies[0])
        return Decision(action, self._in_task_units(self._temperature(actor) * entropy), entropy)

    def policy(
        self, parameters: Any, env: Environment, observation: Array, greedy: Scalar, key: Array
    ) -> Decision:
        actor, seen = parameters["actor"], normalized(parameters.get("observations"), observation)
        action, entropy = self._sample(actor, env, seen[None], 1 - jnp.float32(greedy), key)
        return Decision(action[0], self._in_task_units(self._temperature(actor) * entropy[0]))

    def atoms(
        self, state: ActorCriticState, env: Environment, observation: Array, action: Array
    ) -> Array:
        seen = normalized(state.observations, observation)
        values, _ = self._values(state.critics.parameters, seen[None], action[None])
        return self._in_task_units(values[0])

    def update_schedule(self) -> UpdateSchedule:
        calls = self.updates_per_step // self._updates_per_call()
        return super().update_schedule()._replace(calls=calls)

    def learn(
        self, state: ActorCriticState, env: Environment, update: Update
    ) -> tuple[ActorCriticState, Diagnostics]:
        """Some updates of the critics, and then one of the actor if it is due."""
        rows, count, active = state.rows, self._updates_per_call(), update.active

        def learn_critics(state: ActorCriticState, index: Array) -> tuple[ActorCriticState, Any]:
            sample_key, key, _, before_key, after_key = branch(update.key(index), 5)
            steps = self.replay(env).draw(update.step, self.batch_size, sample_key)
            batch = self._batch(state._replace(rows=rows), env, steps, before_key)
            state, diagnostics = self._learn_critics(state, env, batch, key, active)
            state = self._after_update(state, env, batch, after_key, active)
            return state, (batch.observation, diagnostics)

        indices = count * update.number + jnp.arange(count)
        state, (observations, of_critics) = jax.lax.scan(learn_critics, state, indices)
        actor_key = child(update.key(indices[-1]), 2)
        skipped = dict.fromkeys(self.actor_diagnostics, jnp.float32(jnp.nan))

        def learn_actor(_: Any, active: Scalar, carry: Any) -> Any:
            state, seen = self._learn_actor(carry[0], env, observations[-1], actor_key, active)
            return state, select(active, seen, skipped)

        if self.actor_period == count:
            state, of_actor = learn_actor(0, active, (state, skipped))
        else:
            done = update.step // self.update_period % self.actor_period * self.updates_per_step
            is_due = (done + indices[-1] + 1) % self.actor_period == 0
            state, of_actor = repeat(jnp.int32(is_due & active), learn_actor, (state, skipped), 1)
        return state, {name: jnp.nanmean(x, 0) for name, x in of_critics.items()} | of_actor

    def _updates_per_call(self) -> int:
        """Of the critics: as many as can never have an update of the actor between them."""
        return math.gcd(self.updates_per_step, self.actor_period)

    def _learn_critics(
        self, state: ActorCriticState, env: Environment, batch: Batch, key: Array, active: Scalar
    ) -> tuple[ActorCriticState, Diagnostics]:
        with_gradients = jax.value_and_grad(self._critic_loss, has_aux=True)
        (loss, (moved, seen)), gradients = with_gradients(
            state.critics.parameters, state, env, batch, key
        )
        critics = self.apply_gradients(
            state.critics, gradients, active, moved=moved, rate=self.critic_learning_rate
        )
        return state._replace(critics=critics), {"critic_loss": loss} | seen

    def _critic_loss(
        self, critics: Any, state: ActorCriticState, env: Environment, batch: Batch, key: Array
    ) -> tuple[Array, tuple[Any, Diagnostics]]:
        action_key, rule_key, dropout, target_key = branch(key, 4)
        actor = state.actor.parameters if state.target_actor is None else state.target_actor
        action, entropy = self._sample(actor, env, batch.next_observation, 1.0, action_key)
        pairs, next_pairs = (batch.observation, batch.action), (batch.next_observation, action)
        if self.target_networks:
            predicted, moved = self._values(critics, *pairs, dropout)
            following = self._fixed_values(state.target_critics, *next_pairs, target_key)
        else:  # as one batch, so that both have the same batch statistics
            observations, actions = map(jnp.concatenate, zip(pairs, next_pairs, strict=True))
            both, moved = self._values(critics, observations, actions, dropout)
            predicted, following = jnp.split(both, 2)
            following = jax.lax.stop_gradient(following)
        entropies = batch.discount * entropy + batch.later_extras.get(_ENTROPY, 0)
        reward = batch.reward + self._temperature(actor) * entropies
        target = functools.partial(losses.action_target, self.rule, key=rule_key)
        targets = jax.vmap(target)(
            self._in_task_units(following), reward, self._scaled(batch.discount)
        )
        each = losses.regression(predicted, targets, self.rule.masses(targets.shape[-1]))
        loss = (batch.weight[:, None] * self._masked(batch, each)).mean()
        return loss, (
            moved,
            self._ensemble_diagnostics(jax.lax.stop_gradient(predicted), following),
        )

    def _fields(
        self, state: Any, env: Environment, transition: Transition, memo: Any, key: Array
    ) -> dict[str, Array]:
        """A return of several steps has the entropy terms of those in between."""
        fields = super()._fields(state, env, transition, memo, key)
        return fields | ({_ENTROPY: memo} if self.n_step > 1 else {})

    def _networks(self, env: Environment, key: Array) -> dict[str, Any]:
        actor_key, critic_key = jax.random.split(key)
        observation, action = env.spaces.blank_observation()[None], env.spaces.blank_action()[None]
        outputs = self._actor_outputs(env)
        actor = _initialised("actor", self._actor(env), outputs, actor_key, observation)

        def critic(key: Array) -> Any:
            return _initialised("critic", self._critic(), self.rule.atoms, key, observation, action)

        critics = jax.vmap(critic)(jax.random.split(critic_key, self.rule.members))
        return {
            "actor": self.with_optimizer(self._with_extras(actor)),
            "critics": self.with_optimizer(critics, self.critic_learning_rate),
            "target_critics": critics if self.target_networks else None,
        }

    def _move_targets(self, state: ActorCriticState) -> ActorCriticState:
        def moved(trained: Trained, target: Any) -> Any:
            return None if target is None else self._followed(trained.parameters, target)

        return state._replace(
            target_critics=moved(state.critics, state.target_critics),
            target_actor=moved(state.actor, state.target_actor),
        )

    def _actor(self, env: Environment) -> nn.Module:
        outputs = self._actor_outputs(env)
        if self.actor:
            return modules.build(self.actor, outputs)
        return self.mlp(self.actor_widths, outputs, batch_norm=self.batch_norm)

    def _critic(self) -> nn.Module:
        if self.critic:
            return modules.build(self.critic, self.rule.atoms)
        layer_norm = self.layer_norm or self.critic_layer_norm
        layers = {"layer_norm": layer_norm, "batch_norm": self.batch_norm, "dropout": self.dropout}
        return self.mlp(self.critic_widths, self.rule.atoms, **layers)

    def _outputs(
        self, actor: Any, env: Environment, observations: Array, dropout: Array | None = None
    ) -> tuple[Array, Any]:
        """The actor's, and its parameters as `modules.forward` moves them on."""
        outputs, moved = modules.forward(
            self._actor(env), actor["network"], observations, dropout=dropout
        )
        return jnp.float32(outputs), actor | {"network": moved}

    def _values(
        self, critics: Any, observations: Array, actions: Array, dropout: Array | None = None
    ) -> tuple[Array, Any]:
        """[batch, members, atoms], and the critics as `modules.forward` moves them on."""

        def member(critic: Any, k: Array) -> tuple[Array, Any]:
            own = None if dropout is None else child(dropout, k)
            return modules.forward(self._critic(), critic, observations, actions, dropout=own)

        members = jnp.arange(len(jax.tree.leaves(critics)[0]))
        values, moved = jax.vmap(member, out_axes=(1, 0))(critics, members)
        return jnp.float32(values), moved

    def _fixed_values(self, critics: Any, observations: Array, actions: Array, key: Array) -> Array:
        """`_values` in an update, of critics that do not learn from it."""
        dropout = modules.unless_statistics(critics, key)
        return self._values(critics, observations, actions, dropout)[0]

    # What the agents differ in.

    actor_diagnostics: ClassVar[tuple[str, ...]] = ("actor_loss",)

    def _published(self) -> Mapping[str, Any]:
        """The defaults that differ from the usual ones."""
        return self.rule.agent_defaults

    def _actor_outputs(self, env: Environment) -> int:
        raise NotImplementedError

    def _with_extras(self, network: Any) -> dict[str, Any]:
        return {"network": network}

    def _temperature(self, actor: Any) -> Scalar:
        return 0.0

    def _sample(
        self, actor: Any, env: Environment, observations: Array, noise: Scalar, key: Array
    ) -> tuple[Array, Array]:
        """Actions of the policy that the critics value, and entropies. `noise` 0 is greedy."""
        raise NotImplementedError

    def _behave(
        self, actor: Any, env: Environment, observations: Array, key: Array
    ) -> tuple[Array, Array]:
        """The same, of the policy that acts in training."""
        return self._sample(actor, env, observations, 1.0, key)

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
    output, variables = modules.initialise(module, key, *inputs)
    shape = list(getattr(output, "shape", ()))
    require(
        shape == [1, outputs],
        f"the {role} must return [batch, {outputs}]; for a batch of 1 it returned {shape}",
    )
    return variables
