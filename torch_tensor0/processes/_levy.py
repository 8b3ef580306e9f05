"""Levy processes whose increments are drawn exactly."""

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.tracing._domain import finite, nonnegative, positive
from torch_tensor0.engine.tracing._family import Family
from torch_tensor0.modelling._arguments import grid_points, horizon, parameter
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.modelling.dynamics._blocks import levy_paths
from torch_tensor0.modelling.dynamics._drivers import brownian
from torch_tensor0.modelling.sources._grids import FineUniformsGrid
from torch_tensor0.modelling.sources._kernel_laws import InverseGaussianLaw
from torch_tensor0.processes._process import Process


def _brownian_over(family: Family, clock: Expr, drift: Expr, sigma: Expr) -> Expr:
    return drift * clock + sigma * clock.sqrt() * family.normal()


class Vg(Process):
    r"""The variance gamma process (Madan, Carr and Chang 1998), exactly.

    .. math:: X_t = x_0 + \mu G_t + \sigma W(G_t), \qquad G_t \sim \nu\,\mathrm{Gamma}(t / \nu)

    Example:
        >>> from torch_tensor0.processes import Vg
        >>> x = Vg(mu=-0.1, sigma=0.2, nu=0.3, n=13, seed=0).sample_par(100_000)
        >>> round(x[:, -1].mean().item(), 2)
        -0.1
    """

    mu: Value = parameter("The drift on the gamma clock G, which the paper calls theta.", finite)
    sigma: Value = parameter("The volatility on the gamma clock G.", nonnegative)
    nu: Value = parameter("The variance of G per unit of time. The mean of G is t.", positive)
    n: int = grid_points()
    x0: Value | None = parameter("The value of X at time 0.", finite, default=0.0)
    t: Value | None = horizon()

    _sources = (FineUniformsGrid(),)

    @staticmethod
    @levy_paths
    def _declare(family: Family, h: Expr, *, mu: Expr, sigma: Expr, nu: Expr) -> Expr:
        return _brownian_over(family, nu * family.gamma(h / nu), mu, sigma)


class Nig(Process):
    r"""The normal inverse Gaussian process (Barndorff-Nielsen 1997), exactly.

    .. math:: X_t = x_0 + \theta I_t + \sigma W(I_t)
    """

    theta: Value = parameter("The drift on the inverse Gaussian clock I.", finite)
    sigma: Value = parameter("The volatility on the inverse Gaussian clock I.", nonnegative)
    kappa: Value = parameter("The variance of I per unit of time. The mean of I is t.", positive)
    n: int = grid_points()
    x0: Value | None = parameter("The value of X at time 0.", finite, default=0.0)
    t: Value | None = horizon()

    @staticmethod
    @levy_paths
    def _declare(family: Family, h: Expr, *, theta: Expr, sigma: Expr, kappa: Expr) -> Expr:
        return _brownian_over(family, InverseGaussianLaw(h, h * h / kappa).draw(family), theta, sigma)


class Ig(Process):
    r"""The inverse Gaussian process with one parameter, exactly. It equals ``IGSubordinator(gamma_, 1)``.

    .. math:: X_t - x_0 \sim \mathrm{IG}(\text{mean } \gamma t,\ \text{shape } \gamma^2 t^2)
    """

    gamma_: Value = parameter("Both the mean and the variance of the rise in unit time.", positive)
    n: int = grid_points()
    x0: Value | None = parameter("The value of X at time 0.", finite, default=0.0)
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

    alpha_p: Value = parameter("The shape of the rising gamma process, per unit of time.", positive)
    lambda_p: Value = parameter("The rate, or inverse scale, of the rising gamma process.", positive)
    alpha_m: Value = parameter("The shape of the falling gamma process, per unit of time.", positive)
    lambda_m: Value = parameter("The rate, or inverse scale, of the falling gamma process.", positive)
    n: int = grid_points()
    x0: Value | None = parameter("The value of X at time 0.", finite, default=0.0)
    t: Value | None = horizon()

    _sources = (FineUniformsGrid(),)
    _declare = staticmethod(levy_paths(_bilateral_gamma))


class BilateralGammaMotion(Process):
    r"""The difference of two gamma processes plus a Brownian motion, all independent, exactly.

    .. math:: X_t = x_0 + \sigma W_t + \mathrm{Gamma}(\alpha_p t) / \lambda_p - \mathrm{Gamma}(\alpha_m t) /
        \lambda_m
    """

    sigma: Value = parameter("The volatility of the Brownian part.", nonnegative)
    alpha_p: Value = parameter("The shape of the rising gamma process, per unit of time.", positive)
    lambda_p: Value = parameter("The rate, or inverse scale, of the rising gamma process.", positive)
    alpha_m: Value = parameter("The shape of the falling gamma process, per unit of time.", positive)
    lambda_m: Value = parameter("The rate, or inverse scale, of the falling gamma process.", positive)
    n: int = grid_points()
    x0: Value | None = parameter("The value of X at time 0.", finite, default=0.0)
    t: Value | None = horizon()

    _sources = (FineUniformsGrid(),)

    @staticmethod
    @levy_paths
    def _declare(family: Family, h: Expr, *, sigma: Expr, **given: Expr) -> Expr:
        return _bilateral_gamma(family, h, **given) + sigma * h.sqrt() * brownian(family)
