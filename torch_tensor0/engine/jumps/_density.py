"""Tells for each path whether a value has a density there, or rests on an atom.

A window counts the paths near a boundary as a sample of those that cross it. A path on an atom, such as a
value at its floor or a sum of no jumps, stays where it is among many others. It crosses nothing, however near
it lies, and counting it would give a bias as large as its mass over the width of the window.

A value has a density where a continuous draw reaches it along the branches that the path took. In doubt it is
taken to have one. Where most of that noise cancels, as between two prices with no noise in between, the
density is narrow. The flag then lies between 0 and 1, and a window narrows by that factor.
"""

from functools import reduce

from torch_tensor0.engine.ir._arrays import spread, total
from torch_tensor0.engine.ir._expr import Expr, is_constant, lift, node, operands_first, with_operands
from torch_tensor0.engine.ir._marks import unmarked
from torch_tensor0.engine.ir._opcodes import OPCODES
from torch_tensor0.engine.ir._program import Program, state
from torch_tensor0.engine.jumps._dates import Dates
from torch_tensor0.engine.jumps._edges import random_values
from torch_tensor0.engine.jumps._origins import AS_FIRST_OPERAND, DISCRETE, Origins


class Densities:
    """Flags that say where the values of ``program`` have a density, in a run on these ``dates``."""

    def __init__(self, program: Program, dates: Dates) -> None:
        self._program, self._random = program, random_values(program)
        self._dates = dates
        # States that hold point 0, as for a performance x / x[0], have no noise that could cancel.
        has_fixed_start = dates.points[0] == 0 and self._random.isdisjoint(program.initial.values())
        self._quiet = {
            number for number in program.noted if has_fixed_start and not dates.last_change(number)
        }
        self._noisy: set[Expr] = set()
        self._origins = Origins(program, self._random, 2 * len(program.initial))
        self._of_steps = set(operands_first(program.updated.values()))
        self._flags: dict[Expr, Expr] = {}
        self._sections = (program.initial, program.updated, program.noted)
        self._states = [
            {self._beside(number): self._for_state(number, value) for number, value in section.items()}
            for section in self._sections
        ]

    @property
    def may_narrow(self) -> bool:
        """Whether any flag so far may lie between 0 and 1."""
        return self._origins.is_used

    def states(self) -> list[dict[int, Expr]]:
        """The initial, updated and noted states that the flags so far need, after those of the program."""
        if not self.may_narrow:
            return self._states
        return [
            own | self._origins.states(section)
            for own, section in zip(self._states, self._sections, strict=True)
        ]

    def of(self, root: Expr) -> Expr:
        """Whether ``root`` has a density on this path: one flag, or one for each of its entries."""
        for value in operands_first([root]):
            if value not in self._flags:
                if not self._random.isdisjoint(value.operands):
                    self._random.add(value)
                if value in self._random and self._has_noise(value):
                    self._noisy.add(value)
                self._flags[value] = self._flag(value) if value in self._random else lift(0.0)
        return self._flags[root]

    def _has_noise(self, value: Expr) -> bool:
        if value.op == "get":
            return value.fields[0] not in self._quiet
        if value.op == "where" and value.operands[2].op == "get" and not self._has_noise(value.operands[2]):
            on_dates = self._dates.by_column(value.operands[0])
            if on_dates is not None and not on_dates[1:].any():  # It is point 0, as a state is to hold it.
                return False
        return OPCODES[value.op].draws or value.op == "load" or not self._noisy.isdisjoint(value.operands)

    def _beside(self, number: int) -> int:
        return number + len(self._program.initial)

    def _for_state(self, number: int, value: Expr) -> Expr:
        return spread(self.of(value), self._program.initial[number].size)

    def _flag(self, value: Expr) -> Expr:
        op, operands = value.op, value.operands
        flags = [self._flags[operand] for operand in operands]
        if op in DISCRETE:
            return lift(0.0)
        if OPCODES[op].draws or op == "load":
            return lift(1.0)
        if op == "get":
            return state(self._beside(value.fields[0]), value.size)
        if op in AS_FIRST_OPERAND:
            return flags[0]
        if op == "where":
            return _chosen(operands[0], *flags[1:])
        if op in ("max", "min"):
            left, right = map(unmarked, operands)
            return _chosen(right < left if op == "max" else left < right, *flags)
        if op in ("mul", "scale"):
            return self._narrowed(value, self._of_product(operands, flags), flags)
        if op == "fma":
            product = self._narrowed(value, self._of_product(operands[:2], flags[:2]), flags[:2])
            return _either(product, flags[2])
        if op in ("slice", "join") and not all(flag is flags[0] and flag.size == 1 for flag in flags):
            return with_operands(value, [spread(f, x.size) for f, x in zip(flags, operands, strict=True)])
        if op in ("sub", "div") and value not in self._of_steps and self._noisy.issuperset(operands):
            either = self._narrowed(value, _either(*flags), flags[:1]) if op == "div" else _either(*flags)
            return either * self._origins.share_left(value)
        if OPCODES[op].crosses:
            flags = [flag if flag.size == 1 else total(flag) > 0 for flag in flags]
        return reduce(_either, flags, lift(0.0))

    def _narrowed(self, product: Expr, flag: Expr, of_factors: list[Expr]) -> Expr:
        """The ``flag`` of a product. A factor in which noise cancels is small, and makes the product so."""
        if self.may_narrow and product not in self._of_steps:
            for own in of_factors:
                flag = flag if is_constant(own, 0.0) else _chosen(own > 0, flag.min(own), flag)
        return flag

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
