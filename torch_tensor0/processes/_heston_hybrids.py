"""The Heston model with a second asset, a stochastic rate or a stochastic correlation."""

from typing import Any, ClassVar, NamedTuple, Unpack

from torch import Tensor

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
from torch_tensor0.modelling._curve_reading import MIDDLES
from torch_tensor0.modelling._parameters import Value, default
from torch_tensor0.modelling.dynamics._heston_factor import Drivers, HestonFactor, heston_paths
from torch_tensor0.modelling.dynamics._matrices import (
    correlated_normals,
    correlation_matrix,
    is_correlation,
    matrix_of,
    root_table,
    rows_of,
)
from torch_tensor0.processes._correlation import teng
from torch_tensor0.processes._curves import Curve, WithCurves
from torch_tensor0.processes._process import Common, Process


class Heston2DPaths(NamedTuple):
    """Two log prices, each with its variance."""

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
    r"""Two correlated :class:`Heston` assets. Gives ``(x1, v1, x2, v2)``, where each x is a **log** price.

    .. math:: dx_i = (\mu_i - v_i / 2)\,dt + \sqrt{v_i}\,dW_i, \qquad
        dv_i = \kappa_i (\theta_i - v_i)\,dt + \sigma_i \sqrt{v_i}\,dZ_i

    The first six arguments are pairs, and ``v0`` holds variances. ``rho`` lists the correlations of (Z1, Z2),
    (Z1, W1), (Z1, W2), (Z2, W1), (Z2, W2) and (W1, W2).

    ``scheme="qe"``, the default, gives each asset the step of :class:`Heston`, on correlated normals.
    ``"euler"`` is full truncation.
    """

    _domain = (
        *finite("x0", "mu"),
        *nonnegative("v0", "theta", "kappa", "sigma"),
        *positive("t"),
        Condition(
            ("rho",),
            "must make a positive semidefinite matrix",
            lambda rho: is_correlation(_four_drivers(rho)),
            is_whole=True,
        ),
    )
    _result = Heston2DPaths

    def __init__(
        self,
        x0: Value,
        v0: Value,
        mu: Value,
        theta: Value,
        kappa: Value,
        sigma: Value,
        rho: Value,
        n: int,
        t: Value | None = 1.0,
        use_sym: bool | None = False,
        *,
        scheme: str | None = None,
        **common: Unpack[Common],
    ) -> None:
        pairs = {"x0": x0, "v0": v0, "mu": mu, "theta": theta, "kappa": kappa, "sigma": sigma}
        shapes = {name: (2,) for name in pairs} | {"rho": (6,)}
        options = self._scheme(scheme, "qe", "euler", use_sym=use_sym)
        super().__init__(n, pairs | {"rho": rho, "t": default(t, 1.0)}, options, shapes, **common)

    @classmethod
    def _ports(cls, *options: Any) -> tuple[Port, ...]:
        return (Port("param", "root", 16),)

    def _tables(self) -> Tables:
        return self._tabulate(_four_driver_root, (), "rho")

    @staticmethod
    def _declare(family: Family, scheme: str, *, t: Expr, **given: list[Expr]) -> Outputs:
        h, normals, outputs = family.step_size(t), correlated_normals(family, given["root"], 4), {}
        root = rows_of(given["root"], 4)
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
    """The price, its variance, the short rate, that rate's second factor, and its integral from time 0."""

    s: Tensor
    v: Tensor
    r: Tensor
    u: Tensor
    integral: Tensor


class HestonHullWhite2F(WithCurves):
    r""":class:`Heston` under the rate of :class:`HullWhite2F` (Grzelak, Oosterlee and van Weeren 2011).

    .. math:: dS / S = r\,dt + \sqrt{v}\,dW_x, \qquad
        dr = (\theta_r(t) + u - a r)\,dt + \sigma_1\,dW_r, \qquad du = -b u\,dt + \sigma_2\,dW_u

    It gives ``(s, v, r, u, integral)``. ``theta_r`` is a curve, ``v0`` a variance, and ``rho`` the
    correlation matrix of the drivers of price, v, r and u. The price takes the same integral of r that is
    reported, so ``exp(-integral) * s`` is a martingale on any grid.

    ``scheme="qe"``, the default, steps the price and v as :class:`Heston` does, and ``"euler"`` by full
    truncation. The rates take Euler steps under both.
    """

    _domain = (
        *nonnegative("kappa", "theta", "sigma", "sigma1", "sigma2", "v0"),
        *finite("a", "b", "r0"),
        *correlation_matrix("rho"),
        *positive("s0", "t"),
    )
    _curves: ClassVar = {"theta_r": MIDDLES}
    _result = HybridPaths

    def __init__(
        self,
        kappa: Value,
        theta: Value,
        sigma: Value,
        theta_r: Curve,
        a: Value,
        sigma1: Value,
        sigma2: Value,
        b: Value,
        rho: Value,
        n: int,
        s0: Value,
        v0: Value,
        r0: Value | None = 0.0,
        t: Value | None = 1.0,
        *,
        scheme: str | None = "qe",
        **common: Unpack[Common],
    ) -> None:
        parameters = {"kappa": kappa, "theta": theta, "sigma": sigma, "theta_r": theta_r, "a": a}
        parameters |= {"sigma1": sigma1, "sigma2": sigma2, "b": b, "rho": rho, "s0": s0, "v0": v0}
        parameters |= {"r0": default(r0, 0.0), "t": default(t, 1.0)}
        super().__init__(n, parameters, self._scheme(scheme, "qe", "euler"), {"rho": (4, 4)}, **common)

    @classmethod
    def _ports(cls, *options: Any) -> tuple[Port, ...]:
        return (*super()._ports(*options), Port("param", "root", 16))

    def _tables(self) -> Tables:
        return {**super()._tables(), **self._tabulate(root_table, (), "rho")}

    @staticmethod
    def _declare(family: Family, scheme: str, *, root: list[Expr], kappa: Expr, **given: Expr) -> Outputs:
        h, (zx, zv, zr, zu) = family.step_size(given["t"]), correlated_normals(family, root, 4)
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
    """The price, its variance, and the correlation of their drivers."""

    s: Tensor
    v: Tensor
    rho: Tensor


class HestonStochCorr(Process):
    r""":class:`Heston` whose correlation is a :class:`TengSCP` (Teng, Ehrhardt and Gunther 2016).

    .. math:: dS / S = r\,dt + \sqrt{v}\left(\rho\,dW_v + q\,dW_\rho + \sqrt{1 - \rho^2 - q^2}\,dW_x\right)

    Gives ``(s, v, rho)``. The arguments that end in ``_v`` are the speed, level and volatility of the
    variance v, and those in ``_r`` of the correlation. q is ``rho2``, cut back where the root would fail.

    ``scheme="qe"``, the default, is the step of :class:`Heston` with the correlation at its start.
    ``"euler"`` is full truncation.
    """

    _domain = (
        *finite("r"),
        *nonnegative("v0", "kappa_v", "mu_v", "sigma_v", "sigma_r"),
        *inside_unit("rho0", "mu_r"),
        *correlation("rho2"),
        *positive("s0", "kappa_r", "t"),
    )
    _result = CorrelationPaths

    def __init__(
        self,
        r: Value,
        s0: Value,
        v0: Value,
        kappa_v: Value,
        mu_v: Value,
        sigma_v: Value,
        rho0: Value,
        kappa_r: Value,
        mu_r: Value,
        sigma_r: Value,
        rho2: Value,
        n: int,
        t: Value | None = 1.0,
        *,
        scheme: str | None = "qe",
        **common: Unpack[Common],
    ) -> None:
        parameters = {"r": r, "s0": s0, "v0": v0, "kappa_v": kappa_v, "mu_v": mu_v, "sigma_v": sigma_v}
        parameters |= {"rho0": rho0, "kappa_r": kappa_r, "mu_r": mu_r, "sigma_r": sigma_r, "rho2": rho2}
        super().__init__(
            n, parameters | {"t": default(t, 1.0)}, self._scheme(scheme, "qe", "euler"), **common
        )

    @staticmethod
    def _declare(
        family: Family, scheme: str, *, kappa_v: Expr, rho0: Expr, rho2: Expr, **given: Expr
    ) -> Outputs:
        h, (zv, zx, zc) = family.step_size(given["t"]), (family.normal() for _ in range(3))
        rho = teng(family, rho0, given["kappa_r"], given["mu_r"], given["sigma_r"], h, zc)
        room = ((1 - rho) * (1 + rho)).sqrt()
        q = rho2.clamp(-room, room)
        z = rho * zv + q * zc + ((room - q) * (room + q)).sqrt() * zx
        factor = HestonFactor(kappa_v, kappa_v * given["mu_v"], given["sigma_v"], rho, given["v0"], h)
        step = factor.square_root(family, scheme, drivers=Drivers(zv, z))
        paths = heston_paths(family, given["s0"], given["r"] * h, step)
        return {**paths, "rho": starting_at(rho0, rho)}
