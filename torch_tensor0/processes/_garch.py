"""Series X = sqrt(h) Z whose variance h follows their past. Every lag starts at its stationary mean."""

import itertools
import math
from collections.abc import Callable, Sequence

from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr, lift
from torch_tensor0.engine.tracing._domain import Condition, finite, nonnegative, positive
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.modelling._arguments import grid_points, parameter
from torch_tensor0.modelling._draft import Draft
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.modelling.dynamics._lags import padded, set_lags, weighted
from torch_tensor0.processes._process import Process


def _total(terms: Sequence[Expr]) -> Expr:
    return sum(terms, lift(0.0))


def _series(
    family: Family,
    omega: Expr,
    beta: Sequence[Expr],
    level: Expr,
    mean_news: Sequence[Expr],
    news: Callable[[Expr, Expr], Sequence[Expr]],
    is_logarithm: bool = False,
) -> Outputs:
    """Declare a series whose h, or ln h, is omega + past ``news(X, Z)`` + beta . its own past.

    Before index 0 it was ``level``, and the news was ``mean_news``.
    """
    order, one = max(len(beta), len(mean_news)), lift(1.0)

    def amounts(shocks: Sequence[Expr], h: Expr) -> list[Expr]:
        return [
            weighted((a, one), (b, h))
            for a, b in zip(padded(shocks, order), padded(beta, order), strict=True)
        ]

    buffer = family.lag_buffer(list(itertools.accumulate(amounts(mean_news, level)[::-1]))[::-1])
    h, z = omega + buffer.due, family.normal()
    x = ((0.5 * h).exp() if is_logarithm else h.sqrt()) * z
    buffer.post(amounts(news(x, z), h))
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
    def _declare(family: Family, *, omega: Expr, alpha: list[Expr]) -> Outputs:
        level = (_total(alpha) < 1).where(omega / (1 - _total(alpha)), 0.0)
        means = [a * level for a in alpha]
        return _series(family, omega, [], level, means, lambda x, z: [a * (x * x) for a in alpha])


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
    def _declare(family: Family, *, omega: Expr, alpha: list[Expr], beta: list[Expr]) -> Outputs:
        level = omega / (1 - _total(alpha + beta))
        means = [a * level for a in alpha]
        return _series(family, omega, beta, level, means, lambda x, z: [a * (x * x) for a in alpha])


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
    def _declare(
        family: Family, *, omega: Expr, alpha: list[Expr], gamma_: list[Expr], beta: list[Expr]
    ) -> Outputs:
        def news(x: Expr, z: Expr) -> list[Expr]:
            return [(x < 0).where(a + g, a) * (x * x) for a, g in zip(alpha, gamma_, strict=True)]

        means = [a + g / 2 for a, g in zip(alpha, gamma_, strict=True)]
        level = omega / (1 - _total(means + beta))
        return _series(family, omega, beta, level, [mean * level for mean in means], news)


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
    def _declare(
        family: Family, *, omega: Expr, alpha: list[Expr], delta: list[Expr], beta: list[Expr]
    ) -> Outputs:
        lags = list(zip(alpha, delta, strict=True))
        level = (omega + _total([a * d * d for a, d in lags])) / (1 - _total(alpha + beta))
        means = [a * (level + d * d) for a, d in lags]
        return _series(family, omega, beta, level, means, lambda x, z: [a * (x - d) ** 2 for a, d in lags])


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
    def _declare(
        family: Family, *, omega: Expr, alpha: list[Expr], gamma_: list[Expr], beta: list[Expr]
    ) -> Outputs:
        def news(x: Expr, z: Expr) -> list[Expr]:
            return [a * (abs(z) - math.sqrt(2 / math.pi)) + g * z for a, g in zip(alpha, gamma_, strict=True)]

        level = omega / (1 - _total(beta))
        return _series(family, omega, beta, level, [lift(0.0)] * len(alpha), news, is_logarithm=True)
