"""Finds the decisions that lie on one boundary in different units, as ``x > 105`` and ``x / 100 > 1.05`` do.

Their gaps vanish together, so the ratio of the two passes smoothly through the boundary: its logarithm is a
straight line in the gap. That of two boundaries side by side has a pole there instead. Gaps may be related on
some paths only, as those of a minimum and of one of its terms are. So a pair shows as a line on which several
of the paths near the boundary lie.

In a tail, a pilot has too few such paths. Its ranks still show which gaps rise and change sign together, and
then more paths are looked at.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tensor0.ops._modes import is_readable
from torch_tensor0.sampling.windows._gaps import GapKey, Placed, Sample, is_zero

# Of so many paths near a boundary, so many must lie this close to a flat line. A sloped one needs two more.
_NEAR, _AGREEING, _AGREEMENT = 32, 5, 0.0025
# Those paths lie within so many widths of both boundaries.
_REACH = 4
# Within this share of the width any paths will do. The very nearest have gaps that are mostly rounding.
_NEAR_ENOUGH = 1 / 8
# So many lines are tried through each path.
_LINES = 8
# So many decisions look for their partners at once.
_BLOCK = 256
# Two gaps move together if the agreements of their ranks and of their signs, each up to 1, multiply to this.
_CONCORDANCE = 0.6
# A larger sample has no more paths than this, and no more gaps than that.
_MOST_PATHS, _MOST_GAPS = 1 << 17, 1 << 22

Samples = dict[GapKey, Sample]


class Units(NamedTuple):
    """For each decision, an earlier one on its boundary or else itself, and the ratio of their gaps."""

    partner: Tensor
    ratio: Tensor  # The partner's over its own, at the boundary.
    slope: Tensor  # That of the logarithm of the ratio, in its own gap.


def units_of(
    samples: Samples, windows: dict[GapKey, Placed], larger: Callable[[int], Samples]
) -> Units | None:
    """The units of the decisions with these ``windows``, or None if no two are known to share a boundary.

    Where ``samples`` leave that in doubt, ``larger(size)`` gives those of up to ``size`` paths.
    """
    if len({site for site, _ in windows}) < 2 or samples[next(iter(windows))].values.shape[-1] < _AGREEING:
        return None
    widths = torch.cat([own.window.above.maximum(own.window.below).flatten() for own in windows.values()])

    def found_in(samples: Samples) -> tuple[Units, Tensor]:
        gaps = torch.cat([samples[key].values.reshape(-1, samples[key].values.shape[-1]) for key in windows])
        blocks = [_pairs_for(first, gaps, widths[:, None]) for first in range(0, len(gaps), _BLOCK)]
        *parts, is_in_doubt = map(torch.cat, zip(*blocks, strict=True))
        return Units(*parts), is_in_doubt

    can_read = is_readable(widths)
    if can_read:
        units, is_in_doubt = found_in(samples)
    if not can_read or is_in_doubt.any():
        units, _ = found_in(larger(min(_MOST_PATHS, _MOST_GAPS // len(widths))))
    themselves = torch.arange(len(widths), device=widths.device)
    return None if can_read and torch.equal(units.partner, themselves) else units


def _distances(gaps: Tensor, widths: Tensor) -> Tensor:
    """The way from the boundary in ``widths``. It is infinite out of reach, and on the boundary itself."""
    distances = gaps.abs() / widths
    return distances.where((distances < _REACH) & ~is_zero(gaps), math.inf)


def _near_paths(gaps: Tensor, widths: Tensor) -> Tensor:
    """For each row of ``gaps``, some paths near its boundary. Of those near enough, the first are taken."""
    sizes = gaps.abs()
    floors = torch.linspace(_NEAR_ENOUGH / 2, _NEAR_ENOUGH, gaps.shape[1], device=gaps.device)
    keys = (sizes / widths).maximum(floors).masked_fill(is_zero(sizes), math.inf)
    return keys.topk(min(_NEAR, gaps.shape[1]), largest=False).indices


def _pairs_for(first: int, gaps: Tensor, widths: Tensor) -> tuple[Tensor, ...]:
    """The ``Units`` of a block of decisions from the ``first``, and then which of them need more paths.

    Each tries one partner: the decision that is most often as near, and of equals one that moves with it.
    """
    block, everyone = slice(first, first + _BLOCK), torch.arange(len(gaps), device=gaps.device)
    rows, paths = everyone[block], _near_paths(gaps[block], widths[block])
    own, order = gaps[block].gather(1, paths).sort()
    paths, nearness = paths.gather(1, order), _distances(own, widths[block])
    # Paths on one atom agree in any ratio.
    is_counted = nearness.isfinite() & (own != own.roll(1, 1))
    others, is_earlier = gaps[:, paths], everyone[:, None] < rows
    is_as_near = (_distances(others, widths[..., None]) < _REACH * nearness) & is_counted
    concordance = others.diff().sign().mean(-1) * (others.sign() * own.sign()).mean(-1)
    moves_along = concordance > _CONCORDANCE
    candidate = ((is_as_near.sum(-1) + moves_along) * is_earlier).argmax(0)
    is_in_doubt = (moves_along & (others.abs() != own.abs()).any(-1)).any(0) & (nearness > 1).any(1)

    other = gaps[candidate[:, None], paths]
    is_counted = is_counted & _distances(other, widths[candidate]).isfinite()
    heights = (other / own).abs().log().where(is_counted, math.nan)
    is_found, height, slope = _best_lines(own, heights)
    # Gaps that are equal to the bit are tied as they are.
    is_rounded = ((heights.abs() < _AGREEMENT) & (heights != 0)).any(1)
    is_found = is_found & (candidate < rows) & ((height != 0) | is_rounded)
    return (
        candidate.where(is_found, rows),
        height.exp().where(is_found, 1),
        slope.where(is_found, 0),
        is_in_doubt,
    )


def _best_lines(gaps: Tensor, heights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each row of points in order: whether enough lie on a line, and its height at 0 and its slope.

    A line is flat, or joins points on either side of 0. On one side alone, any curve looks straight.
    """
    count = gaps.shape[1]
    starts = torch.arange(count * _LINES, device=gaps.device) // _LINES
    strides = torch.arange(count * _LINES, device=gaps.device) % _LINES
    ends = (starts + strides * count // (2 * _LINES - 2)) % count
    is_sloped = (gaps[:, starts] > 0) != (gaps[:, ends] > 0)
    slopes = ((heights[:, ends] - heights[:, starts]) / (gaps[:, ends] - gaps[:, starts])).where(is_sloped, 0)
    at_zero = heights[:, starts] - slopes * gaps[:, starts]
    misses = (at_zero[..., None] + slopes[..., None] * gaps[:, None] - heights[:, None]).abs()
    closeness = (_AGREEMENT - misses).nan_to_num(0).clamp(min=0)
    is_enough = closeness.sign().sum(-1) >= _AGREEING + 2 * is_sloped
    best = (closeness.sum(-1) * is_enough).argmax(1, keepdim=True)
    return is_enough.any(1), at_zero.gather(1, best)[:, 0], slopes.gather(1, best)[:, 0]
