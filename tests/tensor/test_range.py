"""Maps keep the precision and the range of their dtype: at any scale, at any length, and under autocast."""

import numpy as np
import pytest
import scipy.linalg
import torch
from support.tensors import assert_same, every_dtype, normal

from torch_tensor0 import tensor as t0

V, W = t0.space(t0.SU2Irrep, {0: 2, 1: 3}), t0.space(t0.SU2Irrep, {0: 1, 1: 2})
SQUARE, FOUR = t0.hom(V, V), t0.hom(t0.Vect(4), t0.Vect(4))


def regular(scalars, device):
    return normal(SQUARE, scalars, device) + 5 * t0.identity(V, dtype=scalars, device=device)


def packed(result):
    return result.reshape(1) if isinstance(result, torch.Tensor) else result.storage.data


def tall(a):
    return a @ t0.isometry(V, W, dtype=a.dtype, device=a.device)


def rebuilt(factors):
    return factors[0] @ factors[1] @ factors[2]


def hermitian_part(a):
    d, v = t0.eigh_full(a)
    return v @ d @ v.adjoint()


def far_scales(scalars):
    """Powers of two whose squares are out of range."""
    exponent = 80 if torch.finfo(scalars).bits == 32 else 600
    return 2.0**-exponent, 2.0**exponent


# Each function with its degree: f(c a) = c^degree f(a).
HOMOGENEOUS = {
    "norm": (t0.norm, 1),
    "norm 1/2": (lambda a: a.norm(0.5), 1),
    "norm 70": (lambda a: a.norm(70), 1),
    "normalize": (t0.normalize, 0),
    "over the trace": (lambda a: a / a.tr(), 0),
    "inverse": (t0.inverse, -1),
    "pseudoinverse": (lambda a: tall(a).pseudoinverse(), -1),
    "inverse of S": (lambda a: t0.svd_compact(a)[1].inverse(), -1),
    "sqrt": (t0.sqrt, 0.5),
    "Q": (lambda a: t0.qr_compact(tall(a))[0], 0),
    "R": (lambda a: t0.qr_compact(a)[1], 1),
    "svd": (lambda a: rebuilt(t0.svd_compact(tall(a))), 1),
    "svd_vals": (t0.svd_vals, 1),
    "eigh": (hermitian_part, 1),
    "eigh_vals": (t0.eigh_vals, 1),
    "cond": (t0.cond, 0),
    "truncation error": (lambda a: t0.svd_trunc(a, trunc=t0.truncerror(rtol=0.7))[3], 1),
}


def value_and_gradient(function, a, weight=1.0):
    data = a.storage.data.clone().requires_grad_()
    value = packed(function(t0.TensorMap(a.space, data)))
    weights = weight * torch.linspace(1, 2, len(value), dtype=value.real.dtype, device=value.device)
    return value.detach(), torch.autograd.grad(value, data, weights.to(value.dtype))[0]


def assert_near(found, expected, roundings):
    allowed = roundings * torch.finfo(expected.dtype).eps * expected.abs().max().item()
    torch.testing.assert_close(found, expected, rtol=0, atol=allowed)


@every_dtype
@pytest.mark.parametrize("name", HOMOGENEOUS)
def test_values_and_gradients_scale_with_the_map(device, scalars, name):
    (function, degree), a = HOMOGENEOUS[name], regular(scalars, device)
    value, gradient = value_and_gradient(function, a)
    for scale in far_scales(scalars):
        weight = scale if degree < 0 else 1.0  # The gradient of an inverse would itself be out of range.
        far_value, far_gradient = value_and_gradient(function, a * scale, weight)
        assert_near(packed(function(a * scale)) / scale**degree, value, 200)
        assert_near(far_value / scale**degree, value, 200)
        assert_near(far_gradient * (scale / weight) / scale**degree, gradient, 200)


@every_dtype
def test_normalize_reaches_both_ends_of_the_range(device, scalars):
    ones, limits = t0.ones(SQUARE, scalars, device=device), torch.finfo(scalars)
    for scale in (limits.max / 2, limits.tiny):
        assert_same(t0.normalize(ones * scale), ones / 22**0.5)
    batch = torch.vmap(ones.scale)(
        torch.tensor([limits.max / 2, 1, limits.tiny], dtype=scalars, device=device)
    )
    assert_near(packed(torch.vmap(t0.normalize)(batch)), packed(ones / 22**0.5).expand(3, -1), 4)


@pytest.mark.parametrize("scalars", [torch.float32, torch.complex64], ids=str)
def test_long_sums_keep_their_digits(device, scalars):
    a = t0.ones(t0.hom(t0.Vect(1000), t0.Vect(1000)), scalars, device=device) * 0.1
    found = [a.norm().item(), a.norm(1).item(), a.inner(a).real.item()]
    assert found == pytest.approx([100, 1e5, 1e4], rel=5e-6)


def test_a_long_inner_product_conjugates_its_first_map(device):
    a = normal(t0.hom(t0.Vect(401), t0.Vect(401)), torch.complex64, device)
    squares = (abs(packed(a).cpu().numpy().astype(np.complex128)) ** 2).sum()
    assert a.inner(2j * a).item() == pytest.approx(2j * squares, rel=5e-6)


def test_a_truncation_with_no_allowance_keeps_the_smallest_value():
    a = t0.DiagonalTensorMap(t0.Vect(3), torch.tensor([1, 1e-200, 0], dtype=torch.float64))
    assert t0.svd_trunc(a, trunc=t0.truncerror())[1].storage.data.tolist() == [1, 1e-200]


@every_dtype
def test_from_dense_judges_symmetry_alike_at_every_scale(device, scalars):
    space = t0.hom([V, W], [V])
    a = normal(space, scalars, device)
    flawed = a.to_dense() + 0.05
    for scale in (*far_scales(scalars), 1e-9, 1, 1e9):
        assert_near(packed(t0.from_dense(space, a.to_dense() * scale)) / scale, packed(a), 20)
        with pytest.raises(ValueError, match="not symmetric"):
            t0.from_dense(space, flawed * scale)
        assert_same(t0.from_dense(space, flawed * scale, tol=0.1) / scale, a, rtol=0, atol=0.2)
    assert t0.from_dense(space, 0 * flawed).norm() == 0
    with pytest.raises(ValueError, match="tol must be"):
        t0.from_dense(space, flawed, tol=-1)


@every_dtype
@pytest.mark.parametrize("norm", [0, 1e-6, 0.01, 0.049, 0.29, 0.57, 1.4, 3])
def test_exp_and_its_derivatives_have_full_precision(device, scalars, norm):
    a, direction = (normal(FOUR, scalars, device) for _ in range(2))
    diagonal = t0.diagm(*FOUR.codomain, *FOUR.domain, {(): [1.0, -1.0, 0.5, 0.3]}, device=device)
    a = (diagonal + a / 100) * norm

    def block(tensor):
        return tensor.block(()).cpu().numpy().astype(np.complex128)

    def check(found, expected):
        assert abs(block(found) - expected).max() < 12 * torch.finfo(scalars).eps * abs(expected).max()

    check(a.exp(), scipy.linalg.expm(block(a)))
    along = scipy.linalg.expm_frechet(block(a), block(direction), compute_expm=False)
    back = scipy.linalg.expm_frechet(block(a).conj().T, block(direction), compute_expm=False)
    for size in (2.0**-40, 2.0**-7, 2.0**40):
        check(torch.func.jvp(t0.exp, (a,), (direction * size,))[1], along * size)
        check(torch.func.vjp(t0.exp, a)[1](direction * size)[0], back * size)


UNDER_AUTOCAST = {
    **{name: function for name, (function, _) in HOMOGENEOUS.items() if not name.startswith("norm ")},
    "exp": lambda a: (a / 5).exp(),
    "inner": lambda a: a.inner(a.adjoint()),
    "solve": lambda a: t0.left_solve(a, a.adjoint()),
    "svd_full": lambda a: t0.svd_full(tall(a))[0],
    "network": lambda a: t0.ncon([a, a, a], [[-1, 1], [1, 2], [2, -2]]).transpose(),
    "large product": lambda a: (b := t0.tensor_product(t0.tensor_product(a, a), a)) @ b,
}


@pytest.mark.parametrize("name", UNDER_AUTOCAST)
def test_autocast_changes_no_value_and_no_derivative(device, name):
    a = regular(torch.float32, device)

    def results():
        def function(data):
            return packed(UNDER_AUTOCAST[name](t0.TensorMap(SQUARE, data)))

        data, direction = a.storage.data.clone().requires_grad_(), a.storage.data.cos()
        (gradient,) = torch.autograd.grad(function(data).square().sum(), data, create_graph=True)
        (curvature,) = torch.autograd.grad(gradient, data, direction)
        with torch.autograd.forward_ad.dual_level():
            dual = function(torch.autograd.forward_ad.make_dual(a.storage.data, direction))
            tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
        return torch.cat([function(a.storage.data), tangent]), torch.cat([gradient, curvature])

    expected = results()
    with torch.autocast(device):
        found = results()
    for ours, plain in zip(found, expected, strict=True):
        torch.testing.assert_close(ours, plain, rtol=0, atol=2e-5 * max(plain.abs().max().item(), 1))


@pytest.mark.parametrize("name", ["exp", "pseudoinverse"])
def test_transforms_nest_under_autocast(device, name):
    def loss(scales):
        def member(scale):
            return UNDER_AUTOCAST[name](t0.TensorMap(SQUARE, data + scale * data.cos())).norm()

        return torch.vmap(member)(scales).sum()

    data, point = packed(regular(torch.float64, device)), torch.tensor([0.1, 0.3], device=device)
    expected = torch.func.jacrev(torch.func.jacrev(loss))(point.double()).float()
    data = data.float()
    with torch.autocast(device):
        torch.testing.assert_close(torch.func.hessian(loss)(point), expected, rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(
            torch.func.jacfwd(torch.func.jacfwd(loss))(point), expected, rtol=1e-4, atol=1e-5
        )


def test_autocast_leaves_a_compiled_gradient_alone(device, fresh_compiler):
    def function(a):
        return tall(a).pseudoinverse() @ (a / 5).exp() @ a.inverse()

    a = regular(torch.float32, device)
    with torch.autocast(device):
        found = value_and_gradient(torch.compile(function, fullgraph=True, backend="aot_eager"), a)
    for ours, plain in zip(found, value_and_gradient(function, a), strict=True):
        assert_near(ours, plain, 50)
