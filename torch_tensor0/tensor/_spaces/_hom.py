"""Spaces of maps. Legs count from 0, the codomain first."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from torch_tensor0.ops._arguments import as_int_within, frozen
from torch_tensor0.tensor._compiling import operation, portable
from torch_tensor0.tensor._spaces._vector_spaces import ElementarySpace, ProductSpace, dim, unit_space
from torch_tensor0.tensor._symmetry._sectors import SectorType
from torch_tensor0.tensor._value import Value

Side = ElementarySpace | Iterable[ElementarySpace]
_MAX_LEGS = 64


@portable
class HomSpace(Value):
    """The maps from ``domain`` to ``codomain``.

    Indexing gives a visible leg: a domain's factor as its dual.
    """

    codomain: ProductSpace
    domain: ProductSpace
    sector_spec: SectorType
    numout: int
    numin: int
    numind: int
    _factors: tuple[ElementarySpace, ...]

    def __init__(self, codomain: ProductSpace, domain: ProductSpace) -> None:
        factors = codomain.spaces + domain.spaces
        if len(factors) > _MAX_LEGS:
            raise ValueError(f"A map has at most {_MAX_LEGS} legs, got {len(factors)}. Fuse some.")
        vars(self).update(
            _text=f"[{codomain._text}, {domain._text}]",
            codomain=codomain,
            domain=domain,
            sector_spec=codomain.sector_spec,
            numout=len(codomain.spaces),
            numin=len(domain.spaces),
            numind=len(factors),
            _factors=factors,
        )

    @classmethod
    def _from_json(cls, content: Any) -> "HomSpace":
        codomain, domain = map(ProductSpace._from_json, content)
        return hom(codomain, domain)

    @property
    def static_key(self) -> str:
        return self._text

    @property
    @operation
    def dims(self) -> tuple[int, ...]:
        return tuple(map(dim, self._factors))

    @property
    @operation
    def visible_legs(self) -> tuple[ElementarySpace, ...]:
        return (*self.codomain.spaces, *[factor._dual for factor in self.domain.spaces])

    def __len__(self) -> int:
        return self.numind

    def __getitem__(self, index: int) -> ElementarySpace:
        return self.visible_legs[index]

    def __iter__(self) -> Iterator[ElementarySpace]:
        return iter(self.visible_legs)

    def __repr__(self) -> str:
        return f"hom({self.codomain!r}, {self.domain!r})"

    @operation
    def permute(self, p_codomain: Iterable[int], p_domain: Iterable[int]) -> "HomSpace":
        return self._permuted(*self._permutation((p_codomain, p_domain)))

    @operation
    def flip(self, indices: int | Iterable[int]) -> "HomSpace":
        chosen = self._legs("indices", indices)
        return self._with(
            [leg.flip() if i in chosen else leg for i, leg in enumerate(self._factors)], self.numout
        )

    @operation
    def insert_left_unit(self, position: int | None = None, dual: bool = False) -> "HomSpace":
        """Between codomain and domain, the new leg joins the domain."""
        return self._with_unit(position, dual, self.numout - 1)

    @operation
    def insert_right_unit(self, position: int | None = None, dual: bool = False) -> "HomSpace":
        """Between codomain and domain, the new leg joins the codomain."""
        return self._with_unit(position, dual, self.numout)

    @operation
    def remove_unit(self, index: int) -> "HomSpace":
        (leg,), factors = self._legs("index", index), list(self._factors)
        if factors.pop(leg).sectors != ((self.sector_spec._unit, 1),):
            raise ValueError(f"Leg {leg} is {self[leg]!r}, and only a unit space can be removed.")
        return self._with(factors, self.numout - (leg < self.numout))

    def _permuted(self, out: tuple[int, ...], into: tuple[int, ...]) -> "HomSpace":
        legs = self.visible_legs
        return self._with([legs[i] for i in out] + [legs[i]._dual for i in into], len(out))

    def _with(self, factors: Sequence[ElementarySpace], numout: int) -> "HomSpace":
        family = self.sector_spec
        return HomSpace(
            ProductSpace(family, tuple(factors[:numout])), ProductSpace(family, tuple(factors[numout:]))
        )

    def _with_unit(self, position: int | None, dual: bool, last_in_codomain: int) -> "HomSpace":
        place = self.numind if position is None else as_int_within("position", position, 0, self.numind)
        factors = list(self._factors)
        factors.insert(place, unit_space(self.sector_spec, dual=dual))
        return self._with(factors, self.numout + (place <= last_in_codomain))

    def _legs(self, name: str, indices: Any) -> tuple[int, ...]:
        listed = given if isinstance(given := frozen(indices), tuple | set) else [given]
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


@operation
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
    return HomSpace(ProductSpace(family, sides[0]), ProductSpace(family, sides[1]))


torch.serialization.add_safe_globals([SectorType, ElementarySpace, ProductSpace, HomSpace])


def as_hom(value: Any) -> HomSpace:
    if not isinstance(value, HomSpace):
        raise TypeError(f"Expected a space of maps, got {value!r}. Make one with hom(codomain, domain).")
    return value


def require_same_legs(
    operation: str, left: ProductSpace, right: ProductSpace, names: tuple[str, str]
) -> None:
    if left == right:
        return
    if len(left) == len(right):
        for leg, (first, second) in enumerate(zip(left, right, strict=True)):
            if first != second:
                raise ValueError(
                    f"{operation}: leg {leg} of {names[0]} is {first!r}, but that of {names[1]} is "
                    f"{second!r}. They must be equal."
                )
    raise ValueError(
        f"{operation}: {names[0]} is {left!r} of {left.sector_spec!r}, but {names[1]} is {right!r} of "
        f"{right.sector_spec!r}. They must be equal; permute moves legs between the sides."
    )


def require_same_space(operation: str, left: HomSpace, right: HomSpace) -> None:
    if left != right:
        require_same_legs(operation, left.codomain, right.codomain, ("the first codomain", "the second"))
        require_same_legs(operation, left.domain, right.domain, ("the first domain", "the second"))


def require_square(operation: str, space: HomSpace) -> None:
    require_same_legs(operation, space.codomain, space.domain, ("the codomain", "the domain"))
