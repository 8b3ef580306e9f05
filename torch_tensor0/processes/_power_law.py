"""Brownian motion convolved with a power of time, by the hybrid scheme (Bennedsen et al. 2017)."""

from typing import Any

import torch
from torch import Tensor

from torch_tensor0.engine._draw import Draw
from torch_tensor0.engine._expr import Expr
from torch_tensor0.engine._family import Family
from torch_tensor0.engine._program import Port
from torch_tensor0.engine._spectra import counting
from torch_tensor0.engine._tables import Tables
from torch_tensor0.processes._pipeline import Pipeline

POWER_LAW_PORTS = (Port("stream", "memory"), Port("param", "unseen", 1))


def cell_means(power: Tensor, cells: int) -> Tensor:
    """The mean of s^power over each of (0, 1), (1, 2) and so on, without subtracting large powers."""
    a, k = (power + 1).unsqueeze(-1), counting(2, cells + 1, power)
    later = -(a * k.log()).exp() * (a * (-1 / k).log1p()).expm1()
    return (torch.nn.functional.pad(later, (1, 0), value=1.0) / a)[..., :cells]


def power_law_tables(n: int, power: Tensor, t: Tensor, scale: Tensor | float = 1.0) -> Tables:
    """For the integral of ``scale`` (t - s)^power dW."""
    size = (scale * ((power + 0.5) * (t / max(n - 1, 1)).log()).exp()).unsqueeze(-1)
    unseen = -power / ((power + 1) * (2 * power + 1).sqrt())
    return {"taps": size * cell_means(power, n - 1), "unseen": size * unseen.unsqueeze(-1)}


def riemann_liouville_tables(n: int, *, hurst: Tensor, t: Tensor) -> Tables:
    return power_law_tables(n, hurst - 0.5, t, (-torch.lgamma(hurst + 0.5)).exp())


def power_law_step(family: Family, inputs: dict[str, Any]) -> tuple[Expr, Expr]:
    """The step's Brownian normal, and the integral after the step. It must make the model's first draws."""
    driver = family.normal()
    return driver, inputs["memory"] + inputs["unseen"][0] * family.normal()


class Convolved(Pipeline):
    """If its tables have taps, its stream is their convolution with the normals of the model's first draw."""

    def _is_convolved(self) -> bool:
        return True

    def _streams(self, inputs: Tables, draw: Draw) -> Tables:
        return (
            {"memory": draw.convolved(draw.normals(self.n - 1), inputs["taps"])}
            if self._is_convolved()
            else {}
        )

    def _scratch_values(self, columns: list[int] | None) -> int:
        return 2 * self.n if self._is_convolved() else 0
