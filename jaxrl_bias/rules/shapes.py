"""Probes of a rule: whether it returns the right shapes, and whether it is linear."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_bias.core.errors import UserError, require
from jaxrl_bias.rules.base import Rule


def check_shapes(rule: Rule) -> None:
    """Trace each method on abstract values, with the rule's own fields traced too."""
    leaves, structure = jax.tree.flatten(rule)
    _check_structure(structure, tuple(map(jnp.shape, leaves)))


@functools.cache
def _check_structure(structure: Any, shapes: tuple[tuple[int, ...], ...]) -> None:
    rule = structure.unflatten(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)
    actions = rule.members + rule.atoms + 1  # unlike either, so that a wrong axis shows
    z = jax.ShapeDtypeStruct((rule.members, rule.atoms), jnp.float32)
    table = jax.ShapeDtypeStruct((rule.members, actions, rule.atoms), jnp.float32)
    legal = jax.ShapeDtypeStruct((actions,), bool)
    k, bias = (jax.ShapeDtypeStruct((), dtype) for dtype in (jnp.int32, jnp.float32))
    key = jax.eval_shape(jax.random.key, 0)

    def expect(
        method: str, wanted: str, fits: Callable[[tuple[int, ...]], bool], *args: Any
    ) -> Any:
        shape = getattr(
            _trace(rule, method, lambda r, *a: getattr(r, method)(*a), *args), "shape", None
        )
        axes = "[members, actions, atoms]" if method == "target" else "[members, atoms]"
        require(
            shape is not None and fits(shape),
            f"{type(rule).__name__}.{method} must return {wanted}, but from values of shape "
            f"{axes} = {list(args[0].shape)} it returned "
            + ("no array" if shape is None else f"shape {list(shape)}"),
        )
        return shape

    atoms = "a vector of target atoms, such as [atoms]"
    counts = (1, rule.atoms, rule.members * rule.atoms)
    expect("act", "one number", lambda shape: shape == (), z)
    expect("select", "one number", lambda shape: shape == (), z, k)
    expect("evaluate", atoms, lambda shape: len(shape) == 1, z, k, key)
    (n,) = expect(
        "target", atoms, lambda s: len(s) == 1 and s[0] <= max(counts), table, table, legal, k, key
    )
    weights = _trace(rule, "weights", lambda r: jnp.asarray(r.weights(n)))
    require(
        weights.shape == (n,),
        f"{type(rule).__name__}.weights({n}) must return shape [{n}], one weight for each target "
        f"atom, but it returned shape {list(weights.shape)}",
    )
    following = _trace(rule, "observe", lambda r, bias: r.observe(bias), bias)
    require(
        structure == jax.tree.structure(following),
        f"{type(rule).__name__}.observe must return the rule, with only its float fields changed",
    )


def is_linear(rule: Rule) -> bool:
    """Whether the rule's target is a mixture of members, and so can mix probabilities too."""
    rng = np.random.default_rng(0)
    selecting = rng.random((rule.members, 3, 1), np.float32)
    a, b = rng.random((2, rule.members, 3, 64), np.float32)
    targets = _targets(rule, selecting, np.stack([a, b, a + b, a**0]))
    of_a, of_b, of_sum, of_ones = np.asarray(targets)
    mixes = of_a.shape == (64,) and np.allclose(of_a + of_b, of_sum, atol=1e-4)
    return mixes and np.allclose(of_ones, 1, atol=1e-4) and not rule.overrides("weights")


@jax.jit
def _targets(rule: Rule, selecting: Array, evaluatings: Array) -> Array:
    legal, key = jnp.ones(selecting.shape[1], bool), jax.random.key(0)
    return jax.vmap(lambda z: rule.target(selecting, z, legal, jnp.int32(0), key))(evaluatings)


def _trace(rule: Rule, method: str, call: Callable[..., Any], *args: Any) -> Any:
    try:
        return jax.eval_shape(call, rule, *args)
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        raise UserError(f"{type(rule).__name__}.{method} failed when traced: {cause}") from error
