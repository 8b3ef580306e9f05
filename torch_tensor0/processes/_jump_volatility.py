"""Stochastic volatility with jumps."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any

from torch_tensor0.engine.ir._expr import Expr, lift
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._domain import (
    Condition,
    correlation,
    finite,
    increasing,
    nonnegative,
    positive,
    probability,
    turn_limit,
)
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.modelling._arguments import grid_points, horizon, parameter, reflection, schemes
from torch_tensor0.modelling._draft import Draft
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.modelling._rates import Rate
from torch_tensor0.modelling._source import Options, Source
from torch_tensor0.modelling._values import Values
from torch_tensor0.modelling.dynamics._blocks import phi, price_drift, reciprocal, require_one_drift
from torch_tensor0.modelling.dynamics._heston_factor import (
    FactorStep,
    HestonFactor,
    HestonPaths,
    heston_paths,
)
from torch_tensor0.modelling.sources._jumps import Jumps, compensated_jumps, jump_sum
from torch_tensor0.modelling.sources._kernel_laws import (
    DoubleExponentialLaw,
    GammaLaw,
    LawSpec,
    NormalLaw,
    law_conditions,
    law_of,
)
from torch_tensor0.modelling.sources._law_arguments import Law, by_torch, law_argument
from torch_tensor0.modelling.sources._torch_laws import has_mean, moved_law
from torch_tensor0.processes._process import Process


def _prepare_bates(draft: Draft) -> None:
    require_one_drift(draft)
    draft.options["starts_at_level"] = "v0" not in draft.parameters


def _level_domain(options: Options) -> tuple[Condition, ...]:
    has_level = Condition(
        ("beta",), "must be above 0 for v0 to default to alpha / beta", lambda beta: beta > 0
    )
    return (has_level,) if options["starts_at_level"] else ()


def _bates_factor(family: Family, scheme: str, given: Mapping[str, Expr]) -> FactorStep:
    alpha, beta, h = given["alpha"], given["beta"], family.step_size(given["t"])
    factor = HestonFactor(beta, alpha, given["sigma"], given["rho"], given.get("v0", alpha / beta), h)
    return factor.square_root(family, scheme)


class BatesSvj(Process):
    r"""The model of Bates (1996): Heston's stochastic volatility with lognormal jumps of the price.

    .. math:: dS / S = (g - \lambda\,E[e^Y - 1])\,dt + \sqrt{v}\,dW_1 + (e^Y - 1)\,dN, \qquad
        dv = (\alpha - \beta v)\,dt + \sigma \sqrt{v}\,dW_2

    Give the drift g in just one way: as ``mu``, as ``b``, or as ``r`` and ``r_f``. Y is normal.
    ``v0=None`` means ``alpha / beta``. The schemes are those of :class:`Heston`, with exact jumps under each.

    Example:
        >>> from torch_tensor0.processes import BatesSvj
        >>> model = BatesSvj(1.0, -0.1, 0.1, alpha=0.08, beta=2.0, sigma=0.3, rho=-0.7, n=13, mu=0.05, seed=0)
        >>> s, v = model.sample_par(100_000)
        >>> round(s[:, -1].mean().item(), 2), round(v[:, -1].mean().item(), 2)
        (1.05, 0.04)
    """

    lambda_: Value = parameter("The rate of jumps, per unit of time.", nonnegative)
    nu: Value = parameter("The mean of a jump Y of the log price.", finite)
    omega: Value = parameter("The standard deviation of a jump Y of the log price.", nonnegative)
    alpha: Value = parameter("The drift of v at 0: its speed times its level.", nonnegative)
    beta: Value = parameter("The speed at which v reverts to the level ``alpha / beta``.", nonnegative)
    sigma: Value = parameter("The volatility of the variance v.", nonnegative)
    rho: Value = parameter("The correlation of W_1 and W_2.", correlation)
    n: int = grid_points()
    mu: Rate | None = parameter("The drift g of the price.", finite, default=None, is_rate=True)
    b: Rate | None = parameter("The cost of carry, which is then g.", finite, default=None, is_rate=True)
    r: Rate | None = parameter(
        "The interest rate; g is then ``r - r_f``.", finite, default=None, is_rate=True
    )
    r_f: Rate | None = parameter(
        "The foreign rate, or the dividend yield.", finite, default=None, is_rate=True
    )
    s0: Value | None = parameter("The price at time 0.", positive, default=1.0)
    v0: Value | None = parameter("The variance at time 0.", nonnegative, default=None)
    t: Value | None = horizon()
    use_sym: bool | None = reflection()
    _: KW_ONLY
    scheme: str | None = schemes("qe", "euler", "exact", may_reflect=True)

    _domain = staticmethod(_level_domain)
    _result = HestonPaths
    _prepare = staticmethod(_prepare_bates)

    @staticmethod
    def _declare(family: Family, scheme: str, *, nu: Expr, omega: Expr, **given: Expr) -> Outputs:
        h, step = family.step_size(given["t"]), _bates_factor(family, scheme, given)
        jumps = compensated_jumps(family, NormalLaw(nu, omega), given["lambda_"], h)
        return heston_paths(family, given["s0"], price_drift(given) * h + jumps, step)


class _MeanJump(Source):
    """The mean of a law that torch draws, which compensates the drift."""

    ports = (Port("param", "mean_jump", 1),)

    def tables(self, values: Values) -> Tables:
        return {"mean_jump": moved_law(values.attributes["distribution"], values.device).mean.reshape(1)}


class Bates1996(Process):
    r"""Heston's stochastic volatility with relative jumps of the price from any law (Bates 1996).

    .. math:: dS / S = (g - \lambda k)\,dt + \sqrt{v}\,dW_1 + Y\,dN, \qquad
        dv = (\alpha - \beta v)\,dt + \sigma \sqrt{v}\,dW_2

    Give the drift g in just one way: as ``mu``, as ``b``, or as ``r`` and ``r_f``. ``k=None`` means the mean
    of Y, and ``v0=None`` means ``alpha / beta``. A jump below -1 makes the price NaN. The schemes are those
    of :class:`Heston`.
    """

    lambda_: Value = parameter("The rate of jumps, per unit of time.", nonnegative)
    k: Value | None = parameter("The relative jump to compensate for.", finite, is_optional=True)
    alpha: Value = parameter("The drift of v at 0: its speed times its level.", nonnegative)
    beta: Value = parameter("The speed at which v reverts to the level ``alpha / beta``.", nonnegative)
    sigma: Value = parameter("The volatility of the variance v.", nonnegative)
    rho: Value = parameter("The correlation of W_1 and W_2.", correlation)
    distribution: Law = law_argument("The law of a relative jump Y of the price, above -1.")
    n: int = grid_points()
    mu: Rate | None = parameter("The drift g of the price.", finite, default=None, is_rate=True)
    b: Rate | None = parameter("The cost of carry, which is then g.", finite, default=None, is_rate=True)
    r: Rate | None = parameter(
        "The interest rate; g is then ``r - r_f``.", finite, default=None, is_rate=True
    )
    r_f: Rate | None = parameter(
        "The foreign rate, or the dividend yield.", finite, default=None, is_rate=True
    )
    s0: Value | None = parameter("The price at time 0.", positive, default=1.0)
    v0: Value | None = parameter("The variance at time 0.", nonnegative, default=None)
    t: Value | None = horizon()
    use_sym: bool | None = reflection()
    _: KW_ONLY
    scheme: str | None = schemes("qe", "euler", "exact", may_reflect=True)

    _result = HestonPaths

    @staticmethod
    def _domain(options: Options) -> tuple[Condition, ...]:
        has_mean_jump = law_conditions(options["sizes"], "with_mean") if options["compensated"] else ()
        return _level_domain(options) + has_mean_jump

    @staticmethod
    def _sources(options: Options) -> list[Source]:
        jumps = Jumps(options, is_relative=True)
        return [jumps, _MeanJump()] if options["compensated"] and by_torch(options["sizes"]) else [jumps]

    @staticmethod
    def _prepare(draft: Draft) -> None:
        _prepare_bates(draft)
        law = draft.given["distribution"]
        draft.options["compensated"] = "k" not in draft.parameters
        if draft.options["compensated"] and by_torch(draft.options["sizes"]) and not has_mean(law):
            raise ValueError(
                f"{draft.owner}: k=None means the mean jump, which {law!r} does not give. Pass k."
            )

    @staticmethod
    def _declare(family: Family, waits: LawSpec, sizes: LawSpec, scheme: str, **given: Any) -> Outputs:
        h, step = family.step_size(given["t"]), _bates_factor(family, scheme, given)
        if "k" in given:
            k = given["k"]
        else:
            k = given["mean_jump"][0] if by_torch(sizes) else law_of(sizes, given).mean()
        jumps = jump_sum(family, waits, sizes, h, given, is_relative=True)
        drift = price_drift(given) - given["lambda_"] * k
        return heston_paths(family, given["s0"], drift * h + jumps, step)


class Hkde(Process):
    r"""Heston's stochastic volatility with the double exponential jumps of Kou (2002), compensated.

    .. math:: dS / S = (\mu - \lambda\,E[e^Y - 1])\,dt + \sqrt{v}\,dW_1 + (e^Y - 1)\,dN, \qquad
        dv = \kappa (\theta - v)\,dt + \sigma_v \sqrt{v}\,dW_2

    A jump Y of the log price is ``DoubleExponential(p_up, eta1, eta2)``. The schemes are those of
    :class:`Heston`, with exact jumps under each.
    """

    mu: Rate = parameter("The drift of the price, jumps included.", finite, is_rate=True)
    kappa: Value = parameter("The speed at which v reverts to theta.", nonnegative)
    theta: Value = parameter("The long-run level of the variance v.", nonnegative)
    sigma_v: Value = parameter("The volatility of the variance v.", nonnegative)
    rho: Value = parameter("The correlation of W_1 and W_2.", correlation)
    v0: Value = parameter("The variance at time 0. None means theta.", nonnegative, same_as="theta")
    lambda_: Value = parameter("The rate of jumps, per unit of time.", nonnegative)
    p_up: Value = parameter("The probability that a jump is upward.", probability)
    eta1: Value = parameter("The rate of an upward Y, or 1 over its mean. It is above 1.", positive)
    eta2: Value = parameter("The rate of a downward Y, or 1 over its mean size.", positive)
    n: int = grid_points()
    s0: Value | None = parameter("The price at time 0.", positive, default=1.0)
    t: Value | None = horizon()
    use_sym: bool | None = reflection()
    _: KW_ONLY
    scheme: str | None = schemes("qe", "euler", "exact", may_reflect=True)

    _domain = law_conditions(("double_exponential", "p_up", "eta1", "eta2"), "with_growth")
    _result = HestonPaths

    @staticmethod
    def _prepare(draft: Draft) -> None:
        draft.limits.append(turn_limit(("lambda_", "t"), lambda rate, t: rate * t, draft.n))

    @staticmethod
    def _declare(
        family: Family, scheme: str, *, kappa: Expr, p_up: Expr, eta1: Expr, eta2: Expr, **given: Expr
    ) -> Outputs:
        h = family.step_size(given["t"])
        factor = HestonFactor(kappa, kappa * given["theta"], given["sigma_v"], given["rho"], given["v0"], h)
        step = factor.square_root(family, scheme)
        jumps = compensated_jumps(family, DoubleExponentialLaw(p_up, eta1, eta2), given["lambda_"], h)
        return heston_paths(family, given["s0"], given["mu"] * h + jumps, step)


class Bns(Process):
    r"""The model of Barndorff-Nielsen and Shephard (2001), whose variance jumps up and decays.

    .. math:: dv = -\lambda v\,dt + dJ, \qquad d \ln S = (\mu - c - v / 2)\,dt + \sqrt{v}\,dW + \rho\,dJ

    J is compound Poisson with gamma sizes, and c compensates it. ``rho`` is below ``jump_rate``.
    ``scheme="exact"`` places each jump. ``"midpoint"`` puts those of a step at its middle, and ``"euler"`` at
    its end.
    """

    sigma2_0: Value = parameter("The variance v at time 0.", nonnegative)
    lambda_: Value = parameter("The speed at which v decays.", nonnegative)
    mu: Rate = parameter("The rate at which the mean price grows.", finite, is_rate=True)
    nu: Value = parameter("The mean number of jumps of J in a time of ``1 / lambda_``.", nonnegative)
    jump_shape: Value = parameter("The shape of the gamma law of a jump.", positive)
    n: int = grid_points()
    s0: Value | None = parameter("The price at time 0.", positive, default=1.0)
    t: Value | None = horizon()
    jump_rate: Value | None = parameter("The rate of the gamma law of a jump.", positive, default=1.0)
    rho: Value | None = parameter("The loading of ln S on J, not a correlation.", finite, default=0.0)
    _: KW_ONLY
    scheme: str | None = schemes("exact", "midpoint", "euler")

    _domain = increasing("rho", "jump_rate")
    _result = HestonPaths

    @staticmethod
    def _prepare(draft: Draft) -> None:
        if draft.options["scheme"] == "exact":
            limit = turn_limit(("nu", "lambda_", "t"), lambda nu, speed, t: nu * speed * t, draft.n)
            draft.limits.append(limit)

    @staticmethod
    def _declare(
        family: Family, scheme: str, *, lambda_: Expr, nu: Expr, rho: Expr, **given: Expr
    ) -> Outputs:
        h, v = family.step_size(given["t"]), family.state(given["sigma2_0"])
        law = GammaLaw(given["jump_shape"], given["jump_rate"])
        count = family.poisson(nu * lambda_ * h)

        def placed() -> list[Expr]:
            size, left = law.draw(family), family.uniform()
            is_still = lambda_ == 0  # Only a twin has a jump then.
            decay = is_still.where(-phi(lambda_, h * left), (-lambda_ * h * left).expm1())
            return [size, size * decay * -reciprocal(lambda_)]

        if scheme == "exact":
            jumps, from_jumps = family.sums(count, placed, 2)
        else:
            jumps = law.total(family, count)
            from_jumps = jumps * phi(lambda_, h / 2) if scheme == "midpoint" else lift(0.0)
        integral = v * (h if scheme == "euler" else phi(lambda_, h)) + from_jumps
        family.advance(v, (v + (jumps - lambda_ * integral)).max(0))
        drift = given["mu"] - nu * lambda_ * (-law.concentration * (-rho / law.rate).log1p()).expm1()
        step = FactorStep(v, -0.5 * integral + integral.sqrt() * family.normal())
        return heston_paths(family, given["s0"], drift * h + rho * jumps, step)
