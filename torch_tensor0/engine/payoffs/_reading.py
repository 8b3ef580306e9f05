"""Lowers the graph of a payoff from its results backwards, so that only what they need is computed.

One question is asked of every node: which expression has these cells at these points? With cells of shape
``(len(when), ...)``, the answer has ``cells[t]`` at the grid point ``when[t]``. The end asks it for one point
after all others. A reduction along time asks it for all its dates, and so gets one expression for every term.
An entry that is wanted after its own date waits in a state.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

import numpy as np

from torch_tensor0.engine.ir._arrays import gather, positions
from torch_tensor0.engine.ir._expr import Expr, node
from torch_tensor0.engine.payoffs._ending import output
from torch_tensor0.engine.payoffs._graph import (
    TIMELESS,
    Along,
    Choice,
    Entrywise,
    Given,
    Graph,
    Node,
    Output,
    Product,
    Whole,
)
from torch_tensor0.engine.payoffs._running import FOLDS, IN_ORDER, SCANS
from torch_tensor0.engine.payoffs._states import State, States, is_among, position_among
from torch_tensor0.engine.tracing._arrays import Array, entrywise, matrix_product, pooled
from torch_tensor0.engine.tracing._record import Untraceable
from torch_tensor0.engine.tracing._reductions import ALONG_AXES

_END = np.array([np.iinfo(np.int32).max], dtype=np.int64)
# Every piece of a series that was joined along time is computed at every point.
_MOST_PIECES = 4
_MOST_LAGS = 64
# With more kept dates in one operator, torch is faster on stored paths.
_MOST_DATES_AT_ONCE = 64
# A deeper node is lowered whole, and before those that read it, so that a long loop needs no deep recursion.
_MOST_DEPTH = 32


class _OutOfStep(Exception):
    """No one expression has these cells at all of these points."""


class _KeepsTooMany(Untraceable):
    pass


class Reader:
    """Expressions for the cells of ``graph``, in a run that stops at the date ``last``."""

    def __init__(self, graph: Graph, states: States, last: int) -> None:
        self._graph = graph
        self._states = states
        self._last = last
        self._rows = sum(own.shape[0] for own in graph.nodes if isinstance(own, Output))
        self._known: dict[Any, Any] = {}

    def results(self, results: Sequence[np.ndarray]) -> list[Expr]:
        """The expression for each of these arrays of cells, at the end."""
        try:
            for own in filter(self._is_lowered_whole, self._graph.nodes):
                self._in_the_end(np.array(own.first))
            return [self._in_the_end(cells).flat() for cells in results]
        except _KeepsTooMany as error:
            raise Untraceable(f"Its result needs {error}") from None

    def _in_the_end(self, cells: np.ndarray) -> Array:
        return self._read(cells[None], _END)

    def _once(self, make: Callable[..., Any], *args: Any) -> Any:
        key = (make, *[(x.shape, x.tobytes()) if isinstance(x, np.ndarray) else x for x in args])
        if key not in self._known:
            self._known[key] = make(*args)
        return self._known[key]

    def _read(self, cells: np.ndarray, when: np.ndarray) -> Array:
        """The array that has ``cells[t]`` at the point ``when[t]``, which is not before their dates."""
        if not cells.size:
            return Array.of(0.0, cells.shape[1:])
        distinct, inverse = _distinct(cells.reshape(len(when), -1))
        owners, dates = self._graph.owners[distinct], self._graph.dates[distinct]
        is_fixed = (distinct == distinct[0]).all(0, keepdims=True)
        groups = _groups(owners if len(when) == 1 else np.concatenate([owners, dates, is_fixed]))
        found = _merged([(own, self._once(self._read_alike, distinct[:, own], when)) for own in groups])
        return found.moved(np.take, inverse.reshape(cells.shape[1:]))

    def _read_alike(self, cells: np.ndarray, when: np.ndarray) -> Array:
        """``_read`` for distinct columns that agree in their owners, and at several points in their dates."""
        owners, dates = self._graph.owners[cells[:, 0]], self._graph.dates[cells[:, 0]]
        owner = self._graph.nodes[owners[0]]
        if len(when) == 1:
            return self._at_one_point(owner, cells, when)
        if (dates == TIMELESS).all():
            return self._by_date(cells, when)
        if (cells == cells[0]).all():
            return self._delayed(cells, when)
        if (owners != owners[0]).any():
            return self._in_pieces(cells, when, owners)
        if (dates != when).any():
            with suppress(_OutOfStep):
                return self._delayed(cells, when)
            if (dates == when).any():
                return self._in_pieces(cells, when, dates == when)
        return self._computed(owner, cells - owner.first, when)

    def _at_one_point(self, owner: Node, cells: np.ndarray, when: np.ndarray) -> Array:
        dates = self._graph.dates[cells[0]]
        if when[0] == _END[0] and self._is_lowered_whole(owner):
            everything = np.arange(math.prod(owner.shape))[None]
            return self._once(self._computed, owner, everything, when).moved(np.take, cells[0] - owner.first)
        is_past = (dates != TIMELESS) & (dates < min(when[0], self._last))
        if not is_past.any() or not self._is_kept(owner, cells[0]):
            return self._computed(owner, cells - owner.first, when)
        groups = _groups(np.where(is_past, dates, TIMELESS)[None])
        if len(groups) > _MOST_DATES_AT_ONCE + 1:
            raise _KeepsTooMany(
                f"{len(groups)} points at once, and a kernel keeps at most {_MOST_DATES_AT_ONCE}."
            )

        def read(own: np.ndarray) -> Array:
            if is_past[own[0]]:
                return Array.of(self._once(self._kept, cells[:, own], dates[own[:1]]).before, own.shape)
            return self._computed(owner, cells[:, own] - owner.first, when)

        return _merged([(own, read(own)) for own in groups])

    def _is_lowered_whole(self, owner: Node) -> bool:
        if owner.depth <= _MOST_DEPTH or owner.is_series:
            return False
        return bool(self._graph.dates[owner.first : owner.first + math.prod(owner.shape)].max() <= self._last)

    def _is_kept(self, owner: Node, cells: np.ndarray) -> bool:
        """Whether past ``cells`` wait in states themselves, rather than what they are computed from."""
        if isinstance(owner, Output):
            return True
        if not owner.is_series or not isinstance(owner, (Along, Product)):
            return False
        is_narrower = np.unique(self._graph.dates[cells], return_counts=True)[1].max() < self._rows
        if isinstance(owner, Product):
            return bool(is_narrower)
        dates = self._graph.dates[owner.terms]
        is_along_time = ((dates != dates.max(1, keepdims=True)) & (dates != TIMELESS)).any()
        return owner.name in SCANS and _is_rising(dates) if is_along_time else bool(is_narrower)

    def _kept(self, cells: np.ndarray, dates: np.ndarray) -> State:
        return self._states.kept(dates, self._read(cells, dates.astype(np.int64)).flat())

    def _by_date(self, cells: np.ndarray, when: np.ndarray) -> Array:
        """Timeless cells. They are computed once, as a table with a row for each point."""
        width = cells.shape[1]
        if (cells == cells[0]).all():
            return self._in_the_end(cells[0])
        table = self._in_the_end(cells).flat()
        return Array.of(gather(table, position_among(when) * width + positions(width)), (width,))

    def _in_pieces(self, cells: np.ndarray, when: np.ndarray, kinds: np.ndarray) -> Array:
        """Cells that are of other ``kinds`` at other points, as those of ``cat`` along time are."""
        first, *others = _groups(kinds[None])
        if len(others) >= _MOST_PIECES:
            raise _OutOfStep
        found = self._read(cells[first], when[first])
        for own in others:
            piece, is_here = self._read(cells[own], when[own]), Array.of(is_among(when[own]))
            found = entrywise(lambda *operands: node("where", *operands), is_here, piece, found)
        return found

    def _delayed(self, cells: np.ndarray, when: np.ndarray) -> Array:
        """Cells that are computed at their own dates, and wait in states until they are wanted."""
        dates = self._graph.dates[cells[:, 0]]
        distinct, firsts, turns = np.unique(dates, return_index=True, return_inverse=True)
        if distinct[0] == TIMELESS or (cells != cells[firsts][turns]).any():
            raise _OutOfStep
        following = np.append(distinct[1:], _END)[turns]
        if ((dates < when) & (when <= following)).all():
            return Array.of(self._once(self._kept, cells[firsts], distinct).before, cells.shape[1:])
        if (when < following).all():
            return Array.of(self._once(self._kept, cells[firsts], distinct).after, cells.shape[1:])
        ticks = np.union1d(dates, when)
        lags = np.unique(np.searchsorted(ticks, when) - np.searchsorted(ticks, dates))
        if len(lags) > 1 or lags[0] > _MOST_LAGS:
            raise _OutOfStep
        value = self._once(self._kept, cells, distinct).before
        for _ in range(lags[0] - 1):
            value = self._states.kept(ticks, value).before
        return Array.of(value, cells.shape[1:])

    def _computed(self, owner: Node, entries: np.ndarray, when: np.ndarray) -> Array:
        """The ``entries`` of ``owner``, counted from its first, by the rule of that node."""
        if isinstance(owner, Given):
            return Array(owner.value, entries[0])
        if isinstance(owner, Output):
            rows = entries // owner.shape[1]
            is_now = self._graph.dates[entries + owner.first] == np.minimum(when, self._last)[:, None]
            if not is_now.all() or (rows != rows[0]).any():
                raise _OutOfStep
            return Array(output(owner.number, owner.shape[0]), rows[0])
        if isinstance(owner, Entrywise):
            return self._entrywise(owner, entries, when)
        try:
            if isinstance(owner, Along):
                return self._along(owner, entries, when)
            if isinstance(owner, Product):
                return self._product(owner, entries, when)
            assert isinstance(owner, Whole)
            if len(when) > 1:
                raise _OutOfStep
            return self._once(self._whole, owner, when).moved(np.take, entries[0])
        except _KeepsTooMany as error:
            raise Untraceable(f"It calls {owner.name} on values that need {error}") from None

    def _whole(self, owner: Whole, when: np.ndarray) -> Array:
        if owner.choice and when[0] == _END[0]:
            with suppress(_OutOfStep):
                return self._chosen(owner.choice)
        found = owner.rule(*[self._read(cells[None], when) for cells in owner.operands])
        is_complete = found.index.size == math.prod(owner.shape)
        return (found if is_complete else found.moved(np.broadcast_to, owner.shape)).moved(np.ravel)

    def _chosen(self, choice: Choice) -> Array:
        """A choice along time, which a state makes anew whenever the keys reach a record."""
        dates = self._graph.dates[choice.keys].astype(np.int64)
        if not _is_rising(dates) or (self._graph.dates[choice.values] > dates).any():
            raise _OutOfStep
        key, value = (self._read(cells.T, dates[0]).flat() for cells in (choice.keys, choice.values))
        return Array.of(IN_ORDER[choice.name](self._states, dates[0], key, value).before, dates.shape[:1])

    def _entrywise(self, owner: Entrywise, entries: np.ndarray, when: np.ndarray) -> Array:
        if entries.shape == (1, math.prod(owner.shape)):  # With their axes, broadcasts need no table.
            operands = [cells[None] for cells in owner.operands]
        else:
            operands = [cells.flat[entries] for cells in owner.operands]
        found = owner.rule(*[self._read(x, when) for x in operands], *map(self._in_the_end, owner.tables))
        return found.moved(np.ravel)

    def _product(self, owner: Product, entries: np.ndarray, when: np.ndarray) -> Array:
        batch, row, column = np.unravel_index(entries, owner.shape)
        rows, of_rows = _distinct(batch * owner.shape[1] + row)
        columns, of_columns = _distinct(batch * owner.shape[2] + column)
        left = self._read(owner.left.reshape(-1, owner.left.shape[2])[rows], when)
        right = self._read(owner.right.reshape(-1, owner.right.shape[2])[columns], when)
        if left.shape[0] * right.shape[0] > 2 * entries.shape[1]:
            terms = entrywise(
                Expr.__mul__, left.moved(np.take, of_rows, 0), right.moved(np.take, of_columns, 0)
            )
            return ALONG_AXES["sum"](terms, 1).moved(np.ravel)
        found = matrix_product(left, right.moved(np.transpose))
        return Array(found.source, found.index[of_rows, of_columns])

    def _along(self, owner: Along, entries: np.ndarray, when: np.ndarray) -> Array:
        lanes, places = np.divmod(entries, owner.shape[1])
        lanes, inverse = _distinct(lanes)
        terms = owner.terms[lanes]
        if owner.name in SCANS and (lanes == lanes[0]).all():
            with suppress(_OutOfStep):
                return self._scanned(owner, terms[0], entries, when).moved(np.take, inverse)
        if (places != places[0]).any():
            raise _OutOfStep
        if len(when) > 1 or owner.name not in (*FOLDS, *IN_ORDER):
            terms = terms[..., : places.max() + 1] if owner.name in SCANS else terms
            found = owner.rule(self._read(terms, when))
            return Array(found.source, found.index[inverse, places[0]])
        groups = _groups(self._graph.dates[terms[0]].T)
        return _merged([(own, self._reduced(owner, terms[0, own], when)) for own in groups]).moved(
            np.take, inverse
        )

    def _scanned(self, owner: Along, terms: np.ndarray, entries: np.ndarray, when: np.ndarray) -> Array:
        """The lanes of a scan along time, whose ``entries`` are wanted at their own dates."""
        dates = self._graph.dates[terms]
        is_now = self._graph.dates[entries + owner.first] == np.minimum(when, self._last)[:, None]
        if not (is_now.all() and _is_rising(dates)):
            raise _OutOfStep
        count = np.count_nonzero(dates[0] <= self._last)
        total = self._once(self._running, owner, terms[:, :count])
        return Array.of(total.before if when[0] == _END[0] else total.after, terms.shape[:1])

    def _running(self, owner: Along, terms: np.ndarray) -> State:
        """The state that takes in the columns of ``terms``, each at its own date."""
        dates = self._graph.dates[terms[0]].astype(np.int64)
        term = self._read(terms.T, dates).flat()
        if owner.name in SCANS:
            return SCANS[owner.name].running(self._states, dates, term)
        return IN_ORDER[owner.name](self._states, dates, term, **owner.options)

    def _reduced(self, owner: Along, terms: np.ndarray, when: np.ndarray) -> Array:
        """One value for each row of ``terms``. All rows have the same dates."""
        dates = self._graph.dates[terms[0]]
        is_dated = dates != TIMELESS
        # Values that were computed one by one are better kept than all computed at each point.
        if len(np.unique(dates[is_dated])) > max(1, len(np.unique(self._graph.owners[terms[0, is_dated]]))):
            with suppress(_OutOfStep):
                totals = self._totals(owner, terms, dates)
                values = [total.after if when[0] == dates.max() else total.before for total in totals]
                if not is_dated.all():
                    values.append(owner.rule(self._in_the_end(terms[:, ~is_dated])).compact())
                found = reduce(FOLDS[owner.name].combine, values) if len(values) > 1 else values[0]
                return Array.of(found, terms.shape[:1])
        return owner.rule(self._read(terms[None], when)).moved(np.ravel)

    def _totals(self, owner: Along, terms: np.ndarray, dates: np.ndarray) -> list[State]:
        if owner.name in FOLDS:
            return self._once(self._folded, owner, terms)
        if not _is_rising(dates[None]):
            raise _OutOfStep
        return [self._once(self._running, owner, terms)]

    def _folded(self, owner: Along, terms: np.ndarray) -> list[State]:
        """States that together hold the dated ``terms``. Dates with as many terms as each other share one."""
        totals = []
        for dates, places in _blocks(self._graph.dates[terms[0]]):
            block = self._read(terms[:, places].swapaxes(0, 1), dates)
            term = owner.rule(block) if places.shape[1] > 1 else block
            totals.append(FOLDS[owner.name].running(self._states, dates, term.flat()))
        return totals


def _is_rising(dates: np.ndarray) -> bool:
    """Whether all rows of ``dates`` are the same several dates, in order."""
    first = dates[0]
    return bool(
        len(first) > 1 and first[0] != TIMELESS and (np.diff(first) > 0).all() and (dates == first).all()
    )


def _blocks(dates: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The dates that occur equally often, with a row of their places in ``dates`` for each."""
    order = np.argsort(dates, kind="stable")
    distinct, starts, counts = np.unique(dates[order], return_index=True, return_counts=True)
    is_dated = distinct != TIMELESS
    sizes = np.unique(counts[is_dated])
    if len(sizes) > _MOST_PIECES:
        raise _OutOfStep
    for size in sizes:
        own = is_dated & (counts == size)
        yield distinct[own].astype(np.int64), order[starts[own, None] + np.arange(size)]


def _distinct(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct columns of ``matrix`` by rising first entry, and which of them each column is."""
    keys = matrix[0]
    _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    if (matrix[:, firsts[inverse]] != matrix).any():
        # Compared as bytes, big-endian numbers keep their order.
        columns = np.ascontiguousarray(matrix.T + 1, dtype=">i8").view(f"V{8 * len(matrix)}").ravel()
        _, firsts, inverse = np.unique(columns, return_index=True, return_inverse=True)
    return matrix[:, firsts], inverse


def _groups(matrix: np.ndarray) -> list[np.ndarray]:
    """The places of each set of equal columns in ``matrix``."""
    inverse = _distinct(matrix)[1]
    return np.split(np.argsort(inverse, kind="stable"), np.cumsum(np.bincount(inverse))[:-1])


def _merged(pieces: Sequence[tuple[np.ndarray, Array]]) -> Array:
    """The vector that has the entries of each piece at that piece's places."""
    places, arrays = zip(*pieces, strict=True)
    together = pooled(arrays)
    index = np.concatenate([array.index for array in together])
    return Array(together[0].source, index[np.argsort(np.concatenate(places))])
