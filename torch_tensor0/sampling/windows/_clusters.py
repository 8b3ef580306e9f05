"""Keeps windows clear of the atoms and clusters that are too rare for a pilot, as a run goes on.

The gaps that fall in each window are counted in bins. A smooth density has no peak there, so a window that
shows one retreats from it, for this chunk and all later ones. A narrow peak shows once it holds a few times
the root of the count in its bin, which is about what moves the estimate by one standard error of the run.

``_own_noise`` already keeps such paths from adding a wrong term. But the other gaps may end at a cluster, as
they do at a cap, and some noise cannot be nudged. Only a count shows those.

A cluster on each of many dates may show in none of them, and still add up. So the paths are also counted for
all decisions together, by their distance from the boundary.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torch_tensor0.ops._modes import is_readable
from torch_tensor0.sampling.windows._widths import WAY_TO_A_CLUSTER, on_the_best_sides

_BINS = 32  # On each side of the boundary.
# A peak is so many bins in a row. Beyond a gap of that length, it is compared with more bins on either side.
_SPANS, _BESIDE = (1, 2, 4, 8), 12
# It exceeds both by so many standard deviations. By chance, that happens in under one window of 1000.
_SIGNIFICANCE = 4.5
# Of two peaks that stand out alike, the narrower is taken: a score counts with this power of the span.
_PREFERENCE = -0.25
# The logarithm of a smooth density changes by no more than this over one spread of the gaps.
_STEEPEST = 3.0
# So many separate peaks are the values of a coarse dtype, and no clusters.
_FEWEST_IN_A_COMB = 3
# So many gaps of 0 are an atom, unless the two bins at the boundary hold over so many times as many others.
_FEWEST_ZEROS, _MOST_BESIDE_ZEROS = 3, 4
# A window that has no other side to go to keeps this share of its width at least, and then looks again.
_LEAST_SHARE = 1 / 4
_MOST_RETREATS = 4  # At one look.


class Tally(NamedTuple):
    """The windows of some decisions, each in a column, and the gaps that they have held at these widths."""

    above: Tensor
    below: Tensor
    has_atom_at_zero: Tensor
    zeros: Tensor  # The gaps of 0, inside the window or not.
    counts: Tensor  # A row for each bin, from the lowest gaps to the highest.
    pooled: Tensor  # For each bin of distances, the paths with any gap there. All columns are the same.

    @staticmethod
    def start(above: Tensor, below: Tensor, has_atom_at_zero: Tensor) -> Tensor:
        """The ``packed`` tally of no paths."""
        windows = torch.stack([part.double() for part in (above, below, has_atom_at_zero)])
        return functional.pad(windows, (0, 0, 0, 1 + 3 * _BINS))

    @staticmethod
    def unpacked(rows: Tensor) -> "Tally":
        return Tally(rows[0], rows[1], rows[2] != 0, rows[3], *rows[4:].split(2 * _BINS))

    def packed(self) -> Tensor:
        """The tally as one tensor in float64, which an operator can take."""
        return torch.cat([torch.stack(self[:4]), self.counts, self.pooled])


def after(tally: Tally, gaps: Tensor, relative: Tensor) -> Tally:
    """``tally`` with these ``gaps``, a row for each decision. ``relative`` is that of ``relative_width``."""
    counts, pooled, zeros = _counted(tally, gaps)
    tally = tally._replace(
        zeros=tally.zeros + zeros, counts=tally.counts + counts, pooled=tally.pooled + pooled
    )
    for _ in range(_MOST_RETREATS):
        old, tally = tally, _retreated(_with_atoms(tally), relative)
        has_moved = (tally.above != old.above) | (tally.below != old.below)
        if not is_readable(gaps):  # A CUDA graph would pay for every retreat, so it makes one at each look.
            return tally._replace(counts=tally.counts * ~has_moved, pooled=tally.pooled * ~has_moved.any())
        if not has_moved.any():
            break
        counts, pooled, _ = _counted(tally, gaps)
        tally = tally._replace(
            counts=torch.where(has_moved, counts, tally.counts),
            pooled=torch.where(has_moved.any(), pooled, tally.pooled),
        )
    return tally


def _counted(tally: Tally, gaps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The ``counts``, one column of ``pooled`` and the ``zeros`` of these ``gaps`` alone."""
    count, size = gaps.shape
    above, below = tally.above.to(gaps.dtype), tally.below.to(gaps.dtype)
    reach = above.maximum(below)
    if is_readable(gaps):
        decisions, paths = (gaps.abs() < reach[:, None]).nonzero(as_tuple=True)
    else:  # A CUDA graph cannot select them.
        places = torch.arange(gaps.numel(), device=gaps.device)
        decisions, paths = places // size, places % size
    values = gaps[decisions, paths]
    is_inside = (values < above[decisions]) & (-values < below[decisions])
    steps = (values.abs() / reach[decisions] * _BINS).where(is_inside, 0).long().clamp(max=_BINS - 1)
    steps = steps.where(is_inside, paths % _BINS)  # The others add 0, and must not all wait for one bin.
    bins = torch.where(values > 0, _BINS + steps, _BINS - 1 - steps)

    def totals(places: Tensor, is_counted: Tensor, *shape: int) -> Tensor:
        zeros = torch.zeros(math.prod(shape), dtype=torch.int32, device=gaps.device)
        return zeros.index_add_(0, places, is_counted.int()).view(shape)

    counts = totals(bins * count + decisions, is_inside, 2 * _BINS, count)
    pooled = counts.new_zeros(_BINS, 1)
    if count > 1:  # Decisions on one boundary repeat each other, so a path counts once.
        pooled = totals(steps * size + paths, is_inside, _BINS, size).count_nonzero(1)[:, None]
    # Gaps in float32 may stand in one table with gaps in float64.
    is_zero = values.abs() <= torch.finfo(torch.float32).tiny
    return counts, pooled, totals(bins * count + decisions, is_zero, 2 * _BINS, count).sum(0)


def _with_atoms(tally: Tally) -> Tally:
    beside = tally.counts[_BINS - 1 : _BINS + 1].sum(0) - tally.zeros
    is_atom = (tally.zeros >= _FEWEST_ZEROS) & (beside <= _MOST_BESIDE_ZEROS * tally.zeros)
    return tally._replace(has_atom_at_zero=tally.has_atom_at_zero | is_atom)


def _retreated(tally: Tally, relative: Tensor) -> Tally:
    """``tally`` with windows that leave out the highest peak of each."""
    above, below = tally.above, tally.below
    pooled = functional.pad(tally.pooled[:, :1], (0, 0, _BINS, 0))  # It is a window that lies above.
    sides = torch.stack([functional.pad(below, (0, 1)), functional.pad(above, (0, 1), value=1.0)], 1)
    is_open = (sides > 0).double()[:, :, None].expand(-1, -1, _BINS).flatten(1)
    is_found, low, high = _peaks(torch.cat([tally.counts, pooled], 1).T, is_open, relative)
    is_pooled = is_found[-1] & ~is_found[:-1].any()
    for_all = (WAY_TO_A_CLUSTER * low[-1]).clamp(min=_LEAST_SHARE).where(is_pooled, 1)
    is_found, low, high = is_found[:-1], low[:-1], high[:-1]

    # A peak across the boundary has paths that cross it, so the window then lies well within that peak.
    least = ((high - low) / 4).where((low < 0) & (high > 0), (above != below) * _LEAST_SHARE)
    above = above * for_all * (WAY_TO_A_CLUSTER * low).maximum(least).where(is_found & (high > 0), 1)
    below = below * for_all * (WAY_TO_A_CLUSTER * -high).maximum(least).where(is_found & (low < 0), 1)
    above, below = on_the_best_sides(above, below)
    return tally._replace(above=above, below=below)


def _peaks(counts: Tensor, is_open: Tensor, relative: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each row of bins: whether it has a peak, and the ends of the highest, as shares of the width.

    Only the bins that lie in the window, as ``is_open`` says, are compared.
    """
    bins = torch.arange(-_BINS, _BINS, dtype=counts.dtype, device=counts.device)
    low = torch.cat([bins[: len(bins) - span + 1] for span in _SPANS])
    high = torch.cat([bins[span - 1 :] + 1 for span in _SPANS])
    span = high - low

    def sums(values: Tensor, first: Tensor, end: Tensor) -> Tensor:
        return values @ ((bins[:, None] >= first) & (bins[:, None] < end)).to(values.dtype)

    peak = sums(counts, low, high)
    leeway = (_STEEPEST * relative * (1.5 * span + _BESIDE / 2) / _BINS).exp()
    scores = []
    for first in (low - span - _BESIDE, high + span):
        length = sums(is_open, first, first + _BESIDE)
        smooth = sums(counts, first, first + _BESIDE) / length * span * leeway
        # The root of a Poisson count, with this shift, has a standard deviation of a half (Anscombe 1948).
        scores.append(2 * ((peak + 3 / 8).sqrt() - (smooth + 3 / 8).sqrt()) / (1 + span / length).sqrt())
    score = torch.fmin(*scores).nan_to_num(0)  # A side without bins gives NaN.
    is_peak = functional.pad(score[:, : len(bins)] > _SIGNIFICANCE, (1, 0))
    is_comb = (is_peak[:, 1:] & ~is_peak[:, :-1]).sum(1) >= _FEWEST_IN_A_COMB
    place = (score * span**_PREFERENCE).argmax(1)
    return (score.amax(1) > _SIGNIFICANCE) & ~is_comb, low[place] / _BINS, high[place] / _BINS
