"""The edges of a program: where each lies, and when its outcome matters."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from torch_tensor0.engine.ir._expr import Expr, evaluated_operands, operands_first
from torch_tensor0.engine.ir._marks import has_mark, unmarked
from torch_tensor0.engine.ir._opcodes import OPCODES
from torch_tensor0.engine.ir._program import Program

# Conditions, each with whether it has to hold or to fail.
Gates: TypeAlias = dict[Expr, bool]
_MOST_GATES = 8


class Edge(NamedTuple):
    """A comparison ``left < right``, or ``<=``, or else the event of a ``chance``."""

    flag: Expr
    section: str
    gates: Gates  # Nothing reads the flag unless these are met.
    columns: tuple[int, ...] = ()  # If it stands for like edges on several dates: the column of each, rising.

    @property
    def windows(self) -> int:
        """How many windows it has: one for each of its ``columns``, or else for each entry of its flag."""
        return len(self.columns) or self.flag.size

    @property
    def gap(self) -> Expr:
        """The difference of the two sides, which is above 0 where the flag holds."""
        left, right = map(unmarked, self.flag.operands)
        return right - left

    @property
    def is_chance(self) -> bool:
        return has_mark(self.flag, "chance")


def sections_of(program: Program) -> dict[str, list[Expr]]:
    """What each section of ``program`` computes, in the order that a path meets them."""
    results = [store.value for store in program.stores()]
    return {
        "start": list(program.initial.values()),
        "step": list(program.updated.values()),
        "observe": [*program.noted.values(), *([] if program.has_end else results)],
        "end": results if program.has_end else [],
    }


def gates_under(roots: Sequence[Expr]) -> dict[Expr, Gates]:
    """Each value that is computed for ``roots``, after its operands, with the gates of all its uses."""
    found: dict[Expr, Gates] = {root: {} for root in roots}
    order = operands_first(roots)
    for value in reversed(order):
        if value not in found:
            continue
        for place, operand in enumerate(evaluated_operands(value)):
            gates = found[value]
            if value.op == "where" and place and value.operands[0].size == 1 and len(gates) < _MOST_GATES:
                gates = gates | {value.operands[0]: place == 1}
            if operand in found:
                gates = {
                    condition: side
                    for condition, side in found[operand].items()
                    if gates.get(condition) is side
                }
            found[operand] = gates
    return {value: found[value] for value in order if value in found}


def downstream(program: Program, is_source: Callable[[Expr], bool]) -> set[Expr]:
    """The values of ``program`` that depend on a source, at once or through its states."""
    values, found, states = operands_first(program.roots()), set[Expr](), set[int]()
    while True:
        for value in values:
            is_fed = value.op == "get" and value.fields[0] in states
            if is_fed or is_source(value) or not found.isdisjoint(value.operands):
                found.add(value)
        sections = (program.initial, program.updated, program.noted)
        reached = {number for section in sections for number, value in section.items() if value in found}
        if reached == states:
            return found
        states = reached


def random_values(program: Program) -> set[Expr]:
    """The values that differ from path to path."""

    def is_drawn(value: Expr) -> bool:
        is_streamed = value.op == "load" and program.inputs[value.fields[0]].is_per_path
        return is_streamed or OPCODES[value.op].draws

    return downstream(program, is_drawn)
