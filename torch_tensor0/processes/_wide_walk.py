"""Processes that walk a very long grid in float64, where compensated sums are not enough for float32."""

import torch
from torch import Tensor

from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._laws import needs_finer_uniforms
from torch_tensor0.processes._process import Process
from torch_tensor0.sampling._chunks import within_budget


class WideWalk(Process):
    """Its results are rounded to the dtype of the process. Both dtypes see the same noise."""

    def _walks_in_float64(self) -> bool:
        return needs_finer_uniforms(self.n, self.dtype)

    def _only_declares(self) -> bool:
        model = type(self)
        is_bare = model._tables is Process._tables and model._sample is Process._sample
        return is_bare and not self._walks_in_float64()

    def _sample_within_budget(
        self, inputs: Tables, batch: torch.Size, draw: Draw, columns: list[int] | None
    ) -> list[Tensor]:
        if not self._walks_in_float64():
            return self._sample(inputs, draw, columns)
        wide, stored = {name: value.double() for name, value in inputs.items()}, self._path_values(columns)

        def sample(part: Draw) -> list[Tensor]:
            outputs = self._sample(wide, part._replace(dtype=torch.float64), columns)
            return [output.to(draw.dtype) for output in outputs]

        return within_budget(sample, draw, batch, 2 * stored, stored)
