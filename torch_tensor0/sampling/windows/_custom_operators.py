"""Finds the jumps and kinks in the body of a custom operator.

No mode of torch sees past the call of such an operator, so a trial runs its body once more, on copies. That
shows the operators of torch that it calls. What it computes outside torch stays unseen.
"""

from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from torch_tensor0.engine.tracing._record import tensors_among
from torch_tensor0.ops._arguments import is_inexact
from torch_tensor0.ops._calls import at_level
from torch_tensor0.ops._custom_operators import is_custom_operator, run_body
from torch_tensor0.ops._modes import holds_data
from torch_tensor0.ops._pytrees import tree_map
from torch_tensor0.ops._watching import bare_operators, intercepting
from torch_tensor0.sampling.windows._generators import drawing_from_states, random_states
from torch_tensor0.sampling.windows._unwatched import Unwatched


class _Trial(Unwatched):
    """The breaks that the tensors ``moving`` reach, in custom operators and in all that those call."""

    def __init__(self, moving: list[Tensor]) -> None:
        super().__init__(count=1, is_in_call=lambda: False)
        self._reached = WeakSet(tensor.untyped_storage() for tensor in filter(self.has_storage, moving))

    def result_of(self, operator: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        operands = tensors_among((*args, *keywords.values()))
        if is_custom_operator(operator) and operands:
            with intercepting(self.run):
                result = run_body(operator, operands, args, keywords)
        else:
            result = operator(*args, **keywords)
        if any(map(self.may_move, operands)):
            self._reached.update(x.untyped_storage() for x in tensors_among([result]) if self.has_storage(x))
        return result

    def has_storage(self, tensor: Tensor) -> bool:
        """Whether ``tensor`` is plain data, as those of a trial are even while its caller is compiled."""
        return holds_data(tensor) and tensor.layout == torch.strided

    def may_move(self, tensor: Tensor) -> bool:
        """Whether ``tensor`` follows a moving one. What was made outside torch may do so too."""
        return self.has_storage(tensor) and (
            tensor.untyped_storage() in self._reached or not tensor.untyped_storage().resizable()
        )


def breaks_in_body(
    operator: Any, args: tuple[Any, ...], keywords: dict[str, Any], moving: list[Tensor]
) -> list[dict[int, str]]:
    """``Unwatched.breaks_behind`` for each result of a custom ``operator``, and then for each operand.

    Only what the operands ``moving`` reach counts. Torch's random numbers stay as they were.
    """
    operands = tensors_among((*args, *keywords.values()))
    with bare_operators(), drawing_from_states(random_states(moving[0].device)):
        copies = {id(operand): _copy_for_trial(operand) for operand in operands}
        args, keywords = tree_map(lambda value: copies.get(id(value), value), (args, keywords))
        trial = _Trial([copies[id(tensor)] for tensor in moving])
        with trial.watching():
            results = tensors_among([operator(*args, **keywords)])
        tensors = [*results, *[copies[id(operand)] for operand in operands]]
        return [trial.breaks_behind([tensor]) for tensor in tensors]


def _copy_for_trial(tensor: Tensor) -> Tensor:
    """A copy of ``tensor``. If it has no values of its own, as in a trace, some are made up."""
    values = at_level(tensor, 0)
    if holds_data(values) and values.shape == tensor.shape:
        return values.detach().clone()
    copy = torch.zeros([int(size) for size in tensor.shape], dtype=tensor.dtype, device=tensor.device)
    return copy.uniform_(0.25, 0.75) if is_inexact(copy) else copy
