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
    r"""The Ornstein-Uhlenbeck process (Uhlenbeck and Ornstein 1930) on ``n`` points over ``[0, t]``.

    .. math:: dX = \theta (\mu - X)\,dt + \sigma\,dW, \qquad \sigma \ge 0

    ``theta`` is the speed, which may be zero or negative, and ``mu`` the level. ``scheme="exact"`` draws
    the Gaussian transition; ``"euler"`` is the alternative.
    """

    theta: Value = parameter("TODO", finite)
    mu: Value = parameter("TODO", finite)
    sigma: Value = parameter("TODO", nonnegative)
    n: int = grid_points()
    x0: Value | None = parameter("TODO", finite, default=0.0)
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("exact", "euler")

    @staticmethod
    def _declare(
        family: Family, scheme: str, *, theta: Expr, mu: Expr, sigma: Expr, x0: Expr, t: Expr
    ) -> Outputs:
        return {"x": ou(family, scheme, x0, theta * mu, theta, sigma, family.step_size(t))}


class StatePair(NamedTuple):
    """Two states of one model."""

    x: Tensor
    y: Tensor


class FouqueOU2D(Process):
    r"""A slow and a fast factor, independent of each other (Fouque, Papanicolaou and Sircar 2000).

    .. math::

        dX = \kappa (\theta - X)\,dt + \epsilon\,dW_1, \qquad
        dY = (\alpha - Y)\,dt / \epsilon + dW_2 / \sqrt{\epsilon}, \qquad \epsilon > 0

    Gives ``(x, y)``. ``scheme="exact"`` suits any step. ``"euler"`` diverges once a step is longer than
    ``2 epsilon``.
    """

    kappa: Value = parameter("TODO", finite)
    theta: Value = parameter("TODO", finite)
    epsilon: Value = parameter("TODO", positive)
    alpha: Value = parameter("TODO", finite)
    n: int = grid_points()
    x0: Value | None = parameter("TODO", finite, default=0.0)
    y0: Value | None = parameter("TODO", finite, default=0.0)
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
