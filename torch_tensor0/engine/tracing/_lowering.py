"""Turns the record of a function into expressions, whose number does not grow with the size of a tensor."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from torch_tensor0.engine.ir._arrays import constants, join, part
from torch_tensor0.engine.ir._expr import Expr, node
from torch_tensor0.engine.tracing._arrays import Array, entrywise
from torch_tensor0.engine.tracing._complex import ComplexArray, as_complex, complex_result
from torch_tensor0.engine.tracing._record import (
    ARGUMENT,
    CAPTURED,
    LITERAL,
    Call,
    Place,
    Record,
    leaves,
    mapped,
)
from torch_tensor0.engine.tracing._rules import real_result
from torch_tensor0.engine.tracing._storages import Storages
from torch_tensor0.ops._modes import outside_traces


class _Memory:
    """The storages of a record. All entries of all expressions are numbered, and a storage holds numbers."""

    def __init__(self) -> None:
        self._storages = Storages()
        self._sources: list[Expr] = []
        self._starts = [0]  # The number of the first entry of each source, and then the next free one.
        self._known: dict[Expr, int] = {}

    def read(self, place: Place) -> Array | ComplexArray:
        parts = [self._array(cells) for cells in self._storages.read(place)]
        signs = (place.is_neg, place.is_neg != place.is_conj)
        parts = [entrywise(operator.neg, x) if sign else x for x, sign in zip(parts, signs, strict=False)]
        return ComplexArray(*parts) if place.dtype.is_complex else parts[0]

    def write(self, place: Place, value: Array | ComplexArray) -> None:
        both = as_complex(value)
        parts = (both.real, both.imag) if place.dtype.is_complex else (both.real,)
        self._storages.write(place, *[self._start_of(array.source) + array.index for array in parts])

    def _start_of(self, source: Expr) -> int:
        if source not in self._known:
            self._known[source] = self._starts[-1]
            self._sources.append(source)
            self._starts.append(self._starts[-1] + source.size)
        return self._known[source]

    def _array(self, cells: np.ndarray) -> Array:
        if not cells.size:
            return Array.of(0.0, cells.shape)
        owners = np.searchsorted(self._starts, cells, side="right") - 1
        used, firsts = np.unique(owners, return_index=True)
        used = used[np.argsort(firsts)]
        shifts = np.zeros(len(self._starts), dtype=np.int64)
        shifts[used] = np.cumsum([0, *(self._sources[owner].size for owner in used[:-1])])
        index = cells - (np.array(self._starts) - shifts)[owners]
        return Array(_joined([self._sources[owner] for owner in used]), np.asarray(index))


def _joined(sources: Sequence[Expr]) -> Expr:
    """``sources`` one after another. Known numbers stay known, so that they can serve as an index."""
    if len(sources) > 1 and all(source.op in ("constant", "constants") for source in sources):
        return constants(
            [x for source in sources for x in np.broadcast_to(source.fields, source.size).tolist()]
        )
    return join(sources)


def lowered(record: Record) -> list[Array | ComplexArray]:
    """The parts of the value of a recorded function.

    An ``argument`` leaf has the place of its first entry as its field. A ``param`` leaf reads a captured
    tensor, from the input that has the number of its group. A complex leaf has its real parts first.
    """
    memory = _Memory()
    with outside_traces():
        for call in record.calls:
            memory.write(call.result, _result(call, mapped(Place, memory.read, call.args)))
    return [
        memory.read(result) if isinstance(result, Place) else _literal([result], ())
        for result in record.results
    ]


def _result(call: Call, args: tuple[Any, ...]) -> Array | ComplexArray:
    shape, is_complex = call.result.shape, call.result.dtype.is_complex
    if call.name == LITERAL:
        return _literal(args, shape)
    if call.name in (ARGUMENT, CAPTURED):
        size = math.prod(shape)
        leaf = node(
            "argument" if call.name == ARGUMENT else "param", fields=args, size=size * (1 + is_complex)
        )
        real = Array.of(part(leaf, 0, size), shape)
        return ComplexArray(real, Array.of(part(leaf, size, size), shape)) if is_complex else real
    if is_complex or any(isinstance(leaf, (ComplexArray, complex)) for leaf in leaves(args)):
        return complex_result(call, args)
    return real_result(call, args)


def _literal(numbers: Sequence[complex], shape: tuple[int, ...]) -> Array | ComplexArray:
    def array(values: list[float]) -> Array:
        found = constants([float(value) for value in values])
        return Array.of(part(found, 0) if found.op == "constant" else found, shape)

    real = array([number.real for number in numbers])
    return ComplexArray(real, array([z.imag for z in numbers])) if isinstance(numbers[0], complex) else real
