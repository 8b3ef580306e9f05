"""Functions of more paths than fit in memory at once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torch_tensor0.ops._torch_internals import (
    is_differentiated,
    is_plain,
    transforms_active,
    tree_leaves,
    tree_map,
)

# A mean is taken over runs of this many paths whatever the budget, so the budget cannot change its bits.
_PATHS_PER_MEAN = 1 << 22


class Estimate(NamedTuple):
    """A Monte Carlo mean and its standard error."""

    mean: Tensor
    stderr: Tensor


def _room_for(count: int, part: Tensor, axis: int) -> Tensor:
    shape = (*part.shape[:axis], count, *part.shape[axis + 1 :])
    try:
        return part.new_empty(shape)
    except RuntimeError:
        raise torch.OutOfMemoryError(
            f"could not allocate a {part.dtype} tensor of shape {shape} on {part.device}. "
            "Ask for fewer paths, or use expectation."
        ) from None


def in_chunks(draw: Callable[[int, int], Any], count: int, first: int, size: int, axis: int) -> Any:
    """``draw(count, first)``, made ``size`` paths at a time. Its tensors have their paths along ``axis``."""
    # Autograd would keep every chunk alive; recomputing keeps one. torch.func cannot recompute.
    recompute = torch.is_grad_enabled() and not transforms_active()
    pieces, whole = [], None
    for done in range(0, count, size):
        length = min(size, count - done)
        piece = (
            checkpoint(draw, length, first + done, use_reentrant=False)
            if recompute
            else draw(length, first + done)
        )
        parts = tree_leaves(piece)
        if done == 0 and all(is_plain(part) for part in parts):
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


def check_path_axis(result: Any, array: type, axis: int, count: int) -> Any:
    shape = getattr(result, "shape", ()) if isinstance(result, array) else None
    if shape is None or len(shape) <= axis or shape[axis] != count:
        found = type(result).__name__ if shape is None else f"shape {tuple(shape)}"
        raise ValueError(
            f"f must return tensors that keep the {count} paths it was given on axis {axis}, got {found}."
        )
    return result


def check_one_value(values: Any, array: type) -> Any:
    if not isinstance(values, array):
        raise TypeError(
            f"expectation: f must return one tensor, got {type(values).__name__}. Use stack(values, -1)."
        )
    return values


class Chunks(NamedTuple):
    """``f`` of the paths that ``draw(count, first)`` gives, ``size`` at a time. Paths run along ``axis``."""

    f: Callable[[Any], Any]
    draw: Callable[[int, int], Any]
    size: int
    axis: int

    def map(self, count: int, first: int, total: int) -> Any:
        """The results for ``count`` paths, which are part of ``total`` in all."""
        if total <= self.size:
            return self._apply(count, first)
        return in_chunks(self._apply, count, first, self.size, self.axis)

    def estimate(self, count: int, first: int, dtype: torch.dtype) -> Estimate:
        runs = []
        for start in range(first, first + count, _PATHS_PER_MEAN):
            length = min(_PATHS_PER_MEAN, first + count - start)
            values = check_one_value(self.map(length, start, count), Tensor)
            if not (values.is_floating_point() or values.is_complex()):
                values = values.to(dtype)
            runs.append((length / count, *torch.var_mean(values, self.axis, correction=0)))
        _, variance, mean = runs[0]
        if len(runs) > 1:
            mean = torch.stack([share * part for share, _, part in runs]).sum(0)
            variance = torch.stack(
                [share * (spread + (part - mean).abs() ** 2) for share, spread, part in runs]
            ).sum(0)
        return Estimate(mean, (variance / (count - 1)).sqrt())

    def _apply(self, count: int, first: int) -> Any:
        return tree_map(
            lambda result: check_path_axis(result, Tensor, self.axis, count), self.f(self.draw(count, first))
        )
