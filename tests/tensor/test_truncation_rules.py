"""The rules for multiplets and for the lowest eigenvalues."""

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
