"""Powers, logarithms and entropies of spectra, against SciPy and finite differences."""

import math

import numpy as np
import pytest
import scipy.linalg
import scipy.stats
import torch
from support.tensors import every_dtype, matrix_of, normal

from torch_tensor0 import tensor as t0

V = t0.space(t0.SU2Irrep, {0: 3, 1: 2})
SQUARE = t0.hom([V], [V])


def diagonal(values, device="cpu", dtype=torch.float64):
    return t0.DiagonalTensorMap(V, torch.tensor(values, dtype=dtype, device=device))


def rotated(values, device):
    u = t0.random_isometry(1, V, V, dtype=torch.complex128, device=device)
    return u @ diagonal(values, device) @ u.adjoint()


@every_dtype
@pytest.mark.parametrize("scale", [1, 1e-30, 1e30])
def test_entropy_is_that_of_the_dense_singular_values(device, scalars, scale):
    a = normal(t0.hom([V, V], [V]), scalars, device)
    expected = scipy.stats.entropy(scipy.linalg.svdvals(matrix_of(a).cpu().numpy()) ** 2)
    for spectrum in (t0.svd_vals(a * scale), t0.svd_compact(a * scale)[1]):
        found = t0.entropy(spectrum)
        assert found.dtype == scalars.to_real()
        assert found.item() == pytest.approx(expected, rel=50 * torch.finfo(scalars).eps)


@every_dtype
def test_values_of_zero(device, scalars):
    s = diagonal([2, 0, 0, 2, 0], device, scalars)
    assert s.entropy().item() == pytest.approx(math.log(3))
    for p, at_zero in ((0, 1), (0.5, 0), (1, 0), (1.5, 0), (np.int64(4), 0), (torch.tensor(2.5), 0)):
        expected = [2 ** float(p), at_zero]
        assert (s.diag() ** p).storage.data[:2].tolist() == pytest.approx(expected, rel=1e-6)
    assert t0.log(s).storage.data[:2].real.tolist() == pytest.approx([math.log(2), -math.inf])


@pytest.mark.parametrize(
    ("ours", "dense", "values"),
    [
        (t0.log, scipy.linalg.logm, [2, 2, 1, 3, 3]),
        (lambda d: d**-0.7, lambda m: scipy.linalg.fractional_matrix_power(m, -0.7), [2, 2, 2, 3, 1]),
        (lambda d: (d.diag() ** 3.0).to_diagonal(), lambda m: m @ m @ m, [-1, -1, 0, 0, 0]),
        (lambda d: d**1, lambda m: m, [0, 0, 1, 0, 0]),
    ],
)
def test_functions_have_their_derivatives_at_equal_values(device, ours, dense, values):
    def function(x):
        d, v = t0.eigh_full(x)
        return v @ ours(d) @ v.adjoint()

    a, b = rotated(values, device), normal(SQUARE, torch.complex128, device)
    value, slope = torch.func.jvp(function, (a,), (b + b.adjoint(),))
    m, step = matrix_of(a).cpu().numpy(), 1e-5 * matrix_of(b + b.adjoint()).cpu().numpy()
    np.testing.assert_allclose(matrix_of(value).cpu(), dense(m), atol=1e-12)
    np.testing.assert_allclose(matrix_of(slope).cpu(), (dense(m + step) - dense(m - step)) / 2e-5, atol=1e-7)


def test_entropy_has_its_gradient_at_equal_values_and_zeros(device):
    def entropy(data):
        return t0.entropy(t0.svd_vals(t0.TensorMap(SQUARE, data)))

    values = [2, 2, 0, 1, 0]
    for a in (rotated(values, device), diagonal(values, device).to_tensor_map()):
        assert torch.autograd.gradcheck(entropy, a.storage.data.requires_grad_(), check_forward_ad=True)


def test_infinite_slopes_and_bad_arguments_are_refused():
    s = diagonal([2, 1, 0, 2, 1])
    for function in (t0.log, lambda x: x**0.5, lambda x: x**-1):
        with pytest.raises(ValueError, match="slope is infinite"):
            t0.grad(lambda x, function=function: function(x).tr())(s)
    curvature = torch.func.hessian(lambda data: t0.DiagonalTensorMap(V, data).entropy())(s.storage.data)
    assert not curvature[2, 2].isfinite()
    with pytest.raises(TypeError, match="exponent must be a real number"):
        s**1j
    with pytest.raises(TypeError, match="Factorise a full map first"):
        t0.entropy(s.to_tensor_map())


def test_spectra_compile_and_map(device):
    def function(x, p):
        return t0.entropy(x) + (t0.log(x) ** p).tr()

    a = diagonal([2, 2, 3, 4, 5], device)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for p in (0.5, 1.5, torch.tensor(2.5, dtype=a.dtype, device=device)):
        torch.testing.assert_close(compiled(a, p), function(a, p))
    scales = torch.tensor([1.0, 2.0], dtype=a.dtype, device=device)
    expected = torch.stack([function(a * x, x) for x in scales])
    torch.testing.assert_close(torch.vmap(lambda x: function(a * x, x))(scales), expected)


def test_the_trace_of_a_long_spectrum_builds_no_block(device):
    leg = t0.space(t0.SU2Irrep, {0: 400_000, 1: 2})
    halves = t0.DiagonalTensorMap(leg, torch.full((400_002,), 0.5, dtype=torch.float64, device=device))
    assert (halves ** np.array(2.0)).tr() == 0.25 * (400_000 + 2 * 2)
