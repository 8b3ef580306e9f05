"""Arguments for the second call, whose values and cotangents a function was not written for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Their slopes are not finite where this argument is 0.
_POLES = {
    **dict.fromkeys(("sqrt", "rsqrt", "log", "log2", "log10", "reciprocal", "rdiv"), 0),
    **dict.fromkeys(("div", "truediv"), 1),
}


def guarded(name: str, args: tuple[Any, ...], may_be_flipped: Callable[[Tensor], bool]) -> tuple[Any, ...]:
    """The arguments to give the function ``name`` in place of ``args``."""
    if name in _POLES or (name == "pow" and isinstance(args[-1], float) and args[-1] < 1):
        return _still_at_poles(args, _POLES.get(name, 0))

    def within(index: Any, lowest: int, length: int) -> Any:
        """A flip may cross the end of a table that no path ever does, as that of ``(u * n).long()``."""
        is_index = isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64)
        return index.clamp(lowest, length - 1) if is_index and may_be_flipped(index) else index

    if name in ("gather", "index_select") and len(args) == 3:
        return *args[:2], within(args[2], 0, args[0].shape[args[1]])
    if name == "getitem":
        table, indices = args[0], list(args[1]) if isinstance(args[1], tuple) else [args[1]]
        taken = [_axes_taken(index) for index in indices]
        axis = 0
        for place, index in enumerate(indices):
            if isinstance(index, Tensor) and axis < table.dim():
                indices[place] = within(index, -table.shape[axis], table.shape[axis])
            axis += table.dim() - sum(taken) if index is Ellipsis else taken[place]
        return table, tuple(indices) if isinstance(args[1], tuple) else indices[0]
    return args


def _axes_taken(index: Any) -> int:
    if isinstance(index, Tensor) and index.dtype == torch.bool:
        return index.dim()
    return 0 if index is None or index is Ellipsis else 1


def _still_at_poles(args: tuple[Any, ...], place: int) -> tuple[Any, ...]:
    """``args``, without slopes where ``args[place]`` is 0.

    A gap far from its window gets a cotangent of 0, which an infinite slope would turn into NaN.
    """
    if place >= len(args) or not isinstance(args[place], Tensor):
        return args
    is_regular = args[place] != 0

    def still(value: Any) -> Any:
        # A scalar is left alone, since it would change the dtype of the result if it had axes.
        return value.where(is_regular, value.detach()) if isinstance(value, Tensor) and value.dim() else value

    return tuple(map(still, args))
