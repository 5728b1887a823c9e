"""What deep agents share: the settings of their networks and optimisers."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import optax
from jax import Array
from msgspec import Meta

from jaxrl_bias.agents.base import Agent, Update
from jaxrl_bias.agents.modules import with_statistics
from jaxrl_bias.agents.networks import MLP, Activation, Precision
from jaxrl_bias.agents.scale import Scale
from jaxrl_bias.core.control import select
from jaxrl_bias.core.errors import require
from jaxrl_bias.core.settings import AUTO, NonNegative, Positive, Scalar
from jaxrl_bias.core.tracing import bytes_of, equations
from jaxrl_bias.envs.base import Environment

Code = Callable[..., Any]
Optimizer = Literal["adam", "rmsprop", "centered_rmsprop"] | Code
Widths = tuple[Annotated[int, Meta(ge=1, le=2**20)], ...]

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
    adam_beta1: Annotated[float, Meta(ge=0, lt=1)] | None = None  # 0.9
    max_gradient_norm: NonNegative | None = None  # 0 does not clip
    activation: Activation | Code = "relu"
    layer_norm: bool = False
    precision: Precision = "tensorfloat32"  # of hidden layers' matmuls
    normalize_observations: bool = False

    learns_in_updates = True

    def update_bytes(self, state: Any, env: Environment) -> int:
        """Twice the arrays of one update that XLA has to write to memory."""
        traced = Agent.traced_learn.trace(self, state, env, Update.blank()).jaxpr
        written = (e.outvars for e in equations(traced.jaxpr) if e.primitive.name in _NEVER_FUSED)
        return 2 * bytes_of([variable.aval for outputs in written for variable in outputs])

    def mlp(self, widths: Widths, outputs: int | None = None, **options: Any) -> Any:
        options = {"layer_norm": self.layer_norm, "precision": self.precision} | options
        return MLP(tuple(widths), outputs, self.activate, **options)

    def first_scale(self, env: Environment) -> Scale | None:
        """Of the observations, if they are to be normalised."""
        if not self.normalize_observations:
            return None
        require(env.spaces.observations == "vector", "normalize_observations is for vectors only")
        return Scale.unit(env.spaces.shape)

    @property
    def activate(self) -> Callable[[Array], Array]:
        return self.activation if callable(self.activation) else getattr(nn, self.activation)

    def with_optimizer(self, parameters: Any, rate: Any = None) -> Trained:
        return Trained(parameters, self._optimizer(rate).init(parameters))

    def apply_gradients(
        self,
        trained: Trained,
        gradients: Any,
        active: Scalar = True,
        *,
        moved: Any = None,
        rate: Any = None,
        scale: Scalar = 1.0,
    ) -> Trained:
        """`moved` are the variables that the forward pass gave. `rate` replaces `learning_rate`."""
        if self.max_gradient_norm is not None:
            limit = jnp.where(self.max_gradient_norm > 0, self.max_gradient_norm, jnp.inf)
            gradients, _ = optax.clip_by_global_norm(limit).update(gradients, optax.EmptyState())
        updates, state = self._optimizer(rate).update(
            gradients, trained.optimizer, trained.parameters
        )
        parameters = optax.apply_updates(trained.parameters, optax.tree.scale(scale, updates))
        parameters = parameters if moved is None else with_statistics(parameters, moved)
        return select(active, Trained(parameters, state), trained)

    def _optimizer(self, rate: Any) -> optax.GradientTransformation:
        chosen, epsilon = self.optimizer, self.optimizer_epsilon
        rate = self.learning_rate if rate is None else rate
        if isinstance(chosen, optax.GradientTransformation):
            return chosen
        if callable(chosen):
            return chosen(rate)
        if chosen == "adam":
            return optax.adam(
                rate, 0.9 if self.adam_beta1 is None else self.adam_beta1, eps=epsilon
            )
        centered = chosen == "centered_rmsprop"
        return optax.rmsprop(rate, 0.95, epsilon, eps_in_sqrt=False, centered=centered)


def require_continuous(agent: Agent, env: Environment) -> None:
    name, spaces = type(agent).__name__, env.spaces
    require(spaces.continuous, f"{name} needs continuous actions; use dqn or rainbow")
    require(
        spaces.observations == "vector",
        f"{name} needs vector observations, not {spaces.observations}",
    )
