"""The five primitives. Storage is ``(*batch, size)``, and records address the last axis."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.ops._arguments import as_dtype
from torch_tensor0.ops._rules import call, call_in_place
from torch_tensor0.stride._coefficients import Coefficient, Coefficients, per_record, tensor_or_number
from torch_tensor0.stride._layout import Layout
from torch_tensor0.stride._operators import ACCUMULATE, COPY, DOT, REDUCE, UPDATE, UPDATE_IN_PLACE


def copy(src: Tensor, layout: Layout, *, dtype: Any = None) -> Tensor:
    """A fresh output that holds each record's elements, and zero elsewhere. No destination may repeat.

    It takes every dtype, and keeps the bits of each value unless ``dtype`` converts them.
    """
    if not (isinstance(src, Tensor) and isinstance(layout, Layout)):
        _refuse("copy", layout, src=src)
    text = layout._text_for(tensors := (src,))
    return (
        call(COPY, tensors, src, text) if dtype is None else call(COPY, tensors, src, text, as_dtype(dtype))
    )


def update(
    src: Tensor, base: Tensor, layout: Layout, alpha: Coefficient = 1, beta: Coefficient = 0
) -> Tensor:
    """``alpha * src + beta * base`` where the records write, and exactly ``base`` elsewhere.

    No destination may repeat. A coefficient is a number, or a tensor that is 0-d, of length 1 or of the batch
    shape. One that is zero skips its term. Dtypes promote and batches broadcast.
    """
    if not (isinstance(src, Tensor) and isinstance(base, Tensor) and isinstance(layout, Layout)):
        _refuse("update", layout, src=src, base=base)
    src, base = matched("update", src, base)
    (a, a_value), (b, b_value) = tensor_or_number("alpha", alpha, src), tensor_or_number("beta", beta, src)
    tensors = src, base, a, b
    return call(UPDATE, tensors, src, base, layout._text_for(tensors), a, b, a_value, b_value)


def update_(
    src: Tensor, base: Tensor, layout: Layout, alpha: Coefficient = 1, beta: Coefficient = 0
) -> Tensor:
    """:func:`update` that writes into ``base``, and returns it.

    ``src`` may be ``base`` only if each element maps to itself. Other overlap is refused.
    """
    if not (isinstance(src, Tensor) and isinstance(base, Tensor) and isinstance(layout, Layout)):
        _refuse("update_", layout, src=src, base=base)
    src, target = matched("update_", src, base)
    if target is not base and (target.dtype != base.dtype or target.shape != base.shape):
        raise ValueError(
            f"update_: the result is {target.dtype} of shape {tuple(target.shape)}, which does not fit in "
            "base, "
            f"{base.dtype} of shape {tuple(base.shape)}. Use update instead."
        )
    (a, a_value), (b, b_value) = tensor_or_number("alpha", alpha, src), tensor_or_number("beta", beta, src)
    tensors = src, base, a, b
    call_in_place(
        UPDATE_IN_PLACE, base, tensors, src, base, layout._text_for(tensors), a, b, a_value, b_value
    )
    return base


def accumulate(src: Tensor, layout: Layout, coefficients: Coefficients = None) -> Tensor:
    """Starting from +0, add ``coefficients[r] * src`` for each record ``r`` in order.

    Records may overlap, and an axis with a destination stride of 0 is summed. ``coefficients`` is a sequence
    with one for each record (``None`` means 1), a tensor whose last axis runs over the records, or one
    coefficient for all.
    """
    return _sum("accumulate", ACCUMULATE, src, layout, coefficients)


def reduce(src: Tensor, layout: Layout, coefficients: Coefficients = None) -> Tensor:
    """Like :func:`accumulate`, but each record's ``reduce_axes`` name the axes that are summed."""
    return _sum("reduce", REDUCE, src, layout, coefficients)


def dot(left: Tensor, right: Tensor, layout: Layout, conjugate_left: bool = False) -> Tensor:
    """The sum of ``left * right`` over all records, of shape ``batch``. ``dst`` fields address ``right``."""
    if not (isinstance(left, Tensor) and isinstance(right, Tensor) and isinstance(layout, Layout)):
        _refuse("dot", layout, left=left, right=right)
    left, right = pair = matched("dot", left, right)
    return call(DOT, pair, left, right, layout._text_for(pair), bool(conjugate_left))


def dotu(left: Tensor, right: Tensor, layout: Layout) -> Tensor:
    """:func:`dot` without conjugation."""
    return dot(left, right, layout)


def dotc(left: Tensor, right: Tensor, layout: Layout) -> Tensor:
    """:func:`dot` that conjugates ``left``."""
    return dot(left, right, layout, conjugate_left=True)


def require_layout(operation: str, layout: Any) -> None:
    if not isinstance(layout, Layout):
        raise TypeError(
            f"{operation}: layout must be a Layout, got {type(layout).__name__}. "
            "Use Layout(records, src_size, dst_size)."
        )


def _refuse(operation: str, layout: Any, **storages: Any) -> None:
    for name, value in storages.items():
        if not isinstance(value, Tensor):
            raise TypeError(
                f"{operation}: {name} must be a tensor, got {type(value).__name__}. Use torch.as_tensor."
            )
    require_layout(operation, layout)


def common_batch(operation: str, *shapes: Sequence[int]) -> tuple[int, ...]:
    try:
        return tuple(torch.broadcast_shapes(*shapes))
    except RuntimeError:
        listed = " and ".join(str(tuple(shape)) for shape in shapes)
        raise ValueError(f"{operation}: the batch shapes {listed} do not broadcast.") from None


def matched(operation: str, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """The two storages with one dtype and one batch shape."""
    if first.dtype is not second.dtype:
        dtype = torch.promote_types(first.dtype, second.dtype)
        first, second = first.to(dtype), second.to(dtype)
    if (
        (first.ndim == 1 == second.ndim)
        or 0 in (first.ndim, second.ndim)
        or first.shape[:-1] == second.shape[:-1]
    ):
        return first, second
    batch = common_batch(operation, first.shape[:-1], second.shape[:-1])
    return first.expand(*batch, -1), second.expand(*batch, -1)


def _sum(operation: str, operator: Any, src: Tensor, layout: Layout, coefficients: Any) -> Tensor:
    if not (isinstance(src, Tensor) and isinstance(layout, Layout)):
        _refuse(operation, layout, src=src)
    if coefficients is None:
        return call(operator, (src,), src, layout._text_for((src,)))
    factors = per_record(operation, coefficients, src, len(layout))
    return call(operator, (src, factors), src, layout._text_for((src, factors)), factors)
