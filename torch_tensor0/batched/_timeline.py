"""Records a call on a batch, and keeps what it computes from the time alone out of the kernel.

The time counts as a captured tensor. So PyTorch does all that follows only it and other captured tensors,
such as picking a row of a context. Those calls are noted, and repeated for all times of a leg at once.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.tracing._formula import UNSUITED
from torch_tensor0.engine.tracing._record import Untraceable, leaves, tensors_among
from torch_tensor0.engine.tracing._recording import Recording
from torch_tensor0.ops._modes import outside_traces
from torch_tensor0.ops._pytrees import tree_map

_READING = ("__bool__", "__float__", "__index__", "__int__", "item", "tolist")
# These tell nothing that could change from step to step.
_DESCRIBING = {
    *[getattr(Tensor, name).__get__ for name in ("device", "dtype", "ndim", "shape")],
    *[getattr(Tensor, name) for name in ("__len__", "dim", "is_complex", "size")],
}
# These take a Python number to fill in, at this position.
_FILLING = {"full": 1, "full_like": 1, "new_full": 2}


@dataclass(frozen=True)
class _Slot:
    """The number of a tensor that follows the time."""

    number: int


class _Note(NamedTuple):
    function: Any
    args: Any
    keywords: Any


class Timeline(Recording):
    """A recording on a batch of ``paths``, of functions that are given ``time``."""

    def __init__(self, time: Tensor, paths: int) -> None:
        super().__init__(time, paths)
        self._timed = [time]  # By slot.
        self._slots = {id(time): 0}
        self._notes: list[_Note] = []
        self._readings: list[tuple[int, Tensor]] = []  # The slots that Python has read, with their values.
        self._has_detached = False

    def follows_time(self, tensor: Any) -> bool:
        return id(tensor) in self._slots

    def at(self, times: Tensor, wanted: list[Tensor]) -> list[Tensor]:
        """What the tensors ``wanted``, which follow the time, would be at ``times``, on a new first axis."""
        return self._replayed(times, [self._slots[id(tensor)] for tensor in wanted])

    def check(self, legs: Iterable[Tensor]) -> None:
        """Raise ``Untraceable`` unless the functions would make the same calls at all times of ``legs``."""
        if self._has_detached:
            raise Untraceable("It computes from the time without gradients, or with a derivative of its own.")
        if self._notes or self._readings:
            for times in legs:
                self._check_at(times)

    def _check_at(self, times: Tensor) -> None:
        try:
            with torch.no_grad():
                found = self._replayed(times, [slot for slot, _ in self._readings])
        except UNSUITED as error:
            raise Untraceable(f"What it does with the time cannot run under vmap: {error}") from None
        if not all((values == read).all() for values, (_, read) in zip(found, self._readings, strict=True)):
            raise Untraceable("It reads the time in Python, as `if` or float(t) does. Keep it a tensor.")

    def _replayed(self, times: Tensor, slots: list[int]) -> list[Tensor]:
        def at_one_time(time: Tensor) -> list[Tensor]:
            timed = [time]

            def filled(leaf: Any) -> Any:
                return timed[leaf.number] if isinstance(leaf, _Slot) else leaf

            for function, *arguments in self._notes:
                args, keywords = tree_map(filled, arguments)
                timed += tensors_among(function(*args, **keywords))
            return [time, *[timed[slot] for slot in slots]]

        return list(torch.vmap(at_one_time)(times)[1:])

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, keywords = getattr(function, "__name__", ""), kwargs or {}
        if function in _DESCRIBING:
            return function(*args, **keywords)
        given = leaves((args, *keywords.values()))
        tensors = tensors_among(given)
        # Torch reads the ends of a slice as ints, and tells no mode of it.
        ends = [
            end for each in given if isinstance(each, slice) for end in (each.start, each.stop, each.step)
        ]
        self._readings += [(self._slots[id(end)], end) for end in ends if self.follows_time(end)]
        if not any(map(self.follows_time, tensors)):
            return super().__torch_function__(function, types, args, keywords)
        if name in _FILLING and self.follows_time(value := keywords.get("fill_value", args[-1])):
            return self._filled_with(value, function, args[: _FILLING[name]], keywords)
        if any(map(self.is_followed, tensors)):
            return super().__torch_function__(function, types, args, keywords)
        if name in _READING:
            self._readings.append((self._slots[id(args[0])], args[0]))
            with outside_traces():
                return function(*args)
        self._has_detached |= not torch.is_grad_enabled()
        result = super().__torch_function__(function, types, args, keywords)
        arguments = tree_map(
            lambda x: _Slot(self._slots[id(x)]) if self.follows_time(x) else x, (args, keywords)
        )
        self._notes.append(_Note(function, *arguments))
        for tensor in tensors_among(result):
            # A call may hand back a captured tensor as it is, as w.to(t) does.
            if not any(tensor is given for given in tensors):
                self._slots[id(tensor)] = len(self._timed)
            self._timed.append(tensor)
        return result

    def _filled_with(self, value: Tensor, function: Any, args: Any, keywords: dict[str, Any]) -> Any:
        """``function``, which would turn ``value`` into a Python number, with that kept a tensor."""
        others = {key: each for key, each in keywords.items() if key != "fill_value"}
        zero = 0.0 if value.is_floating_point() else 0
        zeros = super().__torch_function__(function, (), (*args, zero), others)
        converted = self.__torch_function__(Tensor.to, (), (value, zeros.dtype))
        return self.__torch_function__(torch.add, (), (zeros, converted))
