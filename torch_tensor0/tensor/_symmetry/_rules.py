"""The protocol by which a symmetry is described."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import numpy as np

Label = tuple[int, ...]


class SectorRules(ABC):
    """The sectors of a symmetry and how they fuse, recouple and braid. Subclass it to add a symmetry.

    A label is a tuple of ``len(unit)`` integers. The methods get only labels that pass ``is_label``, and only
    such as fuse to one another where they ask for that. Below, N(a, b, c) is how often c occurs in a x b.

    Attributes:
        name: What saved files call the symmetry.
        unit: The label of the trivial sector.
        braiding: ``"bosonic"`` or ``"fermionic"`` if over and under are alike, with twists of 1, or of 1 and
            -1. Otherwise ``"anyonic"``.
    """

    name: ClassVar[str]
    unit: ClassVar[Label] = (0,)
    braiding: ClassVar[Literal["bosonic", "fermionic", "anyonic"]] = "bosonic"

    @abstractmethod
    def is_label(self, a: Label) -> bool:
        """Whether these integers name a sector."""

    @abstractmethod
    def dual(self, a: Label) -> Label:
        """The sector that fuses with ``a`` to the unit."""

    @abstractmethod
    def fuse(self, a: Label, b: Label) -> Mapping[Label, int]:
        """Each sector c in a x b, with its multiplicity N(a, b, c)."""

    @abstractmethod
    def dim(self, a: Label) -> float:
        """The quantum dimension of ``a``. It is an int for a group."""

    @abstractmethod
    def f_symbol(self, a: Label, b: Label, c: Label, d: Label, e: Label, f: Label) -> Any:
        """The share of the tree ``a (b c -> f) -> d`` in the tree ``(a b -> e) c -> d``.

        Trees are isometries from d to a x b x c. The array has the shape
        ``(N(a, b, e), N(e, c, d), N(b, c, f), N(a, f, d))``. A number will do where that is all ones.
        """

    @abstractmethod
    def r_symbol(self, a: Label, b: Label, c: Label) -> Any:
        """The share of the tree ``b a -> c`` in the tree ``a b -> c`` after a has passed over b.

        The array has the shape ``(N(a, b, c), N(b, a, c))``. A number will do where that is all ones.
        """

    def twist(self, a: Label) -> complex:
        """The phase that a full turn gives to ``a``. By default it follows from the R symbols."""
        traces = [self.dim(c) * np.trace(np.atleast_2d(self.r_symbol(a, a, c))) for c in self.fuse(a, a)]
        return complex(sum(traces) / self.dim(a))

    def fusion_tensor(self, a: Label, b: Label, c: Label) -> np.ndarray | None:
        """The Clebsch-Gordan coefficients, of shape ``(dim(a), dim(b), dim(c), N(a, b, c))``.

        Only dense forms need them. By default there are none, as for anyons.
        """
        return None
