import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_bias as jb
from jaxrl_bias import losses
from jaxrl_bias.core.errors import UserError


def test_tqc_target_by_hand():
    next_atoms = np.array([[[4.0, 0.0], [2.0, 10.0]]] * 2)
    atoms, weights = losses.tqc_target(
        next_atoms, np.array([1.0, 3.0]), np.array([0.5, 0.0]), drop=0.5
    )
    assert atoms.tolist() == [[1, 2, 3, 6], [3, 3, 3, 3]]
    assert weights.tolist() == [1, 1, 1, 0]


def test_tqc_target_refuses_to_drop_everything():
    with pytest.raises(jb.UserError, match="drop"):
        losses.tqc_target(np.zeros((2, 2)), 0.0, 0.9, drop=2)


def test_quantile_huber_by_hand():
    # Quantile 1/4 at 0 has errors 0.5 and 3: losses 0.125 and 2.5, each weighted 1/4.
    # Quantile 3/4 at 1 has errors −0.5 and 2: 0.125 weighted 1/4, and 1.5 weighted 3/4.
    loss = losses.quantile_huber([[0.0, 1.0]], [0.5, 3.0, 1000.0], [1, 1, 0])
    assert loss == pytest.approx((0.125 / 4 + 2.5 / 4 + 0.125 / 4 + 1.5 * 3 / 4) / 4)


@pytest.mark.parametrize("count", [6, 125])
def test_the_closed_form_gradient_is_that_of_the_plain_formula(count):
    rng = np.random.default_rng(0)
    predicted, atoms, weights = (
        2 * rng.normal(size=(4, 3, 5)),
        rng.normal(size=(4, count)),
        rng.random(count),
    )

    def plain(predicted):
        error = atoms[:, None, None, :] - predicted[..., None]
        huber = jnp.where(abs(error) < 1, error**2 / 2, abs(error) - 0.5)
        tilt = abs(np.array([0.1, 0.3, 0.5, 0.7, 0.9])[:, None] - (error < 0))
        return jnp.average(tilt * huber, -1, weights).mean()

    ours = jax.value_and_grad(losses.quantile_huber)(predicted, atoms, weights)
    for got, expected in zip(ours, jax.value_and_grad(plain)(predicted), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-6)


def test_no_gradient_reaches_the_target():
    def loss(next_atoms):
        return losses.quantile_huber(
            jnp.zeros((2, 3)), *losses.tqc_target(next_atoms, 1.0, 0.9, drop=1)
        )

    assert not jax.grad(loss)(jnp.arange(6.0).reshape(2, 3)).any()


def test_one_atom_regresses_to_the_weighted_mean():
    arguments = jnp.array([1.0]), jnp.array([2.0, 6.0, 99.0]), jnp.array([0.5, 0.5, 0.0])
    assert losses.regression(*arguments) == 4.5
    assert losses.regression(*arguments, "huber") == 2.5


def test_categorical_projection_by_hand():
    # −7 is clipped to −1, 0 lies on an atom, and 0.25 is shared three to one.
    projected = losses.categorical_projection(
        jnp.array([-7.0, 0.0, 0.25]), jnp.array([0.1, 0.5, 0.4]), jnp.array([-1.0, 0.0, 1.0])
    )
    np.testing.assert_allclose(projected, [0.1, 0.8, 0.1], atol=1e-7)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda z: losses.tqc_target(z, jnp.ones((4, 1)), 0.9), r"reward: the batch is \[4\]"),
        (lambda z: losses.tqc_target(z[0, 0], 1, 0.9), r"next_atoms .* got \[5\]"),
        (lambda z: losses.quantile_huber(z, jnp.ones((4, 10)), jnp.ones(8)), "weights"),
        (lambda z: losses.quantile_huber(z, jnp.ones((3, 10)), jnp.ones(10)), "atoms: the batch"),
    ],
)
def test_shapes_that_do_not_fit_are_refused_by_name(call, message):
    with pytest.raises(UserError, match=message):
        call(jnp.ones((4, 2, 5)))
