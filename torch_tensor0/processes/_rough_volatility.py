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
    up_to_half,
)
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.engine.tracing._functions import time_to_the
from torch_tensor0.modelling._arguments import argument, grid_points, horizon, parameter, schemes
from torch_tensor0.modelling._draft import Draft
from torch_tensor0.modelling._parameters import Value, as_parameter, default
from torch_tensor0.modelling._source import Options, Source
from torch_tensor0.modelling.dynamics._blocks import complement
from torch_tensor0.modelling.dynamics._heston_factor import HestonPaths
from torch_tensor0.modelling.sources._jumps import compensated_jumps
from torch_tensor0.modelling.sources._kernel_laws import NormalLaw
from torch_tensor0.modelling.sources._kernels import node_count
from torch_tensor0.modelling.sources._lift import Lift, lift_source, square_root_lift
from torch_tensor0.modelling.sources._power_law import power_law_memory, power_law_step
from torch_tensor0.modelling.sources._scheme_variance import variance_share
from torch_tensor0.processes._process import Process


class RoughBergomi(Process):
    r"""The rough Bergomi model (Bayer, Friz and Gatheral 2016) on ``n`` points over ``[0, t]``.

    .. math::

        dS = r S\,dt + \sqrt{v}\,S\,dW_1, \qquad v_t = v_0^2 \exp(\nu Y_t - \nu^2 t^{2H} / 2), \qquad
        Y_t = \sqrt{2H} \int_0^t (t - s)^{H - 1/2}\,dW_2

    ``v0`` is a volatility, so ``v`` starts at ``v0 ** 2``. ``rho`` correlates the two motions, and
    :math:`0 < H \le 1/2`. Y follows the hybrid scheme (Bennedsen, Lunde and Pakkanen 2017), and
    :math:`\ln S` takes v at the start of each step.
    """

    hurst: Value = parameter("TODO", up_to_half)
    nu: Value = parameter("TODO", nonnegative)
    r: Value = parameter("TODO", finite)
    rho: Value = parameter("TODO", correlation)
    n: int = grid_points()
    v0: Value | None = parameter("TODO", nonnegative, default=1.0)
    s0: Value | None = parameter("TODO", positive, default=100.0)
    t: Value | None = horizon()

    _result = HestonPaths
    _sources = (
        power_law_memory(),
        variance_share(),
    )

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


def _prepare_lift(draft: Draft) -> None:
    draft.options["kernel"] = "rl"
    draft.set_option("degree", node_count(draft.owner, draft.given["degree"], draft.n))


def _lift_sources(options: Options) -> list[Source]:
    return [lift_source("rl", options["degree"])]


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


class RoughHeston(Process):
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

    hurst: Value = parameter("TODO", up_to_half)
    theta: Value = parameter("TODO", nonnegative)
    kappa: Value = parameter("TODO", nonnegative)
    nu: Value = parameter("TODO", nonnegative)
    n: int = grid_points()
    v0: Value | None = parameter("TODO", nonnegative, default=1.0)
    c1: float | None = argument("TODO", default=None)
    c2: float | None = argument("TODO", default=None)
    t: Value | None = horizon()
    mu: Value | None = parameter("TODO", finite, default=0.0)
    s0: Value | None = parameter("TODO", positive, default=1.0)
    rho: Value | None = parameter("TODO", correlation, default=0.0)
    _: KW_ONLY
    degree: int | None = argument("TODO", default=None)
    scheme: str | None = schemes("implicit", "euler")

    _result = HestonPaths
    _sources = staticmethod(_lift_sources)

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
    def _declare(
        family: Family, kernel: str, degree: int, scheme: str, *, nu: Expr, v0: Expr, **inputs: Any
    ) -> Outputs:
        return _rough_heston(family, scheme, nu, v0 * v0, inputs)


class RlHeston(Process):
    """:class:`RoughHeston` in other terms: ``v0`` is a variance, ``sigma`` is its ``nu``, and H is below 1/2.

    ``s0=None`` means 1, and ``v0=None`` means ``theta``.
    """

    hurst: Value = parameter("TODO", below_half)
    s0: Value | None = parameter("TODO", positive)
    v0: Value | None = parameter("TODO", nonnegative, same_as="theta")
    kappa: Value = parameter("TODO", nonnegative)
    theta: Value = parameter("TODO", nonnegative)
    sigma: Value = parameter("TODO", nonnegative)
    rho: Value = parameter("TODO", correlation)
    mu: Value = parameter("TODO", finite)
    n: int = grid_points()
    t: Value | None = horizon()
    degree: int | None = argument("TODO", default=None)
    _: KW_ONLY
    scheme: str | None = schemes("implicit", "euler")

    _result = HestonPaths
    _sources = staticmethod(_lift_sources)

    @staticmethod
    def _prepare(draft: Draft) -> None:
        _prepare_lift(draft)
        draft.parameters["s0"] = default(draft.given["s0"], 1.0)

    @staticmethod
    def _declare(
        family: Family, kernel: str, degree: int, scheme: str, *, sigma: Expr, v0: Expr, **inputs: Any
    ) -> Outputs:
        return _rough_heston(family, scheme, sigma, v0, inputs)


class FBatesSvj(Process):
    """:class:`RoughHeston` with jumps in the price, compensated so that the mean price grows at ``mu``.

    Here ``v0`` is a variance and ``xi`` the volatility of variance. Jumps arrive at the rate ``lambda_``, and
    their logarithms are normal with mean ``nu`` and deviation ``omega``. ``lambda_`` and ``t`` steer the
    number of jumps, so asking for their derivatives is an error.
    """

    hurst: Value = parameter("TODO", up_to_half)
    mu: Value = parameter("TODO", finite)
    s0: Value = parameter("TODO", positive)
    v0: Value = parameter("TODO", nonnegative)
    theta: Value = parameter("TODO", nonnegative)
    kappa: Value = parameter("TODO", nonnegative)
    xi: Value = parameter("TODO", nonnegative)
    rho: Value = parameter("TODO", correlation)
    lambda_: Value = parameter("TODO", nonnegative)
    nu: Value = parameter("TODO", finite)
    omega: Value = parameter("TODO", nonnegative)
    n: int = grid_points()
    t: Value | None = horizon()
    _: KW_ONLY
    degree: int | None = argument("TODO", default=None)
    scheme: str | None = schemes("implicit", "euler")

    _result = HestonPaths
    _sources = staticmethod(_lift_sources)
    _prepare = staticmethod(_prepare_lift)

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
