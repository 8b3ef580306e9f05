"""Jump diffusions, Levy processes, subordinators and point processes."""

from typing import Any

import torch
from torch import distributions as d

from catalogue.diffusions import SQUARE_ROOT, T
from catalogue.example import Example, Part, by_torch, examples, law
from catalogue.markets import HESTON_SCHEMES
from torch_tensor0 import processes as p

START = {"x0": 0.2, **T}
MERTON = {"alpha": 0.05, "sigma": 0.2, "lambda_": 3.0, **START}
LEVY = {"gamma_": 0.1, "sigma": 0.2, "lambda_": 3.0, **START}
BATES = {"lambda_": 3.0, "alpha": 0.12, "beta": 2.0, "sigma": 0.2, "rho": -0.6, "mu": 0.03, "s0": 1.5, **T}
HKDE = {
    "mu": 0.03,
    "kappa": 2.0,
    "theta": 0.06,
    "sigma_v": 0.2,
    "rho": -0.6,
    "v0": 0.05,
    "lambda_": 3.0,
    "p_up": 0.4,
    "eta1": 10.0,
    "eta2": 5.0,
    "s0": 1.5,
    **T,
}
BNS = {
    "sigma2_0": 0.05,
    "lambda_": 1.5,
    "mu": 0.03,
    "nu": 2.0,
    "jump_shape": 1.5,
    "s0": 1.5,
    "jump_rate": 30.0,
    "rho": -1.0,
    **T,
}
FOU = {"hurst": 0.3, "theta": 1.5, "mu": 0.6, "sigma": 0.2, **START}
BILATERAL = {"alpha_p": 4.0, "lambda_p": 10.0, "alpha_m": 3.0, "lambda_m": 6.0, **START}
TEMPERED = {"lambda_plus": 2.0, "lambda_minus": 5.0, "alpha": 0.7, "j": 40.0, **START}
CLOCK = {"kappa": 1.5, "eta": 0.5, "zeta": 0.3, "rho": -0.4, "v0": 0.7}
HAWKES = {"mu": 1.5, "alpha": 1.2, "beta": 2.0}
MULTIVARIATE = {"mu": [1.0, 0.5], "alpha": [[0.6, 0.9], [0.2, 1.0]], "beta": [[2.0, 3.0], [1.0, 4.0]]}
HORIZON = {"t_max": 3.0}
COUNTED = "lambda_ t"


def seasonal_rate(t: Any) -> Any:
    return 2 + 2 * torch.sin(3 * t)


def shifted_lognormal(loc: Any, scale: Any, shift: Any, factor: Any, validate_args: bool) -> d.Distribution:
    base = d.LogNormal(loc, scale, validate_args=validate_args)
    return d.TransformedDistribution(base, d.AffineTransform(shift, factor), validate_args=validate_args)


Argument = tuple[dict[str, float], dict[str, Part]]


def with_laws(
    model: type,
    values: dict[str, Any],
    laws: list[Argument],
    *schemes: str,
    refused: str = "",
    **options: Any,
) -> list[Example]:
    for own, option in laws:
        values, options = values | own, options | option
    return examples(model, values, *schemes, refused=refused, **options)


NORMAL = law("distribution", d.Normal, loc=-0.1, scale=0.2)
DOUBLE_EXPONENTIAL = law("distribution", p.DoubleExponential, p=0.4, eta1=10.0, eta2=5.0)
TEMPERED_STABLE = law("distribution", p.TemperedStable, alpha=0.5, c=0.4, mu=3.0)
TEMPERING = " distribution_alpha distribution_c distribution_mu"
SUMMED = [
    law("distribution", d.Exponential, rate=4.0),
    law("distribution", d.Gamma, concentration=1.5, rate=6.0),
    law("distribution", d.LogNormal, loc=-2.0, scale=0.5),
    law("distribution", p.Rademacher, size=0.2),
    law("distribution", p.Stable, alpha=1.6, scale=0.1),
    law("distribution", p.Stable, alpha=1.4, scale=0.1, beta=0.5),
]
GAMMA_WAITS = {"concentration": 2.0, "rate": 5.0}

JUMPS = [
    *with_laws(p.Merton, MERTON, [NORMAL], refused=COUNTED, theta=None),
    *examples(
        p.Merton, MERTON | {"theta": -0.05}, refused=COUNTED, distribution=by_torch(d.Laplace(-0.1, 0.1))
    ),
    *with_laws(p.Kou, MERTON, [DOUBLE_EXPONENTIAL], refused=COUNTED, theta=None),
    *(example for sizes in SUMMED for example in with_laws(p.LevyDiffusion, LEVY, [sizes], refused=COUNTED)),
    *with_laws(p.LevyDiffusion, LEVY, [TEMPERED_STABLE], refused=COUNTED + TEMPERING),
    *examples(p.LevyDiffusion, LEVY, refused=COUNTED, distribution=by_torch(d.Beta(2.0, 5.0))),
    *examples(
        p.MjdLog,
        {"mu": 0.05, "sigma": 0.2, "lambda_": 3.0, "nu": -0.1, "omega": 0.2, "s0": 1.5, **T},
        refused=COUNTED,
    ),
    *with_laws(
        p.Bates1996,
        BATES,
        [law("distribution", shifted_lognormal, loc=-0.1, scale=0.2, shift=-0.9, factor=0.9)],
        *HESTON_SCHEMES,
        refused=COUNTED,
        k=None,
    ),
    *with_laws(p.Bates1996, BATES | {"k": 0.3, "v0": 0.05}, [TEMPERED_STABLE], refused=COUNTED + TEMPERING),
    *examples(p.Bates1996, BATES, refused=COUNTED, k=None, distribution=by_torch(d.Uniform(-0.3, 0.2))),
    *examples(p.BatesSvj, BATES | {"nu": -0.1, "omega": 0.2, "v0": 0.05}, *HESTON_SCHEMES, refused=COUNTED),
    *examples(p.Hkde, HKDE, *HESTON_SCHEMES, refused=COUNTED),
    *examples(p.Bns, BNS, "exact", "midpoint", "euler", refused="lambda_ nu t"),
    *examples(
        p.Svcgmy,
        TEMPERED | CLOCK,
        *SQUARE_ROOT[:3],
        refused="lambda_plus lambda_minus alpha j t kappa eta zeta v0",
    ),
    *examples(
        p.HawkesJD,
        {
            "mu": 0.05,
            "sigma": 0.2,
            "mu_lambda": 2.0,
            "alpha": 1.5,
            "beta": 3.0,
            "mu_j": -0.1,
            "sigma_j": 0.1,
            **START,
        },
        refused="mu_lambda alpha beta t",
    ),
    *with_laws(p.JumpFou, FOU | {"lambda_": 3.0}, [NORMAL], refused=COUNTED),
    *with_laws(
        p.JumpFOUCustom,
        FOU,
        [law("jump_times", d.Gamma, **GAMMA_WAITS), law("jump_sizes", d.Normal, loc=0.2, scale=0.1)],
        refused="jump_times_concentration jump_times_rate t",
    ),
    *examples(p.JumpFOUCustom, FOU, refused="t", jump_times=by_torch(d.Weibull(0.3, 1.5)), jump_sizes=0.2),
    *examples(p.Vg, {"mu": -0.14, "sigma": 0.12, "nu": 0.2, **START}),
    *examples(p.Nig, {"theta": -0.1, "sigma": 0.3, "kappa": 0.2, **START}),
    *examples(p.Ig, {"gamma_": 1.2, **START}),
    *examples(p.BilateralGamma, BILATERAL),
    *examples(p.BilateralGammaMotion, BILATERAL | {"sigma": 0.2}),
    *examples(p.Cgmy, TEMPERED | {"c": 0.5}, refused="j"),
    *examples(p.KoBoL, TEMPERED | {"d": 0.5, "p": 1.5, "q": 0.7}, refused="j"),
    *examples(p.Cts, TEMPERED, refused="j"),
    *examples(p.Rdts, TEMPERED, refused="j"),
    *examples(p.PoissonSubordinator, {"lambda_": 3.0, **START}, refused=COUNTED),
    *examples(p.GammaSubordinator, {"nu": 3.0, "rate": 4.0, **START}),
    *examples(p.IGSubordinator, {"delta": 1.2, "gamma_": 2.0, **START}),
    *examples(p.AlphaStableSubordinator, {"alpha": 0.8, "c": 0.5, **START}),
    *examples(
        p.TemperedStableSubordinator,
        {"alpha": 0.6, "c": 0.5, "mu": 2.0, "epsilon": 0.01, **START},
        refused="alpha c mu epsilon t",
    ),
    *examples(p.InverseAlphaStableSubordinator, {"alpha": 0.7, "c": 1.2, **T}, u_steps=64),
]

_CUSTOM = [
    law("jumps_distribution", d.Normal, loc=0.2, scale=0.1),
    law("jump_times_distribution", d.Gamma, **GAMMA_WAITS),
]
_WALK = {"waiting_p1": 0.8, "waiting_p2": 0.1, "jump_p1": 1.6, "jump_p2": 0.1, **START}
_RENEWED = "waiting_p1 waiting_p2 t"

EVENTS = [
    *examples(p.Poisson, {"lambda_": 3.0}),
    *examples(p.Poisson, {"lambda_": 3.0, **HORIZON}, refused="lambda_ t_max"),
    *examples(p.Poisson, HORIZON, refused="t_max", lambda_=seasonal_rate),
    *with_laws(p.CompoundPoisson, {"lambda_": 3.0}, [DOUBLE_EXPONENTIAL]),
    *with_laws(p.CompoundPoisson, {"lambda_": 3.0, **HORIZON}, [NORMAL], refused="lambda_ t_max"),
    *with_laws(p.CustomJt, {}, [law("distribution", d.Gamma, **GAMMA_WAITS)]),
    *examples(p.CustomJt, HORIZON, refused="t_max", distribution=by_torch(d.Weibull(0.3, 1.5))),
    *with_laws(p.CompoundCustom, {}, _CUSTOM),
    *examples(
        p.CompoundCustom,
        HORIZON,
        refused="t_max",
        jumps_distribution=by_torch(d.StudentT(5.0)),
        jump_times_distribution=by_torch(d.Beta(2.0, 5.0)),
    ),
    *examples(p.Hawkes, HAWKES),
    *examples(p.Hawkes, HAWKES | HORIZON, refused="mu alpha beta t_max"),
    *examples(p.Hawkes, {"mu": 1.5, "beta": 2.0, "lambda0": 4.0}, alpha=-1.2),
    *examples(
        p.Hawkes, {"alpha": -1.2, "beta": 2.0, **HORIZON}, refused="alpha beta t_max", mu=seasonal_rate
    ),
    *examples(p.MultivariateHawkes, MULTIVARIATE, refused="mu alpha beta"),
    *examples(p.MultivariateHawkes, MULTIVARIATE | HORIZON, refused="mu alpha beta t_max"),
    *examples(
        p.Ctrw,
        {"waiting_p1": 8.0, "jump_p1": 0.1, "jump_p2": 0.2, **START},
        refused="waiting_p1 t",
        waiting_law="exponential",
    ),
    *examples(p.Ctrw, _WALK, refused=_RENEWED, waiting_law="stable", jump_law="stable"),
    *examples(
        p.Ctrw,
        {"waiting_p1": 0.2, "waiting_p2": 0.5, "jump_p1": 0.1, **START},
        refused=_RENEWED,
        waiting_law="ig",
        jump_law="rademacher",
    ),
]
