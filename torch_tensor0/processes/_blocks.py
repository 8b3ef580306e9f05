"""Pieces of dynamics that several models share."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch_tensor0.engine._expr import Expr, Operand, node
from torch_tensor0.engine._family import Family
from torch_tensor0.processes._parameters import choose, flag

TRUNCATED, REFLECTED = "euler", "reflected"
# Past this shape a gamma variate has a skewness of 2e-5, and float32 cannot tell it from its mean.
_NORMAL_SHAPE = 1e10


def phi(k: Expr, h: Operand) -> Expr:
    """(1 - exp(-k h)) / k. A series keeps it and its derivatives right at and near k = 0."""
    x = k * h
    series = Expr.lit(0.0)
    for power in range(10, -1, -1):
        series = 1 / math.factorial(power + 1) - x * series
    return h * (abs(x) < 0.1).where(series, -(-x).expm1() / x)


def ou_step(family: Family, x: Expr, a: Expr, k: Expr, s: Expr, h: Expr) -> Expr:
    """The exact step of dX = (a - k X) dt + s dW."""
    # As an increment, because exp(-k h) rounded to float32 would misstate a slow decay.
    return x + (a * phi(k, h) + (-k * h).expm1() * x + s * phi(2 * k, h).sqrt() * family.normal())


def lognormal_jumps(family: Family, rate: Expr, mean: Expr, deviation: Expr, h: Expr) -> Expr:
    """The exact step of a log price under normal jumps, less what they would add to the mean price."""
    count = family.poisson(rate * h)
    compensation = rate * h * (mean + deviation * deviation / 2).expm1()
    return mean * count + deviation * count.sqrt() * family.normal() - compensation


def complement(rho: Expr) -> Expr:
    """sqrt(1 - rho^2)."""
    return ((1 - rho) * (1 + rho)).sqrt()


def square_root_scheme(owner: str, scheme: str | None, use_sym: bool | None, choices: tuple[str, ...]) -> str:
    use_sym = flag(owner, "use_sym", use_sym)
    chosen = choose(owner, "scheme", scheme, choices)
    if use_sym and scheme not in (None, "euler"):
        raise ValueError(
            f"{owner}: use_sym=True reflects the Euler scheme, so it conflicts with scheme={scheme!r}. "
            "Drop one."
        )
    return REFLECTED if use_sym else chosen


class EulerStep(NamedTuple):
    level: Expr  # What the model reports, and what its coefficients see.
    noise: Expr  # sqrt(level) Z.
    root: Expr


def truncated_euler(
    family: Family, start: Expr, scheme: str, change: Callable[[Expr, Expr], Expr]
) -> EulerStep:
    """Declare a state that moves by ``change(level, noise)`` and whose level is never negative.

    Full truncation (Lord, Koekkoek and van Dijk 2010) carries a hidden state that may be negative.
    """
    carried = family.state(start)
    level = carried.max(0) if scheme == TRUNCATED else carried
    root = level.sqrt()
    noise = root * family.normal()
    moved = carried + change(level, noise)
    family.advance(carried, moved if scheme == TRUNCATED else abs(moved))
    return EulerStep(level, noise, root)


class Transition(NamedTuple):
    """One step of a square-root process. ``surprise`` is (value - mean) / s, which has a limit at s = 0."""

    value: Expr
    mean: Expr
    surprise: Expr


class QuadraticExponential(NamedTuple):
    """A QE step with the terms of its two laws: (sqrt(centre) + s scale Z)^2, or 0 or an exponential."""

    transition: Transition
    is_quadratic: Expr
    centre: Expr
    scale: Expr
    positive_share: Expr
    positive_mean: Expr


class SquareRoot(NamedTuple):
    """Steps of size ``h`` of dX = (a - k X) dt + s sqrt(X) dW, for a >= 0 and s >= 0."""

    a: Expr
    k: Expr
    s: Expr
    h: Expr

    def euler(self, family: Family, start: Expr, scheme: str) -> EulerStep:
        a, k, s, h = self
        return truncated_euler(
            family, start, scheme, lambda x, noise: a * h + (-k * h) * x + s * h.sqrt() * noise
        )

    def exact(self, family: Family, x: Expr) -> Transition:
        """A scaled non-central chi-square with d = 4 a / s^2 degrees of freedom."""
        a, k, s, h = self
        f = phi(k, h)
        c, decayed = s * s * f / 4, x * (-k * h).exp()
        # With d above 1 one degree is a squared normal, and no draw depends on the state. The margin keeps
        # the remaining gamma's shape from 0, where its derivative has no finite variance.
        split = (s == 0) | (4 * a > 1.25 * s * s)
        rest = a * f - c  # The mean of what that squared normal leaves.
        is_normal = split & (rest >= 2 * _NORMAL_SHAPE * c)
        shape = is_normal.where(1.0, split.where(rest, a * f) / (2 * c))
        z = family.normal()
        gamma = family.poisson_gamma(shape, split.where(0.0, decayed * (0.5 / c)))
        rest_surprise = is_normal.where((f * rest / 2).sqrt() * family.normal(), s * f / 2 * (gamma - shape))
        shifted = s * f.sqrt() / 2 * z + decayed.sqrt()
        drawn = is_normal.where(rest + s * rest_surprise, 2 * c * gamma)
        split_surprise = s * f / 4 * (z * z - 1) + f.sqrt() * z * decayed.sqrt() + rest_surprise
        value = split.where(shifted * shifted + drawn, drawn)
        surprise = split.where(split_surprise, rest_surprise - decayed * (1 / s))

        def from_zero(result: Expr) -> Expr:
            # At x = 0 the root above has no slope. The Poisson form's G / k serves instead, with N = 0.
            return node("steer", result, decayed, (split & (x == 0)).where(result * (1 / (a * f)), 0.0))

        return Transition(from_zero(value), decayed + a * f, from_zero(surprise))

    def quadratic_exponential(self, family: Family, x: Expr) -> QuadraticExponential:
        """Andersen's (2008) step, which matches two moments. It is arranged never to divide by a small s."""
        a, k, s, h = self
        f, decayed = phi(k, h), x * (-k * h).exp()
        mean = decayed + a * f
        # The variance is s^2 times `spread` times the mean.
        inverse_mean = (mean > 0).where(1 / mean, 0.0)
        spread = f * (1 - a * f / 2 * inverse_mean)
        psi = s * s * spread * inverse_mean
        is_quadratic = psi <= 1.5

        r = (1 - 0.5 * psi.min(1.5)).sqrt()
        centre, scale = mean * r, (mean > 0).where((spread / (2 + 2 * r)).sqrt(), 0.0)
        z = family.normal()
        shock, root = scale * z, centre.sqrt()
        quadratic = root + s * shock
        quadratic_surprise = s * (shock * shock - scale * scale) + 2 * root * shock

        share = 2 / (1 + psi)
        positive_mean = 0.5 * (mean + s * s * spread)
        exponential = positive_mean * (share.ln() + family.exponential()).max(0)
        transition = Transition(
            is_quadratic.where(quadratic * quadratic, exponential),
            mean,
            is_quadratic.where(quadratic_surprise, (exponential - mean) * (1 / s)),
        )
        return QuadraticExponential(transition, is_quadratic, centre, scale, share, positive_mean)
