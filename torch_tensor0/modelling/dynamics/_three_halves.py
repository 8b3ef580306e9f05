"""The price of the 3/2 model over a step, given the two ends of X = 1 / v, a square-root process.

Weighing paths by the price turns X into another square-root process, with a - rho s in place of a. So the
mean growth of the price, given the ends, is the ratio of the two transition densities. The step gives it that
mean, and so the price is a martingale on any grid. Each density holds a Bessel function, whose order times
s^2 / 2 is called ``order`` here, and its argument times s^2 / 2 ``argument``. In those units Debye's
expansion is a series in s^2, and nothing cancels as s nears 0.
"""

import math

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.tracing._functions import polynomial
from torch_tensor0.modelling.dynamics._blocks import phi, reciprocal
from torch_tensor0.modelling.dynamics._root_slopes import without_slope
from torch_tensor0.modelling.dynamics._square_root_steps import SquareRoot, Transition

# Gauss's rule with two points for the weight 1 - u on [0, 1].
_NODES = ((4 - math.sqrt(6)) / 10, (4 + math.sqrt(6)) / 10)
_WEIGHTS = (1 / 4 + math.sqrt(6) / 36, 1 / 4 - math.sqrt(6) / 36)
# The logarithm of Debye's series: for each power of 1 / radius, a polynomial in (order / radius)^2.
_DEBYE_TERMS = (
    (3 / 24, -5 / 24),
    (1 / 16, -6 / 16, 5 / 16),
    (375 / 5760, -4779 / 5760, 9945 / 5760, -5525 / 5760),
)


def _debye_series(order: Expr, radius: Expr, unit: Expr) -> Expr:
    inverse = 1 / radius
    square = (order * inverse) ** 2
    return polynomial([0.0, *(polynomial(term, square) for term in _DEBYE_TERMS)], (unit * inverse).min(1))


def three_halves_log_return(block: SquareRoot, rho: Expr, x: Expr, step: Transition, z: Expr) -> Expr:
    """The change of ln S, less its drift, while X makes ``step`` from ``x``. ``z`` is the price's own normal.

    Given the ends it is normal, with the right mean and the right mean of its exponential.
    """
    a, k, s, h = block
    f = phi(k, h)
    decayed = x * (-k * h).exp()
    unit = s * s / 2
    order, shift = a - unit, -rho * s
    argument_square = 4 / (f * f) * (decayed * step.value)

    def radius_at(share: float) -> Expr:
        return ((order + share * shift) ** 2 + argument_square).sqrt()

    radius, shifted_radius, argument = radius_at(0), radius_at(1), argument_square.sqrt()
    # The logarithm of the ratio, expanded in the shift: its slope, its curvature, and the smaller terms.
    relative = (2 * step.surprise + s * f) / (f * (order + radius) + 2 * decayed)
    slope = (s == 0).where(relative - s / 2 * relative * relative, (s * relative).log1p() * reciprocal(s))
    curvature = 4 * sum(weight / radius_at(share) for share, weight in zip(_NODES, _WEIGHTS, strict=True))
    widening = shift * (2 * order + shift) / (radius * (radius + shifted_radius))
    series = _debye_series(order + shift, shifted_radius, unit) - _debye_series(order, radius, unit)
    log_ratio = -2 * rho * slope - 0.5 * (rho * rho * curvature + widening.log1p()) + series

    # The mean of the integral of v is 2 asinh(order / argument) / order, and a term in s^2.
    reach = (1 + order / (radius + argument)) / argument
    leading = 2 * (order == 0).where(
        reach - order / 2 * reach * reach, (order * reach).log1p() * reciprocal(order)
    )
    integral = leading + unit / (radius * radius)
    own_share = without_slope((1 - rho) * (1 + rho), rho, abs(rho) == 1)
    variance = own_share * integral + rho * rho * (leading - curvature).max(0)
    return log_ratio + (-0.5 * variance + variance.sqrt() * z)
