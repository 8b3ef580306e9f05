"""The five stride primitives and ``StridedView`` on ``jax.Array``."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from torch_tensor0.jax import _stride_rules as _rules
from torch_tensor0.jax._arguments import as_jax_array, as_jax_dtype
from torch_tensor0.jax._primitives import bind, matched
from torch_tensor0.stride import Layout, Record, _view
from torch_tensor0.stride._coefficients import check_count, has_record_axis
from torch_tensor0.stride._primitives import require_layout

__all__ = [
    "Layout",
    "Record",
    "StridedView",
    "accumulate",
    "copy",
    "dot",
    "dotc",
    "dotu",
    "reduce",
    "update",
    "update_",
]

_ARITHMETIC = (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64, jnp.complex64, jnp.complex128)


def copy(src: Any, layout: Layout, *, dtype: Any = None) -> jax.Array:
    """Copies each record's elements from ``src`` into a new array, which is zero elsewhere.

    ``src`` has shape ``(*batch, layout.src_size)``, and the result ``(*batch, layout.dst_size)``, in
    ``dtype`` if that is given. No two elements may have one destination.
    """
    require_layout("copy", layout)
    src = as_jax_array("copy: src", src)
    wanted = src.dtype if dtype is None else as_jax_dtype(dtype)
    if wanted.itemsize > src.dtype.itemsize:
        # Repeated reads then have their cotangents summed in the wider type.
        src = src.astype(wanted)
    if not isinstance(src.dtype, np.dtype) or jax.dtypes.itemsize_bits(src.dtype) < 8:
        raise TypeError(f"copy: src is {src.dtype}, whose elements have no address. Convert it.")
    copied = bind(_rules.copy_p, src, layout=layout)
    return copied if dtype is None else copied.astype(wanted)


def update(src: Any, base: Any, layout: Layout, alpha: Any = 1, beta: Any = 0) -> jax.Array:
    """A new array: ``alpha * src + beta * base`` where the records write, and exactly ``base`` elsewhere.

    ``src`` and ``base`` have shape ``(*batch, size)``, with the sizes of ``layout``. ``alpha`` and ``beta``
    are numbers, or arrays that are 0-d, of length 1 or of the batch shape.
    """
    return _update("update", src, base, layout, alpha, beta)


def update_(src: Any, base: Any, layout: Layout, alpha: Any = 1, beta: Any = 0) -> jax.Array:
    """``alpha * src + beta * base`` where the records write, and exactly ``base`` elsewhere.

    This is :func:`update`, but XLA computes it in the buffer of ``base`` if that is donated or dead.
    """
    return _update("update_", src, base, layout, alpha, beta)


def accumulate(src: Any, layout: Layout, coefficients: Any = None) -> jax.Array:
    """Starting from +0, adds ``coefficients[r] * src`` over each record ``r`` of ``layout`` in order.

    ``coefficients`` is a sequence with one for each record, an array whose last axis runs over the records,
    or one coefficient for all. ``None`` means 1. The result has shape ``(*batch, layout.dst_size)``.
    """
    return _sum("accumulate", _rules.accumulate_p, src, layout, coefficients)


def reduce(src: Any, layout: Layout, coefficients: Any = None) -> jax.Array:
    """Sums each record of ``src`` over its ``reduce_axes``, and adds the sums into a new array of zeros.

    ``coefficients`` multiplies each record's sum, as in :func:`accumulate`.
    """
    return _sum("reduce", _rules.reduce_p, src, layout, coefficients)


def dot(left: Any, right: Any, layout: Layout, conjugate_left: bool = False) -> jax.Array:
    """The sum of ``left * right`` over all records, for each member of the batch.

    A record's ``src`` fields address ``left``, and its ``dst`` fields ``right``. With ``conjugate_left``, the
    entries of ``left`` are conjugated. Either side may have any strides, and may read an element many times.
    """
    pair = _storages("dot", layout, left=left, right=right)
    return bind(_rules.dot_p, *pair, layout=layout, conjugate_left=bool(conjugate_left), per_record=False)


def dotu(left: Any, right: Any, layout: Layout) -> jax.Array:
    """The sum of ``left * right`` over the records of ``layout``. See :func:`dot`."""
    return dot(left, right, layout)


def dotc(left: Any, right: Any, layout: Layout) -> jax.Array:
    """The sum of ``conj(left) * right`` over the records of ``layout``. See :func:`dot`."""
    return dot(left, right, layout, conjugate_left=True)


def _storages(operation: str, layout: Layout, **given: Any) -> Sequence[jax.Array]:
    require_layout(operation, layout)
    arrays = matched(
        operation, *(as_jax_array(f"{operation}: {name}", value) for name, value in given.items())
    )
    if arrays[0].dtype not in _ARITHMETIC:
        raise ValueError(
            f"{operation}: {' and '.join(given)} cannot be {arrays[0].dtype}. Convert to a floating dtype."
        )
    return arrays


def _factor(name: str, value: Any, storage: jax.Array) -> jax.Array:
    """A coefficient as an array. A weak or integer one takes the precision in which ``storage`` computes."""
    array = as_jax_array(name, value)
    if jnp.iscomplexobj(array) and not jnp.iscomplexobj(storage):
        raise ValueError(
            f"{name} is complex, but the storage is {storage.dtype}. Convert the storage to a complex dtype."
        )
    if jnp.issubdtype(array.dtype, jnp.inexact) and not jax.typeof(array).weak_type:
        return array
    real = jnp.promote_types(jnp.finfo(storage.dtype).dtype, jnp.float32)
    return array.astype(jnp.promote_types(real, jnp.complex64) if jnp.iscomplexobj(array) else real)


def _per_member(name: str, value: Any, storage: jax.Array) -> jax.Array:
    array, batch = _factor(name, value, storage), storage.shape[:-1]
    if array.shape not in ((), (1,), batch):
        raise ValueError(
            f"{name} has shape {array.shape}. Give it shape (), (1,) or the batch shape {batch}."
        )
    return array.reshape(1) if array.shape in ((), (1,)) else array[..., None]


def _per_record(operation: str, value: Any, storage: jax.Array, records: int) -> jax.Array:
    name, batch = f"{operation}: coefficients", storage.shape[:-1]
    if isinstance(value, (list, tuple)):
        check_count(operation, len(value), records)
        filled = [1 if entry is None else entry for entry in value]
        if all(type(entry) in (int, float, complex) for entry in filled):
            numbers = np.array(filled, complex if complex in map(type, filled) else float)
            return jnp.asarray(numbers, _factor(name, numbers.sum().item(), storage).dtype)
        columns = [
            _per_member(f"{operation}: coefficient {i}", entry, storage) for i, entry in enumerate(filled)
        ]
        return jnp.concatenate(jnp.broadcast_arrays(*columns), -1)
    array = _factor(name, value, storage)
    if not has_record_axis(array.shape, batch, records):
        array = array[..., None]
    if array.shape[-1] not in (1, records) or array.shape[:-1] not in ((), (1,), batch):
        raise ValueError(
            f"{name} has shape {jnp.shape(value)}. Give it a last axis of {records} for the records, after "
            f"no other axes or after the batch shape {batch}."
        )
    return array if array.shape[:-1] == batch else array.reshape(array.shape[-1])


def _update(operation: str, src: Any, base: Any, layout: Layout, alpha: Any, beta: Any) -> jax.Array:
    src, base = _storages(operation, layout, src=src, base=base)
    factors = _per_member(f"{operation}: alpha", alpha, src), _per_member(f"{operation}: beta", beta, src)
    return bind(_rules.update_p, src, base, *factors, layout=layout, in_place=operation == "update_")


def _sum(operation: str, primitive: Any, src: Any, layout: Layout, coefficients: Any) -> jax.Array:
    (src,) = _storages(operation, layout, src=src)
    factors = () if coefficients is None else (_per_record(operation, coefficients, src, len(layout)),)
    return bind(primitive, src, *factors, layout=layout)


class StridedView(_view.StridedView):
    """An array of shape ``sizes`` whose element ``i`` is ``data[..., offset + i . strides]``.

    ``data`` is a ``jax.Array`` of shape ``(*batch, size)``, and the one leaf of this pytree. Strides and the
    offset count elements, and a stride may be zero or negative.
    """

    _array, _primitives = jax.Array, sys.modules[__name__]

    def __init__(self, data: Any, sizes: Sequence[int], strides: Sequence[int], offset: int = 0) -> None:
        super().__init__(as_jax_array("StridedView: data", data), sizes, strides, offset)  # type: ignore[arg-type]

    @classmethod
    def from_dense(cls, tensor: Any, sizes: Sequence[int] | None = None) -> "StridedView":
        """A view of all of ``tensor`` or, with ``sizes``, of its last axes, which must have that shape.

        The axes before them are the batch.
        """
        array = as_jax_array("from_dense: tensor", tensor)
        shape = _view.trailing_sizes(array.shape, sizes)
        data = array.reshape(*array.shape[: array.ndim - len(shape)], math.prod(shape))
        return cls(data, shape, _view.row_major(shape))

    def _converted(self, dtype: Any) -> Any:
        return jnp.astype(self.data, as_jax_dtype(dtype))  # type: ignore[arg-type]


jax.tree_util.register_pytree_node(
    StridedView,
    lambda view: ([view.data], (view.sizes, view.strides, view.offset)),
    lambda geometry, children: _view.unflatten(children, geometry, StridedView),
)
