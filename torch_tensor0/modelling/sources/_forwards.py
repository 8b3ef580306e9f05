"""The forward of an asset, split as Buehler (2010) does: price = scale * X + floor, for a martingale X."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

# A grid that was rounded to float32 still reaches the dates of the dividends that lie on it.
_DATE_TOLERANCE = 1e-6
_NEWTON_STEPS, _DIFFERENTIATED_STEPS = 8, 2
# The deviation of ln X that stands for a price which no volatility reaches.
MOST_DEVIATION = 20.0


class Forward(NamedTuple):
    """Times run along the last axis of each argument, and the other axes broadcast.

    The floor is the value of the cash dividends that are still to come. X starts at 1.
    """

    spot: Tensor  # With a last axis of 1.
    growth: Callable[[Tensor], Tensor]  # What 1 grows to by each time, at the rate less the yield.
    dividends: tuple[Tensor, Tensor] | None = None  # Their dates and amounts.

    def split(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """The scale and the floor at the times ``t``. A dividend has been paid on its date."""
        growth = self.growth(t)
        if self.dividends is None:
            return self.spot * growth, growth.new_zeros(1)
        dates, amounts = self.dividends
        present = amounts / self.growth(dates)
        is_to_come = dates.unsqueeze(-2) > t.unsqueeze(-1) * (1 + _DATE_TOLERANCE)
        floor = (present.unsqueeze(-2) * is_to_come).sum(-1)
        return (self.spot - present.sum(-1, keepdim=True)) * growth, floor * growth

    def strikes(self, y: Tensor, t: Tensor) -> Tensor:
        """The prices at which ln X is ``y``, which has a row for each time."""
        scale, floor = self.split(t)
        return scale.unsqueeze(-1) * y.exp() + floor.unsqueeze(-1)

    def on_martingale(self, strikes: Tensor, t: Tensor, volatilities: Tensor) -> tuple[Tensor, Tensor]:
        """The log strikes and total variances of the options on X that these Black quotes amount to."""
        scale, floor = (each.unsqueeze(-1) for each in self.split(t))
        if self.dividends is None:
            return (strikes / scale).log(), volatilities.square() * t.unsqueeze(-1)
        forward, deviation = scale + floor, volatilities * t.unsqueeze(-1).sqrt()
        y = ((strikes - floor) / scale).log()
        ratio = (forward * strikes / (scale * (strikes - floor))).sqrt()
        target = _log_price((strikes / forward).log().abs(), deviation)[0] + ratio.log()
        return y, _deviation_at(target, y.abs(), deviation * ratio).square()


def _log_price(distance: Tensor, deviation: Tensor) -> tuple[Tensor, Tensor]:
    """ln(price / sqrt(forward strike)) out of the money, and its slope in ln(deviation)."""
    upper = deviation / 2 - distance / deviation
    first, second = torch.special.log_ndtr(upper), torch.special.log_ndtr(upper - deviation)
    log_price = first + (-(distance + second - first).expm1()).log()
    slope = deviation * (-upper.square() / 2 - log_price).exp() / math.sqrt(2 * math.pi)
    return log_price - distance / 2, slope


def _deviation_at(target: Tensor, distance: Tensor, guess: Tensor) -> Tensor:
    """Invert ``_log_price`` by Newton's method. Its last steps alone give two exact derivatives."""

    def improved(deviation: Tensor, target: Tensor, distance: Tensor) -> Tensor:
        value, slope = _log_price(distance, deviation)
        return (deviation * ((target - value) / slope).clamp(-1, 1).exp()).clamp(max=MOST_DEVIATION)

    deviation = guess.detach().clamp(max=MOST_DEVIATION)
    for _ in range(_NEWTON_STEPS - _DIFFERENTIATED_STEPS):
        deviation = improved(deviation, target.detach(), distance.detach())
    for _ in range(_DIFFERENTIATED_STEPS):
        deviation = improved(deviation, target, distance)
    return deviation
