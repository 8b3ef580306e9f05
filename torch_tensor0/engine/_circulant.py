"""Stationary Gaussian noise by circulant embedding: the rules of ``torch.ops.tensor0.circulant_noise``.

The noise is linear in its amplitudes. ``circulant_pullback`` is the transpose of that map, so the two
operators are each other's derivatives at every order.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.engine._batches import batch_size, merge_mapped
from torch_tensor0.ops._library import LIBRARY, native
from torch_tensor0.ops._torch_internals import Derivatives, register_derivatives

LIBRARY.define(
    "circulant_pullback(Tensor key, Tensor grad, SymInt first_path, SymInt length, int site, int budget) -> "
    "Tensor"
)
circulant_noise = torch.ops.tensor0.circulant_noise.default
circulant_pullback = torch.ops.tensor0.circulant_pullback.default

# White noise, padded gradients, their spectra, their product and the library's workspace.
_PULLBACK_BUFFERS = 8


def transform_length(at_least: int) -> int:
    """The shortest length of a transform, from ``at_least`` up."""
    length = native.SHORTEST_TRANSFORM
    while length < at_least:
        length *= 2
    return length


def amplitudes_of(covariance: Tensor) -> Tensor:
    """From the covariances at lags 0 to N/2 of a circulant of size N, whose eigenvalues are not negative."""
    if covariance.numel() == 0:
        return covariance
    eigenvalues = torch.fft.hfft(covariance, norm="forward")[..., : covariance.shape[-1]]
    return eigenvalues.clamp(min=1e-300).sqrt()


def _pullback(key: Tensor, grad: Tensor, first_path: int, length: int, site: int, budget: int) -> Tensor:
    """A path is white noise filtered by the amplitudes, so their gradient is a cross spectrum."""
    is_length = length <= native.LONGEST_TRANSFORM and length == transform_length(length)
    if grad.dim() not in (2, 3) or not is_length or grad.shape[-1] > length:
        raise ValueError(
            f"circulant_pullback: grad has shape {tuple(grad.shape)} and length is {length}. "
            "They must be (m, n) with at most one batch axis, and a power of two that is at least n and 64."
        )
    total = _fake_pullback(key, grad, first_path, length, site, budget).double().zero_()
    if grad.numel() == 0 or total.numel() == 0:
        return total.to(grad.dtype)
    flat = grad.new_ones(length // 2 + 1)
    size = max(budget // (_PULLBACK_BUFFERS * 2 * total.numel() * grad.itemsize), 1)
    for first in range(0, grad.shape[-2], size):
        part = grad[..., first : first + size, :]
        white = circulant_noise(
            key, flat, part.shape[-2], first_path + first, length, site, max(budget // 4, 1)
        )
        product = torch.view_as_real(torch.fft.rfft(part, length)) * torch.view_as_real(torch.fft.rfft(white))
        total += product.sum(-3).sum(-1)
    total[..., 1:-1] *= 2  # These amplitudes serve a negative frequency too.
    return (total / length).to(grad.dtype)


def _batch(key: Tensor, tensor: Tensor, rank: int) -> Sequence[int]:
    members = batch_size((key, tensor), (1, rank))
    return () if members is None else (members,)


def _fake_noise(key: Tensor, amplitudes: Tensor, m: int, first_path: int, n: int, *rest: int) -> Tensor:
    return amplitudes.new_empty((*_batch(key, amplitudes, 1), m, n))


def _fake_pullback(key: Tensor, grad: Tensor, first_path: int, length: int, *rest: int) -> Tensor:
    return grad.new_empty((*_batch(key, grad, 2), length // 2 + 1))


def _vmap(operator: Any, rank: int, info: Any, in_dims: Any, *args: Any) -> tuple[Tensor, int]:
    tensors, split = merge_mapped(info.batch_size, args[:2], in_dims[:2], (1, rank))
    return split(operator(*tensors, *args[2:])), 0


LIBRARY.impl(circulant_pullback, _pullback, "CompositeExplicitAutograd")
torch.library.register_fake(circulant_noise, _fake_noise, lib=LIBRARY)
torch.library.register_fake(circulant_pullback, _fake_pullback, lib=LIBRARY)
torch.library.register_vmap(circulant_noise, partial(_vmap, circulant_noise, 1), lib=LIBRARY)
torch.library.register_vmap(circulant_pullback, partial(_vmap, circulant_pullback, 2), lib=LIBRARY)


class _Linear(Derivatives):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, key, tensor, *ctx.rest = inputs
        ctx.shape = tensor.shape
        ctx.save_for_backward(key)
        ctx.save_for_forward(key)


@register_derivatives
class _Noise(_Linear):
    operator = circulant_noise

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _, first_path, _, site, budget = ctx.rest
        found = circulant_pullback(
            *ctx.saved_tensors, grad, first_path, 2 * (ctx.shape[-1] - 1), site, budget
        )
        return None, None, found.sum_to_size(ctx.shape), *[None] * 5

    @staticmethod
    def jvp(ctx: Any, _: None, __: None, tangent: Tensor, *rest: None) -> Tensor:
        return circulant_noise(*ctx.saved_tensors, tangent, *ctx.rest)


@register_derivatives
class _Pullback(_Linear):
    operator = circulant_pullback

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        first_path, _, site, budget = ctx.rest
        found = circulant_noise(
            *ctx.saved_tensors, grad, ctx.shape[-2], first_path, ctx.shape[-1], site, budget
        )
        return None, None, found.sum_to_size(ctx.shape), *[None] * 4

    @staticmethod
    def jvp(ctx: Any, _: None, __: None, tangent: Tensor, *rest: None) -> Tensor:
        return circulant_pullback(*ctx.saved_tensors, tangent, *ctx.rest)
