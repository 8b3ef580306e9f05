"""The choice of one offer among all that a path makes.

It is made as they come, in proportion to their weights (Chao 1982). Its term is then divided by its chance.
"""

import operator
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from torch_tensor0.engine.ir._arrays import positions, scanned, total
from torch_tensor0.engine.ir._expr import Expr, is_constant, lift, node
from torch_tensor0.engine.jumps._candidates import Crossing, Move, Offer, Term, either, either_of


class Choice(NamedTuple):
    """What a path has chosen so far."""

    whole: Expr  # The weight of all offers together.
    weight: Expr  # That of the chosen one.
    crossing: Crossing
    move: Move
    is_new: Expr  # It was made in this section.
    lot: Expr  # A uniform draw that has not decided anything yet.
    offers: tuple[Offer, ...] = ()  # Those of this section. Of an array, it has the entry that was drawn.

    def if_(self, condition: Expr, otherwise: "Choice") -> "Choice":
        """This choice, which has seen more offers than ``otherwise``, only where ``condition`` holds."""
        if is_constant(condition, 1.0):
            return self
        return Choice(
            either(condition, self.whole, otherwise.whole),
            either(condition, self.weight, otherwise.weight),
            either_of(condition, self.crossing, otherwise.crossing),
            _moved([condition], [self.move], otherwise.move),
            either(condition, self.is_new, otherwise.is_new),
            either(condition, self.lot, otherwise.lot),
            self.offers,
        )

    def after(self, offers: Sequence[Offer]) -> "Choice":
        """The choice once these ``offers`` have been made too."""
        ends = list(accumulate((total(offer.weight) for offer in offers), Expr.__add__))
        whole = self.whole + ends[-1]
        point = self.lot * whole
        starts = [lift(0.0), *ends[:-1]]
        drawn = [_one_entry(offer, point - start) for offer, start in zip(offers, starts, strict=True)]
        entries, ways_within = zip(*drawn, strict=True)
        is_reached = [point < end for end in ends]
        picked = partial(_picked, is_reached)
        weight = picked([entry.weight for entry in entries], self.weight)
        by_field = zip(*(entry.crossing for entry in entries), strict=True)
        crossing = Crossing(*map(picked, by_field, self.crossing))
        move = _moved(is_reached, [entry.move for entry in entries], self.move)
        # Where the point lies within the weight of the chosen offer tells nothing about that choice.
        share = picked(ways_within, point - ends[-1]) / either(is_reached[-1], weight, self.whole)
        lot = either(whole > 0, share, self.lot)
        is_new = is_reached[-1] | self.is_new
        return Choice(whole, weight, crossing, move, is_new, lot, (*self.offers, *entries))

    @property
    def term(self) -> Term:
        """The term of a choice that ``is_new``. It reads the ``crossing``, and no weight or lot."""
        time, number, _ = self.crossing
        first, *others = self.offers
        term = first.term
        for offer in others:
            is_it = (time == offer.crossing.time) & (number == offer.crossing.number)
            term = either_of(is_it, offer.term, term)
        return term


def _picked(flags: Sequence[Expr], values: Sequence[Expr], otherwise: Expr) -> Expr:
    """The first of ``values`` whose flag holds. A flag that holds implies all later ones."""
    picked, following = otherwise, None
    for flag, value in reversed(list(zip(flags, values, strict=True))):
        if value is not following:
            picked = either(flag, value, picked)
        following = value
    return picked


def _moved(flags: Sequence[Expr], moves: Sequence[Move], otherwise: Move) -> Move:
    """The first of ``moves`` whose flag holds, as in ``_picked``."""
    zero = lift(0.0)
    length = _picked(flags, [move.length for move in moves], otherwise.length)
    # A move without a direction has a length of 0, so any direction serves it.
    last = otherwise.direction or moves[-1].direction
    direction = {
        draw: _picked(flags, [move.direction.get(draw, zero) for move in moves], last.get(draw, zero))
        for draw in {draw: None for move in (*moves, otherwise) for draw in move.direction}
    }
    return Move(length, direction)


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

    crossing = offer.crossing._replace(number=offer.crossing.number + positions(size))
    found = Offer(
        entry(offer.weight), Crossing(*map(entry, crossing)), offer.move, Term(*map(entry, offer.term))
    )
    return found, point - entry(ends - offer.weight)
