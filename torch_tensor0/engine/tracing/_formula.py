"""A user's function of time, state and parameters, as a value that a program can hold.

A function that can be traced becomes instructions. For any other, a program holds a call, which only the
stepper can run.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_tensor0.engine.autodiff._tangent import push_forward
from torch_tensor0.engine.ir._expr import Expr, lift, node, operands_first, rewrite
from torch_tensor0.engine.tracing._in_torch import apply_in_torch
from torch_tensor0.ops._pytrees import tree_leaves

# Each is an opcode, the numbers of its operands, and its fields. The last lists the entries of the result.
Instructions: TypeAlias = tuple[tuple[str, tuple[int, ...], tuple[Any, ...]], ...]
# What a function raises when it was not written for the kind of value that it is given.
UNSUITED = (TypeError, AttributeError, ValueError, RuntimeError, LookupError)
# More paths than any state has components, so that a trial call shows which axis of a result is theirs.
_TRIAL_PATHS = 257


class Formula(NamedTuple):
    """A function of time, state and parameters. Unlike a lambda it compares by value, and can be stored."""

    name: str
    instructions: Instructions | None = None  # None if only PyTorch can call the function.
    reason: str | None = None  # Why it has no instructions.
    size: int = 0  # The components of the state, or 0 if the state is one value.
    parameters: tuple[str, ...] = ()
    columns: int = 0  # Of a result that is a matrix.
    is_one: bool = True  # It gives one value for all components.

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


class refusing_tensors(TorchFunctionMode):
    """The mode in which a user's function is traced. Reading a tensor there would freeze its value."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves((args, kwargs))):
            raise ValueError(
                "It uses a tensor that it captured. To keep it in the kernel, make that a parameter of the "
                "process."
            )
        return function(*args, **(kwargs or {}))


def scalar_formula(name: str, function: Expr | float | Callable[[Any, Any], Any]) -> Formula:
    """The formula of a number, an ``Expr``, or a function of ``(t, x)`` that gives one value."""
    formula = Formula(name)
    try:
        with refusing_tensors():
            value = lift(function(Expr.t(), Expr.x()) if callable(function) else function)
    except UNSUITED as error:
        return formula._replace(reason=_reason(name, error))
    t, (x,), _ = formula.placeholders()
    return formula._replace(instructions=_instructions([value(t, x)]))


def vector_formulas(
    owner: str, functions: Mapping[str, Any], size: int, parameters: tuple[str, ...], one: Tensor
) -> list[Formula]:
    """The formulas of functions of a state with ``size`` components. Either all have instructions or none.

    Functions that cannot be traced show their shapes in a trial call, on copies of ``one``.
    """
    blanks = [Formula(name, size=size, parameters=parameters) for name in functions]
    formulas = []
    try:
        for blank in blanks:
            formulas.append(_traced(owner, blank, functions[blank.name]))
        return formulas
    except UNSUITED as error:
        reason = _reason(blank.name, error)
    x = one.repeat(size, _TRIAL_PATHS) if size else one.repeat(_TRIAL_PATHS)
    formulas = []
    for blank in blanks:
        try:
            with torch.no_grad():
                value = _value_of(blank, functions[blank.name], one, x, [one] * len(parameters))
        except UNSUITED as error:
            error.add_note(
                f"{owner}: {reason}\nThere it gets all paths at once, so use torch.where and not `if`."
            )
            raise
        formulas.append(_shaped(owner, blank, value)._replace(reason=reason))
    return formulas


def call_in_torch(
    formula: Formula, function: Any, operands: Sequence[Tensor], is_slope: bool = False
) -> Sequence[Tensor]:
    """The entries of a program's call of ``function``. The second operand has the shape of all paths."""
    count, like = formula.size or 1, operands[1]
    t, params = operands[0], operands[1 + count : 1 + count + len(formula.parameters)]

    def joined(components: Sequence[Tensor]) -> Tensor:
        stacked = torch.stack([component.expand(like.shape) for component in components])
        return stacked if formula.size else stacked[0]

    def entries(x: Tensor) -> tuple[Tensor, ...]:
        values = _entries(formula, _value_of(formula, function, t, x, params))
        return tuple(torch.as_tensor(value, dtype=like.dtype, device=like.device) for value in values)

    x = joined(operands[1 : 1 + count])
    return torch.func.jvp(entries, (x,), (joined(operands[-count:]),))[1] if is_slope else entries(x)


def _reason(name: str, error: Exception) -> str:
    return f"{name} cannot be traced, so it is stepped in PyTorch. {type(error).__name__}: {error}"


def _placeholders(first: int, count: int) -> list[Expr]:
    return [node("argument", fields=(place,)) for place in range(first, first + count)]


def _filled_in(values: Sequence[Expr], arguments: Sequence[Expr]) -> list[Expr]:
    return rewrite(list(values), lambda value: arguments[value.fields[0]] if value.op == "argument" else None)


def _instructions(entries: Sequence[Any]) -> Instructions:
    values = operands_first([node("entries", *map(lift, entries))])
    numbers = {value: number for number, value in enumerate(values)}
    return tuple(
        (value.op, tuple(numbers[operand] for operand in value.operands), value.fields) for value in values
    )


def _traced(owner: str, blank: Formula, function: Any) -> Formula:
    t, x, params = blank.placeholders()
    with refusing_tensors():
        value = _value_of(blank, function, t, tuple(x) if blank.size else x[0], params)
        formula = _shaped(owner, blank, value)
        return formula._replace(instructions=_instructions(_entries(formula, value)))


def _value_of(formula: Formula, function: Any, t: Any, x: Any, params: Sequence[Any]) -> Any:
    if isinstance(function, Expr):
        return function(t, x)
    if not callable(function):
        return function
    return function(t, x, **dict(zip(formula.parameters, params, strict=True)))


def _entries(formula: Formula, value: Any) -> list[Any]:
    if formula.is_one:
        return [value] * (formula.size or 1)
    return [entry for row in value for entry in row] if formula.columns else list(value)


def _length(value: Any) -> int | None:
    """The number of entries of ``value``, or None for one value, which may be a tensor over the paths."""
    if isinstance(value, (Tensor, np.ndarray)):
        return None if value.shape in ((), (_TRIAL_PATHS,)) else len(value)
    return len(value) if isinstance(value, (list, tuple)) else None


def _shaped(owner: str, blank: Formula, value: Any) -> Formula:
    """``blank`` with the shape of ``value``, which its function gave."""
    rows = _length(value)
    widths = {_length(row) for row in value} if rows else {None}
    columns, *other_widths = widths
    is_valid = rows in (None, blank.size or None) and not other_widths
    if is_valid and columns is not None:
        is_flat = all(_length(entry) is None for row in value for entry in row)
        is_valid = is_flat and blank.name != "drift" and 0 < columns < _TRIAL_PATHS - 1
    if not is_valid:
        lengths = f" of lengths {widths}" if columns else ""
        found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"{rows} entries{lengths}"
        raise ValueError(
            f"{owner}: {blank.name} gave {found}, for a state of {blank.size or 'one value and no'} "
            f"components over {_TRIAL_PATHS} paths. Give one value for each component, or for diffusion one "
            "row; the paths go last."
        )
    return blank._replace(columns=columns or 0, is_one=rows is None)
