"""Fractional, rough and Volterra processes."""

from typing import Any

import torch

from catalogue.diffusions import T
from catalogue.example import Example, Part, examples
from torch_tensor0 import processes as p

KERNELS = {
    "RlKernel": {"hurst": 0.2},
    "GammaKernel": {"hurst": 0.2, "lambda_": 0.7},
    "ExponentialKernel": {"beta": 0.8, "c": 1.2},
    "SumOfExponentials": {"nodes": [0.1, 4.0], "weights": [0.5, 1.0]},
}
NOISE = {"hurst": 0.3, **T}
REVERTING = NOISE | {"theta": 1.5, "mu": 0.6, "sigma": 0.2, "x0": 0.5}
VARIANCE = {"kappa": 1.5, "theta": 0.3, "v0": 0.5, **T}
ROUGH = VARIANCE | {"hurst": 0.2, "rho": -0.6, "mu": 0.03, "s0": 1.5}
JUMPS = {"xi": 0.1, "lambda_": 2.0, "nu": -0.1, "omega": 0.2}


def drift(t: Any, x: Any) -> Any:
    return torch.sin(t) - x


def diffusion(t: Any, x: Any) -> Any:
    return 0.3 * (1 + x * x).sqrt()


def with_kernel(
    model: type, kind: str, values: dict[str, Any], *schemes: str, **options: Any
) -> list[Example]:
    kernel = Part(kind, getattr(p, kind), tuple(KERNELS[kind]))
    return examples(model, KERNELS[kind] | values, *schemes, kernel=kernel, **options)


def volterra_sde(kind: str) -> Example:
    return with_kernel(p.VolterraSde, kind, {"x0": 0.3, **T}, drift=drift, diffusion=diffusion)[0]


MEMORY = [
    *examples(p.Fgn, NOISE),
    *examples(p.Fbm, NOISE),
    *examples(p.Cfgns, NOISE | {"rho": -0.4}),
    *examples(p.Cfbms, NOISE | {"rho": -0.4}),
    *examples(p.Fou, REVERTING, "exponential", "euler"),
    *examples(p.FVasicek, REVERTING, "exponential", "euler"),
    *examples(p.Fcir, REVERTING, "implicit"),
    *examples(p.Fcir, REVERTING | {"hurst": 0.7}, "euler", use_sym=True),
    *examples(p.Cfou, NOISE | {"lambda_": 0.8, "omega": 3.0, "a": 0.5, "x1_0": 0.2, "x2_0": -0.1}),
    *examples(p.Fgbm, NOISE | {"mu": 0.1, "sigma": 0.3, "x0": 2.0}, wick=True),
    *examples(p.FJacobi, NOISE | {"alpha": 1.0, "beta": 3.0, "sigma": 0.2, "x0": 0.4}),
    *examples(p.Lfsm, {"alpha": 1.8, "beta": 0.3, "hurst": 0.8, "scale": 0.5, "x0": 0.2, **T}),
    *examples(p.RlFBm, NOISE, "lift", "convolution"),
    *examples(p.RlFOU, NOISE | {"kappa": 1.0, "mu": 0.3, "sigma": 0.4, "x0": 0.1}, "lift", "convolution"),
    *examples(p.RlBlackScholes, NOISE | {"s0": 1.5, "r": 0.03, "sigma": 0.2}, "lift", degree=5),
    *examples(p.RlBlackScholes, NOISE | {"s0": 1.5, "r": 0.03, "sigma": 0.2}, "convolution"),
    *examples(p.RoughBergomi, NOISE | {"nu": 1.0, "r": 0.03, "rho": -0.7, "v0": 0.2, "s0": 1.5}),
    *examples(p.RoughHeston, ROUGH | {"nu": 0.1}, "implicit", "euler"),
    *examples(p.RlHeston, ROUGH | {"sigma": 0.1}, "implicit", "euler", degree=4),
    *examples(p.FBatesSvj, ROUGH | JUMPS, "implicit", "euler", refused="lambda_ t", degree=4),
    *(
        Example(p.Volterra, {"param": 0.7, **T}, {"kernel": kernel})
        for kernel in ("fbm", "power_law", "exponential")
    ),
    volterra_sde("RlKernel"),
    volterra_sde("ExponentialKernel"),
    *with_kernel(p.VolterraSquareRoot, "SumOfExponentials", VARIANCE | {"nu": 0.1}, "implicit", "euler"),
    *with_kernel(p.GaussianPolynomialVolatility, "GammaKernel", {"coefficients": [0.1, 0.5, 0.2], **T}),
    *examples(p.Fbs, {"hurst": 0.6, "r": 1.5}, m=3),
]
