"""Sums and inner products of packed ``torch.Tensor`` arrays, in the fewest passes and temporaries."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_tensor0.ops._caches import cached
from torch_tensor0.ops._modes import is_unrecorded
from torch_tensor0.ops._rules import call_bare
from torch_tensor0.stride._layout import layout_from_table
from torch_tensor0.stride._operators import DOT
from torch_tensor0.tensor._backends import _torch_network
from torch_tensor0.tensor._backends._backend import is_one
from torch_tensor0.tensor._backends._torch_autocast import would_narrow
from torch_tensor0.tensor._planning._plans import Plan

_NARROW_DTYPES = (torch.float32, torch.complex64)
_LONGEST_RUNNING_SUM = 2**14
# Beyond this length, the products of a sum in 32 bits are too many to store. It is then made of short sums.
_MOST_STORED_PRODUCTS = 2**17
_PIECE = 2**11
# Up to this length, a product with a weight for each entry is quicker than a sum for each block.
_LONGEST_SPREAD_WEIGHTS = 2**13
# Torch refuses an `alpha` that overflows the dtype, where a product would give infinities.
_LARGEST_FUSED_FACTOR = 2**62


def is_summed_badly(array: Tensor) -> bool:
    """Whether torch's norm and dot would lose digits on ``array``.

    On a CPU they add in turn, and in 32 bits ten million terms leave two or three digits.
    """
    return array.dtype in _NARROW_DTYPES and array.shape[-1] > _LONGEST_RUNNING_SUM and array.is_cpu


def _are_plain_vectors(left: Tensor, right: Tensor) -> bool:
    """Whether both are in host memory, have no batch, and are neither traced nor differentiated."""
    return left.is_cpu and right.is_cpu and left.ndim == 1 == right.ndim and is_unrecorded((left, right))


@cached
def _pieces(size: int) -> str:
    """The text of a layout with a record for each piece of a vector."""
    starts = np.arange(0, size, _PIECE)
    steps = np.ones_like(starts)
    table = np.stack([starts, starts, np.minimum(size - starts, _PIECE), steps, steps], 1)
    return layout_from_table(table, size, size).descriptor


def inner(left: Tensor, right: Tensor) -> Tensor:
    """The sum of ``conj(left) * right`` along the last axis, for two arrays of one dtype."""
    if left.dtype not in _NARROW_DTYPES or not (is_summed_badly(left) or would_narrow(left)):
        return torch.linalg.vecdot(left, right)
    if _are_plain_vectors(left, right) and left.numel() > _MOST_STORED_PRODUCTS:
        return call_bare(DOT, left, right, _pieces(left.numel()), True, True).sum()
    return (left.conj() * right).sum(-1)


@cached
def _entry_weights(weighting: Plan, size: int, dtype: torch.dtype) -> Tensor:
    return _torch_network.move(weighting, torch.ones(size, dtype=dtype, device="cpu"))


@cached
def _block_weights(weighting: Plan, dtype: torch.dtype) -> Tensor:
    return torch.tensor(weighting.coefficients, dtype=dtype, device="cpu")


def weighted_inner(weighting: Plan, left: Tensor, right: Tensor) -> Tensor:
    """:func:`inner`, with each block multiplied by its coefficient in ``weighting``."""
    if _are_plain_vectors(left, right):
        size = left.numel()
        if size <= _LONGEST_SPREAD_WEIGHTS:
            return torch.vdot(left * _entry_weights(weighting, size, left.dtype), right)
        if not is_summed_badly(left):
            sums = call_bare(DOT, left, right, weighting.layout.descriptor, True, True)
            return torch.dot(sums, _block_weights(weighting, left.dtype))
    return inner(_torch_network.move(weighting, left), right)


def plus_multiple(base: Tensor, term: Tensor, factor: Any, out: Tensor | None = None) -> Tensor:
    """``base + factor * term``, in one pass where torch has a call for it."""
    kind = type(factor)
    if kind is float or kind is int or (kind is complex and term.is_complex()):
        if abs(factor.real) + abs(factor.imag) < _LARGEST_FUSED_FACTOR:
            return torch.add(base, term, alpha=factor, out=out)
    elif kind is Tensor and factor.dtype is term.dtype is base.dtype and factor.device == term.device:
        return torch.addcmul(base, term, factor, out=out)
    return torch.add(base, term * factor, out=out)


def combination(left: Tensor, alpha: Any, right: Tensor, beta: Any) -> Tensor:
    """``alpha * left + beta * right``. The one array that it makes is usually the result."""
    if is_one(alpha):
        if type(beta) is int and abs(beta) == 1:
            return left + right if beta == 1 else left - right
        return plus_multiple(left, right, beta)
    if is_one(beta):
        return plus_multiple(right, left, alpha)
    scaled = left * alpha
    holds_result = (
        type(beta) is float
        and scaled.dtype is right.dtype
        and is_unrecorded((scaled, right))
        and scaled.shape == right.shape
    )
    return plus_multiple(scaled, right, beta, scaled if holds_result else None)
