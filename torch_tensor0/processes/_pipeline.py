"""Processes that make tensors of noise on the way to their paths."""

from typing import ClassVar

import torch
from torch import Tensor

from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.ops._library import native
from torch_tensor0.processes._process import Process
from torch_tensor0.sampling._chunks import within_budget


class Pipeline(Process):
    """Its streams are scratch, so it makes them for as many paths at a time as the budget allows."""

    _most_points: ClassVar[int] = native.LONGEST_TRANSFORM // 2

    def _streams(self, inputs: Tables, draw: Draw) -> Tables:
        """The program's inputs that have a value for each path and step."""
        return {}

    def _scratch_values(self, columns: list[int] | None) -> int:
        """The most values that one path holds at once in streams and in their gradients."""
        return 0

    def _sample(self, inputs: Tables, draw: Draw, columns: list[int] | None) -> list[Tensor]:
        return super()._sample({**inputs, **self._streams(inputs, draw)}, draw, columns)

    def _sample_within_budget(
        self, inputs: Tables, batch: torch.Size, draw: Draw, columns: list[int] | None
    ) -> list[Tensor]:
        values = self._scratch_values(columns)
        if values == 0:
            return self._sample(inputs, draw, columns)
        return within_budget(
            lambda part: self._sample(inputs, part, columns), draw, batch, values, self._path_values(columns)
        )

    def _needs_gradients(self) -> bool:
        return torch.is_grad_enabled() and any(value.requires_grad for value in self._values().values())


def nan_unless(valid: Tensor) -> Tensor:
    """A factor that spreads to values and gradients alike."""
    return torch.where(valid, 1.0, torch.nan)
