"""Stochastic correlations."""

import math
from dataclasses import KW_ONLY

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.tracing._domain import correlation, finite, inside_unit, nonnegative, positive
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.engine.tracing._functions import atanh, starting_at
from torch_tensor0.modelling._arguments import choice, grid_points, horizon, parameter, schemes
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.modelling._source import Options, Source
from torch_tensor0.modelling.dynamics._blocks import ou
from torch_tensor0.modelling.dynamics._bounded_steps import jacobi, teng
from torch_tensor0.modelling.dynamics._drivers import brownian
from torch_tensor0.modelling.sources._grids import UncompensatedGrid
from torch_tensor0.processes._process import Process


class TransformedOU(Process):
    r"""A correlation f(X) that transforms an Ornstein-Uhlenbeck process X (Teng, Ehrhardt and Gunther 2016).

    .. math:: dX = \kappa (\mu - X)\,dt + \sigma\,dW, \qquad f(X_0) = \rho_0

    Returns:
        ``sample_par(m)`` gives the correlation f(X), in (-1, 1), as a tensor of shape ``(m, n)``.
    """

    kappa: Value = parameter("The speed at which X reverts to mu.", finite)
    mu: Value = parameter("The long-run level of X, not of the correlation.", finite)
    sigma: Value = parameter("The volatility of X.", nonnegative)
    rho0: Value = parameter("The correlation at time 0.", inside_unit)
    transform: str = choice('f: ``"tanh"``, or ``"arctan"`` for (2/pi) arctan(pi x / 2).', "tanh", "arctan")
    n: int = grid_points()
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("exact", "euler")

    @staticmethod
    def _declare(
        family: Family,
        scheme: str,
        transform: str,
        *,
        kappa: Expr,
        mu: Expr,
        sigma: Expr,
        rho0: Expr,
        t: Expr,
    ) -> Outputs:
        quarter = math.pi / 2
        angle = quarter * rho0
        start = atanh(rho0) if transform == "tanh" else angle.sin() / (quarter * angle.cos())
        x = ou(family, scheme, start, kappa * mu, kappa, sigma, family.step_size(t))
        return {"rho": starting_at(rho0, x.tanh() if transform == "tanh" else (quarter * x).atan() / quarter)}


class VanEmmerich(Process):
    r"""The stochastic correlation of van Emmerich (2006), on ``[-1, 1]``.

    .. math:: d\rho = \kappa (\mu - \rho)\,dt + \sigma \sqrt{1 - \rho^2}\,dW

    :math:`(1 + \rho) / 2` is a :class:`Jacobi` process, whose schemes it has.
    """

    kappa: Value = parameter("The speed at which the correlation reverts to mu.", positive)
    mu: Value = parameter("The long-run mean of the correlation.", inside_unit)
    sigma: Value = parameter("The volatility of the correlation where that is 0.", positive)
    rho0: Value = parameter("The correlation at time 0.", correlation)
    n: int = grid_points()
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("euler", "beta")

    @staticmethod
    def _sources(options: Options) -> list[Source]:
        return [UncompensatedGrid()] if options["scheme"] == "beta" else []

    @staticmethod
    def _declare(
        family: Family, scheme: str, *, kappa: Expr, mu: Expr, sigma: Expr, rho0: Expr, t: Expr
    ) -> Outputs:
        x = jacobi(family, scheme, (1 + rho0) / 2, kappa * (1 + mu) / 2, kappa, sigma, family.step_size(t))
        return {"rho": starting_at(rho0, 2 * x - 1)}


class TengSCP(Process):
    r"""The stochastic correlation tanh X of Teng, Ehrhardt and Gunther (2016), by Euler steps of X.

    .. math:: dX = \kappa (\mu - \tanh X)\,dt + \sigma\,dW, \qquad \tanh X_0 = \rho_0

    Returns:
        ``sample_par(m)`` gives the correlation tanh X as a tensor of shape ``(m, n)``.
    """

    kappa: Value = parameter("The speed of mean reversion.", positive)
    mu: Value = parameter("The long-run mean of the correlation.", inside_unit)
    sigma: Value = parameter("The volatility of X.", nonnegative)
    rho0: Value = parameter("The correlation at time 0.", inside_unit)
    n: int = grid_points()
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("euler")

    @staticmethod
    def _declare(family: Family, *, kappa: Expr, mu: Expr, sigma: Expr, rho0: Expr, t: Expr) -> Outputs:
        rho = teng(family, rho0, kappa, mu, sigma, family.step_size(t), brownian(family))
        return {"rho": starting_at(rho0, rho)}
