"""A user's vector or matrix of time, state and parameters, and its derivative along a direction.

If it can be traced it is a formula. Otherwise a program holds a call of it, which only the stepper can run.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_tensor0.engine.autodiff._tangent import push_forward
from torch_tensor0.engine.ir._expr import Expr, lift, node, rewrite
from torch_tensor0.engine.tracing._coefficient import (
    UNSUITED,
    Formula,
    as_formula,
    expression_of,
    refusing_tensors,
)
from torch_tensor0.ops._arguments import as_dtype
from torch_tensor0.ops._device import resolve_device

# More paths than any state has components, so that a trial call shows which axis of a result is theirs.
_TRIAL_PATHS = 257


class Field(NamedTuple):
    name: str
    size: int  # The components of the state, or 0 if it is one value.
    parameters: tuple[str, ...]
    columns: int  # Of a matrix, or 0.
    is_one: bool  # It gives one value for all components.
    formula: Formula | None


def _length(value: Any) -> int | None:
    """None for one value, which may be a tensor over the paths."""
    if isinstance(value, (Tensor, np.ndarray)):
        return None if value.shape in ((), (_TRIAL_PATHS,)) else len(value)
    return len(value) if isinstance(value, (list, tuple)) else None


def _shaped(owner: str, name: str, size: int, parameters: tuple[str, ...], value: Any) -> Field:
    rows = _length(value)
    widths = {_length(row) for row in value} if rows else {None}
    (columns, *others), is_nested = widths, False
    if columns and not others:
        is_nested = any(_length(entry) is not None for row in value for entry in row)
    if (
        rows not in (None, size or None)
        or others
        or is_nested
        or (columns is not None and (name == "drift" or not 0 < columns < _TRIAL_PATHS - 1))
    ):
        found = (
            f"shape {tuple(value.shape)}"
            if isinstance(value, Tensor)
            else f"{rows} entries" + (f" of lengths {widths}" if columns else "")
        )
        raise ValueError(
            f"{owner}: {name} gave {found}, for a state of {size or 'one value and no'} components over "
            f"{_TRIAL_PATHS} "
            "paths. Give one value for each component, or for diffusion one row; the paths go last."
        )
    return Field(name, size, parameters, columns or 0, rows is None, None)


def _entries(field: Field, value: Any) -> list[Any]:
    if field.is_one:
        return [value] * (field.size or 1)
    return [entry for row in value for entry in row] if field.columns else list(value)


def _value_of(field: Field | Any, function: Any, t: Any, x: Any, params: Sequence[Any]) -> Any:
    if isinstance(function, Expr):
        return function(t, x)
    return (
        function(t, x, **dict(zip(field.parameters, params, strict=True))) if callable(function) else function
    )


def _traced(owner: str, name: str, function: Any, size: int, parameters: tuple[str, ...]) -> Field:
    t, *rest = (node("argument", fields=(place,)) for place in range(1 + (size or 1) + len(parameters)))
    x, params = tuple(rest[:size]) if size else rest[0], rest[size or 1 :]
    with refusing_tensors():
        value = _value_of(Field(name, size, parameters, 0, False, None), function, t, x, params)
        field = _shaped(owner, name, size, parameters, value)
        return field._replace(formula=as_formula(node("entries", *map(lift, _entries(field, value)))))


def fields_of(
    owner: str,
    functions: Mapping[str, Any],
    size: int,
    parameters: tuple[str, ...],
    common: Mapping[str, Any],
    like: Any,
) -> tuple[tuple[Field, ...], str | None]:
    """If any of them cannot be traced then none is, and the reason comes with them."""
    fields = []
    try:
        for name, function in functions.items():
            fields.append(_traced(owner, name, function, size, parameters))
        return tuple(fields), None
    except UNSUITED as error:
        reason = f"{name} cannot be traced, so it is stepped in PyTorch. {type(error).__name__}: {error}"
    device, dtype = common.get("device"), common.get("dtype")
    one = torch.ones(
        (),
        dtype=like.dtype if dtype is None else as_dtype(dtype),
        device=like.device if device is None else resolve_device(device),
    )
    x, fields = one.repeat(*[size] * bool(size), _TRIAL_PATHS), []
    for name, function in functions.items():
        try:
            with torch.no_grad():
                value = _value_of(
                    Field(name, size, parameters, 0, False, None), function, one, x, [one] * len(parameters)
                )
        except UNSUITED as error:
            error.add_note(
                f"{owner}: {reason}\nThere it gets all paths at once, so use torch.where and not `if`."
            )
            raise
        fields.append(_shaped(owner, name, size, parameters, value))
    return tuple(fields), reason


def _called(field: Field, name: str, *operands: Expr) -> list[Expr]:
    call = node("call", *operands, fields=(name,))
    return [node("entry", call, fields=(place,)) for place in range((field.size or 1) * (field.columns or 1))]


def _filled_in(values: Sequence[Expr], arguments: Sequence[Expr]) -> list[Expr]:
    return rewrite(list(values), lambda value: arguments[value.fields[0]] if value.op == "argument" else None)


def field_at(field: Field, t: Expr, x: Sequence[Expr], params: Sequence[Expr]) -> list[Expr]:
    """Its entries, row by row."""
    if field.formula is None:
        return _called(field, field.name, t, *x, *params)
    return _filled_in(expression_of(field.formula).operands, [t, *x, *params])


def slope_at(
    field: Field, t: Expr, x: Sequence[Expr], params: Sequence[Expr], direction: Sequence[Expr]
) -> list[Expr]:
    if field.formula is None:
        return _called(field, f"{field.name} slope", t, *x, *params, *direction)
    arguments = [t, *x, *params, *direction]
    leaves = [node("argument", fields=(place,)) for place in range(len(arguments))]
    entries = _filled_in(expression_of(field.formula).operands, leaves)
    slopes = push_forward(entries, dict(zip(leaves[1 : 1 + len(x)], leaves[-len(x) :], strict=True)))
    return _filled_in([slopes.get(entry, lift(0.0)) for entry in entries], arguments)


def evaluate_field(field: Field, function: Any, name: str, operands: Sequence[Tensor]) -> Sequence[Tensor]:
    """What a call in a program gives. The second operand has the shape of all paths."""
    count, like = field.size or 1, operands[1]
    t, params = operands[0], operands[1 + count : 1 + count + len(field.parameters)]

    def joined(components: Sequence[Tensor]) -> Tensor:
        stacked = torch.stack([component.expand(like.shape) for component in components])
        return stacked if field.size else stacked[0]

    def entries(x: Tensor) -> tuple[Tensor, ...]:
        values = _entries(field, _value_of(field, function, t, x, params))
        return tuple(torch.as_tensor(value, dtype=like.dtype, device=like.device) for value in values)

    x = joined(operands[1 : 1 + count])
    return (
        torch.func.jvp(entries, (x,), (joined(operands[-count:]),))[1]
        if name.endswith("slope")
        else entries(x)
    )
