"""Factorisations, truncation and functions of maps, against dense linear algebra and finite differences."""

import random

import pytest
import scipy.linalg
import torch
from support.tensors import assert_same, every_dtype, every_family, matrix_of, normal, random_map

from torch_tensor0 import tensor as t0

V, W = t0.space(t0.SU2Irrep, {0: 2, 1: 1, 2: 1}), t0.space(t0.SU2Irrep, {0: 1, 1: 3, 5: 1})
SQUARE, OBLONG = t0.hom([V, W], [V, W]), t0.hom([V], [W])
THREE = t0.hom(t0.Vect(3), t0.Vect(3))


@every_dtype
@every_family
def test_factors_have_their_shapes_and_give_the_map_back(device, scalars, family, ranges, parity):
    generator, tolerance = random.Random(str(scalars)), 500 * torch.finfo(scalars).eps
    for _ in range(3):
        a = random_map(generator, family, ranges, scalars, device)
        (q, r), (lower, p), (u, s, vh), (uf, sf, vf) = (
            t0.qr_compact(a),
            t0.lq_compact(a),
            t0.svd_compact(a),
            t0.svd_full(a),
        )
        for product in (q @ r, lower @ p, u @ s @ vh, uf @ sf @ vf):
            assert_same(product, a, rtol=0, atol=tolerance * 10)
        assert all(t0.is_isometric(m, atol=tolerance) for m in (q, p.adjoint(), u, vh.adjoint()))
        assert all(t0.is_unitary(m, atol=tolerance) for m in (uf, vf))
        assert sf.is_diagonal()
        assert s.dtype == scalars.to_real()
        assert all((d.real >= 0).all() and (d == d.real).all() for d in r.diag().values())
        torch.testing.assert_close(t0.svd_vals(a).storage.data, s.storage.data, rtol=0, atol=tolerance)
        h = a.adjoint() @ a / (a.norm() ** 2 + 1)
        d, v = t0.eigh_full(h)
        assert_same(v @ d @ v.adjoint(), h, rtol=0, atol=tolerance)


def test_functions_of_maps_are_those_of_the_dense_matrix(device):
    a, b = normal(SQUARE, torch.complex128, device), normal(OBLONG, device=device)
    tall, dense = normal(t0.hom([V, W], [W]), device=device), matrix_of(a)
    for found, expected in (
        (t0.inverse(a), torch.linalg.inv(dense)),
        (t0.pseudoinverse(b), torch.linalg.pinv(matrix_of(b), rtol=1e-12)),
        (t0.left_solve(a, tall), torch.linalg.solve(dense, matrix_of(tall).cdouble())),
        (
            t0.right_solve(tall.adjoint(), a),
            torch.linalg.solve(dense, matrix_of(tall).T.cdouble(), left=False),
        ),
        (t0.sqrt(a), torch.tensor(scipy.linalg.sqrtm(dense.cpu().numpy()), device=device)),
        *(
            (t0.exp(a * x), torch.tensor(scipy.linalg.expm(x * dense.cpu().numpy()), device=device))
            for x in (1e-4, 4e-3, 0.03, 1)
        ),
    ):
        torch.testing.assert_close(matrix_of(found), expected, rtol=1e-11, atol=1e-12)
    torch.testing.assert_close(t0.cond(a), torch.linalg.cond(dense))
    assert t0.rank(tall @ tall.adjoint()) == torch.linalg.matrix_rank(matrix_of(tall)) < len(dense)


def with_spectrum(values, dtype, device, is_hermitian):
    u, v = (
        t0.random_isometry(seed, THREE.codomain, THREE.domain, dtype=dtype, device=device) for seed in (1, 2)
    )
    diagonal = t0.DiagonalTensorMap(THREE[0], torch.tensor(values, dtype=dtype.to_real(), device=device))
    return u @ diagonal @ (u if is_hermitian else v).adjoint()


@every_dtype
@pytest.mark.parametrize("values", [(1, 0, 0), (0, 0, 0), (4, 4, 1e-6), (1e-12, 2e-12, 3e-12)], ids=str)
def test_the_root_of_a_positive_map_is_positive_and_squares_to_it(device, scalars, values):
    a, eps = with_spectrum(values, scalars, device, True), torch.finfo(scalars).eps
    assert_same(a.sqrt() @ a.sqrt(), a, rtol=0, atol=200 * eps * max(values))
    assert_same(
        a.sqrt(),
        with_spectrum([x**0.5 for x in values], scalars, device, True),
        rtol=0,
        atol=4 * (eps * max(values)) ** 0.5,
    )


def test_roots_that_need_care(device):
    def root(rows, dtype):
        return matrix_of(
            t0.from_dense(
                t0.hom(t0.Vect(2), t0.Vect(2)), torch.tensor(rows, dtype=dtype, device=device)
            ).sqrt()
        ).cpu()

    torch.testing.assert_close(root([[4, 1], [0, 4]], torch.float32), torch.tensor([[2, 0.25], [0, 2]]))
    torch.testing.assert_close(root([[-4, 0], [0, 1]], torch.complex64), torch.tensor([[2j, 0], [0, 1]]))
    assert root([[-4, 0], [0, 1]], torch.float64).isnan().all()
    assert root([[0, 1], [0, 0]], torch.float64).isnan().all()


def truncated(a, rank=2):
    u, s, vh, error = t0.svd_trunc(a, trunc=t0.truncrank(rank))
    return u @ s @ vh * (1 + error**2)


def spectral(a, function, trunc=None):
    d, v = t0.eigh_trunc(a, trunc=trunc)
    return v @ function(d) @ v.adjoint()


def product(factors):
    return factors[0] @ product(factors[1:]) if len(factors) > 1 else factors[0]


def polar(a):
    u, _, vh = t0.svd_compact(a)
    return u @ vh


# Each is free of the phases of singular vectors and eigenvectors.
SMOOTH = {
    "Q": (OBLONG, lambda a: t0.qr_compact(a)[0]),
    "R": (OBLONG, lambda a: t0.qr_compact(a)[1]),
    "L": (OBLONG, lambda a: t0.lq_compact(a)[0]),
    "polar": (OBLONG, polar),
    "svd_vals": (OBLONG, t0.svd_vals),
    "svd_full": (OBLONG, lambda a: product(t0.svd_full(a))),
    "svd_trunc": (t0.hom([V, V], [V]), lambda a: truncated(a, 4)),
    "pseudoinverse": (OBLONG, t0.pseudoinverse),
    "eigh": (t0.hom(W, W), lambda a: spectral(a, t0.exp)),
    "eigh_trunc": (THREE, lambda a: spectral(a, t0.inverse, t0.truncrank(2))),
    "inverse": (t0.hom(W, W), t0.inverse),
    "exp": (t0.hom(W, W), t0.exp),
    "sqrt": (THREE, lambda a: (a + 4 * t0.identity(a.domain, device=a.device)).sqrt()),
}


@pytest.mark.parametrize("scalars", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("name", SMOOTH)
def test_first_and_second_derivatives_match_differences(device, scalars, name):
    space, function = SMOOTH[name]
    data = normal(space, scalars, device).storage.data.requires_grad_()

    def packed(x):
        return function(t0.TensorMap(space, x)).storage.data

    assert torch.autograd.gradcheck(packed, data, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(packed, data, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("name", ["Q", "polar", "eigh", "inverse"])
def test_forward_over_forward_is_the_hessian(name):
    space, function = SMOOTH[name]

    def loss(x):
        return function(t0.TensorMap(space, x)).storage.data.sin().sum()

    data = normal(space).storage.data
    torch.testing.assert_close(
        torch.func.jacfwd(torch.func.jacfwd(loss))(data), torch.func.jacrev(torch.func.jacrev(loss))(data)
    )


def root_times_root(a):
    u, s, vh = t0.svd_compact(a)
    return (u @ s.sqrt()) @ (s.sqrt() @ vh)


DEGENERATE = [
    ((1, 0, 0), False, lambda a: product(t0.svd_compact(a))),
    ((1, 0, 0), False, lambda a: truncated(a, 1)),
    ((1, 0, 0), False, lambda a: product(t0.qr_compact(a))),
    ((1, 0, 0), True, lambda a: spectral(a, t0.exp)),
    ((1, 0, 0), True, lambda a: spectral(a, t0.adjoint, t0.truncrank(1))),
    ((0, 0, 0), False, lambda a: product(t0.svd_compact(a))),
    ((0, 0, 0), False, lambda a: product(t0.lq_compact(a))),
    ((1, 1, 0.5), False, truncated),
    ((1, 1, 0.5), False, polar),
    ((1, 1, 0.5), False, root_times_root),
    ((1, 1, 0.5), False, t0.pseudoinverse),
    ((1, 1, 0.5), False, lambda a: t0.qr_compact(a)[0]),
    ((1, 1, 0.5), True, lambda a: spectral(a, lambda d: d @ d - 2 * d.inverse())),
    ((1, 1, 0.5), True, t0.sqrt),
]


@pytest.mark.parametrize("scalars", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize(("values", "is_hermitian", "function"), DEGENERATE)
def test_gradients_are_right_where_values_coincide(device, scalars, values, is_hermitian, function):
    data = with_spectrum(values, scalars, device, is_hermitian).storage.data.requires_grad_()
    assert torch.autograd.gradcheck(
        lambda x: function(t0.TensorMap(THREE, x)).storage.data, data, check_forward_ad=True, fast_mode=True
    )


@every_dtype
@pytest.mark.parametrize("values", [(1, 0, 0), (1, 1, 0.5), (0, 0, 0)], ids=str)
def test_gradients_stay_moderate_even_where_none_exists(device, scalars, values):
    def loss(a):
        parts = [
            *t0.svd_compact(a),
            *t0.svd_full(a),
            *t0.qr_compact(a),
            *t0.eigh_full(a),
            truncated(a, 1),
            a.sqrt(),
        ]
        return sum(part.storage.data.real.sum() + part.norm() for part in parts)

    assert t0.grad(loss)(with_spectrum(values, scalars, device, True)).norm() < 1000


@pytest.mark.parametrize(
    ("rule", "kept"),
    [
        (t0.truncrank(4), {0: [5, 1], 1: [4]}),  # The triplet's 3 no longer fits, and the scan goes on.
        (t0.truncrank(3, rev=False), {0: [1], 1: [2]}),
        (t0.truncrank(2, by=lambda x: -(x - 4).abs()), {1: [4]}),
        (t0.truncrank(0), {}),
        (t0.trunctol(atol=2.5), {0: [5], 1: [4], 2: [3]}),
        (t0.trunctol(rtol=0.25, keep_below=True), {0: [1], 1: [2]}),
        (t0.truncerror(atol=2.9), {0: [5], 1: [4, 2], 2: [3]}),
        (t0.truncspace(t0.space(t0.SU2Irrep, {1: 1, 2: 9, 4: 1})), {1: [4], 2: [3]}),
        (t0.truncrank(4) & t0.trunctol(atol=2), {0: [5], 1: [4]}),
        (t0.truncrank(1) | t0.trunctol(atol=1, keep_below=True), {0: [5, 1]}),
        (t0.notrunc(), {0: [5, 1], 1: [4, 2], 2: [3]}),
    ],
    ids=lambda value: "",
)
def test_truncation_keeps_what_its_rule_says(device, rule, kept):
    leg = t0.space(t0.SU2Irrep, {0: 2, 1: 2, 2: 1})
    a = t0.diagm(leg, leg, {0: [1, 5], 1: [4, 2], 2: [3]}, device=device).astype("float64")
    u, s, vh, error = t0.svd_trunc(a, trunc=rule)
    assert {label[0]: pytest.approx(values.tolist()) for label, values in s.diag().pairs()} == kept
    torch.testing.assert_close(error, (a - u @ s @ vh).norm())
    for orth in (t0.left_orth, t0.right_orth):
        assert_same(product(orth(a, trunc=rule)), u @ s @ vh)
    assert_same(spectral(-a, t0.real, rule), -(u @ s @ vh))
