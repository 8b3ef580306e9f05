"""Gaussian mean reversion."""

from dataclasses import KW_ONLY
from typing import NamedTuple

from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.tracing._domain import finite, nonnegative, positive
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.modelling._arguments import grid_points, horizon, parameter, schemes
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.modelling.dynamics._blocks import ou
from torch_tensor0.processes._process import Process


class Ou(Process):
    r"""The Ornstein-Uhlenbeck process: Gaussian mean reversion (Uhlenbeck and Ornstein 1930).

    .. math:: dX = \theta (\mu - X)\,dt + \sigma\,dW

    ``scheme="exact"`` draws the Gaussian transition, and so suits any step.

    Example:
        >>> from torch_tensor0.processes import Ou
        >>> x = Ou(theta=5.0, mu=1.0, sigma=0.3, n=101, x0=0.0, t=2.0, seed=1).sample_par(10_000)
        >>> x.shape, round(x[:, -1].mean().item(), 2)
        (torch.Size([10000, 101]), 1.0)
    """

    theta: Value = parameter("The speed of reversion to mu, which may be 0 or negative.", finite)
    mu: Value = parameter("The long-run level.", finite)
    sigma: Value = parameter("The volatility, in the units of the level.", nonnegative)
    n: int = grid_points()
    x0: Value | None = parameter("The value at time 0.", finite, default=0.0)
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("exact", "euler")

    @staticmethod
    def _declare(
        family: Family, scheme: str, *, theta: Expr, mu: Expr, sigma: Expr, x0: Expr, t: Expr
    ) -> Outputs:
        return {"x": ou(family, scheme, x0, theta * mu, theta, sigma, family.step_size(t))}


class StatePair(NamedTuple):
    """``x`` and ``y`` are the two states in the model's equation."""

    x: Tensor
    y: Tensor


class FouqueOU2D(Process):
    r"""A slow and a fast Ornstein-Uhlenbeck factor, independent (Fouque, Papanicolaou and Sircar 2000).

    .. math::

        dX = \kappa (\theta - X)\,dt + \epsilon\,dW_1, \qquad
        dY = (\alpha - Y)\,dt / \epsilon + dW_2 / \sqrt{\epsilon}

    ``scheme="exact"`` suits any step. ``"euler"`` diverges once a step is longer than ``2 epsilon``.
    """

    kappa: Value = parameter("The speed at which the slow factor X reverts to theta.", finite)
    theta: Value = parameter("The long-run level of X.", finite)
    epsilon: Value = parameter("The time scale of the fast factor Y, and the volatility of X.", positive)
    alpha: Value = parameter("The long-run level of Y.", finite)
    n: int = grid_points()
    x0: Value | None = parameter("The slow factor at time 0.", finite, default=0.0)
    y0: Value | None = parameter("The fast factor at time 0.", finite, default=0.0)
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("exact", "euler")

    _result = StatePair

    @staticmethod
    def _declare(family: Family, scheme: str, *, kappa: Expr, epsilon: Expr, **given: Expr) -> Outputs:
        h, speed = family.step_size(given["t"]), 1 / epsilon
        return {
            "x": ou(family, scheme, given["x0"], kappa * given["theta"], kappa, epsilon, h),
            "y": ou(family, scheme, given["y0"], speed * given["alpha"], speed, speed.sqrt(), h),
        }
