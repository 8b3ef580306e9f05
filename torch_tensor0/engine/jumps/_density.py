"""Tells for each path whether a value has a density there, or rests on an atom.

A window counts the paths near a boundary as a sample of those that cross it. A path on an atom, such as a
value at its floor or a sum of no jumps, stays where it is among many others. It crosses nothing, however near
it lies, and counting it would give a bias as large as its mass over the width of the window.

A value has a density where a continuous draw reaches it along the branches that the path took. In doubt it is
taken to have one.
"""

from functools import reduce

from torch_tensor0.engine.ir._arrays import spread, total
from torch_tensor0.engine.ir._expr import Expr, is_constant, lift, node, operands_first, with_operands
from torch_tensor0.engine.ir._marks import unmarked
from torch_tensor0.engine.ir._opcodes import MARKS, OPCODES
from torch_tensor0.engine.ir._program import Program, state
from torch_tensor0.engine.jumps._edges import random_values

_DISCRETE = ("lt", "le", "eq", "floor", "poisson")
_AS_FIRST_OPERAND = (*MARKS, "steer", "detach", "opaque", "guard", "discrete")


class Densities:
    """Flags that say where the values of ``program`` have a density.

    Attributes:
        initial, updated, noted: The states that carry those flags, numbered after the states of ``program``.
    """

    def __init__(self, program: Program) -> None:
        self._program, self._random = program, random_values(program)
        self._flags: dict[Expr, Expr] = {}
        self.initial, self.updated, self.noted = (
            {self._beside(number): self._for_state(number, value) for number, value in section.items()}
            for section in (program.initial, program.updated, program.noted)
        )

    def of(self, root: Expr) -> Expr:
        """Whether ``root`` has a density on this path: one flag, or one for each of its entries."""
        for value in operands_first([root]):
            if value not in self._flags:
                if not self._random.isdisjoint(value.operands):
                    self._random.add(value)
                self._flags[value] = self._flag(value) if value in self._random else lift(0.0)
        return self._flags[root]

    def _beside(self, number: int) -> int:
        return number + len(self._program.initial)

    def _for_state(self, number: int, value: Expr) -> Expr:
        return spread(self.of(value), self._program.initial[number].size)

    def _flag(self, value: Expr) -> Expr:
        op, operands = value.op, value.operands
        flags = [self._flags[operand] for operand in operands]
        if op in _DISCRETE:
            return lift(0.0)
        if OPCODES[op].draws or op == "load":
            return lift(1.0)
        if op == "get":
            return state(self._beside(value.fields[0]), value.size)
        if op in _AS_FIRST_OPERAND:
            return flags[0]
        if op == "where":
            return _chosen(operands[0], *flags[1:])
        if op in ("max", "min"):
            left, right = map(unmarked, operands)
            return _chosen(right < left if op == "max" else left < right, *flags)
        if op in ("mul", "scale"):
            return self._of_product(operands, flags)
        if op == "fma":
            return _either(self._of_product(operands[:2], flags[:2]), flags[2])
        if op in ("slice", "join") and not all(flag is flags[0] and flag.size == 1 for flag in flags):
            return with_operands(value, [spread(f, x.size) for f, x in zip(flags, operands, strict=True)])
        if OPCODES[op].crosses:
            flags = [flag if flag.size == 1 else total(flag) > 0 for flag in flags]
        return reduce(_either, flags, lift(0.0))

    def _of_product(self, factors: tuple[Expr, ...], flags: list[Expr]) -> Expr:
        """A factor that is 0 on this path, such as a flag or a count, leaves an atom."""
        either = _either(*flags)
        for factor, flag in zip(factors, flags, strict=True):
            if factor in self._random and not is_constant(flag, 1.0):
                either = _chosen(unmarked(factor) == 0, lift(0.0), either)
        return either


def _either(first: Expr, second: Expr) -> Expr:
    if is_constant(first, 1.0) or is_constant(second, 0.0) or first is second:
        return first
    return second if is_constant(second, 1.0) or is_constant(first, 0.0) else first.max(second)


def _chosen(condition: Expr, first: Expr, second: Expr) -> Expr:
    return first if first is second else node("where", condition, first, second)
