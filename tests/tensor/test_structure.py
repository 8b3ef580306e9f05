"""Recoupling identities, spaces, and leg operations against the dense form."""

import itertools
import random

import numpy as np
import pytest
import torch
from support.tensors import every_dtype, every_family, exchange_signs, random_map

from torch_tensor0 import tensor as t0
from torch_tensor0.tensor._symmetry._su2 import channels, clebsch_gordan, f_symbol, r_symbol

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


@every_dtype
@every_family
def test_leg_operations_are_those_of_the_dense_form(device, scalars, family, ranges, parity):
    generator = random.Random(str(scalars))
    for _ in range(8):
        tensor = random_map(generator, family, ranges, scalars, device)
        legs, split, dense = (
            generator.sample(range(tensor.numind), tensor.numind),
            generator.randint(0, 4),
            tensor.to_dense(),
        )
        old, new = [*tensor.codomainind, *tensor.domainind[::-1]], [*legs[:split], *legs[split:][::-1]]
        signs = exchange_signs(tensor.space.visible_legs, old, new, parity).to(device)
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


def test_a_new_bond_dimension_needs_no_new_recoupling():
    t0.clear_caches()
    for bond in range(1, 6):
        leg = t0.space(t0.SU2Irrep, {0: bond, 1: 2, 2: bond + 1})
        t0.ones(t0.hom([leg, leg], [leg, leg])).permute(((1, 2), (0, 3)))
    caches = t0.cache_info()
    assert (caches["recouplings"].misses, caches["moving_legs"].misses) == (1, 5)
    assert all(cache.currsize <= cache.maxsize for cache in caches.values())


def test_charges_and_degeneracies_that_would_overflow_are_refused():
    for charge in (2**62, -(2**62), 10**30):
        with pytest.raises(ValueError, match=r"2\^62"):
            t0.space(t0.U1Irrep, {charge: 1})
    far, wide = t0.space(t0.U1Irrep, {2**62 - 1: 1}), t0.Vect(2**40)
    assert t0.storage_dim(t0.hom([far, far.dual()], [])) == 1
    with pytest.raises(ValueError, match=r"2\^62"):
        t0.storage_dim(t0.hom([far, far], []))
    with pytest.raises(ValueError, match=r"2\^63"):
        t0.fuse(t0.hom([wide, wide], []).codomain)
    with pytest.raises(ValueError, match=r"2\^48"):
        t0.storage_dim(t0.hom([wide, wide], [wide]))


def test_a_fusion_of_very_many_spins_is_refused():
    spins = t0.space(t0.SU2Irrep, dict.fromkeys(range(1001), 1))
    with pytest.raises(ValueError, match="over 1048576 fusion trees"):
        t0.fuse(t0.hom([spins, spins], []).codomain)
