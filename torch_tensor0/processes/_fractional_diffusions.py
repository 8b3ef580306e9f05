"""Diffusions driven by fractional Brownian motion B. Integrals against it are pathwise."""

from dataclasses import KW_ONLY

import torch

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.tracing._domain import (
    Condition,
    finite,
    fraction,
    increasing,
    nonnegative,
    positive,
    probability,
)
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.engine.tracing._functions import time_to_the
from torch_tensor0.modelling._arguments import (
    argument,
    grid_points,
    horizon,
    parameter,
    reflection,
    schemes,
    switch,
)
from torch_tensor0.modelling._draft import Draft
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.modelling._source import Options
from torch_tensor0.modelling.dynamics._blocks import phi, positive_root
from torch_tensor0.modelling.dynamics._root_slopes import Edge, bounded_root, first_order_only
from torch_tensor0.modelling.dynamics._square_root_steps import TRUNCATED
from torch_tensor0.modelling.sources._fractional import FractionalNoise
from torch_tensor0.processes._process import Process


class Fou(Process):
    r"""The fractional Ornstein-Uhlenbeck process (Cheridito, Kawaguchi and Maejima 2003) on ``n`` points.

    .. math:: dX = \theta (\mu - X)\,dt + \sigma\,dB, \qquad \sigma \ge 0,\ 0 < H < 1

    ``theta`` is the speed and ``mu`` the level. ``scheme="exponential"`` decays exactly, and places each
    increment at the middle of its step. ``"euler"`` is the alternative.
    """

    hurst: Value = parameter("TODO", fraction)
    theta: Value = parameter("TODO", finite)
    mu: Value = parameter("TODO", finite)
    sigma: Value = parameter("TODO", nonnegative)
    n: int = grid_points()
    x0: Value | None = parameter("TODO", finite, default=0.0)
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("exponential", "euler")

    _sources = (FractionalNoise("noise"),)

    @staticmethod
    def _declare(
        family: Family,
        scheme: str,
        *,
        theta: Expr,
        mu: Expr,
        sigma: Expr,
        x0: Expr,
        t: Expr,
        noise: Expr,
        **_: Expr,
    ) -> Outputs:
        decay, x = theta * family.step_size(t), family.state(x0)
        pull, loading = (
            (decay, sigma) if scheme == "euler" else (-(-decay).expm1(), sigma * (-decay / 2).exp())
        )
        family.advance(x, x + (pull * (mu - x) + loading * noise))
        return {"x": x}


class FVasicek(Fou):
    r"""The fractional Vasicek rate, :math:`dr = \theta (\mu - r)\,dt + \sigma\,dB`. See :class:`Fou`."""


class Cfou(Process):
    r"""The complex fractional Ornstein-Uhlenbeck process on ``n`` points. Its paths are complex tensors.

    .. math:: dX = -(\lambda - i\omega) X\,dt + \sqrt{a/2}\,(dB_1 + i\,dB_2), \qquad \lambda, a > 0

    It starts at ``x1_0 + i x2_0``. The step decays and turns exactly. ``dtype`` is that of each part.
    """

    hurst: Value = parameter("TODO", fraction)
    lambda_: Value = parameter("TODO", positive)
    omega: Value = parameter("TODO", finite)
    a: Value = parameter("TODO", positive)
    n: int = grid_points()
    x1_0: Value | None = parameter("TODO", finite, default=0.0)
    x2_0: Value | None = parameter("TODO", finite, default=0.0)
    t: Value | None = horizon()

    _sources = (FractionalNoise("real", "imaginary"),)

    @staticmethod
    def _result(outputs: list[torch.Tensor], options: Options) -> torch.Tensor:
        return torch.complex(*outputs)

    @staticmethod
    def _declare(
        family: Family,
        *,
        lambda_: Expr,
        omega: Expr,
        a: Expr,
        x1_0: Expr,
        x2_0: Expr,
        t: Expr,
        real: Expr,
        imaginary: Expr,
        **_: Expr,
    ) -> Outputs:
        h, x1, x2 = family.step_size(t), family.state(x1_0), family.state(x2_0)
        decay, turn = (-lambda_ * h).exp(), omega * h
        along, across = decay * turn.cos() - 1, decay * turn.sin()
        loading = (a / 2).sqrt() * (-lambda_ * h / 2).exp()
        cosine, sine = loading * (turn / 2).cos(), loading * (turn / 2).sin()
        family.advance(x1, x1 + (along * x1 - across * x2 + cosine * real - sine * imaginary))
        family.advance(x2, x2 + (along * x2 + across * x1 + cosine * imaginary + sine * real))
        return {"x1": x1, "x2": x2}


class Fgbm(Process):
    r"""Geometric fractional Brownian motion on ``n`` points, exactly.

    .. math:: X_t = x_0 \exp(\mu t + \sigma B_t), \qquad \sigma \ge 0,\ x_0 > 0

    ``wick=True`` gives the Wick-Ito solution, which has the further factor :math:`\exp(-\sigma^2 t^{2H}/2)`
    and so the mean :math:`x_0 e^{\mu t}`.
    """

    hurst: Value = parameter("TODO", fraction)
    mu: Value = parameter("TODO", finite)
    sigma: Value = parameter("TODO", nonnegative)
    n: int = grid_points()
    x0: Value | None = parameter("TODO", positive, default=1.0)
    t: Value | None = horizon()
    wick: bool | None = switch("TODO", default=False)

    _sources = (FractionalNoise("noise"),)

    @staticmethod
    def _declare(
        family: Family, wick: bool, *, hurst: Expr, mu: Expr, sigma: Expr, x0: Expr, t: Expr, noise: Expr
    ) -> Outputs:
        exponent = mu * family.step_size(t) * family.index + sigma * family.running_sum(noise)
        if wick:
            exponent = exponent - sigma * sigma / 2 * time_to_the(family, 2 * hurst, t)
        return {"x": x0 * exponent.exp()}


class Fcir(Process):
    r"""The fractional square-root process on ``n`` points over ``[0, t]``.

    .. math:: dX = \theta (\mu - X)\,dt + \sigma \sqrt{X}\,dB, \qquad \theta,\ \mu,\ \sigma,\ X_0 \ge 0

    ``theta`` is the speed. ``scheme="implicit"`` is implicit Euler on :math:`\sqrt{X}`, whose noise is
    additive. ``"euler"`` is full truncation, and needs :math:`H \ge 1/2`; at 1/2 it solves Ito's equation,
    where the default solves Stratonovich's. ``use_sym=True`` makes that scheme reflect, and changes no other.
    """

    hurst: Value = parameter("TODO", fraction)
    theta: Value = parameter("TODO", nonnegative)
    mu: Value = parameter("TODO", nonnegative)
    sigma: Value = parameter("TODO", nonnegative)
    n: int = grid_points()
    x0: Value | None = parameter("TODO", nonnegative, default=0.0)
    t: Value | None = horizon()
    use_sym: bool | None = reflection()
    _: KW_ONLY
    scheme: str | None = argument("TODO", default="implicit")

    _sources = (FractionalNoise("noise"),)

    @staticmethod
    def _prepare(draft: Draft) -> None:
        # The implicit scheme stays above 0, so it has nothing to reflect.
        draft.given["use_sym"] = draft.options["use_sym"] and draft.given["scheme"] == "euler"
        draft.choose_scheme("implicit", "euler")

    @staticmethod
    def _domain(options: Options) -> tuple[Condition, ...]:
        requirement = "must be at least 1/2 for Euler steps, which collapse below it (use scheme='implicit')"
        converges = Condition(("hurst",), requirement, lambda hurst: hurst >= 0.5)
        return () if options["scheme"] == "implicit" else (converges,)

    @staticmethod
    def _declare(
        family: Family,
        scheme: str,
        *,
        hurst: Expr,
        theta: Expr,
        mu: Expr,
        sigma: Expr,
        x0: Expr,
        t: Expr,
        noise: Expr,
    ) -> Outputs:
        h, x = family.step_size(t), family.state(x0)
        if scheme != "implicit":
            level = x.max(0)
            layer = Edge(theta * mu, theta, sigma * sigma * h ** (2 * hurst - 1)).euler_layer(h)
            root = first_order_only(bounded_root(level, layer), level, level < layer)
            moved = x + (theta * h * (mu - level) + sigma * root * noise)
            family.advance(x, moved if scheme == TRUNCATED else abs(moved))
            return {"x": level}
        root = family.state(x0.sqrt())
        updated = positive_root(1 + theta * h / 2, root + sigma / 2 * noise, theta * mu * h / 2)
        family.advance(root, updated, change=sigma / 2 * noise + theta * h / 2 * (mu / updated - updated))
        family.advance(x, updated * updated)
        return {"x": x}


class FJacobi(Process):
    r"""The fractional Jacobi process on ``n`` points over ``[0, t]``. It never leaves ``[0, 1]``.

    .. math:: dX = (\alpha - \beta X)\,dt + \sigma \sqrt{X (1 - X)}\,dB, \qquad 0 < \alpha < \beta

    A step is half of the drift's flow, the noise's exact flow, and the other half.
    """

    hurst: Value = parameter("TODO", fraction)
    alpha: Value = parameter("TODO", positive)
    beta: Value = parameter("TODO", positive)
    sigma: Value = parameter("TODO", nonnegative)
    n: int = grid_points()
    x0: Value | None = parameter("TODO", probability, default=0.0)
    t: Value | None = horizon()

    _domain = increasing("alpha", "beta")
    _sources = (FractionalNoise("noise"),)

    @staticmethod
    def _declare(
        family: Family, *, alpha: Expr, beta: Expr, sigma: Expr, x0: Expr, t: Expr, noise: Expr, **_: Expr
    ) -> Outputs:
        def pull(x: Expr) -> Expr:
            return phi(beta, family.step_size(t) / 2) * (alpha - beta * x)

        def half_drift(x: Expr) -> Expr:
            return (x + pull(x)).clamp(0, 1)

        x, angle = family.state(x0), sigma / 2 * noise
        drifted = half_drift(x)
        sine = drifted.sqrt() * angle.cos() + (1 - drifted).sqrt() * angle.sin()
        turned = (1 - 2 * drifted) * angle.sin() ** 2 + (drifted * (1 - drifted)).sqrt() * (2 * angle).sin()
        change = pull(x) + turned + pull(sine * sine)
        family.advance(x, half_drift(sine * sine), change=change.min(1 - x))
        return {"x": x}
