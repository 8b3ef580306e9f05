"""Cuts the span of the times that a user asks for into steps, and the steps into legs."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_tensor0.modelling._parameters import as_parameter
from torch_tensor0.ops._modes import has_derivative

# A leg is one draw of the engine, with a key of its own. A solve holds the working memory of one at a time.
LEG_STEPS = 256
_MOST_STEPS = 1 << 30
# An interval that rounding has made longer than a whole number of steps, by up to this much of one, keeps it.
_MOST_SLACK = 0.25


class Leg(NamedTuple):
    """Steps that follow each other."""

    grid: Tensor  # Its times, in float64 on the CPU. The first is the last of the leg before.
    wanted: list[int]  # The points after the first that the user has asked for.

    @property
    def steps(self) -> int:
        return len(self.grid) - 1

    def times(self, stages: tuple[float, ...], like: Tensor) -> Tensor:
        """The times at these fractions of the steps, one fraction after another, converted to ``like``."""
        times = torch.cat([torch.lerp(self.grid[:-1], self.grid[1:], fraction) for fraction in stages])
        return times.to(like.dtype).to(like.device, non_blocking=True)


class Schedule(NamedTuple):
    """The times that a user asks for, and how many steps lead from the first to each."""

    times: np.ndarray
    reached: np.ndarray

    @property
    def steps(self) -> int:
        return int(self.reached[-1])

    @property
    def has_many_legs(self) -> bool:
        return self.steps > LEG_STEPS

    def legs(self) -> Iterator[Leg]:
        for first in range(0, self.steps, LEG_STEPS):
            last = min(first + LEG_STEPS, self.steps)
            grid = np.interp(np.arange(first, last + 1), self.reached, self.times)
            wanted = self.reached[slice(*np.searchsorted(self.reached, [first, last], "right"))] - first
            yield Leg(torch.from_numpy(grid), wanted.tolist())


def schedule_of(ts: Any, dt: Any) -> Schedule:
    """The fewest even steps of at most ``dt`` between each two of ``ts``, so that none is stepped over."""
    given, step = as_parameter("sdeint", "ts", ts), as_parameter("sdeint", "dt", dt)
    for name, value in (("ts", given), ("dt", step)):
        if isinstance(value, Tensor) and has_derivative(value):
            raise ValueError(f"sdeint: {name} cannot have a derivative. Detach it, or use Sde with times=.")
    if not isinstance(given, Tensor) or given.dim() != 1 or not len(given):
        raise ValueError(f"sdeint: ts must be a vector of at least one time, got {ts!r}.")
    if (isinstance(step, Tensor) and step.numel() != 1) or not 0 < float(step) < math.inf:
        raise ValueError(f"sdeint: dt must be a finite number above 0, got {dt!r}.")
    times = np.array(given.tolist(), dtype=np.float64)
    if not np.isfinite(times).all() or not ((np.diff(times) > 0).all() or (np.diff(times) < 0).all()):
        raise ValueError(f"sdeint: ts must be finite, and either rise or fall throughout; got {ts!r}.")
    # Times have often been through float32, whatever their dtype is now.
    rounding = 4 * torch.finfo(torch.float32).eps * np.abs(times).max() / float(step)
    counts = np.ceil(np.abs(np.diff(times)) / float(step) - min(rounding, _MOST_SLACK)).clip(min=1)
    if counts.sum() > _MOST_STEPS:
        raise ValueError(
            f"sdeint: dt={dt!r} makes {counts.sum():.3g} steps, and the limit is 2^30. Raise it."
        )
    return Schedule(times, np.concatenate([[0], counts.cumsum()]).astype(np.int64))
