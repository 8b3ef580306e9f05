"""Gaps for comparisons with the variance of a QE step, whose law has an atom at 0.

A window on the variance itself would be biased. The quadratic law comes to 0 without crossing it, with a
density that has no bound, and on a fine grid the exponential law is narrower than any window. So:

- A comparison with a level above 0 is made in logarithms, which keep the atom out of every window.
- A comparison with 0 is made on a *height*. That is 0 exactly where the variance is, a standard exponential
  where it has left the atom by the exponential law, and at least 1 under the quadratic law. Sums, products,
  extremes and entries of variances have heights too: the same operations on their heights.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch_tensor0.engine.ir._arrays import total
from torch_tensor0.engine.ir._expr import Expr, lift, node, with_operands
from torch_tensor0.engine.ir._marks import is_touching, itself
from torch_tensor0.engine.ir._program import Program, state
from torch_tensor0.engine.tracing._functions import detached

# For each operation, the operands that it takes as amounts. If none of them is negative, its result is not,
# and whether that is 0 depends only on which of them are.
_AMOUNTS = {
    **dict.fromkeys(("add", "mul", "max", "min", "join", "product"), (0, 1)),
    **dict.fromkeys(("sqrt", "slice", "gather", "div"), (0,)),
    "fma": (0, 1, 2),
    "where": (1, 2),
}
# A comparison that tells a variance of 0 from this one is taken for a test of the atom.
_TINY_VARIANCE = 1e-6


class Height(NamedTuple):
    value: Expr
    is_valid: Expr  # No weight or other invariant among the amounts is negative.


def _choice_of_law(value: Expr) -> Expr:
    """``value``, or if it is a step in the form for long grids, the plain step that is 0 when it is."""
    if value.op != "where":
        return value
    condition, _, plain = value.operands
    is_small_change = condition.op == "lt" and [side.op for side in condition.operands] == ["detach", "abs"]
    return itself(plain) if is_small_change else value


def _is_qe_step(value: Expr) -> bool:
    choice = _choice_of_law(value)
    return choice.op == "where" and is_touching(choice.operands[1])


def _height_of_step(step: Expr) -> Expr:
    is_quadratic, quadratic, exponential = _choice_of_law(step).operands
    (square,) = [factor for factor in quadratic.operands if factor.op == "kink"]
    (excess,) = [factor for factor in exponential.operands if factor.op == "max"]
    # The square gives a pilot a spread to measure, even if it meets no other law.
    return node("where", is_quadratic, (detached(quadratic) > 0) * (1 + detached(square)), excess)


class Heights:
    """Makes heights for the values of ``model``, while that is being rewritten.

    The states that they need are added to ``states``: the new program's first values, steps and notes.
    ``rewritten`` takes a value of ``model`` to the one that stands for it there.
    """

    def __init__(
        self, model: Program, states: Sequence[dict[int, Expr]], rewritten: Callable[[Expr], Expr]
    ) -> None:
        self._old_states = (model.initial, model.updated, model.noted)
        self._new_states, self._rewritten = states, rewritten
        self._held: dict[int, Expr] = {}
        self._heights: dict[Expr, Expr] = {}

    def of(self, value: Expr) -> Height | None:
        """The height of ``value``, or None unless it is made of QE variances and invariants."""
        sources = self._sources(value)
        if sources is None or not any(map(_is_qe_step, sources)):
            return None
        is_valid = lift(1.0)
        for invariant in [detached(source) for source in sources if not source.varies]:
            # A running maximum starts at minus infinity.
            is_valid &= total((invariant < 0) & (invariant > -math.inf)) == 0
        return Height(self._height(value), is_valid)

    def _sources(self, root: Expr) -> list[Expr] | None:
        """The QE steps, invariants and values by path of which ``root`` is an amount, if that is all."""
        sources = []
        pending, seen = [root], set[Expr]()
        while pending:
            value = itself(pending.pop())
            if value in seen:
                continue
            seen.add(value)
            if not value.varies or value.op == "load" or _is_qe_step(value):
                sources.append(value)
            elif value.op == "get" and (number := value.fields[0]) in self._old_states[0]:
                pending += [own[number] for own in self._old_states if number in own]
            elif value.op in _AMOUNTS and not (value.op == "div" and value.operands[1].varies):
                pending += [value.operands[place] for place in _AMOUNTS[value.op]]
                sources += value.operands[1:] if value.op == "div" else ()
            else:
                return None
        return sources

    def _height(self, value: Expr) -> Expr:
        value = itself(value)
        if value not in self._heights:
            self._heights[value] = self._new_height(value)
        return self._heights[value]

    def _new_height(self, value: Expr) -> Expr:
        if not value.varies or value.op == "load":
            return detached(value)
        if _is_qe_step(value):
            return _height_of_step(value)
        if value.op == "get":
            return self._state(value.fields[0], value.size)
        if value.op == "sqrt":
            return self._height(value.operands[0])
        amounts = _AMOUNTS[value.op]
        operands = [self._height(x) if place in amounts else x for place, x in enumerate(value.operands)]
        return with_operands(value, operands)

    def _state(self, number: int, size: int) -> Expr:
        """The state that holds the height of the state ``number``."""
        if number not in self._held:
            initial = self._new_states[0]
            new = len(initial)
            # It is listed before its steps are made, since they may read it.
            self._held[number] = initial[new] = state(new, size)
            for old, own in zip(self._old_states, self._new_states, strict=True):
                if number in old:
                    own[new] = self._height(self._rewritten(old[number]))
        return self._held[number]


class Compared(NamedTuple):
    """A comparison ``op``, one of whose ``sides`` is a monotone function of a variance with a ``height``."""

    op: str
    sides: list[Expr]
    place: int  # That of the side with the variance.
    side_at: Callable[[Expr], Expr]  # That side, for another variance.
    height: Height

    @property
    def plain(self) -> Expr:
        """The outcome, with no edge."""
        return node(self.op, *map(detached, self.sides))

    def at_atom(self, otherwise: Expr) -> Expr:
        """The outcome, with its edge on the height if it tests for the atom, and else ``otherwise``."""
        at_zero, above_zero = self._sides_at(0.0), self._sides_at(_TINY_VARIANCE)
        strict, weak = (node(op, *at_zero) != node(op, *above_zero) for op in ("lt", "le"))
        height = self.height.value
        is_positive = node("lt", 0.0, node("edge", height))
        forced = node("where", is_positive, node(self.op, *above_zero), node(self.op, *at_zero))
        # These two differ only where a twin is forced, so no path changes its outcome.
        outcome = node("where", is_positive == (detached(height) > 0), self.plain, forced)
        return node("where", (strict | weak) & self.height.is_valid, outcome, otherwise)

    def in_logarithms(self, otherwise: Expr) -> Expr:
        """The outcome, with its edge in the logarithms of the sides' distances from the atom.

        It is ``otherwise`` where a side lies on the atom, or the two lie on opposite sides of it.
        """
        atom = self.side_at(lift(0.0))
        is_upward = detached(self.sides[1 - self.place]) > detached(atom)
        direction = node("where", is_upward, 1.0, -1.0)
        distances = [direction * (side - atom) for side in self.sides]
        is_due = (detached(distances[0]) > 0) & (detached(distances[1]) > 0)
        # A gap that is not finite is in no window, and a pilot leaves it out.
        left, right = (
            node("where", is_due, direction * node("where", is_due, distance, 1.0).ln(), math.nan)
            for distance in distances
        )
        edge = node(self.op, node("edge", left), right)
        is_natural = edge == node(self.op, detached(left), detached(right))
        return node("where", is_due, node("where", is_natural, self.plain, edge), otherwise)

    def _sides_at(self, variance: float) -> list[Expr]:
        own = self.side_at(lift(variance))
        return [detached(own if place == self.place else side) for place, side in enumerate(self.sides)]
