"""Torch's side of the derivatives that the formulas on blocks state for themselves."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.ops._modes import forward_mode_on, is_readable, unwrapped
from torch_tensor0.tensor._backends._torch_autocast import fresh, saved_primals


def is_seen_to_be_zero(array: Tensor) -> bool:
    """Whether ``array`` can be read without waiting for a device, and holds only zeros."""
    return array.is_cpu and is_readable(unwrapped(array)) and not array.any()


def correcting_gradient(
    correction: Callable[..., Any], coupling: Tensor, turn: Tensor, mixing: Tensor, *pairs: Tensor
) -> tuple[Tensor, Tensor]:
    """``Backend.correcting_gradient``. It is a hook, since a ``Function`` is slow inside ``torch.func``."""
    _, is_close = pairs
    if not coupling.requires_grad or is_seen_to_be_zero(is_close):
        return turn, mixing

    def corrected(gradient: Tensor) -> Tensor:
        if is_seen_to_be_zero(gradient * is_close):  # A truncation has dropped the close values.
            return gradient
        _, of_turn, of_mixing = gradient.unbind()
        return torch.stack([*correction(of_turn, of_mixing, *pairs), of_mixing])

    together = torch.stack([coupling, turn, mixing])
    together.register_hook(corrected)
    _, turn, mixing = together.unbind()
    return turn, mixing


class Sylvester(torch.autograd.Function):
    """``apply`` takes the arguments of ``Backend.sylvester``. Each derivative is another such solve."""

    generate_vmap_rule = True

    @staticmethod
    def forward(matrix: Tensor, right_side: Tensor, over_sums: Tensor) -> Tensor:
        return (right_side * over_sums).contiguous()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        matrix, _, over_sums = inputs
        ctx.save_for_backward(matrix, over_sums, output)
        ctx.save_for_forward(matrix, over_sums, output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        matrix, over_sums, solution = ctx.saved_tensors
        of_side = Sylvester.apply(matrix.mH, grad, over_sums.conj())
        of_matrix = -(of_side @ solution.mH + solution.mH @ of_side) if ctx.needs_input_grad[0] else None
        return of_matrix, of_side, None

    @staticmethod
    def jvp(ctx: Any, d_matrix: Tensor, d_side: Tensor, _: Tensor) -> Tensor:
        with forward_mode_on():
            matrix, over_sums, solution = saved_primals(ctx)
            return Sylvester.apply(matrix, d_side - d_matrix @ solution - solution @ d_matrix, over_sums)


class Implicit(torch.autograd.Function):
    """``apply`` takes the arguments of ``Backend.implicit``."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        tangents: Callable[..., Any], matrix: Tensor, constant: Tensor, *solutions: Tensor
    ) -> tuple[Tensor, ...]:
        # Under vmap, whatever has a batched tangent must be batched itself.
        return fresh(tuple([solution + torch.zeros_like(matrix[..., :1, :1]) for solution in solutions]))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.tangents, matrix, constant, *_ = inputs
        ctx.like = matrix.shape, matrix.dtype, matrix.device
        ctx.save_for_backward(constant, *output)
        ctx.save_for_forward(constant, *output)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (shape, dtype, device), saved = ctx.like, ctx.saved_tensors
        zeros = torch.zeros(shape, dtype=dtype, device=device)
        (grad,) = torch.func.vjp(lambda change: ctx.tangents(change, *saved), zeros)[1](grads)
        return None, grad, None, *[None] * len(grads)

    @staticmethod
    def jvp(ctx: Any, _: None, change: Tensor, *__: Tensor) -> tuple[Tensor, ...]:
        with forward_mode_on():
            return fresh(ctx.tangents(change, *ctx.saved_tensors))
