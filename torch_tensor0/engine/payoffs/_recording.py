"""Records a payoff on stand-ins for a few paths, and takes the numbers out of that record."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.tracing._indexing import MOVING
from torch_tensor0.engine.tracing._record import (
    CAPTURED,
    GROUPS,
    LITERAL,
    Call,
    Place,
    Record,
    leaves,
)
from torch_tensor0.engine.tracing._recording import Recording
from torch_tensor0.engine.tracing._rules import ENTRYWISE
from torch_tensor0.ops._modes import has_tangent, holds_data, is_readable, outside_traces

# Numbers are captured too, as one more group.
NUMBERS = len(GROUPS)
# The functions that take indices, with the number of arguments that may be such after the tensor.
_INDEXING = {"__getitem__": 1, "__setitem__": 1, "index_select": 2, "gather": 2, "take_along_dim": 1}


@dataclass(frozen=True, slots=True)
class Number:
    """In a record, the entry at ``place`` of the numbers that were taken out."""

    place: int


class Recorded(NamedTuple):
    record: Record
    captured: list[list[Tensor]]  # By group.
    numbers: bytes  # As float64.
    aside: tuple[Any, ...]  # The arguments, but for tensors, of what it did with captured tensors alone.


def recorded(
    f: Callable[[list[Tensor]], Sequence[Tensor]], shapes: Sequence[tuple[int, ...]], like: Tensor, paths: int
) -> Recorded:
    """A call of ``f`` on tensors of these ``shapes``, which hold so many ``paths`` of all members."""
    recording = _PayoffRecording(like, paths)
    arguments = [recording.argument(number, shape) for number, shape in enumerate(shapes)]
    _, record = recording.run(lambda: f(arguments))
    numbers = array("d")
    indices = _storages_of_indices(record.calls)
    calls = tuple([_without_numbers(call, numbers, indices) for call in record.calls])
    return Recorded(Record(calls, record.results), recording.captured, numbers.tobytes(), (*recording.aside,))


class _PayoffRecording(Recording):
    def __init__(self, like: Tensor, paths: int) -> None:
        super().__init__(like, paths)
        self.aside: list[Any] = []

    def _called(self, function: Any, args: Any, keywords: dict[str, Any]) -> Any:
        count = _INDEXING.get(getattr(function, "__name__", ""))
        if count and args and isinstance(args[0], Tensor) and self.is_followed(args[0]):
            args = (args[0], *map(self._with_known_indices, args[1 : 1 + count]), *args[1 + count :])
            keywords = {key: self._with_known_indices(value) for key, value in keywords.items()}
        return super()._called(function, args, keywords)

    def _with_known_indices(self, key: Any) -> Any:
        """``key`` with a literal for each captured index in it, since an index says which dates are read."""
        if type(key) is tuple:
            return tuple(map(self._with_known_indices, key))
        if not isinstance(key, Tensor) or key.is_floating_point() or self.is_followed(key):
            return key
        if not is_readable(key):
            return key
        with outside_traces():
            values = key.tolist()
        return torch.tensor(values, dtype=key.dtype, device=key.device)

    def _follow(self, operator: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if self._left_alone:
            self.aside += [x for x in leaves((args, *keywords.values())) if isinstance(x, (int, float))]
        return super()._follow(operator, args, keywords)

    def _is_trained(self, tensor: Tensor) -> bool:
        with outside_traces():
            return tensor.requires_grad or not holds_data(tensor) or has_tangent(tensor)


def _storages_of_indices(calls: Sequence[Call]) -> set[int]:
    return {
        leaf.storage
        for call in calls
        if call.name in MOVING
        for position, arg in enumerate(call.args)
        if position not in MOVING[call.name]
        for leaf in leaves(arg)
        if isinstance(leaf, Place)
    }


def _without_numbers(call: Call, numbers: Any, indices: set[int]) -> Call:
    """``call`` with its data appended to ``numbers``. Indices, axes and exponents stay."""

    def taken(value: Any) -> Any:
        if not isinstance(value, (int, float)):
            return value
        numbers.append(value)
        return Number(len(numbers) - 1)

    name, operator, args, keywords, result = call
    if name == LITERAL:
        # Such as a mask that starts as false on all paths.
        is_uniform = not result.dtype.is_floating_point and len(set(args)) == 1
        if result.storage in indices or result.dtype.is_complex:
            return call
        if is_uniform or len(args) == 1:
            return Call(name, operator, (taken(args[0]),), keywords, result)
        first = len(numbers)
        numbers.extend(args)
        return Call(CAPTURED, None, (NUMBERS, first), (), result)
    if name == "pow":
        return Call(name, operator, (taken(args[0]), *args[1:]), keywords, result)
    if name == "constant_pad_nd":
        return Call(name, operator, (*args[:2], *map(taken, args[2:])), keywords, result)
    if name in ENTRYWISE:
        return Call(name, operator, tuple(map(taken, args)), keywords, result)
    return call
