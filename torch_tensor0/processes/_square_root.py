"""The square-root process, and those that are functions of one."""

import math
from dataclasses import KW_ONLY

from torch_tensor0.engine.ir._expr import Expr, lift
from torch_tensor0.engine.tracing._domain import Condition, finite, nonnegative, positive, same_sign
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.engine.tracing._functions import starting_at
from torch_tensor0.modelling._arguments import grid_points, horizon, parameter, reflection, schemes
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.modelling.dynamics._bounded_roots import visible_power, with_bounded_roots
from torch_tensor0.modelling.dynamics._drivers import brownian
from torch_tensor0.modelling.dynamics._square_root_steps import SquareRoot
from torch_tensor0.processes._process import Process


class Cir(Process):
    r"""The square-root process of Cox, Ingersoll and Ross (1985). The Feller condition is not required.

    .. math:: dX = \theta (\mu - X)\,dt + \sigma \sqrt{X}\,dW, \qquad \theta\mu \ge 0

    ``scheme="exact"`` draws the non-central chi-square transition. ``"qe"`` is Andersen's (2008)
    quadratic-exponential step, and ``"euler"`` is full truncation. ``use_sym=True`` has the most bias.

    Example:
        >>> from torch_tensor0.processes import Cir
        >>> x = Cir(theta=2.0, mu=0.04, sigma=0.5, n=51, x0=0.1, t=5.0, seed=1).sample_par(10_000)
        >>> bool(x.min() >= 0), round(x[:, -1].mean().item(), 2)
        (True, 0.04)
    """

    theta: Value = parameter("The speed at which X reverts to mu.", finite)
    mu: Value = parameter("The long-run level of X.", finite)
    sigma: Value = parameter("The scale of the volatility, sigma sqrt(X).", nonnegative)
    n: int = grid_points()
    x0: Value | None = parameter("The value at time 0.", nonnegative, default=0.0)
    t: Value | None = horizon()
    use_sym: bool | None = reflection()
    _: KW_ONLY
    scheme: str | None = schemes("exact", "qe", "euler", may_reflect=True)

    _domain = same_sign("theta", "mu")

    @staticmethod
    def _declare(
        family: Family, scheme: str, *, theta: Expr, mu: Expr, sigma: Expr, x0: Expr, t: Expr
    ) -> Outputs:
        return {"x": SquareRoot(theta * mu, theta, sigma, family.step_size(t)).path(family, x0, scheme)[0]}


def _squared_bessel(family: Family, scheme: str, delta: Expr, start: Expr, t: Expr) -> Expr:
    return SquareRoot(delta, lift(0.0), lift(2.0), family.step_size(t)).path(family, start, scheme)[0]


class SquaredBessel(Process):
    r"""The squared Bessel process (Revuz and Yor 1999, chapter XI).

    .. math:: dX = \delta\,dt + 2 \sqrt{X}\,dW

    Zero absorbs it at dimension 0, reflects it below 2, and is not reached from 2 on. The schemes are those
    of :class:`Cir`.
    """

    delta: Value = parameter("The dimension, which need not be a whole number.", nonnegative)
    n: int = grid_points()
    x0: Value | None = parameter("The value at time 0.", nonnegative, default=0.0)
    t: Value | None = horizon()
    use_sym: bool | None = reflection()
    _: KW_ONLY
    scheme: str | None = schemes("exact", "qe", "euler", may_reflect=True)

    @staticmethod
    def _declare(family: Family, scheme: str, *, delta: Expr, x0: Expr, t: Expr) -> Outputs:
        return {"x": _squared_bessel(family, scheme, delta, x0, t)}


class Bessel(Process):
    r"""The Bessel process, which is the root of a squared Bessel process.

    .. math:: dX = \frac{\delta - 1}{2X}\,dt + dW \qquad (\delta > 1)

    Every scheme steps the square, as :class:`Cir` would, and never this singular drift.
    """

    delta: Value = parameter("The dimension, which need not be a whole number.", nonnegative)
    n: int = grid_points()
    x0: Value | None = parameter("The value of X, not its square, at time 0.", nonnegative, default=0.0)
    t: Value | None = horizon()
    use_sym: bool | None = reflection()
    _: KW_ONLY
    scheme: str | None = schemes("exact", "qe", "euler", may_reflect=True)

    @staticmethod
    def _declare(family: Family, scheme: str, *, delta: Expr, x0: Expr, t: Expr) -> Outputs:
        return {"x": starting_at(x0, _squared_bessel(family, scheme, delta, x0 * x0, t).sqrt())}


class RadialOU(Process):
    r"""The radial Ornstein-Uhlenbeck process (Iacus 2008). Zero reflects it when :math:`2\kappa < \sigma^2`.

    .. math:: dX = (\kappa / X - X)\,dt + \sigma\,dW

    Its square is a square-root process, which every scheme steps as :class:`Cir` would.
    """

    kappa: Value = parameter("The strength of the repulsion from 0.", nonnegative)
    sigma: Value = parameter("The volatility, in the units of X.", nonnegative)
    n: int = grid_points()
    x0: Value | None = parameter("The value at time 0.", nonnegative, default=0.0)
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("exact", "qe", "euler")

    @staticmethod
    def _declare(family: Family, scheme: str, *, kappa: Expr, sigma: Expr, x0: Expr, t: Expr) -> Outputs:
        block = SquareRoot(2 * kappa + sigma * sigma, lift(2.0), 2 * sigma, family.step_size(t))
        return {"x": starting_at(x0, block.path(family, x0 * x0, scheme)[0].sqrt())}


def _reciprocal(family: Family, scheme: str, x0: Expr, block: SquareRoot) -> Outputs:
    if scheme == "euler":
        return {"x": block.reciprocal_euler(family, x0, scheme).level}
    return {"x": starting_at(x0, 1 / block.path(family, 1 / x0, scheme)[0])}


class ThreeHalf(Process):
    r"""The 3/2 process of Ahn and Gao (1999).

    .. math:: dX = \kappa X (\mu - X)\,dt + \sigma X^{3/2}\,dW

    ``scheme="exact"`` draws 1/X, which is a square-root process. ``"euler"`` is unstable at large X.
    """

    kappa: Value = parameter("The speed of mean reversion, per unit of X.", nonnegative)
    mu: Value = parameter("The level at which the drift vanishes. The long-run mean is below it.", finite)
    sigma: Value = parameter("The scale of the volatility, sigma X^(3/2).", nonnegative)
    n: int = grid_points()
    x0: Value | None = parameter("The value at time 0.", positive, default=1.0)
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("exact", "euler")

    @staticmethod
    def _declare(
        family: Family, scheme: str, *, kappa: Expr, mu: Expr, sigma: Expr, x0: Expr, t: Expr
    ) -> Outputs:
        block = SquareRoot(kappa + sigma * sigma, kappa * mu, sigma, family.step_size(t))
        return _reciprocal(family, scheme, x0, block)


class FellerRoot(Process):
    r"""The reciprocal of a square-root (Cox-Ingersoll-Ross) process.

    .. math:: dX = X (\theta_1 - (\theta_1 \theta_2 - \theta_3^2) X)\,dt + \theta_3 X^{3/2}\,dW

    It requires :math:`2 \theta_1 \theta_2 \ge \theta_3^2`, or it would explode. The schemes are those of
    :class:`ThreeHalf`.
    """

    theta1: Value = parameter("The speed at which 1 / X reverts to theta2.", finite)
    theta2: Value = parameter("The long-run level of 1 / X.", finite)
    theta3: Value = parameter("The scale of the volatility, theta3 X^(3/2).", nonnegative)
    n: int = grid_points()
    x0: Value | None = parameter("The value of X, not of 1 / X, at time 0.", positive, default=1.0)
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("exact", "euler")

    _domain = (
        Condition(
            ("theta1", "theta2", "theta3"),
            "must have 2 theta1 theta2 >= theta3^2",
            lambda a, b, c: 2 * a * b >= c * c,
        ),
    )

    @staticmethod
    def _declare(
        family: Family, scheme: str, *, theta1: Expr, theta2: Expr, theta3: Expr, x0: Expr, t: Expr
    ) -> Outputs:
        block = SquareRoot(theta1 * theta2, theta1, theta3, family.step_size(t))
        return _reciprocal(family, scheme, x0, block)


class Ckls(Process):
    r"""The short-rate family of Chan, Karolyi, Longstaff and Sanders (1992).

    .. math:: dX = (\theta_1 + \theta_2 X)\,dt + \theta_3 X^{\theta_4}\,dW

    The scheme is Euler. Unless ``theta4`` is 0, it has full truncation, and ``theta1`` and ``x0`` must be at
    least 0. Above ``theta4 = 1`` a step is cut to at most 1 + X, so that it cannot overflow.
    """

    theta1: Value = parameter("The constant term of the drift.", finite)
    theta2: Value = parameter("The coefficient of X in the drift: minus the speed of reversion.", finite)
    theta3: Value = parameter("The scale of the volatility, theta3 X^theta4.", nonnegative)
    theta4: Value = parameter("The power of X in the volatility: 0 is Vasicek, 1/2 is CIR.", nonnegative)
    n: int = grid_points()
    x0: Value | None = parameter("The rate at time 0.", finite, default=0.0)
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("euler")

    _domain = (
        Condition(
            ("theta1", "x0", "theta4"),
            "must all be at least 0, unless theta4 is 0",
            lambda theta1, x0, theta4: (theta4 == 0) | ((theta1 >= 0) & (x0 >= 0)),
        ),
    )

    @staticmethod
    def _declare(family: Family, *, theta4: Expr, x0: Expr, t: Expr, **given: Expr) -> Outputs:
        h, carried = family.step_size(t), family.state(x0)
        x = carried.max((theta4 > 0).where(0.0, -math.inf))
        noise = given["theta3"] * h.sqrt() * visible_power(x, theta4) * brownian(family)
        (change,) = with_bounded_roots([carried], [given["theta1"] * h + given["theta2"] * h * x + noise], h)
        most = (theta4 > 1).where(1 + x, math.inf)
        family.advance(carried, carried + change.clamp(-most, most))
        return {"x": x}
