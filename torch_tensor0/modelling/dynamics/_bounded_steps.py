"""Steps of diffusions that stay in an interval, such as correlations."""

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.tracing._family import Family
from torch_tensor0.engine.tracing._functions import atanh
from torch_tensor0.modelling.dynamics._blocks import euler, phi


def jacobi(family: Family, scheme: str, x0: Expr, alpha: Expr, beta: Expr, sigma: Expr, h: Expr) -> Expr:
    """Declare dX = (alpha - beta X) dt + sigma sqrt(X (1 - X)) dW."""
    if scheme == "euler":
        return euler(
            family,
            x0,
            h,
            lambda x: alpha - beta * x,
            lambda x: sigma * (x * (1 - x)).sqrt(),
            lambda x: x.clamp(0, 1),
        )
    x = family.state(x0)
    level = alpha / beta
    square = sigma * sigma
    decay, rise = (-beta * h).exp(), -(-beta * h).expm1()
    mean, rest = decay * x + level * rise, decay * (1 - x) + (1 - level) * rise
    # The variance integrates mean times rest over the step. As a sum of positive terms, it cannot cancel.
    none = phi(2 * beta + square, h)
    once = decay * phi(beta + square, h)
    twice = decay * decay * phi(square, h)
    variance = square * (
        twice * x * (1 - x)
        + (once - twice) * (x * (1 - level) + level * (1 - x))
        + (none - 2 * once + twice) * level * (1 - level)
    )
    size = mean * rest / variance - 1
    up, down = family.gamma(mean * size), family.gamma(rest * size)
    # If both variates underflow, one is far larger than the other.
    family.advance(x, (up + down == 0).where(family.uniform() < mean, up / (up + down)))
    return x


def teng(family: Family, rho0: Expr, kappa: Expr, mu: Expr, sigma: Expr, h: Expr, z: Expr) -> Expr:
    """Declare the correlation tanh(X) of Teng, Ehrhardt and Guenther, with X driven by the normal ``z``."""
    x = family.state(atanh(rho0))
    family.advance(x, x + (kappa * h * (mu - x.tanh()) + sigma * h.sqrt() * z))
    return x.tanh()
