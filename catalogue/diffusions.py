"""Diffusions, noises and series."""

from typing import Any

from catalogue.example import Part, examples
from torch_tensor0 import processes as p

T = {"t": 1.5}
GBM = {"mu": 0.05, "sigma": 0.25, "x0": 2.0, **T}
OU = {"theta": 1.5, "mu": 0.3, "sigma": 0.4, "x0": -0.2, **T}
CIR = {"theta": 1.5, "mu": 0.2, "sigma": 0.3, "x0": 0.3, **T}
CORRELATION = [[1.0, 0.5, -0.2], [0.5, 1.0, 0.3], [-0.2, 0.3, 1.0]]
GENERATOR = [[-3.0, 2.0, 1.0], [1.5, -2.0, 0.5], [0.0, 4.0, -4.0]]
NON_LINEAR = {
    "am1": 0.05,
    "a0": 0.1,
    "a1": 0.2,
    "a2": -0.5,
    "b0": 0.01,
    "b1": 0.03,
    "b2": 0.02,
    "b3": 1.5,
    "x0": 0.8,
    **T,
}
WISHART = {
    "alpha": 6.0,
    "b": [[-0.8, 0.2], [-0.1, -0.5]],
    "a": [[0.3, 0.1], [0.05, 0.2]],
    "x0": [[0.5, 0.1], [0.1, 0.3]],
    **T,
}
SQUARE_ROOT = ("exact", "qe", "euler", "reflected")
GARCH = {"omega": 0.1, "alpha": [0.1, 0.05], "beta": [0.4, 0.25]}
SEASONAL = {
    "non_seasonal_ar_coefs": [0.4],
    "non_seasonal_ma_coefs": [0.3],
    "seasonal_ar_coefs": [0.2],
    "seasonal_ma_coefs": [-0.4],
    "sigma": 0.1,
}


def reverting(t: Any, x: Any, k: Any) -> Any:
    return -k * x


def hyperbolic(t: Any, x: Any, k: Any) -> Any:
    return 0.3 * (1 + x * x).sqrt()


DIFFUSIONS = [
    *examples(p.Gbm, GBM, "exact", "euler"),
    *examples(p.GbmLog, {"r": 0.05, "r_f": 0.02, "sigma": 0.25, "s0": 2.0, **T}, "exact", "euler"),
    *examples(p.GbmIh, {"mu": 0.05, "sigmas": 0.25, "x0": 2.0, **T}, "exact", "euler", sigma=0.1),
    *examples(p.DisplacedDiffusion, GBM | {"beta": 0.5}, "exact", "euler"),
    *examples(
        p.MultiGbm,
        {"mu": [0.05, 0.02, -0.01], "sigma": [0.2, 0.3, 0.1], "rho": CORRELATION, "x0": [1.0, 2.0, 1.5], **T},
        "exact",
        "euler",
    ),
    *examples(
        p.RegimeSwitchingDiffusion,
        {"mu": 0.05, "q_matrix": GENERATOR, "vols": [0.1, 0.3, 0.6], "s0": 2.0, **T},
        "grid",
        "exact",
        "euler",
        refused="q_matrix t",
        initial_state=1,
    ),
    *examples(p.LinearSDE, {"a": 0.3, "b": -0.5, "c": 0.3, "x0": 1.0, **T}, "splitting", "euler"),
    *examples(p.Cev, GBM | {"gamma": 0.6}, "exact", "euler"),
    *examples(p.Ou, OU, "exact", "euler"),
    *examples(
        p.FouqueOU2D,
        {"kappa": 1.0, "theta": 0.3, "epsilon": 0.4, "alpha": -0.2, "x0": 0.1, "y0": 0.5, **T},
        "exact",
        "euler",
    ),
    *examples(p.Cir, CIR, *SQUARE_ROOT),
    *examples(p.SquaredBessel, {"delta": 3.0, "x0": 9.0, **T}, *SQUARE_ROOT),
    *examples(p.Bessel, {"delta": 3.0, "x0": 4.0, **T}, *SQUARE_ROOT),
    *examples(p.RadialOU, {"kappa": 1.0, "sigma": 0.3, "x0": 0.8, **T}, *SQUARE_ROOT[:3]),
    *examples(p.ThreeHalf, {"kappa": 1.5, "mu": 0.4, "sigma": 0.3, "x0": 0.6, **T}, "exact", "euler"),
    *examples(p.FellerRoot, {"theta1": 0.8, "theta2": 1.2, "theta3": 0.3, "x0": 0.6, **T}, "exact", "euler"),
    *examples(p.Ckls, {"theta1": 0.5, "theta2": -1.0, "theta3": 0.2, "theta4": 0.8, "x0": 0.7, **T}, "euler"),
    *examples(p.Jacobi, {"alpha": 0.8, "beta": 2.0, "sigma": 0.3, "x0": 0.5, **T}, "euler", "beta"),
    *examples(p.Kimura, {"a": 0.5, "sigma": 0.2, "x0": 0.4, **T}, "euler"),
    *examples(
        p.FellerLogistic, {"kappa": 0.8, "theta": 1.5, "sigma": 0.2, "x0": 1.0, **T}, "euler", "reflected"
    ),
    *examples(p.Verhulst, {"r": 1.0, "k": 1.5, "sigma": 0.3, "x0": 0.5, **T}, "splitting", "euler"),
    *examples(p.Logistic, {"a": 0.7, "b": 0.3, "x0": 0.5, **T}, "splitting", "euler"),
    *examples(p.Gompertz, {"a": 0.5, "b": 0.8, "sigma": 0.3, "x0": 0.5, **T}, "exact", "euler"),
    *examples(
        p.Quadratic,
        {"alpha": 0.2, "beta": 0.3, "gamma": -0.5, "sigma": 0.3, "x0": 0.5, **T},
        "splitting",
        "euler",
    ),
    *examples(p.Pearson, {"kappa": 1.0, "mu": 0.3, "a": 0.1, "b": 0.02, "c": 0.05, "x0": 0.5, **T}, "euler"),
    *examples(p.ModifiedCIR, {"kappa": 1.0, "sigma": 0.4, "x0": -0.5, **T}, "lamperti", "euler"),
    *examples(p.Hyperbolic, {"kappa": 1.0, "sigma": 0.4, "x0": 0.5, **T}, "euler"),
    *examples(
        p.Hyperbolic2,
        {"beta": 0.5, "gamma": 2.0, "delta": 0.7, "mu": 0.3, "sigma": 0.6, "x0": 0.5, **T},
        "euler",
    ),
    *examples(p.AitSahalia, NON_LINEAR, "implicit", "euler"),
    *examples(p.NonLinearSDE, NON_LINEAR, "implicit", "euler"),
    *examples(p.Wishart, WISHART, "exact", "euler"),
    *examples(
        p.Sde,
        {"k": 1.5, "x0": 0.8, **T},
        "euler",
        "tamed",
        "implicit",
        "milstein",
        "heun",
        "srk2",
        "srk4",
        drift=Part("reverting", lambda: reverting),
        diffusion=Part("hyperbolic", lambda: hyperbolic),
        params=Part("k", lambda k: {"k": k}, ("k",)),
    ),
]

SERIES = [
    *examples(p.Wn, {"mean": 0.3, "std_dev": 0.5}),
    *examples(p.Gn, T),
    *examples(p.Cgns, {"rho": -0.4, **T}),
    *examples(p.Mcgns, {"rho": CORRELATION, **T}),
    *examples(p.Bm, T),
    *examples(p.Cbms, {"rho": -0.4, **T}),
    *examples(p.BrownianBridge, {"sigma": 0.5, "x0": 0.2, "xt": 1.0, **T}),
    *examples(p.ARp, {"phi": [0.5, 0.2], "sigma": 0.5, "x0": [1.0, -0.5]}),
    *examples(p.MAq, {"theta": [0.5, -0.3], "sigma": 0.5}),
    *examples(p.Arima, {"ar_coefs": [0.5], "ma_coefs": [0.3, 0.1], "sigma": 0.2}, d=1),
    *examples(p.Sarima, SEASONAL, d=0, d_seasonal=1, s=3),
    *examples(p.Arch, {"omega": 0.1, "alpha": [0.3, 0.2]}),
    *examples(p.Garch, GARCH),
    *examples(p.Garch, GARCH | {"beta": [0.6, 0.25], "df": 6.0, "h0": 0.5}, return_variance=True),
    *examples(p.GjrGarch, GARCH | {"gamma_": [0.1, -0.02]}),
    *examples(p.Agarch, GARCH | {"delta": [0.3, -0.1]}),
    *examples(p.Egarch, GARCH | {"gamma_": [-0.2, 0.05]}),
    *examples(p.Egarch, GARCH | {"gamma_": [-0.2, 0.05], "df": 6.0, "h0": 0.5}, return_variance=True),
]
