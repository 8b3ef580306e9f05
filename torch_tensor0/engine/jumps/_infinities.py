"""Passes a model's statement that a mean has no derivative on to payoffs that only test for infinity.

A wait is infinite if its event never comes. The chance of that moves with the parameters, though no path
shows it, so the model makes the slope of such a wait NaN. A test for infinity has no slope to carry that.
"""

import math
from dataclasses import replace

from torch_tensor0.engine.ir._expr import Expr, is_constant, node, operands_first
from torch_tensor0.engine.ir._program import Program


def with_unknown_slopes(program: Program) -> Program:
    """``program``, which has an end, with the NaN slopes of its waits on each of its results."""
    waits = list(filter(_is_wait_without_slope, operands_first(program.updated.values())))

    def marked(result: Expr) -> Expr:
        for wait in waits:
            result = node("steer", result, *wait.operands[1:])
        return result

    observed = tuple(tuple(map(marked, own)) for own in program.observed)
    return replace(program, observed=observed) if waits else program


def _is_infinity(value: Expr) -> bool:
    return is_constant(value, math.inf) or is_constant(value, -math.inf)


def _is_wait_without_slope(value: Expr) -> bool:
    """Whether ``value`` may be infinite, and has a slope that some parameters make NaN on all paths."""
    if value.op != "steer" or not value.varies or any(operand.varies for operand in value.operands[1:]):
        return False
    wait, _, slope = value.operands
    is_unknown = slope.op == "where" and any(
        x.op == "constant" and math.isnan(x.fields[0]) for x in slope.operands
    )
    choices = (x for x in operands_first([wait]) if x.op == "where" and x.varies)
    return is_unknown and any(_is_infinity(branch) for choice in choices for branch in choice.operands[1:])
