"""Jumps with the Levy density q(r) r^(-1 - alpha): draws of the large ones, and moments of the small.

Sizes are handled as logarithms, since a power of 1 / alpha leaves the range of float64 when alpha is small.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.tracing._family import Family, discrete
from torch_tensor0.engine.tracing._functions import polynomial
from torch_tensor0.modelling.sources._curves import gauss_legendre

_NODES = 128
# q is exp(-rate r), or exp(-(rate r)^2 / 2) if it is rapid. Past these multiples of 1 / rate it is below
# 1e-17, and below e to the last power it is 1.
REACH, _RAPID_REACH, _LOG_FLAT = 40.0, 9.0, -36.0
_SMALL_ALPHA = 0.2
# Stands for the logarithm of 0, without making derivatives NaN.
_LOG_ZERO = -1e30
# log1p(d) / d, to 2e-16 for |d| below the radius.
_LOG_SERIES, _LOG_SERIES_RADIUS = (1, -1 / 2, 1 / 3, -1 / 4, 1 / 5), 1e-3


def _log_reach(is_rapid: bool) -> float:
    return math.log(_RAPID_REACH if is_rapid else REACH)


def _integral(power: Tensor, low: Tensor, high: Tensor, is_rapid: bool) -> Tensor:
    """The integral of r^(power - 1) q(r) at a rate of 1, from e^low to e^high. It is smooth in ln r."""
    nodes, weights = gauss_legendre(_NODES, power)
    start, stop = (end.clamp(_LOG_FLAT, _log_reach(is_rapid)).unsqueeze(-1) for end in (low, high))
    log_r = start + (stop - start) * nodes
    log_tempering = -(2 * log_r).exp() / 2 if is_rapid else -log_r.exp()
    curved = ((stop - start) * weights * (power.unsqueeze(-1) * log_r + log_tempering).exp()).sum(-1)

    top = high.clamp(max=_LOG_FLAT)
    width = top - low.clamp(max=_LOG_FLAT)
    is_slight = (power * width).abs() < 1e-8
    divisor = power.where(~is_slight, 1.0)
    steep = -(-divisor * width).expm1() / divisor
    flat = (width * (1 - power * width / 2)).where(is_slight, steep)
    return curved + (power * top).exp() * flat


def _above(power: Tensor, log_cut: Tensor, is_rapid: bool) -> Tensor:
    return _integral(power, log_cut, log_cut.new_full((), _log_reach(is_rapid)), is_rapid)


def _below(power: Tensor, log_cut: Tensor, is_rapid: bool) -> Tensor:
    return _integral(power, log_cut.new_full((), _LOG_ZERO), log_cut, is_rapid)


def _variance(alpha: Tensor, rate: Tensor, is_rapid: bool) -> Tensor:
    log_factor = (1 - alpha / 2).lgamma() - alpha / 2 * math.log(2) if is_rapid else (2 - alpha).lgamma()
    return log_factor.exp() * rate ** (alpha - 2)


def standard_scale(alpha: Tensor, rates: Sequence[Tensor], is_rapid: bool) -> Tensor:
    """The scale of both sides that gives a variance of 1 in unit time."""
    return 1 / (_variance(alpha, rates[0], is_rapid) + _variance(alpha, rates[1], is_rapid))


def needs_bounded_series(alpha: Tensor, draws: Tensor) -> Tensor:
    """Whether the largest ``draws`` jumps of the density r^(-1 - alpha) fail to reach well below 1.

    For a small alpha nearly all of them are absurdly large, and are tempered away. Real jumps would then be
    left to the normal that stands in for the small ones.
    """
    return (alpha < _SMALL_ALPHA) & (alpha * draws < 2)


def series_moments(alpha: Tensor, log_cut: Tensor, is_rapid: bool) -> tuple[Tensor, Tensor]:
    """The mean of :func:`series_term`'s terms and the variance of the rest, at a scale and a rate of 1."""
    cut = log_cut.clamp(max=_log_reach(is_rapid)).exp()
    tail_mass = _above(-alpha, log_cut, is_rapid)

    def excess(order: int) -> Tensor:
        """The moment of this ``order`` of the terms, less that of the jumps above the cut."""
        below = _below(alpha.new_full((), order), log_cut, is_rapid) * (-alpha * log_cut).exp()
        return (order * below - alpha * cut**order * tail_mass) / (order + alpha)

    mean = _above(1 - alpha, log_cut, is_rapid) + excess(1)
    return mean, (_below(2 - alpha, log_cut, is_rapid) - excess(2)).clamp(min=0)


def bounded_series_moments(alpha: Tensor, draws: Tensor, is_rapid: bool) -> tuple[Tensor, Tensor]:
    """The mean of :func:`bounded_term`'s terms and the variance of the rest, at a scale and a rate of 1."""
    nodes, weights = gauss_legendre(_NODES, alpha)
    width = _log_reach(is_rapid) - _LOG_FLAT
    log_bound = _LOG_FLAT + width * nodes
    log_exponential = 2 * log_bound - math.log(2) if is_rapid else log_bound
    chances = (1 + is_rapid) * width * weights * (log_exponential - log_exponential.exp()).exp()
    alpha, draws = alpha.clamp(max=_SMALL_ALPHA).unsqueeze(-1), draws.unsqueeze(-1)
    log_least = log_bound - (alpha * draws * (alpha * log_bound).exp()).log1p() / alpha
    means = (((1 - alpha) * log_bound).exp() - ((1 - alpha) * log_least).exp()) / (1 - alpha)
    variances = ((2 - alpha) * log_least).exp() / (2 - alpha)
    return (chances * means).sum(-1), (chances * variances).sum(-1)


def _side_and_uniform(family: Family) -> tuple[Expr, Expr]:
    """A fair coin and a uniform, from one draw."""
    u = family.uniform()
    return u < 0.5, 2 * u.min(1 - u)


def _log_bound(family: Family, is_rapid: bool) -> Expr:
    """The logarithm of a draw whose survival function is q at a rate of 1."""
    return 0.5 * (2 * family.exponential()).ln() if is_rapid else family.exponential().ln()


def series_term(
    family: Family, alpha: Expr, log_cuts: Sequence[Expr], rates: Sequence[Expr], is_rapid: bool
) -> Expr:
    """One term of Rosinski's (2007) series, on either side. It is continuous in every parameter."""
    is_up, share = _side_and_uniform(family)
    log_bound = _log_bound(family, is_rapid)
    stable_size = is_up.where(*log_cuts) + share.ln() * (-1 / alpha)
    log_rate = is_up.where(*(rate.ln() for rate in rates))
    tempered_size = log_bound - log_rate - family.exponential() * (1 / alpha)
    return is_up.where(1.0, -1.0) * stable_size.min(tempered_size).exp()


def bounded_term(
    family: Family, alpha: Expr, draws: Sequence[Expr], rates: Sequence[Expr], is_rapid: bool
) -> Expr:
    """One term of a series that wastes no draws at a small alpha, on either side.

    It draws the bound that tempers the jump, and then one of the largest ``draws`` stable jumps below it.
    """
    is_up, share = _side_and_uniform(family)
    log_bound = _log_bound(family, is_rapid)
    rank = share * is_up.where(*draws) * (alpha * log_bound).exp()
    return is_up.where(1 / rates[0], -1 / rates[1]) * (log_bound + log_jump_below_one(alpha, rank)).exp()


def log_jump_below_one(alpha: Expr, rank: Expr) -> Expr:
    """ln x, where the density r^(-1 - alpha) has the mass ``rank`` between x and 1."""
    mass = alpha * rank
    # The series keeps the derivative in alpha from cancelling.
    is_small = mass < _LOG_SERIES_RADIUS
    return -is_small.where(rank * polynomial(_LOG_SERIES, mass), mass.log1p() * (1 / alpha))


def small_jump_moment(order: int, alpha: Tensor, rate: Tensor, cut: Tensor) -> Tensor:
    """The integral of r^order times the classical density below ``cut``. It has no derivatives."""
    power, rate, cut = order - alpha.detach(), rate.detach(), cut.detach()
    return power.lgamma().exp() * torch.special.gammainc(power, rate * cut) / rate**power


def large_jump_mean(alpha: Tensor, rate: Tensor, log_cut: Tensor) -> Tensor:
    """The integral of r times the classical density above the cut."""
    return rate ** (alpha - 1) * _above(1 - alpha, log_cut + rate.log(), False)


def thinned(family: Family, rate: Expr, log_size: Expr) -> Expr:
    """A stable jump of size ``exp(log_size)``, or 0 if the tempering removes it."""
    size = log_size.exp()
    return (discrete(rate * size) < family.exponential()).where(size, 0.0)
