"""The boundary terms that a path can offer.

An edge with the gap g adds E[delta(g) dg (F+ - F-)] to the derivative of a mean, where F+ and F- are the
results with its flag set and cleared. Each time that an edge is compared, it offers such a term with a
weight, which says how much the term is likely to matter. A path keeps one offer, as ``_choices`` explains.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from torch_tensor0.engine.ir._expr import Expr, is_constant, lift, node, operands_first, with_operands
from torch_tensor0.engine.ir._marks import COMPARISONS
from torch_tensor0.engine.jumps._boundary import Boundary, is_crossed
from torch_tensor0.engine.jumps._edges import Edge, Gates
from torch_tensor0.engine.tracing._functions import detached

_PEAK_DENSITY = 1 / math.sqrt(2 * math.pi)
# A boundary is solved for as long as that has no more than three times the variance of its window.
_LEAST_SLOPE = 1 / 24
# Beyond this many standard deviations a boundary has no weight. Subnormal weights would slow a CPU down.
_FARTHEST = 10.0
# A side such as ``x - strike`` hides how large its terms are, so it counts as this many spreads more.
_SPREADS_IN_A_SIDE = 64
# The share of its weight that is left to an offer which a hint speaks against.
_UNLIKELY = 1 / 16


class Crossing(NamedTuple):
    """The comparison at which the twins of a path part."""

    time: Expr  # With ``number``, it names one comparison of the path, and orders them all.
    number: Expr
    distance: Expr  # The size of the gap on the path of the twins.


class Move(NamedTuple):
    """What the twins add to the draws of a step, to reach a boundary."""

    length: Expr
    direction: Mapping[Expr, Expr]  # The share of each draw.

    def of(self, draw: Expr) -> Expr:
        """The ``draw`` of the twins."""
        return draw + self.length * self.direction[draw]


NO_MOVE = Move(lift(0.0), {})


class Term(NamedTuple):
    """The boundary term ``gain * (F+ - F-) * d(push)``."""

    gain: Expr
    push: Expr


class Offer(NamedTuple):
    weight: Expr  # It has no derivative.
    crossing: Crossing
    move: Move
    term: Term


class Window(NamedTuple):
    """The gaps that count as lying on the boundary."""

    spread: Expr
    sign: Expr  # That of its gaps, if it lies on one side of the boundary, and else 0.
    atom: Expr  # Gaps up to this size belong to paths that pile up at the boundary, and do not cross it.
    share: Expr  # Its width over the spread.
    rounding: float  # How far a gap may be off, relative to its sides.

    def margin(self, flag: Expr, count: float = 1.0) -> Expr:
        """A gap of ``flag`` that is as good as 0 but has a sure sign, or ``count`` times that."""
        # Near a boundary the two sides are alike. The one without the mark is often the same on all paths.
        side = detached(min(flag.operands, key=lambda operand: operand.op == "edge"))
        return (count * self.rounding) * (2 * abs(side) + _SPREADS_IN_A_SIDE * self.spread)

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
    stake: Expr  # A factor on their weights.


def in_window(edge: Edge, window: Window, has_density: Expr, time: Expr, number: Expr) -> Offer:
    """The offer of a path whose own gap is small, if that gap ``has_density`` there.

    The kernel 6 (1 - u) (1 - 2 u) has no first moment, so the bias is of the second order in the width even
    if the payoff or the density has a kink on the boundary.
    """
    size = window.is_two_sided.where(abs(edge.gap), window.sign * edge.gap)
    fixed = detached(size)
    u = size * (1 / window.width)
    weight = window.is_two_sided.where(0.5, 1.0) / window.share
    gain = (1 - u) * (1 - 2 * u) * (6 * weight / window.spread)
    is_inside = (fixed > 0) & (fixed < window.width) & has_density
    return Offer(is_inside * weight, Crossing(time, number, fixed), NO_MOVE, Term(gain, edge.gap))


def on_boundary(boundary: Boundary, edge: Edge, window: Window, side: Expr, unsolved: Offer) -> Offer:
    """The offer whose twins are moved onto the boundary, which has no bias.

    They stop at a margin from it, on a ``side`` that is 1 or -1 with equal chances, as in a window.

    Where the draws of this step hardly move the gap, as under a variance near 0, the window's offer,
    ``unsolved``, serves instead.
    """
    root, slope, distance, direction = boundary
    steepness = detached(abs(slope))
    flatness = 1 / steepness
    scale = (window.spread > 0).where(window.spread, 1.0) * _PEAK_DENSITY
    square = detached(root * root)
    is_near = square < _FARTHEST**2
    weight = is_near.where((-0.5 * is_near.where(square, 0.0)).exp() * (scale * flatness), 0.0)
    gain = (-0.5 * root * root).exp() * (detached(slope) > 0).where(-_PEAK_DENSITY, _PEAK_DENSITY)
    length = distance + (side * flatness) * window.margin(edge.flag)

    # Draws that do not move the gap have no direction, and even a move of length 0 needs a finite one.
    direction = {draw: (abs(share) < math.inf).where(share, 0.0) for draw, share in direction.items()}
    is_solved = steepness > _LEAST_SLOPE * window.width
    return Offer(
        either(is_solved, weight, unsolved.weight),
        unsolved.crossing._replace(distance=either(is_solved, lift(0.0), unsolved.crossing.distance)),
        Move(either(is_solved, length, lift(0.0)), direction),
        either_of(is_solved, Term(gain, root), unsolved.term),
    )


def of_chance(chance: Expr, time: Expr, number: Expr) -> Offer:
    """The offer of an event whose ``chance`` is 0."""
    crossing = Crossing(time, number, lift(math.nan))
    return Offer(detached(chance) == 0, crossing, NO_MOVE, Term(lift(1.0), chance))


def either(condition: Expr, first: Expr, second: Expr) -> Expr:
    return first if first is second else node("where", condition, first, second)


_Fields = TypeVar("_Fields", Crossing, Term)


def either_of(condition: Expr, first: _Fields, second: _Fields) -> _Fields:
    return type(first)(*(either(condition, a, b) for a, b in zip(first, second, strict=True)))


def gated(is_open: Expr, offer: Offer) -> Offer:
    return (
        offer
        if is_constant(is_open, 1.0)
        else offer._replace(weight=node("where", is_open, offer.weight, 0.0))
    )


def hinted(is_promising: Expr, stake: Expr, offer: Offer) -> Offer:
    """``offer`` at this ``stake``. It is rarely chosen unless it ``is_promising`` for its twins."""
    if is_constant(is_promising, 1.0):
        return offer._replace(weight=offer.weight * stake)
    length, direction = offer.move
    on_the_path: dict[Expr, Expr] = {}
    on_the_twins: dict[Expr, Expr] = {}
    for value in operands_first([is_promising]):
        for new in (on_the_path, on_the_twins):
            if value.op in ("edge", "kink"):  # The term does not change with its weight.
                new[value] = detached(new[value.operands[0]])
            else:
                new[value] = with_operands(value, [new[operand] for operand in value.operands])
        if value in direction:
            on_the_twins[value] = offer.move.of(value)
        elif value.op in COMPARISONS and (crossed := is_crossed(value, length, direction)) is not None:
            on_the_twins[value] = (on_the_path[value] == 0) == crossed
    factor = node("where", on_the_twins[is_promising], stake, stake * _UNLIKELY)
    return offer._replace(weight=offer.weight * factor)
