"""Which components of the state each entry of a formula can depend on, judging by its instructions."""

from typing import NamedTuple

import numpy as np

from torch_tensor0.engine.ir._arrays import join
from torch_tensor0.engine.ir._expr import Expr, is_constant, operands_first
from torch_tensor0.engine.tracing._formula import Formula


class Dependence(NamedTuple):
    """The lowest and the highest component that each entry follows. The highest is -1 if it follows none."""

    lowest: np.ndarray
    highest: np.ndarray

    @property
    def on_the_state(self) -> np.ndarray:
        return self.highest >= 0


def dependence_of(formula: Formula) -> Dependence:
    """The dependence of the entries of ``formula``, which has instructions, row by row."""
    t, x, params = formula.placeholders()
    root, size = join(formula.at(t, [x], params)), formula.size or 1
    # The highest component, and the highest counted from the other end. Each combines by a maximum.
    found: dict[Expr, np.ndarray] = {}
    for value in operands_first([root]):
        if value is x:
            components = np.arange(x.size) % size
            found[value] = np.stack([components, size - 1 - components])
        elif any(operand in found for operand in _followed(value)):
            found[value] = np.broadcast_to(_combined(value, found), (2, value.size))
    highest, from_the_end = np.broadcast_to(_of(root, found), (2, formula.entries))
    return Dependence(size - 1 - from_the_end, highest)


def _followed(value: Expr) -> tuple[Expr, ...]:
    # People add 0 * x to give a constant the shape of x.
    is_zero = value.op in ("mul", "fma") and any(is_constant(x, 0.0) for x in value.operands[:2])
    return value.operands[2:] if is_zero else value.operands


def _of(value: Expr, found: dict[Expr, np.ndarray]) -> np.ndarray:
    return found[value] if value in found else np.broadcast_to(-1, (2, value.size))


def _combined(value: Expr, found: dict[Expr, np.ndarray]) -> np.ndarray:
    operands = [_of(operand, found) for operand in _followed(value)]
    if value.op == "slice":
        return operands[0][:, value.fields[0] : value.fields[0] + value.size]
    if value.op == "join":
        return np.concatenate(operands, 1)
    if value.op == "gather" and value.operands[1].op == "constants":
        return operands[0][:, np.array(value.operands[1].fields, dtype=np.int64)]
    if value.op == "gather":
        return np.maximum(operands[0].max(1, keepdims=True), operands[1])
    if value.op == "product":
        (depth, turned), (left, right) = value.fields, operands
        rows = left.reshape(2, depth, -1).max(1) if turned & 1 else left.reshape(2, -1, depth).max(2)
        columns = right.reshape(2, -1, depth).max(2) if turned & 2 else right.reshape(2, depth, -1).max(1)
        return np.maximum(rows[:, :, None], columns[:, None, :]).reshape(2, -1)
    return np.max(np.broadcast_arrays(*operands), 0)
