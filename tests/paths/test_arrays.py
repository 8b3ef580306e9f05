"""Programs with arrays agree with a plain PyTorch loop on the same noise, and so do all their derivatives."""

import pytest
import torch
from support.array_programs import ArrayRecursion
from support.programs import run

# The narrowest are unrolled into scalars.
WIDTHS = (2, 3, 9, 17, 40, 131)


def _engine(recursion, m, n, device, dtype=torch.float64, **options):
    text = recursion.text()
    return lambda *inputs: tuple(run(text, inputs, m, n, device, dtype, **options))


def _weighted(function):
    def loss(*inputs):
        results = function(*inputs)
        return sum((y * torch.arange(y.numel()).to(y).reshape(y.shape).cos()).sum() for y in results)

    return loss


def _gradients(function, inputs):
    leaves = [x.clone().requires_grad_() for x in inputs]
    return torch.autograd.grad(_weighted(function)(*leaves), leaves, materialize_grads=True)


def _assert_close(found, expected, tolerance=1e-10):
    for ours, theirs in zip(found, expected, strict=True):
        atol = tolerance * max(theirs.abs().max().item(), 1)
        torch.testing.assert_close(ours.cpu().double(), theirs, rtol=0, atol=atol)


@pytest.mark.parametrize("seed", range(24))
def test_values_gradients_and_tangents(device, seed):
    recursion, m, n = ArrayRecursion(seed, WIDTHS[seed % len(WIDTHS)]), 70, 7
    engine, inputs, on_cpu = (
        _engine(recursion, m, n, device),
        recursion.inputs(m, n, device),
        recursion.inputs(m, n),
    )
    _assert_close(_gradients(engine, inputs), _gradients(recursion.in_torch, on_cpu))
    found = torch.func.jvp(engine, tuple(inputs), tuple(x.cos() for x in inputs))
    expected = torch.func.jvp(recursion.in_torch, tuple(on_cpu), tuple(x.cos() for x in on_cpu))
    _assert_close([*found[0], *found[1]], [*expected[0], *expected[1]])
