"""Finite MDPs: tasks given by tables, and so scored against their exact Q*."""

import functools
import logging
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_bias.core import randomness
from jaxrl_bias.core.control import reproducible
from jaxrl_bias.core.errors import UserError, require
from jaxrl_bias.core.settings import Scalar
from jaxrl_bias.core.validation import eagerly, is_concrete, validated
from jaxrl_bias.envs.base import Environment, Outcome, Spaces
from jaxrl_bias.envs.solver import Truth, solve
from jaxrl_bias.envs.tables import Tables, check_tables, make_tables

log = logging.getLogger("jaxrl_bias")

MAX_OUTCOMES = 2**24  # states x actions x outcomes
MAX_SHOWN_STARTS = 16
_SWEEPS = 300  # that bound the returns
_DEVIATIONS = 4.0  # of Gaussian rewards' sum, that those bounds allow for


class Solution(NamedTuple):
    """What the host works out from the tables, in float64."""

    probability: Any  # summing to one
    start: Any  # likewise
    cumulative: tuple[Any, Any]  # of those two
    truth: Truth


class Finite(Environment):
    """Base of finite MDPs. A subclass gives `tables`, from fields that may be traced."""

    def tables(self) -> Tables:
        raise NotImplementedError

    def start_states(self) -> tuple[int, ...]:
        """The start states whose figures are also kept one by one."""
        return ()

    @property
    def spaces(self) -> Spaces:
        states, actions = _tables.eval_shape(self).legal.shape
        return Spaces("index", (states,), actions)

    def prepare(self) -> "Solved":
        with eagerly(self):
            tables, solution = self._solved if is_concrete(self) else self._solved_when_run()
            solution = jax.tree.map(jnp.asarray, solution)
        truth = solution.truth
        return Solved(
            discount=self.discount,
            one_minus_discount=1 - self.discount,
            time_limit=self.time_limit,
            reward_noise=self.reward_noise,
            shown_starts=self.start_states(),
            tables=tables._replace(probability=solution.probability, start=solution.start),
            cumulative=solution.cumulative,
            truth=truth,
            successors=_successors(truth),
        )

    @reproducible()
    def q_star(self) -> Array:
        """Q* [states, actions]; NaN at illegal actions and in states never acted in."""
        solved = validated(self).prepare()
        return jnp.where(solved.scored_pairs(), solved.truth.q, jnp.nan)

    def check(self) -> None:
        _ = self._solved

    @functools.cached_property
    def _solved(self) -> tuple[Tables, Solution]:
        tables = self._checked_tables()
        return tables, _solution(jax.device_get(tables), self.discount)

    def _checked_tables(self) -> Tables:
        require_size(_tables.eval_shape(self).probability.size)
        return _tables(self)

    def _solved_when_run(self) -> tuple[Tables, Solution]:
        """With traced settings, as under a user's vmap, the compiled program calls the solver."""
        tables = self._checked_tables()
        shapes = jax.eval_shape(_no_solution, tables)
        given = jax.lax.stop_gradient((tables, self.discount))
        return tables, jax.pure_callback(_solution_or_nan, shapes, *given, vmap_method="sequential")


class Solved(Environment):
    """A finite MDP ready to run. State and observation are both the state's number."""

    one_minus_discount: float  # which float32 holds far more precisely than a discount near 1
    shown_starts: tuple[int, ...]
    tables: Tables
    cumulative: tuple[Array, Array]  # of the outcomes' probabilities, and of the start states'
    truth: Truth
    successors: Array | np.ndarray  # the states that may be bootstrapped from

    @property
    def spaces(self) -> Spaces:
        states, actions = self.tables.legal.shape[-2:]
        return Spaces("index", (states,), actions)

    def discount_gap(self) -> Scalar:
        return self.one_minus_discount

    def reset(self, key: Array) -> tuple[Array, Array]:
        state = randomness.categorical(key, self.cumulative[1])
        return state, state

    def send(self, state: Array, action: Array, key: Array) -> tuple[Array, Outcome]:
        outcome_key, reward_key = randomness.branch(key, 2)
        tables = self.tables
        at = state, action, randomness.categorical(outcome_key, self.cumulative[0][state, action])
        reward = tables.reward[at] + tables.reward_std[at] * randomness.normal(reward_key)
        following, terminated = tables.next_state[at], tables.terminated[at]
        return following, Outcome(following, reward, reward, terminated, terminated)

    def legal(self, observation: Array) -> Array:
        return self.tables.legal[observation]

    def return_range(self) -> tuple[Array, Array]:
        return _return_range(self)

    def scored_pairs(self) -> Array:
        return self.tables.legal & self.truth.reachable[:, None]


class FiniteMDP(Finite):
    """A finite MDP from your own arrays.

    `probability`, `next_state`, `reward`, `reward_std` and `terminated` are [states, actions,
    outcomes], or broadcast to that from the left, so [states, actions] will do. Without
    `next_state`, outcome i leads to state i.
    """

    probability: Array | None = None
    next_state: Array | None = None
    reward: Array
    reward_std: Array | None = None
    terminated: Array | None = None
    legal_actions: Array | None = None
    start: Array | None = None

    def tables(self) -> Tables:
        require(
            self.probability is not None or self.next_state is not None,
            "give probability, next_state or both",
        )
        return make_tables(
            probability=1.0 if self.probability is None else self.probability,
            next_state=self.next_state,
            reward=self.reward,
            reward_std=0.0 if self.reward_std is None else self.reward_std,
            terminated=False if self.terminated is None else self.terminated,
            legal=True if self.legal_actions is None else self.legal_actions,
            start=self.start,
        )

    def start_states(self) -> tuple[int, ...]:
        return few_starts(self.start) if self.start is not None and is_concrete(self.start) else ()


def few_starts(start: Array | np.ndarray) -> tuple[int, ...]:
    """The states of a start distribution, if there are several and few enough to show."""
    states = np.flatnonzero(np.asarray(start)).tolist()
    return tuple(states) if 1 < len(states) <= MAX_SHOWN_STARTS else ()


@jax.jit
def _tables(env: Finite) -> Tables:
    return env.tables()


def require_size(size: int) -> None:
    require(
        size <= MAX_OUTCOMES,
        f"the MDP has {size:,} (state, action, outcome) entries; the limit is {MAX_OUTCOMES:,}",
    )


def _successors(truth: Truth) -> np.ndarray:
    """Measuring skips the states that are never bootstrapped from, if they are known and many.

    Were a few skipped too, tasks of one size would differ in shape, and each be compiled.
    """
    if is_concrete(truth) and 0 < np.mean(np.asarray(truth.successor)) <= 0.5:
        return np.flatnonzero(np.asarray(truth.successor)).astype(np.int32)
    return np.arange(len(truth.v), dtype=np.int32)


def _solution(tables: Tables, discount: Scalar) -> Solution:
    check_tables(tables)
    chances = np.where(tables.legal[..., None], tables.probability, 1), np.asarray(tables.start)
    probability, start = (x / x.sum(-1, np.float64, keepdims=True) for x in chances)
    cumulative = probability.cumsum(-1), start.cumsum()
    probability, start, cumulative = jax.tree.map(np.float32, (probability, start, cumulative))
    return Solution(probability, start, cumulative, solve(tables, float(discount)))


def _solution_or_nan(tables: Tables, discount: Scalar) -> Solution:
    """A running program cannot raise an error for one setting of a batch, so that one gets NaN."""
    tables = jax.tree.map(np.asarray, tables)
    try:
        return _solution(tables, discount)
    except UserError as error:
        log.warning("A traced task has no Q*, so its figures are NaN: %s", error)
        return _no_solution(tables)


def _no_solution(tables: Tables) -> Solution:
    pairs, states = tables.legal.shape, tables.start.shape
    q, v = (np.full(shape, np.nan, np.float32) for shape in (pairs, states))
    truth = Truth(q, v, q, np.zeros(pairs, bool), np.ones(states, bool), np.ones(states, bool))
    return Solution(tables.probability, tables.start, (tables.probability, tables.start), truth)


@jax.jit
def _return_range(env: Solved) -> tuple[Array, Array]:
    tables = env.tables
    possible = env.scored_pairs()[..., None] & (tables.probability > 0)
    followed = possible & env.truth.optimal[..., None]

    def largest(reward: Array, discount: Scalar) -> Array:
        def backup(v: Array) -> Array:
            return reward + discount * jnp.where(tables.terminated, 0, v[tables.next_state])

        def sweep(v: Array) -> Array:
            best = backup(v).max((1, 2), where=followed, initial=-jnp.inf)
            return jnp.where(env.truth.reachable, best, 0)

        v = jax.lax.fori_loop(0, _SWEEPS, lambda _, v: sweep(v), jnp.zeros(len(possible)))
        # Each later sweep would add at most the discount times what the one before it did.
        later = jnp.where(discount < 1, jnp.maximum(sweep(v) - v, 0).max() / (1 - discount), 0)
        return backup(v + later).max(where=possible, initial=-jnp.inf)

    added = 0.0 if env.reward_noise is None else env.reward_noise
    variance = jnp.square(tables.reward_std) + jnp.square(added)
    noise = _DEVIATIONS * jnp.sqrt(largest(variance, env.discount**2))
    low, high = -largest(-tables.reward, env.discount), largest(tables.reward, env.discount)
    return jnp.minimum(low, env.truth.q.min()) - noise, jnp.maximum(high, env.truth.q.max()) + noise
