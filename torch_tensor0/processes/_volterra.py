"""Stochastic Volterra equations with a kernel of the user's choice."""

from typing import Any, Self, Unpack

import torch
from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr, lift
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._domain import Condition, finite, fraction, nonnegative, positive
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.engine.tracing._functions import polynomial
from torch_tensor0.modelling._parameters import (
    Value,
    as_parameter,
    batch_shape,
    choose,
    default,
    device_of,
    dtype_of,
    vector_length,
)
from torch_tensor0.modelling.dynamics._blocks import ou
from torch_tensor0.modelling.sources._kernels import MAX_NODES, Kernel
from torch_tensor0.processes._lift import Lift, Lifted, kernel_parts, square_root_lift
from torch_tensor0.processes._power_law import (
    INVERSE_GAMMA,
    MEMORY,
    Convolved,
    hurst_taps,
    inverse_gamma,
    power_law_step,
)
from torch_tensor0.processes._process import Common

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


class Volterra(Convolved):
    r"""The Gaussian process :math:`X_t = \int_0^t K(t - s)\,dW_s` on ``n`` points over ``[0, t]``.

    Args:
        kernel: ``"fbm"`` is the Riemann-Liouville kernel with :math:`0 < H < 1` as ``param``, which gives the
            law of :class:`RlFBm` and not of :class:`Fbm`. ``"power_law"`` is ``t ** param``, for ``param``
            above -1/2. Both follow the hybrid scheme. ``"exponential"`` is ``exp(-param * t)``, and is exact.
    """

    def __init__(
        self, kernel: str, param: Value, n: int, t: Value | None = 1.0, **common: Unpack[Common]
    ) -> None:
        options = {"kernel": choose("Volterra", "kernel", kernel, tuple(_PARAM_DOMAINS))}
        super().__init__(n, {"param": param, "t": default(t, 1.0)}, options, **common)

    @classmethod
    def _conditions(cls, *options: Any) -> tuple[Condition, ...]:
        return _PARAM_DOMAINS[options[0]] + positive("t")

    @classmethod
    def _ports(cls, *options: Any) -> tuple[Port, ...]:
        return () if options[0] == "exponential" else (MEMORY, INVERSE_GAMMA)

    def _is_convolved(self) -> bool:
        return self._options["kernel"] != "exponential"

    def _tables(self) -> Tables:
        if not self._is_convolved():
            return {}
        return self._tabulate(_named_kernel_tables, (self._options["kernel"], self.n), "param")

    @staticmethod
    def _declare(family: Family, kernel: str, *, param: Expr, t: Expr, **inputs: Any) -> Outputs:
        if kernel != "exponential":
            hurst, scale = (param, inputs["inverse_gamma"][0]) if kernel == "fbm" else (param + 0.5, 1.0)
            return {"x": family.holding(power_law_step(family, hurst, t, inputs["memory"], scale)[1])}
        return {"x": ou(family, "exact", lift(0.0), lift(0.0), param, lift(1.0), family.step_size(t))}


class VolterraSquareRoot(Lifted):
    r"""The Volterra square-root process (Abi Jaber, Larsson and Pulido 2019) on ``n`` points over ``[0, t]``.

    .. math:: V_t = v_0 + \int_0^t K(t - s) \left(\kappa (\theta - V)\,ds + \nu \sqrt{V}\,dW\right)

    Every parameter, the kernel's weights included, is at least 0, and ``v0`` defaults to ``theta``. The
    schemes are those of :class:`RoughHeston`, so by default V is the average over each step.
    """

    _domain = nonnegative("kappa", "theta", "nu", "v0") + positive("t")

    def __init__(
        self,
        kernel: Kernel,
        kappa: Value,
        theta: Value,
        nu: Value,
        n: int,
        v0: Value | None = None,
        t: Value | None = 1.0,
        *,
        scheme: str | None = "implicit",
        **common: Unpack[Common],
    ) -> None:
        parameters, options = kernel_parts("VolterraSquareRoot", kernel, n)
        own = {"kappa": kappa, "theta": theta, "nu": nu, "v0": default(v0, theta), "t": default(t, 1.0)}
        options["scheme"] = choose("VolterraSquareRoot", "scheme", scheme, ("implicit", "euler"))
        super().__init__(n, parameters | own, options, kernel._shapes, **common)

    @classmethod
    def _conditions(cls, *options: Any) -> tuple[Condition, ...]:
        weights = {"sum": ("weights",), "exponential": ("c",)}.get(options[0], ())
        return super()._conditions(*options) + nonnegative(*weights)

    @staticmethod
    def _declare(
        family: Family,
        kernel: str,
        degree: int,
        scheme: str,
        *,
        kappa: Expr,
        theta: Expr,
        nu: Expr,
        v0: Expr,
        t: Expr,
        **inputs: Any,
    ) -> Outputs:
        lift = Lift.of(kernel, inputs)
        return {
            "v": square_root_lift(family, lift, scheme, kappa, theta, nu, v0, family.step_size(t)).variance
        }


class GaussianPolynomialVolatility(Lifted):
    r"""A polynomial of a Gaussian Volterra process (Abi Jaber, Illand and Li 2022) on ``n`` points.

    .. math:: \sigma_t = \sum_k c_k X_t^k, \qquad X_t = \int_0^t K(t - s)\,dW_s

    ``coefficients`` rise in degree along their last axis. The result is that polynomial as it is: it may be
    negative, and is not scaled to a forward variance curve.
    """

    _domain = finite("coefficients") + positive("t")

    def __init__(
        self, kernel: Kernel, coefficients: Value, n: int, t: Value | None = 1.0, **common: Unpack[Common]
    ) -> None:
        owner = "GaussianPolynomialVolatility"
        parameters, options = kernel_parts(owner, kernel, n)
        shapes = {
            **kernel._shapes,
            "coefficients": (vector_length(owner, {"coefficients": coefficients}, MAX_NODES),),
        }
        super().__init__(
            n, parameters | {"coefficients": coefficients, "t": default(t, 1.0)}, options, shapes, **common
        )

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
        **common: Unpack[Common],
    ) -> Self:
        """The polynomial with these coefficients at the degrees 0, 1, 3 and 5."""
        given = {"alpha0": alpha0, "alpha1": alpha1, "alpha3": alpha3, "alpha5": alpha5}
        tensors = [value for value in given.values() if isinstance(value, Tensor)]
        device, dtype = (device_of(tensors), dtype_of(tensors)) if tensors else (None, torch.float64)
        alphas = {
            name: torch.as_tensor(as_parameter("quintic", name, value), dtype=dtype, device=device)
            for name, value in given.items()
        }
        a0, a1, a3, a5 = (alpha.expand(batch_shape("quintic", alphas, {})) for alpha in alphas.values())
        coefficients = torch.stack([a0, a1, torch.zeros_like(a0), a3, torch.zeros_like(a0), a5], -1)
        return cls(kernel, coefficients if tensors else coefficients.cpu().numpy(), n, t, **common)

    @staticmethod
    def _declare(
        family: Family, kernel: str, degree: int, *, coefficients: list[Expr], t: Expr, **inputs: Any
    ) -> Outputs:
        x = family.holding(Lift.of(kernel, inputs).gaussian(family, family.step_size(t)))
        return {"sigma": polynomial(coefficients, x)}
