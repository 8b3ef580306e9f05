"""Linear time series. Each starts at rest, so it needs no stationarity, and reaches it after a burn-in."""

from torch_tensor0.engine.ir._arrays import Entries, filled
from torch_tensor0.engine.ir._expr import Expr, lift
from torch_tensor0.engine.tracing._domain import finite, positive
from torch_tensor0.engine.tracing._family import Family, LagBuffer, Outputs
from torch_tensor0.engine.tracing._functions import entry_of
from torch_tensor0.modelling._arguments import argument, grid_points, parameter, whole_number
from torch_tensor0.modelling._draft import Draft
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.modelling.dynamics._lags import MAX_LAG, padded, set_lags
from torch_tensor0.processes._process import Process

# Each difference adds instructions to a program, and a power of n to the size of the series.
_MAX_DIFFERENCES = 16


def _at_rest(family: Family, lags: int, period: int) -> LagBuffer:
    """An empty delay line for this many ``lags``, which are ``period`` steps apart."""
    return LagBuffer(family, family.state(filled(0.0, lags * period)), period)


def _filtered(
    family: Family,
    shock: Expr,
    ar: Entries | None = None,
    ma: Entries | None = None,
    period: int = 1,
    given: Entries | None = None,
) -> Expr:
    """X = shock + ar . past X + ma . past shocks, at lags that are multiples of ``period``.

    X starts with ``given``.
    """
    order = max(len(ar or ()), len(ma or ()))
    if not order:
        return shock
    buffer = _at_rest(family, order, period)
    x = buffer.due + shock
    if given:
        x = (family.index + 1 < len(given)).where(entry_of(given, family.index + 1), x)
    buffer.post(*(padded(weights, order) * value for weights, value in ((ar, x), (ma, shock)) if weights))
    return x


def _summed(family: Family, x: Expr, times: int, period: int = 1) -> Expr:
    for _ in range(times):
        x = _filtered(family, x, ar=Entries(lift(1.0)), period=period)
    return x


def _observed(family: Family, x: Expr) -> Outputs:
    family.step_before_the_first_point()
    return {"x": family.holding(x)}


class ARp(Process):
    r"""An autoregression of order p (Box and Jenkins 1970). X is 0 before index 0.

    .. math:: X_i = \sum_k \phi_k X_{i-k} + \sigma Z_i
    """

    phi: Value = parameter("The p coefficients of past values, lag 1 first.", finite)
    sigma: Value = parameter("The standard deviation of a shock.", positive)
    n: int = grid_points("The number of observations.")
    x0: Value | None = parameter("The first p observations. With None they are drawn.", finite, default=None)

    @staticmethod
    def _prepare(draft: Draft) -> None:
        set_lags(draft, "phi")
        draft.shapes["x0"] = draft.shapes["phi"]

    @staticmethod
    def _declare(family: Family, *, phi: Entries, sigma: Expr, x0: Entries | None = None) -> Outputs:
        return _observed(family, _filtered(family, sigma * family.normal(), ar=phi, given=x0))


class MAq(Process):
    r"""A moving average of order q (Box and Jenkins 1970). Its shocks start at index 0.

    .. math:: X_i = e_i + \sum_k \theta_k e_{i-k}, \qquad e_i = \sigma Z_i
    """

    theta: Value = parameter("The q coefficients of past shocks, lag 1 first.", finite)
    sigma: Value = parameter("The standard deviation of a shock.", positive)
    n: int = grid_points("The number of observations.")

    @staticmethod
    def _prepare(draft: Draft) -> None:
        set_lags(draft, "theta")

    @staticmethod
    def _declare(family: Family, *, theta: Entries, sigma: Expr) -> Outputs:
        return _observed(family, _filtered(family, sigma * family.normal(), ma=theta))


class Arima(Process):
    r"""An ARIMA series (Box and Jenkins 1970) that starts from rest. B is the lag operator.

    .. math:: \left(1 - \sum_k \phi_k B^k\right) (1 - B)^d X = \left(1 + \sum_k \theta_k B^k\right) \sigma Z
    """

    ar_coefs: Value = parameter("The autoregressive coefficients phi, lag 1 first, if any.", finite)
    ma_coefs: Value = parameter("The moving-average coefficients theta, lag 1 first, if any.", finite)
    d: int = whole_number("The number of differences that leave an ARMA series.", 0, _MAX_DIFFERENCES)
    sigma: Value = parameter("The standard deviation of a shock.", positive)
    n: int = grid_points("The number of observations.")

    @staticmethod
    def _prepare(draft: Draft) -> None:
        set_lags(draft, "ar_coefs", "ma_coefs")

    @staticmethod
    def _declare(family: Family, d: int, *, ar_coefs: Entries, ma_coefs: Entries, sigma: Expr) -> Outputs:
        arma = _filtered(family, sigma * family.normal(), ar_coefs, ma_coefs)
        return _observed(family, _summed(family, arma, d))


_SARIMA_VECTORS = ("non_seasonal_ar_coefs", "non_seasonal_ma_coefs", "seasonal_ar_coefs", "seasonal_ma_coefs")


class Sarima(Process):
    r"""A seasonal ARIMA series (Box and Jenkins 1970) that starts from rest. B is the lag operator.

    .. math:: \phi(B)\,\Phi(B^s)\,(1 - B)^d (1 - B^s)^D X = \theta(B)\,\Theta(B^s)\,\sigma Z

    The polynomials have the signs of :class:`Arima`, and any list of coefficients may be empty.
    """

    non_seasonal_ar_coefs: Value = parameter("The autoregressive coefficients phi, lag 1 first.", finite)
    non_seasonal_ma_coefs: Value = parameter("The moving-average coefficients theta, lag 1 first.", finite)
    seasonal_ar_coefs: Value = parameter("The autoregressive coefficients Phi, lag s first.", finite)
    seasonal_ma_coefs: Value = parameter("The moving-average coefficients Theta, lag s first.", finite)
    d: int = whole_number("The number of differences at lag 1.", 0, _MAX_DIFFERENCES)
    d_seasonal: int = whole_number("D, the number of differences at lag s.", 0, _MAX_DIFFERENCES)
    s: int = argument("The period of the seasons, as a number of observations.")
    sigma: Value = parameter("The standard deviation of a shock.", positive)
    n: int = grid_points("The number of observations.")

    @staticmethod
    def _prepare(draft: Draft) -> None:
        set_lags(draft, *_SARIMA_VECTORS)
        (seasons,) = max(draft.shapes["seasonal_ar_coefs"], draft.shapes["seasonal_ma_coefs"])
        draft.whole_number("s", 1, max(MAX_LAG // max(seasons + draft.options["d_seasonal"], 1), 1))

    @staticmethod
    def _declare(
        family: Family, d: int, d_seasonal: int, s: int, *, sigma: Expr, **given: Entries
    ) -> Outputs:
        ar, ma, seasonal_ar, seasonal_ma = (given[name] for name in _SARIMA_VECTORS)
        x = _filtered(family, _filtered(family, sigma * family.normal(), ar, ma), seasonal_ar, seasonal_ma, s)
        return _observed(family, _summed(family, _summed(family, x, d_seasonal, s), d))
