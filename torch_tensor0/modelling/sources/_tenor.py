"""A grid with the reset dates of forward rates put into it."""

import bisect
import itertools
import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._spectra import counting
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.modelling._parameters import as_parameter, default
from torch_tensor0.modelling._source import Grid, SplitSteps, Walk
from torch_tensor0.modelling._values import Values
from torch_tensor0.modelling.dynamics._matrices import MAX_DIMENSION
from torch_tensor0.ops._dynamo import constant_under_compile
from torch_tensor0.ops._modes import is_real_tensor

# A date this close to a grid point, in steps, counts as on it.
_DATE_TOLERANCE = 1e-4


def fixed_numbers(owner: str, name: str, value: Any) -> tuple[float, ...]:
    """The floats in ``value``, which can be neither a batch nor differentiated."""
    converted = as_parameter(owner, name, value)
    if isinstance(converted, float):
        return (converted,)
    if converted.requires_grad or (isinstance(value, Tensor) and not is_real_tensor(value)):
        raise NotImplementedError(
            f"{owner}: Cannot differentiate or trace with respect to {name}: it decides where steps are "
            "split. Pass plain numbers."
        )
    if converted.dim() > 1:
        raise ValueError(f"{owner}: {name} cannot be a batch, but has shape {tuple(converted.shape)}.")
    numbers = value if isinstance(value, list | tuple) else converted.reshape(-1).tolist()
    return tuple(float(number) for number in numbers)


def tenor_and_horizon(owner: str, tenor: Any, t: Any) -> tuple[tuple[float, ...], float]:
    dates = fixed_numbers(owner, "tenor", tenor)
    is_rising = all(earlier < later for earlier, later in itertools.pairwise(dates))
    if not (2 <= len(dates) <= MAX_DIMENSION + 1 and is_rising and dates[0] >= 0 and dates[-1] < math.inf):
        raise ValueError(
            f"{owner}: tenor must be 2 to {MAX_DIMENSION + 1} increasing dates from 0 on, got {dates}."
        )
    horizon = fixed_numbers(owner, "t", default(t, dates[-1]))
    if len(horizon) != 1 or not 0 < horizon[0] <= dates[-1] * (1 + 1e-6):
        raise ValueError(
            f"{owner}: t must be one number above 0 and at most tenor[-1] = {dates[-1]}, got {t!r}."
        )
    return dates, horizon[0]


@lru_cache(maxsize=64)
def _split(dates: tuple[float, ...], horizon: float, n: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The resets, in steps, and those among them that fall between two grid points."""
    exact = [date / horizon * (n - 1) for date in dates[:-1]]
    resets = tuple(float(round(x)) if abs(x - round(x)) <= _DATE_TOLERANCE else x for x in exact)
    return resets, tuple(x for x in resets if x < n - 1 and not x.is_integer())


@constant_under_compile
def _split_points(dates: tuple[float, ...], horizon: float, n: int, columns: Any) -> tuple[int, Any]:
    """The number of points of the split grid, and those among them that are ``columns`` of the even one."""
    splits = _split(dates, horizon, n)[1]
    if not splits:
        return n, columns
    return n + len(splits), tuple(
        point + bisect.bisect_left(splits, point) for point in (range(n) if columns is None else columns)
    )


@constant_under_compile
def _resets(dates: tuple[float, ...], horizon: float, n: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    return _split(dates, horizon, n)


def _points_in_steps(between: tuple[float, ...], n: int, like: Tensor) -> Tensor:
    return torch.cat([counting(0, n, like), like.new_tensor(between)]).sort().values


def _split_tables(dates: tuple[float, ...], horizon: float, n: int, /, **given: Tensor) -> Tables:
    """For each step of the split grid, its length and the number of rates that have reset."""
    (like,) = given.values()
    resets, between = _resets(dates, horizon, n)
    points = _points_in_steps(between, n, like)
    return {
        "h": points.diff() * (horizon / max(n - 1, 1)),
        "reset": (like.new_tensor(resets) <= points[:-1, None]).sum(-1),
        "accruals": like.new_tensor(dates).diff(),
    }


class TenorGrid(Grid):
    """Even points, between which a step ends at each date of the argument ``tenor``, if there is one.

    ``vector`` names a parameter with an entry for each of the ``count`` rates.
    """

    variations = ("sampler", "PerPath", "PerStep")

    def __init__(self, has_tenor: bool, count: int, vector: str) -> None:
        self.vector = vector
        if has_tenor:
            self.ports = Port("curve", "h"), Port("curve", "reset"), Port("param", "accruals", count)

    def times(self, values: Values) -> Tensor:
        if not self.ports:
            return super().times(values)
        horizon = values.like.new_full((), values.settings["t"], dtype=torch.float64)
        return values.even_times(horizon, 0, values.n - 1)

    def tables(self, values: Values) -> Tables:
        return values.tabulate(_split_tables, _dates_of(values), self.vector) if self.ports else {}

    def split_steps(self, values: Values) -> SplitSteps | None:
        if not (self.ports and values.variant.per_step):
            return None
        points = _points_in_steps(_resets(*_dates_of(values))[1], values.n, values.like.double())
        return SplitSteps(points * (values.settings["t"] / max(values.n - 1, 1)), points[:-1].long())

    def single_walk(self, walk: Walk, draw: Draw) -> tuple[Walk, Draw]:
        if not self.ports:
            return walk, draw
        columns = None if walk.columns is None else tuple(walk.columns)
        n, points = _split_points(*_dates_of(walk.values), columns)
        return walk._replace(n=n, columns=None if points is None else list(points)), draw


def _dates_of(values: Values) -> tuple[tuple[float, ...], float, int]:
    return values.settings["tenor"], values.settings["t"], values.n
