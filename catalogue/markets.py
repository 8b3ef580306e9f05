"""Stochastic volatility, correlation and interest rates."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from catalogue.diffusions import CIR, CORRELATION, OU, SQUARE_ROOT, T
from catalogue.example import Example, Part, examples
from torch_tensor0 import processes as p
from torch_tensor0.finance import DiscountCurve

HESTON = {"kappa": 2.0, "theta": 0.06, "sigma": 0.2, "rho": -0.6, "mu": 0.03, "s0": 1.5, "v0": 0.05, **T}
HESTON_SCHEMES = ("qe", "euler", "exact", "reflected")
FACTORS = {"v0": [0.05, 0.1], "kappa": [2.0, 0.7], "theta": [0.06, 0.08], "sigma": [0.2, 0.1]}
DOUBLE = {
    "kappa1": 2.0,
    "theta1": 0.06,
    "sigma1": 0.2,
    "rho1": -0.6,
    "kappa2": 0.7,
    "theta2": 0.08,
    "sigma2": 0.1,
    "rho2": 0.3,
    "mu": 0.03,
    "s0": 1.5,
    "v1_0": 0.05,
    "v2_0": 0.1,
    **T,
}
FOUR_DRIVERS = [
    [1.0, -0.6, 0.3, 0.1],
    [-0.6, 1.0, 0.05, -0.1],
    [0.3, 0.05, 1.0, -0.4],
    [0.1, -0.1, -0.4, 1.0],
]
HYBRID = {
    "kappa": 2.0,
    "theta": 0.06,
    "sigma": 0.2,
    "theta_r": 0.02,
    "a": 0.5,
    "sigma1": 0.02,
    "sigma2": 0.01,
    "b": 0.2,
    "rho": FOUR_DRIVERS,
    "s0": 1.5,
    "v0": 0.05,
    "r0": 0.03,
    **T,
}
LEVERAGE = {
    "leverage_spots": [1.0, 1.4, 1.7, 2.5],
    "leverage_times": [0.1, 1.2],
    "leverage_values": [[1.3, 1.0, 0.9, 0.8], [1.5, 1.1, 0.7, 0.9]],
}
VOLATILITY_TABLE = {
    "sigma_spots": [-0.03, 0.005, 0.04],
    "sigma_times": [0.1, 1.2],
    "sigma_values": [[0.02, 0.015, 0.018], [0.03, 0.02, 0.025]],
}
QUOTES = {
    "surface_strikes": [1.0, 1.4, 1.7, 2.5],
    "surface_times": [0.4, 1.2],
    "surface_volatilities": [[0.33, 0.27, 0.24, 0.22], [0.31, 0.27, 0.25, 0.23]],
}
DIVIDENDS = {"dividend_times": [0.33, 0.9], "dividend_amounts": [0.02, 0.03]}
SURFACE = Part("quotes", lambda *quotes: quotes, tuple(QUOTES))
STOCHASTIC_CORRELATION = {
    "r": 0.03,
    "s0": 1.5,
    "v0": 0.05,
    "kappa_v": 2.0,
    "mu_v": 0.06,
    "sigma_v": 0.15,
    "rho0": -0.4,
    "kappa_r": 1.0,
    "mu_r": -0.6,
    "sigma_r": 0.2,
    "rho2": 0.2,
    **T,
}
CORRELATED = {"kappa": 1.5, "mu": 0.3, "sigma": 0.3, "rho0": -0.2, **T}
AFFINE = {
    "alpha": 0.5,
    "beta": 0.2,
    "gamma_": 0.3,
    "rho": -0.4,
    "a1": -0.8,
    "b1": 0.2,
    "c1": 0.04,
    "sigma1": 0.1,
    "a2": 0.1,
    "b2": -0.5,
    "c2": 0.02,
    "sigma2": 0.15,
    "r0": 0.03,
    "x0": 0.1,
    **T,
}
GAUSSIAN_AFFINE = {name: value for name, value in AFFINE.items() if name not in ("alpha", "beta")}
ADG = {"k": 0.1, "theta": 0.8, "sigma": [0.2, 0.1], "phi": 0.01, "b": 0.3, "c": 0.5, "x0": [0.1, -0.2], **T}
FREE_HJM = {
    "a": 0.01,
    "b": 0.02,
    "p": 0.9,
    "q": 0.03,
    "v": 0.1,
    "alpha": 0.005,
    "sigma": 0.015,
    "r0": 0.03,
    "p0": 0.9,
    "f0": 0.04,
    **T,
}
TENOR = [0.3, 0.8, 1.25, 2.0]
FORWARDS, VOLATILITIES = [0.03, 0.04, 0.05], [0.3, 0.25, 0.2]
WU_ZHANG = {"lambda_": VOLATILITIES, "x0": FORWARDS, "rho": [-0.3, -0.2, 0.1]}
MARKET = ("predictor_corrector", "log_euler", "euler")


def skew(t: Any, s: Any) -> Any:
    return 1 + 0.1 * t - 0.3 * torch.tanh(s - 1.5)


def local_volatility(t: Any, x: Any) -> Any:
    return 0.02 + 0.01 * torch.tanh(10 * x + t)


def humped_volatilities(t: Any) -> Any:
    left = (t.new_tensor(TENOR[:-1]) - t).relu()
    return 0.15 + 0.2 * left * (-left).exp()


def fading_correlation(t: Any) -> Any:
    return t.new_tensor(CORRELATION) ** (1 + 2 * (t > 0.7))


def rising_curve(t: Any) -> Any:
    return 0.04 - 0.02 * torch.exp(-t)


def fading_volatility(t: Any, maturity: Any) -> Any:
    return 0.02 * torch.exp(-0.5 * (maturity - t))


def _factor(theta: Any, mu: Any, sigma: Any, x0: Any, t: Any = 1.5) -> Callable[..., p.Cir]:
    return partial(p.Cir, theta, mu, sigma, x0=x0, t=t)


_CIR_NAMES = ("theta", "mu", "sigma", "x0")
_TWO_FACTORS = {
    f"{label}_{name}": CIR[name] * scale for label, scale in (("x", 1), ("y", 0.5)) for name in _CIR_NAMES
}

HESTON_EXAMPLES = [
    *examples(p.Heston, HESTON, *HESTON_SCHEMES),
    *examples(p.Heston, HESTON, "qe", martingale_correction=False),
    *examples(p.Heston, HESTON, "exact", "euler", "reflected", pow="3/2"),
]

VOLATILITY = [
    *HESTON_EXAMPLES,
    *examples(
        p.HestonLog,
        {"b": 0.03, "kappa": 2.0, "theta": 0.06, "xi": 0.2, "rho": -0.6, "s0": 1.5, "v0": 0.05, **T},
        *HESTON_SCHEMES,
    ),
    *examples(p.DoubleHeston, DOUBLE, *HESTON_SCHEMES),
    *examples(
        p.MultifactorHeston, FACTORS | {"rho": [-0.6, 0.3], "mu": 0.03, "s0": 1.5, **T}, *HESTON_SCHEMES[:3]
    ),
    *examples(
        p.Heston2D,
        FACTORS | {"x0": [0.1, 0.5], "mu": [0.03, 0.01], "rho": [0.2, -0.6, 0.1, -0.1, -0.4, 0.3], **T},
        "qe",
        "euler",
        "reflected",
    ),
    *examples(p.HestonSlv, HESTON | {"eta": 0.7}, "qe", "euler", leverage=skew),
    Example(
        p.HestonSlv,
        HESTON | {"eta": 0.7} | LEVERAGE,
        {"leverage": Part("table", lambda *table: table, tuple(LEVERAGE))},
    ),
    Example(p.LocalVol, {"s0": 1.5, "r": 0.03, "q": 0.01, **T} | QUOTES, {"surface": SURFACE}),
    Example(
        p.LocalVol,
        {"s0": 1.5, "r": 0.03, "q": 0.01, **T} | QUOTES | DIVIDENDS,
        {"surface": SURFACE, "dividends": Part("cash", lambda *cash: cash, tuple(DIVIDENDS))},
    ),
    *examples(p.HestonHullWhite2F, HYBRID, "qe", "euler"),
    *examples(
        p.Sabr, {"alpha": 0.4, "beta": 0.6, "rho": -0.3, "f0": 1.5, "v0": 0.2, **T}, "lognormal", "euler"
    ),
    *examples(
        p.MultifactorSabr,
        {
            "knots": [0.4, 1.1],
            "beta": [0.6, 0.8, 0.3],
            "rho": [-0.3, 0.1, -0.5],
            "nu": [0.4, 0.2, 0.3],
            "f0": 1.5,
            "v0": 0.2,
            **T,
        },
        "lognormal",
        "euler",
        refused="knots t",
    ),
    *examples(
        p.Bergomi,
        {"nu": 0.8, "r": 0.03, "rho": -0.6, "v0": 0.2, "s0": 1.5, "kappa": 1.2, **T},
        "exact",
        "euler",
    ),
    *examples(p.TransformedOU, CORRELATED, "exact", "euler", transform="tanh"),
    *examples(p.TransformedOU, CORRELATED, transform="arctan"),
    *examples(p.VanEmmerich, CORRELATED, "euler", "beta"),
    *examples(p.TengSCP, CORRELATED, "euler"),
    *examples(p.HestonStochCorr, STOCHASTIC_CORRELATION, "qe", "euler"),
]

_CURVE = {"curve_discounts": [0.98, 0.97, 0.92], "curve_times": [0.56, 0.94, 2.1]}
_DISCOUNT_CURVE = Part("DiscountCurve", DiscountCurve, ("curve_times", "curve_discounts"))
RATES = [
    *examples(p.Vasicek, OU, "exact", "euler"),
    *examples(p.HoLee, {"sigma": 0.02, **T}, f_T=rising_curve),
    *examples(p.HoLee, {"sigma": 0.02, "theta": 0.01, "r0": 0.03, **T}),
    *examples(
        p.HullWhite, {"alpha": 0.8, "sigma": 0.02, "x0": 0.03, **T}, "exact", "euler", theta=rising_curve
    ),
    *examples(p.FittedHullWhite, {"alpha": 0.8, "sigma": 0.02, **_CURVE, **T}, curve=_DISCOUNT_CURVE),
    *examples(p.BlackKarasinski, {"theta": -2.0, "a": 0.8, "sigma": 0.3, "r0": 0.05, **T}, "exact", "euler"),
    *examples(
        p.CirPlusPlus,
        {"kappa": 1.5, "theta": 0.2, "sigma": 0.2, "x0": 0.3, **T},
        *SQUARE_ROOT,
        phi=rising_curve,
    ),
    *examples(p.Cheyette, {"kappa": 0.6, **T}, "frozen", "euler", f0=rising_curve, sigma=local_volatility),
    Example(
        p.Cheyette,
        {"kappa": 0.6, **T} | VOLATILITY_TABLE,
        {"f0": rising_curve, "sigma": Part("table", lambda *table: table, tuple(VOLATILITY_TABLE))},
    ),
    *examples(
        p.HullWhite2F,
        {"k": 0.03, "theta": 0.8, "sigma1": 0.02, "sigma2": 0.015, "rho": -0.4, "b": 0.3, "x0": 0.03, **T},
        "exact",
        "euler",
    ),
    *examples(
        p.FittedHullWhite2F,
        {"theta": 0.8, "sigma1": 0.02, "sigma2": 0.015, "rho": -0.4, "b": 0.3, **_CURVE, **T},
        curve=_DISCOUNT_CURVE,
    ),
    Example(
        p.Cir2F,
        _TWO_FACTORS | {"phi": -0.1},
        {label: Part("Cir", _factor, tuple(f"{label}_{name}" for name in _CIR_NAMES)) for label in "xy"},
    ),
    *examples(p.DuffieKan, AFFINE, "euler"),
    *examples(p.DuffieKan, GAUSSIAN_AFFINE, "exact", alpha=0.0, beta=0.0),
    *examples(
        p.DuffieKanJumpExp, AFFINE | {"lambda_": 2.0, "jump_scale": 0.05}, "euler", refused="lambda_ t"
    ),
    *examples(p.Adg, ADG, "exact", "euler", xn=2),
    *examples(p.Hjm, {"f0": 0.03, **T}, sigma=fading_volatility),
    *examples(p.Hjm, FREE_HJM),
    *examples(
        p.Lmm, {"l0": FORWARDS, "sigma": VOLATILITIES, "corr": CORRELATION}, *MARKET, tenor=TENOR, t=1.5
    ),
    *examples(
        p.Lmm,
        {"l0": [-0.004, 0.001, 0.01], "sigma": VOLATILITIES, "displacement": [0.02, 0.03, 0.02]},
        tenor=TENOR,
    ),
    *examples(p.Lmm, {"l0": FORWARDS}, tenor=TENOR, sigma=humped_volatilities, corr=fading_correlation),
    *examples(p.Bgm, {"lambda_": VOLATILITIES, "x0": FORWARDS, **T}, *MARKET, xn=3),
    *examples(
        p.Bgm, {"lambda_": VOLATILITIES, "x0": FORWARDS}, "predictor_corrector", xn=3, tenor=TENOR, t=1.5
    ),
    *examples(
        p.WuZhangD,
        WU_ZHANG
        | {
            "alpha": [1.0, 0.8, 1.2],
            "beta": [1.0, 1.5, 0.5],
            "nu": [0.4, 0.3, 0.2],
            "v0": [0.9, 1.0, 1.1],
            **T,
        },
        "qe",
        "euler",
        xn=3,
    ),
    *examples(
        p.WuZhangD,
        WU_ZHANG | {"alpha": 1.1, "beta": 1.0, "nu": 0.4, "v0": 0.9, "corr": CORRELATION},
        xn=3,
        tenor=TENOR,
        t=1.5,
    ),
    *examples(
        p.WuZhangD,
        WU_ZHANG | {"alpha": 1.1, "beta": 1.0, "nu": 0.4, "v0": 0.9},
        "euler",
        xn=3,
        tenor=TENOR,
        t=1.5,
    ),
]
