"""Stochastic volatility with jumps."""

from collections.abc import Mapping
from typing import Any, Unpack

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
    renamed,
    turn_limit,
)
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.modelling._parameters import DRIFTS, Value, default, drift_rule
from torch_tensor0.modelling.dynamics._blocks import phi, price_drift
from torch_tensor0.modelling.dynamics._heston_factor import (
    HESTON_SCHEMES,
    FactorStep,
    HestonFactor,
    HestonPaths,
    heston_paths,
)
from torch_tensor0.modelling.sources._kernel_laws import (
    DoubleExponentialLaw,
    GammaLaw,
    LawSpec,
    NormalLaw,
    law_conditions,
    law_of,
)
from torch_tensor0.modelling.sources._torch_laws import has_mean, moved_law
from torch_tensor0.processes._heston import Heston
from torch_tensor0.processes._jumps import WithJumps, compensated_jumps, jump_sum
from torch_tensor0.processes._law_arguments import Law, by_torch, law_argument
from torch_tensor0.processes._process import Common, Process

_BATES_DOMAIN = (
    *finite(*DRIFTS),
    *nonnegative("lambda_", "alpha", "beta", "sigma", "v0"),
    *correlation("rho"),
    *positive("s0", "t"),
)
_HAS_LEVEL = Condition(("beta",), "must be above 0 for v0 to default to alpha / beta", lambda beta: beta > 0)


def _start(s0: Value | None, v0: Value | None, t: Value | None) -> dict[str, Any]:
    return {"s0": default(s0, 1.0), "t": default(t, 1.0)} | ({} if v0 is None else {"v0": v0})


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

    _domain = _BATES_DOMAIN + finite("nu") + nonnegative("omega")
    _result = HestonPaths

    def __init__(
        self,
        lambda_: Value,
        nu: Value,
        omega: Value,
        alpha: Value,
        beta: Value,
        sigma: Value,
        rho: Value,
        n: int,
        mu: Value | None = None,
        b: Value | None = None,
        r: Value | None = None,
        r_f: Value | None = None,
        s0: Value | None = 1.0,
        v0: Value | None = None,
        t: Value | None = 1.0,
        use_sym: bool | None = False,
        *,
        scheme: str | None = None,
        **common: Unpack[Common],
    ) -> None:
        parameters = {
            "lambda_": lambda_,
            "nu": nu,
            "omega": omega,
            "alpha": alpha,
            "beta": beta,
            "sigma": sigma,
            "rho": rho,
        }
        parameters |= drift_rule("BatesSvj", mu, b, r, r_f) | _start(s0, v0, t)
        options = self._scheme(scheme, *HESTON_SCHEMES, use_sym=use_sym) | {"starts_at_level": v0 is None}
        super().__init__(n, parameters, options, **common)

    @classmethod
    def _conditions(cls, *options: Any) -> tuple[Condition, ...]:
        return cls._domain + (_HAS_LEVEL,) * options[1]

    @staticmethod
    def _declare(family: Family, scheme: str, _: bool, *, nu: Expr, omega: Expr, **given: Expr) -> Outputs:
        h, step = family.step_size(given["t"]), _bates_factor(family, scheme, given)
        jumps = compensated_jumps(family, NormalLaw(nu, omega), given["lambda_"], h)
        return heston_paths(family, given["s0"], price_drift(given) * h + jumps, step)


class Bates1996(WithJumps):
    r""":class:`BatesSvj` with relative jumps Y above -1 from any ``distribution``. Gives ``(s, v)``.

    .. math:: dS / S = (g - \lambda k)\,dt + \sqrt{v}\,dW_1 + Y\,dN, \qquad
        dv = (\alpha - \beta v)\,dt + \sigma \sqrt{v}\,dW_2

    ``k=None`` means the mean of Y. A jump below -1 makes the price NaN. The schemes are those of
    :class:`Heston`.
    """

    _domain = _BATES_DOMAIN + finite("k")
    _result, _is_relative = HestonPaths, True

    def __init__(
        self,
        lambda_: Value,
        k: Value | None,
        alpha: Value,
        beta: Value,
        sigma: Value,
        rho: Value,
        distribution: Law,
        n: int,
        mu: Value | None = None,
        b: Value | None = None,
        r: Value | None = None,
        r_f: Value | None = None,
        s0: Value | None = 1.0,
        v0: Value | None = None,
        t: Value | None = 1.0,
        use_sym: bool | None = False,
        *,
        scheme: str | None = None,
        **common: Unpack[Common],
    ) -> None:
        sizes = law_argument("Bates1996", "distribution", distribution)
        if k is None and by_torch(sizes.spec) and not has_mean(distribution):
            raise ValueError(
                f"Bates1996: k=None means the mean jump, which {distribution!r} does not give. Pass k."
            )
        parameters = {"lambda_": lambda_, "alpha": alpha, "beta": beta, "sigma": sigma, "rho": rho}
        parameters |= (
            ({} if k is None else {"k": k}) | drift_rule("Bates1996", mu, b, r, r_f) | _start(s0, v0, t)
        )
        options = self._scheme(scheme, *HESTON_SCHEMES, use_sym=use_sym)
        super().__init__(
            n,
            parameters,
            None,
            sizes,
            options | {"starts_at_level": v0 is None, "compensated": k is None},
            common,
        )

    @classmethod
    def _conditions(cls, *options: Any) -> tuple[Condition, ...]:
        has_k = law_conditions(options[1], "with_mean") if options[4] else ()
        return super()._conditions(*options) + (_HAS_LEVEL,) * options[3] + has_k

    @classmethod
    def _ports(cls, *options: Any) -> tuple[Port, ...]:
        return super()._ports(*options) + (Port("param", "mean_jump", 1),) * (
            by_torch(options[1]) and options[4]
        )

    def _tables(self) -> Tables:
        if not (by_torch(self._options["sizes"]) and self._options["compensated"]):
            return {}
        return {"mean_jump": moved_law(self.distribution, self.device).mean.reshape(1)}

    @staticmethod
    def _declare(
        family: Family, waits: LawSpec, sizes: LawSpec, scheme: str, *_: bool, **given: Any
    ) -> Outputs:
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

    _domain = (
        *renamed(Heston._domain, {"sigma": "sigma_v"}),
        *nonnegative("lambda_"),
        *law_conditions(("double_exponential", "p_up", "eta1", "eta2"), "with_growth"),
    )
    _result = HestonPaths

    def __init__(
        self,
        mu: Value,
        kappa: Value,
        theta: Value,
        sigma_v: Value,
        rho: Value,
        v0: Value,
        lambda_: Value,
        p_up: Value,
        eta1: Value,
        eta2: Value,
        n: int,
        s0: Value | None = 1.0,
        t: Value | None = 1.0,
        use_sym: bool | None = False,
        *,
        scheme: str | None = None,
        **common: Unpack[Common],
    ) -> None:
        parameters = {
            "mu": mu,
            "kappa": kappa,
            "theta": theta,
            "sigma_v": sigma_v,
            "rho": rho,
            "lambda_": lambda_,
        }
        parameters |= {"p_up": p_up, "eta1": eta1, "eta2": eta2} | _start(s0, default(v0, theta), t)
        super().__init__(n, parameters, self._scheme(scheme, *HESTON_SCHEMES, use_sym=use_sym), **common)

    def _early_checks(self) -> tuple[Condition, ...]:
        return (turn_limit(("lambda_", "t"), lambda rate, t: rate * t, self.n),)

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

    _domain = (
        *nonnegative("sigma2_0", "lambda_", "nu"),
        *finite("mu", "rho"),
        *positive("jump_shape", "jump_rate", "s0", "t"),
        *increasing("rho", "jump_rate"),
    )
    _result = HestonPaths

    def __init__(
        self,
        sigma2_0: Value,
        lambda_: Value,
        mu: Value,
        nu: Value,
        jump_shape: Value,
        n: int,
        s0: Value | None = 1.0,
        t: Value | None = 1.0,
        jump_rate: Value | None = 1.0,
        rho: Value | None = 0.0,
        *,
        scheme: str | None = "exact",
        **common: Unpack[Common],
    ) -> None:
        parameters = {"sigma2_0": sigma2_0, "lambda_": lambda_, "mu": mu, "nu": nu, "jump_shape": jump_shape}
        parameters |= {"jump_rate": default(jump_rate, 1.0), "rho": default(rho, 0.0)} | _start(s0, None, t)
        super().__init__(n, parameters, self._scheme(scheme, "exact", "midpoint", "euler"), **common)

    def _early_checks(self) -> tuple[Condition, ...]:
        limit = turn_limit(("nu", "lambda_", "t"), lambda nu, speed, t: nu * speed * t, self.n)
        return (limit,) if self._options["scheme"] == "exact" else ()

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
