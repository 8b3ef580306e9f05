"""A strided view of a tensor: the primitives for a single record, with no layout to write."""

import json
import math
import operator
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_tensor0.ops._arguments import as_dtype, as_int
from torch_tensor0.ops._modes import is_real_tensor
from torch_tensor0.ops._pytrees import GetAttrKey, register_pytree_node
from torch_tensor0.stride import _primitives as primitives
from torch_tensor0.stride._coefficients import Coefficient
from torch_tensor0.stride._layout import Layout, Record

Shape = tuple[int, ...]


def _integers(name: str, values: Any) -> Shape:
    """The integers of a sequence, or of ``*args`` that hold one sequence or its entries."""
    listed = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(listed, (tuple, list, range)):
        listed = [listed]
    elif len(listed) == 1 and (isinstance(listed[0], (tuple, list, range)) or hasattr(listed[0], "tolist")):
        return _integers(name, listed[0])
    return tuple(operator.index(as_int(f"StridedView: each entry of {name}", value)) for value in listed)


def row_major(sizes: Sequence[int]) -> Shape:
    return tuple(math.prod([max(size, 1) for size in sizes[axis + 1 :]]) for axis in range(len(sizes)))


def trailing_sizes(dense: Shape, sizes: Sequence[int] | None) -> Shape:
    shape = _integers("sizes", dense if sizes is None else sizes)
    if len(shape) > len(dense) or dense[len(dense) - len(shape) :] != shape:
        raise ValueError(f"from_dense: the tensor has shape {dense}, which does not end with sizes {shape}.")
    return shape


class StridedView:
    """An array of shape ``sizes`` whose element ``i`` is ``data[..., offset + i . strides]``.

    ``permute``, indexing and ``reshape`` change only the view. The other methods compute. A view is a pytree
    whose one leaf is ``data``.

    Args:
        data: The storage, of shape ``(*batch, size)``. It is kept without a copy.
        sizes: The length of each axis.
        strides: The step of each axis, in elements. It may be zero or negative.
        offset: The place of the first element.

    Example:
        >>> import torch
        >>> from torch_tensor0.stride import StridedView
        >>> view = StridedView.from_dense(torch.arange(6).reshape(2, 3))
        >>> view.permute(1, 0)[::-1].materialize().tolist()
        [[2, 5], [1, 4], [0, 3]]
    """

    # A subclass for another array library replaces these.
    _array: ClassVar[Any] = Tensor
    _primitives: ClassVar[Any] = primitives

    def __init__(self, data: Tensor, sizes: Sequence[int], strides: Sequence[int], offset: int = 0) -> None:
        if not isinstance(data, self._array) or data.ndim == 0:
            raise TypeError(f"StridedView: data must be a tensor of shape (*batch, size), got {data!r}.")
        self._data, self._offset = data, operator.index(as_int("StridedView: offset", offset))
        self._sizes, self._strides = _integers("sizes", sizes), _integers("strides", strides)
        if len(self._sizes) != len(self._strides) or any(size < 0 for size in self._sizes):
            raise ValueError(
                f"StridedView: sizes {self._sizes} must not be negative, and need one each of the strides "
                f"{self._strides}."
            )
        reaches = [(size - 1) * stride for size, stride in zip(self._sizes, self._strides, strict=True)]
        lowest, highest = (self._offset + sum(pick(reach, 0) for reach in reaches) for pick in (min, max))
        if 0 not in self._sizes and (lowest < 0 or highest >= data.shape[-1]):
            raise ValueError(
                f"StridedView: it reaches from index {lowest} to {highest}, but data has {data.shape[-1]} "
                f"elements ({self._geometry()})."
            )

    @classmethod
    def from_dense(cls, tensor: Tensor, sizes: Sequence[int] | None = None) -> "StridedView":
        """A view of all of ``tensor`` or, with ``sizes``, of its last axes, which must have that shape.

        The axes before them are the batch. The view shares the tensor's memory, unless the tensor's elements
        overlap, or it has gaps while being traced.
        """
        if not isinstance(tensor, Tensor):
            raise TypeError(f"from_dense takes a tensor, got {type(tensor).__name__}. Use torch.as_tensor.")
        shape = trailing_sizes(tuple(tensor.shape), sizes)
        first = tensor.dim() - len(shape)
        steps = [operator.index(step) for step in tensor.stride()[first:]]
        order = sorted(range(len(shape)), key=lambda axis: -steps[axis])
        ordered = tensor.permute((*range(first), *(first + axis for axis in order)))
        if is_real_tensor(tensor) and not ordered.is_contiguous() and _is_free_of_overlap(tensor):
            span = 1 + sum((size - 1) * step for size, step in zip(shape, steps, strict=True))
            data = tensor.as_strided((*tensor.shape[:first], span), (*tensor.stride()[:first], 1))
            if _is_free_of_overlap(data):
                return cls(data, shape, steps)
        packed = row_major([shape[axis] for axis in order])
        data = ordered.reshape(*tensor.shape[:first], math.prod(shape))
        return cls(data, shape, [packed[order.index(axis)] for axis in range(len(shape))])

    @property
    def data(self) -> Tensor:
        """The storage, of shape ``(*batch, size)``."""
        return self._data

    @property
    def sizes(self) -> Shape:
        """The length of each axis of the view."""
        return self._sizes

    @property
    def strides(self) -> Shape:
        """The step of each axis along the last axis of ``data``, in elements."""
        return self._strides

    @property
    def offset(self) -> int:
        """The place in ``data`` of the view's first element."""
        return self._offset

    @property
    def batch_shape(self) -> torch.Size:
        """The shape of ``data`` without its last axis."""
        return self._data.shape[:-1]

    def permute(self, *axes: int | Sequence[int]) -> "StridedView":
        """A view of the same data whose axis ``k`` is this view's axis ``axes[k]``."""
        order = self._axes("permute", axes)
        if len(order) != len(self.sizes):
            raise ValueError(
                f"permute: {_integers('axes', axes)} is not an order of all {len(self.sizes)} axes."
            )
        sizes = [self.sizes[axis] for axis in order]
        strides = [self.strides[axis] for axis in order]
        return type(self)(self.data, sizes, strides, self.offset)

    def __getitem__(self, key: Any) -> "StridedView":
        """A view of the same data. ``key`` has integers, slices, ``None`` and ``...``, as in NumPy."""
        entries = key if isinstance(key, tuple) else (key,)
        spare = len(self.sizes) - sum(entry is not None and entry is not ... for entry in entries)
        ellipses = [position for position, entry in enumerate(entries) if entry is ...]
        if spare < 0 or len(ellipses) > 1:
            raise IndexError(f"{key!r} does not index a StridedView of sizes {self.sizes}.")
        cut = ellipses[0] if ellipses else len(entries)
        sizes, strides, offset, axis = [], [], self.offset, 0
        for entry in (*entries[:cut], *[slice(None)] * spare, *entries[cut + 1 :]):
            if entry is None:
                sizes.append(1)
                strides.append(0)
                continue
            size, stride = self.sizes[axis], self.strides[axis]
            if isinstance(entry, slice):
                picked = range(size)[entry]
                sizes.append(len(picked))
                strides.append(stride * picked.step if len(picked) > 1 else stride)
                offset += stride * picked.start if len(picked) else 0
            else:
                index = as_int("StridedView: an index that is not a slice", entry)
                if not -size <= index < size:
                    raise IndexError(
                        f"StridedView: index {index} is out of range for axis {axis}, of length {size}."
                    )
                offset += stride * (index % size)
            axis += 1
        return type(self)(self.data, sizes, strides, offset)

    def reshape(self, *sizes: int | Sequence[int]) -> "StridedView":
        """A view of this view's elements, in row-major order, with these ``sizes``. One of them may be -1.

        It raises ``ValueError`` if no strides can express that.
        """
        wanted, count = _integers("sizes", sizes), math.prod(self.sizes)
        known = math.prod([size for size in wanted if size != -1])
        shape = tuple(count // known if size == -1 and known else size for size in wanted)
        if wanted.count(-1) > 1 or math.prod(shape) != count or any(size < 0 for size in shape):
            raise ValueError(f"reshape: a view of sizes {self.sizes} cannot take sizes {wanted}.")
        if count == 0:
            return type(self)(self.data, shape, row_major(shape), self.offset)
        # From the innermost axis outwards, each new axis takes its length out of a run of merged old ones.
        old = [(size, stride) for size, stride in zip(self.sizes, self.strides, strict=True) if size != 1]
        strides, left, step = [], 1, 1
        for size in reversed(shape):
            while left % size:
                length, stride = old.pop()
                if left > 1 and stride != left * step:
                    raise ValueError(
                        f"reshape: no strides give sizes {shape} to this view ({self._geometry()}). "
                        "Materialize it first."
                    )
                left, step = left * length, step if left > 1 else stride
            strides.append(step)
            left, step = left // size, step * size
        return type(self)(self.data, shape, strides[::-1], self.offset)

    def materialize(self, *, dtype: Any = None) -> Tensor:
        """The elements as a new contiguous array of shape ``(*batch, *sizes)``, in ``dtype`` if given."""
        layout = self._onto(row_major(self.sizes), 0, math.prod(self.sizes))
        return self._primitives.copy(self.data, layout, dtype=dtype).reshape((*self.batch_shape, *self.sizes))

    def scale(self, alpha: Coefficient) -> "StridedView":
        """This view multiplied by ``alpha``.

        The result has the same sizes, strides and offset, over a copy of ``data`` in which only the viewed
        elements differ. A view that meets an element twice is refused.
        """
        return self._over(self._primitives.update(self.data, self.data, self._onto_view(self), alpha))

    def add(self, other: "StridedView", *, alpha: Coefficient = 1, beta: Coefficient = 1) -> "StridedView":
        """``alpha * self + beta * other``, for a view ``other`` of equal sizes.

        The result has the sizes, strides and offset of this view, over a copy of ``data`` in which only the
        viewed elements differ. This view must not meet an element twice, but ``other`` may.
        """
        layout = self._matching("add", other)._onto_view(self)
        return self._over(self._primitives.update(other.data, self.data, layout, beta, alpha))

    def dotu(self, other: "StridedView") -> Tensor:
        """The sum of ``self * other``, for a view of equal sizes. The result has the batch shape."""
        return self._dot(other, conjugate=False)

    def dotc(self, other: "StridedView") -> Tensor:
        """The sum of ``conj(self) * other``, for a view of equal sizes. The result has the batch shape."""
        return self._dot(other, conjugate=True)

    def reduce_sum(self, axes: int | Sequence[int] | None = None, *, dtype: Any = None) -> Tensor:
        """The sum over ``axes``, all by default, as a dense tensor. ``dtype`` converts before summing."""
        summed = tuple(range(len(self.sizes))) if axes is None else self._axes("reduce_sum", axes)
        kept = [size for axis, size in enumerate(self.sizes) if axis not in summed]
        strides = row_major([1 if axis in summed else size for axis, size in enumerate(self.sizes)])
        data = self.data if dtype is None else self._converted(dtype)
        layout = self._onto(strides, 0, math.prod(kept), summed)
        return self._primitives.reduce(data, layout).reshape((*self.batch_shape, *kept))

    def __repr__(self) -> str:
        return f"StridedView({self.data.dtype} data of shape {tuple(self.data.shape)}, {self._geometry()})"

    def _converted(self, dtype: Any) -> Tensor:
        return self.data.to(as_dtype(dtype))

    def _geometry(self) -> str:
        return f"sizes={self.sizes}, strides={self.strides}, offset={self.offset}"

    def _axes(self, operation: str, axes: Any) -> Shape:
        given, rank = _integers("axes", axes), len(self.sizes)
        if any(not -rank <= axis < rank for axis in given) or len({axis % rank for axis in given}) != len(
            given
        ):
            raise ValueError(
                f"{operation}: {given} must name axes of a view of rank {rank}, each at most once."
            )
        return tuple(axis % rank for axis in given)

    def _matching(self, operation: str, other: "StridedView") -> "StridedView":
        if not isinstance(other, StridedView):
            raise TypeError(
                f"{operation}: other must be a StridedView, got {type(other).__name__}. Use from_dense."
            )
        if other.sizes != self.sizes:
            raise ValueError(
                f"{operation}: the views have sizes {self.sizes} and {other.sizes}, which must be equal."
            )
        return other

    def _onto(self, strides: Shape, offset: int, size: int, summed: Shape = ()) -> Layout:
        record = Record(self.sizes, self.strides, self.offset, strides, offset, summed)
        return Layout([record], self.data.shape[-1], size)

    def _onto_view(self, other: "StridedView") -> Layout:
        return self._onto(other.strides, other.offset, other.data.shape[-1])

    def _over(self, data: Tensor) -> "StridedView":
        return type(self)(data, self.sizes, self.strides, self.offset)

    def _dot(self, other: "StridedView", conjugate: bool) -> Tensor:
        other = self._matching("dotc" if conjugate else "dotu", other)
        return self._primitives.dot(self.data, other.data, self._onto_view(other), conjugate)


def _is_free_of_overlap(tensor: Tensor) -> bool:
    """Whether each stride passes all that the smaller ones reach, so that no two elements share memory."""
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1:
            if stride <= reach:
                return False
            reach += (size - 1) * stride
    return True


def unflatten(children: Any, geometry: tuple[Shape, Shape, int], kind: Any = StridedView) -> Any:
    # Transforms rebuild a tree around things other than its data, such as axis numbers, so check nothing.
    view = object.__new__(kind)
    (view._data,), (view._sizes, view._strides, view._offset) = children, geometry
    return view


def _parsed_geometry(text: str) -> tuple[Shape, Shape, int]:
    """JSON gives lists, and a loaded program would find those unequal to the tuples of a view."""
    sizes, strides, offset = json.loads(text)
    return tuple(sizes), tuple(strides), offset


register_pytree_node(
    StridedView,
    lambda view: ([view.data], (view.sizes, view.strides, view.offset)),
    unflatten,
    serialized_type_name="torch_tensor0.stride.StridedView",
    to_dumpable_context=json.dumps,
    from_dumpable_context=_parsed_geometry,
    flatten_with_keys_fn=lambda view: (
        [(GetAttrKey("data"), view.data)],
        (view.sizes, view.strides, view.offset),
    ),
)
