"""The one interface that the training loop sees of any agent."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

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
    active: Array | bool  # false while a run waits for the others at a record


class Decision(NamedTuple):
    action: Array
    bonus: Array | float = 0.0  # what the critic counts on top of the reward: SAC's entropy term
    memo: Any = ()  # handed back to `observe`


class Agent(Settings):
    """Pure functions over an agent's state. `step` counts environment steps from zero."""

    rule: Rule = QL()

    # An agent learns either in `observe`, which must then honour `Transition.active`, or in
    # calls of `learn`, on a schedule that all its runs share.
    learns_in_updates = False
    values_actions = True  # False if `value` is V(s), and ignores the action
    cpu_runs = (128, 1024)  # the fewest and the most that a CPU core should train at once

    def resolve(self, env: Environment) -> Self:
        """This agent with every default filled in. Raises `UserError` if it cannot run in `env`."""
        raise NotImplementedError

    def for_length(self, steps: int) -> Self:
        """This agent with any default filled in that depends on the run's length."""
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
        """All that `policy` needs of the state."""
        raise NotImplementedError

    def is_finite(self, state: Any) -> Array:
        """False once the run has diverged."""
        leaves = jax.tree.leaves(self.parameters(state))
        return jnp.stack([jnp.isfinite(leaf).all() for leaf in leaves]).all()

    def trimmed(self, state: Any, env: Environment, steps: int) -> Any:
        """A new state without the rows that so many steps cannot fill. It learns just the same."""
        return state

    def update_bytes(self, state: Any, env: Environment) -> int:
        """About what learning takes beside the state, from the state's shapes."""
        return bytes_of(state)

    def first_update(self) -> int:
        """The step at which `learn` is first called."""
        return 0

    def updates(self, step: Array) -> Array:
        """How many times `learn` is called at this step."""
        raise NotImplementedError

    def learn(
        self, state: Any, env: Environment, step: Array, index: Array, key: Array
    ) -> tuple[Any, Diagnostics]:
        """This step's update number `index`. A diagnostic is NaN where it does not apply."""
        raise NotImplementedError

    def interrupt(self, state: Any, env: Environment, step: Array) -> Any:
        """The episode was lost before `step`: join no later experience to it."""
        raise NotImplementedError
