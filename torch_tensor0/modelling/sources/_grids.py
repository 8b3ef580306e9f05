"""Grids that several models share."""

import torch
from torch import Tensor

from torch_tensor0.engine.ir._compensation import needs_compensation
from torch_tensor0.engine.tracing._domain import Condition
from torch_tensor0.engine.tracing._laws import needs_finer_uniforms
from torch_tensor0.modelling._source import Grid
from torch_tensor0.modelling._values import Values
from torch_tensor0.modelling._variant import GRID


class IncrementEnds(Grid):
    """The grid of noise that is its own result: the ends of ``n`` increments, ``t / n`` apart."""

    def times(self, values: Values) -> Tensor:
        return values.even_times(values.tensors["t"], 1, values.n)


class EitherWayGrid(Grid):
    """The grid of a model whose ``times`` may start anywhere, and may fall. Its steps are then negative."""

    order = Condition(
        (GRID,),
        "(the argument times) must be finite, and either rise or fall throughout",
        lambda grid: ((grid.diff() > 0).all(-1) | (grid.diff() < 0).all(-1)) & grid.isfinite().all(-1),
        is_whole=True,
    )


class FineUniformsGrid(Grid):
    """The grid of a model with gamma or stable draws, whose tails need fine uniforms on a fine grid."""

    def needs_float64(self, n: int, dtype: torch.dtype) -> bool:
        return needs_finer_uniforms(n, dtype)


class UncompensatedGrid(Grid):
    """The grid of a step that is no sum, so that its rounding errors cannot be kept and given back."""

    def needs_float64(self, n: int, dtype: torch.dtype) -> bool:
        return needs_compensation(n, dtype)
