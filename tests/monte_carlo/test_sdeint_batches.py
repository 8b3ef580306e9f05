"""Random functions of a batch, with every axis as long as that of the paths, keep their meaning in sdeint."""

import random
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import layer_norm, pad

from torch_tensor0 import sdeint, sdeint_fallback

N = 2


def assigned(a, b, axis):
    a = a.clone()
    a.select(axis, 0).mul_(b.select(axis, 1))
    return a


# Each takes two tensors of shape (N, N, N) and an axis, and gives what broadcasts to that shape.
MOVES = [
    lambda a, b, axis: a * b.sin(),
    lambda a, b, axis: torch.where(a > b, a, 2 * b),
    lambda a, b, axis: torch.max(a, 1.5 * b),
    lambda a, b, axis: a.transpose(axis, axis - 1),
    lambda a, b, axis: a.transpose(axis, 2).contiguous().transpose(axis, 2),
    lambda a, b, axis: a.select(axis, 1),
    lambda a, b, axis: a.narrow(axis, 1, 1),
    lambda a, b, axis: a.diagonal(0, axis, axis - 1).unsqueeze(axis),
    lambda a, b, axis: a.sum(axis),
    lambda a, b, axis: a.max(axis, keepdim=True).values,
    lambda a, b, axis: a.softmax(axis),
    lambda a, b, axis: a.cumsum(axis).flip(axis),
    lambda a, b, axis: a.roll(1, axis),
    lambda a, b, axis: a.roll(1),
    lambda a, b, axis: torch.cat([a, b], axis).narrow(axis, 1, N),
    lambda a, b, axis: torch.stack([a, b], axis + 1).sum(3),
    lambda a, b, axis: a @ b,
    lambda a, b, axis: a @ b.select(axis, 0),
    lambda a, b, axis: torch.addmm(b[0, 0], a.flatten(0, 1), b[1]).view(N, N, N),
    lambda a, b, axis: (a.flatten(1).T @ b[0, 0]).view(N, N),
    lambda a, b, axis: a.flatten().tanh().view(N, N, N),
    lambda a, b, axis: a.narrow(axis, 0, 1).repeat([N if axis == own else 1 for own in range(3)]),
    lambda a, b, axis: a.repeat(1, N, 1).narrow(1, 1, N),
    lambda a, b, axis: a.gather(axis, (b > 0).long()),
    lambda a, b, axis: a.index_select(axis, torch.tensor([1, 0], device=a.device)),
    lambda a, b, axis: a[(slice(None),) * axis + ([1, 0],)],
    lambda a, b, axis: a[0, 0][(b > 0).long()],
    lambda a, b, axis: a[[1, 0], :, [0, 1]],
    lambda a, b, axis: a.tril() + b.select(axis, 0).diag_embed(),
    lambda a, b, axis: pad(a, (0, 0) * axis + (1, -1)),
    lambda a, b, axis: layer_norm(a, [N] * (axis + 1), eps=0.5),
    lambda a, b, axis: torch.ones_like(a).cumsum(axis) * b,
    assigned,
]


def random_drift(seed, captured):
    def drift(t, y):
        choices = random.Random(seed)
        values = [
            captured[0],
            captured[1] * t,
            captured[2][(2 * t).long()],
            y.unsqueeze(1) + y.unsqueeze(2).cos(),
        ]
        for _ in range(3):
            operands = [values[-1], choices.choice(values)][:: choices.choice([1, 1, -1])]
            values.append(choices.choice(MOVES)(*operands, choices.choice([0, 1, 1, 2, 2])).expand(N, N, N))
        return values[-1].sum(choices.choice([1, 2])).tanh()

    return drift


def runs_in_the_kernel(seed, device):
    """Whether the function of ``seed`` does. Either route has to give what two Euler steps by hand do."""
    torch.manual_seed(seed)
    shapes = [(N, N), (N, N, N), (N, N, N), (2, N, N, N)]
    y0, *captured = tensors = [
        torch.randn(shape).to(device, torch.float64).requires_grad_() for shape in shapes
    ]
    drift = random_drift(seed, captured)
    sde = SimpleNamespace(f=drift, g=lambda t, y: torch.zeros_like(y), noise_type="diagonal", sde_type="ito")
    y = y0
    for t in y0.new_tensor([0.25, 0.75]):
        y = y + 0.5 * drift(t, y)
    found, expected = (
        (end, *torch.autograd.grad(end.sin().sum(), tensors, materialize_grads=True))
        for end in (sdeint(sde, y0, [0.25, 1.25], dt=0.5)[-1], y)
    )
    torch.testing.assert_close(found, expected, msg=lambda message: f"Seed {seed}: {message}")
    return sdeint_fallback(sde, y0, [0.25, 1.25], dt=0.5) is None


@pytest.mark.parametrize("first", [0, 40])
def test_random_functions_of_a_batch(device, first):
    count = 40 if device == "cpu" else 10  # Each kernel for a GPU has to be compiled.
    assert 0 < sum(runs_in_the_kernel(seed, device) for seed in range(first, first + count)) < count
