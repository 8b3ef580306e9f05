"""Finds the jumps and kinks that no rule can serve: those in TorchScript, and in an ``autograd.Function``.

The one calls no function of torch, and the other gives its gaps no derivative. Their operators still show.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.jit import optimized_execution  # type: ignore[attr-defined]

from torch_tensor0.engine.tracing._record import tensors_among
from torch_tensor0.ops._arguments import is_inexact
from torch_tensor0.ops._watching import in_custom_function, intercepting, is_dense
from torch_tensor0.sampling.windows._jumps import listed_jump_rule
from torch_tensor0.sampling.windows._kinks import kink_rule
from torch_tensor0.sampling.windows._watcher import named

OUT_OF_REACH = ", unless it is taken out of the autograd.Function or the TorchScript that holds it"


def in_unrecorded_forward() -> bool:
    """Whether this is the forward of an ``autograd.Function`` that has not turned gradients back on."""
    return in_custom_function() and not torch.is_grad_enabled()


class Unwatched:
    """The breaks of one call on ``count`` paths. ``is_in_call`` tells whether a watcher sees an operator."""

    def __init__(self, count: int, is_in_call: Callable[[], bool]) -> None:
        self.moving: list[Tensor] = []  # The operands with a gradient, which the code may have captured.
        self._count, self._is_in_call = count, is_in_call
        self._kink: str | None = None
        # A jump counts only if a result rests on it. It may be a check, or be kept for the backward pass.
        self._jump_behind: WeakKeyDictionary[UntypedStorage, str] = WeakKeyDictionary()

    @contextmanager
    def watching(self) -> Iterator[None]:
        # An optimised script may fuse its operators into a kernel that shows none of them.
        with optimized_execution(False), intercepting(self.run):
            yield

    def breaks_behind(self, results: list[Tensor]) -> dict[int, str]:
        """The name of an operator, by the first order of derivative of ``results`` that it spoils."""
        found = {1: self._jump_among(results), 2: self._kink}
        return {order: name for order, name in found.items() if name}

    def _jump_among(self, tensors: list[Tensor]) -> str | None:
        if not self._jump_behind:
            return None
        names = [
            self._jump_behind.get(tensor.untyped_storage()) for tensor in filter(self.has_storage, tensors)
        ]
        return next(filter(None, names), None)

    def _mark(self, tensors: list[Tensor], name: str) -> None:
        for tensor in filter(self.has_storage, tensors):
            self._jump_behind[tensor.untyped_storage()] = name

    def run(self, operator: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        result = self.result_of(operator, args, keywords)
        is_hidden = in_unrecorded_forward() or not self._is_in_call()
        if not (is_hidden or self._jump_behind):
            return result
        operands, results = tensors_among((*args, *keywords.values())), tensors_among([result])
        if earlier := self._jump_among(operands):
            self._mark(results, earlier)
        if not is_hidden:
            return result
        self.moving += [operand for operand in operands if operand.requires_grad]
        if results and any(is_inexact(operand) and self.may_move(operand) for operand in operands):
            name, _ = named(operator.__name__)
            if listed_jump_rule(name, keywords, not is_inexact(results[-1])):
                self._mark(results[-1:], name)  # Of values and their indices, only the indices jump.
            if kink_rule(name, args, keywords):
                self._kink = name
        return result

    def result_of(self, operator: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return operator(*args, **keywords)

    def has_storage(self, tensor: Tensor) -> bool:
        return is_dense(tensor)

    def may_move(self, tensor: Tensor) -> bool:
        """Whether an axis may hold the paths, alone or flattened with others."""
        return any(size % max(self._count, 1) == 0 for size in tensor.shape)
