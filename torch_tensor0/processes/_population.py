"""Diffusions on a bounded interval, and models of growth."""

from dataclasses import KW_ONLY

from torch_tensor0.engine.ir._expr import Expr, Operand
from torch_tensor0.engine.tracing._domain import finite, increasing, nonnegative, positive, probability
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.engine.tracing._functions import starting_at
from torch_tensor0.modelling._arguments import grid_points, horizon, parameter, reflection, schemes, switch
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.modelling._source import Options, Source
from torch_tensor0.modelling.dynamics._blocks import euler, logistic_step, ou
from torch_tensor0.modelling.dynamics._bounded_steps import jacobi
from torch_tensor0.modelling.dynamics._drivers import brownian
from torch_tensor0.modelling.dynamics._root_slopes import Edge
from torch_tensor0.modelling.dynamics._square_root_steps import truncated_euler
from torch_tensor0.modelling.sources._grids import UncompensatedGrid
from torch_tensor0.processes._process import Process


class Jacobi(Process):
    r"""The Jacobi diffusion on ``[0, 1]`` (Karlin and Taylor 1981). An end that it reaches reflects it.

    .. math:: dX = (\alpha - \beta X)\,dt + \sigma \sqrt{X (1 - X)}\,dW

    ``scheme="euler"`` steps a hidden state, and clamps it in the coefficients and the result. ``"beta"``
    draws the beta law with the exact mean and variance, at any step size.
    """

    alpha: Value = parameter("The drift at 0, which is below beta.", positive)
    beta: Value = parameter("The speed at which X reverts to its long-run mean, alpha / beta.", positive)
    sigma: Value = parameter("The scale of the volatility, sigma sqrt(X (1 - X)).", positive)
    n: int = grid_points()
    x0: Value | None = parameter("The value at time 0.", probability, default=0.0)
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("euler", "beta")

    _domain = increasing("alpha", "beta")

    @staticmethod
    def _sources(options: Options) -> list[Source]:
        return [UncompensatedGrid()] if options["scheme"] == "beta" else []

    @staticmethod
    def _declare(
        family: Family, scheme: str, *, alpha: Expr, beta: Expr, sigma: Expr, x0: Expr, t: Expr
    ) -> Outputs:
        return {"x": jacobi(family, scheme, x0, alpha, beta, sigma, family.step_size(t))}


class Kimura(Process):
    r"""The Wright-Fisher diffusion of an allele's frequency under selection (Kimura 1962).

    .. math:: dX = a X (1 - X)\,dt + \sigma \sqrt{X (1 - X)}\,dW

    Both 0 and 1 absorb it. The scheme is Euler, clamped to ``[0, 1]``.
    """

    a: Value = parameter("The selection coefficient. Above 0, it favours the allele.", finite)
    sigma: Value = parameter("The scale of the volatility, sigma sqrt(X (1 - X)).", nonnegative)
    n: int = grid_points()
    x0: Value | None = parameter("The frequency at time 0.", probability, default=0.5)
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("euler")

    @staticmethod
    def _declare(family: Family, *, a: Expr, sigma: Expr, x0: Expr, t: Expr) -> Outputs:
        def diffusion(x: Expr) -> Expr:
            return sigma * (x * (1 - x)).sqrt()

        h = family.step_size(t)
        # Both coefficients vanish at the ends, so a hidden state that passes one stays there.
        return {"x": euler(family, x0, h, lambda x: a * (x * (1 - x)), diffusion, lambda x: x.clamp(0, 1))}


class FellerLogistic(Process):
    r"""The logistic Feller diffusion of a population (Lambert 2005). Zero absorbs it.

    .. math:: dX = \kappa (\theta - X) X\,dt + \sigma \sqrt{X}\,dW

    The scheme is Euler, floored at 0. With ``use_sym=True`` the population never dies out.
    """

    kappa: Value = parameter("The speed of reversion to theta, per unit of X.", nonnegative)
    theta: Value = parameter("The carrying capacity.", finite)
    sigma: Value = parameter("The scale of the volatility, sigma sqrt(X).", nonnegative)
    n: int = grid_points()
    x0: Value | None = parameter("The population at time 0.", nonnegative, default=1.0)
    t: Value | None = horizon()
    use_sym: bool | None = reflection()
    _: KW_ONLY
    scheme: str | None = schemes("euler")

    @staticmethod
    def _declare(
        family: Family, scheme: str, *, kappa: Expr, theta: Expr, sigma: Expr, x0: Expr, t: Expr
    ) -> Outputs:
        h = family.step_size(t)
        layer = Edge(pull=0.0, speed=0.0, variance=sigma * sigma).euler_layer(h)
        step = truncated_euler(
            family, x0, scheme, lambda x, noise: kappa * h * (theta - x) * x + sigma * h.sqrt() * noise, layer
        )
        return {"x": step.level}


def _logistic(
    family: Family, scheme: str, x0: Expr, r: Operand, q: Expr, s: Expr, t: Expr, cap: Expr | None = None
) -> Outputs:
    h, x, z = family.step_size(t), family.state(x0), brownian(family)
    if scheme == "euler":
        family.advance(x, (x + x * ((r - q * x) * h + s * h.sqrt() * z)).max(0).clamp(max=cap))
    else:
        moved, change = logistic_step(x, r, q, s, h, z)
        family.advance(x, moved.clamp(max=cap), change=change if cap is None else change.min(cap - x))
    return {"x": x}


class Verhulst(Process):
    r"""Logistic growth towards a carrying capacity (Verhulst 1838), with multiplicative noise.

    .. math:: dX = r X (1 - X / k)\,dt + \sigma X\,dW

    ``scheme="splitting"`` stays positive; ``"euler"`` is floored at 0.
    """

    r: Value = parameter("The growth rate of a small population.", nonnegative)
    k: Value = parameter("The carrying capacity, which X does exceed unless clamp is True.", positive)
    sigma: Value = parameter("The volatility, relative to X.", nonnegative)
    n: int = grid_points()
    x0: Value | None = parameter("The population at time 0.", positive, default=1.0)
    t: Value | None = horizon()
    clamp: bool | None = switch("Cap each step at k, which changes the law.", default=False)
    _: KW_ONLY
    scheme: str | None = schemes("splitting", "euler")

    @staticmethod
    def _declare(
        family: Family, scheme: str, clamp: bool, *, r: Expr, k: Expr, sigma: Expr, x0: Expr, t: Expr
    ) -> Outputs:
        return _logistic(family, scheme, x0, r, r / k, sigma, t, k if clamp else None)


class Logistic(Process):
    r"""Logistic growth at the rate 1, with multiplicative noise. The schemes are those of :class:`Verhulst`.

    .. math:: dX = X (1 - a X)\,dt + b X\,dW
    """

    a: Value = parameter("The reciprocal of the carrying capacity.", nonnegative)
    b: Value = parameter("The volatility, relative to X.", nonnegative)
    n: int = grid_points()
    x0: Value | None = parameter("The population at time 0.", positive, default=1.0)
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("splitting", "euler")

    @staticmethod
    def _declare(family: Family, scheme: str, *, a: Expr, b: Expr, x0: Expr, t: Expr) -> Outputs:
        return _logistic(family, scheme, x0, 1.0, a, b, t)


class Gompertz(Process):
    r"""Gompertz (1825) growth with noise. Its logarithm is an Ornstein-Uhlenbeck process.

    .. math:: dX = (a - b \ln X) X\,dt + \sigma X\,dW

    Both schemes step that logarithm, as :class:`Ou` would. The result is X itself.
    """

    a: Value = parameter("The growth rate at X = 1.", finite)
    b: Value = parameter("The speed of mean reversion of ln X.", finite)
    sigma: Value = parameter("The volatility of ln X.", nonnegative)
    n: int = grid_points()
    x0: Value | None = parameter("The population at time 0.", positive, default=1.0)
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("exact", "euler")

    @staticmethod
    def _declare(family: Family, scheme: str, *, a: Expr, b: Expr, sigma: Expr, x0: Expr, t: Expr) -> Outputs:
        logarithm = ou(family, scheme, x0.ln(), a - sigma * sigma / 2, b, sigma, family.step_size(t))
        return {"x": starting_at(x0, logarithm.exp())}


class Quadratic(Process):
    r"""A diffusion with a quadratic drift and multiplicative noise.

    .. math:: dX = (\alpha + \beta X + \gamma X^2)\,dt + \sigma X\,dW

    For :math:`\alpha, X_0 \ge 0 \ge \gamma`, ``scheme="splitting"`` adds half of :math:`\alpha\,dt` on each
    side of a :class:`Verhulst` step, and never turns negative. Elsewhere it is the same as ``"euler"``.
    """

    alpha: Value = parameter("The constant term of the drift.", finite)
    beta: Value = parameter("The coefficient of X in the drift.", finite)
    gamma: Value = parameter("The coefficient of X^2 in the drift. Above 0, X can explode.", finite)
    sigma: Value = parameter("The volatility, relative to X.", nonnegative)
    n: int = grid_points()
    x0: Value | None = parameter("The value at time 0.", finite, default=0.0)
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("splitting", "euler")

    @staticmethod
    def _declare(
        family: Family, scheme: str, *, alpha: Expr, beta: Expr, gamma: Expr, sigma: Expr, x0: Expr, t: Expr
    ) -> Outputs:
        h, x, z = family.step_size(t), family.state(x0), brownian(family)
        change = alpha * h + x * (beta * h + gamma * h * x + sigma * h.sqrt() * z)
        if scheme == "splitting":
            splits = (alpha >= 0) & (gamma <= 0) & (x0 >= 0)
            split, split_change = logistic_step(x + alpha * h / 2, beta, -gamma, sigma, h, z)
            moved = splits.where(split + alpha * h / 2, x + change)
            family.advance(x, moved, change=splits.where(split_change + alpha * h, change))
        else:
            family.advance(x, x + change)
        return {"x": x}
