"""The arithmetic of discount factors whose logarithm is linear between given times."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.tracing._domain import Condition, positive, throughout

# The forward rate jumps at a knot. A time that is meant to be on one, but was rounded down by up to this
# share of itself, still counts as on it.
ROUNDING = 5e-7
# It stands for an infinite time, as of a first passage that does not come, whose slopes would be NaN.
_NEVER = 1e18


def is_still_due(t: Tensor, maturity: Tensor) -> Tensor:
    """Whether a payment at ``maturity`` counts at time ``t``. It does at that date, and if either is NaN."""
    return ~(maturity < t * (1 - ROUNDING))


class Factor(NamedTuple):
    """``discounts`` at ``times``, in float64, to the power 1 or -1."""

    times: Tensor
    discounts: Tensor
    power: int

    def pieces(self, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        """For each interval: its start, the integral of the rate up to there, and the rate within it.

        If time 0 is among the times, the first interval is empty.
        """
        starts = torch.nn.functional.pad(self.times[:-1], (1, 0))
        integrals = torch.nn.functional.pad(-self.power * self.discounts.log() * (self.times > 0), (1, 0))
        lengths = (self.times - starts).where(self.times != 0, 1.0)
        rates = integrals.diff() / lengths.where(lengths > 0, torch.nan)
        return starts.to(dtype), integrals[..., :-1].to(dtype), rates.to(dtype)


@dataclass(frozen=True, eq=False)
class TermStructure:
    """A product of factors. The batch axes of their discounts broadcast against the times that it is given.

    Results have the dtype of those times. A time before 0 gives NaN.
    """

    factors: tuple[Factor, ...]

    def __call__(self, t: Tensor) -> Tensor:
        """The forward rate that holds from ``t`` on."""
        total = torch.zeros_like(t).where(t >= 0, torch.nan)
        for factor in self.factors:
            starts, _, rates = factor.pieces(t.dtype)
            total = total + _picked(rates, _interval(starts, t * (1 + ROUNDING)))
        return total

    def integral(self, t: Tensor) -> Tensor:
        """The integral of the forward rate from 0 to ``t``: minus the logarithm of the discount factor."""
        total = torch.zeros_like(t).where(t >= 0, torch.nan)
        t = t.clamp(max=_NEVER)
        for factor in self.factors:
            starts, integrals, rates = factor.pieces(t.dtype)
            place = _interval(starts, t)
            total = total + _picked(integrals, place) + _picked(rates, place) * (t - _picked(starts, place))
        return total

    def is_valid(self) -> Tensor:
        """Whether the times still rise and the discounts are above 0, for each member of the batch."""
        sums = [factor.pieces(torch.float64)[2].sum(-1) for factor in self.factors]
        return sum(sums[1:], sums[0]).isfinite()

    def mean_rates(self, grid: Tensor) -> Tensor:
        """The mean forward rate in each step of ``grid``, whose axes before the last are a batch."""
        return self.with_axes(1).integral(grid).diff() / grid.diff()

    def with_axes(self, count: int) -> "TermStructure":
        """This structure with ``count`` axes of length 1 after any batch axes."""
        widened = (..., *[None] * count, slice(None))
        return self.reshaped(lambda discounts: discounts[widened] if discounts.dim() > 1 else discounts)

    def reshaped(self, change: Callable[[Tensor], Tensor]) -> "TermStructure":
        """This structure with ``change`` of each factor's discounts."""
        factors = [Factor(each.times, change(each.discounts), each.power) for each in self.factors]
        return TermStructure(tuple(factors))


def _interval(starts: Tensor, t: Tensor) -> Tensor:
    """The number of the interval that holds each of ``t``. The last has no end."""
    return torch.searchsorted(starts[1:].clone(), t.contiguous(), right=True)


def _picked(table: Tensor, place: Tensor) -> Tensor:
    """The entries ``place`` of the last axis of ``table``. Unlike gather's, its gradient stays that small."""
    if table.dim() == 1:
        return table[place.unsqueeze(0)].squeeze(0)  # An index without axes would be read as a number.
    rows = torch.arange(0, table.numel(), table.shape[-1], device=table.device).view(table.shape[:-1])
    return table.flatten()[rows + place]


def part_names(count: int, prefix: str = "") -> list[tuple[str, str]]:
    """The names under which the times and the discounts of each of ``count`` factors are held."""
    endings = [f"_{number}" if number else "" for number in range(count)]
    return [(f"{prefix}times{ending}", f"{prefix}discounts{ending}") for ending in endings]


def structure_from(
    tensors: Mapping[str, Tensor], powers: Sequence[int], device: torch.device, prefix: str = ""
) -> TermStructure:
    """The structure whose factors are among ``tensors``, under their ``part_names``."""
    factors = []
    for names, power in zip(part_names(len(powers), prefix), powers, strict=True):
        times, discounts = [tensors[name].to(device, torch.float64) for name in names]
        factors.append(Factor(times, discounts, power))
    return TermStructure(tuple(factors))


def factor_conditions(times: str, discounts: str) -> tuple[Condition, ...]:
    """What the times and the discounts of a factor, held under these names, have to meet."""

    def rise(knots: Tensor) -> Tensor:
        return (knots[0] >= 0) & (knots.diff() > 0).all() & (knots[-1] > 0) & knots.isfinite().all()

    def start_at_one(knots: Tensor, values: Tensor) -> Tensor:
        return (knots[0] > 0) | ((values[..., 0] - 1).abs() <= 1e-5)

    return (
        Condition((times,), "must be at least 0 and rise, to a finite time above 0", rise, is_whole=True),
        *throughout(positive(discounts)),
        Condition((times, discounts), "must give time 0 a discount of 1", start_at_one, is_whole=True),
    )
