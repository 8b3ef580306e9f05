"""Arrays in programs: the operations that move or combine the entries of a value.

An array is an ``Expr`` whose ``size`` is above 1. It is flat, and a matrix lies row by row. Arithmetic acts
entry by entry, and a scalar operand serves every entry. A size is fixed when the program is traced.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any, overload

import numpy as np

from torch_tensor0.engine.ir._expr import Expr, Operand, lift, node

# A selection of entries in at most this many runs of neighbours is cut and joined, and needs no table.
_MOST_RUNS = 4
# A pattern of at most this many numbers is written out, so that unrolling can act on its entries.
_MOST_WRITTEN = 256


def filled(number: float, size: int) -> Expr:
    """The array that holds ``number`` in each of its ``size`` entries."""
    return node("constant", fields=(float(number),), size=size)


def constants(numbers: Sequence[float]) -> Expr:
    """The array of these ``numbers``. They go into the program's text, so data should be an input instead."""
    if len(set(map(repr, numbers))) == 1:
        return filled(numbers[0], len(numbers))
    return node("constants", fields=tuple(map(float, numbers)), size=len(numbers))


def positions(size: int) -> Expr:
    """The array 0, 1, ..., ``size - 1``."""
    return node("range", size=size) if size > 1 else lift(0.0)


def pattern(size: int, rule: Callable[[Any], Any]) -> Expr:
    """The array of ``rule(position)``, such as a mask or an index. ``rule`` may use NumPy's ``floor``."""
    if size > _MOST_WRITTEN:
        return lift(rule(positions(size)))
    return constants(rule(np.arange(size, dtype=float)).tolist())


def spread(value: Operand, size: int) -> Expr:
    """``value`` as an array of ``size`` entries, if it is a scalar or has that size already."""
    value = lift(value)
    if value.size == size:
        return value
    if value.size != 1:
        raise ValueError(f"An array of {value.size} entries cannot stand for one of {size}.")
    return filled(value.fields[0], size) if value.op == "constant" else node("mul", value, filled(1.0, size))


def part(value: Expr, first: int, size: int = 1) -> Expr:
    """The ``size`` entries of ``value`` from entry ``first`` on."""
    if not 0 <= first < first + size <= value.size:
        raise IndexError(f"An array of {value.size} entries has no entries {first} to {first + size - 1}.")
    if size == value.size:
        return value
    op, operands, fields = value.op, value.operands, value.fields
    if op == "constant":
        return filled(fields[0], size)
    if op == "constants":
        return constants(fields[first : first + size])
    if op == "range" and size == 1:
        return lift(first)
    if op in ("param", "load"):
        return node(op, fields=(fields[0], fields[1] + first), size=size)
    if op == "guard" and operands[0].op in ("param", "load") and operands[1].size == 1:
        return node("guard", part(operands[0], first, size), operands[1])
    if op == "slice":
        return part(operands[0], fields[0] + first, size)
    if op == "join" and first + size <= operands[0].size:
        return part(operands[0], first, size)
    if op == "join" and first >= operands[0].size:
        return part(operands[1], first - operands[0].size, size)
    return node("slice", value, fields=(first,), size=size)


def join(values: Iterable[Operand]) -> Expr:
    """The entries of ``values``, which are scalars or arrays, one after another."""
    parts = [lift(value) for value in values]
    if len(parts) == 1:
        return parts[0]
    if all(value.op == "constant" and value.size == 1 for value in parts):
        return constants([value.fields[0] for value in parts])
    left, right = join(parts[: len(parts) // 2]), join(parts[len(parts) // 2 :])
    return node("join", left, right, size=left.size + right.size)


def gather(table: Expr, index: Operand) -> Expr:
    """The entry of ``table`` at each entry of ``index``, which is rounded down and kept inside the table.

    An index that is NaN counts as 0. A table that is the same for all paths and steps may be large: neither
    reading it nor its gradient costs more in a step for that.
    """
    index = lift(index)
    return spread(table, index.size) if table.size == 1 else node("gather", table, index, size=index.size)


def scatter(amounts: Expr, index: Expr, size: int) -> Expr:
    """``size`` zeros, with each of ``amounts`` added where ``gather`` would read at its ``index``."""
    return node("scatter", spread(amounts, index.size), index, size=size)


def take(value: Expr, indices: Sequence[int]) -> Expr:
    """The entries of ``value`` at these ``indices``, which are known now."""
    if value.size == 1:
        return spread(value, len(indices))
    starts = [place for place, index in enumerate(indices) if place == 0 or index != indices[place - 1] + 1]
    if len(starts) > _MOST_RUNS:
        return gather(value, constants(indices))
    ends = [*starts[1:], len(indices)]
    return join(part(value, indices[start], end - start) for start, end in zip(starts, ends, strict=True))


def every(value: Expr, first: int, stride: int, size: int) -> Expr:
    """The ``size`` entries of ``value`` that lie ``stride`` apart, from entry ``first`` on."""
    if stride == 1 or size == 1:
        return part(value, first, size)
    return gather(value, pattern(size, lambda position: first + stride * position))


def product(
    left: Expr, right: Expr, depth: int, *, left_turned: bool = False, right_turned: bool = False
) -> Expr:
    """The matrix product of ``left``, which has ``depth`` columns, and ``right``, which has ``depth`` rows.

    A factor that is *turned* is given as its transpose. A vector is a matrix of one row or one column.
    """
    if left.size % depth or right.size % depth:
        raise ValueError(f"Arrays of {left.size} and {right.size} entries have no product of depth {depth}.")
    if depth == 1 and 1 in (left.size, right.size):
        return left * right
    size = (left.size // depth) * (right.size // depth)
    return node("product", left, right, fields=(depth, left_turned + 2 * right_turned), size=size)


def total(value: Expr) -> Expr:
    """The sum of the entries of ``value``."""
    if value.op == "mul" and value.size > 1:
        weights, other = sorted(value.operands, key=lambda factor: factor.varies)
        if weights.size == other.size and not weights.varies:
            return product(weights, other, value.size)
    return product(filled(1.0, value.size), value, value.size)


def folded(value: Expr, combine: Callable[[Expr, Expr], Expr], width: int = 1) -> Expr:
    """The rows of ``value``, of ``width`` entries each, combined into one. Any grouping must serve."""
    while value.size > width:
        half = value.size // width // 2 * width
        paired = combine(part(value, 0, half), part(value, half, half))
        value = paired if 2 * half == value.size else join([paired, part(value, 2 * half, width)])
    return value


def scanned(value: Expr, combine: Callable[[Expr, Expr], Expr], width: int = 1) -> Expr:
    """Each row of ``value``, of ``width`` entries, combined with all rows before it (Hillis and Steele)."""
    reach = width
    while reach < value.size:
        rest = value.size - reach
        value = join([part(value, 0, reach), combine(part(value, 0, rest), part(value, reach, rest))])
        reach *= 2
    return value


def in_layers(pieces: Iterable[tuple[int, Expr]], size: int) -> list[list[Expr]]:
    """Layers whose sum is that of ``pieces``, each of which is a first entry and the values from there on.

    The parts of a layer follow each other and fill ``size`` entries, with zeros where it has no piece.
    """
    merged: dict[tuple[int, int], Expr] = {}
    for first, piece in pieces:
        place = (first, piece.size)
        merged[place] = merged[place] + piece if place in merged else piece
    layers: list[list[Expr]] = [[]]
    ends = [0]
    for (first, length), piece in sorted(merged.items(), key=lambda item: item[0]):
        if first < min(ends):
            layers.append([])
            ends.append(0)
        layer = next(layer for layer, end in enumerate(ends) if end <= first)
        layers[layer] += [filled(0.0, first - ends[layer]), piece] if first > ends[layer] else [piece]
        ends[layer] = first + length
    return [
        [*layer, filled(0.0, size - end)] if end < size else layer
        for layer, end in zip(layers, ends, strict=True)
    ]


def placed(pieces: Iterable[tuple[int, Expr]], size: int) -> Expr:
    """``size`` zeros, plus ``pieces``, each of which is a first entry and the values from there on."""
    return reduce(Expr.__add__, map(join, in_layers(pieces, size)))


class Entries(Sequence[Expr]):
    """The entries of ``array``, for code that takes them one at a time. Each is made when it is asked for."""

    def __init__(self, array: Expr) -> None:
        self.array = array

    def __len__(self) -> int:
        return self.array.size

    @overload
    def __getitem__(self, index: int) -> Expr: ...
    @overload
    def __getitem__(self, index: slice) -> list[Expr]: ...
    def __getitem__(self, index: int | slice) -> Expr | list[Expr]:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [part(self.array, first) for first in chosen]
        return part(self.array, chosen)

    def __add__(self, other: Iterable[Operand]) -> list[Operand]:
        return [*self, *other]

    def __radd__(self, other: Iterable[Operand]) -> list[Operand]:
        return [*other, *self]
