"""Diffusions with compound jumps."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from functools import partial

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.tracing._domain import (
    Condition,
    finite,
    fraction,
    increasing,
    nonnegative,
    positive,
    turn_limit,
)
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.modelling._arguments import argument, grid_points, horizon, parameter
from torch_tensor0.modelling._draft import Draft
from torch_tensor0.modelling._parameters import Value, choose
from torch_tensor0.modelling._source import Options, Source
from torch_tensor0.modelling.dynamics._blocks import price_drift, require_one_drift
from torch_tensor0.modelling.dynamics._self_excitation import hawkes_step
from torch_tensor0.modelling.sources._fractional import FractionalNoise
from torch_tensor0.modelling.sources._jumps import Jumps, count_events, jump_sum
from torch_tensor0.modelling.sources._kernel_laws import (
    KERNEL_LAWS,
    LawSpec,
    NormalLaw,
    law_conditions,
    law_of,
)
from torch_tensor0.modelling.sources._law_arguments import Law, by_torch, law_argument
from torch_tensor0.processes._process import Process


class Merton(Process):
    r"""The **log** price of Merton (1976), exactly.

    .. math:: X_t = x_0 + (\alpha - \sigma^2 / 2 - \lambda \theta)\,t + \sigma W_t + \sum_{k \le N_t} Y_k

    Jumps Y from ``distribution`` come at the rate ``lambda_``. ``theta=None`` means :math:`E\,e^Y - 1`, so
    that the mean price grows at ``alpha``. A law that torch draws needs it spelt out.
    """

    alpha: Value = parameter("TODO", finite)
    sigma: Value = parameter("TODO", nonnegative)
    lambda_: Value = parameter("TODO", nonnegative)
    theta: Value | None = parameter("TODO", finite, is_optional=True)
    distribution: Law = law_argument("TODO")
    n: int = grid_points()
    x0: Value | None = parameter("TODO", finite, default=0.0)
    t: Value | None = horizon()

    @staticmethod
    def _prepare(draft: Draft) -> None:
        sizes = draft.options["sizes"]
        draft.options["compensated"] = "theta" not in draft.parameters
        if draft.options["compensated"] and (by_torch(sizes) or KERNEL_LAWS[sizes[0]].with_growth is None):
            raise ValueError(
                f"{draft.owner}: theta=None means E exp(Y) - 1, which is not known for "
                f"{draft.given['distribution']!r}. Pass theta."
            )

    @staticmethod
    def _domain(options: Options) -> tuple[Condition, ...]:
        return law_conditions(options["sizes"], "with_growth") if options["compensated"] else ()

    @staticmethod
    def _sources(options: Options) -> list[Source]:
        return [Jumps(options)]

    @staticmethod
    def _declare(
        family: Family, waits: LawSpec, sizes: LawSpec, compensated: bool, *, sigma: Expr, **given: Expr
    ) -> Outputs:
        theta = law_of(sizes, given).growth() if compensated else given["theta"]
        return _levy_diffusion(
            family, waits, sizes, given["alpha"] - sigma * sigma / 2 - given["lambda_"] * theta, sigma, given
        )


class Kou(Merton):
    r"""The **log** price of Kou (2002): :class:`Merton` with :class:`DoubleExponential` jumps.

    .. math:: \theta = \frac{p\,\eta_1}{\eta_1 - 1} + \frac{(1 - p)\,\eta_2}{\eta_2 + 1} - 1 \quad
        \text{unless it is given}
    """

    @staticmethod
    def _prepare(draft: Draft) -> None:
        if draft.options["sizes"][0] != "double_exponential":
            raise TypeError(
                f"{draft.owner}: distribution must be a DoubleExponential, got "
                f"{draft.given['distribution']!r}. Merton takes any law."
            )
        Merton._prepare(draft)


def _levy_diffusion(
    family: Family, waits: LawSpec, sizes: LawSpec, drift: Expr, sigma: Expr, given: Mapping[str, Expr]
) -> Outputs:
    h = family.step_size(given["t"])
    change = drift * h + sigma * h.sqrt() * family.normal() + jump_sum(family, waits, sizes, h, given)
    return {"x": given["x0"] + family.running_sum(change)}


class LevyDiffusion(Process):
    r"""Brownian motion with drift plus compound Poisson jumps (Cont and Tankov 2004), exactly.

    .. math:: X_t = x_0 + \gamma t + \sigma W_t + \sum_{k \le N_t} Y_k

    The sizes come from ``distribution``, and nothing compensates them.
    """

    gamma_: Value = parameter("TODO", finite)
    sigma: Value = parameter("TODO", nonnegative)
    distribution: Law = law_argument("TODO")
    lambda_: Value = parameter("TODO", nonnegative)
    n: int = grid_points()
    x0: Value | None = parameter("TODO", finite, default=0.0)
    t: Value | None = horizon()

    @staticmethod
    def _sources(options: Options) -> list[Source]:
        return [Jumps(options)]

    @staticmethod
    def _declare(
        family: Family, waits: LawSpec, sizes: LawSpec, *, gamma_: Expr, sigma: Expr, **given: Expr
    ) -> Outputs:
        return _levy_diffusion(family, waits, sizes, gamma_, sigma, given)


def _with_normal_jumps(
    family: Family, drift: Expr, sigma: Expr, count: Expr, jump: NormalLaw, h: Expr
) -> Expr:
    """The running sum of exact steps. Given the count, one normal serves the diffusion and the jumps."""
    deviation = (sigma * sigma * h + jump.scale * jump.scale * count).sqrt()
    return family.running_sum(
        (drift - sigma * sigma / 2) * h + jump.loc * count + deviation * family.normal()
    )


class MjdLog(Process):
    r"""The price, not the log price, of Merton (1976), exactly. Its drift g is as in :class:`GbmLog`.

    .. math:: dS / S = (g - \lambda\,E[e^Y - 1])\,dt + \sigma\,dW + (e^Y - 1)\,dN, \qquad Y \sim N(\nu,
        \omega^2)
    """

    mu: Value | None = parameter("TODO", finite, default=None)
    b: Value | None = parameter("TODO", finite, default=None)
    r: Value | None = parameter("TODO", finite, default=None)
    r_f: Value | None = parameter("TODO", finite, default=None)
    _: KW_ONLY
    sigma: Value = parameter("TODO", nonnegative)
    lambda_: Value = parameter("TODO", nonnegative)
    nu: Value = parameter("TODO", finite)
    omega: Value = parameter("TODO", nonnegative)
    n: int = grid_points()
    s0: Value | None = parameter("TODO", positive, default=1.0)
    t: Value | None = horizon()

    _prepare = staticmethod(require_one_drift)

    @staticmethod
    def _declare(
        family: Family, *, sigma: Expr, lambda_: Expr, nu: Expr, omega: Expr, **given: Expr
    ) -> Outputs:
        h, jump = family.step_size(given["t"]), NormalLaw(nu, omega)
        drift = price_drift(given) - lambda_ * jump.growth()
        return {
            "s": given["s0"]
            * _with_normal_jumps(family, drift, sigma, family.poisson(lambda_ * h), jump, h).exp()
        }


class HawkesJD(Process):
    r"""A **log** price whose jumps excite more (Ait-Sahalia, Cacho-Diaz and Laeven 2015), exactly.

    .. math:: dX = (\mu - \sigma^2 / 2)\,dt + \sigma\,dW + Y\,dN, \qquad Y \sim N(\mu_j, \sigma_j^2)

    N is :class:`Hawkes` with the baseline ``mu_lambda``, and ``alpha`` and ``beta``. Nothing compensates it.
    """

    mu: Value = parameter("TODO", finite)
    sigma: Value = parameter("TODO", nonnegative)
    mu_lambda: Value = parameter("TODO", nonnegative)
    alpha: Value = parameter("TODO", nonnegative)
    beta: Value = parameter("TODO", positive)
    mu_j: Value = parameter("TODO", finite)
    sigma_j: Value = parameter("TODO", nonnegative)
    n: int = grid_points()
    x0: Value | None = parameter("TODO", finite, default=0.0)
    t: Value | None = horizon()

    _domain = increasing("alpha", "beta")

    @staticmethod
    def _prepare(draft: Draft) -> None:
        draft.limits.append(turn_limit(("mu_lambda", "t"), lambda rate, t: rate * t, draft.n))

    @staticmethod
    def _declare(
        family: Family, *, mu: Expr, sigma: Expr, mu_j: Expr, sigma_j: Expr, **given: Expr
    ) -> Outputs:
        h = family.step_size(given["t"])
        count = count_events(
            family, h, partial(hawkes_step, family, given["mu_lambda"], given["alpha"], given["beta"]), 0.0
        )
        return {"x": given["x0"] + _with_normal_jumps(family, mu, sigma, count, NormalLaw(mu_j, sigma_j), h)}


def _jumping_fou(
    family: Family, waits: LawSpec, sizes: LawSpec, *, theta: Expr, mu: Expr, **given: Expr
) -> Outputs:
    h, x = family.step_size(given["t"]), family.state(given["x0"])
    jumps = jump_sum(family, waits, sizes, h, given)
    family.advance(x, x + (theta * h * (mu - x) + given["sigma"] * given["noise"] + jumps))
    return {"x": x}


class JumpFou(Process):
    r""":class:`Fou` plus compound Poisson jumps J from ``distribution``, uncompensated, by Euler steps.

    .. math:: dX = \theta (\mu - X)\,dt + \sigma\,dB + dJ
    """

    hurst: Value = parameter("TODO", fraction)
    theta: Value = parameter("TODO", finite)
    mu: Value = parameter("TODO", finite)
    sigma: Value = parameter("TODO", nonnegative)
    distribution: Law = law_argument("TODO")
    lambda_: Value = parameter("TODO", nonnegative)
    n: int = grid_points()
    x0: Value | None = parameter("TODO", finite, default=0.0)
    t: Value | None = horizon()

    _declare = staticmethod(_jumping_fou)

    @staticmethod
    def _sources(options: Options) -> list[Source]:
        return [FractionalNoise("noise"), Jumps(options)]


class JumpFOUCustom(Process):
    r""":class:`JumpFou` with renewal arrivals. ``jump_times`` is the law of the **waits** between jumps.

    .. math:: dX = \theta (\mu - X)\,dt + \sigma\,dB + dJ
    """

    hurst: Value = parameter("TODO", fraction)
    theta: Value = parameter("TODO", finite)
    mu: Value = parameter("TODO", finite)
    sigma: Value = parameter("TODO", nonnegative)
    jump_times: Law = law_argument("TODO", "waits")
    jump_sizes: Law = law_argument("TODO")
    n: int = grid_points()
    x0: Value | None = parameter("TODO", finite, default=0.0)
    t: Value | None = horizon()

    _declare = staticmethod(_jumping_fou)

    @staticmethod
    def _sources(options: Options) -> list[Source]:
        return [FractionalNoise("noise"), Jumps(options)]


_WAITS = {
    "exponential": "exponential",
    "exp": "exponential",
    "gamma": "gamma",
    "inverse_gaussian": "inverse_gaussian",
    "ig": "inverse_gaussian",
    "positive_stable": "positive_stable",
    "stable": "positive_stable",
}
_JUMPS = {
    "normal": "normal",
    "symmetric_stable": "symmetric_stable",
    "stable": "symmetric_stable",
    "rademacher": "rademacher",
}


def _named_law(draft: Draft, prefix: str, kinds: dict[str, str]) -> LawSpec:
    """The spec of the law that the arguments with this ``prefix`` name."""
    kind = kinds[choose(draft.owner, f"{prefix}_law", draft.given[f"{prefix}_law"], tuple(kinds))]
    first, second = f"{prefix}_p1", f"{prefix}_p2"
    if len(KERNEL_LAWS[kind].__match_args__) == 2:
        draft.parameters.setdefault(second, 1.0)
        return kind, first, second
    if second in draft.parameters:
        raise ValueError(
            f"{draft.owner}: the {kind} law has one parameter, but {second}={draft.given[second]!r}. Leave "
            "it out."
        )
    return kind, first


class Ctrw(Process):
    r"""The continuous-time random walk of Montroll and Weiss (1965), exactly, on ``n`` points.

    .. math:: X_t = x_0 + \sum_{k \le N_t} Y_k

    Waits are ``"exponential"`` (rate), ``"gamma"`` (shape, rate), ``"inverse_gaussian"`` (mean, shape) or
    ``"positive_stable"`` (index, scale). Jumps are ``"normal"`` (mean, deviation), ``"symmetric_stable"``
    (index, scale) or ``"rademacher"`` (size). ``"exp"``, ``"ig"`` and ``"stable"`` are short names, and a
    second parameter defaults to 1.
    """

    waiting_law: str = argument("TODO")
    waiting_p1: Value = parameter("TODO")
    waiting_p2: Value | None = parameter("TODO", default=None)
    jump_law: str | None = argument("TODO", default="normal")
    jump_p1: Value | None = parameter("TODO", default=0.0)
    jump_p2: Value | None = parameter("TODO", default=None)
    n: int | None = grid_points(default=1000)
    x0: Value | None = parameter("TODO", finite, default=0.0)
    t: Value | None = horizon()

    @staticmethod
    def _prepare(draft: Draft) -> None:
        draft.options["waits"] = _named_law(draft, "waiting", _WAITS)
        draft.options["sizes"] = _named_law(draft, "jump", _JUMPS)

    @staticmethod
    def _sources(options: Options) -> list[Source]:
        return [Jumps(options)]

    @staticmethod
    def _declare(
        family: Family, waits: LawSpec, sizes: LawSpec, *, x0: Expr, t: Expr, **given: Expr
    ) -> Outputs:
        return {"x": x0 + family.running_sum(jump_sum(family, waits, sizes, family.step_size(t), given))}
