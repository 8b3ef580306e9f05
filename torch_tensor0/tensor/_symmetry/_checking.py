"""The public check of a symmetry. A product is checked factor by factor, since its symbols are products."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np

from torch_tensor0.ops._arguments import as_int, frozen
from torch_tensor0.tensor._symmetry import _su2
from torch_tensor0.tensor._symmetry._identities import check_identities
from torch_tensor0.tensor._symmetry._registry import check_attributes, rules_named
from torch_tensor0.tensor._symmetry._rules import Label, SectorRules
from torch_tensor0.tensor._symmetry._sectors import (
    PARITY,
    SU2,
    Component,
    SectorType,
    as_label,
    components_of,
)


class _Charges(SectorRules):
    """The built-in U(1), Zn or fermion parity, stated as rules."""

    def __init__(self, component: Component) -> None:
        vars(self).update(
            name=component.name, braiding="fermionic" if component.name == PARITY else "bosonic"
        )
        self.modulus = component.modulus

    def _reduced(self, charge: int) -> Label:
        return (charge % self.modulus if self.modulus else charge,)

    def is_label(self, a: Label) -> bool:
        return a == self._reduced(a[0])

    def dual(self, a: Label) -> Label:
        return self._reduced(-a[0])

    def fuse(self, a: Label, b: Label) -> dict[Label, int]:
        return {self._reduced(a[0] + b[0]): 1}

    def dim(self, a: Label) -> int:
        return 1

    def f_symbol(self, a: Label, b: Label, c: Label, d: Label, e: Label, f: Label) -> int:
        return 1

    def r_symbol(self, a: Label, b: Label, c: Label) -> int:
        return -1 if self.braiding == "fermionic" and a == b == (1,) else 1

    def fusion_tensor(self, a: Label, b: Label, c: Label) -> np.ndarray:
        return np.ones((1, 1, 1, 1))


class _Spins(SectorRules):
    """The built-in SU(2), stated as rules."""

    name = SU2

    def is_label(self, a: Label) -> bool:
        return a[0] >= 0

    def dual(self, a: Label) -> Label:
        return a

    def fuse(self, a: Label, b: Label) -> dict[Label, int]:
        return {(c,): 1 for c in _su2.channels(*a, *b)}

    def dim(self, a: Label) -> int:
        return a[0] + 1

    def f_symbol(self, a: Label, b: Label, c: Label, d: Label, e: Label, f: Label) -> float:
        return _su2.f_symbol(*a, *b, *c, *d, *e, *f)

    def r_symbol(self, a: Label, b: Label, c: Label) -> int:
        return _su2.r_symbol(*a, *b, *c)

    def fusion_tensor(self, a: Label, b: Label, c: Label) -> np.ndarray:
        return _su2.clebsch_gordan(*a, *b, *c)[..., None]


def _rules_of(component: Component) -> SectorRules:
    if component.is_ruled:
        return rules_named(component.name)
    return _Spins() if component.name == SU2 else _Charges(component)


def _label_of(rules: SectorRules, given: Any) -> Label:
    entries = sector if isinstance(sector := frozen(given), tuple) else (sector,)
    label = tuple(as_int("check_sectors: each entry of a sector", entry) for entry in entries)
    if len(label) != len(rules.unit) or not rules.is_label(label):
        raise ValueError(f"check_sectors: {given!r} is not a label of {rules.name}.")
    return label


def check_sectors(
    symmetry: SectorType | SectorRules | type[SectorRules], labels: Iterable[Any], *, atol: float = 1e-10
) -> None:
    """Checks that the data of a symmetry agree, on some labels, their duals and all that they fuse to.

    It checks units, duals, fusion, dimensions and shapes; that F and R are unitary; the pentagon, both
    hexagons, the twists and the stated kind of braiding; and that ``fusion_tensor``, if there is one, agrees
    with F and R. The pentagon takes every four of the labels, so give a few small ones.

    Args:
        symmetry: A subclass of :class:`SectorRules`, an instance of one, or any sector type.
        labels: The sectors on the outer legs of the identities.
        atol: The largest difference between two entries that counts as none.

    Raises:
        ValueError: At the first identity that fails, with its name and the labels.

    Example:
        >>> from torch_tensor0 import tensor as t0
        >>> t0.check_sectors(t0.IsingAnyon @ t0.U1Irrep, [(1, 0), (2, -1)])
    """
    if isinstance(labels, str) or not isinstance(labels, Iterable) or not (sectors := list(labels)):
        raise ValueError(f"check_sectors: labels must list one sector or more, got {labels!r}.")
    if not isinstance(atol, numbers.Real) or not 0 <= atol < math.inf:
        raise ValueError(f"check_sectors: atol must be a finite number that is not negative, got {atol!r}.")
    if isinstance(symmetry, SectorType):
        checked = [as_label("check_sectors", symmetry, sector) for sector in sectors]
        for component in components_of(symmetry):
            check_identities(_rules_of(component), [label[component.places] for label in checked], atol)
        return
    rules = symmetry() if isinstance(symmetry, type) and issubclass(symmetry, SectorRules) else symmetry
    if not isinstance(rules, SectorRules):
        raise TypeError(f"check_sectors: symmetry must be a SectorRules or a SectorType, got {symmetry!r}.")
    check_attributes("check_sectors", rules)
    check_identities(rules, [_label_of(rules, sector) for sector in sectors], atol)
