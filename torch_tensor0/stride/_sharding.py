"""The ``DTensor`` rules of the stride operators: a batch axis may be sharded, but not the last one."""

from functools import partial
from typing import Any

from torch_tensor0.ops._dtensor import register_sharding
from torch_tensor0.stride._operators import ACCUMULATE, BLOCK_MATMUL, COPY, DOT, REDUCE, UPDATE


def _choices(operator: Any, storages: int, *given: Any) -> list[tuple[list[Any], list[Any]]]:
    """The placements that ``operator`` accepts. A coefficient follows the batch if it has its shape."""
    from torch.distributed.tensor import Replicate, Shard  # It is slow to import.

    batch, own_axes = tuple(given[0].shape[:-1]), int(operator in (ACCUMULATE, REDUCE))

    def placed(axis: int | None) -> tuple[list[Any], list[Any]]:
        inputs: list[Any] = []
        for place, value in enumerate(given):
            if not hasattr(value, "placements"):
                inputs.append(None)
            else:
                follows = place < storages or tuple(value.shape[: value.ndim - own_axes]) == batch
                inputs.append(Shard(axis) if follows and axis is not None else Replicate())
        return [Replicate() if axis is None else Shard(axis)], inputs

    return [placed(axis) for axis in (None, *range(len(batch)))]


for _operator, _storages in (
    (COPY, 1),
    (UPDATE, 2),
    (ACCUMULATE, 1),
    (REDUCE, 1),
    (DOT, 2),
    (BLOCK_MATMUL, 2),
):
    register_sharding(_operator, partial(_choices, _operator, _storages), _storages)
