"""The methods of a map that reorder, bend, twist, add or remove its legs."""

from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from torch_tensor0.ops._arguments import frozen
from torch_tensor0.tensor._compiling import operation
from torch_tensor0.tensor._maps._in_place import WritableVector
from torch_tensor0.tensor._planning import _plans
from torch_tensor0.tensor._spaces._hom import HomSpace, as_legs
from torch_tensor0.tensor._symmetry._sectors import is_anyonic

Legs = int | Iterable[int]
Permutation = tuple[Iterable[int], Iterable[int]]
FullMap = TypeVar("FullMap")  # It is TensorMap, which is built on this module.


class LegMoves(WritableVector, Generic[FullMap]):
    """A map whose legs can move. Each move gives a ``TensorMap``, even from a diagonal map."""

    adjoint: Callable[..., Any]

    def _moved(self, space: HomSpace, plan: _plans.Plan | None) -> FullMap:
        """The map in ``space`` whose packed array ``plan`` makes from this one's."""
        raise NotImplementedError

    @operation
    def permute(self, p: Permutation) -> FullMap:
        """The map with the legs ``p[0]`` as its codomain and the legs ``p[1]`` as its domain.

        Legs count from 0, the codomain first. A leg that changes sides becomes its dual, and each pair of odd
        fermionic legs that cross gives a factor of -1. Legs of anyons may not cross: use :meth:`braid`.

        Args:
            p: Two sequences of leg numbers, which together name each leg once.

        Returns:
            A :class:`TensorMap`, also if this map is diagonal.

        Example:
            >>> from torch_tensor0 import tensor as t0
            >>> a = t0.ones(t0.hom([t0.Vect(2), t0.Vect(3)], [t0.Vect(4)]))
            >>> a.permute(((2,), (0, 1))).dims
            (4, 2, 3)
        """
        return self._moved(*_plans.permuting(self.space, frozen(p)))

    @operation
    def braid(self, p: Permutation, levels: Iterable[int]) -> FullMap:
        """The map with the legs ``p[0]`` as its codomain and ``p[1]`` as its domain, where legs may cross.

        ``levels`` has a depth for each leg, as in TensorKit: of two legs that cross, the one with the lower
        level passes over the other. That matters only to anyons, whose phases make a real map complex. For
        other sectors the result is that of :meth:`permute`.

        Example:
            >>> from torch_tensor0 import tensor as t0
            >>> tau = t0.space(t0.FibonacciAnyon, {1: 1})
            >>> crossing = t0.identity([tau, tau]).braid(((1, 0), (2, 3)), levels=(0, 1, 2, 3))
            >>> crossing.storage.data.angle().rad2deg().round().abs()  # In the channels 1 and tau.
            tensor([144., 108.])
        """
        return self._moved(*_plans.braiding(self.space, frozen(p), tuple(frozen(levels))))

    @operation
    def transpose(self, p: Permutation | None = None) -> FullMap:
        """The map with the legs ``p[0]`` as its codomain and ``p[1]`` as its domain, where no legs cross.

        There is no fermionic sign. By default the two sides trade places, each in reverse order.
        """
        return self._moved(*_plans.transposing(self.space, frozen(p)))

    @operation
    def conj(self) -> FullMap:
        """The complex conjugate, in which each leg keeps its place and becomes its dual.

        In a network it is the same as this map with ``conjugate=True``. Its dense form is the conjugate of
        this one's, times -1 for each pair of odd fermionic legs. A map of anyons has none.

        Example:
            >>> from torch_tensor0 import tensor as t0
            >>> a = t0.ones(t0.hom([t0.Vect(2)], [t0.Vect(3)])) * 1j
            >>> a.conj().space, a.conj().to_dense()[0, 0].imag
            (hom((Vect(2, dual=True),), (Vect(3, dual=True),)), tensor(-1.))
        """
        if is_anyonic(self.space.sector_spec):
            raise TypeError(
                f"conj: {self.space.sector_spec!r} is anyonic, and its legs could keep their order only by "
                "crossing. Use adjoint(), or adjoint().transpose(), which reverses the legs of each side."
            )
        return self.adjoint().permute((range(self.numin, self.numind), range(self.numin)))

    @operation
    def repartition(self, nout: int, nin: int | None = None) -> FullMap:
        """The map with its legs bent, without crossing, so that ``nout`` of them are in its codomain.

        ``nin``, if given, must be the number of the other legs.
        """
        return self._moved(*_plans.repartitioning(self.space, nout, nin))

    @operation
    def twist(self, indices: Legs, inv: bool = False) -> FullMap:
        """The map with a full turn in each of the legs ``indices``, or with ``inv`` the opposite turn.

        A turn multiplies by the twist of the leg's sector: -1 for odd fermion parity, and a phase for anyons.
        """
        return self._moved(*_plans.twisting(self.space, indices, bool(inv)))

    @operation
    def flip(self, indices: Legs, inv: bool = False) -> FullMap:
        """The map with the opposite ``is_dual`` on the legs ``indices``. ``inv=True`` undoes such a flip."""
        return self._moved(
            *_plans.flipping(self.space, as_legs("flip", "indices", self.space, indices), bool(inv))
        )

    @operation
    def insertleftunit(self, position: int | None = None, *, dual: bool = False) -> FullMap:
        """The map with a unit leg, ``dual`` or not, at ``position``, which by default is the end.

        Between the codomain and the domain, the new leg joins the domain. The packed array is shared.
        """
        return self._moved(self.space.insert_left_unit(position, dual), None)

    @operation
    def insertrightunit(self, position: int | None = None, *, dual: bool = False) -> FullMap:
        """The map with a unit leg, ``dual`` or not, at ``position``, which by default is the end.

        Between the codomain and the domain, the new leg joins the codomain. The packed array is shared.
        """
        return self._moved(self.space.insert_right_unit(position, dual), None)

    @operation
    def removeunit(self, index: int) -> FullMap:
        """The map without its leg ``index``, which must be a unit space. The packed array is shared."""
        return self._moved(self.space.remove_unit(index), None)
