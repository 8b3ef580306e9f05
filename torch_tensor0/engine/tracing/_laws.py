"""Draws that are built from the engine's own."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch

from torch_tensor0.engine.ir._expr import Expr, Operand, lift, node
from torch_tensor0.engine.tracing._family import Family, unscored_poisson
from torch_tensor0.engine.tracing._functions import polynomial

# Mills' ratio is fitted in z = b / (b + _MILLS_SCALE), where a polynomial of this degree is good to 1e-10.
_MILLS_SCALE, _MILLS_DEGREE = 4.0, 16
# With this many terms and its asymptotic tail, the continued fraction of `poisson_gamma` is good to 1e-5.
_FRACTION_TERMS = 8


def needs_finer_uniforms(n: int, dtype: torch.dtype) -> bool:
    """Whether a process with stable or gamma increments has to draw them in float64 on ``n`` points.

    Its large jumps come from the few uniforms within about 1 / n of 1, where float32 has steps of 6e-8.
    """
    return dtype == torch.float32 and n - 1 > 2**14


def _mills_remainder(b: float) -> float:
    """1 - b R(b), where R is the upper tail of the normal law over its density."""
    if b < 3:
        return 1 - b * math.sqrt(math.pi / 2) * math.exp(b * b / 2) * math.erfc(b / math.sqrt(2))
    fraction = 0.0
    for term in range(200, 0, -1):
        fraction = term / (b + fraction)
    return fraction / (b + fraction)


def _fitted(function: Callable[[float, float], float]) -> list[float]:
    """The coefficients, lowest first, of ``function(b, z)`` as a polynomial in 2 z - 1."""

    def values(points: Any) -> Any:
        return np.array([function(_MILLS_SCALE * z / (1 - z), z) for z in (points + 1) / 2])

    chebyshev = np.polynomial.chebyshev
    return chebyshev.cheb2poly(chebyshev.chebinterpolate(values, _MILLS_DEGREE)).tolist()


@cache
def _mills_polynomial() -> list[float]:
    """The fit of (b / z)^2 (1 - b R(b))."""
    return _fitted(lambda b, z: (b / z) ** 2 * _mills_remainder(b))


@cache
def _tail_polynomial() -> list[float]:
    """The fit of (b / z) R(b)."""
    return _fitted(lambda b, z: (1 - _mills_remainder(b)) / z)


def inverse_gaussian(family: Family, spread: Expr) -> tuple[Expr, Expr]:
    """Y with mean 1 and standard deviation ``spread``, and (Y - 1) / spread, which has a limit at 0.

    The draw is that of Michael, Schucany and Haas (1976). It picks one of two roots with a probability that
    moves with ``spread``, so the derivative of the root taken is biased. These derivatives hold the quantile
    fixed instead.
    """
    z = abs(family.normal())
    half = 0.5 * spread * z
    reach = z * (half + (1 + half * half).sqrt())
    large = 1 + spread * reach
    is_large, small = family.uniform() * (1 + large) < 1, 1 / large
    y, surprise = is_large.where(large, small), is_large.where(reach, -reach * small)

    # With b = (1 + y) / (spread sqrt(y)), `curvature` is 4 (y / (1 + y))^3 b^2 (1 - b R(b)).
    inverse = 1 / (1 + y)
    share, place = y * inverse, 1 / (1 + _MILLS_SCALE * spread * y.sqrt() * inverse)
    curvature = 4 * share * share * share * place * place * polynomial(_mills_polynomial(), 2 * place - 1)
    return (
        node("steer", node("detach", y), spread, 2 * share * surprise - spread * curvature),
        node("steer", node("detach", surprise), spread, surprise * inverse * surprise - curvature),
    )


def poisson_gamma(family: Family, shape: Expr, mean: Expr) -> Expr:
    """G = Gamma(shape + N) with N ~ Poisson(mean), with unbiased first derivatives in both.

    For k = shape + N, E f(Gamma(k + 1)) - E f(Gamma(k)) = E[f'(G) G / k]. So G / k can stand in for
    dG/dmean, although G itself jumps as the mean moves. Its mean given G serves as well with half the
    variance, and holds at shape 0 too. That is a ratio of Bessel functions, taken as a continued fraction.
    """
    total = shape + unscored_poisson(family, node("detach", mean))
    value = (total == 0).where(0.0, family.gamma(total))  # A gamma draw has no slope at shape 0.
    product, order = mean * value, shape + (_FRACTION_TERMS - 0.5)
    square = 4 * product + order * (order + 1)
    inverse_tail = 2 * square / (square * (order + square.sqrt()) + order * (order + 1) / 2)
    # In units of the tail, the fraction's two sides stay near 1, and its terms need no division.
    scaled, above, below = product * inverse_tail * inverse_tail, lift(1.0), lift(1.0)
    for term in reversed(range(_FRACTION_TERMS)):
        above, below = (shape + term) * inverse_tail * above + scaled * below, above
    return node("steer", value, mean, (value == 0).where(0.0, value * inverse_tail * below / above))


def exponential_of_normal(z: Expr) -> Expr:
    """The standard exponential variate with the same quantile as the standard normal ``z``."""
    inverse = 1 / (abs(z) + _MILLS_SCALE)
    ratio = inverse * polynomial(_tail_polynomial(), 1 - 2 * _MILLS_SCALE * inverse)
    log_tail = ratio.ln() - (0.5 * z * z + 0.5 * math.log(2 * math.pi))
    return -(z < 0).where((-log_tail.exp()).log1p(), log_tail)


def stable(family: Family, alpha: Expr, beta: Operand) -> Expr:
    """S(alpha, beta) (Chambers, Mallows and Stuck 1976), but not a skewed one at alpha = 1.

    It takes two sites. Angles are measured from the nearer end of their range. Near an end, where the tails
    come from, a cosine in float32 would have no digits left.
    """
    u = family.uniform()
    is_upper, edge = u > 0.5, math.pi * u.min(1 - u)
    shortfall = math.pi * (1 - alpha / 2)
    skew = beta * shortfall.sin() / shortfall.cos()
    upper, lower = ((shortfall + turn).clamp(0, math.pi) for turn in (skew.atan(), -skew.atan()))
    # For the same reason an offset near pi gives up half a turn, and the sines their sign.
    offset = is_upper.where(*((angle > 2).where(angle - math.pi, angle) for angle in (upper, lower)))
    sign = is_upper.where((upper > 2).where(-1.0, 1.0), (lower > 2).where(1.0, -1.0))
    logarithm = (abs((offset + (alpha - 1) * edge).sin()) / family.exponential()).ln()
    exponent = (0.5 * (skew * skew).log1p() + (1 - alpha) * logarithm - edge.sin().ln()) * (1 / alpha)
    return sign * (offset + alpha * edge).sin() * exponent.exp()


def skewed_cauchy(family: Family, beta: Expr) -> Expr:
    """A draw of the stable law S(1, beta) (Chambers, Mallows and Stuck 1976). It takes two sites."""
    u = family.uniform()
    side, edge = (u > 0.5).where(1.0, -1.0), math.pi * u.min(1 - u)
    lever = (1 + side * beta) - side * beta * edge * (2 / math.pi)
    logarithm = (family.exponential() * edge.sin() / lever).ln()
    return side * lever * edge.cos() / edge.sin() - 2 / math.pi * beta * logarithm


def log_positive_stable(family: Family, alpha: Expr) -> Expr:
    """ln S for 0 < alpha < 1, where E exp(-s S) = exp(-s^alpha) (Kanter 1975). S itself may overflow."""
    u = family.uniform()
    inverse = 1 / (math.pi * u.min(1 - u)).sin()
    rest = ((1 - alpha) * math.pi * u).sin() * inverse / family.exponential()
    return ((alpha * math.pi * u).sin() * inverse).ln() + (1 - alpha) / alpha * rest.ln()
