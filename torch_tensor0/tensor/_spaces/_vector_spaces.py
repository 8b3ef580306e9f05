"""Graded vector spaces, and their products."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, partial, reduce
from typing import Any

from torch_tensor0.ops._arguments import as_int_within
from torch_tensor0.ops._caches import cached
from torch_tensor0.ops._library import native
from torch_tensor0.tensor._compiling import expect_maps, operation, portable
from torch_tensor0.tensor._symmetry._sectors import (
    Label,
    SectorType,
    Trivial,
    as_label,
    dual_label,
    label_dim,
    native_symmetry,
    sorted_labels,
    unit_label,
)
from torch_tensor0.tensor._value import Value

Table = tuple[tuple[Label, int], ...]
MAX_SIZE = 2**48
_SATURATED = 2**63 - 1  # Where native counts stop.


@portable
class ElementarySpace(Value):
    """One leg of a map: a degeneracy for each sector. Make one with :func:`space` or ``Vect``.

    Attributes:
        sector_spec: The :class:`SectorType` of its labels.
        sectors: Each label with its degeneracy. A dual space lists the duals of its labels, in their order.
        is_dual: Whether it is the dual of a space.
    """

    sector_spec: SectorType
    sectors: Table
    is_dual: bool
    _table: Table
    _native: "native.Leg"

    def __init__(self, family: SectorType, table: Table, is_dual: bool) -> None:
        expect_maps()
        leg = native.Leg(native_symmetry(family), table)
        self._fill(
            family,
            table,
            is_dual,
            f"[{family.static_key}, {json.dumps(table)}",
            leg.dual() if is_dual else leg,
        )

    def _fill(self, family: SectorType, table: Table, is_dual: bool, head: str, leg: "native.Leg") -> None:
        """``head`` is the part of the text that a space shares with its dual."""
        vars(self).update(
            _text=f"{head}, {'true' if is_dual else 'false'}]",
            sector_spec=family,
            sectors=leg.sectors() if is_dual else table,
            is_dual=is_dual,
            _table=table,
            _native=leg,
        )

    def __sizeof__(self) -> int:
        """The bytes of this space and its dual, whose tables take many times their text."""
        return 2000 + 20 * len(self._text)

    @classmethod
    def _from_json(cls, content: Any) -> "ElementarySpace":
        names, table, is_dual = content
        return space(SectorType(names), {tuple(label): count for label, count in table}, dual=is_dual)

    @operation
    def dual(self) -> "ElementarySpace":
        """The dual space, which is the one that this leg can be joined to."""
        return self._dual

    @cached_property
    def _dual(self) -> "ElementarySpace":
        other, head = object.__new__(ElementarySpace), self._text.rpartition(", ")[0]
        other._fill(self.sector_spec, self._table, not self.is_dual, head, self._native.dual())
        vars(other)["_dual"] = self
        return other

    @operation
    def flip(self) -> "ElementarySpace":
        """The space with the same labels and degeneracies, and the opposite ``is_dual``."""
        table = {dual_label(self.sector_spec, label): count for label, count in self._table}
        return sorted_space(self.sector_spec, table, not self.is_dual)

    def __repr__(self) -> str:
        flag = ", dual=True" * self.is_dual
        if self.sector_spec == Trivial:
            return f"Vect({dim(self)}{flag})"
        table = {label[0] if len(label) == 1 else label: count for label, count in self._table}
        return f"Vect[{self.sector_spec!r}]({table}{flag})"


@portable
class ProductSpace(Value):
    """The legs on one side of a map, as a sequence. :func:`hom` makes its ``codomain`` and ``domain``.

    Attributes:
        sector_spec: The :class:`SectorType` of all its legs.
        spaces: The legs, each an :class:`ElementarySpace`.
    """

    sector_spec: SectorType
    spaces: tuple[ElementarySpace, ...]

    def __init__(self, family: SectorType, spaces: tuple[ElementarySpace, ...]) -> None:
        expect_maps()
        text = f"[{family.static_key}, [{', '.join([factor.static_key for factor in spaces])}]]"
        vars(self).update(_text=text, sector_spec=family, spaces=spaces)

    @classmethod
    def _from_json(cls, content: Any) -> "ProductSpace":
        names, factors = content
        sector_type, spaces = SectorType(names), tuple(map(ElementarySpace._from_json, factors))
        if any(factor.sector_spec != sector_type for factor in spaces):
            raise ValueError("its legs have different symmetries.")
        return cls(sector_type, spaces)

    def __len__(self) -> int:
        return len(self.spaces)

    def __getitem__(self, index: int) -> ElementarySpace:
        return self.spaces[index]

    def __iter__(self) -> Iterator[ElementarySpace]:
        return iter(self.spaces)

    def __repr__(self) -> str:
        return repr(self.spaces)


Space = ElementarySpace | ProductSpace


def dual_of(leg: ElementarySpace) -> ElementarySpace:
    """``leg.dual()`` for planning code, which need not pay for a public operation."""
    return leg._dual


def labels_of(leg: ElementarySpace) -> tuple[Label, ...]:
    """The labels of ``leg.sectors``, without their degeneracies."""
    return tuple(dict(leg.sectors))


def without_degeneracies(leg: ElementarySpace) -> ElementarySpace:
    """``leg`` with one multiplet in each of its sectors."""
    return ElementarySpace(leg.sector_spec, tuple([(label, 1) for label, _ in leg._table]), leg.is_dual)


def sorted_space(
    sector_type: SectorType, table: Mapping[Label, int], is_dual: bool = False
) -> ElementarySpace:
    labels = sorted_labels(sector_type, [label for label, count in table.items() if count])
    return ElementarySpace(sector_type, tuple([(label, table[label]) for label in labels]), is_dual)


@operation
def space(sector_type: SectorType, sector_dims: Mapping[Any, int], *, dual: bool = False) -> ElementarySpace:
    """The :class:`ElementarySpace` with the given number of multiplets in each sector.

    Args:
        sector_type: The symmetry, such as ``U1Irrep`` or ``U1Irrep @ SU2Irrep``.
        sector_dims: The degeneracy of each sector, by label. A label of SU(2) is twice the spin.
        dual: Whether to return the dual of that space.

    Example:
        >>> from torch_tensor0 import tensor as t0
        >>> v = t0.space(t0.SU2Irrep, {0: 2, 1: 3})  # Two singlets and three doublets.
        >>> t0.dim(v), t0.reduced_dim(v)
        (8, 5)
    """
    if not isinstance(sector_type, SectorType) or not isinstance(sector_dims, Mapping):
        raise TypeError(
            "space takes a sector type such as U1Irrep and a mapping from labels to degeneracies, got "
            f"{sector_type!r} and {sector_dims!r}."
        )
    table = {}
    for sector, count in sector_dims.items():
        label = as_label("space", sector_type, sector)
        table[label] = as_int_within(f"space: the degeneracy of sector {sector}", count, 0, MAX_SIZE)
    if len(table) < len(sector_dims):
        raise ValueError(
            f"space: sector_dims names a sector of {sector_type!r} twice: {dict(sector_dims)}. Merge them."
        )
    return sorted_space(sector_type, table, bool(dual))


def ComplexSpace(dim: int = 0, *, dual: bool = False) -> ElementarySpace:
    """The space of dimension ``dim`` without symmetry, or with ``dual=True`` its dual."""
    return space(Trivial, {(): dim}, dual=dual)


class _Vect:
    """Makes a leg: ``Vect(dim)`` has no symmetry, and ``Vect[sector_type](sector_dims)`` is :func:`space`."""

    __module__ = "torch_tensor0.tensor"
    __call__ = staticmethod(ComplexSpace)

    def __reduce__(self) -> str:
        return "Vect"

    def __getitem__(self, sector_type: SectorType) -> Callable[..., ElementarySpace]:
        return partial(space, sector_type)


Vect = _Vect()


@operation
def unit_space(sector_type: SectorType, *, dual: bool = False) -> ElementarySpace:
    """The space of dimension 1 in the trivial sector of ``sector_type``, or with ``dual`` its dual."""
    return space(sector_type, {unit_label(sector_type): 1}, dual=dual)


def zero_space(sector_type: SectorType, *, dual: bool = False) -> ElementarySpace:
    """The space of ``sector_type`` that has no sectors, or with ``dual`` its dual."""
    return space(sector_type, {}, dual=dual)


def _factors_of(caller: str, value: Space) -> tuple[ElementarySpace, ...]:
    if not isinstance(value, Space):
        raise TypeError(f"{caller} takes a space or a product of spaces, got {value!r}.")
    return (value,) if isinstance(value, ElementarySpace) else value.spaces


def as_spaces(caller: str, given: Any) -> tuple[ElementarySpace, ...]:
    """One or more legs of one symmetry, as a user listed them."""
    legs = tuple(given) if isinstance(given, Iterable) else (given,)
    if not all(isinstance(leg, ElementarySpace) for leg in legs):
        raise TypeError(f"{caller} takes a space or a list of spaces, got {given!r}.")
    if not legs:
        raise ValueError(f"{caller}: there are no spaces, so the symmetry is not known. Pass at least one.")
    for leg in legs:
        if leg.sector_spec != legs[0].sector_spec:
            raise ValueError(f"{caller}: {legs[0]!r} and {leg!r} have different symmetries. Use one for all.")
    return legs


@operation
def dim(value: Space) -> Any:
    """The dense dimension of a space or a product of spaces, which counts every state of a multiplet.

    It is an int, except for anyons, whose quantum dimensions need not be whole.
    """
    return math.prod(
        sum(count * label_dim(factor.sector_spec, label) for label, count in factor.sectors)
        for factor in _factors_of("dim", value)
    )


@operation
def reduced_dim(value: Space) -> int:
    """The sum of a space's degeneracies or, for a product of spaces, the product of those sums."""
    return math.prod(
        sum(count for _, count in factor.sectors) for factor in _factors_of("reduced_dim", value)
    )


def sector_spec(value: Any) -> SectorType:
    """The :class:`SectorType` of a space, a product of spaces or a space of maps."""
    return value.sector_spec


@cached
def fusion_of(side: ProductSpace) -> "native.Fusion":
    """All the ways in which the legs of ``side`` fuse, from left to right."""
    return native.Fusion(native_symmetry(side.sector_spec), [factor._native for factor in side.spaces])


@operation
def fuse(value: Space | Iterable[ElementarySpace]) -> ElementarySpace:
    """The single leg, not dual, that is isomorphic to a space, a product of spaces or a list of legs."""
    factors = _factors_of("fuse", value) if isinstance(value, Space) else as_spaces("fuse", value)
    sector_type = (value if isinstance(value, Space) else factors[0]).sector_spec
    table = fusion_of(ProductSpace(sector_type, factors)).sectors()
    if _SATURATED in dict(table).values():
        raise ValueError(f"fuse: {value!r} fuses to a degeneracy of 2^63 or more. Use smaller spaces.")
    return ElementarySpace(sector_type, table, False)


def _paired(
    caller: str, left: Space, right: Space, table_of: Callable[[Any], Table]
) -> dict[Label, tuple[int, int]]:
    """The degeneracies of each sector in the tables of both spaces."""
    first, second = dict(table_of(left)), dict(table_of(right))
    if left.sector_spec != right.sector_spec:
        raise ValueError(f"{caller}: {left!r} and {right!r} have different symmetries. Use one for both.")
    return {label: (first.get(label, 0), second.get(label, 0)) for label in first | second}


def _combined(
    caller: str, left: ElementarySpace, right: ElementarySpace, rule: Callable[[Any], int]
) -> ElementarySpace:
    as_spaces(caller, (left, right))
    if left.is_dual != right.is_dual:
        raise ValueError(f"{caller}: only one of {left!r} and {right!r} is dual. Use flip() on it.")
    pairs = _paired(caller, left, right, lambda value: value._table)
    return sorted_space(left.sector_spec, {label: rule(pair) for label, pair in pairs.items()}, left.is_dual)


@operation
def direct_sum(
    left: ElementarySpace | Iterable[ElementarySpace],
    right: ElementarySpace | None = None,
    *others: ElementarySpace,
) -> ElementarySpace:
    """The space whose degeneracies are the sums of those of several spaces, all dual or none.

    The spaces are separate arguments, or one list.
    """
    is_listed = right is None and not others
    summands = as_spaces("direct_sum", left if is_listed else (left, right, *others))
    return reduce(lambda total, summand: _combined("direct_sum", total, summand, sum), summands)


@operation
def infimum(left: ElementarySpace, right: ElementarySpace) -> ElementarySpace:
    """The space with the smaller degeneracy, sector by sector, of two spaces, both dual or neither."""
    return _combined("infimum", left, right, min)


@operation
def supremum(left: ElementarySpace, right: ElementarySpace) -> ElementarySpace:
    """The space with the larger degeneracy, sector by sector, of two spaces, both dual or neither."""
    return _combined("supremum", left, right, max)


def _fused_pairs(caller: str, left: Space, right: Space) -> Iterable[tuple[int, int]]:
    return _paired(caller, left, right, lambda value: fuse(value).sectors).values()


@operation
def is_monomorphic(left: Space, right: Space) -> bool:
    """Whether ``left`` fits in ``right``: once both are fused, none of its degeneracies is larger."""
    return all(a <= b for a, b in _fused_pairs("is_monomorphic", left, right))


@operation
def is_epimorphic(left: Space, right: Space) -> bool:
    """Whether ``left`` covers ``right``: once both are fused, none of its degeneracies is smaller."""
    return all(a >= b for a, b in _fused_pairs("is_epimorphic", left, right))


@operation
def is_isomorphic(left: Space, right: Space) -> bool:
    """Whether two spaces, or products of spaces, fuse to the same sectors with the same degeneracies."""
    return all(a == b for a, b in _fused_pairs("is_isomorphic", left, right))
