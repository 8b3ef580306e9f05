"""Nudges for values that come with each path, and are no draws. See ``ir._nudges``."""

import torch
from torch import Tensor

from torch_tensor0.engine.ir._nudges import step_from


def nudged_by_rank(rows: Tensor, nudge: int) -> Tensor:
    """``rows``, one for each path, with each entry moved a few places along its sorted column.

    That is the nudge of a uniform draw, if a column is taken for a sample of its own quantiles. Values that
    lie close together then move little, and those that many paths share do not move.
    """
    ordered, paths = rows.sort(dim=-2, stable=True)
    count = rows.shape[-2]
    ranks = torch.arange(count, dtype=torch.float64, device=rows.device)[:, None]
    levels = (ranks + 0.5) / count
    uniforms = (paths.double() * (nudge**2 + 1) ** 0.5).frac()  # The roots of 2, 5 and 10 share no period.
    moved = (ranks + count * 2 * levels * (1 - levels) * step_from(uniforms)).clamp(0, count - 1)
    low, high = (ordered.gather(-2, rank.long()) for rank in (moved.floor(), moved.ceil()))
    between = low.lerp(high, moved.frac().to(rows.dtype))
    return rows.scatter(-2, paths, low.where(low == high, between))  # Equal values may be infinite.
