"""Tensors as a program has them: a flat expression, and where in it each entry is.

Moving entries only changes that index. It becomes instructions when arithmetic needs the entries in order.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torch_tensor0.engine.ir._arrays import constants, gather, join, part, positions, product, spread, take
from torch_tensor0.engine.ir._expr import Expr, lift
from torch_tensor0.engine.tracing._record import Untraceable

# An index with more runs of neighbours than this is computed, if it has a rule.
_MOST_LISTED_RUNS = 64
# An index without a rule is written into the program's text.
_MOST_LISTED = 1 << 16


@dataclass(frozen=True, eq=False)
class Array:
    """The tensor that has entry ``index[i]`` of ``source`` at each place ``i``."""

    source: Expr
    index: np.ndarray

    @staticmethod
    def of(value: Any, shape: Sequence[int] = ()) -> "Array":
        """The entries of ``value`` row by row, or the scalar ``value`` in every place."""
        value = lift(value)
        if value.size == 1:
            return Array(value, np.broadcast_to(0, shape))
        return Array(value, np.arange(value.size).reshape(shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.index.shape

    def moved(self, move: Callable[..., Any], *args: Any) -> "Array":
        """The array whose entries are moved as ``move(index, *args)`` moves those of a NumPy array."""
        return Array(self.source, np.asarray(move(self.index, *args)))

    def compact(self) -> Expr:
        """The entries row by row, or a scalar if they are all one and the same."""
        index = self.index.reshape(-1)
        if not index.size:
            raise Untraceable("It computes with a tensor that has no entries.")
        if (index == index[0]).all():
            return part(self.source, int(index[0]))
        runs = 1 + np.count_nonzero(np.diff(index) != 1)
        if runs == 1:
            return part(self.source, int(index[0]), index.size)
        if runs > _MOST_LISTED_RUNS and (computed := _computed(self.index)) is not None:
            return gather(self.source, computed)
        if runs > _MOST_LISTED_RUNS and index.size > _MOST_LISTED:
            raise Untraceable(f"It shuffles a value of shape {self.shape}, which is too large for a kernel.")
        return take(self.source, index.tolist())

    def flat(self) -> Expr:
        """The entries row by row."""
        return spread(self.compact(), self.index.size)

    def numbers(self) -> np.ndarray | None:
        """The values of the entries, if they are known now."""
        if self.source.op == "constant":
            return np.full(self.shape, self.source.fields[0])
        return np.array(self.source.fields)[self.index] if self.source.op == "constants" else None


def _computed(index: np.ndarray) -> Expr | None:
    """``index`` as a sum of a term for each axis, as that of any view is, or None if it is no such sum."""
    first, counting = int(index.flat[0]), positions(index.size)
    expected, found = np.asarray(first), lift(first)
    for axis, length in enumerate(index.shape):
        offsets = np.moveaxis(index, axis, 0).reshape(length, -1)[:, 0] - first
        expected = np.add.outer(expected, offsets)
        if not offsets.any():
            continue
        row = (counting / math.prod(index.shape[axis + 1 :])).floor()
        place = row - length * (row / length).floor()
        is_even = (offsets == offsets[1] * np.arange(length)).all()
        found = found + (place * int(offsets[1]) if is_even else gather(constants(offsets.tolist()), place))
    return found if (expected == index).all() else None


def pooled(arrays: Sequence[Array]) -> list[Array]:
    """``arrays`` with one source, which joins theirs."""
    starts, size = dict[Expr, int](), 0
    for array in arrays:
        if array.source not in starts:
            starts[array.source], size = size, size + array.source.size
    source = join(starts)
    return [Array(source, array.index + starts[array.source]) for array in arrays]


def entrywise(function: Callable[..., Any], *args: Any, **keywords: Any) -> Array:
    """``function`` of expressions, at each entry of the arrays among ``args``, which broadcast."""
    shape = np.broadcast_shapes(*[arg.shape for arg in args if isinstance(arg, Array)])
    first, *rest = [
        arg.moved(np.broadcast_to, shape).compact() if isinstance(arg, Array) else arg for arg in args
    ]
    return Array.of(function(lift(first), *rest, **keywords), shape)


def matrix_product(left: Array, right: Array) -> Array:
    """``left @ right``, for vectors and matrices. A factor that is stored as its transpose stays so."""
    depth, shape = right.shape[0], left.shape[:-1] + right.shape[1:]
    if not depth:
        return Array.of(0.0, shape)
    (a, left_turned), (b, right_turned) = _oriented(left), _oriented(right)
    return Array.of(product(a, b, depth, left_turned=left_turned, right_turned=right_turned), shape)


def _oriented(factor: Array) -> tuple[Expr, bool]:
    is_turned = (
        len(factor.shape) == 2 and 1 not in factor.shape and (np.diff(factor.index.T.ravel()) == 1).all()
    )
    return (factor.moved(np.transpose) if is_turned else factor).flat(), bool(is_turned)
