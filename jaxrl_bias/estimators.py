"""Estimators of the largest mean, and their errors by Monte Carlo and exactly for Gaussians.

An estimator is member 0's target over the means of subsets of the samples. `x` is
[..., variables, samples]. A `key` breaks ties uniformly; without one, each element of the batch
has a fixed draw of its own.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.stats import norm
from jax.typing import ArrayLike

from jaxrl_bias.core.errors import UserError, located, require
from jaxrl_bias.core.settings import Count
from jaxrl_bias.core.validation import convert, is_concrete, validated
from jaxrl_bias.rules import DQL, EBQL, QL, Rule
from jaxrl_bias.rules.shapes import check_shapes

_NUMBERS_AT_ONCE = 2**20
_NODES = 1024  # of the integral over the largest sample mean
_REACH = 7.0  # standard deviations, beyond which a Gaussian holds 1e-12
_NARROWEST = 1e-9  # a constant is integrated as a Gaussian of this share of the widest's spread


class Errors(NamedTuple):
    """Of an estimate of the largest mean."""

    bias: Array
    variance: Array

    @property
    def mse(self) -> Array:
        return self.variance + jnp.square(self.bias)


def single(x: ArrayLike, key: Array | None = None) -> Array:
    """SE: the largest sample mean."""
    return estimate(QL(), x, key)


def double(x: ArrayLike, key: Array | None = None) -> Array:
    """DE: the first half of the samples, rounded down, selects and the rest evaluate."""
    x = _checked_samples(x)
    return weighted_double(x, x.shape[-1] // 2, key)


def ensemble(x: ArrayLike, members: int = 5, key: Array | None = None) -> Array:
    """EE: the first of `members` equal parts selects, and the rest evaluate."""
    return estimate(EBQL(members=_count("members", members)), x, key)


def weighted_double(x: ArrayLike, split: ArrayLike, key: Array | None = None) -> Array:
    """W-DE: the first `split` samples select, and the rest evaluate. `split` may be traced."""
    x = _checked_samples(x)
    require(np.ndim(split) == 0, "split must be one number; vmap over several")
    selects = jnp.arange(x.shape[-1]) < _checked_split(split, x.shape[-1])
    parts = jnp.stack([x.mean(-1, where=selects), x.mean(-1, where=~selects)], -1)
    return _over_batch(DQL(), parts[..., None], key)


def estimate(rule: Rule, x: ArrayLike, key: Array | None = None) -> Array:
    """Any rule as an estimator: each atom of each member is the mean of an equal part of `x`."""
    require(isinstance(rule, Rule), f"expected a rule such as rules.EBQL(), got {rule!r}")
    rule, x = validated(rule), _checked_samples(x)
    check_shapes(rule)
    rule.require_one_set("an estimator")
    parts = x.reshape(*x.shape[:-1], rule.members, rule.atoms, part_size(rule, x.shape[-1]))
    return _over_batch(rule, parts.mean(-1), key)


def part_size(rule: Rule, samples: int) -> int:
    """The samples behind each atom of each member."""
    parts = rule.members * rule.atoms
    require(
        samples % parts == 0,
        f"{samples} samples do not divide into {parts} equal parts, one for each "
        + ("member" if rule.atoms == 1 else "atom of each member"),
    )
    return samples // parts


def largest(rule: Rule, values: Array, legal: Array, key: Array) -> Array:
    """What `rule` takes for the largest legal value, from [variables, members, atoms]."""
    values = values.swapaxes(0, 1)
    value = rule.expectation(rule.target(values, values, legal, jnp.int32(0), key))
    return jnp.where(jnp.isnan(values).any(), jnp.nan, value)  # an argmax would ignore a NaN


def monte_carlo(
    estimator: Rule | Callable[[Array], Array],
    means: ArrayLike,
    stds: ArrayLike,
    samples: int,
    key: Array,
    trials: int = 100_000,
) -> Errors:
    """The errors of a rule, or of a function of batched `x`, on Gaussians [variables].

    Trials are drawn a few megabytes at a time, and every estimator sees the same ones.
    """
    means, stds = _checked_gaussians(means, stds)
    key = _checked_key(key)
    require(means.ndim == 1, "means must be one vector; vmap over several")
    samples, trials = _count("samples", samples), _count("trials", trials)
    require(
        isinstance(estimator, Rule) or (callable(estimator) and not isinstance(estimator, type)),
        f"expected a rule such as rules.QL(), or a function of the samples, got {estimator!r}",
    )
    apply = functools.partial(estimate, estimator) if isinstance(estimator, Rule) else estimator
    width = min(trials, max(1, _NUMBERS_AT_ONCE // (len(means) * samples)))

    def batch_errors(first: Array) -> tuple[Array, Errors]:
        noise = jax.random.normal(jax.random.fold_in(key, first), (width, len(means), samples))
        estimates = apply(means[:, None] + stds[:, None] * noise)
        require(
            jnp.shape(estimates) == (width,),
            "the estimator must turn [trials, variables, samples] into [trials]",
        )
        counted = jnp.arange(width) < trials - first
        return counted.sum(), _mixture(counted, estimates - means.max(), 0.0)

    sizes, batches = jax.lax.map(batch_errors, jnp.arange(0, trials, width))
    return _mixture(sizes, *batches)


def exact_errors(
    means: ArrayLike, stds: ArrayLike, samples: ArrayLike, split: ArrayLike | None = None
) -> Errors:
    """The errors of W-DE on Gaussians [..., variables], or of SE if there is no `split`."""
    means, stds = _checked_gaussians(means, stds)
    count = _count("samples", samples) if is_concrete(samples) else samples
    if split is None:
        return Errors(*_single_errors(means, stds, count))
    splits = _checked_split(split, count)
    _require_fit(splits.shape, means.shape[:-1], "split must be one number or fit the batch")
    return Errors(*_split_errors(means, stds, count, splits))


def exact_mse(
    means: ArrayLike, stds: ArrayLike, samples: ArrayLike, split: ArrayLike | None = None
) -> Array:
    return exact_errors(means, stds, samples, split).mse


def optimal_split(means: ArrayLike, stds: ArrayLike, samples: int) -> Array:
    """The split at which W-DE has the least MSE on Gaussians [..., variables]."""
    means, stds = _checked_gaussians(means, stds)
    samples = _count("samples", samples)
    _checked_split(1, samples)
    return _optimal_split(means, stds, samples)


@functools.partial(jax.jit, static_argnames="samples")
def _optimal_split(means: Array, stds: Array, samples: int) -> Array:
    # The best split does not depend on the scale, so pick a scale on which no square underflows.
    unit = jnp.where(stds.any(-1), stds.max(-1), 1.0)[..., None]
    means, stds = (means - means.max(-1, keepdims=True)) / unit, stds / unit
    mse = jax.lax.map(
        lambda split: Errors(*_split_errors(means, stds, samples, split)).mse,
        jnp.arange(1, samples),
    )
    return 1 + mse.argmin(0)


@jax.jit
def _over_batch(rule: Rule, values: Array, key: Array | None) -> Array:
    *batch, variables, _, _ = values.shape
    flat = values.reshape(-1, *values.shape[-3:])
    keys = jax.random.split(jax.random.key(0) if key is None else _checked_key(key), len(flat))
    legal = jnp.ones(variables, bool)
    return jax.vmap(largest, (None, 0, None, 0))(rule, flat, legal, keys).reshape(batch)


@jax.jit
@functools.partial(jnp.vectorize, signature="(m),(m),()->(),()")
def _single_errors(means: Array, stds: Array, samples: Array) -> tuple[Array, ...]:
    excess, mass = _law_of_maximum(means, stds / jnp.sqrt(samples))
    return tuple(_mixture(mass.sum(1), excess, 0.0))


@jax.jit
@functools.partial(jnp.vectorize, signature="(m),(m),(),()->(),()")
def _split_errors(means: Array, stds: Array, samples: Array, split: Array) -> tuple[Array, ...]:
    _, mass = _law_of_maximum(means, stds / jnp.sqrt(split))
    return tuple(_mixture(mass.sum(0), means - means.max(), jnp.square(stds) / (samples - split)))


def _law_of_maximum(means: Array, stds: Array) -> tuple[Array, Array]:
    """Quadrature for the largest of independent Gaussians.

    Returns nodes, as excesses over the largest mean, and in proportion the chances
    [nodes, variables] that each variable is the largest and lies there.

    The maximum is all but surely above the highest of the variables' lower ends. Every variable
    that matters has its own lower end below that floor, so the narrower it is, the nearer to the
    floor it lies. Nodes in geometric progression from the floor thus resolve any mix of widths.
    """
    means = means - means.max()
    anchor = jnp.argmax(means - _REACH * stds)
    unit = jnp.maximum(stds.max(), jnp.finfo(stds.dtype).tiny)
    widths = jnp.maximum(stds / unit, _NARROWEST)
    heights = jnp.geomspace(widths[anchor], 2 * _REACH, _NODES)
    offsets = heights - _REACH * widths[anchor]  # from the anchor's mean, which keeps small digits
    z = (offsets[:, None] + (means[anchor] - means) / unit) / widths
    below = norm.cdf(jnp.maximum(z, -_REACH))
    density = norm.pdf(z) / widths * (below.prod(1, keepdims=True) / below)
    return means[anchor] + unit * offsets, density * heights[:, None]


def _mixture(weights: Array, biases: Array, variances: ArrayLike) -> Errors:
    """The law of total variance. What has no weight does not count, even if it overflows."""
    shares, counted = weights / jnp.sum(weights, dtype=float), weights > 0
    bias = jnp.sum(shares * biases, where=counted)
    return Errors(bias, jnp.sum(shares * (variances + jnp.square(biases - bias)), where=counted))


def _floats(name: str, value: Any) -> Array:
    try:
        return jnp.asarray(value, float)
    except (TypeError, ValueError):
        raise UserError(f"{name} must be a rectangular array of numbers") from None


def _count(name: str, value: Any) -> int:
    with located(name):
        require(is_concrete(value), "fixes a shape, so it must be static under jit")
        return convert(value, Count)


def _checked_key(key: Array) -> Array:
    try:
        return jax.random.fold_in(key, 0)
    except (TypeError, ValueError):
        raise UserError("key must be one key, such as jax.random.key(0)") from None


def _checked_samples(x: ArrayLike) -> Array:
    x = _floats("x", x)
    require(
        x.ndim >= 2 and all(x.shape[-2:]),
        f"x must be [..., variables, samples] with at least one of each, got shape {list(x.shape)}",
    )
    return x


def _checked_split(split: Any, samples: Any) -> Array:
    splits = _floats("split", split)
    if is_concrete((split, samples)):
        require(samples >= 2, "needs at least 2 samples: one selects and another evaluates")
        given = np.asarray(split)
        require(
            np.all((given % 1 == 0) & (given >= 1) & (given < samples)),
            f"split must be a whole number from 1 to {samples - 1}, got {split}",
        )
    return splits


def _checked_gaussians(means: Any, stds: Any) -> tuple[Array, Array]:
    centres, spreads = _floats("means", means), _floats("stds", stds)
    require(centres.ndim and centres.shape[-1], "means must be [..., variables], with at least one")
    if is_concrete(means):
        require(np.isfinite(means).all(), "means must be finite")
    if is_concrete(stds):
        require(np.all(np.isfinite(stds) & np.greater_equal(stds, 0)), "stds must be finite, >= 0")
    _require_fit(spreads.shape, centres.shape, "stds must be one number or one for each mean")
    centres, spreads = jnp.broadcast_arrays(centres, spreads)
    return centres, spreads


def _require_fit(given: tuple[int, ...], other: tuple[int, ...], message: str) -> None:
    try:
        np.broadcast_shapes(given, other)
    except ValueError:
        raise UserError(f"{message}, got shape {list(given)} for {list(other)}") from None
