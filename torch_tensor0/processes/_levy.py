"""Levy processes whose increments are drawn exactly."""

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.tracing._domain import finite, nonnegative, positive
from torch_tensor0.engine.tracing._family import Family
from torch_tensor0.modelling._arguments import grid_points, horizon, parameter
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.modelling.dynamics._blocks import levy_paths
from torch_tensor0.modelling.sources._grids import FineUniformsGrid
from torch_tensor0.modelling.sources._kernel_laws import InverseGaussianLaw
from torch_tensor0.processes._process import Process


def _brownian_over(family: Family, clock: Expr, drift: Expr, sigma: Expr) -> Expr:
    return drift * clock + sigma * clock.sqrt() * family.normal()


class Vg(Process):
    r"""The variance gamma process (Madan, Carr and Chang 1998), exactly. ``mu`` is their theta.

    .. math:: X_t = x_0 + \mu G_t + \sigma W(G_t), \qquad G_t \sim \nu\,\mathrm{Gamma}(t / \nu)
    """

    mu: Value = parameter("TODO", finite)
    sigma: Value = parameter("TODO", nonnegative)
    nu: Value = parameter("TODO", positive)
    n: int = grid_points()
    x0: Value | None = parameter("TODO", finite, default=0.0)
    t: Value | None = horizon()

    _sources = (FineUniformsGrid(),)

    @staticmethod
    @levy_paths
    def _declare(family: Family, h: Expr, *, mu: Expr, sigma: Expr, nu: Expr) -> Expr:
        return _brownian_over(family, nu * family.gamma(h / nu), mu, sigma)


class Nig(Process):
    r"""The normal inverse Gaussian process (Barndorff-Nielsen 1997), exactly.

    .. math:: X_t = x_0 + \theta I_t + \sigma W(I_t)

    I is inverse Gaussian with mean t and variance ``kappa`` t.
    """

    theta: Value = parameter("TODO", finite)
    sigma: Value = parameter("TODO", nonnegative)
    kappa: Value = parameter("TODO", positive)
    n: int = grid_points()
    x0: Value | None = parameter("TODO", finite, default=0.0)
    t: Value | None = horizon()

    @staticmethod
    @levy_paths
    def _declare(family: Family, h: Expr, *, theta: Expr, sigma: Expr, kappa: Expr) -> Expr:
        return _brownian_over(family, InverseGaussianLaw(h, h * h / kappa).draw(family), theta, sigma)


class Ig(Process):
    r""":class:`IGSubordinator` with ``gamma_`` as its ``delta``, and 1 as its ``gamma_``.

    .. math:: X_t - x_0 \sim \mathrm{IG}(\text{mean } \gamma t,\ \text{shape } \gamma^2 t^2)
    """

    gamma_: Value = parameter("TODO", positive)
    n: int = grid_points()
    x0: Value | None = parameter("TODO", finite, default=0.0)
    t: Value | None = horizon()

    @staticmethod
    @levy_paths
    def _declare(family: Family, h: Expr, *, gamma_: Expr) -> Expr:
        return InverseGaussianLaw(gamma_ * h, (gamma_ * h) ** 2).draw(family)


def _bilateral_gamma(
    family: Family, h: Expr, *, alpha_p: Expr, lambda_p: Expr, alpha_m: Expr, lambda_m: Expr
) -> Expr:
    return family.gamma(alpha_p * h) * (1 / lambda_p) - family.gamma(alpha_m * h) * (1 / lambda_m)


class BilateralGamma(Process):
    r"""The difference of two independent gamma processes (Kuechler and Tappe 2008), exactly.

    .. math:: X_t = x_0 + \mathrm{Gamma}(\alpha_p t) / \lambda_p - \mathrm{Gamma}(\alpha_m t) / \lambda_m
    """

    alpha_p: Value = parameter("TODO", positive)
    lambda_p: Value = parameter("TODO", positive)
    alpha_m: Value = parameter("TODO", positive)
    lambda_m: Value = parameter("TODO", positive)
    n: int = grid_points()
    x0: Value | None = parameter("TODO", finite, default=0.0)
    t: Value | None = horizon()

    _sources = (FineUniformsGrid(),)
    _declare = staticmethod(levy_paths(_bilateral_gamma))


class BilateralGammaMotion(Process):
    r""":class:`BilateralGamma` plus an independent Brownian motion, exactly.

    .. math:: X_t = x_0 + \sigma W_t + \mathrm{Gamma}(\alpha_p t) / \lambda_p - \mathrm{Gamma}(\alpha_m t) /
        \lambda_m
    """

    sigma: Value = parameter("TODO", nonnegative)
    alpha_p: Value = parameter("TODO", positive)
    lambda_p: Value = parameter("TODO", positive)
    alpha_m: Value = parameter("TODO", positive)
    lambda_m: Value = parameter("TODO", positive)
    n: int = grid_points()
    x0: Value | None = parameter("TODO", finite, default=0.0)
    t: Value | None = horizon()

    _sources = (FineUniformsGrid(),)

    @staticmethod
    @levy_paths
    def _declare(family: Family, h: Expr, *, sigma: Expr, **given: Expr) -> Expr:
        return _bilateral_gamma(family, h, **given) + sigma * h.sqrt() * family.normal()
