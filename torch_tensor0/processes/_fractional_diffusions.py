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
from torch_tensor0.modelling._arguments import argument, grid_points, horizon, parameter, schemes, switch
from torch_tensor0.modelling._draft import Draft
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.modelling._rates import Rate
from torch_tensor0.modelling._source import Options
from torch_tensor0.modelling._variant_reading import changes_with_time
from torch_tensor0.modelling.dynamics._blocks import integral_of_rate, phi, positive_root
from torch_tensor0.modelling.dynamics._root_slopes import Edge, bounded_root, first_order_only
from torch_tensor0.modelling.dynamics._square_root_steps import TRUNCATED
from torch_tensor0.modelling.sources._fractional import FractionalNoise
from torch_tensor0.processes._process import Process


class Fou(Process):
    r"""The fractional Ornstein-Uhlenbeck process (Cheridito, Kawaguchi and Maejima 2003).

    .. math:: dX = \theta (\mu - X)\,dt + \sigma\,dB

    ``scheme="exponential"`` decays exactly, and places each increment of B at the middle of its step.
    """

    hurst: Value = parameter("The Hurst exponent H of the fractional Brownian motion B.", fraction)
    theta: Value = parameter("The speed at which X reverts to mu.", finite)
    mu: Value = parameter("The level to which X reverts.", finite)
    sigma: Value = parameter("The volatility, which multiplies dB.", nonnegative)
    n: int = grid_points()
    x0: Value | None = parameter("The value of X at time 0.", finite, default=0.0)
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("exponential", "euler")

    _sources = (FractionalNoise("noise"),)

    @staticmethod
    def _declare(
        family: Family, scheme: str, *, theta: Expr, mu: Expr, sigma: Expr, **given: Expr
    ) -> Outputs:
        decay, x = theta * family.step_size(given["t"]), family.state(given["x0"])
        pull = decay if scheme == "euler" else -(-decay).expm1()
        loading = sigma if scheme == "euler" else sigma * (-decay / 2).exp()
        family.advance(x, x + (pull * (mu - x) + loading * given["noise"]))
        return {"x": x}


class FVasicek(Fou):
    r"""The fractional Vasicek model of a short rate X. Its paths and schemes are those of :class:`Fou`.

    .. math:: dX = \theta (\mu - X)\,dt + \sigma\,dB
    """


class Cfou(Process):
    r"""The complex fractional Ornstein-Uhlenbeck process. Its step decays and turns exactly.

    .. math:: dX = -(\lambda - i\omega) X\,dt + \sqrt{a/2}\,(dB_1 + i\,dB_2)

    Returns:
        ``sample_par(m)`` gives a complex tensor of shape ``(m, n)``. ``dtype`` is that of each part.
    """

    hurst: Value = parameter("The Hurst exponent H of the independent motions B_1 and B_2.", fraction)
    lambda_: Value = parameter("The speed at which X decays to 0.", positive)
    omega: Value = parameter("The angular speed at which X turns, in radians per unit of time.", finite)
    a: Value = parameter("The variance of the complex noise at time 1, over both parts.", positive)
    n: int = grid_points()
    x1_0: Value | None = parameter("The real part of X at time 0.", finite, default=0.0)
    x2_0: Value | None = parameter("The imaginary part of X at time 0.", finite, default=0.0)
    t: Value | None = horizon()

    _sources = (FractionalNoise("real", "imaginary"),)

    @staticmethod
    def _result(outputs: list[torch.Tensor], options: Options) -> torch.Tensor:
        return torch.complex(*outputs)

    @staticmethod
    def _declare(
        family: Family, *, lambda_: Expr, omega: Expr, a: Expr, real: Expr, imaginary: Expr, **given: Expr
    ) -> Outputs:
        h = family.step_size(given["t"])
        x1, x2 = family.state(given["x1_0"]), family.state(given["x2_0"])
        decay, turn = (-lambda_ * h).exp(), omega * h
        along, across = decay * turn.cos() - 1, decay * turn.sin()
        loading = (a / 2).sqrt() * (-lambda_ * h / 2).exp()
        cosine, sine = loading * (turn / 2).cos(), loading * (turn / 2).sin()
        family.advance(x1, x1 + (along * x1 - across * x2 + cosine * real - sine * imaginary))
        family.advance(x2, x2 + (along * x2 + across * x1 + cosine * imaginary + sine * real))
        return {"x1": x1, "x2": x2}


class Fgbm(Process):
    r"""Geometric fractional Brownian motion, exactly.

    .. math:: X_t = x_0 \exp(\mu t + \sigma B_t)

    The Wick-Ito solution has the further factor :math:`\exp(-\sigma^2 t^{2H}/2)`, and so the mean
    :math:`x_0 e^{\mu t}`.
    """

    hurst: Value = parameter("The Hurst exponent H of the fractional Brownian motion B.", fraction)
    mu: Rate = parameter(
        "The drift of ln X, or with ``wick`` the growth rate of the mean of X.", finite, is_rate=True
    )
    sigma: Value = parameter("The volatility of ln X, which multiplies B.", nonnegative)
    n: int = grid_points()
    x0: Value | None = parameter("The value of X at time 0.", positive, default=1.0)
    t: Value | None = horizon()
    wick: bool | None = switch("Give the Wick-Ito solution instead of the pathwise one.", default=False)

    _sources = (FractionalNoise("noise"),)

    @staticmethod
    def _prepare(draft: Draft) -> None:
        draft.options["mu_varies"] = changes_with_time(draft.given["mu"])

    @staticmethod
    def _declare(
        family: Family,
        wick: bool,
        mu_varies: bool,
        *,
        hurst: Expr,
        sigma: Expr,
        x0: Expr,
        t: Expr,
        **given: Expr,
    ) -> Outputs:
        exponent = integral_of_rate(family, given["mu"], t, mu_varies) + sigma * family.running_sum(
            given["noise"]
        )
        if wick:
            exponent = exponent - sigma * sigma / 2 * time_to_the(family, 2 * hurst, t)
        return {"x": x0 * exponent.exp()}


class Fcir(Process):
    r"""The fractional square-root, or Cox-Ingersoll-Ross, process.

    .. math:: dX = \theta (\mu - X)\,dt + \sigma \sqrt{X}\,dB

    ``scheme="implicit"`` is implicit Euler on :math:`\sqrt{X}`, whose noise is additive. ``"euler"`` is full
    truncation, and needs :math:`H \ge 1/2`; at 1/2 it solves Ito's equation, where the default solves
    Stratonovich's.
    """

    hurst: Value = parameter("The Hurst exponent H of the fractional Brownian motion B.", fraction)
    theta: Value = parameter("The speed at which X reverts to mu.", nonnegative)
    mu: Value = parameter("The level to which X reverts.", nonnegative)
    sigma: Value = parameter("The volatility, which multiplies sqrt(X) dB.", nonnegative)
    n: int = grid_points()
    x0: Value | None = parameter("The value of X at time 0.", nonnegative, default=0.0)
    t: Value | None = horizon()
    use_sym: bool | None = switch('Reflect ``"euler"`` steps at 0. No other scheme changes.', default=False)
    _: KW_ONLY
    scheme: str | None = argument('How a step is taken: ``"implicit"`` or ``"euler"``.', default="implicit")

    _sources = (FractionalNoise("noise"),)

    @staticmethod
    def _domain(options: Options) -> tuple[Condition, ...]:
        requirement = "must be at least 1/2 for Euler steps, which collapse below it (use scheme='implicit')"
        converges = Condition(("hurst",), requirement, lambda hurst: hurst >= 0.5)
        return () if options["scheme"] == "implicit" else (converges,)

    @staticmethod
    def _prepare(draft: Draft) -> None:
        # The implicit scheme stays above 0, so it has nothing to reflect.
        draft.given["use_sym"] = draft.options["use_sym"] and draft.given["scheme"] == "euler"
        draft.choose_scheme("implicit", "euler")

    @staticmethod
    def _declare(
        family: Family, scheme: str, *, theta: Expr, mu: Expr, sigma: Expr, noise: Expr, **given: Expr
    ) -> Outputs:
        h, x = family.step_size(given["t"]), family.state(given["x0"])
        if scheme != "implicit":
            level = x.max(0)
            layer = Edge(theta * mu, theta, sigma * sigma * h ** (2 * given["hurst"] - 1)).euler_layer(h)
            root = first_order_only(bounded_root(level, layer), level, level < layer)
            moved = x + (theta * h * (mu - level) + sigma * root * noise)
            family.advance(x, moved if scheme == TRUNCATED else abs(moved))
            return {"x": level}
        root = family.state(given["x0"].sqrt())
        updated = positive_root(1 + theta * h / 2, root + sigma / 2 * noise, theta * mu * h / 2)
        family.advance(root, updated, change=sigma / 2 * noise + theta * h / 2 * (mu / updated - updated))
        family.advance(x, updated * updated)
        return {"x": x}


class FJacobi(Process):
    r"""The fractional Jacobi process, which never leaves ``[0, 1]``.

    .. math:: dX = (\alpha - \beta X)\,dt + \sigma \sqrt{X (1 - X)}\,dB, \qquad 0 < \alpha < \beta

    A step is half of the drift's flow, the noise's exact flow, and the other half.
    """

    hurst: Value = parameter("The Hurst exponent H of the fractional Brownian motion B.", fraction)
    alpha: Value = parameter("The drift of X at 0: its speed times its level.", positive)
    beta: Value = parameter("The speed at which X reverts to the level ``alpha / beta``.", positive)
    sigma: Value = parameter("The volatility, which multiplies sqrt(X (1 - X)) dB.", nonnegative)
    n: int = grid_points()
    x0: Value | None = parameter("The value of X at time 0.", probability, default=0.0)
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
