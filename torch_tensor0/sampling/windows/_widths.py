"""The window around a boundary: its widths, from a sample of the gaps, and its profile."""

import math
from typing import Any, NamedTuple

import torch

# Half of a standard normal's mass is this close to 0.
_HALF_MASS = 0.6745
# A value is an atom if one sample in this many has it. Rounding alone repeats values less often.
_ATOM_RARITY = 200
# A side with fewer samples may end at any distance from the boundary.
_FEWEST_ON_A_SIDE = 8
# Far out in a tail, the density changes over about this share of the spread.
_TAIL_SCALE = 0.5
# Next to an atom or an end, it is taken to change over this share at least.
_THINNEST_LAYER = 0.2
# A window on one side is this much wider, and has the variance of a two-sided one that is so much narrower.
_ONE_SIDED_WIDTH, _ONE_SIDED_VARIANCE = 1.5, 8
# So many samples in a row are a cluster if they lie this many times as densely as those of a whole window.
# By chance, they do in about one window of 10,000.
_CLUSTER_SAMPLES, _CLUSTER_DENSITY = 32, 2.5
# The steps of so many samples nearest to a boundary stand for all, if they are this many times as large.
_NEAR_SAMPLES, _MUCH_LARGER = 32, 2
# A window reaches this share of the way to a cluster, whose tail the sample does not show.
WAY_TO_A_CLUSTER = 2 / 3
# So many steps in a row, each a power of two up to the second number, are taken for those of rounding.
_FEWEST_ROUNDED_STEPS, _COARSEST_ROUNDING = 3, 2.0**-10
ROUNDED_SHUT = ", whose values are too close together for their dtype. Use float64"


class Window(NamedTuple):
    """How far a window reaches on each side of the boundary. The two are equal, or at least one is 0."""

    above: Any
    below: Any
    has_atom_at_zero: Any
    is_never_crossed: Any  # The gaps crowd against the boundary from one side, as those of `abs` do.
    clearance: Any  # The way from the boundary to the nearest atom or end of the gaps, over their spread.
    is_rounded_shut: Any  # The gaps are so close together that each value of their dtype is an atom.

    @property
    def is_open_at_an_atom(self) -> Any:
        return self.has_atom_at_zero & (self.above + self.below > 0)

    def scaled(self, factor: Any) -> "Window":
        return self._replace(above=self.above * factor, below=self.below * factor)


def relative_width(m: Any, sampler: str) -> Any:
    """The width of a window over the spread of its gap, for a mean over ``m`` paths. It is below a half.

    The bias goes with the square of this, and stays below a third of the standard error. Sobol points leave a
    smaller error, so their window shrinks faster.
    """
    width = 4.5 * m ** (-3 / 7) if sampler == "sobol" else 2.6 * m**-0.25
    return (width**-4 + 16) ** -0.25


def window_of(gaps: Any, relative: Any, has_dates: bool) -> Window:
    """The window of each entry of ``gaps``, whose last axis is a sample of paths.

    A window leaves out the atoms, narrow clusters and ends of the distribution, since it assumes a smooth
    density. If one of those is at the boundary or near it, the window lies on the other side alone.

    Args:
        gaps: A gap of 0 must be given as the smallest normal number, with the sign of its side.
        relative: The result of ``relative_width``.
        has_dates: Whether the other axes may be dates, between which the decisions interact.
    """
    ordered, is_atom, is_free = _classified(gaps)
    spread = _spread(ordered, is_free)
    limit = _step_limit(gaps, spread) if has_dates else torch.full_like(spread, math.inf)
    counts, scales, rooms, ends = [], [], [], []
    for distance, is_here in ((ordered, ordered > 0), (-ordered, ordered < 0)):
        counts.append((is_free & is_here).sum(-1))
        median = abs(_quantile(ordered, is_free & is_here, 0.5))
        scales.append(torch.where(counts[-1] > 0, torch.minimum(median / _HALF_MASS, limit), 0))
        rooms.append(torch.amin(torch.where(is_atom & is_here, distance, math.inf), dim=-1))
        ends.append(torch.amax(torch.where(is_free & is_here, distance, 0), dim=-1))

    fewest = min(_FEWEST_ON_A_SIDE, max(gaps.shape[-1] // 8, 1))
    both = relative * torch.minimum(*scales)
    # A side with few samples is the far end of a tail if the other is thin there too. Else the gaps may end.
    is_thin = (is_free & (abs(ordered) < (relative * spread)[..., None])).sum(-1) < 2 * _FEWEST_ON_A_SIDE
    tail_scale = torch.maximum(_TAIL_SCALE * spread, _decay_length(ordered, counts[0] < counts[1]))
    in_a_tail = torch.where(is_thin, relative * torch.minimum(tail_scale, limit), 0)
    both = torch.minimum(
        torch.where(torch.minimum(*counts) >= fewest, both, in_a_tail), torch.minimum(*rooms)
    )
    nearest = torch.minimum(
        torch.minimum(*rooms), torch.minimum(*(torch.where(end > 0, end, math.inf) for end in ends))
    )
    # The extreme over many dates has an atom or an end at the start. Next to that its density changes within
    # one step, which is about the spread times twice the mass of the atom.
    mass = (is_atom & torch.isfinite(ordered)).sum(-1) / gaps.shape[-1]
    layer = nearest + spread * torch.clip(2 * mass, _THINNEST_LAYER, None)
    widest = torch.where(spread > 0, torch.minimum(spread / _HALF_MASS, layer), math.inf)
    above, below = (
        torch.where(
            (count >= fewest) | (count > other),
            torch.minimum(_ONE_SIDED_WIDTH * relative * torch.minimum(scale, widest), room),
            0,
        )
        for count, other, scale, room in zip(counts, counts[::-1], scales, rooms, strict=True)
    )
    reach = (torch.maximum(both, above), torch.maximum(both, below))
    room_above, room_below = _rooms_beside_clusters(ordered, is_free, reach, relative)
    above, below = torch.minimum(above, room_above), torch.minimum(below, room_below)
    both = torch.minimum(both, torch.minimum(room_above, room_below))
    is_two_sided = _ONE_SIDED_VARIANCE * both >= torch.maximum(above, below)
    tiny = torch.finfo(gaps.dtype).tiny
    above, below = (
        torch.where(is_two_sided, both, torch.where(is_wider & (width > tiny), width, 0))
        for width, is_wider in ((above, above >= below), (below, below > above))
    )
    inside = (is_free & (ordered < above[..., None]) & (-ordered < below[..., None])).sum(-1)
    is_never_crossed = (torch.minimum(*counts) == 0) & (inside >= 2 * _FEWEST_ON_A_SIDE)
    clearance = torch.where((above + below > 0) & (spread > 0), nearest / spread, math.inf)
    has_atom_at_zero = torch.minimum(*rooms) <= tiny
    return Window(
        above, below, has_atom_at_zero, is_never_crossed, clearance, _is_rounded_shut(ordered, is_atom)
    )


def on_the_best_sides(above: Any, below: Any) -> tuple[Any, Any]:
    """The widths of the least noisy window that reaches no further than these."""
    both = above.minimum(below)
    is_two_sided = _ONE_SIDED_VARIANCE * both >= above.maximum(below)
    above, below = above * (above > below), below * (below > above)
    return both.where(is_two_sided, above), both.where(is_two_sided, below)


def flip_chance(distance: Any, is_one_sided: Any) -> Any:
    """The weight of the wrong decision at ``distance`` from the boundary, which runs from 0 to 1.

    A one-sided profile starts at 1 and is flat there, to join the other side smoothly. Its integral is 0, so
    it does not shift the boundary. That makes it negative in part.
    """
    two_sided = 0.5 + distance * (9 / 16 + 3 / 16 * distance)
    one_sided = 1 + distance * (3 - 24 * distance)
    return (1 - distance) ** 3 * torch.where(is_one_sided, one_sided, two_sided)


def sampling_chance(distance: Any) -> Any:
    """The chance with which a decision is flipped. It is close to a two-sided ``flip_chance``."""
    return 0.5 * (1 - distance) ** 2


def density_kernel(distance: Any) -> Any:
    """A kernel on the distances from 0 to 1, with a mass of 1 and a mean of 0.

    Each side has its own, so what multiplies a kink may have a kink there too, as in ``relu(gap) ** 2``.
    """
    return 6 * (1 - distance) * (1 - 2 * distance)


def most_repeats(size: int) -> int:
    """How often a value may occur in a sample of this ``size``, and still be no atom."""
    return max(size // _ATOM_RARITY, 2)


def _classified(gaps: Any) -> tuple[Any, Any, Any]:
    """The gaps in order, which of them are atoms, and which are finite and no atoms."""
    ordered = gaps.where(gaps.isfinite(), math.inf).sort().values
    reach = most_repeats(gaps.shape[-1])
    margin = torch.full_like(ordered[..., :reach], math.nan)
    is_atom = ordered == torch.cat([ordered[..., reach:], margin], -1)
    is_atom = is_atom | (ordered == torch.cat([margin, ordered[..., :-reach]], -1))
    return ordered, is_atom, torch.isfinite(ordered) & ~is_atom


def _is_rounded_shut(ordered: Any, is_atom: Any) -> Any:
    """Whether gaps of both signs have atoms because their middle half fills every value of their dtype."""
    quarter = ordered.shape[-1] // 4
    middle, is_atom = (each[..., quarter : each.shape[-1] - quarter] for each in (ordered, is_atom))
    steps = middle.diff(prepend=middle[..., :1])
    count, least = (steps > 0).sum(-1), steps.where(steps > 0, math.inf).amin(-1)
    is_filled = (count >= _FEWEST_ROUNDED_STEPS) & (steps.sum(-1) <= 2 * count * least)
    is_rounding = (least.frexp().mantissa == 0.5) & (least <= _COARSEST_ROUNDING)
    return is_filled & is_rounding & is_atom.any(-1) & (ordered[..., 0] < 0) & (ordered[..., -1] > 0)


def _rooms_beside_clusters(ordered: Any, is_free: Any, reach: tuple[Any, Any], relative: Any) -> Any:
    """How far a window may go above and below 0, for the narrow clusters within its ``reach`` on those sides.

    The differences of two prices form one, if the step between them may have no noise. A cluster that touches
    the boundary has paths that cross it, so the window is then a share of the cluster's own width.
    """
    run = max(_CLUSTER_SAMPLES, most_repeats(ordered.shape[-1]))
    if ordered.shape[-1] <= run:
        return [torch.full_like(side, math.inf) for side in reach]
    above, below = (side[..., None] for side in reach)
    is_inside = is_free & (ordered < above) & (-ordered < below)
    spans, middles = ordered[..., run:] - ordered[..., :-run], ordered[..., run // 2 : run // 2 - run]
    is_dense = _CLUSTER_DENSITY * spans * is_inside.sum(-1)[..., None] < run * (above + below)
    is_dense = is_dense & is_inside[..., run:] & is_inside[..., :-run]

    def least(values: Any) -> Any:
        return torch.amin(torch.where(is_dense, values, math.inf), dim=-1)

    lowest, highest, nearest = least(middles), -least(-middles), least(abs(middles))
    radius = (highest - lowest) / 2
    room = torch.maximum(WAY_TO_A_CLUSTER * nearest, relative * radius)
    return [
        torch.where(is_here | (nearest < radius), room, math.inf) for is_here in (highest > 0, lowest < 0)
    ]


def _quantile(ordered: Any, is_counted: Any, level: float) -> Any:
    ranks = torch.cumsum(is_counted, -1)
    return torch.amin(torch.where(is_counted & (ranks >= level * ranks[..., -1:]), ordered, math.inf), dim=-1)


def _spread(ordered: Any, is_counted: Any) -> Any:
    """What would be the standard deviation of a normal sample. Heavy tails do not inflate it."""
    quartiles = _quantile(ordered, is_counted, 0.75) - _quantile(ordered, is_counted, 0.25)
    return torch.where(torch.isfinite(quartiles), quartiles / (2 * _HALF_MASS), 0)


def _free_spread(values: Any) -> Any:
    """The spread of those ``values`` that are no atoms."""
    ordered, _, is_free = _classified(values)
    return _spread(ordered, is_free)


def _decay_length(ordered: Any, is_upper: Any) -> Any:
    """The length over which the upper or the lower tail of a sample falls by a factor of e.

    In a heavy tail, such as that of a price with a high volatility, that is many times the spread.
    """
    outer, inner = _FEWEST_ON_A_SIDE, 4 * _FEWEST_ON_A_SIDE
    if ordered.shape[-1] < 8 * inner:
        return torch.zeros_like(ordered[..., 0])
    upper, lower = (
        ordered[..., -1 - outer] - ordered[..., -1 - inner],
        ordered[..., inner] - ordered[..., outer],
    )
    length = torch.where(is_upper, upper, lower) / math.log(inner / outer)
    return torch.where(torch.isfinite(length), length, 0)


def _step_limit(gaps: Any, spread: Any) -> Any:
    """The spread of the step from each entry's neighbour, along whichever axis makes it smallest.

    Steps may be far larger at the boundary than elsewhere, as they are high up in a heavy tail.
    """
    limit = torch.full_like(spread, math.inf)
    nearest = abs(gaps).topk(min(_NEAR_SAMPLES, gaps.shape[-1]), largest=False).indices
    near_gaps = gaps.gather(-1, nearest)
    for axis, length in enumerate(gaps.shape[:-1]):
        if length > 1:
            changes = gaps.diff(dim=axis)
            steps = _free_spread(changes)
            steps = torch.cat([steps.narrow(axis, 0, 1), steps], axis)
            near_changes = torch.cat([-changes.narrow(axis, 0, 1), changes], axis).gather(-1, nearest)
            near_steps = _free_spread(near_changes)
            are_larger = near_steps > _MUCH_LARGER * steps
            # Entries that differ by a constant, as those of several strikes do, are no dates. Nor is one that
            # varies far more than its neighbour, as it does in another unit.
            is_apart = _free_spread(near_gaps) > _MUCH_LARGER * _free_spread(near_gaps - near_changes)
            are_dates = (steps > 1e-3 * spread) & ~(are_larger & is_apart)
            steps = near_steps.where(are_larger, steps).maximum(spread / (2 * length**0.5))
            limit = torch.where(are_dates, torch.minimum(limit, steps), limit)
    return limit
