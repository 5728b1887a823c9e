"""Cheap draws from a key, for steps so small that `jax.random` would be most of their cost.

Each training step gets one fresh Threefry key. The few numbers that a tabular step needs are
integer hashes of that key's 64 bits: they fuse into the arithmetic around them.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_bias.core.settings import Scalar

_GOLDEN = np.uint32(0x9E3779B9)  # 2^32 / φ, which spreads consecutive indices apart
_BRANCH = np.uint32(0x632BE5AB)
_PARITY, _ROTATIONS = np.uint32(0x1BD11BDA), ((13, 15, 26, 6), (17, 29, 16, 24))  # Threefry's
_MOST_PACKED = 256  # indices that leave a lottery number 24 bits, so that two seldom draw the same


def _mix(x: Array) -> Array:
    """A bijection of uint32 in which each input bit flips half of the output bits."""
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)


def _word(key: Array) -> Array:
    data = jax.random.key_data(key)
    return _mix(_mix(data[0] + _GOLDEN) ^ data[-1])


@jax.jit
def fold_in(key: Array, index: Array | int) -> Array:
    """`jax.random.fold_in` of a Threefry key, bit for bit, as plain arithmetic.

    On a CPU, JAX's own is a loop of about a hundred kernels: more than the rest of a tabular step.
    """
    first, second = jax.random.key_data(key)
    keys = first, second, first ^ second ^ _PARITY
    x, y = first, second + jnp.uint32(index)
    for injection in range(1, 6):
        for distance in _ROTATIONS[(injection - 1) % 2]:
            x += y
            y = x ^ ((y << distance) | (y >> (32 - distance)))
        x, y = x + keys[injection % 3], y + keys[(injection + 1) % 3] + injection
    # The barrier keeps XLA from computing it again for each use.
    return jax.random.wrap_key_data(
        jax.lax.optimization_barrier(jnp.stack([x, y])), impl="threefry2x32"
    )


def child(key: Array, index: Array | int) -> Array:
    """A key for each index. It costs far less than `jax.random.fold_in`, but mixes far less.

    Use it at most three or four times in succession on a key that Threefry made.
    """
    # Affine maps do not commute, so child i of child j is not child j of child i.
    factor = _BRANCH * (2 * jnp.uint32(index) + 1)
    impl = jax.random.key_impl(key)
    return jax.random.wrap_key_data(jax.random.key_data(key) * factor + _GOLDEN, impl=impl)


def branch(key: Array, count: int) -> list[Array]:
    return [child(key, index) for index in range(count)]


def uniform(key: Array) -> Array:
    """Uniform on the midpoints of 2^23 equal cells of (0, 1), so never 0 or 1."""
    return ((_word(key) >> 9).astype(jnp.int32) + 0.5) * 2.0**-23


def coins(key: Array, probability: Scalar, shape: tuple[int, ...]) -> Array:
    """Each is true with that probability."""
    index = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    return (_mix(_word(key) + index * _GOLDEN) >> 8).astype(jnp.int32) < probability * 2.0**24


def normal(key: Array) -> Array:
    return 2**0.5 * jax.lax.erf_inv(2 * uniform(key) - 1)


def integer(key: Array, count: int) -> Array:
    return (_word(key) % np.uint32(count)).astype(jnp.int32)


def categorical(key: Array, cumulative: Array) -> Array:
    """An index drawn from cumulative probabilities whose last is 1."""
    return jnp.sum(cumulative[:-1] < uniform(key), dtype=jnp.int32)


def greedy(values: Array, legal: Scalar, key: Array) -> Array:
    """The legal index of the largest value, with ties broken uniformly.

    Each index draws a lottery number, and the highest among the tied wins. If there are few, each
    carries its index in that number's low bits, so that a plain maximum does the job of an argmax.
    """
    count = len(values)
    if count == 1:
        return jnp.int32(0)
    # Computed once: two copies that rounded differently would leave no value equal to the maximum.
    values = jax.lax.optimization_barrier(jnp.where(legal, values, -jnp.inf))
    index = np.arange(count, dtype=np.uint32)
    is_best, lottery = values == values.max(), _mix(_word(key) + index * _GOLDEN)
    if count > _MOST_PACKED:
        return jnp.where(is_best, lottery | 1, 0).argmax().astype(jnp.int32)
    low_bits = np.uint32(2 ** (count - 1).bit_length() - 1)
    winner = jnp.where(is_best, lottery & ~low_bits | index, 0).max()
    return (winner & low_bits).astype(jnp.int32)


def epsilon_greedy(values: Array, legal: Scalar, epsilon: Scalar, key: Array) -> Array:
    coin_key, tie_key = branch(key, 2)
    # Exploring sets all values equal, so that the tie-break picks a legal action uniformly.
    return greedy(jnp.where(uniform(coin_key) < epsilon, 0.0, values), legal, tie_key)
