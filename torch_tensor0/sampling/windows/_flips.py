"""Which decisions of each path are flipped, and the weight of that choice.

All tables here have a row for each path, and a column for each decision in the order of the calls.

Decisions whose gaps are exactly as large lie on one boundary, as ``x > k`` and ``x <= k`` do. Flipped one by
one they would shift it, so the first of them leads and the others follow. Equal gaps may still move apart, as
those of two equal strikes do. So a follower is sometimes flipped alone, with the weight by which its chance
exceeds that of its leader: 0, but not in the derivatives. Gaps that ``_units`` finds to vanish together are
tied in the same way, and a follower is then measured in the unit of its leader.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tensor0.ops._modes import is_readable
from torch_tensor0.sampling.windows._units import Units
from torch_tensor0.sampling.windows._widths import flip_chance, sampling_chance

# The share of a leader's flips that take all its followers along.
_TOGETHER = 0.75
# How many of a path's latest leaders a decision can follow, if a flip has changed its gap.
_RECENT = 4
# The logarithm of the ratio of two gaps on one boundary may miss its line by this and half the line's rise.
_UNIT_DRIFT = 0.1
_HIGHEST_RISE = 0.7  # The line is followed no further than this.
_PRIME = 2**31 - 1


class Decisions(NamedTuple):
    """Decisions, by the size of each one's gap, and the width of its window on the side where it lies."""

    size: Tensor
    width: Tensor
    is_one_sided: Tensor
    is_above: Tensor

    def distance(self) -> Tensor:
        """The way from the boundary, as a share of the window. It stays at 1 outside."""
        is_inside = self.size < self.width
        return self.size.where(is_inside, 1) / self.width.where(is_inside, 1)

    def boundary(self) -> Tensor:
        """A number that decisions on one boundary share. It is infinite on a side without a window."""
        return self.size.where(self.is_one_sided, -self.size).where(self.width > 0, math.inf)


def _rows(decisions: Decisions, rows: Tensor | None) -> Decisions:
    return decisions if rows is None else Decisions(*(part.index_select(0, rows) for part in decisions))


def joined(parts: list[Decisions]) -> Decisions:
    return Decisions(*(torch.cat(columns, 1) for columns in zip(*parts, strict=True)))


class _Ties(NamedTuple):
    leader: Tensor  # The column of each decision's leader, which may be its own.
    place: Tensor  # 0 for a leader, and from 1 on for its followers.
    followers: Tensor  # The number that the leader has.


def _boundaries(decisions: Decisions, units: Units | None) -> tuple[Tensor, Tensor | None]:
    """The boundary of each decision, which is that of its partner wherever their gaps are as ``units`` say.

    With ``units``, also the slope in each size of the logarithm of its leader's size over its own.
    """
    boundaries = decisions.boundary()
    if units is None:
        return boundaries, None
    own_slopes = units.slope.where(decisions.is_above, -units.slope)
    rise = (own_slopes * decisions.size).clamp(-_HIGHEST_RISE, _HIGHEST_RISE)
    drift = (decisions.size[:, units.partner] / decisions.size / units.ratio).log() - rise
    is_alike = decisions.is_one_sided == decisions.is_one_sided[:, units.partner]
    is_tied = (drift.abs() < _UNIT_DRIFT + rise.abs() / 2) & is_alike & boundaries.isfinite()
    is_tied = is_tied & boundaries[:, units.partner].isfinite()
    slopes = torch.zeros_like(own_slopes)
    for _ in range(2):  # A partner may have one of its own.
        boundaries = boundaries[:, units.partner].where(is_tied, boundaries)
        slopes = (own_slopes + units.ratio * slopes[:, units.partner]).where(is_tied, 0)
    return boundaries, slopes


def _ties_of(boundaries: Tensor) -> _Ties:
    keys, order = boundaries.sort(dim=1, stable=True)
    columns = torch.arange(keys.shape[1], device=keys.device)
    is_tied = (keys[:, 1:] == keys[:, :-1]) & keys[:, 1:].isfinite()
    start = torch.cat([torch.zeros_like(order[:, :1]), columns[1:].where(~is_tied, 0)], 1).cummax(1).values
    leader = order.scatter(1, order, order.gather(1, start))
    place = order.scatter(1, order, columns - start)
    return _Ties(
        leader, place, torch.zeros_like(place).scatter_add(1, leader, place.sign()).gather(1, leader)
    )


def _coins(seeds: Tensor, count: int) -> Tensor:
    """``count`` uniforms for each path, from its one in float64. Any few of them are independent."""
    multipliers = (torch.arange(count, device=seeds.device) + 1) * 1_583_458_089 % _PRIME
    for _ in range(2):
        multipliers = multipliers * multipliers % _PRIME
    return (seeds[:, None] * multipliers).frac()


class _Recent:
    """The boundaries of the latest leaders inside their windows, and whether each was flipped."""

    def __init__(self, like: Tensor) -> None:
        self._boundaries = like.new_full((like.shape[0], _RECENT), math.nan)
        self._flipped = torch.zeros_like(self._boundaries, dtype=torch.bool)

    def matches(self, boundaries: Tensor) -> tuple[Tensor, Tensor]:
        """Which of these ``boundaries`` have a leader here, and which have one that was flipped."""
        is_same = boundaries[..., None] == self._boundaries[:, None]
        return is_same.any(-1), (is_same & self._flipped[:, None]).any(-1)

    def add(self, boundaries: Tensor, is_kept: Tensor, is_flipped: Tensor) -> None:
        boundaries = torch.cat([self._boundaries, boundaries.where(is_kept, math.nan)], 1)
        ages = torch.arange(1, boundaries.shape[1] + 1, device=boundaries.device) * ~boundaries.isnan()
        latest = ages.topk(_RECENT, 1).indices.flip(1)
        self._boundaries = boundaries.gather(1, latest)
        self._flipped = torch.cat([self._flipped, is_flipped], 1).gather(1, latest)


class Flips:
    """The flips of one chunk, planned from its true ``decisions`` and one uniform for each path.

    A path without a flip would add nothing, so the plan is conditioned on at least one. Up to that one the
    second call repeats the first. A later gap may differ, and its decision is then loose: it takes its own
    new chance, unless it echoes a leader, as the next look at a total that has stopped growing does.

    No window is wider than its entry of ``limits``, which holds only while its gap is the true one.
    """

    def __init__(self, decisions: Decisions, limits: Tensor, seeds: Tensor, units: Units | None) -> None:
        decisions = decisions._replace(width=decisions.width.minimum(limits))
        # Most paths have no decision in a window. Leaving them out gives a shape that depends on the values.
        self._count, self._rows = seeds.shape[0], None
        if seeds.is_cpu and is_readable(seeds) and is_readable(decisions.size):
            self._rows = (decisions.size < decisions.width).any(1).nonzero()[:, 0]
            decisions, limits, seeds = _rows(decisions, self._rows), limits[self._rows], seeds[self._rows]
        self._planned, self._limits = decisions, limits
        boundaries, self._slopes = _boundaries(decisions, units)
        self._ties = ties = _ties_of(boundaries)
        chances = sampling_chance(decisions.distance()).where(ties.place == 0, 0)
        hazards = -(-chances).log1p().cumsum(1)
        self._any_flip = -(-hazards[:, -1]).expm1()
        threshold = -(-seeds.to(chances.dtype) * self._any_flip).log1p()
        first = (hazards <= threshold[:, None]).sum(1, keepdim=True)
        self._first = first.clamp(max=chances.shape[1] - 1)
        self._first_width = decisions.width.gather(1, self._first).where(first == self._first, math.inf)

        columns = torch.arange(chances.shape[1], device=seeds.device)
        coins = _coins(seeds, chances.shape[1])
        # Given a flip, the later digits of the coin say which follower goes alone. 0 stands for all at once.
        shares = ((coins * 1024).frac().to(chances.dtype) - _TOGETHER) / (1 - _TOGETHER)
        self._alone = (shares * ties.followers).ceil().clamp(min=0).gather(1, ties.leader)
        self._coins = coins.to(chances.dtype).where(columns > first, (columns < first).to(chances.dtype))
        self._is_led = (self._coins < chances).gather(1, ties.leader)

        self._is_changed = torch.zeros_like(self._is_led)
        self._met: list[Decisions] = []
        self._loose: list[Tensor] = []
        self._echoes: list[Tensor] = []
        self._flipped: list[Tensor] = []
        self._recent = _Recent(decisions.size)
        self._done = 0

    def next(self, decisions: Decisions) -> Tensor:
        """Which of these decisions of the second call are flipped. They come in the order of the plan."""
        own = slice(self._done, self._done + decisions.size.shape[1])
        self._done = own.stop
        decisions = _rows(decisions, self._rows)
        # A compiler may round the same formula in two ways.
        is_changed = (decisions.size.detach() - self._planned.size[:, own]).abs() > 1e-3 * decisions.width
        limits = self._limits[:, own].masked_fill(is_changed, math.inf)
        decisions = decisions._replace(width=decisions.width.minimum(limits))
        self._met.append(decisions)
        decisions = decisions._replace(size=decisions.size.detach())
        self._is_changed[:, own] = is_changed
        is_loose = is_changed | self._is_changed.gather(1, self._ties.leader[:, own])
        alone = self._alone[:, own]
        as_planned = self._is_led[:, own] & ((alone == 0) | (alone == self._ties.place[:, own]))
        distance, boundaries = decisions.distance(), decisions.boundary()
        has_leader, with_leader = self._recent.matches(boundaries)
        on_its_own = self._coins[:, own] < sampling_chance(distance)
        is_flipped = with_leader.where(has_leader, on_its_own).where(is_loose, as_planned)
        if own.stop < self._coins.shape[1]:
            leads = (~has_leader).where(is_loose, self._ties.place[:, own] == 0)
            self._recent.add(boundaries, leads & (distance < 1), is_flipped)
        self._loose.append(is_loose)
        self._echoes.append(is_loose & has_leader)
        self._flipped.append(is_flipped)
        return self._for_all_paths(is_flipped)

    def _for_all_paths(self, values: Tensor) -> Tensor:
        if self._rows is None:
            return values
        return values.new_zeros(self._count, *values.shape[1:]).index_copy(0, self._rows, values)

    def has_strayed(self) -> Tensor:
        """For each path, whether the second call missed the first flip, so that it cannot be a repetition."""
        sizes = [
            each.gather(1, self._first) for each in (self._planned.size, joined(self._met).size.detach())
        ]
        return (sizes[0] - sizes[1]).abs() > self._first_width

    def _in_units_of_leaders(self, sizes: Tensor, follows: Tensor) -> Tensor:
        """The ``sizes`` of gaps, with each one that ``follows`` as a function in the unit of its leader."""
        if self._slopes is None:
            return sizes
        planned, own = self._planned.size, sizes.where(follows, 0)
        ratios = (planned.gather(1, self._ties.leader) / planned).where(follows, 1)
        # The ratio changes as the gap moves. Without that, a follower would seem to leave its leader.
        return (own * ratios * (1 + self._slopes * (own - own.detach()))).where(follows, sizes)

    def weights(self) -> Tensor:
        """For each path, the chance of its flips over the chance with which they were drawn."""
        met, ties = joined(self._met), self._ties
        is_loose, is_flipped = torch.cat(self._loose, 1), torch.cat(self._flipped, 1)
        follows = (ties.place > 0) & ~is_loose
        met = met._replace(size=self._in_units_of_leaders(met.size, follows))
        distance = met._replace(width=met.width.gather(1, ties.leader).where(follows, met.width)).distance()
        chance = flip_chance(distance, met.is_one_sided)
        drawn = sampling_chance(distance.detach())
        excess = (chance - chance.gather(1, ties.leader)).where(follows, 0)
        excess = excess - excess.detach()

        leads = (ties.place == 0) & (ties.followers > 0) & ~is_loose
        sends_one = leads & self._is_led & (self._alone > 0)
        kept = (1 - chance - torch.zeros_like(excess).scatter_add(1, ties.leader, excess)) / (1 - drawn)
        flipped = torch.where(
            sends_one, ties.followers / (1 - _TOGETHER), chance / (1 - leads * (1 - _TOGETHER))
        )
        factors = torch.where((is_flipped | sends_one) & (drawn > 0), flipped / drawn.clamp(min=1e-30), kept)
        factors = factors.where(~(follows | torch.cat(self._echoes, 1)), 1)

        # The excesses of the followers that went alone multiply the weight. Three would have no curvature.
        zeros = excess.where(is_flipped & (self._alone > 0), 0)
        count, total = sends_one.sum(1), zeros.sum(1)
        of_two = (total**2 - (zeros**2).sum(1)) / 2
        of_zeros = (count == 0) + (count == 1) * total + (count == 2) * of_two
        return self._for_all_paths(self._any_flip * _product(factors) * of_zeros)


def _product(factors: Tensor) -> Tensor:
    """The product of each row. Torch's own derivative of that looks at the values, which no trace can."""
    fixed = factors.detach()
    changes = (factors - fixed) / fixed.where(fixed.abs() > 1e-12, math.inf)
    return fixed.prod(1) * changes.log1p().sum(1).exp()
