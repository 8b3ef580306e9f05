"""Calls a user's function of the paths, and checks that it gives one result for each path.

Everything here takes torch's tensors or JAX's arrays.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from torch_tensor0.engine.tracing._formula import UNSUITED
from torch_tensor0.ops._pytrees import tree_leaves, tree_map


def result_by_path(
    f: Callable[[Any], Any], paths: Any, axis: int, count: int, array: type, leaves_of: Any = tree_leaves
) -> Any:
    """``f(paths)``, whose arrays must have the ``count`` paths along ``axis``, and along no other."""
    result = f(paths)
    parts: list[Any] = [result] if isinstance(result, array) else leaves_of(result)
    for part in parts:
        shape = getattr(part, "shape", ()) if isinstance(part, array) else None
        if shape is None or len(shape) <= axis or shape[axis] != count:
            found = type(part).__name__ if shape is None else f"shape {tuple(shape)}"
            raise ValueError(
                f"f must return tensors that keep the {count} paths it was given on axis {axis}, got {found}."
            )
    given = [paths] if isinstance(paths, array) else leaves_of(paths)
    if count > 1 and _has_lookalike([*parts, *given], axis):
        fewer, trial = _on_fewer_paths(f, paths, axis, count)
        for part, smaller in zip(parts, leaves_of(trial), strict=False):
            _check_only_axis_follows(part.shape, getattr(smaller, "shape", ()), axis, fewer)
    return result


def _has_lookalike(arrays: list[Any], axis: int) -> bool:
    """Whether another axis is as long as that of the paths, so that shapes cannot tell them apart."""
    for array in arrays:
        shape = tuple(array.shape)
        if shape[axis] in shape[:axis] + shape[axis + 1 :]:
            return True
    return False


def _on_fewer_paths(f: Callable[[Any], Any], paths: Any, axis: int, count: int) -> tuple[int, Any]:
    """A smaller number of paths and ``f`` of that many, or nothing if ``f`` cannot take fewer."""

    def first(fewer: int) -> Any:
        return tree_map(lambda part: part[(*[slice(None)] * axis, slice(fewer))], paths)

    few = [2] if count > 2 else []  # One path would broadcast against anything.
    if torch.compiler.is_compiling():  # A trace cannot recover from an error.
        return (2, f(first(2))) if few else (count, ())
    # No paths at all come first, as they leave alone whatever f counts or collects.
    for fewer in (0, *few):
        with suppress(*UNSUITED, ArithmeticError):
            return fewer, f(first(fewer))
    return count, ()


def _check_only_axis_follows(shape: Any, smaller: Any, axis: int, fewer: int) -> None:
    if len(shape) != len(smaller):
        return
    count = shape[axis]
    found = f"shape {tuple(shape)} for {count} paths and {tuple(smaller)} for {fewer}"
    if smaller[axis] == count:
        raise ValueError(f"f must keep the paths that it is given on axis {axis}, but gave {found}.")
    if any(shape[other] == count and smaller[other] == fewer for other in range(len(shape)) if other != axis):
        raise ValueError(
            f"f pairs every path with every other: it gave {found}. A factor of shape (m, 1) may have met "
            "one of shape (m,): index both alike, as in x[:, 0]."
        )
