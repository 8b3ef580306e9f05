"""Geometric Brownian motion and its relatives."""

from dataclasses import KW_ONLY
from functools import partial

from torch_tensor0.engine.ir._arrays import Entries
from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.tracing._domain import Condition, finite, nonnegative, positive, throughout
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.engine.tracing._functions import starting_at
from torch_tensor0.modelling._arguments import grid_points, horizon, parameter, schemes
from torch_tensor0.modelling._draft import Draft
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.modelling._rates import Rate, Rates
from torch_tensor0.modelling._source import Options, Source
from torch_tensor0.modelling._variant import PerPath
from torch_tensor0.modelling._variant_reading import changes_with_time
from torch_tensor0.modelling.dynamics._blocks import (
    correlated_gbm,
    euler,
    gbm,
    price_drift,
    require_one_drift,
)
from torch_tensor0.modelling.dynamics._drivers import brownian
from torch_tensor0.modelling.dynamics._matrices import (
    MAX_DIMENSION,
    correlation_matrix,
    lower_product,
    root_source,
)
from torch_tensor0.modelling.sources._curves import Curve, curve_argument
from torch_tensor0.processes._process import Process


class Gbm(Process):
    r"""Geometric Brownian motion: a lognormal price (Samuelson 1965).

    .. math:: dX = \mu X\,dt + \sigma X\,dW

    ``scheme="exact"`` sums normal increments of :math:`\ln X`. ``"euler"`` steps the level, which can turn
    negative on a coarse grid.

    Example:
        >>> from torch_tensor0.processes import Gbm
        >>> prices = Gbm(mu=0.05, sigma=0.2, n=13, x0=100.0, seed=1).sample_par(50_000)
        >>> prices.shape, round(prices[:, -1].mean().item())  # 100 exp(0.05)
        (torch.Size([50000, 13]), 105)
    """

    mu: Rate = parameter("The drift rate of the price, not of its logarithm.", finite, is_rate=True)
    sigma: Value = parameter("The volatility of returns.", nonnegative)
    n: int = grid_points()
    x0: Value | None = parameter("The price at time 0.", positive, default=1.0)
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("exact", "euler")

    @staticmethod
    def _declare(family: Family, scheme: str, *, mu: Expr, sigma: Expr, x0: Expr, t: Expr) -> Outputs:
        return {"x": gbm(family, scheme, x0, mu, sigma, family.step_size(t))}


class GbmLog(Process):
    r"""Geometric Brownian motion with its drift in a pricer's terms. It gives the price, not its logarithm.

    .. math:: dS = g S\,dt + \sigma S\,dW

    The drift g is ``mu``, ``b``, or ``r - r_f``: give just one of the three. The schemes are those of
    :class:`Gbm`.
    """

    mu: Rate | None = parameter(
        "The drift rate of the price, not of its logarithm.", finite, default=None, is_rate=True
    )
    b: Rate | None = parameter("The cost of carry.", finite, default=None, is_rate=True)
    r: Rate | None = parameter(
        "The domestic interest rate, given with r_f.", finite, default=None, is_rate=True
    )
    r_f: Rate | None = parameter(
        "The foreign interest rate or the dividend yield.", finite, default=None, is_rate=True
    )
    _: KW_ONLY
    sigma: Value = parameter("The volatility of returns.", nonnegative)
    n: int = grid_points()
    s0: Value | None = parameter("The price at time 0.", positive, default=1.0)
    t: Value | None = horizon()
    scheme: str | None = schemes("exact", "euler")

    _prepare = staticmethod(require_one_drift)

    @staticmethod
    def _declare(family: Family, scheme: str, *, sigma: Expr, s0: Expr, t: Expr, **drift: Expr) -> Outputs:
        return {"s": gbm(family, scheme, s0, price_drift(drift), sigma, family.step_size(t))}


class GbmIh(Process):
    r"""Geometric Brownian motion whose volatility changes from step to step.

    .. math:: dX = \mu X\,dt + \sigma(t) X\,dW

    ``scheme="exact"`` is exact for a volatility that is constant within each step.
    """

    mu: Rate = parameter("The drift rate of the price, not of its logarithm.", finite, is_rate=True)
    sigma: Value = parameter("The volatility of returns, used only if sigmas is None.", nonnegative)
    n: int = grid_points()
    x0: Value | None = parameter("The price at time 0.", positive, default=1.0)
    t: Value | None = horizon()
    sigmas: Curve | None = curve_argument("The volatility in each of the n - 1 steps.", default=None)
    _: KW_ONLY
    scheme: str | None = schemes("exact", "euler")

    _domain = throughout(nonnegative("sigmas"))

    @staticmethod
    def _prepare(draft: Draft) -> None:
        if draft.given["sigmas"] is not None:
            del draft.parameters["sigma"]

    @staticmethod
    def _declare(family: Family, scheme: str, *, mu: Expr, x0: Expr, t: Expr, **given: Expr) -> Outputs:
        sigma = given["sigmas" if "sigmas" in given else "sigma"]
        return {"x": gbm(family, scheme, x0, mu, sigma, family.step_size(t))}


class DisplacedDiffusion(Process):
    r"""The shifted lognormal process of Rubinstein (1983). The drift acts on the shifted level too.

    .. math:: dX = (X + \beta)(\mu\,dt + \sigma\,dW), \qquad X_0 + \beta > 0

    The schemes are those of :class:`Gbm`, on :math:`X + \beta`.
    """

    mu: Rate = parameter("The drift rate of X + beta.", finite, is_rate=True)
    sigma: Value = parameter("The volatility of the returns of X + beta.", nonnegative)
    beta: Value = parameter("The shift, which makes X + beta lognormal.", finite)
    n: int = grid_points()
    x0: Value | None = parameter("The value of X at time 0, without the shift.", finite, default=1.0)
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("exact", "euler")

    _domain = (Condition(("x0", "beta"), "must have a sum above 0", lambda x0, beta: x0 + beta > 0),)

    @staticmethod
    def _declare(
        family: Family, scheme: str, *, mu: Expr, sigma: Expr, beta: Expr, x0: Expr, t: Expr
    ) -> Outputs:
        shifted = gbm(family, scheme, x0 + beta, mu, sigma, family.step_size(t))
        return {"x": starting_at(x0, shifted - beta)}


def _refuse_more_assets(draft: Draft) -> None:
    """``rho`` decides the number of assets, so a single number there would put the blame on the vectors."""
    for name in ("x0", "mu", "sigma"):
        value = draft.parameters[name]
        is_varying = isinstance(value, PerPath) or changes_with_time(value)
        if not is_varying and (count := draft.length_of(name, most=MAX_DIMENSION)) > 1:
            raise ValueError(
                f"{draft.owner}: rho is {draft.given['rho']!r}, but there are {count} assets. Give it a "
                f"{count} x {count} correlation matrix."
            )


class MultiGbm(Process):
    r"""The prices of k assets that follow correlated geometric Brownian motions (Glasserman 2003).

    .. math:: dX_i = \mu_i X_i\,dt + \sigma_i X_i\,dW_i, \qquad dW_i\,dW_j = \rho_{ij}\,dt

    The schemes are those of :class:`Gbm`. ``mu``, ``sigma`` and ``rho`` may change with time, as functions
    that give a vector or a matrix, or as :class:`PerStep`.

    Returns:
        ``sample_par(m)`` gives the prices as a tensor of shape ``(m, k, n)``.

    Example:
        >>> from torch_tensor0.processes import MultiGbm
        >>> rho = [[1.0, 0.5], [0.5, 1.0]]
        >>> MultiGbm([0.05, 0.03], [0.2, 0.3], rho, n=13, x0=[100.0, 50.0], seed=1).sample_par(1000).shape
        torch.Size([1000, 2, 13])
    """

    mu: Rates = parameter("The k drift rates of the prices, not of their logarithms.", finite, is_rate=True)
    sigma: Value = parameter("The k volatilities of returns.", nonnegative)
    rho: Value = parameter("The k x k correlation matrix of the Brownian motions, which may be singular.")
    n: int = grid_points()
    x0: Value = parameter("The k prices at time 0.", positive)
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("exact", "euler")

    _domain = correlation_matrix("rho")

    @staticmethod
    def _sources(options: Options) -> list[Source]:
        return [root_source("rho", options["assets"])]

    @staticmethod
    def _prepare(draft: Draft) -> None:
        draft.options["assets"] = size = draft.length_of("rho", most=MAX_DIMENSION)
        if size == 1:
            _refuse_more_assets(draft)
        draft.set_shape((size, size), "rho")
        draft.set_shape((size,), "mu", "sigma", "x0")
        draft.options["is_varying"] = any([changes_with_time(draft.given[x]) for x in ("mu", "sigma", "rho")])

    @staticmethod
    def _declare(
        family: Family, scheme: str, is_varying: bool, *, t: Expr, root: Entries, **given: Entries
    ) -> Outputs:
        x0, mu, sigma = (given[name].array for name in ("x0", "mu", "sigma"))
        mixed = partial(lower_product, root)
        return {"x": [correlated_gbm(family, scheme, x0, mu, sigma, t, mixed, is_varying, root)]}


class LinearSDE(Process):
    r"""The scalar linear equation with multiplicative noise (Kloeden and Platen 1992).

    .. math:: dX = (a + b X)\,dt + c X\,dW

    ``scheme="splitting"`` adds half of :math:`a\,dt` on each side of an exact lognormal step, so X stays
    positive if a >= 0 and it starts so.
    """

    a: Value = parameter("The constant term of the drift.", finite)
    b: Value = parameter("The coefficient of X in the drift.", finite)
    c: Value = parameter("The volatility, relative to X.", finite)
    n: int = grid_points()
    x0: Value | None = parameter("The value at time 0.", finite, default=0.0)
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("splitting", "euler")

    @staticmethod
    def _declare(family: Family, scheme: str, *, a: Expr, b: Expr, c: Expr, x0: Expr, t: Expr) -> Outputs:
        h = family.step_size(t)
        if scheme == "euler":
            return {"x": euler(family, x0, h, lambda x: a + b * x, lambda x: c * x)}
        x, growth = family.state(x0), ((b - c * c / 2) * h + c * h.sqrt() * brownian(family)).exp()
        family.advance(x, growth * (x + a * h / 2) + a * h / 2)
        return {"x": x}
