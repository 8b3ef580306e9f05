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
from torch_tensor0.modelling.sources._grids import UncompensatedGrid
from torch_tensor0.processes._process import Process


class TransformedOU(Process):
    r"""A correlation f(X) in (-1, 1), where X is an :class:`Ou` process (Teng, Ehrhardt and Gunther 2016).

    .. math:: dX = \kappa (\mu - X)\,dt + \sigma\,dW, \qquad f(X_0) = \rho_0

    ``transform`` is ``"tanh"``, or ``"arctan"`` for :math:`f(x) = (2/\pi) \arctan(\pi x / 2)`. ``mu`` is the
    level of X, not of the correlation.
    """

    kappa: Value = parameter("TODO", finite)
    mu: Value = parameter("TODO", finite)
    sigma: Value = parameter("TODO", nonnegative)
    rho0: Value = parameter("TODO", inside_unit)
    transform: str = choice("TODO", "tanh", "arctan")
    n: int = grid_points()
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("exact", "euler")

    @staticmethod
    def _declare(
        family: Family, scheme: str, transform: str, *, kappa: Expr, rho0: Expr, **given: Expr
    ) -> Outputs:
        quarter = math.pi / 2
        start = (
            atanh(rho0)
            if transform == "tanh"
            else (quarter * rho0).sin() / (quarter * (quarter * rho0).cos())
        )
        x = ou(
            family, scheme, start, kappa * given["mu"], kappa, given["sigma"], family.step_size(given["t"])
        )
        return {"rho": starting_at(rho0, x.tanh() if transform == "tanh" else (quarter * x).atan() / quarter)}


class VanEmmerich(Process):
    r"""The correlation process of van Emmerich (2006), on ``[-1, 1]``, with speed ``kappa`` and mean ``mu``.

    .. math:: d\rho = \kappa (\mu - \rho)\,dt + \sigma \sqrt{1 - \rho^2}\,dW

    :math:`(1 + \rho) / 2` is a :class:`Jacobi` process, whose schemes it has.
    """

    kappa: Value = parameter("TODO", positive)
    mu: Value = parameter("TODO", inside_unit)
    sigma: Value = parameter("TODO", positive)
    rho0: Value = parameter("TODO", correlation)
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
    r"""The correlation tanh X of Teng, Ehrhardt and Gunther (2016), by Euler steps of X.

    .. math:: dX = \kappa (\mu - \tanh X)\,dt + \sigma\,dW, \qquad \tanh X_0 = \rho_0

    Its long-run mean is ``mu``.
    """

    kappa: Value = parameter("TODO", positive)
    mu: Value = parameter("TODO", inside_unit)
    sigma: Value = parameter("TODO", nonnegative)
    rho0: Value = parameter("TODO", inside_unit)
    n: int = grid_points()
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("euler")

    @staticmethod
    def _declare(
        family: Family, scheme: str, *, kappa: Expr, mu: Expr, sigma: Expr, rho0: Expr, t: Expr
    ) -> Outputs:
        return {
            "rho": starting_at(
                rho0, teng(family, rho0, kappa, mu, sigma, family.step_size(t), family.normal())
            )
        }
