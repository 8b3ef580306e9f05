"""Recoupling identities, spaces, and leg operations against the dense form."""

import itertools
import random

import numpy as np
import pytest
import torch

from torch_tensor0 import tensor as t0
from torch_tensor0.tensor._su2 import channels, clebsch_gordan, f_symbol, r_symbol

SPINS = range(4)


def test_the_pentagon_identity():
    for a, b, c, d in itertools.product(SPINS, repeat=4):
        for f, last in itertools.product(channels(a, b), channels(c, d)):
            for g, k in itertools.product(channels(f, c), channels(b, last)):
                for e in channels(g, d):
                    three = sum(
                        f_symbol(a, b, c, g, f, h)
                        * f_symbol(a, h, d, e, g, k)
                        * f_symbol(b, c, d, k, h, last)
                        for h in channels(b, c)
                    )
                    assert abs(f_symbol(f, c, d, e, g, last) * f_symbol(a, b, last, e, f, k) - three) < 1e-13


def test_the_hexagon_identity():
    for a, b, c in itertools.product(SPINS, repeat=3):
        for e, g in itertools.product(channels(c, a), channels(c, b)):
            for d in channels(e, b):
                around = sum(
                    f_symbol(c, a, b, d, e, f) * r_symbol(c, f, d) * f_symbol(a, b, c, d, f, g)
                    for f in channels(a, b)
                )
                assert (
                    abs(r_symbol(c, a, e) * f_symbol(a, c, b, d, e, g) * r_symbol(c, b, g) - around) < 1e-13
                )


def test_clebsch_gordan_coefficients_are_orthonormal_at_large_spin():
    np.testing.assert_allclose(clebsch_gordan(1, 1, 0)[..., 0], np.array([[0, 1], [-1, 0]]) / 2**0.5)
    matrix = clebsch_gordan(40, 31, 25).reshape(-1, 26)
    np.testing.assert_allclose(matrix.T @ matrix, np.eye(26), atol=1e-14)


def test_the_algebra_of_spaces():
    v, w = t0.Vect[t0.U1Irrep]({-1: 3, 0: 1, np.int64(2): 2, 5: 0}), t0.space(t0.U1Irrep, {0: 4, 1: 1})
    assert v.dual().sectors == (((0,), 1), ((1,), 3), ((-2,), 2))
    assert (dict(v.flip().sectors), v.flip().is_dual) == (dict(v.sectors), True)
    assert [t0.dim(rule(v, w)) for rule in (t0.direct_sum, t0.infimum, t0.supremum)] == [11, 1, 10]
    assert (
        t0.is_isomorphic(v, v.flip()),
        t0.is_monomorphic(v, w),
        t0.is_epimorphic(t0.supremum(v, w), w),
    ) == (True, False, True)
    half = t0.space(t0.SU2Irrep, {1: 1})
    three = t0.hom([half] * 3, []).codomain
    assert (t0.fuse(three).sectors, t0.dim(three), t0.reduced_dim(t0.fuse(three))) == (
        (((1,), 2), ((3,), 1)),
        8,
        3,
    )
    assert eval(repr(v.dual()), vars(t0)) == v.dual()
    assert t0.dim(t0.Vect(3)) == 3


# Each family with the ranges of its labels, and which of them is the parity.
FAMILIES = [
    (t0.Trivial, [], None),
    (t0.ZNIrrep(5), [range(5)], None),
    (t0.U1Irrep @ t0.U1Irrep @ t0.FermionParity, [range(-1, 2), range(2), range(2)], 2),
    (t0.SU2Irrep, [range(4)], None),
    (t0.SU2Irrep @ t0.SU2Irrep, [range(2), range(2)], None),
    (t0.FermionParityU1SU2Irrep, [range(2), range(-1, 2), range(3)], 0),
]


def random_map(generator, family, ranges, dtype, device):
    def leg():
        labels = {tuple(map(generator.choice, ranges)) for _ in range(2)} | {(0,) * len(ranges)}
        return t0.space(
            family, {label: generator.randint(1, 2) for label in labels}, dual=generator.random() < 0.5
        )

    legs, split = [leg() for _ in range(generator.randint(0, 4))], generator.randint(0, 4)
    space = t0.hom(legs[:split], legs[split:], sector_type=family)
    return t0.TensorMap(space, torch.randn(t0.storage_dim(space), dtype=dtype).to(device))


def exchange_signs(tensor, out, into, parity):
    def odd(leg):
        space = tensor.space[leg]
        flags = [
            label[parity]
            for label, count in space.sectors
            for _ in range(count * space.sector_spec.quantum_dim(label))
        ]
        return torch.tensor(flags).reshape([-1 if axis == leg else 1 for axis in range(tensor.numind)])

    old, new = [*tensor.codomainind, *tensor.domainind[::-1]], [*out, *into[::-1]]
    crossed = [
        (a, b)
        for a, b in itertools.combinations(old, 2)
        if parity is not None and new.index(a) > new.index(b)
    ]
    return 1 - 2 * (sum((odd(a) * odd(b) for a, b in crossed), torch.tensor(0)) % 2)


@pytest.mark.parametrize(
    "scalars", [torch.float32, torch.float64, torch.complex64, torch.complex128], ids=str
)
@pytest.mark.parametrize(("family", "ranges", "parity"), FAMILIES, ids=[str(case[0]) for case in FAMILIES])
def test_leg_operations_are_those_of_the_dense_form(device, scalars, family, ranges, parity):
    generator = random.Random(str(scalars))
    for _ in range(8):
        tensor = random_map(generator, family, ranges, scalars, device)
        legs, split, dense = (
            generator.sample(range(tensor.numind), tensor.numind),
            generator.randint(0, 4),
            tensor.to_dense(),
        )
        signs = exchange_signs(tensor, legs[:split], legs[split:], parity).to(device)
        torch.testing.assert_close(
            tensor.permute((legs[:split], legs[split:])).to_dense(), (dense * signs).permute(legs)
        )
        torch.testing.assert_close(
            tensor.adjoint().to_dense(), dense.conj().permute((*tensor.domainind, *tensor.codomainind))
        )
        torch.testing.assert_close(tensor.norm(), torch.linalg.vector_norm(dense))
        position = generator.randint(0, tensor.numind)
        torch.testing.assert_close(tensor.insertleftunit(position).to_dense(), dense.unsqueeze(position))
        for same in (
            t0.from_dense(tensor.space, dense),
            tensor.flip(legs[:2]).flip(legs[:2], inv=True),
            tensor.insertrightunit(position).removeunit(position),
        ):
            assert same.space == tensor.space
            torch.testing.assert_close(same.storage.data, tensor.storage.data)


V = t0.space(t0.SU2Irrep, {0: 1, 1: 2})
SPACE = t0.hom([V, V], [V, V.dual()])


def test_gradients_pass_through_leg_operations_and_a_norm_of_zero(device):
    data = torch.randn(t0.storage_dim(SPACE), dtype=torch.complex128, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda x: t0.TensorMap(SPACE, x).permute(((1, 2), (0, 3))).adjoint().storage.data,
        data,
        fast_mode=True,
    )
    assert (torch.func.grad(lambda x: t0.TensorMap(SPACE, x).norm())(0 * data.real) == 0).all()


ONES = t0.ones(SPACE)
BAD_CALLS = [
    (lambda: t0.space(t0.Z2Irrep, {0: 1, 2: 1}), "twice"),
    (lambda: t0.space(t0.SU2Irrep, {-1: 1}), "twice the spin"),
    (lambda: t0.hom([V], [t0.Vect(2)]), "leg 1 is"),
    (lambda: t0.hom([], []), "Pass sector_type"),
    (lambda: t0.TensorMap(SPACE, [1.0]), "packs into"),
    (lambda: t0.from_dense(SPACE, torch.ones(SPACE.dims)), "not symmetric"),
    (lambda: ONES.permute(((0, 1), (2,))), "each of the 4 legs once"),
    (lambda: ONES.transpose(((1, 0), (2, 3))), "crosses legs"),
    (lambda: ONES.removeunit(0), "only a unit space"),
    (lambda: ONES.inner(ONES.flip(2)), "leg 0 of the first domain is .* but that of the second is .*dual"),
    (ONES.tr, "is not the domain"),
]


@pytest.mark.parametrize(("call", "message"), BAD_CALLS, ids=[case[1] for case in BAD_CALLS])
def test_bad_calls_say_what_is_wrong(call, message):
    with pytest.raises(ValueError, match=message):
        call()
