"""Stochastic processes. Each class is a :class:`Process`; docs/processes.md is the manual."""

from torch_tensor0.processes._chunks import Estimate
from torch_tensor0.processes._diffusions import Bm, Cir, Gbm, Ou
from torch_tensor0.processes._heston import Heston, HestonPaths
from torch_tensor0.processes._process import Process

__all__ = ["Bm", "Cir", "Estimate", "Gbm", "Heston", "HestonPaths", "Ou", "Process"]
