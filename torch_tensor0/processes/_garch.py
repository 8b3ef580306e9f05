"""Series X = sqrt(h) Z whose variance h follows their past. Every lag starts at its stationary mean."""

import math
from collections.abc import Callable

from torch import Tensor

from torch_tensor0.engine.ir._arrays import Entries, every, scanned, total
from torch_tensor0.engine.ir._expr import Expr, lift
from torch_tensor0.engine.tracing._domain import Condition, finite, nonnegative, positive
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.modelling._arguments import grid_points, parameter
from torch_tensor0.modelling._draft import Draft
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.modelling.dynamics._lags import padded, set_lags
from torch_tensor0.processes._process import Process


def _by_lag(given: dict[str, Entries], *names: str) -> list[Expr]:
    """The coefficients ``names`` as arrays of one length, which is at least 1."""
    order = max(1, *(len(given[name]) for name in names))
    return [padded(given[name], order) for name in names]


def _reversed(values: Expr) -> Expr:
    return every(values, values.size - 1, -1, values.size)


def _series(
    family: Family,
    omega: Expr,
    beta: Expr | None,
    level: Expr,
    mean_news: Expr,
    news: Callable[[Expr, Expr], Expr],
    is_logarithm: bool = False,
) -> Outputs:
    """Declare a series whose h, or ln h, is omega + past ``news(X, Z)`` + beta . its own past.

    Before index 0 it was ``level``, and the news was ``mean_news``. Arrays have an entry for each lag.
    """
    mean_amounts = mean_news if beta is None else mean_news + beta * level
    buffer = family.lag_buffer(_reversed(scanned(_reversed(mean_amounts), Expr.__add__)))
    h, z = omega + buffer.due, family.normal()
    x = ((0.5 * h).exp() if is_logarithm else h.sqrt()) * z
    buffer.post(news(x, z), *([] if beta is None else [beta * h]))
    family.step_before_the_first_point()
    return {"x": family.holding(x)}


_GARCH_DOMAIN = (
    Condition(
        ("alpha", "beta"), "must add up to less than 1", lambda a, b: a.sum(-1) + b.sum(-1) < 1, is_whole=True
    ),
)


class Arch(Process):
    r"""The ARCH series of Engle (1982): observations X whose variance h follows their past squares.

    .. math:: X_i = \sqrt{h_i}\,Z_i, \qquad h_i = \omega + \sum_k \alpha_k X_{i-k}^2

    It starts at its stationary variance. If ``alpha`` adds up to 1 or more there is none, and it starts at
    ``omega``. Only X is returned.
    """

    omega: Value = parameter("The constant term of the variance.", positive)
    alpha: Value = parameter("The weights of past squares, lag 1 first.", nonnegative)
    n: int = grid_points("The number of observations.")

    @staticmethod
    def _prepare(draft: Draft) -> None:
        set_lags(draft, "alpha")

    @staticmethod
    def _declare(family: Family, *, omega: Expr, **given: Entries) -> Outputs:
        (alpha,) = _by_lag(given, "alpha")
        level = (total(alpha) < 1).where(omega / (1 - total(alpha)), 0.0)
        return _series(family, omega, None, level, alpha * level, lambda x, z: alpha * (x * x))


class Garch(Process):
    r"""The GARCH series of Bollerslev (1986), of any order: observations X with a conditional variance h.

    .. math:: X_i = \sqrt{h_i}\,Z_i, \qquad h_i = \omega + \sum_k \alpha_k X_{i-k}^2 + \sum_k \beta_k h_{i-k}

    It starts at its stationary variance, so the weights must add up to less than 1. Only X is returned.

    Example:
        >>> from torch_tensor0.processes import Garch
        >>> x = Garch(omega=0.2, alpha=[0.1], beta=[0.8], n=500, seed=1).sample_par(1000)
        >>> x.shape, round(x.var().item(), 1)  # omega / (1 - alpha - beta)
        (torch.Size([1000, 500]), 2.0)
    """

    omega: Value = parameter("The constant term of the variance.", positive)
    alpha: Value = parameter("The weights of past squares, lag 1 first.", nonnegative)
    beta: Value = parameter("The weights of past variances, lag 1 first.", nonnegative)
    n: int = grid_points("The number of observations.")

    _domain = _GARCH_DOMAIN

    @staticmethod
    def _prepare(draft: Draft) -> None:
        set_lags(draft, "alpha", "beta")

    @staticmethod
    def _declare(family: Family, *, omega: Expr, **given: Entries) -> Outputs:
        alpha, beta = _by_lag(given, "alpha", "beta")
        level = omega / (1 - total(alpha + beta))
        return _series(family, omega, beta, level, alpha * level, lambda x, z: alpha * (x * x))


class GjrGarch(Process):
    r"""The GARCH series of Glosten, Jagannathan and Runkle (1993), in whose variance h falls weigh more.

    .. math:: h_i = \omega + \sum_k (\alpha_k + \gamma_k 1[X_{i-k} < 0]) X_{i-k}^2 + \sum_k \beta_k h_{i-k}

    It gives :math:`X_i = \sqrt{h_i}\,Z_i`, and starts at its stationary variance. So the weights, with
    ``gamma_`` halved, must add up to less than 1.
    """

    omega: Value = parameter("The constant term of the variance.", positive)
    alpha: Value = parameter("The weights of past squares, lag 1 first.", nonnegative)
    gamma_: Value = parameter("The extra weight after a fall at each lag of alpha, at least -alpha.", finite)
    beta: Value = parameter("The weights of past variances, lag 1 first.", nonnegative)
    n: int = grid_points("The number of observations.")

    _domain = (
        Condition(
            ("alpha", "gamma_"), "must have a sum of at least 0", lambda alpha, gamma: alpha + gamma >= 0
        ),
        Condition(
            ("alpha", "gamma_", "beta"),
            "must add up to less than 1, with gamma_ halved",
            lambda alpha, gamma, beta: (alpha + gamma / 2).sum(-1) + beta.sum(-1) < 1,
            is_whole=True,
        ),
    )

    @staticmethod
    def _prepare(draft: Draft) -> None:
        set_lags(draft, "alpha", "beta")
        draft.shapes["gamma_"] = draft.shapes["alpha"]

    @staticmethod
    def _declare(family: Family, *, omega: Expr, **given: Entries) -> Outputs:
        alpha, gamma, beta = _by_lag(given, "alpha", "gamma_", "beta")

        def news(x: Expr, z: Expr) -> Expr:
            return (x < 0).where(alpha + gamma, alpha) * (x * x)

        mean_weights = alpha + gamma / 2
        level = omega / (1 - total(mean_weights + beta))
        return _series(family, omega, beta, level, mean_weights * level, news)


class Agarch(Process):
    r"""The asymmetric GARCH series of Engle (1990), whose variance h follows shifted squares.

    .. math:: h_i = \omega + \sum_k \alpha_k (X_{i-k} - \delta_k)^2 + \sum_k \beta_k h_{i-k}

    It gives :math:`X_i = \sqrt{h_i}\,Z_i`, and starts at its stationary variance, so the weights must add up
    to less than 1. What stochastic-rs calls by this name is :class:`GjrGarch`.
    """

    omega: Value = parameter("The constant term of the variance.", positive)
    alpha: Value = parameter("The weights of past shifted squares, lag 1 first.", nonnegative)
    delta: Value = parameter("The shift for each lag of alpha. Above 0, falls weigh more.", finite)
    beta: Value = parameter("The weights of past variances, lag 1 first.", nonnegative)
    n: int = grid_points("The number of observations.")

    _domain = _GARCH_DOMAIN

    @staticmethod
    def _prepare(draft: Draft) -> None:
        set_lags(draft, "alpha", "beta")
        draft.shapes["delta"] = draft.shapes["alpha"]

    @staticmethod
    def _declare(family: Family, *, omega: Expr, **given: Entries) -> Outputs:
        alpha, delta, beta = _by_lag(given, "alpha", "delta", "beta")
        level = (omega + total(alpha * delta * delta)) / (1 - total(alpha + beta))
        mean_news = alpha * (level + delta * delta)
        return _series(family, omega, beta, level, mean_news, lambda x, z: alpha * (x - delta) ** 2)


def _is_stationary(coefficients: Tensor) -> Tensor:
    """Whether each partial autocorrelation of the autoregression is inside (-1, 1)."""
    holds = coefficients.isfinite().all(-1)
    for _ in range(coefficients.shape[-1]):
        rest, last = coefficients[..., :-1], coefficients[..., -1:]
        holds = holds & (last.abs() < 1).squeeze(-1)
        coefficients = (rest + last * rest.flip(-1)) / (1 - last * last)
    return holds


class Egarch(Process):
    r"""The exponential GARCH series of Nelson (1991), which models the logarithm of its variance h.

    .. math:: \ln h_i = \omega + \sum_k \left(\alpha_k (|Z_{i-k}| - \sqrt{2/\pi}) + \gamma_k Z_{i-k}\right)
        + \sum_k \beta_k \ln h_{i-k}

    It gives :math:`X_i = \sqrt{h_i}\,Z_i`, and starts at the stationary mean of :math:`\ln h`.
    """

    omega: Value = parameter("The constant term of the log variance.", finite)
    alpha: Value = parameter("The size effect: the weights of past absolute shocks, lag 1 first.", finite)
    gamma_: Value = parameter("The sign effect: the weight of the shock at each lag of alpha.", finite)
    beta: Value = parameter("The weights of past log variances, lag 1 first: a stationary autoregression.")
    n: int = grid_points("The number of observations.")

    _domain = (
        Condition(
            ("beta",),
            "must be the coefficients of a stationary autoregression",
            _is_stationary,
            is_whole=True,
        ),
    )

    @staticmethod
    def _prepare(draft: Draft) -> None:
        set_lags(draft, "alpha", "beta")
        draft.shapes["gamma_"] = draft.shapes["alpha"]

    @staticmethod
    def _declare(family: Family, *, omega: Expr, **given: Entries) -> Outputs:
        alpha, gamma, beta = _by_lag(given, "alpha", "gamma_", "beta")

        def news(x: Expr, z: Expr) -> Expr:
            return alpha * (abs(z) - math.sqrt(2 / math.pi)) + gamma * z

        level = omega / (1 - total(beta))
        return _series(family, omega, beta, level, lift(0.0), news, is_logarithm=True)
