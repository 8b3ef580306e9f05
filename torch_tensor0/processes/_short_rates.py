"""Short rates with one factor."""

from functools import partial
from typing import Any, ClassVar, Unpack

import torch
from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.tracing._coefficient import Coefficient, Formula, expression_of
from torch_tensor0.engine.tracing._domain import finite, nonnegative, positive, same_sign
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.engine.tracing._functions import starting_at
from torch_tensor0.modelling._curve_reading import MIDDLES, POINTS, UNREAD
from torch_tensor0.modelling._parameters import Value, as_parameter, default
from torch_tensor0.modelling.dynamics._blocks import ou, phi
from torch_tensor0.modelling.dynamics._bounded_roots import with_bounded_roots
from torch_tensor0.modelling.dynamics._square_root_steps import SQUARE_ROOT_SCHEMES, SquareRoot
from torch_tensor0.modelling.sources._kernels import mean_decay
from torch_tensor0.processes._coefficients import Coefficients, WithCoefficients
from torch_tensor0.processes._curve_integrals import integral_of_array, integral_of_function
from torch_tensor0.processes._curves import Curve, WithCurves, at_points
from torch_tensor0.processes._gaussian import Ou, StatePair
from torch_tensor0.processes._process import Common


class Vasicek(Ou):
    r"""The short rate of Vasicek (1977): :class:`Ou` by another name, with speed ``theta`` and level ``mu``.

    .. math:: dr = \theta (\mu - r)\,dt + \sigma\,dW
    """


class HoLee(WithCurves):
    r"""The short rate of Ho and Lee (1986). Its steps are exact, under either scheme.

    .. math:: r_t = f(t) + \sigma^2 t^2 / 2 + \sigma W_t \qquad \text{or} \qquad r_t = r_0 + \theta t + \sigma
        W_t

    The first form reprices the forward curve ``f_T``. The second takes the constant drift ``theta``
    instead, and ``r0`` defaults to 0.
    """

    _domain = nonnegative("sigma") + finite("theta", "r0") + positive("t")

    def __init__(
        self,
        sigma: Value,
        n: int,
        f_T: Curve | None = None,
        theta: Value | None = None,
        t: Value | None = 1.0,
        r0: Value | None = None,
        *,
        scheme: str | None = "exact",
        **common: Unpack[Common],
    ) -> None:
        self._scheme(scheme, "exact", "euler")
        if f_T is None and theta is None:
            raise ValueError("HoLee: f_T and theta are both None. Give a forward curve or a drift.")
        if f_T is not None and theta is not None:
            raise ValueError(f"HoLee: f_T fixes the drift, so theta={theta!r} conflicts with it. Drop one.")
        if f_T is not None and r0 is not None:
            raise ValueError(f"HoLee: the rate starts at f_T(0), so r0={r0!r} conflicts with f_T. Drop one.")
        drift = {"theta": theta, "r0": default(r0, 0.0)} if f_T is None else {"f_T": f_T}
        super().__init__(
            n, {"sigma": sigma, **drift, "t": default(t, 1.0)}, {"fitted": f_T is not None}, **common
        )

    @classmethod
    def _readings(cls, *options: Any) -> dict[str, str]:
        return {"f_T": POINTS} if options[0] else {}

    @staticmethod
    def _declare(family: Family, fitted: bool, *, sigma: Expr, t: Expr, **given: Any) -> Outputs:
        h = family.step_size(t)
        time, noise = family.time(t), family.running_sum(sigma * h.sqrt() * family.normal())
        if fitted:
            return {"r": at_points(family, "f_T", given) + sigma * sigma / 2 * time * time + noise}
        return {"r": given["r0"] + given["theta"] * time + noise}


class HullWhite(WithCurves):
    r"""The short rate of Hull and White (1990). ``theta`` is a curve, and ``alpha`` the speed.

    .. math:: dr = (\theta(t) - \alpha r)\,dt + \sigma\,dW

    ``scheme="exact"`` is exact for a ``theta`` that is constant within each step.
    """

    _domain = finite("alpha", "x0") + nonnegative("sigma") + positive("t")
    _curves: ClassVar = {"theta": MIDDLES}

    def __init__(
        self,
        theta: Curve,
        alpha: Value,
        sigma: Value,
        n: int,
        x0: Value | None = 0.0,
        t: Value | None = 1.0,
        *,
        scheme: str | None = "exact",
        **common: Unpack[Common],
    ) -> None:
        parameters = {
            "theta": theta,
            "alpha": alpha,
            "sigma": sigma,
            "x0": default(x0, 0.0),
            "t": default(t, 1.0),
        }
        super().__init__(n, parameters, self._scheme(scheme, "exact", "euler"), **common)

    @staticmethod
    def _declare(
        family: Family, scheme: str, *, theta: Expr, alpha: Expr, sigma: Expr, x0: Expr, t: Expr
    ) -> Outputs:
        return {"r": ou(family, scheme, x0, theta, alpha, sigma, family.step_size(t))}


class BlackKarasinski(WithCurves):
    r"""The short rate of Black and Karasinski (1991), whose logarithm is :class:`HullWhite` with speed ``a``.

    .. math:: d \ln r = (\theta(t) - a \ln r)\,dt + \sigma\,dW, \qquad r_0 > 0
    """

    _domain = finite("a") + nonnegative("sigma") + positive("r0", "t")
    _curves: ClassVar = {"theta": MIDDLES}

    def __init__(
        self,
        theta: Curve,
        a: Value,
        sigma: Value,
        n: int,
        r0: Value | None = 1.0,
        t: Value | None = 1.0,
        *,
        scheme: str | None = "exact",
        **common: Unpack[Common],
    ) -> None:
        parameters = {"theta": theta, "a": a, "sigma": sigma, "r0": default(r0, 1.0), "t": default(t, 1.0)}
        super().__init__(n, parameters, self._scheme(scheme, "exact", "euler"), **common)

    @staticmethod
    def _declare(
        family: Family, scheme: str, *, theta: Expr, a: Expr, sigma: Expr, r0: Expr, t: Expr
    ) -> Outputs:
        return {"r": starting_at(r0, ou(family, scheme, r0.ln(), theta, a, sigma, family.step_size(t)).exp())}


class CirPlusPlus(WithCurves):
    r""":class:`Cir` plus the curve ``phi`` (Brigo and Mercurio 2001), with its schemes.

    .. math:: r = x + \phi(t), \qquad dx = \kappa (\theta - x)\,dt + \sigma \sqrt{x}\,dW

    Here ``kappa`` is the speed and ``theta`` the level. ``x0`` starts x, not r.
    """

    _domain = (
        finite("kappa", "theta") + nonnegative("sigma", "x0") + positive("t") + same_sign("kappa", "theta")
    )
    _curves: ClassVar = {"phi": POINTS}

    def __init__(
        self,
        kappa: Value,
        theta: Value,
        sigma: Value,
        phi: Curve,
        n: int,
        x0: Value | None = 0.0,
        t: Value | None = 1.0,
        use_sym: bool | None = False,
        *,
        scheme: str | None = None,
        **common: Unpack[Common],
    ) -> None:
        parameters = {"kappa": kappa, "theta": theta, "sigma": sigma, "phi": phi}
        parameters |= {"x0": default(x0, 0.0), "t": default(t, 1.0)}
        super().__init__(n, parameters, self._scheme(scheme, *SQUARE_ROOT_SCHEMES, use_sym=use_sym), **common)

    @staticmethod
    def _declare(
        family: Family, scheme: str, *, kappa: Expr, theta: Expr, sigma: Expr, **given: Any
    ) -> Outputs:
        x, _ = SquareRoot(kappa * theta, kappa, sigma, family.step_size(given["t"])).path(
            family, given["x0"], scheme
        )
        return {"r": x + at_points(family, "phi", given)}


class Cheyette(WithCurves, WithCoefficients):
    r"""The model of Cheyette (1992) over the forward curve ``f0``. Gives its states ``(x, y)``, not the rate.

    .. math:: dx = (y - \kappa x)\,dt + \sigma(t, x)\,dW, \qquad dy = (\sigma(t, x)^2 - 2 \kappa y)\,dt,
        \qquad r = f_0(t) + x

    ``sigma`` is a number, an :class:`Expr` or a function of ``(t, x)``. ``scheme="frozen"`` holds it over
    each step and solves the rest exactly. The methods turn states into rates and bonds: their arguments
    broadcast, and begin with any batch axes. An ``f0`` that is a tensor is linear between grid points, and
    flat after ``t``. One that is a function may have steps and kinks: bonds integrate it to about 1e-9.
    """

    _domain = finite("kappa") + positive("t")
    _curves: ClassVar = {"f0": UNREAD}
    _result = StatePair

    def __init__(
        self,
        f0: Curve,
        kappa: Value,
        sigma: Coefficient,
        n: int,
        t: Value | None = 1.0,
        *,
        scheme: str | None = "frozen",
        **common: Unpack[Common],
    ) -> None:
        given = Coefficients("Cheyette", sigma=sigma)
        options = self._scheme(scheme, "frozen", "euler") | given.options
        super().__init__(n, {"f0": f0, "kappa": kappa, "t": default(t, 1.0)}, options, **common)
        self._adopt(given)

    def short_rate(self, t: Value, x: Value) -> Tensor:
        """The short rate at time ``t``."""
        (t, x), rank = self._arguments(t=t, x=x)
        ones = self._like.new_ones(self.batch_shape, dtype=torch.float64)
        return (self._curve_at("f0", t, rank) + self._aligned(ones, rank) * x).to(self.dtype)

    def forward_rate(self, t: Value, maturity: Value, x: Value, y: Value) -> Tensor:
        """The instantaneous forward rate for ``maturity``, seen at time ``t``."""
        (t, maturity, x, y), rank, kappa, span = self._bond_terms(t=t, maturity=maturity, x=x, y=y)
        return (self._curve_at("f0", maturity, rank) + (1 - kappa * span) * (x + span * y)).to(self.dtype)

    def zero_bond(self, t: Value, maturity: Value, x: Value, y: Value) -> Tensor:
        """The price at time ``t`` of 1 paid at ``maturity``."""
        (t, maturity, x, y), rank, _, span = self._bond_terms(t=t, maturity=maturity, x=x, y=y)
        integral = self._integral_of_f0(t, maturity, rank)
        return (-integral - span * x - span * span * y / 2).exp().to(self.dtype)

    def _integral_of_f0(self, start: Tensor, end: Tensor, rank: int) -> Tensor:
        if "f0" not in self._names:
            return integral_of_function("Cheyette: f0", partial(self._curve_at, "f0", rank=rank), start, end)
        values, step = self._curve_on_grid("f0", rank)
        return step * (integral_of_array(values, end / step) - integral_of_array(values, start / step))

    def _bond_terms(self, **given: Value) -> tuple[list[Tensor], int, Tensor, Tensor]:
        if "kappa" in (*self._variant.per_step, *self._variant.per_path):
            raise ValueError(
                "Cheyette: its rates and bonds are those of one kappa, but kappa changes with time or by "
                "path. Give it one value, or a batch of them."
            )
        values, rank = self._arguments(**given)
        kappa, remaining = self._aligned(self._value("kappa"), rank), values[1] - values[0]
        return values, rank, kappa, remaining * mean_decay(kappa * remaining)

    def _arguments(self, **given: Value) -> tuple[list[Tensor], int]:
        """The arguments of a method in float64, and the number of axes of its result."""
        values = [
            torch.as_tensor(as_parameter("Cheyette", name, value), dtype=torch.float64, device=self.device)
            for name, value in given.items()
        ]
        return values, max(len(self.batch_shape), *(value.dim() for value in values))

    @staticmethod
    def _declare(
        family: Family, scheme: str, formula: Formula | str, *, kappa: Expr, t: Expr, **_: Any
    ) -> Outputs:
        h, x, y = family.step_size(t), family.state(0.0), family.state(0.0)
        s = expression_of(formula)(family.time(t), x)
        if scheme == "euler":
            span, variance, drift = h, h, h * y
        else:
            span, variance = phi(kappa, h), phi(2 * kappa, h)
            drift = (-kappa * h).exp() * span * y + span * span / 2 * (s * s)
        change = drift - kappa * span * x + variance.sqrt() * s * family.normal()
        family.advance(x, x + with_bounded_roots([x], [change], h)[0])
        family.advance(y, y + variance * (s * s - 2 * kappa * y))
        return {"x": x, "y": y}
