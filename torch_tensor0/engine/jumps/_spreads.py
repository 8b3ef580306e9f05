"""How far the gap of each edge moves, as a pilot run measures it. A window is a share of that."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch_tensor0.engine.ir._arrays import constants, filled, spread
from torch_tensor0.engine.ir._expr import Expr, lift, node
from torch_tensor0.engine.ir._marks import unmarked
from torch_tensor0.engine.ir._program import Port, Program, state
from torch_tensor0.engine.jumps._candidates import Window
from torch_tensor0.engine.jumps._dates import Dates
from torch_tensor0.engine.jumps._density import Densities
from torch_tensor0.engine.jumps._edges import Edge, random_values
from torch_tensor0.engine.jumps._ends import end_near

# The name of the output of a pilot.
GAPS = "mean.gaps"
# A gap that moves smoothly, such as that of an average, counts as moving by this share of its whole spread.
_LEAST_SHARE = 1 / 32
# Gaps of one sign that all stay within so many spreads of 0 are an atom.
_WIDEST_ATOM = 1e-3
# A variance below this share of the mean square is rounding.
_LEAST_VARIANCE = 1e-13
# A gap within this share of its two sides lies on the boundary, as a sum of capped terms may, up to rounding.
_ON_THE_BOUNDARY = 2.5e-7
# One path may lie there by chance.
_FEWEST_IN_A_PILE = 2
# The mean of |z| to the power -1/4, for a standard normal z.
_NORMAL_NEARNESS = 2**-0.125 * math.gamma(0.375) / math.sqrt(math.pi)
# The scale that a pilot finds from that mean is seldom below this share of the true one.
_LOW_BY_CHANCE = 0.8
# A peak is judged on at least so many gaps, and leaves at least this share of the window.
_FEWEST_IN_A_PEAK, _LEAST_BESIDE_A_PEAK = 64, 1 / 128
# Next to an ``End``, a window is that of a spread of so many times the way to it.
_SPREAD_BESIDE_AN_END = 3
# A boundary within so many spreads of an end tests whether a path rests on it.
_ON_AN_END = 1e-5


class _Sums(NamedTuple):
    """What a pilot adds up for one edge. All but the first five fields take a path's last gap only."""

    changes: Expr  # How many changes of the gap from one date to the next were seen.
    squared_changes: Expr
    free: Expr  # How many gaps had a density, on all dates.
    nearness: Expr  # The sum of their sizes, each to the power -1/4.
    ways_to_the_end: Expr  # For those gaps, the distances of their ``End``. It is NaN if any has reached it.
    paths: Expr  # Those with a gap.
    above: Expr
    below: Expr
    total: Expr
    squares_above: Expr
    squares_below: Expr
    resting: Expr  # The paths of a ``_Pile``.
    resting_sizes: Expr


def pilot_of(program: Program, edges: Sequence[Edge], dates: Dates, others: Sequence[Expr]) -> Program:
    """The summed program that walks the paths of ``program``, and measures the gaps of its ``edges``.

    The last rows of its output are the sums of the ``others``, which are values of the end.
    """
    densities = Densities(program, dates, [edge.gap for edge in edges])
    initial, updated, noted = densities.states()
    changes = {"step": updated, "observe": noted}
    # The twins of an earlier derivative are put next to their boundaries, which is no peak of the model's.
    may_peak = all(port.name != GAPS for port in program.inputs)
    random = random_values(program)
    sums: list[Expr] = []

    def new_state(start: Expr) -> Expr:
        initial[len(initial)] = start
        return state(len(initial) - 1, start.size)

    for edge in edges:
        size, gap = edge.windows, edge.gap
        resting = spread(_resting_side(edge), size)
        is_free = (densities.of(gap) == 1) & _is_finite(gap) & (resting == 0) if may_peak else lift(0.0)
        nearness = node("where", is_free, 1 / abs(gap).sqrt().sqrt(), 0.0)
        zeros = filled(0.0, size)
        end = end_near(edge, random)
        way = node("where", end.is_reached, math.nan, node("where", is_free, end.distance, 0.0))
        running = [zeros, zeros, is_free, nearness, way]
        if edge.section in changes:
            is_due = all_of(dates.schedule(edge.gates))
            is_own = constants(edge.columns) == node("column") if edge.columns else is_due
            last, rested = new_state(filled(math.nan, size)), new_state(zeros)
            new = {
                last: node("where", _is_finite(gap), gap, last),
                rested: node("where", _is_finite(gap), resting, rested),
            }
            due = dates.by_column(is_due)
            if edge.section == "step" or due is None or due.sum() > 1:
                before = new_state(lift(math.nan)) if edge.columns else last
                if edge.columns:
                    noted[before.fields[0]] = node("where", is_due & _is_finite(gap), gap, before)
                is_seen = _is_finite(gap - before)
                running[:2] = is_seen, node("where", is_seen, (gap - before) ** 2, 0.0)
            for place, term in enumerate(running):
                if term is not zeros:
                    running[place] = so_far = new_state(zeros)
                    new[so_far] = so_far + term
            changes[edge.section] |= {old.fields[0]: node("where", is_own, x, old) for old, x in new.items()}
        elif edge.section == "start":
            last, rested = new_state(gap), new_state(resting)
            running[2:] = [new_state(spread(term, size)) for term in running[2:]]
        else:
            last, rested = gap, resting
        value = node("where", _is_finite(last), last, 0.0)
        sides = (value > 0, value < 0, value, value.max(0) ** 2, value.min(0) ** 2)
        terms = (*running, _is_finite(last), *sides, rested, abs(rested * value))
        sums += [spread(term, size) for term in _Sums(*terms)]
    sums += others
    port = Port("param", GAPS, sum(term.size for term in sums))
    return Program(program.inputs, (port,), initial, updated, (tuple(sums),), noted)


def _resting_side(edge: Edge) -> Expr:
    """For a path on the boundary, 1 if its flag holds and -1 if it fails. For any other, 0."""
    left, right = map(unmarked, edge.flag.operands)
    holds = edge.gap > 0 if edge.flag.op == "lt" else edge.gap >= 0
    is_resting = _is_finite(edge.gap) & (abs(edge.gap) <= _ON_THE_BOUNDARY * (abs(left) + abs(right)))
    return node("where", is_resting, 2 * holds - 1, 0.0)


def windows_from(number: int, edges: Sequence[Edge], blank: Window) -> list[Window]:
    """``blank`` for each gap, filled in from the pilot's output as the input ``number``.

    A gap that is compared at many dates has its spread over one of them, since its outcomes at neighbouring
    dates are bound together at that scale.
    """
    windows, row = [], 0
    for edge in edges:
        size = edge.windows
        places = range(row, row + size * len(_Sums._fields), size)
        sums = _Sums(*(node("param", fields=(number, place), size=size) for place in places))
        row = places.stop
        found = _spread_of(sums)
        share = _share_beside_a_peak(sums, found).min(_share_beside_an_end(sums, found))
        window = blank._replace(spread=found, share=blank.share * share)
        upper, lower = _Side(sums.above, sums.squares_above), _Side(sums.below, sums.squares_below)
        pile = _Pile(sums.resting, sums.resting_sizes)
        atom = upper.atom(found).max(lower.atom(found)).max(pile.atom())
        windows.append(window._replace(sign=_sign_of(edge, window.width, upper, lower, pile), atom=atom))
    return windows


def _spread_of(sums: _Sums) -> Expr:
    square = (sums.squares_above + sums.squares_below) / sums.paths
    variance = square - (sums.total / sums.paths) ** 2
    whole = node("where", variance > _LEAST_VARIANCE * square, variance.sqrt(), 0.0)
    by_date = (sums.squared_changes / sums.changes).sqrt().max(_LEAST_SHARE * whole).min(whole)
    return node("where", sums.changes > 0, by_date, whole)


def _share_beside_a_peak(sums: _Sums, spread: Expr) -> Expr:
    """The share of a window that is left if its gaps crowd closer to 0 than their ``spread`` suggests.

    The steps of a pure jump process do: most are tiny, and a few large ones make the spread. Such a peak is
    steep as well as high, so the share is the square of the ratio of the two scales.
    """
    scale = (_NORMAL_NEARNESS * sums.free / sums.nearness) ** 4
    share = ((scale / (_LOW_BY_CHANCE * spread)) ** 2).max(_LEAST_BESIDE_A_PEAK)
    return node("where", (sums.free >= _FEWEST_IN_A_PEAK) & (share < 1), share, 1.0)


def _share_beside_an_end(sums: _Sums, spread: Expr) -> Expr:
    """The share of a window that is left near an end of the gaps that no path has reached."""
    distance = sums.ways_to_the_end / (sums.free * spread)
    return node("where", distance > _ON_AN_END, (_SPREAD_BESIDE_AN_END * distance).min(1), 1.0)


class _Side(NamedTuple):
    """The gaps of one sign that a pilot has seen."""

    paths: Expr
    squares: Expr

    def reaches(self, width: Expr) -> Expr:
        return self.squares > self.paths * width * width

    def atom(self, spread: Expr) -> Expr:
        """A bound on these gaps if they all lie next to 0, for gaps with this ``spread``, and else 0."""
        bound = 2 * (self.squares / self.paths).sqrt()
        return node("where", bound < _WIDEST_ATOM * spread, bound, 0.0)


class _Pile(NamedTuple):
    """The paths that a pilot has seen on the boundary."""

    paths: Expr  # It is negative if their flag fails.
    sizes: Expr  # The sum of the sizes of their gaps.

    @property
    def is_seen(self) -> Expr:
        return abs(self.paths) >= _FEWEST_IN_A_PILE

    def atom(self) -> Expr:
        """A bound on their gaps, or 0 without a pile."""
        return node("where", self.is_seen, 2 * self.sizes / abs(self.paths), 0.0)


def _sign_of(edge: Edge, width: Expr, above: _Side, below: _Side, pile: _Pile) -> Expr:
    """The side of the boundary on which a window must lie to hold no pile of paths, or 0 for both.

    Paths that never cross may pile up at a gap of 0, as where it absorbs them. The window then lies where the
    flag differs from theirs. In ``x < 1e-8`` they pile up just past it, and the window lies opposite them.
    So it does for a pile with paths on both sides: those that join it from its own side change no flag.
    """
    is_crossed = (above.paths > 0) & (below.paths > 0)
    away_from_zero = 1.0 if edge.flag.op == "lt" else -1.0
    sign = node("where", is_crossed, above.reaches(width) - below.reaches(width), away_from_zero)
    return node("where", (sign == 0) & pile.is_seen, node("where", pile.paths > 0, -1.0, 1.0), sign)


def all_of(gates: dict[Expr, bool]) -> Expr:
    """Whether all ``gates`` are met."""
    met = lift(1.0)
    for condition, side in reversed(gates.items()):
        met = node("where", condition, *((met, 0.0) if side else (0.0, met)))
    return met


def _is_finite(value: Expr) -> Expr:
    return abs(value) < math.inf
