"""The inputs by which one launch goes on from a state. ``engine.ir._resumption`` has its program."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.ir._resumption import STATE
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.modelling._compiled import Compiled
from torch_tensor0.modelling._source import Walk
from torch_tensor0.sampling._state import State


class Start(NamedTuple):
    """The ``state`` from which a draw resumes, as a sampler takes it."""

    state: State
    inputs: Tables  # Its values, with the batch shape flattened, and the clock.
    first_step: int  # The step of the whole grid at which the random counter is 0.


def rows_of_paths(values: Tensor, first: int, count: int, copies: int) -> Tensor:
    """The rows of ``values`` for ``count`` paths from ``first`` on, if ``copies`` paths share each row.

    A path that has none, as the unused twin of an antithetic pair may, reads the nearest.
    """
    rows = values.shape[-2]
    if copies == 1 and first >= 0 and first + count <= rows:
        return values.narrow(-2, first, count)
    paths = torch.arange(first, first + count, device=values.device)
    # Unlike that of index_select, the gradient of indexing has a fixed order on CUDA.
    return values[..., (paths // copies).clamp(0, rows - 1), :]


def from_start(walk: Walk, draw: Draw, start: Start, compiled: Compiled) -> Walk:
    """The part of ``walk`` from the first step of ``start`` on, with the states of the paths of ``draw``."""
    state, skipped, variant = start.state, start.first_step, walk.values.variant
    if walk.inputs[STATE].shape[-1] * compiled.copies != compiled.state_rows:
        raise ValueError(
            f"{walk.values.owner}: start has {walk.inputs[STATE].shape[-1]} values for each path, but this "
            f"process carries {compiled.state_rows // compiled.copies}. Resume with the process that gave it."
        )
    first = draw.first_path * compiled.copies - state.first_path
    rows = rows_of_paths(walk.inputs[STATE], first, draw.m * compiled.copies, state.copies)
    rows = rows.reshape(*rows.shape[:-2], draw.m, compiled.state_rows)
    # Every step reads them, and faster if neighbouring paths lie together.
    rows = rows.mT.contiguous().mT.unsqueeze(-1)
    later = {
        name: walk.inputs[name][..., skipped:] for name in compiled.by_step if name not in variant.per_path
    }
    n = walk.n - skipped
    assert walk.columns is not None
    return walk._replace(
        inputs=walk.inputs | later | {STATE: rows.expand(*rows.shape[:-1], n - 1)},
        n=n,
        columns=[point - skipped for point in walk.columns],
    )
