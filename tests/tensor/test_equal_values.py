"""Derivatives where singular values or eigenvalues are equal or zero: each is right, or is refused."""

import pytest
import torch
from support.tensors import normal
from torch.utils._pytree import tree_leaves, tree_map

from torch_tensor0 import tensor as t0

V = t0.Vect(3)
THREE, TALL = t0.hom(V, V), t0.hom(t0.Vect(4), V)
both_kinds = pytest.mark.parametrize("scalars", [torch.float64, torch.complex128], ids=str)


def with_spectrum(values, scalars, device, rows=3, is_hermitian=False):
    u = t0.random_isometry(1, t0.Vect(rows), V, dtype=scalars, device=device)
    v = u if is_hermitian else t0.random_isometry(2, V, V, dtype=scalars, device=device)
    return u @ t0.DiagonalTensorMap(V, torch.tensor(values, dtype=torch.float64, device=device)) @ v.adjoint()


def assert_is_identity(function, a, atol=1e-12):
    """In value, and in its derivatives of both modes."""

    def on_arrays(data):
        result = function(t0.TensorMap(a.space, data)).storage.data
        return result if data.is_complex() else result.real

    data, direction = a.storage.data, torch.randn_like(a.storage.data)
    value, tangent = torch.func.jvp(on_arrays, (data,), (direction,))
    (gradient,) = torch.func.vjp(on_arrays, data)[1](direction)
    torch.testing.assert_close((value, tangent, gradient), (data, direction, direction), rtol=0, atol=atol)


def eye(s):
    return t0.identity(V, dtype=s.dtype, device=s.device)


# Each gives its argument back.
ROUND_TRIPS = {
    "to": lambda s: s.to("cpu").to(s.device),
    "astype": lambda s: s.astype("complex128").real(),
    "narrowed": lambda s: s.to(torch.float32).astype("float64"),
    "real": t0.real,
    "imag": lambda s: (1j * s).imag(),
    "diag": lambda s: s.diag().copy().to(s.device).to_diagonal(),
    "storage": lambda s: t0.DiagonalTensorMap(V, t0.SectorVector(V, s.storage).storage),
    "pytree": lambda s: tree_map(lambda x: x / 2, tree_map(torch.add, s, s)),
    "vmap": lambda s: tree_map(lambda x: x[1], torch.vmap(s.scale)(torch.arange(2.0, device=s.device))),
    "full": lambda s: t0.TensorMap(THREE, tree_map(torch.clone, s.to_tensor_map()).storage),
    "legs": lambda s: s.transpose().adjoint().permute(((1,), (0,))).adjoint(),
    "real product": lambda s: (eye(s) @ s + s @ eye(s) - s).complex(),
    "real network": lambda s: t0.ncon([eye(s), s], [[-1, 1], [1, -2]]),
    "full functions": lambda s: (s @ s).to_tensor_map().sqrt().inverse().pseudoinverse(),
    "factorised again": lambda s: rebuilt(eye(s) @ s),
}


def rebuilt(a, through=lambda s: s, svd=t0.svd_compact):
    u, s, vh = svd(a)
    return u @ through(s) @ vh


@both_kinds
@pytest.mark.parametrize("name", ROUND_TRIPS)
def test_the_diagonal_factor_keeps_its_derivative(device, scalars, name):
    a = with_spectrum((1, 1, 0.5), scalars, device)
    assert_is_identity(lambda x: rebuilt(x, ROUND_TRIPS[name]), a, 1e-6 if name == "narrowed" else 1e-12)


def test_the_real_s_of_a_full_svd_keeps_a_complex_derivative(device):
    def through(s):
        assert s.dtype == torch.float64
        return tree_map(torch.clone, s.to(device))

    a = with_spectrum((1, 1, 0.5), torch.complex128, device, rows=4)
    assert_is_identity(lambda x: rebuilt(x, through, t0.svd_full), a)


def test_a_compiled_graph_keeps_it_within_and_across_its_boundary(device, fresh_compiler):
    def factors(a):
        u, s, vh = t0.svd_compact(a)
        return u, t0.DiagonalTensorMap(V, s.diag().storage).to_tensor_map(), vh

    compiled = torch.compile(factors, fullgraph=True, backend="aot_eager")
    a, direction = (
        with_spectrum((1, 1, 0.5), torch.complex128, device),
        normal(THREE, torch.complex128, device),
    )
    data = a.storage.data.requires_grad_()
    found = torch.autograd.grad(rebuilt(a, svd=compiled).storage.data, data, direction.storage.data)
    torch.testing.assert_close(found[0], direction.storage.data)


def test_only_a_differentiated_factor_with_ties_has_a_second_leaf(device):
    tied, apart = (with_spectrum(x, torch.float64, device) for x in ((1, 1, 0.5), (2, 1, 0.5)))
    assert len(tree_leaves(t0.svd_compact(tied)[1])) == 1
    for a, count in ((tied, 2), (apart, 1)):
        s, pull_back = torch.func.vjp(lambda x: t0.svd_compact(x)[1], a)
        assert len(tree_leaves(s)) == count
        torch.testing.assert_close(pull_back(s)[0].storage.data, a.storage.data)
        torch.testing.assert_close(tree_map(torch.exp, s).to_dense(), s.storage.data.exp().diag())


def spectral_square(a):
    d, v = t0.eigh_full(a)
    return v @ d @ d @ v.adjoint()


def along(function, a):
    """A number that depends on the distance from ``a`` in a fixed Hermitian direction."""
    direction = t0.TensorMap(THREE, torch.arange(9.0, device=a.device).sin().to(a.dtype))
    return lambda x: function(a + (direction + direction.adjoint()) * x).storage.data.real.sin().sum()


def reverse(function):
    return torch.func.grad(function)


def forward(function):
    return torch.func.jacfwd(function)


@pytest.mark.parametrize("outer", [reverse, forward])
@pytest.mark.parametrize("inner", [reverse, forward])
@pytest.mark.parametrize(
    ("function", "plain"), [(rebuilt, lambda a: a), (spectral_square, lambda a: a @ a)], ids=["svd", "eigh"]
)
def test_a_second_derivative_is_refused_at_ties_and_right_elsewhere(device, function, plain, inner, outer):
    zero = torch.zeros((), dtype=torch.float64, device=device)

    def second(function, gap):
        a = with_spectrum((1 + gap, 1, 0.5), torch.complex128, device, is_hermitian=True)
        return outer(inner(along(function, a)))(zero)

    for gap in (0, 1e-9):
        with pytest.raises(ValueError, match="second derivative"):
            second(function, gap)
    torch.testing.assert_close(second(function, 1e-3), second(plain, 1e-3))


def test_under_vmap_a_refused_member_is_nan(device):
    def second(gap):
        values = torch.stack([1 + gap, torch.ones_like(gap), gap / 2])
        a = t0.DiagonalTensorMap(V, values).to_tensor_map()
        return reverse(reverse(along(rebuilt, a)))(torch.zeros_like(gap))

    found = torch.vmap(second)(torch.tensor([0, 0.5], dtype=torch.float64, device=device))
    assert found.isnan().tolist() == [True, False]


def test_a_gradient_at_ties_may_be_differentiated_in_its_cotangent(device):
    a, direction = (
        with_spectrum((1, 1, 0.5), torch.float64, device),
        normal(THREE, device=device).storage.data,
    )
    _, tangent = torch.autograd.functional.jvp(
        lambda x: rebuilt(t0.TensorMap(THREE, x)).storage.data, a.storage.data, direction
    )
    torch.testing.assert_close(tangent, direction)


@pytest.mark.parametrize("values", [(1, 1e-5, 1e-5), (1, 0.3, 1e-5), (1, 1, -0.5)], ids=str)
def test_the_root_of_a_hermitian_map_has_higher_derivatives_in_any_direction(device, values):
    a = with_spectrum(values, torch.complex128, device, is_hermitian=True)
    direction = normal(THREE, torch.complex128, device) * 1e-5

    def squared(x):
        root = (a + direction * x).sqrt()
        return (root @ root).storage.data.real.sum()

    zero = torch.zeros((), dtype=torch.float64, device=device)
    torch.testing.assert_close(reverse(squared)(zero), direction.storage.data.real.sum(), rtol=1e-9, atol=0)
    assert abs(reverse(reverse(squared))(zero)) < 1e-14
    assert abs(reverse(reverse(reverse(squared)))(zero)) < 1e-14


def orth(alg):
    def product(a):
        left, right = t0.left_orth(a, alg=alg)
        return left @ right

    return product


OBLONG = {"qr": orth("qr"), "svd": orth("svd"), "wide svd": lambda a: rebuilt(a.adjoint()).adjoint()}


@both_kinds
@pytest.mark.parametrize("name", OBLONG)
def test_factors_of_an_oblong_block_whose_rank_is_lost_in_rounding(device, scalars, name):
    thin = t0.Vect(2)
    a = normal(t0.hom(t0.Vect(9), thin), scalars, device) @ normal(t0.hom(thin, V), scalars, device)
    assert_is_identity(OBLONG[name], a, 1e-11)


@pytest.mark.parametrize("name", OBLONG)
def test_the_isometry_of_an_oblong_block_with_a_zero_value_has_no_derivative(device, name):
    a, direction = t0.diagm(t0.Vect(4), V, {(): [2.0, 1.0, 0.0]}, device=device), t0.ones(TALL, device=device)
    assert torch.func.jvp(OBLONG[name], (a,), (direction,))[1].norm().isnan()
    gradient = t0.grad(lambda x: OBLONG[name](x).inner(direction))
    if device == "cpu":
        with pytest.raises(ValueError, match="lacks full rank"):
            gradient(a)
    else:
        assert gradient(a).norm().isnan()


def test_its_values_and_its_truncation_do_have_one(device):
    a = t0.diagm(t0.Vect(4), V, {(): [2.0, 1.0, 0.0]}, device=device)

    def truncated(x):
        left, right = t0.left_orth(x, trunc=t0.trunctol(rtol=1e-6))
        return left @ right

    for function in (truncated, lambda x: t0.svd_compact(x)[1]):
        torch.testing.assert_close(
            t0.grad(lambda x, f=function: f(x).norm() ** 2)(a).to_dense(), 2 * a.to_dense()
        )
