"""Derivatives on spectra that decay to rounding, and of high order, against closed forms."""

import math

import pytest
import torch
from support.spectra import CASES, HIGH_ORDERS, on_arrays, relative_error

from torch_tensor0 import tensor as t0


def derivatives(name, is_complex, device):
    """A case as a function of arrays, its point, and a direction with the true tangent and gradient."""
    case = CASES[name]
    return on_arrays(t0, case.function), *(torch.tensor(x, device=device) for x in case.arrays(is_complex))


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_derivatives_on_a_spectrum_that_decays_to_rounding(device, name, is_complex):
    function, point, direction, tangent, gradient = derivatives(name, is_complex, device)
    (found,) = torch.func.vjp(function, point)[1](direction)
    assert relative_error(found, gradient) < CASES[name].tolerance
    if CASES[name].has_forward_mode:
        found = torch.func.jvp(function, (point,), (direction,))[1]
        assert relative_error(found, tangent) < CASES[name].tolerance


def test_close_values_under_vmap_and_compiled(device, fresh_compiler):
    function, point, direction, _, gradient = derivatives("exp by eigh_trunc", False, device)

    def loss(x):
        return function(x) @ direction

    points = torch.stack([point, point])
    assert relative_error(torch.vmap(torch.func.grad(loss))(points)[1], gradient) < 1e-5
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    for each in (lambda x: torch.vmap(loss)(x[None])[0], compiled):
        assert relative_error(torch.autograd.grad(each(point.requires_grad_()), point)[0], gradient) < 1e-5


@pytest.mark.parametrize("factorise", [t0.eigh_full, t0.eig_full])
def test_a_second_derivative_through_all_of_a_decaying_spectrum_is_refused(factorise):
    def loss(data):
        d, v = factorise(t0.TensorMap(t0.hom(t0.Vect(3), t0.Vect(3)), data))
        return (v @ d.exp() @ v.inverse()).norm()

    with pytest.raises(ValueError, match="second derivative"):
        torch.func.hessian(loss)(torch.tensor([1, 1e-9, 1e-10], dtype=torch.float64).diag().flatten())


def reverse(function):
    return torch.func.grad(function)


def forward(function):
    return lambda x: torch.func.jvp(function, (x,), (torch.ones_like(x),))[1]


@pytest.mark.parametrize("name", HIGH_ORDERS)
def test_derivatives_of_high_order(device, name):
    function, coefficient = HIGH_ORDERS[name](t0, lambda x: torch.tensor(x, device=device))
    time = torch.zeros((), dtype=torch.float64, device=device, requires_grad=True)
    found = function(time)
    for order in range(1, 6):
        (found,) = torch.autograd.grad(found, time, create_graph=True)
        assert found.item() == pytest.approx(math.factorial(order) * coefficient(order), rel=1e-7)


def test_high_orders_in_mixed_modes(device):
    function, coefficient = HIGH_ORDERS["polar"](t0, lambda x: torch.tensor(x, device=device))
    time = torch.zeros((), dtype=torch.float64, device=device)
    for modes in ((forward, forward, forward), (reverse, forward, reverse), (forward, reverse, forward)):
        third = modes[0](modes[1](modes[2](function)))(time)
        assert third.item() == pytest.approx(6 * coefficient(3), rel=1e-7)
