"""Keeps a function of float32 matrices, and all its derivatives, out of ``torch.autocast``.

Turning autocast off around a call is not enough: a backward pass runs under the setting of its own caller,
and a compiled one under that of the forward pass.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.ops._modes import forward_mode_on

Function = Callable[..., tuple[Tensor, ...]]


def would_narrow(array: Tensor) -> bool:
    """Whether autocast would multiply ``array`` in 16 bits. It leaves our other dtypes alone."""
    return (
        array.dtype is torch.float32
        and not array.is_meta
        and torch.is_autocast_enabled("cuda" if array.is_cuda else "cpu")
    )


def fresh(arrays: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Contiguous copies. Torch would copy a tangent with other strides itself, unseen by an outer jvp."""
    return tuple(array.clone(memory_format=torch.contiguous_format) for array in arrays)


def saved_primals(ctx: Any) -> list[Tensor]:
    """The inputs that a ``jvp`` saved, without the tangents that would have it call itself for ever."""
    return [torch.autograd.forward_ad.unpack_dual(array, level=0).primal for array in ctx.saved_tensors]


def _pulled_back(function: Function, count: int, *arrays: Tensor) -> tuple[Tensor, ...]:
    """The gradients of ``function``, from its ``count`` arguments and then the gradients of its results."""
    return torch.func.vjp(function, *arrays[:count])[1](arrays[count:])


def _pushed_forward(function: Function, count: int, *arrays: Tensor) -> tuple[Tensor, ...]:
    """The tangents of ``function``, from its ``count`` arguments and then their tangents.

    This is the transpose of the pullback, since ``torch.func.jvp`` cannot run inside a dual level.
    """
    results, pull_back = torch.func.vjp(function, *arrays[:count])[:2]
    zeros = tuple(torch.zeros_like(result) for result in results)
    return torch.func.vjp(pull_back, zeros)[1](arrays[count:])[0]


class WithoutAutocast(torch.autograd.Function):
    """``apply(function, *arrays)``. Each derivative is another such call, which repeats the function."""

    @staticmethod
    def forward(function: Function, *arrays: Tensor) -> tuple[Tensor, ...]:
        with torch.autocast(arrays[0].device.type, enabled=False):
            return fresh(function(*arrays))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.function, *arrays = inputs
        ctx.save_for_backward(*arrays)
        ctx.save_for_forward(*arrays)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        arrays = ctx.saved_tensors
        return None, *WithoutAutocast.apply(partial(_pulled_back, ctx.function, len(arrays)), *arrays, *grads)

    @staticmethod
    def jvp(ctx: Any, _: None, *changes: Tensor) -> tuple[Tensor, ...]:
        derivative = partial(_pushed_forward, ctx.function, len(changes))
        with forward_mode_on():
            return WithoutAutocast.apply(derivative, *saved_primals(ctx), *changes)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], function: Function, *arrays: Tensor) -> tuple[Any, int]:
        return WithoutAutocast.apply(torch.vmap(function, in_dims[1:]), *arrays), 0
