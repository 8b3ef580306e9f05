"""Sector types: products of Zn, U(1), SU(2), fermion parity, and whatever ``SectorRules`` describe."""

import json
import math
import numbers
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch_tensor0.ops._arguments import as_int, as_int_within, frozen
from torch_tensor0.ops._library import native
from torch_tensor0.tensor._compiling import operation, portable
from torch_tensor0.tensor._symmetry._anyons import Fibonacci, Ising
from torch_tensor0.tensor._symmetry._registry import BUILT_IN_NAME, register, renew, rules_named
from torch_tensor0.tensor._symmetry._rules import SectorRules
from torch_tensor0.tensor._symmetry._su3 import SU3
from torch_tensor0.tensor._symmetry._symbols import Names, ruled_channels, ruled_dim, ruled_dual, ruled_unit
from torch_tensor0.tensor._value import Value

Label = tuple[int, ...]
U1, SU2, PARITY = "U1Irrep", "SU2Irrep", "FermionParity"
# Twice the spin. Its recoupling sums factorials of that size.
_MAX_DOUBLED_SPIN = 1000


class Component(NamedTuple):
    """One factor of a sector type."""

    name: str
    places: slice  # Of its entries in a label.
    modulus: int  # The order of a cyclic group, and otherwise 0.
    is_ruled: bool  # It is not built in, but described by SectorRules.


def _name_of(given: Any) -> str:
    if isinstance(given, SectorRules) or (isinstance(given, type) and issubclass(given, SectorRules)):
        return register(given)
    if not isinstance(given, str):
        raise TypeError(
            f"SectorType: a component is a SectorRules or a name, got {given!r}. For a product, use @."
        )
    renew(given)
    return given


def _laid_out(names: list[str]) -> Iterator[Component]:
    end = 0
    for name in names:
        built_in = BUILT_IN_NAME.fullmatch(name)
        modulus = 2 if name == PARITY else 0
        if built_in and built_in[1]:
            modulus = as_int_within("SectorType: the order of a cyclic group", int(built_in[1]), 1, 2**62)
        start, end = end, end + (1 if built_in else len(rules_named(name).unit))
        yield Component(name, slice(start, end), modulus, not built_in)


@portable
class SectorType(Value):
    """A symmetry: any product of Zn, U(1), SU(2), SU(3), fermion parity, anyons, and symmetries of your own.

    A sector's label has the integers of each component in turn: a charge, twice a spin, a parity of 0 or 1,
    or the label that a :class:`SectorRules` defines. Where that is one integer in all, a bare one will do.

    Use ``Trivial``, ``ZNIrrep(n)``, ``U1Irrep``, ``SU2Irrep``, ``SU3Irrep``, ``FermionParity``,
    ``FibonacciAnyon`` and ``IsingAnyon``, and ``a @ b`` for a product. The name of each other constant, such
    as ``U1SU2Irrep``, lists its components in order, except that ``FermionNumber`` is
    ``U1Irrep @ FermionParity``.

    Args:
        components: Subclasses of :class:`SectorRules`, instances of them, or names such as ``"U1Irrep"``.
            A saved file holds only the names, so define or import your classes before you open it.

    Example:
        >>> from torch_tensor0 import tensor as t0
        >>> charge_and_spin = t0.U1Irrep @ t0.SU2Irrep
        >>> charge_and_spin.quantum_dim((-1, 2))  # A charge of -1 and a spin of 1.
        3
    """

    _components: tuple[Component, ...]
    _moduli: list[int]  # Of each entry of a label.
    _spins: list[int]
    _parities: list[int]
    _ruled_names: Names
    _ruled_places: list[int]
    _native: "native.Symmetry"

    def __init__(self, components: Iterable[str | SectorRules | type[SectorRules]]) -> None:
        if isinstance(components, str) or not isinstance(components, Iterable):
            raise TypeError(f"SectorType takes a list of components, got {components!r}. Put it in a list.")
        names = [_name_of(given) for given in components]
        laid_out = tuple(_laid_out(names))
        entries = [part for part in laid_out for _ in range(part.places.start, part.places.stop)]
        moduli = [part.modulus for part in entries]
        spins, parities = (
            [place for place, part in enumerate(entries) if part.name == kind] for kind in (SU2, PARITY)
        )
        ruled = tuple([part.name for part in laid_out if part.is_ruled])
        places = [place for place, part in enumerate(entries) if part.is_ruled]
        dual, fuse = partial(ruled_dual, ruled), partial(ruled_channels, ruled)
        rules = (repr(list(ruled)), places, ruled_unit(ruled), dual, fuse) if ruled else None
        vars(self).update(
            _text=json.dumps(names),
            _components=laid_out,
            _moduli=moduli,
            _spins=spins,
            _parities=parities,
            _ruled_names=ruled,
            _ruled_places=places,
            _native=native.Symmetry(moduli, spins, parities, rules),
        )

    @classmethod
    def _from_json(cls, content: Any) -> "SectorType":
        return cls(content)

    @operation
    def __matmul__(self, other: "SectorType") -> "SectorType":
        if not isinstance(other, SectorType):
            return NotImplemented
        return SectorType(part.name for part in self._components + other._components)

    def __repr__(self) -> str:
        return " @ ".join(part.name for part in self._components) or "Trivial"

    @operation
    def quantum_dim(self, sector: Any) -> float:
        """The number of states in one multiplet of ``sector``, as an int. For anyons it need not be whole."""
        return label_dim(self, as_label("quantum_dim", self, sector))


def as_label(caller: str, sector_type: SectorType, sector: Any) -> Label:
    """A sector as a user gave it to the public function ``caller``, checked and with its charges reduced."""
    entries = given if isinstance(given := frozen(sector), tuple) else (given,)
    if len(entries) != (width := len(sector_type._moduli)):
        raise ValueError(f"{caller}: a sector of {sector_type!r} has {width} integers, got {sector!r}.")
    label: list[int] = []
    for name, places, modulus, is_ruled in sector_type._components:
        if name == SU2:
            label.append(_as_doubled_spin(caller, entries[places.start]))
            continue
        for entry in entries[places]:
            label.append(_reduced(as_int(f"{caller}: each entry of a sector", entry), modulus))
        if is_ruled and not rules_named(name).is_label(own := tuple(label[places])):
            raise ValueError(f"{caller}: {own} is not a label of {name}, in the sector {sector!r}.")
    return tuple(label)


def _as_doubled_spin(caller: str, entry: Any) -> int:
    # A whole float is refused too: whoever writes 1.0 beside 0.5 means a spin of 1.
    if isinstance(entry, numbers.Real) and not isinstance(entry, numbers.Integral):
        raise TypeError(
            f"{caller}: labels of SU2Irrep are twice the spin, as integers, got {entry!r}. "
            "Write 1 for spin 1/2, and 2 for spin 1."
        )
    return as_int_within(f"{caller}: twice the spin of a sector", entry, 0, _MAX_DOUBLED_SPIN)


def _has_braiding(sector_type: SectorType, braiding: str) -> bool:
    return any(rules_named(name).braiding == braiding for name in sector_type._ruled_names)


def is_anyonic(sector_type: SectorType) -> bool:
    """Whether it matters which of two crossing legs passes over the other."""
    return _has_braiding(sector_type, "anyonic")


def twists_matter(sector_type: SectorType) -> bool:
    """Whether a component is fermionic, so that twists and crossings give signs."""
    return bool(sector_type._parities) or _has_braiding(sector_type, "fermionic")


def is_abelian(sector_type: SectorType) -> bool:
    """Whether it has only built-in charges and parities, so that labels fix a tree and all weights are 1."""
    return not (sector_type._spins or sector_type._ruled_names)


def components_of(sector_type: SectorType) -> tuple[Component, ...]:
    return sector_type._components


def ruled_names(sector_type: SectorType) -> Names:
    """The names of the components that ``SectorRules`` describe."""
    return sector_type._ruled_names


def ruled_part(sector_type: SectorType, label: Label) -> Label:
    """The entries of ``label`` that belong to the components that ``SectorRules`` describe."""
    return tuple([label[place] for place in sector_type._ruled_places])


def unit_label(sector_type: SectorType) -> Label:
    entries = dict(zip(sector_type._ruled_places, ruled_unit(sector_type._ruled_names), strict=True))
    return tuple([entries.get(place, 0) for place in range(len(sector_type._moduli))])


def label_dim(sector_type: SectorType, label: Label) -> float:
    """The quantum dimension of a label that has been checked. It is an int except for anyons."""
    states = math.prod([label[place] + 1 for place in sector_type._spins])
    names = sector_type._ruled_names
    return states * ruled_dim(names, ruled_part(sector_type, label)) if names else states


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
FibonacciAnyon, IsingAnyon = SectorType([Fibonacci]), SectorType([Ising])
SU3Irrep = SectorType([SU3])
