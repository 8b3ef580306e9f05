"""Spaces of maps. Legs count from 0, the codomain first."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch_tensor0.ops._arguments import as_int_within
from torch_tensor0.tensor._sectors import SectorType
from torch_tensor0.tensor._spaces import ElementarySpace, ProductSpace, dim, unit_space

Side = ElementarySpace | Iterable[ElementarySpace]
_MAX_LEGS = 64


@dataclass(frozen=True)
class HomSpace:
    """The maps from ``domain`` to ``codomain``.

    Indexing gives a visible leg: a domain's factor as its dual.
    """

    codomain: ProductSpace
    domain: ProductSpace

    @property
    def sector_spec(self) -> SectorType:
        return self.codomain.sector_spec

    @property
    def static_key(self) -> tuple[Any, ...]:
        return self.codomain.static_key, self.domain.static_key

    @property
    def numout(self) -> int:
        return len(self.codomain)

    @property
    def numin(self) -> int:
        return len(self.domain)

    @property
    def numind(self) -> int:
        return self.numout + self.numin

    @property
    def dims(self) -> tuple[int, ...]:
        return tuple(map(dim, self._factors))

    @property
    def visible_legs(self) -> tuple[ElementarySpace, ...]:
        return (*self.codomain, *(factor.dual() for factor in self.domain))

    def __len__(self) -> int:
        return self.numind

    def __getitem__(self, index: int) -> ElementarySpace:
        return self.visible_legs[index]

    def __iter__(self) -> Iterator[ElementarySpace]:
        return iter(self.visible_legs)

    def __repr__(self) -> str:
        return f"hom({self.codomain!r}, {self.domain!r})"

    def permute(self, p_codomain: Iterable[int], p_domain: Iterable[int]) -> "HomSpace":
        out, into = self._permutation((p_codomain, p_domain))
        legs = self.visible_legs
        return self._with([legs[i] for i in out] + [legs[i].dual() for i in into], len(out))

    def flip(self, indices: int | Iterable[int]) -> "HomSpace":
        chosen = self._legs("indices", indices)
        return self._with(
            [leg.flip() if i in chosen else leg for i, leg in enumerate(self._factors)], self.numout
        )

    def insert_left_unit(self, position: int | None = None, dual: bool = False) -> "HomSpace":
        """Between codomain and domain, the new leg joins the domain."""
        return self._with_unit(position, dual, self.numout - 1)

    def insert_right_unit(self, position: int | None = None, dual: bool = False) -> "HomSpace":
        """Between codomain and domain, the new leg joins the codomain."""
        return self._with_unit(position, dual, self.numout)

    def remove_unit(self, index: int) -> "HomSpace":
        (leg,), factors = self._legs("index", index), list(self._factors)
        if factors.pop(leg).sectors != ((self.sector_spec._unit, 1),):
            raise ValueError(f"Leg {leg} is {self[leg]!r}, and only a unit space can be removed.")
        return self._with(factors, self.numout - (leg < self.numout))

    @property
    def _factors(self) -> tuple[ElementarySpace, ...]:
        return self.codomain.spaces + self.domain.spaces

    def _with(self, factors: Sequence[ElementarySpace], numout: int) -> "HomSpace":
        return hom(factors[:numout], factors[numout:], sector_type=self.sector_spec)

    def _with_unit(self, position: int | None, dual: bool, last_in_codomain: int) -> "HomSpace":
        place = self.numind if position is None else as_int_within("position", position, 0, self.numind)
        factors = list(self._factors)
        factors.insert(place, unit_space(self.sector_spec, dual=dual))
        return self._with(factors, self.numout + (place <= last_in_codomain))

    def _legs(self, name: str, indices: Any) -> tuple[int, ...]:
        listed = indices if isinstance(indices, Iterable) else [indices]
        legs = tuple(as_int_within(f"each leg in {name}", index, 0, self.numind - 1) for index in listed)
        if len(set(legs)) < len(legs):
            raise ValueError(f"{name} names a leg twice: {legs}. Name each once.")
        return legs

    def _permutation(self, p: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
        if not isinstance(p, Sequence) or len(p) != 2:
            raise TypeError(
                f"p must be a pair: the legs of the new codomain and of the new domain. Got {p!r}."
            )
        out, into = (self._legs("p", side) for side in p)
        if sorted(out + into) != list(range(self.numind)):
            raise ValueError(f"p must name each of the {self.numind} legs once, got {(out, into)}.")
        return out, into


def hom(codomain: Side, domain: Side, *, sector_type: SectorType | None = None) -> HomSpace:
    """The space of maps. ``sector_type`` is needed only if both sides are empty."""
    sides = [(side,) if isinstance(side, ElementarySpace) else tuple(side) for side in (codomain, domain)]
    products = [side.sector_spec for side in (codomain, domain) if isinstance(side, ProductSpace)]
    family = sector_type or next(iter(products), None)
    for leg, factor in enumerate(sides[0] + sides[1]):
        if not isinstance(factor, ElementarySpace):
            raise TypeError(f"hom: leg {leg} is {factor!r}, not a space. Make one with space() or Vect.")
        family = family or factor.sector_spec
        if factor.sector_spec != family:
            raise ValueError(
                f"hom: leg {leg} is {factor!r}, but the symmetry is {family!r}. Use one for all legs."
            )
    if family is None:
        raise ValueError("hom: both sides are empty, so the symmetry is not known. Pass sector_type.")
    as_int_within("the number of legs", len(sides[0]) + len(sides[1]), 0, _MAX_LEGS)
    return HomSpace(ProductSpace(family, sides[0]), ProductSpace(family, sides[1]))
