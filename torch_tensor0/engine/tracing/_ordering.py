"""Operators that put the entries along an axis in order, or say where the extreme one is."""

from collections.abc import Callable
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np

from torch_tensor0.engine.ir._arrays import join, part, positions, spread
from torch_tensor0.engine.ir._expr import Expr, lift, node
from torch_tensor0.engine.ir._marks import bending
from torch_tensor0.engine.tracing._arrays import Array, entrywise
from torch_tensor0.engine.tracing._record import Untraceable

# Sorting takes instructions for each pair of entries.
_MOST_SORTED = 16
_VALUES, _INDICES = 0, 1


def _places(x: Array) -> Array:
    """The place of each entry of ``x`` along its first axis."""
    return Array.of(positions(x.shape[0]), x.shape[:1] + (1,) * (len(x.shape) - 1))


def _winners(is_largest: bool, takes_last: bool, x: Array, is_running: bool) -> Array:
    """The place of the extreme along the first axis, or of each extreme so far. NaN beats all.

    Each contest is one comparison, so the derivative of a mean sees where one entry overtakes another.
    """
    count, width = x.shape[0], x.index.size // x.shape[0]
    values, places = x.flat(), _places(x).moved(np.broadcast_to, x.shape).flat()
    reach = width
    while reach < values.size:
        rest = values.size - reach
        earlier, later = part(values, 0, rest), part(values, reach, rest)
        keeper, rival = (later, earlier) if takes_last else (earlier, later)
        is_beaten = ~(rival <= keeper if is_largest else keeper <= rival) & (keeper == keeper)
        is_later = ~is_beaten if takes_last else is_beaten
        values, places = (
            join([part(own, 0, reach), node("where", is_later, part(own, reach, rest), part(own, 0, rest))])
            for own in (values, places)
        )
        reach *= 2
    found = Array.of(places, x.shape)
    return found if is_running else found.moved(np.take, count - 1, 0)


def _place_of_extreme(is_largest: bool, x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    """``argmax`` or ``argmin``: the first of the entries that tie."""
    rows = x.moved(np.ravel) if dim is None else x.moved(np.moveaxis, dim, 0)
    return _winners(is_largest, False, rows, is_running=False)


def _places_of_extremes(is_largest: bool, x: Array, dim: int) -> Array:
    """The indices of ``cummax`` or ``cummin``: the last of the entries so far that tie."""
    return _winners(is_largest, True, x.moved(np.moveaxis, dim, 0), is_running=True).moved(
        np.moveaxis, 0, dim
    )


def _sort(result: int, x: Array, dim: int = -1, descending: bool = False, stable: Any = None) -> Array:
    """A stable sort, in which NaN counts as the largest. Each pair is compared once, and so is one edge."""
    rows = x.moved(np.moveaxis, dim, 0)
    count = rows.shape[0]
    if count > _MOST_SORTED:
        raise Untraceable(f"It sorts {count} values, and a kernel sorts at most {_MOST_SORTED}.")
    values = [rows.moved(np.take, place, 0).flat() for place in range(count)]
    ranks = [lift(place) for place in range(count)]
    for first, second in combinations(range(count), 2):
        low, high = (values[second], values[first]) if descending else (values[first], values[second])
        is_wrong = ~((bending(low) if result == _VALUES else low) <= high) & (high == high)
        ranks[first], ranks[second] = ranks[first] + is_wrong, ranks[second] - is_wrong
    entries = values if result == _VALUES else [lift(place) for place in range(count)]

    def of_rank(wanted: int) -> Expr:
        found = entries[0]
        for rank, entry in zip(ranks[1:], entries[1:], strict=True):
            found = node("where", rank == wanted, entry, found)
        return spread(found, values[0].size)

    found = join(map(of_rank, range(count)))
    return Array.of(found, rows.shape).moved(np.moveaxis, 0, dim)


def _top(result: int, x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Array:
    return _sort(result, x, dim, largest).moved(np.take, range(k), dim)


def _kth(x: Array, k: int, dim: int = -1, keepdim: bool = False) -> Array:
    return _sort(_VALUES, x, dim).moved(np.take, [k - 1], dim)


def _median(x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    """The lower of the middle entries, or NaN if any entry is."""
    x, dim = (x.moved(np.ravel), 0) if dim is None else (x, dim)
    ordered = _sort(_VALUES, x, dim)
    middle, last = (ordered.moved(np.take, [place], dim) for place in ((x.shape[dim] - 1) // 2, -1))
    return entrywise(lambda value, largest: node("guard", value, largest == largest), middle, last)


ORDERING: dict[str, Callable[..., Array]] = {
    "argmax": partial(_place_of_extreme, True),
    "argmin": partial(_place_of_extreme, False),
    "cummax.indices": partial(_places_of_extremes, True),
    "cummin.indices": partial(_places_of_extremes, False),
    "sort": partial(_sort, _VALUES),
    "sort.indices": partial(_sort, _INDICES),
    "topk": partial(_top, _VALUES),
    "topk.indices": partial(_top, _INDICES),
    "kthvalue": _kth,
    "median": _median,
}
# The rules for operators with two results. A record has a call for each.
FIRST_RESULTS = {"aminmax": "amin"}
SECOND_RESULTS = {"max": "argmax", "min": "argmin", "aminmax": "amax"} | {
    name.removesuffix(".indices"): name for name in ORDERING if name.endswith(".indices")
}
