"""Truncation to a fixed bond under jit, vmap and scan, against dense linear algebra."""

import jax
import jax.numpy as jnp
import numpy as np

from torch_tensor0.jax import tensor as t0

SPACE = t0.hom(t0.Vect(5), t0.Vect(5))
BOND = t0.Vect(3)


def truncations(matrix):
    a = t0.TensorMap(SPACE, matrix.reshape(-1))
    u, s, vh, error = t0.svd_trunc(a, trunc=t0.truncspace(t0.Vect(4), by=lambda x: 1 / x))
    d, v = t0.eigh_trunc(a + a.adjoint(), trunc=t0.truncspace(BOND))
    return (u @ s @ vh * error + v @ d @ v.adjoint()).to_dense()


def dense_truncations(matrix):
    u, s, vh = np.linalg.svd(matrix)
    d, v = np.linalg.eigh(matrix + matrix.T)
    d[abs(d).argsort()[:2]] = 0
    return u[:, 1:] * s[1:] @ vh[1:] * s[0] + v * d @ v.T


def test_a_fixed_bond_runs_under_jit_and_vmap_with_its_derivative(place, x64):
    matrices, directions = np.random.default_rng(0).normal(size=(2, 4, 5, 5))
    matrices[0] = np.diag([-3, -3, 5, 1, 2])  # Both equal values stay, with their coupling.
    found, tangents = jax.jit(jax.vmap(lambda x, dx: jax.jvp(truncations, (x,), (dx,))))(matrices, directions)
    expected, ahead, behind = (
        np.array([dense_truncations(x) for x in matrices + step * directions]) for step in (0, 1e-6, -1e-6)
    )
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-11)
    np.testing.assert_allclose(tangents, (ahead - behind) / 2e-6, rtol=0, atol=1e-6)


def test_a_scan_carries_the_factors_and_has_a_gradient(place, x64):
    matrices, direction = np.random.default_rng(1).normal(size=(2, 3, 5, 5))
    rule = t0.truncspace(BOND)

    def step(carry, matrix):
        (d, v), a = carry, t0.TensorMap(SPACE, matrix.reshape(-1))
        return t0.eigh_trunc(v @ d @ v.adjoint() + a + a.adjoint(), trunc=rule), None

    def loss(matrices):
        start = t0.eigh_trunc(t0.zeros(SPACE, "float64"), trunc=rule)
        return jax.lax.scan(step, start, matrices)[0][0].norm()

    def dense_loss(matrices):
        kept = 0
        for matrix in matrices:
            d, v = np.linalg.eigh(kept + matrix + matrix.T)
            d[abs(d).argsort()[:2]] = 0
            kept = v * d @ v.T
        return np.linalg.norm(kept)

    value, gradient = jax.jit(jax.value_and_grad(loss))(matrices)
    slope = (dense_loss(matrices + 1e-6 * direction) - dense_loss(matrices - 1e-6 * direction)) / 2e-6
    np.testing.assert_allclose(value, dense_loss(matrices), rtol=1e-12)
    np.testing.assert_allclose(jnp.vdot(gradient, direction), slope, rtol=1e-6)
