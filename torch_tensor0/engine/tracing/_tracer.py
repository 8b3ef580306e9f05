"""Makes a ``Formula`` of a user's function of time, state and parameters.

The function means what it means in PyTorch on one path. It is recorded as that, and each record is lowered
once. One that is written with the methods of ``Expr`` is called on expressions instead, and any other is left
for PyTorch to call.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_tensor0.engine.ir._arrays import Entries, join, spread
from torch_tensor0.engine.ir._expr import Expr, lift
from torch_tensor0.engine.ir._opcodes import OPCODES
from torch_tensor0.engine.ir._unrolling import unrolled
from torch_tensor0.engine.tracing._complex import ComplexArray, as_complex
from torch_tensor0.engine.tracing._formula import UNSUITED, Formula, instructions_of, shaped, value_of
from torch_tensor0.engine.tracing._in_paths import (
    MixesPaths,
    complex_value_error,
    layout_of,
    means_otherwise_on_paths,
    tried_formula,
)
from torch_tensor0.engine.tracing._lowering import lowered
from torch_tensor0.engine.tracing._record import Detaches, Record, ReducesOneValue, Untraceable, leaves
from torch_tensor0.engine.tracing._recording import Recording
from torch_tensor0.ops._dynamo import never_compiled
from torch_tensor0.ops._pytrees import tree_leaves

# A state of more real numbers than this stays one array, unless a function treats them one by one.
MOST_APART = 16
# Newton's method eliminates with an instruction for each of the cube of this many entries.
MOST_SOLVED = 8
# The entries of all the values that a function computes on a path. A kernel holds them at once.
_MOST_ENTRIES = 1 << 20
# A function that is called on expressions gets one for each entry of its arguments.
_MOST_EXPRESSIONS = 1 << 12


class Traced(NamedTuple):
    formula: Formula
    # The tensors of each group that the function captured. None if it touched no tensor from outside.
    captured: list[list[Tensor]] | None = None
    has_matrix: bool = False


class refusing_tensors(TorchFunctionMode):
    """The mode for calling a function on expressions. Reading a tensor there would freeze its value."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves((args, kwargs))):
            raise Untraceable(
                "It uses a tensor that it captured. To keep it in the kernel, make that a parameter of the "
                "process."
            )
        return function(*args, **(kwargs or {}))


@never_compiled
def formulas_of(
    owner: str, blanks: Sequence[Formula], functions: Mapping[str, Any], one: Tensor
) -> list[Formula]:
    """The formulas that a process holds for ``functions``. Either all have instructions or none.

    The functions are called on tensors with the device and the dtype of ``one``.
    """
    traces = [_for_one_path(owner, blank, functions[blank.name], one) for blank in blanks]
    reasons = [trace.formula.reason for trace in traces if trace.formula.reason]
    if not reasons and all(trace.captured is None for trace in traces):
        return [trace.formula for trace in traces]
    if not reasons:
        return [to_trace_again(owner, trace.formula, functions[trace.formula.name], one) for trace in traces]
    try:
        return [
            tried_formula(owner, blank._replace(reason=reasons[0]), functions[blank.name], one)
            for blank in blanks
        ]
    except UNSUITED as error:
        error.add_note(
            f"{owner}: {reasons[0]}\nThere it gets all paths at once, so use torch.where and not `if`."
        )
        raise


def to_trace_again(owner: str, formula: Formula, function: Any, one: Tensor) -> Formula:
    """The traced ``formula`` without its instructions, and with the way to call ``function`` in PyTorch."""
    return layout_of(owner, formula._replace(instructions=None, captured=Formula("").captured), function, one)


def _for_one_path(owner: str, blank: Formula, function: Any, one: Tensor) -> Traced:
    """The trace of ``function``, or the reason that it is written for many paths and means another thing."""
    trace = traced(owner, blank, function, one)
    if trace.has_matrix and means_otherwise_on_paths(owner, trace.formula, function, one):
        return _untraced(blank, "It is written for a state with the paths on its last axis.")
    return trace


def traced(owner: str, blank: Formula, function: Any, one: Tensor) -> Traced:
    """``blank`` with the instructions of ``function``, or else with the reason why it has none.

    Raises:
        MixesPaths: If it reduces a value without components, which can only be meant to span the paths.
    """
    try:
        if isinstance(function, Expr):
            return Traced(_on_expressions(owner, blank, function))
        return _recorded(owner, blank, function, one)
    except UNSUITED as error:
        failure = error
    if not isinstance(failure, Detaches):
        with suppress(*UNSUITED):
            formula = _on_expressions(owner, blank, function)
            return Traced(formula, has_matrix=formula.columns > 0)
    if isinstance(failure, ReducesOneValue):
        raise MixesPaths(
            f"{owner}: {blank.name} means what it means on one path. {failure} Over the other paths, each "
            "would depend on how many are drawn together. Make particles that interact the components of x."
        )
    return _untraced(
        blank, f"{failure}" if isinstance(failure, Untraceable) else f"{type(failure).__name__}: {failure}"
    )


def _untraced(blank: Formula, detail: str) -> Traced:
    return Traced(
        blank._replace(reason=f"{blank.name} cannot be traced, so it is stepped in PyTorch. {detail}")
    )


def captured_inputs(trace: Traced, device: torch.device) -> dict[str, Tensor]:
    """The inputs for the ``ports`` of a traced formula: what its function captured, entry after entry."""
    inputs = {}
    for port, tensors in zip(trace.formula.ports, filter(None, trace.captured or ()), strict=True):
        parts = [part for x in tensors for part in ((x.real, x.imag) if x.is_complex() else (x,))]
        dtype = torch.float32 if all(x.dtype == torch.float32 for x in parts) else torch.float64
        inputs[port.name] = torch.cat([x.to(device, dtype).reshape(-1) for x in parts])
    return inputs


def _recorded(owner: str, blank: Formula, function: Any, one: Tensor) -> Traced:
    recording, (_, _, params) = Recording(one), blank.placeholders()
    time = recording.argument(0, ())
    state = recording.argument(1, (blank.size,) if blank.size else (), blank.is_complex)
    shapes = zip(params, blank.parameter_shapes, strict=True)
    others = [recording.argument(parameter.fields[0], shape) for parameter, shape in shapes]
    value, record = recording.run(lambda: value_of(blank, function, time, state, others))
    widths = [sum(x.numel() * (1 + x.is_complex()) for x in tensors) for tensors in recording.captured]
    formula = formula_of_record(shaped(owner, blank, value)._replace(captured=tuple(widths)), record)
    return Traced(formula, recording.captured if recording.captures else None, recording.has_matrix)


@lru_cache(maxsize=256)
def formula_of_record(formula: Formula, record: Record) -> Formula:
    """``formula``, which has the shape of the value of ``record``, with the instructions for that."""
    results = lowered(record)
    if not formula.is_complex and any(isinstance(result, ComplexArray) for result in results):
        raise complex_value_error(formula.name)
    both = [as_complex(result) for result in results]
    parts = [result.real.flat() for result in both]
    if formula.is_complex:
        parts += [result.imag.flat() for result in both]
        parts = [spread(value, formula.size or 1) for value in parts] if formula.is_one else parts
    return _with_parts(formula, parts)


def _on_expressions(owner: str, blank: Formula, function: Any) -> Formula:
    t, x, params = blank.placeholders()
    if blank.is_complex or sum(value.size for value in (x, *params)) > _MOST_EXPRESSIONS:
        raise Untraceable("Its arguments are too large, or complex, for the methods of Expr.")
    state = _objects(x, (blank.size,) if blank.size else ())
    with refusing_tensors():
        value = value_of(blank, function, t, state, list(map(_objects, params, blank.parameter_shapes)))
        formula = shaped(owner, blank, value)
        entries = [
            entry
            for leaf in leaves(value)
            for entry in (leaf.flat if isinstance(leaf, np.ndarray) else [leaf])
        ]
        # A function may give Expr.t() and Expr.x() in place of its arguments.
        parts = [lift(entry) if blank.size else lift(entry)(t, x) for entry in entries]
    return _with_parts(formula, parts)


def _objects(value: Expr, shape: tuple[int, ...]) -> Any:
    """The entries of ``value`` in a NumPy array of this ``shape``, or the scalar itself."""
    return np.fromiter(Entries(value), object).reshape(shape) if shape else value


def _with_parts(formula: Formula, parts: list[Expr]) -> Formula:
    """``formula`` with the instructions for ``parts``. For a narrow state, small arrays are unrolled."""
    if formula.state_entries <= MOST_APART:
        entries = unrolled(parts)
        parts = parts if entries is None else [entry for own in entries for entry in own]
    elif len(parts) > 1 and not any(value.varies for value in parts):
        parts = [join(parts)]
    formula = formula._replace(instructions=instructions_of(parts))
    values = [value for value in formula.values() if value.varies]
    if sum(value.size for value in values if value.operands) > _MOST_ENTRIES:
        raise Untraceable(
            f"It computes over {_MOST_ENTRIES} values on a path, which is too many for a kernel."
        )
    has_arrays = any(value.size > 1 or OPCODES[value.op].crosses for value in values)
    if formula.is_solved and (formula.state_entries > MOST_SOLVED or has_arrays):
        raise Untraceable(
            f"A kernel solves implicit steps for at most {MOST_SOLVED} real components, and for a drift "
            "without tables or large arrays."
        )
    return formula
