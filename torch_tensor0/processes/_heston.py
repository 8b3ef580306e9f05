"""The Heston model, with one variance factor or several."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import NamedTuple

from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.tracing._domain import Condition, correlation, finite, nonnegative, positive
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.modelling._arguments import (
    argument,
    choice,
    grid_points,
    horizon,
    parameter,
    reflection,
    schemes,
    switch,
)
from torch_tensor0.modelling._draft import Draft
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.modelling._source import Options
from torch_tensor0.modelling.dynamics._blocks import price_drift, require_one_drift
from torch_tensor0.modelling.dynamics._heston_factor import (
    HESTON_SCHEMES,
    HestonFactor,
    HestonPaths,
    heston_paths,
)
from torch_tensor0.modelling.dynamics._matrices import MAX_DIMENSION
from torch_tensor0.processes._process import Process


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

    kappa: Value = parameter("TODO", nonnegative)
    theta: Value = parameter("TODO", nonnegative)
    sigma: Value = parameter("TODO", nonnegative)
    rho: Value = parameter("TODO", correlation)
    mu: Value = parameter("TODO", finite)
    n: int = grid_points()
    s0: Value | None = parameter("TODO", positive, default=1.0)
    v0: Value | None = parameter("TODO", nonnegative, default=None, same_as="theta")
    t: Value | None = horizon()
    pow: str | None = choice("TODO", "sqrt", "3/2", "three_halves", default="sqrt")
    use_sym: bool | None = reflection()
    _: KW_ONLY
    scheme: str | None = argument("TODO", default=None)
    martingale_correction: bool = switch("TODO", default=True)

    _result = HestonPaths

    @staticmethod
    def _prepare(draft: Draft) -> None:
        is_square_root = draft.options["pow"] == "sqrt"
        draft.options["power"] = "sqrt" if is_square_root else "3/2"
        draft.choose_scheme(*(HESTON_SCHEMES if is_square_root else ("exact", "euler")))

    @staticmethod
    def _domain(options: Options) -> tuple[Condition, ...]:
        return positive("v0") if options["power"] == "3/2" else ()

    @staticmethod
    def _declare(
        family: Family,
        power: str,
        scheme: str,
        martingale_correction: bool,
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
            factor.square_root(family, scheme, martingale_correction)
            if power == "sqrt"
            else factor.three_halves(family, scheme)
        )
        return heston_paths(family, s0, mu * h, step)


class HestonLog(Process):
    r""":class:`Heston` with ``xi`` for its ``sigma``, and the drift g of :class:`GbmLog`. ``s`` is the price.

    .. math:: dS = g S\,dt + \sqrt{v}\,S\,dW_1, \qquad dv = \kappa (\theta - v)\,dt + \xi \sqrt{v}\,dW_2
    """

    mu: Value | None = parameter("TODO", finite, default=None)
    b: Value | None = parameter("TODO", finite, default=None)
    r: Value | None = parameter("TODO", finite, default=None)
    r_f: Value | None = parameter("TODO", finite, default=None)
    _: KW_ONLY
    kappa: Value = parameter("TODO", nonnegative)
    theta: Value = parameter("TODO", nonnegative)
    xi: Value = parameter("TODO", nonnegative)
    rho: Value = parameter("TODO", correlation)
    n: int = grid_points()
    s0: Value | None = parameter("TODO", positive, default=1.0)
    v0: Value | None = parameter("TODO", nonnegative, default=None, same_as="theta")
    t: Value | None = horizon()
    use_sym: bool | None = reflection()
    scheme: str | None = schemes("qe", "euler", "exact", may_reflect=True)

    _result = HestonPaths
    _prepare = staticmethod(require_one_drift)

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

    kappa1: Value = parameter("TODO", nonnegative)
    theta1: Value = parameter("TODO", nonnegative)
    sigma1: Value = parameter("TODO", nonnegative)
    rho1: Value = parameter("TODO", correlation)
    kappa2: Value = parameter("TODO", nonnegative)
    theta2: Value = parameter("TODO", nonnegative)
    sigma2: Value = parameter("TODO", nonnegative)
    rho2: Value = parameter("TODO", correlation)
    mu: Value = parameter("TODO", finite)
    n: int = grid_points()
    s0: Value | None = parameter("TODO", positive, default=1.0)
    v1_0: Value | None = parameter("TODO", nonnegative, default=None, same_as="theta1")
    v2_0: Value | None = parameter("TODO", nonnegative, default=None, same_as="theta2")
    t: Value | None = horizon()
    use_sym: bool | None = reflection()
    _: KW_ONLY
    scheme: str | None = schemes("qe", "euler", "exact", may_reflect=True)

    _result = DoubleHestonPaths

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

    v0: Value = parameter("TODO", nonnegative)
    kappa: Value = parameter("TODO", nonnegative)
    theta: Value = parameter("TODO", nonnegative)
    sigma: Value = parameter("TODO", nonnegative)
    rho: Value = parameter("TODO", correlation)
    mu: Value = parameter("TODO", finite)
    n: int = grid_points()
    s0: Value | None = parameter("TODO", positive, default=1.0)
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("qe", "euler", "exact")

    _result = HestonPaths

    @staticmethod
    def _prepare(draft: Draft) -> None:
        vectors = "v0", "kappa", "theta", "sigma", "rho"
        draft.set_shape((draft.length_of(*vectors, most=MAX_DIMENSION),), *vectors)

    @staticmethod
    def _declare(family: Family, scheme: str, *, mu: Expr, s0: Expr, t: Expr, **given: list[Expr]) -> Outputs:
        rows = list(zip(*(given[name] for name in ("kappa", "theta", "sigma", "rho", "v0")), strict=True))
        return dict(zip("sv", _factors(family, scheme, rows, mu, s0, t), strict=True))
