"""The contract that every rule keeps. Run it on your own with `check_rule`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_bias.core.control import strongly_typed
from jaxrl_bias.core.validation import validated
from jaxrl_bias.rules import Rule
from jaxrl_bias.rules.shapes import check_shapes

_ACTIONS = 6
_ALL_LEGAL: Any = np.ones(_ACTIONS, bool)


def returns_the_right_shapes(rule: Rule) -> None:
    check_shapes(validated(rule))


def weights_are_a_distribution(rule: Rule) -> None:
    z = _values(rule)
    weights = rule.weights(len(rule.target(z, z, _ALL_LEGAL, 0, jax.random.key(0))))
    _expect((weights >= 0).all() and weights.sum() > 0, rule, "have weights >= 0, not all zero")


def keeps_a_value_that_all_agree_on(rule: Rule) -> None:
    for value in (0.0, -3.5):  # all zeros is where every table starts
        z = jnp.full_like(_values(rule), value)
        _expect(
            _close(_targets(rule, z, _ALL_LEGAL), value),
            rule,
            f"target {value} if all values are {value}",
        )
        _expect(_close(rule.act(z[:, 0]), value), rule, f"act on {value} if all values are {value}")


def ignores_illegal_actions(rule: Rule) -> None:
    z = _values(rule)
    for count in (1, _ACTIONS // 2):
        legal = np.arange(_ACTIONS) >= _ACTIONS - count
        tempting = np.where(legal[:, None], z, 100 + 10 * z)
        same = _close(_targets(rule, tempting, legal), _targets(rule, z, legal))
        _expect(same, rule, "give a finite target that no illegal action's values change")


def ignores_the_order_of_actions(rule: Rule) -> None:
    z = _values(rule)
    forward, backward = (_targets(rule, x, _ALL_LEGAL) for x in (z, z[:, ::-1]))
    _expect(_close(forward, backward), rule, "give the same target in any order of the actions")


def can_be_swept(rule: Rule) -> None:
    z = _values(rule)
    twins = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), strongly_typed(rule))
    batched = jax.vmap(lambda rule, z: _targets(rule, z, _ALL_LEGAL))(twins, np.stack([z, -z]))
    _expect(
        _close(batched[0], _targets(rule, z, _ALL_LEGAL)), rule, "give the same target under vmap"
    )


def survives_any_observed_bias(rule: Rule) -> None:
    z = _values(rule)
    for bias in (0.0, *[1e3] * 100, *[-1e3] * 200):
        rule = _observe(rule, bias)
        _expect(np.isfinite(_targets(rule, z, _ALL_LEGAL)).all(), rule, "stay finite as it adapts")


CONTRACT: tuple[Callable[[Rule], None], ...] = (
    returns_the_right_shapes,
    weights_are_a_distribution,
    keeps_a_value_that_all_agree_on,
    ignores_illegal_actions,
    ignores_the_order_of_actions,
    can_be_swept,
    survives_any_observed_bias,
)


def check_rule(rule: Rule) -> None:
    """Raise at the first clause of the `CONTRACT` that `rule` breaks."""
    for clause in CONTRACT:
        clause(rule)


@jax.jit
def _targets(rule: Rule, z: Array, legal: Array) -> Array:
    """The value of each member's target."""
    key, members = jax.random.key(0), jnp.arange(rule.members)
    return rule.expectation(jax.vmap(lambda k: rule.target(z, z, legal, k, key))(members))


@jax.jit
def _observe(rule: Rule, bias: Array) -> Rule:
    return rule.observe(bias)


def _values(rule: Rule) -> Any:
    return np.random.default_rng(0).standard_normal(
        (rule.members, _ACTIONS, rule.atoms), np.float32
    )


def _close(a: Array, b: Array | float) -> bool:
    return np.allclose(a, b, atol=1e-4)


def _expect(holds: object, rule: Rule, duty: str) -> None:
    if not holds:
        raise AssertionError(f"{type(rule).__name__} must {duty}")
