"""Cuts the record of a call on a batch down to one path.

Sizes cannot tell where the paths are: a batch of 64 may meet a layer of 64 units. So they are followed from
the state and the results, through the labels of each operator's axes. A storage that holds paths has a
*pitch*: its entry at ``a`` belongs to path ``a // pitch % paths``. A captured tensor with one is a context.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from torch_tensor0.engine.tracing._axis_labels import labels_of, places_of
from torch_tensor0.engine.tracing._record import (
    ARGUMENT,
    LITERAL,
    Call,
    CombinesPaths,
    Place,
    Record,
    Untraceable,
    mapped,
)
from torch_tensor0.engine.tracing._reductions import ALONG_AXES, PRODUCTS


class OnePath:
    """What ``record`` does on each of its ``paths``, which lie along one ``axis`` of arguments and results.

    Messages call them by ``noun``, since the members of a batch can be cut in the same way.

    Attributes:
        pitches: The pitch of each storage that holds paths.
        record: The record for a batch of one.

    Raises:
        CombinesPaths: If an operator is shown to combine paths.
        Untraceable: If one cannot be shown to treat each path on its own.
    """

    def __init__(self, record: Record, paths: int, axis: int = 0, noun: str = "path") -> None:
        self._paths = paths
        self._noun = noun
        self.pitches: dict[int, int] = {}
        ends = [call.result for call in record.calls if call.name == ARGUMENT]
        results = [result for result in record.results if isinstance(result, Place)]
        if paths == 1:
            self.record = record
            return
        for place in (*ends, *results):
            self._mark(place, axis)
        known = -1
        while known < len(self.pitches):  # Paths are followed both with the calls and against them.
            known = len(self.pitches)
            axes = [self._follow(call) for call in record.calls]
        if any(self._axis_of(result) not in (axis, None) for result in results):
            raise Untraceable(f"It gives a result with the {noun}s on another axis.")
        calls = tuple(map(self._cut_call, record.calls, axes))
        self.record = Record(calls, tuple(self._cut(result, axis) for result in results))

    def _follow(self, call: Call) -> list[int | None]:
        """The axis of the paths in each place of ``call``, as far as is known. Their storages learn of it."""
        places = places_of(call)
        if any(place.dtype.is_complex for place in places):
            raise Untraceable("It computes with complex numbers.")
        labelled = list(zip(places, labels_of(call), strict=True))
        held = {labels[axis] for place, labels in labelled if (axis := self._axis_of(place)) is not None}
        if None in held and call.name in (*ALONG_AXES, *PRODUCTS):
            raise CombinesPaths(f"It calls {call.name} across the {self._noun}s.")
        if None in held:
            raise Untraceable(
                f"It calls {call.name} across the {self._noun}s, or in a way that cannot be followed."
            )
        if len(held) > 1:
            raise CombinesPaths(self._paired(call.result))
        axes = [_axis_with(held, place, labels) for place, labels in labelled]
        for place, axis in zip(places, axes, strict=True):
            if axis is not None:
                self._mark(place, axis)
        return axes

    def _mark(self, place: Place, axis: int) -> None:
        """Note that ``axis`` holds the paths. A view may have merged later axes into it."""
        pitch = place.strides[axis] * place.shape[axis] // self._paths
        if pitch and self.pitches.setdefault(place.storage, pitch) != pitch:
            raise Untraceable(self._paired(place))

    def _axis_of(self, place: Place) -> int | None:
        """The axis along which ``place`` runs through the paths of its storage, or None if that has none."""
        if place.storage not in self.pitches:
            return None
        pitch = self.pitches[place.storage]
        period = pitch * self._paths
        axes = dict(enumerate(zip(place.shape, place.strides, strict=True)))
        for axis, (size, stride) in axes.items():
            if size % self._paths or size * stride != period:
                continue
            # The other axes have to stay within a path's entries, or to step over all the paths.
            lengths = axes | {axis: (size // self._paths, stride)}
            reach = sum((length - 1) * step for length, step in lengths.values() if step % period)
            if place.offset % period + reach < pitch and not place.length % period:
                return axis
        raise Untraceable(f"It takes a view of shape {place.shape} across the {self._noun}s.")

    def _paired(self, place: Place) -> str:
        return f"It pairs {self._noun}s with {self._noun}s, in a tensor of shape {place.shape}."

    def _cut(self, place: Place, axis: int | None) -> Place:
        shape = tuple(size // self._paths if own == axis else size for own, size in enumerate(place.shape))
        if place.storage not in self.pitches:
            return replace(place, shape=shape)
        pitch = self.pitches[place.storage]

        def shrunk(distance: int) -> int:
            periods, rest = divmod(distance, pitch * self._paths)
            return periods * pitch + rest

        length, offset, *strides = map(shrunk, (place.length, place.offset, *place.strides))
        return replace(place, length=length, offset=offset, shape=shape, strides=tuple(strides))

    def _cut_call(self, call: Call, axes: Sequence[int | None]) -> Call:
        cut = iter(map(self._cut, places_of(call), axes))
        args, keywords, result = mapped(Place, lambda _: next(cut), (call.args, call.keywords, call.result))
        if call.name == "repeat":
            source = (1,) * (len(result.shape) - len(args[0].shape)) + args[0].shape
            args = (args[0], tuple(new // old for new, old in zip(result.shape, source, strict=True)))
        if call.name == LITERAL and len(args) > 1 and axes[-1] is not None:
            first, *others = np.split(np.reshape(args, call.result.shape), self._paths, axes[-1])
            if not (np.array(others) == first).all():
                raise Untraceable(
                    f"It makes other numbers for each {self._noun}. Keep them in a tensor, as a context."
                )
            args = tuple(first.ravel().tolist())
        return call._replace(args=args, keywords=keywords, result=result)


def _axis_with(held: set[Hashable], place: Place, labels: Sequence[Hashable]) -> int | None:
    """The axis of ``place`` whose label is ``held``. One of length 1 is broadcast, and does not count."""
    return next((axis for axis, label in enumerate(labels) if label in held and place.shape[axis] > 1), None)
