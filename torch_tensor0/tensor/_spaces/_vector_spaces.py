"""Graded vector spaces, and their products."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

from torch_tensor0.ops._arguments import as_int_within
from torch_tensor0.tensor._caches import cached
from torch_tensor0.tensor._compiling import operation, portable
from torch_tensor0.tensor._symmetry._sectors import Label, SectorType, Trivial
from torch_tensor0.tensor._value import Value

Table = tuple[tuple[Label, int], ...]
MAX_SIZE = 2**48
_MAX_FUSIONS = 1 << 20


@portable
class ElementarySpace(Value):
    """A degeneracy for each sector, and a flag. Make one with :func:`space` or ``Vect``.

    Attributes:
        sectors: Each label with its degeneracy. A dual space lists the duals of its labels, in their order.
    """

    sector_spec: SectorType
    sectors: Table
    is_dual: bool
    _table: Table
    _labels: tuple[Label, ...]  # Those of ``sectors``.

    def __init__(self, family: SectorType, table: Table, is_dual: bool) -> None:
        sectors = tuple([(family._dual(label), count) for label, count in table]) if is_dual else table
        vars(self).update(
            _text=f"[{family._text}, {json.dumps(table)}, {'true' if is_dual else 'false'}]",
            sector_spec=family,
            sectors=sectors,
            is_dual=is_dual,
            _table=table,
            _labels=tuple([label for label, _ in sectors]),
        )

    @classmethod
    def _from_json(cls, content: Any) -> "ElementarySpace":
        family, table, is_dual = content
        return space(SectorType(family), {tuple(label): count for label, count in table}, dual=is_dual)

    @property
    def static_key(self) -> str:
        return self._text

    @operation
    def dual(self) -> "ElementarySpace":
        return self._dual

    @cached_property
    def _dual(self) -> "ElementarySpace":
        other = ElementarySpace(self.sector_spec, self._table, not self.is_dual)
        vars(other)["_dual"] = self
        return other

    @operation
    def flip(self) -> "ElementarySpace":
        """The same ``sectors`` under the opposite flag."""
        table = {self.sector_spec._dual(label): count for label, count in self._table}
        return sorted_space(self.sector_spec, table, not self.is_dual)

    def __repr__(self) -> str:
        flag = ", dual=True" * self.is_dual
        if self.sector_spec == Trivial:
            return f"Vect({dim(self)}{flag})"
        table = {label[0] if len(label) == 1 else label: count for label, count in self._table}
        return f"Vect[{self.sector_spec!r}]({table}{flag})"


@portable
class ProductSpace(Value):
    """The legs on one side of a map."""

    sector_spec: SectorType
    spaces: tuple[ElementarySpace, ...]

    def __init__(self, family: SectorType, spaces: tuple[ElementarySpace, ...]) -> None:
        text = f"[{family._text}, [{', '.join([factor._text for factor in spaces])}]]"
        vars(self).update(_text=text, sector_spec=family, spaces=spaces)

    @classmethod
    def _from_json(cls, content: Any) -> "ProductSpace":
        names, factors = content
        family, spaces = SectorType(names), tuple(map(ElementarySpace._from_json, factors))
        if any(factor.sector_spec != family for factor in spaces):
            raise ValueError("its legs have different symmetries.")
        return cls(family, spaces)

    @property
    def static_key(self) -> str:
        return self._text

    def __len__(self) -> int:
        return len(self.spaces)

    def __getitem__(self, index: int) -> ElementarySpace:
        return self.spaces[index]

    def __iter__(self) -> Iterator[ElementarySpace]:
        return iter(self.spaces)

    def __repr__(self) -> str:
        return repr(self.spaces)


Space = ElementarySpace | ProductSpace


def sorted_space(family: SectorType, table: Mapping[Label, int], is_dual: bool = False) -> ElementarySpace:
    labels = sorted((label for label, count in table.items() if count), key=family._order)
    return ElementarySpace(family, tuple((label, table[label]) for label in labels), is_dual)


@operation
def space(sector_type: SectorType, sector_dims: Mapping[Any, int], *, dual: bool = False) -> ElementarySpace:
    """The space with these degeneracies, or with ``dual=True`` its dual."""
    if not isinstance(sector_type, SectorType) or not isinstance(sector_dims, Mapping):
        raise TypeError(
            "space takes a family such as U1Irrep and a mapping from labels to degeneracies, got "
            f"{sector_type!r} "
            f"and {sector_dims!r}."
        )
    table = {
        sector_type._label(label): as_int_within(f"the degeneracy of sector {label}", count, 0, MAX_SIZE)
        for label, count in sector_dims.items()
    }
    if len(table) < len(sector_dims):
        raise ValueError(
            f"sector_dims names a sector of {sector_type!r} twice: {dict(sector_dims)}. Merge them."
        )
    return sorted_space(sector_type, table, bool(dual))


def ComplexSpace(dim: int = 0, *, dual: bool = False) -> ElementarySpace:
    """A space without symmetry."""
    return space(Trivial, {(): dim}, dual=dual)


class _Vect:
    """``Vect(dim)`` is :func:`ComplexSpace`, and ``Vect[sector_type](sector_dims)`` is :func:`space`."""

    __module__ = "torch_tensor0.tensor"
    __call__ = staticmethod(ComplexSpace)

    def __reduce__(self) -> str:
        return "Vect"

    def __getitem__(self, sector_type: SectorType) -> Callable[..., ElementarySpace]:
        return partial(space, sector_type)


Vect = _Vect()


@operation
def unit_space(sector_type: SectorType, *, dual: bool = False) -> ElementarySpace:
    return space(sector_type, {sector_type._unit: 1}, dual=dual)


def zero_space(sector_type: SectorType, *, dual: bool = False) -> ElementarySpace:
    return space(sector_type, {}, dual=dual)


def factors_of(value: Space) -> tuple[ElementarySpace, ...]:
    if not isinstance(value, Space):
        raise TypeError(f"Expected a space or a product of spaces, got {value!r}.")
    return (value,) if isinstance(value, ElementarySpace) else value.spaces


@operation
def dim(value: Space) -> int:
    """The dense dimension."""
    return math.prod(
        sum(count * factor.sector_spec._dim(label) for label, count in factor.sectors)
        for factor in factors_of(value)
    )


@operation
def reduced_dim(value: Space) -> int:
    """The sum of the degeneracies."""
    return math.prod(sum(count for _, count in factor.sectors) for factor in factors_of(value))


def sector_spec(value: Any) -> SectorType:
    return value.sector_spec


def check_fusions(count: int) -> None:
    if count > _MAX_FUSIONS:
        raise ValueError(
            f"This space has over {_MAX_FUSIONS} fusion trees. Fuse some legs, or drop some sectors."
        )


@cached(4096)
def fused_degeneracies(family: SectorType, tables: tuple[Table, ...]) -> dict[Label, int]:
    """In the order of sectors."""
    if not tables:
        return {family._unit: 1}
    earlier, found = fused_degeneracies(family, tables[:-1]), dict[Label, int]()
    check_fusions(len(earlier) * len(tables[-1]))
    for left, rows in earlier.items():
        for right, count in tables[-1]:
            for coupled in family._fuse(left, right):
                found[coupled] = found.get(coupled, 0) + rows * count
    return {label: found[label] for label in sorted(found, key=family._order)}


@operation
def fuse(value: Space) -> ElementarySpace:
    """The one space, not dual, that is isomorphic to ``value``."""
    tables = tuple(factor.sectors for factor in factors_of(value))
    return ElementarySpace(
        value.sector_spec, tuple(fused_degeneracies(value.sector_spec, tables).items()), False
    )


def _paired(left: Space, right: Space, tables: Callable[[Any], Table]) -> dict[Label, tuple[int, int]]:
    first, second = dict(tables(left)), dict(tables(right))
    if left.sector_spec != right.sector_spec:
        raise ValueError(f"{left!r} and {right!r} have different symmetries. Build both on one family.")
    return {label: (first.get(label, 0), second.get(label, 0)) for label in first | second}


def _combined(left: ElementarySpace, right: ElementarySpace, rule: Callable[[Any], int]) -> ElementarySpace:
    if left.is_dual != right.is_dual:
        raise ValueError(f"Only one of {left!r} and {right!r} is dual. Use flip() on it.")
    pairs = _paired(left, right, lambda value: value._table)
    return sorted_space(left.sector_spec, {label: rule(pair) for label, pair in pairs.items()}, left.is_dual)


@operation
def direct_sum(left: ElementarySpace, right: ElementarySpace) -> ElementarySpace:
    return _combined(left, right, sum)


@operation
def infimum(left: ElementarySpace, right: ElementarySpace) -> ElementarySpace:
    return _combined(left, right, min)


@operation
def supremum(left: ElementarySpace, right: ElementarySpace) -> ElementarySpace:
    return _combined(left, right, max)


@operation
def is_monomorphic(left: Space, right: Space) -> bool:
    """Whether ``left`` fits in ``right``, sector by sector."""
    return all(a <= b for a, b in _paired(left, right, lambda value: fuse(value).sectors).values())


def is_epimorphic(left: Space, right: Space) -> bool:
    return is_monomorphic(right, left)


def is_isomorphic(left: Space, right: Space) -> bool:
    return is_monomorphic(left, right) and is_monomorphic(right, left)
