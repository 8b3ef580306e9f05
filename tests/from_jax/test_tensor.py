"""Symmetric tensors on JAX, against the reference cases and against jax.numpy on their dense forms."""

import inspect
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from support.tensor_cases import CASES, check_case
from support.tensors import exchange_signs, is_odd

from torch_tensor0 import tensor as torch_tensor
from torch_tensor0.jax import tensor as t0
from tutorials.dmrg import Chain

LEGS = {
    "trivial": (t0.Vect(2), None),
    "U1": (t0.space(t0.U1Irrep, {0: 1, 1: 2}), None),
    "SU2": (t0.space(t0.SU2Irrep, {0: 1, 1: 1}), None),
    "fermionic": (t0.space(t0.FermionParity, {0: 1, 1: 2}), 0),
}
CROSSING = ((1, 2), (0, 3))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_reference_case(place, x64, case):
    def to_numpy(array):
        assert array.devices() == {place}
        return np.asarray(array)

    check_case(t0, case, jnp.asarray, to_numpy)


def test_every_name_is_here_and_makes_jax_maps():
    assert set(torch_tensor.__all__) - set(t0.__all__) == {"TensorMapParameter"}
    constructors = [
        getattr(t0, name)
        for name in t0.__all__
        if inspect.isclass(getattr(getattr(t0, name), "__self__", None))
    ]
    assert {constructor.__self__ for constructor in constructors} == {t0.TensorMap}


def on_packed(a, b, factor):
    def squared(t):
        return jnp.real(t0.inner(t @ t, t @ t))

    (q, r), (u, s, vh), (d, v) = t0.qr_compact(a), t0.svd_compact(a), t0.eigh_full(a + a.adjoint())
    regular = a + 8 * t0.identity(a.codomain, dtype=a.dtype)
    return {
        "jvp": jax.jvp(lambda t: t.permute(CROSSING), (a,), (b,)),
        "vmap": jax.vmap(lambda x: t0.permute(a * x, CROSSING))(jnp.stack([factor, 1])),
        "transpose and adjoint": (a.transpose(), a.adjoint()),
        "gradient": t0.grad(squared)(a),
        "trace": jax.vjp(lambda x: t0.tr(a * x + b), factor)[1](factor),
        "twist and flip": (a.twist(1), a.flip(0).flip(0), a.flip((1, 2)).flip((1, 2), inv=True)),
        "scale": jax.grad(lambda x: jnp.real(t0.inner(b, t0.scale(a, x))))(factor),
        "qr": (q @ r, q @ q.adjoint()),
        "svd": (u @ s @ vh, s.norm(np.inf), u @ vh),
        "eigh": v @ d @ d @ v.adjoint(),
        "solve": t0.left_solve(regular, b),
    }


def on_dense(a, b, factor, signs, odd, half_spin):
    size = a.shape[0] ** 2
    x, y = a.reshape(size, size), b.reshape(size, size)
    (u, s, vh), even = jnp.linalg.svd(x), x + x.T.conj()
    return {
        "jvp": [(t * signs).transpose(1, 2, 0, 3) for t in (a, b)],
        "vmap": jnp.stack([(a * signs * t).transpose(1, 2, 0, 3) for t in (factor, 1)]),
        "transpose and adjoint": (a.T, x.T.conj()),
        "gradient": jax.grad(lambda t: jnp.real(jnp.vdot(t @ t, t @ t)))(x).conj(),
        "trace": jax.vjp(lambda t: jnp.trace(x * t + y), factor)[1](factor),
        "twist and flip": (a * odd[:, None, None], a * (odd * half_spin)[:, None, None, None], a),
        "scale": jax.grad(lambda t: jnp.real(jnp.vdot(y, x * t)))(factor),
        "qr": (x, jnp.eye(size, dtype=x.dtype)),
        "svd": (x, s[0], u @ vh),
        "eigh": even @ even,
        "solve": jnp.linalg.solve(x + 8 * jnp.eye(size, dtype=x.dtype), y),
    }


@pytest.mark.parametrize(
    ("dtype", "is_wide"),
    [
        ("float32", False),
        ("complex64", False),
        ("float32", True),
        ("complex64", True),
        ("float64", True),
        ("complex128", True),
    ],
)
@pytest.mark.parametrize("family", LEGS)
def test_jitted_operations_are_those_of_the_dense_form(place, family, dtype, is_wide):
    leg, parity = LEGS[family]
    space, generator = t0.hom([leg, leg], [leg, leg]), np.random.default_rng(0)
    signs = exchange_signs(space.visible_legs, [0, 1, 3, 2], [1, 2, 3, 0], parity).numpy().astype(dtype)
    odd = (1 - 2 * is_odd([leg], 0, parity).numpy()).astype(dtype)
    half_spin = np.array([1, -1, -1] if family == "SU2" else 1, dtype)
    values = generator.normal(size=(2, t0.storage_dim(space), 2)) @ (
        [1, 1j] if "complex" in dtype else [1, 0]
    )
    factor = np.array(0.5 - 2j if "complex" in dtype else 0.5, dtype)

    @jax.jit
    def both(a, b, factor):
        found = jax.tree.map(
            lambda x: x.to_dense() if isinstance(x, t0.TensorMap) else x,
            on_packed(a, b, factor),
            is_leaf=lambda x: isinstance(x, t0.TensorMap),
        )
        return found, on_dense(a.to_dense(), b.to_dense(), factor, signs, odd, half_spin)

    with jax.enable_x64(is_wide):
        found, expected = both(*(t0.TensorMap(space, row.astype(dtype)) for row in values), factor)
    for name in expected:
        for ours, theirs in zip(jax.tree.leaves(found[name]), jax.tree.leaves(expected[name]), strict=True):
            ours, theirs = np.ravel(np.asarray(ours)), np.ravel(np.asarray(theirs))
            allowed = 300 * np.finfo(dtype).eps * abs(theirs).max()
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=allowed, err_msg=name, strict=True)


def test_a_network_is_one_call_and_transforms_like_its_steps(place, x64):
    leg = LEGS["SU2"][0]
    a, b = (t0.random_normal(key, t0.hom([leg, leg], [leg]), dtype=complex) for key in (0, 1))

    def ours(x):
        return (
            t0.ncon(
                [t0.TensorMap(a.space, x), b, b], [[1, -1, 2], [2, -2, 3], [1, -3, 3]], conjugate=[0, 0, 1]
            )
            .permute(((0, 1), (2,)))
            .to_dense()
        )

    def plain(x):
        return jnp.einsum(
            "aib,bjc,akc->ijk", t0.TensorMap(a.space, x).to_dense(), b.to_dense(), b.to_dense().conj()
        )

    def transforms(f, x):
        return (
            jax.vmap(f)(jnp.stack([x, x**2])),
            jax.linear_transpose(f, x)(f(x)),
            jax.grad(lambda x: abs(f(x)).sum())(x),
        )

    found, expected = (
        jax.tree.leaves(jax.jit(transforms, static_argnums=0)(f, a.storage.data)) for f in (ours, plain)
    )
    for pair in zip(found, expected, strict=True):
        np.testing.assert_allclose(*pair, atol=1e-12)
    assert str(jax.make_jaxpr(ours)(a.storage.data)).count("tensor0_network") == 1


def test_a_network_whose_products_xla_takes_is_the_dense_one(place):
    leg = LEGS["SU2"][0]
    a, b = (t0.random_normal(key, t0.hom([leg, leg], [leg])) for key in (0, 1))
    with jax.default_matmul_precision("F32_F32_F32"):
        found = t0.ncon([a, b], [[1, -1, 2], [2, -2, 1]]).to_dense()
    np.testing.assert_allclose(found, jnp.einsum("aib,bja->ij", a.to_dense(), b.to_dense()), atol=1e-5)


def test_each_derivative_of_a_network_is_a_network(place, x64):
    leg = t0.space(t0.U1Irrep, {0: 2, 1: 1, -1: 2})
    a = t0.random_normal(0, t0.hom([leg, leg], [leg]), dtype=float)

    def ours(x):
        maps = [t0.TensorMap(a.space, x)] * 4
        return t0.ncon(maps, [[1, 2, 3], [3, 4, 5], [1, 2, 6], [6, 4, 5]], conjugate=[0, 0, 1, 1]).scalar()

    def plain(x):
        return jnp.einsum("abc,cde,abf,fde", *[t0.TensorMap(a.space, x).to_dense()] * 4)

    x = a.storage.data
    np.testing.assert_allclose(*(jax.jit(jax.hessian(f))(x) for f in (ours, plain)), atol=1e-10)
    assert str(jax.make_jaxpr(jax.grad(ours))(x)).count("tensor0_") == 2


def test_with_x64_off_a_wide_dtype_gives_jaxs_warning_and_32_bits(place):
    space = t0.hom(*[LEGS["SU2"][0]] * 2)
    with pytest.warns(UserWarning, match="float64"):
        assert t0.ones(space, jnp.float64).dtype == jnp.float32
    assert t0.TensorMap(space, np.ones(2, complex)).transpose().dtype == jnp.complex64
    with jax.enable_x64(True):
        assert (t0.random_normal(jax.random.key(0), space).dtype, (t0.ones(space, "f32") * 2.0).dtype) == (
            jnp.float64,
            jnp.float32,
        )


def test_derivatives_through_factorisations_hold_where_values_coincide(place, x64):
    three = t0.Vect(3)
    u, v = (t0.random_isometry(key, three, three, dtype=complex) for key in (1, jax.random.key(2)))
    a = u @ t0.DiagonalTensorMap(three, [1, 1, 0.5]) @ v

    def functions(a):
        left, s, right = t0.svd_compact(a)
        d, w = t0.eigh_full(a @ a.adjoint())
        return (
            left @ s.sqrt() @ right,
            w @ d.exp() @ w.adjoint(),
            t0.qr_compact(a),
            (a @ a.adjoint()).sqrt(),
            a.exp(),
            a.pseudoinverse(),
        )

    def truncated(a):
        left, right = t0.left_orth(a, trunc=t0.truncrank(2))
        return left @ right

    for function in (jax.jit(functions), truncated):
        check_grads(
            lambda x, f=function: jax.tree.leaves(f(t0.TensorMap(a.space, x))),
            (a.storage.data,),
            1,
            eps=1e-6,
            atol=1e-7,
            rtol=1e-7,
        )
    assert t0.grad(t0.norm)(0 * a).norm() == 0
    with pytest.raises(ValueError, match="cannot run under vmap, jit"):
        jax.jit(truncated)(a)


def test_maps_are_pytrees_that_scan_print_and_pickle(place):
    leg = LEGS["SU2"][0]
    a = t0.random_normal(jax.random.PRNGKey(0), t0.hom([leg, leg], [leg, leg]))
    last, diagonals = jax.lax.scan(lambda x, _: (x @ a, (x.diag(), t0.svd_vals(x))), a, length=2)
    assert t0.allclose(pickle.loads(pickle.dumps(last)), a @ a @ a, rtol=1e-5, atol=1e-5)
    assert (diagonals[0][1].shape, diagonals[1].block(1).shape) == ((2, 2), (2, 2))
    jax.make_jaxpr(lambda x: repr(x) and x)(a)
    with pytest.raises(TypeError, match="JAX array and the other a torch array"):
        a @ torch_tensor.ones(a.space)


def test_products_follow_the_precision_that_jax_is_set_to(place):
    a = t0.random_normal(0, t0.hom(t0.Vect(256), t0.Vect(256)))
    x = np.asarray(a.block(()), np.float64)

    for precision in ("highest", "default", "tensorfloat32", "BF16_BF16_F32"):
        with jax.default_matmul_precision(precision):
            ours, plain = (
                abs(np.asarray(y) - x @ x).mean() for y in ((a @ a).block(()), a.block(()) @ a.block(()))
            )
        assert ours == pytest.approx(plain, abs=1e-5, rel=0.1)  # Reduced precisions err by 3e-3 or more.


def test_the_dmrg_tutorial_runs_on_jax(x64):
    with jax.default_device(jax.devices("cpu")[0]):
        *_, energy = Chain(t0, jnp.asarray, "SU2", 4).sweep(8)
    assert energy == pytest.approx(-0.75 - 0.75**0.5)
