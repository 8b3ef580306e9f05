"""Grids that several models share."""

import torch
from torch import Tensor

from torch_tensor0.engine.ir._compensation import needs_compensation
from torch_tensor0.engine.tracing._laws import needs_finer_uniforms
from torch_tensor0.modelling._source import Grid
from torch_tensor0.modelling._values import Values


class IncrementEnds(Grid):
    """The grid of noise that is its own result: the ends of ``n`` increments, ``t / n`` apart."""

    def times(self, values: Values) -> Tensor:
        return values.even_times(values.tensors["t"], 1, values.n)


class FineUniformsGrid(Grid):
    """The grid of a model with gamma or stable draws, whose tails need fine uniforms on a fine grid."""

    def needs_float64(self, n: int, dtype: torch.dtype) -> bool:
        return needs_finer_uniforms(n, dtype)


class UncompensatedGrid(Grid):
    """The grid of a step that is no sum, so that its rounding errors cannot be kept and given back."""

    def needs_float64(self, n: int, dtype: torch.dtype) -> bool:
        return needs_compensation(n, dtype)
