"""The Clebsch-Gordan coefficients of SU(3) against its Lie algebra, and the gauge of stored arrays."""

import itertools
from collections import Counter
from math import sqrt

import numpy as np
import pytest

from torch_tensor0 import tensor as t0
from torch_tensor0.tensor._symmetry import _su3

SU3 = _su3.SU3()
UNIT, THREE, THREE_BAR, EIGHT = (0, 0), (1, 0), (0, 1), (1, 1)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-12)


def lowering(a):
    return _su3._su3_irrep(a).lowering


def weights(a):
    """The Dynkin labels of each state, as the eigenvalues of [E, F]."""
    diagonals = [np.diag(matrix.T @ matrix - matrix @ matrix.T) for matrix in lowering(a)]
    return np.rint(diagonals).astype(int).T


@pytest.mark.parametrize("a", [THREE, THREE_BAR, EIGHT, (4, 2), (0, 7)], ids=str)
def test_the_generators_are_those_of_the_irrep(a):
    one, two = lowering(a)
    three = one @ two - two @ one
    assert tuple(weights(a)[0]) == a
    assert_close(one.T @ two, two @ one.T)
    for matrix in (one, two):
        assert_close(matrix @ three, three @ matrix)
    x, y = weights(a).T
    casimir = np.diag(x * x + x * y + y * y) / 3 + sum(m @ m.T + m.T @ m for m in (one, two, three)) / 2
    p, q = a
    assert_close(casimir, (p * p + p * q + q * q + 3 * p + 3 * q) / 3 * np.eye(SU3.dim(a)))


def test_fusion_adds_the_weights():
    table = {a: weights(a) for a in itertools.product(range(7), repeat=2) if sum(a) <= 8}
    for a, b in itertools.product([UNIT, THREE, (0, 2), EIGHT, (2, 1), (2, 2)], repeat=2):
        fused = [table[c] for c, count in SU3.fuse(a, b).items() for _ in range(count)]
        sums = (table[a][:, None] + table[b]).reshape(-1, 2)
        assert Counter(map(tuple, np.vstack(fused))) == Counter(map(tuple, sums))


@pytest.mark.parametrize(
    ("a", "b", "c"),
    [(EIGHT, EIGHT, EIGHT), ((2, 2), (2, 2), (2, 2)), ((6, 6), THREE, (5, 7)), ((8, 0), (0, 16), (0, 8))],
    ids=str,
)
def test_a_vertex_is_an_isometry_that_commutes_with_the_group(a, b, c):
    """The last case loses most digits if the states are found by lowering alone."""
    copies = np.moveaxis(SU3.fusion_tensor(a, b, c), -1, 0)
    columns = np.hstack(copies.reshape(len(copies), -1, SU3.dim(c)))
    assert_close(columns.T @ columns, np.eye(columns.shape[1]))
    for vertex, lowerings in itertools.product(
        copies, zip(lowering(a), lowering(b), lowering(c), strict=True)
    ):
        for first, second, fused in (lowerings, [matrix.T for matrix in lowerings]):
            assert_close(np.tensordot(first, vertex, 1) + second @ vertex, vertex @ fused)


def test_the_gauge_is_that_of_stored_arrays():
    half, third = sqrt(1 / 2), sqrt(1 / 3)
    assert_close(SU3.fusion_tensor(THREE, THREE_BAR, UNIT)[:, ::-1, 0, 0], np.diag([third, -third, third]))
    assert_close(SU3.fusion_tensor(THREE, THREE, THREE_BAR)[:2, :2, 0, 0], [[0, half], [-half, 0]])
    assert weights(THREE).tolist() == [[1, 0], [-1, 1], [0, -1]]
    assert weights(EIGHT).tolist() == [[1, 1], [-1, 2], [2, -1], [0, 0], [-2, 1], [0, 0], [1, -2], [-1, -1]]
    highest = SU3.fusion_tensor(EIGHT, EIGHT, EIGHT)[:, :, 0]
    assert_close(highest[0, [3, 5]], [[sqrt(7 / 30), 0], [-sqrt(1 / 70), sqrt(2 / 7)]])
    assert_close(SU3.r_symbol(EIGHT, EIGHT, EIGHT), np.array([[2, sqrt(45)], [sqrt(45), -2]]) / 7)
    assert_close(SU3.f_symbol(THREE, THREE, THREE, EIGHT, THREE_BAR, THREE_BAR), -0.5)
    assert_close(SU3.f_symbol(*[EIGHT] * 6)[0, 0], np.array([[22, -sqrt(180)], [-sqrt(180), -5]]) / 35)


def test_the_gauge_does_not_depend_on_the_basis_that_is_found():
    basis = SU3.fusion_tensor((2, 2), (2, 2), (2, 2))[:, :, 0].reshape(-1, 3)
    for seed in range(5):
        rotation = np.linalg.qr(np.random.default_rng(seed).normal(size=(3, 3)))[0]
        assert_close(_su3._in_gauge(-basis @ rotation), basis)


def test_the_coefficients_are_held_within_the_bound_of_the_caches():
    t0.clear_caches()
    table = _su3._su3_vertex((2, 2), EIGHT, (2, 2))
    assert t0.cache_info()["su3_vertex"].currsize >= table.nbytes


def test_too_large_an_irrep_is_refused():
    with pytest.raises(ValueError, match=r"the irrep \(8, 7\) has 612 states, and only those of up to 512"):
        SU3.r_symbol((7, 7), THREE, (8, 7))
