"""Coefficients that change with time: a number, a tensor on the grid, or a function."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, ClassVar, NamedTuple, TypeAlias, Unpack

import numpy as np
import torch
from torch import Tensor

from torch_tensor0.engine._coefficient import UNSUITED, Formula, evaluate, formula_of
from torch_tensor0.engine._domain import Condition, finite, throughout
from torch_tensor0.engine._expr import Expr, operands_first
from torch_tensor0.engine._family import Family
from torch_tensor0.engine._program import Port
from torch_tensor0.engine._spectra import counting
from torch_tensor0.engine._tables import Tables
from torch_tensor0.ops._torch_internals import has_derivative
from torch_tensor0.processes._parameters import Shapes, Value, as_parameter
from torch_tensor0.processes._process import Common, Process

Curve: TypeAlias = Value | Expr | Callable[[Any], Any]
# Where the kernel reads a curve: in the middle of each step, at each grid point, or not at all.
MIDDLES, POINTS, UNREAD = "middles", "points", "unread"


class TracedFunction(NamedTuple):
    """A function of one or two times. Unlike a lambda it compares by value, and pickles."""

    formula: Formula

    def __call__(self, t: Any, other: Any = None) -> Tensor:
        t = torch.as_tensor(t, dtype=None if isinstance(t, Tensor) else torch.float64)
        return evaluate(self.formula, t, t if other is None else torch.as_tensor(other).to(t))


def traced_if_possible(owner: str, name: str, function: Any, arguments: int = 1) -> Any:
    if torch.compiler.is_compiling() and not isinstance(function, Expr):
        return function
    if isinstance(function, Expr):
        if arguments == 1 and any(value._op == "x" for value in operands_first([function])):
            raise ValueError(
                f"{owner}: {name} depends on time alone, but is {function!r}. Use only Expr.t()."
            )
        formula = formula_of(owner, name, function)
    else:
        formula = formula_of(owner, name, lambda *times: function(*times[:arguments]))
    return function if isinstance(formula, str) else TracedFunction(formula)


def call_on_times(name: str, function: Callable[..., Any], *times: Tensor) -> Tensor:
    """``function`` of float64 tensors of one shape. One that only takes numbers is called for each entry."""
    if isinstance(function, TracedFunction):
        return function(*times).expand(times[0].shape)
    # math.sin would take a tensor of one entry, and drop its derivative.
    if times[0].numel() == 1:
        doubled = [time.reshape(1).expand(2) for time in times]
        return call_on_times(name, function, *doubled)[0].reshape(times[0].shape)
    # A network may need float32.
    for dtype in (torch.float64, torch.float32) if times[0].numel() else ():
        try:
            value = function(*[time.to(dtype) for time in times])
            return torch.as_tensor(value, dtype=torch.float64, device=times[0].device).expand(times[0].shape)
        except UNSUITED:
            continue
    if any(has_derivative(time) for time in times):
        raise NotImplementedError(
            f"Cannot differentiate with respect to t: {name} only takes plain numbers. "
            "Write it with torch functions, or detach t."
        )
    values = [function(*point) for point in zip(*(time.flatten().tolist() for time in times), strict=True)]
    listed = torch.as_tensor(as_parameter("a curve", f"the value of {name}", values), device=times[0].device)
    if listed.shape != (times[0].numel(),):
        raise ValueError(
            f"{name} must give one number for each time, but gave shape {tuple(listed.shape[1:])}."
        )
    return listed.reshape(times[0].shape)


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


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _legendre_rule(count: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    return _solved_rule(count)


@cache
def _solved_rule(count: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return tuple(((nodes + 1) / 2).tolist()), tuple((weights / 2).tolist())


def read_curve(name: str, reading: str, n: int, function: Any, /, *, t: Tensor, **given: Tensor) -> Tables:
    count = n if reading == POINTS else n - 1
    if function is not None:
        fractions = (counting(0, count, t) + (reading == MIDDLES) / 2) / max(n - 1, 1)
        values = call_on_times(name, function, t.unsqueeze(-1) * fractions)
    elif given[name].shape[-1] in (1, count):
        values = given[name].expand(*given[name].shape[:-1], count)
    else:
        values = (given[name][..., 1:] + given[name][..., :-1]) / 2
    return {name: values[..., 1:], f"{name}_start": values[..., :1]} if reading == POINTS else {name: values}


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
        functions = {name: parameters[name] for name in readings if callable(parameters[name])}
        for name, reading in readings.items():
            if name not in functions:
                shapes[name] = (_curve_length(owner, name, parameters[name], n, reading),)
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
        tables = dict(super()._tables())
        for name, reading in self._readings(*self._options.values()).items():
            if reading != UNREAD:
                tables.update(self._tabulate_with(read_curve, (name, reading, self.n), (name,), "t"))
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
        position = times / self._aligned(self.t, rank) * (self.n - 1)
        return interpolate(self._aligned(self._value(name), rank, own=1), position)


def _curve_length(owner: str, name: str, value: Any, n: int, reading: str) -> int:
    converted = as_parameter(owner, name, value)
    length = converted.shape[-1] if isinstance(converted, Tensor) and converted.dim() else 1
    if length not in ((1, n, n - 1) if reading == MIDDLES else (1, n)):
        each_step = ", or one for each step" if reading == MIDDLES else ""
        raise ValueError(
            f"{owner}: {name} has {length} values on its last axis, but the grid has {n} points. "
            f"Give one value, one for each point{each_step}, or a function of time."
        )
    return length


def at_every_step(table: Tensor, n: int) -> Tensor:
    """A table that does not change with time, as the curve that the kernel looks values up in."""
    return table.unsqueeze(-1).expand(*table.shape, n - 1)
