"""What follows from the stored points alone: at which of them a condition holds, or a state changes."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from torch_tensor0.engine.ir._arrays import constants, gather, spread
from torch_tensor0.engine.ir._expr import Expr, lift, node, operands_first, with_operands
from torch_tensor0.engine.ir._program import Program
from torch_tensor0.engine.jumps._edges import Gates

# No test of the column is deeper than this.
_DEEPEST_CONDITION = 16
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fma": lambda a, b, c: a * b + c,
    "floor": np.floor,
    "max": np.maximum,
    "min": np.minimum,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "where": np.where,
}


class Dates:
    """The ``points`` that a run of ``program`` stores. A *column* is the place of one among them."""

    def __init__(self, program: Program, points: Sequence[int]) -> None:
        self._program = program
        self.points = np.asarray(points)
        self.last = len(points) - 1
        self.by_column = cache(self._by_column)

    def _by_column(self, root: Expr, depth: int = 0) -> np.ndarray | None:
        """The scalar ``root`` at each column, or None if it depends on anything else."""
        if root.size > 1 or depth > _DEEPEST_CONDITION:
            return None
        if root.op in ("column", "constant"):
            return (
                np.arange(self.last + 1.0) if root.op == "column" else np.full(self.last + 1, root.fields[0])
            )
        if root.op == "gather" and root.operands[0].op == "constants":
            index = self.by_column(root.operands[1], depth + 1)
            return None if index is None else np.take(root.operands[0].fields, index.astype(int), mode="clip")
        if root.op not in _IN_NUMPY:
            return None
        operands = [self.by_column(operand, depth + 1) for operand in root.operands]
        with np.errstate(all="ignore"):
            return None if any(x is None for x in operands) else _IN_NUMPY[root.op](*operands).astype(float)

    def schedule(self, gates: Gates) -> Gates:
        """The ``gates`` that depend on the column alone."""
        return {condition: side for condition, side in gates.items() if self.by_column(condition) is not None}

    def last_change(self, number: int) -> int:
        """The last column after which the state ``number`` may be new."""
        if number in self._program.updated:
            return self.last
        value = self._program.noted.get(number)
        if value is None:
            return 0
        is_held = (
            value.op == "where" and value.operands[2].op == "get" and value.operands[2].fields == (number,)
        )
        flags = self.by_column(value.operands[0]) if is_held else None
        return self.last if flags is None else int(np.flatnonzero(flags).max(initial=0))

    def at(self, column: int, root: Expr) -> Expr:
        """``root`` as it is at this ``column``, without the branches that are not taken there."""
        new: dict[Expr, Expr] = {}
        for value in operands_first([root]):
            flags = self.by_column(value.operands[0]) if value.op == "where" else None
            if value.op == "column":
                new[value] = lift(column)
            elif flags is not None:
                new[value] = spread(new[value.operands[1 if flags[column] else 2]], value.size)
            else:
                new[value] = with_operands(value, [new[operand] for operand in value.operands])
        return new[root]

    def reached(self) -> tuple[Expr, Expr]:
        """Within a step: whether the point that it reaches is stored, and if so its column."""
        index, first = node("index"), int(self.points[0])
        strides = np.unique(np.diff(self.points))
        if len(strides) > 1:
            columns = np.full(self.points[-1], -1)
            columns[self.points[first == 0 :] - 1] = np.arange(first == 0, self.last + 1)
            column = gather(constants(columns.tolist()), index)
            return column >= 0, column
        distance, stride = index + (1 - first), int(strides.max(initial=1))
        if stride == 1:
            return lift(1.0) if first <= 1 else distance >= 0, distance
        column = ((distance + 0.5) / stride).floor()
        return (column * stride == distance) & (distance >= 0), column
