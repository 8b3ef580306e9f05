"""Levy processes whose increments are drawn exactly."""

from collections.abc import Callable
from typing import Any, ClassVar, Unpack

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.tracing._domain import Condition, finite, nonnegative, positive
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.modelling._parameters import Value, default
from torch_tensor0.modelling.sources._kernel_laws import InverseGaussianLaw
from torch_tensor0.processes._process import Common, Process
from torch_tensor0.processes._wide_walk import WideWalk


class Levy(Process):
    """A subclass declares the increment over a step of length h."""

    _increment: ClassVar[Callable[..., Expr]]

    def __init__(
        self, n: int, parameters: dict[str, Any], x0: Value | None, t: Value | None, common: Common
    ) -> None:
        super().__init__(n, parameters | {"x0": default(x0, 0.0), "t": default(t, 1.0)}, {}, **common)

    @classmethod
    def _conditions(cls, *options: Any) -> tuple[Condition, ...]:
        return cls._domain + finite("x0") + positive("t")

    @classmethod
    def _declare(cls, family: Family, *, x0: Expr, t: Expr, **given: Any) -> Outputs:
        return {"x": x0 + family.running_sum(cls._increment(family, family.step_size(t), **given))}


class GammaOrStable(WideWalk, Levy):
    """Its increments are gamma or stable draws, whose large values need fine uniforms on a fine grid."""


def _brownian_over(family: Family, clock: Expr, drift: Expr, sigma: Expr) -> Expr:
    return drift * clock + sigma * clock.sqrt() * family.normal()


class Vg(GammaOrStable):
    r"""The variance gamma process (Madan, Carr and Chang 1998), exactly. ``mu`` is their theta.

    .. math:: X_t = x_0 + \mu G_t + \sigma W(G_t), \qquad G_t \sim \nu\,\mathrm{Gamma}(t / \nu)
    """

    _domain = finite("mu") + nonnegative("sigma") + positive("nu")

    def __init__(
        self,
        mu: Value,
        sigma: Value,
        nu: Value,
        n: int,
        x0: Value | None = 0.0,
        t: Value | None = 1.0,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(n, {"mu": mu, "sigma": sigma, "nu": nu}, x0, t, common)

    @staticmethod
    def _increment(family: Family, h: Expr, *, mu: Expr, sigma: Expr, nu: Expr) -> Expr:
        return _brownian_over(family, nu * family.gamma(h / nu), mu, sigma)


class Nig(Levy):
    r"""The normal inverse Gaussian process (Barndorff-Nielsen 1997), exactly.

    .. math:: X_t = x_0 + \theta I_t + \sigma W(I_t)

    I is inverse Gaussian with mean t and variance ``kappa`` t.
    """

    _domain = finite("theta") + nonnegative("sigma") + positive("kappa")

    def __init__(
        self,
        theta: Value,
        sigma: Value,
        kappa: Value,
        n: int,
        x0: Value | None = 0.0,
        t: Value | None = 1.0,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(n, {"theta": theta, "sigma": sigma, "kappa": kappa}, x0, t, common)

    @staticmethod
    def _increment(family: Family, h: Expr, *, theta: Expr, sigma: Expr, kappa: Expr) -> Expr:
        return _brownian_over(family, InverseGaussianLaw(h, h * h / kappa).draw(family), theta, sigma)


class Ig(Levy):
    r""":class:`IGSubordinator` with ``gamma_`` as its ``delta``, and 1 as its ``gamma_``.

    .. math:: X_t - x_0 \sim \mathrm{IG}(\text{mean } \gamma t,\ \text{shape } \gamma^2 t^2)
    """

    _domain = positive("gamma_")

    def __init__(
        self, gamma_: Value, n: int, x0: Value | None = 0.0, t: Value | None = 1.0, **common: Unpack[Common]
    ) -> None:
        super().__init__(n, {"gamma_": gamma_}, x0, t, common)

    @staticmethod
    def _increment(family: Family, h: Expr, *, gamma_: Expr) -> Expr:
        return InverseGaussianLaw(gamma_ * h, (gamma_ * h) ** 2).draw(family)


class BilateralGamma(GammaOrStable):
    r"""The difference of two independent gamma processes (Kuechler and Tappe 2008), exactly.

    .. math:: X_t = x_0 + \mathrm{Gamma}(\alpha_p t) / \lambda_p - \mathrm{Gamma}(\alpha_m t) / \lambda_m
    """

    _domain = positive("alpha_p", "lambda_p", "alpha_m", "lambda_m")

    def __init__(
        self,
        alpha_p: Value,
        lambda_p: Value,
        alpha_m: Value,
        lambda_m: Value,
        n: int,
        x0: Value | None = 0.0,
        t: Value | None = 1.0,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(
            n,
            {"alpha_p": alpha_p, "lambda_p": lambda_p, "alpha_m": alpha_m, "lambda_m": lambda_m},
            x0,
            t,
            common,
        )

    @staticmethod
    def _increment(
        family: Family, h: Expr, *, alpha_p: Expr, lambda_p: Expr, alpha_m: Expr, lambda_m: Expr
    ) -> Expr:
        return family.gamma(alpha_p * h) * (1 / lambda_p) - family.gamma(alpha_m * h) * (1 / lambda_m)


class BilateralGammaMotion(GammaOrStable):
    r""":class:`BilateralGamma` plus an independent Brownian motion, exactly.

    .. math:: X_t = x_0 + \sigma W_t + \mathrm{Gamma}(\alpha_p t) / \lambda_p - \mathrm{Gamma}(\alpha_m t) /
        \lambda_m
    """

    _domain = BilateralGamma._domain + nonnegative("sigma")

    def __init__(
        self,
        sigma: Value,
        alpha_p: Value,
        lambda_p: Value,
        alpha_m: Value,
        lambda_m: Value,
        n: int,
        x0: Value | None = 0.0,
        t: Value | None = 1.0,
        **common: Unpack[Common],
    ) -> None:
        parameters = {
            "sigma": sigma,
            "alpha_p": alpha_p,
            "lambda_p": lambda_p,
            "alpha_m": alpha_m,
            "lambda_m": lambda_m,
        }
        super().__init__(n, parameters, x0, t, common)

    @staticmethod
    def _increment(family: Family, h: Expr, *, sigma: Expr, **given: Expr) -> Expr:
        return BilateralGamma._increment(family, h, **given) + sigma * h.sqrt() * family.normal()
