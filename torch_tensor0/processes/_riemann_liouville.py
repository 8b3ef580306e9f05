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
from torch_tensor0.modelling._source import Options, Source, Table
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
    """W^H as a state, and its value after the step."""
    if scheme == "lift":
        updated = Lift.of("rl", inputs).gaussian(family, family.step_size(inputs["t"]))
    else:
        _, updated = power_law_step(
            family, inputs["hurst"], inputs["t"], inputs["memory"], *inputs["inverse_gamma"]
        )
    return family.holding(updated), updated


class RlFBm(Process):
    r"""The Riemann-Liouville process on ``n`` points over ``[0, t]``, for :math:`0 < H < 1/2`.

    .. math:: W^H_t = \int_0^t \frac{(t - s)^{H - 1/2}}{\Gamma(H + 1/2)}\,dW_s

    It is not :class:`Fbm`: its increments are not stationary, and its variance is
    :math:`v(t) = t^{2H} / (2H\,\Gamma(H + 1/2)^2)`. ``scheme="lift"`` carries ``degree`` exponentials (see
    :class:`RlKernel`), and ``"convolution"`` takes one Fourier transform. Both see the same noise.
    """

    hurst: Value = parameter("TODO", below_half)
    n: int = grid_points()
    t: Value | None = horizon()
    degree: int | None = argument("TODO", default=None)
    _: KW_ONLY
    scheme: str | None = schemes("lift", "convolution")

    _prepare = staticmethod(_prepare_driver)
    _sources = staticmethod(_driver_sources)

    @staticmethod
    def _declare(family: Family, scheme: str, degree: int, **inputs: Any) -> Outputs:
        return {"x": _driver(family, scheme, inputs)[0]}


class RlFOU(Process):
    r"""An Ornstein-Uhlenbeck process driven by :class:`RlFBm`, whose schemes it shares. The drift is Euler's.

    .. math:: dX = \kappa (\mu - X)\,dt + \sigma\,dW^H, \qquad \kappa, \sigma \ge 0
    """

    hurst: Value = parameter("TODO", below_half)
    kappa: Value = parameter("TODO", nonnegative)
    mu: Value = parameter("TODO", finite)
    sigma: Value = parameter("TODO", nonnegative)
    n: int = grid_points()
    x0: Value | None = parameter("TODO", finite, default=0.0)
    t: Value | None = horizon()
    degree: int | None = argument("TODO", default=None)
    _: KW_ONLY
    scheme: str | None = schemes("lift", "convolution")

    _prepare = staticmethod(_prepare_driver)
    _sources = staticmethod(_driver_sources)

    @staticmethod
    def _declare(
        family: Family,
        scheme: str,
        degree: int,
        *,
        kappa: Expr,
        mu: Expr,
        sigma: Expr,
        x0: Expr,
        **inputs: Any,
    ) -> Outputs:
        (before, after), x = _driver(family, scheme, inputs), family.state(x0)
        family.advance(x, x + (kappa * family.step_size(inputs["t"]) * (mu - x) + sigma * (after - before)))
        return {"x": x}


class RlBlackScholes(Process):
    r"""The Wick exponential of :class:`RlFBm`, whose schemes and variance :math:`v(t)` it shares.

    .. math:: S_t = S_0 \exp(r t - \sigma^2 v(t) / 2 + \sigma W^H_t), \qquad S_0 > 0,\ \sigma \ge 0

    It takes the variance that the scheme draws for v, so the mean is :math:`S_0 e^{r t}` on any grid.
    """

    hurst: Value = parameter("TODO", below_half)
    s0: Value = parameter("TODO", positive)
    r: Value = parameter("TODO", finite)
    sigma: Value = parameter("TODO", nonnegative)
    n: int = grid_points()
    t: Value | None = horizon()
    degree: int | None = argument("TODO", default=None)
    _: KW_ONLY
    scheme: str | None = schemes("lift", "convolution")

    _prepare = staticmethod(_prepare_driver)

    @staticmethod
    def _sources(options: Options) -> list[Source]:
        return [*_driver_sources(options), variance_share(options["degree"])]

    @staticmethod
    def _declare(
        family: Family,
        scheme: str,
        degree: int,
        *,
        s0: Expr,
        r: Expr,
        sigma: Expr,
        **inputs: Any,
    ) -> Outputs:
        (driver, _), hurst, t = _driver(family, scheme, inputs), inputs["hurst"], inputs["t"]
        growth = time_to_the(family, 2 * hurst, t) * family.holding(inputs["variance_share"])
        convexity = (sigma * inputs["inverse_gamma"][0]) ** 2 / (4 * hurst) * growth
        return {"s": s0 * (r * family.step_size(t) * family.index + sigma * driver - convexity).exp()}
