"""Stochastic processes. Each model is a :class:`Process`; docs/processes.md is the manual."""

from torch_tensor0.processes._chunks import Estimate
from torch_tensor0.processes._diffusions import Bm, Cir, Gbm, Ou
from torch_tensor0.processes._fractional_diffusions import Cfou, Fcir, Fgbm, FJacobi, Fou, FVasicek
from torch_tensor0.processes._fractional_noise import Cfbms, Cfgns, Fbm, Fgn, PairPaths
from torch_tensor0.processes._heston import Heston, HestonPaths
from torch_tensor0.processes._kernels import (
    ExponentialKernel,
    GammaKernel,
    Kernel,
    RlKernel,
    SumOfExponentials,
)
from torch_tensor0.processes._lfsm import Lfsm
from torch_tensor0.processes._process import Process
from torch_tensor0.processes._riemann_liouville import RlBlackScholes, RlFBm, RlFOU
from torch_tensor0.processes._rough_volatility import FBatesSvj, RlHeston, RoughBergomi, RoughHeston
from torch_tensor0.processes._surface import Fbs
from torch_tensor0.processes._volterra import GaussianPolynomialVolatility, Volterra, VolterraSquareRoot
from torch_tensor0.processes._volterra_sde import VolterraSde

__all__ = [
    "Bm",
    "Cfbms",
    "Cfgns",
    "Cfou",
    "Cir",
    "Estimate",
    "ExponentialKernel",
    "FBatesSvj",
    "FJacobi",
    "FVasicek",
    "Fbm",
    "Fbs",
    "Fcir",
    "Fgbm",
    "Fgn",
    "Fou",
    "GammaKernel",
    "GaussianPolynomialVolatility",
    "Gbm",
    "Heston",
    "HestonPaths",
    "Kernel",
    "Lfsm",
    "Ou",
    "PairPaths",
    "Process",
    "RlBlackScholes",
    "RlFBm",
    "RlFOU",
    "RlHeston",
    "RlKernel",
    "RoughBergomi",
    "RoughHeston",
    "SumOfExponentials",
    "Volterra",
    "VolterraSde",
    "VolterraSquareRoot",
]
