"""The two programs of a pair of coupled grids, of which the fine one has twice the steps.

Both walk the fine grid, and so make the same draws from one key. The coarse one only keeps the draws of each
first half step, and moves in each second half. Whatever it combines has the law of a draw of its own, so its
paths have the law of the plain program on the coarse grid. A draw that cannot be combined is that of the
second half: the paths then lie further apart, but no mean changes.
"""

import math
from dataclasses import replace

from torch_tensor0.engine.ir._arrays import filled
from torch_tensor0.engine.ir._expr import Expr, node, operands_first, rewrite, with_operands
from torch_tensor0.engine.ir._opcodes import OPCODES
from torch_tensor0.engine.ir._program import Program, state
from torch_tensor0.engine.ir._rewrites import replaceable_draws
from torch_tensor0.engine.tracing._laws import exponential_of_normal
from torch_tensor0.modelling._variant import COARSE


def coupled(program: Program, side: str) -> Program:
    """``program`` as it runs on this ``side`` of a pair of grids."""
    program = _driven_by_normals(program)
    return _CoarseSteps(_counting_double_steps(program)).program() if side == COARSE else program


def _driven_by_normals(program: Program) -> Program:
    """``program`` with each uniform and exponential of its step made from a normal, since normals add."""
    made = {draw: _from_a_normal(draw) for draw in replaceable_draws(program) if draw.op != "normal"}
    updated = rewrite(list(program.updated.values()), made.get)
    return replace(program, updated=dict(zip(program.updated, updated, strict=True)))


def _from_a_normal(draw: Expr) -> Expr:
    normal = node("normal", fields=draw.fields, size=draw.size)
    if draw.op == "exponential":
        return exponential_of_normal(normal)
    uniform = (-exponential_of_normal(-normal)).exp()
    return (uniform == 1).where(1 - 2.0**-24, uniform)  # Rounding must not carry it to the end of its range.


def _counting_double_steps(program: Program) -> Program:
    """``program`` with the ``index`` and the ``steps`` of a grid that has half the steps of its walk."""

    def halved(value: Expr) -> Expr | None:
        return (0.5 * value).floor() if value.op in ("index", "steps") else None

    found = iter(rewrite(program.roots(), halved))
    initial, updated = ({number: next(found) for number in own} for own in (program.initial, program.updated))
    observed = tuple(tuple(next(found) for _ in values) for values in program.observed)
    return replace(program, initial=initial, updated=updated, observed=observed)


class _CoarseSteps:
    """Spreads each step of a program over two. Its states change only in the second."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._initial, self._updated = dict(program.initial), dict[int, Expr]()
        index = node("index")
        self._is_second = 2 * (0.5 * index).floor() < index
        # For each count: whether a step has events, and all of them are in its first half.
        self._is_early: dict[Expr, Expr] = {}

    def program(self) -> Program:
        steps = self._program.updated
        values = list(operands_first(steps.values()))
        counts, sizes = _compound_sums(values)
        normals = set(replaceable_draws(self._program))
        new: dict[Expr, Expr] = {}
        # A count comes before its sizes, which need not follow it in the program.
        for value in operands_first([*(value for value in values if value in counts), *steps.values()]):
            own = with_operands(value, [new[operand] for operand in value.operands])
            if value in counts:
                own = self._added(value, own)
            elif value in sizes:
                own = node("where", self._is_early[sizes[value]], self._held(own), own)
            elif value in normals:
                own = (self._held(own) + own) * math.sqrt(0.5)
            new[value] = own
        for number, value in steps.items():
            self._updated[number] = node("where", self._is_second, new[value], state(number, value.size))
        return replace(self._program, initial=self._initial, updated=self._updated)

    def _held(self, value: Expr) -> Expr:
        """A new state that has what ``value`` was half a step earlier."""
        number = max(self._initial, default=-1) + 1
        self._initial[number], self._updated[number] = filled(0.0, value.size), value
        return state(number, value.size)

    def _added(self, count: Expr, draw: Expr) -> Expr:
        """The events of ``count`` so far in the step. Each half makes its ``draw`` with half the mean."""
        mean, uniform = draw.operands
        latest = with_operands(draw, [0.5 * mean, uniform])
        earlier = node("where", self._is_second, self._held(latest), 0.0)
        self._is_early[count] = (earlier > 0) & (latest == 0)
        return earlier + latest


def _compound_sums(values: list[Expr]) -> tuple[set[Expr], dict[Expr, Expr]]:
    """The Poisson counts among the ``values`` of a step that can be halved, and the sizes of their events.

    A count can be halved if its mean follows no draw. Each of its *sizes* is given with it: a draw that
    multiplies a function of the count alone, or a gamma variate or a result of a loop that follows no draws
    but the count and its other sizes. They come from the half that has the events. That choice rests on the
    counts alone, so it keeps the law of any draw, also of one that only looks like a size.
    """
    draws: dict[Expr, set[Expr]] = {}  # Those that a value follows, without what lies behind them.
    of_states: set[Expr] = set()
    for value in values:
        is_draw = value.op == "result" or (OPCODES[value.op].draws and value.op != "loop")
        draws[value] = {value} if is_draw else set().union(*[draws[x] for x in value.operands])
        if value.op == "get" or not of_states.isdisjoint(value.operands):
            of_states.add(value)
    counts = {value for value in values if value.op == "poisson" and not draws[value.operands[0]]}
    sizes: dict[Expr, Expr] = {}
    for value in values:
        if value.op in ("mul", "fma") and of_states.isdisjoint(value.operands[:2]):
            for first, second in (value.operands[:2], value.operands[1::-1]):
                if len(draws[first]) == 1 and draws[first] <= counts:
                    (count,) = draws[first]
                    sizes |= {draw: count for draw in draws[second] if draw.op == "normal"}
    for value in values:
        if value.op in ("gamma", "result"):
            owners = {sizes.get(draw, draw) for draw in draws[value.operands[0]]}
            if len(owners) == 1 and owners <= counts:
                (sizes[value],) = owners
    return counts, sizes
