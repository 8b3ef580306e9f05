"""Each parameter of each row of the table has a right gradient, or an error that names it."""

import numpy as np
import pytest
import torch
from support.checks import as_real, assert_mean, parts
from support.models import text_of

from catalogue.table import EXAMPLES
from models.test_every_model import has_horizon, unpadded
from torch_tensor0.modelling._hooks import has_program


def direction(name, value):
    """A way to move that keeps a matrix symmetric, a generator or a correlation."""
    array = np.array(value)
    return array - np.eye(len(array)) if array.ndim == 2 and name in ("rho", "corr") else array


def moving(example, names, device, m, n=5):
    """The values of each path as a function of one vector, with an entry for each of `names`."""

    def tensor(value):
        return torch.tensor(value, dtype=torch.float64, device=device)

    starts, directions = (
        {name: tensor(f(name, example.values[name])) for name in names}
        for f in (lambda _, value: value, direction)
    )

    def paths(x):
        moved = {name: starts[name] + x[i] * directions[name] for i, name in enumerate(names)}
        room = {"max_events": 40} if has_horizon(example) else {}
        process = example.build(n, **moved, **room, device=device, dtype="f64")
        outputs = [
            part for part in parts(process.sample_par(m, key=2, first_path=1)) if part.dtype != torch.int64
        ]
        return torch.cat([as_real(unpadded(part)).reshape(m, -1) for part in outputs], 1)

    return paths, tensor([0.0] * len(names))


def differentiable(example):
    return [name for name in example.values if name not in example.refused.split()]


def keeps_quantiles(example):
    """Such slopes are right in the mean, and are not those of one draw."""
    process = example.build()
    return has_program(type(process)) and any(f";{op} " in text_of(process) for op in ("gamma", "steer"))


def differences(function, x, step):
    with torch.no_grad():
        shifts = step * torch.eye(len(x)).to(x)
        return torch.stack([(function(x + shift) - function(x - shift)) / (2 * step) for shift in shifts], -1)


@pytest.mark.parametrize("example", [e for e in EXAMPLES if differentiable(e)], ids=str)
def test_gradients_are_right_path_by_path_and_in_the_mean(device, example):
    paths, x = moving(example, differentiable(example), device, m=2**13)

    def bounded(x):
        values = paths(x)
        return (values + torch.arange(values.shape[1], device=device)).sin().mean(1)

    slopes = torch.stack([torch.func.jvp(bounded, (x,), (unit,))[1] for unit in torch.eye(len(x)).to(x)], -1)
    weights, x = torch.rand(len(slopes)).to(x), x.requires_grad_()
    torch.testing.assert_close(torch.autograd.grad(bounded(x) @ weights, x)[0], weights @ slopes)
    if not keeps_quantiles(example):
        errors = (slopes - differences(bounded, x, 1e-6)).abs() / (1 + slopes.abs())
        assert errors.quantile(0.99, 0).max() < 1e-6  # A few paths have a kink between the two sides.
    # A wide difference also sees any jump that a slope would miss. Its own error is of the order of its
    # square.
    assert_mean(
        slopes - differences(bounded, x, 0.02), 0.0, 0.02**2 * (0.1 + slopes.abs().mean(0).cpu()) * 10
    )


@pytest.mark.parametrize("example", [e for e in EXAMPLES if e.refused], ids=str)
def test_the_others_are_refused_by_name(example):
    for name in example.refused.split():
        paths, x = moving(example, [name], "cpu", m=2)
        message = f"Cannot differentiate with respect to (q_matrix, )?{name}[:,]"
        with pytest.raises(NotImplementedError, match=message):
            paths(x.clone().requires_grad_()).sum().backward()
        with pytest.raises(NotImplementedError, match=message):
            torch.func.jvp(paths, (x,), (x + 1,))
