"""A drift-implicit step, which a kernel solves by Newton's method in a loop."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

from torch_tensor0.engine.ir._expr import Expr, lift, node
from torch_tensor0.engine.tracing._family import Family
from torch_tensor0.engine.tracing._functions import detached, dot
from torch_tensor0.engine.tracing._newton import COMMON_TOLERANCE, MOST_TURNS, OWN_TOLERANCE, POLISHES

Scalars = Sequence[Expr]


def implicit_change(
    family: Family,
    x: Scalars,
    residual: Callable[[Scalars], Scalars],
    slope: Callable[[Scalars, Scalars], Scalars],
) -> list[Expr]:
    """The change of ``x`` at which ``residual`` is 0, or NaN if none is found.

    ``slope(change, direction)`` is the derivative of the residual. A correction that raises it is halved.
    """
    size = len(x)
    units = [[lift(float(i == j)) for j in range(size)] for i in range(size)]

    def jacobian(change: Scalars) -> list[Scalars]:
        return list(zip(*(slope(change, unit) for unit in units), strict=True))

    def turn(turns: Expr, is_found: Expr, least: Expr, *values: Expr) -> list[Expr]:
        best, correction = values[:size], values[size:]
        trial = _less(best, correction)
        left = residual(trial)
        is_better = _norm(left) < least
        best = _chosen(is_better, trial, best)
        correction = _chosen(is_better, _solved(jacobian(trial), left), [0.5 * c for c in correction])
        reached = [own + change for own, change in zip(x, best, strict=True)]
        common = COMMON_TOLERANCE * (_norm(reached) + _norm(best))
        are_small = [
            abs(c) <= OWN_TOLERANCE * abs(y) + common for c, y in zip(correction, reached, strict=True)
        ]
        is_found, least = reduce(Expr.__and__, are_small, is_better), is_better.where(_norm(left), least)
        goes_on = ~is_found & (_norm(correction) + least < math.inf)
        return [goes_on.where(turns - 1, 0.0), is_found, least, *best, *correction]

    is_found, _, *values = map(detached, family.loop([MOST_TURNS, 0.0, math.inf, *[0.0] * (2 * size)], turn))
    change = [is_found.where(value, math.nan) for value in _less(values[:size], values[size:])]
    matrix = [list(map(detached, row)) for row in jacobian(change)]
    for _ in range(POLISHES):
        change = _less(change, _solved(matrix, residual(change)))
    return change


def _less(left: Scalars, right: Scalars) -> list[Expr]:
    return [a - b for a, b in zip(left, right, strict=True)]


def _norm(values: Scalars) -> Expr:
    return sum(map(abs, values), lift(0.0))


def _chosen(condition: Expr, first: Scalars, second: Scalars) -> tuple[Expr, ...]:
    return tuple(node("where", condition, a, b) for a, b in zip(first, second, strict=True))


def _solved(matrix: Sequence[Scalars], vector: Scalars) -> list[Expr]:
    """The solution of a linear system, by elimination with the largest pivot of each column."""
    if not vector:
        return []
    top, *others = [(*row, entry) for row, entry in zip(matrix, vector, strict=True)]
    for number, row in enumerate(others):
        is_larger = abs(row[0]) > abs(top[0])
        top, others[number] = _chosen(is_larger, row, top), _chosen(is_larger, top, row)
    unit = [entry / top[0] for entry in top[1:]]
    reduced = [_less(row[1:], [row[0] * entry for entry in unit]) for row in others]
    rest = _solved([row[:-1] for row in reduced], [row[-1] for row in reduced])
    return [unit[-1] - dot(unit[:-1], rest), *rest]
