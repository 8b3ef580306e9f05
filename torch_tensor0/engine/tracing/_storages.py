"""The storages of a record, as it is lowered. Each cell holds the number of an entry that was computed."""

import math

import numpy as np

from torch_tensor0.engine.tracing._record import Place, Untraceable

_UNWRITTEN = -1


class Storages:
    def __init__(self) -> None:
        self._storages: dict[int, np.ndarray] = {}

    def read(self, place: Place) -> list[np.ndarray]:
        """The numbers at the entries of ``place``, or at their real and at their imaginary parts."""
        parts = [view.copy() for view in self._views(place)]
        if any((cells == _UNWRITTEN).any() for cells in parts):
            raise Untraceable("It uses a second result of an operator, which no kernel has.")
        return parts

    def write(self, place: Place, *parts: np.ndarray) -> None:
        """Put ``parts`` where ``read`` finds them. Each has the entries in order, or broadcasts."""
        if place.is_conj or place.is_neg:
            raise Untraceable("It writes into a conjugate view.")
        for view, cells in zip(self._views(place), parts, strict=False):
            view[...] = cells.reshape(place.shape) if cells.size == view.size else cells

    def _views(self, place: Place) -> list[np.ndarray]:
        count = 2 if place.dtype.is_complex else 1
        if not math.prod(place.shape):
            return [np.zeros(place.shape, dtype=np.int64)] * count
        if place.storage not in self._storages:
            self._storages[place.storage] = np.full(place.length, _UNWRITTEN, dtype=np.int64)
        storage = self._storages[place.storage]
        strides = [stride * count * storage.itemsize for stride in place.strides]
        firsts = range(place.offset * count, (place.offset + 1) * count)
        return [np.lib.stride_tricks.as_strided(storage[first:], place.shape, strides) for first in firsts]
