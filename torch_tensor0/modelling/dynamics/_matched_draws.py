"""Draws that give the two laws of a QE step the same quantile, at the switch between them.

There the quadratic law is a multiple of (1 + Z)^2. A twin that takes the other law than its path does so on
such a draw. It then stays close to the path, which makes the term of the switch several times less noisy.
"""

import math
from functools import cache

import numpy as np

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.tracing._functions import polynomial
from torch_tensor0.engine.tracing._laws import exponential_of_normal

# The quantiles of |1 + Z| are fitted up to 8, or a tail of exp(-27), as a polynomial in ln(1 + wait).
_LARGEST_RADIUS, _LONGEST_WAIT, _DEGREE = 8.0, 27.0, 12
_MIDDLE = math.log1p(_LONGEST_WAIT) / 2


def matched_wait(z: Expr) -> Expr:
    """The standard exponential variate with the quantile of ``|1 + z|``."""
    radius = abs(1 + z)
    upper, lower = ((-exponential_of_normal(radius + shift)).exp() for shift in (-1, 1))
    return -(upper + lower).ln()


def matched_normal(wait: Expr, z: Expr) -> Expr:
    """A normal Z for which ``|1 + Z|`` has the quantile of ``wait``. The normal ``z`` chooses the sign."""
    radius = polynomial(_radius_polynomial(), wait.min(_LONGEST_WAIT).log1p() * (1 / _MIDDLE) - 1)
    is_below = exponential_of_normal(z) > (2 * radius).exp().log1p()
    return is_below.where(-radius, radius) - 1


@cache
def _radius_polynomial() -> list[float]:
    radii = np.linspace(0, _LARGEST_RADIUS, 400)
    tails = [sum(math.erfc((radius + shift) / math.sqrt(2)) for shift in (-1, 1)) / 2 for radius in radii]
    places = np.log1p(-np.log(tails)) / _MIDDLE - 1
    return [float(each) for each in np.polynomial.polynomial.polyfit(places, radii, _DEGREE)]
