"""The grid points that a call stores: by their numbers in ``at``, or by their times in ``at_times``."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from torch_tensor0.engine.tracing._domain import may_check
from torch_tensor0.modelling._definition import Definition
from torch_tensor0.modelling._source import nan_unless
from torch_tensor0.modelling._values import Values
from torch_tensor0.ops._arguments import as_int, constant
from torch_tensor0.ops._modes import unwrapped

# A time may have been rounded to float32 a few times, whatever the dtype of the process.
_ROUNDING = 4 * torch.finfo(torch.float32).eps
# What is left of a time of 0 that was computed, as a share of the horizon.
_RESIDUE = 1e-15


class Located(NamedTuple):
    """Points whose numbers only the device knows. All points are stored, and these are picked from them."""

    points: Tensor
    is_on_grid: Tensor

    def picked(self, output: Tensor) -> Tensor:
        return output.index_select(-1, self.points) * nan_unless(self.is_on_grid).to(output.dtype)


# None stands for all the points.
Selection: TypeAlias = list[int] | Located | None


def _entries(given: Any) -> list[Any]:
    """The entries of one value or of several, in Python's own types."""
    listed = given.tolist() if hasattr(given, "tolist") else given
    entries = listed if isinstance(listed, Sequence) and not isinstance(listed, str) else [listed]
    return [entry.tolist() if hasattr(entry, "tolist") else entry for entry in entries]


def point_numbers(at: Any) -> list[int]:
    if type(at) is list and all([type(entry) is int for entry in at]):  # The usual case, quickly.
        return at
    entries = _entries(at)
    is_byte_mask = isinstance(at, Tensor) and at.dtype == torch.uint8
    for entry in entries:
        if isinstance(entry, float):
            raise TypeError(
                f"each entry of at must be an integer, the number of a grid point; got {entry!r}. "
                "For times on the grid, use at_times."
            )
        if isinstance(entry, bool) or is_byte_mask:
            raise TypeError(
                f"each entry of at must be an integer, the number of a grid point; got the mask {at!r}. "
                "Pass the positions of its true entries, or their times as at_times."
            )
    return [as_int("each entry of at", entry) for entry in entries]


def point_times(at_times: Any) -> list[float]:
    entries = _entries(at_times)
    for entry in entries:
        if isinstance(entry, bool) or not isinstance(entry, (int, float, numbers.Real)):
            raise TypeError(f"each entry of at_times must be a number, got {entry!r}.")
    return [float(entry) for entry in entries]


def _columns(definition: Definition, at: Any) -> list[int]:
    """The points that ``at`` names, counted from 0."""
    n = definition.n
    if definition.grid.has_horizon:
        raise ValueError(
            f"{definition.model.__name__}: at={at!r} needs a fixed number of entries. Give n instead of "
            "t_max."
        )
    columns = []
    for point in point_numbers(at):
        if not -n <= point < n:
            raise ValueError(f"at holds {point}, but the grid has {n} points. Use {-n} to {n - 1}.")
        columns.append(point % n)
    return columns


def selection_of(definition: Definition, values: Values, at: Any, at_times: Any) -> Selection:
    """The points that a call's ``at`` or ``at_times`` names."""
    if at_times is None:
        return None if at is None else _columns(definition, at)
    owner = values.owner
    if at is not None:
        raise ValueError(f"{owner}: give at or at_times, but not both; got {at!r} and {at_times!r}.")
    if definition.grid.counts_events:
        raise ValueError(
            f"{owner}: its entries are events at random times, so there is no grid for at_times="
            f"{at_times!r}. Choose events by their numbers, with at."
        )
    grid = definition.grid.times(values)
    if isinstance(at_times, Tensor) and not at_times.is_complex() and at_times.dtype != torch.bool:
        if at_times.requires_grad and torch.is_grad_enabled() and not grid.requires_grad:
            raise NotImplementedError(
                f"{owner}: at_times only names grid points, so it has no derivative. Differentiate t or "
                "times instead."
            )
        if at_times.dim() > 1:
            raise ValueError(f"{owner}: at_times must have one axis, got shape {tuple(at_times.shape)}.")
        wanted = at_times.detach().reshape(-1).to(values.device, torch.float64)
    else:
        wanted = constant(point_times(at_times), torch.float64, values.device)
    if not grid.numel():  # An empty batch.
        return [0] * len(wanted)
    grids = grid.detach().double().reshape(-1, values.n)
    before, after, nearest, is_near = _neighbours(grids, wanted)
    is_shared = nearest == nearest[0]
    if torch.compiler.is_compiling() or not may_check(unwrapped(is_near)):
        return Located(nearest[0], (is_near & is_shared).all(0))

    points, is_valid = torch.stack([nearest[0], (is_near & is_shared).all(0)]).tolist()
    if all(is_valid):
        return points
    entry = is_valid.index(0)
    time = wanted.tolist()[entry]
    if all(found := is_near[:, entry].tolist()):
        raise ValueError(
            f"{owner}: at_times holds {time:.9g}, which is point {points[entry]} of one grid in the batch "
            "and another point of another. Sample each grid on its own, or use at."
        )
    member = found.index(False)
    around = grids[member, torch.stack([before[member, entry], after[member, entry]])].tolist()
    raise ValueError(
        f"{owner}: at_times holds {time:.9g}, which is not on the grid. The nearest times are "
        f"{around[0]:.7g} and {around[1]:.7g}. Choose one, or build the process with a grid that has it."
    )


def _neighbours(grids: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For each grid and time: the points before and after it, the nearer one, and whether that is it."""
    direction = torch.where(grids[:, -1:] < grids[:, :1], -1.0, 1.0)
    grids, wanted = direction * grids, direction * wanted
    last = grids.shape[-1] - 1
    after = torch.searchsorted(grids.contiguous(), wanted).clamp(min(1, last), last)
    before = (after - 1).clamp(min=0)
    early, late = grids.gather(-1, before), grids.gather(-1, after)
    nearest = before.where(wanted - early <= late - wanted, after)
    reached = grids.gather(-1, nearest)
    tolerance = _ROUNDING * (reached.abs() + grids[:, :1].abs()) + _RESIDUE * grids[:, -1:].abs()
    if last:
        tolerance = tolerance.minimum((late - early) / 4)
    return before, after, nearest, (wanted - reached).abs() <= tolerance
