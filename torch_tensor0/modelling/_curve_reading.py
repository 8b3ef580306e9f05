"""Reads a curve, given as a function of time or as an array, on the grid."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr, operands_first
from torch_tensor0.engine.noise._spectra import counting
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._formula import UNSUITED, Formula, formula_of_expr
from torch_tensor0.engine.tracing._in_paths import MixesPaths
from torch_tensor0.engine.tracing._tracer import traced
from torch_tensor0.modelling._parameters import as_parameter, refuse_missing
from torch_tensor0.modelling._term_structure import TermStructure
from torch_tensor0.ops._modes import has_derivative, is_readable

# Where the kernel reads a curve: in the middle of each step, at each grid point, or not at all.
MIDDLES, POINTS, UNREAD = "middles", "points", "unread"


def traced_if_possible(owner: str, name: str, function: Any, arguments: int = 1) -> Any:
    """The formula of a function of one time or two, or the function itself if it cannot be traced."""
    if isinstance(function, Formula) or (torch.compiler.is_compiling() and not isinstance(function, Expr)):
        return function
    if not isinstance(function, Expr):
        one = torch.ones((), dtype=torch.float64, device="cpu")
        with suppress(MixesPaths):  # A reduction over one time is that time, and call_on_times sees to it.
            formula, captured, _ = traced(
                owner, Formula(name), lambda *times: function(*times[:arguments]), one
            )
            if formula.instructions and captured is None and all(x.size == 1 for x in formula.values()):
                return formula
        return function
    if arguments == 1 and any(value.op == "x" for value in operands_first([function])):
        raise ValueError(f"{owner}: {name} depends on time alone, but is {function!r}. Use only Expr.t().")
    return formula_of_expr(name, function)


def call_on_times(name: str, function: Callable[..., Any], *times: Tensor) -> Tensor:
    """``function`` of float64 tensors of one shape. One that only takes numbers is called for each entry."""
    if isinstance(function, Formula):
        return function(*times).expand(times[0].shape)
    # math.sin would take a tensor of one entry, and drop its derivative.
    if times[0].numel() == 1:
        doubled = [time.reshape(1).expand(2) for time in times]
        return call_on_times(name, function, *doubled)[0].reshape(times[0].shape)
    # A network may need float32.
    for dtype in (torch.float64, torch.float32) if times[0].numel() else ():
        try:
            value = function(*[time.to(dtype) for time in times])
            table = torch.as_tensor(value, dtype=torch.float64, device=times[0].device).expand(times[0].shape)
        except UNSUITED:
            continue
        refuse_missing("a curve", f"the value of {name}", value)
        if _mixes_times(function, [time.to(dtype) for time in times], table):
            break
        return table
    if any(has_derivative(time) for time in times):
        raise _only_plain_numbers(name)
    values = [function(*point) for point in zip(*(time.flatten().tolist() for time in times), strict=True)]
    listed = torch.as_tensor(as_parameter("a curve", f"the value of {name}", values), device=times[0].device)
    if listed.shape != (times[0].numel(),):
        raise ValueError(
            f"{name} must give one number for each time, but gave shape {tuple(listed.shape[1:])}."
        )
    return listed.reshape(times[0].shape)


def _mixes_times(function: Callable[..., Any], times: list[Tensor], table: Tensor) -> bool:
    """Whether ``table``, which ``function`` gave for all ``times`` at once, is wrong at either end.

    A mean over several values, as ``np.mean([a(t), b(t)])``, would have been taken over the times too.
    """
    if not all(map(is_readable, (table, *times))):
        return False
    for end in (0, -1):
        try:
            with torch.no_grad():
                alone = torch.as_tensor(function(*[time.flatten()[[end, end]] for time in times])).to(table)
        except UNSUITED:  # It takes the whole grid, as one that adds a tensor of its length does.
            return False
        expected = table.detach().flatten()[end]
        scale = table.detach().abs().nan_to_num(0.0, 0.0).max().item()
        if alone.numel() <= 2 and not torch.allclose(alone, expected, 1e-4, 1e-6 * scale, equal_nan=True):
            return True
    return False


def _value_at(name: str, function: Callable[..., Any], time: Tensor) -> Tensor:
    """The number, vector or matrix that ``function`` gives for one float64 ``time``."""
    # A network may need float32.
    for dtype in (torch.float64, torch.float32):
        try:
            return _as_tensor(name, function(time.to(dtype)), time)
        except UNSUITED:
            continue
    return _as_tensor(name, function(time.item()), time)


def _as_tensor(name: str, value: Any, like: Tensor) -> Tensor:
    converted = as_parameter("a curve", f"the value of {name}", value)
    return converted.to(like) if isinstance(converted, Tensor) else like.new_full((), converted)


def first_value(name: str, function: Callable[..., Any], device: torch.device) -> Tensor:
    """What ``function`` gives just after time 0, where it need not be defined."""
    return _value_at(name, function, torch.full((), 1e-9, dtype=torch.float64, device=device))


def gives_arrays(name: str, function: Any, device: torch.device) -> bool:
    """Whether a function of time gives a vector or a matrix, and not one number for all their entries."""
    if isinstance(function, (Formula, Expr, TermStructure)):
        return False
    return first_value(name, function, device).dim() > 0


def read_arrays(name: str, shape: tuple[int, ...], n: int, function: Any, timing: Tables) -> Tensor:
    """The arrays of this ``shape`` that ``function`` gives in the middle of each step."""
    times = _middles(grid_of(n, timing))
    flat = times.flatten()
    if not len(flat):
        return times.new_zeros(*times.shape, *shape)
    try:
        table = torch.vmap(lambda time: _value_at(name, function, time))(flat)
    except UNSUITED:
        if has_derivative(times):
            raise _only_plain_numbers(name) from None
        table = torch.stack([_value_at(name, function, time) for time in flat.unbind()])
    if table.shape[1:] != shape:
        raise ValueError(
            f"{name} gave shape {tuple(table.shape[1:])} for one time, but the other arguments call for "
            f"{shape}, or for one number."
        )
    return table.reshape(*times.shape, *shape)


def _only_plain_numbers(name: str) -> NotImplementedError:
    return NotImplementedError(
        f"Cannot differentiate with respect to t: {name} only takes plain numbers. "
        "Write it with torch functions, or detach t."
    )


def read_curve(name: str, reading: str, n: int, function: Any, /, **given: Tensor) -> Tables:
    """The table of a curve on the grid.

    ``given`` has the horizon ``t`` or an uneven ``grid``, and the curve itself unless it is a ``function``.
    """
    count = n if reading == POINTS else n - 1
    if isinstance(function, TermStructure):
        grid = grid_of(n, given)
        values = function.with_axes(1)(grid) if reading == POINTS else function.mean_rates(grid)
    elif function is not None and "grid" in given:
        grid = given["grid"]
        values = call_on_times(name, function, grid if reading == POINTS else _middles(grid))
    elif function is not None:
        fractions = (counting(0, count, given["t"]) + (reading == MIDDLES) / 2) / max(n - 1, 1)
        values = call_on_times(name, function, given["t"].unsqueeze(-1) * fractions)
    elif given[name].shape[-1] in (1, count):
        values = given[name].expand(*given[name].shape[:-1], count)
    else:
        values = _middles(given[name])
    return {name: values[..., 1:], f"{name}_start": values[..., :1]} if reading == POINTS else {name: values}


def grid_of(n: int, given: Mapping[str, Tensor]) -> Tensor:
    """The ``n`` times of the uneven ``grid`` or up to the horizon ``t``, whichever is ``given``."""
    if "grid" in given:
        return given["grid"]
    return given["t"].unsqueeze(-1) * (counting(0, n, given["t"]) / max(n - 1, 1))


def _middles(values: Tensor) -> Tensor:
    return (values[..., 1:] + values[..., :-1]) / 2


def curve_length(owner: str, name: str, value: Any, n: int, reading: str) -> int:
    converted = as_parameter(owner, name, value)
    length = converted.shape[-1] if isinstance(converted, Tensor) and converted.dim() else 1
    if length not in ((1, n, n - 1) if reading == MIDDLES else (1, n)):
        each_step = ", or one for each step" if reading == MIDDLES else ""
        raise ValueError(
            f"{owner}: {name} has {length} values on its last axis, but the grid has {n} points. "
            f"Give one value, one for each point{each_step}, or a function of time."
        )
    return length
