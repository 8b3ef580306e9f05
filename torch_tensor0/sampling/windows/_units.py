"""Finds the decisions that lie on one boundary in different units, as ``x > 105`` and ``x / 100 > 1.05`` do.

Near that boundary their gaps are proportional. They may be so on some paths only, as those of a minimum and
of one of its terms are. So a pair shows as a ratio that several of the paths nearest to the boundary share.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tensor0.ops._modes import is_readable
from torch_tensor0.sampling.windows._gaps import GapKey, Placed, Sample, is_zero

# Of so many paths next to a boundary, so many must have ratios whose logarithms agree this closely.
_NEAREST, _AGREEING, _AGREEMENT = 32, 5, 0.005
# Those paths lie within so many widths of both boundaries.
_REACH = 4
# So many decisions look for their partners at once.
_BLOCK = 256


class Units(NamedTuple):
    """For each decision, an earlier one on its boundary or else itself, and the ratio of their gaps."""

    partner: Tensor
    ratio: Tensor  # The partner's over its own.


def units_of(samples: dict[GapKey, Sample], windows: dict[GapKey, Placed]) -> Units | None:
    """The units of the decisions with these ``windows``, or None if no two are known to share a boundary."""
    if len({site for site, _ in windows}) < 2:
        return None
    gaps = torch.cat([samples[key].values.reshape(-1, samples[key].values.shape[-1]) for key in windows])
    if gaps.shape[1] < _AGREEING:
        return None
    widths = torch.cat([own.window.above.maximum(own.window.below).flatten() for own in windows.values()])
    units = _pairs(gaps, widths)
    themselves = torch.arange(len(gaps), device=gaps.device)
    return None if is_readable(gaps) and torch.equal(units.partner, themselves) else units


def _pairs(gaps: Tensor, widths: Tensor) -> Units:
    """The ``Units`` of decisions with these ``widths``, each with a row of ``gaps``."""
    distances = gaps.abs() / widths[:, None]
    distances = distances.where((distances < _REACH) & ~is_zero(gaps), math.inf)
    rows = torch.arange(len(gaps), device=gaps.device)
    blocks = [_pairs_for(block, gaps, distances) for block in rows.split(_BLOCK)]
    return Units(*map(torch.cat, zip(*blocks, strict=True)))


def _pairs_for(rows: Tensor, gaps: Tensor, distances: Tensor) -> Units:
    """The units of the decisions in these ``rows``. Each tries the one that is most often as near."""
    nearest, paths = distances[rows].topk(min(_NEAREST, gaps.shape[1]), largest=False)
    # Paths on one atom agree in any ratio.
    is_counted = nearest.isfinite() & (nearest != nearest.roll(1, 1))
    is_as_near = (distances[:, paths] < _REACH * nearest) & is_counted
    is_earlier = torch.arange(len(gaps), device=gaps.device)[:, None] < rows
    candidate = (is_as_near.sum(-1) * is_earlier).argmax(0)

    is_counted = is_counted & distances[candidate[:, None], paths].isfinite()
    ratios = gaps[candidate[:, None], paths] / gaps[rows[:, None], paths]
    ratios = ratios.abs().where(is_counted, math.inf)
    runs = ratios.sort().values.unfold(1, _AGREEING, 1)
    spreads, best = (runs[..., -1] / runs[..., 0]).log().nan_to_num(math.inf).min(1)
    ratio = runs[..., _AGREEING // 2].gather(1, best[:, None])[:, 0]
    # Gaps that are equal to the bit are tied as they are.
    is_rounded = (((ratios - 1).abs() < _AGREEMENT) & (ratios != 1)).any(1)
    is_found = (spreads < _AGREEMENT) & (candidate < rows) & ((ratio != 1) | is_rounded)
    return Units(candidate.where(is_found, rows), ratio.where(is_found, 1))
