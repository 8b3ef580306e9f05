"""Linear time series. Each starts at rest, so it needs no stationarity, and reaches it after a burn-in."""

from collections.abc import Sequence
from typing import Any, Unpack

from torch_tensor0.engine.ir._expr import Expr, lift
from torch_tensor0.engine.tracing._domain import finite, positive
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.engine.tracing._functions import select
from torch_tensor0.modelling._parameters import Value, vector_length
from torch_tensor0.ops._arguments import as_int_within
from torch_tensor0.processes._process import Common, Process

# Each lag is a state of a program, which has a size limit.
MAX_LAG = 4096
_MAX_DIFFERENCES = 16


def padded(coefficients: Sequence[Expr], length: int) -> list[Expr | None]:
    return [*coefficients, *[None] * (length - len(coefficients))]


def weighted(*terms: tuple[Expr | None, Expr]) -> Expr:
    """The sum of the terms that have a coefficient."""
    return sum((weight * value for weight, value in terms if weight is not None), lift(0.0))


def _filtered(
    family: Family,
    shock: Expr,
    ar: Sequence[Expr],
    ma: Sequence[Expr],
    period: int = 1,
    given: Sequence[Expr] = (),
) -> Expr:
    """X = shock + ar . past X + ma . past shocks, at lags that are multiples of ``period``.

    X starts with ``given``.
    """
    order = max(len(ar), len(ma))
    buffer = family.lag_buffer([0.0] * (order * period))
    x = buffer.due + shock
    if given:
        x = (family.index + 1 < len(given)).where(select(family.index + 1, given), x)
    amounts = [lift(0.0)] * (order * period)
    amounts[period - 1 :: period] = [
        weighted((a, x), (b, shock)) for a, b in zip(padded(ar, order), padded(ma, order), strict=True)
    ]
    buffer.post(amounts)
    return x


def _summed(family: Family, x: Expr, times: int, period: int = 1) -> Expr:
    for _ in range(times):
        x = _filtered(family, x, [lift(1.0)], [], period)
    return x


def _observed(family: Family, x: Expr) -> Outputs:
    family.step_before_the_first_point()
    return {"x": family.holding(x)}


def lag_shapes(owner: str, **vectors: Any) -> dict[str, tuple[int, ...]]:
    return {name: (vector_length(owner, {name: value}, MAX_LAG, 0),) for name, value in vectors.items()}


class ARp(Process):
    r"""An autoregression (Box and Jenkins 1970) with ``n`` observations. ``phi`` has lag 1 first.

    .. math:: X_i = \sum_k \phi_k X_{i-k} + \sigma Z_i

    X is 0 before index 0. ``x0``, if given, has the length of ``phi``, and becomes the first observations.
    """

    _domain = finite("phi", "x0") + positive("sigma")

    def __init__(
        self, phi: Value, sigma: Value, n: int, x0: Value | None = None, **common: Unpack[Common]
    ) -> None:
        start, shapes = {} if x0 is None else {"x0": x0}, lag_shapes("ARp", phi=phi)
        super().__init__(
            n, {"phi": phi, "sigma": sigma, **start}, {}, shapes | {"x0": shapes["phi"]}, **common
        )

    @staticmethod
    def _declare(family: Family, *, phi: list[Expr], sigma: Expr, x0: Sequence[Expr] = ()) -> Outputs:
        return _observed(family, _filtered(family, sigma * family.normal(), phi, [], given=x0))


class MAq(Process):
    r"""A moving average (Box and Jenkins 1970) with ``n`` observations.

    .. math:: X_i = e_i + \sum_k \theta_k e_{i-k}, \qquad e_i = \sigma Z_i

    ``theta`` has lag 1 first, and shocks start at index 0.
    """

    _domain = finite("theta") + positive("sigma")

    def __init__(self, theta: Value, sigma: Value, n: int, **common: Unpack[Common]) -> None:
        super().__init__(n, {"theta": theta, "sigma": sigma}, {}, lag_shapes("MAq", theta=theta), **common)

    @staticmethod
    def _declare(family: Family, *, theta: list[Expr], sigma: Expr) -> Outputs:
        return _observed(family, _filtered(family, sigma * family.normal(), [], theta))


class Arima(Process):
    r"""An ARIMA series (Box and Jenkins 1970) with ``n`` observations, from rest. Either vector may be empty.

    .. math:: \left(1 - \sum_k \phi_k B^k\right) (1 - B)^d X = \left(1 + \sum_k \theta_k B^k\right) \sigma Z

    B is the lag operator, :math:`\phi` is ``ar_coefs`` and :math:`\theta` is ``ma_coefs``.
    """

    _domain = finite("ar_coefs", "ma_coefs") + positive("sigma")

    def __init__(
        self, ar_coefs: Value, ma_coefs: Value, d: int, sigma: Value, n: int, **common: Unpack[Common]
    ) -> None:
        vectors = {"ar_coefs": ar_coefs, "ma_coefs": ma_coefs}
        options = {"d": as_int_within("Arima: d", d, 0, _MAX_DIFFERENCES)}
        super().__init__(n, {**vectors, "sigma": sigma}, options, lag_shapes("Arima", **vectors), **common)

    @staticmethod
    def _declare(
        family: Family, d: int, *, ar_coefs: list[Expr], ma_coefs: list[Expr], sigma: Expr
    ) -> Outputs:
        return _observed(
            family, _summed(family, _filtered(family, sigma * family.normal(), ar_coefs, ma_coefs), d)
        )


class Sarima(Process):
    r"""A seasonal ARIMA series (Box and Jenkins 1970) of period ``s``, with ``n`` observations, from rest.

    .. math:: \phi(B)\,\Phi(B^s)\,(1 - B)^d (1 - B^s)^D X = \theta(B)\,\Theta(B^s)\,\sigma Z

    The polynomials have the signs of :class:`Arima`. Capitals are the seasonal ones, and D is ``d_seasonal``.
    """

    _VECTORS = ("non_seasonal_ar_coefs", "non_seasonal_ma_coefs", "seasonal_ar_coefs", "seasonal_ma_coefs")
    _domain = finite(*_VECTORS) + positive("sigma")

    def __init__(
        self,
        non_seasonal_ar_coefs: Value,
        non_seasonal_ma_coefs: Value,
        seasonal_ar_coefs: Value,
        seasonal_ma_coefs: Value,
        d: int,
        d_seasonal: int,
        s: int,
        sigma: Value,
        n: int,
        **common: Unpack[Common],
    ) -> None:
        given = (non_seasonal_ar_coefs, non_seasonal_ma_coefs, seasonal_ar_coefs, seasonal_ma_coefs)
        vectors = dict(zip(self._VECTORS, given, strict=True))
        shapes = lag_shapes("Sarima", **vectors)
        options = {
            "d": as_int_within("Sarima: d", d, 0, _MAX_DIFFERENCES),
            "d_seasonal": as_int_within("Sarima: d_seasonal", d_seasonal, 0, _MAX_DIFFERENCES),
        }
        seasons = max(shapes["seasonal_ar_coefs"][0], shapes["seasonal_ma_coefs"][0]) + options["d_seasonal"]
        options["s"] = as_int_within("Sarima: s", s, 1, max(MAX_LAG // max(seasons, 1), 1))
        super().__init__(n, {**vectors, "sigma": sigma}, options, shapes, **common)

    @classmethod
    def _declare(
        cls, family: Family, d: int, d_seasonal: int, s: int, *, sigma: Expr, **given: list[Expr]
    ) -> Outputs:
        ar, ma, seasonal_ar, seasonal_ma = (given[name] for name in cls._VECTORS)
        x = _filtered(family, _filtered(family, sigma * family.normal(), ar, ma), seasonal_ar, seasonal_ma, s)
        return _observed(family, _summed(family, _summed(family, x, d_seasonal, s), d))
