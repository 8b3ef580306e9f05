"""Reading autograd's graph."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.ops._private import needs

_COLUMNS = "the speed of Jacobians with many rows"


def steps_behind(results: Sequence[Tensor]) -> Iterator[Any]:
    """Each node of the graph of ``results`` once, depth first."""
    seen = set()
    pending: list[Any] = [result.grad_fn for result in reversed(results)]
    while pending:
        step = pending.pop()
        if step is not None and step not in seen:
            seen.add(step)
            yield step
            pending += [earlier for earlier, _ in reversed(step.next_functions)]


def is_foreign(step: Any) -> bool:
    """Whether the node ``step`` is that of an ``autograd.Function`` from outside this package."""
    if not isinstance(step, torch.autograd.function.BackwardCFunction):
        return False
    return not getattr(step, "_forward_cls", step).__module__.startswith("torch_tensor0.")


@needs("torch._C._will_engine_execute_node", feature=_COLUMNS, otherwise=lambda step: True)
def is_awaited(step: Any) -> bool:
    """Whether the backward pass that is running has a use for the gradient that goes to the node ``step``."""
    try:
        return torch._C._will_engine_execute_node(step)
    except RuntimeError:  # It is a leaf that autograd.grad was asked for.
        return True
