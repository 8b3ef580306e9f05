"""The matrix exponential and its derivatives, to the precision of the dtype.

``torch.linalg.matrix_exp`` falls short of that in two ways. At small norms it takes a polynomial of low
degree, which errs by up to 2e-10 in float64 and 2e-5 in float32. And its derivative squares once more for
each doubling of the incoming gradient, so that a large one loses every digit.
"""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.ops._modes import forward_mode_on
from torch_tensor0.tensor._backends._torch_autocast import saved_primals, would_narrow


def exponential(matrix: Tensor) -> Tensor:
    """The matrix exponential, with torch's derivatives. For ours, use :class:`Exponential`."""
    # A further eigenvalue of 1 lifts the norm to where the degree is high, and yet needs no squaring.
    padded = torch.nn.functional.pad(matrix, (0, 1, 0, 1)).contiguous()
    padded[..., -1, -1].fill_(1)
    with torch.autocast(matrix.device.type, enabled=False) if would_narrow(matrix) else nullcontext():
        return torch.linalg.matrix_exp(padded)[..., :-1, :-1].clone(memory_format=torch.contiguous_format)


def _derivative(matrix: Tensor, direction: Tensor) -> Tensor:
    """The upper right block of exp([[matrix, direction], [0, matrix]]), from a direction of norm 1."""
    rows = matrix.shape[-1]
    norm = direction.detach().abs().sum(-2, keepdim=True).amax(-1, keepdim=True)
    unit = torch.where(norm >= torch.finfo(norm.dtype).tiny, norm, 1)
    upper = torch.cat([matrix, direction / unit], -1)
    lower = torch.cat([torch.zeros_like(matrix), matrix], -1)
    return Exponential.apply(torch.cat([upper, lower], -2))[..., :rows, rows:] * unit


class Exponential(torch.autograd.Function):
    @staticmethod
    def forward(matrix: Tensor) -> Tensor:
        return exponential(matrix)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _derivative(ctx.saved_tensors[0].mH, grad)

    @staticmethod
    def jvp(ctx: Any, change: Tensor) -> Tensor:
        with forward_mode_on():
            return _derivative(saved_primals(ctx)[0], change).contiguous()

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int], matrix: Tensor) -> tuple[Tensor, int]:
        return Exponential.apply(matrix.movedim(in_dims[0], 0)), 0
