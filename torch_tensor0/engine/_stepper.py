"""Runs a program in PyTorch, one step at a time, for the sake of functions that cannot be traced."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.engine.ir._compensation import needs_compensation
from torch_tensor0.engine.ir._expr import Expr, operands_first
from torch_tensor0.engine.ir._program import Program
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.operators._batches import batch_size
from torch_tensor0.engine.tracing._in_torch import apply_in_torch

# It takes the name of a call and its operands, and gives a tensor or a sequence of them.
Functions = Callable[..., Any]


class _Stepper:
    """Evaluates a program's values in PyTorch. Each is a scalar, or has the paths along its last axis.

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
        self.normals: dict[int, Sequence[Tensor]] = {}
        self.unbound: dict[int, Sequence[Tensor]] = {}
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
            return [known[root].expand(self.shape) for root in roots]

        return run

    def _steps_of(self, number: int) -> Sequence[Tensor]:
        """One unbind has one gradient, where an index at each step would each have one of the whole size."""
        if number not in self.unbound:
            self.unbound[number] = self.inputs[number].unbind(-1)
        return self.unbound[number]

    def _evaluate(self, value: Expr, known: Mapping[Expr, Tensor], index: int, dtype: torch.dtype) -> Tensor:
        op, fields, operands = value.op, value.fields, [known[operand] for operand in value.operands]
        if op in ("constant", "steps", "index"):
            number = fields[0] if op == "constant" else self.n - 1 if op == "steps" else index
            return self.draw.key.new_full((), number, dtype=dtype)
        if op == "get":
            return self.states[fields[0]]
        if op in ("param", "load"):
            port, tensor = self.ports[fields[0]], self.inputs[fields[0]]
            tensor = tensor if op == "param" else self._steps_of(fields[0])[index]
            tensor = (tensor[..., fields[1]] if port.width else tensor).to(dtype)
            return tensor.unsqueeze(-1) if tensor.dim() and port.kind != "stream" else tensor
        if op == "normal":
            if fields[0] not in self.normals:
                self.normals[fields[0]] = self.draw.normals(self.n - 1, fields[0]).unbind(-1)
            return self.normals[fields[0]][index].to(dtype)
        if op == "call":
            time, x, *rest = (operand.to(self.draw.dtype) for operand in operands)
            return self.functions(fields[0], time, x.expand(self.shape), *rest)
        if op == "entry":
            return operands[0][fields[0]]
        return apply_in_torch(op, operands, dtype)


def step_in_torch(
    program: Program, inputs: Sequence[Tensor], draw: Draw, n: int, functions: Functions
) -> list[Tensor]:
    """What the ``paths`` operator gives on the same noise, if the only draws are normals in the step."""
    program = program.in_form(as_increments=False)
    stepper = _Stepper(program, inputs, draw, n, functions)
    start, step = (stepper.section(list(values.values())) for values in (program.initial, program.updated))
    observe = stepper.section([store.value for store in program.stores()])
    stepper.states = dict(zip(program.initial, start(0), strict=True))
    points = [observe(0)]
    for index in range(n - 1):
        stepper.states |= zip(program.updated, step(index), strict=True)
        points.append(observe(index + 1))
    rows = iter([torch.stack(row, -1).to(draw.dtype) for row in zip(*points, strict=True)])
    return [
        torch.stack([next(rows) for _ in range(port.width)], -2) if port.width else next(rows)
        for port in program.outputs
    ]
