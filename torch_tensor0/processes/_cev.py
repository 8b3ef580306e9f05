"""The constant elasticity of variance model."""

from dataclasses import KW_ONLY

from torch_tensor0.engine.ir._expr import Expr, lift, node
from torch_tensor0.engine.tracing._domain import finite, nonnegative, positive
from torch_tensor0.engine.tracing._family import Family, Outputs, add_score, is_scored, log_ratio
from torch_tensor0.engine.tracing._functions import detached, log_gamma
from torch_tensor0.modelling._arguments import grid_points, horizon, parameter, schemes
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.modelling._rates import Rate
from torch_tensor0.modelling.dynamics._absorption import euler_step, return_deviation, steadied
from torch_tensor0.modelling.dynamics._blocks import phi
from torch_tensor0.modelling.dynamics._drivers import brownian
from torch_tensor0.processes._process import Process

# Closer than this to gamma = 1, the gamma variate of the exact step counts as its mean.
_LEAST_POWER = 1e-7
# Above this scale of its squared Bessel step, a path is within five standard deviations of 0.
_CLOSE_SCALE = 0.04


def _normal(
    family: Family, drawn: Expr, can_be_absorbed: Expr, deviation: Expr, gamma: Expr, t: Expr
) -> Expr:
    """The normal ``drawn`` as it drives a step, whose return has about this ``deviation``."""
    (z,) = steadied(
        family,
        [drawn],
        loadings=[(gamma - 1) * deviation],
        deviation=deviation,
        elasticity=gamma,
        can_be_absorbed=can_be_absorbed,
        steps_left=(t - family.time(t)) / family.step_size(t),
    )
    return z


def _landing_together(
    family: Family, is_close: Expr, drawn: Expr, z: Expr, shape: Expr, scale: Expr
) -> tuple[Expr, Expr]:
    """The gamma variate and the normal of an exact step, with a likelihood ratio where it ``is_close`` to 0.

    Their first derivatives there make a moved path land where the drawn one does, or be absorbed with it.
    """
    gap, fixed = log_ratio(is_close.where(scale, 1.0)), detached(drawn)
    root = (1 - 2 * scale * drawn).max(0).sqrt()
    shift = detached(is_close.where(root / (2 * scale.sqrt()), 0.0)) * gap
    log_density = shape * is_close.where(fixed, 1.0).ln() - log_gamma(shape)
    add_score(
        family, is_close.where((fixed - shape) * gap - shift * z + (log_density - detached(log_density)), 0.0)
    )
    return is_close.where(fixed * (1 - gap), drawn), z + shift


def _exact_step(family: Family, x: Expr, mu: Expr, sigma: Expr, gamma: Expr, t: Expr) -> Expr:
    """The price after an exact step. X^p is a squared Bessel process, for p = 2 (1 - gamma).

    X^p lands at 1 + p ``change`` times where its drift alone would take it. Written so, nothing cancels as p
    nears 0, where the step becomes that of a geometric Brownian motion.
    """
    h, p, is_alive = family.step_size(t), 2 * (1 - gamma), x > 0
    variance = sigma * sigma * phi(p * mu, h) * (-p * is_alive.where(x, 1.0).ln()).exp()
    is_lognormal = abs(p) < _LEAST_POWER
    shape = is_lognormal.where(1.0, 1 / abs(p))
    scale, drawn = p * p / 4 * variance, family.gamma(shape)
    # This near to 0, the shift of `steadied` cannot keep two paths together, so a likelihood ratio takes over
    # the whole step.
    is_close = is_alive & (p >= _LEAST_POWER) & (scale > _CLOSE_SCALE) if is_scored(family) else lift(0.0)
    spread = return_deviation(x, sigma * h.sqrt(), gamma)
    first = _normal(family, family.normal(), is_alive & ~is_close, spread, gamma, t)
    if is_scored(family):
        drawn, first = _landing_together(family, is_close, drawn, first, shape, scale)
    convexity = variance / 2 * is_lognormal.where(1.0, drawn * abs(p))
    room = 1 - p.max(0) * convexity
    second, root, deviation = family.normal(), room.max(0).sqrt(), variance.sqrt()
    change = deviation * root * first + p / 4 * variance * (first * first + second * second) - convexity

    # A path that is barely absorbed would otherwise land well above 0, and a pathwise derivative misses that
    # jump. It equals the mean of a slope on the paths whose Poisson mixture drew 0, which has chance
    # `weight`. That follows the state, so second derivatives are refused.
    reach = root * (first * scale.sqrt() + root) / scale
    weight = ((p >= _LEAST_POWER) & ~is_close).where(2 / (reach.exp() + (-reach).exp()), 0.0)
    quantile_slope = node("gamma_slope", detached(shape), detached(0.5 / scale))
    for moving, slope in ((scale, 1.0), (shape, 2 * scale * scale * quantile_slope)):
        change = node("steer", change, moving, (weight > 0).where(-2 * shape * shape * weight * slope, 0.0))

    growth = is_lognormal.where(change - p / 2 * change * change, (p * change).max(-1).log1p() * (1 / p))
    return (is_alive & (room > 0)).where(x * (mu * h + growth).exp(), 0.0)


class Cev(Process):
    r"""The constant elasticity of variance model (Cox 1975). For ``gamma`` below 1, zero absorbs it.

    .. math:: dX = \mu X\,dt + \sigma X^\gamma\,dW

    ``scheme="exact"`` draws the squared Bessel transition of a power of X. ``"euler"`` limits a rise just
    as zero limits a fall, so absorption adds nothing to its mean. For ``gamma`` above 1, the discounted price
    is a strict local martingale, whose mean falls.
    """

    mu: Rate = parameter("The drift rate of the price.", finite, is_rate=True)
    sigma: Value = parameter("The scale of the volatility of returns, sigma X^(gamma - 1).", nonnegative)
    gamma: Value = parameter("The power of the price in the diffusion (1 is lognormal).", nonnegative)
    n: int = grid_points()
    x0: Value | None = parameter("The price at time 0.", positive, default=1.0)
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("exact", "euler")

    @staticmethod
    def _declare(
        family: Family, scheme: str, *, mu: Expr, sigma: Expr, gamma: Expr, x0: Expr, t: Expr
    ) -> Outputs:
        h, x = family.step_size(t), family.state(x0)
        if scheme == "exact":
            family.advance(x, _exact_step(family, x, mu, sigma, gamma, t))
        else:
            deviation = return_deviation(x, sigma * h.sqrt(), gamma)
            z = _normal(family, brownian(family), x > 0, deviation, gamma, t)
            family.advance(x, euler_step(x, deviation * z, mu * h))
        return {"x": x}
