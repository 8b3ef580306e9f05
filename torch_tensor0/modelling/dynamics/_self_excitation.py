"""The waits of a Hawkes process."""

import math

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.tracing._family import Family
from torch_tensor0.engine.tracing._functions import detached, with_slopes_of
from torch_tensor0.modelling.dynamics._blocks import positive_root

# The first guess is within 25% of the root, and each step doubles its digits.
_NEWTON_STEPS = 4


def excited_wait(family: Family, excess: Expr, beta: Expr) -> Expr:
    """The wait until the first event of an intensity that decays from ``excess``, which may never come."""
    share = beta * family.exponential() / excess
    return (share < 1).where((-share).log1p() * (-1 / beta), math.inf)


def hawkes_step(family: Family, mu: Expr, alpha: Expr, beta: Expr, excess: Expr) -> list[Expr]:
    """The next wait, and the intensity above ``mu`` just after it (Dassios and Zhao 2013)."""
    wait = (family.exponential() * (1 / mu)).min(excited_wait(family, excess, beta))
    return [wait, excess * (-beta * wait).exp() + alpha]


def signed_wait(level: Expr, mu: Expr, beta: Expr, excess: Expr, excited: Expr) -> Expr:
    """The wait at the intensity max(mu + excess exp(-beta s), 0), for mu above 0 and any ``excess``.

    Below 0 it is where the integral of the intensity reaches the exponential draw ``level``. Otherwise it is
    ``excited``, which has that law. Its derivatives hold that integral fixed, so they are right in the mean.
    """
    is_silent = excess < -mu
    silence, left = is_silent.where((-excess / mu).ln() / beta, 0.0), is_silent.where(-mu, excess)

    def integral(s: Expr) -> Expr:
        return mu * s - left * (-beta * s).expm1() / beta

    def newton_step(s: Expr, target: Expr) -> Expr:
        intensity = (left < 0).where((mu + left) + left * (-beta * s).expm1(), mu + left * (-beta * s).exp())
        return s - (integral(s) - target) / intensity

    # With 2 u / (2 + u) for 1 - exp(-u) the root is too large, so the convex integral leads down to it.
    least = (level / mu).max(1e-30)
    inhibited = positive_root(beta, beta * least - 2 * (1 + left / mu), 2 * least)
    for _ in range(_NEWTON_STEPS):
        inhibited = newton_step(inhibited, level).max(least)
    wait = detached((excess < 0).where(inhibited, excited))
    reached = detached(integral(wait))
    return silence + with_slopes_of(wait, newton_step(newton_step(wait, reached), reached))
