"""The Heston model with a second asset, a stochastic rate or a stochastic correlation."""

from dataclasses import KW_ONLY
from typing import NamedTuple

from torch import Tensor

from torch_tensor0.engine.ir._arrays import Entries
from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._domain import (
    Condition,
    correlation,
    finite,
    inside_unit,
    nonnegative,
    positive,
)
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.engine.tracing._functions import dot, starting_at
from torch_tensor0.modelling._arguments import grid_points, horizon, parameter, reflection, schemes
from torch_tensor0.modelling._draft import Draft
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.modelling._rates import Rate, Rates
from torch_tensor0.modelling._source import InstantTable
from torch_tensor0.modelling.dynamics._bounded_steps import teng
from torch_tensor0.modelling.dynamics._heston_factor import Drivers, HestonFactor, heston_paths
from torch_tensor0.modelling.dynamics._matrices import (
    correlated_normals,
    correlation_matrix,
    is_correlation,
    matrix_of,
    root_source,
    root_table,
    rows_of,
)
from torch_tensor0.modelling.sources._curves import Curve, curve_argument
from torch_tensor0.processes._process import Process


class Heston2DPaths(NamedTuple):
    """``x1`` and ``x2`` are the log prices of two assets, and ``v1`` and ``v2`` their variances."""

    x1: Tensor
    v1: Tensor
    x2: Tensor
    v2: Tensor


def _four_drivers(rho: Tensor) -> Tensor:
    zz, z1w1, z1w2, z2w1, z2w2, ww = rho.unbind(-1)
    return matrix_of(
        [1, zz, z1w1, z1w2], [zz, 1, z2w1, z2w2], [z1w1, z2w1, 1, ww], [z1w2, z2w2, ww, 1], like=rho
    )


def _four_driver_root(*, rho: Tensor) -> Tables:
    return root_table(rho=_four_drivers(rho))


class Heston2D(Process):
    r"""The Heston model of two correlated assets, in **log** prices.

    .. math:: dx_i = (\mu_i - v_i / 2)\,dt + \sqrt{v_i}\,dW_i, \qquad
        dv_i = \kappa_i (\theta_i - v_i)\,dt + \sigma_i \sqrt{v_i}\,dZ_i

    ``scheme="qe"`` gives each asset the step of :class:`Heston`, on correlated normals. ``"euler"`` is full
    truncation.
    """

    x0: Value = parameter("The two log prices at time 0.", finite)
    v0: Value = parameter("The two variances at time 0.", nonnegative)
    mu: Rates = parameter("The drifts of the two prices, not of their logarithms.", finite, is_rate=True)
    theta: Value = parameter("The two long-run variances.", nonnegative)
    kappa: Value = parameter("The two speeds at which v reverts to theta.", nonnegative)
    sigma: Value = parameter("The two volatilities of variance.", nonnegative)
    rho: Value = parameter("The correlations of Z1-Z2, Z1-W1, Z1-W2, Z2-W1, Z2-W2 and W1-W2, in that order.")
    n: int = grid_points()
    t: Value | None = horizon()
    use_sym: bool | None = reflection()
    _: KW_ONLY
    scheme: str | None = schemes("qe", "euler", may_reflect=True)

    _domain = (
        Condition(
            ("rho",),
            "must make a positive semidefinite matrix",
            lambda rho: is_correlation(_four_drivers(rho)),
            is_whole=True,
            is_tabulated=True,
        ),
    )
    _sources = (InstantTable(_four_driver_root, ("rho",), Port("param", "root", 16), takes_n=False),)
    _result = Heston2DPaths

    @staticmethod
    def _prepare(draft: Draft) -> None:
        draft.set_shape((2,), "x0", "v0", "mu", "theta", "kappa", "sigma")
        draft.set_shape((6,), "rho")

    @staticmethod
    def _declare(family: Family, scheme: str, *, t: Expr, **given: Entries) -> Outputs:
        h = family.step_size(t)
        root = rows_of(given["root"], 4)
        normals = correlated_normals(family, given["root"], 4, ("v1", "v2", "x1", "x2"))
        outputs = {}
        for i in range(2):
            x0, v0, mu, theta, kappa, sigma = (
                given[name][i] for name in ("x0", "v0", "mu", "theta", "kappa", "sigma")
            )
            factor = HestonFactor(kappa, kappa * theta, sigma, dot(root[i], root[2 + i]), v0, h)
            step = factor.square_root(family, scheme, drivers=Drivers(normals[i], normals[2 + i]))
            outputs[f"x{i + 1}"] = x0 + family.running_sum(mu * h + step.log_return)
            outputs[f"v{i + 1}"] = step.variance
        return outputs


class HybridPaths(NamedTuple):
    """``s`` is the price, ``v`` its variance, ``r`` the short rate, ``u`` the rate's second factor, and
    ``integral`` the integral of r from time 0.
    """

    s: Tensor
    v: Tensor
    r: Tensor
    u: Tensor
    integral: Tensor


class HestonHullWhite2F(Process):
    r"""The Heston model under a two-factor Hull-White rate (Grzelak, Oosterlee and van Weeren 2011).

    .. math:: dS / S = r\,dt + \sqrt{v}\,dW_x, \qquad
        dv = \kappa (\theta - v)\,dt + \sigma \sqrt{v}\,dW_v, \qquad
        dr = (\theta_r(t) + u - a r)\,dt + \sigma_1\,dW_r, \qquad du = -b u\,dt + \sigma_2\,dW_u

    The price takes the same integral of r that is reported, so ``exp(-integral) * s`` is a martingale on any
    grid. ``scheme="qe"`` steps the price and v as :class:`Heston` does, and ``"euler"`` by full truncation.
    The rates take Euler steps under both.
    """

    kappa: Value = parameter("The speed at which v reverts to theta.", nonnegative)
    theta: Value = parameter("The long-run variance.", nonnegative)
    sigma: Value = parameter("The volatility of variance.", nonnegative)
    theta_r: Curve = curve_argument("The drift of the short rate where r and u are 0.")
    a: Value = parameter("The speed at which the short rate reverts.", finite)
    sigma1: Value = parameter("The volatility of the short rate.", nonnegative)
    sigma2: Value = parameter("The volatility of u.", nonnegative)
    b: Value = parameter("The speed at which u reverts to 0, where it starts.", finite)
    rho: Value = parameter("The 4 x 4 correlation matrix of the drivers of S, v, r and u.")
    n: int = grid_points()
    s0: Value = parameter("The price at time 0.", positive)
    v0: Value = parameter("The variance at time 0.", nonnegative)
    r0: Value | None = parameter("The short rate at time 0.", finite, default=0.0)
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("qe", "euler")

    _domain = correlation_matrix("rho")
    _sources = (root_source("rho", 4),)
    _result = HybridPaths

    @staticmethod
    def _prepare(draft: Draft) -> None:
        draft.set_shape((4, 4), "rho")

    @staticmethod
    def _declare(family: Family, scheme: str, *, root: Entries, kappa: Expr, **given: Expr) -> Outputs:
        h = family.step_size(given["t"])
        zx, zv, zr, zu = correlated_normals(family, root, 4, ("s", "v", "r", "u"))
        rho = dot(*rows_of(root, 4)[:2])
        factor = HestonFactor(kappa, kappa * given["theta"], given["sigma"], rho, given["v0"], h)
        step = factor.square_root(family, scheme, drivers=Drivers(zv, zx))
        r, u = family.state(given["r0"]), family.state(0.0)
        moved = r + ((given["theta_r"] + u - given["a"] * r) * h + given["sigma1"] * h.sqrt() * zr)
        family.advance_all([r, u], [moved, u + (-given["b"] * h * u + given["sigma2"] * h.sqrt() * zu)])
        integral = family.running_sum(h / 2 * (r + moved))
        s = given["s0"] * (integral + family.running_sum(step.log_return)).exp()
        return {"s": s, "v": step.variance, "r": r, "u": u, "integral": integral}


class CorrelationPaths(NamedTuple):
    """``s`` is the price, ``v`` its variance, and ``rho`` the correlation of their drivers."""

    s: Tensor
    v: Tensor
    rho: Tensor


class HestonStochCorr(Process):
    r"""The Heston model with a stochastic correlation (Teng, Ehrhardt and Gunther 2016).

    .. math:: dS / S = r\,dt + \sqrt{v}\left(\rho\,dW_v + q\,dW_\rho + \sqrt{1 - \rho^2 - q^2}\,dW_x\right)

    The variance v is a square-root process, and the correlation rho a :class:`TengSCP`. ``scheme="qe"`` is
    the step of :class:`Heston` with the correlation at its start. ``"euler"`` is full truncation.
    """

    r: Rate = parameter("The interest rate, which is the drift of the price.", finite, is_rate=True)
    s0: Value = parameter("The price at time 0.", positive)
    v0: Value = parameter("The variance at time 0.", nonnegative)
    kappa_v: Value = parameter("The speed at which v reverts to mu_v.", nonnegative)
    mu_v: Value = parameter("The long-run variance.", nonnegative)
    sigma_v: Value = parameter("The volatility of variance.", nonnegative)
    rho0: Value = parameter("The correlation rho at time 0.", inside_unit)
    kappa_r: Value = parameter("The speed at which rho reverts to mu_r.", positive)
    mu_r: Value = parameter("The long-run mean of rho.", inside_unit)
    sigma_r: Value = parameter("The volatility of atanh(rho).", nonnegative)
    rho2: Value = parameter("q, the correlation of S with rho, cut back where the root fails.", correlation)
    n: int = grid_points()
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("qe", "euler")

    _result = CorrelationPaths

    @staticmethod
    def _declare(
        family: Family, scheme: str, *, kappa_v: Expr, rho0: Expr, rho2: Expr, **given: Expr
    ) -> Outputs:
        h = family.step_size(given["t"])
        zv, zx, zc = (family.normal() for _ in range(3))
        rho = teng(family, rho0, given["kappa_r"], given["mu_r"], given["sigma_r"], h, zc)
        room = ((1 - rho) * (1 + rho)).sqrt()
        q = rho2.clamp(-room, room)
        z = rho * zv + q * zc + ((room - q) * (room + q)).sqrt() * zx
        factor = HestonFactor(kappa_v, kappa_v * given["mu_v"], given["sigma_v"], rho, given["v0"], h)
        step = factor.square_root(family, scheme, drivers=Drivers(zv, z))
        paths = heston_paths(family, given["s0"], given["r"] * h, step)
        return {**paths, "rho": starting_at(rho0, rho)}
