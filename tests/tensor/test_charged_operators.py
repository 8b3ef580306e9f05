"""Dense operators that carry a charge."""

import math
import random
import re

import numpy as np
import pytest
import torch
from support.tensors import assert_same, every_dtype, every_family, normal, random_leg

from torch_tensor0 import tensor as t0

SITE, HALF = t0.space(t0.U1Irrep, {1: 1, -1: 1}), t0.space(t0.SU2Irrep, {1: 1})
ON_SITE, ON_HALF = t0.hom(SITE, SITE), t0.hom(HALF, HALF)
RAISING, SZ = np.array([[0.0, 1.0], [0.0, 0.0]]), np.diag([0.5, -0.5])
SPIN = np.stack([-RAISING / math.sqrt(2), SZ, RAISING.T / math.sqrt(2)], -1)


@every_dtype
@pytest.mark.parametrize(
    ("space", "operator", "charge", "expected"),
    [
        (ON_SITE, RAISING, 2, np.kron(RAISING, RAISING.T)),
        (ON_HALF, SPIN, 2, np.kron(SZ, SZ) + (np.kron(RAISING, RAISING.T) + np.kron(RAISING.T, RAISING)) / 2),
    ],
    ids=["hopping", "exchange"],
)
def test_two_charged_operators_join_to_a_symmetric_one(device, scalars, space, operator, charge, expected):
    one = t0.from_dense(space, torch.tensor(operator, dtype=scalars), charge=charge, device=device)
    both = t0.contract((one, "a,c,x"), t0.idx(one, "d,b,x", conjugate=True), output="a,b;c,d")
    torch.testing.assert_close(
        both.to_dense().reshape(4, 4), torch.tensor(expected, dtype=scalars, device=device)
    )


def check_round_trip_and_advice(space, charge, device):
    carrier = t0.space(space.sector_spec, {charge: 1})
    operator = normal(t0.hom(space.codomain, [*space.domain, carrier]), torch.complex128, device)
    dense = operator.to_dense()
    assert_same(t0.from_dense(space, dense, charge=charge), operator)
    shown = charge[0] if len(charge) == 1 else charge
    if any(charge):
        with pytest.raises(ValueError, match=re.escape(f"Pass charge={shown},")):
            t0.from_dense(space, dense[..., -1])


@every_family
def test_the_error_names_the_charge(device, family, ranges, parity):
    generator = random.Random(1)
    legs = [random_leg(generator, family, ranges) for _ in range(3)]
    space = t0.hom(legs[:1], legs[1:])
    for charge, _ in t0.fuse(list(space)).sectors[:5]:
        check_round_trip_and_advice(space, charge, device)


def test_su3(device):
    leg = t0.space(t0.SU3Irrep, {(1, 0): 2, (0, 0): 1})
    for charge in ((1, 1), (0, 1)):
        check_round_trip_and_advice(t0.hom(leg, leg), charge, device)


def test_a_matrix_will_do_for_several_legs():
    space, matrix = t0.hom([SITE, SITE], [SITE, SITE]), np.kron(RAISING, RAISING)
    assert t0.from_dense(space, matrix, charge=4).to_dense().reshape(4, 4).tolist() == matrix.tolist()


def test_derivatives_and_compiling(device):
    def packed(dense):
        return t0.from_dense(ON_HALF, dense, charge=2).storage.data

    spin, factor = torch.tensor(SPIN, device=device), torch.tensor(0.3, dtype=torch.float64, device=device)
    assert torch.autograd.gradcheck(
        lambda x: packed(x * spin), factor.requires_grad_(), check_forward_ad=True
    )
    compiled = torch.compile(packed, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(spin), packed(spin))
    assert compiled(spin.abs()).isnan().all()


@pytest.mark.parametrize(
    ("space", "data", "charge", "message"),
    [
        (ON_SITE, RAISING.T * 1e-30, None, "carries the charge -2. Pass charge=-2"),
        (ON_SITE, RAISING, 1, "carries the charge 2"),
        (ON_SITE, SZ, 2, "carries no charge"),
        (ON_SITE, RAISING + RAISING.T, None, "No single charge"),
        (ON_SITE, SZ * math.nan, None, "No single charge"),
        (ON_SITE, RAISING, (1, 1), "^from_dense: charge: a sector of U1Irrep"),
        (ON_HALF, SZ, None, "Pass charge=2, with its 3 components"),
        (ON_HALF, SZ + np.eye(2), None, "No single charge"),
        (ON_HALF, SPIN[..., ::-1], 2, "from m = j down"),
        (ON_HALF, SZ, 2, "last axis for its 3 components"),
        (ON_HALF, SPIN, None, "pass its label as charge"),
        (ON_HALF, SPIN, 1.0, "twice the spin"),
        (t0.identity(t0.space(t0.IsingAnyon, {1: 1})).space, [[1.0]], 2, "no dense form"),
    ],
)
def test_bad_arrays_get_advice(space, data, charge, message):
    with pytest.raises((ValueError, TypeError), match=message):
        t0.from_dense(space, data, charge=charge)
