"""Stochastic correlations."""

import math
from typing import Unpack

from torch_tensor0.engine.ir._compensation import needs_compensation
from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.tracing._domain import correlation, finite, inside_unit, nonnegative, positive
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.engine.tracing._functions import atanh, starting_at
from torch_tensor0.modelling._parameters import Value, choose, default
from torch_tensor0.modelling.dynamics._blocks import ou
from torch_tensor0.processes._population import jacobi
from torch_tensor0.processes._process import Common, Process
from torch_tensor0.processes._wide_walk import WideWalk


class TransformedOU(Process):
    r"""A correlation f(X) in (-1, 1), where X is an :class:`Ou` process (Teng, Ehrhardt and Gunther 2016).

    .. math:: dX = \kappa (\mu - X)\,dt + \sigma\,dW, \qquad f(X_0) = \rho_0

    ``transform`` is ``"tanh"``, or ``"arctan"`` for :math:`f(x) = (2/\pi) \arctan(\pi x / 2)`. ``mu`` is the
    level of X, not of the correlation.
    """

    _domain = finite("kappa", "mu") + nonnegative("sigma") + inside_unit("rho0") + positive("t")

    def __init__(
        self,
        kappa: Value,
        mu: Value,
        sigma: Value,
        rho0: Value,
        transform: str,
        n: int,
        t: Value | None = 1.0,
        *,
        scheme: str | None = "exact",
        **common: Unpack[Common],
    ) -> None:
        parameters = {"kappa": kappa, "mu": mu, "sigma": sigma, "rho0": rho0, "t": default(t, 1.0)}
        options = self._scheme(scheme, "exact", "euler")
        options["transform"] = choose("TransformedOU", "transform", transform, ("tanh", "arctan"))
        super().__init__(n, parameters, options, **common)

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


class VanEmmerich(WideWalk):
    r"""The correlation process of van Emmerich (2006), on ``[-1, 1]``, with speed ``kappa`` and mean ``mu``.

    .. math:: d\rho = \kappa (\mu - \rho)\,dt + \sigma \sqrt{1 - \rho^2}\,dW

    :math:`(1 + \rho) / 2` is a :class:`Jacobi` process, whose schemes it has.
    """

    _domain = positive("kappa", "sigma", "t") + inside_unit("mu") + correlation("rho0")

    def __init__(
        self,
        kappa: Value,
        mu: Value,
        sigma: Value,
        rho0: Value,
        n: int,
        t: Value | None = 1.0,
        *,
        scheme: str | None = "euler",
        **common: Unpack[Common],
    ) -> None:
        parameters = {"kappa": kappa, "mu": mu, "sigma": sigma, "rho0": rho0, "t": default(t, 1.0)}
        super().__init__(n, parameters, self._scheme(scheme, "euler", "beta"), **common)

    def _walks_in_float64(self) -> bool:
        # A beta step is a ratio of two large gamma draws, whose rounding does not average out.
        return self._options["scheme"] == "beta" and needs_compensation(self.n, self.dtype)

    @staticmethod
    def _declare(
        family: Family, scheme: str, *, kappa: Expr, mu: Expr, sigma: Expr, rho0: Expr, t: Expr
    ) -> Outputs:
        x = jacobi(family, scheme, (1 + rho0) / 2, kappa * (1 + mu) / 2, kappa, sigma, family.step_size(t))
        return {"rho": starting_at(rho0, 2 * x - 1)}


def teng(family: Family, rho0: Expr, kappa: Expr, mu: Expr, sigma: Expr, h: Expr, z: Expr) -> Expr:
    x = family.state(atanh(rho0))
    family.advance(x, x + (kappa * h * (mu - x.tanh()) + sigma * h.sqrt() * z))
    return x.tanh()


class TengSCP(Process):
    r"""The correlation tanh X of Teng, Ehrhardt and Gunther (2016), by Euler steps of X.

    .. math:: dX = \kappa (\mu - \tanh X)\,dt + \sigma\,dW, \qquad \tanh X_0 = \rho_0

    Its long-run mean is ``mu``.
    """

    _domain = positive("kappa", "t") + nonnegative("sigma") + inside_unit("mu", "rho0")

    def __init__(
        self,
        kappa: Value,
        mu: Value,
        sigma: Value,
        rho0: Value,
        n: int,
        t: Value | None = 1.0,
        *,
        scheme: str | None = "euler",
        **common: Unpack[Common],
    ) -> None:
        parameters = {"kappa": kappa, "mu": mu, "sigma": sigma, "rho0": rho0, "t": default(t, 1.0)}
        super().__init__(n, parameters, self._scheme(scheme, "euler"), **common)

    @staticmethod
    def _declare(
        family: Family, scheme: str, *, kappa: Expr, mu: Expr, sigma: Expr, rho0: Expr, t: Expr
    ) -> Outputs:
        return {
            "rho": starting_at(
                rho0, teng(family, rho0, kappa, mu, sigma, family.step_size(t), family.normal())
            )
        }
