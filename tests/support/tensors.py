"""Random symmetric tensors, and the signs of their dense forms."""

import itertools

import pytest
import torch

from torch_tensor0 import tensor as t0

# Each family with the ranges of its labels, and which of them is the parity.
FAMILIES = [
    (t0.Trivial, [], None),
    (t0.ZNIrrep(5), [range(5)], None),
    (t0.FermionParity, [range(2)], 0),
    (t0.U1Irrep @ t0.U1Irrep @ t0.FermionParity, [range(-1, 2), range(2), range(2)], 2),
    (t0.SU2Irrep, [range(4)], None),
    (t0.SU2Irrep @ t0.SU2Irrep, [range(2), range(2)], None),
    (t0.FermionParityU1SU2Irrep, [range(2), range(-1, 2), range(3)], 0),
]
every_family = pytest.mark.parametrize(
    ("family", "ranges", "parity"), FAMILIES, ids=[str(case[0]) for case in FAMILIES]
)
every_dtype = pytest.mark.parametrize(
    "scalars", [torch.float32, torch.float64, torch.complex64, torch.complex128], ids=str
)


def random_leg(generator, family, ranges):
    labels = {tuple(map(generator.choice, ranges)) for _ in range(2)} | {(0,) * len(ranges)}
    return t0.space(
        family, {label: generator.randint(1, 2) for label in labels}, dual=generator.random() < 0.5
    )


def normal(space, dtype=torch.float64, device="cpu"):
    return t0.TensorMap(space, torch.randn(t0.storage_dim(space), dtype=dtype).to(device))


def with_visible_legs(legs, numout, family, dtype, device):
    return normal(
        t0.hom(legs[:numout], [leg.dual() for leg in legs[numout:]], sector_type=family), dtype, device
    )


def random_map(generator, family, ranges, dtype, device):
    legs = [random_leg(generator, family, ranges) for _ in range(generator.randint(0, 4))]
    return with_visible_legs(legs, generator.randint(0, 4), family, dtype, device)


def is_odd(legs, leg, parity):
    """1 or 0 along the dense axis of this leg."""
    flags = [
        0 if parity is None else label[parity]
        for label, count in legs[leg].sectors
        for _ in range(count * legs[leg].sector_spec.quantum_dim(label))
    ]
    return torch.tensor(flags).reshape([-1 if axis == leg else 1 for axis in range(len(legs))])


def exchange_signs(legs, old, new, parity):
    """-1 for each pair of odd legs that the two orders put differently."""
    crossed = [
        (a, b)
        for a, b in itertools.combinations(old, 2)
        if parity is not None and new.index(a) > new.index(b)
    ]
    return 1 - 2 * (
        sum((is_odd(legs, a, parity) * is_odd(legs, b, parity) for a, b in crossed), torch.tensor(0)) % 2
    )


def matrix_of(tensor):
    return tensor.to_dense().reshape(t0.dim(tensor.codomain), t0.dim(tensor.domain))


def assert_same(found, expected, **tolerances):
    assert found.space == expected.space
    torch.testing.assert_close(
        found.to_tensor_map().storage.data, expected.to_tensor_map().storage.data, **tolerances
    )
