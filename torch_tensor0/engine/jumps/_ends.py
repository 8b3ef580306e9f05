"""Where the range of a gap may end, as that of a variance does at 0 and that of a correlation at 1.

A density next to such an end is a power of the way to it. The paths beyond a boundary there may be too few
for a pilot to show that, so it only checks that none has passed the end.
"""

from typing import NamedTuple

from torch_tensor0.engine.ir._expr import Expr, lift, node, rewrite
from torch_tensor0.engine.ir._marks import unmarked
from torch_tensor0.engine.jumps._edges import Edge

# With one random operand, these only shift it or scale it.
_LINEAR = ("add", "sub", "neg", "mul", "fma", "guard", "edge", "kink")
_ENDS = (0.0, 1.0, -1.0)


class End(NamedTuple):
    distance: Expr  # From the boundary, in the units of the gap.
    is_reached: Expr  # Whether this path lies on it or beyond it.


def end_near(edge: Edge, random: set[Expr]) -> End:
    """The gap nearest to 0 at which the one ``random`` value behind ``edge`` is 0, 1 or -1."""
    value = _only_random([unmarked(side) for side in edge.flag.operands], random)
    if value is None:
        return End(lift(0.0), lift(1.0))
    while value.op in _LINEAR and (inner := _only_random(list(value.operands), random)) is not None:
        value = inner
    nearest, *others = (_gap_at(edge, value, end) for end in _ENDS)
    for gap in others:
        nearest = node("where", abs(gap) < abs(nearest), gap, nearest)
    return End(abs(nearest), (edge.gap - nearest) * nearest >= 0)


def _only_random(values: list[Expr], random: set[Expr]) -> Expr | None:
    found = [value for value in values if value in random]
    return found[0] if len(found) == 1 else None


def _gap_at(edge: Edge, value: Expr, end: float) -> Expr:
    return rewrite([edge.gap], lambda each: lift(end) if each is value else None)[0]
