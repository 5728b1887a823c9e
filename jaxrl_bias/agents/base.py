"""The one interface that the training loop sees of any agent."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_bias.core.randomness import fold_in
from jaxrl_bias.core.settings import Scalar, Settings
from jaxrl_bias.core.tracing import bytes_of
from jaxrl_bias.envs.base import Environment
from jaxrl_bias.rules import QL, Rule

Diagnostics = dict[str, Array]


class Transition(NamedTuple):
    observation: Array
    action: Array
    reward: Array
    next_observation: Array  # the real one, also when the episode ends here
    terminated: Array  # nothing is bootstrapped past this step
    over: Array  # the next step belongs to a new episode
    age: Array  # steps taken in this episode before this one
    active: Scalar  # false for a step that only fills up a loop, and must change nothing


class Decision(NamedTuple):
    action: Array
    bonus: Array | float = 0.0  # what the critic counts on top of the reward: SAC's entropy term
    memo: Any = ()  # handed back to `observe`


class Update(NamedTuple):
    """One call of `learn`."""

    step: Array
    number: Array  # among this step's calls
    step_key: Array
    active: Scalar  # as a transition's

    def key(self, index: Array) -> Array:
        """For this step's gradient update with that index, which must depend on `number`.

        Else XLA would move sampling and targets out of the loop, and compute them in the warm-up.
        """
        return fold_in(self.step_key, index)

    @classmethod
    def blank(cls) -> "Update":
        """For finding the shapes of what `learn` computes."""
        return cls(jnp.int32(0), jnp.int32(0), jax.random.key(0), jnp.bool(True))


class UpdateSchedule(NamedTuple):
    """When an agent learns. It is static, and becomes the structure of the training loop."""

    first: int = 0  # the earliest step
    period: int = 1  # the agent learns at the steps that this divides
    calls: int = 1  # of `learn`, at each such step


class Periodic(NamedTuple):
    """A change of the state that follows each step whose number `period` divides, but the first."""

    period: int
    change: Callable[[Any, Array], Any]  # of the state and a key


class Agent(Settings):
    """Pure functions over an agent's state. `step` counts environment steps from zero."""

    rule: Rule = QL()

    # An agent learns either in `observe`, or in calls of `learn` on its `update_schedule`.
    learns_in_updates = False
    values_actions = True  # False if `value` is V(s), and ignores the action

    def resolve(self, env: Environment) -> Self:
        """This agent with every default filled in. Raises `UserError` if it cannot run in `env`."""
        return self

    def init(self, env: Environment, key: Array) -> Any:
        raise NotImplementedError

    def act(
        self, state: Any, env: Environment, observation: Array, step: Array, key: Array
    ) -> Decision:
        raise NotImplementedError

    def observe(
        self,
        state: Any,
        env: Environment,
        transition: Transition,
        memo: Any,
        step: Array,
        key: Array,
    ) -> Any:
        """Take in one transition: update a table, or write to a replay or a rollout."""
        raise NotImplementedError

    def initial_extra(self, env: Environment, key: Array) -> Any:
        """A subclass's own state, as any pytree of arrays. It becomes `state.extra`."""
        return ()

    def after_step(self, state: Any, env: Environment, transition: Transition, key: Array) -> Any:
        """A subclass's change of the state, once `observe` has taken in a transition."""
        return state

    def value(self, state: Any, env: Environment, observation: Array, action: Array) -> Array:
        """The acting value of one pair."""
        return self.rule.act(self.atoms(state, env, observation, action))

    def atoms(self, state: Any, env: Environment, observation: Array, action: Array) -> Array:
        """All the values of one pair [members, atoms]."""
        raise NotImplementedError

    def table(self, state: Any, env: Environment) -> Array:
        """In a finite MDP, all the values [states, members, actions, atoms]."""
        raise NotImplementedError

    def policy(
        self, parameters: Any, env: Environment, observation: Array, greedy: Scalar, key: Array
    ) -> Decision:
        """Act for an evaluation: greedily, or else as the policy whose value is estimated."""
        raise NotImplementedError

    def parameters(self, state: Any) -> Any:
        """All that `policy` and `value` need of the state."""
        return state

    def restored(self, parameters: Any) -> Any:
        """A state that holds only these `parameters`."""
        return parameters

    def is_finite(self, state: Any) -> Array:
        """False once the run has diverged."""
        leaves = jax.tree.leaves(self.parameters(state))
        return jnp.stack([jnp.isfinite(leaf).all() for leaf in leaves]).all()

    def trimmed(self, state: Any, env: Environment, steps: int) -> Any:
        """A new state without the rows that so many steps cannot fill. It learns just the same."""
        return state

    def cpu_runs(self) -> tuple[int, int]:
        """The fewest and the most runs that a CPU core should train at once."""
        return 1, 32

    def update_bytes(self, state: Any, env: Environment) -> int:
        """About what learning takes beside the state, from the state's shapes."""
        return bytes_of(state)

    def update_schedule(self) -> UpdateSchedule:
        return UpdateSchedule()

    def learn(self, state: Any, env: Environment, update: Update) -> tuple[Any, Diagnostics]:
        """A diagnostic is NaN where it does not apply."""
        raise NotImplementedError

    @jax.jit
    def traced_learn(self, state: Any, env: Environment, update: Update) -> tuple[Any, Diagnostics]:
        """`learn`, traced once for all who ask for its shapes."""
        return self.learn(state, env, update)

    def periodic(self, env: Environment) -> list[Periodic]:
        """For an agent that learns in updates: target copies and the like, in their order."""
        return []

    def interrupt(self, state: Any, env: Environment, step: Array) -> Any:
        """The episode was lost before `step`: join no later experience to it."""
        return state
