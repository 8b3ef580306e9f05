"""The constant elasticity of variance model."""

from typing import Unpack

from torch_tensor0.engine._domain import finite, nonnegative, positive
from torch_tensor0.engine._expr import Expr, node
from torch_tensor0.engine._family import Family, Outputs
from torch_tensor0.processes._absorption import euler_step, return_deviation, steadied
from torch_tensor0.processes._blocks import phi
from torch_tensor0.processes._parameters import Value, default
from torch_tensor0.processes._process import Common, Process

# Closer than this to gamma = 1, the gamma variate of the exact step counts as its mean.
_LEAST_POWER = 1e-7


def _normal(family: Family, x: Expr, deviation: Expr, gamma: Expr, t: Expr) -> Expr:
    """The normal that drives a step, whose return has about this ``deviation``."""
    (z,) = steadied(
        family,
        [family.normal()],
        loadings=[(gamma - 1) * deviation],
        deviation=deviation,
        elasticity=gamma,
        can_be_absorbed=x > 0,
        steps_left=(t - family.time(t)) / family.step_size(t),
    )
    return z


def _exact_step(family: Family, x: Expr, mu: Expr, sigma: Expr, gamma: Expr, t: Expr) -> Expr:
    """X^p is a squared Bessel process, for p = 2 (1 - gamma). Its step is 1 + p ``change`` times its drift's.

    Written so, nothing cancels as p nears 0, where the step becomes that of a geometric Brownian motion.
    """
    h, p, is_alive = family.step_size(t), 2 * (1 - gamma), x > 0
    variance = sigma * sigma * phi(p * mu, h) * (-p * is_alive.where(x, 1.0).ln()).exp()
    is_lognormal = abs(p) < _LEAST_POWER
    shape = is_lognormal.where(1.0, 1 / abs(p))
    convexity = variance / 2 * is_lognormal.where(1.0, family.gamma(shape) * abs(p))
    room = 1 - p.max(0) * convexity
    root, deviation = room.max(0).sqrt(), variance.sqrt()
    first = _normal(family, x, return_deviation(x, sigma * h.sqrt(), gamma), gamma, t)
    second = family.normal()
    change = deviation * root * first + p / 4 * variance * (first * first + second * second) - convexity

    # A path that is barely absorbed would otherwise land well above 0, and a pathwise derivative misses that
    # jump. It equals the mean of a slope on the paths whose Poisson mixture drew 0, which has chance
    # `weight`.
    scale = p * p / 4 * variance
    reach = node("detach", root * (first * scale.sqrt() + root) / scale)
    weight = (p >= _LEAST_POWER).where(2 / (reach.exp() + (-reach).exp()), 0.0)
    quantile_slope = node("gamma_slope", node("detach", shape), node("detach", 0.5 / scale))
    for moving, slope in ((scale, 1.0), (shape, 2 * scale * scale * quantile_slope)):
        change = node("steer", change, moving, (weight > 0).where(-2 * shape * shape * weight * slope, 0.0))

    growth = is_lognormal.where(change - p / 2 * change * change, (p * change).max(-1).log1p() * (1 / p))
    return (is_alive & (room > 0)).where(x * (mu * h + growth).exp(), 0.0)


class Cev(Process):
    r"""The constant elasticity of variance model (Cox 1975). For ``gamma`` below 1, zero absorbs it.

    .. math:: dX = \mu X\,dt + \sigma X^\gamma\,dW, \qquad \gamma \ge 0,\ X_0 > 0

    ``scheme="exact"`` draws the squared Bessel transition of a power of X. ``"euler"`` limits a rise just
    as zero limits a fall, so absorption adds nothing to its mean. For ``gamma`` above 1, the discounted price
    is a strict local martingale, whose mean falls.
    """

    _domain = finite("mu") + nonnegative("sigma", "gamma") + positive("x0", "t")

    def __init__(
        self,
        mu: Value,
        sigma: Value,
        gamma: Value,
        n: int,
        x0: Value | None = 1.0,
        t: Value | None = 1.0,
        *,
        scheme: str | None = "exact",
        **common: Unpack[Common],
    ) -> None:
        parameters = {"mu": mu, "sigma": sigma, "gamma": gamma, "x0": default(x0, 1.0), "t": default(t, 1.0)}
        super().__init__(n, parameters, self._scheme(scheme, "exact", "euler"), **common)

    @staticmethod
    def _declare(
        family: Family, scheme: str, *, mu: Expr, sigma: Expr, gamma: Expr, x0: Expr, t: Expr
    ) -> Outputs:
        h, x = family.step_size(t), family.state(x0)
        if scheme == "exact":
            family.advance(x, _exact_step(family, x, mu, sigma, gamma, t))
        else:
            deviation = return_deviation(x, sigma * h.sqrt(), gamma)
            family.advance(x, euler_step(x, deviation * _normal(family, x, deviation, gamma, t), mu * h))
        return {"x": x}
