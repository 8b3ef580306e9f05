"""The stride operators as JAX primitives.

A coefficient is ``(count,)`` or ``(*batch, count)``, where count is 1 or the number of records. The rules are
those of stride/_derivatives.py on the same derived layouts, but JAX transposes without conjugating.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, mlir
from torch import Tensor

from torch_tensor0.jax._primitives import (
    as_cotangent_of,
    batched_result,
    bind,
    is_zero,
    lowered_to_torch,
    multilinear_jvp,
    new_primitive,
    register_batching,
    total,
)
from torch_tensor0.ops._library import native
from torch_tensor0.ops._rules import call, call_in_place
from torch_tensor0.stride import Layout, _derivatives
from torch_tensor0.stride._layout import layout_from_descriptor
from torch_tensor0.stride._operators import ACCUMULATE, COPY, DOT, REDUCE, UPDATE, UPDATE_IN_PLACE
from torch_tensor0.stride._shapes import checked_sizes

Array = jax.Array


def _derived(rewrite: Callable[[str], str]) -> Callable[[Layout], Layout]:
    return lambda layout: layout_from_descriptor(rewrite(layout.descriptor))


_writable = _derived(_derivatives.writable)
_transposed = _derived(_derivatives.transposed)
_unreduced = _derived(_derivatives.unreduced)
_selection = _derived(_derivatives.selection)


def _moved_type(name: str, storages: int, *avals: Any, layout: Layout, **_: Any) -> Any:
    size, _count = checked_sizes(name, layout.descriptor, *avals[:storages])
    return batched_result(name, avals[:storages], (size,))


def _dot_type(left: Any, right: Any, *, layout: Layout, conjugate_left: bool, per_record: bool) -> Any:
    _, count = checked_sizes("dot", layout.descriptor, left, right)
    return batched_result("dot", (left, right), (count,) * per_record)


copy_p = new_primitive("copy", partial(_moved_type, "copy", 1))
update_p = new_primitive("update", partial(_moved_type, "update", 2))
accumulate_p = new_primitive("accumulate", partial(_moved_type, "accumulate", 1))
reduce_p = new_primitive("reduce", partial(_moved_type, "reduce", 1))
dot_p = new_primitive("dot", _dot_type)


def _lower_one_storage(operator: Any, ctx: Any, *operands: Any, layout: Layout) -> Any:
    return lowered_to_torch(
        lambda src, *rest: call(operator, (), src, layout.descriptor, *rest), ctx, *operands
    )


def _lower_dot(ctx: Any, *operands: Any, layout: Layout, conjugate_left: bool, per_record: bool) -> Any:
    return lowered_to_torch(
        lambda *pair: call(DOT, (), *pair, layout.descriptor, conjugate_left, per_record), ctx, *operands
    )


def _lower_update(ctx: Any, *operands: Any, layout: Layout, in_place: bool) -> Any:
    def code(src: Tensor, base: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
        arguments = src, base, layout.descriptor, alpha[..., 0], beta[..., 0]
        if not in_place:
            return call(UPDATE, (), *arguments)
        call_in_place(UPDATE_IN_PLACE, base, (), *arguments)
        return base

    return lowered_to_torch(code, ctx, *operands, reused=1 if in_place else None)


def _accumulate(src: Array, layout: Layout, *coefficients: Array) -> Array:
    return bind(accumulate_p, src, *coefficients, layout=layout)


def _coefficient_cotangent(aval: Any, factor: Array, cotangent: Array, layout: Layout) -> Array:
    """The cotangent of a coefficient, of type ``aval``, that multiplies ``factor``."""
    precision, per_record = jnp.promote_types(aval.dtype, cotangent.dtype), aval.shape[-1] != 1
    pair = factor.astype(precision), cotangent.astype(precision)
    sums = bind(dot_p, *pair, layout=layout, conjugate_left=False, per_record=per_record)
    sums = sums if per_record else sums[..., None]
    return as_cotangent_of(sums.sum(tuple(range(sums.ndim - aval.ndim))), aval)


def _transpose_copy(cotangent: Array, src: Any, *, layout: Layout) -> list[Array]:
    back = _transposed(layout)
    primitive = accumulate_p if native.layout_objection(back.descriptor, "copy") else copy_p
    return [bind(primitive, cotangent, layout=back)]


def _transpose_sum(cotangent: Any, src: Any, *coefficients: Any, layout: Layout) -> list[Array | None]:
    if is_zero(cotangent):
        return [None] * (1 + len(coefficients))
    if ad.is_undefined_primal(src):
        found = _accumulate(cotangent, _transposed(layout), *coefficients)
        return [as_cotangent_of(found, src.aval), *[None] * len(coefficients)]
    return [None, _coefficient_cotangent(coefficients[0].aval, src, cotangent, _unreduced(layout))]


def _transpose_dot(
    cotangent: Any, left: Any, right: Any, *, layout: Layout, conjugate_left: bool, per_record: bool
) -> list[Array | None]:
    if is_zero(cotangent):
        return [None, None]
    weights = cotangent if per_record else cotangent[..., None]
    if ad.is_undefined_primal(right):
        found = _accumulate(left.conj() if conjugate_left else left, _writable(layout), weights)
        return [None, as_cotangent_of(found, right.aval)]
    found = _accumulate(right, _transposed(layout), weights)
    return [as_cotangent_of(found.conj() if conjugate_left else found, left.aval), None]


def _update_jvp(primals: Any, tangents: Any, *, layout: Layout, in_place: bool) -> tuple[Array, Array]:
    src, base, alpha, beta = primals
    d_src, d_base, d_alpha, d_beta = tangents
    terms = []
    if not is_zero(d_base):
        moved = (d_base, d_base, jnp.zeros_like(alpha)) if is_zero(d_src) else (d_src, d_base, alpha)
        records = _selection(layout) if is_zero(d_src) else layout
        terms.append(bind(update_p, *moved, beta, layout=records, in_place=in_place))
    elif not is_zero(d_src):
        terms.append(_accumulate(d_src, layout, alpha))
    if not is_zero(d_alpha):
        terms.append(_accumulate(src, layout, d_alpha))
    if not is_zero(d_beta):
        terms.append(_accumulate(base, _selection(layout), d_beta))
    return bind(update_p, *primals, layout=layout, in_place=in_place), total(terms)


def _transpose_update(cotangent: Any, *operands: Any, layout: Layout, in_place: bool) -> list[Array | None]:
    src, base, alpha, beta = operands
    found: list[Array | None] = [None] * 4
    if is_zero(cotangent):
        return found
    if ad.is_undefined_primal(src):
        found[0] = as_cotangent_of(_accumulate(cotangent, _transposed(layout), alpha), src.aval)
    if ad.is_undefined_primal(base):
        zero = jnp.zeros_like(beta)
        kept = bind(update_p, cotangent, cotangent, zero, beta, layout=_selection(layout), in_place=False)
        found[1] = as_cotangent_of(kept, base.aval)
    if ad.is_undefined_primal(alpha):
        found[2] = _coefficient_cotangent(alpha.aval, src, cotangent, layout)
    if ad.is_undefined_primal(beta):
        found[3] = _coefficient_cotangent(beta.aval, base, cotangent, _selection(layout))
    return found


mlir.register_lowering(copy_p, partial(_lower_one_storage, COPY))
ad.deflinear2(copy_p, _transpose_copy)
register_batching(copy_p, 1)

for _primitive, _operator in ((accumulate_p, ACCUMULATE), (reduce_p, REDUCE)):
    mlir.register_lowering(_primitive, partial(_lower_one_storage, _operator))
    ad.primitive_jvps[_primitive] = partial(multilinear_jvp, _primitive)
    ad.primitive_transposes[_primitive] = _transpose_sum
    register_batching(_primitive, 1)

mlir.register_lowering(dot_p, _lower_dot)
ad.primitive_jvps[dot_p] = partial(multilinear_jvp, dot_p)
ad.primitive_transposes[dot_p] = _transpose_dot
register_batching(dot_p, 2)

mlir.register_lowering(update_p, _lower_update)
ad.primitive_jvps[update_p] = _update_jvp
ad.primitive_transposes[update_p] = _transpose_update
register_batching(update_p, 2)
