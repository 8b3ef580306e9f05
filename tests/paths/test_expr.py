import math

import numpy as np
import pytest
import torch
from support.programs import elementwise

from torch_tensor0 import Expr

X = torch.linspace(-2, 2, 41, dtype=torch.float64)
SAME_ON_TENSORS = [
    lambda x: 1 - x / 3 + 2 / (x * x + 1) - (-x) * np.float32(0.5),
    lambda x: abs(x) ** 1.5 + 2**x + x**2 + abs(x) ** 0.5,
    lambda x: torch.where((x > -1) & ~(x >= 1) | (x == 2), torch.exp(x), torch.tanh(x)),
    lambda x: torch.sigmoid(x) + torch.relu(x) + torch.clamp(x, min=-1, max=0.5) + torch.square(x) + (x != 0),
]


@pytest.mark.parametrize("function", SAME_ON_TENSORS)
def test_a_function_of_tensors_traces_to_the_same_values(device, function):
    torch.testing.assert_close(elementwise(function, X.to(device)).cpu(), function(X))


def test_t_x_and_lit_build_a_coefficient(device):
    x, t = Expr.x(), Expr.t()
    coefficient = Expr.where(t < 0.5, x.abs().powf(0.75).max(Expr.lit(0.1)), np.exp(t).ln().min(x * x).sqrt())
    times = (X + 2) / 4
    expected = torch.where(times < 0.5, X.abs().pow(0.75).clamp(min=0.1), torch.minimum(times, X * X).sqrt())
    torch.testing.assert_close(elementwise(coefficient, times.to(device), X.to(device)).cpu(), expected)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x: 1 if x > 0 else 0, "no truth value"),
        (math.exp, "not `math`"),
        (lambda x: x * torch.ones(()), "Pass a tensor as a parameter"),
        (lambda x: torch.ones(()) * x, "Pass a tensor as a parameter"),
        (lambda x: x + "1", "not with str"),
        (torch.lgamma, r"lgamma\(\) cannot take an Expr"),
    ],
)
def test_what_cannot_be_traced_is_refused(use, message):
    with pytest.raises(TypeError, match=message):
        use(Expr.x())


def test_an_expression_may_be_thousands_of_operations_deep():
    def contract(x):
        for _ in range(3000):
            x = torch.tanh(x) + 0.001
        return x

    x = X.clone().requires_grad_()
    found, expected = elementwise(contract, x), contract(x)
    torch.testing.assert_close(*((y, *torch.autograd.grad(y.sum(), x)) for y in (found, expected)))
