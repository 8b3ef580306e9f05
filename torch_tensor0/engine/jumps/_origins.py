"""Tells for each path whether two values rest on one and the same noise, which then cancels between them.

A step may have no noise, as when a variance is cut off at 0 or no jump comes. The price after it is then a
function of the price before it. Each has a wide density, but their difference has a very narrow one, and
their ratio is an atom.

So each value has an *origin*: the last value behind it in which different noises met. Values with equal
origins are functions of one random number, and their slopes in that number show how much of it cancels.
"""

from collections.abc import Collection, Mapping
from functools import partial, reduce
from typing import NamedTuple

from torch_tensor0.engine.autodiff._calculus import partials
from torch_tensor0.engine.ir._arrays import spread
from torch_tensor0.engine.ir._expr import Expr, is_constant, lift, node, operands_first, with_operands
from torch_tensor0.engine.ir._marks import unmarked
from torch_tensor0.engine.ir._opcodes import MARKS
from torch_tensor0.engine.ir._program import Program, state
from torch_tensor0.engine.tracing._functions import detached

DISCRETE = ("lt", "le", "eq", "floor", "poisson")
AS_FIRST_OPERAND = (*MARKS, "steer", "detach", "opaque", "guard", "discrete")
_SMOOTH = ("add", "sub", "neg", "mul", "scale", "fma", "div", "exp", "expm1", "log", "log1p", "sqrt")
# If at least this share of the noise is left, a difference counts as having all of it.
_WIDE_SHARE = 0.25
# If less than this is left, it is rounding.
_LEAST_SHARE = 1e-6


class _Noise(NamedTuple):
    origin: Expr
    slope: Expr  # That of the value in its origin. It is 0 if no continuous draw reaches the value.


class Origins:
    """The origins of the ``random`` values of ``program``, in states numbered from ``first_state`` on."""

    def __init__(self, program: Program, random: Collection[Expr], first_state: int) -> None:
        self._program, self._random, self._first_state = program, random, first_state
        self._noises: dict[Expr, _Noise] = {}

    @property
    def is_used(self) -> bool:
        return bool(self._noises)

    def share_left(self, value: Expr) -> Expr:
        """How wide the density of a difference or a ratio is, from 0 to 1, beside those of its operands."""
        first, second = self._terms(value)
        share = abs(first.slope + second.slope) / (abs(first.slope) + abs(second.slope))
        is_shared = (first.origin == second.origin) & (share < _WIDE_SHARE)
        return detached(node("where", is_shared, (share > _LEAST_SHARE) * share * (1 / _WIDE_SHARE), 1.0))

    def states(self, section: Mapping[int, Expr]) -> dict[int, Expr]:
        """What the states of the origins become, where those of the program become ``section``."""
        return {
            own: detached(spread(part, self._program.initial[number].size))
            for number, value in section.items()
            for own, part in zip(self._beside(number), self._of(value), strict=True)
        }

    def _beside(self, number: int) -> tuple[int, int]:
        return self._first_state + 2 * number, self._first_state + 2 * number + 1

    def _of(self, root: Expr) -> _Noise:
        if root not in self._noises:
            for value in operands_first([root]):
                if value not in self._noises:
                    self._noises[value] = self._noise(value)
        return self._noises[root]

    def _noise(self, value: Expr) -> _Noise:
        op, operands = value.op, value.operands
        if value not in self._random or op in DISCRETE:
            return _Noise(lift(0.0), lift(0.0))
        noises = [self._noises[operand] for operand in operands]
        if op == "get":
            return _Noise(*(state(own, value.size) for own in self._beside(value.fields[0])))
        if op in AS_FIRST_OPERAND:
            return noises[0]
        if op == "where":
            return _chosen(operands[0], *noises[1:])
        if op in ("max", "min"):
            left, right = map(unmarked, operands)
            return _chosen(right < left if op == "max" else left < right, *noises)
        if op == "abs":
            origin, slope = noises[0]
            return _Noise(origin, node("where", unmarked(operands[0]) < 0, -slope, slope))
        if op in ("slice", "join"):
            sizes = [operand.size for operand in operands]
            return _Noise(
                *(with_operands(value, list(map(spread, own, sizes))) for own in zip(*noises, strict=True))
            )
        if op in _SMOOTH:
            return reduce(partial(_joined, value), self._terms(value))
        return _Noise(unmarked(value), lift(1.0))

    def _terms(self, value: Expr) -> list[_Noise]:
        """For each operand, its origin and the slope of ``value`` in that, through this operand."""
        terms = []
        for operand, slope_through in partials(value, zero_wins=True):
            origin, slope = self._of(operand)
            terms.append(_Noise(origin, slope if is_constant(slope, 0.0) else slope_through(slope)))
        return terms


def _joined(value: Expr, first: _Noise, second: _Noise) -> _Noise:
    """The noise of ``value``, which two terms reach."""
    if is_constant(first.slope, 0.0) or is_constant(second.slope, 0.0):
        return second if is_constant(first.slope, 0.0) else first
    shared = _Noise(first.origin, first.slope + second.slope)
    both = _chosen(first.origin == second.origin, shared, _Noise(value, lift(1.0)))
    return _chosen(first.slope == 0, second, _chosen(second.slope == 0, first, both))


def _chosen(condition: Expr, first: _Noise, second: _Noise) -> _Noise:
    return _Noise(
        *(a if a is b else node("where", condition, a, b) for a, b in zip(first, second, strict=True))
    )
