"""Draws events until every path has passed a horizon."""

import math
from collections.abc import Callable

from torch import Tensor

# Float32 counts exactly up to here.
MAX_EVENTS = 2**24 - 2
_FIRST_EVENTS = 16


def largest(counts: Tensor) -> int:
    return max(int(counts.max()), 0) if counts.numel() else 0


def extend_until_past(scan: Callable[[int], tuple[Tensor, Tensor]]) -> Tensor:
    """``scan(count)`` gives a result, and each path's time after ``count`` events as a share of its horizon.

    A path is a function of its key, so a longer scan continues the same paths and never draws them anew.
    """
    count = _FIRST_EVENTS
    while True:
        result, progress = scan(count)
        # NaN is out of its domain, and has nothing to wait for.
        behind = progress[progress <= 1].double()
        if not len(behind):
            return result
        needed = count / max(behind.mean().item(), 1 / MAX_EVENTS)
        if count >= MAX_EVENTS or (needed >= MAX_EVENTS and count >= 256 * _FIRST_EVENTS):
            raise ValueError(
                f"A path has not reached its horizon after {count} events, and may have at most "
                f"{MAX_EVENTS}. "
                "Shorten the horizon, or lengthen the waits."
            )
        count = min(math.ceil(needed + 6 * math.sqrt(needed)), 256 * count, MAX_EVENTS)
