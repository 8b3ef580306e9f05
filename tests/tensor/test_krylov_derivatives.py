"""Derivatives of the Krylov solvers in torch, against those of dense linear algebra."""

import pytest
import torch
from torch.autograd import forward_ad

from torch_tensor0 import tensor as t0

SIZE = 14


def eigenpairs(matrix, x, t, hermitian):
    values, vectors, _ = t0.eigsolve(matrix.mv, x, 2, "LR", hermitian=hermitian, tol=1e-13)
    return values.real.sum() + values.imag.square().sum() if values.is_complex() else values.sum(), vectors[0]


def dense_eigenpairs(matrix, x, t, hermitian):
    values, vectors = torch.linalg.eig(matrix)
    order = values.real.argsort(descending=True)[:2]
    return values[order].real.sum() + values[order].imag.square().sum(), vectors[:, order[0]]


def solution(matrix, b, t, hermitian):
    x = t0.linsolve(lambda x: matrix @ x + 3 * t * x, b, hermitian=hermitian, krylovdim=6)[0]
    return x.real.sum(), x


def dense_solution(matrix, b, t, hermitian):
    x = torch.linalg.inv(matrix + 3 * t * torch.eye(SIZE).to(b)) @ b
    return x.real.sum(), x


def evolved(matrix, x, t, hermitian):
    y = t0.exponentiate(matrix.mv, t * (0.5 - 2j), x, hermitian=hermitian, krylovdim=9)[0]
    return y.real.sum(), y


def dense_evolved(matrix, x, t, hermitian):
    y = torch.linalg.matrix_exp(t * (0.5 - 2j) * matrix) @ (x + 0j)
    return y.real.sum(), y


every_solver = pytest.mark.parametrize(
    ("solve", "dense"),
    [(eigenpairs, dense_eigenpairs), (solution, dense_solution), (evolved, dense_evolved)],
    ids=["eigsolve", "linsolve", "exponentiate"],
)


def losses(solve, hermitian=True, dtype=torch.float64, device="cpu"):
    """Two losses, as a function of steps in the matrix, the vector and the time, and zero steps."""
    generator = torch.Generator().manual_seed(0)
    matrices = torch.randn(2, SIZE, SIZE, dtype=dtype, generator=generator).to(device) / SIZE**0.5
    matrix, turn = (matrices + matrices.mH) / 2 if hermitian else matrices
    x, push = torch.randn(2, SIZE, dtype=dtype, generator=generator).to(device)

    def function(steps):
        number, vector = solve(matrix + steps[0] * turn, x + steps[1] * push, 1 + steps[2], hermitian)
        return torch.stack([number, (vector.abs().square() * push.real).sum()])

    return function, torch.zeros(3, dtype=torch.float64, device=device)


def reverse(function, point):
    return torch.autograd.functional.jacobian(function, point)


def forward(function, point):
    with forward_ad.dual_level():
        duals = [function(forward_ad.make_dual(point, unit)) for unit in torch.eye(3).to(point)]
        return torch.stack([forward_ad.unpack_dual(dual).tangent for dual in duals], 1)


@every_solver
@pytest.mark.parametrize("hermitian", [True, False])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_both_modes_give_the_dense_derivative(device, solve, dense, hermitian, dtype):
    expected = reverse(*losses(dense, hermitian, dtype))
    for jacobian in (reverse, forward):
        found = jacobian(*losses(solve, hermitian, dtype, device))
        torch.testing.assert_close(found.cpu(), expected, rtol=1e-8, atol=1e-9)


@every_solver
@pytest.mark.parametrize("jacobian", [torch.func.jacrev, torch.func.jacfwd])
def test_torch_func_gives_the_dense_derivative(solve, dense, jacobian):
    hermitian = jacobian is torch.func.jacrev
    function, point = losses(solve, hermitian)
    expected = reverse(*losses(dense, hermitian))
    torch.testing.assert_close(jacobian(function)(point), expected, rtol=1e-8, atol=1e-9)


@every_solver
def test_32_bits_have_derivatives(solve, dense):
    function, point = losses(solve, dtype=torch.float32)
    expected = reverse(losses(dense, dtype=torch.float32)[0], point.float())
    torch.testing.assert_close(reverse(function, point.float()), expected, rtol=1e-3, atol=1e-3)


SECOND_ORDERS = {
    "autograd": lambda f, x: torch.autograd.functional.hessian(f, x),
    "forward-reverse": lambda f, x: torch.func.hessian(f)(x),
    "reverse-forward": lambda f, x: torch.func.jacrev(torch.func.jacfwd(f))(x),
    "forward-forward": lambda f, x: torch.func.jacfwd(torch.func.jacfwd(f))(x),
}


@pytest.mark.parametrize("solve", [eigenpairs, solution])
@pytest.mark.parametrize("hessian", SECOND_ORDERS.values(), ids=SECOND_ORDERS)
def test_a_second_implicit_derivative_is_refused(solve, hessian):
    function, point = losses(solve)
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        hessian(lambda steps: function(steps)[0], point)


def test_an_exponential_has_second_derivatives():
    (function, point), (dense, _) = losses(evolved), losses(dense_evolved)
    hessian = torch.autograd.functional.hessian
    found, expected = (hessian(lambda steps, f=f: f(steps)[1], point) for f in (function, dense))
    torch.testing.assert_close(found, expected, rtol=1e-8, atol=1e-9)


def test_an_exponential_of_an_eigenvector_has_its_derivative_outside_that_line():
    matrix = torch.diag(torch.arange(0.0, -30, -3, dtype=torch.float64)).requires_grad_()
    x = torch.eye(10, dtype=torch.float64)[0]
    found, expected = (
        torch.autograd.grad(y.sum(), matrix)[0]
        for y in (t0.exponentiate(matrix.mv, 1.0, x)[0], torch.linalg.matrix_exp(matrix) @ x)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)


def test_a_variable_that_is_bound_anew_keeps_its_gradient():
    first = levels = torch.linspace(1, 2, 9, dtype=torch.float64).requires_grad_()
    x, _ = t0.linsolve(lambda x: levels * x, torch.ones_like(levels))
    levels = 5 * torch.ones_like(levels)
    torch.testing.assert_close(torch.autograd.grad(x.sum(), first)[0], -(first**-2))


@pytest.mark.parametrize("hermitian", [True, False])
@pytest.mark.parametrize("solver", [t0.eigsolve, t0.linsolve])
def test_the_memory_of_a_gradient_does_not_grow_with_the_iterations(solver, hermitian):
    def saved_bytes(gap):
        levels = torch.cat([torch.tensor([gap]), torch.linspace(2 * gap, 1, 299)]).double().requires_grad_()
        sizes = []

        def pack(array):
            sizes.append(array.untyped_storage().nbytes())
            return array

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda array: array):
            *results, info = solver(lambda x: levels * x, torch.ones_like(levels), hermitian=hermitian)
            results[0].real.sum().backward()
        return sum(sizes), info.applications

    (few_bytes, few), (many_bytes, many) = saved_bytes(0.4), saved_bytes(0.002)
    assert many > 4 * few
    assert many_bytes == few_bytes > 0


def test_a_result_that_has_not_converged_has_no_derivative():
    levels = torch.linspace(1, 100, 50, dtype=torch.float64).requires_grad_()
    options = {"hermitian": True, "krylovdim": 4, "maxiter": 1, "must_converge": False}
    for solver in (t0.eigsolve, t0.linsolve):
        result = solver(levels.mul, torch.ones_like(levels), **options)[0]
        with pytest.raises(t0.ConvergenceError, match="no implicit derivative"):
            result.sum().backward()


def test_a_multiplet_has_the_derivative_of_its_sum_but_not_of_one_vector():
    matrix = torch.diag(torch.tensor([0.0, 0, 1, 2, 3, 4], dtype=torch.float64)).requires_grad_()
    values, vectors, _ = t0.eigsolve(matrix.mv, torch.randn(6).double(), 2, hermitian=True)
    (gradient,) = torch.autograd.grad(values.sum(), matrix, retain_graph=True)
    torch.testing.assert_close(gradient, torch.diag(matrix.diag() == 0).double())
    with pytest.raises(t0.ConvergenceError, match="degenerate"):
        vectors[0][0].square().backward()
