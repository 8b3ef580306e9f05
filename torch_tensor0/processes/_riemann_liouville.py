"""Models driven by the Riemann-Liouville process W^H, Brownian motion convolved with an RlKernel."""

from typing import Any, Unpack

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._domain import below_half, finite, nonnegative, positive
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.engine.tracing._functions import time_to_the
from torch_tensor0.modelling._parameters import Value, choose, default
from torch_tensor0.modelling.sources._kernels import node_count
from torch_tensor0.processes._lift import Lift, lift_ports, lift_tables
from torch_tensor0.processes._power_law import (
    INVERSE_GAMMA,
    MEMORY,
    Convolved,
    hurst_taps,
    inverse_gamma,
    power_law_step,
)
from torch_tensor0.processes._process import Common
from torch_tensor0.processes._scheme_variance import (
    VARIANCE_SHARE,
    hybrid_variance_share,
    lift_variance_share,
)


class _Driven(Convolved):
    def __init__(
        self, n: int, parameters: dict[str, Any], degree: int | None, scheme: str | None, common: Common
    ) -> None:
        owner = type(self).__name__
        chosen = choose(owner, "scheme", scheme, ("lift", "convolution"))
        if chosen != "lift" and degree is not None:
            raise ValueError(
                f"{owner}: degree={degree!r} counts the nodes of the lift, but scheme={scheme!r}. Drop one."
            )
        options = {"scheme": chosen, "degree": node_count(owner, degree, n) if chosen == "lift" else None}
        super().__init__(n, parameters, options, **common)

    @classmethod
    def _ports(cls, *options: Any) -> tuple[Port, ...]:
        return (*(lift_ports("rl", options[1]) if options[0] == "lift" else (MEMORY,)), INVERSE_GAMMA)

    def _is_convolved(self) -> bool:
        return self._options["scheme"] != "lift"

    def _tables(self) -> Tables:
        if self._is_convolved():
            tables = self._tabulate(hurst_taps, (self.n,), "hurst")
        else:
            tables = self._tabulate(lift_tables, ("rl", self._options["degree"], self.n), "hurst", "t")
        return {**tables, **self._tabulate(inverse_gamma, (), "hurst")}


def _driver(family: Family, scheme: str, inputs: dict[str, Any]) -> tuple[Expr, Expr]:
    """W^H as a state, and its value after the step."""
    if scheme == "lift":
        updated = Lift.of("rl", inputs).gaussian(family, family.step_size(inputs["t"]))
    else:
        _, updated = power_law_step(
            family, inputs["hurst"], inputs["t"], inputs["memory"], *inputs["inverse_gamma"]
        )
    return family.holding(updated), updated


class RlFBm(_Driven):
    r"""The Riemann-Liouville process on ``n`` points over ``[0, t]``, for :math:`0 < H < 1/2`.

    .. math:: W^H_t = \int_0^t \frac{(t - s)^{H - 1/2}}{\Gamma(H + 1/2)}\,dW_s

    It is not :class:`Fbm`: its increments are not stationary, and its variance is
    :math:`v(t) = t^{2H} / (2H\,\Gamma(H + 1/2)^2)`. ``scheme="lift"`` carries ``degree`` exponentials (see
    :class:`RlKernel`), and ``"convolution"`` takes one Fourier transform. Both see the same noise.
    """

    _domain = below_half("hurst") + positive("t")

    def __init__(
        self,
        hurst: Value,
        n: int,
        t: Value | None = 1.0,
        degree: int | None = None,
        *,
        scheme: str | None = "lift",
        **common: Unpack[Common],
    ) -> None:
        super().__init__(n, {"hurst": hurst, "t": default(t, 1.0)}, degree, scheme, common)

    @staticmethod
    def _declare(family: Family, scheme: str, degree: int, **inputs: Any) -> Outputs:
        return {"x": _driver(family, scheme, inputs)[0]}


class RlFOU(_Driven):
    r"""An Ornstein-Uhlenbeck process driven by :class:`RlFBm`, whose schemes it shares. The drift is Euler's.

    .. math:: dX = \kappa (\mu - X)\,dt + \sigma\,dW^H, \qquad \kappa, \sigma \ge 0
    """

    _domain = below_half("hurst") + nonnegative("kappa", "sigma") + finite("mu", "x0") + positive("t")

    def __init__(
        self,
        hurst: Value,
        kappa: Value,
        mu: Value,
        sigma: Value,
        n: int,
        x0: Value | None = 0.0,
        t: Value | None = 1.0,
        degree: int | None = None,
        *,
        scheme: str | None = "lift",
        **common: Unpack[Common],
    ) -> None:
        parameters = {"hurst": hurst, "kappa": kappa, "mu": mu, "sigma": sigma}
        super().__init__(
            n, parameters | {"x0": default(x0, 0.0), "t": default(t, 1.0)}, degree, scheme, common
        )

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


class RlBlackScholes(_Driven):
    r"""The Wick exponential of :class:`RlFBm`, whose schemes and variance :math:`v(t)` it shares.

    .. math:: S_t = S_0 \exp(r t - \sigma^2 v(t) / 2 + \sigma W^H_t), \qquad S_0 > 0,\ \sigma \ge 0

    It takes the variance that the scheme draws for v, so the mean is :math:`S_0 e^{r t}` on any grid.
    """

    _domain = below_half("hurst") + positive("s0", "t") + finite("r") + nonnegative("sigma")

    def __init__(
        self,
        hurst: Value,
        s0: Value,
        r: Value,
        sigma: Value,
        n: int,
        t: Value | None = 1.0,
        degree: int | None = None,
        *,
        scheme: str | None = "lift",
        **common: Unpack[Common],
    ) -> None:
        parameters = {"hurst": hurst, "s0": s0, "r": r, "sigma": sigma, "t": default(t, 1.0)}
        super().__init__(n, parameters, degree, scheme, common)

    @classmethod
    def _ports(cls, *options: Any) -> tuple[Port, ...]:
        return (*super()._ports(*options), VARIANCE_SHARE)

    def _tables(self) -> Tables:
        if self._is_convolved():
            share = self._tabulate(hybrid_variance_share, (self.n,), "hurst")
        else:
            share = self._tabulate(lift_variance_share, (self._options["degree"], self.n), "hurst", "t")
        return {**super()._tables(), **share}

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
