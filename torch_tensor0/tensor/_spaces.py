"""Graded vector spaces, and their products."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from torch_tensor0.ops._arguments import as_int_within
from torch_tensor0.tensor._sectors import Label, SectorType, Trivial

Table = tuple[tuple[Label, int], ...]


@dataclass(frozen=True)
class ElementarySpace:
    """A degeneracy for each sector, and a flag. Make one with :func:`space` or ``Vect``."""

    sector_spec: SectorType
    _table: Table
    is_dual: bool

    @cached_property
    def sectors(self) -> Table:
        """Each label with its degeneracy. A dual space lists the duals of its labels, in their order."""
        dual = self.sector_spec._dual
        return tuple((dual(label), count) for label, count in self._table) if self.is_dual else self._table

    @property
    def static_key(self) -> tuple[Any, ...]:
        return self.sector_spec._components, self._table, self.is_dual

    def dual(self) -> "ElementarySpace":
        return ElementarySpace(self.sector_spec, self._table, not self.is_dual)

    def flip(self) -> "ElementarySpace":
        """The same ``sectors`` under the opposite flag."""
        table = {self.sector_spec._dual(label): count for label, count in self._table}
        return _sorted(self.sector_spec, table, not self.is_dual)

    def __repr__(self) -> str:
        table = {label[0] if len(label) == 1 else label: count for label, count in self._table}
        return f"Vect[{self.sector_spec!r}]({table}{', dual=True' * self.is_dual})"


@dataclass(frozen=True)
class ProductSpace:
    """The legs on one side of a map."""

    sector_spec: SectorType
    spaces: tuple[ElementarySpace, ...]

    @property
    def static_key(self) -> tuple[Any, ...]:
        return self.sector_spec._components, tuple(factor.static_key for factor in self.spaces)

    def __len__(self) -> int:
        return len(self.spaces)

    def __getitem__(self, index: int) -> ElementarySpace:
        return self.spaces[index]

    def __iter__(self) -> Iterator[ElementarySpace]:
        return iter(self.spaces)

    def __repr__(self) -> str:
        return repr(self.spaces)


Space = ElementarySpace | ProductSpace


def _sorted(family: SectorType, table: Mapping[Label, int], is_dual: bool) -> ElementarySpace:
    labels = sorted((label for label, count in table.items() if count), key=family._order)
    return ElementarySpace(family, tuple((label, table[label]) for label in labels), is_dual)


def space(sector_type: SectorType, sector_dims: Mapping[Any, int], *, dual: bool = False) -> ElementarySpace:
    """The space with these degeneracies, or with ``dual=True`` its dual."""
    if not isinstance(sector_type, SectorType) or not isinstance(sector_dims, Mapping):
        raise TypeError(
            "space takes a family such as U1Irrep and a mapping from labels to degeneracies, got "
            f"{sector_type!r} "
            f"and {sector_dims!r}."
        )
    table = {
        sector_type._label(label): as_int_within(f"the degeneracy of sector {label}", count, 0, 2**48)
        for label, count in sector_dims.items()
    }
    if len(table) < len(sector_dims):
        raise ValueError(
            f"sector_dims names a sector of {sector_type!r} twice: {dict(sector_dims)}. Merge them."
        )
    return _sorted(sector_type, table, bool(dual))


def ComplexSpace(dim: int = 0, *, dual: bool = False) -> ElementarySpace:
    """A space without symmetry."""
    return space(Trivial, {(): dim}, dual=dual)


class _Vect:
    """``Vect(dim)`` is :func:`ComplexSpace`, and ``Vect[sector_type](sector_dims)`` is :func:`space`."""

    __call__ = staticmethod(ComplexSpace)

    def __getitem__(self, sector_type: SectorType) -> Callable[..., ElementarySpace]:
        return partial(space, sector_type)


Vect = _Vect()


def unit_space(sector_type: SectorType, *, dual: bool = False) -> ElementarySpace:
    return space(sector_type, {sector_type._unit: 1}, dual=dual)


def zero_space(sector_type: SectorType, *, dual: bool = False) -> ElementarySpace:
    return space(sector_type, {}, dual=dual)


def factors_of(value: Space) -> tuple[ElementarySpace, ...]:
    if not isinstance(value, Space):
        raise TypeError(f"Expected a space or a product of spaces, got {value!r}.")
    return (value,) if isinstance(value, ElementarySpace) else value.spaces


def dim(value: Space) -> int:
    """The dense dimension."""
    return math.prod(
        sum(count * factor.sector_spec._dim(label) for label, count in factor.sectors)
        for factor in factors_of(value)
    )


def reduced_dim(value: Space) -> int:
    """The sum of the degeneracies."""
    return math.prod(sum(count for _, count in factor.sectors) for factor in factors_of(value))


def sector_spec(value: Any) -> SectorType:
    return value.sector_spec


def fuse(value: Space) -> ElementarySpace:
    """The one space, not dual, that is isomorphic to ``value``."""
    factors, family = factors_of(value), value.sector_spec
    table = Counter({family._unit: 1})
    for factor in factors:
        earlier, table = table, Counter()
        for left, rows in earlier.items():
            for right, count in factor.sectors:
                table.update(dict.fromkeys(family._fuse(left, right), rows * count))
    return _sorted(family, table, False)


def _paired(left: Space, right: Space, tables: Callable[[Any], Table]) -> dict[Label, tuple[int, int]]:
    first, second = dict(tables(left)), dict(tables(right))
    if left.sector_spec != right.sector_spec:
        raise ValueError(f"{left!r} and {right!r} have different symmetries. Build both on one family.")
    return {label: (first.get(label, 0), second.get(label, 0)) for label in first | second}


def _combined(left: ElementarySpace, right: ElementarySpace, rule: Callable[[Any], int]) -> ElementarySpace:
    if left.is_dual != right.is_dual:
        raise ValueError(f"Only one of {left!r} and {right!r} is dual. Use flip() on it.")
    pairs = _paired(left, right, lambda value: value._table)
    return _sorted(left.sector_spec, {label: rule(pair) for label, pair in pairs.items()}, left.is_dual)


def direct_sum(left: ElementarySpace, right: ElementarySpace) -> ElementarySpace:
    return _combined(left, right, sum)


def infimum(left: ElementarySpace, right: ElementarySpace) -> ElementarySpace:
    return _combined(left, right, min)


def supremum(left: ElementarySpace, right: ElementarySpace) -> ElementarySpace:
    return _combined(left, right, max)


def is_monomorphic(left: Space, right: Space) -> bool:
    """Whether ``left`` fits in ``right``, sector by sector."""
    return all(a <= b for a, b in _paired(left, right, lambda value: fuse(value).sectors).values())


def is_epimorphic(left: Space, right: Space) -> bool:
    return is_monomorphic(right, left)


def is_isomorphic(left: Space, right: Space) -> bool:
    return is_monomorphic(left, right) and is_monomorphic(right, left)
