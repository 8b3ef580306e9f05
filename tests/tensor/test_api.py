"""Constructors, access, arithmetic, tests of maps, and errors."""

import math

import numpy as np
import pytest
import torch
from support.tensors import assert_same, matrix_of, normal

from torch_tensor0 import tensor as t0

V, U = t0.space(t0.SU2Irrep, {0: 1, 1: 2}), t0.space(t0.U1Irrep, {0: 2, 1: 1, -1: 3})
SPACE = t0.hom([V, V], [V, V.dual()])


def test_constructors(device):
    options, both = {"dtype": np.complex64, "device": device}, t0.hom([V, V], []).codomain
    torch.testing.assert_close(
        matrix_of(t0.identity(both, **options)), torch.eye(25, dtype=torch.complex64, device=device)
    )
    for fuser in (
        t0.isomorphism(t0.fuse(both), both, **options),
        t0.unitary([V, V], t0.fuse(both), **options),
    ):
        assert t0.is_unitary(fuser)
    for tall in (t0.isometry([V, V], V, **options), t0.random_isometry(0, both, V, **options)):
        assert (t0.is_isometric(tall, atol=1e-5), t0.is_isometric(tall, side="right", atol=1e-5)) == (
            True,
            False,
        )
        assert (tall.dtype, tall.device.type) == (torch.complex64, device)
    a = t0.random_normal(np.int64(7), SPACE, **options)
    assert t0.equal(a.to("cpu"), t0.random_normal(torch.Generator().manual_seed(7), SPACE, dtype="complex64"))
    assert not t0.equal(a, t0.random_normal(8, SPACE, **options))
    assert t0.random_normal(torch.Generator(device), SPACE).device.type == device
    assert t0.equal(t0.from_blocks(SPACE, a.blocks()[::-1]), a)
    oblong = t0.diagm(
        [U], [t0.space(t0.U1Irrep, {0: 3, -1: 2})], {0: [1, 2], -1: np.array([3.0, 4.0])}, device=device
    )
    assert [block.tolist() for _, block in oblong.blocks()] == [
        [[1, 0, 0], [0, 2, 0]],
        [[3, 0], [0, 4], [0, 0]],
    ]
    assert (oblong.diag()[-1].tolist(), oblong.is_diagonal(), a.is_diagonal()) == ([3, 4], True, False)
    assert t0.equal(a.similar(oblong.space, "f64"), oblong.zero_like())


def test_subblocks_are_views_of_the_dense_form(device):
    a = normal(t0.hom([U, U.dual()], [U]), device=device)
    torch.testing.assert_close(a[-1, 1, 0], a.to_dense()[3:6, 3:6, 0:2])
    torch.testing.assert_close(a[[0, -1, 1]], a.to_dense()[0:2, 2:3, 3:6])
    assert [pair for pair, _ in a.subblocks()] == list(a.fusiontrees)
    for pair in a.fusiontrees:
        a.subblock(*pair).zero_()
    assert a.norm() == 0
    assert (a.shape, a.ndim, a.axes, a.input_axes, a.dim) == (
        (6, 6, 6),
        3,
        (0, 1, 2),
        (2,),
        len(a.storage.data),
    )
    for absent in (lambda: a[1, 1, 1], lambda: a.block(5), lambda: t0.svd_vals(a).block(5)):
        with pytest.raises(KeyError, match="no "):
            absent()


def test_arithmetic_is_that_of_the_dense_form(device):
    a, b = normal(t0.hom(V, V), torch.complex128, device), normal(t0.hom(V, V), device=device)
    d = t0.SectorVector(V, torch.tensor([2, -1j, 0], dtype=torch.complex128, device=device)).to_diagonal()
    x, y, z = (
        a.to_dense(),
        b.to_dense(),
        torch.tensor([2, -1j, -1j, 0, 0], dtype=torch.complex128, device=device).diag(),
    )
    for found, expected in (
        (np.float32(2) * a - b / 4 + -d, 2 * x - y / 4 - z),
        (t0.add(a, b, 1j, torch.tensor(3.0)), 1j * x + 3 * y),
        (t0.real(a) + t0.imag(a) + t0.imag(b), x.real + x.imag),
        (t0.complex(b), y.cdouble()),
        (a.normalized(), x / x.norm()),
        (d @ d.adjoint() + d * 2, z @ z.mH + 2 * z),
        (d.pseudoinverse(), z.pinverse()),
        (d.permute(((1,), (0,))), z.T),
    ):
        torch.testing.assert_close(found.to_dense(), expected)
    assert isinstance(d @ d - d, t0.DiagonalTensorMap)
    torch.testing.assert_close(t0.dot(d, a), torch.vdot(z.flatten(), x.flatten()))
    torch.testing.assert_close(
        torch.stack([d.norm(), d.norm(1), d.norm(math.inf)]).tolist(), [6**0.5, 4.0, 2.0]
    )
    assert (d.trace(), d.diag().get(3), d.diag().structure[1]) == (2 - 2j, None, slice(1, 3))


def test_tests_of_maps(device):
    a = normal(t0.hom(V, V), torch.complex128, device)
    even = a + a.adjoint()
    square = even @ even
    answers = [
        (t0.is_hermitian(even), t0.is_hermitian(a, atol=1e-3)),
        (t0.is_positive_definite(square, atol=1e-12), t0.is_positive_definite(-square, atol=1e-12)),
        (t0.is_unitary((even * 1j).exp(), atol=1e-12), t0.is_unitary(a, atol=0.1)),
        (t0.allclose(a * 1.001, a, rtol=0.01, atol=0), t0.allclose(a, a.flip(0), rtol=9, atol=9)),
        (t0.equal(a.copy(), a), t0.equal(even.real().complex(), even.real())),
    ]
    assert [(yes.shape, yes.item(), no.item()) for yes, no in answers] == [((), True, False)] * 5


def test_a_map_without_blocks_passes_through_everything(device):
    odd = t0.space(t0.U1Irrep, {7: 2})
    a = t0.ones(t0.hom(U, odd), device=device)
    u, s, vh, error = t0.svd_trunc(a, trunc=t0.truncrank(3))
    for same in (
        u @ s @ vh,
        t0.qr_compact(a)[0] @ t0.qr_compact(a)[1],
        a.pseudoinverse().adjoint(),
        a.transpose().transpose(),
        t0.from_dense(a.space, a.to_dense()),
    ):
        assert_same(same, a)
    assert (
        error,
        a.norm(math.inf),
        t0.rank(a),
        (a @ a.adjoint()).norm(),
        t0.ncon([a, a], [[1, 2], [1, 2]], conjugate=[1, 0]).scalar(),
    ) == (0,) * 5
    assert all(t0.is_unitary(factor) for factor in t0.svd_full(a)[::2])


def test_reprs_say_what_a_thing_is():
    assert repr(t0.ones(t0.hom([t0.Vect(2)], [t0.Vect(3).dual()]))) == (
        "TensorMap(hom((Vect(2),), (Vect(3, dual=True),)), <6 values of torch.float32 on cpu>)"
    )
    assert eval(repr(SPACE), vars(t0)) == SPACE
    assert repr(t0.truncrank(3) & t0.notrunc()).startswith("(truncrank(howmany=3")


ONES, SQUARE, WIDE = (
    t0.ones(SPACE),
    t0.ones(t0.hom(U, U)),
    t0.space(t0.U1Irrep, dict.fromkeys(range(-20, 21), 1)),
)
BAD_CALLS = [
    (lambda: t0.space(t0.Z2Irrep, {0: 1, 2: 1}), "twice"),
    (lambda: t0.space(t0.SU2Irrep, {-1: 1}), "^space: twice the spin"),
    (lambda: t0.direct_sum(V, U), "^direct_sum: .* different symmetries"),
    (lambda: t0.is_epimorphic(V, U), "^is_epimorphic: .* different symmetries"),
    (lambda: t0.fuse(3), "^fuse takes a space"),
    (lambda: t0.ones(V), "^ones takes a space of maps"),
    (lambda: ONES.twist(4), "^twist: each leg in indices"),
    (lambda: ONES.hasblock((0, 0)), "^hasblock: a sector of SU2Irrep"),
    (lambda: t0.cond(torch.ones(2)), "^cond takes a TensorMap"),
    (lambda: t0.hom([V], [t0.Vect(2)]), "leg 1 is"),
    (lambda: t0.hom([], []), "Pass sector_type"),
    (lambda: t0.zeros(t0.hom([t0.Vect(2**30)] * 2, [])), r"limit is 2\^48"),
    (lambda: t0.zeros(t0.hom([WIDE] * 5, [])).transpose(), "fusion trees"),
    (lambda: t0.zeros(SPACE, torch.int32), "not torch.int32"),
    (lambda: t0.TensorMap(SPACE, [1.0]), "packs into"),
    (lambda: t0.from_dense(SPACE, torch.ones(SPACE.dims)), "not symmetric"),
    (lambda: t0.from_blocks(SQUARE.space, {0: torch.eye(2)}), "Give each of"),
    (lambda: t0.diagm(U, U, {0: [1], 1: [1], -1: [1]}), r"must be \(2,\)"),
    (lambda: t0.isometry(V, [V, V]), "does not fit"),
    (lambda: ONES.complex().to("float32"), "imaginary part"),
    (lambda: ONES.permute(((0, 1), (2,))), "^permute: p must name each of the 4 legs once"),
    (lambda: ONES.transpose(((1, 0), (2, 3))), "crosses legs"),
    (lambda: ONES.removeunit(0), "only a unit space"),
    (lambda: ONES + ONES.flip(2), "leg 0 of the first domain is .* but that of the second is .*dual"),
    (
        lambda: ONES @ ONES,
        "leg 1 of the left map's domain is .*dual.* but that of the right map's codomain is",
    ),
    (lambda: ONES * ONES, "use @"),
    (lambda: ONES[0, 0, 0, 0], "fusiontrees"),
    (lambda: ONES.norm(0), "above 0"),
    (ONES.exp, "leg 1 of the codomain"),
    (ONES.scalar, "has 4 legs"),
    (ONES.repartition(1).inverse, "not isomorphic"),
    (lambda: t0.norm(torch.ones(2)), "takes a TensorMap"),
    (
        lambda: t0.ncon([ONES, ONES], [[1, -1, -2, -3], [1, -4, -5, -6]]),
        "leg 0 of tensor 0 is Vect.* and leg 0 of tensor 1 is Vect",
    ),
    (lambda: t0.ncon([SQUARE], [[1, -1]]), "label 1 occurs 1"),
    (lambda: t0.ncon([SQUARE], [[-1]]), "has 2 legs"),
    (lambda: t0.ncon([], []), "between 1 and"),
    (lambda: t0.ncon([SQUARE, SQUARE], [[1, 2], [2, 1]], order=[1]), "order must name each"),
    (lambda: t0.ncon([SQUARE] * 3, [[1, 2], [2, 3], [3, 1]], order="best"), "strategy of opt_einsum"),
    (lambda: t0.contract((SQUARE, "a,b"), output="a;c"), "output must name each"),
    (lambda: t0.contract((SQUARE, "a,b"), output="a,b"), "like 'a,b;c'"),
    (lambda: t0.tensor_product(ONES, SQUARE), "symmetry"),
    (lambda: t0.tensortrace(SQUARE, axes=([0], [0]), output=([], [])), "no leg twice"),
    (lambda: t0.svd_trunc(ONES, trunc=3), "^svd_trunc: .* such as truncrank"),
    (lambda: t0.svd_trunc(ONES * math.nan, trunc=t0.truncrank(1)), "NaN"),
    (lambda: t0.left_orth(ONES, alg="qr", trunc=t0.notrunc()), "alg must be"),
    (lambda: t0.trunctol(atol=-1), "atol must be"),
    (lambda: t0.truncspace(V.dual()), "not dual"),
    (lambda: t0.grad(t0.tr, holomorphic=True)(SQUARE), "real function"),
]


@pytest.mark.parametrize(("call", "message"), BAD_CALLS, ids=[case[1] for case in BAD_CALLS])
def test_bad_calls_say_what_is_wrong(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
