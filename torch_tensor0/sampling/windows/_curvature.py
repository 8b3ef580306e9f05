"""Gives a kink the curvature that its mean has, at no cost to a first derivative."""

from collections.abc import Callable
from itertools import count
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.engine.tracing._formula import UNSUITED
from torch_tensor0.sampling.windows._gaps import GapKey, Placed
from torch_tensor0.sampling.windows._refusals import obstacle_in, refusal
from torch_tensor0.sampling.windows._watcher import Site
from torch_tensor0.sampling.windows._widths import ROUNDED_SHUT, Window, density_kernel

# It takes the key of a hinge and its gap.
WindowOf = Callable[[GapKey, Tensor], Placed]


def curvature(site: Site, window_of: WindowOf, like: Tensor) -> Tensor:
    """The term that the result of ``site`` lacks, in the shape of ``like``. Its value and slope are 0."""
    name, numbers = site.key[0], count()

    def bend(gap: Tensor) -> Tensor:
        placed = window_of((site.key, next(numbers)), gap)
        window = Window(*map(placed.beside, placed.window))
        fixed = gap.detach()
        width = window.above.where(fixed > 0, window.below)
        width = width if placed.limit is None else width.minimum(placed.limit)
        is_inside = (fixed != 0) & (fixed.abs() < width)
        share = 1 - 0.5 * (window.above == window.below)  # A side without a partner stands for both.
        density = (share * density_kernel(fixed.abs() / width) / width).where(is_inside, 0)
        term = density / 2 * (gap - fixed).where(is_inside, 0) ** 2
        if not site.follows_a_jump:
            term = term + refusal([gap], 2, name, ROUNDED_SHUT, window.is_rounded_shut)
        if site.follows_a_kink:
            return term + refusal([gap], 2, name, ON_A_KINK, window.is_open_at_an_atom)
        return term

    try:
        return site.rule(bend, *site.args, **site.keywords).reshape(like.shape).to(like.dtype)
    except (*UNSUITED, NotImplementedError) as error:
        return refusal(site.operands, 2, name, obstacle_in(error)).to(like.dtype).expand(like.shape)


ON_A_KINK = ", since an earlier kink may be what puts many paths exactly at it"


def with_later_curvature(site: Site, window_of: WindowOf, result: Tensor) -> Tensor:
    """``result``, which gains its ``curvature`` only in a backward pass that is itself recorded."""
    values = [*site.args, *site.keywords.values()]
    places = [place for place, value in enumerate(values) if isinstance(value, Tensor)]
    others = [None if isinstance(value, Tensor) else value for value in values]
    positional, words = len(site.args), list(site.keywords)
    bare = site._replace(args=(), keywords={}, operands=[])  # Only autograd may hold on to a chunk's tensors.

    def term(operands: list[Tensor], like: Tensor) -> Tensor:
        given = list(others)
        for place, operand in zip(places, operands, strict=True):
            given[place] = operand
        keywords = dict(zip(words, given[positional:], strict=True))
        whole = bare._replace(args=tuple(given[:positional]), keywords=keywords, operands=operands)
        return curvature(whole, window_of, like)

    curved: Tensor = _Curved.apply(term, result, *[values[place] for place in places])
    return curved


class _Curved(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, term: Callable[..., Tensor], result: Tensor, *operands: Tensor) -> Tensor:
        ctx.term = term
        ctx.save_for_backward(*operands)
        return result.detach()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[2:]
        slopes: Any = iter(())
        if torch.is_grad_enabled():
            # Aliases, since one operand may have been made from another.
            operands = [operand.view_as(operand) for operand in ctx.saved_tensors]
            term = ctx.term(operands, cotangent)
            moving = [operand for operand, is_wanted in zip(operands, wanted, strict=True) if is_wanted]
            if term.requires_grad:
                slopes = iter(
                    torch.autograd.grad(term, moving, cotangent, create_graph=True, allow_unused=True)
                )
        return None, cotangent, *[next(slopes, None) if is_wanted else None for is_wanted in wanted]
