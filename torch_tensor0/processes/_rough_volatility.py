"""Prices under rough volatility. Each gives ``(s, v)``, the price and its variance."""

from typing import Any, Unpack

from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._domain import (
    Condition,
    below_half,
    correlation,
    finite,
    nonnegative,
    positive,
    up_to_half,
)
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.engine.tracing._functions import time_to_the
from torch_tensor0.modelling._parameters import Value, as_parameter, choose, default
from torch_tensor0.modelling.dynamics._blocks import complement
from torch_tensor0.modelling.dynamics._heston_factor import HestonPaths
from torch_tensor0.modelling.sources._kernel_laws import NormalLaw
from torch_tensor0.modelling.sources._kernels import node_count
from torch_tensor0.processes._jumps import compensated_jumps
from torch_tensor0.processes._lift import Lift, Lifted, square_root_lift
from torch_tensor0.processes._power_law import MEMORY, Convolved, hurst_taps, power_law_step
from torch_tensor0.processes._process import Common
from torch_tensor0.processes._scheme_variance import VARIANCE_SHARE, hybrid_variance_share


class RoughBergomi(Convolved):
    r"""The rough Bergomi model (Bayer, Friz and Gatheral 2016) on ``n`` points over ``[0, t]``.

    .. math::

        dS = r S\,dt + \sqrt{v}\,S\,dW_1, \qquad v_t = v_0^2 \exp(\nu Y_t - \nu^2 t^{2H} / 2), \qquad
        Y_t = \sqrt{2H} \int_0^t (t - s)^{H - 1/2}\,dW_2

    ``v0`` is a volatility, so ``v`` starts at ``v0 ** 2``. ``rho`` correlates the two motions, and
    :math:`0 < H \le 1/2`. Y follows the hybrid scheme (Bennedsen, Lunde and Pakkanen 2017), and
    :math:`\ln S` takes v at the start of each step.
    """

    _domain = (
        up_to_half("hurst") + nonnegative("nu", "v0") + finite("r") + correlation("rho") + positive("s0", "t")
    )
    _result = HestonPaths

    def __init__(
        self,
        hurst: Value,
        nu: Value,
        r: Value,
        rho: Value,
        n: int,
        v0: Value | None = 1.0,
        s0: Value | None = 100.0,
        t: Value | None = 1.0,
        **common: Unpack[Common],
    ) -> None:
        parameters = {"hurst": hurst, "nu": nu, "r": r, "rho": rho}
        parameters |= {"v0": default(v0, 1.0), "s0": default(s0, 100.0), "t": default(t, 1.0)}
        super().__init__(n, parameters, {}, **common)

    @classmethod
    def _ports(cls, *options: Any) -> tuple[Port, ...]:
        return MEMORY, VARIANCE_SHARE

    def _tables(self) -> Tables:
        share = self._tabulate(hybrid_variance_share, (self.n,), "hurst")
        return {**self._tabulate(hurst_taps, (self.n,), "hurst"), **share}

    @staticmethod
    def _declare(
        family: Family,
        *,
        hurst: Expr,
        nu: Expr,
        r: Expr,
        rho: Expr,
        v0: Expr,
        s0: Expr,
        t: Expr,
        **inputs: Any,
    ) -> Outputs:
        h, (driver, y) = (
            family.step_size(t),
            power_law_step(family, hurst, t, inputs["memory"], (2 * hurst).sqrt()),
        )
        volatility = family.state(v0)
        y_variance = inputs["variance_share"] * time_to_the(family, 2 * hurst, t, ahead=1)
        family.advance(volatility, v0 * (nu / 2 * y - nu * nu / 4 * y_variance).exp())
        noise = rho * h.sqrt() * driver + complement(rho) * h.sqrt() * family.normal()
        log_growth = family.running_sum(r * h + volatility * (noise + -h / 2 * volatility))
        return {"s": s0 * log_growth.exp(), "v": volatility * volatility}


class _RoughSquareRoot(Lifted):
    _result = HestonPaths

    def __init__(
        self, n: int, parameters: dict[str, Any], degree: int | None, scheme: str | None, common: Common
    ) -> None:
        owner = type(self).__name__
        options = {
            "kernel": "rl",
            "degree": node_count(owner, degree, n),
            "scheme": choose(owner, "scheme", scheme, ("implicit", "euler")),
        }
        super().__init__(n, parameters, options, **common)

    @classmethod
    def _conditions(cls, *options: Any) -> tuple[Condition, ...]:
        return cls._domain


def _rough_heston(
    family: Family, scheme: str, nu: Expr, v0: Expr, inputs: dict[str, Any], jumps: Expr | float = 0.0
) -> Outputs:
    h, rho = family.step_size(inputs["t"]), inputs["rho"]
    step = square_root_lift(
        family, Lift.of("rl", inputs), scheme, inputs["kappa"], inputs["theta"], nu, v0, h
    )
    own = complement(rho) * (step.root * family.normal())
    log_growth = family.running_sum(inputs["mu"] * h + -0.5 * step.integral + rho * step.noise + own + jumps)
    return {"s": inputs["s0"] * log_growth.exp(), "v": step.variance}


_HESTON_DOMAIN = nonnegative("v0", "kappa", "theta") + correlation("rho") + finite("mu") + positive("s0", "t")


class RoughHeston(_RoughSquareRoot):
    r"""The rough Heston model (El Euch and Rosenbaum 2019) on ``n`` points over ``[0, t]``.

    .. math::

        dS = \mu S\,dt + \sqrt{v}\,S\,dW_1, \qquad v_t = v_0^2 + \int_0^t
        \frac{(t - s)^{H - 1/2}}{\Gamma(H + 1/2)} \left(\kappa (\theta - v)\,ds + \nu \sqrt{v}\,dW_2\right)

    ``v0`` is a volatility, so ``v`` starts at ``v0 ** 2``, but ``theta`` is a variance. ``rho`` correlates
    the two motions, and :math:`0 < H \le 1/2`.

    Args:
        c1, c2: They have no meaning in this model, and must be None or 1.
        degree: The number of exponentials that carry the memory. See :class:`RlKernel`.
        scheme: ``"implicit"`` draws the integral of v over each step (Abi Jaber and Attal 2025), and reports
            its average over the step. ``"euler"`` truncates point values, which biases v upwards at small H.
    """

    _domain = up_to_half("hurst") + nonnegative("nu") + _HESTON_DOMAIN

    def __init__(
        self,
        hurst: Value,
        theta: Value,
        kappa: Value,
        nu: Value,
        n: int,
        v0: Value | None = 1.0,
        c1: float | None = None,
        c2: float | None = None,
        t: Value | None = 1.0,
        mu: Value | None = 0.0,
        s0: Value | None = 1.0,
        rho: Value | None = 0.0,
        *,
        degree: int | None = None,
        scheme: str | None = "implicit",
        **common: Unpack[Common],
    ) -> None:
        for name, value in (("c1", c1), ("c2", c2)):
            given = as_parameter("RoughHeston", name, default(value, 1.0))
            if isinstance(given, Tensor) or given != 1:
                raise ValueError(
                    f"RoughHeston: {name} has no meaning in this model, but got {value!r}. Leave it out."
                )
        parameters = {"hurst": hurst, "theta": theta, "kappa": kappa, "nu": nu, "v0": default(v0, 1.0)}
        parameters |= {
            "t": default(t, 1.0),
            "mu": default(mu, 0.0),
            "s0": default(s0, 1.0),
            "rho": default(rho, 0.0),
        }
        super().__init__(n, parameters, degree, scheme, common)

    @staticmethod
    def _declare(
        family: Family, kernel: str, degree: int, scheme: str, *, nu: Expr, v0: Expr, **inputs: Any
    ) -> Outputs:
        return _rough_heston(family, scheme, nu, v0 * v0, inputs)


class RlHeston(_RoughSquareRoot):
    """:class:`RoughHeston` in other terms: ``v0`` is a variance, ``sigma`` is its ``nu``, and H is below 1/2.

    ``s0=None`` means 1, and ``v0=None`` means ``theta``.
    """

    _domain = below_half("hurst") + nonnegative("sigma") + _HESTON_DOMAIN

    def __init__(
        self,
        hurst: Value,
        s0: Value | None,
        v0: Value | None,
        kappa: Value,
        theta: Value,
        sigma: Value,
        rho: Value,
        mu: Value,
        n: int,
        t: Value | None = 1.0,
        degree: int | None = None,
        *,
        scheme: str | None = "implicit",
        **common: Unpack[Common],
    ) -> None:
        parameters = {
            "hurst": hurst,
            "s0": default(s0, 1.0),
            "v0": default(v0, theta),
            "kappa": kappa,
            "theta": theta,
        }
        parameters |= {"sigma": sigma, "rho": rho, "mu": mu, "t": default(t, 1.0)}
        super().__init__(n, parameters, degree, scheme, common)

    @staticmethod
    def _declare(
        family: Family, kernel: str, degree: int, scheme: str, *, sigma: Expr, v0: Expr, **inputs: Any
    ) -> Outputs:
        return _rough_heston(family, scheme, sigma, v0, inputs)


class FBatesSvj(_RoughSquareRoot):
    """:class:`RoughHeston` with jumps in the price, compensated so that the mean price grows at ``mu``.

    Here ``v0`` is a variance and ``xi`` the volatility of variance. Jumps arrive at the rate ``lambda_``, and
    their logarithms are normal with mean ``nu`` and deviation ``omega``. ``lambda_`` and ``t`` steer the
    number of jumps, so asking for their derivatives is an error.
    """

    _domain = up_to_half("hurst") + nonnegative("xi", "lambda_", "omega") + finite("nu") + _HESTON_DOMAIN

    def __init__(
        self,
        hurst: Value,
        mu: Value,
        s0: Value,
        v0: Value,
        theta: Value,
        kappa: Value,
        xi: Value,
        rho: Value,
        lambda_: Value,
        nu: Value,
        omega: Value,
        n: int,
        t: Value | None = 1.0,
        *,
        degree: int | None = None,
        scheme: str | None = "implicit",
        **common: Unpack[Common],
    ) -> None:
        parameters = {"hurst": hurst, "mu": mu, "s0": s0, "v0": v0, "theta": theta, "kappa": kappa, "xi": xi}
        parameters |= {"rho": rho, "lambda_": lambda_, "nu": nu, "omega": omega, "t": default(t, 1.0)}
        super().__init__(n, parameters, degree, scheme, common)

    @staticmethod
    def _declare(
        family: Family,
        kernel: str,
        degree: int,
        scheme: str,
        *,
        xi: Expr,
        v0: Expr,
        lambda_: Expr,
        nu: Expr,
        omega: Expr,
        **inputs: Any,
    ) -> Outputs:
        jumps = compensated_jumps(family, NormalLaw(nu, omega), lambda_, family.step_size(inputs["t"]))
        return _rough_heston(family, scheme, xi, v0, inputs, jumps)
