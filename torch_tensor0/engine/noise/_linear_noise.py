"""The rules of an operator whose noise is linear in a table, and of the transpose of that map.

The two are each other's derivatives at every order. Both draw the noise again, so nothing of the size of the
paths is kept for the backward pass.

    noise(key, table, m, first_path, n, site, budget) -> (m, n)
    pullback(key, grad, first_path, entries, site, budget) -> (entries,)
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.engine.operators._batches import batch_size, merge_mapped
from torch_tensor0.ops._arguments import as_int_within
from torch_tensor0.ops._fakes import register_fake_on_one_device
from torch_tensor0.ops._library import LIBRARY, define_in_python
from torch_tensor0.ops._rules import Derivatives, Operator, register_derivatives


def _batch(key: Tensor, tensor: Tensor, rank: int) -> Sequence[int]:
    members = batch_size((key, tensor), (1, rank))
    return () if members is None else (members,)


def _fake_noise(key: Tensor, table: Tensor, m: int, first_path: int, n: int, *rest: int) -> Tensor:
    return table.new_empty((*_batch(key, table, 1), m, n))


def _fake_pullback(key: Tensor, grad: Tensor, first_path: int, entries: int, *rest: int) -> Tensor:
    return grad.new_empty((*_batch(key, grad, 2), entries))


def _vmap(operator: Operator, rank: int, info: Any, in_dims: Any, *args: Any) -> tuple[Tensor, int]:
    tensors, split = merge_mapped(info.batch_size, args[:2], in_dims[:2], (1, rank))
    return split(operator(*tensors, *args[2:])), 0


def sum_over_paths(
    key: Tensor, grad: Tensor, entries: int, buffers: int, budget: int, terms: Callable[[Tensor, int], Tensor]
) -> Tensor:
    """The sum of ``terms(rows of grad, their first)`` over chunks of paths that fit ``budget``.

    ``terms`` takes ``buffers`` values of scratch for each path and entry.
    """
    as_int_within("budget", budget, 1, 2**63 - 1)
    total = grad.new_zeros((*_batch(key, grad, 2), entries), dtype=torch.float64)
    if grad.numel() and total.numel():
        size = max(budget // (buffers * total.numel() * grad.itemsize), 1)
        for first in range(0, grad.shape[-2], size):
            total += terms(grad[..., first : first + size, :], first)
    return total.to(grad.dtype)


class _Linear(Derivatives):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, key, tensor, *ctx.rest = inputs
        ctx.shape = tensor.shape
        ctx.save_for_backward(key)
        ctx.save_for_forward(key)

    @classmethod
    def jvp(cls, ctx: Any, _: None, __: None, tangent: Tensor, *rest: None) -> Tensor:
        return cls.operator(*ctx.saved_tensors, tangent, *ctx.rest)


def register_linear_noise(noise: Operator, name: str, implementation: Callable[..., Tensor]) -> None:
    """Define the pullback of ``noise`` as the operator ``name``, and give both their rules."""
    pullback = define_in_python(
        f"{name}(Tensor key, Tensor grad, SymInt first_path, SymInt entries, int site, int budget) -> Tensor",
        implementation,
    )

    class Noise(_Linear):
        operator = noise

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
            _, first_path, _, site, budget = ctx.rest
            found = pullback(*ctx.saved_tensors, grad, first_path, ctx.shape[-1], site, budget)
            return None, None, found.sum_to_size(ctx.shape), *[None] * 5

    class Pullback(_Linear):
        operator = pullback

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
            (first_path, _, site, budget), (m, n) = ctx.rest, ctx.shape[-2:]
            found = noise(*ctx.saved_tensors, grad, m, first_path, n, site, budget)
            return None, None, found.sum_to_size(ctx.shape), *[None] * 4

    for rules, fake, rank in ((Noise, _fake_noise, 1), (Pullback, _fake_pullback, 2)):
        register_fake_on_one_device(rules.operator, fake)
        torch.library.register_vmap(rules.operator, partial(_vmap, rules.operator, rank), lib=LIBRARY)
        register_derivatives(rules)
