"""An identity whose derivative is refused."""

from typing import Any

import torch
from torch import Tensor

from torch_tensor0.ops._modes import forward_mode_on, is_readable, unwrapped
from torch_tensor0.tensor._backends._backend import Refusal


def refused(change: Tensor, is_refused: Tensor, message: str, may_raise: bool) -> Tensor:
    """The derivative ``change`` of a matrix. Where ``is_refused`` it raises if it can, and is NaN if not."""
    if not (may_raise and is_readable(unwrapped(is_refused))):
        return change * torch.where(is_refused, torch.nan, 1.0).to(change.dtype)[..., None, None]
    if is_refused.any():
        raise ValueError(message)
    return change.clone()


class RefusingDerivative(torch.autograd.Function):
    """``apply(matrix, is_refused, refusal)``, where ``is_refused`` has the batch shape of ``matrix``."""

    generate_vmap_rule = True

    @staticmethod
    def forward(matrix: Tensor, is_refused: Tensor, refusal: Refusal) -> Tensor:
        return matrix.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, is_refused, ctx.refusal = inputs
        ctx.save_for_backward(is_refused)
        ctx.save_for_forward(is_refused)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        may_raise = ctx.refusal.is_sure or grad.is_cpu
        return refused(grad, ctx.saved_tensors[0], ctx.refusal.message, may_raise), None, None

    @staticmethod
    def jvp(ctx: Any, change: Tensor, *_: None) -> Tensor:
        with forward_mode_on():
            return refused(
                change, ctx.saved_tensors[0], ctx.refusal.message, ctx.refusal.is_sure
            ).contiguous()
