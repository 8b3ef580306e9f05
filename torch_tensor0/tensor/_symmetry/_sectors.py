"""Sector types: any product of Zn, U(1), SU(2) and fermion parity."""

import json
import math
import numbers
import re
from collections.abc import Iterable
from typing import Any

from torch_tensor0.ops._arguments import as_int, as_int_within, frozen
from torch_tensor0.ops._library import native
from torch_tensor0.tensor._compiling import operation, portable
from torch_tensor0.tensor._value import Value

Label = tuple[int, ...]
U1, SU2, PARITY = "U1Irrep", "SU2Irrep", "FermionParity"
# Twice the spin. Its recoupling sums factorials of that size.
_MAX_DOUBLED_SPIN = 1000


def _modulus(name: str) -> int:
    """The order of a cyclic component, and 0 for U(1) and SU(2)."""
    if name in (U1, SU2, PARITY):
        return 2 if name == PARITY else 0
    if cyclic := re.fullmatch(r"Z([1-9]\d*)Irrep", name):
        return as_int_within("SectorType: the order of a cyclic group", int(cyclic[1]), 1, 2**62)
    raise ValueError(
        f"SectorType has no component {name!r}. Use U1Irrep, SU2Irrep, FermionParity or ZNIrrep(n)."
    )


@portable
class SectorType(Value):
    """A symmetry: any product of Zn, U(1), SU(2) and fermion parity.

    A sector's label has one integer for each component: a charge, twice a spin, or a parity of 0 or 1. With
    one component, a bare integer will do.

    Use ``Trivial``, ``ZNIrrep(n)``, ``U1Irrep``, ``SU2Irrep`` and ``FermionParity``, and ``a @ b`` for a
    product. The name of each other constant, such as ``U1SU2Irrep``, lists its components in order, except
    that ``FermionNumber`` is ``U1Irrep @ FermionParity``. ``components`` lists names such as ``"U1Irrep"``.

    Example:
        >>> from torch_tensor0 import tensor as t0
        >>> charge_and_spin = t0.U1Irrep @ t0.SU2Irrep
        >>> charge_and_spin.quantum_dim((-1, 2))  # A charge of -1 and a spin of 1.
        3
    """

    _components: tuple[tuple[str, int], ...]  # The name and the modulus of each.
    _spins: list[int]
    _parities: list[int]
    _native: "native.Symmetry"

    def __init__(self, components: Iterable[str]) -> None:
        names = list(components)
        moduli = [_modulus(name) for name in names]
        spins, parities = (
            [place for place, name in enumerate(names) if name == kind] for kind in (SU2, PARITY)
        )
        vars(self).update(
            _text=json.dumps(names),
            _components=tuple(zip(names, moduli, strict=True)),
            _spins=spins,
            _parities=parities,
            _native=native.Symmetry(moduli, spins, parities),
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
        """The number of states in one multiplet of ``sector``: the product of 2j + 1 over its spins."""
        return label_dim(self, as_label("quantum_dim", self, sector))


def as_label(caller: str, sector_type: SectorType, sector: Any) -> Label:
    """A sector as a user gave it to the public function ``caller``, checked and with its charges reduced."""
    components = sector_type._components
    entries = given if isinstance(given := frozen(sector), tuple) else (given,)
    if len(entries) != len(components):
        raise ValueError(
            f"{caller}: a sector of {sector_type!r} has {len(components)} integers, got {sector!r}."
        )
    return tuple(
        _as_doubled_spin(caller, entry)
        if name == SU2
        else _reduced(as_int(f"{caller}: each entry of a sector", entry), modulus)
        for entry, (name, modulus) in zip(entries, components, strict=True)
    )


def _as_doubled_spin(caller: str, entry: Any) -> int:
    # A whole float is refused too: whoever writes 1.0 beside 0.5 means a spin of 1.
    if isinstance(entry, numbers.Real) and not isinstance(entry, numbers.Integral):
        raise TypeError(
            f"{caller}: labels of SU2Irrep are twice the spin, as integers, got {entry!r}. "
            "Write 1 for spin 1/2, and 2 for spin 1."
        )
    return as_int_within(f"{caller}: twice the spin of a sector", entry, 0, _MAX_DOUBLED_SPIN)


def is_anyonic(sector_type: SectorType) -> bool:
    """Whether it matters which of two crossing legs passes over the other."""
    return False


def twists_matter(sector_type: SectorType) -> bool:
    """Whether a component is fermionic, so that twists and crossings give signs."""
    return bool(sector_type._parities)


def is_abelian(sector_type: SectorType) -> bool:
    """Whether it has only built-in charges and parities, so that labels fix a tree and all weights are 1."""
    return not sector_type._spins


def unit_label(sector_type: SectorType) -> Label:
    return (0,) * len(sector_type._components)


def spin_places(sector_type: SectorType) -> list[int]:
    """The places in a label of the SU(2) components, which alone give a fusion tree free inner lines."""
    return sector_type._spins


def parity_places(sector_type: SectorType) -> list[int]:
    """The places in a label of the fermion parities."""
    return sector_type._parities


def label_dim(sector_type: SectorType, label: Label) -> int:
    """The quantum dimension of a label that has been checked."""
    return math.prod([label[place] + 1 for place in sector_type._spins])


def _reduced(value: int, modulus: int) -> int:
    return value % modulus if modulus else value


def native_symmetry(sector_type: SectorType) -> "native.Symmetry":
    """The native form of ``sector_type``, which has its duals, its fusion rules and its order of sectors."""
    return sector_type._native


def dual_label(sector_type: SectorType, label: Label) -> Label:
    return sector_type._native.dual(label)


def sorted_labels(sector_type: SectorType, labels: Iterable[Label]) -> list[Label]:
    """``labels`` in the order of sectors, which is the order of blocks in a packed array."""
    return sector_type._native.sorted(list(labels))


@operation
def ZNIrrep(n: int) -> SectorType:
    """The sector type of the cyclic group of order ``n``, whose labels are charges modulo ``n``."""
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
