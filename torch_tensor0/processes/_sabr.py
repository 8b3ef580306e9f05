"""Models whose volatility is lognormal."""

from dataclasses import KW_ONLY
from typing import Any, NamedTuple

from torch import Tensor

from torch_tensor0.engine.ir._arrays import Entries, total
from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._spectra import counting
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._domain import (
    Condition,
    correlation,
    finite,
    nonnegative,
    positive,
    probability,
    rising,
    throughout,
)
from torch_tensor0.engine.tracing._family import Family, Outputs, discrete
from torch_tensor0.engine.tracing._functions import power, with_slopes_of
from torch_tensor0.modelling._arguments import grid_points, horizon, parameter, schemes
from torch_tensor0.modelling._draft import Draft
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.modelling._rates import Rate
from torch_tensor0.modelling._source import Table
from torch_tensor0.modelling.dynamics._absorption import euler_step, return_deviation, skewed_step, steadied
from torch_tensor0.modelling.dynamics._blocks import complement, correlated_pair, phi
from torch_tensor0.modelling.dynamics._drivers import brownian, orthogonal
from torch_tensor0.modelling.dynamics._heston_factor import FactorStep, HestonPaths, heston_paths
from torch_tensor0.modelling.sources._curves import Curve, interpolate
from torch_tensor0.modelling.sources._forward_variance import (
    forward_variance_argument,
    forward_volatilities,
    require_one_level,
)
from torch_tensor0.processes._process import Process

_MAX_KNOTS = 4096
# A knot this close to a grid point, in steps, counts as on it.
_KNOT_TOLERANCE = 1e-4


class SabrPaths(NamedTuple):
    """``f`` is the forward, and ``v`` its volatility, not a variance."""

    f: Tensor
    v: Tensor


def _sabr(
    family: Family,
    scheme: str,
    *,
    nu: Expr,
    beta: Expr,
    rho: Expr,
    absorbs: Expr,
    f0: Expr,
    v0: Expr,
    t: Expr,
) -> Outputs:
    h, f, v = family.step_size(t), family.state(f0), family.state(v0)
    scale, spread = v * h.sqrt(), nu * h.sqrt()
    deviation = return_deviation(f, scale, beta)
    loading = (beta - 1) * deviation
    first = brownian(family)
    z_volatility, z_own = steadied(
        family,
        [first, orthogonal(family, first, rho)],
        loadings=[spread + rho * loading, complement(rho) * loading],
        deviation=deviation,
        elasticity=beta,
        can_be_absorbed=absorbs & (f > 0),
        steps_left=(t - family.time(t)) / h,
    )
    z, shock = rho * z_volatility + complement(rho) * z_own, spread * z_volatility
    if scheme == "euler":
        family.advance(v, v + v * shock)
        moved = euler_step(f, deviation * z)
    else:
        family.advance(v, v * (shock - nu * nu * h / 2).exp())
        moved = skewed_step(f, deviation, beta, z)
    # Nothing absorbs only at a beta of 0, where the power is 1 but still has a slope in beta.
    family.advance(f, absorbs.where(moved, f + with_slopes_of(scale, scale * power(f, beta)) * z))
    return {"f": f, "v": v}


class Sabr(Process):
    r"""The SABR model (Hagan, Kumar, Lesniewski and Woodward 2002).

    .. math:: dF = v F^\beta\,dW_1, \qquad dv = \alpha v\,dW_2, \qquad dW_1\,dW_2 = \rho\,dt

    Zero absorbs F unless ``beta`` is 0. ``scheme="lognormal"`` steps v exactly, and holds it over each step
    of F, which goes from normal at a ``beta`` of 0 to lognormal at 1. ``"euler"`` steps both levels. Under
    both, F keeps its mean on any grid. At a ``beta`` of 1 with ``rho`` above 0, the model's own F is a strict
    local martingale, whose mean falls.

    Example:
        >>> from torch_tensor0.processes import Sabr
        >>> f, v = Sabr(alpha=0.4, beta=0.5, rho=-0.3, n=13, f0=1.0, v0=0.2, seed=0).sample_par(1000)
        >>> f.shape
        torch.Size([1000, 13])
    """

    alpha: Value = parameter("The volatility of volatility. The paper's alpha is v0.", nonnegative)
    beta: Value = parameter("The elasticity: the power of F in its noise.", probability)
    rho: Value = parameter("The correlation of the drivers of the forward and of v.", correlation)
    n: int = grid_points()
    f0: Value | None = parameter("The forward at time 0.", finite, default=1.0)
    v0: Value | None = parameter("The volatility at time 0, not a variance.", nonnegative, default=1.0)
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("lognormal", "euler")

    _domain = (
        Condition(
            ("f0", "beta"), "must have f0 >= 0, unless beta is 0", lambda f0, beta: (beta == 0) | (f0 >= 0)
        ),
    )
    _result = SabrPaths

    @staticmethod
    def _declare(
        family: Family, scheme: str, *, alpha: Expr, beta: Expr, rho: Expr, f0: Expr, v0: Expr, t: Expr
    ) -> Outputs:
        return _sabr(family, scheme, nu=alpha, beta=beta, rho=rho, absorbs=beta > 0, f0=f0, v0=v0, t=t)


def _buckets(n: int, *, knots: Tensor, t: Tensor, **pieces: Tensor) -> Tables:
    starts = t.unsqueeze(-1) * (counting(0, n - 1, t) + _KNOT_TOLERANCE) / max(n - 1, 1)
    bucket = (knots.unsqueeze(-2) <= starts.unsqueeze(-1)).sum(-1).to(t.dtype)
    curves = {f"{name}_curve": interpolate(values.unsqueeze(-2), bucket) for name, values in pieces.items()}
    return {**curves, "absorbs": (pieces["beta"] > 0).any(-1, keepdim=True)}


class MultifactorSabr(Process):
    r"""The SABR model with parameters that are piecewise constant in time. It has one volatility factor.

    .. math:: dF = v F^{\beta(t)}\,dW_1, \qquad dv = \nu(t)\,v\,dW_2, \qquad dW_1\,dW_2 = \rho(t)\,dt

    A step takes the parameters that hold at its start. Zero absorbs F unless every beta is 0. :class:`Sabr`
    explains the schemes.
    """

    knots: Value = parameter("The K increasing times that divide time into K + 1 periods.")
    beta: Value = parameter("The power of F in its noise, for each period.", probability)
    rho: Value = parameter("The correlation of the drivers of F and v, for each period.", correlation)
    nu: Value = parameter("The volatility of volatility, for each period.", nonnegative)
    n: int = grid_points()
    f0: Value | None = parameter("The forward at time 0.", finite, default=1.0)
    v0: Value | None = parameter("The volatility at time 0, not a variance.", nonnegative, default=1.0)
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("lognormal", "euler")

    _domain = (
        *rising("knots"),
        Condition(
            ("f0", "beta"),
            "must have f0 >= 0, unless every beta is 0",
            lambda f0, beta: (beta == 0).all(-1) | (f0 >= 0),
            is_whole=True,
        ),
    )
    _sources = (
        Table(
            _buckets,
            ("knots", "t", "beta", "rho", "nu"),
            *[Port("curve", f"{name}_curve") for name in ("nu", "beta", "rho")],
            Port("param", "absorbs", 1),
        ),
    )
    _result = SabrPaths

    @staticmethod
    def _prepare(draft: Draft) -> None:
        count = draft.length_of("knots", most=_MAX_KNOTS, fewest=0)
        draft.set_shape((count,), "knots")
        draft.set_shape((count + 1,), "beta", "rho", "nu")

    @staticmethod
    def _declare(
        family: Family, scheme: str, *, knots: Entries, f0: Expr, v0: Expr, t: Expr, **given: Any
    ) -> Outputs:
        pieces = {name: given[f"{name}_curve"] for name in ("nu", "beta", "rho")}
        t = discrete(t, t, total(knots.array)) if knots else t
        return _sabr(family, scheme, **pieces, absorbs=given["absorbs"][0] > 0, f0=f0, v0=v0, t=t)


class Bergomi(Process):
    r"""The one-factor model of Bergomi (2005).

    .. math:: dS = r S\,dt + \sqrt{v}\,S\,dW_1, \qquad
        v = \xi_0(t) \exp(\nu X - \nu^2\,\mathrm{Var}\,X / 2), \qquad dX = -\kappa X\,dt + dW_2

    ``scheme="exact"`` draws X jointly with its driver, and ``"euler"`` steps it. Both hold v over each step
    of the log price. The forward variance is ``xi0``, or else ``v0 ** 2`` at all times.
    """

    nu: Value = parameter("The volatility of the logarithm of the variance.", nonnegative)
    r: Rate = parameter("The interest rate, which is the drift of the price.", finite, is_rate=True)
    rho: Value = parameter("The correlation of the drivers of the price and its variance.", correlation)
    n: int = grid_points()
    v0: Value | None = parameter("The volatility at time 0: v starts at v0 ** 2.", nonnegative, default=1.0)
    s0: Value | None = parameter("The price at time 0.", positive, default=100.0)
    t: Value | None = horizon()
    kappa: Value | None = parameter("The speed at which X reverts to 0.", finite, default=0.0)
    _: KW_ONLY
    scheme: str | None = schemes("exact", "euler")
    xi0: Curve | None = forward_variance_argument(default=None)

    _domain = throughout(nonnegative("xi0"))
    _prepare = staticmethod(require_one_level)
    _result = HestonPaths

    @staticmethod
    def _declare(family: Family, scheme: str, *, nu: Expr, kappa: Expr, **given: Expr) -> Outputs:
        h = family.step_size(given["t"])
        driver, z = correlated_pair(family, given["rho"])
        span, variance = (h, h) if scheme == "euler" else (phi(kappa, h), phi(2 * kappa, h))
        first, reached = forward_volatilities(given)
        x, x_variance, volatility = family.state(0.0), family.state(0.0), family.state(first)
        change = -kappa * span * x + span / h.sqrt() * driver
        if scheme == "exact":
            change = change + (variance - span * span / h).max(0).sqrt() * family.normal()
        moved = [x + change, x_variance + (variance - kappa * span * (2 - kappa * span) * x_variance)]
        family.advance_all(
            [x, x_variance, volatility],
            [*moved, reached * (nu / 2 * moved[0] - nu * nu / 4 * moved[1]).exp()],
        )
        v = volatility * volatility
        step = FactorStep(v, -h / 2 * v + h.sqrt() * (volatility * z))
        return heston_paths(family, given["s0"], given["r"] * h, step)
