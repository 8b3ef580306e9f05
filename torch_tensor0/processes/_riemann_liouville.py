"""Models driven by the Riemann-Liouville process W^H, Brownian motion convolved with an RlKernel."""

from dataclasses import KW_ONLY
from typing import Any

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.tracing._domain import below_half, finite, nonnegative, positive
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.engine.tracing._functions import time_to_the
from torch_tensor0.modelling._arguments import argument, grid_points, horizon, parameter, schemes
from torch_tensor0.modelling._draft import Draft
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.modelling._rates import Rate
from torch_tensor0.modelling._source import Options, Source, Table
from torch_tensor0.modelling._variant_reading import changes_with_time
from torch_tensor0.modelling.dynamics._blocks import integral_of_rate
from torch_tensor0.modelling.sources._kernels import node_count
from torch_tensor0.modelling.sources._lift import Lift, lift_source
from torch_tensor0.modelling.sources._power_law import (
    INVERSE_GAMMA,
    inverse_gamma,
    power_law_memory,
    power_law_step,
)
from torch_tensor0.modelling.sources._scheme_variance import variance_share
from torch_tensor0.processes._process import Process


def _prepare_driver(draft: Draft) -> None:
    degree, scheme = draft.given["degree"], draft.options["scheme"]
    if scheme != "lift" and degree is not None:
        raise ValueError(
            f"{draft.owner}: degree={degree!r} counts the nodes of the lift, but scheme={scheme!r}. Drop one."
        )
    draft.set_option("degree", node_count(draft.owner, degree, draft.n) if scheme == "lift" else None)


def _driver_sources(options: Options) -> list[Source]:
    memory = lift_source("rl", options["degree"]) if options["scheme"] == "lift" else power_law_memory()
    return [memory, Table(inverse_gamma, ("hurst",), INVERSE_GAMMA, takes_n=False)]


def _driver(family: Family, scheme: str, inputs: dict[str, Any]) -> tuple[Expr, Expr]:
    """Declare the driver W^H. Gives its values before and after the step."""
    if scheme == "lift":
        updated = Lift.of("rl", inputs).gaussian(family, family.step_size(inputs["t"]))
    else:
        _, updated = power_law_step(
            family, inputs["hurst"], inputs["t"], inputs["memory"], *inputs["inverse_gamma"]
        )
    return family.holding(updated), updated


class RlFBm(Process):
    r"""The Riemann-Liouville fractional Brownian motion.

    .. math:: W^H_t = \int_0^t \frac{(t - s)^{H - 1/2}}{\Gamma(H + 1/2)}\,dW_s

    It is not :class:`Fbm`: its increments are not stationary, and its variance is
    :math:`v(t) = t^{2H} / (2H\,\Gamma(H + 1/2)^2)`. ``scheme="lift"`` carries ``degree`` exponentials (see
    :class:`RlKernel`), and ``"convolution"`` takes one Fourier transform. Both see the same noise.
    """

    hurst: Value = parameter("The Hurst index H; lower is rougher.", below_half)
    n: int = grid_points()
    t: Value | None = horizon()
    degree: int | None = argument("The lift's number of exponentials. None picks it from n.", default=None)
    _: KW_ONLY
    scheme: str | None = schemes("lift", "convolution")

    _sources = staticmethod(_driver_sources)
    _prepare = staticmethod(_prepare_driver)

    @staticmethod
    def _declare(family: Family, scheme: str, **inputs: Any) -> Outputs:
        return {"x": _driver(family, scheme, inputs)[0]}


class RlFOU(Process):
    r"""An Ornstein-Uhlenbeck process driven by Riemann-Liouville fractional Brownian motion.

    .. math:: dX = \kappa (\mu - X)\,dt + \sigma\,dW^H

    :class:`RlFBm` explains the driver and its schemes. The drift takes Euler steps.
    """

    hurst: Value = parameter("The Hurst index H; lower is rougher.", below_half)
    kappa: Value = parameter("The speed at which X reverts to mu.", nonnegative)
    mu: Value = parameter("The level to which X reverts.", finite)
    sigma: Value = parameter("The volatility: the factor on the driver.", nonnegative)
    n: int = grid_points()
    x0: Value | None = parameter("The value at time 0.", finite, default=0.0)
    t: Value | None = horizon()
    degree: int | None = argument("The lift's number of exponentials. None picks it from n.", default=None)
    _: KW_ONLY
    scheme: str | None = schemes("lift", "convolution")

    _sources = staticmethod(_driver_sources)
    _prepare = staticmethod(_prepare_driver)

    @staticmethod
    def _declare(
        family: Family, scheme: str, *, kappa: Expr, mu: Expr, sigma: Expr, x0: Expr, **inputs: Any
    ) -> Outputs:
        before, after = _driver(family, scheme, inputs)
        x = family.state(x0)
        family.advance(x, x + (kappa * family.step_size(inputs["t"]) * (mu - x) + sigma * (after - before)))
        return {"x": x}


class RlBlackScholes(Process):
    r"""A price that is the Wick exponential of Riemann-Liouville fractional Brownian motion.

    .. math:: S_t = S_0 \exp(r t - \sigma^2 v(t) / 2 + \sigma W^H_t)

    :class:`RlFBm` explains the driver, its variance v and its schemes. The model takes for v the variance
    that the scheme draws, so the mean is :math:`S_0 e^{r t}` on any grid.
    """

    hurst: Value = parameter("The Hurst index H; lower is rougher.", below_half)
    s0: Value = parameter("The price at time 0.", positive)
    r: Rate = parameter("The interest rate, at which the mean price grows.", finite, is_rate=True)
    sigma: Value = parameter("The volatility: the factor on the driver in the log price.", nonnegative)
    n: int = grid_points()
    t: Value | None = horizon()
    degree: int | None = argument("The lift's number of exponentials. None picks it from n.", default=None)
    _: KW_ONLY
    scheme: str | None = schemes("lift", "convolution")

    @staticmethod
    def _sources(options: Options) -> list[Source]:
        return [*_driver_sources(options), variance_share(options["degree"])]

    @staticmethod
    def _prepare(draft: Draft) -> None:
        _prepare_driver(draft)
        draft.options["r_varies"] = changes_with_time(draft.given["r"])

    @staticmethod
    def _declare(
        family: Family, scheme: str, r_varies: bool, *, s0: Expr, r: Expr, sigma: Expr, **inputs: Any
    ) -> Outputs:
        hurst, t = inputs["hurst"], inputs["t"]
        driver, _ = _driver(family, scheme, inputs)
        growth = time_to_the(family, 2 * hurst, t) * family.holding(inputs["variance_share"])
        convexity = (sigma * inputs["inverse_gamma"][0]) ** 2 / (4 * hurst) * growth
        return {"s": s0 * (integral_of_rate(family, r, t, r_varies) + sigma * driver - convexity).exp()}
