"""Planar networks from JAX, against torch."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support.diagrams import random_diagram
from support.rules import COMPLEX_CLOCK

from torch_tensor0 import tensor as torch_tensor
from torch_tensor0.jax import tensor as t0


@pytest.mark.parametrize("family", [t0.FibonacciAnyon, COMPLEX_CLOCK], ids=str)
def test_a_planar_network_of_real_maps_has_the_value_and_gradient_of_torch(place, x64, family):
    diagram = random_diagram(random.Random(3), t0.space(family, {0: 1, 1: 2}), count=3)
    spaces = [tensor.space for tensor in diagram.tensors]
    arrays = [tensor.storage.data.real.clone().requires_grad_() for tensor in diagram.tensors]

    def loss(module, arrays):
        tensors = list(map(module.TensorMap, spaces, arrays))
        found = module.ncon(
            tensors, diagram.labels, conjugate=diagram.flags, output=diagram.output, planar=True
        )
        return (found.storage.data**2).real.sum()

    value, slopes = jax.jit(jax.value_and_grad(lambda xs: loss(t0, xs)))(
        [jnp.asarray(array.detach().numpy()) for array in arrays]
    )
    expected = loss(torch_tensor, arrays)
    assert abs(expected) > 1e-3
    for ours, theirs in zip(
        [value, *slopes], [expected, *torch.autograd.grad(expected, arrays)], strict=True
    ):
        np.testing.assert_allclose(ours, theirs.detach(), atol=1e-10)
