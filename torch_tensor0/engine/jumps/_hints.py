"""Signs that an edge will not matter, as where a trade has ended or another asset is the worst.

A hint only lowers the weight of an offer. One that misleads adds noise, and no bias.
"""

from collections.abc import Mapping
from functools import cache

from torch_tensor0.engine.ir._expr import Expr, evaluated_operands, is_constant, node, operands_first
from torch_tensor0.engine.ir._marks import COMPARISONS, unmarked
from torch_tensor0.engine.ir._program import Program
from torch_tensor0.engine.jumps._dates import Dates
from torch_tensor0.engine.jumps._edges import Gates, sections_of

_MOST_HINTS = 32


def hints_of(program: Program, dates: Dates) -> dict[Expr, Gates]:
    """For each value of the steps and the notes, the flags that have to hold or to fail for it to matter."""
    sections = sections_of(program)
    in_the_end = _needs_under({root: {} for root in sections["end"]})

    @cache
    def once_settled(flag: Expr, side: bool) -> Expr:
        return node("where", node("column") > dates.last_change(flag.fields[0]), flag, float(side))

    def of_state(number: int) -> Gates:
        needs = next((own for x, own in in_the_end.items() if x.op == "get" and x.fields == (number,)), {})
        return {
            once_settled(flag, side): side
            for flag, side in needs.items()
            if flag.op == "get"
            and flag.fields != (number,)
            and dates.last_change(flag.fields[0]) < dates.last
        }

    notes = {value: of_state(number) for number, value in program.noted.items()}
    return _needs_under({root: {} for root in sections["step"]}) | _needs_under(notes)


def _needs_under(roots: Mapping[Expr, Gates]) -> dict[Expr, Gates]:
    """What all uses of each value under ``roots`` need, if the roots need what is listed with them."""
    order = operands_first(roots)
    implied: dict[Expr, tuple[Gates, Gates]] = {}
    for value in order:
        implied[value] = _implied_by(value, implied)
    found = dict(roots)
    for value in reversed(order):
        for place, operand in enumerate(evaluated_operands(value) if value in found else ()):
            needs = _joined(found[value], _for_operand(value, place, implied))
            earlier = found.get(operand, needs)
            found[operand] = {flag: side for flag, side in earlier.items() if needs.get(flag) is side}
    return found


def _joined(first: Gates, second: Gates) -> Gates:
    return dict(list((first | second).items())[:_MOST_HINTS]) if second else first


def _implied_by(value: Expr, implied: Mapping[Expr, tuple[Gates, Gates]]) -> tuple[Gates, Gates]:
    """What follows if ``value`` is 0, and what follows if it is not."""
    operands = value.operands
    if value.size > 1 or not value.varies:
        return {}, {}
    if unmarked(value) is not value:
        return implied[operands[0]]
    if value.op in (*COMPARISONS, "get"):
        return {value: False}, {value: True}
    if value.op == "eq" and is_constant(operands[1], 0.0):
        return implied[operands[0]][::-1]
    if value.op == "mul" or (value.op == "where" and is_constant(operands[2], 0.0)):
        return {}, _joined(implied[operands[0]][True], implied[operands[1]][True])
    if value.op == "where" and is_constant(operands[1], 1.0):
        return _joined(implied[operands[0]][False], implied[operands[2]][False]), {}
    return {}, {}


def _for_operand(value: Expr, place: int, implied: Mapping[Expr, tuple[Gates, Gates]]) -> Gates:
    """What has to be so for the operand at ``place`` to matter to ``value``."""
    operands = value.operands
    if value.op in ("mul", "fma") and place < 2:
        return implied[operands[1 - place]][True]
    if value.op != "where":
        return {}
    if place:
        return implied[operands[0]][place == 1]
    if is_constant(operands[2], 0.0):
        return implied[operands[1]][True]
    return implied[operands[2]][False] if is_constant(operands[1], 1.0) else {}
