"""Zeros whose derivatives raise an error, so that a price is given where its derivative cannot be."""

from typing import Any

import torch
from torch import Tensor

from torch_tensor0.ops._library import LIBRARY, define_in_python
from torch_tensor0.ops._modes import forward_mode_on, is_readable, primal_of
from torch_tensor0.ops._rules import Derivatives, register_derivatives


def _zeros(like: Tensor, is_due: Tensor, message: str, order: int, is_incidental: bool) -> Tensor:
    zeros = torch.zeros_like(like)
    if order > 0:
        return zeros
    if not is_readable(is_due):  # A CUDA graph cannot raise an error.
        return zeros.masked_fill(is_due.any(), torch.nan)
    if is_due.any():
        raise NotImplementedError(message)
    return zeros


# An operator, so that a compiled backward pass raises the error when it runs, and not when it is traced.
_refuse = define_in_python(
    "_refuse(Tensor like, Tensor is_due, str message, int order, bool is_incidental) -> Tensor", _zeros
)
torch.library.register_fake("tensor0::_refuse", lambda like, *_: torch.empty_like(like), lib=LIBRARY)
torch.library.register_vmap(
    "tensor0::_refuse",
    lambda _, in_dims, like, is_due, *rest: (_refuse(like, is_due.any(), *rest), in_dims[0]),
    lib=LIBRARY,
)


@register_derivatives
class _Refused(Derivatives):
    """Each derivative lowers the order, and the operator raises its error at the order 0."""

    operator = _refuse

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, moving, is_due, ctx.message, ctx.order, ctx.is_incidental = inputs
        ctx.save_for_backward(moving, is_due)
        ctx.save_for_forward(moving, is_due)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        moving, is_due = ctx.saved_tensors
        if ctx.is_incidental:  # A compiled backward pass gives zeros to the results that nothing uses.
            is_due = is_due & cotangent.any()
        return None, _Refused._slope(ctx, moving, is_due, cotangent), None, None, None, None

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: Tensor, *rest: None) -> Tensor:
        moving, is_due = ctx.saved_tensors
        with forward_mode_on():
            if ctx.is_incidental and ctx.order == 1:  # Forward mode cannot tell whether a result is wanted.
                return torch.full_like(tangent, torch.nan).where(is_due, 0.0)
            return _Refused._slope(ctx, primal_of(moving), is_due, tangent)

    @staticmethod
    def _slope(ctx: Any, moving: Tensor, is_due: Tensor, factor: Tensor) -> Any:
        if ctx.order == 1:
            return _refuse(factor.detach(), is_due, ctx.message, 0, False)
        return _refuse(moving, is_due, ctx.message, ctx.order - 1, ctx.is_incidental) * factor


def resting_on(tensors: list[Tensor]) -> Tensor:
    """One number in float32, through which a derivative in any of ``tensors`` passes."""
    return torch.stack([tensor.sum().real.float() for tensor in tensors]).sum()


def refusal(
    moving: list[Tensor], order: int, name: str, problem: str, is_due: Tensor | None = None
) -> Tensor:
    """A zero whose derivative of this ``order`` through ``moving`` is an error, if any of ``is_due`` is."""
    derivative, feature = ("derivative", "jump") if order == 1 else ("second derivative", "kink")
    message = (
        f"Cannot take the {derivative} of a mean across the {feature} in `{name}`{problem}. Write that step "
        "in another way, or smooth it. To leave its share out on purpose, detach its arguments."
    )
    return refusal_saying(message, moving, order, is_due)


def refusal_saying(message: str, moving: list[Tensor], order: int, is_due: Tensor | None = None) -> Tensor:
    """A zero whose derivative of this ``order`` through ``moving`` raises this ``message``."""
    total = resting_on(moving)
    is_due = torch.ones_like(total, dtype=torch.bool) if is_due is None else is_due.any()
    zero: Tensor = _refuse(total, is_due, message, order, False)
    return zero


def refused_if_used(moving: Tensor, order: int, message: str, is_due: Tensor | None = None) -> Tensor:
    """Zeros like ``moving``, whose derivative of this ``order`` is an error, or in forward mode NaN.

    Other results keep their derivatives, also where torch takes those of all results at once. With
    ``is_due``, it is refused only if any of that is true.
    """
    is_due = moving.new_ones((), dtype=torch.bool) if is_due is None else is_due.any()
    zeros: Tensor = _refuse(moving, is_due, message, order, True)
    return zeros


def with_nan_slopes(zeros: Tensor, is_due: Tensor) -> Tensor:
    """Zeros whose derivative is 0 / 0 where ``is_due``, and else 0. Only there must ``zeros`` be 0."""
    root = zeros.where(is_due, 1.0).sqrt()
    return (root * root).where(is_due, 0.0)


def obstacle_in(error: Exception) -> str:
    """What stopped a rule, as the end of a sentence. Rules word their own as a ``NotImplementedError``."""
    return str(error) if type(error) is NotImplementedError else ", with these arguments"
