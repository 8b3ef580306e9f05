"""Draws events until every path has passed a horizon."""

import math
from collections.abc import Callable

from torch import Tensor

MAX_EVENTS = 2**24 - 2
# After this many events, float32 times are about 1% of a mean wait apart. With more, waits lose their law.
MAX_FLOAT32_EVENTS = 2**17
_FIRST_EVENTS = 16


def largest(counts: Tensor) -> int:
    return max(int(counts.max()), 0) if counts.numel() else 0


def extend_until_past(scan: Callable[[int], tuple[Tensor, Tensor]], enough: int = MAX_EVENTS + 1) -> Tensor:
    """The result of ``scan`` for a count of events with which every path has passed its horizon.

    ``scan(count)`` gives a result, and each path's time after ``count`` events as a share of its horizon.
    A path is a function of its key, so a longer scan continues the same paths and never draws them anew.
    A scan of ``enough`` events is the last, wherever its paths are.
    """
    count = _FIRST_EVENTS
    while True:
        result, progress = scan(count)
        # NaN is out of its domain, and has nothing to wait for.
        behind = progress[progress <= 1].double()
        if not len(behind) or count >= enough:
            return result
        needed = count / max(behind.mean().item(), 1 / MAX_EVENTS)
        if count >= MAX_EVENTS or (needed >= MAX_EVENTS and count >= 256 * _FIRST_EVENTS):
            raise ValueError(
                f"A path has not reached its horizon after {count} events, and may have at most "
                f"{MAX_EVENTS}. Shorten the horizon, or lengthen the waits."
            )
        count = min(math.ceil(needed + 6 * math.sqrt(needed)), 256 * count, MAX_EVENTS, enough)
