"""The Euler, QE and exact steps of a square-root process."""

from collections.abc import Callable
from typing import NamedTuple

from torch_tensor0.engine.ir._approximations import approximated
from torch_tensor0.engine.ir._expr import Expr, lift, node
from torch_tensor0.engine.ir._marks import bending, touching
from torch_tensor0.engine.tracing._family import Family, add_variance
from torch_tensor0.engine.tracing._functions import with_slopes_of
from torch_tensor0.engine.tracing._laws import exponential_of_normal, poisson_gamma
from torch_tensor0.modelling.dynamics._blocks import phi, reciprocal
from torch_tensor0.modelling.dynamics._drivers import brownian, when_correlated
from torch_tensor0.modelling.dynamics._root_slopes import (
    PASSIVE_SHARE,
    Edge,
    bounded_root,
    feedback_noise,
    with_slopes,
    without_slope,
)

TRUNCATED = "euler"
# Past this shape a gamma variate has a skewness of 2e-5, and float32 cannot tell it from its mean.
_NORMAL_SHAPE = 1e10
# Values of 1 - psi / 2. A QE step is quadratic up to a psi of 1.5, and its slopes are folded from 0.1 on.
_LEAST_ROOM, _MOST_FOLDED_ROOM = 0.25, 0.95


class EulerStep(NamedTuple):
    level: Expr  # What the model reports, and what its coefficients see.
    noise: Expr  # sqrt(level) Z.
    root: Expr
    following: Expr  # The level after the step.
    z: Expr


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
    z = brownian(family) if z is None else z
    root = level.sqrt() if layer is None else bounded_root(level, PASSIVE_SHARE * layer)
    noise = root * z
    own_noise = noise if layer is None else feedback_noise(noise, level, layer, z)
    moved = carried + change(level, own_noise)
    family.advance(carried, moved if scheme == TRUNCATED else abs(moved))
    return EulerStep(level, noise, root, moved.max(0) if scheme == TRUNCATED else abs(moved), z)


class Transition(NamedTuple):
    """One step of a square-root process. ``surprise`` is (value - mean) / s, which has a limit at s = 0."""

    value: Expr
    mean: Expr
    surprise: Expr


class QuadraticExponential(NamedTuple):
    """A QE step with the terms of its two laws.

    The surprise of the quadratic law is ``width (2 Z + bend (Z^2 - 1))``. The other law gives 0, or with the
    chance ``positive_share`` an exponential whose mean is s times ``reach``.
    """

    transition: Transition
    is_quadratic: Expr
    width: Expr
    bend: Expr
    positive_share: Expr
    reach: Expr
    z: Expr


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
        rest_width = (f * rest.max(0) / 2).sqrt()  # Even unused, the root of a negative has a slope of NaN.
        rest_surprise = is_normal.where(rest_width * family.normal(), s * f / 2 * (gamma - shape))
        shifted = s * f.sqrt() / 2 * z + decayed.sqrt()
        drawn = is_normal.where(rest + s * rest_surprise, 2 * c * gamma)
        split_surprise = s * f / 4 * (z * z - 1) + f.sqrt() * z * decayed.sqrt() + rest_surprise
        value = split.where(shifted * shifted + drawn, drawn)
        surprise = split.where(split_surprise, rest_surprise - decayed * reciprocal(s))

        def from_zero(result: Expr) -> Expr:
            # At x = 0 the root above has no slope. The Poisson form's G / k serves instead, with N = 0.
            return node("steer", result, decayed, (split & (x == 0)).where(result * (1 / (a * f)), 0.0))

        return Transition(from_zero(value), decayed + a * f, from_zero(surprise))

    def quadratic_exponential(self, family: Family, x: Expr, z: Expr | None = None) -> QuadraticExponential:
        """Andersen's (2008) step, which matches two moments. It is arranged never to divide by a small s.

        A given normal ``z`` drives both of its laws, so that the step can be correlated with other draws.
        """
        a, k, s, h = self
        f = phi(k, h)
        mean = x * (-k * h).exp() + a * f
        is_moving = mean > 0  # A path that has come to rest at 0 has no slopes either.
        # The slope of 1 / mean is taken as two factors, since their product overflows for a tiny mean.
        inverse_mean = is_moving.where(with_slopes(1 / mean, (mean.ln(), -(1 / mean))), 0.0)
        # The variance over the squared mean, which is Andersen's psi, is 2 s^2 times `spread`.
        spread = (f / 2 + (-a * f * f / 4) * inverse_mean) * inverse_mean
        # The second form spares a path from carrying slopes in s^2 as well as in s.
        room = with_slopes_of(1 + (-s * s) * spread, 1 - s * (s * spread))
        is_quadratic = room >= _LEAST_ROOM
        z, wait = (brownian(family), family.exponential()) if z is None else (z, exponential_of_normal(z))
        drawn = z
        is_marked = add_variance(family, x)

        r, relative_width, bend = _quadratic_shape(spread, s, room.max(_LEAST_ROOM))
        # A path jumps where its step changes from one law to the other, and its slopes do not show that.
        # All paths take the first step by the same law.
        may_switch = ~is_quadratic & (node("index") > 0)
        centre = with_slopes_of(mean, is_moving.where(approximated(mean, may_switch), 0.0)) * r
        width = centre * relative_width
        z = _folded(z, bend, 4 * a < s * s, room < _MOST_FOLDED_ROOM)
        # Other noise can only follow a step that rises with one normal under both laws, and is not folded.
        when_correlated(family, drawn, lambda: {z: drawn, wait: exponential_of_normal(drawn)})
        factor = 1 + bend * z
        quadratic_surprise = width * (z + z * factor - bend)

        growth = 1.5 - room
        share, positive_mean = 1 / growth, mean * growth
        overshoot = wait - growth.ln()
        excess = (bending(overshoot) if is_marked else overshoot).max(0)
        reach = positive_mean * reciprocal(s)
        reach = with_slopes(reach, (positive_mean, reciprocal(s)), (s, reach * -reciprocal(s)))

        square = touching(factor * factor) if is_marked else factor * factor
        value = is_quadratic.where(centre * square, positive_mean * excess)
        surprise = is_quadratic.where(quadratic_surprise, reach * (excess - share))
        return QuadraticExponential(
            Transition(value, mean, surprise), is_quadratic, width, bend, share, reach, drawn
        )


def _quadratic_shape(spread: Expr, s: Expr, room: Expr) -> tuple[Expr, Expr, Expr]:
    """The r, w and bend = s w of the law r (1 + bend Z)^2 with mean 1 and variance 2 s^2 ``spread``.

    ``room`` is 1 - s^2 spread, which is r^2. With r = 1 / (1 + bend^2), all slopes take one division.
    """
    r = room.sqrt()
    square = spread / (r + room)
    w = square.sqrt()
    bend = s * w
    in_spread = (w == 0).where(0.0, 0.25 / (r * room * w))
    steered = with_slopes(w, (spread, in_spread), (s, bend * square * (1.5 + 0.5 * bend * bend)))
    steered_bend = s * steered
    return with_slopes(r, (steered_bend, -2 * bend * room)), steered, steered_bend


def _folded(z: Expr, bend: Expr, is_heavy: Expr, is_near_zero: Expr) -> Expr:
    """The normal ``z``, with a slope that averages those of the two normals with the same (1 + bend z)^2.

    That more than halves the spread of a derivative where zero is often reached. It is unbiased unless other
    noise follows ``z``.
    """
    sharpness = 1 / (bend * bend)

    def moved(position: Expr) -> Expr:
        slope = sharpness * (1 - (sharpness * (1 + bend * position)).tanh())
        shift = is_near_zero.where(with_slopes(lift(0.0), (bend, slope)), 0.0)
        return with_slopes_of(z, z + is_heavy.where(shift, 0.0))

    # The slope follows the normal as it moves, which keeps second derivatives unbiased too.
    return moved(moved(z))
