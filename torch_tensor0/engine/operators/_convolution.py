"""Causal convolution: the rules of ``torch.ops.tensor0.convolve``, whose derivatives are convolutions too."""

from typing import Any

import torch
from torch import Tensor

from torch_tensor0.ops._fakes import register_fake_on_one_device
from torch_tensor0.ops._library import LIBRARY
from torch_tensor0.ops._rules import Derivatives, call, register_derivatives, sum_of_tangents

convolve = torch.ops.tensor0.convolve.default


def convolve_rows(x: Tensor, weights: Tensor, adjoint: bool, budget: int) -> Tensor:
    """The causal convolution of tensors of shape ``(rows, n)``, with at most one batch axis before that."""
    pair = [tensor if tensor.dim() == 3 else tensor[None] for tensor in (x, weights)]
    result = call(convolve, pair, *pair, adjoint, budget)
    return result if 3 in (x.dim(), weights.dim()) else result.squeeze(0)


def _fake(x: Tensor, weights: Tensor, adjoint: bool, budget: int) -> Tensor:
    return x.new_empty(torch.broadcast_shapes(x.shape, weights.shape))


def _vmap(info: Any, in_dims: Any, *args: Any) -> tuple[Tensor, int]:
    moved = [
        t[None] if dim is None else t.movedim(dim, 0) for t, dim in zip(args[:2], in_dims[:2], strict=True)
    ]
    batch = (info.batch_size, *torch.broadcast_shapes(*(tensor.shape[1:2] for tensor in moved)))
    merged = [t[0] if t.shape[:2] == (1, 1) else t.expand(*batch, -1, -1).flatten(0, 1) for t in moved]
    return convolve(*merged, *args[2:]).unflatten(0, batch), 0


register_fake_on_one_device(convolve, _fake)
torch.library.register_vmap(convolve, _vmap, lib=LIBRARY)


@register_derivatives
class _Convolve(Derivatives):
    operator = convolve

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, x, weights, ctx.adjoint, ctx.budget = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weights)
        ctx.save_for_forward(x, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        (x, weights), for_x, for_weights = ctx.saved_tensors, None, None
        if grad is not None and ctx.needs_input_grad[1]:
            for_x = convolve(grad, weights, not ctx.adjoint, ctx.budget).sum_to_size(x.shape)
        if grad is not None and ctx.needs_input_grad[2]:
            later, earlier = (x, grad) if ctx.adjoint else (grad, x)
            for_weights = convolve(later, earlier, True, ctx.budget).sum_to_size(weights.shape)
        return None, for_x, for_weights, None, None

    @staticmethod
    def jvp(ctx: Any, _: None, d_x: Tensor | None, d_weights: Tensor | None, *rest: None) -> Tensor:
        x, weights = ctx.saved_tensors
        pairs = ((d_x, weights), (x, d_weights))
        terms = [convolve(a, b, ctx.adjoint, ctx.budget) for a, b in pairs if a is not None and b is not None]
        return sum_of_tangents(*terms)
