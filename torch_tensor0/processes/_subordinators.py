"""Processes that never decrease."""

import torch
from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr, lift
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._domain import finite, fraction, positive, turn_limit
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.engine.tracing._functions import log_gamma
from torch_tensor0.engine.tracing._laws import log_positive_stable
from torch_tensor0.modelling._arguments import grid_points, horizon, parameter, whole_number
from torch_tensor0.modelling._draft import Draft
from torch_tensor0.modelling._parameters import Value, default
from torch_tensor0.modelling._source import Table
from torch_tensor0.modelling.dynamics._blocks import levy_paths
from torch_tensor0.modelling.sources._grids import FineUniformsGrid
from torch_tensor0.modelling.sources._kernel_laws import InverseGaussianLaw
from torch_tensor0.modelling.sources._tempering import small_jump_moment, thinned
from torch_tensor0.ops._library import native
from torch_tensor0.processes._process import Process

# A jump of the inverted clock is cut to e to this power times the horizon, which keeps it within float32.
_LARGEST_LOG_JUMP = 40.0


class PoissonSubordinator(Process):
    r"""The counts of a Poisson process on the grid, exactly. :class:`Poisson` gives its arrival times.

    .. math:: X_t = x_0 + N_t, \qquad N_t \sim \mathrm{Poisson}(\lambda t)
    """

    lambda_: Value = parameter("The rate of jumps, per unit of time.", positive)
    n: int = grid_points()
    x0: Value | None = parameter("The value of X at time 0.", finite, default=0.0)
    t: Value | None = horizon()

    @staticmethod
    @levy_paths
    def _declare(family: Family, h: Expr, *, lambda_: Expr) -> Expr:
        return family.poisson(lambda_ * h)


class GammaSubordinator(Process):
    r"""The gamma process, exactly.

    .. math:: X_t = x_0 + \mathrm{Gamma}(\nu t) / \mathrm{rate}
    """

    nu: Value = parameter("The shape per unit of time. In :class:`Vg`, nu divides time instead.", positive)
    rate: Value = parameter("The rate, or inverse scale, of the gamma law.", positive)
    n: int = grid_points()
    x0: Value | None = parameter("The value of X at time 0.", finite, default=0.0)
    t: Value | None = horizon()

    _sources = (FineUniformsGrid(),)

    @staticmethod
    @levy_paths
    def _declare(family: Family, h: Expr, *, nu: Expr, rate: Expr) -> Expr:
        return family.gamma(nu * h) * (1 / rate)


class IGSubordinator(Process):
    r"""The inverse Gaussian subordinator, exactly: the time that a Brownian motion needs to reach a barrier.

    .. math:: X_t - x_0 \sim \mathrm{IG}(\text{mean } \delta t / \gamma,\ \text{shape } \delta^2 t^2)
    """

    delta: Value = parameter("The height of the barrier per unit of t.", positive)
    gamma_: Value = parameter("The drift of the Brownian motion towards the barrier.", positive)
    n: int = grid_points()
    x0: Value | None = parameter("The value of X at time 0.", finite, default=0.0)
    t: Value | None = horizon()

    @staticmethod
    @levy_paths
    def _declare(family: Family, h: Expr, *, delta: Expr, gamma_: Expr) -> Expr:
        return InverseGaussianLaw(delta * h / gamma_, (delta * h) ** 2).draw(family)


class AlphaStableSubordinator(Process):
    r"""The stable subordinator, exactly (Kanter 1975). Its mean is infinite.

    .. math:: E \exp(-s (X_t - x_0)) = \exp(-t c s^\alpha), \qquad 0 < \alpha < 1
    """

    alpha: Value = parameter("The index of stability.", fraction)
    c: Value = parameter("The factor of the Laplace exponent, per unit of time.", positive)
    n: int = grid_points()
    x0: Value | None = parameter("The value of X at time 0.", finite, default=0.0)
    t: Value | None = horizon()

    _sources = (FineUniformsGrid(),)

    @staticmethod
    @levy_paths
    def _declare(family: Family, h: Expr, *, alpha: Expr, c: Expr) -> Expr:
        return ((c * h).ln() / alpha + log_positive_stable(family, alpha)).exp()


def _small_jumps(*, alpha: Tensor, mu: Tensor, epsilon: Tensor) -> Tables:
    """The gamma shape and scale of the small jumps at c = 1 in unit time. Moments would underflow sooner."""
    mean, variance = (small_jump_moment(order, alpha, mu, epsilon) for order in (1, 2))
    return {"small": torch.stack([mean / variance * mean, variance / mean], -1)}


class TemperedStableSubordinator(Process):
    r"""The tempered stable subordinator (Cont and Tankov 2004), without drift.

    .. math:: \nu(dx) = c\,e^{-\mu x} x^{-1-\alpha}\,dx, \qquad 0 < \alpha < 1

    Its mean and variance are exact for any ``epsilon``. Jumps above ``epsilon`` are drawn by thinning. A
    gamma variate with their mean and variance stands for the rest.
    """

    alpha: Value = parameter("The index of stability.", fraction)
    c: Value = parameter("The factor of the Levy density, which scales the rate of jumps.", positive)
    mu: Value = parameter("The rate at which large jumps are tempered; not a drift.", positive)
    epsilon: Value = parameter("The size above which jumps are drawn one by one.", positive)
    n: int = grid_points()
    x0: Value | None = parameter("The value of X at time 0.", finite, default=0.0)
    t: Value | None = horizon()

    _sources = (Table(_small_jumps, ("alpha", "mu", "epsilon"), Port("param", "small", 2), takes_n=False),)

    @staticmethod
    def _prepare(draft: Draft) -> None:
        names = ("epsilon", "alpha", "c", "t")
        draft.limits.append(turn_limit(names, lambda cut, alpha, c, t: t * c / cut**alpha / alpha, draft.n))

    @staticmethod
    @levy_paths
    def _declare(
        family: Family, h: Expr, *, alpha: Expr, c: Expr, mu: Expr, epsilon: Expr, small: list[Expr]
    ) -> Expr:
        count = family.poisson(h * c * epsilon**-alpha / alpha)
        (large,) = family.sums(
            count, lambda: [thinned(family, mu, epsilon.ln() + family.exponential() * (1 / alpha))]
        )
        shape, scale = small
        return large + scale * family.gamma(h * c * shape)


class InverseAlphaStableSubordinator(Process):
    r"""The inverse stable subordinator (Meerschaert and Scheffler 2004): continuous, with flat stretches.

    .. math:: L_t = \inf \{u : D_u > t\}

    D is ``AlphaStableSubordinator(alpha, c)``. D takes exact steps of ``u_max / (u_steps - 1)`` for as long
    as is needed, past ``u_max`` too, and is linear between them, so the error of L is below one such step.
    ``u_max=None`` means four times the mean of L at the horizon.
    """

    alpha: Value = parameter("The index of stability of D.", fraction)
    c: Value = parameter("The factor of the Laplace exponent of D.", positive)
    n: int = grid_points()
    t: Value | None = horizon()
    u_steps: int | None = whole_number("D's points up to u_max.", 2, native.MAX_TURNS // 4, default=2048)
    u_max: Value | None = parameter("The span of u that has u_steps points.", positive, default=None)

    @staticmethod
    def _prepare(draft: Draft) -> None:
        steps, names = draft.options["u_steps"], ("u_max", "alpha", "c", "t")
        draft.limits.append(turn_limit(names, lambda u_max, alpha, c, t: steps * t**alpha / c / u_max, 2))

    @staticmethod
    def _declare(
        family: Family, u_steps: int, *, alpha: Expr, c: Expr, t: Expr, u_max: Expr | None = None
    ) -> Outputs:
        du = default(u_max, 4 / c * (alpha * t.ln() - log_gamma(1 + alpha)).exp()) / (u_steps - 1)
        log_scale = (c * du).ln() / alpha - t.ln()

        def jump(_: Expr, count: Expr, ahead: Expr, gap: Expr) -> list[Expr]:
            gap = (log_scale + log_positive_stable(family, alpha)).min(_LARGEST_LOG_JUMP).exp()
            return [ahead + gap <= 0, count + 1, ahead + gap, gap]

        # In units of the horizon: how far D is ahead of the time, and the jump that took it there.
        count, ahead, gap = states = [family.state(start) for start in (0.0, 0.0, 1.0)]
        left = ahead - family.step_size(lift(1.0))
        family.advance_all(states, family.loop([left <= 0, count, left, gap], jump))
        return {"x": du * (count - (ahead / gap).min(1))}
