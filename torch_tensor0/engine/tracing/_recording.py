"""Runs a user's function on real tensors, and records each of torch's operators.

A record follows storages, so a view needs no entry, and a write through one is seen. What the function does
with captured tensors alone is left to PyTorch, with its autograd. Where such a tensor meets any other, a
stand-in takes its place, and the tensor becomes an input of the program.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_tensor0.engine.tracing._indexing import MASKS, READS_BY_INDEX
from torch_tensor0.engine.tracing._ordering import FIRST_RESULTS, SECOND_RESULTS
from torch_tensor0.engine.tracing._record import (
    ARGUMENT,
    CAPTURED,
    GROUPS,
    LITERAL,
    Call,
    Detaches,
    Place,
    Record,
    Untraceable,
    leaves,
    mapped,
    tensors_among,
)
from torch_tensor0.engine.tracing._refusals import refuse_other_meaning
from torch_tensor0.engine.tracing._rules import has_rule
from torch_tensor0.ops._modes import (
    holds_data,
    is_real_tensor,
    is_unrecorded,
    outside_traces,
    transforms_active,
)
from torch_tensor0.ops._pytrees import tree_map
from torch_tensor0.ops._watching import effects_of, watching

_DETACHES = "It detaches a value, or has a derivative of its own."
_WRITES = "It writes into a tensor that it captured."
# More known numbers than this are an input of the program, and stay out of its text.
_MOST_LITERALS = 1 << 12
MOST_ENTRIES = 1 << 21
# These would read the values of the trial, past torch's dispatcher.
_CONVERSIONS = ("__array__", "__bool__", "__complex__", "__dlpack__", "__float__", "__index__", "__int__")
_READING = (*_CONVERSIONS, "data_ptr", "item", "numpy", "tolist")
_GET_DATA, _GET_TRANSPOSE = Tensor.data.__get__, Tensor.T.__get__  # type: ignore[attr-defined]
_FROM_DATA = ("tensor", "as_tensor", "asarray", "new_tensor")
# Operators that give a view, though their schemas do not say so.
_VIEWS = ("_unsafe_view", "squeeze_", "unsqueeze_", "t_", "transpose_")
# Operators that fill a tensor, with the position of the number, or else with the number.
_FILLING = {"scalar_tensor": 0, "full": 1, "full_like": 1, "new_full": 2}
_FILLED = {"zero": 0, "zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}


class Recording(TorchFunctionMode):
    """One call of a function, on tensors from ``argument`` with the device of ``like``.

    A function of a batch may have tensors that are larger by the number of its ``paths``.
    """

    def __init__(self, like: Tensor, paths: int = 1) -> None:
        super().__init__()
        self._like = like
        self._most_entries = MOST_ENTRIES * paths
        self._calls: list[Call] = []
        # By address: the number of a storage, and a tensor that keeps it alive.
        self._storages: dict[int, tuple[int, Tensor]] = {}
        self._constant: set[int] = set()  # The addresses of storages whose values follow from numbers alone.
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}  # By the id of the captured tensor.
        self._read_only: set[int] = set()  # The addresses of the stand-ins.
        self._left_alone: list[Tensor] = []  # The arguments of a call that is now being left to PyTorch.
        self._just_made: Tensor | None = None  # By the last operator, out of nothing.
        self._refusal: Untraceable | None = None
        self.captured: list[list[Tensor]] = [[] for _ in GROUPS]
        self.captures = False  # It touched a tensor from outside, so another call may differ.
        self.has_matrix = False  # Some value had two axes or more.

    def argument(self, first: int, shape: tuple[int, ...], is_complex: bool = False) -> Tensor:
        """A tensor that stands for the entries of a formula's arguments from ``first`` on."""
        dtype = self._like.dtype.to_complex() if is_complex else self._like.dtype
        with _on_real_tensors():
            tensor = self._trial(shape, 0.5, dtype, self._like.device)
        self._append(ARGUMENT, tensor, (first,))
        return tensor

    def _trial(self, shape: Sequence[int], value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.full(shape, value, dtype=dtype, device=device)

    def run(self, function: Callable[[], Any]) -> tuple[Any, Record]:
        """What ``function`` gives, and the record of how it got there."""
        value = self.watched(function)
        with _on_real_tensors():
            results = tuple([part for leaf in leaves(value) for part in self._parts(leaf)])
        return value, Record(tuple(self._calls), results)

    def watched(self, function: Callable[[], Any]) -> Any:
        """What ``function`` gives, while all that it asks of torch passes through this recording."""
        with _on_real_tensors(), torch.enable_grad(), watching(self._follow), self:
            value = function()
        if self._refusal:  # The function has caught it.
            raise self._refusal
        return value

    def _parts(self, leaf: Any) -> list[Any]:
        if isinstance(leaf, Tensor):
            return [self._place(self._followed(leaf))]
        numbers = np.asarray(leaf)
        if numbers.dtype.kind not in "biufc":
            raise Untraceable(f"It gives a {type(leaf).__name__}, and not numbers or tensors.")
        if numbers.size > _MOST_LITERALS:
            return self._parts(torch.tensor(numbers))
        return numbers.reshape(-1).tolist()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._called(function, args, kwargs or {})
        except Untraceable as refusal:
            self._refusal = self._refusal or refusal
            raise

    def _called(self, function: Any, args: Any, keywords: dict[str, Any]) -> Any:
        name, given = getattr(function, "__name__", ""), (*args, *keywords.values())
        if transforms_active():  # Its wrappers would pass for captured tensors.
            raise Untraceable("It uses a transform of torch.func.")
        tensors = tensors_among(given)
        is_listed = name in _FROM_DATA and len(tensors) > sum(isinstance(arg, Tensor) for arg in given)
        outside = [tensor for tensor in tensors if not self.is_followed(tensor)]
        if (name in _READING or is_listed) and not all(map(self._is_constant, tensors)):
            whose = "a tensor that it captured" if outside else "a tensor"
            raise Untraceable(f"It reads the value of {whose}, by {name}. Use torch.where and torch.stack.")
        self.captures |= bool(outside)
        if outside and len(outside) == len(tensors) and all(map(is_real_tensor, tensors)):
            self._left_alone = tensors
            try:
                return function(*args, **keywords)
            finally:
                self._left_alone = []
        if name == "requires_grad_" or function == _GET_DATA:
            raise Detaches(_DETACHES)
        if outside:
            args = [self._all_followed(arg) for arg in args]
            keywords = {key: self._all_followed(value) for key, value in keywords.items()}
        if function == _GET_TRANSPOSE and args[0].dim() < 2:
            return args[0]  # Torch would warn, though the function may only ever get a matrix.
        return self._item_of(*args) if name == "__getitem__" else function(*args, **keywords)

    def _item_of(self, tensor: Tensor, key: Any) -> Tensor:
        """``tensor[key]``. Torch would read the value of an index without axes, so that is given one."""
        items = key if isinstance(key, tuple) else (key,)
        if not tensors_among(items):
            return tensor[key]
        places = [place for place, item in enumerate(items) if isinstance(item, (Tensor, list))]
        singles = [
            place
            for place, item in enumerate(items)
            if isinstance(item, Tensor)
            and not (item.dim() or item.dtype == torch.bool or self._is_constant(item))
        ]
        # Where indices with axes lie apart, one more of them would change the order of the result's axes.
        if not singles or (singles != places and places[-1] - places[0] >= len(places)):
            return tensor[key]
        shape = tensor[tuple([0 if place in singles else item for place, item in enumerate(items)])].shape
        key = tuple([item.reshape(1) if place in singles else item for place, item in enumerate(items)])
        return tensor[key].reshape(shape)

    def _all_followed(self, value: Any) -> Any:
        """``value`` with a stand-in for each captured tensor in it. A pytree is slow, and seldom needed."""
        return self._followed(value) if isinstance(value, Tensor) else tree_map(self._followed, value)

    def _followed(self, value: Any) -> Any:
        """``value``, or its stand-in if it is a captured tensor."""
        if not isinstance(value, Tensor) or self.is_followed(value):
            return value
        if value.layout != torch.strided or value.is_meta or value.is_nested:
            raise Untraceable("It uses a captured tensor that is not dense.")
        if id(value) not in self._stand_ins:
            with outside_traces():
                stand_in = self._trial(value.shape, 1, value.dtype, value.device)
            self._stand_ins[id(value)] = value, stand_in
            self._read_only.add(_address(stand_in))
            self._capture(value, stand_in)
        return self._stand_ins[id(value)][1]

    def _is_trained(self, tensor: Tensor) -> bool:
        return tensor.requires_grad

    def _capture(self, tensor: Tensor, stand_in: Tensor) -> None:
        group = int(not self._is_trained(tensor))
        first = sum(held.numel() * (1 + held.is_complex()) for held in self.captured[group])
        if first + tensor.numel() > self._most_entries:
            raise Untraceable(f"It captures over {MOST_ENTRIES} numbers, which is too large for a kernel.")
        self.captures = True
        if tensor.numel():
            self.captured[group].append(tensor)
            self._append(CAPTURED, stand_in, (group, first))

    def _follow(self, operator: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if operator is torch.ops.prim.device.default:  # A fake tensor is asked where it is.
            return operator(*args)
        effects, name = effects_of(operator), _name_of(operator)
        just_made, self._just_made = self._just_made, None
        if effects.is_random or not (effects.is_known or self._left_alone):
            raise Untraceable(f"It calls {name}, which no kernel can.")
        written = effects.written and self._written(effects.written, args, keywords)
        if self._left_alone:
            if any(self.is_followed(x) and not self._is_constant(x) for x in tensors_among(args)):
                raise Untraceable("It reads the value of a tensor, as the end of a slice. Use an index.")
            return operator(*args, **keywords)
        if name == "lift_fresh":  # A tensor that was made from numbers.
            self._append_literal(args[0], is_new=True)
            return args[0]
        tensors = tensors_among((args, *keywords.values()))
        if not all(map(self.is_followed, tensors)):
            raise Untraceable(f"It gives {name} a tensor that was made out of sight of torch's operators.")
        is_constant = all([_address(x) in self._constant or not x.numel() for x in tensors])
        # Torch detaches a new tensor that a mode has kept.
        is_detached = name.startswith("detach") and args[0] is not just_made
        if not is_constant and (is_detached or not torch.is_grad_enabled()):
            raise Detaches(_DETACHES)
        if effects.is_view or name in _VIEWS:
            return operator(*args, **keywords)
        name = name.removesuffix("_")
        if effects.is_blank or name in _FILLING or name in _FILLED:
            return self._filled(name, operator(*args, **keywords), args, is_new=not written)
        if not is_constant and name == "_local_scalar_dense":
            raise Untraceable("It uses the value of a tensor as a number. Use torch.where and torch.stack.")
        if not is_constant and not has_rule(name):
            raise Untraceable(f"It calls {name}, which no kernel has.")
        result = operator(*(args if is_constant else self._harmless(name, args)), **keywords)
        results = tensors_among(result)
        if not is_constant:
            refuse_other_meaning(name, args, keywords, results[0].dtype)
        if is_constant and not (has_rule(name) and len(results) == 1 and self._is_computed_again(results[0])):
            for tensor in results:
                self._append_literal(tensor, is_new=not written)
            return result
        self._append(FIRST_RESULTS.get(name, name), results[0], args, keywords, operator)
        (self._constant.add if is_constant else self._constant.discard)(_address(results[0]))
        if name in SECOND_RESULTS and len(results) == 2:
            self._append(SECOND_RESULTS[name], results[1], args, keywords, operator)
        for tensor in results[1:]:
            self._place(tensor)
        return result

    def _is_computed_again(self, constant: Tensor) -> bool:
        """Whether the program computes this result of numbers alone, since the tensor has rounded it."""
        return constant.is_floating_point()

    def _written(
        self, arguments: tuple[tuple[int, str], ...], args: tuple[Any, ...], keywords: dict[str, Any]
    ) -> list[Tensor]:
        """The tensors that a call writes into, of which none may be captured."""
        written = tensors_among([args[i] if i < len(args) else keywords.get(key) for i, key in arguments])
        protected = set(map(_address, self._left_alone)) if self._left_alone else self._read_only
        if any(tensor.numel() and _address(tensor) in protected for tensor in written):
            raise Untraceable(_WRITES)
        return written

    def _harmless(self, name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """``args`` with 0 for each index that was computed, since that of the trial may be out of range."""
        if name not in (*READS_BY_INDEX, "index_put"):
            return args

        def zeroed(index: Tensor) -> Tensor:
            if index.is_floating_point() or index.is_complex() or self._is_constant(index):
                return index
            if index.dtype in MASKS and name != "index_put":
                raise Untraceable("It selects by a mask that it computed. Use torch.where.")
            return torch.zeros_like(index)

        return args[0], *tree_map(lambda x: zeroed(x) if isinstance(x, Tensor) else x, args[1:])

    def _filled(self, name: str, result: Tensor, args: tuple[Any, ...], is_new: bool) -> Tensor:
        number = args[_FILLING[name]] if name in _FILLING else _FILLED.get(name, math.nan)
        if name in _FILLING and not (result.is_floating_point() or result.is_complex()):
            number = bool(number) if result.dtype == torch.bool else int(number)
            if number < 0 and not result.dtype.is_signed:
                number += 256**result.dtype.itemsize
        self._append(LITERAL, result, (number,))
        self._just_made = result if is_new else None
        if is_new and (name in _FILLING or name in _FILLED):  # Blank memory holds anything.
            self._constant.add(_address(result))
        return result

    def _append_literal(self, tensor: Tensor, is_new: bool) -> None:
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            raise Untraceable(
                "It makes a tensor of numbers, which cannot be read while a CUDA graph is captured."
            )
        if is_new:  # It comes first, since reading the numbers may pass through this mode.
            self._storages.setdefault(_address(tensor), (len(self._storages), tensor))
            self._constant.add(_address(tensor))
        if tensor.numel() > _MOST_LITERALS:
            self._capture(tensor.clone(), tensor)
        else:
            self._append(LITERAL, tensor, tuple(tensor.reshape(-1).tolist()))

    def _append(
        self, name: str, result: Tensor, args: tuple[Any, ...], keywords: Any = None, operator: Any = None
    ) -> None:
        if result.dtype in (torch.float16, torch.bfloat16, torch.complex32):
            raise Untraceable(f"It computes in {result.dtype}, which no kernel does.")
        size = result.numel()
        if size > self._most_entries:
            raise Untraceable(f"It has a value of shape {tuple(result.shape)}, too large for a kernel.")
        self.has_matrix |= result.dim() > 1
        if size:
            named = tuple([item for item in keywords.items() if item[0] != "out"]) if keywords else ()
            if operator:
                args, named = mapped(Tensor, self._place, args), named and mapped(Tensor, self._place, named)
            self._calls.append(Call(name, operator, args, named, self._place(result)))

    def _place(self, tensor: Tensor) -> Place:
        storage = tensor.untyped_storage()
        number, owner = self._storages.setdefault(storage.data_ptr(), (len(self._storages), tensor))
        dtype = tensor.dtype.to_real()
        if dtype != owner.dtype.to_real() and tensor.numel():
            raise Untraceable(f"It views the bits of a {owner.dtype} as a {tensor.dtype}.")
        length = storage.nbytes() // dtype.itemsize
        layout = int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()
        return Place(number, length, *layout, tensor.dtype, tensor.is_conj(), tensor.is_neg())

    def is_followed(self, tensor: Tensor) -> bool:
        """Whether the record knows how ``tensor`` came about. Any other counts as captured."""
        if not holds_data(tensor) or tensor.layout != torch.strided or tensor.requires_grad:
            return False
        return not tensor.numel() or _address(tensor) in self._storages

    def _is_constant(self, tensor: Tensor) -> bool:
        return self.is_followed(tensor) and (not tensor.numel() or _address(tensor) in self._constant)


def _on_real_tensors() -> AbstractContextManager[None]:
    """A context without traces, transforms or inference mode. Most callers have none to leave."""
    return nullcontext() if is_unrecorded(()) and not torch.is_inference_mode_enabled() else _outside_modes()


@contextmanager
def _outside_modes() -> Iterator[None]:
    with outside_traces(), torch.inference_mode(False):
        yield


@cache
def _name_of(operator: Any) -> str:
    return str(operator.overloadpacket.__name__ if effects_of(operator).is_known else operator)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
