"""What autograd remembers of a tensor: its base, its writes, and the step that made it."""

from typing import Any

import torch

from torch_tensor0.ops._modes import is_real_tensor
from torch_tensor0.ops._private import needs


@needs("torch.Tensor._base", feature="views as parameters, and derivatives of a mean across jumps")
def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that ``tensor`` is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def operand_behind(result: torch.Tensor, step: str, place: int = 0) -> torch.Tensor | None:
    """The operand at ``place`` of the ``step``, such as ``"Mul"``, that autograd recorded for ``result``.

    None unless that operand needs a gradient, and is a leaf or was taken from one by indexing.
    """
    if not is_real_tensor(result) or result.grad_fn is None or result.grad_fn.name() != f"{step}Backward0":
        return None
    with torch.enable_grad():
        return _indexed_leaf(*result.grad_fn.next_functions[place])


@needs(
    "torch._C._functions.SelectBackward0._saved_index",
    "torch._C._functions.SliceBackward0._saved_dim",
    "torch._C._functions.SliceBackward0._saved_start",
    "torch._C._functions.SliceBackward0._saved_end",
    "torch._C._functions.SliceBackward0._saved_step",
    feature="gradients of laws that compute their own parameters",
)
def _indexed_leaf(node: Any, output: int) -> torch.Tensor | None:
    def signed(index: int) -> int:
        return index - 2**64 if index >= 2**63 else index

    if hasattr(node, "variable"):
        return node.variable
    kind = "" if node is None else node.name().removesuffix("Backward0")
    source = _indexed_leaf(*node.next_functions[0]) if kind in ("Select", "Unbind", "Slice") else None
    if source is None:
        return None
    axis = signed(node._saved_dim)
    if kind == "Slice":
        return torch.ops.aten.slice(
            source, axis, signed(node._saved_start), signed(node._saved_end), node._saved_step
        )
    return source.select(axis, signed(node._saved_index) if kind == "Select" else output)


@needs("torch.Tensor._version", feature="noticing writes to a tensor")
def write_count(tensor: torch.Tensor) -> int:
    return tensor._version
