"""The one batch axis that a random operator's tensors may have, in front of the axes that they must have."""

from collections.abc import Callable, Sequence

from torch import Tensor


def batch_size(
    tensors: Sequence[Tensor], ranks: Sequence[int], axes: Sequence[int] | None = None
) -> int | None:
    """The length of the batch axis, if any tensor has one. With ``axes``, it follows that many others."""
    for tensor, rank, axis in zip(tensors, ranks, axes or [0] * len(ranks), strict=True):
        if tensor.dim() > rank + axis:
            return tensor.shape[axis]
    return None


def merge_mapped(
    count: int, tensors: Sequence[Tensor], dims: Sequence[int | None], ranks: Sequence[int]
) -> tuple[list[Tensor], Callable[[Tensor], Tensor]]:
    """The tensors with vmap's axis merged into the batch axis, and what parts the two again in a result."""
    moved = [t if dim is None else t.movedim(dim, 0) for t, dim in zip(tensors, dims, strict=True)]
    members = batch_size(moved, ranks, [dim is not None for dim in dims])
    if members is None:
        return moved, lambda result: result

    def merged(tensor: Tensor, rank: int, dim: int | None) -> Tensor:
        if tensor.dim() == rank:
            return tensor
        if dim is not None and tensor.dim() == rank + 1:
            tensor = tensor.unsqueeze(1)
        return tensor.expand(count, members, *[-1] * rank).flatten(0, 1)

    return list(map(merged, moved, ranks, dims)), lambda result: result.unflatten(0, (count, members))
