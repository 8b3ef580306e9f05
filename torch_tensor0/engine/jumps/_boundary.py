"""Solves a comparison for the normal draws of one step.

That succeeds if the sides differ by a chain of invertible operations on an affine function of some draws.
There is then one boundary along the direction of that function, and it is found exactly.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from typing import NamedTuple, TypeAlias

from torch_tensor0.engine.ir._expr import Expr, evaluated_operands, lift, node, operands_first
from torch_tensor0.engine.ir._marks import unmarked
from torch_tensor0.engine.ir._opcodes import MARKS, OPCODES
from torch_tensor0.engine.tracing._functions import with_slopes_of

_Loadings: TypeAlias = dict[Expr, Expr]  # The factor on each draw.
# More draws than this are not tried one by one.
_MOST_TRIED = 16


class Boundary(NamedTuple):
    """Where a comparison changes, along a direction in which the draws make one standard normal.

    Neither ``root`` nor ``slope`` depends on what the draws are along that direction.
    """

    root: Expr  # The value of that normal on the boundary. It is NaN or infinite if there is none.
    slope: Expr  # That of the gap in the normal, at the root.
    distance: Expr  # From the value of that normal to the root.
    direction: dict[Expr, Expr]  # The share of each draw in it.


def is_normal(value: Expr) -> bool:
    return value.size == 1 and value.op in ("normal", "standard")


def following(roots: Sequence[Expr], draws: Collection[Expr]) -> set[Expr]:
    """The values under ``roots`` that depend on any of ``draws``."""
    found: set[Expr] = set()
    for value in operands_first(roots):
        if value in draws or not found.isdisjoint(evaluated_operands(value)):
            found.add(value)
    return found


def boundary_of(left: Expr, right: Expr) -> Boundary | None:
    """The boundary of ``left < right`` in as many draws as allow it, or None if none does."""
    draws = [value for value in operands_first([left, right]) if is_normal(value)]
    if found := _solved(left, right, draws):
        return found
    singles = {draw: found for draw in draws[-_MOST_TRIED:] if (found := _solved(left, right, [draw]))}
    return _solved(left, right, list(singles)) or next(reversed(singles.values()), None)


def is_crossed(flag: Expr, length: Expr, direction: Mapping[Expr, Expr]) -> Expr | None:
    """Whether the comparison ``flag`` changes if draws move by ``length`` times their share in ``direction``.

    That is far cheaper than to compute it again. None means that its boundary does not tell.
    """
    moved = [value for value in operands_first([flag]) if value in direction]
    boundary = boundary_of(*map(unmarked, flag.operands)) if moved and flag.size == 1 else None
    if boundary is None or not all(draw in boundary.direction for draw in moved):
        return None
    cosine = _sum([direction[draw] * boundary.direction[draw] for draw in moved])
    return node("detach", (length * cosine - boundary.distance) * boundary.distance) > 0


def _solved(left: Expr, right: Expr, draws: list[Expr]) -> Boundary | None:
    moving = following([left, right], set(draws))
    if left in moving and right in moving:
        value, target, slope = node("sub", right, left), lift(0.0), lift(1.0)
        moving.add(value)
    elif left in moving or right in moving:
        value, target, slope = (left, right, lift(-1.0)) if left in moving else (right, left, lift(1.0))
    else:
        return None
    loadings = _loadings_under(value, moving, draws)
    while value not in loadings:
        places = [place for place, operand in enumerate(value.operands) if operand in moving]
        inverse = _inverse(value, places[0], target) if len(places) == 1 and value.size == 1 else None
        if inverse is None:
            return None
        value, target, slope = value.operands[places[0]], inverse[0], slope * inverse[1]
    own = loadings[value]
    if len(own) == 1:
        direction = dict.fromkeys(own, lift(1.0))
    else:
        length = _sum([loading * loading for loading in own.values()]).sqrt()
        direction = {draw: node("detach", loading / length) for draw, loading in own.items()}
    rate = _sum([own[draw] * share for draw, share in direction.items()])
    distance = _difference(target, value) * (1 / rate)
    root = _sum([draw * share for draw, share in direction.items()]) + distance
    return Boundary(root, slope * rate, distance, direction)


def _difference(target: Expr, value: Expr) -> Expr:
    """``target - value``. For speed, all levels share the slope of the spot in log(level / spot)."""
    if target.op != "log" or target.operands[0].op != "mul":
        return target - value
    first, second = (abs(factor).ln() for factor in target.operands[0].operands)
    return with_slopes_of(target - value, first + (second - value))


def _sum(terms: Sequence[Expr]) -> Expr:
    return reduce(Expr.__add__, terms)


def _inverse(value: Expr, place: int, target: Expr) -> tuple[Expr, Expr] | None:
    """What the operand at ``place`` is where ``value`` equals ``target``, and the slope in it there."""
    op, one = value.op, lift(1.0)
    other = value.operands[1 - place] if len(value.operands) > 1 and place < 2 else one
    if op in (*MARKS, "guard") and place == 0:
        return target, one
    if op == "where" and place:
        return target, node("where", value.operands[0], float(place == 1), float(place == 2))
    if op == "add":
        return target - other, one
    if op == "sub":
        return (other - target, lift(-1.0)) if place else (target + other, one)
    if op == "neg":
        return -target, lift(-1.0)
    if op == "fma" and place == 2:
        return target - value.operands[0] * value.operands[1], one
    if op in ("mul", "fma"):
        return (target - value.operands[2] if op == "fma" else target) * (1 / other), other
    if op == "div" and place == 0:
        return target * other, 1 / other
    if op in ("exp", "expm1"):
        return (target.ln(), target) if op == "exp" else (target.log1p(), target + 1)
    if op in ("log", "log1p"):
        return target.exp() if op == "log" else target.expm1(), (-target).exp()
    return None


def _loadings_under(root: Expr, moving: set[Expr], draws: list[Expr]) -> dict[Expr, _Loadings]:
    """The values under ``root`` that are affine in ``draws``, with their loadings."""
    found: dict[Expr, _Loadings] = {draw: {draw: lift(1.0)} for draw in draws}
    for value in operands_first([root]):
        operands = evaluated_operands(value)
        inner = [place for place, operand in enumerate(operands) if operand in moving]
        if (
            value in found
            or not inner
            or value.size > 1
            or any(operands[place] not in found for place in inner)
        ):
            continue
        factors = _factors(value, inner)
        if factors is not None:
            terms: dict[Expr, list[Expr]] = {}
            for place in inner:
                for draw, loading in found[operands[place]].items():
                    terms.setdefault(draw, []).append(factors[place] * loading)
            found[value] = {draw: _sum(own) for draw, own in terms.items()}
    return found


def _factors(value: Expr, inner: list[int]) -> list[Expr] | None:
    """The factor on each operand of ``value``, if it is affine in those at the places ``inner``."""
    op, operands, one = value.op, value.operands, lift(1.0)
    if op in MARKS or OPCODES[op].is_marker or (op == "guard" and inner == [0]):
        return [one]
    if op in ("add", "sub", "neg"):
        return [lift(-1.0 if op == "neg" else 1.0), lift(-1.0 if op == "sub" else 1.0)]
    if op in ("mul", "fma") and inner[:2] != [0, 1]:
        return [operands[1], operands[0], one]
    if op == "div" and inner == [0]:
        return [1 / operands[1]]
    if op == "where" and 0 not in inner:
        return [one, node("where", operands[0], 1.0, 0.0), node("where", operands[0], 0.0, 1.0)]
    return None
