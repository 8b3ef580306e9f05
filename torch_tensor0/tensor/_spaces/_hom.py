"""Spaces of maps. Legs count from 0, the codomain first."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from torch_tensor0.ops._arguments import as_int_within, frozen
from torch_tensor0.tensor._compiling import operation, portable
from torch_tensor0.tensor._spaces._vector_spaces import (
    ElementarySpace,
    ProductSpace,
    dim,
    dual_of,
    unit_space,
)
from torch_tensor0.tensor._symmetry._sectors import SectorType, unit_label
from torch_tensor0.tensor._value import Value, parsed

Side = ElementarySpace | Iterable[ElementarySpace]
_MAX_LEGS = 64


@portable
class HomSpace(Value):
    """The space of the symmetric maps from ``domain`` to ``codomain``. Make one with :func:`hom`.

    Legs count from 0, the codomain first. Indexing and iteration give the ``visible_legs``.

    Attributes:
        codomain, domain: Each side, as a :class:`ProductSpace`.
        sector_spec: The :class:`SectorType` of all its legs.
        numout, numin, numind: The number of legs in the codomain, in the domain, and in all.
    """

    codomain: ProductSpace
    domain: ProductSpace
    sector_spec: SectorType
    numout: int
    numin: int
    numind: int

    def __init__(self, codomain: ProductSpace, domain: ProductSpace) -> None:
        numind = len(codomain.spaces) + len(domain.spaces)
        if numind > _MAX_LEGS:
            raise ValueError(f"A HomSpace has at most {_MAX_LEGS} legs, got {numind}. Fuse some.")
        vars(self).update(
            _text=f"[{codomain.static_key}, {domain.static_key}]",
            codomain=codomain,
            domain=domain,
            sector_spec=codomain.sector_spec,
            numout=len(codomain.spaces),
            numin=len(domain.spaces),
            numind=numind,
        )

    @classmethod
    def _from_json(cls, content: Any) -> "HomSpace":
        codomain, domain = (parsed(ProductSpace, json.dumps(side)) for side in content)
        return hom(codomain, domain)

    @property
    @operation
    def dims(self) -> tuple[Any, ...]:
        """The dense dimension of each leg: an int, or for anyons a sum of quantum dimensions."""
        return tuple(map(dim, hom_factors(self)))

    @property
    @operation
    def visible_legs(self) -> tuple[ElementarySpace, ...]:
        """Each leg as a contraction sees it: the codomain's as they are, and the duals of the domain's."""
        return (*self.codomain.spaces, *map(dual_of, self.domain.spaces))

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
        """The space whose codomain has the legs ``p_codomain`` of this one, and its domain ``p_domain``."""
        return permuted_space(self, *as_permutation("permute", self, (p_codomain, p_domain)))

    @operation
    def flip(self, indices: int | Iterable[int]) -> "HomSpace":
        """The space in which the legs ``indices`` keep their sectors, and have the opposite ``is_dual``."""
        chosen = as_legs("flip", "indices", self, indices)
        factors = [leg.flip() if i in chosen else leg for i, leg in enumerate(hom_factors(self))]
        return hom_from_factors(self.sector_spec, factors, self.numout)

    @operation
    def insert_left_unit(self, position: int | None = None, dual: bool = False) -> "HomSpace":
        """The space with a unit leg, ``dual`` or not, at ``position``, which by default is the end.

        Between the codomain and the domain, the new leg joins the domain.
        """
        return self._with_unit("insertleftunit", position, dual, self.numout - 1)

    @operation
    def insert_right_unit(self, position: int | None = None, dual: bool = False) -> "HomSpace":
        """The space with a unit leg, ``dual`` or not, at ``position``, which by default is the end.

        Between the codomain and the domain, the new leg joins the codomain.
        """
        return self._with_unit("insertrightunit", position, dual, self.numout)

    @operation
    def remove_unit(self, index: int) -> "HomSpace":
        """The space without its leg ``index``, which must be a unit space."""
        (leg,) = as_legs("removeunit", "index", self, index)
        factors = list(hom_factors(self))
        if factors.pop(leg).sectors != ((unit_label(self.sector_spec), 1),):
            raise ValueError(f"removeunit: leg {leg} is {self[leg]!r}, and only a unit space can be removed.")
        return hom_from_factors(self.sector_spec, factors, self.numout - (leg < self.numout))

    def _with_unit(self, caller: str, position: int | None, dual: bool, last_in_codomain: int) -> "HomSpace":
        place = self.numind
        if position is not None:
            place = as_int_within(f"{caller}: position", position, 0, self.numind)
        factors = list(hom_factors(self))
        factors.insert(place, unit_space(self.sector_spec, dual=dual))
        return hom_from_factors(self.sector_spec, factors, self.numout + (place <= last_in_codomain))


@operation
def hom(codomain: Side, domain: Side, *, sector_type: SectorType | None = None) -> HomSpace:
    """The :class:`HomSpace` of the symmetric maps from ``domain`` to ``codomain``.

    Args:
        codomain, domain: Each is one leg, or any number of legs in a sequence.
        sector_type: The symmetry. It is needed only if both sides are empty.

    Example:
        >>> from torch_tensor0 import tensor as t0
        >>> half = t0.space(t0.SU2Irrep, {1: 1})
        >>> gates = t0.hom([half, half], [half, half])
        >>> gates.dims, t0.storage_dim(gates)  # One number for the singlet, and one for the triplet.
        ((2, 2, 2, 2), 2)
    """
    if sector_type is not None and not isinstance(sector_type, SectorType):
        raise TypeError(f"hom: sector_type must be a SectorType, such as U1Irrep, got {sector_type!r}.")
    sides = [tuple(side) if isinstance(side, Iterable) else (side,) for side in (codomain, domain)]
    products = [side.sector_spec for side in (codomain, domain) if isinstance(side, ProductSpace)]
    sector_type = sector_type or next(iter(products), None)
    for leg, factor in enumerate(sides[0] + sides[1]):
        if not isinstance(factor, ElementarySpace):
            raise TypeError(f"hom: leg {leg} is {factor!r}, not a space. Make one with space() or Vect.")
        sector_type = sector_type or factor.sector_spec
        if factor.sector_spec != sector_type:
            raise ValueError(
                f"hom: leg {leg} is {factor!r}, but the symmetry is {sector_type!r}. Use one for all legs."
            )
    if sector_type is None:
        raise ValueError("hom: both sides are empty, so the symmetry is not known. Pass sector_type.")
    return HomSpace(ProductSpace(sector_type, sides[0]), ProductSpace(sector_type, sides[1]))


torch.serialization.add_safe_globals([SectorType, ElementarySpace, ProductSpace, HomSpace])


def hom_factors(space: HomSpace) -> tuple[ElementarySpace, ...]:
    """The legs of the codomain and then of the domain. Unlike ``visible_legs``, it takes no duals."""
    return space.codomain.spaces + space.domain.spaces


def hom_from_factors(sector_type: SectorType, factors: Sequence[ElementarySpace], numout: int) -> HomSpace:
    """The space whose codomain has the first ``numout`` of ``factors``. Nothing is checked."""
    codomain = ProductSpace(sector_type, tuple(factors[:numout]))
    return HomSpace(codomain, ProductSpace(sector_type, tuple(factors[numout:])))


def permuted_space(space: HomSpace, out: tuple[int, ...], into: tuple[int, ...]) -> HomSpace:
    """The space with the legs ``out`` as its codomain and ``into`` as its domain. Nothing is checked."""
    factors, numout, family = hom_factors(space), space.numout, space.sector_spec
    above = tuple([factors[i] if i < numout else dual_of(factors[i]) for i in out])
    below = tuple([dual_of(factors[i]) if i < numout else factors[i] for i in into])
    return HomSpace(ProductSpace(family, above), ProductSpace(family, below))


def as_legs(caller: str, argument: str, space: HomSpace, indices: Any) -> tuple[int, ...]:
    """One leg of ``space``, or several distinct ones, as a user gave them."""
    listed = given if isinstance(given := frozen(indices), tuple | set) else [given]
    name = f"{caller}: each leg in {argument}"
    legs = tuple(as_int_within(name, index, 0, space.numind - 1) for index in listed)
    if len(set(legs)) < len(legs):
        raise ValueError(f"{caller}: {argument} names a leg twice: {legs}. Name each once.")
    return legs


def as_permutation(caller: str, space: HomSpace, p: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if not isinstance(p, Sequence) or len(p) != 2:
        raise TypeError(
            f"{caller}: p must be a pair: the legs of the new codomain and of the new domain. Got {p!r}."
        )
    out, into = (as_legs(caller, "p", space, side) for side in p)
    if sorted(out + into) != list(range(space.numind)):
        raise ValueError(f"{caller}: p must name each of the {space.numind} legs once, got {(out, into)}.")
    return out, into


def as_hom(caller: str, value: Any) -> HomSpace:
    if not isinstance(value, HomSpace):
        raise TypeError(
            f"{caller} takes a space of maps, got {value!r}. Make one with hom(codomain, domain)."
        )
    return value


def require_same_legs(caller: str, left: ProductSpace, right: ProductSpace, names: tuple[str, str]) -> None:
    if left == right:
        return
    if len(left) == len(right):
        for leg, (first, second) in enumerate(zip(left, right, strict=True)):
            if first != second:
                raise ValueError(
                    f"{caller}: leg {leg} of {names[0]} is {first!r}, but that of {names[1]} is "
                    f"{second!r}. They must be equal."
                )
    raise ValueError(
        f"{caller}: {names[0]} is {left!r} of {left.sector_spec!r}, but {names[1]} is {right!r} of "
        f"{right.sector_spec!r}. They must be equal; permute moves legs between the sides."
    )


def require_same_space(caller: str, left: HomSpace, right: HomSpace) -> None:
    if left != right:
        require_same_legs(caller, left.codomain, right.codomain, ("the first codomain", "the second"))
        require_same_legs(caller, left.domain, right.domain, ("the first domain", "the second"))


def require_square(caller: str, space: HomSpace) -> None:
    require_same_legs(caller, space.codomain, space.domain, ("the codomain", "the domain"))
