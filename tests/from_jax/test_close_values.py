"""Derivatives on spectra that decay to rounding, and of high order, on JAX."""

import math

import jax
import jax.numpy as jnp
import pytest
from support.spectra import CASES, HIGH_ORDERS, on_arrays, relative_error

from torch_tensor0.jax import tensor as t0


@pytest.mark.parametrize("name", ["exp by eig", "gaussian by svd", "one small vector"])
def test_gradients_on_a_spectrum_that_decays_to_rounding(place, x64, name):
    case = CASES[name]
    point, direction, _, gradient = case.arrays(is_complex=True)
    found = jax.jit(jax.vmap(jax.grad(lambda x: jnp.vdot(direction, on_arrays(t0, case.function)(x)).real)))
    assert relative_error(found(point[None])[0].conj(), gradient) < case.tolerance


@pytest.mark.parametrize("name", ["exp by eigh_trunc", "gaussian by svd", "blurred cut by svd"])
def test_tangents_on_a_spectrum_that_decays_to_rounding(place, x64, name):
    case = CASES[name]
    point, direction, tangent, _ = case.arrays(is_complex=False)

    def pushed(x):
        return jax.jvp(on_arrays(t0, case.function), (x,), (direction,))[1]

    has_dynamic_bond = name == "blurred cut by svd"
    found = pushed(point) if has_dynamic_bond else jax.jit(jax.vmap(pushed))(point[None])[0]
    assert relative_error(found, tangent) < case.forward_tolerance


def test_a_polar_form_has_derivatives_of_high_order(place, x64):
    function, coefficient = HIGH_ORDERS["polar"](t0, jnp.asarray)
    third = jax.jit(jax.grad(jax.jacfwd(jax.grad(function))))
    assert third(0.0) == pytest.approx(math.factorial(3) * coefficient(3), rel=1e-7)
