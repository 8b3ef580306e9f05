"""How far the gap of each edge moves, as a pilot run measures it. A window is a share of that."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch_tensor0.engine.ir._arrays import filled, spread
from torch_tensor0.engine.ir._expr import Expr, lift, node
from torch_tensor0.engine.ir._marks import unmarked
from torch_tensor0.engine.ir._program import Port, Program, state
from torch_tensor0.engine.jumps._candidates import Window
from torch_tensor0.engine.jumps._dates import Dates
from torch_tensor0.engine.jumps._edges import Edge

# The name of the output of a pilot.
GAPS = "mean.gaps"
# For each edge: the paths with a gap, those above and below 0, its sum, its squares above and below 0, and
# the changes that were seen with theirs. Then come the paths of a ``_Pile`` and the sizes of their gaps.
_SUMS = 10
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


def pilot_of(program: Program, edges: Sequence[Edge], dates: Dates) -> Program:
    """The summed program that walks the paths of ``program``, and measures the gaps of its ``edges``."""
    initial = dict(program.initial)
    changes = {"step": dict(program.updated), "observe": dict(program.noted)}
    sums: list[Expr] = []

    def new_state(start: Expr) -> Expr:
        initial[len(initial)] = start
        return state(len(initial) - 1, start.size)

    for edge in edges:
        size, gap = edge.flag.size, edge.gap
        squares, count = filled(0.0, size), filled(0.0, size)
        resting = spread(_resting_side(edge), size)
        if edge.section in changes:
            is_due = all_of(dates.schedule(edge.gates))
            last = new_state(filled(math.nan, size))
            is_seen = _is_finite(gap - last)
            rested = new_state(filled(0.0, size))
            new = {
                last: node("where", _is_finite(gap), gap, last),
                rested: node("where", _is_finite(gap), resting, rested),
            }
            due = dates.by_column(is_due)
            if edge.section == "step" or due is None or due.sum() > 1:
                squares, count = new_state(squares), new_state(count)
                new |= {
                    squares: squares + node("where", is_seen, (gap - last) ** 2, 0.0),
                    count: count + is_seen,
                }
            changes[edge.section] |= {old.fields[0]: node("where", is_due, x, old) for old, x in new.items()}
        elif edge.section == "start":
            last, rested = new_state(gap), new_state(resting)
        else:
            last, rested = gap, resting
        value = node("where", _is_finite(last), last, 0.0)
        sides = (value.max(0) ** 2, value.min(0) ** 2)
        pile = (rested, abs(rested * value))
        terms = (_is_finite(last), value > 0, value < 0, value, *sides, count, squares, *pile)
        sums += [spread(term, size) for term in terms]
    port = Port("param", GAPS, sum(term.size for term in sums))
    return Program(program.inputs, (port,), initial, changes["step"], (tuple(sums),), changes["observe"])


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
        size = edge.flag.size
        paths, above, below, total, squares_above, squares_below, count, squares, *resting = (
            node("param", fields=(number, row + size * place), size=size) for place in range(_SUMS)
        )
        row += size * _SUMS
        square = (squares_above + squares_below) / paths
        variance = square - (total / paths) ** 2
        whole = node("where", variance > _LEAST_VARIANCE * square, variance.sqrt(), 0.0)
        by_date = (squares / count).sqrt().max(_LEAST_SHARE * whole).min(whole)
        found = node("where", count > 0, by_date, whole)
        window = blank._replace(spread=found)
        upper, lower = _Side(above, squares_above), _Side(below, squares_below)
        pile = _Pile(*resting)
        atom = upper.atom(found).max(lower.atom(found)).max(pile.atom())
        windows.append(window._replace(sign=_sign_of(edge, window.width, upper, lower, pile), atom=atom))
    return windows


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
