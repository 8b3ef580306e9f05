"""Coefficients that change with time: a number, a tensor on the grid, or a function."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._domain import finite, throughout
from torch_tensor0.engine.tracing._family import Family
from torch_tensor0.modelling._arguments import OR_DISCOUNT_CURVE, REQUIRED, Argument
from torch_tensor0.modelling._curve_reading import (
    MIDDLES,
    POINTS,
    UNREAD,
    call_on_times,
    curve_length,
    read_curve,
    traced_if_possible,
)
from torch_tensor0.modelling._draft import Draft, another_function
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.modelling._rates import (
    function_of_time,
    is_discount_curve,
    refuse_discount_curve,
    take_discount_curve,
    term_structure,
)
from torch_tensor0.modelling._source import Source
from torch_tensor0.modelling._term_structure import TermStructure
from torch_tensor0.modelling._values import Values
from torch_tensor0.modelling._variant import GRID, PerStep
from torch_tensor0.ops._dynamo import constant_under_compile

Curve: TypeAlias = Value | Expr | Callable[[Any], Any]


def interpolate(values: Tensor, position: Tensor) -> Tensor:
    """``values`` between the entries of its last axis, and flat past its ends. Other axes broadcast."""
    shape = torch.broadcast_shapes(values.shape[:-1], position.shape)
    last = values.shape[-1] - 1
    position = position.clamp(0, last).expand(shape).unsqueeze(-1)
    left = position.detach().nan_to_num().floor().clamp(max=max(last - 1, 0)).long()
    low, high = (values.expand(*shape, -1).gather(-1, index) for index in (left, (left + 1).clamp(max=last)))
    return (low + (position - left) * (high - low)).squeeze(-1)


def gauss_legendre(count: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """The Gauss-Legendre rule with ``count`` nodes in (0, 1), and weights that add up to 1."""
    nodes, weights = _legendre_rule(count)
    return like.new_tensor(nodes), like.new_tensor(weights)


@constant_under_compile
def _legendre_rule(count: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    return _solved_rule(count)


@cache
def _solved_rule(count: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return tuple(((nodes + 1) / 2).tolist()), tuple((weights / 2).tolist())


def at_points(family: Family, name: str, inputs: Mapping[str, Any]) -> Expr:
    """The value at the present point of a curve that is read at ``POINTS``."""
    value = family.state(inputs[f"{name}_start"][0])
    family.advance(value, inputs[name])
    return value


def curve_argument(
    meaning: str, reading: str = MIDDLES, *, default: Any = REQUIRED, is_rate: bool = False
) -> Any:
    """An argument that is a curve, read at ``reading``. With the default None it may be absent."""

    def take(draft: Draft, name: str, value: Any) -> None:
        if value is not None or default is REQUIRED:
            take_curve(draft, name, reading, is_rate=is_rate)

    return Argument(
        f"{meaning} It is a curve: a number, an array over the grid, or a function of time."
        + OR_DISCOUNT_CURVE * is_rate,
        default,
        take,
        sources=lambda name, options: [CurveOnGrid(name, reading)] if name in options else [],
        is_rate=is_rate,
    )


def discount_curve_argument(meaning: str) -> Any:
    """An argument that can only be a discount curve. The model's sources read it."""
    return Argument(meaning, take=_take_only_discount_curve, is_rate=True)


def _take_only_discount_curve(draft: Draft, name: str, curve: Any) -> None:
    if not is_discount_curve(curve):
        raise TypeError(
            f"{draft.owner}: {name} must be a finance.DiscountCurve, got {curve!r}. A constant rate r is "
            "DiscountCurve([1], [math.exp(-r)])."
        )
    take_discount_curve(draft, name, curve)


def take_curve(draft: Draft, name: str, reading: str, arguments: int = 1, *, is_rate: bool = False) -> None:
    """Take the curve ``name``: numbers become a parameter, and a function is read at each call."""
    value = draft.given[name]
    value = value.values if isinstance(value, PerStep) else value
    draft.options[name] = reading
    if not is_rate:
        refuse_discount_curve(draft, name, value)
    if is_discount_curve(value):
        take_discount_curve(draft, name, value)
    elif callable(value):
        draft.keep(name, traced_if_possible(draft.owner, name, value, arguments), another_function)
    else:
        draft.parameters[name] = value
        draft.shapes[name] = (curve_length(draft.owner, name, value, draft.n, reading),)


class CurveOnGrid(Source):
    """Gives a program the curve ``name`` at each step. ``read`` makes its table, as ``read_curve`` does."""

    def __init__(self, name: str, reading: str, read: Callable[..., Tables] = read_curve) -> None:
        self.name = name
        self.grid_arrays = (name,)
        self.reading = reading
        self.read = read
        self.conditions = throughout(finite(name))
        self.widths = {name: 0 if reading == UNREAD else 1}
        if reading == POINTS:
            self.ports = Port("curve", name), Port("param", f"{name}_start", 1)
        elif reading == MIDDLES:
            self.ports = (Port("curve", name),)

    def tables(self, values: Values) -> Tables:
        if self.reading == UNREAD:
            return {}
        # Any other reader needs even steps, and is refused an uneven grid when it asks for t.
        timing = GRID if values.variant.is_uneven and self.read is read_curve else "t"
        return tabulate_curves(values, self.read, (self.name, self.reading, values.n), (self.name,), timing)


def tabulate_curves(
    values: Values,
    make: Callable[..., Tables],
    settings: tuple[Any, ...],
    curves: tuple[str, ...],
    *names: str,
) -> Tables:
    """``values.tabulate`` with a last setting for each of ``curves``: its function, or else None."""
    functions = tuple([function_of_time(values, name) for name in curves])
    arrays = [name for name in curves if name in values.tensors]
    return values.tabulate(make, settings + functions, *names, *arrays)


def aligned(values: Values, value: Tensor, rank: int, own: int = 0) -> Tensor:
    """A parameter with ``own`` axes in float64, to broadcast against ``rank`` axes, the batch first."""
    spare = max(rank - len(values.batch_shape), 0) if value.dim() > own else 0
    split = value.dim() - own
    shape = (*value.shape[:split], *[1] * spare, *value.shape[split:])
    return value.to(values.device, torch.float64).reshape(shape)


def aligned_structure(values: Values, name: str, rank: int) -> TermStructure | None:
    """The curve ``name`` aligned to ``rank`` axes, if it was given as a discount curve."""
    structure = term_structure(values, name)
    return None if structure is None else structure.reshaped(lambda each: aligned(values, each, rank, own=1))


def curve_at(values: Values, name: str, times: Tensor, rank: int) -> Tensor:
    """The curve ``name`` at any ``times``, aligned to ``rank`` axes."""
    if (structure := aligned_structure(values, name, rank)) is not None:
        return structure(times)
    if name not in values.tensors:
        return call_on_times(name, values.attributes[name], times)
    array, step = curve_array(values, name, rank)
    return interpolate(array, times / step)


def curve_array(values: Values, name: str, rank: int) -> tuple[Tensor, Tensor]:
    """The entries of a curve that is an array, and the time between them, aligned to ``rank`` axes."""
    if values.variant.is_uneven:
        raise ValueError(f"{values.owner}: on an uneven grid, this needs {name} as a function of time.")
    step = aligned(values, values.tensors["t"], rank) / max(values.n - 1, 1)
    return aligned(values, values.tensors[name], rank, own=1), step


def at_every_step(table: Tensor, n: int) -> Tensor:
    """A table that does not change with time, as the curve that the kernel looks values up in."""
    return table.unsqueeze(-1).expand(*table.shape, n - 1)
