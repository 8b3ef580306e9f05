"""Brownian motion convolved with a power of time, by the hybrid scheme (Bennedsen et al. 2017)."""

import torch
from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._spectra import counting
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._family import Family
from torch_tensor0.modelling._source import Source, Table, Walk
from torch_tensor0.ops._library import native

MEMORY = Port("stream", "memory")
INVERSE_GAMMA = Port("param", "inverse_gamma", 1)


def power_differences(exponent: Tensor, cells: int) -> Tensor:
    """(k - 1)^exponent - k^exponent for k from 1 to ``cells``, without subtracting large powers."""
    a, k = exponent.unsqueeze(-1), counting(1, cells + 1, exponent)
    # A finite stand-in for the logarithm of 0 keeps the gradient finite.
    return (a * k.log()).exp() * (a * k.reciprocal().neg().log1p().clamp(min=-1e4)).expm1()


def hurst_taps(n: int, *, hurst: Tensor) -> Tables:
    """The table ``taps``: -(H + 1/2) times the means of s^(H - 1/2) on unit cells."""
    return {"taps": power_differences(hurst + 0.5, n - 1)}


def inverse_gamma(*, hurst: Tensor) -> Tables:
    return {"inverse_gamma": (-torch.lgamma(hurst + 0.5)).exp().unsqueeze(-1)}


def power_law_step(
    family: Family, hurst: Expr, t: Expr, memory: Expr, scale: Expr | float
) -> tuple[Expr, Expr]:
    """The step's Brownian normal, and the integral of ``scale`` (t - s)^(H - 1/2) dW after the step.

    These must be the model's first draws, since ``memory`` is made of the normals of site 0.
    """
    driver = family.normal()
    size = scale * family.step_size(t) ** hurst / (hurst + 0.5)
    return driver, -size * memory + size * (0.5 - hurst) / (2 * hurst).sqrt() * family.normal()


class Convolved(Table):
    """Makes the stream ``memory``: the table ``taps`` convolved with the model's first normals."""

    most_points = native.LONGEST_TRANSFORM // 2

    def streams(self, walk: Walk, draw: Draw) -> Tables:
        return {"memory": draw.convolved_normals(walk.inputs["taps"])}

    def scratch(self, walk: Walk) -> int:
        return 2 * walk.n


def power_law_memory() -> Source:
    """The source of the ``memory`` that ``power_law_step`` takes, for the parameter ``hurst``."""
    return Convolved(hurst_taps, ("hurst",), MEMORY)
