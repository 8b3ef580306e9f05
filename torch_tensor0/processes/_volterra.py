"""Stochastic Volterra equations with a kernel of the user's choice."""

from dataclasses import KW_ONLY
from typing import Any, Self

import torch
from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr, lift
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._domain import Condition, finite, fraction, nonnegative, positive
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.engine.tracing._functions import polynomial
from torch_tensor0.modelling._arguments import choice, grid_points, horizon, parameter, schemes
from torch_tensor0.modelling._draft import Draft
from torch_tensor0.modelling._parameters import Value, as_parameter, batch_shape, device_of, dtype_of
from torch_tensor0.modelling._source import Options, Source
from torch_tensor0.modelling.dynamics._blocks import ou
from torch_tensor0.modelling.sources._kernels import MAX_NODES, Kernel
from torch_tensor0.modelling.sources._lift import Lift, kernel_argument, square_root_lift
from torch_tensor0.modelling.sources._power_law import (
    INVERSE_GAMMA,
    MEMORY,
    Convolved,
    hurst_taps,
    inverse_gamma,
    power_law_step,
)
from torch_tensor0.processes._process import Process

_PARAM_DOMAINS = {
    "fbm": fraction("param"),
    "power_law": (
        Condition(("param",), "must be finite and above -1/2", lambda x: (x > -0.5) & (x < torch.inf)),
    ),
    "exponential": positive("param"),
}


def _named_kernel_tables(kernel: str, n: int, *, param: Tensor) -> Tables:
    hurst = param if kernel == "fbm" else param + 0.5
    return {**hurst_taps(n, hurst=hurst), **inverse_gamma(hurst=hurst)}


class Volterra(Process):
    r"""The Gaussian Volterra process :math:`X_t = \int_0^t K(t - s)\,dW_s`, with a kernel chosen by name.

    ``"fbm"`` is the Riemann-Liouville kernel, which gives the law of :class:`RlFBm` and not of :class:`Fbm`.
    ``"power_law"`` is ``t ** param``. Both follow the hybrid scheme. ``"exponential"`` is
    ``exp(-param * t)``, and is exact.
    """

    kernel: str = choice('The kernel K: ``"fbm"``, ``"power_law"`` or ``"exponential"``.', *_PARAM_DOMAINS)
    param: Value = parameter("By kernel: the Hurst index in (0, 1), a power above -1/2, or a rate above 0.")
    n: int = grid_points()
    t: Value | None = horizon()

    @staticmethod
    def _domain(options: Options) -> tuple[Condition, ...]:
        return _PARAM_DOMAINS[options["kernel"]]

    @staticmethod
    def _sources(options: Options) -> list[Source]:
        if options["kernel"] == "exponential":
            return []
        return [
            Convolved(_named_kernel_tables, ("param",), MEMORY, INVERSE_GAMMA, settings=(options["kernel"],))
        ]

    @staticmethod
    def _declare(family: Family, kernel: str, *, param: Expr, t: Expr, **inputs: Any) -> Outputs:
        if kernel != "exponential":
            hurst, scale = (param, inputs["inverse_gamma"][0]) if kernel == "fbm" else (param + 0.5, 1.0)
            return {"x": family.holding(power_law_step(family, hurst, t, inputs["memory"], scale)[1])}
        return {"x": ou(family, "exact", lift(0.0), lift(0.0), param, lift(1.0), family.step_size(t))}


class VolterraSquareRoot(Process):
    r"""The Volterra square-root process (Abi Jaber, Larsson and Pulido 2019), a variance with memory.

    .. math:: V_t = v_0 + \int_0^t K(t - s) \left(\kappa (\theta - V)\,ds + \nu \sqrt{V}\,dW\right)

    The schemes are those of :class:`RoughHeston`, so by default V is the average over each step.
    """

    kernel: Kernel = kernel_argument("The kernel K, a ``Kernel`` whose weights are at least 0.")
    kappa: Value = parameter("The speed at which V reverts to theta.", nonnegative)
    theta: Value = parameter("The variance to which V reverts.", nonnegative)
    nu: Value = parameter("The volatility of variance.", nonnegative)
    n: int = grid_points()
    v0: Value | None = parameter(
        "The variance at time 0. None means theta.", nonnegative, default=None, same_as="theta"
    )
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("implicit", "euler")

    @staticmethod
    def _domain(options: Options) -> tuple[Condition, ...]:
        return nonnegative(*{"sum": ["weights"], "exponential": ["c"]}.get(options["kernel"], []))

    @staticmethod
    def _declare(
        family: Family, kernel: str, scheme: str, *, kappa: Expr, theta: Expr, nu: Expr, **inputs: Any
    ) -> Outputs:
        h = family.step_size(inputs["t"])
        step = square_root_lift(family, Lift.of(kernel, inputs), scheme, kappa, theta, nu, inputs["v0"], h)
        return {"v": step.variance}


class GaussianPolynomialVolatility(Process):
    r"""A volatility that is a polynomial of a Gaussian Volterra process (Abi Jaber, Illand and Li 2022).

    .. math:: \sigma_t = \sum_k c_k X_t^k, \qquad X_t = \int_0^t K(t - s)\,dW_s

    Returns:
        ``sample_par(m)`` gives the volatility as a tensor of shape ``(m, n)``. It is the polynomial as it is:
        it may be negative, and is not scaled to a forward variance curve.
    """

    kernel: Kernel = kernel_argument("The kernel K, a ``Kernel`` such as ``RlKernel``.")
    coefficients: Value = parameter("The c_k, which rise in degree from 0 along the last axis.", finite)
    n: int = grid_points()
    t: Value | None = horizon()

    @staticmethod
    def _prepare(draft: Draft) -> None:
        draft.set_shape((draft.length_of("coefficients", most=MAX_NODES),), "coefficients")

    @staticmethod
    def _declare(family: Family, kernel: str, *, coefficients: list[Expr], t: Expr, **inputs: Any) -> Outputs:
        x = family.holding(Lift.of(kernel, inputs).gaussian(family, family.step_size(t)))
        return {"sigma": polynomial(coefficients, x)}

    @classmethod
    def quintic(
        cls,
        kernel: Kernel,
        alpha0: Value,
        alpha1: Value,
        alpha3: Value,
        alpha5: Value,
        n: int,
        t: Value | None = 1.0,
        **keywords: Any,
    ) -> Self:
        """Build the quintic model, whose polynomial has the four alphas at the degrees 0, 1, 3 and 5."""
        given = {"alpha0": alpha0, "alpha1": alpha1, "alpha3": alpha3, "alpha5": alpha5}
        tensors = [value for value in given.values() if isinstance(value, Tensor)]
        device, dtype = (device_of(tensors), dtype_of(tensors)) if tensors else (None, torch.float64)
        alphas = {
            name: torch.as_tensor(as_parameter("quintic", name, value), dtype=dtype, device=device)
            for name, value in given.items()
        }
        a0, a1, a3, a5 = (alpha.expand(batch_shape("quintic", alphas, {})) for alpha in alphas.values())
        coefficients = torch.stack([a0, a1, torch.zeros_like(a0), a3, torch.zeros_like(a0), a5], -1)
        return cls(kernel, coefficients if tensors else coefficients.cpu().numpy(), n, t, **keywords)
