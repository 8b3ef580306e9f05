"""A user's function of time, state and parameters, as a value that a program can hold.

A function that can be traced becomes instructions. For any other, a program holds a call, which only the
stepper can run.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from torch_tensor0.engine.autodiff._tangent import push_forward
from torch_tensor0.engine.ir._arrays import filled, join, part, spread
from torch_tensor0.engine.ir._expr import Expr, lift, node, operands_first, rewrite
from torch_tensor0.engine.ir._marks import marked, sharpened
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.tracing._in_torch import apply_in_torch
from torch_tensor0.engine.tracing._record import GROUPS

# Each is an opcode, the numbers of its operands, its fields, and its size if it is an array. The last lists
# the parts of the result. An ``argument`` reads the entries of t, x and the parameters, in that order.
Instructions: TypeAlias = tuple[tuple[Any, ...], ...]
# What a function raises when it was not written for the kind of value that it is given.
UNSUITED = (TypeError, AttributeError, ValueError, RuntimeError, LookupError)


class Formula(NamedTuple):
    """A function of time, state and parameters. Unlike a lambda it compares by value, and can be stored.

    One with neither instructions nor a reason stands for a function that captures tensors. Those may be
    others next time, so each draw traces it again.
    """

    name: str
    instructions: Instructions | None = None  # None if the process holds the function itself.
    reason: str | None = None  # Why only PyTorch can call it.
    size: int = 0  # The components of the state, or 0 if the state is one value.
    parameters: tuple[str, ...] = ()
    columns: int = 0  # Of a result that is a matrix.
    is_one: bool = True  # It gives one value for all components.
    is_per_path: bool = False  # PyTorch has to call it through vmap, as it takes one path and not many.
    shapes: tuple[tuple[int, ...], ...] = ()  # Of the parameters, if any has axes.
    is_complex: bool = False  # The state and the result are. A program has their real parts first.
    is_solved: bool = False  # A step solves an equation in it, in a loop, which takes no arrays.
    captured: tuple[int, ...] = (0,) * len(GROUPS)  # The entries of each input that its instructions read.

    def __call__(self, t: Any, x: Any = None) -> Tensor:
        """The value in PyTorch, for a formula of scalars with one value as its state and no parameters."""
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

    @property
    def state_entries(self) -> int:
        """The real numbers in the state."""
        return (self.size or 1) * (1 + self.is_complex)

    @property
    def entries(self) -> int:
        """The real numbers in the result, if one value for all components counts once for each."""
        return self.state_entries * (self.columns or 1)

    @property
    def parameter_shapes(self) -> tuple[tuple[int, ...], ...]:
        return self.shapes or ((),) * len(self.parameters)

    @property
    def ports(self) -> list[Port]:
        """The inputs that a program needs for the tensors that the function captured."""
        widths = zip(GROUPS, self.captured, strict=True)
        return [Port("param", f"{self.name}.{group}", width) for group, width in widths if width]

    def reading_inputs(self, names: Sequence[str]) -> "Formula":
        """The formula for a program whose inputs have these ``names``, with its ``ports`` among them."""

        def renumbered(op: str, operands: Any, fields: Any, *size: int) -> tuple[Any, ...]:
            own = (names.index(f"{self.name}.{GROUPS[fields[0]]}"), fields[1]) if op == "param" else fields
            return op, operands, own, *size

        return self._replace(instructions=tuple(renumbered(*each) for each in self.instructions or ()))

    def at(self, t: Expr, x: Sequence[Expr], params: Sequence[Expr] = ()) -> list[Expr]:
        """The result in a program, row by row. Like ``x``, it is scalars and arrays that follow each other.

        A result that ``is_one`` may be a single scalar.
        """
        if self.instructions is None:
            return [self.called("", t, x, *params)]
        values = self.values(_Arguments([t, *x, *params]))
        given = set(operands_first([t, *x, *params]))
        return marked([values[number] for number in self.instructions[-1][1]], given)

    def values(self, read: Callable[[int, int], Expr] | None = None) -> list[Expr]:
        """The expression of each instruction. ``read(first, size)`` gives those of the arguments."""
        values: list[Expr] = []
        for op, numbers, fields, *given in (self.instructions or ())[:-1]:
            size = given[0] if given else 1
            if read and op == "argument":
                values.append(read(fields[0], size))
            else:
                values.append(node(op, *(values[number] for number in numbers), fields=fields, size=size))
        return values

    def slope_at(
        self, t: Expr, x: Sequence[Expr], params: Sequence[Expr], direction: Sequence[Expr]
    ) -> list[Expr]:
        """The derivative of the result as each part of ``x`` moves along its part of ``direction``."""
        moves = [spread(move, own.size) for move, own in zip(direction, x, strict=True)]
        if self.instructions is None:
            return [self.called("slope", t, x, *params, join(moves))]
        # The time and the parameters may be computed from the state, but they are held fixed.
        state = [node("argument", size=value.size) for value in x]
        parts = self.at(t, state, params)
        slopes = push_forward(parts, dict(zip(state, moves, strict=True)))
        found = sharpened([slopes.get(value, filled(0.0, value.size)) for value in parts])
        return rewrite(found, dict(zip(state, x, strict=True)).get)

    def called(self, task: str, t: Expr, x: Sequence[Expr], *others: Expr) -> Expr:
        """A call of the function in PyTorch, for one of the tasks of ``call_in_torch``."""
        is_single = self.is_one and not self.is_complex and task != "implicit"
        return node(
            "call", t, join(x), *others, fields=(self.name, task), size=1 if is_single else self.entries
        )

    def placeholders(self) -> tuple[Expr, Expr, list[Expr]]:
        """What stands for the time, the state and the parameters in the instructions."""
        sizes = [1, self.state_entries, *map(math.prod, self.parameter_shapes)]
        places = zip(accumulate(sizes, initial=0), sizes, strict=False)
        t, x, *params = (node("argument", fields=(first,), size=size) for first, size in places)
        return t, x, params


class _Arguments:
    """Reads a run of entries from ``values``, which follow each other."""

    def __init__(self, values: Sequence[Expr]) -> None:
        self.values = values
        self.starts = list(accumulate((value.size for value in values), initial=0))

    def __call__(self, first: int, size: int) -> Expr:
        parts, end = [], first + size
        while first < end:
            number = bisect_right(self.starts, first) - 1
            length = min(end, self.starts[number + 1]) - first
            parts.append(part(self.values[number], first - self.starts[number], length))
            first += length
        return join(parts)


def formula_of_expr(name: str, value: Expr) -> Formula:
    """The formula of an expression in ``Expr.t()`` and ``Expr.x()``."""
    t, x, _ = Formula(name).placeholders()
    return Formula(name, instructions_of([value(t, x)]))


def instructions_of(parts: Sequence[Any]) -> Instructions:
    """The instructions that compute ``parts``, which are expressions or numbers."""

    def read_directly(value: Expr) -> Expr | None:
        if value.op != "slice" or value.operands[0].op != "argument":
            return None
        return node("argument", fields=(value.operands[0].fields[0] + value.fields[0],), size=value.size)

    values = operands_first([node("entries", *rewrite(list(map(lift, parts)), read_directly), size=1)])
    numbers = {value: number for number, value in enumerate(values)}
    return tuple(
        (value.op, tuple(numbers[x] for x in value.operands), value.fields, *[value.size][: value.size > 1])
        for value in values
    )


def value_of(formula: Formula, function: Any, t: Any, x: Any, params: Sequence[Any]) -> Any:
    """What ``function`` gives for these arguments. It may be an expression, or the value itself."""
    if isinstance(function, Expr):
        return function(t, x) if isinstance(t, Expr) else formula_of_expr(formula.name, function)(t, x)
    if not callable(function):
        return function
    return function(t, x, **dict(zip(formula.parameters, params, strict=True)))


def _shape(value: Any, paths: int | None) -> tuple[int, ...] | None:
    """The shape of ``value`` without a last axis for the ``paths``, or None if its items differ in shape."""
    if isinstance(value, (Tensor, np.ndarray)):
        return tuple(value.shape[:-1] if value.shape[-1:] == (paths,) else value.shape)
    if not isinstance(value, (list, tuple)):
        return ()
    own, *others = {_shape(item, paths) for item in value} or {()}
    return None if others or own is None else (len(value), *own)


def shaped(owner: str, blank: Formula, value: Any, paths: int | None = None) -> Formula:
    """``blank`` with the shape of ``value``, which its function gave for one path or for many ``paths``."""
    if value is None or isinstance(value, (str, dict)):
        raise TypeError(f"{owner}: {blank.name} gave {value!r}. Return a number, a tensor or a list of them.")
    shape = _shape(value, paths)
    if (
        not blank.size
        and paths is None
        and isinstance(value, (Tensor, np.ndarray))
        and set(value.shape) == {1}
    ):
        shape = ()
    most_axes = (1 if blank.name == "drift" else 2) if blank.size else 0
    if shape is None or len(shape) > most_axes or 0 in shape or shape[:1] not in ((), (blank.size,)):
        is_array = isinstance(value, (Tensor, np.ndarray))
        found = f"shape {tuple(value.shape)}" if is_array else f"{len(value)} entries"
        found += " of unequal lengths" if shape is None else ""
        many = f" over {paths} paths" if paths else ""
        raise ValueError(
            f"{owner}: {blank.name} gave {found}, for a state of {blank.size or 'one value and no'} "
            f"components{many}. Give one value for each component, or for diffusion one row; the paths "
            "go last."
        )
    return blank._replace(columns=shape[1] if len(shape) == 2 else 0, is_one=not shape)
