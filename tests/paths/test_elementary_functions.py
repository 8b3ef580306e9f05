"""The kernels' own exp, log and the rest, against torch in float64."""

import math

import pytest
import torch
from support.programs import elementwise

SPECIAL = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    -0.5,
    2.0**23 + 1,
    1e-40,
    1e-310,
    88.7,
    709.7,
    -100.0,
    -740.0,
    math.inf,
    -math.inf,
    math.nan,
]
UNARY = ["abs", "floor", "sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "atan", "tanh", "neg"]


def arguments(dtype):
    magnitudes = torch.cat(
        [torch.logspace(-30, 30, 4001, dtype=torch.float64), 100 * torch.rand(4000, dtype=torch.float64) ** 4]
    )
    return torch.cat([magnitudes, -magnitudes, torch.tensor(SPECIAL, dtype=torch.float64)]).to(dtype)


def assert_within_four_places(actual, exact):
    limits = torch.finfo(actual.dtype)
    smallest = limits.tiny * limits.eps
    torch.testing.assert_close(
        actual.cpu(), exact.to(actual.dtype), rtol=4 * limits.eps, atol=smallest, equal_nan=True
    )


@pytest.mark.parametrize("name", UNARY)
def test_unary_function(device, dtype, name):
    function, x = getattr(torch, name), arguments(dtype)
    assert_within_four_places(elementwise(function, x.to(device)), function(x.double()))


@pytest.mark.parametrize("name", ["pow", "div", "minimum", "maximum", "lt", "le"])
def test_binary_function(device, dtype, name):
    function, values = getattr(torch, name), torch.tensor([*SPECIAL, 3.0, -2.0, 41.0], dtype=dtype)
    x, y = torch.cartesian_prod(values, values).T
    assert_within_four_places(
        elementwise(function, x.to(device), y.to(device)), function(x.double(), y.double())
    )
