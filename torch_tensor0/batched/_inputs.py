"""The inputs through which a kernel reads the tensors that the functions captured."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.tracing._formula import Formula
from torch_tensor0.modelling._variant import CONTEXT

# The times of the two stages of each step, by which a formula tells which of them it is called for.
STAGE_TIMES = "stage_times_by_step"


def ports_of(formula: Formula) -> tuple[Port, ...]:
    """The ports for the parameters of ``formula``, whose names say how they vary."""
    return tuple(
        Port("stream" if "by_path" in name else "curve" if "by_step" in name else "param", name, width)
        for name, (width,) in zip(formula.parameters, formula.shapes, strict=True)
    )


class Kind(NamedTuple):
    """Captured tensors of one kind lie one after another in one input."""

    by_path: bool
    by_step: bool
    is_trained: bool  # A kernel takes the gradient of a whole input, or of none of it.


class Input(NamedTuple):
    """One input. What changes by step is there once for each stage of the scheme."""

    kind: Kind
    members: tuple[int, ...]  # The numbers of its captured tensors.
    pitches: tuple[int, ...]  # Of each: the entries from one path to the next, or 0.
    sizes: tuple[int, ...]  # Of each, on one path.

    @property
    def name(self) -> str:
        return "_".join([CONTEXT, *[field for field, holds in self.kind._asdict().items() if holds]])

    @property
    def width(self) -> int:
        """The entries on one path and at one stage."""
        return sum(self.sizes)

    def packed(self, tensors: Sequence[Tensor], paths: int, dtype: torch.dtype) -> Tensor:
        """The value of the input. If it changes by step, ``tensors`` begin with the axes stage and step."""
        front = tuple(tensors[0].shape[:2]) if self.kind.by_step else ()
        if self.kind.by_path:
            tensors = [
                tensor.reshape(*front, -1, paths, pitch).transpose(-3, -2)
                for tensor, pitch in zip(tensors, self.pitches, strict=True)
            ]
            front = (*front, paths)
        rows = [tensor.reshape(*front, -1) for tensor in tensors]
        joined = (torch.cat(rows, -1) if len(rows) > 1 else rows[0]).to(dtype)
        return joined.movedim((0, 1), (-3, -1)).flatten(-3, -2) if self.kind.by_step else joined
