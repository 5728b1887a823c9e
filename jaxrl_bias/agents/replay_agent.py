"""What all agents with a replay share: when they learn, from what, and how their targets follow."""

from typing import Annotated, Any, ClassVar, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array
from msgspec import Meta

from jaxrl_bias.agents import hooks
from jaxrl_bias.agents.base import Diagnostics, Periodic, Transition, UpdateSchedule
from jaxrl_bias.agents.deep import NetworkAgent
from jaxrl_bias.agents.replay import Batch, Replay
from jaxrl_bias.agents.scale import normalized
from jaxrl_bias.core.control import select
from jaxrl_bias.core.errors import require
from jaxrl_bias.core.randomness import branch, child, coins
from jaxrl_bias.core.settings import AUTO, Count, Fraction, Positive, Scalar, Whole
from jaxrl_bias.envs.base import Environment

_DIAGNOSED = 8  # transitions of each batch; enough for a mean over a record's updates
_MASK = "_bootstrap_mask"


class ReplayAgent(NetworkAgent):
    """Its state has its networks, `rows` of replay, the `observations`' scale, and `extra`."""

    batch_size: Count = AUTO
    replay_capacity: Count = AUTO
    warmup_steps: Whole = AUTO  # with no learning
    n_step: Annotated[int, Meta(ge=1, le=1_000)] = 1
    update_period: Count = AUTO  # in steps
    updates_per_step: Count = AUTO  # at each step that learns
    target_period: Count = AUTO  # in steps. Without it, the targets move at every update
    polyak: Fraction = AUTO  # how far they move. Without it, all the way
    reset_period: Count | None = None  # in steps
    bootstrap_probability: Annotated[float, Meta(gt=0, le=1)] | None = None
    dropout: Annotated[float, Meta(ge=0, lt=1)] | None = None  # in the networks that give values
    reward_scale: Positive | None = None

    _state: ClassVar[Any]

    def check(self) -> None:
        require(
            self.bootstrap_probability is None or self.rule.members > 1,
            "bootstrap_probability needs a rule with several members",
        )

    # For subclasses, beside `initial_extra` and `after_step`.

    def replay_fields(
        self, state: Any, env: Environment, transition: Transition, key: Array
    ) -> dict[str, Array]:
        """What to store with a transition. It comes back in `batch.extras`."""
        return {}

    def before_update(self, state: Any, env: Environment, batch: Batch, key: Array) -> Batch:
        """The batch to learn from. Its rewards and observations are not yet scaled."""
        return batch

    def after_update(self, state: Any, env: Environment, batch: Batch, key: Array) -> Any:
        """A change of the state, after each update of the values on this scaled `batch`."""
        return state

    # What the loop calls.

    def init(self, env: Environment, key: Array) -> Any:
        state = self._state(
            **self._networks(env, key),
            observations=self.first_scale(env),
            extra=self.initial_extra(env, child(key, 1)),
        )
        seen, no = env.spaces.blank_observation(), jnp.bool(False)
        blank = Transition(
            seen, env.spaces.blank_action(), jnp.zeros(()), seen, no, no, jnp.int32(0), True
        )
        fields = jax.eval_shape(lambda: self._fields(state, env, blank, jnp.zeros(()), key))
        return state._replace(rows=self.replay(env).init(**fields))

    def observe(
        self,
        state: Any,
        env: Environment,
        transition: Transition,
        memo: Any,
        step: Array,
        key: Array,
    ) -> Any:
        fields = self._fields(state, env, transition, memo, key)
        scale = state.observations and state.observations.add(transition.observation, step + 1)
        return state._replace(
            rows=self.replay(env).add(state.rows, transition, step, **fields),
            observations=select(transition.active, scale, state.observations),
        )

    def update_schedule(self) -> UpdateSchedule:
        first = max(self.warmup_steps, self.n_step + 1)
        return UpdateSchedule(first, self.update_period, self.updates_per_step)

    def periodic(self, env: Environment) -> list[Periodic]:
        changes = [
            (self.target_period, lambda state, _: self._move_targets(state)),
            (self.reset_period, lambda state, key: state._replace(**self._networks(env, key))),
        ]
        return [Periodic(period, change) for period, change in changes if period]

    def trimmed(self, state: Any, env: Environment, steps: int) -> Any:
        return state._replace(rows=self.replay(env).trimmed(state.rows, steps))

    def interrupt(self, state: Any, env: Environment, step: Array) -> Any:
        return state._replace(rows=self.replay(env).interrupt(state.rows, step))

    def replay(self, env: Environment) -> Replay:
        gap = 1 if env.may_truncate else env.time_limit
        return Replay(env.spaces, self.replay_capacity, gap, self.n_step)

    # What the agents differ in.

    def _networks(self, env: Environment, key: Array) -> dict[str, Any]:
        """The fields of the state that hold new networks, with their optimisers and targets."""
        raise NotImplementedError

    def _move_targets(self, state: Any) -> Any:
        raise NotImplementedError

    def _fields(
        self, state: Any, env: Environment, transition: Transition, memo: Any, key: Array
    ) -> dict[str, Array]:
        mask_key, key = branch(key, 2)
        fields = dict(self.replay_fields(state, env, transition, key))
        if self.bootstrap_probability is not None:
            fields[_MASK] = coins(mask_key, self.bootstrap_probability, (self.rule.members,))
        return fields

    # What they build on.

    def _resolved(self, env: Environment, **targets: Any) -> Self:
        """The end of `resolve`. `targets` is the default for how they follow."""
        replay = self.replay(env)
        least = replay.depth + replay.n_step
        require(replay.capacity >= least, f"replay_capacity must be at least {least} here")
        is_chosen = self.target_period is not None or self.polyak is not None
        agent = self.with_defaults(update_period=1, updates_per_step=1)
        return agent if is_chosen else agent.replace(**targets)

    def _batch(self, state: Any, env: Environment, steps: Array, key: Array) -> Batch:
        """As the networks see it."""
        batch = self.replay(env).batch(state.rows, steps, env.discount)
        batch = self.before_update(state, env, batch, key)
        return batch._replace(
            observation=normalized(state.observations, batch.observation),
            next_observation=normalized(state.observations, batch.next_observation),
            reward=self._scaled(batch.reward),
        )

    def _masked(self, batch: Batch, losses: Array) -> Array:
        """Of `losses` [batch, members], only those of the members that may learn from each row."""
        return jnp.where(batch.extras[_MASK], losses, 0) if _MASK in batch.extras else losses

    def _followed(self, online: Any, target: Any) -> Any:
        if self.polyak is None:
            return online
        return optax.incremental_update(online, target, self.polyak)

    def _after_gradients(self, state: Any, active: Scalar) -> Any:
        """With the targets moved, unless they have a period of their own."""
        return state if self.target_period else select(active, self._move_targets(state), state)

    def _after_update(
        self, state: Any, env: Environment, batch: Batch, key: Array, active: Scalar
    ) -> Any:
        return hooks.applied(
            "after_update", state, self.after_update(state, env, batch, key), active
        )

    def _scaled(self, values: Any) -> Any:
        return values if self.reward_scale is None else values * self.reward_scale

    def _in_task_units(self, values: Any) -> Any:
        """As metrics read them, and as a rule sees them, so that its settings mean one thing."""
        return values if self.reward_scale is None else values / self.reward_scale

    def _with_scale(self, state: Any, parameters: dict[str, Any]) -> dict[str, Any]:
        return parameters | ({"observations": state.observations} if state.observations else {})

    def _ensemble_diagnostics(self, predicted: Array, following: Array) -> Diagnostics:
        """From values [batch, members, atoms] of the pairs taken, and of the next ones."""
        figures = jax.vmap(self.rule.diagnostics)(following[:_DIAGNOSED])
        if self.rule.members > 1:
            figures["spread"] = self._in_task_units(predicted.mean(2).std(1))
        return {name: values.mean(0) for name, values in figures.items()}
