"""One example of every model that has memory, and of each of its schemes."""

import pytest
import torch

from support.models import EXAMPLES, Example
from torch_tensor0 import processes as p


class KernelExample(Example):
    """Its values begin with those of its kernel, and a vector is spelt out entry by entry."""

    def build(self, n=19, **overrides):
        given = self.values | self.options | overrides
        for vector in ("nodes", "weights", "coefficients"):
            if entries := [given.pop(name) for name in list(given) if name.startswith(vector)]:
                given[vector] = entries
        kind = getattr(p, given.pop("kind"))
        kernel = kind(
            **{
                name: given.pop(name)
                for name in list(given)
                if name in KERNELS[kind.__name__] or name in ("nodes", "weights")
            }
        )
        functions = {"drift": drift, "diffusion": diffusion} if self.model is p.VolterraSde else {}
        return self.model(kernel, n=n, **(functions | given))


def drift(t, x):
    return torch.sin(t) - x


def diffusion(t, x):
    return 0.3 * (1 + x * x).sqrt()


KERNELS = {
    "RlKernel": {"hurst": 0.2},
    "GammaKernel": {"hurst": 0.2, "lambda_": 0.7},
    "ExponentialKernel": {"beta": 0.8, "c": 1.2},
    "SumOfExponentials": {"nodes0": 0.1, "nodes1": 4.0, "weights0": 0.5, "weights1": 1.0},
}
NOISE = {"hurst": 0.3, "t": 1.5}
REVERTING = NOISE | {"theta": 1.5, "mu": 0.6, "sigma": 0.2, "x0": 0.5}
VARIANCE = {"kappa": 1.5, "theta": 0.3, "v0": 0.5, "t": 1.5}
ROUGH = VARIANCE | {"hurst": 0.2, "rho": -0.6, "mu": 0.03, "s0": 1.5}
JUMPS = {"xi": 0.1, "lambda_": 2.0, "nu": -0.1, "omega": 0.2}
POLYNOMIAL = {"coefficients0": 0.1, "coefficients1": 0.5, "coefficients2": 0.2, "t": 1.5}

MEMORY_EXAMPLES = [
    *(Example(model, NOISE, {}) for model in (p.Fgn, p.Fbm, p.RlFBm)),
    *(Example(model, NOISE | {"rho": -0.4}, {}) for model in (p.Cfgns, p.Cfbms)),
    *(Example(model, REVERTING, {}) for model in (p.Fou, p.Fcir)),
    Example(p.FVasicek, REVERTING, {"scheme": "euler"}),
    Example(p.Fcir, REVERTING | {"hurst": 0.7}, {"scheme": "euler", "use_sym": True}),
    Example(p.Cfou, NOISE | {"lambda_": 0.8, "omega": 3.0, "a": 0.5, "x1_0": 0.2, "x2_0": -0.1}, {}),
    Example(p.Fgbm, NOISE | {"mu": 0.1, "sigma": 0.3, "x0": 2.0}, {"wick": True}),
    Example(p.FJacobi, NOISE | {"alpha": 1.0, "beta": 3.0, "sigma": 0.2, "x0": 0.4}, {}),
    Example(p.Lfsm, {"alpha": 1.8, "beta": 0.3, "hurst": 0.8, "scale": 0.5, "x0": 0.2, "t": 1.5}, {}),
    Example(p.RlFOU, NOISE | {"kappa": 1.0, "mu": 0.3, "sigma": 0.4, "x0": 0.1}, {"scheme": "convolution"}),
    Example(p.RlBlackScholes, NOISE | {"s0": 1.5, "r": 0.03, "sigma": 0.2}, {"degree": 5}),
    Example(p.RoughBergomi, NOISE | {"nu": 1.0, "r": 0.03, "rho": -0.7, "v0": 0.2, "s0": 1.5}, {}),
    Example(p.RoughHeston, ROUGH | {"nu": 0.1}, {}),
    Example(p.RlHeston, ROUGH | {"sigma": 0.1}, {"scheme": "euler", "degree": 4}),
    Example(p.FBatesSvj, ROUGH | JUMPS, {"scheme": "euler", "degree": 4}),
    *(
        Example(p.Volterra, {"param": 0.7, "t": 1.5}, {"kernel": k})
        for k in ("fbm", "power_law", "exponential")
    ),
    KernelExample(p.VolterraSde, KERNELS["RlKernel"] | {"x0": 0.3, "t": 1.5}, {"kind": "RlKernel"}),
    KernelExample(
        p.VolterraSde, KERNELS["ExponentialKernel"] | {"x0": 0.3, "t": 1.5}, {"kind": "ExponentialKernel"}
    ),
    KernelExample(
        p.VolterraSquareRoot,
        KERNELS["SumOfExponentials"] | VARIANCE | {"nu": 0.1},
        {"kind": "SumOfExponentials", "scheme": "euler"},
    ),
    KernelExample(
        p.GaussianPolynomialVolatility, KERNELS["GammaKernel"] | POLYNOMIAL, {"kind": "GammaKernel"}
    ),
    Example(p.Fbs, {"hurst": 0.6, "r": 1.5}, {"m": 3}),
]

memory_examples = pytest.mark.parametrize("example", MEMORY_EXAMPLES, ids=str)
examples_of_all_kinds = pytest.mark.parametrize("example", EXAMPLES + MEMORY_EXAMPLES, ids=str)
