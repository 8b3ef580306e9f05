"""A user's function of time, state and parameters, as a value that a program can hold.

A function that can be traced becomes instructions. For any other, a program holds a call, which only the
stepper can run.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from torch_tensor0.engine.autodiff._tangent import push_forward
from torch_tensor0.engine.ir._expr import Expr, lift, node, operands_first, rewrite
from torch_tensor0.engine.tracing._in_torch import apply_in_torch

# Each is an opcode, the numbers of its operands, and its fields. The last lists the entries of the result.
Instructions: TypeAlias = tuple[tuple[str, tuple[int, ...], tuple[Any, ...]], ...]
# What a function raises when it was not written for the kind of value that it is given.
UNSUITED = (TypeError, AttributeError, ValueError, RuntimeError, LookupError)
# More paths than any state has components, so that a trial call shows which axis of a result is theirs.
TRIAL_PATHS = 257


class Formula(NamedTuple):
    """A function of time, state and parameters. Unlike a lambda it compares by value, and can be stored."""

    name: str
    instructions: Instructions | None = None  # None if only PyTorch can call the function.
    reason: str | None = None  # Why it has no instructions.
    size: int = 0  # The components of the state, or 0 if the state is one value.
    parameters: tuple[str, ...] = ()
    columns: int = 0  # Of a result that is a matrix.
    is_one: bool = True  # It gives one value for all components.
    is_per_path: bool = False  # PyTorch has to call it through vmap, as it takes one path and not many.

    def __call__(self, t: Any, x: Any = None) -> Tensor:
        """The value in PyTorch, for a formula with instructions, one value as its state and no parameters."""
        t = torch.as_tensor(t, dtype=None if isinstance(t, Tensor) else torch.float64)
        arguments = t, t if x is None else torch.as_tensor(x).to(t)
        *steps, (_, (result,), _) = self.instructions or ()
        values: list[Tensor] = []
        for op, operands, fields in steps:
            if operands:
                values.append(apply_in_torch(op, [values[number] for number in operands], t.dtype))
            else:
                values.append(t.new_full((), fields[0]) if op == "constant" else arguments[fields[0]])
        return values[result]

    def at(self, t: Expr, x: Sequence[Expr], params: Sequence[Expr] = ()) -> list[Expr]:
        """The entries of the result in a program, row by row."""
        if self.instructions is None:
            return self._called(self.name, t, *x, *params)
        values: list[Expr] = []
        for op, operands, fields in self.instructions:
            values.append(node(op, *(values[number] for number in operands), fields=fields))
        return _filled_in(values[-1].operands, [t, *x, *params])

    def slope_at(
        self, t: Expr, x: Sequence[Expr], params: Sequence[Expr], direction: Sequence[Expr]
    ) -> list[Expr]:
        """The derivative of each entry as the state moves along ``direction``."""
        if self.instructions is None:
            return self._called(f"{self.name} slope", t, *x, *params, *direction)
        time, state, others = self.placeholders()
        moves = _placeholders(1 + len(state) + len(others), len(state))
        entries = self.at(time, state, others)
        slopes = push_forward(entries, dict(zip(state, moves, strict=True)))
        return _filled_in([slopes.get(entry, lift(0.0)) for entry in entries], [t, *x, *params, *direction])

    def placeholders(self) -> tuple[Expr, list[Expr], list[Expr]]:
        """What stands for the time, the state and the parameters in the instructions."""
        count = self.size or 1
        return _placeholders(0, 1)[0], _placeholders(1, count), _placeholders(1 + count, len(self.parameters))

    def _called(self, name: str, *operands: Expr) -> list[Expr]:
        call = node("call", *operands, fields=(name,))
        return [node("entry", call, fields=(i,)) for i in range((self.size or 1) * (self.columns or 1))]


def formula_of_expr(name: str, value: Expr) -> Formula:
    """The formula of an expression in ``Expr.t()`` and ``Expr.x()``."""
    t, (x,), _ = Formula(name).placeholders()
    return Formula(name, instructions_of([value(t, x)]))


def _placeholders(first: int, count: int) -> list[Expr]:
    return [node("argument", fields=(place,)) for place in range(first, first + count)]


def _filled_in(values: Sequence[Expr], arguments: Sequence[Expr]) -> list[Expr]:
    return rewrite(list(values), lambda value: arguments[value.fields[0]] if value.op == "argument" else None)


def instructions_of(entries: Sequence[Any]) -> Instructions:
    """The instructions that compute ``entries``, which are expressions or numbers."""
    values = operands_first([node("entries", *map(lift, entries))])
    numbers = {value: number for number, value in enumerate(values)}
    return tuple(
        (value.op, tuple(numbers[operand] for operand in value.operands), value.fields) for value in values
    )


def value_of(formula: Formula, function: Any, t: Any, x: Any, params: Sequence[Any]) -> Any:
    """What ``function`` gives for these arguments. It may be an expression, or the value itself."""
    if isinstance(function, Expr):
        return function(t, x) if isinstance(t, Expr) else formula_of_expr(formula.name, function)(t, x)
    if not callable(function):
        return function
    return function(t, x, **dict(zip(formula.parameters, params, strict=True)))


def entries_of(formula: Formula, value: Any) -> list[Any]:
    """The entries of ``value``, which has the shape of ``formula``, row by row."""
    if formula.is_one:
        return [value] * (formula.size or 1)
    return [entry for row in value for entry in row] if formula.columns else list(value)


def _length(value: Any) -> int | None:
    """The number of entries of ``value``, or None for one value, which may be a tensor over the paths."""
    if isinstance(value, (Tensor, np.ndarray)):
        return None if value.shape in ((), (TRIAL_PATHS,)) else len(value)
    return len(value) if isinstance(value, (list, tuple)) else None


def shaped(owner: str, blank: Formula, value: Any) -> Formula:
    """``blank`` with the shape of ``value``, which its function gave."""
    rows = _length(value)
    widths = {_length(row) for row in value} if rows else {None}
    columns, *other_widths = widths
    is_valid = rows in (None, blank.size or None) and not other_widths
    if is_valid and columns is not None:
        is_flat = all(_length(entry) is None for row in value for entry in row)
        is_valid = is_flat and blank.name != "drift" and 0 < columns < TRIAL_PATHS - 1
    if not is_valid:
        lengths = f" of lengths {widths}" if columns else ""
        found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"{rows} entries{lengths}"
        raise ValueError(
            f"{owner}: {blank.name} gave {found}, for a state of {blank.size or 'one value and no'} "
            f"components over {TRIAL_PATHS} paths. Give one value for each component, or for diffusion one "
            "row; the paths go last."
        )
    return blank._replace(columns=columns or 0, is_one=rows is None)
