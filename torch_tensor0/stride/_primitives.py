"""The five primitives. Storage is ``(*batch, size)``, and records address the last axis."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.ops._arguments import as_dtype
from torch_tensor0.ops._rules import call, call_in_place
from torch_tensor0.stride._coefficients import Coefficient, Coefficients, per_record, tensor_or_number
from torch_tensor0.stride._layout import Layout, operator_text
from torch_tensor0.stride._operators import ACCUMULATE, COPY, DOT, REDUCE, UPDATE, UPDATE_IN_PLACE


def copy(src: Tensor, layout: Layout, *, dtype: Any = None) -> Tensor:
    """Copies each record's elements from ``src`` into a new tensor, which is zero elsewhere.

    Args:
        src: A tensor of any dtype, of shape ``(*batch, layout.src_size)``.
        layout: The records. No two elements may have one destination.
        dtype: The dtype of the result. By default it is that of ``src``, and each value keeps its bits.

    Returns:
        A tensor of shape ``(*batch, layout.dst_size)``.
    """
    if not (isinstance(src, Tensor) and isinstance(layout, Layout)):
        _refuse("copy", layout, src=src)
    tensors = (src,)
    text = operator_text(layout, tensors)
    if dtype is None:
        return call(COPY, tensors, src, text)
    return call(COPY, tensors, src, text, as_dtype(dtype))


def update(
    src: Tensor, base: Tensor, layout: Layout, alpha: Coefficient = 1, beta: Coefficient = 0
) -> Tensor:
    """A new tensor: ``alpha * src + beta * base`` where the records write, and exactly ``base`` elsewhere.

    Args:
        src: A tensor of shape ``(*batch, layout.src_size)``.
        base: A tensor of shape ``(*batch, layout.dst_size)``. Dtypes promote and batches broadcast.
        layout: The records. No two elements may have one destination.
        alpha: The factor of ``src``: a number, or a tensor that is 0-d, of length 1 or of the batch shape. A
            factor of zero skips its term.
        beta: The factor of ``base``, in any of the same forms.

    Returns:
        A tensor of shape ``(*batch, layout.dst_size)``.

    Example:
        >>> import torch
        >>> from torch_tensor0 import stride
        >>> every_other = stride.Layout([stride.Record((2,), (1,), 0, (2,), 0)], src_size=2, dst_size=4)
        >>> stride.update(torch.tensor([1.0, 2.0]), torch.ones(4), every_other, alpha=10, beta=1)
        tensor([11.,  1., 21.,  1.])
    """
    if not (isinstance(src, Tensor) and isinstance(base, Tensor) and isinstance(layout, Layout)):
        _refuse("update", layout, src=src, base=base)
    src, base = matched("update", src, base)
    a, a_value = tensor_or_number("update: alpha", alpha, src)
    b, b_value = tensor_or_number("update: beta", beta, src)
    tensors = src, base, a, b
    return call(UPDATE, tensors, src, base, operator_text(layout, tensors), a, b, a_value, b_value)


def update_(
    src: Tensor, base: Tensor, layout: Layout, alpha: Coefficient = 1, beta: Coefficient = 0
) -> Tensor:
    """Writes ``alpha * src + beta * base`` into ``base`` where the records write, and returns ``base``.

    Args:
        src: A tensor of shape ``(*batch, layout.src_size)``. It may be ``base`` itself if each element maps
            to itself. Any other overlap with ``base`` is refused.
        base: The tensor to change, of shape ``(*batch, layout.dst_size)``. The result must have its dtype and
            its shape.
        layout: The records. No two elements may have one destination.
        alpha: The factor of ``src``: a number, or a tensor that is 0-d, of length 1 or of the batch shape. A
            factor of zero skips its term.
        beta: The factor of ``base``, in any of the same forms.
    """
    if not (isinstance(src, Tensor) and isinstance(base, Tensor) and isinstance(layout, Layout)):
        _refuse("update_", layout, src=src, base=base)
    src, target = matched("update_", src, base)
    if target is not base and (target.dtype != base.dtype or target.shape != base.shape):
        raise ValueError(
            f"update_: the result is {target.dtype} of shape {tuple(target.shape)}, which does not fit in "
            f"base, {base.dtype} of shape {tuple(base.shape)}. Use update instead."
        )
    a, a_value = tensor_or_number("update_: alpha", alpha, src)
    b, b_value = tensor_or_number("update_: beta", beta, src)
    tensors = src, base, a, b
    call_in_place(
        UPDATE_IN_PLACE, base, tensors, src, base, operator_text(layout, tensors), a, b, a_value, b_value
    )
    return base


def accumulate(src: Tensor, layout: Layout, coefficients: Coefficients = None) -> Tensor:
    """Starting from +0, adds ``coefficients[r] * src`` over each record ``r`` in order.

    Args:
        src: A tensor of shape ``(*batch, layout.src_size)``.
        layout: The records. They may overlap, and an axis with a destination stride of 0 is summed.
        coefficients: A sequence with one for each record, a tensor whose last axis runs over the records, or
            one coefficient for all. ``None`` means 1.

    Returns:
        A tensor of shape ``(*batch, layout.dst_size)``.

    Example:
        >>> import torch
        >>> from torch_tensor0 import stride
        >>> halves = [stride.Record((2,), (1,), start, (1,), 0) for start in (0, 2)]
        >>> stride.accumulate(torch.arange(4.0), stride.Layout(halves, 4, 2), coefficients=[1, 10])
        tensor([20., 31.])
    """
    return _sum("accumulate", ACCUMULATE, src, layout, coefficients)


def reduce(src: Tensor, layout: Layout, coefficients: Coefficients = None) -> Tensor:
    """Sums each record of ``src`` over its ``reduce_axes``, and adds the sums into a new tensor of zeros.

    Args:
        src: A tensor of shape ``(*batch, layout.src_size)``.
        layout: The records, which may overlap. The destination strides of the summed axes are ignored.
        coefficients: The factor of each record's sum: a sequence with one for each record, a tensor whose
            last axis runs over the records, or one coefficient for all. ``None`` means 1.

    Returns:
        A tensor of shape ``(*batch, layout.dst_size)``.

    Example:
        >>> import torch
        >>> from torch_tensor0 import stride
        >>> rows = stride.Record((2, 3), (3, 1), 0, (1, 0), 0, reduce_axes=(1,))
        >>> stride.reduce(torch.arange(6.0), stride.Layout([rows], src_size=6, dst_size=2))
        tensor([ 3., 12.])
    """
    return _sum("reduce", REDUCE, src, layout, coefficients)


def dot(left: Tensor, right: Tensor, layout: Layout, conjugate_left: bool = False) -> Tensor:
    """The sum of ``left * right`` over all records, for each member of the batch.

    Args:
        left: A tensor of shape ``(*batch, layout.src_size)``, which the ``src`` fields of a record address.
        right: A tensor of shape ``(*batch, layout.dst_size)``, which the ``dst`` fields address. Dtypes
            promote and batches broadcast.
        layout: The records. Either side may have any strides, and may read an element many times.
        conjugate_left: Whether to conjugate the entries of ``left``.

    Returns:
        A tensor of the batch shape.

    Example:
        >>> import torch
        >>> from torch_tensor0 import stride
        >>> windows = stride.Layout([stride.Record((2, 2), (2, 1), 0, (1, 1), 0)], src_size=4, dst_size=3)
        >>> stride.dot(torch.ones(4), torch.tensor([1.0, 10.0, 100.0]), windows)
        tensor(121.)
    """
    if not (isinstance(left, Tensor) and isinstance(right, Tensor) and isinstance(layout, Layout)):
        _refuse("dot", layout, left=left, right=right)
    left, right = pair = matched("dot", left, right)
    return call(DOT, pair, left, right, operator_text(layout, pair), bool(conjugate_left))


def dotu(left: Tensor, right: Tensor, layout: Layout) -> Tensor:
    """The sum of ``left * right`` over the records of ``layout``: :func:`dot` with no conjugation."""
    return dot(left, right, layout)


def dotc(left: Tensor, right: Tensor, layout: Layout) -> Tensor:
    """The sum of ``conj(left) * right`` over the records of ``layout``: :func:`dot` with conjugation."""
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
        return call(operator, (src,), src, operator_text(layout, (src,)))
    factors = per_record(operation, coefficients, src, len(layout))
    return call(operator, (src, factors), src, operator_text(layout, (src, factors)), factors)
