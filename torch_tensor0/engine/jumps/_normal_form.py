"""Rewrites a program so that each edge is one smooth comparison, made as soon as its sides are known.

No value changes. ``floor`` becomes a comparison with the nearest whole number, and ``==`` becomes two. A
comparison with an extreme becomes one with each of its terms. A comparison of the end moves to the last date
that it depends on. One with a QE variance gets another gap, as ``_atoms`` explains.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from torch_tensor0.engine.ir._arrays import filled
from torch_tensor0.engine.ir._expr import (
    Expr,
    is_constant,
    lift,
    node,
    operands_first,
    rewrite,
    with_operands,
)
from torch_tensor0.engine.ir._marks import COMPARISONS, has_mark, itself, unmarked
from torch_tensor0.engine.ir._opcodes import OPCODES
from torch_tensor0.engine.ir._program import Program, state
from torch_tensor0.engine.jumps._atoms import Compared, Height, Heights
from torch_tensor0.engine.jumps._dates import Dates

# A comparison with extremes of more terms than this stays whole.
_MOST_TERMS = 64
# Each extreme in a sum doubles the comparisons, so only so many of those are split.
_MOST_SUMMED = 2


def is_edge(value: Expr) -> bool:
    return value.op in COMPARISONS and has_mark(value, "edge")


def _edge(op: str, left: Expr, right: Expr) -> Expr:
    left, right = unmarked(left), unmarked(right)
    if itself(left) is itself(right):
        return lift(0.0) if op == "lt" else node("detach", left) == left
    if not (left.varies or right.varies):
        return node(op, left, right)
    return node(op, node("edge", left), right) if left.varies else node(op, left, node("edge", right))


def _may_be_crossed(equality: Expr) -> bool:
    """A test for NaN or for infinity has no boundary."""
    left, right = map(itself, equality.operands)
    return left is not right and not any(
        x.op == "constant" and math.isinf(x.fields[0]) for x in (left, right)
    )


class _Extreme(NamedTuple):
    is_max: bool
    terms: tuple[Expr, Expr]


def _as_extreme(value: Expr) -> _Extreme | None:
    value = itself(value)
    if value.size > 1:
        return None
    if value.op in ("max", "min"):
        return _Extreme(value.op == "max", (unmarked(value.operands[0]), unmarked(value.operands[1])))
    if value.op == "abs":
        return _Extreme(True, (unmarked(value.operands[0]), -unmarked(value.operands[0])))
    if value.op == "where" and value.operands[0].op in COMPARISONS:  # As a relu is written.
        (low, high), sides = map(unmarked, value.operands[0].operands), value.operands[1:]
        for is_max, (first, second) in ((True, (high, low)), (False, (low, high))):
            if all(map(_is_same, (first, second), sides)):
                return _Extreme(is_max, (sides[0], sides[1]))
    return None


def _is_same(first: Expr, second: Expr) -> bool:
    return first is second or (first.op == "constant" and is_constant(second, first.fields[0]))


class _Route(NamedTuple):
    """A way down from a value to a ``part`` of it, in which that value is monotone."""

    part: Expr
    rises: Expr  # 1 if the value rises with the part, and 0 if it falls. It is an invariant.
    rebuilt: Callable[[Expr], Expr]  # The value, for another part.
    is_alone: bool  # Nothing else that the value depends on varies.


def _routes(value: Expr) -> list[_Route]:
    """The ways from ``value`` to each of its parts, the nearest first."""
    routes = [_Route(value, lift(1.0), lambda part: part, True)]
    for route in routes:
        inner = itself(route.part)
        for place, rises in _monotone_operands(inner) if len(routes) < _MOST_TERMS else ():

            def rebuilt(part: Expr, route: _Route = route, inner: Expr = inner, place: int = place) -> Expr:
                return route.rebuilt(
                    with_operands(inner, [*inner.operands[:place], part, *inner.operands[place + 1 :]])
                )

            is_alone = route.is_alone and sum(operand.varies for operand in inner.operands) == 1
            routes.append(_Route(inner.operands[place], _agreeing(route.rises, rises), rebuilt, is_alone))
    return routes


def _agreeing(first: Expr, second: Expr) -> Expr:
    if first.op == "constant" and second.op == "constant":
        return lift(first.fields == second.fields)
    return first == second


def _monotone_operands(value: Expr) -> list[tuple[int, Expr]]:
    """The varying operands in which ``value`` is monotone, each with whether it rises."""
    op, operands, yes = value.op, value.operands, lift(1.0)
    found: list[tuple[int, Expr]] = []
    if op in ("add", "sub", "neg"):
        found = list(enumerate([lift(op != "neg"), lift(op == "add")][: len(operands)]))
    elif op in ("exp", "expm1", "log", "log1p", "sqrt"):
        found = [(0, yes)]
    elif op in ("mul", "div", "fma"):
        found = [
            (place, operands[1 - place] >= 0)
            for place in range(1 + (op != "div"))
            if not operands[1 - place].varies
        ]
        found += [(2, yes)] * (op == "fma")
    return [(place, rises) for place, rises in found if operands[place].varies]


def _draws(value: Expr) -> bool:
    return any(OPCODES[each.op].draws for each in operands_first([value]))


def _combined(is_either: Expr, first: Expr, second: Expr) -> Expr:
    """``first | second`` if the invariant ``is_either``, and else ``first & second``."""
    if is_either.op == "constant":
        return first | second if is_either.fields[0] else first & second
    return node("where", first == is_either, first, second)


class _Rewriter:
    def __init__(self, program: Program, points: Sequence[int], moves: Callable[[Expr], bool]) -> None:
        self._moves = moves
        self._model = program
        self.initial, self.updated, self.noted = (
            dict(program.initial),
            dict(program.updated),
            dict(program.noted),
        )
        self.dates = Dates(
            replace(program, initial=self.initial, updated=self.updated, noted=self.noted), points
        )
        self._terms = 0
        self._running = cache(self._running_extreme)
        self._heights = Heights(
            program,
            (self.initial, self.updated, self.noted),
            lambda value: self._rewritten([value], is_end=False)[0],
        )

    def program(self) -> Program:
        """The program in normal form. Its end comes last, as that reads the notes in their new form."""
        model = self._model
        for own, old in (
            (self.initial, model.initial),
            (self.updated, model.updated),
            (self.noted, model.noted),
        ):
            own |= zip(old, self._rewritten(list(old.values()), is_end=False), strict=True)
        ends = iter(self._rewritten([store.value for store in model.stores()], is_end=model.has_end))
        observed = tuple(tuple(next(ends) for _ in values) for values in model.observed)
        return Program(model.inputs, model.outputs, self.initial, self.updated, observed, self.noted)

    def _rewritten(self, roots: list[Expr], is_end: bool) -> list[Expr]:
        new: dict[Expr, Expr] = {}
        for value in operands_first(roots):
            new[value] = found = with_operands(value, [new[operand] for operand in value.operands])
            if value.op == "discrete" and value.operands[1].op == "edge":
                new[value] = found.operands[0]
            elif value.op == "eq" and has_mark(value, "kink"):
                # Sides that tie share a slope. A mean with a derivative has the same from either side.
                new[value] = filled(0.0, value.size)
            elif not (has_mark(value, "edge") and any(map(self._moves, value.operands))):
                continue
            elif value.op == "floor":
                x = unmarked(found.operands[0])
                nearest = (node("detach", x) + 0.5).floor()
                new[value] = nearest - self._comparison(_edge("lt", x, nearest), is_end)
            elif value.op in COMPARISONS:
                new[value] = self._comparison(found, is_end)
            elif value.op == "eq" and _may_be_crossed(found):
                at_most, at_least = (_edge("le", *found.operands[::order]) for order in (1, -1))
                new[value] = self._comparison(at_most, is_end) & self._comparison(at_least, is_end)
        return [new[root] for root in roots]

    def _comparison(self, value: Expr, is_end: bool) -> Expr:
        self._terms = 0
        if value.size > 1:
            return self._beside_atoms(value)
        return self._in_the_end(value) if is_end else self._split(value, is_end=False)

    def _split(self, value: Expr, is_end: bool) -> Expr:
        """The comparison ``value`` as comparisons without extremes. In the end, only running ones go."""
        if not is_edge(value):
            return value
        sides = value.operands
        for place, side in enumerate(sides):
            for part, rises, rebuilt, is_alone in _routes(side):

                def compared(
                    term: Expr, place: int = place, rebuilt: Callable[[Expr], Expr] = rebuilt
                ) -> Expr:
                    pair = (rebuilt(term), sides[1]) if place == 0 else (sides[0], rebuilt(term))
                    return _edge(value.op, *pair)

                holds_higher = _agreeing(rises, lift(place))
                inner = itself(part)
                if (
                    inner.op == "get"
                    and is_alone
                    and not sides[1 - place].varies
                    and self._running(inner.fields[0])
                ):
                    return self._flag_state(inner.fields[0], compared, holds_higher)
                extreme = None if is_end or self._terms >= _MOST_TERMS else _as_extreme(part)
                # A floor on the last variance is not in the way of solving for the draws of this step.
                if extreme and (is_alone or _draws(part) or not _draws(side)):
                    self._terms += 1 if is_alone else _MOST_TERMS // _MOST_SUMMED
                    first, second = (self._split(compared(term), is_end) for term in extreme.terms)
                    return _combined(_agreeing(holds_higher, lift(extreme.is_max)), first, second)
        return value if is_end else self._beside_atoms(value)

    def _beside_atoms(self, value: Expr) -> Expr:
        """The comparison ``value``, with edges that suit the QE variances in it."""
        sides = [unmarked(side) for side in value.operands]
        # A side that is a logarithm keeps the atom out of every window already.
        if not is_edge(value) or any(side.varies and itself(side).op == "log" for side in sides):
            return value
        found = [
            (Compared(value.op, sides, place, route.rebuilt, height), route.is_alone)
            for place, side in enumerate(sides)
            for route, height in self._variances_in(side)
        ]
        alone = [compared for compared, is_alone in found if is_alone]
        if alone and len(alone) == sum(side.varies for side in sides):
            # Against a fixed level, no edge is left where the logarithms fail.
            in_logarithms = alone[0].in_logarithms(alone[0].plain if len(alone) == 1 else value)
            value = node("where", alone[0].height.is_valid, in_logarithms, value)
        for compared, _ in found:
            value = compared.at_atom(value)
        return value

    def _variances_in(self, side: Expr) -> Iterator[tuple[_Route, Height]]:
        """The largest parts of ``side`` that have a height, without any scale or shift of them."""
        covered: set[Expr] = set()
        for route in _routes(side):
            part = itself(route.part)
            if part in covered or len(_monotone_operands(part)) == 1:
                continue
            if height := self._heights.of(part):
                covered.update(operands_first([part]))
                yield route, height

    def _running_extreme(self, number: int) -> tuple[bool, Expr, Expr] | None:
        """For a state that keeps an extreme: whether it is a maximum, when it takes a term, and that."""
        model = self._model
        if (number in model.updated) == (number in model.noted):
            return None
        value, condition = (
            model.updated.get(number) if number in model.updated else model.noted[number],
            lift(1.0),
        )
        assert value is not None

        def is_own(x: Expr) -> bool:
            return itself(x).op == "get" and itself(x).fields == (number,)

        if value.op == "where" and is_own(value.operands[2]):
            condition, value = value.operands[:2]
        extreme = _as_extreme(value)
        others = [term for term in extreme.terms if not is_own(term)] if extreme else []
        return (extreme.is_max, condition, others[0]) if extreme and len(others) == 1 else None

    def _flag_state(self, number: int, compared: Callable[[Expr], Expr], holds_higher: Expr) -> Expr:
        """A state that holds ``compared`` of the running extreme ``number``, from that of each term."""
        found = self._running(number)
        assert found is not None
        is_max, condition, term = found
        flag = self._new_state(self._split(compared(self._model.initial[number]), is_end=False))
        (term,) = self._rewritten([term], is_end=False)
        taken = _combined(
            _agreeing(holds_higher, lift(is_max)), flag, self._split(compared(term), is_end=False)
        )
        changes = self.updated if number in self._model.updated else self.noted
        changes[flag.fields[0]] = (
            taken if is_constant(condition, 1.0) else node("where", condition, taken, flag)
        )
        return flag

    def _new_state(self, initial: Expr) -> Expr:
        self.initial[len(self.initial)] = initial
        return state(len(self.initial) - 1)

    def _in_the_end(self, value: Expr) -> Expr:
        """The comparison ``value`` of the end, as a state that is noted at the last date that it needs."""
        if (found := self._split(value, is_end=True)) is not value:
            return found
        leaves = [leaf for leaf in operands_first([value]) if leaf.varies and not leaf.operands]
        dates = self.dates
        column = max(dates.last_change(leaf.fields[0]) if leaf.op == "get" else dates.last for leaf in leaves)

        def after_the_note(leaf: Expr) -> Expr | None:
            if leaf.op == "column":
                return lift(dates.last)
            return self.noted.get(leaf.fields[0]) if leaf.op == "get" else None

        (noted,) = rewrite([value], after_the_note)
        noted = self._split(dates.at(column, noted), is_end=False)
        flag = self._new_state(lift(0.0))
        self.noted[flag.fields[0]] = node("where", node("column") == column, noted, flag)
        return flag


def in_normal_form(program: Program, points: Sequence[int], moves: Callable[[Expr], bool]) -> Program:
    """``program`` for a run that stores these ``points``. Only comparisons whose side ``moves`` change."""
    return _Rewriter(program, points, moves).program()
