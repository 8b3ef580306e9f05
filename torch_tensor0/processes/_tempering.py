"""Jumps with the Levy density q(r) r^(-1 - alpha): draws of the large ones, and moments of the small."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_tensor0.engine._expr import Expr
from torch_tensor0.engine._family import Family, discrete
from torch_tensor0.processes._curves import gauss_legendre

_NODES = 64
# q is exp(-rate r), or exp(-(rate r)^2 / 2) if it is rapid. Past these multiples of 1 / rate it is below
# 1e-17.
_REACH, _RAPID_REACH = 40.0, 9.0


def _tempering(r: Tensor, rate: Tensor, is_rapid: bool) -> Tensor:
    return (-((rate * r) ** 2) / 2 if is_rapid else -rate * r).exp()


def _tail_moment(order: int, alpha: Tensor, rate: Tensor, cut: Tensor, is_rapid: bool = False) -> Tensor:
    """The integral of r^order times the density above ``cut``. In ln r nothing is singular."""
    nodes, weights = gauss_legendre(_NODES, alpha)
    width = ((_RAPID_REACH if is_rapid else _REACH) / (rate * cut)).log().clamp(min=0).unsqueeze(-1)
    r = cut.unsqueeze(-1) * (width * nodes).exp()
    return (
        width * weights * r ** (order - alpha.unsqueeze(-1)) * _tempering(r, rate.unsqueeze(-1), is_rapid)
    ).sum(-1)


def _variance(alpha: Tensor, rate: Tensor, is_rapid: bool) -> Tensor:
    log_factor = (1 - alpha / 2).lgamma() - alpha / 2 * math.log(2) if is_rapid else (2 - alpha).lgamma()
    return log_factor.exp() * rate ** (alpha - 2)


def standard_scale(alpha: Tensor, rates: Sequence[Tensor], is_rapid: bool) -> Tensor:
    """The scale of both sides that gives a variance of 1 in unit time."""
    return 1 / (_variance(alpha, rates[0], is_rapid) + _variance(alpha, rates[1], is_rapid))


def series_side(c: Tensor, alpha: Tensor, rate: Tensor, j: Tensor, t: Tensor, is_rapid: bool) -> list[Tensor]:
    """The log of the cut; then, in unit time, the mean of the kept terms and the variance of the rest."""
    log_cut = (2 * c * t / (alpha * j)).log() / alpha
    cut, (nodes, weights) = log_cut.exp(), gauss_legendre(_NODES, alpha)
    near = cut.minimum((_RAPID_REACH if is_rapid else _REACH) / rate).unsqueeze(-1)
    r, kept = near * nodes, []
    tempering, mass = _tempering(r, rate.unsqueeze(-1), is_rapid), _tail_moment(0, alpha, rate, cut, is_rapid)
    for k in (1, 2):
        below = (near * weights * r ** (k - 1) * tempering).sum(-1)
        above = _tail_moment(k, alpha, rate, cut, is_rapid)
        kept.append(c * (above + (k * below / cut**alpha - alpha * cut**k * mass) / (k + alpha)))
    return [log_cut, kept[0], (c * _variance(alpha, rate, is_rapid) - kept[1]).clamp(min=0)]


def _side_and_exponential(family: Family) -> tuple[Expr, Expr]:
    """A fair coin and a unit exponential, from one draw."""
    u = family.uniform()
    return u < 0.5, -(2 * u.min(1 - u)).ln()


def series_term(
    family: Family, alpha: Expr, log_cuts: Sequence[Expr], rates: Sequence[Expr], is_rapid: bool
) -> Expr:
    """One term of Rosinski's (2007) series, on either side. It is continuous in every parameter."""
    (is_up, arrival), reach = _side_and_exponential(family), family.exponential()
    log_reach = 0.5 * (2 * reach).ln() if is_rapid else reach.ln()
    stable_size = is_up.where(*log_cuts) + arrival * (1 / alpha)
    tempered_size = (
        log_reach - is_up.where(*(rate.ln() for rate in rates)) - family.exponential() * (1 / alpha)
    )
    return is_up.where(1.0, -1.0) * stable_size.min(tempered_size).exp()


def small_jump_moment(order: int, alpha: Tensor, rate: Tensor, cut: Tensor) -> Tensor:
    """The integral of r^order times the classical density below ``cut``. It has no derivatives."""
    power, rate, cut = order - alpha.detach(), rate.detach(), cut.detach()
    return power.lgamma().exp() * torch.special.gammainc(power, rate * cut) / rate**power


def large_jump_mean(alpha: Tensor, rate: Tensor, cut: Tensor) -> Tensor:
    return _tail_moment(1, alpha, rate, cut)


def thinned_jump(family: Family, alpha: Expr, rate: Expr, cut: Expr) -> Expr:
    """A stable jump above ``cut``, or 0 if the tempering removes it."""
    size = cut * (family.exponential() * (1 / alpha)).exp()
    return (discrete(rate * size) < family.exponential()).where(size, 0.0)
