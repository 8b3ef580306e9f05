"""Scalar diffusions that are known by their stationary laws."""

import math
from dataclasses import KW_ONLY
from typing import Any

from torch_tensor0.engine.ir._expr import Expr, lift
from torch_tensor0.engine.tracing._domain import Condition, finite, nonnegative, positive
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.engine.tracing._functions import starting_at, with_slopes_of
from torch_tensor0.modelling._arguments import grid_points, horizon, parameter, schemes
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.modelling.dynamics._blocks import euler, positive_root
from torch_tensor0.modelling.dynamics._bounded_roots import visible_power, with_bounded_roots
from torch_tensor0.modelling.dynamics._drivers import brownian
from torch_tensor0.processes._process import Process


def _pearson_start(mu: Any, a: Any, b: Any, c: Any, x0: Any) -> Any:
    """Whether no root of the quadratic lies between ``x0`` and ``mu``, up to rounding."""
    is_inside = (a * x0 + b) * x0 + c >= -1e-12 * abs(c)
    return is_inside & ((a <= 0) | (b * b < 4 * a * c) | ((2 * a * x0 + b) * (2 * a * mu + b) >= 0))


class Pearson(Process):
    r"""A Pearson diffusion, with a linear drift and a quadratic variance (Forman and Sorensen 2008).

    .. math:: dX = \kappa (\mu - X)\,dt + \sqrt{2 \kappa (a X^2 + b X + c)}\,dW

    It lives on the interval around ``mu`` where the quadratic is positive, and must start there. The scheme
    is Euler on a hidden state, clamped to that interval in the coefficients and the result.
    """

    kappa: Value = parameter("The speed at which X reverts to mu.", positive)
    mu: Value = parameter("The long-run mean of X, at which the quadratic must be above 0.", finite)
    a: Value = parameter("The coefficient of X^2 in the quadratic.", finite)
    b: Value = parameter("The coefficient of X in the quadratic.", finite)
    c: Value = parameter("The constant term of the quadratic.", finite)
    n: int = grid_points()
    x0: Value | None = parameter("The value at time 0.", finite, default=0.0)
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("euler")

    _domain = (
        Condition(
            ("mu", "a", "b", "c"),
            "must have a mu^2 + b mu + c > 0",
            lambda mu, a, b, c: (a * mu + b) * mu + c > 0,
        ),
        Condition(
            ("mu", "a", "b", "c", "x0"),
            "must put x0 in the interval around mu where the quadratic is positive",
            _pearson_start,
        ),
    )

    @staticmethod
    def _declare(
        family: Family, *, kappa: Expr, mu: Expr, a: Expr, b: Expr, c: Expr, x0: Expr, t: Expr
    ) -> Outputs:
        # A root that does not exist is NaN or infinite, and so bounds nothing.
        pivot = -(b + (b < 0).where(-1.0, 1.0) * (b * b - 4 * a * c).sqrt()) / 2
        low, high = lift(-math.inf), lift(math.inf)
        for root in (pivot / a, c / pivot):
            low = ((low < root) & (root < mu)).where(root, low)
            high = ((mu < root) & (root < high)).where(root, high)

        def diffusion(x: Expr) -> Expr:
            return (2 * kappa * ((a * x + b) * x + c)).max(0).sqrt()

        h = family.step_size(t)
        x = euler(family, x0, h, lambda x: kappa * (mu - x), diffusion, lambda x: x.clamp(low, high))
        return {"x": x}


class ModifiedCIR(Process):
    r"""A diffusion whose stationary law is a scaled Student t (Iacus 2008).

    .. math:: dX = -\kappa X\,dt + \sigma \sqrt{1 + X^2}\,dW

    Despite its name, it takes both signs. ``scheme="lamperti"`` is Euler on asinh X, whose noise is additive.
    ``"euler"`` steps X itself.
    """

    kappa: Value = parameter("The speed at which X reverts to 0.", positive)
    sigma: Value = parameter("The volatility of X at 0.", nonnegative)
    n: int = grid_points()
    x0: Value | None = parameter("The value at time 0.", finite, default=0.0)
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("lamperti", "euler")

    @staticmethod
    def _declare(family: Family, scheme: str, *, kappa: Expr, sigma: Expr, x0: Expr, t: Expr) -> Outputs:
        h = family.step_size(t)
        if scheme == "euler":
            return {"x": euler(family, x0, h, lambda x: -kappa * x, lambda x: sigma * (1 + x * x).sqrt())}
        start = (x0 < 0).where(-1.0, 1.0) * (abs(x0) + x0 * x0 / (1 + (1 + x0 * x0).sqrt())).log1p()
        y = euler(family, start, h, lambda y: -(kappa + sigma * sigma / 2) * y.tanh(), lambda y: sigma)
        return {"x": starting_at(x0, 0.5 * (y.expm1() - (-y).expm1()))}


class Hyperbolic(Process):
    r"""A diffusion whose stationary law is symmetric hyperbolic (Barndorff-Nielsen 1978), by Euler steps.

    .. math:: dX = -\kappa X / \sqrt{1 + X^2}\,dt + \sigma\,dW
    """

    kappa: Value = parameter("The size of the drift towards 0, far from 0.", positive)
    sigma: Value = parameter("The volatility, in the units of X.", positive)
    n: int = grid_points()
    x0: Value | None = parameter("The value at time 0.", finite, default=0.0)
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("euler")

    @staticmethod
    def _declare(family: Family, *, kappa: Expr, sigma: Expr, x0: Expr, t: Expr) -> Outputs:
        h = family.step_size(t)
        return {"x": euler(family, x0, h, lambda x: -kappa * x / (1 + x * x).sqrt(), lambda x: sigma)}


class Hyperbolic2(Process):
    r"""A diffusion whose stationary law is hyperbolic (Barndorff-Nielsen 1978), by Euler steps.

    .. math:: dX = \frac{\sigma^2}{2}
        \left(\beta - \frac{\gamma (X - \mu)}{\sqrt{\delta^2 + (X - \mu)^2}}\right) dt + \sigma\,dW
    """

    beta: Value = parameter("The skew of the stationary law.", finite)
    gamma: Value = parameter("The steepness of the stationary law, above the size of beta.", finite)
    delta: Value = parameter("The scale of the stationary law.", positive)
    mu: Value = parameter("The location of the stationary law.", finite)
    sigma: Value = parameter("The volatility, in the units of X.", positive)
    n: int = grid_points()
    x0: Value | None = parameter("The value at time 0.", finite, default=0.0)
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("euler")

    _domain = (
        Condition(("gamma", "beta"), "must have gamma > |beta|", lambda gamma, beta: gamma > abs(beta)),
    )

    @staticmethod
    def _declare(family: Family, *, delta: Expr, mu: Expr, sigma: Expr, **given: Expr) -> Outputs:
        def drift(x: Expr) -> Expr:
            pull = (x - mu) / (delta * delta + (x - mu) * (x - mu)).sqrt()
            return sigma * sigma / 2 * (given["beta"] - given["gamma"] * pull)

        return {"x": euler(family, given["x0"], family.step_size(given["t"]), drift, lambda x: sigma)}


def _non_linear(
    family: Family, scheme: str, has_root: bool, *, am1: Expr, a2: Expr, **given: Expr
) -> Outputs:
    h, x = family.step_size(given["t"]), family.state(given["x0"])
    diffusion = given["b0"] + given["b1"] * x + given["b2"] * visible_power(abs(x), given["b3"])
    if has_root:
        diffusion = diffusion.max(0).sqrt()
    change = (given["a0"] + given["a1"] * x) * h + diffusion * (h.sqrt() * brownian(family))
    rest = ((am1 == 0) & (x == 0)).where(0.0, am1 * h / x) + a2 * h * x * x
    # The pull of am1 / x counts towards the Feller condition.
    (whole,) = with_bounded_roots([x], [change + rest], h)
    linear_change = with_slopes_of(change, whole - rest)
    linear = x + linear_change
    moved = linear + rest
    if scheme == "implicit":
        is_implicit = (am1 > 0) & (a2 <= 0)
        moved = is_implicit.where(positive_root(1 - a2 * h * x, linear, am1 * h), moved)
        level = is_implicit.where(moved, x)
        family.advance(x, moved, change=linear_change + h * (am1 / level + a2 * x * level))
    else:
        family.advance(x, moved)
    return {"x": x}


class _NonLinearDrift(Process):
    am1: Value = parameter(
        "The coefficient of 1 / X in the drift, which needs x0 > 0 unless it is 0.", finite
    )
    a0: Value = parameter("The constant term of the drift.", finite)
    a1: Value = parameter("The coefficient of X in the drift.", finite)
    a2: Value = parameter("The coefficient of X^2 in the drift.", finite)
    b0: Value = parameter("The constant term of the diffusion.", finite)
    b1: Value = parameter("The coefficient of X in the diffusion.", finite)
    b2: Value = parameter("The coefficient of the power of X in the diffusion.", finite)
    b3: Value = parameter("The exponent of the power of X in the diffusion.", nonnegative)
    n: int = grid_points()
    x0: Value | None = parameter("The value at time 0.", finite, default=1.0)
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("implicit", "euler")

    _domain = (
        Condition(("x0", "am1"), "must have x0 > 0, unless am1 is 0", lambda x0, am1: (am1 == 0) | (x0 > 0)),
    )


class AitSahalia(_NonLinearDrift):
    r"""The non-linear short rate of Ait-Sahalia (1996). The terms in b add up to a variance.

    .. math:: dX = (a_{-1} / X + a_0 + a_1 X + a_2 X^2)\,dt + \sqrt{b_0 + b_1 X + b_2 X^{b_3}}\,dW

    For :math:`a_{-1} > 0 \ge a_2`, ``scheme="implicit"`` takes those two terms at the end of the step, and
    stays positive. Elsewhere it is the same as ``"euler"``. A negative variance counts as 0.
    """

    @staticmethod
    def _declare(family: Family, scheme: str, **inputs: Expr) -> Outputs:
        return _non_linear(family, scheme, True, **inputs)


class NonLinearSDE(_NonLinearDrift):
    r"""A diffusion with a non-linear drift, whose terms in b add up to a volatility and not a variance.

    .. math:: dX = (a_{-1} / X + a_0 + a_1 X + a_2 X^2)\,dt + (b_0 + b_1 X + b_2 |X|^{b_3})\,dW

    The drift and the schemes are those of :class:`AitSahalia`.
    """

    @staticmethod
    def _declare(family: Family, scheme: str, **inputs: Expr) -> Outputs:
        return _non_linear(family, scheme, False, **inputs)
