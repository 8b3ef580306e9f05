"""``block_matmul`` as a JAX primitive."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, mlir

from torch_tensor0.jax._primitives import (
    as_cotangent_of,
    batched_result,
    bind,
    is_zero,
    lowered_to_torch,
    multilinear_jvp,
    new_primitive,
    register_batching,
)
from torch_tensor0.ops._rules import call
from torch_tensor0.stride._matmul import checked_size, gradient_products, parse_products
from torch_tensor0.stride._operators import BLOCK_MATMUL


def _type(left: Any, right: Any, *, products: str, precision: str | None) -> Any:
    return batched_result("@", (left, right), (checked_size(products, left, right),))


block_matmul_p = new_primitive("block_matmul", _type)


def current_precision() -> str | None:
    return jax.default_matmul_precision.value


def block_matmul(left: jax.Array, right: jax.Array, products: str) -> jax.Array:
    return bind(block_matmul_p, left, right, products=products, precision=current_precision())


def _with_xla(left: jax.Array, right: jax.Array, *, products: str, precision: str | None) -> jax.Array:
    (_, _, size), turns, blocks = parse_products(products)
    batch, runs, end = left.shape[:-1], [], 0

    def matrix(data: jax.Array, at: int, rows: int, columns: int, is_turned: bool) -> jax.Array:
        run = data[..., at : at + rows * columns]
        return run.reshape(*batch, columns, rows).mT if is_turned else run.reshape(*batch, rows, columns)

    for m, n, k, a, b, c in sorted(blocks, key=lambda block: block[5]):
        product = jnp.matmul(
            matrix(left, a, m, k, turns[0]),
            matrix(right, b, k, n, turns[1]),
            precision=precision or "default",
        )
        runs.append(jnp.pad(product.reshape(*batch, m * n), [(0, 0)] * len(batch) + [(c - end, 0)]))
        end = c + m * n
    return jnp.concatenate([*runs, jnp.zeros_like(left, shape=(*batch, size - end))], -1)


def needs_xla(is_gpu: bool, dtype: Any, precision: str | None) -> bool:
    """Torch has one precision for the whole process, so XLA multiplies wherever JAX's setting can matter.

    That is in 32 bits on a GPU, and wherever the setting names an algorithm, which it does in capitals.
    """
    return (is_gpu and jnp.finfo(dtype).bits == 32) or (precision or "").isupper()


def _lower(is_gpu: bool, ctx: Any, *operands: Any, products: str, precision: str | None) -> Any:
    if needs_xla(is_gpu, ctx.avals_out[0].dtype, precision):
        return mlir.lower_fun(
            partial(_with_xla, products=products, precision=precision), multiple_results=False
        )(ctx, *operands)
    return lowered_to_torch(lambda *pair: call(BLOCK_MATMUL, (), *pair, products), ctx, *operands)


def _transpose(
    cotangent: Any, left: Any, right: Any, *, products: str, precision: str | None
) -> list[jax.Array | None]:
    if is_zero(cotangent):
        return [None, None]
    for_left = ad.is_undefined_primal(left)
    text, comes_first = gradient_products(products, for_left)
    other = right if for_left else left
    factors = (cotangent, other) if comes_first else (other, cotangent)
    found = bind(block_matmul_p, *factors, products=text, precision=precision)
    if for_left:
        return [as_cotangent_of(found, left.aval), None]
    return [None, as_cotangent_of(found, right.aval)]


mlir.register_lowering(block_matmul_p, partial(_lower, False))
mlir.register_lowering(block_matmul_p, partial(_lower, True), platform="cuda")
ad.primitive_jvps[block_matmul_p] = partial(multilinear_jvp, block_matmul_p)
ad.primitive_transposes[block_matmul_p] = _transpose
register_batching(block_matmul_p, 2)
