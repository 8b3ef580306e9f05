"""Statistics of a path that the kernel keeps as it goes.

Each is one more result, known at every grid point.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch_tensor0.engine.ir._expr import Expr, Operand, lift, node
from torch_tensor0.engine.ir._program import Port, Program, state
from torch_tensor0.engine.ir._rewrites import after_step, at_start
from torch_tensor0.engine.tracing._coefficient import refusing_tensors
from torch_tensor0.engine.tracing._family import discrete
from torch_tensor0.modelling._parameters import Value, choose

# The name of a result, a function of a point that gives an Expr, or None for the first result.
Source = str | Callable[[Any], Operand] | None
# The name of a statistic, its kind, its source, and whatever else fixes its program.
Spec = tuple[Any, ...]


@dataclass(frozen=True)
class Statistic:
    """``of`` names a result of the model, by default its first, or is a function of a point.

    A point has the model's results and parameters as attributes, and the time as ``t``.
    """

    of: Source = None

    def _spec(self, name: str) -> Spec:
        return name, type(self).__name__, _fixed(self.of), None

    def _parameters(self, name: str) -> dict[str, Value]:
        return {}


def _fixed(source: Any) -> Any:
    """A function may capture other numbers next time, so it must not find the program that it had before."""
    return partial(source) if callable(source) else source


class RunningSum(Statistic):
    """The sum over the grid points so far, point 0 among them."""


class RunningMean(Statistic):
    """The mean over the grid points so far, point 0 among them."""


class RunningMax(Statistic):
    """The largest value at a grid point so far."""


class RunningMin(Statistic):
    """The smallest value at a grid point so far."""


class TimeIntegral(Statistic):
    """The integral over time so far, by the trapezoid rule."""


@dataclass(frozen=True)
class FirstPassage(Statistic):
    """The time of the first grid point at or past ``level``, and infinity until then.

    It has no derivative.
    """

    _: KW_ONLY
    level: Value
    direction: str = "up"

    def _spec(self, name: str) -> Spec:
        return *super()._spec(name)[:3], choose("FirstPassage", "direction", self.direction, ("up", "down"))

    def _parameters(self, name: str) -> dict[str, Value]:
        return {f"{name}_level": self.level}


@dataclass(frozen=True, init=False)
class Accumulator(Statistic):
    """Starts at ``initial``, and becomes ``update(total, before, after)`` at each step between two points.

    ``initial`` is a number or a function of point 0. ``params`` become parameters of the process, and so
    attributes of every point.
    """

    update: Callable[[Expr, Any, Any], Operand] | None = None
    initial: Any = 0.0
    params: Mapping[str, Value] | None = None

    def __init__(
        self,
        update: Callable[[Expr, Any, Any], Operand],
        initial: Any = 0.0,
        *,
        params: Mapping[str, Value] | None = None,
    ) -> None:
        for name, value in (("update", update), ("initial", initial), ("params", params)):
            object.__setattr__(self, name, value)

    def _spec(self, name: str) -> Spec:
        return name, "Accumulator", _fixed(self.update), _fixed(self.initial)

    def _parameters(self, name: str) -> dict[str, Value]:
        return dict(self.params or {})


def _point(program: Program, rows: Sequence[Expr], parameters: Mapping[str, Any]) -> SimpleNamespace:
    """``rows`` are those of every result, and then the time."""
    remaining, results = iter(rows), {}
    for port in program.outputs:
        results[port.name] = (
            tuple(next(remaining) for _ in range(port.width)) if port.width else next(remaining)
        )
    return SimpleNamespace(**{**parameters, **results, "t": next(remaining)})


def _value(name: str, source: Source, program: Program, point: SimpleNamespace) -> Expr:
    names = [port.name for port in program.outputs]
    if not (callable(source) or source is None or source in names):
        raise ValueError(f"The statistic {name} is of {source!r}, but the results are {', '.join(names)}.")
    value = source(point) if callable(source) else getattr(point, source or names[0])
    if isinstance(value, tuple):
        raise ValueError(
            f"The statistic {name} is of {len(value)} rows. Choose one, as in lambda p: p.{names[0]}[0]."
        )
    return lift(value)


def _recursion(
    spec: Spec, program: Program, total: Expr, *points: SimpleNamespace
) -> tuple[Operand, Operand]:
    """Its first value and its next."""
    (name, kind, source, setting), (first, before, after) = spec, points
    if kind == "Accumulator":
        return setting(first) if callable(setting) else setting, source(total, before, after)
    start, old, new = (_value(name, source, program, point) for point in points)
    if kind == "TimeIntegral":
        return 0.0, total + (after.t - before.t) / 2 * (old + new)
    if kind == "FirstPassage":
        level, sign = getattr(first, f"{name}_level"), 1 if setting == "up" else -1

        def passed(value: Expr, time: Expr, earlier: Expr) -> Expr:
            found = earlier.min((sign * (value - level) >= 0).where(time, math.inf))
            return discrete(node("guard", found, (value == value) & (level == level)), value, level, time)

        return passed(start, first.t, lift(math.inf)), passed(new, after.t, total)
    return start, total.max(new) if kind == "RunningMax" else total.min(
        new
    ) if kind == "RunningMin" else total + new


def with_statistics(
    program: Program, specs: Sequence[Spec], time: Expr, parameters: Mapping[str, Any]
) -> Program:
    rows = [*(value for values in program.observed for value in values), time]
    firsts, nexts, count = at_start(program, rows), after_step(program, rows), len(program.initial)
    # States carry the earlier point along, so that a step computes the results once and not twice.
    initial, updated = dict(program.initial), dict(program.updated)
    initial.update(enumerate(firsts, count)), updated.update(enumerate(nexts, count))
    earlier = [state(count + place) for place in range(len(rows))]
    points, observed = [_point(program, values, parameters) for values in (firsts, earlier, nexts)], []
    for spec in specs:
        total = state(number := len(initial))
        with refusing_tensors():
            initial[number], updated[number] = map(lift, _recursion(spec, program, total, *points))
        value = total / (node("index") + 1) if spec[1] == "RunningMean" else total
        observed.append((node("guard", value, rows[0] == rows[0]),))
    outputs = (*program.outputs, *(Port("path", spec[0]) for spec in specs))
    return replace(
        program, outputs=outputs, initial=initial, updated=updated, observed=(*program.observed, *observed)
    )
