"""Tells for each path whether two values rest on one and the same noise, which then cancels between them.

A step may have no noise, as when a variance is cut off at 0 or no jump comes. The price after it is then a
function of the price before it. Each has a wide density, but their difference has a very narrow one, and
their ratio is an atom.

So each value has an *origin*: the last value behind it in which different noises met. Values with equal
origins are functions of one random number, and their slopes in that number show how much of it cancels.
"""

from functools import partial, reduce
from typing import NamedTuple

from torch_tensor0.engine.autodiff._calculus import partials
from torch_tensor0.engine.ir._expr import Expr, is_constant, lift, node
from torch_tensor0.engine.ir._marks import unmarked
from torch_tensor0.engine.jumps._trails import SMOOTH, Trail, Trails, chosen, has_moved, start_of
from torch_tensor0.engine.tracing._functions import detached

# If at least this share of the noise is left, a difference counts as having all of it.
_WIDE_SHARE = 0.25
# If less than this is left, it is rounding.
_LEAST_SHARE = 1e-6


class _Noise(NamedTuple):
    origin: Expr
    slope: Expr  # That of the value in its origin. It is 0 if no continuous draw reaches the value.


class Origins(Trails):
    """The origin of each value, and the slope of the value in it."""

    length = len(_Noise._fields)

    def share_left(self, value: Expr) -> Expr:
        """How wide the density of a sum or a product is, from 0 to 1, beside those of its operands."""
        origin, slope = self.of(value)
        terms = self._terms(value)
        share = abs(slope) / reduce(Expr.__add__, [abs(term.slope) for term in terms])
        is_shared = share < _WIDE_SHARE
        for term in terms:
            is_shared &= (term.origin == origin) | (term.slope == 0)
        return detached(node("where", is_shared, (share > _LEAST_SHARE) * share * (1 / _WIDE_SHARE), 1.0))

    def computed(self, value: Expr) -> Trail:
        if value.op in SMOOTH:
            return reduce(partial(_joined, value), self._terms(value))
        fresh = _Noise(unmarked(value), lift(1.0))
        if value.op == "result":
            return chosen(has_moved(value), fresh, self.of(start_of(value)))
        return fresh._replace(slope=has_moved(value)) if value.op == "load" else fresh

    def _terms(self, value: Expr) -> list[_Noise]:
        """For each operand, its origin and the slope of ``value`` in that, through this operand."""
        terms = []
        for operand, slope_through in partials(value, zero_wins=True):
            origin, slope = self.of(operand)
            terms.append(_Noise(origin, slope if is_constant(slope, 0.0) else slope_through(slope)))
        return terms


def _joined(value: Expr, first: _Noise, second: _Noise) -> _Noise:
    """The noise of ``value``, which two terms reach."""
    if is_constant(first.slope, 0.0) or is_constant(second.slope, 0.0):
        return second if is_constant(first.slope, 0.0) else first
    shared = _Noise(first.origin, first.slope + second.slope)
    both = chosen(first.origin == second.origin, shared, _Noise(value, lift(1.0)))
    return _Noise(*chosen(first.slope == 0, second, chosen(second.slope == 0, first, both)))
