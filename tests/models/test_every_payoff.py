"""For each row of the table, a payoff in the kernel against the same one on stored paths."""

import torch
from support.checks import as_real, parts
from support.models import every_example, on_stored_paths

from models.test_every_gradient import differentiable, direction
from models.test_every_model import has_horizon, unpadded
from torch_tensor0.modelling._hooks import has_program
from torch_tensor0.processes._process import definition_of


@every_example
def test_the_kernel_gives_the_price_and_greeks_of_stored_paths(device, example):
    x = torch.zeros(len(differentiable(example)) + 1, dtype=torch.float64, device=device, requires_grad=True)
    moved = {
        name: x.new_tensor(example.values[name])
        + x[place] * x.new_tensor(direction(name, example.values[name]))
        for place, name in enumerate(differentiable(example))
    }
    room = {"max_events": 40} if has_horizon(example) else {}
    process = example.build(7, **moved, **room, device=device, dtype="f64")

    def f(paths):
        first, last = (as_real(part) for part in (parts(paths)[0], parts(paths)[-1]))
        if has_horizon(example):
            return (unpadded(first).sum(-1) - x[-1]).sin()
        values = (
            first.mean(-1)
            + first.amin(-1)
            + last[..., 1].reshape(len(last), -1)[:, 0].reshape(-1, *[1] * (first.dim() - 2))
        )
        return (
            values.reshape(len(values), -1).sum(1) + first[..., -1].reshape(len(first), -1)[:, 0] - x[-1]
        ).sin()

    definition = definition_of(process)
    is_recursion = has_program(example.model) and not (has_horizon(example) or definition.untraced)
    if is_recursion and not parts(process.sample())[0].is_complex():
        assert process.device_fallback(f) == process.device_fallback()

    price, (slopes,) = process.greeks(f, 96, [x], key=3)
    expected = process.expectation(on_stored_paths(f), 96, key=3)
    torch.testing.assert_close(price, expected)
    torch.testing.assert_close(slopes.mean, torch.autograd.grad(expected.mean, x)[0])
