"""Makes one edge of those that ask the same question on different dates, as a loop over dates writes them.

What differs among them, such as a level, is read from a table by the column. The size of a step then follows
the number of questions, and not that of the dates.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from torch_tensor0.engine.ir._arrays import constants, gather, join
from torch_tensor0.engine.ir._expr import Expr, lift, node, operands_first, with_operands
from torch_tensor0.engine.ir._opcodes import MARKS
from torch_tensor0.engine.ir._program import Program
from torch_tensor0.engine.ir._sharing import Sharing, instruction_of
from torch_tensor0.engine.jumps._candidates import Watched, Window
from torch_tensor0.engine.jumps._dates import Dates
from torch_tensor0.engine.jumps._edges import Edge, Gates
from torch_tensor0.engine.jumps._spreads import all_of


class Hinted(NamedTuple):
    """An edge, with the flags that have to hold or to fail for it to matter."""

    edge: Edge
    hints: Gates


def merged_across_dates(
    program: Program, hinted: Sequence[Hinted], dates: Dates
) -> tuple[Program, list[Hinted]]:
    """``program`` with the same values and fewer edges, and those edges."""
    groups = _alike(hinted, dates)
    if not groups:
        return program, list(hinted)
    shared = Sharing(program.roots())
    for group in groups:
        flag = _by_column({column: own.edge.flag for column, own in group.items()}, dates, shared)
        shared.replaced |= {own.edge.flag: flag for own in group.values()}
    merged = {own.edge.flag for group in groups for own in group.values()}
    found = [_rebuilt(own, shared) for own in hinted if own.edge.flag not in merged]
    found += [
        _as_one({k: _rebuilt(own, shared) for k, own in group.items()}, dates, shared) for group in groups
    ]
    return replace(program, noted={number: shared(x) for number, x in program.noted.items()}), found


def on_this_date(watched: Watched, dates: Dates) -> Watched:
    """``watched`` at the present column, from a window and a stake with entries for all its own columns."""
    edge, window, hints, stakes = watched
    if not edge.columns:
        return watched
    place = _place_among(edge.columns, dates)
    spread, sign, atom, share, stake = (gather(table, place) for table in (*window[:4], stakes))
    return Watched(edge, Window(spread, sign, atom, share, window.rounding), hints, stake)


def _alike(hinted: Sequence[Hinted], dates: Dates) -> list[dict[int, Hinted]]:
    """Groups of edges that differ in their invariants alone, by the one column at which each is compared."""
    flags = {own.edge.flag for own in hinted}
    places = Counter(own.edge.flag for own in hinted)
    shapes: dict[tuple[Any, ...], int] = {}
    groups: dict[tuple[int, int], dict[int, Hinted]] = {}
    seen: Counter[tuple[int, int]] = Counter()
    for own in hinted:
        edge = own.edge
        if edge.section != "observe" or edge.is_chance or edge.flag.size > 1 or places[edge.flag] > 1:
            continue
        due = dates.by_column(all_of(dates.schedule(edge.gates)))
        values = operands_first([edge.flag])
        if due is None or np.count_nonzero(due) != 1 or not flags.isdisjoint(values[:-1]):
            continue
        shape_of: dict[Expr, int] = {}
        for value in values:
            key = (*instruction_of(value), *map(shape_of.get, value.operands))
            shape_of[value] = shapes.setdefault(() if _is_tabulated(value) else key, len(shapes))
        shape, column = shape_of[edge.flag], int(due.argmax())
        groups.setdefault((shape, seen[shape, column]), {})[column] = own
        seen[shape, column] += 1
    return [group for group in groups.values() if len(group) > 1]


def _is_tabulated(value: Expr) -> bool:
    """Constants and marks stay where they are, as the rules of solving and of derivatives look for them."""
    return not value.varies and value.size == 1 and value.op not in ("constant", *MARKS)


def _rebuilt(own: Hinted, shared: Sharing) -> Hinted:
    """The edge and its hints, reading the merged flags in place of those of single dates."""
    edge, hints = own
    if edge.section != "observe":
        return own
    gates, hints = ({shared(flag): side for flag, side in old.items()} for old in (edge.gates, hints))
    return Hinted(Edge(shared(edge.flag), edge.section, gates), hints)


def _by_column(values: Mapping[int, Expr], dates: Dates, shared: Sharing) -> Expr:
    """One value for ``values`` of one shape, which is each of them at its column."""
    new: dict[tuple[int, ...], Expr] = {}
    pending = [tuple(values.values())]
    while pending:
        versions = pending[-1]
        name, first = tuple(map(id, versions)), versions[0]
        operands = list(zip(*(version.operands for version in versions), strict=False))
        missing = [own for own in operands if tuple(map(id, own)) not in new]
        if len(set(name)) == 1:
            new[name] = first
        elif _is_tabulated(first):
            new[name] = _tabulated(dict(zip(values, versions, strict=True)), dates)
        elif missing:
            pending += missing
            continue
        else:
            new[name] = with_operands(first, [new[tuple(map(id, own))] for own in operands])
        pending.pop()
    return shared(new[tuple(map(id, values.values()))])


def _tabulated(values: Mapping[int, Expr], dates: Dates) -> Expr:
    """The invariant of the present column, among those that ``values`` has."""
    columns = sorted(values)
    return gather(join(values[column] for column in columns), _place_among(columns, dates))


def _place_among(columns: Sequence[int], dates: Dates) -> Expr:
    """The position of the present column among these rising ``columns``."""
    if columns[-1] - columns[0] < len(columns):
        return node("column") - columns[0]
    places = np.searchsorted(columns, np.arange(dates.last + 1))
    return gather(constants(places.tolist()), node("column"))


def _is_among(columns: Collection[int], dates: Dates) -> Expr:
    column, first, last = node("column"), min(columns), max(columns)
    if last - first >= len(columns):
        return gather(constants([float(each in columns) for each in range(dates.last + 1)]), column)
    return column >= first if last == dates.last else (column >= first) & (column <= last)


def _as_one(group: Mapping[int, Hinted], dates: Dates, shared: Sharing) -> Hinted:
    """The edge of a ``group`` whose flags are one already. Each date keeps its own hints."""
    (edge, _), *others = group.values()
    gates = {
        condition: side
        for condition, side in edge.gates.items()
        if all(other.edge.gates.get(condition) is side for other in others)
    }
    columns_of: dict[tuple[int, bool], list[int]] = {}
    flags = {id(flag): flag for own in group.values() for flag in own.hints}
    for column, own in group.items():
        for flag, side in own.hints.items():
            columns_of.setdefault((id(flag), side), []).append(column)
    hints = {}
    for (name, side), columns in columns_of.items():
        dated = node("where", _is_among(columns, dates), flags[name], lift(side))
        hints[flags[name] if len(columns) == len(group) else shared(dated)] = side
    if len(group) <= dates.last:
        gates = {shared(_is_among(group, dates)): True} | gates
    return Hinted(edge._replace(gates=gates, columns=tuple(sorted(group))), hints)
