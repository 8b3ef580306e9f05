"""The Euler, QE and exact steps of a square-root process."""

from collections.abc import Callable
from typing import NamedTuple

from torch_tensor0.engine.ir._expr import Expr, node
from torch_tensor0.engine.tracing._family import Family
from torch_tensor0.engine.tracing._functions import with_slopes_of
from torch_tensor0.engine.tracing._laws import exponential_of_normal, poisson_gamma
from torch_tensor0.modelling.dynamics._blocks import phi, reciprocal
from torch_tensor0.modelling.dynamics._root_slopes import (
    PASSIVE_SHARE,
    Edge,
    bounded_root,
    detached,
    feedback_noise,
    without_slope,
)

TRUNCATED = "euler"
# Past this shape a gamma variate has a skewness of 2e-5, and float32 cannot tell it from its mean.
_NORMAL_SHAPE = 1e10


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
        """The exact step from ``x``: a scaled non-central chi-square with d = 4 a / s^2 degrees."""
        a, k, s, h = self
        a = without_slope(a, a, (a == 0) & (s > 0))
        f = phi(k, h)
        c = s * s * f / 4
        decayed = x * (-k * h).exp()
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

        # Two normals give each square, and their slopes differ. Taking the mean of the two more than halves
        # the spread of a derivative where zero is often reached. It is unbiased unless other noise follows z.
        width = s * scale
        is_folded = is_quadratic & (psi > 0.1) & (4 * a < s * s)
        offset = root / is_folded.where(width, 1.0)
        imbalance = 2 * quadratic * (((offset + z) * offset).tanh() - 1)
        folding = is_folded.where(detached(imbalance) * (root - detached(offset) * width), 0.0)
        transition = Transition(
            with_slopes_of(value, value + folding),
            mean,
            with_slopes_of(surprise, surprise + detached(reciprocal(s)) * folding),
        )
        return QuadraticExponential(transition, is_quadratic, centre, scale, share, positive_mean)
