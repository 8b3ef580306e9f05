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
from torch_tensor0.modelling._source import Options, Source
from torch_tensor0.modelling._values import Values
from torch_tensor0.modelling.dynamics._blocks import phi, price_drift, require_one_drift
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
    return HestonFactor(
        beta, alpha, given["sigma"], given["rho"], given.get("v0", alpha / beta), h
    ).square_root(family, scheme)


class BatesSvj(Process):
    r""":class:`Heston` with lognormal jumps (Bates 1996), and the drift g of :class:`GbmLog`.

    .. math:: dS / S = (g - \lambda\,E[e^Y - 1])\,dt + \sqrt{v}\,dW_1 + (e^Y - 1)\,dN, \qquad
        dv = (\alpha - \beta v)\,dt + \sigma \sqrt{v}\,dW_2

    Gives ``(s, v)``. Y is normal with mean ``nu`` and deviation ``omega``. ``beta`` is the speed, and the
    variance ``v0`` defaults to the level ``alpha / beta``. The jumps are exact under every scheme.
    """

    lambda_: Value = parameter("TODO", nonnegative)
    nu: Value = parameter("TODO", finite)
    omega: Value = parameter("TODO", nonnegative)
    alpha: Value = parameter("TODO", nonnegative)
    beta: Value = parameter("TODO", nonnegative)
    sigma: Value = parameter("TODO", nonnegative)
    rho: Value = parameter("TODO", correlation)
    n: int = grid_points()
    mu: Value | None = parameter("TODO", finite, default=None)
    b: Value | None = parameter("TODO", finite, default=None)
    r: Value | None = parameter("TODO", finite, default=None)
    r_f: Value | None = parameter("TODO", finite, default=None)
    s0: Value | None = parameter("TODO", positive, default=1.0)
    v0: Value | None = parameter("TODO", nonnegative, default=None)
    t: Value | None = horizon()
    use_sym: bool | None = reflection()
    _: KW_ONLY
    scheme: str | None = schemes("qe", "euler", "exact", may_reflect=True)

    _result = HestonPaths
    _prepare = staticmethod(_prepare_bates)
    _domain = staticmethod(_level_domain)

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
    r""":class:`BatesSvj` with relative jumps Y above -1 from any ``distribution``. Gives ``(s, v)``.

    .. math:: dS / S = (g - \lambda k)\,dt + \sqrt{v}\,dW_1 + Y\,dN, \qquad
        dv = (\alpha - \beta v)\,dt + \sigma \sqrt{v}\,dW_2

    ``k=None`` means the mean of Y. A jump below -1 makes the price NaN. The schemes are those of
    :class:`Heston`.
    """

    lambda_: Value = parameter("TODO", nonnegative)
    k: Value | None = parameter("TODO", finite, is_optional=True)
    alpha: Value = parameter("TODO", nonnegative)
    beta: Value = parameter("TODO", nonnegative)
    sigma: Value = parameter("TODO", nonnegative)
    rho: Value = parameter("TODO", correlation)
    distribution: Law = law_argument("TODO")
    n: int = grid_points()
    mu: Value | None = parameter("TODO", finite, default=None)
    b: Value | None = parameter("TODO", finite, default=None)
    r: Value | None = parameter("TODO", finite, default=None)
    r_f: Value | None = parameter("TODO", finite, default=None)
    s0: Value | None = parameter("TODO", positive, default=1.0)
    v0: Value | None = parameter("TODO", nonnegative, default=None)
    t: Value | None = horizon()
    use_sym: bool | None = reflection()
    _: KW_ONLY
    scheme: str | None = schemes("qe", "euler", "exact", may_reflect=True)

    _result = HestonPaths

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
    def _domain(options: Options) -> tuple[Condition, ...]:
        has_mean_jump = law_conditions(options["sizes"], "with_mean") if options["compensated"] else ()
        return _level_domain(options) + has_mean_jump

    @staticmethod
    def _sources(options: Options) -> list[Source]:
        jumps = Jumps(options, is_relative=True)
        return [jumps, _MeanJump()] if options["compensated"] and by_torch(options["sizes"]) else [jumps]

    @staticmethod
    def _declare(family: Family, waits: LawSpec, sizes: LawSpec, scheme: str, **given: Any) -> Outputs:
        h, step = family.step_size(given["t"]), _bates_factor(family, scheme, given)
        k = (
            given["k"]
            if "k" in given
            else given["mean_jump"][0]
            if by_torch(sizes)
            else law_of(sizes, given).mean()
        )
        jumps = jump_sum(family, waits, sizes, h, given, is_relative=True)
        return heston_paths(
            family, given["s0"], (price_drift(given) - given["lambda_"] * k) * h + jumps, step
        )


class Hkde(Process):
    r""":class:`Heston` with the log jumps Y of Kou (2002), compensated.

    .. math:: dS / S = (\mu - \lambda\,E[e^Y - 1])\,dt + \sqrt{v}\,dW_1 + (e^Y - 1)\,dN, \qquad
        dv = \kappa (\theta - v)\,dt + \sigma_v \sqrt{v}\,dW_2

    Gives ``(s, v)``; ``v0`` is a variance. Y is ``DoubleExponential(p_up, eta1, eta2)``, with ``eta1`` above
    1. The jumps are exact under every scheme.
    """

    mu: Value = parameter("TODO", finite)
    kappa: Value = parameter("TODO", nonnegative)
    theta: Value = parameter("TODO", nonnegative)
    sigma_v: Value = parameter("TODO", nonnegative)
    rho: Value = parameter("TODO", correlation)
    v0: Value = parameter("TODO", nonnegative, same_as="theta")
    lambda_: Value = parameter("TODO", nonnegative)
    p_up: Value = parameter("TODO", probability)
    eta1: Value = parameter("TODO", positive)
    eta2: Value = parameter("TODO", positive)
    n: int = grid_points()
    s0: Value | None = parameter("TODO", positive, default=1.0)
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
        step = HestonFactor(
            kappa, kappa * given["theta"], given["sigma_v"], given["rho"], given["v0"], h
        ).square_root(family, scheme)
        jumps = compensated_jumps(family, DoubleExponentialLaw(p_up, eta1, eta2), given["lambda_"], h)
        return heston_paths(family, given["s0"], given["mu"] * h + jumps, step)


class Bns(Process):
    r"""The model of Barndorff-Nielsen and Shephard (2001).

    .. math:: dv = -\lambda v\,dt + dJ, \qquad d \ln S = (\mu - c - v / 2)\,dt + \sqrt{v}\,dW + \rho\,dJ

    Gives ``(s, v)``, and the mean price grows at ``mu``. v starts at ``sigma2_0``. J jumps at the rate
    ``nu * lambda_``, by gamma sizes with ``jump_shape`` and ``jump_rate``, and c compensates it.
    ``scheme="exact"`` places each jump. ``"midpoint"`` puts those of a step at its middle, and ``"euler"`` at
    its end.
    """

    sigma2_0: Value = parameter("TODO", nonnegative)
    lambda_: Value = parameter("TODO", nonnegative)
    mu: Value = parameter("TODO", finite)
    nu: Value = parameter("TODO", nonnegative)
    jump_shape: Value = parameter("TODO", positive)
    n: int = grid_points()
    s0: Value | None = parameter("TODO", positive, default=1.0)
    t: Value | None = horizon()
    jump_rate: Value | None = parameter("TODO", positive, default=1.0)
    rho: Value | None = parameter("TODO", finite, default=0.0)
    _: KW_ONLY
    scheme: str | None = schemes("exact", "midpoint", "euler")

    _domain = increasing("rho", "jump_rate")
    _result = HestonPaths

    @staticmethod
    def _prepare(draft: Draft) -> None:
        if draft.options["scheme"] == "exact":
            draft.limits.append(
                turn_limit(("nu", "lambda_", "t"), lambda nu, speed, t: nu * speed * t, draft.n)
            )

    @staticmethod
    def _declare(
        family: Family, scheme: str, *, lambda_: Expr, nu: Expr, rho: Expr, **given: Expr
    ) -> Outputs:
        h, v, law = (
            family.step_size(given["t"]),
            family.state(given["sigma2_0"]),
            GammaLaw(given["jump_shape"], given["jump_rate"]),
        )
        count = family.poisson(nu * lambda_ * h)

        def placed() -> list[Expr]:
            size = law.draw(family)
            return [size, size * (-lambda_ * h * family.uniform()).expm1() * (-1 / lambda_)]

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
