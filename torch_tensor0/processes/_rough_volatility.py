"""Prices under rough volatility. Each gives ``(s, v)``, the price and its variance."""

from dataclasses import KW_ONLY
from typing import Any

from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.tracing._domain import (
    below_half,
    correlation,
    finite,
    nonnegative,
    positive,
    throughout,
    up_to_half,
)
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.engine.tracing._functions import time_to_the
from torch_tensor0.modelling._arguments import argument, grid_points, horizon, parameter, schemes
from torch_tensor0.modelling._draft import Draft
from torch_tensor0.modelling._parameters import Value, as_parameter, default
from torch_tensor0.modelling._rates import Rate
from torch_tensor0.modelling._source import Options, Source
from torch_tensor0.modelling.dynamics._blocks import complement
from torch_tensor0.modelling.dynamics._drivers import orthogonal
from torch_tensor0.modelling.dynamics._heston_factor import HestonPaths
from torch_tensor0.modelling.sources._curves import Curve
from torch_tensor0.modelling.sources._forward_variance import (
    forward_variance_argument,
    forward_volatilities,
    require_one_level,
)
from torch_tensor0.modelling.sources._jumps import compensated_jumps
from torch_tensor0.modelling.sources._kernel_laws import NormalLaw
from torch_tensor0.modelling.sources._kernels import node_count
from torch_tensor0.modelling.sources._lift import Lift, lift_source, square_root_lift
from torch_tensor0.modelling.sources._power_law import power_law_memory, power_law_step
from torch_tensor0.modelling.sources._scheme_variance import variance_share
from torch_tensor0.processes._process import Process


class RoughBergomi(Process):
    r"""The rough Bergomi model (Bayer, Friz and Gatheral 2016).

    .. math::

        dS = r S\,dt + \sqrt{v}\,S\,dW_1, \qquad v_t = \xi_0(t) \exp(\nu Y_t - \nu^2 t^{2H} / 2), \qquad
        Y_t = \sqrt{2H} \int_0^t (t - s)^{H - 1/2}\,dW_2

    Y follows the hybrid scheme (Bennedsen, Lunde and Pakkanen 2017), and :math:`\ln S` takes v at the start
    of each step. The forward variance is ``xi0``, or else ``v0 ** 2`` at all times.

    Example:
        >>> from torch_tensor0.processes import RoughBergomi
        >>> s, v = RoughBergomi(hurst=0.1, nu=1.9, r=0.0, rho=-0.9, n=65, v0=0.2, seed=0).sample_par(1000)
        >>> round(v[0, 0].item(), 4)
        0.04
    """

    hurst: Value = parameter("The Hurst index H of the variance; lower is rougher.", up_to_half)
    nu: Value = parameter("The volatility of volatility: the factor on Y in ln v.", nonnegative)
    r: Rate = parameter("The interest rate, which is the drift of the price.", finite, is_rate=True)
    rho: Value = parameter("The correlation of the drivers of the price and its variance.", correlation)
    n: int = grid_points()
    v0: Value | None = parameter("The volatility at time 0: v starts at v0 ** 2.", nonnegative, default=1.0)
    s0: Value | None = parameter("The price at time 0.", positive, default=100.0)
    t: Value | None = horizon()
    _: KW_ONLY
    xi0: Curve | None = forward_variance_argument(default=None)

    _domain = throughout(nonnegative("xi0"))
    _prepare = staticmethod(require_one_level)
    _sources = (power_law_memory(), variance_share())
    _result = HestonPaths

    @staticmethod
    def _declare(
        family: Family, *, hurst: Expr, nu: Expr, r: Expr, rho: Expr, t: Expr, **inputs: Any
    ) -> Outputs:
        h = family.step_size(t)
        driver, y = power_law_step(family, hurst, t, inputs["memory"], (2 * hurst).sqrt())
        first, reached = forward_volatilities(inputs)
        volatility = family.state(first)
        y_variance = inputs["variance_share"] * time_to_the(family, 2 * hurst, t, ahead=1)
        family.advance(volatility, reached * (nu / 2 * y - nu * nu / 4 * y_variance).exp())
        noise = rho * h.sqrt() * driver + complement(rho) * h.sqrt() * family.normal()
        log_growth = family.running_sum(r * h + volatility * (noise + -h / 2 * volatility))
        return {"s": inputs["s0"] * log_growth.exp(), "v": volatility * volatility}


def _prepare_lift(draft: Draft) -> None:
    draft.set_option("degree", node_count(draft.owner, draft.given["degree"], draft.n))


def _lift_sources(options: Options) -> list[Source]:
    return [lift_source("rl", options["degree"])]


def _rough_heston(
    family: Family, scheme: str, nu: Expr, v0: Expr, inputs: dict[str, Any], jumps: Expr | float = 0.0
) -> Outputs:
    h, rho = family.step_size(inputs["t"]), inputs["rho"]
    lift = Lift.of("rl", inputs)
    step = square_root_lift(family, lift, scheme, inputs["kappa"], inputs["theta"], nu, v0, h)
    own = complement(rho) * (step.root * orthogonal(family, None, rho))
    log_growth = family.running_sum(inputs["mu"] * h + -0.5 * step.integral + rho * step.noise + own + jumps)
    return {"s": inputs["s0"] * log_growth.exp(), "v": step.variance}


class RoughHeston(Process):
    r"""The rough Heston model (El Euch and Rosenbaum 2019).

    .. math::

        dS = \mu S\,dt + \sqrt{v}\,S\,dW_1, \qquad v_t = v_0^2 + \int_0^t
        \frac{(t - s)^{H - 1/2}}{\Gamma(H + 1/2)} \left(\kappa (\theta - v)\,ds + \nu \sqrt{v}\,dW_2\right)

    A sum of exponentials carries the memory; see :class:`RlKernel`. ``scheme="implicit"`` draws the integral
    of v over each step (Abi Jaber and Attal 2025), and reports its average over the step. ``"euler"``
    truncates point values, which biases v upwards at small H.

    Example:
        >>> from torch_tensor0.processes import RoughHeston
        >>> model = RoughHeston(hurst=0.1, theta=0.04, kappa=1.0, nu=0.3, n=13, v0=0.2, rho=-0.7, seed=0)
        >>> round(model.sample_par(1000).v[0, 0].item(), 4)
        0.04
    """

    hurst: Value = parameter("The Hurst index H of the variance; lower is rougher.", up_to_half)
    theta: Value = parameter("The variance to which v reverts, not a volatility.", nonnegative)
    kappa: Value = parameter("The speed at which v reverts to theta.", nonnegative)
    nu: Value = parameter("The volatility of variance.", nonnegative)
    n: int = grid_points()
    v0: Value | None = parameter("The volatility at time 0: v starts at v0 ** 2.", nonnegative, default=1.0)
    c1: float | None = argument("Without meaning in this model: leave it None or 1.", default=None)
    c2: float | None = argument("Without meaning in this model: leave it None or 1.", default=None)
    t: Value | None = horizon()
    mu: Rate | None = parameter(
        "The drift of the price, not of its logarithm.", finite, default=0.0, is_rate=True
    )
    s0: Value | None = parameter("The price at time 0.", positive, default=1.0)
    rho: Value | None = parameter("The correlation of the drivers of S and v.", correlation, default=0.0)
    _: KW_ONLY
    degree: int | None = argument("The kernel's number of exponentials. None picks it from n.", default=None)
    scheme: str | None = schemes("implicit", "euler")

    _sources = staticmethod(_lift_sources)
    _result = HestonPaths

    @staticmethod
    def _prepare(draft: Draft) -> None:
        _prepare_lift(draft)
        for name in ("c1", "c2"):
            given = as_parameter(draft.owner, name, default(draft.settings.pop(name), 1.0))
            if isinstance(given, Tensor) or given != 1:
                raise ValueError(
                    f"{draft.owner}: {name} has no meaning in this model, but got {draft.given[name]!r}. "
                    "Leave it out."
                )

    @staticmethod
    def _declare(family: Family, scheme: str, *, nu: Expr, v0: Expr, **inputs: Any) -> Outputs:
        return _rough_heston(family, scheme, nu, v0 * v0, inputs)


class RlHeston(Process):
    """The rough Heston model, started from a variance.

    The equation and schemes are those of :class:`RoughHeston`, with ``sigma`` for ``nu`` and ``v0`` for its
    square.
    """

    hurst: Value = parameter("The Hurst index H of the variance; lower is rougher.", below_half)
    s0: Value | None = parameter("The price at time 0. None means 1.", positive)
    v0: Value | None = parameter("The variance at time 0; theta if None.", nonnegative, same_as="theta")
    kappa: Value = parameter("The speed at which v reverts to theta.", nonnegative)
    theta: Value = parameter("The variance to which v reverts.", nonnegative)
    sigma: Value = parameter("The volatility of variance.", nonnegative)
    rho: Value = parameter("The correlation of the drivers of the price and its variance.", correlation)
    mu: Rate = parameter("The drift of the price, not of its logarithm.", finite, is_rate=True)
    n: int = grid_points()
    t: Value | None = horizon()
    degree: int | None = argument("The kernel's number of exponentials. None picks it from n.", default=None)
    _: KW_ONLY
    scheme: str | None = schemes("implicit", "euler")

    _sources = staticmethod(_lift_sources)
    _result = HestonPaths

    @staticmethod
    def _prepare(draft: Draft) -> None:
        _prepare_lift(draft)
        draft.parameters["s0"] = default(draft.given["s0"], 1.0)

    @staticmethod
    def _declare(family: Family, scheme: str, *, sigma: Expr, v0: Expr, **inputs: Any) -> Outputs:
        return _rough_heston(family, scheme, sigma, v0, inputs)


class FBatesSvj(Process):
    """The rough Heston model with lognormal jumps in the price.

    The variance and the schemes are those of :class:`RoughHeston`, with ``xi`` for its ``nu``. ``lambda_``
    and ``t`` steer the number of jumps, so only ``expectation`` and ``greeks`` have derivatives in them.
    """

    hurst: Value = parameter("The Hurst index H of the variance; lower is rougher.", up_to_half)
    mu: Rate = parameter(
        "The growth rate of the mean price: the jumps are compensated.", finite, is_rate=True
    )
    s0: Value = parameter("The price at time 0.", positive)
    v0: Value = parameter("The variance at time 0, not a volatility.", nonnegative)
    theta: Value = parameter("The variance to which v reverts.", nonnegative)
    kappa: Value = parameter("The speed at which v reverts to theta.", nonnegative)
    xi: Value = parameter("The volatility of variance.", nonnegative)
    rho: Value = parameter("The correlation of the drivers of the price and its variance.", correlation)
    lambda_: Value = parameter("The mean number of jumps in a unit of time.", nonnegative)
    nu: Value = parameter("The mean of a jump in the log price.", finite)
    omega: Value = parameter("The standard deviation of a jump in the log price.", nonnegative)
    n: int = grid_points()
    t: Value | None = horizon()
    _: KW_ONLY
    degree: int | None = argument("The kernel's number of exponentials. None picks it from n.", default=None)
    scheme: str | None = schemes("implicit", "euler")

    _sources = staticmethod(_lift_sources)
    _result = HestonPaths
    _prepare = staticmethod(_prepare_lift)

    @staticmethod
    def _declare(family: Family, scheme: str, *, xi: Expr, v0: Expr, lambda_: Expr, **inputs: Any) -> Outputs:
        law = NormalLaw(inputs["nu"], inputs["omega"])
        jumps = compensated_jumps(family, law, lambda_, family.step_size(inputs["t"]))
        return _rough_heston(family, scheme, xi, v0, inputs, jumps)
