"""A user's function of time and state, as a formula that a program can hold."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_tensor0.engine.ir._expr import Expr, lift, node, operands_first
from torch_tensor0.ops._pytrees import tree_leaves

Coefficient: TypeAlias = Expr | float | Callable[[Any, Any], Any]
# Each entry is an opcode, the numbers of its operands, and its fields. Unlike an Expr it compares by value.
Formula: TypeAlias = tuple[tuple[str, tuple[int, ...], tuple[Any, ...]], ...]
# What a function raises when it was not written for the kind of value that it is given.
UNSUITED = (TypeError, AttributeError, ValueError, RuntimeError, LookupError)


class refusing_tensors(TorchFunctionMode):
    """While a user's function is traced.

    Reading a tensor, as by ``item`` or ``if``, would freeze its value.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves((args, kwargs))):
            raise ValueError(
                "It uses a tensor that it captured. To keep it in the kernel, make that a parameter of the "
                "process."
            )
        return function(*args, **(kwargs or {}))


def formula_of(owner: str, name: str, coefficient: Coefficient) -> Formula | str:
    """The formula of ``coefficient``, or the reason why it has none."""
    if not callable(coefficient):
        try:
            traced = lift(coefficient)
        except TypeError:
            raise TypeError(
                f"{owner}: {name} must be a number, an Expr or a function of (t, x), got {coefficient!r}. "
                "For a tensor c, pass lambda t, x: c."
            ) from None
    else:
        try:
            with refusing_tensors():
                traced = lift(coefficient(Expr.t(), Expr.x()))
        except UNSUITED as error:
            return f"{name} cannot be traced, so it is stepped in PyTorch. {type(error).__name__}: {error}"
    return as_formula(traced)


def as_formula(traced: Expr) -> Formula:
    values = operands_first([traced])
    numbers = {value: number for number, value in enumerate(values)}
    return tuple(
        (value.op, tuple(numbers[operand] for operand in value.operands), value.fields) for value in values
    )


def expression_of(formula: Formula | str) -> Expr:
    """A name stands for a function that only PyTorch can call."""
    if isinstance(formula, str):
        return node("call", Expr.t(), Expr.x(), fields=(formula,))
    values: list[Expr] = []
    for op, operands, fields in formula:
        values.append(node(op, *(values[number] for number in operands), fields=fields))
    return values[-1]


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
    "discrete": _Decided.apply,
    "steer": _steered,
    "scale": lambda a, b: (a * b).where(a != 0, 0),
    "guard": lambda a, valid: a * torch.where(valid != 0, 1.0, torch.nan),
    # Torch would spread the NaN slope of a branch not taken, so 0 / 0 has none.
    "div": lambda a, b: (a / b.where((a != 0) | (b != 0), 1)).where((a != 0) | (b != 0), torch.nan),
}


def apply_in_torch(op: str, operands: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    return (_IN_TORCH[op] if op in _IN_TORCH else getattr(torch, op))(*operands).to(dtype)


def evaluate(formula: Formula, t: Tensor, x: Tensor) -> Tensor:
    """The formula in PyTorch."""
    values: list[Tensor] = []
    for op, operands, fields in formula:
        if operands:
            values.append(apply_in_torch(op, [values[number] for number in operands], x.dtype))
        else:
            values.append(x.new_full((), fields[0]) if op == "constant" else t if op == "t" else x)
    return values[-1]
