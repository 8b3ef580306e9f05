"""Jacobians from autograd's graph, by rows or by columns."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.ops._graphs import is_foreign, steps_behind

# For each result, its derivative in each tensor. It is None where the graph does not join the two.
Blocks = list[list[Tensor | None]]


def jacobians(results: Sequence[Tensor], wrt: Sequence[Tensor], create_graph: bool = False) -> Blocks:
    """The derivatives of ``results`` in ``wrt``, each of shape ``(*result.shape, *tensor.shape)``.

    A row takes a backward pass, and a column the derivative of that pass in its cotangent. The fewer are
    taken. The graph is kept, and with ``create_graph`` the derivatives have one too.
    """
    moving = [result for result in results if result.requires_grad]
    found = None
    if _suits_columns(moving, wrt):
        with suppress(NotImplementedError):  # Some backward passes of torch's have no derivative.
            found = _by_columns(moving, wrt, create_graph)
    blocks = iter([_by_rows(result, wrt, create_graph) for result in moving] if found is None else found)
    return [next(blocks) if result.requires_grad else [None] * len(wrt) for result in results]


def _suits_columns(results: Sequence[Tensor], wrt: Sequence[Tensor]) -> bool:
    # The pass that the columns differentiate counts as one of them.
    if sum(map(Tensor.numel, results)) <= 1 + sum(map(Tensor.numel, wrt)):
        return False
    # A foreign backward pass may leave the graph, and its share of a column would then be lost unseen.
    return not any(map(Tensor.is_complex, wrt)) and not any(map(is_foreign, steps_behind(results)))


def _gradients(
    results: Sequence[Tensor], wrt: Sequence[Tensor], cotangents: Any, create_graph: bool
) -> Sequence[Any]:
    return torch.autograd.grad(
        results, wrt, cotangents, retain_graph=True, create_graph=create_graph, allow_unused=True
    )


def _by_rows(result: Tensor, wrt: Sequence[Tensor], create_graph: bool) -> list[Tensor | None]:
    if result.dim() == 0:
        return list(_gradients([result], wrt, None, create_graph))
    if result.numel() == 0:
        return [tensor.new_zeros((*result.shape, *tensor.shape)) for tensor in wrt]
    entries = result.flatten()
    rows = [_gradients([entries[row]], wrt, None, create_graph) for row in range(len(entries))]
    return [
        None if parts[0] is None else torch.stack(parts).reshape((*result.shape, *tensor.shape))
        for tensor, parts in zip(wrt, zip(*rows, strict=True), strict=True)
    ]


def _by_columns(results: Sequence[Tensor], wrt: Sequence[Tensor], create_graph: bool) -> Blocks:
    cotangents = [torch.ones_like(result, requires_grad=True) for result in results]
    blocks: Blocks = [[] for _ in results]
    for tensor, gradient in zip(wrt, _gradients(results, wrt, cotangents, True), strict=True):
        is_linked = gradient is not None and gradient.requires_grad
        transposes = _by_rows(gradient, cotangents, create_graph) if is_linked else [None] * len(results)
        for result, row, transpose in zip(results, blocks, transposes, strict=True):
            shape = (*result.shape, *tensor.shape)
            if transpose is None:
                row.append(None if gradient is None else tensor.new_zeros(shape))
            else:
                row.append(transpose.reshape(tensor.numel(), result.numel()).T.reshape(shape).to(tensor))
    return blocks
