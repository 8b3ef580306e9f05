"""Operators that put the entries along an axis in order, or say where the extreme one is."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from torch_tensor0.engine.ir._arrays import folded, join, positions, scanned, spread
from torch_tensor0.engine.ir._expr import Expr, lift, node
from torch_tensor0.engine.tracing._arrays import Array, entrywise
from torch_tensor0.engine.tracing._record import Untraceable

# Sorting takes instructions for each pair of entries.
_MOST_SORTED = 16
_VALUES, _INDICES = 0, 1


def _places(x: Array) -> Array:
    """The place of each entry of ``x`` along its first axis."""
    return Array.of(positions(x.shape[0]), x.shape[:1] + (1,) * (len(x.shape) - 1))


def _is_same(a: Expr, b: Expr) -> Expr:
    """Whether ``a`` is the extreme ``b``, which is NaN if any entry is."""
    return (a == b) | (a != a)


def _place_of_extreme(
    pick: Callable[[Expr, Expr], Expr], x: Array, dim: int | None = None, keepdim: bool = False
) -> Array:
    """``argmax`` or ``argmin``: the first of the entries that tie."""
    rows = x.moved(np.ravel) if dim is None else x.moved(np.moveaxis, dim, 0)
    count, others = rows.shape[0], rows.shape[1:]
    width = rows.index.size // count
    extreme = Array.of(folded(rows.flat(), pick, width), others)
    ties = entrywise(
        lambda a, b, place: node("where", _is_same(a, b), place, count), rows, extreme, _places(rows)
    )
    return Array.of(folded(ties.flat(), Expr.min, width), others)


def _places_of_extremes(pick: Callable[[Expr, Expr], Expr], x: Array, dim: int) -> Array:
    """The indices of ``cummax`` or ``cummin``: the last of the entries so far that tie."""
    rows = x.moved(np.moveaxis, dim, 0)
    width = rows.index.size // rows.shape[0]
    extremes = Array.of(scanned(rows.flat(), pick, width), rows.shape)
    records = entrywise(lambda a, b, place: _is_same(a, b) * place, rows, extremes, _places(rows))
    return Array.of(scanned(records.flat(), Expr.max, width), rows.shape).moved(np.moveaxis, 0, dim)


def _sort(result: int, x: Array, dim: int = -1, descending: bool = False, stable: Any = None) -> Array:
    """A stable sort by exchanges of neighbours, in which NaN counts as the largest."""
    rows = x.moved(np.moveaxis, dim, 0)
    count = rows.shape[0]
    if count > _MOST_SORTED:
        raise Untraceable(f"It sorts {count} values, and a kernel sorts at most {_MOST_SORTED}.")
    values = [rows.moved(np.take, place, 0).flat() for place in range(count)]
    indices = [lift(place) for place in range(count)]
    for turn in range(count):
        for first in range(turn % 2, count - 1, 2):
            low, high = values[first : first + 2][:: -1 if descending else 1]
            is_wrong = ~(low <= high) & (high == high)
            for own in (values, indices):
                a, b = own[first : first + 2]
                own[first : first + 2] = node("where", is_wrong, b, a), node("where", is_wrong, a, b)
    found = join(spread(row, values[0].size) for row in (values, indices)[result])
    return Array.of(found, rows.shape).moved(np.moveaxis, 0, dim)


def _top(result: int, x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Array:
    return _sort(result, x, dim, largest).moved(np.take, range(k), dim)


def _kth(result: int, x: Array, k: int, dim: int = -1, keepdim: bool = False) -> Array:
    return _sort(result, x, dim).moved(np.take, [k - 1], dim)


def _median(x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    """The lower of the middle entries, or NaN if any entry is."""
    x, dim = (x.moved(np.ravel), 0) if dim is None else (x, dim)
    ordered = _sort(_VALUES, x, dim)
    middle, last = (ordered.moved(np.take, [place], dim) for place in ((x.shape[dim] - 1) // 2, -1))
    return entrywise(lambda value, largest: node("guard", value, largest == largest), middle, last)


ORDERING: dict[str, Callable[..., Array]] = {
    "argmax": partial(_place_of_extreme, Expr.max),
    "argmin": partial(_place_of_extreme, Expr.min),
    "cummax.indices": partial(_places_of_extremes, Expr.max),
    "cummin.indices": partial(_places_of_extremes, Expr.min),
    "sort": partial(_sort, _VALUES),
    "sort.indices": partial(_sort, _INDICES),
    "topk": partial(_top, _VALUES),
    "topk.indices": partial(_top, _INDICES),
    "kthvalue": partial(_kth, _VALUES),
    "median": _median,
}
# The rules for operators with two results. A record has a call for each.
FIRST_RESULTS = {"aminmax": "amin"}
SECOND_RESULTS = {"max": "argmax", "min": "argmin", "aminmax": "amax"} | {
    name.removesuffix(".indices"): name for name in ORDERING if name.endswith(".indices")
}
