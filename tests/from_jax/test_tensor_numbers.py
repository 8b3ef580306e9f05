"""The range and precision of maps on JAX, and their derivatives at equal values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

from torch_tensor0.jax import tensor as t0

V = t0.Vect(3)
THREE = t0.hom(V, V)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_exp_has_full_precision_at_every_norm(place, x64, dtype):
    base = np.diag([1, -1, 0.5]) + np.arange(9).reshape(3, 3) / 1000
    matrices = np.stack([base * norm for norm in (0, 0.049, 0.5, 5, 7.5, 10.5, 21, 42)]).astype(dtype)
    found = jax.vmap(lambda x: t0.TensorMap(THREE, x.ravel()).exp().to_dense())(matrices)
    for ours, matrix in zip(np.asarray(found), matrices, strict=True):
        expected = scipy.linalg.expm(matrix.astype(complex))
        assert abs(ours - expected).max() < 200 * np.finfo(dtype).eps * abs(expected).max()


def test_values_and_gradients_scale_with_the_map(place):
    data = (np.random.default_rng(0).normal(size=(9, 2)) @ [1, 1j] + 4 * np.eye(3).ravel()).astype(
        "complex64"
    )

    def unitless(x, scale):
        a = t0.TensorMap(THREE, x * scale)
        (u, s, vh), (q, r), (d, _) = t0.svd_compact(a), t0.qr_compact(a), t0.eigh_full(a)
        maps = (a.normalize(), a / a.tr(), u @ (s.inverse() * scale) @ vh, q, r / scale, d / scale)
        numbers = jnp.stack([a.norm() / scale, a.norm(9) / scale, t0.cond(a)])
        values = jnp.concatenate([numbers, *[t.storage.data for t in maps]])
        return jnp.sin(values.real).sum(), values

    both = jax.jit(jax.grad(unitless, has_aux=True))
    for scale in (2.0**-80, 2.0**80):
        for found, expected in zip(both(data, scale), both(data, 1.0), strict=True):
            np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4, equal_nan=False)


def with_spectrum(values):
    u, v = (t0.random_isometry(key, V, V, dtype=complex) for key in (1, 2))
    return u @ t0.DiagonalTensorMap(V, values) @ v


def product(u, s, vh):
    return u @ s @ vh


def through_a_scan(a):
    u, s, vh = t0.svd_compact(a)
    return u @ jax.lax.scan(lambda s, _: (-s, None), s, length=2)[0] @ vh


def through_storage(a):
    u, s, vh = t0.svd_compact(a)
    return u @ t0.DiagonalTensorMap(V, jax.jit(lambda x: x)(s.diag().astype(complex).storage)) @ vh


@pytest.mark.parametrize(
    "function",
    [
        lambda a: product(*jax.jit(t0.svd_compact)(a)),
        lambda a: jax.jit(product)(*t0.svd_compact(a)),
        lambda a: product(*jax.jit(t0.svd_full)(a)),
        through_a_scan,
        through_storage,
    ],
    ids=["out of jit", "into jit", "svd_full", "scan", "storage"],
)
def test_no_boundary_changes_a_derivative_at_equal_values(place, x64, function):
    a, direction = with_spectrum([1, 1, 0.5]), t0.random_normal(3, THREE, dtype=complex)
    assert t0.allclose(jax.vjp(function, a)[1](direction)[0], direction, rtol=0, atol=1e-12)


def test_a_factor_from_outside_a_loop_can_be_its_carry(place, x64):
    a = with_spectrum([2, 1, 0.5])
    last = jax.lax.fori_loop(0, 2, lambda _, s: t0.svd_compact(a * s.norm())[1], t0.svd_compact(a)[1])
    np.testing.assert_allclose(last.storage.data, np.array([2, 1, 0.5]) * 5.25)


def test_a_second_derivative_is_refused_at_ties_and_right_elsewhere(place, x64):
    direction = t0.random_normal(3, THREE, dtype=complex)

    def loss(x, a):
        return product(*t0.svd_compact(a + direction * x)).norm() ** 2

    tied, apart = with_spectrum([1, 1, 0.5]), with_spectrum([2, 1, 0.5])
    with pytest.raises(ValueError, match="second derivative"):
        jax.hessian(loss)(0.0, tied)
    compiled = jax.jit(jax.grad(jax.grad(jax.jit(loss))))
    assert jnp.isnan(compiled(0.0, tied))
    assert compiled(0.0, apart) == pytest.approx(2 * float(direction.norm()) ** 2)


def test_only_the_isometry_of_an_oblong_block_with_a_zero_value_has_no_derivative(place):
    a = t0.diagm(t0.Vect(4), V, {(): [2.0, 1.0, 0.0]})
    of_values = jax.jit(t0.grad(lambda x: t0.svd_compact(x)[1].norm() ** 2))(a)
    assert t0.allclose(of_values, 2 * a, rtol=0, atol=1e-6)
    assert jnp.isnan(jax.jit(t0.grad(lambda x: product(*t0.svd_compact(x)).norm()))(a).norm())
