"""The states of an ending, each of which changes at some dates. A *date* is a point of the grid.

Which dates a run stores is known only once the whole payoff is lowered. Until then, a leaf stands for each
test of the column.
"""

from collections.abc import Sequence
from functools import cache, reduce
from typing import NamedTuple

import numpy as np

from torch_tensor0.engine.ir._arrays import constants, filled, gather, spread
from torch_tensor0.engine.ir._expr import Expr, is_constant, lift, node, operands_first, with_operands
from torch_tensor0.engine.ir._marks import marked
from torch_tensor0.engine.ir._program import Port, state
from torch_tensor0.engine.payoffs._ending import Ending
from torch_tensor0.engine.tracing._record import Untraceable

# A value that is kept from a single date costs a selection at every stored point.
_MOST_KEPT_DATES = 128
_MOST_STATES = 512
_MOST_STATE_ENTRIES = 1 << 13
# Uneven dates are compared with the column one by one up to this many, and then listed in the text.
_MOST_COMPARED = 4
_MOST_LISTED = 1 << 16


class State(NamedTuple):
    """A state, as a point finds it and as the point leaves it. The end reads ``before``."""

    before: Expr
    after: Expr


def position_among(dates: np.ndarray) -> Expr:
    """At each of the rising ``dates``, how many of them came before. Elsewhere it may be anything."""
    return node("position_among", fields=tuple(dates.tolist()))


def is_among(dates: np.ndarray) -> Expr:
    return node("is_among", fields=tuple(dates.tolist()))


class States:
    def __init__(self) -> None:
        self._initial: list[Expr] = []
        self._noted: dict[int, Expr] = {}

    def new(self, size: int, start: float = 0.0) -> Expr:
        """A new state, which is then to be given to ``noted``."""
        self._initial.append(filled(start, size))
        return state(len(self._initial) - 1, size)

    def noted(self, before: Expr, dates: np.ndarray, value: Expr) -> State:
        """Have the state ``before`` become ``value`` at each of ``dates``."""
        after = node("where", is_among(dates), spread(value, before.size), before)
        self._noted[before.fields[0]] = after
        return State(before, after)

    def kept(self, dates: np.ndarray, value: Expr) -> State:
        """A state that holds ``value`` as it was at the latest of ``dates``."""
        # What is computed from it before then is dropped. A 1 keeps quotients and logarithms finite.
        return self.noted(self.new(value.size, 1.0), dates, value)

    def ending(
        self, values: Sequence[Expr], shapes: Sequence[tuple[int, ...]], ports: Sequence[Port], last: int
    ) -> Ending:
        """The ending with these ``values``, which read no date after ``last``, and the states they need."""
        live = self._read_by(values)
        roots = [*(self._noted[number] for number in live), *values]
        ordered = operands_first(roots)
        schedules = {value.fields for value in ordered if value.op == "is_among"}
        self._check_cost(live, schedules)
        points = np.array(sorted({last}.union(*schedules)))
        numbers = {old: new for new, old in enumerate(live)}

        @cache
        def of_column(op: str, dates: tuple[int, ...]) -> Expr:
            return (_is_among if op == "is_among" else _position)(np.searchsorted(points, dates), len(points))

        new: dict[Expr, Expr] = {}
        for value in ordered:
            operands = [new[operand] for operand in value.operands]
            if value.op in ("is_among", "position_among"):
                new[value] = of_column(value.op, value.fields)
            elif value.op == "get":
                new[value] = state(numbers[value.fields[0]], value.size)
            elif value.op == "where" and is_constant(operands[0], 1.0):
                new[value] = spread(operands[1], value.size)
            else:
                new[value] = with_operands(value, operands)
        new = dict(zip(roots, marked([new[root] for root in roots]), strict=True))
        return Ending(
            points=tuple(points.tolist()),
            ports=tuple(ports),
            shapes=tuple(shapes),
            initial={numbers[old]: self._initial[old] for old in live},
            noted={numbers[old]: new[self._noted[old]] for old in live},
            values=[new[value] for value in values],
        )

    def _read_by(self, values: Sequence[Expr]) -> list[int]:
        live: set[int] = set()
        while values:
            found = {value.fields[0] for value in operands_first(values) if value.op == "get"} - live
            live |= found
            values = [self._noted[number] for number in found]
        return sorted(live)

    def _check_cost(self, live: list[int], schedules: set[tuple[int, ...]]) -> None:
        singles = sum(len(dates) == 1 for dates in schedules)
        if singles > _MOST_KEPT_DATES:
            raise Untraceable(
                f"It reads {singles} points one by one, and a kernel keeps at most {_MOST_KEPT_DATES}. "
                "Write a loop over dates with reductions and scans."
            )
        entries = sum(self._initial[number].size for number in live)
        if len(live) > _MOST_STATES or entries > _MOST_STATE_ENTRIES:
            raise Untraceable(f"It needs {entries} values of a path at once, which is too many for a kernel.")


def _stride(columns: np.ndarray) -> int | None:
    """The distance between neighbours, if it is always the same."""
    gaps = np.unique(np.diff(columns))
    return None if len(gaps) > 1 else int(gaps.max(initial=1))


def _listed(values: np.ndarray) -> Expr:
    if len(values) > _MOST_LISTED:
        raise Untraceable(f"It reads uneven dates among {len(values)} points, too many for a kernel.")
    return gather(constants(values.tolist()), node("column"))


def _is_among(columns: np.ndarray, count: int) -> Expr:
    """Whether the present one of ``count`` columns is among ``columns``."""
    if len(columns) == count:
        return lift(1.0)
    column, stride = node("column"), _stride(columns)
    if len(columns) == 1 or (stride != 1 and len(columns) <= _MOST_COMPARED):
        return reduce(Expr.__or__, [column == own for own in columns.tolist()])
    if stride is None:
        return _listed(np.isin(np.arange(count), columns))
    first, last = int(columns[0]), int(columns[-1])
    tests = [column >= first] if first >= stride else []
    tests += [column <= last] if last + stride < count else []
    tests += [column - stride * _quotient(column, stride) == first % stride] if stride > 1 else []
    return reduce(Expr.__and__, tests)


def _position(columns: np.ndarray, count: int) -> Expr:
    stride = _stride(columns)
    if stride is None:
        return _listed(np.searchsorted(columns, np.arange(count)))
    return _quotient(node("column") - int(columns[0]), stride)


def _quotient(whole: Expr, divisor: int) -> Expr:
    """``whole // divisor``. The half keeps it clear of rounding."""
    return whole if divisor == 1 else ((whole + 0.5) / divisor).floor()
