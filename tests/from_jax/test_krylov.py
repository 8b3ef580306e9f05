"""The Krylov solvers on JAX's arrays, against dense linear algebra."""

import jax
import numpy as np
import pytest

from torch_tensor0.jax import tensor as t0

pytestmark = pytest.mark.usefixtures("place", "x64")
SIZE = 24


def random_problem(hermitian, dtype, batch=()):
    generator = np.random.default_rng(1)

    def normal(*shape):
        real, imaginary = generator.standard_normal((2, *shape))
        return (real + 1j * imaginary if "complex" in dtype else real).astype(dtype)

    matrix = normal(*batch, SIZE, SIZE) / SIZE**0.5
    matrix = (matrix + matrix.mT.conj()) / 2 if hermitian else matrix
    return jax.device_put((matrix, normal(SIZE)))


def eigenpair(matrix, x, hermitian, **options):
    values, vectors, _ = t0.eigsolve(lambda x: matrix @ x, x, 1, "LR", hermitian=hermitian, **options)
    return values.real.sum() + abs(vectors[0]) ** 2


def dense_eigenpair(matrix, x, hermitian):
    values, vectors = np.linalg.eig(matrix)
    order = np.argsort(-values.real)
    return values[order[0]].real + abs(vectors[:, order[0]]) ** 2


def solution(matrix, b, hermitian, **options):
    return t0.linsolve(lambda x: matrix @ x + 3 * x, b, hermitian=hermitian, **options)[0]


def dense_solution(matrix, b, hermitian):
    return np.linalg.solve(matrix + 3 * np.eye(SIZE), b)


def evolved(matrix, x, hermitian, **options):
    return t0.exponentiate(lambda x: matrix @ x, 1 - 4j, x, hermitian=hermitian, **options)[0]


def dense_evolved(matrix, x, hermitian):
    values, vectors = np.linalg.eig(np.asarray(matrix, complex))
    return vectors @ (np.exp((1 - 4j) * values) * np.linalg.solve(vectors, x))


DENSE = {eigenpair: dense_eigenpair, solution: dense_solution, evolved: dense_evolved}


def cases(*listed):
    """Each case is compiled, so there are few. The algorithms are torch's, whose tests have the rest."""
    return pytest.mark.parametrize(("solve", "hermitian", "dtype"), listed)


def assert_close(found, expected, tol):
    assert np.linalg.norm(found - expected) <= tol * np.linalg.norm(expected)


@cases((eigenpair, False, "float32"), (evolved, True, "complex64"))
def test_32_bits_stay_32_bits_under_jit(solve, hermitian, dtype):
    matrix, x = random_problem(hermitian, dtype)
    with jax.enable_x64(hermitian):
        found = np.asarray(jax.jit(lambda matrix: solve(matrix, x, hermitian, krylovdim=12))(matrix))
    assert found.real.dtype == np.float32
    assert_close(found, DENSE[solve](matrix, x, hermitian), 2e-4)


@cases((eigenpair, True, "float64"), (solution, False, "complex128"), (evolved, False, "complex128"))
def test_a_batch_and_a_plain_call_give_the_dense_result(solve, hermitian, dtype):
    matrices, x = random_problem(hermitian, dtype, (2,))
    matrices = matrices * np.array([1, 0.1])[:, None, None]
    found = jax.jit(jax.vmap(lambda matrix: solve(matrix, x, hermitian, krylovdim=12)))(matrices)
    for matrix, member in zip(np.asarray(matrices), np.asarray(found), strict=True):
        assert_close(member, DENSE[solve](matrix, x, hermitian), 1e-9)
    if hermitian:
        assert_close(solve(matrices[0], x, hermitian, krylovdim=12), found[0], 1e-9)


@cases((eigenpair, False, "complex128"), (solution, True, "complex128"), (evolved, False, "complex128"))
def test_a_gradient_is_that_of_the_dense_result(solve, hermitian, dtype):
    (matrix, turn), x = random_problem(hermitian, dtype, (2,))

    def loss(solve, step):
        return (solve(matrix + step * turn, x + step * x[::-1], hermitian) * x).real.sum()

    slope = (loss(DENSE[solve], 1e-6) - loss(DENSE[solve], -1e-6)) / 2e-6
    assert_close(jax.jit(jax.grad(jax.jit(lambda step: loss(solve, step))))(0.0), slope, 1e-6)


def test_a_ground_energy_of_maps_has_the_derivatives_of_perturbation_theory():
    v = t0.space(t0.SU2Irrep, {1: SIZE})
    (matrix, turn), x = random_problem(True, "float64", (2,))
    values, vectors = np.linalg.eigh(matrix)
    couplings = vectors.T @ np.asarray(turn) @ vectors[:, 0]
    x0 = t0.TensorMap(t0.hom([v], [t0.space(t0.SU2Irrep, {1: 1})]), x)

    def energy(step):
        operator = t0.TensorMap(t0.hom([v], [v]), (matrix + step * turn).ravel())
        return t0.eigsolve(lambda x: operator @ x, x0, hermitian=True)[0][0]

    slope, curvature = jax.jit(lambda step: jax.jvp(jax.grad(energy), (step,), (1.0,)))(0.0)
    assert_close(slope, couplings[0], 1e-9)
    assert_close(curvature, 2 * (couplings[1:] ** 2 / (values[0] - values[1:])).sum(), 1e-8)


def test_failing_to_converge_is_an_error_under_jit():
    matrix, x = random_problem(True, "float64")
    with pytest.raises(Exception, match="did not converge"):  # JAX chooses the type.
        jax.jit(lambda matrix: solution(matrix, x, True, krylovdim=6, maxiter=1))(matrix).block_until_ready()
