"""The opcodes of a program, computed by PyTorch with the same values and derivatives as in a kernel."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.ir._opcodes import MARKS


def program_sqrt(x: Tensor) -> Tensor:
    """The square root as a program has it, with a slope of 0 at 0."""
    return x.where(x != 0, 1).sqrt() * (x != 0)


class _Decided(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, deciding: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> NoReturn:
        raise NotImplementedError("Cannot differentiate a time of first passage, which moves only in jumps.")


def _steered(value: Tensor, x: Tensor, slope: Tensor) -> Tensor:
    term = slope.detach() * x
    return value + (term - term.detach()).nan_to_num(0.0)


# The opcodes of an Expr that torch has under no such name, or with other rules at a tie or at 0.
_IN_TORCH: dict[str, Callable[..., Tensor]] = {
    "fma": lambda a, b, c: a * b + c,
    "where": lambda condition, a, b: a.where(condition != 0, b),
    "max": lambda a, b: a.where((a >= b) | a.isnan(), b),
    "min": lambda a, b: a.where((a <= b) | a.isnan(), b),
    "sqrt": program_sqrt,
    **dict.fromkeys(MARKS, lambda a: a),
    "discrete": _Decided.apply,
    "steer": _steered,
    "scale": lambda a, b: (a * b).where(a != 0, 0),
    "guard": lambda a, valid: a * torch.where(valid != 0, 1.0, torch.nan),
    # Torch would spread the NaN slope of a branch not taken, so 0 / 0 has none.
    "div": lambda a, b: (a / b.where((a != 0) | (b != 0), 1)).where((a != 0) | (b != 0), torch.nan),
}


def apply_in_torch(op: str, operands: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    return (_IN_TORCH[op] if op in _IN_TORCH else getattr(torch, op))(*operands).to(dtype)


def across_in_torch(value: Expr, operands: Sequence[Tensor]) -> Tensor:
    """An opcode that crosses entries. Those are on the first axis, and the other axes broadcast."""
    if value.op == "slice":
        return operands[0].narrow(0, value.fields[0], value.size)
    left, right = operands
    if value.op == "product":
        depth, turned = value.fields
        left = (
            left.unflatten(0, (depth, -1)).transpose(0, 1) if turned & 1 else left.unflatten(0, (-1, depth))
        )
        right = (
            right.unflatten(0, (-1, depth)).transpose(0, 1) if turned & 2 else right.unflatten(0, (depth, -1))
        )
        return torch.einsum("ik...,kj...->ij...", left, right).flatten(0, 1)
    others = torch.broadcast_shapes(left.shape[1:], right.shape[1:])
    left, right = left.expand(-1, *others), right.expand(-1, *others)
    if value.op == "join":
        return torch.cat([left, right])
    index = right.nan_to_num(0.0).clamp(0, len(left) - 1 if value.op == "gather" else value.size - 1).long()
    if value.op == "gather":
        return left.gather(0, index)
    return left.new_zeros(value.size, *others).scatter_add(0, index, left)
