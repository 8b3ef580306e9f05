"""Geometric Brownian motion and its relatives."""

from typing import Any, Unpack

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._domain import Condition, finite, nonnegative, positive, throughout
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.engine.tracing._functions import starting_at
from torch_tensor0.modelling._curve_reading import MIDDLES
from torch_tensor0.modelling._parameters import DRIFTS, Value, default, drift_rule, vector_length
from torch_tensor0.modelling.dynamics._blocks import euler, gbm, price_drift
from torch_tensor0.modelling.dynamics._matrices import (
    MAX_DIMENSION,
    correlated_normals,
    correlation_matrix,
    root_table,
)
from torch_tensor0.processes._curves import Curve, WithCurves
from torch_tensor0.processes._process import Common, Process


class Gbm(Process):
    r"""Geometric Brownian motion (Samuelson 1965) on ``n`` points over ``[0, t]``.

    .. math:: dX = \mu X\,dt + \sigma X\,dW, \qquad \sigma \ge 0,\ X_0 > 0

    ``scheme="exact"`` sums normal increments of :math:`\ln X`. ``"euler"`` steps the level, which can turn
    negative on a coarse grid.
    """

    _domain = finite("mu") + nonnegative("sigma") + positive("x0", "t")

    def __init__(
        self,
        mu: Value,
        sigma: Value,
        n: int,
        x0: Value | None = 1.0,
        t: Value | None = 1.0,
        *,
        scheme: str | None = "exact",
        **common: Unpack[Common],
    ) -> None:
        parameters = {"mu": mu, "sigma": sigma, "x0": default(x0, 1.0), "t": default(t, 1.0)}
        super().__init__(n, parameters, self._scheme(scheme, "exact", "euler"), **common)

    @staticmethod
    def _declare(family: Family, scheme: str, *, mu: Expr, sigma: Expr, x0: Expr, t: Expr) -> Outputs:
        return {"x": gbm(family, scheme, x0, mu, sigma, family.step_size(t))}


class GbmLog(Process):
    r""":class:`Gbm` with its drift in a pricer's terms. It gives the price, not its logarithm.

    .. math:: dS = g S\,dt + \sigma S\,dW

    The drift g is ``mu``, the cost of carry ``b``, or ``r - r_f``: give just one of the three. The schemes
    are those of :class:`Gbm`.
    """

    _domain = finite(*DRIFTS) + nonnegative("sigma") + positive("s0", "t")

    def __init__(
        self,
        mu: Value | None = None,
        b: Value | None = None,
        r: Value | None = None,
        r_f: Value | None = None,
        *,
        sigma: Value,
        n: int,
        s0: Value | None = 1.0,
        t: Value | None = 1.0,
        scheme: str | None = "exact",
        **common: Unpack[Common],
    ) -> None:
        parameters = drift_rule("GbmLog", mu, b, r, r_f) | {
            "sigma": sigma,
            "s0": default(s0, 1.0),
            "t": default(t, 1.0),
        }
        super().__init__(n, parameters, self._scheme(scheme, "exact", "euler"), **common)

    @staticmethod
    def _declare(family: Family, scheme: str, *, sigma: Expr, s0: Expr, t: Expr, **drift: Expr) -> Outputs:
        return {"s": gbm(family, scheme, s0, price_drift(drift), sigma, family.step_size(t))}


class GbmIh(WithCurves):
    r"""Geometric Brownian motion whose volatility changes from step to step.

    .. math:: dX = \mu X\,dt + \sigma(t) X\,dW

    ``sigmas`` is a curve, usually ``n - 1`` values, and takes the place of ``sigma``. ``scheme="exact"`` is
    exact for a volatility that is constant within each step.
    """

    _domain = finite("mu") + nonnegative("sigma") + throughout(nonnegative("sigmas")) + positive("x0", "t")

    def __init__(
        self,
        mu: Value,
        sigma: Value,
        n: int,
        x0: Value | None = 1.0,
        t: Value | None = 1.0,
        sigmas: Curve | None = None,
        *,
        scheme: str | None = "exact",
        **common: Unpack[Common],
    ) -> None:
        volatility: dict[str, Any] = {"sigma": sigma} if sigmas is None else {"sigmas": sigmas}
        parameters = {"mu": mu, **volatility, "x0": default(x0, 1.0), "t": default(t, 1.0)}
        options = self._scheme(scheme, "exact", "euler") | {"varies": sigmas is not None}
        super().__init__(n, parameters, options, **common)

    @classmethod
    def _readings(cls, *options: Any) -> dict[str, str]:
        return {"sigmas": MIDDLES} if options[1] else {}

    @staticmethod
    def _declare(
        family: Family, scheme: str, varies: bool, *, mu: Expr, x0: Expr, t: Expr, **given: Expr
    ) -> Outputs:
        return {"x": gbm(family, scheme, x0, mu, given["sigmas" if varies else "sigma"], family.step_size(t))}


class DisplacedDiffusion(Process):
    r"""The shifted lognormal process of Rubinstein (1983). The drift acts on the shifted level too.

    .. math:: dX = (X + \beta)(\mu\,dt + \sigma\,dW), \qquad X_0 + \beta > 0

    The schemes are those of :class:`Gbm`, on :math:`X + \beta`.
    """

    _domain = (
        *finite("mu", "beta", "x0"),
        *nonnegative("sigma"),
        *positive("t"),
        Condition(("x0", "beta"), "must have a sum above 0", lambda x0, beta: x0 + beta > 0),
    )

    def __init__(
        self,
        mu: Value,
        sigma: Value,
        beta: Value,
        n: int,
        x0: Value | None = 1.0,
        t: Value | None = 1.0,
        *,
        scheme: str | None = "exact",
        **common: Unpack[Common],
    ) -> None:
        parameters = {"mu": mu, "sigma": sigma, "beta": beta, "x0": default(x0, 1.0), "t": default(t, 1.0)}
        super().__init__(n, parameters, self._scheme(scheme, "exact", "euler"), **common)

    @staticmethod
    def _declare(
        family: Family, scheme: str, *, mu: Expr, sigma: Expr, beta: Expr, x0: Expr, t: Expr
    ) -> Outputs:
        shifted = gbm(family, scheme, x0 + beta, mu, sigma, family.step_size(t))
        return {"x": starting_at(x0, shifted - beta)}


class MultiGbm(Process):
    r"""k correlated geometric Brownian motions (Glasserman 2003). One path has shape ``(k, n)``.

    .. math:: dX_i = \mu_i X_i\,dt + \sigma_i X_i\,dW_i, \qquad dW_i\,dW_j = \rho_{ij}\,dt

    ``mu``, ``sigma`` and ``x0`` have length k. ``rho`` is a correlation matrix, and may be singular. The
    schemes are those of :class:`Gbm`.
    """

    _domain = finite("mu") + nonnegative("sigma") + correlation_matrix("rho") + positive("x0", "t")

    def __init__(
        self,
        mu: Value,
        sigma: Value,
        rho: Value,
        n: int,
        x0: Value,
        t: Value | None = 1.0,
        *,
        scheme: str | None = "exact",
        **common: Unpack[Common],
    ) -> None:
        parameters = {"mu": mu, "sigma": sigma, "rho": rho, "x0": x0, "t": default(t, 1.0)}
        k = vector_length("MultiGbm", {"rho": rho}, MAX_DIMENSION)
        shapes = {"mu": (k,), "sigma": (k,), "rho": (k, k), "x0": (k,)}
        super().__init__(
            n, parameters, self._scheme(scheme, "exact", "euler") | {"assets": k}, shapes, **common
        )

    @classmethod
    def _ports(cls, *options: Any) -> tuple[Port, ...]:
        return (Port("param", "root", options[1] ** 2),)

    def _tables(self) -> Tables:
        return self._tabulate(root_table, (), "rho")

    @staticmethod
    def _declare(family: Family, scheme: str, assets: int, *, t: Expr, **given: list[Expr]) -> Outputs:
        normals = correlated_normals(family, given["root"], assets)
        rows = zip(given["x0"], given["mu"], given["sigma"], normals, strict=True)
        return {
            "x": [gbm(family, scheme, x0, mu, sigma, family.step_size(t), z) for x0, mu, sigma, z in rows]
        }


class LinearSDE(Process):
    r"""The scalar linear equation with multiplicative noise (Kloeden and Platen 1992).

    .. math:: dX = (a + b X)\,dt + c X\,dW

    ``scheme="splitting"`` adds half of :math:`a\,dt` on each side of an exact lognormal step, so X stays
    positive if a >= 0 and it starts so.
    """

    _domain = finite("a", "b", "c", "x0") + positive("t")

    def __init__(
        self,
        a: Value,
        b: Value,
        c: Value,
        n: int,
        x0: Value | None = 0.0,
        t: Value | None = 1.0,
        *,
        scheme: str | None = "splitting",
        **common: Unpack[Common],
    ) -> None:
        parameters = {"a": a, "b": b, "c": c, "x0": default(x0, 0.0), "t": default(t, 1.0)}
        super().__init__(n, parameters, self._scheme(scheme, "splitting", "euler"), **common)

    @staticmethod
    def _declare(family: Family, scheme: str, *, a: Expr, b: Expr, c: Expr, x0: Expr, t: Expr) -> Outputs:
        h = family.step_size(t)
        if scheme == "euler":
            return {"x": euler(family, x0, h, lambda x: a + b * x, lambda x: c * x)}
        x, growth = family.state(x0), ((b - c * c / 2) * h + c * h.sqrt() * family.normal()).exp()
        family.advance(x, growth * (x + a * h / 2) + a * h / 2)
        return {"x": x}
