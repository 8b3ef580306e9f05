"""Labels the axes of an operator's operands and result, as ``einsum`` does.

The operator treats each position along the axes of one label on its own. None marks an axis whose entries it
mixes, and every axis of an operator without a rule.
"""

from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import torch

from torch_tensor0.engine.tracing._indexing import MASKS
from torch_tensor0.engine.tracing._record import Call, Place, leaves
from torch_tensor0.engine.tracing._reductions import ALONG_AXES
from torch_tensor0.engine.tracing._rules import ENTRYWISE
from torch_tensor0.ops._watching import signature_of

Shape: TypeAlias = tuple[int, ...]
Labels: TypeAlias = list[Sequence[Hashable]]

# They work along the axes that they are given, which they may add or drop.
_ALONG = {*ALONG_AXES, "cat", "stack", "flip", "roll", "gather"}
_PRODUCTS = {"mm": ("i.", ".j", "ij"), "bmm": ("bi.", "b.j", "bij"), "mv": ("i.", ".", "i")}
_WITH_A_TERM = {"addmm": "mm", "addmv": "mv"}
# The position of the table among the operands of a search.
_SEARCHES = {"searchsorted": 0, "bucketize": 1}


def places_of(call: Call) -> list[Place]:
    """The operands of ``call`` in order, and then its result."""
    return [leaf for leaf in leaves((call.args, call.keywords, call.result)) if isinstance(leaf, Place)]


def arguments_of(call: Call) -> dict[str, Any]:
    """All arguments of ``call`` by name, with the defaults of its operator."""
    defaults = signature_of(call.operator)
    return defaults | dict(zip(defaults, call.args, strict=False)) | dict(call.keywords)


def labels_of(call: Call) -> Labels:
    """The labels of the axes of each of ``places_of(call)``."""
    name, shapes = call.name, [place.shape for place in places_of(call)]
    if call.operator is None:
        return [range(len(call.result.shape))]
    given = arguments_of(call)
    if (spared := _leading_axes_spared(name, given, len(shapes[0]))) is not None:
        first, *others, last = shapes
        return [_leading(first, spared), *_mixed(others), _leading(last, spared)]
    if name in _ALONG and "other" not in given:
        return _along(given.get("dim", given.get("dims")), shapes)
    if name in ENTRYWISE or torch.Tag.pointwise in call.operator.tags:
        return [range(-len(shape), 0) for shape in shapes]
    if name in _PRODUCTS or name in _WITH_A_TERM:
        words = _PRODUCTS[_WITH_A_TERM.get(name, name)]
        term = [words[-1][len(words[-1]) - len(shapes[0]) :]] if name in _WITH_A_TERM else []
        return [[None if letter == "." else letter for letter in word] for word in (*term, *words)]
    if name in _SEARCHES and len(shapes) == 3 and len(shapes[_SEARCHES[name]]) == 1:
        return [[None] if n == _SEARCHES[name] else range(len(shape)) for n, shape in enumerate(shapes)]
    if name == "index_select" and shapes[0]:
        return _indexed([*[None] * (given["dim"] % len(shapes[0])), given["index"]], shapes)
    if name == "index":
        return _indexed(given["indices"], shapes)
    if name == "index_put":
        return _assigned(given["indices"], shapes)
    return _repeated(*shapes) if name == "repeat" else _mixed(shapes)


def _mixed(shapes: Sequence[Shape]) -> Labels:
    return [[None] * len(shape) for shape in shapes]


def _leading(shape: Shape, count: int) -> list[int | None]:
    return [axis if axis < count else None for axis in range(len(shape))]


def _leading_axes_spared(name: str, given: dict[str, Any], rank: int) -> int | None:
    """For an operator that works on the last axes of its first operand, how many others there are."""
    if name in ("tril", "triu"):
        return rank - 2
    if name == "diag_embed":
        return int(min(given["dim1"] % (rank + 1), given["dim2"] % (rank + 1), rank - 1))
    if name == "native_layer_norm":
        return rank - len(given["normalized_shape"])
    return rank - len(given["pad"]) // 2 if name == "constant_pad_nd" else None


def _along(dims: int | Sequence[int] | None, shapes: Sequence[Shape]) -> Labels:
    rank = max(map(len, shapes))
    worked = {axis % max(rank, 1) for axis in ([dims] if isinstance(dims, int) else dims or range(rank))}
    kept = [axis for axis in range(rank) if axis not in worked]
    whole = [None if axis in worked else axis for axis in range(rank)]
    labels: Labels = [whole if len(shape) == rank else kept for shape in shapes]
    # A gather may read fewer rows than it is given, and a cat may take an empty vector.
    sizes = {
        tuple(size for size, label in zip(shape, own, strict=False) if label is not None)
        for shape, own in zip(shapes, labels, strict=True)
    }
    return labels if len(sizes) == 1 else _mixed(shapes)


def _indexed(indices: Sequence[Place | None], shapes: Sequence[Shape]) -> Labels:
    """The labels of ``x[indices]``, where None is a whole axis. Only adjacent indices have a rule."""
    table, *keys, result = shapes
    first = next(axis for axis, index in enumerate(indices) if index is not None)
    adjacent = indices[first : first + len(keys)]
    if [index and (index.dtype, len(index.shape)) for index in adjacent] == [(torch.bool, 1)]:
        spared = [None if axis == first else axis for axis in range(len(table))]
        return [spared, [None], spared]
    if any(index is None or index.dtype in MASKS for index in adjacent):
        return _mixed(shapes)
    later = len(table) - first - len(keys)
    end = len(result) - later  # The axes of the indices end here in the result.
    of_table = [*range(first), *[None] * len(keys), *range(end, len(result))]
    return [of_table, *[range(end - len(key), end) for key in keys], range(len(result))]


def _assigned(indices: Sequence[Place | None], shapes: Sequence[Shape]) -> Labels:
    """The labels of ``x[indices] = values``, for one index: a vector, or a mask that gets a single value."""
    target, key, *_, values, _ = shapes
    *whole, index = indices
    if len(shapes) != 4 or index is None:
        return _mixed(shapes)
    axes, first = range(len(target)), len(whole)
    if index.dtype == torch.bool:
        return _mixed(shapes) if values else [axes, axes[first : first + len(key)], [], axes]
    spared = [None if axis == first else axis for axis in axes]
    is_vector = len(key) == 1 and len(values) <= len(target)
    return [spared, [None], spared[len(target) - len(values) :], spared] if is_vector else _mixed(shapes)


def _repeated(source: Shape, result: Shape) -> Labels:
    added = len(result) - len(source)
    sizes = enumerate(zip((1,) * added + source, result, strict=True))
    kept = [axis if old in (1, new) else None for axis, (old, new) in sizes]
    return [kept[added:], kept]
