"""Derivatives on spectra that decay to rounding, and of high order, against closed forms."""

import math

import numpy as np
import pytest
import scipy.linalg
import torch
from support.spectra import (
    CASES,
    HIGH_ORDERS,
    SIZE,
    SQUARE,
    by_eig,
    by_eigh,
    fixed,
    gaussian_by_svd,
    normal,
    on_arrays,
    relative_error,
    unitary,
)

from torch_tensor0 import tensor as t0

DTYPES = [torch.float32, torch.float64, torch.complex64, torch.complex128]


def refused():
    return pytest.raises(ValueError, match=r"forward-mode.*reverse mode.*trunctol.*svd_vals.*float64")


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
    # The least value that this cut keeps is blurred with its own negative, which only a phase couples it to.
    if CASES[name].is_blurred or (is_complex and name == "blurred cut by svd"):
        with refused():
            torch.func.jvp(function, (point,), (direction,))
    else:
        found = torch.func.jvp(function, (point,), (direction,))[1]
        assert relative_error(found, tangent) < CASES[name].tolerance


def with_values(values, dtype, device):
    """The flat array of a matrix with these singular values, and its vectors."""
    u, v = (torch.tensor(unitary(seed, dtype.is_complex), device=device) for seed in (0, 1))
    return (u * torch.tensor(values, device=device) @ v.mH).to(dtype).flatten(), u, v


def isometry(_, a):
    u, _, vh = t0.svd_compact(a)
    return u @ vh


def rebuilt(_, a):
    u, s, vh = t0.svd_compact(a)
    return u @ s @ vh


def gaussian(_, a):
    u, s, _ = t0.svd_compact(a)
    return u @ (-s @ s).exp() @ u.adjoint()


def evenly_spaced(gap, dtype, device):
    """A point with one value of 1 and the rest ``gap`` eps apart, and a direction."""
    values = np.array([1, *gap * torch.finfo(dtype).eps * np.arange(SIZE - 1, 0, -1)])
    direction = torch.tensor(normal(2, dtype.is_complex), device=device)
    return with_values(values, dtype, device)[0], direction.to(dtype).flatten()


def tangent_of(function, point, direction):
    return torch.func.jvp(on_arrays(t0, function), (point,), (direction,))[1]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_tangents_of_an_svd_just_beyond_the_blur(device, dtype):
    gap = 1100 if torch.finfo(dtype).bits == 64 else 220
    point, direction = evenly_spaced(gap, dtype, device)
    wide = [x.to(torch.promote_types(dtype, torch.float64)) for x in (point, direction)]
    for function, without_vectors in [
        (rebuilt, lambda _, a: a),
        (gaussian, lambda _, a: (-a @ a.adjoint()).exp()),
        (isometry, lambda _, a: t0.left_polar(a)[0]),
    ]:
        expected = tangent_of(without_vectors, *wide)
        error = tangent_of(function, point, direction) - expected
        assert error.norm() < 2.2 / gap * max(expected.norm(), direction.norm())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_blurred_values_refuse_only_the_tangents_of_their_vectors(device, dtype):
    point, direction = evenly_spaced(100, dtype, device)
    with refused():
        tangent_of(isometry, point, direction)

    def nuclear_norm(x):
        return t0.svd_vals(t0.TensorMap(SQUARE, x)).storage.data.sum()

    polar = scipy.linalg.polar(point.reshape(SIZE, SIZE).cpu().numpy().astype(complex))[0]
    expected = np.vdot(polar, direction.cpu().numpy()).real
    found = torch.func.jvp(nuclear_norm, (point,), (direction,))[1]
    assert found.item() == pytest.approx(expected, abs=0.01 * direction.norm().item())
    for function in (
        lambda _, a: t0.left_polar(a)[0],
        lambda _, a: (a @ a.adjoint()).sqrt(),
        lambda _, a: a.pseudoinverse(atol=1e-30),
        lambda _, a: t0.left_orth(a, trunc=fixed(1))[0],
    ):
        assert tangent_of(function, point, direction).isfinite().all()


def test_two_equal_singular_values_near_zero_are_blurred_with_each_others_negatives(device):
    def tangent(small):
        point = torch.tensor([1.0] * (SIZE - 2) + [small] * 2, dtype=torch.float64, device=device).diag()
        return tangent_of(rebuilt, point.flatten(), direction)

    direction = torch.tensor(normal(2, False), device=device).flatten()
    assert relative_error(tangent(0.0), direction) < 1e-12
    with refused():
        tangent(1e-14)


@pytest.mark.parametrize("function", [by_eigh(t0.log), by_eig(t0.log), gaussian_by_svd(fixed(SIZE))])
def test_every_way_to_a_tangent_is_refused_at_blurred_values(device, function):
    _, point, direction, _, _ = derivatives("exp by eigh", False, device)
    function = on_arrays(t0, function)
    with refused():
        torch.func.jacfwd(function)(point)
    with refused(), torch.autograd.forward_ad.dual_level():
        function(torch.autograd.forward_ad.make_dual(point, direction))
    with refused():
        torch.autograd.functional.jvp(function, point, direction)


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
    function, point, direction, _, gradient = derivatives("exp by eigh_trunc", False, device)

    def loss(x):
        return function(x) @ direction

    points = torch.stack([point, point])
    assert relative_error(torch.vmap(torch.func.grad(loss))(points)[1], gradient) < 1e-5
    sharp = torch.linspace(0, 1, SIZE, dtype=point.dtype, device=device).diag().flatten()
    points, directions = torch.stack([point, sharp]), torch.stack([direction, direction])
    blurred, found = torch.func.jvp(torch.vmap(function), (points,), (directions,))[1]
    assert blurred.isnan().all()
    assert relative_error(found, tangent_of(lambda _, a: a.exp(), sharp, direction)) < 1e-12
    pushed = torch.compile(
        lambda x: torch.func.jvp(function, (x,), (direction,))[1], fullgraph=True, backend="aot_eager"
    )
    assert pushed(point).isnan().all()
    assert relative_error(pushed(sharp), found) < 1e-12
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


@pytest.mark.parametrize("values_of", [t0.svd_vals, t0.eigh_vals, t0.eig_vals])
def test_a_second_derivative_of_values_alone_is_refused_only_where_they_are_close(device, values_of):
    def curvature(gap):
        point = torch.tensor([1, 2 * gap, gap], dtype=torch.float64, device=device).diag().flatten()

        def loss(time):
            a = t0.TensorMap(t0.hom(t0.Vect(3), t0.Vect(3)), point + time)
            return values_of(a).storage.data.exp().real.sum()

        return reverse(reverse(loss))(point.new_zeros(())).item()

    assert curvature(1e-9) == pytest.approx(math.e + 4 * (math.e - 1) + 4, rel=1e-6)
    with pytest.raises(ValueError, match="second derivative"):
        curvature(3e-14)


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
