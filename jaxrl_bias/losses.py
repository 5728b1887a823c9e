"""Targets and losses: the ones that the agents use, as pure functions for any training loop."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bias.core.control import sum_over
from jaxrl_bias.core.errors import require
from jaxrl_bias.core.settings import Scalar
from jaxrl_bias.core.validation import is_concrete, require_batch, require_shape
from jaxrl_bias.rules import TQC, Rule


def rule_target(
    rule: Rule,
    selecting: Array,
    evaluating: Array,
    legal: Array,
    reward: Scalar,
    discount: Scalar,
    key: Array,
) -> Array:
    """Every member's target atoms [members, n] for one transition. No gradient flows through.

    The values are [members, actions, atoms], and `discount` is zero after a termination.
    """
    require_shape(
        "selecting [members, actions, atoms]", selecting, (rule.members, len(legal), None)
    )
    require_shape("evaluating [members, actions, atoms]", evaluating, (*selecting.shape[:2], None))
    members = jnp.arange(rule.members)
    following = jax.vmap(lambda k: rule.target(selecting, evaluating, legal, k, key))(members)
    return jax.lax.stop_gradient(reward + jnp.where(discount > 0, discount * following, 0))


def action_target(rule: Rule, z: Array, reward: Scalar, discount: Scalar, key: Array) -> Array:
    """`rule_target` at an actor's next action, whose values `z` are [members, atoms]."""
    return rule_target(rule, z[:, None], z[:, None], jnp.ones(1, bool), reward, discount, key)


def tqc_target(
    next_atoms: ArrayLike, reward: ArrayLike, discount: ArrayLike, drop: Any = 2
) -> tuple[Array, Array]:
    """TQC's sorted target atoms [..., n] and their weights [n], where n = members * atoms.

    `next_atoms` is [..., members, atoms], less any entropy term; `reward` and `discount` are [...].
    The largest `drop * members` atoms get weight zero, so `drop` may be traced and fractional.
    """
    next_atoms = jnp.asarray(next_atoms, float)
    require_shape("next_atoms [..., members, atoms]", next_atoms, (..., None, None))
    require_batch(next_atoms.shape[:-2], reward=reward, discount=discount)
    members, atoms = next_atoms.shape[-2:]
    rule = TQC(members=members, atoms=atoms, drop=drop)
    if is_concrete(drop):
        require(0 <= float(drop) < atoms, f"drop ({drop}) must be from 0 to below atoms ({atoms})")
    target = jnp.vectorize(
        lambda z, reward, discount: action_target(rule, z, reward, discount, jax.random.key(0))[0],
        signature="(m,a),(),()->(n)",
    )
    return target(next_atoms, reward, discount), rule.weights(members * atoms)


def quantile_huber(predicted: ArrayLike, atoms: ArrayLike, weights: ArrayLike) -> Array:
    """Quantile Huber loss (κ = 1) of `predicted` [..., members, atoms] against `atoms` [..., n].

    One number: the mean over the batch, members and atoms, and the weighted mean over the targets.
    """
    predicted, atoms, weights = (jnp.asarray(x, float) for x in (predicted, atoms, weights))
    require_shape("weights [..., n]", weights, (..., *atoms.shape[-1:]))
    targets = atoms if predicted.ndim == atoms.ndim else atoms[..., None, :]
    require_batch(predicted.shape[:-1], atoms=targets[..., 0])
    masses = weights / weights.sum(-1, keepdims=True)
    return _quantile_huber(
        predicted, targets, masses if masses.ndim == 1 else masses[..., None, :]
    ).mean()


def regression(
    predicted: Array, targets: Array, masses: Array, kind: Literal["squared", "huber"] = "squared"
) -> Array:
    """The loss [...] of `predicted` [..., atoms] against `targets` [..., n] with these `masses`.

    Several atoms are quantiles. One atom is a mean, with half the squared error or the Huber loss.
    """
    if predicted.shape[-1] > 1:
        return _quantile_huber(predicted, targets, masses).mean(-1)
    error = (targets * masses).sum(-1) - predicted[..., 0]
    return optax.huber_loss(error) if kind == "huber" else optax.l2_loss(error)


def categorical_projection(atoms: Array, probabilities: Array, support: Array) -> Array:
    """C51's projection: each atom's probability, shared by its neighbours on an even `support`."""
    require_shape("probabilities [..., n]", probabilities, (..., atoms.shape[-1]))
    inside = jnp.clip(atoms, support[0], support[-1])
    spacing = support[1] - support[0]

    def shared(atom: Array, probability: Array) -> Array:
        return probability[..., None] * jnp.maximum(
            1 - jnp.abs(atom[..., None] - support) / spacing, 0
        )

    return sum_over(shared, jnp.moveaxis(inside, -1, 0), jnp.moveaxis(probabilities, -1, 0))


def _loss_and_slope(predicted: Array, targets: Array, masses: Array) -> tuple[Array, Array]:
    """Each predicted quantile's loss against all the targets, and its derivative."""
    quantiles = (jnp.arange(predicted.shape[-1]) + 0.5) / predicted.shape[-1]

    def against(target: Array, mass: Array) -> tuple[Array, Array]:
        error = target[..., None] - predicted
        weight = mass[..., None] * jnp.where(error < 0, 1 - quantiles, quantiles)
        return weight * optax.huber_loss(error), -weight * jnp.clip(error, -1, 1)

    return sum_over(against, jnp.moveaxis(targets, -1, 0), jnp.moveaxis(masses, -1, 0))


@jax.custom_jvp
def _quantile_huber(predicted: Array, targets: Array, masses: Array) -> Array:
    return _loss_and_slope(predicted, targets, masses)[0]


@_quantile_huber.defjvp
def _quantile_huber_jvp(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    # In closed form, the backward pass need not store the error of every pair of atoms.
    loss, slope = _loss_and_slope(*primals)
    return loss, slope * tangents[0]
