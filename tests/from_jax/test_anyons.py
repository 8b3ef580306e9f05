"""Complex coefficients on JAX, against torch."""

import jax
import jax.numpy as jnp
import numpy as np
import torch

from torch_tensor0 import tensor as torch_tensor
from torch_tensor0.jax import tensor as t0


def test_a_braid_makes_a_real_map_complex_and_has_its_gradient(place, x64):
    tau = t0.space(t0.FibonacciAnyon, {0: 1, 1: 1})
    space = t0.hom([tau, tau], [tau, tau])
    values = np.random.default_rng(0).normal(size=t0.storage_dim(space))

    def loss(tensor):
        return (tensor @ tensor.braid(((1, 0), (2, 3)), (0, 1, 2, 3))).tr().imag

    value, gradient = jax.jit(jax.value_and_grad(loss))(t0.TensorMap(space, jnp.asarray(values)))
    data = torch.tensor(values, requires_grad=True)
    expected = loss(torch_tensor.TensorMap(space, data))
    np.testing.assert_allclose(value, expected.item())
    np.testing.assert_allclose(gradient.storage.data, torch.autograd.grad(expected, data)[0], atol=1e-13)
