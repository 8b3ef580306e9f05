"""The rules for multiplets and for the lowest eigenvalues, and all rules on anyons and complex values."""

import pickle

import pytest
import torch
from support.tensors import assert_same

from torch_tensor0 import tensor as t0

LEG = t0.space(t0.U1Irrep, {0: 4, 1: 2, -1: 2})
# A triplet at 3 across the sectors, a pair of moduli at 2, and a doublet at -1.
LEVELS = {0: [-5.0, -2.0, 2.0, 3.0], 1: [-1.0, 3.0], -1: [-1.0, 3.0]}
whole = t0.truncmultiplets


def hermitian(leg, levels, dtype, device):
    """The rotation parts equal values by rounding."""
    q = t0.random_isometry(0, leg, leg, dtype=dtype, device=device)
    diagonals = {label: torch.tensor(values, dtype=dtype, device=device) for label, values in levels.items()}
    return q @ t0.diagm(leg, leg, diagonals) @ q.adjoint()


@pytest.mark.parametrize(
    ("rule", "kept"),
    [
        (t0.trunclowest(2), [-5, -2]),
        (t0.trunclowest(4) | t0.trunctol(atol=2.5), [-5, -2, -1, -1, 3, 3, 3]),
        (t0.trunclowest(4) & t0.truncrank(4), [-5]),
        (whole(t0.truncrank(3)), [-5]),
        (whole(t0.truncrank(3), grow=True), [-5, 3, 3, 3]),
        (whole(t0.truncrank(4)), [-5, 3, 3, 3]),
        (whole(t0.truncrank(5)), [-5, 3, 3, 3]),
        (whole(t0.truncrank(4), atol=1.1), [-5]),
        (whole(t0.truncrank(4), rtol=0.35), [-5]),
        (whole(t0.truncrank(0)), []),
        (whole(t0.trunclowest(3)), [-5, -2]),  # The sign tells -2 from 2.
        (whole(t0.truncspace(t0.space(t0.U1Irrep, {0: 2, 1: 1}))), [-5]),
        (whole(t0.truncerror(atol=2.5)), [-5, -2, 2, 3, 3, 3]),  # The bound on the error holds.
        (whole(t0.truncerror(atol=2.5) & t0.truncrank(5)), [-5, 3, 3, 3]),
        (whole(t0.truncrank(2)) | whole(t0.trunclowest(3)), [-5, -2]),
    ],
)
def test_a_rule_keeps_these_eigenvalues(device, dtype, rule, kept):
    a = hermitian(LEG, LEVELS, dtype, device)
    assert pickle.loads(pickle.dumps(rule)) == rule
    d, v = t0.eigh_trunc(a, trunc=rule)
    assert sorted(d.storage.data.tolist()) == pytest.approx(kept, abs=1e-5)
    assert_same(a @ v, v @ d, rtol=0, atol=1e-5)


def test_small_values_are_equal_to_the_rounding_of_the_largest(device):
    leg = t0.Vect(5)
    a = hermitian(leg, {(): [1.0, 1e-9, 1e-11, 1e-11, 1e-13]}, torch.float64, device)
    _, s, _, error = t0.svd_trunc(a, trunc=whole(t0.truncrank(3)))
    assert s.storage.data.tolist() == pytest.approx([1, 1e-9], rel=1e-5, abs=0)
    assert error.item() == pytest.approx(2**0.5 * 1e-11, rel=1e-3, abs=0)


def test_complex_eigenvalues_rank_by_modulus_or_by_real_part(device):
    leg = t0.Vect(4)
    rotation = torch.tensor([[1.0, -2.0], [2.0, 1.0]], dtype=torch.float64)
    matrix = torch.block_diag(rotation, torch.diag(rotation.new_tensor([3, -0.5])))
    a = t0.from_dense(t0.hom(leg, leg), matrix.to(device))
    for rule, kept in [
        (t0.truncspace(t0.Vect(3)), [1 - 2j, 3, 1 + 2j]),
        (whole(t0.truncrank(2)), [3]),
        (t0.trunclowest(t0.Vect(1)), [-0.5]),
        (whole(t0.trunclowest(2), grow=True), [1 - 2j, -0.5, 1 + 2j]),
    ]:
        values = t0.eig_trunc(a, trunc=rule)[0].storage.data.tolist()
        assert sorted(values, key=lambda value: value.imag) == pytest.approx(kept)


def test_an_anyon_costs_its_quantum_dimension(device):
    golden, leg = (1 + 5**0.5) / 2, t0.space(t0.FibonacciAnyon, {0: 2, 1: 3})
    a = hermitian(leg, {0: [4.0, 1.0], 1: [5.0, 3.0, 2.0]}, torch.float64, device)
    assert t0.rank(a).item() == pytest.approx(2 + 3 * golden, rel=1e-14)
    for rule, kept, squared_error in [
        (t0.truncrank(4), [4, 1, 5], 13 * golden),  # A second tau would need 4.24.
        (t0.truncrank(5), [4, 5, 3], 1 + 4 * golden),
        (t0.truncrank(t0.dim(leg)), [4, 1, 5, 3, 2], 0),
        (t0.truncerror(atol=2.7), [4, 5, 3, 2], 1),
        (t0.truncerror(atol=2.8), [4, 5, 3], 1 + 4 * golden),
        (t0.truncspace(t0.space(t0.FibonacciAnyon, {1: 2})), [5, 3], 17 + 4 * golden),
    ]:
        _, s, _, error = t0.svd_trunc(a, trunc=rule)
        assert s.storage.data.tolist() == pytest.approx(kept)
        assert error.item() ** 2 == pytest.approx(squared_error)


def test_rounding_does_not_push_a_dimension_over_its_limit():
    leg = t0.space(t0.IsingAnyon @ t0.IsingAnyon, {(1, 1): 5})  # Each costs the square of the root of 2.
    assert t0.dim(t0.svd_trunc(t0.identity(leg), trunc=t0.truncrank(6))[1].index_space) == pytest.approx(6)


def test_bad_rules_are_refused():
    a = t0.identity(LEG)
    for call, message in [
        (lambda: whole(3), "rule must be a rule"),
        (lambda: whole(t0.notrunc(), rtol=-1), "rtol must be"),
        (lambda: t0.trunclowest(-1), "howmany"),
        (lambda: t0.truncrank(float("nan")), "howmany"),
        (lambda: t0.trunclowest(LEG.dual()), "not dual"),
        (lambda: t0.svd_trunc(a, trunc=t0.trunclowest(LEG), alg="randomized"), "Leave alg out"),
        (lambda: t0.svd_trunc(a, trunc=whole(t0.truncrank(2)), alg="randomized"), "Leave alg out"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
