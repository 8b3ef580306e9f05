"""Families of sectors: any product of Zn, U(1), SU(2) and fermion parity."""

import itertools
import json
import math
import re
from collections.abc import Iterable
from typing import Any

from torch_tensor0.ops._arguments import as_int, as_int_within, frozen
from torch_tensor0.tensor._caches import cached
from torch_tensor0.tensor._compiling import operation, portable
from torch_tensor0.tensor._symmetry import _su2
from torch_tensor0.tensor._value import Value

Label = tuple[int, ...]
U1, SU2, PARITY = "U1Irrep", "SU2Irrep", "FermionParity"
# Twice the spin. Its recoupling sums factorials of that size.
_MAX_DOUBLED_SPIN = 1000


def _modulus(name: str) -> int:
    """0 for a component that has none."""
    if name in (U1, SU2, PARITY):
        return 2 if name == PARITY else 0
    if cyclic := re.fullmatch(r"Z([1-9]\d*)Irrep", name):
        return int(cyclic[1])
    raise ValueError(
        f"There is no family called {name!r}. Use U1Irrep, SU2Irrep, FermionParity or ZNIrrep(n)."
    )


@portable
class SectorType(Value):
    """A family of sectors, whose labels have one integer for each component. ``a @ b`` is their product."""

    _components: tuple[tuple[str, int], ...]  # The name and the modulus of each.
    _unit: Label
    _spins: list[int]  # The places of the components that are SU2.
    _parities: list[int]

    def __init__(self, components: Iterable[str]) -> None:
        names = list(components)
        vars(self).update(
            _text=json.dumps(names),
            _components=tuple((name, _modulus(name)) for name in names),
            _unit=(0,) * len(names),
            _spins=[place for place, name in enumerate(names) if name == SU2],
            _parities=[place for place, name in enumerate(names) if name == PARITY],
        )

    @classmethod
    def _from_json(cls, content: Any) -> "SectorType":
        return cls(content)

    @operation
    def __matmul__(self, other: "SectorType") -> "SectorType":
        if not isinstance(other, SectorType):
            return NotImplemented
        return SectorType(name for name, _ in self._components + other._components)

    def __repr__(self) -> str:
        return " @ ".join(name for name, _ in self._components) or "Trivial"

    @operation
    def quantum_dim(self, sector: Any) -> int:
        return self._dim(self._label(sector))

    def _label(self, sector: Any) -> Label:
        entries = given if isinstance(given := frozen(sector), tuple) else (given,)
        if len(entries) != len(self._components):
            raise ValueError(f"A sector of {self!r} has {len(self._components)} integers, got {sector!r}.")
        return tuple(
            as_int_within("twice the spin of a sector", entry, 0, _MAX_DOUBLED_SPIN)
            if name == SU2
            else _reduced(as_int("each entry of a sector", entry), modulus)
            for entry, (name, modulus) in zip(entries, self._components, strict=True)
        )

    def _dim(self, label: Label) -> int:
        return math.prod([label[place] + 1 for place in self._spins])

    def _dual(self, label: Label) -> Label:
        return _dual_label(self, label)

    def _order(self, label: Label) -> tuple[int, Label]:
        return _label_order(self, label)

    def _fuse(self, left: Label, right: Label) -> tuple[Label, ...]:
        """In the order of sectors."""
        return _fused_labels(self, left, right)


def _reduced(value: int, modulus: int) -> int:
    return value % modulus if modulus else value


@cached(1 << 16)
def _dual_label(family: SectorType, label: Label) -> Label:
    pairs = zip(label, family._components, strict=True)
    return tuple(a if name == SU2 else _reduced(-a, modulus) for a, (name, modulus) in pairs)


@cached(1 << 16)
def _label_order(family: SectorType, label: Label) -> tuple[int, Label]:
    pairs = zip(label, family._components, strict=True)
    ranks = tuple((2 * a - 1 if a > 0 else -2 * a) if name == U1 else a for a, (name, _) in pairs)
    return sum(ranks), ranks


@cached(1 << 16)
def _fused_labels(family: SectorType, left: Label, right: Label) -> tuple[Label, ...]:
    options = [
        _su2.channels(a, b) if name == SU2 else [_reduced(a + b, modulus)]
        for a, b, (name, modulus) in zip(left, right, family._components, strict=True)
    ]
    return tuple(sorted(itertools.product(*options), key=family._order))


@operation
def ZNIrrep(n: int) -> SectorType:
    """The charges modulo ``n``."""
    modulus = as_int_within("ZNIrrep: n", n, 1, 2**62)
    return SectorType([f"Z{modulus}Irrep"])


Trivial = SectorType(())
Z2Irrep, Z3Irrep, Z4Irrep = ZNIrrep(2), ZNIrrep(3), ZNIrrep(4)
U1Irrep, SU2Irrep, FermionParity = SectorType([U1]), SectorType([SU2]), SectorType([PARITY])
FermionNumber = U1Irrep @ FermionParity
FermionParityU1Irrep = FermionParity @ U1Irrep
U1SU2Irrep = U1Irrep @ SU2Irrep
FermionParitySU2Irrep = FermionParity @ SU2Irrep
FermionParityU1SU2Irrep = FermionParity @ U1SU2Irrep
