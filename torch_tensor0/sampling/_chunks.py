"""Functions of more paths than fit in memory at once."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.ops._library import native
from torch_tensor0.ops._modes import is_differentiated, is_real_tensor, transforms_active
from torch_tensor0.ops._pytrees import tree_leaves, tree_map
from torch_tensor0.ops._watching import is_traced
from torch_tensor0.sampling._payoffs import result_by_path
from torch_tensor0.sampling._replay import Recorder


def _room_for(count: int, part: Tensor, axis: int) -> Tensor:
    shape = (*part.shape[:axis], count, *part.shape[axis + 1 :])
    if not part.is_cpu or math.prod(shape) * part.itemsize <= native.HOST_MEMORY_BYTES:
        with suppress(RuntimeError):
            return part.new_empty(shape)
    raise torch.OutOfMemoryError(
        f"could not allocate a {part.dtype} tensor of shape {shape} on {part.device}. "
        "Ask for fewer paths, or use expectation."
    )


def in_chunks(draw: Callable[[int, int], Any], count: int, first: int, size: int, axis: int) -> Any:
    """``draw(count, first)``, made ``size`` paths at a time. Its tensors have their paths along ``axis``."""
    # Autograd would keep every chunk alive; recomputing keeps one. torch.func cannot recompute.
    may_recompute = torch.is_grad_enabled() and not transforms_active()
    is_compiling = torch.compiler.is_compiling()
    recorder = Recorder() if may_recompute and not is_traced() else None
    pieces, whole = [], None
    for done in range(0, count, size):
        length = min(size, count - done)
        if recorder is not None:
            piece = recorder(draw, length, first + done)
        elif may_recompute and is_compiling:  # What is run again is then a graph, and not Python.
            piece = checkpoint(draw, length, first + done, use_reentrant=False)
        else:
            piece = draw(length, first + done)
        parts = tree_leaves(piece)
        if recorder is not None and not any(part.requires_grad for part in parts):
            recorder = None
        forms = [(*part.shape[:axis], *part.shape[axis + 1 :], part.dtype) for part in parts]
        if done == 0:
            first_forms = forms
        elif forms != first_forms:
            raise ValueError(
                f"f must give each path the same shape and dtype in every chunk, but gave {first_forms} and "
                f"then {forms}. If the paths end at a horizon, give max_events."
            )
        if done == 0 and all(is_real_tensor(part) for part in parts):
            whole = tree_map(lambda part: _room_for(count, part, axis), piece)
            # Autograd must join the pieces itself, but an absurd count has now failed without a long wait.
            whole = None if is_differentiated(parts) else whole
        if whole is None:
            pieces.append(tree_map(torch.clone, piece))  # A view would keep its whole chunk alive too.
        else:
            for index, target in enumerate(tree_leaves(whole)):
                target.narrow(axis, done, length).copy_(parts[index])
        del piece, parts
    return tree_map(lambda *parts: torch.cat(parts, axis), *pieces) if whole is None else whole


class Chunks(NamedTuple):
    """``f`` of the paths that ``draw(count, first)`` gives, ``size`` at a time. Paths run along ``axis``.

    ``draw`` gives a list: the paths, and then any other tensors, which are passed along with the result.
    Without an ``f``, it gives the result in place of the paths.
    """

    f: Callable[[Any], Any] | None
    draw: Callable[[int, int], list[Any]]
    size: int
    axis: int
    has_tripwire: bool = False  # The first other tensor is a ``tripwire`` for each path.

    def map(self, count: int, first: int, total: int) -> list[Any]:
        """The results for ``count`` paths, which are part of ``total`` in all."""
        if total <= self.size or count == 0:
            return self.apply(count, first)
        return in_chunks(self.apply, count, first, self.size, self.axis)

    def apply(self, count: int, first: int) -> list[Any]:
        """The results for ``count`` paths, as one chunk."""
        paths, *others = self.draw(count, first)
        return [paths if self.f is None else result_by_path(self.f, paths, self.axis, count, Tensor), *others]


def room_in(budget: int, batch: torch.Size, dtype: torch.dtype) -> int:
    """The values that each member of a batch may hold at once, beside what the operators take."""
    # The operators get a quarter, for a tape or a long transform. An eighth is for tables and rounding.
    return budget // 8 * 5 // (max(batch.numel(), 1) * dtype.itemsize)


def within_budget(
    sample: Callable[[Draw], list[Tensor]], draw: Draw, batch: torch.Size, scratch: int, stored: int
) -> list[Tensor]:
    """``sample(draw)``, for as many paths at a time as fit with ``scratch`` and ``stored`` values each."""
    own, room = max(draw.budget // 4, 1), room_in(draw.budget, batch, draw.dtype)

    def chunk(count: int, first: int) -> list[Tensor]:
        return sample(draw._replace(m=count, first_path=first, budget=own))

    if draw.m * scratch <= room or draw.m <= 1:
        return chunk(draw.m, draw.first_path)
    return in_chunks(chunk, draw.m, draw.first_path, max(room // (scratch + stored), 1), min(len(batch), 1))
