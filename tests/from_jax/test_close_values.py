"""Derivatives on spectra that decay to rounding, and of high order, on JAX."""

import math

import jax
import jax.numpy as jnp
import pytest
import scipy.linalg
from support.spectra import CASES, HIGH_ORDERS, SIZE, on_arrays, relative_error

from torch_tensor0.jax import tensor as t0


@pytest.mark.parametrize("name", ["exp by eig", "gaussian by svd", "one small vector"])
def test_gradients_on_a_spectrum_that_decays_to_rounding(place, x64, name):
    case = CASES[name]
    point, direction, _, gradient = case.arrays(is_complex=True)
    found = jax.jit(jax.vmap(jax.grad(lambda x: jnp.vdot(direction, on_arrays(t0, case.function)(x)).real)))
    assert relative_error(found(point[None])[0].conj(), gradient) < case.tolerance


def pushed(function, direction):
    return lambda x: jax.jvp(on_arrays(t0, function), (x,), (direction,))[1]


def test_a_cut_between_blurred_values_has_its_tangent(place, x64):
    case = CASES["blurred cut by eigh"]
    point, direction, tangent, _ = case.arrays(is_complex=False)
    assert relative_error(jax.jit(pushed(case.function, direction))(point), tangent) < case.tolerance


def test_tangents_of_blurred_vectors_are_refused(place, x64):
    case = CASES["exp by eigh_trunc"]
    point, direction, _, _ = case.arrays(is_complex=False)
    function, tangent = on_arrays(t0, case.function), pushed(case.function, direction)
    with pytest.raises(ValueError, match="forward-mode"):
        tangent(point)
    assert jnp.isnan(
        jax.jit(lambda x: jax.grad(lambda y: jax.vjp(function, x)[1](y)[0] @ direction)(x))(point)
    ).all()

    sharp = jnp.diag(jnp.linspace(0, 1, SIZE)).flatten()
    blurred, found = jax.jit(jax.vmap(tangent))(jnp.stack([point, sharp]))
    assert jnp.isnan(blurred).all()
    _, expected = scipy.linalg.expm_frechet(sharp.reshape(SIZE, SIZE), direction.reshape(SIZE, SIZE))
    assert relative_error(found, expected.flatten()) < 1e-12


def test_a_polar_form_has_derivatives_of_high_order(place, x64):
    function, coefficient = HIGH_ORDERS["polar"](t0, jnp.asarray)
    third = jax.jit(jax.grad(jax.jacfwd(jax.grad(function))))
    assert third(0.0) == pytest.approx(math.factorial(3) * coefficient(3), rel=1e-7)
