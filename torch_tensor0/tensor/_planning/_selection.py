"""Plans that keep some of the indices of a leg, as a truncation does."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate, groupby, product
from typing import NamedTuple

import numpy as np

from torch_tensor0.tensor._caches import cached
from torch_tensor0.tensor._planning._plans import Plan, _from_table
from torch_tensor0.tensor._planning._structure import segments_of, structure_of
from torch_tensor0.tensor._spaces._hom import HomSpace, hom
from torch_tensor0.tensor._spaces._vector_spaces import ElementarySpace, reduced_dim
from torch_tensor0.tensor._symmetry._sectors import Label


class Run(NamedTuple):
    """Neighbouring indices of one sector, and where they start in it before and after."""

    sector: Label
    old: int
    new: int
    length: int


class Selection(NamedTuple):
    """What is kept of a leg that is not dual."""

    old: ElementarySpace
    new: ElementarySpace
    runs: tuple[Run, ...]


def selection_of(leg: ElementarySpace, places: np.ndarray) -> Selection:
    """Keeps these ``places`` of a vector on ``leg``. Within a sector they stay in the order given."""
    starts = [0, *accumulate(count for _, count in leg.sectors)]
    sectors = np.searchsorted(starts, places, "right")
    order = sectors.argsort(kind="stable")
    # The gap that this leaves between sectors ends a run there.
    spaced = (places + sectors)[order]
    ends = [*(np.flatnonzero(spaced[1:] != spaced[:-1] + 1) + 1).tolist(), len(places)] if len(places) else []
    ordered, counts, runs = places[order].tolist(), dict[Label, int](), []
    for first, end in zip([0, *ends], ends, strict=False):
        number = bisect_right(starts, ordered[first]) - 1
        label = leg.sectors[number][0]
        runs.append(Run(label, ordered[first] - starts[number], counts.get(label, 0), end - first))
        counts[label] = counts.get(label, 0) + end - first
    return Selection(leg, ElementarySpace(leg.sector_spec, tuple(counts.items()), False), tuple(runs))


def _records(
    source: HomSpace, target: HomSpace, pairs: Iterator[tuple[Run | None, Run | None]]
) -> Iterator[tuple[int, ...]]:
    """A record for each pair of a run of rows and a run of columns. None stands for all of them."""
    before, after = structure_of(source).blocks, structure_of(target).blocks
    for rows, columns in pairs:
        sector = (rows or columns).sector  # type: ignore[union-attr]
        old, new = before[sector], after[sector]
        rows, columns = rows or Run(sector, 0, 0, old.rows), columns or Run(sector, 0, 0, old.columns)
        start = old.offset + rows.old * old.columns + columns.old
        end = new.offset + rows.new * new.columns + columns.new
        yield start, end, rows.length, columns.length, old.columns, 1, new.columns, 1


@cached
def selecting(space: HomSpace, selection: Selection, along: str) -> tuple[HomSpace, Plan]:
    """The space and the plan that keep the selected ``"rows"``, ``"columns"`` or ``"both"`` of each block."""
    _, leg, runs = selection
    target = hom(space.codomain if along == "columns" else leg, space.domain if along == "rows" else leg)
    pairs: Iterator[tuple[Run | None, Run | None]]
    if along == "both":
        by_sector = [list(group) for _, group in groupby(runs, lambda run: run.sector)]
        pairs = (pair for group in by_sector for pair in product(group, group))
    else:
        pairs = ((run, None) if along == "rows" else (None, run) for run in runs)
    sizes = structure_of(space).size, structure_of(target).size
    return target, _from_table(list(_records(space, target, pairs)), None, sizes)


@cached
def selecting_values(selection: Selection) -> Plan:
    """The plan that keeps the selected entries of a vector on the leg."""
    before, after = segments_of(selection.old), segments_of(selection.new)
    table = [
        (before[sector].start + old, after[sector].start + new, length, 1, 1)
        for sector, old, new, length in selection.runs
    ]
    return _from_table(table, None, (reduced_dim(selection.old), reduced_dim(selection.new)))
