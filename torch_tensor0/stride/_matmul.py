"""The operator ``block_matmul``: its text, and its rules. Both gradients are block products again."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.ops._caches import cached
from torch_tensor0.ops._fakes import register_fake_on_one_device
from torch_tensor0.ops._library import LIBRARY, native
from torch_tensor0.ops._rules import Derivatives, register_derivatives, sum_of_tangents
from torch_tensor0.stride._derivatives import save_factors
from torch_tensor0.stride._operators import BLOCK_MATMUL
from torch_tensor0.stride._shapes import storage_in_front


def products_text(
    sizes: Sequence[int], transposes: Sequence[bool], products: Sequence[Sequence[int]], version: int = 1
) -> str:
    """The text that ``block_matmul`` takes. ``sizes`` has the lengths of left, right and the result.

    Each product is its rows, columns and depth, and its offsets in those three. In version 1 they ascend.
    """
    header = ("tensor0-products", version, *sizes, *map(int, transposes), len(products))
    return ";".join([" ".join(map(str, line)) for line in (header, *products)])


def parse_products(text: str) -> tuple[tuple[int, int, int], tuple[bool, bool], list[tuple[int, ...]]]:
    """The arguments of :func:`products_text`."""
    sizes = native.products_sizes(text)
    turns_left, turns_right, _, *numbers = map(int, text.replace(";", " ").split()[5:])
    return sizes, (bool(turns_left), bool(turns_right)), list(zip(*[iter(numbers)] * 6, strict=True))


@cached
def gradient_products(text: str, for_left: bool) -> tuple[str, bool]:
    """The products of the cotangent and the other factor, and whether the cotangent comes first in them."""
    (left, right, out), (turns_left, turns_right), blocks = parse_products(text)
    version = int(text.replace(";", " ").split(maxsplit=2)[1])
    if for_left and not turns_left:
        products = [(m, k, n, c, b, a) for m, n, k, a, b, c in blocks]
        return products_text((out, right, left), (False, not turns_right), products, version), True
    if for_left:
        products = [(k, m, n, b, c, a) for m, n, k, a, b, c in blocks]
        return products_text((right, out, left), (turns_right, True), products, version), False
    if not turns_right:
        products = [(k, n, m, a, c, b) for m, n, k, a, b, c in blocks]
        return products_text((left, out, right), (not turns_left, False), products, version), False
    products = [(n, k, m, c, a, b) for m, n, k, a, b, c in blocks]
    return products_text((out, left, right), (True, turns_left), products, version), True


def _gradient(grad: Tensor, other: Tensor, text: str, for_left: bool) -> Tensor:
    products, comes_first = gradient_products(text, for_left)
    factors = (grad, other.conj()) if comes_first else (other.conj(), grad)
    return BLOCK_MATMUL(*factors, products)


@register_derivatives
class _BlockMatmul(Derivatives):
    operator = BLOCK_MATMUL

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, left, right, products = inputs
        save_factors(ctx, products, (left, right))

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 4
        (left, right), (_, for_left, for_right, _) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            None,
            _gradient(grad, right, ctx.layout, True) if for_left else None,
            _gradient(grad, left, ctx.layout, False) if for_right else None,
            None,
        )

    @staticmethod
    def jvp(ctx: Any, _: None, d_left: Tensor | None, d_right: Tensor | None, __: None) -> Tensor:
        left, right = ctx.saved_tensors
        return sum_of_tangents(
            None if d_left is None else BLOCK_MATMUL(d_left, right, ctx.layout),
            None if d_right is None else BLOCK_MATMUL(left, d_right, ctx.layout),
        )


def checked_size(products: str, left: Any, right: Any) -> int:
    """The packed length of the product, once the shapes of the factors are checked."""
    left_size, right_size, out_size = native.products_sizes(products)
    if left.shape[-1:] != (left_size,) or right.shape != (*left.shape[:-1], right_size):
        raise ValueError(
            f"block_matmul: left has shape {tuple(left.shape)} and right {tuple(right.shape)}, but they must "
            f"be (*batch, {left_size}) and (*batch, {right_size})."
        )
    return out_size


def _fake(left: Tensor, right: Tensor, products: str) -> Tensor:
    return left.new_empty(*left.shape[:-1], checked_size(products, left, right))


def _vmap(
    info: Any, in_dims: tuple[Any, ...], left: Tensor, right: Tensor, products: str
) -> tuple[Tensor, int]:
    factors = (
        storage_in_front(factor, dim, info.batch_size)
        for factor, dim in zip((left, right), in_dims, strict=False)
    )
    return BLOCK_MATMUL(*factors, products), 0


register_fake_on_one_device(BLOCK_MATMUL, _fake)
torch.library.register_vmap(BLOCK_MATMUL, _vmap, lib=LIBRARY)
