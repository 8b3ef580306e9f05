"""Where the derivative of a path is only a stand-in for that of a mean, as next to the zero of a root.

A scheme marks such a place with ``approximated``. A mean then asks which inputs have a derivative through
it, and whether its paths come there. See ``sampling/_differences.py``.
"""

from dataclasses import replace
from functools import reduce

from torch_tensor0.engine.ir._arrays import total
from torch_tensor0.engine.ir._expr import Expr, is_constant, lift, node, operands_first
from torch_tensor0.engine.ir._program import Port, Program, state


def approximated(x: Expr, is_due: Expr) -> Expr:
    """``x``, marked: where the comparison ``is_due`` holds, a derivative through it is a stand-in."""
    return node("steer", x, is_due, 0.0)


def _marks_in(program: Program) -> list[Expr]:
    values = operands_first(program.roots())
    return [value for value in values if value.op == "steer" and is_constant(value.operands[2], 0.0)]


def approximated_values(program: Program) -> list[Expr]:
    """The values of ``program`` that have the mark of ``approximated``."""
    return [mark.operands[0] for mark in _marks_in(program)]


def watching_approximations(program: Program, copies: int) -> Program:
    """``program`` with one output, which is 1 once a mark has been due, for all ``copies`` of a path."""
    flags = [mark.operands[1] for mark in _marks_in(program)]
    number = len(program.initial)
    has_met = state(number)
    meets = reduce(Expr.__or__, [flag if flag.size == 1 else total(flag) > 0 for flag in flags], has_met)
    return replace(
        program,
        outputs=(Port("path", "approximated", copies if copies > 1 else 0),),
        initial={**program.initial, number: lift(0.0)},
        updated={**program.updated, number: meets},
        observed=((has_met,) * copies,),
    )
