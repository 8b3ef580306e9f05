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
from torch_tensor0.modelling._rates import Rate
from torch_tensor0.modelling._source import Options, Source
from torch_tensor0.modelling.dynamics._blocks import price_drift, reciprocal, require_one_drift
from torch_tensor0.modelling.dynamics._drivers import brownian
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
    r"""The **log** price in the jump diffusion of Merton (1976), exactly.

    .. math:: X_t = x_0 + (\alpha - \sigma^2 / 2 - \lambda \theta)\,t + \sigma W_t + \sum_{k \le N_t} Y_k

    ``theta=None`` means :math:`E\,e^Y - 1`, so that the mean price grows at ``alpha``. A law that torch draws
    needs ``theta`` spelt out.

    Returns:
        ``sample_par(m)`` gives the log price X as a tensor of shape ``(m, n)``.

    Example:
        >>> from torch.distributions import Normal
        >>> from torch_tensor0.processes import Merton
        >>> x = Merton(0.05, 0.2, 3.0, None, Normal(-0.1, 0.1), n=13, seed=0).sample_par(100_000)
        >>> round(x[:, -1].exp().mean().item(), 2)  # The mean price is exp(0.05).
        1.05
    """

    alpha: Rate = parameter(
        "The drift of the price, before jumps and their compensation.", finite, is_rate=True
    )
    sigma: Value = parameter("The volatility of the diffusion.", nonnegative)
    lambda_: Value = parameter("The rate of jumps, per unit of time.", nonnegative)
    theta: Value | None = parameter("The relative jump to compensate for.", finite, is_optional=True)
    distribution: Law = law_argument("The law of a jump Y of the log price.")
    n: int = grid_points()
    x0: Value | None = parameter("The log price at time 0.", finite, default=0.0)
    t: Value | None = horizon()

    @staticmethod
    def _domain(options: Options) -> tuple[Condition, ...]:
        return law_conditions(options["sizes"], "with_growth") if options["compensated"] else ()

    @staticmethod
    def _sources(options: Options) -> list[Source]:
        return [Jumps(options)]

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
    def _declare(
        family: Family, waits: LawSpec, sizes: LawSpec, compensated: bool, *, sigma: Expr, **given: Expr
    ) -> Outputs:
        theta = law_of(sizes, given).growth() if compensated else given["theta"]
        drift = given["alpha"] - sigma * sigma / 2 - given["lambda_"] * theta
        return _levy_diffusion(family, waits, sizes, drift, sigma, given)


class Kou(Merton):
    r"""The **log** price in the double exponential jump diffusion of Kou (2002), exactly.

    .. math:: X_t = x_0 + (\alpha - \sigma^2 / 2 - \lambda \theta)\,t + \sigma W_t + \sum_{k \le N_t} Y_k

    ``distribution`` must be a :class:`DoubleExponential`. ``theta=None`` makes the mean price grow at
    ``alpha``: it means :math:`p\,\eta_1 / (\eta_1 - 1) + (1 - p)\,\eta_2 / (\eta_2 + 1) - 1`.

    Returns:
        ``sample_par(m)`` gives the log price X as a tensor of shape ``(m, n)``.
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
    change = drift * h + sigma * h.sqrt() * brownian(family) + jump_sum(family, waits, sizes, h, given)
    return {"x": given["x0"] + family.running_sum(change)}


class LevyDiffusion(Process):
    r"""Brownian motion with drift plus compound Poisson jumps (Cont and Tankov 2004), exactly.

    .. math:: X_t = x_0 + \gamma t + \sigma W_t + \sum_{k \le N_t} Y_k
    """

    gamma_: Rate = parameter("The drift between jumps. Nothing compensates the jumps.", finite, is_rate=True)
    sigma: Value = parameter("The volatility of the diffusion.", nonnegative)
    distribution: Law = law_argument("The law of a jump Y.")
    lambda_: Value = parameter("The rate of jumps, per unit of time.", nonnegative)
    n: int = grid_points()
    x0: Value | None = parameter("The value of X at time 0.", finite, default=0.0)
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
    z = brownian(family, sigma * h.sqrt() * reciprocal(deviation))
    return family.running_sum((drift - sigma * sigma / 2) * h + jump.loc * count + deviation * z)


class MjdLog(Process):
    r"""The price, not the log price, in the jump diffusion of Merton (1976), exactly.

    .. math:: dS / S = (g - \lambda\,E[e^Y - 1])\,dt + \sigma\,dW + (e^Y - 1)\,dN, \qquad Y \sim N(\nu,
        \omega^2)

    Give the drift g in just one way: as ``mu``, as ``b``, or as ``r`` and ``r_f``.
    """

    mu: Rate | None = parameter("The drift g of the price.", finite, default=None, is_rate=True)
    b: Rate | None = parameter("The cost of carry, which is then g.", finite, default=None, is_rate=True)
    r: Rate | None = parameter(
        "The interest rate; g is then ``r - r_f``.", finite, default=None, is_rate=True
    )
    r_f: Rate | None = parameter(
        "The foreign rate, or the dividend yield.", finite, default=None, is_rate=True
    )
    _: KW_ONLY
    sigma: Value = parameter("The volatility of the diffusion.", nonnegative)
    lambda_: Value = parameter("The rate of jumps, per unit of time.", nonnegative)
    nu: Value = parameter("The mean of a jump Y of the log price.", finite)
    omega: Value = parameter("The standard deviation of a jump Y of the log price.", nonnegative)
    n: int = grid_points()
    s0: Value | None = parameter("The price at time 0.", positive, default=1.0)
    t: Value | None = horizon()

    _prepare = staticmethod(require_one_drift)

    @staticmethod
    def _declare(
        family: Family, *, sigma: Expr, lambda_: Expr, nu: Expr, omega: Expr, **given: Expr
    ) -> Outputs:
        h, jump = family.step_size(given["t"]), NormalLaw(nu, omega)
        drift = price_drift(given) - lambda_ * jump.growth()
        count = family.poisson(lambda_ * h)
        return {"s": given["s0"] * _with_normal_jumps(family, drift, sigma, count, jump, h).exp()}


class HawkesJD(Process):
    r"""A **log** price whose jumps excite more (Ait-Sahalia, Cacho-Diaz and Laeven 2015), exactly.

    .. math:: dX = (\mu - \sigma^2 / 2)\,dt + \sigma\,dW + Y\,dN, \qquad Y \sim N(\mu_j, \sigma_j^2)

    N counts the events of ``Hawkes(mu_lambda, alpha, beta)``. Nothing compensates the jumps.

    Returns:
        ``sample_par(m)`` gives the log price X as a tensor of shape ``(m, n)``.
    """

    mu: Rate = parameter("The drift of the price between jumps.", finite, is_rate=True)
    sigma: Value = parameter("The volatility of the diffusion.", nonnegative)
    mu_lambda: Value = parameter("The baseline of the rate of jumps, where that rate starts.", nonnegative)
    alpha: Value = parameter("What each jump adds to the rate of jumps. It is below beta.", nonnegative)
    beta: Value = parameter("The speed at which the rate of jumps decays to its baseline.", positive)
    mu_j: Value = parameter("The mean of a jump Y of the log price.", finite)
    sigma_j: Value = parameter("The standard deviation of a jump Y of the log price.", nonnegative)
    n: int = grid_points()
    x0: Value | None = parameter("The log price at time 0.", finite, default=0.0)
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
        next_event = partial(hawkes_step, family, given["mu_lambda"], given["alpha"], given["beta"])
        count = count_events(family, h, next_event, 0.0)
        return {"x": given["x0"] + _with_normal_jumps(family, mu, sigma, count, NormalLaw(mu_j, sigma_j), h)}


class _JumpingFou(Process):
    @staticmethod
    def _sources(options: Options) -> list[Source]:
        return [FractionalNoise("noise"), Jumps(options)]

    @staticmethod
    def _declare(family: Family, waits: LawSpec, sizes: LawSpec, *, theta: Expr, **given: Expr) -> Outputs:
        h, x = family.step_size(given["t"]), family.state(given["x0"])
        jumps = jump_sum(family, waits, sizes, h, given)
        family.advance(x, x + (theta * h * (given["mu"] - x) + given["sigma"] * given["noise"] + jumps))
        return {"x": x}


class JumpFou(_JumpingFou):
    r"""A fractional Ornstein-Uhlenbeck process with uncompensated compound Poisson jumps, by Euler steps.

    .. math:: dX = \theta (\mu - X)\,dt + \sigma\,dB + dJ
    """

    hurst: Value = parameter("The Hurst exponent H of the fractional Brownian motion B.", fraction)
    theta: Value = parameter("The speed at which X reverts to mu.", finite)
    mu: Value = parameter("The level to which X reverts.", finite)
    sigma: Value = parameter("The volatility, which multiplies dB.", nonnegative)
    distribution: Law = law_argument("The law of a jump of J.")
    lambda_: Value = parameter("The rate of jumps, per unit of time.", nonnegative)
    n: int = grid_points()
    x0: Value | None = parameter("The value of X at time 0.", finite, default=0.0)
    t: Value | None = horizon()


class JumpFOUCustom(_JumpingFou):
    r"""A fractional Ornstein-Uhlenbeck process with uncompensated jumps at renewal times, by Euler steps.

    .. math:: dX = \theta (\mu - X)\,dt + \sigma\,dB + dJ
    """

    hurst: Value = parameter("The Hurst exponent H of the fractional Brownian motion B.", fraction)
    theta: Value = parameter("The speed at which X reverts to mu.", finite)
    mu: Value = parameter("The level to which X reverts.", finite)
    sigma: Value = parameter("The volatility, which multiplies dB.", nonnegative)
    jump_times: Law = law_argument("The law of the **waits** between jumps.", "waits")
    jump_sizes: Law = law_argument("The law of a jump of J.")
    n: int = grid_points()
    x0: Value | None = parameter("The value of X at time 0.", finite, default=0.0)
    t: Value | None = horizon()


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
    r"""The continuous-time random walk of Montroll and Weiss (1965), exactly.

    .. math:: X_t = x_0 + \sum_{k \le N_t} Y_k

    Waits are ``"exponential"`` (rate), ``"gamma"`` (shape, rate), ``"inverse_gaussian"`` (mean, shape) or
    ``"positive_stable"`` (index, scale). Jumps are ``"normal"`` (mean, standard deviation),
    ``"symmetric_stable"`` (index, scale) or ``"rademacher"`` (size). ``"exp"``, ``"ig"`` and ``"stable"`` are
    short names.
    """

    waiting_law: str = argument("The name of the law of the waits between jumps, as listed above.")
    waiting_p1: Value = parameter("The first parameter of the law of the waits.")
    waiting_p2: Value | None = parameter("The waits' second parameter, if any. None means 1.", default=None)
    jump_law: str | None = argument("The name of the law of a jump Y, as listed above.", default="normal")
    jump_p1: Value | None = parameter("The first parameter of the law of the jumps.", default=0.0)
    jump_p2: Value | None = parameter("The jumps' second parameter, if any. None means 1.", default=None)
    n: int | None = grid_points(default=1000)
    x0: Value | None = parameter("The value of X at time 0.", finite, default=0.0)
    t: Value | None = horizon()

    @staticmethod
    def _sources(options: Options) -> list[Source]:
        return [Jumps(options)]

    @staticmethod
    def _prepare(draft: Draft) -> None:
        draft.options["waits"] = _named_law(draft, "waiting", _WAITS)
        draft.options["sizes"] = _named_law(draft, "jump", _JUMPS)

    @staticmethod
    def _declare(
        family: Family, waits: LawSpec, sizes: LawSpec, *, x0: Expr, t: Expr, **given: Expr
    ) -> Outputs:
        return {"x": x0 + family.running_sum(jump_sum(family, waits, sizes, family.step_size(t), given))}
