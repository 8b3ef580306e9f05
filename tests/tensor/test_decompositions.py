"""General eigendecompositions, null spaces and polar forms, against SciPy and finite differences."""

import random

import numpy as np
import pytest
import scipy.linalg
import torch
from support.tensors import FAMILIES, assert_same, every_dtype, matrix_of, normal, random_map

from torch_tensor0 import tensor as t0

V, W = t0.space(t0.SU2Irrep, {0: 3, 1: 2}), t0.space(t0.SU2Irrep, {0: 5, 1: 2, 2: 1})
SQUARE, TALL = t0.hom([V], [V]), t0.hom([W], [V])
real_and_complex = pytest.mark.parametrize("scalars", [torch.float64, torch.complex128], ids=str)


def dense(tensor):
    return matrix_of(tensor).detach().cpu().numpy()


def plain(rows, dtype=torch.float64, device="cpu"):
    matrix = torch.tensor(np.asarray(rows), device=device).to(dtype)
    return t0.from_dense(t0.hom(*map(t0.Vect, matrix.shape)), matrix)


def similar_to(rows, dtype=torch.float64, device="cpu"):
    basis = np.eye(len(rows)) + 0.3 * np.random.default_rng(0).normal(size=np.shape(rows))
    return plain(basis @ np.asarray(rows) @ np.linalg.inv(basis), dtype, device)


def of_arrays(function, space):
    return lambda data: tuple(part.storage.data for part in function(t0.TensorMap(space, data)))


def check_derivatives(function, tensor, is_twice=True):
    arguments = of_arrays(function, tensor.space), tensor.storage.data.detach().requires_grad_()
    assert torch.autograd.gradcheck(*arguments, check_forward_ad=True, fast_mode=True)
    assert not is_twice or torch.autograd.gradgradcheck(*arguments, fast_mode=True)


@every_dtype
def test_eigenpairs_are_ordered_and_normalised(device, scalars):
    a, tolerance = (
        normal(t0.hom([V, V.dual()], [V, V.dual()]), scalars, device),
        1e3 * torch.finfo(scalars).eps,
    )
    d, v = t0.eig_full(a)
    assert d.dtype == v.dtype == scalars.to_complex()
    assert_same(a @ v, v @ d, rtol=0, atol=tolerance)
    torch.testing.assert_close(t0.eig_vals(a).storage.data, d.storage.data, rtol=0, atol=tolerance)
    expected = sorted(scipy.linalg.eigvals(dense(a).astype(complex)), key=abs)
    np.testing.assert_allclose(np.sort(abs(np.diag(dense(d)))), np.abs(expected), atol=tolerance)
    for label, values in d.diag().pairs():
        vectors = v.block(label)
        assert (values.abs().diff() <= tolerance).all()
        assert ((vectors.norm(dim=0) - 1).abs() < tolerance).all()
        assert (vectors.real.amax(0) > vectors.abs().amax(0) - tolerance).all()


@every_dtype
@pytest.mark.parametrize("scale", [1, 1e-30, 1e30])
def test_equal_moduli_go_by_real_and_then_imaginary_part(device, scalars, scale):
    values = t0.eig_vals(plain(np.roll(np.eye(4), 1, 0) * scale, scalars, device)).storage.data
    np.testing.assert_allclose(values.cpu().numpy() / scale, [1, 1j, -1j, -1], atol=1e-5)


@real_and_complex
@pytest.mark.parametrize("size", [4, 9, 21, 57])
def test_a_repeated_zero_has_independent_vectors(device, scalars, size):
    a = plain(np.ones((size, size)), scalars, device)
    d, v = t0.eig_full(a)
    assert_same(v @ d @ v.inverse(), a.complex(), rtol=0, atol=1e-10)


@real_and_complex
def test_eigenpairs_have_two_derivatives(device, scalars):
    a = normal(SQUARE, scalars, device)
    check_derivatives(t0.eig_full, normal(t0.hom(t0.Vect(3), t0.Vect(3)), scalars, device))
    check_derivatives(lambda x: t0.eig_trunc(x, trunc=t0.truncrank(4)), a, is_twice=False)


@real_and_complex
@pytest.mark.parametrize(
    "values", [(1, 1, 1, -0.5), (2, 0, 0, 0), (0, 0, 0, 0), (1, 1 + 1e-12, 2, 2)], ids=str
)
def test_a_function_of_a_map_has_its_derivative_at_equal_eigenvalues(device, scalars, values):
    def exponential(x):
        d, v = t0.eig_full(x)
        return v @ d.exp() @ v.inverse()

    a = similar_to(np.diag(values), scalars, device)
    direction = normal(a.space, scalars, device)
    expected = scipy.linalg.expm_frechet(dense(a), dense(direction))[1]
    np.testing.assert_allclose(dense(torch.func.jvp(exponential, (a,), (direction,))[1]), expected, atol=1e-9)
    check_derivatives(lambda x: (exponential(x),), a, is_twice=False)


@every_dtype
@pytest.mark.parametrize("make", [plain, similar_to])
@pytest.mark.parametrize("coupling", [1, 0.03])
def test_a_defective_value_has_no_derivative(scalars, make, coupling):
    a = make([[3, 0, 0], [0, 1, coupling], [0, 0, 1]], scalars)
    with pytest.raises(ValueError, match="defective"):
        t0.grad(lambda x: t0.eig_full(x)[0].norm())(a)
    assert torch.func.jvp(t0.eig_vals, (a,), (a,))[1].storage.data.isnan().all()


def test_a_defective_value_that_is_dropped_does_no_harm(device):
    a = similar_to([[3, 0, 0], [0, 1, 1], [0, 0, 1]], device=device)
    check_derivatives(lambda x: t0.eig_trunc(x, trunc=t0.truncrank(1)), a, is_twice=False)


def test_eig_refuses_what_it_cannot_do():
    with pytest.raises(ValueError, match="second derivative"):
        torch.func.hessian(lambda x: t0.eig_full(t0.TensorMap(SQUARE, x))[0].norm())(
            t0.identity(V, dtype="float64").storage.data
        )
    with pytest.raises(ValueError, match="eig_vals"):
        t0.eig_vals(normal(TALL))
    with pytest.raises(TypeError, match="eig_trunc: trunc must be a rule"):
        t0.eig_trunc(normal(SQUARE), trunc=3)
    assert all(part.storage.data.isnan().all() for part in t0.eig_full(normal(SQUARE) * np.inf))


@every_dtype
def test_null_spaces_are_those_of_the_dense_matrix(device, scalars):
    generator, tolerance = random.Random(str(scalars)), 1e4 * torch.finfo(scalars).eps
    families = generator.sample(FAMILIES, 3)
    maps = [random_map(generator, family, ranges, scalars, device) for family, ranges, _ in families]
    thin = normal(t0.hom([W], [t0.space(t0.SU2Irrep, {0: 2})]), scalars, device)
    deficient = thin @ thin.adjoint() @ normal(TALL, scalars, device)
    for a, options in [(a, {}) for a in maps] + [(deficient, {"rtol": 1e-5}), (deficient * 0, {"atol": 0})]:
        left, right = t0.left_null(a, **options), t0.right_null(a, **options)
        for found, matrix in ((left, dense(a).conj().T), (right.adjoint(), dense(a))):
            basis = scipy.linalg.null_space(matrix, 1e-5)
            assert t0.is_isometric(found, atol=tolerance)
            np.testing.assert_allclose(dense(found @ found.adjoint()), basis @ basis.conj().T, atol=tolerance)


@real_and_complex
def test_null_projectors_have_their_derivatives(device, scalars):
    def projector(null):
        return (null @ null.adjoint(),)

    a, wide = normal(TALL, scalars, device), normal(t0.hom([V], [W]), scalars, device)
    check_derivatives(lambda x: projector(t0.left_null(x)), a)
    isometry = t0.left_polar(a)[0]
    check_derivatives(lambda x: projector(t0.left_null(x @ wide, rtol=1e-9)), a, is_twice=False)
    check_derivatives(lambda x: projector(t0.left_null(x @ x.adjoint(), atol=0.1)), isometry, is_twice=False)


@every_dtype
def test_polar_forms_are_those_of_the_dense_matrix(device, scalars):
    a, tolerance = normal(t0.hom([W, V], [V.dual()]), scalars, device), 200 * torch.finfo(scalars).eps
    for found, expected in (
        (t0.left_polar(a), scipy.linalg.polar(dense(a))),
        (t0.right_polar(a.adjoint())[::-1], scipy.linalg.polar(dense(a.adjoint()), "left")),
    ):
        for factor, matrix in zip(found, expected, strict=True):
            np.testing.assert_allclose(dense(factor), matrix, atol=tolerance)
    assert t0.is_isometric(t0.left_polar(a * 0)[0], atol=tolerance)


@real_and_complex
def test_polar_forms_have_their_derivatives_at_equal_singular_values(device, scalars):
    check_derivatives(t0.left_polar, t0.random_isometry(0, W, V, dtype=scalars, device=device))
    check_derivatives(t0.left_polar, normal(TALL, scalars, device))


def test_the_polar_isometry_has_four_derivatives():
    a, direction, weights = (plain(m) for m in np.random.default_rng(0).normal(size=(3, 3, 2)))

    def derivatives(at):
        time = torch.tensor(at, dtype=torch.float64, requires_grad=True)
        found = [t0.inner(weights, t0.left_polar(a + direction * time)[0])]
        for _ in range(4):
            found += torch.autograd.grad(found[-1], time, create_graph=True)
        return torch.stack(found).detach()

    differences = (derivatives(1e-6) - derivatives(-1e-6)) / 2e-6
    torch.testing.assert_close(derivatives(0.0)[1:], differences[:-1], rtol=1e-6, atol=0)


def test_null_spaces_and_polar_forms_refuse_what_they_cannot_do():
    a = plain([[1, 3], [2, 6], [0.1, 0.3]])
    for function in (t0.left_null, lambda x: t0.left_polar(x)[1]):
        with pytest.raises(ValueError, match="lacks full rank"):
            t0.grad(lambda x, function=function: function(x).storage.data.sum())(a)
    with pytest.raises(ValueError, match="Use right_polar"):
        t0.left_polar(a.adjoint())
    with pytest.raises(ValueError, match="Use left_polar"):
        t0.right_polar(a)
    with pytest.raises(ValueError, match="right_null: rtol must be"):
        t0.right_null(a, rtol=-1)
    with pytest.raises(ValueError, match="cannot run under vmap"):
        torch.vmap(lambda x: t0.left_null(a * x, atol=0))(torch.ones(2))


def test_maps_without_blocks():
    nothing = t0.space(t0.SU2Irrep, {})
    a = t0.zeros(t0.hom([nothing], [nothing]))
    for part in (*t0.eig_full(a), t0.eig_vals(a), *t0.eig_trunc(a, trunc=t0.truncrank(1))):
        assert (part.dtype, part.storage.data.shape) == (torch.complex64, (0,))
    into = t0.zeros(t0.hom([V], [nothing]))
    assert t0.is_unitary(t0.left_null(into, atol=0))
    assert t0.left_polar(into)[0].space == into.space


def test_decompositions_compile_and_map(device):
    space, bond = t0.hom(t0.Vect(4), t0.Vect(3)), t0.Vect(2)

    def loss(data):
        a = t0.TensorMap(space, data)
        (isometry, positive), null = t0.left_polar(a), t0.left_null(a)
        d, v = t0.eig_trunc(
            a @ positive @ isometry.adjoint() + null @ null.adjoint(), trunc=t0.truncspace(bond)
        )
        return (v @ d).storage.data.real.sum()

    batch = torch.randn(2, 12, dtype=torch.float64).to(device).requires_grad_()
    (expected,) = torch.autograd.grad(loss(batch[0]) + loss(batch[1]), batch)
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss))(batch), expected)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(batch[0].detach()), loss(batch[0].detach()))
