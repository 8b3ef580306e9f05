"""Runs a user's function on real tensors, and follows each of torch's operators with expressions.

Each storage has an array of expressions beside it. So a view needs no rule, and a write through one is seen.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_tensor0.engine.ir._expr import Expr, lift
from torch_tensor0.engine.tracing._arrays import ALONG_AXES, PRODUCTS, array_of, entrywise
from torch_tensor0.engine.tracing._elementwise import ELEMENTWISE, truncated
from torch_tensor0.ops._modes import is_real_tensor, outside_traces
from torch_tensor0.ops._pytrees import tree_leaves, tree_map
from torch_tensor0.ops._watching import effects_of, watching

CAPTURED = (
    "It uses a tensor that it captured. To keep it in the kernel, make that a parameter of the process."
)
_DETACHES = "It detaches a value, or has a derivative of its own."
# A program holds an instruction for each entry, and the time to compile it grows faster than their number.
_MOST_ENTRIES = 1 << 12
# These would read the values of the trial, past torch's dispatcher.
_CONVERSIONS = ("__array__", "__bool__", "__complex__", "__dlpack__", "__float__", "__index__", "__int__")
_READING = (*_CONVERSIONS, "data_ptr", "item", "numpy", "tolist")
_FROM_DATA = ("tensor", "as_tensor", "asarray", "new_tensor")
# Operators that give a view, though their schemas do not say so.
_VIEWS = ("_unsafe_view", "squeeze_", "unsqueeze_", "t_", "transpose_")
# Operators that only move the entries of their first argument, or put zeros between them.
_MOVING = (
    "cat",
    "stack",
    "roll",
    "flip",
    "index",
    "index_select",
    "gather",
    "repeat",
    "tril",
    "triu",
    "diag_embed",
)
# Operators that fill a tensor, with the position of the value.
_FILLING = {"scalar_tensor": 0, "full": 1, "full_like": 1, "new_full": 2}
_SHAPED_LIKE = ("zeros_like", "ones_like", "new_zeros", "new_ones", "zero")
_OF_TRUTH_VALUES: dict[str, Callable[..., Expr]] = {
    "bitwise_and": Expr.__and__,
    "bitwise_or": Expr.__or__,
    "bitwise_not": Expr.__invert__,
    "add": Expr.__or__,
}


class Untraceable(ValueError):
    """A function does something that a program cannot hold. The message says what."""


class Detaches(Untraceable):
    """A function steers autograd, which its value alone does not show."""


class ReducesOneValue(Untraceable):
    """A function sums, or otherwise combines, the entries of a value that has no components."""


class Recording(TorchFunctionMode):
    """One call of a function. Every tensor in it comes from ``argument``, or from an operator."""

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self._like = like
        # By address: a tensor that keeps the storage alive, and the expression of each of its entries.
        self._storages: dict[int, tuple[Tensor, np.ndarray]] = {}
        self._refusal: Untraceable | None = None
        self.has_matrix = False  # Some value had two axes or more.

    def argument(self, entries: Sequence[Expr], shape: tuple[int, ...]) -> Tensor:
        """A tensor that stands for these expressions."""
        with outside_traces(), torch.inference_mode(False):
            tensor = torch.full(shape, 0.5, dtype=self._like.dtype, device=self._like.device)
        self._write(tensor, entries)
        return tensor

    def result_of(self, function: Callable[[], Any]) -> Any:
        """What ``function`` gives, with an expression or an array of them in place of each tensor."""
        with outside_traces(), torch.inference_mode(False), torch.enable_grad(), watching(self._follow), self:
            result = function()
        if self._refusal:  # The function has caught it.
            raise self._refusal
        return tree_map(lambda leaf: self._read(leaf)[()] if isinstance(leaf, Tensor) else leaf, result)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, keywords = getattr(function, "__name__", ""), kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, keywords)) if isinstance(leaf, Tensor)]
        try:
            arrays = [self._read(tensor) for tensor in tensors]
            in_a_list = name in _FROM_DATA and len(tensors) > sum(
                isinstance(arg, Tensor) for arg in (*args, *keywords.values())
            )
            if (name in _READING or in_a_list) and any(map(_varies, arrays)):
                raise Untraceable(
                    f"It reads the value of a tensor, by {name}. Use torch.where and torch.stack."
                )
            if name == "requires_grad_" or function == Tensor.data.__get__:  # type: ignore[attr-defined]
                raise Detaches(_DETACHES)
            if function == Tensor.T.__get__ and args[0].dim() < 2:  # type: ignore[attr-defined]
                return args[0]  # Torch would warn, though the function may only ever get a matrix.
            return function(*args, **keywords)
        except Untraceable as refusal:
            self._refusal = self._refusal or refusal
            raise

    def _follow(self, operator: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        effects = effects_of(operator)
        name = operator.overloadpacket.__name__ if effects.is_known else str(operator)
        if name == "lift_fresh":  # A tensor that was made from numbers.
            self._write(args[0], _numbers(args[0]))
            return args[0]
        if effects.is_random or not effects.is_known:
            raise Untraceable(f"It calls {name}, which no kernel can.")
        arrays = tree_map(
            lambda leaf: self._read(leaf) if isinstance(leaf, Tensor) else leaf, (args, keywords)
        )
        is_constant = not any(map(_varies, tree_leaves(arrays)))
        if not is_constant and (name.startswith("detach") or not torch.is_grad_enabled()):
            raise Detaches(_DETACHES)
        result = operator(*args, **keywords)
        if effects.is_view or name in _VIEWS:
            return result
        name = name.removesuffix("_")
        if name in _MOVING and not effects.written:
            self._write(result, self._moved(operator, args, keywords))
        elif effects.is_blank:
            self._write(result, [math.nan] * result.numel())
        elif isinstance(result, Tensor) and (entries := _by_rule(name, arrays, result)) is not None:
            self._write(result, entries)
        elif name in _SHAPED_LIKE or is_constant:
            for tensor in tree_leaves(result):
                if isinstance(tensor, Tensor):
                    self._write(tensor, _numbers(tensor))
        else:
            raise Untraceable(f"It calls {name}, which no kernel has.")
        return result

    def _moved(self, operator: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> list[Expr]:
        """The entries of the result, found by giving ``operator`` the numbers of its argument's entries."""
        data, *rest = args
        if any(_varies(self._read(leaf)) for leaf in tree_leaves(rest) if isinstance(leaf, Tensor)):
            raise Untraceable("It indexes by a value that it computed.")
        entries = [lift(0.0)]

        def numbered(tensor: Tensor) -> Tensor:
            first = len(entries)
            entries.extend(self._read(tensor).flat)
            return torch.arange(first, len(entries), device=tensor.device).reshape(tensor.shape)

        return [entries[number] for number in _numbers(operator(tree_map(numbered, data), *rest, **keywords))]

    def _read(self, tensor: Tensor) -> np.ndarray:
        if is_real_tensor(tensor) and tensor.layout == torch.strided and not tensor.requires_grad:
            if not tensor.numel():
                return array_of([], tensor.shape)
            owner, entries = self._storages.get(tensor.untyped_storage().data_ptr(), (None, None))
            if owner is not None and entries is not None and owner.dtype == tensor.dtype:
                return entries[_places(tensor)].reshape(tensor.shape)
        raise Untraceable(CAPTURED)

    def _write(self, tensor: Tensor, entries: Any) -> None:
        if tensor.is_complex() or tensor.dtype in (torch.float16, torch.bfloat16):
            raise Untraceable(f"It computes in {tensor.dtype}, which no kernel does.")
        if tensor.numel() > _MOST_ENTRIES:
            raise Untraceable(
                f"It has a value of shape {tuple(tensor.shape)}, which is too large for a kernel."
            )
        self.has_matrix |= tensor.dim() > 1
        storage = tensor.untyped_storage()
        if tensor.numel():
            blank = np.full(storage.nbytes() // tensor.itemsize, None)
            _, held = self._storages.setdefault(storage.data_ptr(), (tensor, blank))
            held[_places(tensor)] = array_of(entries, [tensor.numel()])


def _places(tensor: Tensor) -> np.ndarray:
    """Where each entry of ``tensor`` is in its storage."""
    places = np.array([tensor.storage_offset()])
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        places = np.add.outer(places, stride * np.arange(size)).reshape(-1)
    return places


def _numbers(tensor: Tensor) -> list[Any]:
    return tensor.reshape(-1).tolist() if tensor.numel() <= _MOST_ENTRIES else []


def _varies(array: Any) -> bool:
    return isinstance(array, np.ndarray) and any(entry.varies for entry in array.flat)


def _by_rule(name: str, arguments: Any, result: Tensor) -> Any:
    """The entries of an operator's ``result``, or None without a rule. Arrays stand for its tensors."""
    arrays, keywords = arguments
    keywords = {key: value for key, value in keywords.items() if key != "out"}
    if name in _FILLING:  # The tensor has rounded the number, which a float64 process would show.
        return [
            arrays[_FILLING[name]] if result.is_floating_point() else _numbers(result)[0]
        ] * result.numel()
    if name in ("clone", "_to_copy", "copy", "fill"):
        place = int(name in ("copy", "fill"))
        entries = np.broadcast_to(arrays[place], result.shape).flat
        return [_converted(lift(entry), result.dtype) for entry in entries]
    if result.dtype == torch.bool and name in _OF_TRUTH_VALUES:
        return entrywise(_OF_TRUTH_VALUES[name], *arrays)
    if name in PRODUCTS:
        if arrays[-1].size * result.numel() > _MOST_ENTRIES * (
            result.shape[-1] if arrays[-1].ndim > 1 else 1
        ):
            raise Untraceable(
                f"It has a product of shape {arrays[-2].shape}, which is too large for a kernel."
            )
        return PRODUCTS[name](*arrays, **keywords)
    if name in ALONG_AXES and _varies(arrays[0]):
        if not arrays[0].ndim:
            raise ReducesOneValue(f"It takes the {name} of one value.")
        return ALONG_AXES[name](*arrays, **keywords)
    if name in ELEMENTWISE and name not in ALONG_AXES and name not in _SHAPED_LIKE:
        return entrywise(ELEMENTWISE[name], *arrays, **keywords)
    return None


def _converted(value: Expr, dtype: torch.dtype) -> Expr:
    if dtype == torch.bool:
        return value != 0
    return value if dtype.is_floating_point else truncated(value)
