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
from torch_tensor0.ops._modes import has_tangent, holds_data, is_readable, may_differentiate, outside_traces

# Numbers are captured too, as one more group.
NUMBERS = len(GROUPS)
_TAKING_INDICES = ("index_select", "gather", "take_along_dim")
_PLAIN_INDICES = (int, slice, type(None), type(...))


@dataclass(frozen=True, slots=True)
class Number:
    """In a record, the entry at ``place`` of the numbers that were taken out."""

    place: int


class Recorded(NamedTuple):
    paths: int
    record: Record
    captured: list[list[Tensor]]  # By group.
    numbers: bytes  # As float64.
    aside: tuple[Any, ...]  # The arguments, but for tensors, of what it did with captured tensors alone.


class PayoffRecording(Recording):
    """One call of a payoff, on so many ``paths`` of so many ``members``."""

    def __init__(self, like: Tensor, paths: int, members: int) -> None:
        super().__init__(like, paths * members)
        self._paths = paths
        self.aside: list[Any] = []
        self.indices: set[int] = set()  # The storages of indices that no call shows.

    def of(
        self, f: Callable[[list[Tensor]], Sequence[Tensor]], shapes: Sequence[tuple[int, ...]]
    ) -> Recorded:
        """Record ``f`` on tensors of these ``shapes``."""
        arguments = [self.argument(number, shape) for number, shape in enumerate(shapes)]
        _, record = self.run(lambda: f(arguments))
        numbers = array("d")
        indices = self.indices | _storages_of_indices(record.calls)
        calls = tuple([_without_numbers(call, numbers, indices, self._paths) for call in record.calls])
        record = Record(calls, record.results)
        return Recorded(self._paths, record, self.captured, numbers.tobytes(), tuple(self.aside))

    def _trial(self, shape: Sequence[int], value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
        if device.type == "cuda":  # Filling it would be a launch, and no value can raise an error there.
            return torch.empty(shape, dtype=dtype, device=device)
        return super()._trial(shape, value, dtype, device)

    def _called(self, function: Any, args: Any, keywords: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("__getitem__", "__setitem__") and self.is_followed(args[0]):
            # Indices on the host serve any device, and can be read without waiting for it.
            key = args[1]
            if type(key) is tuple and not all([type(item) in _PLAIN_INDICES for item in key]):
                args = (args[0], tuple([self._known_index(item, "cpu") for item in key]), *args[2:])
        elif name in _TAKING_INDICES and args and self.is_followed(args[0]):
            args = [self._known_index(arg, args[0].device) for arg in args]
            keywords = {key: self._known_index(value, args[0].device) for key, value in keywords.items()}
        return super()._called(function, args, keywords)

    def _known_index(self, index: Any, device: torch.device | str) -> Any:
        """A literal for ``index`` if it is a list or is captured, since it says which dates are read."""
        if isinstance(index, (list, range)) and index and all([type(item) is int for item in index]):
            return torch.tensor(index, device=device)
        if not isinstance(index, Tensor) or index.is_floating_point() or self.is_followed(index):
            return index
        if not is_readable(index) or not index.numel():
            return index
        with outside_traces():
            values = index.tolist()
        return torch.tensor(values, dtype=index.dtype, device=device)

    def _item_of(self, tensor: Tensor, key: Any) -> Tensor:
        """``tensor[key]``, where ``x[torch.arange(len(x)), index]`` is a gather that keeps paths apart."""
        if type(key) is not tuple or len(key) < 2 or not isinstance(key[0], Tensor):
            return super()._item_of(tensor, key)
        rows, *between, index = key
        is_by_row = (
            isinstance(index, Tensor)
            and index.dtype == rows.dtype == torch.int64
            and index.shape == rows.shape == tensor.shape[:1]
            and all(isinstance(item, slice) and item == slice(None) for item in between)
            and self._is_constant(rows)
            and rows.tolist() == list(range(len(rows)))
        )
        if not is_by_row or self._is_constant(index):
            return super()._item_of(tensor, key)
        self.indices.add(self._place(rows).storage)
        axis = len(key) - 1
        shape = (*tensor.shape[:axis], 1, *tensor.shape[axis + 1 :])
        return tensor.gather(axis, index.reshape(-1, *[1] * (tensor.dim() - 1)).expand(shape)).squeeze(axis)

    def _follow(self, operator: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if self._left_alone:
            self.aside += [x for x in leaves((args, *keywords.values())) if isinstance(x, (int, float))]
        return super()._follow(operator, args, keywords)

    def _is_computed_again(self, constant: Tensor) -> bool:
        """Only one with an entry for each path is. Others keep torch's rounding, as beside stored paths."""
        return constant.is_floating_point() and self._paths in constant.shape

    def _is_trained(self, tensor: Tensor) -> bool:
        if tensor.requires_grad or not holds_data(tensor):
            return True
        if not may_differentiate([tensor]):
            return False
        with outside_traces():
            return has_tangent(tensor)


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


def _without_numbers(call: Call, numbers: Any, indices: set[int], paths: int) -> Call:
    """``call`` with its data appended to ``numbers``. Indices, axes and exponents stay."""

    def taken(value: Any) -> Any:
        if not isinstance(value, (int, float)):
            return value
        numbers.append(value)
        return Number(len(numbers) - 1)

    name, operator, args, keywords, result = call
    if name == LITERAL:
        # Such as a mask that starts as false on all paths.
        is_uniform = paths in result.shape and len(set(args)) == 1
        if result.storage in indices or result.dtype.is_complex:
            return call
        if is_uniform or len(args) == 1:
            number = array("f", args[:1])[0] if result.dtype == torch.float32 else args[0]
            return Call(name, operator, (taken(number),), keywords, result)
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
