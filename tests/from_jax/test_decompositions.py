"""Spectra, general eigendecompositions, null spaces and polar forms on JAX."""

import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.stats

from torch_tensor0.jax import tensor as t0


def plain(matrix):
    return t0.from_dense(t0.hom(*map(t0.Vect, matrix.shape)), matrix)


def normal(*shape, dtype="float64"):
    parts = np.random.default_rng(shape).normal(size=(2, *shape))
    return (parts[0] + 1j * parts[1] if "complex" in dtype else parts[0]).astype(dtype)


def test_a_function_of_a_map_has_its_derivative_at_equal_eigenvalues(place, x64):
    def exponential(matrix):
        d, v = t0.eig_full(plain(matrix))
        return (v @ d.exp() @ v.inverse()).to_dense().real

    a, weights = np.ones((4, 4)) / 4, normal(4, 4)
    gradient = jax.jit(jax.vmap(jax.grad(lambda x: (exponential(x) * weights).sum())))
    found = gradient(np.stack([a, np.eye(4) + np.eye(4, k=1)]))
    np.testing.assert_allclose(found[0], scipy.linalg.expm_frechet(a.T, weights)[1], atol=1e-10)
    assert np.isnan(found[1]).all()


def test_a_fixed_bond_of_eigenpairs_compiles(place):
    a = normal(4, 4, dtype="complex64")
    d, v = jax.jit(lambda x: t0.eig_trunc(x, trunc=t0.truncspace(t0.Vect(2))))(plain(a))
    expected = sorted(scipy.linalg.eigvals(a), key=abs, reverse=True)
    np.testing.assert_allclose(d.storage.data, expected[:2], atol=1e-4)
    np.testing.assert_allclose(t0.eig_vals(plain(a)).storage.data, expected, atol=1e-4)
    np.testing.assert_allclose(
        a @ np.asarray(v.to_dense()), np.asarray(v.to_dense()) * expected[:2], atol=1e-4
    )


def test_polar_forms_null_spaces_and_spectra_have_their_derivatives_at_equal_values(place, x64):
    def ours(matrix):
        a = plain(matrix)
        null, (u, s, vh) = t0.left_null(a), t0.svd_compact(a)
        maps = *t0.left_polar(a), null @ null.adjoint(), u @ (s**1.5 + t0.log(s)) @ vh
        return *[each.to_dense() for each in maps], t0.entropy(s)

    def dense(matrix):
        null, (u, s, vh) = scipy.linalg.null_space(matrix.conj().T), np.linalg.svd(matrix, False)
        maps = *scipy.linalg.polar(matrix), null @ null.conj().T, u * (s**1.5 + np.log(s)) @ vh
        return *maps, scipy.stats.entropy(s**2)

    direction = normal(4, 3, dtype="complex128")
    a = np.linalg.qr(direction[::-1])[0] * [2, 2, 1]
    values, slopes = jax.jit(lambda x: jax.jvp(ours, (x,), (direction,)))(a)
    ahead, behind = dense(a + 1e-6 * direction), dense(a - 1e-6 * direction)
    for index, expected in enumerate(dense(a)):
        np.testing.assert_allclose(values[index], expected, atol=1e-12)
        np.testing.assert_allclose(slopes[index], (ahead[index] - behind[index]) / 2e-6, atol=1e-7)


def test_a_tolerance_finds_the_whole_null_space_outside_jit(place):
    a = plain(np.ones((2, 3), "float32"))
    null = t0.right_null(a, rtol=1e-5)
    np.testing.assert_allclose((null.adjoint() @ null).to_dense(), np.eye(3) - 1 / 3, atol=1e-5)
    with pytest.raises(ValueError, match="right_null: with atol or rtol"):
        jax.jit(lambda x: t0.right_null(x, rtol=1e-5))(a)
