"""Follows the noise behind each value of a program, along the branches that a path takes.

What is known of that noise, its *trail*, is a few expressions, which the path computes beside the value. So
each state of the program gets states that hold its trail.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, TypeAlias

from torch_tensor0.engine.ir._arrays import spread
from torch_tensor0.engine.ir._expr import Expr, lift, node, operands_first, with_operands
from torch_tensor0.engine.ir._marks import unmarked
from torch_tensor0.engine.ir._opcodes import MARKS
from torch_tensor0.engine.ir._program import Program, state
from torch_tensor0.engine.tracing._functions import detached

Trail: TypeAlias = tuple[Expr, ...]

DISCRETE = ("lt", "le", "eq", "floor", "poisson")
SMOOTH = (
    *("add", "sub", "neg", "abs", "mul", "scale", "fma", "div", "pow", "sqrt"),
    *("exp", "expm1", "log", "log1p", "sin", "cos", "atan", "tanh"),
)
_AS_FIRST_OPERAND = (*MARKS, "steer", "detach", "opaque", "guard", "discrete")


class Trails(ABC):
    """The trails of the ``random`` values of ``program``, in states numbered from ``first_state`` on.

    A value that no continuous draw reaches has a trail of zeros. One that is a copy of an operand, or a
    choice among some, has the trail of that operand. A subclass says what arithmetic and draws make of it.
    """

    length: ClassVar[int]  # That of a trail.

    def __init__(self, program: Program, random: set[Expr], first_state: int) -> None:
        self.program, self.random, self._first_state = program, random, first_state
        self._trails: dict[Expr, Trail] = {}

    @property
    def end_of_states(self) -> int:
        """The first number after those of these states."""
        return self._first_state + self.length * len(self.program.initial)

    def of(self, root: Expr) -> Trail:
        """The trail of ``root``, which may also be a new expression in the values of the program."""
        if root not in self._trails:
            for value in operands_first([root]):
                if value not in self._trails:
                    if not self.random.isdisjoint(value.operands):
                        self.random.add(value)
                    self._trails[value] = self._trail(value)
        return self._trails[root]

    def states(self, section: Mapping[int, Expr]) -> dict[int, Expr]:
        """What the states of the trails become, where those of the program become ``section``."""
        return {
            own: detached(spread(part, self.program.initial[number].size))
            for number, value in section.items()
            for own, part in zip(self._beside(number), self.of(value), strict=True)
        }

    @abstractmethod
    def computed(self, value: Expr) -> Trail:
        """The trail of a random ``value`` that is drawn, or computed from its operands."""

    def is_followed(self, value: Expr) -> bool:
        """Whether ``value`` has a trail other than zeros."""
        return value in self.random and value.op not in DISCRETE

    def _beside(self, number: int) -> range:
        first = self._first_state + self.length * number
        return range(first, first + self.length)

    def _trail(self, value: Expr) -> Trail:
        op, operands = value.op, value.operands
        if not self.is_followed(value):
            return (lift(0.0),) * self.length
        if op == "get":
            return tuple(state(own, value.size) for own in self._beside(value.fields[0]))
        trails = [self._trails[operand] for operand in operands]
        if op in _AS_FIRST_OPERAND:
            return trails[0]
        if op == "where":
            return chosen(operands[0], *trails[1:])
        if op in ("max", "min"):
            left, right = map(unmarked, operands)
            return chosen(right < left if op == "max" else left < right, *trails)
        if op in ("slice", "join"):
            return tuple(_moved_as(value, parts) for parts in zip(*trails, strict=True))
        return self.computed(value)


def chosen(condition: Expr, first: Trail, second: Trail) -> Trail:
    """The ``first`` trail where ``condition`` holds, and else the ``second``."""
    return tuple(a if a is b else node("where", condition, a, b) for a, b in zip(first, second, strict=True))


def start_of(result: Expr) -> Expr:
    """The value that the ``result`` of a loop has if the loop makes no turn."""
    return result.operands[0].operands[result.fields[0]]


def has_moved(value: Expr) -> Expr:
    """Whether a loop has changed this result of it, or a stream is not 0. A sum of no jumps is neither."""
    return ~(value == (start_of(value) if value.op == "result" else 0.0))


def _moved_as(value: Expr, parts: Sequence[Expr]) -> Expr:
    """One part of a trail for each operand of a slice or a join, with its entries moved as theirs are."""
    if all(part is parts[0] and part.size == 1 for part in parts):
        return parts[0]
    return with_operands(value, [spread(part, x.size) for part, x in zip(parts, value.operands, strict=True)])
