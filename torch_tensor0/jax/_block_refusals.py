"""Identities on matrices that refuse a derivative. Each takes a flag for every member of the batch."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from torch_tensor0.jax._arguments import is_traced
from torch_tensor0.jax._primitives import bind
from torch_tensor0.tensor._backends._backend import Refusal


def _refused(change: Array, is_refused: Array, *, refusal: Refusal) -> Array:
    """The derivative ``change`` of a matrix. Where ``is_refused`` it raises if it can, and is NaN if not."""
    if refusal.is_sure and not is_traced(jax.lax.stop_gradient(is_refused)) and is_refused.any():
        raise ValueError(refusal.message)
    return change * jnp.where(is_refused, jnp.nan, 1).astype(change.dtype)[..., None, None]


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def refusing_derivative(matrix: Array, is_refused: Array, refusal: Refusal) -> Array:
    """``Backend.refusing_derivative``."""
    return matrix


@refusing_derivative.defjvp
def _refusing_derivative_jvp(refusal: Refusal, primals: Any, changes: Any) -> tuple[Array, Array]:
    return refusing_derivative(*primals, refusal), _refused(changes[0], primals[1], refusal=refusal)


def refusing_tangent(tangent: Array, is_refused: Array, refusal: Refusal) -> Array:
    """``tangent``, which is refused where ``is_refused`` if it is ever computed.

    Reverse mode never computes it, but takes its transpose. That is the identity, which only a primitive may
    choose.
    """
    return bind(_tangent_p, tangent, jnp.broadcast_to(is_refused, tangent.shape[:-2]), refusal=refusal)


def _jvp(change: Array, _: Array, is_refused: Array, *, refusal: Refusal) -> Array:
    return refusing_tangent(change, is_refused, refusal)


def _transpose(cotangent: Any, _: Any, is_refused: Array, *, refusal: Refusal) -> tuple[Array, None]:
    # The derivative of a gradient by its cotangent is a tangent again.
    return refusing_derivative(ad.instantiate_zeros(cotangent), is_refused, refusal), None


def _batched(arrays: Sequence[Array], dims: Sequence[int | None], *, refusal: Refusal) -> tuple[Array, int]:
    tangent, is_refused = (
        x[None] if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(arrays, dims, strict=True)
    )
    tangent = jnp.broadcast_to(tangent, jnp.broadcast_shapes(tangent.shape, (*is_refused.shape, 1, 1)))
    if dims[1] is not None:  # One member of a batch must not stop the others.
        refusal = replace(refusal, is_sure=False)
    return refusing_tangent(tangent, is_refused, refusal), 0


_tangent_p = Primitive("tensor0_refusing_tangent")
_tangent_p.def_impl(_refused)
_tangent_p.def_abstract_eval(lambda tangent, is_refused, refusal: tangent)
mlir.register_lowering(_tangent_p, mlir.lower_fun(_refused, multiple_results=False))
ad.defjvp(_tangent_p, _jvp, None)
ad.primitive_transposes[_tangent_p] = _transpose
batching.primitive_batchers[_tangent_p] = _batched
