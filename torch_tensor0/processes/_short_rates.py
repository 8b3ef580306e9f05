"""Short rates with one factor."""

from dataclasses import KW_ONLY
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.tracing._domain import finite, nonnegative, positive, same_sign
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.engine.tracing._formula import Formula
from torch_tensor0.engine.tracing._functions import starting_at
from torch_tensor0.modelling._arguments import argument, grid_points, horizon, parameter, reflection, schemes
from torch_tensor0.modelling._curve_reading import POINTS, UNREAD
from torch_tensor0.modelling._discount_curve import DiscountCurve
from torch_tensor0.modelling._draft import Draft
from torch_tensor0.modelling._parameters import Value, as_parameter
from torch_tensor0.modelling._source import Options, Source
from torch_tensor0.modelling._term_structure import is_still_due
from torch_tensor0.modelling._values import Values
from torch_tensor0.modelling.dynamics._blocks import fading, ou, phi
from torch_tensor0.modelling.dynamics._bounded_roots import with_bounded_roots
from torch_tensor0.modelling.dynamics._drivers import brownian
from torch_tensor0.modelling.dynamics._square_root_steps import SquareRoot
from torch_tensor0.modelling.sources._coefficient_tables import (
    from_table,
    table_sources,
    take_coefficient_or_table,
)
from torch_tensor0.modelling.sources._coefficients import Coefficient
from torch_tensor0.modelling.sources._curve_integrals import integral_of_array, integral_of_function
from torch_tensor0.modelling.sources._curves import (
    Curve,
    aligned,
    aligned_structure,
    at_points,
    curve_argument,
    curve_array,
    curve_at,
)
from torch_tensor0.modelling.sources._kernels import mean_decay
from torch_tensor0.processes._fitted_rates import FittedHullWhite
from torch_tensor0.processes._gaussian import Ou, StatePair
from torch_tensor0.processes._process import Process, values_of


class Vasicek(Ou):
    r"""The Gaussian short rate of Vasicek (1977), which is :class:`Ou` by another name.

    .. math:: dr = \theta (\mu - r)\,dt + \sigma\,dW
    """


class HoLee(Process):
    r"""The short rate of Ho and Lee (1986). Its steps are exact, under either scheme.

    .. math:: r_t = f(t) + \sigma^2 t^2 / 2 + \sigma W_t \qquad \text{or} \qquad
        r_t = r_0 + \theta t + \sigma W_t

    Give either ``f_T``, for the first form, or ``theta`` and optionally ``r0``, for the second.
    """

    sigma: Value = parameter("The volatility of the short rate.", nonnegative)
    n: int = grid_points()
    f_T: Curve | None = curve_argument(
        "The forward rates f that the model reprices.", POINTS, default=None, is_rate=True
    )
    theta: Value | None = parameter("The constant drift of the short rate.", finite, default=None)
    t: Value | None = horizon()
    r0: Value | None = parameter("The short rate at time 0. With theta, None means 0.", finite, default=None)
    _: KW_ONLY
    scheme: str | None = schemes("exact", "euler")

    @staticmethod
    def _prepare(draft: Draft) -> None:
        curve, theta, r0 = draft.given["f_T"], draft.given["theta"], draft.given["r0"]
        if curve is None and theta is None:
            raise ValueError(f"{draft.owner}: f_T and theta are both None. Give a forward curve or a drift.")
        if curve is not None and theta is not None:
            raise ValueError(
                f"{draft.owner}: f_T fixes the drift, so theta={theta!r} conflicts with it. Drop one."
            )
        if curve is not None and r0 is not None:
            raise ValueError(
                f"{draft.owner}: the rate starts at f_T(0), so r0={r0!r} conflicts with f_T. Drop one."
            )
        draft.options["fitted"] = curve is not None
        if curve is None:
            draft.parameters.setdefault("r0", 0.0)

    @staticmethod
    def _declare(family: Family, fitted: bool, *, sigma: Expr, t: Expr, **given: Any) -> Outputs:
        h = family.step_size(t)
        time, noise = family.time(t), family.running_sum(sigma * h.sqrt() * brownian(family))
        if fitted:
            return {"r": at_points(family, "f_T", given) + sigma * sigma / 2 * time * time + noise}
        return {"r": given["r0"] + given["theta"] * time + noise}


class HullWhite(Process):
    r"""The short rate of Hull and White (1990).

    .. math:: dr = (\theta(t) - \alpha r)\,dt + \sigma\,dW

    ``scheme="exact"`` is exact for a ``theta`` that is constant within each step. :meth:`from_curve` fits
    the model to a discount curve.

    Example:
        >>> from torch_tensor0.processes import HullWhite
        >>> rate = HullWhite(theta=lambda t: 0.015 + 0.002 * t, alpha=0.5, sigma=0.01, n=13, x0=0.03, seed=0)
        >>> rate.sample_par(1000).shape
        torch.Size([1000, 13])
    """

    theta: Curve = curve_argument("The drift where r is 0: alpha times the level to which r reverts.")
    alpha: Value = parameter("The speed at which the short rate reverts.", finite)
    sigma: Value = parameter("The volatility of the short rate.", nonnegative)
    n: int = grid_points()
    x0: Value | None = parameter("The short rate at time 0.", finite, default=0.0)
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("exact", "euler")

    @staticmethod
    def _declare(
        family: Family, scheme: str, *, theta: Expr, alpha: Expr, sigma: Expr, x0: Expr, t: Expr
    ) -> Outputs:
        return {"r": ou(family, scheme, x0, theta, alpha, sigma, family.step_size(t))}

    @staticmethod
    def from_curve(
        curve: DiscountCurve, alpha: Value, sigma: Value, n: int, t: Value | None = 1.0, **keywords: Any
    ) -> FittedHullWhite:
        """The model whose ``theta`` reprices ``curve``. It gives ``(r, discount)``, and has ``zero_bond``.

        :class:`FittedHullWhite` explains the arguments.
        """
        return FittedHullWhite(curve, alpha, sigma, n, t, **keywords)


class BlackKarasinski(Process):
    r"""The lognormal short rate of Black and Karasinski (1991). Its logarithm is a :class:`HullWhite` rate.

    .. math:: d \ln r = (\theta(t) - a \ln r)\,dt + \sigma\,dW

    Returns:
        ``sample_par(m)`` gives the short rate r, not its logarithm, as a tensor of shape ``(m, n)``.
    """

    theta: Curve = curve_argument("The drift of ln r where ln r is 0: a times the level of ln r.")
    a: Value = parameter("The speed at which ln r reverts.", finite)
    sigma: Value = parameter("The volatility of ln r.", nonnegative)
    n: int = grid_points()
    r0: Value | None = parameter("The short rate at time 0, not its logarithm.", positive, default=1.0)
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("exact", "euler")

    @staticmethod
    def _declare(
        family: Family, scheme: str, *, theta: Expr, a: Expr, sigma: Expr, r0: Expr, t: Expr
    ) -> Outputs:
        return {"r": starting_at(r0, ou(family, scheme, r0.ln(), theta, a, sigma, family.step_size(t)).exp())}


class CirPlusPlus(Process):
    r"""The CIR++ short rate (Brigo and Mercurio 2001): a :class:`Cir` factor, with its schemes, plus a curve.

    .. math:: r = x + \phi(t), \qquad dx = \kappa (\theta - x)\,dt + \sigma \sqrt{x}\,dW

    Returns:
        ``sample_par(m)`` gives the short rate r, with its shift, as a tensor of shape ``(m, n)``.
    """

    kappa: Value = parameter("The speed at which x reverts to theta.", finite)
    theta: Value = parameter("The long-run level of x, which may not differ from kappa in sign.", finite)
    sigma: Value = parameter("The volatility of x, as a multiple of sqrt(x).", nonnegative)
    phi: Curve = curve_argument("The shift that is added to x.", POINTS, is_rate=True)
    n: int = grid_points()
    x0: Value | None = parameter("The factor x at time 0, not the rate.", nonnegative, default=0.0)
    t: Value | None = horizon()
    use_sym: bool | None = reflection()
    _: KW_ONLY
    scheme: str | None = schemes("exact", "qe", "euler", may_reflect=True)

    _domain = same_sign("kappa", "theta")

    @staticmethod
    def _declare(
        family: Family, scheme: str, *, kappa: Expr, theta: Expr, sigma: Expr, **given: Any
    ) -> Outputs:
        factor = SquareRoot(kappa * theta, kappa, sigma, family.step_size(given["t"]))
        x, _ = factor.path(family, given["x0"], scheme)
        return {"r": x + at_points(family, "phi", given)}


def _in_float64(values: Values, **given: Value) -> tuple[list[Tensor], int]:
    """The arguments of a method in float64, and the number of axes of its result."""
    tensors = [
        torch.as_tensor(as_parameter(values.owner, name, value), dtype=torch.float64, device=values.device)
        for name, value in given.items()
    ]
    return tensors, max(len(values.batch_shape), *(tensor.dim() for tensor in tensors))


def _decay_over(values: Values, remaining: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """The speed kappa, and the integral of exp(-kappa s) over the ``remaining`` time."""
    if "kappa" in values.variant.varying:
        raise ValueError(
            f"{values.owner}: its rates and bonds are those of one kappa, but kappa changes with time or by "
            "path. Give it one value, or a batch of them."
        )
    kappa = aligned(values, values.tensors["kappa"], rank)
    return kappa, remaining * mean_decay(kappa * remaining)


def _integral_of_f0(values: Values, start: Tensor, end: Tensor, rank: int) -> Tensor:
    if (structure := aligned_structure(values, "f0", rank)) is not None:
        return structure.integral(end) - structure.integral(start)
    if "f0" not in values.tensors:
        return integral_of_function(
            f"{values.owner}: f0", partial(curve_at, values, "f0", rank=rank), start, end
        )
    array, step = curve_array(values, "f0", rank)
    return step * (integral_of_array(array, end / step) - integral_of_array(array, start / step))


class Cheyette(Process):
    r"""The Markov model of forward rates of Cheyette (1992), with a local volatility.

    .. math:: dx = (y - \kappa x)\,dt + \sigma(t, x)\,dW, \qquad dy = (\sigma(t, x)^2 - 2 \kappa y)\,dt,
        \qquad r = f_0(t) + x

    ``scheme="frozen"`` holds ``sigma`` over each step and solves the rest exactly. The methods turn states
    into rates and bonds: their arguments broadcast, and begin with any batch axes. An ``f0`` that is a tensor
    is linear between grid points, and flat after ``t``. One that is a function may have steps and kinks:
    bonds integrate it to about 1e-9.

    Returns:
        ``sample_par(m)`` gives ``StatePair(x, y)``, each of shape ``(m, n)``: the states, not the rate. Both
        start at 0. ``x`` is the short rate less ``f0``, and ``y`` the accumulated variance.
    """

    f0: Curve = curve_argument(
        "The instantaneous forward rates at time 0, by maturity.", UNREAD, is_rate=True
    )
    kappa: Value = parameter("The speed at which x reverts.", finite)
    sigma: Coefficient | tuple[Value, Value, Value] = argument(
        "The volatility of x: a number, an ``Expr``, a function of ``(t, x)``, or a table "
        "``(spots, times, values)``. Its spots are levels of x, and its values have shape "
        "``(times, spots)``. It is bilinear inside and flat outside."
    )
    n: int = grid_points()
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("frozen", "euler")

    _result = StatePair

    @staticmethod
    def _sources(options: Options) -> list[Source]:
        return table_sources("sigma", options)

    @staticmethod
    def _prepare(draft: Draft) -> None:
        take_coefficient_or_table(draft, "sigma", draft.given["sigma"])

    @staticmethod
    def _declare(
        family: Family, scheme: str, sigma: Formula | None, *, kappa: Expr, t: Expr, **given: Any
    ) -> Outputs:
        h, x, y = family.step_size(t), family.state(0.0), family.state(0.0)
        s = from_table("sigma", given, x) if sigma is None else sigma.at(family.time(t), [x])[0]
        if scheme == "euler":
            span, variance, drift = h, h, h * y
        else:
            span, variance = phi(kappa, h), phi(2 * kappa, h)
            drift = (-kappa * h).exp() * span * y + span * span / 2 * (s * s)
        z = brownian(family, 1.0 if scheme == "euler" else fading(kappa, h))
        change = drift - kappa * span * x + variance.sqrt() * s * z
        family.advance(x, x + with_bounded_roots([x], [change], h)[0])
        family.advance(y, y + variance * (s * s - 2 * kappa * y))
        return {"x": x, "y": y}

    def short_rate(self, t: Value, x: Value) -> Tensor:
        """The short rate at time ``t``, where the first state is ``x``."""
        values = values_of(self)
        (t, x), rank = _in_float64(values, t=t, x=x)
        ones = values.like.new_ones(values.batch_shape, dtype=torch.float64)
        return (curve_at(values, "f0", t, rank) + aligned(values, ones, rank) * x).to(self.dtype)

    def forward_rate(self, t: Value, maturity: Value, x: Value, y: Value) -> Tensor:
        """The instantaneous forward rate for ``maturity``, at time ``t`` and states ``x`` and ``y``."""
        values = values_of(self)
        (t, maturity, x, y), rank = _in_float64(values, t=t, maturity=maturity, x=x, y=y)
        kappa, span = _decay_over(values, maturity - t, rank)
        return (curve_at(values, "f0", maturity, rank) + (1 - kappa * span) * (x + span * y)).to(self.dtype)

    def zero_bond(self, t: Value, maturity: Value, x: Value, y: Value) -> Tensor:
        """The price of 1 paid at ``maturity``, seen at time ``t`` from ``x`` and ``y``; 0 once it is paid."""
        values = values_of(self)
        (t, maturity, x, y), rank = _in_float64(values, t=t, maturity=maturity, x=x, y=y)
        is_due = is_still_due(t, maturity)
        maturity = maturity.where(is_due, t)
        _, span = _decay_over(values, maturity - t, rank)
        integral = _integral_of_f0(values, t, maturity, rank)
        return (is_due * (-integral - span * x - span * span * y / 2).exp()).to(self.dtype)
