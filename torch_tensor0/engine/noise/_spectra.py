"""Covariances of fractional noise and of the fractional surface. Arguments and results are float64."""

import math

import torch
from torch import Tensor

from torch_tensor0.engine.noise._circulant import amplitudes_of, transform_length

# The three powers cancel to a part in k^2, so from this lag on a series takes over.
_FIRST_SERIES_LAG = 8
_SERIES_TERMS = 9
# The radius beyond which the surface's stationary part has no covariance. 2 serves every exponent.
_SUPPORT = 2


def counting(start: int, stop: int, like: Tensor) -> Tensor:
    return torch.arange(start, max(start, stop), dtype=torch.float64, device=like.device)


def fgn_covariance(hurst: Tensor, lags: int) -> Tensor:
    """The covariance of fractional Gaussian noise at unit spacing and lags 0 to ``lags``, at least 8."""
    exponent = 2 * hurst.unsqueeze(-1)
    k = counting(2, _FIRST_SERIES_LAG, hurst)
    second_difference = (exponent * (1 / k).log1p()).expm1() + (exponent * (-1 / k).log1p()).expm1()
    near = [((exponent - 1) * math.log(2)).expm1(), (exponent * k.log()).exp() * second_difference / 2]

    order = counting(0, 2 * _SERIES_TERMS, hurst)
    factors = (exponent - order) / (order + 1)
    ratios = factors[..., 0::2] * factors[..., 1::2]  # Of one even binomial coefficient to the one before.
    k = counting(_FIRST_SERIES_LAG, lags + 1, hurst)
    inverse_square = 1 / (k * k)
    series = ratios[..., -1:] * inverse_square
    for term in range(_SERIES_TERMS - 2, -1, -1):
        series = (series + 1) * inverse_square * ratios[..., term : term + 1]
    return torch.cat([torch.ones_like(exponent), *near, (exponent * k.log()).exp() * series], -1)


def fgn_amplitudes(hurst: Tensor, step: Tensor, increments: int) -> Tensor:
    """The amplitudes of fractional Brownian increments that are ``step`` apart (Davies and Harte 1987)."""
    covariance = fgn_covariance(hurst, transform_length(2 * (increments - 1)) // 2)
    return amplitudes_of(covariance) * (hurst * step.log()).exp().unsqueeze(-1)


def surface_period(points: int) -> int:
    """A period at which no copy of a side of ``points`` points comes within the support of the original."""
    return math.ceil((points - 1) * (1 + _SUPPORT * math.sqrt(2)))


def surface_length(m: int, n: int) -> int:
    """The length of a surface's one transform. Rows follow each other on a helix, which takes one more."""
    return transform_length((surface_period(m) + 1) * surface_period(n))


def surface_constants(hurst: Tensor) -> tuple[Tensor, Tensor]:
    """The weights of the tail and of the square in the covariance of Stein's (2002) embedding."""
    tail = 2 * hurst * (2 - 2 * hurst) / 18
    return tail, hurst - 2 * tail


def surface_covariance(hurst: Tensor, m: int, n: int) -> Tensor:
    """The covariance of a surface's stationary part, on a square of diagonal 1.

    Point ``(i, j)`` is lag ``i * period + j``.
    """
    hurst = hurst.unsqueeze(-1)
    tail, square = surface_constants(hurst)
    length, period = surface_length(m, n), surface_period(n)

    def at_distance(rows: Tensor, columns: Tensor) -> Tensor:
        h = torch.hypot(rows / (m - 1), columns / (n - 1)) / math.sqrt(2)
        power = (2 * hurst * h.where(h > 0, 1).log()).exp() * (h > 0)
        near = 1 + tail - square - power + square * h * h
        return near.where(h <= 1, tail * ((_SUPPORT - h).clamp(min=0) ** 3 / h.clamp(min=1)))

    def at_lag(lag: Tensor) -> Tensor:
        rows, columns = lag.div(period, rounding_mode="floor"), lag % period
        return at_distance(rows, columns) + at_distance(rows + 1, columns - period)

    lags = counting(0, length // 2 + 1, hurst)
    return at_lag(lags) + at_lag(length - lags)
