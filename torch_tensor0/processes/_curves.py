"""Coefficients that change with time: a number, a tensor on the grid, or a function."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, ClassVar, TypeAlias, Unpack

import numpy as np
import torch
from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._domain import Condition, finite, throughout
from torch_tensor0.engine.tracing._family import Family
from torch_tensor0.modelling._curve_reading import (
    POINTS,
    UNREAD,
    TracedFunction,
    call_on_times,
    curve_length,
    read_curve,
    traced_if_possible,
)
from torch_tensor0.modelling._parameters import Shapes, Value
from torch_tensor0.modelling._varying import PerStep
from torch_tensor0.ops._dynamo import constant_under_compile
from torch_tensor0.processes._process import Common, Process

Curve: TypeAlias = Value | Expr | Callable[[Any], Any]


def interpolate(values: Tensor, position: Tensor) -> Tensor:
    """``values`` between the entries of its last axis, and flat past its ends. Other axes broadcast."""
    shape, last = torch.broadcast_shapes(values.shape[:-1], position.shape), values.shape[-1] - 1
    position = position.clamp(0, last).expand(shape).unsqueeze(-1)
    left = position.detach().nan_to_num().floor().clamp(max=max(last - 1, 0)).long()
    low, high = (values.expand(*shape, -1).gather(-1, index) for index in (left, (left + 1).clamp(max=last)))
    return (low + (position - left) * (high - low)).squeeze(-1)


def gauss_legendre(count: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Nodes in (0, 1), and weights that add up to 1."""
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


class WithCurves(Process):
    """A curve that is a number or an array is a parameter. A function is read on the grid at each call."""

    _curves: ClassVar[dict[str, str]]

    def __init__(
        self,
        n: int,
        parameters: Mapping[str, Any],
        options: Mapping[str, Any],
        shapes: Shapes | None = None,
        **common: Unpack[Common],
    ) -> None:
        owner, shapes = type(self).__name__, dict(shapes or {})
        readings = self._readings(*options.values())
        parameters = {
            name: value.values if name in readings and isinstance(value, PerStep) else value
            for name, value in parameters.items()
        }
        functions = {name: parameters[name] for name in readings if callable(parameters[name])}
        for name, reading in readings.items():
            if name not in functions:
                shapes[name] = (curve_length(owner, name, parameters[name], n, reading),)
        numeric = {name: value for name, value in parameters.items() if name not in functions}
        super().__init__(n, numeric, options, shapes, **common)
        for name, function in functions.items():
            setattr(self, name, traced_if_possible(owner, name, function, self._arguments_of(name)))

    @classmethod
    def _readings(cls, *options: Any) -> dict[str, str]:
        return cls._curves

    @classmethod
    def _arguments_of(cls, name: str) -> int:
        return 1

    @classmethod
    def _conditions(cls, *options: Any) -> tuple[Condition, ...]:
        return super()._conditions(*options) + throughout(finite(*cls._readings(*options)))

    @classmethod
    def _ports(cls, *options: Any) -> tuple[Port, ...]:
        readings = cls._readings(*options).items()
        curves = [Port("curve", name) for name, reading in readings if reading != UNREAD]
        starts = [Port("param", f"{name}_start", 1) for name, reading in readings if reading == POINTS]
        return (*super()._ports(*options), *curves, *starts)

    def _width(self, name: str) -> int | None:
        reading = self._readings(*self._options.values()).get(name)
        return super()._width(name) if reading is None else 0 if reading == UNREAD else 1

    def _tables(self) -> Tables:
        tables, timing = dict(super()._tables()), "grid" if self._variant.is_uneven else "t"
        for name, reading in self._readings(*self._options.values()).items():
            if reading != UNREAD:
                tables.update(self._tabulate_with(read_curve, (name, reading, self.n), (name,), timing))
        return tables

    def _tabulate_with(
        self, make: Any, settings: tuple[Any, ...], curves: tuple[str, ...], *names: str
    ) -> Tables:
        """The last settings of ``make`` are the curves that are functions, or None where it gets a tensor."""
        functions = tuple(None if name in self._names else getattr(self, name) for name in curves)
        names += tuple(name for name in curves if name in self._names)
        is_pure = all(function is None or isinstance(function, TracedFunction) for function in functions)
        return self._tabulate(make, settings + functions, *names, is_pure=is_pure)

    def _aligned(self, value: Tensor, rank: int, own: int = 0) -> Tensor:
        """A parameter in float64, to broadcast against ``rank`` axes that begin with the batch shape."""
        spare = max(rank - len(self.batch_shape), 0) if value.dim() > own else 0
        split = value.dim() - own
        return value.to(self.device, torch.float64).reshape(
            (*value.shape[:split], *[1] * spare, *value.shape[split:])
        )

    def _curve_at(self, name: str, times: Tensor, rank: int) -> Tensor:
        if name not in self._names:
            return call_on_times(name, getattr(self, name), times)
        values, step = self._curve_on_grid(name, rank)
        return interpolate(values, times / step)

    def _curve_on_grid(self, name: str, rank: int) -> tuple[Tensor, Tensor]:
        """The values of a curve that is an array, and the time between them, aligned to ``rank`` axes."""
        if self._variant.is_uneven:
            raise ValueError(
                f"{type(self).__name__}: on an uneven grid, this needs {name} as a function of time."
            )
        return self._aligned(self._value(name), rank, own=1), self._aligned(self.t, rank) / max(self.n - 1, 1)


def at_every_step(table: Tensor, n: int) -> Tensor:
    """A table that does not change with time, as the curve that the kernel looks values up in."""
    return table.unsqueeze(-1).expand(*table.shape, n - 1)
