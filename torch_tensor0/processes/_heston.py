"""The Heston model, with one variance factor or several."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import NamedTuple

from torch import Tensor

from torch_tensor0.engine.ir._arrays import Entries, total
from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.tracing._domain import Condition, correlation, finite, nonnegative, positive
from torch_tensor0.engine.tracing._family import Family, Outputs, side_by_side, tracks_drivers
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
from torch_tensor0.modelling._rates import Rate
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
    r"""The stochastic volatility model of Heston (1993).

    .. math::

        dS = \mu S\,dt + \sqrt{v}\,S\,dW_1, \qquad
        dv = \kappa (\theta - v)\,dt + \sigma \sqrt{v}\,dW_2, \qquad dW_1\,dW_2 = \rho\,dt

    The Feller condition is not required. Every scheme steps :math:`\ln S`. ``"qe"`` is Andersen's (2008)
    quadratic-exponential step, and ``"exact"`` draws the variance exactly. ``"euler"`` is full truncation; it
    has no branch, and the fastest gradients. Reflected Euler (``use_sym``) is the most biased choice. The
    martingale correction applies to ``"qe"`` and ``"exact"``; Euler steps keep the mean without it.

    ``pow="3/2"`` gives :math:`dv = \kappa v (\theta - v)\,dt + \sigma v^{3/2}\,dW_2`, with ``v0`` above 0. It
    needs no correction. Its schemes are ``"exact"``, the default, and ``"euler"``, which can overflow at a
    large v.

    Example:
        >>> from torch_tensor0.processes import Heston
        >>> heston = Heston(kappa=2.0, theta=0.04, sigma=0.3, rho=-0.7, mu=0.0, n=13, s0=100.0, seed=0)
        >>> s, v = heston.sample_par(1000)
        >>> s.shape, v.shape
        (torch.Size([1000, 13]), torch.Size([1000, 13]))
    """

    kappa: Value = parameter("The speed at which v reverts to theta.", nonnegative)
    theta: Value = parameter("The long-run variance.", nonnegative)
    sigma: Value = parameter("The volatility of variance.", nonnegative)
    rho: Value = parameter("The correlation of the drivers of the price and its variance.", correlation)
    mu: Rate = parameter("The drift of the price, not of its logarithm.", finite, is_rate=True)
    n: int = grid_points()
    s0: Value | None = parameter("The price at time 0.", positive, default=1.0)
    v0: Value | None = parameter(
        "The variance at time 0. None means theta.", nonnegative, default=None, same_as="theta"
    )
    t: Value | None = horizon()
    pow: str | None = choice(
        'The model: ``"sqrt"``, or ``"3/2"`` (``"three_halves"``).',
        "sqrt",
        "3/2",
        "three_halves",
        default="sqrt",
    )
    use_sym: bool | None = reflection()
    _: KW_ONLY
    scheme: str | None = argument('``"qe"``, the default, ``"euler"`` or ``"exact"``.', default=None)
    martingale_correction: bool = switch("Keep the mean price at ``s0 exp(mu t)`` on any grid.", default=True)

    @staticmethod
    def _domain(options: Options) -> tuple[Condition, ...]:
        return positive("v0") if options["power"] == "3/2" else ()

    _result = HestonPaths

    @staticmethod
    def _prepare(draft: Draft) -> None:
        is_square_root = draft.options["pow"] == "sqrt"
        draft.options["power"] = "sqrt" if is_square_root else "3/2"
        draft.choose_scheme(*(HESTON_SCHEMES if is_square_root else ("exact", "euler")))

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
        if power == "sqrt":
            step = factor.square_root(family, scheme, martingale_correction)
        else:
            step = factor.three_halves(family, scheme)
        return heston_paths(family, s0, mu * h, step)


class HestonLog(Process):
    r"""The Heston model with its drift in a pricer's terms. It gives the price, not its logarithm.

    .. math:: dS = g S\,dt + \sqrt{v}\,S\,dW_1, \qquad dv = \kappa (\theta - v)\,dt + \xi \sqrt{v}\,dW_2

    Give the drift g in just one way: as ``mu``, as ``b``, or as ``r - r_f``. :class:`Heston` explains the
    schemes.
    """

    mu: Rate | None = parameter("The drift g of the price.", finite, default=None, is_rate=True)
    b: Rate | None = parameter("The cost of carry, as the drift g.", finite, default=None, is_rate=True)
    r: Rate | None = parameter("The domestic interest rate.", finite, default=None, is_rate=True)
    r_f: Rate | None = parameter(
        "The foreign interest rate, or the dividend yield.", finite, default=None, is_rate=True
    )
    _: KW_ONLY
    kappa: Value = parameter("The speed at which v reverts to theta.", nonnegative)
    theta: Value = parameter("The long-run variance.", nonnegative)
    xi: Value = parameter("The volatility of variance.", nonnegative)
    rho: Value = parameter("The correlation of the drivers of the price and its variance.", correlation)
    n: int = grid_points()
    s0: Value | None = parameter("The price at time 0.", positive, default=1.0)
    v0: Value | None = parameter(
        "The variance at time 0. None means theta.", nonnegative, default=None, same_as="theta"
    )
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
        factor = HestonFactor(kappa, kappa * theta, xi, given["rho"], given["v0"], h)
        return heston_paths(family, given["s0"], price_drift(given) * h, factor.square_root(family, scheme))


def _factors(
    family: Family, scheme: str, rows: Sequence[Sequence[Expr]], mu: Expr, s0: Expr, t: Expr
) -> tuple[Expr, list[Expr]]:
    """Declare a price and its variance factors. Each row is a factor's kappa, theta, sigma, rho and v0."""
    h = family.step_size(t)
    steps = [
        HestonFactor(kappa, kappa * theta, sigma, rho, v0, h).square_root(family, scheme)
        for kappa, theta, sigma, rho, v0 in rows
    ]
    log_growth = family.running_sum(sum((step.log_return for step in steps), mu * h))
    return s0 * log_growth.exp(), [step.variance for step in steps]


class DoubleHestonPaths(NamedTuple):
    """``s`` is the price, and ``v1`` and ``v2`` are the variances of its two factors."""

    s: Tensor
    v1: Tensor
    v2: Tensor


class DoubleHeston(Process):
    r"""The Heston model with two independent variance factors (Christoffersen, Heston and Jacobs 2009).

    .. math:: dS / S = \mu\,dt + \sqrt{v_1}\,dW_1 + \sqrt{v_2}\,dW_2, \qquad
        dv_k = \kappa_k (\theta_k - v_k)\,dt + \sigma_k \sqrt{v_k}\,dZ_k, \qquad dW_k\,dZ_k = \rho_k\,dt

    ``v1_0`` and ``v2_0`` default to ``theta1`` and ``theta2``. :class:`Heston` explains the schemes.
    """

    kappa1: Value = parameter("The speed at which v1 reverts to theta1.", nonnegative)
    theta1: Value = parameter("The long-run variance of the first factor.", nonnegative)
    sigma1: Value = parameter("The volatility of the variance v1.", nonnegative)
    rho1: Value = parameter("The correlation of W1 and Z1, the first factor's drivers.", correlation)
    kappa2: Value = parameter("The speed at which v2 reverts to theta2.", nonnegative)
    theta2: Value = parameter("The long-run variance of the second factor.", nonnegative)
    sigma2: Value = parameter("The volatility of the variance v2.", nonnegative)
    rho2: Value = parameter("The correlation of W2 and Z2, the second factor's drivers.", correlation)
    mu: Rate = parameter("The drift of the price, not of its logarithm.", finite, is_rate=True)
    n: int = grid_points()
    s0: Value | None = parameter("The price at time 0.", positive, default=1.0)
    v1_0: Value | None = parameter("The variance v1 at time 0.", nonnegative, default=None, same_as="theta1")
    v2_0: Value | None = parameter("The variance v2 at time 0.", nonnegative, default=None, same_as="theta2")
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
    r"""The Heston model with K independent variance factors.

    .. math:: dS / S = \mu\,dt + \sum_k \sqrt{v_k}\,dW_k, \qquad
        dv_k = \kappa_k (\theta_k - v_k)\,dt + \sigma_k \sqrt{v_k}\,dZ_k, \qquad dW_k\,dZ_k = \rho_k\,dt

    The last axis of the first five arguments runs over the factors. :class:`Heston` explains the schemes.

    Returns:
        ``sample_par(m)`` gives ``HestonPaths(s, v)``: the price, of shape ``(m, n)``, and the factors'
        variances, of shape ``(m, K, n)``.
    """

    v0: Value = parameter("Each factor's variance at time 0.", nonnegative)
    kappa: Value = parameter("The speed at which each variance reverts to its theta.", nonnegative)
    theta: Value = parameter("Each factor's long-run variance.", nonnegative)
    sigma: Value = parameter("Each factor's volatility of variance.", nonnegative)
    rho: Value = parameter("The correlation of each factor's two drivers.", correlation)
    mu: Rate = parameter("The drift of the price, not of its logarithm.", finite, is_rate=True)
    n: int = grid_points()
    s0: Value | None = parameter("The price at time 0.", positive, default=1.0)
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("qe", "euler", "exact")

    _result = HestonPaths

    @staticmethod
    def _prepare(draft: Draft) -> None:
        vectors = "v0", "kappa", "theta", "sigma", "rho"
        draft.set_shape((draft.length_of(*vectors, most=MAX_DIMENSION),), *vectors)

    @staticmethod
    def _declare(family: Family, scheme: str, *, mu: Expr, s0: Expr, t: Expr, **given: Entries) -> Outputs:
        columns = [given[name] for name in ("kappa", "theta", "sigma", "rho", "v0")]
        # Gamma and Poisson draws are scalars, and so are the drivers that a Joint correlates.
        if scheme == "exact" or tracks_drivers(family):
            s, v = _factors(family, scheme, list(zip(*columns, strict=True)), mu, s0, t)
            return {"s": s, "v": v}
        kappa, theta, sigma, rho, v0 = (column.array for column in columns)
        h = family.step_size(t)
        factors = HestonFactor(kappa, kappa * theta, sigma, rho, v0, h)
        step = side_by_side(family, v0.size, lambda each: factors.square_root(each, scheme))
        return {"s": s0 * family.running_sum(mu * h + total(step.log_return)).exp(), "v": [step.variance]}
