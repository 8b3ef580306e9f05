"""Pieces of dynamics that several models share."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch_tensor0.engine._expr import Expr, Operand, node
from torch_tensor0.engine._family import Family
from torch_tensor0.engine._laws import exponential_of_normal, poisson_gamma
from torch_tensor0.processes._root_slopes import (
    PASSIVE_SHARE,
    Edge,
    bounded_root,
    detached,
    feedback_noise,
    with_bounded_roots,
    with_slopes_of,
    without_slope,
)

TRUNCATED = "euler"
SQUARE_ROOT_SCHEMES = ("exact", "qe", "euler")
# Past this shape a gamma variate has a skewness of 2e-5, and float32 cannot tell it from its mean.
_NORMAL_SHAPE = 1e10


def phi(k: Expr, h: Operand) -> Expr:
    """(1 - exp(-k h)) / k. A series keeps it and its derivatives right at and near k = 0."""
    x = k * h
    series = Expr.lit(0.0)
    for power in range(10, -1, -1):
        series = 1 / math.factorial(power + 1) - x * series
    return h * (abs(x) < 0.1).where(series, -(-x).expm1() / x)


def euler(
    family: Family,
    x0: Expr,
    h: Expr,
    drift: Callable[[Expr], Operand],
    diffusion: Callable[[Expr], Operand],
    confine: Callable[[Expr], Expr] = lambda x: x,
) -> Expr:
    """Euler steps of a hidden state. The coefficients see, and the model reports, ``confine`` of it."""
    carried = family.state(x0)
    x = confine(carried)
    change = drift(x) * h + diffusion(x) * (h.sqrt() * family.normal())
    family.advance(carried, carried + with_bounded_roots([carried], [change], h)[0])
    return x


def ou(family: Family, scheme: str, x0: Expr, a: Expr, k: Expr, s: Expr, h: Expr) -> Expr:
    """dX = (a - k X) dt + s dW."""
    x = family.state(x0)
    # As an increment, because exp(-k h) rounded to float32 would misstate a slow decay.
    span, noise_span = (h, h) if scheme == "euler" else (phi(k, h), phi(2 * k, h))
    family.advance(x, x + (a * span + (-k * span) * x + s * noise_span.sqrt() * family.normal()))
    return x


def gbm(
    family: Family, scheme: str, x0: Expr, mu: Operand, sigma: Expr, h: Expr, z: Expr | None = None
) -> Expr:
    """dX = mu X dt + sigma X dW, where ``z`` is the step's normal."""
    noise = sigma * h.sqrt() * (family.normal() if z is None else z)
    if scheme == "euler":
        x = family.state(x0)
        family.advance(x, x + x * (mu * h + noise))
        return x
    return x0 * family.running_sum((mu - sigma * sigma / 2) * h + noise).exp()


def logistic_step(x: Expr, r: Operand, q: Expr, s: Expr, h: Expr, z: Expr) -> tuple[Expr, Expr]:
    """A step of dX = X (r - q X) dt + s X dW that stays positive and is exact at q = 0, and its change."""
    log_growth = (r - s * s / 2) * h + s * h.sqrt() * z
    growth = log_growth.exp()
    crowding = q * h / 2 * x * (1 + growth)
    return x * growth / (1 + crowding), x * (log_growth.expm1() - crowding) / (1 + crowding)


def positive_root(a: Expr, b: Expr, c: Expr) -> Expr:
    """The x >= 0 with a x^2 = b x + c, for a > 0 and c >= 0, in the form that does not cancel."""
    total = abs(b) + (b * b + 4 * a * c).sqrt()
    return (b < 0).where(2 * c / total, total * (0.5 / a))


def price_drift(inputs: Mapping[str, Any]) -> Expr:
    """Of the parameters that ``drift_rule`` kept."""
    return inputs["r"] - inputs["r_f"] if "r" in inputs else inputs["b" if "b" in inputs else "mu"]


def complement(rho: Expr) -> Expr:
    """sqrt(1 - rho^2), for a parameter ``rho``. At -1 and 1 its slope is infinite, and is given as NaN."""
    return without_slope(((1 - rho) * (1 + rho)).sqrt(), rho, abs(rho) == 1)


def correlated_pair(family: Family, rho: Expr) -> tuple[Expr, Expr]:
    first = family.normal()
    return first, rho * first + complement(rho) * family.normal()


class EulerStep(NamedTuple):
    level: Expr  # What the model reports, and what its coefficients see.
    noise: Expr  # sqrt(level) Z.
    root: Expr
    following: Expr  # The level after the step.


def truncated_euler(
    family: Family,
    start: Expr,
    scheme: str,
    change: Callable[[Expr, Expr], Expr],
    layer: Expr | None = None,
    z: Expr | None = None,
) -> EulerStep:
    """Declare a state that moves by ``change(level, noise)`` and whose level is never negative.

    Full truncation (Lord, Koekkoek and van Dijk 2010) carries a hidden state that may be negative. Below
    ``layer``, the slope of the root is bounded.
    """
    carried = family.state(start)
    level = carried.max(0) if scheme == TRUNCATED else carried
    z = family.normal() if z is None else z
    root = level.sqrt() if layer is None else bounded_root(level, PASSIVE_SHARE * layer)
    noise = root * z
    own_noise = noise if layer is None else feedback_noise(noise, level, layer, z)
    moved = carried + change(level, own_noise)
    family.advance(carried, moved if scheme == TRUNCATED else abs(moved))
    return EulerStep(level, noise, root, moved.max(0) if scheme == TRUNCATED else abs(moved))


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

    def path(self, family: Family, start: Expr, scheme: str) -> tuple[Expr, Expr]:
        """Declare the process, and give its value before and after the step."""
        if scheme not in ("exact", "qe"):
            stepped = self.euler(family, start, scheme)
            return stepped.level, stepped.following
        x = family.state(start)
        step = (
            self.exact(family, x) if scheme == "exact" else self.quadratic_exponential(family, x).transition
        )
        return x, self.advance(family, x, step)

    def advance(self, family: Family, x: Expr, step: Transition) -> Expr:
        """Move the state ``x`` by a drawn ``step``, and give the value that it reaches."""
        a, k, s, h = self
        change = (a - k * x) * phi(k, h) + s * step.surprise
        following = self.steadied(step.value, step)
        family.advance(x, following, change=self.steadied(change, step))
        return following

    def steadied(self, value: Expr, step: Transition) -> Expr:
        """``value``, which moves one for one with the drawn ``step``, with the slopes for its layer."""
        return self.edge().scaled_in_layer(value, step.value, step.mean, self.h)

    def edge(self) -> Edge:
        return Edge(self.a, self.k, self.s * self.s)

    def euler(self, family: Family, start: Expr, scheme: str, z: Expr | None = None) -> EulerStep:
        a, k, s, h = self
        layer = self.edge().euler_layer(h)
        return truncated_euler(
            family, start, scheme, lambda x, noise: a * h + (-k * h) * x + s * h.sqrt() * noise, layer, z
        )

    def reciprocal_euler(self, family: Family, start: Expr, scheme: str) -> EulerStep:
        """Euler steps of Y = 1 / X, for which dY = Y (k - (a - s^2) Y) dt + s Y^(3/2) dW."""
        a, k, s, h = self
        return truncated_euler(
            family, start, scheme, lambda y, noise: y * (k * h - (a - s * s) * h * y + s * h.sqrt() * noise)
        )

    def exact(self, family: Family, x: Expr) -> Transition:
        """A scaled non-central chi-square with d = 4 a / s^2 degrees of freedom."""
        a, k, s, h = self
        a = without_slope(a, a, (a == 0) & (s > 0))
        f = phi(k, h)
        c, decayed = s * s * f / 4, x * (-k * h).exp()
        # With d above 1 one degree is a squared normal, and no draw depends on the state. The margin keeps
        # the remaining gamma's shape from 0, where its derivative has no finite variance.
        split = (s == 0) | (4 * a > 1.25 * s * s)
        rest = a * f - c  # The mean of what that squared normal leaves.
        is_normal = split & (rest >= 2 * _NORMAL_SHAPE * c)
        shape = is_normal.where(1.0, split.where(rest, a * f) / (2 * c))
        z = family.normal()
        gamma = poisson_gamma(family, shape, split.where(0.0, decayed * (0.5 / c)))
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

    def quadratic_exponential(self, family: Family, x: Expr, z: Expr | None = None) -> QuadraticExponential:
        """Andersen's (2008) step, which matches two moments. It is arranged never to divide by a small s.

        A given normal ``z`` drives both of its laws, so that the step can be correlated with other draws.
        """
        a, k, s, h = self
        f, decayed = phi(k, h), x * (-k * h).exp()
        mean = decayed + a * f
        # The variance is s^2 times `spread` times the mean.
        inverse_mean = (mean > 0).where(1 / mean, 0.0)
        spread = f * (1 - a * f / 2 * inverse_mean)
        psi = s * s * spread * inverse_mean
        is_quadratic = psi <= 1.5
        z, wait = (family.normal(), family.exponential()) if z is None else (z, exponential_of_normal(z))

        r = (1 - 0.5 * psi.min(1.5)).sqrt()
        centre, scale = mean * r, (mean > 0).where((spread / (2 + 2 * r)).sqrt(), 0.0)
        shock, root = scale * z, centre.sqrt()
        quadratic = root + s * shock
        quadratic_surprise = s * (shock * shock - scale * scale) + 2 * root * shock

        share = 2 / (1 + psi)
        positive_mean = 0.5 * (mean + s * s * spread)
        exponential = positive_mean * (share.ln() + wait).max(0)
        value = is_quadratic.where(quadratic * quadratic, exponential)
        surprise = is_quadratic.where(quadratic_surprise, (exponential - mean) * reciprocal(s))

        # Two normals give each square, and their slopes differ. Taking the mean of the two adds no bias, and
        # more than halves the spread of a derivative where zero is often reached.
        width, is_folded = s * scale, is_quadratic & (psi > 0.1) & (4 * a < s * s)
        offset = root / is_folded.where(width, 1.0)
        imbalance = 2 * quadratic * width * (((offset + z) * offset).tanh() - 1)
        folding = is_folded.where(detached(imbalance) * offset, 0.0)
        transition = Transition(
            with_slopes_of(value, value + folding),
            mean,
            with_slopes_of(surprise, surprise + detached(reciprocal(s)) * folding),
        )
        return QuadraticExponential(transition, is_quadratic, centre, scale, share, positive_mean)


def reciprocal(s: Expr) -> Expr:
    """1 / s, for a branch that is not taken at s = 0. It stays finite there, and so do its derivatives."""
    return 1 / (s == 0).where(1.0, s)
