"""The spaces of the factors of a map, and the plans that cut them down to the values that are kept."""

from bisect import bisect_right
from itertools import accumulate, pairwise, product
from typing import NamedTuple

import numpy as np

from torch_tensor0.ops._caches import cached
from torch_tensor0.tensor._planning._plans import Plan, plan_from_table
from torch_tensor0.tensor._planning._structure import shapes_of, structure_of
from torch_tensor0.tensor._spaces._hom import HomSpace
from torch_tensor0.tensor._spaces._vector_spaces import ElementarySpace, ProductSpace


class Run(NamedTuple):
    """Neighbouring values of one block, and where they start in it before and after a cut."""

    old: int
    new: int
    length: int


@cached
def bond_of(space: HomSpace) -> ElementarySpace:
    """The new leg of a compact factorisation: in each sector, the shorter side of the block."""
    table = tuple(zip(structure_of(space).blocks, map(min, shapes_of(space)), strict=True))
    return ElementarySpace(space.sector_spec, table, False)


def require_same_symmetry(wanted: ElementarySpace, space: HomSpace | ElementarySpace) -> None:
    """Refuses a rule's space that has another symmetry than the map's."""
    if wanted.sector_spec != space.sector_spec:
        raise ValueError(f"trunc: the space is {wanted!r}, but the map's symmetry is {space.sector_spec!r}.")


@cached
def bond_within(space: HomSpace, wanted: ElementarySpace) -> ElementarySpace:
    """The new leg of a compact factorisation, with no more in any sector than ``wanted`` has."""
    require_same_symmetry(wanted, space)
    most = dict(wanted.sectors)
    table = [(label, min(rank, most[label])) for label, rank in bond_of(space).sectors if label in most]
    return ElementarySpace(space.sector_spec, tuple(table), False)


def factor_spaces(space: HomSpace, bond: ElementarySpace) -> tuple[HomSpace, HomSpace]:
    """The spaces of the left and the right factor of a map in ``space``, which ``bond`` joins."""
    between = ProductSpace(space.sector_spec, (bond,))
    return HomSpace(space.codomain, between), HomSpace(between, space.domain)


def _runs(ranks: list[int], places: np.ndarray) -> list[list[Run]]:
    """The runs of each block. Within a block, values stay in the order of ``places``."""
    starts = [0, *accumulate(ranks)]
    runs: list[list[Run]] = [[] for _ in ranks]
    listed = places.tolist()
    breaks = [0, *(np.flatnonzero(places[1:] != places[:-1] + 1) + 1).tolist(), len(listed)]
    for first, end in pairwise(breaks):
        while first < end:
            block = bisect_right(starts, listed[first]) - 1
            length = min(end - first, starts[block + 1] - listed[first])
            earlier = runs[block][-1].new + runs[block][-1].length if runs[block] else 0
            runs[block].append(Run(listed[first] - starts[block], earlier, length))
            first += length
    return runs


class Cut:
    """What a truncation keeps of the packed factors of a map.

    Attributes:
        bond: The new leg.
        left_space, right_space: The spaces of the factors on it.
        left, right: The plans that keep columns of the left factor, and rows of the right one.
        kept, dropped: Places in the packed values. The first are in the order of the new leg.
    """

    def __init__(self, space: HomSpace, places: np.ndarray) -> None:
        self._shapes = shapes_of(space)
        ranks = list(map(min, self._shapes))
        self._runs = _runs(ranks, places)
        self._counts = [runs[-1].new + runs[-1].length if runs else 0 for runs in self._runs]
        table = [pair for pair in zip(structure_of(space).blocks, self._counts, strict=True) if pair[1]]
        self.bond = ElementarySpace(space.sector_spec, tuple(table), False)
        self.left_space, self.right_space = factor_spaces(space, self.bond)
        self.left, self.right = self._plan(cuts_rows=False), self._plan(cuts_columns=False)
        self.kept = places[np.searchsorted(np.cumsum(ranks), places, "right").argsort(kind="stable")]
        is_dropped = np.ones(sum(ranks), bool)
        is_dropped[places] = False
        self.dropped = np.flatnonzero(is_dropped)

    def mixing(self) -> Plan:
        """The plan that keeps rows and columns of a matrix on the leg."""
        return self._plan()

    def _plan(self, cuts_rows: bool = True, cuts_columns: bool = True) -> Plan:
        """A side that is cut is the leg. Any other is that of the block, and is kept whole."""
        records, start, end = [], 0, 0
        for (rows, columns), runs, count in zip(self._shapes, self._runs, self._counts, strict=True):
            rank = min(rows, columns)
            height, new_height, down = (rank, count, runs) if cuts_rows else (rows, rows, [(0, 0, rows)])
            width, new_width, across = (
                (rank, count, runs) if cuts_columns else (columns, columns, [(0, 0, columns)])
            )
            for (row, new_row, tall), (column, new_column, wide) in product(down, across):
                offsets = start + row * width + column, end + new_row * new_width + new_column
                records.append((*offsets, tall, wide, width, 1, new_width, 1))
            start += height * width
            end += new_height * new_width
        return plan_from_table(records, None, (start, end))

    def __sizeof__(self) -> int:
        held = (self.bond, self.left, self.right, self.kept, self.dropped)
        return 2000 + 300 * len(self._runs) + sum([part.__sizeof__() for part in held])


@cached
def _cut(space: HomSpace, places: bytes) -> Cut:
    return Cut(space, np.frombuffer(places, np.int64))


def cut_of(space: HomSpace, places: np.ndarray) -> Cut:
    """The cut that keeps these ``places`` of the packed values of a map in ``space``."""
    return _cut(space, places.astype(np.int64, copy=False).tobytes())
