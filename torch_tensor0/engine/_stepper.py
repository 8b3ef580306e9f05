"""Runs a program in PyTorch, one step at a time, for the sake of functions that cannot be traced."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.engine.ir._compensation import needs_compensation
from torch_tensor0.engine.ir._expr import Expr, operands_first
from torch_tensor0.engine.ir._loop import DRAWING
from torch_tensor0.engine.ir._opcodes import OPCODES
from torch_tensor0.engine.ir._program import Program
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._independent import Normals
from torch_tensor0.engine.operators._batches import batch_size
from torch_tensor0.engine.tracing._in_torch import across_in_torch, apply_in_torch
from torch_tensor0.ops._arguments import constant

# It takes the name of a user's function, the task of a call and its operands, and gives its value.
Functions = Callable[[str, str, list[Tensor]], Tensor]


class _Stepper:
    """Evaluates a program's values in PyTorch.

    Each has its entries on a first axis, then any batch, and then the paths. Any axis may have length 1.

    Where a kernel would compensate its sums, this computes in float64, which serves the backward pass too.
    The user's functions still see the dtype of the draw.
    """

    def __init__(
        self, program: Program, inputs: Sequence[Tensor], draw: Draw, n: int, functions: Functions
    ) -> None:
        self.ports = program.inputs
        self.inputs = inputs
        self.draw = draw
        self.n = n
        self.functions = functions
        self.dtype = torch.float64 if needs_compensation(n, draw.dtype) else draw.dtype
        members = batch_size(inputs, [port.rank for port in program.inputs])
        self.shape = (draw.m,) if members is None else (members, draw.m)
        self.steps: dict[Any, Sequence[Tensor]] = {}
        self.states: dict[int, Tensor] = {}
        exact: dict[Expr, Tensor] = {}
        for value in operands_first(program.roots()):
            if not value.varies:
                exact[value] = self._evaluate(value, exact, 0, torch.float64)
        self.invariants = {value: tensor.to(self.dtype) for value, tensor in exact.items()}

    def section(self, roots: Sequence[Expr]) -> Callable[[int], list[Tensor]]:
        order = [value for value in operands_first(roots) if value.varies]

        def run(index: int) -> list[Tensor]:
            known = dict(self.invariants)
            for value in order:
                known[value] = self._evaluate(value, known, index, self.dtype)
            return [known[root].expand(root.size, *self.shape) for root in roots]

        return run

    def _evaluate(self, value: Expr, known: Mapping[Expr, Tensor], index: int, dtype: torch.dtype) -> Tensor:
        op, fields, operands = value.op, value.fields, [known[operand] for operand in value.operands]
        if op == "get":
            return self.states[fields[0]]
        if op in ("param", "load", "normal"):
            return self._read(value, index).to(dtype)
        if op == "call":
            time, x, *rest = (operand.to(self.draw.dtype) for operand in operands)
            return self.functions(fields[0], fields[1], [time, x.expand(-1, *self.shape), *rest])
        if operands:
            return (
                across_in_torch(value, operands)
                if OPCODES[op].crosses
                else apply_in_torch(op, operands, dtype)
            )
        if op == "range":
            entries = torch.arange(value.size, dtype=dtype, device=self.draw.key.device)
        elif op == "constants":
            entries = constant(list(fields), dtype, self.draw.key.device)
        else:
            number = fields[0] if op == "constant" else self.n - 1 if op == "steps" else index
            entries = self.draw.key.new_full((value.size,), number, dtype=dtype)
        return entries.reshape(-1, *[1] * len(self.shape))

    def _read(self, value: Expr, index: int) -> Tensor:
        """A parameter, or what a curve, a stream or a draw has at step ``index``."""
        if value.op == "param":
            return self._entries_first(value, self.inputs[value.fields[0]])
        # One unbind has one gradient, where an index at each step would each have one of the whole size.
        key = (value.op, value.fields, value.size)
        if key not in self.steps:
            is_drawn = value.op == "normal"
            whole = self._normals(value) if is_drawn else self.inputs[value.fields[0]]
            self.steps[key] = whole.unbind(-1)
        now = self.steps[key][index]
        return self._entries_first(value, now) if value.op == "load" else now

    def _normals(self, value: Expr) -> Tensor:
        drawn = self.draw.independent(Normals(value.size), {}, self.n - 1, value.fields[0])
        by_entry = drawn.transpose(0, 1) if value.size > 1 else drawn[None]
        return by_entry[:, None] if len(self.shape) > 1 else by_entry

    def _entries_first(self, value: Expr, tensor: Tensor) -> Tensor:
        """What ``value`` reads from ``tensor``, which is its input without an axis for the steps."""
        port = self.ports[value.fields[0]]
        rows = tensor.narrow(-1, value.fields[1], value.size).movedim(-1, 0) if port.width else tensor[None]
        rows = rows if port.kind == "stream" else rows[..., None]
        return rows[:, None] if rows.dim() == len(self.shape) else rows


def _refuse_other_draws(program: Program) -> None:
    """The stepper draws only normals. Another member of a ``Joint`` may need more."""
    ops = {value.op for value in operands_first(program.roots())}
    if others := sorted((ops & DRAWING) - {"normal"}):
        raise ValueError(
            "A function of this process is stepped in PyTorch, which draws only normals, but another part "
            f"of it needs: {', '.join(others)}. Make the function traceable (device_fallback() says why it "
            "is not), or give that part a scheme that draws only normals, such as scheme='euler'."
        )


def step_in_torch(
    program: Program, inputs: Sequence[Tensor], draw: Draw, n: int, functions: Functions
) -> list[Tensor]:
    """What the ``paths`` operator gives on the same noise, for a program that draws only normals."""
    program = program.in_form(as_increments=False)
    _refuse_other_draws(program)
    stepper = _Stepper(program, inputs, draw, n, functions)
    start, step = (stepper.section(list(values.values())) for values in (program.initial, program.updated))
    observe = stepper.section([store.value for store in program.stores()])
    stepper.states = dict(zip(program.initial, start(0), strict=True))
    points = [observe(0)]
    for index in range(n - 1):
        stepper.states |= zip(program.updated, step(index), strict=True)
        points.append(observe(index + 1))
    stores = iter([torch.stack(values, -1).to(draw.dtype) for values in zip(*points, strict=True)])
    outputs = [torch.cat([next(stores).movedim(0, -2) for _ in values], -2) for values in program.observed]
    return [
        rows if port.width else rows.squeeze(-2) for rows, port in zip(outputs, program.outputs, strict=True)
    ]
