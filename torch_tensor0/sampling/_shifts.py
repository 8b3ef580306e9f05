"""How far to move the inputs of a program for a difference of means, and to which side.

All is tensor arithmetic on a few pilot paths, so it also runs in a graph.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.sampling._points import Selection
from torch_tensor0.sampling._sampler import Sampler

# A large batch has fewer pilot paths, so that they hold about this many values at each point.
_PILOT_PATHS, _FEWEST_PILOT_PATHS, _PILOT_VALUES = 1024, 64, 1 << 20
# The share of a step is the first over the fifth root of the number of paths, and at most the second.
_SHARE, _LARGEST_SHARE = 0.5, 0.05
# A value is tried as if it were at least the first of these, and may be moved as if it were the second.
_LEAST_TRIED, _LARGEST_ASSUMED = 0.01, 0.25
# A step grows if it moves the paths by less than this part of the share. Else its difference is mostly noise.
_LEAST_MOVEMENT = 1 / 30
# A step shrinks by no more than this, after which float32 could hardly tell its ends apart.
_LEAST_FACTOR = 1e-3
# A result whose spread is below this part of its mean is not random, but for rounding.
_LEAST_SPREAD = 1e-5
# The first step has changed its law on a side that moves its paths so many times as far as the other does.
_BREAK_RATIO = 1.5


class Direction(NamedTuple):
    """One number that the inputs of a program follow, or one such for each member of the batch."""

    coordinate: Tensor  # Of shape () or (members,). It carries the derivatives.
    slopes: Tables  # The derivative in it of each input that it moves.


class Stencil(NamedTuple):
    """The two shifts of a coordinate that give a slope at 0: one to each side, or two to one side."""

    near: Tensor
    far: Tensor

    def weights(self) -> tuple[Tensor, Tensor]:
        """What multiplies the change of a mean at each shift. The slope is then exact for a parabola."""
        near, far = self
        return far / (near * (far - near)), near / (far * (near - far))


def shifted(sampler: Sampler, direction: Direction, shift: Tensor) -> Sampler:
    """``sampler``, with the coordinate of ``direction`` moved by ``shift``."""
    inputs = dict(sampler.inputs)
    for name, slope in direction.slopes.items():
        value = inputs[name]
        own = shift.unsqueeze(-1) if shift.dim() and value.dim() > 1 else shift
        inputs[name] = value + (own * slope).to(value.dtype)
    return sampler.with_inputs(inputs)


class _Trial(NamedTuple):
    """What a shift does to the pilot paths, for each member of the batch."""

    is_valid: Tensor  # The inputs are still in their domain.
    movement: Tensor  # The largest change of a mean or a spread, over that spread.
    first_change: Tensor  # How far single paths move in the first step, over their spread.


class Pilot:
    """Chooses stencils for the mean over ``m`` paths of ``whole`` at the points ``columns``.

    A step is a share of its coordinate, and moves the paths by no more than that share of their spread. The
    share falls as the fifth root of ``m``. The bias, its square, then falls as fast as the standard error.
    Derivatives of a higher ``order`` add up as many shifts, so the pilot tries their sum.
    """

    def __init__(self, sampler: Sampler, whole: Draw, columns: Selection, m: int, order: int) -> None:
        self._sampler, self._order = sampler, order
        room = max(_PILOT_VALUES // (sampler.batch.numel() * sampler.compiled.rows), _FEWEST_PILOT_PATHS)
        self._draw = whole._replace(m=min(whole.m, _PILOT_PATHS, room), is_scored=False)
        self._share = order * min(_SHARE * m**-0.2, _LARGEST_SHARE)
        first = 1 if sampler.start is None else min(sampler.start.state.point + 1, sampler.definition.n - 1)
        later = [point for point in columns if point >= first] if isinstance(columns, list) else []
        later = later or [first, sampler.definition.n - 1]
        self._points = [first, min(later), max(later)]
        self._paths = self._paths_of(sampler)
        self._mean, self._spread = _mean_and_spread(self._paths)

    def stencil(self, direction: Direction) -> Stencil:
        value = direction.coordinate.detach().to(self._paths.device, torch.float64)
        size = value.abs()
        tried = self._share * size.clamp(min=_LEAST_TRIED)
        up, down = self._trial(direction, tried), self._trial(direction, -tried)

        def at_worst(by_member: Tensor) -> Tensor:
            return by_member if value.dim() else by_member.amax()

        movement = at_worst(torch.maximum(up.movement, down.movement))
        wanted = movement.clamp(_LEAST_MOVEMENT * self._share, self._share)
        factor = (wanted / movement).clamp(min=_LEAST_FACTOR)
        step = torch.minimum(factor * tried, self._share * size.clamp(min=_LARGEST_ASSUMED))

        # A side outside the domain is worse than one across 0, and that is worse than one with a break.
        def penalty(own: _Trial, other: _Trial, sign: int) -> Tensor:
            is_outside = other.is_valid & ~own.is_valid
            has_break = own.is_valid & other.is_valid & (own.first_change > _BREAK_RATIO * other.first_change)
            nears_zero = (2 * step > size) & ((value >= 0) if sign < 0 else (value < 0))
            return 4 * at_worst(is_outside.to(step)) + 2 * nears_zero + at_worst(has_break.to(step))

        side = (penalty(down, up, -1) - penalty(up, down, 1)).sign()
        near, far = torch.where(side == 0, -1, side), torch.where(side == 0, 1, 2 * side)
        return Stencil(near * step / self._order, far * step / self._order)

    def _trial(self, direction: Direction, shift: Tensor) -> _Trial:
        paths = self._paths_of(shifted(self._sampler, direction, shift))
        mean, spread = _mean_and_spread(paths)
        is_random = self._spread > _LEAST_SPREAD * self._mean.abs()

        def in_spreads(change: Tensor) -> Tensor:
            return torch.where(is_random, change / self._spread, 0).nan_to_num(0.0, 0.0)

        movement = in_spreads(torch.maximum((mean - self._mean).abs(), (spread - self._spread).abs()))
        first_change = in_spreads((paths - self._paths).abs().mean(1))[..., 0]
        is_valid = ~paths.isnan().flatten(1).all(1)
        return _Trial(is_valid, movement[..., 1:].flatten(1).amax(1), first_change.sum(1))

    def _paths_of(self, sampler: Sampler) -> Tensor:
        """All the results at the three points, of shape (members, paths, rows, 3)."""
        with torch.no_grad():
            outputs = sampler.run(self._draw, self._points)
        leading = (sampler.batch.numel(), self._draw.m)
        return torch.cat([output.detach().reshape(*leading, -1, 3) for output in outputs], 2).double()


def _mean_and_spread(paths: Tensor) -> tuple[Tensor, Tensor]:
    """The spread is the mean distance from the mean, which a heavy tail disturbs little."""
    mean = paths.mean(1)
    return mean, (paths - mean.unsqueeze(1)).abs().mean(1)
