"""What deep agents share: the settings of their networks and optimisers, and replay."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array
from msgspec import Meta

from jaxrl_bias.agents.base import Agent, Diagnostics, Transition, Update
from jaxrl_bias.agents.networks import MLP, Activation, Precision
from jaxrl_bias.agents.replay import Replay
from jaxrl_bias.core.control import select
from jaxrl_bias.core.errors import require
from jaxrl_bias.core.settings import AUTO, Count, NonNegative, Positive, Scalar, Whole
from jaxrl_bias.core.tracing import bytes_of, equations
from jaxrl_bias.envs.base import Environment

Code = Callable[..., Any]
Optimizer = Literal["adam", "rmsprop", "centered_rmsprop"] | Code
Widths = tuple[Annotated[int, Meta(ge=1, le=2**20)], ...]

_DIAGNOSED = 8  # transitions of each batch; enough for a mean over a record's updates
_NEVER_FUSED = ("dot_general", "conv_general_dilated", "concatenate", "gather")


class Trained(NamedTuple):
    """Parameters, with their optimiser's state."""

    parameters: Any
    optimizer: Any


class NetworkAgent(Agent):
    """A field left as `AUTO` takes the value published for the agent, rule and observations."""

    learning_rate: NonNegative | Code = AUTO  # or an optax schedule over updates
    optimizer: Optimizer = AUTO
    optimizer_epsilon: Positive = AUTO
    max_gradient_norm: NonNegative | None = None  # 0 does not clip
    activation: Activation | Code = "relu"
    layer_norm: bool = False
    precision: Precision = "tensorfloat32"  # of hidden layers' matmuls

    learns_in_updates = True

    def update_bytes(self, state: Any, env: Environment) -> int:
        """Twice the arrays of one update that XLA has to write to memory."""
        traced = Agent.traced_learn.trace(self, state, env, Update.blank()).jaxpr
        written = (e.outvars for e in equations(traced.jaxpr) if e.primitive.name in _NEVER_FUSED)
        return 2 * bytes_of([variable.aval for outputs in written for variable in outputs])

    def mlp(self, widths: Widths, outputs: int | None = None, noise: Any = None) -> Any:
        return MLP(tuple(widths), outputs, self.activate, self.layer_norm, self.precision, noise)

    @property
    def activate(self) -> Callable[[Array], Array]:
        return self.activation if callable(self.activation) else getattr(nn, self.activation)

    def with_optimizer(self, parameters: Any) -> Trained:
        return Trained(parameters, self._optimizer().init(parameters))

    def apply_gradients(
        self, trained: Trained, gradients: Any, active: Scalar = True, scale: Scalar = 1.0
    ) -> Trained:
        if self.max_gradient_norm is not None:
            limit = jnp.where(self.max_gradient_norm > 0, self.max_gradient_norm, jnp.inf)
            gradients, _ = optax.clip_by_global_norm(limit).update(gradients, optax.EmptyState())
        updates, state = self._optimizer().update(gradients, trained.optimizer, trained.parameters)
        parameters = optax.apply_updates(trained.parameters, optax.tree.scale(scale, updates))
        return select(active, Trained(parameters, state), trained)

    def _optimizer(self) -> optax.GradientTransformation:
        chosen, rate, epsilon = self.optimizer, self.learning_rate, self.optimizer_epsilon
        if isinstance(chosen, optax.GradientTransformation):
            return chosen
        if callable(chosen):
            return chosen(rate)
        if chosen == "adam":
            return optax.adam(rate, eps=epsilon)
        centered = chosen == "centered_rmsprop"
        return optax.rmsprop(rate, 0.95, epsilon, eps_in_sqrt=False, centered=centered)


class ReplayAgent(NetworkAgent):
    """An agent whose state has `rows` of replay."""

    batch_size: Count = AUTO
    replay_capacity: Count = AUTO
    warmup_steps: Whole = AUTO  # random actions, and no learning

    def replay(self, env: Environment) -> Replay:
        return Replay(env.spaces, self.replay_capacity, env.time_limit)

    def observe(
        self,
        state: Any,
        env: Environment,
        transition: Transition,
        memo: Any,
        step: Array,
        key: Array,
    ) -> Any:
        return state._replace(rows=self.replay(env).add(state.rows, transition, step))

    def trimmed(self, state: Any, env: Environment, steps: int) -> Any:
        return state._replace(rows=self.replay(env).trimmed(state.rows, steps))

    def interrupt(self, state: Any, env: Environment, step: Array) -> Any:
        return state._replace(rows=self.replay(env).interrupt(state.rows, step))

    def require_room(self, env: Environment) -> None:
        replay = self.replay(env)
        least = replay.depth + replay.n_step
        require(replay.capacity >= least, f"replay_capacity must be at least {least} here")

    def ensemble_diagnostics(self, predicted: Array, following: Array) -> Diagnostics:
        """From values [batch, members, atoms] of the pairs taken, and of the next ones."""
        figures = jax.vmap(self.rule.diagnostics)(following[:_DIAGNOSED])
        spread = {"spread": predicted.mean(2).std(1).mean()} if self.rule.members > 1 else {}
        return spread | {name: values.mean(0) for name, values in figures.items()}


def build(code: Any, *arguments: Any) -> nn.Module:
    """The user's Flax module: as it is, or made by calling its class or factory."""
    module = code if isinstance(code, nn.Module) else code(*arguments)
    require(isinstance(module, nn.Module), f"expected a flax.linen module, got {module!r}")
    return module


def require_continuous(agent: Agent, env: Environment) -> None:
    name, spaces = type(agent).__name__, env.spaces
    require(spaces.continuous, f"{name} needs continuous actions; use dqn or rainbow")
    require(
        spaces.observations == "vector",
        f"{name} needs vector observations, not {spaces.observations}",
    )
