"""Programs whose continuous draws are moved a little, to show how much noise each path has of its own.

A draw moves by ``NUDGE`` times its local scale, times an independent variate of mean 0 and variance 1. So any
smooth function of the draws moves by about ``NUDGE`` times the standard deviation that they give it there.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from torch_tensor0.engine.ir._expr import Expr, node, operands_first, with_operands
from torch_tensor0.engine.ir._program import assemble, parse
from torch_tensor0.ops._dynamo import constant_under_compile

# A larger one would carry more paths into another regime, and a smaller one would drown in float32 rounding.
NUDGE = 2.0**-9
NUDGES = (1, 2, 3)  # The numbers of the independent nudges. 0 stands for none.
_SITES = 1 << 16


def site_apart(site: int, nudge: int, size: int = 1) -> int:
    """The first of ``size`` sites far from ``site``, for this ``nudge``. For 0 it is ``site`` itself."""
    return min((site + nudge * _SITES // (len(NUDGES) + 1)) % _SITES, _SITES - size)


def step_from(uniform: Any) -> Any:
    """The nudge of a draw whose scale is 1, from an independent ``uniform``."""
    return (uniform - 0.5) * (NUDGE * math.sqrt(12))


def nudged_text(text: str, nudge: int) -> str:
    """The program ``text`` under this ``nudge``."""
    for number in NUDGES:
        if nudge == number:  # Under torch.compile the nudge may be symbolic, and the number is a constant.
            return _constant_text(text, number)
    return text


@constant_under_compile
def _constant_text(text: str, nudge: int) -> str:
    return _text(text, nudge)


@lru_cache(maxsize=512)
def _text(text: str, nudge: int) -> str:
    inputs, outputs, sections, _ = parse(text)
    roots = [effect.value for effects in sections.values() for effect in effects]
    nudged = iter(_nudged(roots, nudge))
    rewritten = {name: [each._replace(value=next(nudged)) for each in sections[name]] for name in sections}
    return assemble(inputs, outputs, rewritten)


def _nudged(roots: Sequence[Expr], nudge: int) -> list[Expr]:
    new: dict[Expr, Expr] = {}
    for value in operands_first(roots):
        operands = [new[operand] for operand in value.operands]
        if value.op == "loop":
            body = replace(value.fields[0], updated=tuple(_nudged(value.fields[0].updated, nudge)))
            new[value] = node("loop", *operands, fields=(body,))
            continue
        if value.op == "poisson":  # Its uniform only decides a count.
            operands[1] = value.operands[1]
        new[value] = draw = with_operands(value, operands)
        if (scale := _scale_of(draw)) is not None:
            site = site_apart(draw.fields[0], nudge, draw.size)
            new[value] = draw + scale * step_from(node("uniform", fields=(site,), size=draw.size))
    return [new[root] for root in roots]


def _scale_of(draw: Expr) -> Expr | float | None:
    """About the length over which the density of a continuous ``draw`` changes, or None for other values."""
    if draw.op == "normal":
        return 1.0
    if draw.op == "uniform":
        return 2 * draw * (1 - draw)
    if draw.op == "exponential":
        return draw
    return draw / (1 + draw.operands[0]).sqrt() if draw.op == "gamma" else None
