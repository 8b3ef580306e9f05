"""The program of a model, traced once for each set of options."""

from functools import lru_cache
from typing import Any, TypeAlias

import torch

from torch_tensor0.engine._domain import positive
from torch_tensor0.engine._family import Family, Outputs, trace_program
from torch_tensor0.engine._program import Port, Program, parse

# Each parameter's name, with the number of its components if it is an array.
Widths: TypeAlias = tuple[tuple[str, int | None], ...]
# A program's text, the names of its inputs, and the number of values that it stores at a point.
Summary: TypeAlias = tuple[str, tuple[str, ...], int]
# The input that tells the kernel whether the conditions on whole arrays hold.
VALID = "valid"


@lru_cache(maxsize=1024)
def traced(model: Any, widths: Widths, options: tuple[Any, ...]) -> Program:
    ports = {name: Port("param", name, width or 0) for name, width in widths if width != 0}
    empty: dict[str, Any] = {name: [] for name, width in widths if width == 0}
    domain = [
        condition for condition in model._conditions(*options) if set(condition.names) <= {*ports, *empty}
    ]
    checked = [c for c in domain if not c.is_whole and set(c.names) <= set(ports)]
    ports |= {port.name: port for port in model._ports(*options)}
    if any(condition.is_whole for condition in domain):
        ports[VALID] = Port("param", VALID, 1)
        checked += positive(VALID)

    def declare(family: Family, **inputs: Any) -> Outputs:
        inputs.pop(VALID, None)
        return model._declare(family, *options, **empty, **inputs)

    return trace_program(declare, list(ports.values()), checked)


@lru_cache(maxsize=1024)
def _summary(model: Any, widths: Widths, options: tuple[Any, ...]) -> Summary:
    program = traced(model, widths, options)
    parse(program.text)
    return program.text, tuple(port.name for port in program.inputs), len(program.stores())


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def program_of(model: Any, widths: Widths, options: tuple[Any, ...]) -> Summary:
    return _summary(model, widths, options)
