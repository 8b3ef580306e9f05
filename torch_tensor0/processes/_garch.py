"""Series X = sqrt(h) Z whose variance h follows their past. Every lag starts at ``h0``, or at its mean."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, NamedTuple

from torch import Tensor

from torch_tensor0.engine.ir._arrays import Entries, every, positions, scanned, total
from torch_tensor0.engine.ir._expr import Expr, lift
from torch_tensor0.engine.tracing._domain import Condition, finite, nonnegative, positive
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.engine.tracing._functions import log_gamma
from torch_tensor0.modelling._arguments import grid_points, parameter, switch
from torch_tensor0.modelling._draft import Draft
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.modelling._source import Options
from torch_tensor0.modelling.dynamics._lags import padded, set_lags
from torch_tensor0.processes._process import Process

# Weights that are meant to add up to 1 may fall short of it by rounding.
_ALMOST_ONE = 1 - 1e-14
# The slope of a square root is infinite at 0, which an exponential draw can be in float32.
_SMALLEST_EXPONENTIAL = 1e-20


class GarchPaths(NamedTuple):
    """The observations, and the variance of each given those before it."""

    x: Tensor
    variance: Tensor


def _by_lag(given: dict[str, Entries], *names: str) -> list[Expr]:
    """The coefficients ``names`` as arrays of one length, which is at least 1."""
    order = max(1, *(len(given[name]) for name in names))
    return [padded(given[name], order) for name in names]


def _reversed(values: Expr) -> Expr:
    return every(values, values.size - 1, -1, values.size)


def _shock(family: Family, df: Expr | None) -> Expr:
    """A draw with mean 0 and variance 1: normal, or Student's t with ``df`` degrees of freedom.

    The t is one coordinate of its bivariate law, drawn as an angle and a radius. That needs no rejection, so
    it is smooth in ``df``, and the mirror image of the uniform gives the opposite shock.
    """
    if df is None:
        return family.normal()
    cosine, exponential = (math.pi * family.uniform()).cos(), family.exponential().max(_SMALLEST_EXPONENTIAL)
    return cosine * ((df - 2) * (exponential * (2 / df)).expm1()).sqrt()


def _mean_size(df: Expr | None) -> Expr | float:
    """The mean of the absolute value of a shock."""
    if df is None:
        return math.sqrt(2 / math.pi)
    return ((df - 2) / math.pi).sqrt() * (log_gamma((df - 1) / 2) - log_gamma(df / 2)).exp()


def _series(
    family: Family,
    return_variance: bool,
    given: dict[str, Any],
    beta: Expr | None,
    level: Expr,
    mean_news: Expr,
    news: Callable[[Expr, Expr], Expr],
    is_logarithm: bool = False,
) -> Outputs:
    """Declare a series whose h, or ln h, is omega + past ``news(X, Z)`` + beta . its own past.

    Before index 0 it was ``level``, and the news was ``mean_news``. Arrays have an entry for each lag.
    """
    omega = given["omega"]
    mean_amounts = mean_news if beta is None else mean_news + beta * level
    pending = _reversed(scanned(_reversed(mean_amounts), Expr.__add__))
    if "h0" in given:  # It need not be a fixed point, so the past alone would not lead to it.
        pending = (positions(pending.size) == 0).where(level - omega, pending)
    buffer = family.lag_buffer(pending)
    h, z = omega + buffer.due, _shock(family, given.get("df"))
    x = ((0.5 * h).exp() if is_logarithm else h.sqrt()) * z
    buffer.post(news(x, z), *([] if beta is None else [beta * h]))
    family.step_before_the_first_point()
    outputs = {"x": family.holding(x)}
    if return_variance:
        outputs["variance"] = family.holding(h.exp() if is_logarithm else h)
    return outputs


def _degrees_of_freedom() -> Any:
    def above_two(name: str) -> tuple[Condition]:
        return (Condition((name,), "must be finite and above 2", lambda df: (df > 2) & (df < math.inf)),)

    meaning = "The degrees of freedom of Student-t shocks Z, scaled to variance 1. None gives normal ones."
    return parameter(meaning, above_two, default=None)


def _starting_variance() -> Any:
    meaning = (
        "The variance of the first observation, and of the lags before it. None is the stationary start."
    )
    return parameter(meaning, positive, default=None)


def _variance_switch() -> Any:
    return switch("Give ``GarchPaths(x, variance)``, and not X alone.", default=False)


def _prepare_series(draft: Draft, *lagged: str) -> None:
    set_lags(draft, *lagged)
    draft.options["has_start"] = "h0" in draft.parameters


def _unless_started(*conditions: Condition) -> Callable[[Options], tuple[Condition, ...]]:
    """The ``_domain`` hook for ``conditions`` that only a stationary start needs."""
    return lambda options: () if options["has_start"] else conditions


def _one_or_both(outputs: list[Tensor], options: Options) -> Any:
    return GarchPaths(*outputs) if options["return_variance"] else outputs[0]


_POSITIVE_LEVEL = Condition(
    ("omega",), "must be above 0, unless h0 gives a starting variance", lambda x: x > 0
)
_WAY_OUT = "unless h0 gives a starting variance, as IGARCH needs"
_STATIONARY = Condition(
    ("alpha", "beta"),
    f"must add up to less than 1, {_WAY_OUT}",
    lambda alpha, beta: alpha.sum(-1) + beta.sum(-1) < _ALMOST_ONE,
    is_whole=True,
)


class Arch(Process):
    r"""The ARCH series of Engle (1982): observations X whose variance h follows their past squares.

    .. math:: X_i = \sqrt{h_i}\,Z_i, \qquad h_i = \omega + \sum_k \alpha_k X_{i-k}^2

    It starts at ``h0``, or else at its stationary variance. If ``alpha`` adds up to 1 or more there is none,
    and it starts at ``omega``.

    Returns:
        ``sample_par(m)`` gives X as a tensor of shape ``(m, n)``, or with ``return_variance`` X and h.
    """

    omega: Value = parameter("The constant term of the variance. It may be 0 only with h0.", nonnegative)
    alpha: Value = parameter("The weights of past squares, lag 1 first.", nonnegative)
    n: int = grid_points("The number of observations.")
    _: KW_ONLY
    df: Value | None = _degrees_of_freedom()
    h0: Value | None = _starting_variance()
    return_variance: bool | None = _variance_switch()

    _domain = staticmethod(_unless_started(_POSITIVE_LEVEL))
    _result = staticmethod(_one_or_both)

    @staticmethod
    def _prepare(draft: Draft) -> None:
        _prepare_series(draft, "alpha")

    @staticmethod
    def _declare(family: Family, return_variance: bool, **given: Any) -> Outputs:
        (alpha,) = _by_lag(given, "alpha")
        level = given.get("h0", (total(alpha) < 1).where(given["omega"] / (1 - total(alpha)), 0.0))
        return _series(
            family, return_variance, given, None, level, alpha * level, lambda x, z: alpha * (x * x)
        )


class Garch(Process):
    r"""The GARCH series of Bollerslev (1986), of any order: observations X with a conditional variance h.

    .. math:: X_i = \sqrt{h_i}\,Z_i, \qquad h_i = \omega + \sum_k \alpha_k X_{i-k}^2 + \sum_k \beta_k h_{i-k}

    It starts at ``h0``, or else at its stationary variance, for which the weights must add up to less than 1.
    Weights that add up to 1 give IGARCH.

    Returns:
        ``sample_par(m)`` gives X as a tensor of shape ``(m, n)``, or with ``return_variance`` X and h.

    Example:
        >>> from torch_tensor0.processes import Garch
        >>> x = Garch(omega=0.2, alpha=[0.1], beta=[0.8], n=500, seed=1).sample_par(1000)
        >>> x.shape, round(x.var().item(), 1)  # omega / (1 - alpha - beta)
        (torch.Size([1000, 500]), 2.0)
        >>> integrated = Garch(0.0, [0.06], [0.94], n=250, df=6.0, h0=4.0, return_variance=True)
        >>> integrated.sample().variance[0]
        tensor(4.)
    """

    omega: Value = parameter("The constant term of the variance. It may be 0 only with h0.", nonnegative)
    alpha: Value = parameter("The weights of past squares, lag 1 first.", nonnegative)
    beta: Value = parameter("The weights of past variances, lag 1 first.", nonnegative)
    n: int = grid_points("The number of observations.")
    _: KW_ONLY
    df: Value | None = _degrees_of_freedom()
    h0: Value | None = _starting_variance()
    return_variance: bool | None = _variance_switch()

    _domain = staticmethod(_unless_started(_POSITIVE_LEVEL, _STATIONARY))
    _result = staticmethod(_one_or_both)

    @staticmethod
    def _prepare(draft: Draft) -> None:
        _prepare_series(draft, "alpha", "beta")

    @staticmethod
    def _declare(family: Family, return_variance: bool, **given: Any) -> Outputs:
        alpha, beta = _by_lag(given, "alpha", "beta")
        level = given.get("h0", given["omega"] / (1 - total(alpha + beta)))
        return _series(
            family, return_variance, given, beta, level, alpha * level, lambda x, z: alpha * (x * x)
        )


_AFTER_A_FALL = Condition(
    ("alpha", "gamma_"), "must have a sum of at least 0", lambda alpha, gamma: alpha + gamma >= 0
)
_GJR_STATIONARY = Condition(
    ("alpha", "gamma_", "beta"),
    f"must add up to less than 1, with gamma_ halved, {_WAY_OUT}",
    lambda alpha, gamma, beta: (alpha + gamma / 2).sum(-1) + beta.sum(-1) < _ALMOST_ONE,
    is_whole=True,
)


class GjrGarch(Process):
    r"""The GARCH series of Glosten, Jagannathan and Runkle (1993), in whose variance h falls weigh more.

    .. math:: h_i = \omega + \sum_k (\alpha_k + \gamma_k 1[X_{i-k} < 0]) X_{i-k}^2 + \sum_k \beta_k h_{i-k}

    It gives :math:`X_i = \sqrt{h_i}\,Z_i`, and starts at ``h0``, or else at its stationary variance. For that
    the weights, with ``gamma_`` halved, must add up to less than 1.

    Returns:
        ``sample_par(m)`` gives X as a tensor of shape ``(m, n)``, or with ``return_variance`` X and h.
    """

    omega: Value = parameter("The constant term of the variance. It may be 0 only with h0.", nonnegative)
    alpha: Value = parameter("The weights of past squares, lag 1 first.", nonnegative)
    gamma_: Value = parameter("The extra weight after a fall at each lag of alpha, at least -alpha.", finite)
    beta: Value = parameter("The weights of past variances, lag 1 first.", nonnegative)
    n: int = grid_points("The number of observations.")
    _: KW_ONLY
    df: Value | None = _degrees_of_freedom()
    h0: Value | None = _starting_variance()
    return_variance: bool | None = _variance_switch()

    _result = staticmethod(_one_or_both)

    @staticmethod
    def _domain(options: Options) -> tuple[Condition, ...]:
        return (_AFTER_A_FALL,) if options["has_start"] else (_AFTER_A_FALL, _POSITIVE_LEVEL, _GJR_STATIONARY)

    @staticmethod
    def _prepare(draft: Draft) -> None:
        _prepare_series(draft, "alpha", "beta")
        draft.shapes["gamma_"] = draft.shapes["alpha"]

    @staticmethod
    def _declare(family: Family, return_variance: bool, **given: Any) -> Outputs:
        alpha, gamma, beta = _by_lag(given, "alpha", "gamma_", "beta")

        def news(x: Expr, z: Expr) -> Expr:
            return (x < 0).where(alpha + gamma, alpha) * (x * x)

        mean_weights = alpha + gamma / 2
        level = given.get("h0", given["omega"] / (1 - total(mean_weights + beta)))
        return _series(family, return_variance, given, beta, level, mean_weights * level, news)


class Agarch(Process):
    r"""The asymmetric GARCH series of Engle (1990), whose variance h follows shifted squares.

    .. math:: h_i = \omega + \sum_k \alpha_k (X_{i-k} - \delta_k)^2 + \sum_k \beta_k h_{i-k}

    It gives :math:`X_i = \sqrt{h_i}\,Z_i`, and starts at ``h0``, or else at its stationary variance, for
    which the weights must add up to less than 1. What stochastic-rs calls by this name is :class:`GjrGarch`.

    Returns:
        ``sample_par(m)`` gives X as a tensor of shape ``(m, n)``, or with ``return_variance`` X and h.
    """

    omega: Value = parameter("The constant term of the variance. It may be 0 only with h0.", nonnegative)
    alpha: Value = parameter("The weights of past shifted squares, lag 1 first.", nonnegative)
    delta: Value = parameter("The shift for each lag of alpha. Above 0, falls weigh more.", finite)
    beta: Value = parameter("The weights of past variances, lag 1 first.", nonnegative)
    n: int = grid_points("The number of observations.")
    _: KW_ONLY
    df: Value | None = _degrees_of_freedom()
    h0: Value | None = _starting_variance()
    return_variance: bool | None = _variance_switch()

    _domain = staticmethod(_unless_started(_POSITIVE_LEVEL, _STATIONARY))
    _result = staticmethod(_one_or_both)

    @staticmethod
    def _prepare(draft: Draft) -> None:
        _prepare_series(draft, "alpha", "beta")
        draft.shapes["delta"] = draft.shapes["alpha"]

    @staticmethod
    def _declare(family: Family, return_variance: bool, **given: Any) -> Outputs:
        alpha, delta, beta = _by_lag(given, "alpha", "delta", "beta")
        level = given.get("h0", (given["omega"] + total(alpha * delta * delta)) / (1 - total(alpha + beta)))
        mean_news = alpha * (level + delta * delta)
        return _series(
            family, return_variance, given, beta, level, mean_news, lambda x, z: alpha * (x - delta) ** 2
        )


def _is_stationary(coefficients: Tensor) -> Tensor:
    """Whether each partial autocorrelation of the autoregression is inside (-1, 1)."""
    holds = coefficients.isfinite().all(-1)
    for _ in range(coefficients.shape[-1]):
        rest, last = coefficients[..., :-1], coefficients[..., -1:]
        holds = holds & (last.abs() < 1).squeeze(-1)
        coefficients = (rest + last * rest.flip(-1)) / (1 - last * last)
    return holds


_STATIONARY_LOGARITHM = Condition(
    ("beta",),
    "must be the coefficients of a stationary autoregression, unless h0 gives a starting variance",
    _is_stationary,
    is_whole=True,
)


class Egarch(Process):
    r"""The exponential GARCH series of Nelson (1991), which models the logarithm of its variance h.

    .. math:: \ln h_i = \omega + \sum_k \left(\alpha_k (|Z_{i-k}| - E|Z|) + \gamma_k Z_{i-k}\right)
        + \sum_k \beta_k \ln h_{i-k}

    It gives :math:`X_i = \sqrt{h_i}\,Z_i`, and starts at ``h0``, or else at the stationary mean of
    :math:`\ln h`, for which ``beta`` must be a stationary autoregression. With Student-t shocks
    :math:`\ln h` has a mean, but h as a rule has none.

    Returns:
        ``sample_par(m)`` gives X as a tensor of shape ``(m, n)``, or with ``return_variance`` X and h.
    """

    omega: Value = parameter("The constant term of the log variance.", finite)
    alpha: Value = parameter("The size effect: the weights of past absolute shocks, lag 1 first.", finite)
    gamma_: Value = parameter("The sign effect: the weight of the shock at each lag of alpha.", finite)
    beta: Value = parameter("The weights of past log variances, lag 1 first.", finite)
    n: int = grid_points("The number of observations.")
    _: KW_ONLY
    df: Value | None = _degrees_of_freedom()
    h0: Value | None = _starting_variance()
    return_variance: bool | None = _variance_switch()

    _domain = staticmethod(_unless_started(_STATIONARY_LOGARITHM))
    _result = staticmethod(_one_or_both)

    @staticmethod
    def _prepare(draft: Draft) -> None:
        _prepare_series(draft, "alpha", "beta")
        draft.shapes["gamma_"] = draft.shapes["alpha"]

    @staticmethod
    def _declare(family: Family, return_variance: bool, **given: Any) -> Outputs:
        alpha, gamma, beta = _by_lag(given, "alpha", "gamma_", "beta")

        def news(x: Expr, z: Expr) -> Expr:
            return alpha * (abs(z) - _mean_size(given.get("df"))) + gamma * z

        level = given["h0"].ln() if "h0" in given else given["omega"] / (1 - total(beta))
        return _series(family, return_variance, given, beta, level, lift(0.0), news, is_logarithm=True)
