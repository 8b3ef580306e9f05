"""The boundary terms that a path can offer, and the choice of one of them.

An edge with the gap g adds E[delta(g) dg (F+ - F-)] to the derivative of a mean, where F+ and F- are the
results with its flag set and cleared. Each time that an edge is compared, it offers such a term with a
weight. A path keeps one offer, chosen in proportion to the weights (Chao 1982), and divides it by its chance.
"""

import math
import operator
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from torch_tensor0.engine.ir._arrays import positions, scanned, total
from torch_tensor0.engine.ir._expr import Expr, is_constant, lift, node, operands_first, with_operands
from torch_tensor0.engine.jumps._boundary import Boundary
from torch_tensor0.engine.jumps._edges import Edge, Gates
from torch_tensor0.engine.tracing._functions import detached, with_slopes_of

# A boundary is solved for as long as that has no more than three times the variance of its window.
_LEAST_SLOPE = 1 / 24
# Beyond this many standard deviations a boundary has no weight. Subnormal weights would slow a CPU down.
_FARTHEST = 10.0
# A side such as ``x - strike`` hides how large its terms are, so it counts as this many spreads more.
_SPREADS_IN_A_SIDE = 64
# The share of its weight that is left to an offer which a hint speaks against.
_UNLIKELY = 1 / 16


class Term(NamedTuple):
    """A boundary term over its weight: ``gain * (F+ - F-) * d(push)``."""

    time: Expr  # With ``number``, it names one comparison of the path, and orders them all.
    number: Expr
    distance: Expr  # The size of the gap on the path of the twins.
    gain: Expr
    push: Expr


class Offer(NamedTuple):
    weight: Expr  # It has no derivative.
    term: Term
    shifts: Mapping[Expr, Expr]  # What the twins add to the draws of this step.


class Window(NamedTuple):
    """The gaps that count as lying on the boundary."""

    spread: Expr
    sign: Expr  # That of its gaps, if it lies on one side of the boundary, and else 0.
    atom: Expr  # Gaps up to this size belong to paths that pile up at the boundary, and do not cross it.
    share: Expr  # Its width over the spread.
    rounding: float  # How far a gap may be off, relative to its sides.

    def margin(self, flag: Expr) -> Expr:
        """A gap of ``flag`` that is as good as 0, but has a sure sign."""
        left, right = map(detached, flag.operands)
        return self.rounding * (abs(left) + abs(right)) + self.rounding * _SPREADS_IN_A_SIDE * self.spread

    @property
    def width(self) -> Expr:
        return self.spread * self.share

    @property
    def is_two_sided(self) -> Expr:
        return self.sign == 0


class Watched(NamedTuple):
    """An edge, with all that its offers need to know of it."""

    edge: Edge
    window: Window
    hints: Gates


def in_window(edge: Edge, window: Window, has_density: Expr, time: Expr, number: Expr) -> Offer:
    """The offer of a path whose own gap is small, if that gap ``has_density`` there.

    The kernel 6 (1 - u) (1 - 2 u) has no first moment, so the bias is of the second order in the width even
    if the payoff or the density has a kink on the boundary.
    """
    size = window.is_two_sided.where(abs(edge.gap), window.sign * edge.gap)
    fixed = detached(size)
    u = size * (1 / window.width)
    gain = (1 - u) * (1 - 2 * u) * (6 / window.spread)
    is_inside = (fixed > 0) & (fixed < window.width) & has_density
    return Offer(
        is_inside * (window.is_two_sided.where(0.5, 1.0) / window.share),
        Term(time, number, fixed, gain, edge.gap),
        {},
    )


def on_boundary(boundary: Boundary, edge: Edge, window: Window, side: Expr, unsolved: Offer) -> Offer:
    """The offer whose twins are moved onto the boundary, which has no bias.

    They stop at a margin from it, on a ``side`` that is 1 or -1 with equal chances, as in a window.

    Where the draws of this step hardly move the gap, as under a variance near 0, the window's offer,
    ``unsolved``, serves instead.
    """
    root, slope, distance, direction = boundary
    fixed, steepness = detached(root), detached(abs(slope))
    scale = (window.spread > 0).where(window.spread, 1.0)
    is_near = abs(fixed) < _FARTHEST
    near = node("where", is_near, fixed, 0.0)
    weight = (-0.5 * near * near).exp() * (scale / math.sqrt(2 * math.pi)) * (1 / steepness)
    density_ratio = with_slopes_of(lift(1.0), (0.5 * (fixed - root) * (fixed + root)).exp())
    gain = density_ratio * (detached(slope) * (-1 / scale))
    term = unsolved.term._replace(distance=lift(0.0), gain=gain, push=root)
    distance += side * window.margin(edge.flag) * (1 / steepness)
    shifts = {draw: distance * share for draw, share in direction.items()}
    solved = Offer(node("where", is_near, weight, 0.0), term, shifts)
    return _either(steepness > _LEAST_SLOPE * window.width, solved, unsolved)


def of_chance(chance: Expr, time: Expr, number: Expr) -> Offer:
    """The offer of an event whose ``chance`` is 0."""
    return Offer(detached(chance) == 0, Term(time, number, lift(math.nan), lift(1.0), chance), {})


def _choice(condition: Expr, first: Expr, second: Expr) -> Expr:
    return first if first is second else node("where", condition, first, second)


def _either(condition: Expr, first: Offer, second: Offer) -> Offer:
    zero = lift(0.0)
    return Offer(
        _choice(condition, first.weight, second.weight),
        Term(*(_choice(condition, a, b) for a, b in zip(first.term, second.term, strict=True))),
        {
            draw: _choice(condition, first.shifts.get(draw, zero), second.shifts.get(draw, zero))
            for draw in {**first.shifts, **second.shifts}
        },
    )


def gated(is_open: Expr, offer: Offer) -> Offer:
    return (
        offer
        if is_constant(is_open, 1.0)
        else offer._replace(weight=node("where", is_open, offer.weight, 0.0))
    )


def hinted(is_promising: Expr, offer: Offer) -> Offer:
    """``offer``, which is rarely chosen unless it ``is_promising`` on the path of its twins."""
    if is_constant(is_promising, 1.0):
        return offer
    new: dict[Expr, Expr] = {}
    for value in operands_first([is_promising]):
        if value in offer.shifts:
            new[value] = value + offer.shifts[value]
        elif value.op in ("edge", "kink"):  # The term does not change with its weight.
            new[value] = detached(new[value.operands[0]])
        else:
            new[value] = with_operands(value, [new[operand] for operand in value.operands])
    weight, gain = (node("where", new[is_promising], 1.0, factor) for factor in (_UNLIKELY, 1 / _UNLIKELY))
    return Offer(offer.weight * weight, offer.term._replace(gain=offer.term.gain * gain), offer.shifts)


class Choice(NamedTuple):
    """What a path has chosen so far. The weight of its ``offer`` is that of all offers together."""

    offer: Offer
    is_new: Expr  # It was made in this section.
    lot: Expr  # A uniform draw that has not decided anything yet.

    def if_(self, condition: Expr, otherwise: "Choice") -> "Choice":
        if is_constant(condition, 1.0):
            return self
        rest = (_choice(condition, a, b) for a, b in zip(self[1:], otherwise[1:], strict=True))
        return Choice(_either(condition, self.offer, otherwise.offer), *rest)

    def after(self, offers: Sequence[Offer]) -> "Choice":
        """The choice once these ``offers`` have been made too."""
        weights = [total(offer.weight) for offer in offers]
        ends = list(accumulate(weights, Expr.__add__))
        whole = self.offer.weight + ends[-1]
        point = self.lot * whole
        # Where the point lies within the weight of the chosen offer tells nothing about that choice.
        chosen, rest = self.offer, point - ends[-1]
        for offer, weight, end in reversed(list(zip(offers, weights, ends, strict=True))):
            entry, within = _one_entry(offer, point - (end - weight))
            chosen, rest = _either(point < end, entry, chosen), node("where", point < end, within, rest)
        lot = (whole > 0).where(rest / chosen.weight, self.lot)
        return Choice(chosen._replace(weight=whole), (point < ends[-1]) | self.is_new, lot)


def _one_entry(offer: Offer, point: Expr) -> tuple[Offer, Expr]:
    """The entry of an array of window offers on which ``point`` falls, and how far within its weight."""
    size = offer.weight.size
    if size == 1:
        return offer, point
    ends = scanned(offer.weight, operator.add)
    is_offered = offer.weight > 0
    rank = (total(is_offered & (ends <= point)) + 1).min(total(is_offered))
    is_it = is_offered & (scanned(is_offered, operator.add) == rank)

    def entry(values: Expr) -> Expr:
        return values if values.size == 1 else total(node("where", is_it, values, 0.0))

    term = offer.term._replace(number=offer.term.number + positions(size))
    return Offer(entry(offer.weight), Term(*map(entry, term)), {}), point - entry(ends - offer.weight)
