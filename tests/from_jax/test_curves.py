"""Discount curves on JAX arrays."""

import jax
import jax.numpy as jnp
import numpy as np

from torch_tensor0.jax.processes import DiscountCurve, Gbm, HullWhite


def test_a_forward_and_its_gradient_in_the_discounts():
    def forward(discounts):
        drift = DiscountCurve([1.0, 2.0], discounts) / DiscountCurve([2.0], [0.96])
        return Gbm(drift, 0.0, 4, t=2.0).sample(key=jax.random.key(1))[-1]

    value, slopes = jax.jit(jax.value_and_grad(forward))(jnp.array([0.9, 0.8]))
    np.testing.assert_allclose([value, *slopes], [1.2, 0, -1.5], atol=1e-5)


def test_the_methods_of_a_curve_and_of_a_fitted_rate():
    curve = DiscountCurve([1.0, 2.0], jnp.array([0.9, 0.8]))
    np.testing.assert_allclose([curve.discount(2.0), curve.forward(0.5)], [0.8, -np.log(0.9)], rtol=1e-6)
    rates = HullWhite.from_curve(curve, 0.1, 0.02, 3)

    def bond(paths):
        return paths.discount[:, -1] * rates.zero_bond(1.0, 2.0, paths.r[:, -1])

    mean, stderr = rates.expectation(bond, 10_000, key=jax.random.key(1))
    assert abs(mean - 0.8) < 4 * stderr < 2e-3
