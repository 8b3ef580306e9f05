"""Marks that tell the derivative of a mean where a user's function jumps or bends.

A mark sits on an operand of the comparison, ``floor``, ``max``, ``min`` or ``abs`` that it describes:

- At an ``edge`` a result may jump, which adds a term that no path's own derivative has.
- At a ``kink`` only its slope jumps. So it costs nothing, until a derivative turns it into an edge.

Two more mark values: ``chance(p) < 0`` stands for an event that has the chance p, where p is 0, and
``standard`` is an input that holds a standard normal. A scheme's own comparisons have no mark, unless
the variant of the program asks for those of its QE variances.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from torch_tensor0.engine.ir._expr import Expr, node, operands_first, with_operands
from torch_tensor0.engine.ir._opcodes import MARKS

COMPARISONS = ("lt", "le")
_MARK_OF = {
    **dict.fromkeys((*COMPARISONS, "eq", "floor"), "edge"),
    **dict.fromkeys(("max", "min", "abs"), "kink"),
}


def bending(value: Expr) -> Expr:
    """``value`` for a comparison whose two branches meet."""
    return node("kink", value)


def touching(square: Expr) -> Expr:
    """``square`` as a factor of a product that comes to 0 only with it, and so never crosses 0."""
    return node("kink", square)


def is_touching(value: Expr) -> bool:
    """Whether ``value`` is a product with a ``touching`` factor. No other factor has a mark."""
    return value.op == "mul" and has_mark(value, "kink")


def unmarked(value: Expr) -> Expr:
    while value.op in MARKS:
        (value,) = value.operands
    return value


def itself(value: Expr) -> Expr:
    """The instruction that computes ``value``, behind any markers and guards."""
    while value.op in (*MARKS, "steer", "detach", "opaque", "guard"):
        value = value.operands[0]
    return value


def has_mark(value: Expr, mark: str) -> bool:
    return any(operand.op == mark for operand in value.operands)


def marked(roots: Sequence[Expr], given: Collection[Expr] = ()) -> list[Expr]:
    """What a user's function computed, with its marks. The values ``given`` are not its own work.

    A comparison is an edge unless it is known to bend. One with a detached side is exempt.
    """
    new: dict[Expr, Expr] = {}
    by_path: set[Expr] = set()
    for value in operands_first(roots):
        is_source = value.varies and not value.operands and value.op not in ("index", "column")
        if is_source or value.op in ("gamma", "poisson", "loop") or not by_path.isdisjoint(value.operands):
            by_path.add(value)
        if value in given:
            new[value] = value
            continue
        operands = [new[operand] for operand in value.operands]
        if value.op == "loop":
            body = replace(value.fields[0], updated=tuple(marked(value.fields[0].updated)))
            new[value] = node("loop", *operands, fields=(body,))
            continue
        if (
            value.op in _MARK_OF
            and value in by_path
            and not any(x.op in (*MARKS, "detach") for x in operands)
        ):
            place = [operand in by_path for operand in value.operands].index(True)
            operands[place] = node(_MARK_OF[value.op], operands[place])
        new[value] = with_operands(value, operands)
    return [new[root] for root in roots]


def sharpened(roots: Sequence[Expr]) -> list[Expr]:
    """The derivatives ``roots``, in which each kink of the function is an edge."""
    new: dict[Expr, Expr] = {}
    for value in operands_first(roots):
        operands = [new[operand] for operand in value.operands]
        if value.op in COMPARISONS:
            operands = [node("edge", *x.operands) if x.op == "kink" else x for x in operands]
        if value.op == "loop" and any(x.op == "kink" for x in operands_first(value.fields[0].updated)):
            body = replace(value.fields[0], updated=tuple(sharpened(value.fields[0].updated)))
            new[value] = node("loop", *operands, fields=(body,))
        else:
            new[value] = with_operands(value, operands)
    return [new[root] for root in roots]
