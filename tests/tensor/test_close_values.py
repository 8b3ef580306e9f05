"""Derivatives on spectra that decay to rounding, and of high order, against closed forms."""

import math

import numpy as np
import pytest
import torch
from support.spectra import (
    CASES,
    FORWARD_TOLERANCE,
    HIGH_ORDERS,
    SIZE,
    SQUARE,
    fixed,
    on_arrays,
    relative_error,
    unitary,
)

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
    found = torch.func.jvp(function, (point,), (direction,))[1]
    assert relative_error(found, tangent) < CASES[name].forward_tolerance


def with_values(values, dtype, device):
    """The flat array of a matrix with these singular values, and its vectors."""
    u, v = (torch.tensor(unitary(seed, dtype.is_complex), device=device) for seed in (0, 1))
    return (u * torch.tensor(values, device=device) @ v.mH).to(dtype).flatten(), u, v


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("gap", [30, 220, 1100])
def test_tangents_of_an_svd_in_any_direction_on_either_side_of_the_blur(device, dtype, gap):
    values = np.array([1, *gap * torch.finfo(dtype).eps * np.arange(SIZE - 1, 0, -1)])
    point, direction = with_values(values, dtype, device)[0], with_values(np.ones(SIZE), dtype, device)[1]

    def tangent(function):
        return torch.func.jvp(on_arrays(t0, function), (point,), (direction.to(dtype).flatten(),))[1]

    def gaussian(_, a):
        u, s, _ = t0.svd_compact(a)
        return u @ (-s @ s).exp() @ u.adjoint()

    def rebuilt(_, a):
        u, s, vh = t0.svd_compact(a)
        return u @ s @ vh

    identity = tangent(lambda _, a: a)
    assert relative_error(tangent(rebuilt), identity) < 1e-4
    error = tangent(gaussian) - tangent(lambda _, a: (-a @ a.adjoint()).exp())
    assert error.norm() / identity.norm() < FORWARD_TOLERANCE * (5 if dtype == torch.float32 else 1)


@pytest.mark.parametrize("rule", [t0.truncrank, fixed])
def test_a_second_derivative_needs_only_the_kept_values_to_be_sharp(device, rule):
    def curvature(tail, rank):
        values = np.array([1, 0.5, *tail * np.arange(SIZE - 2, 0, -1)])
        point, u, v = with_values(values, torch.float64, device)

        def loss(time):
            u_kept, s, vh, _ = t0.svd_trunc(
                t0.TensorMap(SQUARE, point + time * (u + v).flatten()), trunc=rule(rank)
            )
            return (u_kept @ s @ vh).storage.data @ (u @ u).flatten()

        return forward(reverse(loss))(point.new_zeros(())).item()

    assert curvature(1e-13, 2) == pytest.approx(curvature(1e-7, 2), rel=5e-3)
    with pytest.raises(ValueError, match="second derivative"):
        curvature(1e-13, 4)


def test_close_values_under_vmap_and_compiled(device, fresh_compiler):
    function, point, direction, tangent, gradient = derivatives("exp by eigh_trunc", False, device)

    def loss(x):
        return function(x) @ direction

    points = torch.stack([point, point])
    assert relative_error(torch.vmap(torch.func.grad(loss))(points)[1], gradient) < 1e-5
    tangents = torch.func.jvp(torch.vmap(function), (points,), (torch.stack([direction, direction]),))[1]
    assert relative_error(tangents[1], tangent) < FORWARD_TOLERANCE
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    for each in (lambda x: torch.vmap(loss)(x[None])[0], compiled):
        assert relative_error(torch.autograd.grad(each(point.requires_grad_()), point)[0], gradient) < 1e-5


def svd_as_eigh(factorise):
    return lambda a: factorise(a)[1::-1]


@pytest.mark.parametrize(
    "factorise",
    [
        t0.eigh_full,
        t0.eig_full,
        svd_as_eigh(t0.svd_compact),
        lambda a: t0.eigh_trunc(a, trunc=t0.truncrank(3)),
        lambda a: t0.eig_trunc(a, trunc=t0.truncrank(3)),
        svd_as_eigh(lambda a: t0.svd_trunc(a, trunc=t0.truncrank(3))),
    ],
)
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
