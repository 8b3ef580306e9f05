"""The window around a boundary: its widths, from a sample of the gaps, and its profile.

The formulas serve torch and JAX, as ``xp``.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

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
_ONE_SIDED_WIDTH, ONE_SIDED_VARIANCE = 1.5, 8
# So many samples in a row are a cluster if they lie this many times as densely as those of a whole window.
# By chance, they do in about one window of 10,000.
_CLUSTER_SAMPLES, _CLUSTER_DENSITY = 32, 2.5
# A window reaches this share of the way to a cluster, whose tail the sample does not show.
WAY_TO_A_CLUSTER = 2 / 3


class Window(NamedTuple):
    """How far a window reaches on each side of the boundary. The two are equal, or at least one is 0."""

    above: Any
    below: Any
    has_atom_at_zero: Any
    is_never_crossed: Any  # The gaps crowd against the boundary from one side, as those of `abs` do.
    clearance: Any  # The way from the boundary to the nearest atom or end of the gaps, over their spread.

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


def window_of(xp: Any, sort: Callable[[Any], Any], gaps: Any, relative: Any, has_dates: bool) -> Window:
    """The window of each entry of ``gaps``, whose last axis is a sample of paths.

    A window leaves out the atoms, narrow clusters and ends of the distribution, since it assumes a smooth
    density. If one of those is at the boundary or near it, the window lies on the other side alone.

    Args:
        xp: torch or jax.numpy.
        sort: It sorts along the last axis.
        gaps: A gap of 0 must be given as the smallest normal number, with the sign of its side.
        relative: The result of ``relative_width``.
        has_dates: Whether the other axes may be dates, between which the decisions interact.
    """
    ordered, is_atom, is_free = _classified(xp, sort, gaps)
    spread = _spread(xp, ordered, is_free)
    limit = _step_limit(xp, sort, gaps, spread) if has_dates else xp.full_like(spread, math.inf)
    counts, scales, rooms, ends = [], [], [], []
    for distance, is_here in ((ordered, ordered > 0), (-ordered, ordered < 0)):
        counts.append((is_free & is_here).sum(-1))
        median = abs(_quantile(xp, ordered, is_free & is_here, 0.5))
        scales.append(xp.where(counts[-1] > 0, xp.minimum(median / _HALF_MASS, limit), 0))
        rooms.append(xp.amin(xp.where(is_atom & is_here, distance, math.inf), axis=-1))
        ends.append(xp.amax(xp.where(is_free & is_here, distance, 0), axis=-1))

    fewest = min(_FEWEST_ON_A_SIDE, max(gaps.shape[-1] // 8, 1))
    both = relative * xp.minimum(*scales)
    # A side with few samples is the far end of a tail if the other is thin there too. Else the gaps may end.
    is_thin = (is_free & (abs(ordered) < (relative * spread)[..., None])).sum(-1) < 2 * _FEWEST_ON_A_SIDE
    tail_scale = xp.maximum(_TAIL_SCALE * spread, _decay_length(xp, ordered, counts[0] < counts[1]))
    in_a_tail = xp.where(is_thin, relative * xp.minimum(tail_scale, limit), 0)
    both = xp.minimum(xp.where(xp.minimum(*counts) >= fewest, both, in_a_tail), xp.minimum(*rooms))
    nearest = xp.minimum(xp.minimum(*rooms), xp.minimum(*(xp.where(end > 0, end, math.inf) for end in ends)))
    # The extreme over many dates has an atom or an end at the start. Next to that its density changes within
    # one step, which is about the spread times twice the mass of the atom.
    mass = (is_atom & xp.isfinite(ordered)).sum(-1) / gaps.shape[-1]
    layer = nearest + spread * xp.clip(2 * mass, _THINNEST_LAYER, None)
    widest = xp.where(spread > 0, xp.minimum(spread / _HALF_MASS, layer), math.inf)
    above, below = (
        xp.where(
            (count >= fewest) | (count > other),
            xp.minimum(_ONE_SIDED_WIDTH * relative * xp.minimum(scale, widest), room),
            0,
        )
        for count, other, scale, room in zip(counts, counts[::-1], scales, rooms, strict=True)
    )
    reach = (xp.maximum(both, above), xp.maximum(both, below))
    room_above, room_below = _rooms_beside_clusters(xp, ordered, is_free, reach, relative)
    above, below = xp.minimum(above, room_above), xp.minimum(below, room_below)
    both = xp.minimum(both, xp.minimum(room_above, room_below))
    is_two_sided = ONE_SIDED_VARIANCE * both >= xp.maximum(above, below)
    tiny = xp.finfo(gaps.dtype).tiny
    above, below = (
        xp.where(is_two_sided, both, xp.where(is_wider & (width > tiny), width, 0))
        for width, is_wider in ((above, above >= below), (below, below > above))
    )
    inside = (is_free & (ordered < above[..., None]) & (-ordered < below[..., None])).sum(-1)
    is_never_crossed = (xp.minimum(*counts) == 0) & (inside >= 2 * _FEWEST_ON_A_SIDE)
    clearance = xp.where((above + below > 0) & (spread > 0), nearest / spread, math.inf)
    return Window(above, below, xp.minimum(*rooms) <= tiny, is_never_crossed, clearance)


def flip_chance(xp: Any, distance: Any, is_one_sided: Any) -> Any:
    """The weight of the wrong decision at ``distance`` from the boundary, which runs from 0 to 1.

    A one-sided profile starts at 1 and is flat there, to join the other side smoothly. Its integral is 0, so
    it does not shift the boundary. That makes it negative in part.
    """
    two_sided = 0.5 + distance * (9 / 16 + 3 / 16 * distance)
    one_sided = 1 + distance * (3 - 24 * distance)
    return (1 - distance) ** 3 * xp.where(is_one_sided, one_sided, two_sided)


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


def _classified(xp: Any, sort: Callable[[Any], Any], gaps: Any) -> tuple[Any, Any, Any]:
    """The gaps in order, which of them are atoms, and which are finite and no atoms."""
    ordered = sort(xp.where(xp.isfinite(gaps), gaps, math.inf))
    reach = most_repeats(gaps.shape[-1])
    margin = xp.full_like(ordered[..., :reach], math.nan)
    is_atom = ordered == xp.concatenate([ordered[..., reach:], margin], -1)
    is_atom = is_atom | (ordered == xp.concatenate([margin, ordered[..., :-reach]], -1))
    return ordered, is_atom, xp.isfinite(ordered) & ~is_atom


def _rooms_beside_clusters(xp: Any, ordered: Any, is_free: Any, reach: tuple[Any, Any], relative: Any) -> Any:
    """How far a window may go above and below 0, for the narrow clusters within its ``reach`` on those sides.

    The differences of two prices form one, if the step between them may have no noise. A cluster that touches
    the boundary has paths that cross it, so the window is then a share of the cluster's own width.
    """
    run = max(_CLUSTER_SAMPLES, most_repeats(ordered.shape[-1]))
    if ordered.shape[-1] <= run:
        return [xp.full_like(side, math.inf) for side in reach]
    above, below = (side[..., None] for side in reach)
    is_inside = is_free & (ordered < above) & (-ordered < below)
    spans, middles = ordered[..., run:] - ordered[..., :-run], ordered[..., run // 2 : run // 2 - run]
    is_dense = _CLUSTER_DENSITY * spans * is_inside.sum(-1)[..., None] < run * (above + below)
    is_dense = is_dense & is_inside[..., run:] & is_inside[..., :-run]

    def least(values: Any) -> Any:
        return xp.amin(xp.where(is_dense, values, math.inf), axis=-1)

    lowest, highest, nearest = least(middles), -least(-middles), least(abs(middles))
    radius = (highest - lowest) / 2
    room = xp.maximum(WAY_TO_A_CLUSTER * nearest, relative * radius)
    return [xp.where(is_here | (nearest < radius), room, math.inf) for is_here in (highest > 0, lowest < 0)]


def _quantile(xp: Any, ordered: Any, is_counted: Any, level: float) -> Any:
    ranks = xp.cumsum(is_counted, -1)
    return xp.amin(xp.where(is_counted & (ranks >= level * ranks[..., -1:]), ordered, math.inf), axis=-1)


def _spread(xp: Any, ordered: Any, is_counted: Any) -> Any:
    """What would be the standard deviation of a normal sample. Heavy tails do not inflate it."""
    quartiles = _quantile(xp, ordered, is_counted, 0.75) - _quantile(xp, ordered, is_counted, 0.25)
    return xp.where(xp.isfinite(quartiles), quartiles / (2 * _HALF_MASS), 0)


def _decay_length(xp: Any, ordered: Any, is_upper: Any) -> Any:
    """The length over which the upper or the lower tail of a sample falls by a factor of e.

    In a heavy tail, such as that of a price with a high volatility, that is many times the spread.
    """
    outer, inner = _FEWEST_ON_A_SIDE, 4 * _FEWEST_ON_A_SIDE
    if ordered.shape[-1] < 8 * inner:
        return xp.zeros_like(ordered[..., 0])
    upper, lower = (
        ordered[..., -1 - outer] - ordered[..., -1 - inner],
        ordered[..., inner] - ordered[..., outer],
    )
    length = xp.where(is_upper, upper, lower) / math.log(inner / outer)
    return xp.where(xp.isfinite(length), length, 0)


def _step_limit(xp: Any, sort: Callable[[Any], Any], gaps: Any, spread: Any) -> Any:
    """The spread of the step from each entry's neighbour, along whichever axis makes it smallest."""
    limit = xp.full_like(spread, math.inf)
    for axis, length in enumerate(gaps.shape[:-1]):
        if length > 1:
            ordered, _, is_free = _classified(xp, sort, xp.diff(gaps, axis=axis))
            steps = _spread(xp, ordered, is_free)
            steps = xp.concatenate([steps[(*[slice(None)] * axis, slice(1))], steps], axis)
            # Entries that differ by a constant, as those of several strikes do, are no dates.
            are_dates = steps > 1e-3 * spread
            steps = xp.maximum(steps, spread / (2 * length**0.5))
            limit = xp.where(are_dates, xp.minimum(limit, steps), limit)
    return limit
