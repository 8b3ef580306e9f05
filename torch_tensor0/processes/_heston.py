"""The Heston model, with one variance factor or several."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Unpack

from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.tracing._domain import Condition, correlation, finite, nonnegative, positive
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.modelling._parameters import (
    DRIFTS,
    Value,
    choose,
    choose_scheme,
    default,
    drift_rule,
    same_length,
)
from torch_tensor0.modelling.dynamics._blocks import price_drift
from torch_tensor0.modelling.dynamics._heston_factor import (
    HESTON_SCHEMES,
    HestonFactor,
    HestonPaths,
    heston_paths,
)
from torch_tensor0.modelling.dynamics._matrices import MAX_DIMENSION
from torch_tensor0.processes._process import Common, Process


class Heston(Process):
    r"""The stochastic volatility model of Heston (1993) on ``n`` points over ``[0, t]``. Gives ``(s, v)``.

    .. math::

        dS = \mu S\,dt + \sqrt{v}\,S\,dW_1, \qquad
        dv = \kappa (\theta - v)\,dt + \sigma \sqrt{v}\,dW_2, \qquad dW_1\,dW_2 = \rho\,dt

    ``v0`` and ``theta`` are variances, and ``v0`` defaults to ``theta``. ``kappa``, ``theta``, ``sigma`` and
    ``v0`` are at least 0; the Feller condition is not required. Every scheme steps :math:`\ln S`.

    Args:
        pow: ``"sqrt"``, or ``"3/2"`` (also ``"three_halves"``) for
            :math:`dv = \kappa v (\theta - v)\,dt + \sigma v^{3/2}\,dW_2` with ``v0`` above 0.
        use_sym: Selects reflected Euler, the most biased choice.
        scheme: ``"qe"``, the default, is Andersen's (2008) quadratic-exponential step. ``"exact"`` draws the
            variance exactly. ``"euler"`` is full truncation; it has no branch, and the fastest gradients.
            The 3/2 model has ``"exact"``, its default, and ``"euler"``, which can overflow at a large v.
        martingale_correction: Under ``"qe"`` and ``"exact"``, makes :math:`E\,S_t = S_0 e^{\mu t}` at any
            step size. Euler steps and the 3/2 model keep that mean without it.
    """

    _domain = (
        nonnegative("kappa", "theta", "sigma", "v0") + correlation("rho") + finite("mu") + positive("s0", "t")
    )
    _result = HestonPaths

    def __init__(
        self,
        kappa: Value,
        theta: Value,
        sigma: Value,
        rho: Value,
        mu: Value,
        n: int,
        s0: Value | None = 1.0,
        v0: Value | None = None,
        t: Value | None = 1.0,
        pow: str | None = "sqrt",
        use_sym: bool | None = False,
        *,
        scheme: str | None = None,
        martingale_correction: bool = True,
        **common: Unpack[Common],
    ) -> None:
        power = "sqrt" if choose("Heston", "pow", pow, ("sqrt", "3/2", "three_halves")) == "sqrt" else "3/2"
        schemes = HESTON_SCHEMES if power == "sqrt" else ("exact", "euler")
        options = {
            "pow": power,
            "scheme": choose_scheme("Heston", scheme, use_sym, schemes),
            "martingale_correction": bool(martingale_correction),
        }
        parameters = {"kappa": kappa, "theta": theta, "sigma": sigma, "rho": rho, "mu": mu}
        parameters |= {"s0": default(s0, 1.0), "v0": default(v0, theta), "t": default(t, 1.0)}
        super().__init__(n, parameters, options, **common)

    @classmethod
    def _conditions(cls, *options: Any) -> tuple[Condition, ...]:
        return cls._domain + (positive("v0") if options[0] == "3/2" else ())

    @staticmethod
    def _declare(
        family: Family,
        power: str,
        scheme: str,
        corrected: bool,
        *,
        kappa: Expr,
        theta: Expr,
        sigma: Expr,
        rho: Expr,
        mu: Expr,
        s0: Expr,
        v0: Expr,
        t: Expr,
    ) -> Outputs:
        h = family.step_size(t)
        factor = HestonFactor(kappa, kappa * theta, sigma, rho, v0, h)
        step = (
            factor.square_root(family, scheme, corrected)
            if power == "sqrt"
            else factor.three_halves(family, scheme)
        )
        return heston_paths(family, s0, mu * h, step)


class HestonLog(Process):
    r""":class:`Heston` with ``xi`` for its ``sigma``, and the drift g of :class:`GbmLog`. ``s`` is the price.

    .. math:: dS = g S\,dt + \sqrt{v}\,S\,dW_1, \qquad dv = \kappa (\theta - v)\,dt + \xi \sqrt{v}\,dW_2
    """

    _domain = (
        nonnegative("kappa", "theta", "xi", "v0") + correlation("rho") + finite(*DRIFTS) + positive("s0", "t")
    )
    _result = HestonPaths

    def __init__(
        self,
        mu: Value | None = None,
        b: Value | None = None,
        r: Value | None = None,
        r_f: Value | None = None,
        *,
        kappa: Value,
        theta: Value,
        xi: Value,
        rho: Value,
        n: int,
        s0: Value | None = 1.0,
        v0: Value | None = None,
        t: Value | None = 1.0,
        use_sym: bool | None = False,
        scheme: str | None = None,
        **common: Unpack[Common],
    ) -> None:
        parameters = drift_rule("HestonLog", mu, b, r, r_f) | {
            "kappa": kappa,
            "theta": theta,
            "xi": xi,
            "rho": rho,
        }
        parameters |= {"s0": default(s0, 1.0), "v0": default(v0, theta), "t": default(t, 1.0)}
        super().__init__(n, parameters, self._scheme(scheme, *HESTON_SCHEMES, use_sym=use_sym), **common)

    @staticmethod
    def _declare(
        family: Family, scheme: str, *, kappa: Expr, theta: Expr, xi: Expr, **given: Expr
    ) -> Outputs:
        h = family.step_size(given["t"])
        step = HestonFactor(kappa, kappa * theta, xi, given["rho"], given["v0"], h).square_root(
            family, scheme
        )
        return heston_paths(family, given["s0"], price_drift(given) * h, step)


def _factors(
    family: Family, scheme: str, rows: Sequence[Sequence[Expr]], mu: Expr, s0: Expr, t: Expr
) -> tuple[Expr, list[Expr]]:
    """The price and the variances. A row is kappa, theta, sigma, rho and v0."""
    h = family.step_size(t)
    steps = [
        HestonFactor(kappa, kappa * theta, sigma, rho, v0, h).square_root(family, scheme)
        for kappa, theta, sigma, rho, v0 in rows
    ]
    log_growth = family.running_sum(sum((step.log_return for step in steps), mu * h))
    return s0 * log_growth.exp(), [step.variance for step in steps]


class DoubleHestonPaths(NamedTuple):
    """The price and its two variances."""

    s: Tensor
    v1: Tensor
    v2: Tensor


class DoubleHeston(Process):
    r"""A price with two independent :class:`Heston` factors (Christoffersen, Heston and Jacobs 2009).

    .. math:: dS / S = \mu\,dt + \sqrt{v_1}\,dW_1 + \sqrt{v_2}\,dW_2, \qquad
        dv_k = \kappa_k (\theta_k - v_k)\,dt + \sigma_k \sqrt{v_k}\,dZ_k, \qquad dW_k\,dZ_k = \rho_k\,dt

    It gives ``(s, v1, v2)``. ``v1_0`` and ``v2_0`` are variances, and default to the thetas.
    """

    _domain = (
        *nonnegative("kappa1", "theta1", "sigma1", "v1_0", "kappa2", "theta2", "sigma2", "v2_0"),
        *correlation("rho1", "rho2"),
        *finite("mu"),
        *positive("s0", "t"),
    )
    _result = DoubleHestonPaths

    def __init__(
        self,
        kappa1: Value,
        theta1: Value,
        sigma1: Value,
        rho1: Value,
        kappa2: Value,
        theta2: Value,
        sigma2: Value,
        rho2: Value,
        mu: Value,
        n: int,
        s0: Value | None = 1.0,
        v1_0: Value | None = None,
        v2_0: Value | None = None,
        t: Value | None = 1.0,
        use_sym: bool | None = False,
        *,
        scheme: str | None = None,
        **common: Unpack[Common],
    ) -> None:
        parameters = {"kappa1": kappa1, "theta1": theta1, "sigma1": sigma1, "rho1": rho1}
        parameters |= {"kappa2": kappa2, "theta2": theta2, "sigma2": sigma2, "rho2": rho2}
        parameters |= {"v1_0": default(v1_0, theta1), "v2_0": default(v2_0, theta2)}
        parameters |= {"mu": mu, "s0": default(s0, 1.0), "t": default(t, 1.0)}
        super().__init__(n, parameters, self._scheme(scheme, *HESTON_SCHEMES, use_sym=use_sym), **common)

    @staticmethod
    def _declare(family: Family, scheme: str, *, mu: Expr, s0: Expr, t: Expr, **given: Expr) -> Outputs:
        rows = [
            [given[name] for name in (f"kappa{k}", f"theta{k}", f"sigma{k}", f"rho{k}", f"v{k}_0")]
            for k in (1, 2)
        ]
        s, (v1, v2) = _factors(family, scheme, rows, mu, s0, t)
        return {"s": s, "v1": v1, "v2": v2}


class MultifactorHeston(Process):
    r"""A price with K independent :class:`Heston` factors.

    .. math:: dS / S = \mu\,dt + \sum_k \sqrt{v_k}\,dW_k, \qquad
        dv_k = \kappa_k (\theta_k - v_k)\,dt + \sigma_k \sqrt{v_k}\,dZ_k, \qquad dW_k\,dZ_k = \rho_k\,dt

    Gives ``(s, v)``, and one path's ``v`` is ``(K, n)``. The first five arguments have length K, and ``v0``
    holds variances.
    """

    _domain = Heston._domain
    _result = HestonPaths

    def __init__(
        self,
        v0: Value,
        kappa: Value,
        theta: Value,
        sigma: Value,
        rho: Value,
        mu: Value,
        n: int,
        s0: Value | None = 1.0,
        t: Value | None = 1.0,
        *,
        scheme: str | None = "qe",
        **common: Unpack[Common],
    ) -> None:
        vectors = {"v0": v0, "kappa": kappa, "theta": theta, "sigma": sigma, "rho": rho}
        parameters = vectors | {"mu": mu, "s0": default(s0, 1.0), "t": default(t, 1.0)}
        shapes = same_length("MultifactorHeston", vectors, MAX_DIMENSION)
        super().__init__(n, parameters, self._scheme(scheme, *HESTON_SCHEMES), shapes, **common)

    @staticmethod
    def _declare(family: Family, scheme: str, *, mu: Expr, s0: Expr, t: Expr, **given: list[Expr]) -> Outputs:
        rows = list(zip(*(given[name] for name in ("kappa", "theta", "sigma", "rho", "v0")), strict=True))
        return dict(zip("sv", _factors(family, scheme, rows, mu, s0, t), strict=True))
