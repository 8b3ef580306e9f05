"""Narrows the window of each path to the noise that its own draws give a gap.

Paths with little noise form a narrow cluster, which may be too rare to show in any count of the gaps. So the
paths are drawn again with nudged draws (see ``engine.ir._nudges``), and the changes of a gap measure its
noise. That does not depend on where in the window the gap lies, so it adds no bias. With fewer than three
nudges, the noise would so often seem tiny that the second derivative of a jump would have wild outliers.

Randomness that cannot be nudged must not pass for none. It is replaced outright, which changes a gap by far
more than a nudge, or the gaps that rest on it are left out. Either way they keep their whole window.
"""

from collections.abc import Callable, Collection
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.engine.ir._nudges import NUDGE, NUDGES
from torch_tensor0.sampling.windows._gaps import GapKey, Placed, is_zero
from torch_tensor0.sampling.windows._passes import SamplingPass
from torch_tensor0.sampling.windows._pilot import Widths
from torch_tensor0.sampling.windows._watcher import Key, Watcher
from torch_tensor0.sampling.windows._widths import on_the_best_sides, relative_width

# A path's window is at most that of gaps with so many times its noise. Few ordinary ones are narrowed then.
_LEEWAY = 3.0
# An atom hides all the nudges of a gap, while rounding mostly hides only some. The gaps that hid all are
# taken for atoms if they are at least this many times as common as those that hid some.
_MOST_HIDDEN = 16
_HIDDEN_BY_CHANCE = 2  # So many that hid some are not counted, since the edge of an atom has a few.


class OwnNoise:
    """The noise of each of ``count`` paths. ``run(watcher, nudge)`` calls the user's functions on them.

    They are part of a mean over ``m`` paths.
    """

    def __init__(self, run: Callable[[Watcher, int], Any], count: int, m: Any, widths: Widths) -> None:
        self._run, self._count, self._widths = run, count, widths
        # Sobol points gain little in a rare cluster, and elsewhere a random width would spoil them.
        self._relative = relative_width(m, "independent")
        self._kinks: list[dict[GapKey, Tensor]] | None = None

    def of_jumps(self, gaps: dict[GapKey, Tensor], windows: dict[GapKey, Placed]) -> dict[GapKey, Placed]:
        """The ``windows`` of some decisions, with a ``limit`` for each entry of their ``gaps``."""
        nudged = self._nudged_gaps({site for site, _ in windows})
        return {key: self._limited(key, gaps[key], placed, nudged) for key, placed in windows.items()}

    def of_kink(self, key: GapKey, gap: Tensor, is_new: bool) -> Placed:
        """The window of a hinge, with the ``limit`` of each entry of its ``gap``. See ``Widths.of_kink``."""
        placed = self._widths.of_kink(self._count, key, gap, is_new)
        if self._kinks is None:
            self._kinks = self._nudged_gaps(None)
        return self._limited(key, gap.detach(), placed, self._kinks)

    def _nudged_gaps(self, keys: Collection[Key] | None) -> list[dict[GapKey, Tensor]]:
        found = []
        for nudge in NUDGES:
            watcher = SamplingPass(self._count, keys, is_nudged=True)
            try:
                with torch.no_grad():
                    self._run(watcher, nudge)
            except torch.OutOfMemoryError:
                raise
            except Exception:  # The price must still be given, and the gaps that it missed have no limit.
                pass
            finally:
                watcher.rewind_generators()
            found.append(watcher.gaps)
        return found

    def _limited(
        self, key: GapKey, gap: Tensor, placed: Placed, nudged: list[dict[GapKey, Tensor]]
    ) -> Placed:
        if placed.axis is None or any(key not in own or own[key].shape != gap.shape for own in nudged):
            return placed._replace(limit=torch.full_like(gap, torch.inf))
        changes = [own[key] - gap for own in nudged]
        is_near = gap.abs() < placed.beside(placed.window.above.maximum(placed.window.below))
        length = _past_rounding(changes, is_near, placed.axis)
        limit = length * (self._relative * (_LEEWAY / NUDGE / len(changes) ** 0.5))
        return placed._replace(limit=limit.nan_to_num(torch.inf, torch.inf))


def clear_of_atoms(placed: Placed, gap: Tensor) -> Placed:
    """``placed``, stopped short of each ``gap`` without noise. The other gaps may end there, as at a cap."""
    assert placed.axis is not None
    window, is_atom = placed.window, placed.limit == 0
    room_above, room_below = (
        side.where(is_atom & (side > 0), torch.inf).amin(placed.axis) for side in (gap, -gap)
    )
    above, below = on_the_best_sides(window.above.minimum(room_above), window.below.minimum(room_below))
    has_atom = window.has_atom_at_zero | is_zero(room_above.minimum(room_below))
    is_inside = (gap < placed.beside(window.above)) & (-gap < placed.beside(window.below))
    return placed._replace(
        window=window._replace(above=above, below=below, has_atom_at_zero=has_atom),
        has_lone_atom=(is_atom & is_inside).sum(placed.axis) == 1,
    )


def _past_rounding(changes: list[Tensor], is_near: Tensor, axis: int) -> Tensor:
    """How far the nudges move each gap: the norm of its ``changes``.

    If rounding hid all changes of a gap that ``is_near`` the boundary, it takes the least norm that was seen.
    """
    length = reduce(torch.hypot, changes)
    hid_all = is_near & (length == 0)
    hid_some = is_near & ~hid_all & reduce(torch.logical_or, [change == 0 for change in changes])
    in_part, in_full = hid_some.sum(axis, keepdim=True), hid_all.sum(axis, keepdim=True)
    is_rounding = _MOST_HIDDEN * (in_part - _HIDDEN_BY_CHANCE) > in_full
    least = length.where(hid_some, torch.inf).amin(axis, keepdim=True)
    return least.where(hid_all & is_rounding, length)
