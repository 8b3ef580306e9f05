"""Records and layouts."""

import operator
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple, NoReturn

import torch

from torch_tensor0.ops._arguments import as_int_within, frozen
from torch_tensor0.ops._dynamo import constant_under_compile
from torch_tensor0.ops._library import native
from torch_tensor0.ops._modes import is_unrecorded

_LONG_DESCRIPTOR = 4096


class Record(NamedTuple):
    """One strided block: which elements of a source go to which places of a destination.

    Index ``i`` of ``shape`` reads ``src_offset + i . src_strides`` and writes
    ``dst_offset + i . dst_strides``. Strides and offsets count elements, and a stride may be zero or
    negative. :func:`dot` writes nothing: it reads ``left`` as the source, and ``right`` as the destination.

    Attributes:
        shape: The length of each axis of the block.
        src_strides: The step in the source along each axis.
        src_offset: The place in the source of the element whose indices are all 0.
        dst_strides: The step in the destination along each axis.
        dst_offset: The place in the destination of the element whose indices are all 0.
        reduce_axes: The axes that :func:`reduce` sums. The other primitives refuse a record that has any.
    """

    shape: Sequence[int]
    src_strides: Sequence[int]
    src_offset: int
    dst_strides: Sequence[int]
    dst_offset: int
    reduce_axes: Sequence[int] = ()


def _integer(name: str, value: Any) -> int:
    return operator.index(as_int_within(f"Layout: {name}", value, -(2**63), 2**63 - 1))


def _integers(name: str, values: Any) -> tuple[int, ...]:
    if not isinstance(values, Iterable):
        raise TypeError(f"Layout: {name} must be a sequence of integers, got {values!r}.")
    return tuple(_integer(f"each entry of {name}", value) for value in values)


def _checked_fields(index: int, record: Any) -> tuple[Any, ...]:
    if not isinstance(record, Record):
        raise TypeError(f"Layout takes a sequence of Records, but entry {index} is {record!r}.")
    return tuple(
        (_integer if name.endswith("offset") else _integers)(f"{name} of record {index}", value)
        for name, value in zip(Record._fields, record, strict=True)
    )


@constant_under_compile
def _prepare(records: tuple[Any, ...], src_size: int, dst_size: int) -> str:
    return native.prepare_layout(records, src_size, dst_size)


class Layout:
    """Any number of :class:`Record` blocks, which a stride primitive moves in one call.

    A layout is validated and prepared when it is made, so make it once and keep it. It is immutable and
    hashable, and ``len(layout)`` counts its records.

    Args:
        records: The blocks, in the order in which sums add them.
        src_size: The length of the source's last axis.
        dst_size: The length of the destination's last axis.

    Attributes:
        descriptor: The versioned text that the operators of ``torch.ops.tensor0`` take.

    Raises:
        ValueError: If a record reaches outside the source or the destination.

    Example:
        >>> import torch
        >>> from torch_tensor0 import stride
        >>> transpose = stride.Record((2, 3), (3, 1), 0, dst_strides=(1, 2), dst_offset=0)
        >>> stride.copy(torch.arange(6), stride.Layout([transpose], src_size=6, dst_size=6))
        tensor([0, 3, 1, 4, 2, 5])
    """

    descriptor: str
    src_size: int
    dst_size: int
    _count: int

    def __init__(self, records: Iterable[Record], src_size: int, dst_size: int) -> None:
        given = (records,) if isinstance(records, Record) else tuple(islice(records, native.MAX_RECORDS + 1))
        if len(given) > native.MAX_RECORDS:
            raise ValueError(f"Layout got more than {native.MAX_RECORDS} records. Split them among several.")
        src_size, dst_size = _integer("src_size", src_size), _integer("dst_size", dst_size)
        descriptor = None
        if not torch.compiler.is_compiling():
            try:  # noqa: SIM105  (native code converts most records; the slow way below explains the rest)
                descriptor = _prepare(given, src_size, dst_size)
            except TypeError:
                pass
        if descriptor is None:
            descriptor = _prepare(
                tuple(_checked_fields(index, record) for index, record in enumerate(given)),
                src_size,
                dst_size,
            )
        self._fill(descriptor, src_size, dst_size, len(given))

    def _fill(self, descriptor: str, src_size: int, dst_size: int, count: int) -> None:
        object.__setattr__(self, "descriptor", descriptor)
        object.__setattr__(self, "src_size", src_size)
        object.__setattr__(self, "dst_size", dst_size)
        object.__setattr__(self, "_count", count)

    @property
    def records(self) -> tuple[Record, ...]:
        """The records as prepared: in their order, with axes sorted and merged, and none of length 1."""
        return tuple(Record._make(frozen(fields)) for fields in native.layout_records(self.descriptor))

    def __len__(self) -> int:
        return self._count

    def __sizeof__(self) -> int:
        """The bytes of the descriptor and, for a long one, of the native layout that an alias keeps alive."""
        length = len(self.descriptor)
        return 300 + length + (0 if length < _LONG_DESCRIPTOR else 300 * self._count)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self.descriptor == other.descriptor

    def __hash__(self) -> int:
        return hash(self.descriptor)

    def __repr__(self) -> str:
        shown = list(self.records) if len(self) <= 3 else f"<{len(self)} records>"
        return f"Layout({shown}, src_size={self.src_size}, dst_size={self.dst_size})"

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError(f"A Layout is immutable, so {name} cannot be set. Make a new one.")

    def __getstate__(self) -> str:
        return self.descriptor

    def __setstate__(self, descriptor: str) -> None:
        self._fill(descriptor, *native.layout_sizes(descriptor))


torch.serialization.add_safe_globals([Layout])


def prepared_layout(descriptor: str, src_size: int, dst_size: int, count: int) -> Layout:
    """The layout of ``count`` records whose descriptor native code has just made. Nothing is checked."""
    layout = Layout.__new__(Layout)
    layout._fill(descriptor, src_size, dst_size, count)
    return layout


def layout_from_table(table: Any, src_size: int, dst_size: int) -> Layout:
    """The layout of an array with a row for each record: its two offsets, its shape, and its two strides."""
    return prepared_layout(native.prepare_table(table, src_size, dst_size), src_size, dst_size, len(table))


def layout_from_descriptor(descriptor: str) -> Layout:
    layout = Layout.__new__(Layout)
    layout.__setstate__(descriptor)
    return layout


def operator_text(layout: Layout, tensors: Iterable[torch.Tensor | None]) -> str:
    """The text that stands for ``layout`` in a call of an operator on ``tensors``.

    An alias is quicker than a long descriptor, but dies with its layout, so no recorded call gets one.
    """
    if len(layout.descriptor) < _LONG_DESCRIPTOR or not is_unrecorded(tensors):
        return layout.descriptor
    known = vars(layout)
    return (known.get("_alias") or known.setdefault("_alias", native.LayoutAlias(layout.descriptor))).text
