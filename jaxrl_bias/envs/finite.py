"""Finite MDPs: tasks given by tables, and so scored against their exact Q*."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_bias.core import randomness
from jaxrl_bias.core.control import in_float32
from jaxrl_bias.core.errors import UserError, require
from jaxrl_bias.core.validation import eagerly, is_concrete
from jaxrl_bias.envs.base import Environment, Outcome, Spaces
from jaxrl_bias.envs.solver import MAX_SWEEPS, Tables, Truth, solve

MAX_OUTCOMES = 2**24  # states x actions x outcomes
MAX_SHOWN_STARTS = 16


class Finite(Environment):
    """Base of finite MDPs. A subclass gives `tables`, from fields that may be traced."""

    def tables(self) -> Tables:
        raise NotImplementedError

    def start_states(self) -> tuple[int, ...]:
        """The start states whose figures are also kept one by one."""
        return ()

    @property
    def spaces(self) -> Spaces:
        states, actions = _solved.eval_shape(self)[0].legal.shape
        return Spaces("index", (states,), actions)

    def prepare(self) -> "Solved":
        with eagerly(self):
            tables, cumulative, truth = _solved(self)
        # Where it is known which states are never bootstrapped from, measuring skips them.
        known = is_concrete(truth) and np.asarray(truth.successor).any()
        return Solved(
            discount=self.discount,
            time_limit=self.time_limit,
            reward_noise=self.reward_noise,
            shown_starts=self.start_states(),
            tables=tables,
            cumulative=cumulative,
            truth=truth,
            successors=np.flatnonzero(
                np.asarray(truth.successor) if known else np.ones(len(truth.v))
            ).astype(np.int32),
        )

    @in_float32()
    def q_star(self) -> Array:
        """Q* [states, actions]; NaN at illegal actions and in states never acted in."""
        solved = self.prepare()
        return jnp.where(solved.scored_pairs(), solved.truth.q, jnp.nan)

    def check(self) -> None:
        size = _solved.eval_shape(self)[0].probability.size
        require(
            size <= MAX_OUTCOMES,
            f"the MDP has {size:,} (state, action, outcome) entries; the limit is {MAX_OUTCOMES:,}",
        )
        tables, _, truth = jax.device_get(_solved(self))
        _check_tables(tables)
        require(
            truth.converged,
            f"with discount {self.discount:g} the task has no finite value (value iteration did "
            f"not settle in {MAX_SWEEPS:,} sweeps); lower the discount",
        )


class Solved(Environment):
    """A finite MDP ready to run. State and observation are both the state's number."""

    shown_starts: tuple[int, ...]
    tables: Tables
    cumulative: tuple[Array, Array]  # of the outcomes' probabilities, and of the start states'
    truth: Truth
    successors: Array | np.ndarray  # the states that may be bootstrapped from

    @property
    def spaces(self) -> Spaces:
        states, actions = self.tables.legal.shape[-2:]
        return Spaces("index", (states,), actions)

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

    def check(self) -> None:
        if self.next_state is not None:
            require(
                (np.asarray(self.next_state) % 1 == 0).all(), "next_state must be whole numbers"
            )
        super().check()


def few_starts(start: Array | np.ndarray) -> tuple[int, ...]:
    """The states of a start distribution, if there are several and few enough to show."""
    states = np.flatnonzero(np.asarray(start)).tolist()
    return tuple(states) if 1 < len(states) <= MAX_SHOWN_STARTS else ()


def make_tables(
    *,
    next_state: object,
    reward: object,
    probability: object = 1.0,
    reward_std: object = 0.0,
    terminated: object = False,
    legal: object = True,
    start: object = None,
) -> Tables:
    """`Tables` from arrays that broadcast from the left. Episodes start in state 0 by default."""
    if next_state is None:
        next_state = jnp.arange(len(jnp.asarray(probability)))[None, None]
    given = {
        "probability": jnp.asarray(probability, jnp.float32),
        "next_state": jnp.asarray(next_state).astype(jnp.int32),
        "reward": jnp.asarray(reward, jnp.float32),
        "reward_std": jnp.asarray(reward_std, jnp.float32),
        "terminated": jnp.asarray(terminated).astype(bool),
        "legal": jnp.asarray(legal).astype(bool),
    }
    try:
        *outcomes, mask = jnp.broadcast_arrays(
            *(x.reshape(x.shape + (1,) * (3 - x.ndim)) for x in given.values())
        )
        states, _, _ = mask.shape
    except (TypeError, ValueError):
        shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in given.items() if x.ndim)
        raise UserError(f"shapes do not fit [states, actions, outcomes]: {shapes}") from None
    first = jnp.eye(1, states)[0] if start is None else jnp.asarray(start, jnp.float32)
    require(first.shape == (states,), f"start needs a probability for each of the {states} states")
    return Tables._make([*outcomes, mask[..., 0], first])


@jax.jit
def _solved(env: Finite) -> tuple[Tables, tuple[Array, Array], Truth]:
    tables = env.tables()
    outcomes, starts = jnp.cumsum(tables.probability, -1), jnp.cumsum(tables.start)
    cumulative = outcomes / jnp.maximum(outcomes[..., -1:], 1e-30), starts / starts[-1]
    return tables, cumulative, solve(tables, env.discount)


def _check_tables(tables: Tables) -> None:
    def nowhere(wrong: np.ndarray, message: str) -> None:
        if wrong.any():
            place = zip(("state", "action"), np.argwhere(wrong)[0], strict=False)
            raise UserError(f"{message}, at " + ", ".join(f"{axis} {i}" for axis, i in place))

    probability, next_state, _, std, terminated, legal, start = map(np.asarray, tables)
    used = legal[..., None] & (probability != 0)
    nowhere(used & (probability < 0), "a probability is negative")
    nowhere(legal & (abs(probability.sum(2) - 1) > 1e-4), "probabilities do not sum to one")
    nowhere(used & (std < 0), "reward_std is negative")
    outside = (next_state < 0) | (next_state >= len(start))
    nowhere(used & outside, f"next_state is outside 0..{len(start) - 1}")
    require((start >= 0).all() and abs(start.sum() - 1) < 1e-4, "start does not sum to one")
    entered = start > 0
    entered[next_state[used & ~terminated]] = True
    nowhere(entered & ~legal.any(1), "no action is legal")


def forget_traces() -> None:
    """Read `tables` afresh: what a subclass's code refers to may have changed."""
    _solved.clear_cache()  # type: ignore[attr-defined]
