"""Families of sectors: any product of Zn, U(1), SU(2) and fermion parity."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from torch_tensor0.ops._arguments import as_int, as_int_within
from torch_tensor0.tensor import _su2

Label = tuple[int, ...]
U1, SU2, PARITY = "U1Irrep", "SU2Irrep", "FermionParity"
# Twice the spin. Its recoupling sums factorials of that size.
_MAX_DOUBLED_SPIN = 1000


@dataclass(frozen=True)
class SectorType:
    """A family of sectors, whose labels have one integer for each component. ``a @ b`` is their product."""

    # The name of each component, and its modulus, or 0 if it has none.
    _components: tuple[tuple[str, int], ...]

    def __matmul__(self, other: "SectorType") -> "SectorType":
        return (
            SectorType(self._components + other._components)
            if isinstance(other, SectorType)
            else NotImplemented
        )

    def __repr__(self) -> str:
        return " @ ".join(name for name, _ in self._components) or "Trivial"

    def quantum_dim(self, sector: Any) -> int:
        return self._dim(self._label(sector))

    @property
    def _unit(self) -> Label:
        return (0,) * len(self._components)

    def _places(self, kind: str) -> list[int]:
        return [place for place, (name, _) in enumerate(self._components) if name == kind]

    def _label(self, sector: Any) -> Label:
        entries = list(sector) if isinstance(sector, Iterable) else [sector]
        if len(entries) != len(self._components):
            raise ValueError(f"A sector of {self!r} has {len(self._components)} integers, got {sector!r}.")
        return tuple(
            as_int_within("twice the spin of a sector", entry, 0, _MAX_DOUBLED_SPIN)
            if name == SU2
            else _reduced(as_int("each entry of a sector", entry), modulus)
            for entry, (name, modulus) in zip(entries, self._components, strict=True)
        )

    def _dim(self, label: Label) -> int:
        return math.prod(a + 1 for a, (name, _) in zip(label, self._components, strict=True) if name == SU2)

    def _dual(self, label: Label) -> Label:
        return tuple(
            a if name == SU2 else _reduced(-a, n)
            for a, (name, n) in zip(label, self._components, strict=True)
        )

    def _sign(self, label: Label, kind: str) -> int:
        """The twist of ``PARITY``, or the Frobenius-Schur indicator of ``SU2``."""
        return -1 if sum(label[place] for place in self._places(kind)) % 2 else 1

    def _order(self, label: Label) -> tuple[int, Label]:
        pairs = zip(label, self._components, strict=True)
        ranks = tuple((2 * a - 1 if a > 0 else -2 * a) if name == U1 else a for a, (name, _) in pairs)
        return sum(ranks), ranks

    def _fuse(self, left: Label, right: Label) -> tuple[Label, ...]:
        """In the order of sectors."""
        return _fused(self, left, right)


def _reduced(value: int, modulus: int) -> int:
    return value % modulus if modulus else value


@lru_cache(maxsize=1 << 16)
def _fused(family: SectorType, left: Label, right: Label) -> tuple[Label, ...]:
    options = [
        _su2.channels(a, b) if name == SU2 else [_reduced(a + b, modulus)]
        for a, b, (name, modulus) in zip(left, right, family._components, strict=True)
    ]
    return tuple(sorted(itertools.product(*options), key=family._order))


def ZNIrrep(n: int) -> SectorType:
    """The charges modulo ``n``."""
    modulus = as_int_within("ZNIrrep: n", n, 1, 2**62)
    return SectorType(((f"Z{modulus}Irrep", modulus),))


Trivial = SectorType(())
Z2Irrep, Z3Irrep, Z4Irrep = ZNIrrep(2), ZNIrrep(3), ZNIrrep(4)
U1Irrep, SU2Irrep, FermionParity = SectorType(((U1, 0),)), SectorType(((SU2, 0),)), SectorType(((PARITY, 2),))
FermionNumber = U1Irrep @ FermionParity
FermionParityU1Irrep = FermionParity @ U1Irrep
U1SU2Irrep = U1Irrep @ SU2Irrep
FermionParitySU2Irrep = FermionParity @ SU2Irrep
FermionParityU1SU2Irrep = FermionParity @ U1SU2Irrep
