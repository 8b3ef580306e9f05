"""The Krylov solvers against dense linear algebra."""

import math

import pytest
import torch

from torch_tensor0 import tensor as t0

DTYPES = [torch.float32, torch.float64, torch.complex64, torch.complex128]
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
both_kinds = pytest.mark.parametrize("hermitian", [True, False], ids=["hermitian", "general"])
KEYS = {
    "SR": lambda z: z.real,
    "LR": lambda z: -z.real,
    "LM": lambda z: -z.abs(),
    "SI": lambda z: z.imag,
    "LI": lambda z: -z.imag,
}


@pytest.fixture(autouse=True)
def _one_thread():
    torch.set_num_threads(1)


def random_problem(size, hermitian, dtype=torch.float64, device="cpu"):
    matrix = torch.randn(size, size, dtype=dtype) / size**0.5
    matrix = (matrix + matrix.mH) / 2 if hermitian else matrix
    return matrix.to(device), torch.randn(size, dtype=dtype).to(device)


def with_spectrum(values):
    turn = torch.linalg.qr(torch.randn(len(values), len(values), dtype=torch.float64))[0]
    return turn * torch.as_tensor(values, dtype=torch.float64) @ turn.T


def default_tol(dtype):
    return torch.finfo(dtype).eps ** (2 / 3)


def exact(array):
    return array.cpu().to(torch.complex128)


def relative_error(found, expected):
    return float((exact(found) - exact(expected)).norm() / exact(expected).norm())


class Counted:
    def __init__(self, matrix):
        self.matrix, self.calls = matrix, 0

    def __call__(self, x):
        self.calls += 1
        return self.matrix @ x


@every_dtype
@pytest.mark.parametrize(
    ("hermitian", "which"), [(True, "SR"), (True, "LR"), (True, "LM"), *((False, which) for which in KEYS)]
)
def test_eigenpairs_are_those_of_the_dense_matrix(device, dtype, hermitian, which):
    matrix, start = random_problem(70, hermitian, dtype, device)
    function = Counted(matrix)
    values, vectors, info = t0.eigsolve(function, start, 3, which, hermitian=hermitian, krylovdim=24)
    expected = KEYS[which](torch.linalg.eigvals(exact(matrix))).sort().values[:3]
    tol = default_tol(dtype)
    assert (KEYS[which](exact(values)) - expected).abs().max() < 10 * tol
    assert values.is_complex() != hermitian
    assert values.device == vectors[0].device == start.device
    for value, vector in zip(exact(values), map(exact, vectors), strict=True):
        assert (exact(matrix) @ vector - value * vector).norm() < 3 * tol
        assert abs(vector.norm() - 1) < tol
    assert info.converged
    assert info.cycles > 1
    takes_two_parts = which in ("SI", "LI") and not dtype.is_complex
    assert function.calls == (2 * info.applications - 1 if takes_two_parts else info.applications)


@every_dtype
@both_kinds
def test_long_vectors_are_solved_to_the_tolerance(device, dtype, hermitian):
    levels = torch.cat([torch.tensor([-1.0, -1.0]), torch.linspace(0.5, 1, 20_000)]).to(device, dtype)
    x = torch.randn(len(levels), dtype=dtype).to(device)
    options, tol = {"hermitian": hermitian, "krylovdim": 7}, 3 * default_tol(dtype)
    values, vectors, _ = t0.eigsolve(levels.mul, x, 2, **options)
    assert relative_error(values, levels[:2]) < tol
    assert all(vector[2:].norm() < tol for vector in vectors)
    assert relative_error(t0.linsolve(levels.mul, x, **options)[0], x / levels) < tol
    assert relative_error(t0.exponentiate(levels.mul, 3, x, **options)[0], (3 * levels).exp() * x) < tol


def test_the_steps_of_a_cycle_do_not_wait_for_the_gpu(cuda):
    levels = torch.linspace(0, 1, 100, device=cuda)
    modes = ["error"] * 7 + ["default"]

    def function(x):
        torch.cuda.set_sync_debug_mode(modes.pop(0))
        return levels * x

    try:
        t0.eigsolve(function, levels, hermitian=True, krylovdim=8, maxiter=1, tol=0, must_converge=False)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert modes == []


def test_one_cycle_of_eight_steps_gives_the_best_ritz_pair(device):
    matrix, start = random_problem(50, True, device=device)
    function = Counted(matrix)
    options = {"hermitian": True, "krylovdim": 8, "maxiter": 1, "tol": 0}
    values, (vector,), info = t0.eigsolve(function, start, must_converge=False, **options)
    assert (function.calls, info.applications, info.cycles, info.converged) == (8, 8, 1, False)
    powers = torch.stack([torch.linalg.matrix_power(matrix, k) @ start for k in range(8)], 1)
    basis = torch.linalg.qr(powers)[0]
    assert abs(values[0] - torch.linalg.eigvalsh(basis.T @ matrix @ basis)[0]) < 1e-12
    assert abs(vector @ matrix @ vector - values[0]) < 1e-14
    with pytest.raises(t0.ConvergenceError, match="must_converge=False"):
        t0.eigsolve(function, start, **options)


@both_kinds
@pytest.mark.parametrize(
    "spectrum",
    [[0, 0, 0, 1, 1, *range(2, 60)], [1] * 40, [0] * 40, [-1] * 2 + [1] * 40, [1, 2, 3, 4, 5]],
    ids=["multiplets", "identity", "zero", "two-values", "whole-space"],
)
def test_a_degenerate_value_is_found_as_often_as_it_occurs(hermitian, spectrum):
    matrix = with_spectrum(spectrum)
    values, vectors, _ = t0.eigsolve(matrix.mv, torch.randn(len(matrix)).double(), 5, hermitian=hermitian)
    assert (values - torch.tensor(spectrum[:5])).abs().max() < 1e-8
    columns = exact(torch.stack(vectors, 1))
    assert (exact(matrix) @ columns - columns * values).norm() < 1e-8
    assert torch.linalg.svdvals(columns)[-1] > 1 - 1e-8


@both_kinds
@pytest.mark.parametrize("support", [[7], [7, 20, 30], [0]])
def test_a_start_in_an_invariant_subspace_is_left(device, hermitian, support):
    levels = torch.arange(50.0, dtype=torch.float64, device=device) - 7
    start = torch.zeros_like(levels)
    start[support] = 1
    assert abs(t0.eigsolve(lambda x: levels * x, start, hermitian=hermitian)[0] + 7) < 1e-9


def test_a_matrix_far_from_normal_keeps_true_residuals():
    size = 80
    matrix = torch.diag(torch.linspace(0, 1, size).double() ** 4) + 0.05 * torch.ones(size - 1).diag(1)
    values, vectors, _ = t0.eigsolve(matrix.mv, torch.randn(size).double(), 4, "LR", krylovdim=12)
    assert (values - matrix.diag().flip(0)[:4]).abs().max() < 1e-9
    assert all(
        (exact(matrix) @ v - value * v).norm() < 1e-10 for value, v in zip(values, vectors, strict=True)
    )


@every_dtype
@both_kinds
@pytest.mark.parametrize("has_guess", [False, True])
def test_a_solution_is_that_of_the_dense_matrix(device, dtype, hermitian, has_guess):
    matrix, b = random_problem(80, hermitian, dtype, device)
    signs = torch.arange(80, device=device) % 2 * 2 - 1 if hermitian else torch.ones(80, device=device)
    function = Counted(matrix + 1.6 * signs.diag())
    x, info = t0.linsolve(function, b, b.flip(0) if has_guess else None, hermitian=hermitian, krylovdim=10)
    assert relative_error(x, torch.linalg.solve(exact(function.matrix), exact(b))) < 5 * default_tol(dtype)
    assert (x.dtype, info.converged, info.applications) == (dtype, True, function.calls)
    assert info.residual == pytest.approx(relative_error(function(x), b), rel=0.1)


@both_kinds
def test_a_system_without_a_solution_is_refused(hermitian):
    levels = torch.arange(20.0, dtype=torch.float64)
    with pytest.raises(t0.ConvergenceError, match="linsolve did not converge"):
        t0.linsolve(lambda x: levels * x, torch.ones_like(levels), hermitian=hermitian)
    x, info = t0.linsolve(
        lambda x: levels * x, torch.ones_like(levels), hermitian=hermitian, must_converge=False
    )
    assert not info.converged
    assert info.residual == pytest.approx(relative_error(levels * x, torch.ones(20)))


@every_dtype
@both_kinds
@pytest.mark.parametrize("t", [0, -9.0, -25j, 2 + 3j])
def test_an_exponential_is_that_of_the_dense_matrix(device, dtype, hermitian, t):
    matrix, x = random_problem(60, hermitian, dtype, device)
    y, info = t0.exponentiate(matrix.mv, t, x, hermitian=hermitian, krylovdim=12)
    assert relative_error(y, torch.linalg.matrix_exp(t * exact(matrix)) @ exact(x)) < 3 * default_tol(dtype)
    assert y.is_complex() == (dtype.is_complex or isinstance(t, complex))
    assert info.converged
    assert info.cycles > 1 or abs(t) < 20


@both_kinds
@pytest.mark.parametrize(("offset", "t"), [(0, -1.0), (500, -1.0), (-500, -1.0), (1e4, 0.3j)])
def test_a_stiff_exponential_keeps_its_relative_error(hermitian, offset, t):
    levels = torch.linspace(0, 1000, 300, dtype=torch.float64) + offset
    y, _ = t0.exponentiate(lambda x: levels * x, t, torch.ones_like(levels), hermitian=hermitian)
    size = math.exp((t * offset).real)
    assert relative_error(y / size, (t * levels).exp() / size) < 1e-10


def test_an_operator_whose_terms_cancel_is_taken_as_hermitian():
    x, noise = torch.randn(6, dtype=torch.float64), torch.randn(6, 6, dtype=torch.float64)
    found, _ = t0.exponentiate(lambda v: 1e-16 * noise @ v, 0.5, x, hermitian=True)
    torch.testing.assert_close(found, x, rtol=0, atol=1e-14)
    with pytest.raises(ValueError, match="hermitian=True"):
        t0.exponentiate(lambda v: 1e-16 * noise @ v, 1e15, x, hermitian=True)


def test_an_exponential_that_cannot_be_given_is_refused():
    matrix, x = random_problem(60, True)
    with pytest.raises(t0.ConvergenceError, match="exponentiate did not converge in 2 cycles"):
        t0.exponentiate(matrix.mv, 100j, x, krylovdim=8, maxiter=2)
    assert not t0.exponentiate(matrix.mv, 100j, x, krylovdim=8, maxiter=2, must_converge=False)[1].converged
    with pytest.raises(OverflowError, match="overflows"):
        t0.exponentiate(lambda x: 1000 * x, 1.0, x)
    with pytest.raises(ValueError, match="t must be finite"):
        t0.exponentiate(matrix.mv, math.nan, x)


@both_kinds
def test_maps_are_solved_in_their_own_inner_product(device, hermitian):
    v = t0.space(t0.SU2Irrep, {0: 3, 1: 2, 2: 2})
    a = t0.random_normal(0, t0.hom([v, v.dual()], [v, v.dual()]), dtype="float64", device=device)
    a = a + a.adjoint()
    b = t0.random_normal(2, t0.hom([v, v], [v, v]), dtype="float64", device=device)
    x0 = t0.random_normal(1, t0.hom([v], [v, v]), dtype="float64", device=device)

    def function(x):  # The bend mixes blocks, so this is Hermitian only with their weights.
        return (a @ x.permute(((0, 1), (2,)))).permute(((0,), (1, 2))) + x @ (b + b.adjoint())

    units = torch.eye(x0.dim, dtype=torch.float64, device=device)
    matrix = torch.stack([function(t0.TensorMap(x0.space, unit)).storage.data for unit in units], 1).cpu()
    packed = x0.storage.data.cpu()
    assert not torch.allclose(matrix, matrix.T)

    values, (vector,), _ = t0.eigsolve(function, x0, hermitian=hermitian)
    assert abs(values[0].cpu() - torch.linalg.eigvals(matrix).real.min()) < 1e-9
    assert abs(vector.norm() - 1) < 1e-12
    assert (function(vector) - values[0] * vector).norm() < 1e-8
    x, _ = t0.linsolve(lambda x: function(x) + 40 * x, x0, hermitian=hermitian)
    assert relative_error(x.storage.data, torch.linalg.solve(matrix + 40 * units.cpu(), packed)) < 1e-9
    y, _ = t0.exponentiate(function, 0.5j, x0, hermitian=hermitian)
    assert relative_error(y.storage.data, torch.linalg.matrix_exp(0.5j * matrix) @ exact(packed)) < 1e-9


SOLVERS = {
    "eigsolve": lambda function, x, **options: t0.eigsolve(function, x, **options)[1][0],
    "linsolve": lambda function, x, **options: t0.linsolve(function, x, **options)[0],
    "exponentiate": lambda function, x, **options: t0.exponentiate(function, 0.5, x, **options)[0],
}
every_solver = pytest.mark.parametrize("solve", SOLVERS.values(), ids=SOLVERS)


@every_solver
@both_kinds
@pytest.mark.parametrize("shape", [(), (1,), (3, 4, 5)])
def test_any_shape_is_solved_by_a_function_that_writes_to_its_argument(solve, hermitian, shape):
    levels = torch.rand(shape, dtype=torch.float64) + 1
    x = torch.randn(shape[::-1], dtype=torch.float64).permute(tuple(reversed(range(len(shape)))))
    before = x.clone()
    found = solve(lambda x: x.mul_(levels), x, hermitian=hermitian)
    assert found.shape == shape
    assert torch.equal(found, solve(lambda x: x * levels, x, hermitian=hermitian))
    assert torch.equal(x, before)


@every_solver
def test_a_complex_operator_widens_a_real_vector(solve):
    levels = torch.randn(20, dtype=torch.complex128) + 4
    x = torch.randn(20)
    assert relative_error(solve(levels.mul, x).abs(), solve(levels.mul, exact(x)).abs()) < 1e-6
    x = x.double() * 1e200
    assert (
        relative_error(solve(levels.mul, x).abs().log1p(), solve(levels.mul, exact(x)).abs().log1p()) < 1e-9
    )


@both_kinds
@pytest.mark.parametrize("size", [0, 5])
def test_a_zero_vector_gives_zero_or_is_refused(hermitian, size):
    zero = torch.zeros(size)
    assert torch.equal(t0.linsolve(lambda x: 2 * x, zero, zero + 1, hermitian=hermitian)[0], zero)
    assert torch.equal(t0.exponentiate(lambda x: 2 * x, 1.0, zero, hermitian=hermitian)[0], zero)
    with pytest.raises(ValueError, match="x0 is zero" if size else "dimension of x0, 0"):
        t0.eigsolve(lambda x: 2 * x, zero, hermitian=hermitian)


@every_solver
@both_kinds
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_nan_and_infinity_are_refused(device, solve, hermitian, bad):
    levels = torch.arange(1.0, 41.0, device=device)
    spoilt = torch.where(levels == 3, bad, levels)
    for function, x in [(spoilt.mul, levels), (levels.mul, spoilt)]:
        with pytest.raises(ValueError, match="NaN or infinity"):
            solve(function, x, hermitian=hermitian, must_converge=False)


@every_solver
def test_a_false_claim_to_be_hermitian_is_noticed(solve):
    matrix, x = random_problem(40, False)
    with pytest.raises((ValueError, t0.ConvergenceError), match="Hermitian"):
        solve(matrix.mv, x, hermitian=True, maxiter=3)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"function": torch.eye(9)}, TypeError, "function must be callable"),
        ({"function": lambda x: x[1:]}, ValueError, r"result of function has shape \(8,\)"),
        ({"function": lambda x: None}, TypeError, "must be a torch array, as x0 is, got NoneType"),
        ({"function": lambda x: x.half()}, TypeError, "fewer digits"),
        ({"function": lambda x: 1e-30 * x}, ValueError, "underflows"),
        ({"x0": [1.0]}, TypeError, "x0 must be a TensorMap"),
        ({"x0": torch.ones(9, device="meta")}, NotImplementedError, "meta device"),
        ({"howmany": 10}, ValueError, "howmany must be between 1 and the dimension of x0, 9"),
        ({"which": "SM"}, ValueError, "which must be one of"),
        ({"which": "LI", "hermitian": True}, ValueError, "for a Hermitian operator"),
        ({"tol": -1}, ValueError, "tol must be"),
        ({"krylovdim": 3}, ValueError, "krylovdim must be at least 5"),
        ({"maxiter": 0}, ValueError, "maxiter must be between 1"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        t0.eigsolve(**{"function": lambda x: x, "x0": torch.ones(9)} | changes)


@every_solver
def test_vmap_is_refused(solve):
    with pytest.raises(NotImplementedError, match="vmap"):
        torch.vmap(lambda scale: solve(lambda x: scale * x, torch.ones(4)))(torch.ones(2))


@every_solver
def test_autocast_and_compilation_change_nothing(device, solve, fresh_compiler):
    levels = torch.linspace(1, 2, 40, device=device)
    expected = solve(levels.mul, levels, hermitian=True)
    with torch.autocast(device, torch.bfloat16):
        assert relative_error(solve(levels.mul, levels, hermitian=True), expected) < 1e-5
    compiled = torch.compile(lambda x: solve(levels.mul, x + 0, hermitian=True), backend="eager")
    assert relative_error(compiled(levels), expected) < 1e-5
