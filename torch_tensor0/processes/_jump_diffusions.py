"""Diffusions with compound jumps."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Unpack

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.tracing._domain import (
    Condition,
    finite,
    increasing,
    nonnegative,
    positive,
    turn_limit,
)
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.modelling._parameters import DRIFTS, Value, choose, default, drift_rule
from torch_tensor0.modelling.dynamics._blocks import price_drift
from torch_tensor0.modelling.sources._distributions import DoubleExponential
from torch_tensor0.modelling.sources._kernel_laws import (
    KERNEL_LAWS,
    LawSpec,
    NormalLaw,
    law_conditions,
    law_of,
)
from torch_tensor0.processes._fractional_diffusions import Fou
from torch_tensor0.processes._fractional_noise import FractionalDriven
from torch_tensor0.processes._jumps import WithJumps, count_events, jump_sum
from torch_tensor0.processes._law_arguments import Law, LawArgument, by_torch, law_argument
from torch_tensor0.processes._point_processes import hawkes_step
from torch_tensor0.processes._process import Common, Process


class Merton(WithJumps):
    r"""The **log** price of Merton (1976), exactly.

    .. math:: X_t = x_0 + (\alpha - \sigma^2 / 2 - \lambda \theta)\,t + \sigma W_t + \sum_{k \le N_t} Y_k

    Jumps Y from ``distribution`` come at the rate ``lambda_``. ``theta=None`` means :math:`E\,e^Y - 1`, so
    that the mean price grows at ``alpha``. A law that torch draws needs it spelt out.
    """

    _domain = finite("alpha", "theta", "x0") + nonnegative("sigma", "lambda_") + positive("t")

    def __init__(
        self,
        alpha: Value,
        sigma: Value,
        lambda_: Value,
        theta: Value | None,
        distribution: Law,
        n: int,
        x0: Value | None = 0.0,
        t: Value | None = 1.0,
        **common: Unpack[Common],
    ) -> None:
        owner = type(self).__name__
        sizes = law_argument(owner, "distribution", distribution)
        if theta is None and (by_torch(sizes.spec) or KERNEL_LAWS[sizes.spec[0]].with_growth is None):
            raise ValueError(
                f"{owner}: theta=None means E exp(Y) - 1, which is not known for {distribution!r}. "
                "Pass theta."
            )
        parameters = {"alpha": alpha, "sigma": sigma, "lambda_": lambda_} | (
            {} if theta is None else {"theta": theta}
        )
        parameters |= {"x0": default(x0, 0.0), "t": default(t, 1.0)}
        super().__init__(n, parameters, None, sizes, {"compensated": theta is None}, common)

    @classmethod
    def _conditions(cls, *options: Any) -> tuple[Condition, ...]:
        return super()._conditions(*options) + (
            law_conditions(options[1], "with_growth") if options[2] else ()
        )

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

    def __init__(
        self,
        alpha: Value,
        sigma: Value,
        lambda_: Value,
        theta: Value | None,
        distribution: DoubleExponential,
        n: int,
        x0: Value | None = 0.0,
        t: Value | None = 1.0,
        **common: Unpack[Common],
    ) -> None:
        if not isinstance(distribution, DoubleExponential):
            raise TypeError(
                f"Kou: distribution must be a DoubleExponential, got {distribution!r}. Merton takes any law."
            )
        super().__init__(alpha, sigma, lambda_, theta, distribution, n, x0, t, **common)


def _levy_diffusion(
    family: Family, waits: LawSpec, sizes: LawSpec, drift: Expr, sigma: Expr, given: Mapping[str, Expr]
) -> Outputs:
    h = family.step_size(given["t"])
    change = drift * h + sigma * h.sqrt() * family.normal() + jump_sum(family, waits, sizes, h, given)
    return {"x": given["x0"] + family.running_sum(change)}


class LevyDiffusion(WithJumps):
    r"""Brownian motion with drift plus compound Poisson jumps (Cont and Tankov 2004), exactly.

    .. math:: X_t = x_0 + \gamma t + \sigma W_t + \sum_{k \le N_t} Y_k

    The sizes come from ``distribution``, and nothing compensates them.
    """

    _domain = finite("gamma_", "x0") + nonnegative("sigma", "lambda_") + positive("t")

    def __init__(
        self,
        gamma_: Value,
        sigma: Value,
        distribution: Law,
        lambda_: Value,
        n: int,
        x0: Value | None = 0.0,
        t: Value | None = 1.0,
        **common: Unpack[Common],
    ) -> None:
        parameters = {
            "gamma_": gamma_,
            "sigma": sigma,
            "lambda_": lambda_,
            "x0": default(x0, 0.0),
            "t": default(t, 1.0),
        }
        super().__init__(
            n, parameters, None, law_argument("LevyDiffusion", "distribution", distribution), {}, common
        )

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

    _domain = finite(*DRIFTS, "nu") + nonnegative("sigma", "lambda_", "omega") + positive("s0", "t")

    def __init__(
        self,
        mu: Value | None = None,
        b: Value | None = None,
        r: Value | None = None,
        r_f: Value | None = None,
        *,
        sigma: Value,
        lambda_: Value,
        nu: Value,
        omega: Value,
        n: int,
        s0: Value | None = 1.0,
        t: Value | None = 1.0,
        **common: Unpack[Common],
    ) -> None:
        parameters = drift_rule("MjdLog", mu, b, r, r_f) | {
            "sigma": sigma,
            "lambda_": lambda_,
            "nu": nu,
            "omega": omega,
        }
        super().__init__(n, parameters | {"s0": default(s0, 1.0), "t": default(t, 1.0)}, {}, **common)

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

    _domain = (
        *finite("mu", "mu_j", "x0"),
        *nonnegative("sigma", "mu_lambda", "alpha", "sigma_j"),
        *positive("beta", "t"),
        *increasing("alpha", "beta"),
    )

    def __init__(
        self,
        mu: Value,
        sigma: Value,
        mu_lambda: Value,
        alpha: Value,
        beta: Value,
        mu_j: Value,
        sigma_j: Value,
        n: int,
        x0: Value | None = 0.0,
        t: Value | None = 1.0,
        **common: Unpack[Common],
    ) -> None:
        parameters = {"mu": mu, "sigma": sigma, "mu_lambda": mu_lambda, "alpha": alpha, "beta": beta}
        parameters |= {"mu_j": mu_j, "sigma_j": sigma_j, "x0": default(x0, 0.0), "t": default(t, 1.0)}
        super().__init__(n, parameters, {}, **common)

    def _early_checks(self) -> tuple[Condition, ...]:
        return (turn_limit(("mu_lambda", "t"), lambda rate, t: rate * t, self.n),)

    @staticmethod
    def _declare(
        family: Family, *, mu: Expr, sigma: Expr, mu_j: Expr, sigma_j: Expr, **given: Expr
    ) -> Outputs:
        h = family.step_size(given["t"])
        count = count_events(
            family, h, partial(hawkes_step, family, given["mu_lambda"], given["alpha"], given["beta"]), 0.0
        )
        return {"x": given["x0"] + _with_normal_jumps(family, mu, sigma, count, NormalLaw(mu_j, sigma_j), h)}


class _JumpingFou(WithJumps, FractionalDriven):
    _domain = Fou._domain + nonnegative("lambda_")

    @staticmethod
    def _declare(
        family: Family, waits: LawSpec, sizes: LawSpec, *, theta: Expr, mu: Expr, **given: Expr
    ) -> Outputs:
        h, x = family.step_size(given["t"]), family.state(given["x0"])
        jumps = jump_sum(family, waits, sizes, h, given)
        family.advance(x, x + (theta * h * (mu - x) + given["sigma"] * given["noise"] + jumps))
        return {"x": x}


class JumpFou(_JumpingFou):
    r""":class:`Fou` plus compound Poisson jumps J from ``distribution``, uncompensated, by Euler steps.

    .. math:: dX = \theta (\mu - X)\,dt + \sigma\,dB + dJ
    """

    def __init__(
        self,
        hurst: Value,
        theta: Value,
        mu: Value,
        sigma: Value,
        distribution: Law,
        lambda_: Value,
        n: int,
        x0: Value | None = 0.0,
        t: Value | None = 1.0,
        **common: Unpack[Common],
    ) -> None:
        parameters = {"hurst": hurst, "theta": theta, "mu": mu, "sigma": sigma, "lambda_": lambda_}
        parameters |= {"x0": default(x0, 0.0), "t": default(t, 1.0)}
        super().__init__(
            n, parameters, None, law_argument("JumpFou", "distribution", distribution), {}, common
        )


class JumpFOUCustom(_JumpingFou):
    r""":class:`JumpFou` with renewal arrivals. ``jump_times`` is the law of the **waits** between jumps.

    .. math:: dX = \theta (\mu - X)\,dt + \sigma\,dB + dJ
    """

    def __init__(
        self,
        hurst: Value,
        theta: Value,
        mu: Value,
        sigma: Value,
        jump_times: Law,
        jump_sizes: Law,
        n: int,
        x0: Value | None = 0.0,
        t: Value | None = 1.0,
        **common: Unpack[Common],
    ) -> None:
        parameters = {
            "hurst": hurst,
            "theta": theta,
            "mu": mu,
            "sigma": sigma,
            "x0": default(x0, 0.0),
            "t": default(t, 1.0),
        }
        waits = law_argument("JumpFOUCustom", "jump_times", jump_times, is_wait=True)
        super().__init__(
            n, parameters, waits, law_argument("JumpFOUCustom", "jump_sizes", jump_sizes), {}, common
        )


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


def _named_law(
    prefix: str, kinds: dict[str, str], name: str | None, first: Value, second: Value | None
) -> LawArgument:
    kind = kinds[choose("Ctrw", f"{prefix}_law", name, tuple(kinds))]
    if len(KERNEL_LAWS[kind].__match_args__) == 2:
        parameters = {f"{prefix}_p1": first, f"{prefix}_p2": default(second, 1.0)}
    elif second is None:
        parameters = {f"{prefix}_p1": first}
    else:
        raise ValueError(f"Ctrw: the {kind} law has one parameter, but {prefix}_p2={second!r}. Leave it out.")
    return LawArgument((kind, *parameters), parameters)


class Ctrw(WithJumps):
    r"""The continuous-time random walk of Montroll and Weiss (1965), exactly, on ``n`` points.

    .. math:: X_t = x_0 + \sum_{k \le N_t} Y_k

    Waits are ``"exponential"`` (rate), ``"gamma"`` (shape, rate), ``"inverse_gaussian"`` (mean, shape) or
    ``"positive_stable"`` (index, scale). Jumps are ``"normal"`` (mean, deviation), ``"symmetric_stable"``
    (index, scale) or ``"rademacher"`` (size). ``"exp"``, ``"ig"`` and ``"stable"`` are short names, and a
    second parameter defaults to 1.
    """

    _domain = finite("x0") + positive("t")

    def __init__(
        self,
        waiting_law: str,
        waiting_p1: Value,
        waiting_p2: Value | None = None,
        jump_law: str | None = "normal",
        jump_p1: Value | None = 0.0,
        jump_p2: Value | None = None,
        n: int | None = 1000,
        x0: Value | None = 0.0,
        t: Value | None = 1.0,
        **common: Unpack[Common],
    ) -> None:
        waits = _named_law("waiting", _WAITS, waiting_law, waiting_p1, waiting_p2)
        sizes = _named_law("jump", _JUMPS, jump_law, default(jump_p1, 0.0), jump_p2)
        super().__init__(
            default(n, 1000), {"x0": default(x0, 0.0), "t": default(t, 1.0)}, waits, sizes, {}, common
        )

    @staticmethod
    def _declare(
        family: Family, waits: LawSpec, sizes: LawSpec, *, x0: Expr, t: Expr, **given: Expr
    ) -> Outputs:
        return {"x": x0 + family.running_sum(jump_sum(family, waits, sizes, family.step_size(t), given))}
