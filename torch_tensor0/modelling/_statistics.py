"""Statistics of a path that the kernel keeps as it goes. Each is one more result, at every grid point."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from torch_tensor0.engine.ir._arrays import Entries, join, part
from torch_tensor0.engine.ir._expr import Expr, Operand, lift, node, operands_first
from torch_tensor0.engine.ir._marks import marked
from torch_tensor0.engine.ir._program import Port, Program, state
from torch_tensor0.engine.ir._rewrites import after_step, at_start
from torch_tensor0.engine.tracing._family import discrete
from torch_tensor0.modelling._parameters import Value, choose
from torch_tensor0.modelling._point_functions import Point, value_at

# The name of a result, a function of a point, or None for the first result.
Subject = str | Callable[[Any], Any] | None


@dataclass(frozen=True)
class Statistic:
    """The base of the running statistics that a process takes as ``statistics={"name": ...}``.

    Args:
        of: The name of a result of the model, by default its first, or a function of a point. A point has the
            model's results and parameters as attributes, and the time as ``t``.

    Example:
        >>> from torch_tensor0.processes import Gbm, RunningMax
        >>> paths = Gbm(0.05, 0.2, 13, statistics={"high": RunningMax()}).sample_par(100)
        >>> bool((paths.high == paths.x.cummax(-1).values).all())
        True
    """

    of: Subject = None


class RunningSum(Statistic):
    """The sum of ``of`` over the grid points so far, point 0 among them. See :class:`Statistic`."""


class RunningMean(Statistic):
    """The mean of ``of`` over the grid points so far, point 0 among them. See :class:`Statistic`."""


class RunningMax(Statistic):
    """The largest value of ``of`` at a grid point so far. See :class:`Statistic`."""


class RunningMin(Statistic):
    """The smallest value of ``of`` at a grid point so far. See :class:`Statistic`."""


class TimeIntegral(Statistic):
    """The integral of ``of`` over time so far, by the trapezoid rule. See :class:`Statistic`."""


@dataclass(frozen=True)
class FirstPassage(Statistic):
    """The time of the first grid point at or past a level, and infinity until then.

    It has no derivative on a single path, but a mean that uses it has one.

    Args:
        of: What has to pass the level, as in :class:`Statistic`.
        level: The level. For a statistic called ``hit``, it becomes the process's parameter ``hit_level``.
        direction: ``"up"`` for a value of at least ``level``, or ``"down"`` for one of at most that.

    Example:
        >>> from torch_tensor0.processes import FirstPassage, Gbm
        >>> process = Gbm(1.0, 0.0, n=5, x0=1.0, statistics={"hit": FirstPassage(level=1.5)})
        >>> process.sample().hit.tolist()
        [inf, inf, 0.5, 0.5, 0.5]
    """

    _: KW_ONLY
    level: Value
    direction: str = "up"


@dataclass(frozen=True, init=False)
class Accumulator(Statistic):
    """A statistic of your own, which the kernel updates at each step.

    Args:
        update: ``update(total, before, after)`` gives the next total, from the points at the step's two ends.
            A point has the model's results and parameters as attributes, and the time as ``t``.
        initial: The total at point 0: a number, or a function of that point.
        params: Further parameters by name. They become the process's, and so attributes of every point.

    Example:
        >>> from torch_tensor0.processes import Accumulator, Gbm
        >>> squares = Accumulator(lambda total, before, after: total + (after.x - before.x) ** 2)
        >>> paths = Gbm(0.05, 0.2, 13, seed=1, statistics={"squares": squares}).sample_par(100)
        >>> paths.squares[:, -1].allclose(paths.x.diff().square().sum(-1))
        True
    """

    update: Any = None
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


class StatisticSpec(NamedTuple):
    """What decides the program of a statistic."""

    name: str
    kind: type
    of: Subject = None
    direction: str | None = None
    update: Any = None
    initial: Any = None


_KINDS = (RunningMean, RunningMax, RunningMin, TimeIntegral, FirstPassage, Accumulator)


def spec_of(name: str, statistic: Statistic) -> StatisticSpec:
    kinds = [kind for kind in _KINDS if isinstance(statistic, kind)]
    kind = kinds[0] if kinds else RunningSum
    subject = _unique(statistic.of)
    if isinstance(statistic, FirstPassage):
        direction = choose("FirstPassage", "direction", statistic.direction, ("up", "down"))
        return StatisticSpec(name, kind, subject, direction)
    if isinstance(statistic, Accumulator):
        return StatisticSpec(name, kind, update=_unique(statistic.update), initial=_unique(statistic.initial))
    return StatisticSpec(name, kind, subject)


def _unique(function: Any) -> Any:
    """``function`` under a new identity. It may capture other numbers now than its cached program has."""
    return partial(function) if callable(function) else function


def parameters_of(name: str, statistic: Statistic) -> dict[str, Value]:
    """The parameters that the statistic called ``name`` adds to a process."""
    if isinstance(statistic, FirstPassage):
        return {f"{name}_level": statistic.level}
    return dict(statistic.params or {}) if isinstance(statistic, Accumulator) else {}


def statistics_from(specs: Sequence[StatisticSpec], parameters: Mapping[str, Any]) -> dict[str, Statistic]:
    """The statistics that have these specs and, between them, these parameters."""
    left = dict(parameters)
    levels = {spec.name: left.pop(f"{spec.name}_level") for spec in specs if spec.kind is FirstPassage}
    statistics: dict[str, Statistic] = {}
    for spec in specs:
        if spec.direction is not None:
            statistics[spec.name] = FirstPassage(spec.of, level=levels[spec.name], direction=spec.direction)
        elif spec.kind is Accumulator:
            # Every point has all the parameters, so it does not matter which accumulator brings them.
            statistics[spec.name] = Accumulator(spec.update, spec.initial, params=left)
            left = {}
        else:
            statistics[spec.name] = spec.kind(spec.of)
    return statistics


def _point(program: Program, values: Sequence[Expr], parameters: Point) -> Point:
    """A grid point at which the program observes ``values``. The last of them is the time."""
    remaining, point = iter(values), dict(parameters)
    for port, observed in zip(program.outputs, program.observed, strict=True):
        result = join(next(remaining) for _ in observed)
        point[port.name] = Entries(result) if port.width else result
    return point | {"t": next(remaining)}


def _one_value(name: str, value: Expr | Entries, program: Program) -> Expr:
    if isinstance(value, Expr) and value.size == 1:
        return value
    rows, first = value.size if isinstance(value, Expr) else len(value), program.outputs[0].name
    raise ValueError(
        f"The statistic {name} is of {rows} rows. Choose one, as in lambda p: p.{first}[0], or combine "
        f"them, as in lambda p: p.{first}.mean()."
    )


def _subject(name: str, source: Subject, program: Program, point: Point) -> Expr:
    names = [port.name for port in program.outputs]
    if not (callable(source) or source is None or source in names):
        raise ValueError(f"The statistic {name} is of {source!r}, but the results are {', '.join(names)}.")
    value = value_at(name, source, point) if callable(source) else point[source or names[0]]
    return _one_value(name, value, program)


def _recursion(spec: StatisticSpec, program: Program, total: Expr, *points: Any) -> tuple[Operand, Operand]:
    """The first value of a statistic and its next, from the first point and the two ends of a step."""
    first, before, after = points
    if spec.kind is Accumulator:
        initial = value_at(spec.name, spec.initial, first) if callable(spec.initial) else lift(spec.initial)
        updated = value_at(spec.name, spec.update, total, before, after)
        return _one_value(spec.name, initial, program), _one_value(spec.name, updated, program)
    start, old, new = (_subject(spec.name, spec.of, program, point) for point in points)
    if spec.kind is TimeIntegral:
        return 0.0, total + (after["t"] - before["t"]) / 2 * (old + new)
    if spec.kind is FirstPassage:
        level, is_up = first[f"{spec.name}_level"], spec.direction == "up"

        def passed(value: Expr, time: Expr, earlier: Expr) -> Expr:
            found = ((earlier == math.inf) & (value >= level if is_up else value <= level)).where(
                time, earlier
            )
            found = node("guard", found, (value == value) & (level == level))
            # No single path has a derivative. The edge says that a mean has one.
            return discrete(found, node("edge", value + level + time))

        return passed(start, first["t"], lift(math.inf)), passed(new, after["t"], total)
    if spec.kind is RunningMax:
        return start, total.max(new)
    return start, total.min(new) if spec.kind is RunningMin else total + new


def with_statistics(
    program: Program, specs: Sequence[StatisticSpec], time: Expr, parameters: Point
) -> Program:
    rows = [*(value for values in program.observed for value in values), time]
    firsts, nexts = at_start(program, rows), after_step(program, rows)
    count = len(program.initial)
    # States carry the earlier point along, so that a step computes the results once and not twice.
    initial = {**program.initial, **dict(enumerate(firsts, count))}
    updated = {**program.updated, **dict(enumerate(nexts, count))}
    earlier = [state(number, row.size) for number, row in enumerate(rows, count)]
    points = [_point(program, values, parameters) for values in (firsts, earlier, nexts)]
    of_the_model = set(operands_first([*firsts, *nexts]))
    observed = []
    for spec in specs:
        total = state(number := len(initial))
        own = [lift(value) for value in _recursion(spec, program, total, *points)]
        initial[number], updated[number] = marked(own, of_the_model)
        value = total / (node("index") + 1) if spec.kind is RunningMean else total
        observed.append((node("guard", value, part(rows[0], 0) == part(rows[0], 0)),))
    outputs = (*program.outputs, *(Port("path", spec.name) for spec in specs))
    return replace(
        program, outputs=outputs, initial=initial, updated=updated, observed=(*program.observed, *observed)
    )
