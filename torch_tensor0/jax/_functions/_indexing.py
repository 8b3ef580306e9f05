"""JAX's gathers, scatters and dynamic slices in torch, each as positions in a flat array and a use of them.

Positions that come from fixed indices are so computed once, and a kernel only sees entries move. The position
-1 is outside the array: reading it gives a fill value, and a write to it is dropped.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Axes = tuple[int, ...]
# How each scatter combines the entry that is there with its update.
COMBINATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "scatter": lambda old, new: new,
    "scatter-add": torch.add,
    "scatter-sub": torch.sub,
    "scatter-mul": torch.mul,
    "scatter-min": torch.minimum,
    "scatter-max": torch.maximum,
}


class Windows(NamedTuple):
    """The blocks of an array that a gather reads or a scatter writes, in the terms of ``jax.lax.gather``."""

    shape: Axes  # Of the array.
    sizes: Axes  # Of a block, on each axis of the array.
    dropped: Axes  # The axes of a block that the result lacks.
    offset_dims: Axes  # Where the result has the other axes of a block.
    start_index_map: Axes  # The axis of the array that each entry of an index refers to.
    batching: tuple[tuple[int, int], ...] = ()  # Axes of the array and of the indices that run together.
    is_clipped: bool = True  # A block that sticks out is moved inside. Otherwise it is outside as a whole.


def slice_windows(shape: Axes, sizes: Axes) -> Windows:
    """The one block of a dynamic slice."""
    axes = tuple(range(len(shape)))
    return Windows(shape, sizes, (), axes, axes)


def gather_windows(shape: Axes, numbers: Any, sizes: Axes, is_clipped: bool) -> Windows:
    """The blocks of a gather with JAX's dimension ``numbers``."""
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    batching = tuple(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True))
    return Windows(shape, sizes, dropped, numbers.offset_dims, numbers.start_index_map, batching, is_clipped)


def scatter_windows(shape: Axes, numbers: Any, updates: Axes, is_clipped: bool) -> Windows:
    """The blocks of a scatter with JAX's dimension ``numbers``, whose updates have the shape ``updates``."""
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    lengths = (updates[axis] for axis in numbers.update_window_dims)
    sizes = tuple(1 if axis in dropped else next(lengths) for axis in range(len(shape)))
    batching = tuple(zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True))
    indexed = numbers.scatter_dims_to_operand_dims
    return Windows(shape, sizes, dropped, numbers.update_window_dims, indexed, batching, is_clipped)


def _counting(length: int, axis: int, rank: int, like: Tensor) -> Tensor:
    """0 to ``length - 1`` along ``axis``, in a tensor with ``rank`` axes."""
    return torch.arange(length, device=like.device).reshape([-1 if i == axis else 1 for i in range(rank)])


def positions(indices: Tensor, *, windows: Windows) -> Tensor:
    """The position of each entry of the blocks that start at ``indices``, whose last axis is one index."""
    shape, sizes = windows.shape, windows.sizes
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    kept = [axis for axis in range(len(shape)) if axis not in windows.dropped]
    outer = indices.dim() - 1
    rank = outer + len(kept)
    indices = indices.reshape(*indices.shape[:-1], *[1] * len(kept), indices.shape[-1])
    found = indices.new_zeros(indices.shape[:-1])
    is_inside = torch.ones_like(found, dtype=torch.bool)
    for axis, start in zip(windows.start_index_map, indices.unbind(-1), strict=True):
        moved = start.clamp(0, shape[axis] - sizes[axis])
        found = found + moved * strides[axis]
        is_inside = is_inside & (moved == start)
    for axis, of_indices in windows.batching:
        found = found + _counting(shape[axis], of_indices, rank, indices) * strides[axis]
    for place, axis in enumerate(kept, outer):
        if sizes[axis] != 1:
            found = found + _counting(sizes[axis], place, rank, indices) * strides[axis]
    found = found if windows.is_clipped else found.where(is_inside, -1)
    return found.movedim(tuple(range(outer, rank)), windows.offset_dims)


def take(x: Tensor, places: Tensor) -> Tensor:
    """The entries of ``x`` at ``places``, which are all inside."""
    return x.reshape(-1)[places.reshape(-1)].reshape(places.shape)


def put(x: Tensor, updates: Tensor, places: Tensor, *, how: str) -> Tensor:
    """``x`` with ``updates`` at ``places``, which the function computes."""
    flat = x.reshape(-1)
    numbers = torch.arange(len(flat), device=x.device)
    for place, update in zip(places.reshape(-1), updates.reshape(-1), strict=True):
        flat = COMBINATIONS[how](flat, update).where(numbers == place, flat)
    return flat.reshape(x.shape)


def put_at(x: Tensor, updates: Tensor, *, places: Sequence[int], how: str) -> Tensor:
    """``x`` with ``updates`` at the fixed ``places``. Each round updates a place at most once."""
    flat, updates = x.reshape(-1), updates.reshape(-1)
    waiting = {number: place for number, place in enumerate(places) if place >= 0}
    while waiting:
        first_at = {place: number for number, place in reversed(waiting.items())}
        combined = COMBINATIONS[how](flat[list(first_at)], updates[list(first_at.values())])
        sources = list(range(len(flat)))
        for source, (place, number) in enumerate(first_at.items(), len(flat)):
            sources[place] = source
            del waiting[number]
        flat = torch.cat([flat, combined])[sources]
    return flat.reshape(x.shape)


def search(table: Tensor, x: Tensor, *, side: str, shape: Axes) -> Tensor:
    """Where ``x`` belongs in a rising ``table``, or in its rows, on the first axis of ``shape``."""
    if table.dim() == 1:
        return torch.searchsorted(table.contiguous(), x.contiguous(), side=side)
    rows, sought = table.unsqueeze(1), x.expand(shape).reshape(len(table), -1, 1)
    is_later = rows > sought if side == "right" else rows >= sought
    return (table.shape[1] - is_later.sum(-1)).reshape(shape)
