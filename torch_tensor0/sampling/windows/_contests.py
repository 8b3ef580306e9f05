"""Extremes and orders as contests between two entries at a time, each of which has one gap."""

from collections.abc import Callable

import torch
from torch import Tensor

# From the values of the earlier and the later entrants, and what each carries, to the same for the winners.
Contest = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
# An order among more entries than this has too many pairs.
MOST_SORTED = 32


def knockout(contest: Contest, values: Tensor, carried: Tensor) -> Tensor:
    """What the winner along the last axis carries. Neighbours meet first."""
    while (count := values.shape[-1]) > 1:
        earlier, later, spare = slice(0, count - 1, 2), slice(1, count, 2), slice(count - count % 2, count)
        winners = contest(
            values[..., earlier], values[..., later], carried[..., earlier], carried[..., later]
        )
        values = torch.cat([winners[0], values[..., spare]], -1)
        carried = torch.cat([winners[1], carried[..., spare]], -1)
    return carried[..., 0]


def running(contest: Contest, values: Tensor, carried: Tensor) -> Tensor:
    """What the winner so far carries, at each place along the last axis."""
    reach = 1
    while reach < values.shape[-1]:
        winners = contest(
            values[..., :-reach], values[..., reach:], carried[..., :-reach], carried[..., reach:]
        )
        values = torch.cat([values[..., :reach], winners[0]], -1)
        carried = torch.cat([carried[..., :reach], winners[1]], -1)
        reach *= 2
    return carried


def pairs_of(values: Tensor) -> tuple[Tensor, Tensor]:
    """The earlier and the later place of every pair along the last axis."""
    count = values.shape[-1]
    if count > MOST_SORTED:
        raise NotImplementedError(f" among more than {MOST_SORTED} entries")
    earlier, later = torch.triu_indices(count, count, 1, device=values.device)
    return earlier, later


def reduced_last(x: Tensor, dim: int | tuple[int, ...] | list[int] | None) -> Tensor:
    """``x`` with the axes ``dim`` as one last axis. None or no axes stand for all, as in torch."""
    dims = [dim] if isinstance(dim, int) else list(dim or ())
    if not dims or x.dim() == 0:
        return x.reshape(-1)
    return x.movedim(dims, list(range(-len(dims), 0))).flatten(-len(dims))
