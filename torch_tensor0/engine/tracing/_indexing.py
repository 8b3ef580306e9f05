"""Operators that move entries, by an index that is known when a function is traced or that it computes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from torch_tensor0.engine.ir._arrays import gather
from torch_tensor0.engine.ir._expr import Expr, lift, node
from torch_tensor0.engine.tracing._arrays import Array, entrywise, pooled
from torch_tensor0.engine.tracing._record import Call, Place, Untraceable, leaves, mapped

# An index of one of these dtypes selects the entries where it is not 0.
MASKS = (torch.bool, torch.uint8)
_PADS = [f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)]
# Operators that only move entries, or put zeros between them, with the positions of the arguments they move.
MOVING: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("cat", "stack", "roll", "flip", "repeat", "tril", "triu", "diag_embed", *_PADS), (0,)),
    **dict.fromkeys(("index", "index_select", "gather"), (0,)),
    "constant_pad_nd": (0, 2),
    "index_put": (0, 2),
}


def moved(call: Call, args: Sequence[Any]) -> Array:
    """The result of ``call``, found by giving its operator the numbers of the entries that it moves."""
    positions = [position for position in MOVING[call.name] if position < len(args)]
    others = [arg for position, arg in enumerate(args) if position not in positions]
    if any(leaf.numbers() is None for leaf in leaves(others) if isinstance(leaf, Array)):
        return _by_computed_index(call, args)
    if call.name == "index_put" and args[3:] and args[3]:
        raise Untraceable("It calls index_put with accumulate=True, which no kernel has.")
    data = leaves([args[position] for position in positions])
    zero, *arrays = pooled([x if isinstance(x, Array) else Array.of(x) for x in (0.0, *data)])
    remaining = iter(arrays)

    def numbered(value: Any) -> Any:
        numbers = torch.from_numpy(np.array(next(remaining).index, dtype=np.float64))
        return numbers.item() if call.name == "constant_pad_nd" and not numbers.dim() else numbers

    def known(array: Any, place: Any) -> Any:
        if isinstance(place, Place):
            return torch.from_numpy(np.array(array.numbers())).to(place.dtype)
        return list(map(known, array, place)) if isinstance(place, tuple) else array

    given = [
        mapped((Array, int, float), numbered, arg) if position in positions else known(arg, place)
        for position, (arg, place) in enumerate(zip(args, call.args, strict=True))
    ]
    return Array(zero.source, call.operator(*given, **dict(call.keywords)).long().numpy())


def is_masked_fill(call: Call) -> bool:
    """Whether a call of ``index_put`` puts one value wherever a mask is true."""
    _, (*whole, mask), value, *accumulates = call.args
    return not (any(whole) or any(accumulates)) and mask.dtype == torch.bool and math.prod(value.shape) == 1


def _by_computed_index(call: Call, args: Sequence[Any]) -> Array:
    if call.name in READS_BY_INDEX:
        if any(isinstance(place, Place) and place.dtype in MASKS for place in leaves(call.args[1:])):
            raise Untraceable("It selects by a mask, and by an index that it computed.")
        return READS_BY_INDEX[call.name](*args)
    x, (*whole, mask), value, *_ = args
    if not is_masked_fill(call):
        raise Untraceable("It assigns at an index that it computed. Use torch.where.")
    mask = mask.moved(np.reshape, mask.shape + (1,) * (len(x.shape) - len(whole) - len(mask.shape)))
    return entrywise(lambda *operands: node("where", *operands), mask, value.moved(np.reshape, ()), x)


def _indexed(x: Array, indices: Sequence[Array | np.ndarray | None]) -> Array:
    """``x[indices]``, where None stands for a whole axis. An index that is out of range gives NaN."""

    def picked(values: np.ndarray, along: int | None) -> np.ndarray:
        """``values[indices]``, where computed indices are 0, but that on the axis ``along`` counts up."""
        key: list[Any] = [slice(None) if index is None else index for index in indices]
        for axis, index in computed.items():
            key[axis] = np.arange(index.index.size).reshape(index.shape) * (axis == along)
        return np.asarray(values[tuple(key)])

    computed = {axis: index for axis, index in enumerate(indices) if isinstance(index, Array)}
    first = picked(np.arange(x.index.size).reshape(x.shape), None)
    place, is_inside = Array(node("range", size=x.index.size), first), Array.of(1.0)
    place = place if first.any() else Array.of(0.0, first.shape)
    for axis, index in computed.items():
        length, stride = x.shape[axis], math.prod(x.shape[axis + 1 :])
        later = (1,) * (len(x.shape) - axis - 1)
        shape = (*x.shape[:axis], index.index.size, *x.shape[axis + 1 :])
        own = Array(index.source, picked(np.broadcast_to(index.index.reshape(-1, *later), shape), axis))
        own = entrywise(lambda i, length=length: (i < 0).where(i + length, i), own)
        place = entrywise(lambda start, i, stride=stride: start + i * stride, place, own)
        is_inside = entrywise(lambda valid, i, length=length: (i >= 0) & (i < length) & valid, is_inside, own)
    table = x.flat()
    return entrywise(lambda i, valid: node("guard", gather(table, i), valid), place, is_inside)


def _selected(x: Array, dim: int, index: Array) -> Array:
    return _indexed(x, [*[None] * (dim % len(x.shape)), index.moved(np.ravel)])


def _gathered(x: Array, dim: int, index: Array) -> Array:
    indices: list[Any] = list(np.indices(index.shape, sparse=True))
    indices[dim] = index
    return _indexed(x, indices)


def _sorted_place(
    table: Array, x: Any, *, right: bool = False, side: str | None = None, sorter: Any = None, **_: Any
) -> Array:
    """``torch.searchsorted``, by bisection."""
    if len(table.shape) != 1 or sorter is not None:
        raise Untraceable("It calls searchsorted on several tables, or with a sorter.")
    knots = table.flat()

    def place(value: Expr) -> Expr:
        # No knot may decide twice on one side of it, or the derivative of a mean would miscount its jump.
        found = lift(0.0)
        for power in reversed(range(knots.size.bit_length())):
            tried = found + (2**power - 1)
            is_inside = tried < knots.size
            knot = node("where", is_inside, gather(knots, tried), math.inf)
            is_before = value < knot if right or side == "right" else value <= knot
            found = found + 2**power * (is_inside & ~is_before)
        return found

    return entrywise(place, x)


READS_BY_INDEX: dict[str, Callable[..., Array]] = {
    "index": _indexed,
    "index_select": _selected,
    "gather": _gathered,
}
SEARCHES: dict[str, Callable[..., Array]] = {
    "searchsorted": _sorted_place,
    "bucketize": lambda x, table, **keywords: _sorted_place(table, x, **keywords),
}
