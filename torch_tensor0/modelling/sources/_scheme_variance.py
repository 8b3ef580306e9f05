"""The variance that a scheme gives the Riemann-Liouville process after each step, as a share of the true one.

An exponential of the process keeps its mean only if it is compensated by the variance that was drawn.
"""

import math

import torch
from torch import Tensor

from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._spectra import counting
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.modelling._source import Source, Table
from torch_tensor0.modelling.sources._kernels import lift_tables
from torch_tensor0.modelling.sources._power_law import power_differences

_SHARE = Port("curve", "variance_share")


def _hybrid_share(n: int, *, hurst: Tensor) -> Tables:
    """The share of variance under the hybrid scheme, which takes the kernel's mean on each older step."""
    power = 2 * hurst.unsqueeze(-1)
    squares = power_differences(hurst + 0.5, n - 1).square().cumsum(-1)
    drawn = (4 * power * squares + (1 - power) ** 2) / (1 + power) ** 2
    return {_SHARE.name: drawn / counting(1, n, hurst) ** power}


def _lift_share(count: int, n: int, *, hurst: Tensor, t: Tensor) -> Tables:
    """The share of variance under the lift, which takes ``count`` exponentials on all older steps."""
    tables = lift_tables("rl", count, n, t=t, hurst=hurst)
    h = (t / max(n - 1, 1)).unsqueeze(-1)
    # The weight at the lag a * side + b is a product of two small tables, and no table has n * count entries.
    side = math.isqrt(n) + 1
    exponents = (1 + tables["decays"]).clamp(min=1e-30).log().unsqueeze(-2) * counting(0, side, t)[:, None]
    weights = (tables["gains"].unsqueeze(-2) * (side * exponents).exp()) @ exponents.exp().mT
    older = torch.nn.functional.pad(weights.flatten(-2).square().cumsum(-1), (1, 0))[..., : n - 1]
    mean, residual = tables["first_cell"][..., 1:2], tables["first_cell"][..., 2:]
    power = 2 * hurst.unsqueeze(-1)
    true = (h * counting(1, n, t)) ** power / (power * (2 * torch.lgamma(power / 2 + 0.5)).exp())
    return {_SHARE.name: (h * (older + mean * mean) + residual * residual) / true}


def variance_share(degree: int | None = None) -> Source:
    """The source of the curve ``variance_share``, for a lift of this ``degree``, or the hybrid scheme."""
    if degree is None:
        return Table(_hybrid_share, ("hurst",), _SHARE)
    return Table(_lift_share, ("hurst", "t"), _SHARE, settings=(degree,))
