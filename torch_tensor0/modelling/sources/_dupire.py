"""Dupire's formula in total variance (Gatheral 2006), the nodes of its table, and the arbitrage it meets."""

import math
from typing import TypeVar

import torch
from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.modelling.sources._forwards import MOST_DEVIATION, Forward
from torch_tensor0.modelling.sources._smiles import QuotedSmiles, Steps

# The nodes are even in y / (|y| + width), up to _REACH. That is dense near the forward whatever the
# volatility, and a kernel finds its place with one division.
NODES = 128
_REACH = 0.95
_WIDTH = 0.25  # Over the root of the horizon.
_CHECKED_NODES = 1024
_MOST_RATIO = 10  # Of the forward to its nearest strike, or the reverse. More is a mistake of units.
# Where a wing that was not quoted has arbitrage, these keep the local volatility positive and finite.
_LEAST_DENSITY, _LEAST_VARIANCE = 0.01, 1e-8
# Quotes in float32 may be meant to have equal total variances.
_ROUNDING = 1e-6

Number = TypeVar("Number", Expr, Tensor)


def node_width(horizon: Tensor) -> Tensor:
    return _WIDTH * horizon.sqrt()


def nodes(width: Tensor, count: int = NODES) -> Tensor:
    """The log strikes of a table, in place of the last axis of ``width``."""
    even = torch.linspace(-_REACH, _REACH, count, dtype=width.dtype, device=width.device)
    return width * (even / (1 - even.abs()))


def place_among_nodes(y: Number, width: Number) -> Number:
    """The inverse of ``nodes``: a number from 0 to ``NODES - 1``."""
    last = NODES - 1
    return (y / (abs(y) + width) * (last / (2 * _REACH)) + last / 2).clamp(0, last)


def density_ratio(steps: Steps) -> Tensor:
    """The implied density over the lognormal one of the same variance, and Dupire's denominator."""
    relative = steps.slope / steps.w
    skewed = (1 - steps.y / 2 * relative).square()
    return skewed - steps.slope * (relative / 4 + steps.slope / 16) + steps.curvature / 2


def _has_calendar_arbitrage(steps: Steps) -> Tensor:
    return steps.is_trusted & ~(steps.gain >= -_ROUNDING * steps.w.detach().abs())


def _has_butterfly_arbitrage(steps: Steps, density: Tensor) -> Tensor:
    return steps.is_trusted & ~((density > 0) & (steps.w > 0))


def local_volatilities(steps: Steps, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """The local volatility in steps of these ``lengths``, and whether the surface is free of arbitrage."""
    density = density_ratio(steps)
    variance = steps.gain / (lengths.unsqueeze(-1) * density.clamp(min=_LEAST_DENSITY))
    has_arbitrage = _has_calendar_arbitrage(steps) | _has_butterfly_arbitrage(steps, density)
    return variance.nan_to_num(0.0, 0.0).clamp(min=_LEAST_VARIANCE).sqrt(), ~has_arbitrage.flatten(-2).any(-1)


def refuse_arbitrage(subject: str, forward: Forward, steps: Steps, starts: Tensor, ends: Tensor) -> None:
    """Raise at the earliest of the ``steps`` that has arbitrage, and name its worst strike."""
    density, middles = density_ratio(steps), (starts + ends) / 2
    is_missing = steps.is_trusted & (steps.gain + steps.w).isnan()
    if found := _worst(is_missing, steps.y.abs(), forward.strikes(steps.y, ends), ends):
        raise ValueError(
            f"{subject} is not a positive number near strike {found[0]:.4g} and time {found[1]:.4g}."
        )
    is_falling = _has_calendar_arbitrage(steps)
    if found := _worst(is_falling, steps.gain, forward.strikes(steps.y, ends), starts, ends):
        raise ValueError(
            f"{subject} has calendar arbitrage at strike {found[0]:.4g} and time {found[2]:.4g}: at that "
            f"moneyness the total variance is less than at time {found[1]:.4g}. Check the quotes there, and "
            "the rate and the dividends."
        )
    is_concave = _has_butterfly_arbitrage(steps, density)
    if found := _worst(is_concave, density, forward.strikes(steps.y, middles), middles):
        raise ValueError(
            f"{subject} has butterfly arbitrage at strike {found[0]:.4g} and time {found[1]:.4g}: the "
            "implied density is negative there. Check the quotes nearby, or smooth them if they are noisy."
        )


def refuse_quoted_arbitrage(subject: str, forward: Forward, smiles: QuotedSmiles, strikes: Tensor) -> None:
    """Check every expiry and then the spans between them, more finely than a table would."""
    times = smiles.times
    if (smiles.knots.abs().amin((-1, -2)) > math.log(_MOST_RATIO)).any():
        raise ValueError(
            f"{subject} has strikes from {strikes.min():.4g} to {strikes.max():.4g}, of which none is within "
            f"a factor of {_MOST_RATIO} of the forward. Give the strikes in the units of the price."
        )
    is_unreached = ~(smiles.variances < MOST_DEVIATION**2)
    if found := _worst(is_unreached, strikes, strikes, times):
        raise ValueError(
            f"{subject} has arbitrage at strike {found[0]:.4g} and time {found[1]:.4g}: that put is worth at "
            "least its strike less the cash dividends to come, below which the price cannot fall. Drop that "
            "strike, or give distant dividends as a yield."
        )
    y = nodes(node_width(times[..., -1:]), _CHECKED_NODES)
    for starts in (times, torch.nn.functional.pad(times[..., :-1], (1, 0))):
        refuse_arbitrage(subject, forward, smiles.over(starts, times, y), starts, times)


def _worst(is_wrong: Tensor, score: Tensor, strikes: Tensor, *times: Tensor) -> list[float] | None:
    """The strike and the ``times`` of the lowest ``score`` in the first row that ``is_wrong`` anywhere."""
    if not is_wrong.any():
        return None
    parts = torch.broadcast_tensors(is_wrong, score, strikes, *[each.unsqueeze(-1) for each in times])
    is_wrong, score, *wanted = (each.flatten(0, -2) for each in parts)
    row = is_wrong.any(-1).nonzero()[0, 0]
    column = score[row].nan_to_num().where(is_wrong[row], torch.inf).argmin()
    return [each[row, column].item() for each in wanted]
