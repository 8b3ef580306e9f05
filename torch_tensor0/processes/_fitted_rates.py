"""The short rates of Hull and White that reprice a discount curve."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr, lift
from torch_tensor0.engine.tracing._domain import correlation, finite, nonnegative
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.engine.tracing._functions import dot
from torch_tensor0.modelling._arguments import grid_points, horizon, parameter
from torch_tensor0.modelling._discount_curve import DiscountCurve
from torch_tensor0.modelling._draft import Draft
from torch_tensor0.modelling._parameters import Value, as_tensor_beside
from torch_tensor0.modelling._term_structure import is_still_due
from torch_tensor0.modelling._values import Values
from torch_tensor0.modelling._variant_reading import changes_with_time
from torch_tensor0.modelling.dynamics._blocks import complement, phi
from torch_tensor0.modelling.dynamics._drivers import factored, orthonormal
from torch_tensor0.modelling.sources._curves import aligned, aligned_structure, discount_curve_argument
from torch_tensor0.modelling.sources._gaussian_rates import FittedFactors, factors_from
from torch_tensor0.modelling.sources._kernels import mean_decay
from torch_tensor0.processes._process import Process, values_of

_QUANTO = "A further drift of {} that the fit leaves out, as under the measure of another currency."
_ONE_FACTOR = "alpha", "sigma"
_TWO_FACTORS = "theta", "b", "sigma1", "sigma2", "rho"


class FittedRatePaths(NamedTuple):
    """``r`` is the short rate, and ``discount`` the exponential of minus its integral from time 0."""

    r: Tensor
    discount: Tensor


class FittedRate2FPaths(NamedTuple):
    """``r`` is the short rate, ``u`` the factor that moves its level, and ``discount`` the exponential of
    minus the integral of r from time 0.
    """

    r: Tensor
    u: Tensor
    discount: Tensor


def _require_constant(draft: Draft) -> None:
    for name, value in draft.parameters.items():
        if changes_with_time(value):
            raise ValueError(
                f"{draft.owner}: {name} cannot change with time. Give it one value. Cheyette takes a curve "
                "with a volatility that does."
            )


def _start(given: Mapping[str, Any]) -> Expr:
    """A 0 for a state to start at. It is NaN if the curve has left its domain, and so are the results."""
    first = given["first_forward"][0]
    return (first == first).where(0.0, first)


def _response_shapes(h: Expr, a: Expr, b: Expr | None = None) -> list[Callable[[float], Expr]]:
    """B and any C, from each place in a step to its end. Only correlations with other models read them."""

    def to_x(place: float) -> Expr:
        return phi(a, h * (1 - place))

    if b is None:
        return [to_x]
    gap = (abs(a - b) * h < 1e-4).where(1e-4 / h, a - b)
    return [to_x, lambda place: (phi(a - gap, h * (1 - place)) - to_x(place)) / gap]


def _shocks(normals: Sequence[Expr], sigma: Expr, drift: Expr, h: Expr) -> list[Expr]:
    """The terms of ``drift dt + sigma dW`` over a step, where the first of ``normals`` is W's increment."""
    increment, *others = (sigma * z for z in normals)
    return [increment + drift * h.sqrt(), *others]


def _response_integral(given: Mapping[str, Any], row: int, shocks: Sequence[Expr]) -> Expr:
    """The integral of response ``row`` over a step, against the noise that has these ``shocks``."""
    return dot([given[f"root{row}{column}"] for column in range(row + 1)], shocks[: row + 1])


def _rate_and_discount(
    family: Family, x: Expr, integral: Expr, given: Mapping[str, Any]
) -> tuple[Expr, Expr]:
    """The short rate and its discount factor, from the factor ``x`` and its ``integral`` over a step."""
    mean = family.state(given["first_forward"][0])
    family.advance(mean, given["forward"] + given["convexity"])
    total = family.state(_start(given))
    family.advance(total, total + (given["growth"] + given["half_variance"] + integral))
    return mean + x, (-total).exp()


class _Bond:
    """What the price of a bond takes from a process, aligned with the arguments of ``zero_bond``."""

    def __init__(self, values: Values, t: Value, maturity: Value, **states: Value) -> None:
        def tensor(name: str, value: Value, dtype: torch.dtype) -> Tensor:
            held = values.tensors["curve_times"]
            return as_tensor_beside(values.owner, name, value, held).to(values.device, dtype)

        self._values = values
        self._states = [tensor(name, state, values.dtype) for name, state in states.items()]
        self.start, end = tensor("t", t, torch.float64), tensor("maturity", maturity, torch.float64)
        self._rank = max(len(values.batch_shape), *[each.dim() for each in (self.start, end, *self._states)])
        self._is_due = is_still_due(self.start, end)
        self.end = end.where(self._is_due, self.start)

    def parameters(self, names: Sequence[str]) -> list[Tensor]:
        return [aligned(self._values, self._values.tensors[name], self._rank) for name in names]

    def price(self, correction: Tensor, responses: Sequence[Tensor]) -> Tensor:
        """The forward price times exp(``correction``), less ``responses`` to r - f(t) and to any u.

        Only its last step reads the states, and in their dtype, so that a kernel can take it.
        """
        curve, dtype = aligned_structure(self._values, "curve", self._rank), self._values.dtype
        assert curve is not None
        log_forward = curve.integral(self.start) - curve.integral(self.end)
        exponent = (log_forward + correction + responses[0] * curve(self.start)).to(dtype)
        for response, state in zip(responses, self._states, strict=True):
            exponent = exponent - response.to(dtype) * state
        return self._is_due.to(dtype) * exponent.exp()


class FittedHullWhite(Process):
    r"""The short rate of Hull and White (1990), with the drift that reprices a discount curve.

    .. math:: dr = (\theta(t) - \alpha r)\,dt + \sigma\,dW, \qquad E\,e^{-\int_0^t r\,ds} = P(0, t)

    :meth:`HullWhite.from_curve` builds it. Each step draws the rate and its integral from their exact joint
    law, so the mean of ``discount`` is the curve on any grid.

    Example:
        >>> from torch_tensor0.finance import DiscountCurve
        >>> from torch_tensor0.processes import HullWhite
        >>> rates = HullWhite.from_curve(DiscountCurve([1, 5], [0.97, 0.8]), alpha=0.1, sigma=0.01, n=2)
        >>> r, discount = rates.sample_par(100_000, at=[-1], key=1)
        >>> round((discount * rates.zero_bond(1.0, 5.0, r)).mean().item(), 3)
        0.8
    """

    curve: DiscountCurve = discount_curve_argument("The ``DiscountCurve`` that the model reprices.")
    alpha: Value = parameter("The speed at which the short rate reverts.", finite)
    sigma: Value = parameter("The volatility of the short rate.", nonnegative)
    n: int = grid_points()
    t: Value | None = horizon()
    _: KW_ONLY
    drift: Value | None = parameter(_QUANTO.format("r"), finite, default=0.0)

    _sources = (FittedFactors(1, *_ONE_FACTOR),)
    _result = FittedRatePaths
    _prepare = staticmethod(_require_constant)

    @staticmethod
    def _declare(family: Family, *, alpha: Expr, sigma: Expr, t: Expr, **given: Any) -> Outputs:
        x, h, z = family.state(_start(given)), family.step_size(t), [family.normal(), family.normal()]
        factored(family, z, None, [{"r": each} for each in orthonormal(1.0, *_response_shapes(h, alpha))])
        shocks = _shocks(z, sigma, given["drift"], h)
        integral = given["response1"] * x + _response_integral(given, 1, shocks)
        family.advance(x, x + (h.sqrt() * shocks[0] - alpha * integral))
        r, discount = _rate_and_discount(family, x, integral, given)
        return {"r": r, "discount": discount}

    def zero_bond(self, t: Value, maturity: Value, r: Value) -> Tensor:
        """The price of 1 paid at ``maturity``, seen at time ``t`` from the rate ``r``; 0 once it is paid.

        The arguments broadcast, and begin with any batch axes.
        """
        bond = _Bond(values_of(self), t, maturity, r=r)
        alpha, sigma = bond.parameters(_ONE_FACTOR)
        remaining = bond.end - bond.start
        response = remaining * mean_decay(alpha * remaining)
        variance = sigma * sigma * bond.start * mean_decay(2 * alpha * bond.start)
        return bond.price(-variance * response * response / 2, [response])


class FittedHullWhite2F(Process):
    r"""The two-factor short rate of Hull and White (1994), with the drift that reprices a discount curve.

    .. math:: dr = (k(t) + u - \theta r)\,dt + \sigma_1\,dW_1, \qquad du = -b u\,dt + \sigma_2\,dW_2, \qquad
        dW_1\,dW_2 = \rho\,dt

    :meth:`HullWhite2F.from_curve` builds it. Each step draws both factors and the integral of r from their
    exact joint law, so the mean of ``discount`` is the curve on any grid.
    """

    curve: DiscountCurve = discount_curve_argument("The ``DiscountCurve`` that the model reprices.")
    theta: Value = parameter("The speed at which the short rate reverts.", finite)
    sigma1: Value = parameter("The volatility of the short rate.", nonnegative)
    sigma2: Value = parameter("The volatility of u.", nonnegative)
    rho: Value = parameter("The correlation of the drivers of r and u.", correlation)
    b: Value = parameter("The speed at which u reverts to 0, where it starts.", finite)
    n: int = grid_points()
    t: Value | None = horizon()
    _: KW_ONLY
    drift: Value | None = parameter(_QUANTO.format("r"), finite, default=0.0)
    u_drift: Value | None = parameter(_QUANTO.format("u"), finite, default=0.0)

    _sources = (FittedFactors(2, *_TWO_FACTORS),)
    _result = FittedRate2FPaths
    _prepare = staticmethod(_require_constant)

    @staticmethod
    def _declare(
        family: Family, *, theta: Expr, sigma1: Expr, sigma2: Expr, rho: Expr, b: Expr, **given: Any
    ) -> Outputs:
        x, u, h = family.state(0.0), family.state(_start(given)), family.step_size(given["t"])
        z2, own = ([family.normal() for _ in range(count)] for count in (3, 2))
        weights, share = orthonormal(1.0, *_response_shapes(h, theta, b)), complement(rho)
        for i in (0, 1):
            root = [lift(1.0), lift(0.0), rho, share]
            factored(family, [z2[i], own[i]], root, [{"u": weights[i]}, {"r": weights[i]}])
        factored(family, z2[2:], None, [{"u": weights[2]}])
        of_x = _shocks([rho * z2[i] + share * own[i] for i in (0, 1)], sigma1, given["drift"], h)
        of_u = _shocks(z2, sigma2, given["u_drift"], h)
        # What u and its noise add to an integral whose response is B, and to one whose response is C.
        by_b, by_c = (given[f"response{i}"] * u + _response_integral(given, i, of_u) for i in (1, 2))
        u_integral = by_b + (theta - b) * by_c
        integral = given["response1"] * x + _response_integral(given, 1, of_x) + by_c
        family.advance(x, x + (h.sqrt() * of_x[0] + u_integral - theta * integral))
        family.advance(u, u + (h.sqrt() * of_u[0] - b * u_integral))
        r, discount = _rate_and_discount(family, x, integral, given)
        return {"r": r, "u": u, "discount": discount}

    def zero_bond(self, t: Value, maturity: Value, r: Value, u: Value) -> Tensor:
        """The price of 1 paid at ``maturity``, seen at time ``t`` from ``r`` and ``u``; 0 once it is paid.

        The arguments broadcast, and begin with any batch axes.
        """
        bond = _Bond(values_of(self), t, maturity, r=r, u=u)
        factors, remaining = factors_from(bond.parameters(_TWO_FACTORS)), bond.end - bond.start
        responses = factors.responses(remaining).unbind(-1)
        variance = factors.variance(remaining) - factors.variance(bond.end) + factors.variance(bond.start)
        return bond.price(variance / 2 + responses[0] * factors.convexity(bond.start), responses)
