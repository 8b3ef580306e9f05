"""Implied total variance w(y, t), where y is the log strike of an option on a ``Forward``'s martingale."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.tracing._domain import Condition, positive, throughout
from torch_tensor0.modelling._parameters import as_parameter
from torch_tensor0.modelling.sources._forwards import Forward

QUOTE_PARTS = ("strikes", "times", "volatilities")
MOST_QUOTED = 256  # Strikes, and times.
# Arbitrage counts within so many standard deviations of the forward. A function is read a little further.
_QUOTED_REACH, _FUNCTION_REACH, _FUNCTION_READ = 5.0, 4.0, 6.0
# The step of a function's finite differences, in standard deviations.
_DIFFERENCE = 0.01


def quote_shapes(owner: str, strikes: Any, times: Any, volatilities: Any) -> list[tuple[int, ...]]:
    """The axes that are each argument's own. Those of the volatilities may follow a batch."""
    given = zip(QUOTE_PARTS, (strikes, times, volatilities), strict=True)
    across, along, table = (tuple(getattr(as_parameter(owner, *each), "shape", ())) for each in given)
    has_axes = len(along) == 1 and len(across) > 0 and across[:-1] in ((), along)
    if not has_axes or table[-2:] != (along[0], across[-1]):
        raise ValueError(
            f"{owner}: strikes, times and volatilities have shapes {across}, {along} and {table}. Give the "
            "volatilities a row for each time and a column for each strike, and the strikes as one row or as "
            "a row for each time."
        )
    if not 1 <= min(table[-2:]) <= max(table[-2:]) <= MOST_QUOTED:
        raise ValueError(
            f"{owner}: volatilities has {along[0]} times and {across[-1]} strikes. Give 1 to {MOST_QUOTED} "
            "of each."
        )
    return [across, along, table[-2:]]


def rises_from_zero(values: Tensor) -> Tensor:
    """Whether each row of ``values`` is positive, increasing and finite."""
    return (values.diff(prepend=torch.zeros_like(values[..., :1])) > 0).all(-1) & values[..., -1].isfinite()


def quote_conditions(strikes: str, times: str, volatilities: str) -> tuple[Condition, ...]:
    """The conditions on the quotes with these names."""
    requirement = "must be finite, above 0 and increasing"
    rising = [Condition((name,), requirement, rises_from_zero, is_whole=True) for name in (strikes, times)]
    return (*rising, *throughout(positive(volatilities), axes=2))


class Steps(NamedTuple):
    """A surface over steps of time, with a row for each step and a column for each log strike."""

    y: Tensor
    gain: Tensor  # What w gains over the step.
    # These are w and its derivatives in y, in the middle of the step.
    w: Tensor
    slope: Tensor
    curvature: Tensor
    is_trusted: Tensor  # Arbitrage here is the surface's own, and matters to prices.


class QuotedSmiles(NamedTuple):
    """A natural cubic spline in y for each expiry, and straight lines in time from w = 0 at time 0.

    A wing that rises goes on straight, and one that falls levels off at half its last variance. Both keep two
    continuous derivatives. After the last expiry the volatility at each y stays as it is.
    """

    knots: Tensor  # (..., expiries, strikes), as the variances are.
    variances: Tensor
    times: Tensor

    def at_expiries(self, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """w and its two derivatives, with a row for each expiry, at the log strikes on the last axis."""
        knots, variances = self.knots, self.variances
        if knots.shape[-1] == 1:
            knots, variances = torch.cat([knots, knots + 1], -1), torch.cat([variances, variances], -1)
        inside = y.unsqueeze(-2).clamp(knots[..., :1], knots[..., -1:])
        piece = (inside.unsqueeze(-1) >= knots[..., None, 1:-1]).sum(-1)
        offset = inside - _picked(knots, piece)
        a, b, c, d = _picked(_cubics(knots, variances), piece.unsqueeze(-2)).unbind(-2)
        cubic = d * offset
        w = a + offset * (b + offset * (c + cubic))
        slope, curvature = b + offset * (2 * c + 3 * cubic), 2 * c + 6 * cubic
        change = slope * (y.unsqueeze(-2) - inside)
        fall = change.clamp(max=0)
        bend = (2 * fall / w).tanh()
        outer_slope = slope * (1 - bend.square())
        return w + (change - fall) + w * bend / 2, outer_slope, curvature - 4 * slope * outer_slope * bend / w

    def weights(self, t: Tensor) -> Tensor:
        """The weight of each expiry in w, with a row for each of the times ``t``."""
        t, later = t.unsqueeze(-1), self.times.unsqueeze(-2)
        earlier = torch.nn.functional.pad(later[..., :-1], (1, 0))
        # Not a clamp, which at an expiry would add up the slopes of both sides.
        passed = torch.where(t > later, 1.0, (t > earlier) * (t - earlier) / (later - earlier))
        beyond = (t > later[..., -1:]) * (t / later[..., -1:] - 1)
        return passed - torch.cat([passed[..., 1:], -beyond], -1)

    def over(self, starts: Tensor, ends: Tensor, y: Tensor) -> Steps:
        """The surface over these steps, at the log strikes on the last axis of ``y``."""
        at_expiries = self.at_expiries(y)
        first, middle, last = self.weights(torch.cat([starts, (starts + ends) / 2, ends], -1)).chunk(3, -2)
        w, slope, curvature = (middle @ each for each in at_expiries)
        coming = (ends.unsqueeze(-1) > self.times[..., None, :-1]).sum(-1)
        low, high = (_picked(self.knots[..., end], coming).unsqueeze(-1) for end in (0, -1))
        y = y.unsqueeze(-2)
        is_far = (y.square() > _QUOTED_REACH**2 * w.detach()) & (w > 0)
        gain = (last - first) @ at_expiries[0]
        return Steps(y, gain, w, slope, curvature, (y >= low) & (y <= high) & ~is_far)


def quoted_smiles(forward: Forward, strikes: Tensor, times: Tensor, volatilities: Tensor) -> QuotedSmiles:
    """The smiles through Black quotes. The strikes have a row for each time, or one for all."""
    return QuotedSmiles(*forward.on_martingale(strikes, times, volatilities), times)


def _picked(table: Tensor, index: Tensor) -> Tensor:
    """``table[..., index]``, where the other axes broadcast."""
    shape = torch.broadcast_shapes(table.shape[:-1], index.shape[:-1])
    return table.expand(*shape, -1).gather(-1, index.expand(*shape, -1))


def _cubics(knots: Tensor, values: Tensor) -> Tensor:
    """The coefficients of a natural spline about each piece's left knot, as (..., 4 degrees, pieces)."""
    widths = knots.diff()
    slopes = values.diff() / widths
    halves = slopes.diff()
    if halves.shape[-1]:
        beside = widths[..., 1:-1].diag_embed(1)
        system = 2 * (widths[..., 1:] + widths[..., :-1]).diag_embed() + beside + beside.mT
        halves = (3 * torch.linalg.inv_ex(system).inverse * halves.unsqueeze(-2)).sum(-1)
    halves = torch.nn.functional.pad(halves, (1, 1))  # Half the second derivative at each knot.
    left, change = halves[..., :-1], halves.diff()
    coefficients = values[..., :-1], slopes - widths * (left + change / 3), left, change / (3 * widths)
    return torch.stack(torch.broadcast_tensors(*coefficients), -2)


class FunctionSmiles(NamedTuple):
    """The smiles of a Black volatility that is a function of strike and time, by finite differences."""

    forward: Forward
    volatility: Callable[[Tensor, Tensor], Tensor]

    def variance(self, y: Tensor, t: Tensor) -> Tensor:
        """w at ``y``, which has a row for each of the times ``t``. It is NaN for a volatility below 0."""
        strikes, times = torch.broadcast_tensors(self.forward.strikes(y, t), t.unsqueeze(-1))
        volatilities = self.volatility(strikes, times)
        w = self.forward.on_martingale(strikes, t, volatilities.where(volatilities > 0, 1.0))[1]
        return w.where(volatilities > 0, torch.nan)

    def over(self, starts: Tensor, ends: Tensor, y: Tensor) -> Steps:
        """The surface over these steps, at the log strikes on the last axis of ``y``."""
        deviation = self.variance(ends.new_zeros(1, 1), ends).sqrt()
        y = y.unsqueeze(-2).clamp(-_FUNCTION_READ * deviation, _FUNCTION_READ * deviation)
        before = self.variance(y, starts.where(starts > 0, ends)) * (starts > 0).unsqueeze(-1)
        step = _DIFFERENCE * deviation
        down, w, up = (self.variance(y + side * step, (starts + ends) / 2) for side in (-1, 0, 1))
        slope, curvature = (up - down) / (2 * step), (up - 2 * w + down) / step.square()
        is_far = y.abs() > _FUNCTION_REACH * deviation
        return Steps(y, self.variance(y, ends) - before, w, slope, curvature, ~is_far)
