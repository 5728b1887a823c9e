"""The exact solution of a finite MDP, by policy iteration on the host in float64.

Q* is right to 1e-5, relative above 1, or the task is refused. Undiscounted, it is the largest
expected total reward of any policy, one that stays for ever in a loop that pays nothing included.
"""

from typing import NamedTuple

import numpy as np
from jax import Array
from scipy import sparse
from scipy.sparse import csgraph, linalg

from jaxrl_bias.core.errors import UserError, require
from jaxrl_bias.envs.tables import Tables

OPTIMAL_TOLERANCE = 1e-5  # relative above 1
_NOISE = 1e-12  # a relative gain below this may be rounding, and does not change the policy
_LONGEST_HORIZON = 5e6  # expected steps, over which such gains add up to half of the tolerance
_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)
_MOST_ROUNDS, _SWEEPS_PER_ROUND = 2_000, 100
_ALWAYS_FACTORISED = 1_000  # states
_KRYLOV_STEPS = 100


class Truth(NamedTuple):
    q: Array | np.ndarray  # Q* [states, actions], zero at illegal actions
    v: Array | np.ndarray  # V* [states]
    gap: Array | np.ndarray  # V* − Q*, taken before either is rounded
    optimal: Array | np.ndarray  # [states, actions]
    reachable: Array | np.ndarray  # [states] in which an agent can come to act
    successor: Array | np.ndarray  # [states] from which a target can be bootstrapped


class _Model(NamedTuple):
    """An MDP with one more action, the last, that stands for staying in a free loop for ever."""

    reward: np.ndarray  # [states, actions], expected
    onward: sparse.csr_array  # [states * actions, states]: the chance to go on to each
    ends: np.ndarray  # [states, actions] that may end the episode
    allowed: np.ndarray  # [states, actions]
    discount: float

    def expected(self, by_state: np.ndarray) -> np.ndarray:
        """[states, actions]: the mean at the next state, where an ending counts as zero."""
        return (self.onward @ by_state).reshape(self.reward.shape)

    def backup(self, v: np.ndarray) -> np.ndarray:
        return np.where(self.allowed, self.reward + self.discount * self.expected(v), -np.inf)

    def noise(self, v: np.ndarray) -> np.ndarray:
        """[states, actions]: how far rounding may have moved a backup from the state's value."""
        return _NOISE * (np.abs(self.reward) + self.expected(_sizes(v)) + _sizes(v)[:, None]) / 2

    def edges(self, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The state, action and next state of each way to go on from these pairs."""
        rows = np.flatnonzero(pairs)
        index, following = self.onward[rows].tocoo().coords
        return *np.divmod(rows[index], pairs.shape[1]), following


def solve(tables: Tables, discount: float) -> Truth:
    """`tables` are checked, and on the host."""
    require(0 <= discount <= 1, f"discount: expected a number from 0 to 1, got {discount}")
    model = _model(tables, discount)
    state, _, following = model.edges(model.allowed)
    reachable = np.isfinite(_distances(state, following, np.asarray(tables.start) > 0))
    successor = np.isin(np.arange(len(reachable)), following[reachable[state]])

    model.allowed[~reachable] = False
    model.allowed[:, -1] = ~reachable
    if discount == 1:
        model.allowed[:, -1] |= _endless(model, model.allowed & (model.reward == 0))
    q = model.backup(_policy_iteration(model))
    v = q.max(1)
    gap = v[:, None] - q
    is_tied = gap <= model.noise(v)
    if discount == 1:
        # Round a loop of optimal actions, the rewards so far are V*(first) − V*(last). If that can
        # exceed V*(first), the total of staying there swings for ever above the best that ends.
        require(
            not (_endless(model, is_tied) & (v < -OPTIMAL_TOLERANCE / 10)).any(),
            _no_value("a loop's rewards cancel, so that their total never settles"),
        )
    scored, gap = model.allowed[:, :-1], np.where(is_tied, 0, gap)[:, :-1]
    q, gap = np.where(scored, q[:, :-1], 0), np.where(scored, gap, 0)
    require(np.abs(q).max() <= np.finfo(np.float32).max, "the task's values overflow float32")
    optimal = scored & (gap <= OPTIMAL_TOLERANCE * np.maximum(1, np.abs(v))[:, None])
    q, v, gap = (x.astype(np.float32) for x in (q, v, gap))
    return Truth(q, v, gap, optimal, reachable, successor)


def _model(tables: Tables, discount: float) -> _Model:
    states, actions = tables.legal.shape
    state, action, _ = used = np.nonzero(
        np.asarray(tables.legal)[..., None] & (tables.probability > 0)
    )
    probability, following, reward, _, terminated = (np.asarray(x)[used] for x in tables[:5])
    pair, shape = state * (actions + 1) + action, (states, actions + 1)

    def by_pair(values: np.ndarray) -> np.ndarray:
        return np.bincount(pair, values, states * (actions + 1)).reshape(shape)

    probability = probability / by_pair(probability)[state, action]
    ends = (by_pair(terminated) > 0) | (np.arange(actions + 1) == actions)
    expected, size = by_pair(probability * reward), by_pair(probability * np.abs(reward))
    # An expected reward within float32's rounding of zero is zero, or a loop would add it up.
    expected[~ends & (np.abs(expected) <= _FLOAT32_EPSILON * size)] = 0
    goes_on = ~terminated
    onward = sparse.csr_array(
        (probability[goes_on], (pair[goes_on], following[goes_on])), (expected.size, states)
    )
    return _Model(expected, onward, ends, np.pad(tables.legal, ((0, 0), (0, 1))), discount)


def _policy_iteration(model: _Model) -> np.ndarray:
    """V*. Between evaluations, sweeps carry each gain many steps further."""
    policy, states = _towards_an_end(model), np.arange(len(model.reward))
    for _ in range(_MOST_ROUNDS):
        v, horizon = _evaluate(model, policy)
        noise = model.noise(v)
        is_best = not (model.backup(v) - noise > v[:, None]).any()
        # A policy that is only a step on the way may take longer, if its value is still usable.
        longest = _LONGEST_HORIZON if is_best else 1 / _NOISE
        require(
            ((horizon > 0) & (horizon <= longest)).all(),
            f"with discount {model.discount:.12g}, rewards more than {_LONGEST_HORIZON:,.0f} steps "
            "ahead still count, and Q* cannot be computed accurately; lower the discount",
        )
        if is_best:
            return v
        for _ in range(_SWEEPS_PER_ROUND):
            q = model.backup(v)
            best = (q - noise).argmax(1)
            gains = q[states, best] - noise[states, best] > v
            if not gains.any():
                break
            policy, v = np.where(gains, best, policy), np.where(gains, q[states, best], v)
        # The first policy ends every episode. A better one can only fail to by looping for reward.
        if model.discount == 1:
            is_taken = np.arange(model.reward.shape[1]) == policy[:, None]
            require(not _endless(model, is_taken).any(), _no_value("a loop pays for ever"))
    raise UserError(f"Q* did not settle in {_MOST_ROUNDS:,} rounds; lower the discount")


def _evaluate(model: _Model, policy: np.ndarray) -> np.ndarray:
    """[2, states]: a policy's value, and its horizon: the discounted number of steps ahead."""
    states, actions = model.reward.shape
    pairs = np.arange(states) * actions + policy
    system = sparse.eye_array(states, format="csr") - model.discount * model.onward[pairs]
    return _linear_solve(system, np.stack([model.reward.ravel()[pairs], np.ones(states)]))


def _linear_solve(system: sparse.csr_array, sides: np.ndarray) -> np.ndarray:
    """x [sides, states] with `system @ x = side`.

    Factorising fills memory where the states are well connected. That is just where Krylov's
    method converges fast, so a large system tries it first.
    """
    if system.shape[0] > _ALWAYS_FACTORISED:
        found = np.stack([_krylov(system, side) for side in sides])
        if np.isfinite(found).all():
            return found
    try:
        return linalg.splu(system.tocsc(), diag_pivot_thresh=0).solve(sides.T).T
    except RuntimeError:  # singular, since the chance of ending has been rounded away
        return np.zeros_like(sides)


def _krylov(system: sparse.csr_array, side: np.ndarray) -> np.ndarray:
    """The solution, refined until what is left is rounding; NaN if it does not get there."""
    x = np.zeros_like(side)
    for _ in range(5):
        residual = side - system @ x
        if (np.abs(residual) <= _NOISE / 100 * (abs(system) @ _sizes(x) + _sizes(x))).all():
            return x
        scale = np.abs(residual).max()  # bicgstab takes a tiny residual for a breakdown
        with np.errstate(all="ignore"):
            step, failed = linalg.bicgstab(
                system, residual / scale, rtol=1e-7, maxiter=_KRYLOV_STEPS
            )
        if failed > 0:
            break
        x += scale * step
    return x * np.nan


def _sizes(v: np.ndarray) -> np.ndarray:
    """What errors are relative to: each value, but at least 1 unless all are smaller."""
    return np.maximum(np.abs(v), min(np.abs(v).max(), 1))


def _towards_an_end(model: _Model) -> np.ndarray:
    """A policy that ends its episodes, from every state where one can."""
    ending = model.allowed & model.ends
    state, action, following = model.edges(model.allowed)
    distance = _distances(following, state, ending.any(1))
    if model.discount == 1 and np.isinf(distance).any():
        raise UserError(_no_value(f"from state {distance.argmax()} the rewards never stop"))
    is_step = distance[following] < distance[state]
    nears = ending | (model.allowed & np.isinf(distance)[:, None])
    nears[state[is_step], action[is_step]] = True
    # Take the action that brings the end nearest on average. Another could take almost for ever.
    return np.where(nears, model.expected(np.minimum(distance, len(distance))), np.inf).argmin(1)


def _endless(model: _Model, pairs: np.ndarray) -> np.ndarray:
    """The states that a policy of only these `pairs` can keep coming back to for ever."""
    pairs = pairs & ~model.ends
    while True:
        state, action, following = model.edges(pairs)
        graph = _graph(state, following, len(pairs))
        _, component = csgraph.connected_components(graph, connection="strong")
        leaves = component[state] != component[following]
        if not leaves.any():
            return pairs.any(1)
        pairs[state[leaves], action[leaves]] = False


def _distances(tails: np.ndarray, heads: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """The states on each one's shortest path from the `sources`; infinite if there is none."""
    root, first = len(sources), np.flatnonzero(sources)
    graph = _graph(np.r_[tails, np.full_like(first, root)], np.r_[heads, first], root + 1)
    return csgraph.dijkstra(graph, indices=root, unweighted=True)[:root]


def _graph(tails: np.ndarray, heads: np.ndarray, size: int) -> sparse.csr_array:
    edges = tails.astype(np.int32), heads.astype(np.int32)
    return sparse.csr_array((np.ones(len(tails)), edges), (size, size))


def _no_value(cause: str) -> str:
    return f"with discount 1 the task has no finite value, because {cause}; lower the discount"
