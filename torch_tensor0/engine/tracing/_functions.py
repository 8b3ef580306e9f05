"""Functions that declarations build from opcodes: special functions, and tables."""

import math
from collections.abc import Sequence

from torch_tensor0.engine.ir._arrays import Entries, gather, spread
from torch_tensor0.engine.ir._expr import Expr, Operand, lift, node
from torch_tensor0.engine.tracing._family import Family

# Up to this many entries, comparing with each costs less than a gather and its gradient.
_MOST_COMPARED = 8
_STIRLING_SHIFT = 12
_STIRLING_SERIES = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188)


def power(base: Expr, exponent: Expr) -> Expr:
    """base^exponent for exponent >= 0, where a base below 0 counts as 0.

    On a CPU it is faster than ``pow``.
    """
    return (base <= 0).where(exponent == 0, (exponent * base.ln()).exp())


def atanh(x: Expr) -> Expr:
    return 0.5 * (x.log1p() - (-x).log1p())


def log_gamma(x: Expr) -> Expr:
    """ln Gamma(x) for x > 0, to 1e-14. It is meant for invariants, which are computed in float64."""
    shifted, product = x + _STIRLING_SHIFT, math.prod((x + k for k in range(1, _STIRLING_SHIFT)), start=x)
    series = polynomial(_STIRLING_SERIES, 1 / (shifted * shifted)) / shifted
    return (shifted - 0.5) * shifted.ln() - shifted + math.log(2 * math.pi) / 2 + series - product.ln()


def polynomial(coefficients: Sequence[Operand], x: Expr) -> Expr:
    """The polynomial in ``x`` with these ``coefficients``, which rise in degree."""
    value = lift(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        value = value * x + coefficient
    return value


def dot(left: Sequence[Operand], right: Sequence[Expr]) -> Expr:
    return sum((b * a for a, b in zip(left, right, strict=True)), lift(0.0))


def select(index: Expr, values: Sequence[Expr]) -> Expr:
    """``values[index]``, at the cost of a comparison for each."""
    chosen = values[0]
    for position, value in enumerate(values[1:], start=1):
        chosen = (index == position).where(value, chosen)
    return chosen


def detached(value: Operand) -> Expr:
    """``value``, with no derivative."""
    return node("detach", value)


def with_slopes_of(value: Expr, surrogate: Expr) -> Expr:
    """``value``, with the derivatives of ``surrogate``. Only derivative programs compute the surrogate."""
    return node("steer", node("detach", spread(value, max(value.size, surrogate.size))), surrogate, 1.0)


def entry_of(values: Entries, index: Expr) -> Expr:
    """``values[index]``, outside a loop. Its cost is bounded, however many values there are."""
    return select(index, values) if len(values) <= _MOST_COMPARED else gather(values.array, index)


def look_up(table: Entries, row: Expr) -> Expr:
    """``table[row]``, for a parameter or a curve. A row outside it reads the nearest.

    A loop can read only a curve.
    """
    if table.array.op == "load":
        return node("lookup", row, fields=(table.array.fields[0],))
    return gather(table.array, row)


def search(table: Entries, x: Expr, first: Operand, count: int) -> Expr:
    """How many of the ``count`` rising rows of ``table`` from ``first`` on are at most ``x``."""
    found = lift(0.0)
    while count:
        half = (count + 1) // 2
        found = found + half * (look_up(table, first + found + (half - 1)) <= x)
        count -= half
    return found


def starting_at(first: Operand, value: Expr) -> Expr:
    """``value``, which is computed from states, but exactly ``first`` at point 0."""
    return node("index").where(value, first)


def time_to_the(family: Family, power: Expr, horizon: Expr, ahead: int = 0) -> Expr:
    """A positive power of the time, ``ahead`` steps on."""
    steps = family.index + ahead
    value = (power * steps.max(1).ln() + power * family.step_size(horizon).ln()).exp()
    return value if ahead else (steps > 0) * value
