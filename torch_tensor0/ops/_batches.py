"""Running code that reads values inside the transforms of ``torch.func``."""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_tensor0.ops._modes import unwrapped
from torch_tensor0.ops._private import needs


@needs(
    "torch._C._functorch.is_batchedtensor",
    "torch._C._functorch.maybe_get_level",
    "torch._C._functorch.maybe_get_bdim",
    "torch._C._functorch.get_unwrapped",
    "torch._C._functorch._add_batch_dim",
    feature="derivatives of the Krylov solvers",
)
def for_each_member(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """``function`` of the detached ``tensor``. Under ``vmap``, it is called for one member at a time."""
    functorch = torch._C._functorch
    bare = unwrapped(tensor)
    if not functorch.is_batchedtensor(bare):
        return function(bare.detach())
    members = functorch.get_unwrapped(bare).unbind(functorch.maybe_get_bdim(bare))
    results = torch.stack([for_each_member(function, member) for member in members])
    return functorch._add_batch_dim(unwrapped(results), 0, functorch.maybe_get_level(bare))
