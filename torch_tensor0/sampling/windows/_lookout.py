"""Shows the gaps of a run to ``_clusters``, chunk by chunk, and keeps the windows that this leaves."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.ops._modes import is_readable
from torch_tensor0.ops._watching import bare_operators
from torch_tensor0.sampling.windows._clusters import Tally
from torch_tensor0.sampling.windows._gaps import GapKey, Placed, tally_after

# A look costs about as much as a small chunk. The first comes after so many paths, and each later one when
# their number has grown by this share.
_FIRST_LOOK, _GROWTH = 1024, 0.5
# It comes sooner if so many gaps are waiting, from at least so many paths.
_MOST_GAPS, _FEWEST_PATHS = 1 << 17, 256


class Lookout:
    """Keeps ``windows`` clear of the clusters among all the gaps that it is shown."""

    def __init__(self, windows: dict[GapKey, Placed], relative: Any) -> None:
        self.windows, self._relative = windows, relative
        self._axes = {key: placed.axis for key, placed in windows.items() if placed.axis is not None}
        self._sizes = [windows[key].window.above.numel() for key in self._axes]
        self._tally: Tensor | None = None
        self._waiting: list[list[Tensor]] = []  # For each chunk, the gaps of each key with their paths last.
        self._paths_seen = self._paths_waiting = 0

    def fits(self, gaps: dict[GapKey, Tensor], count: int) -> bool:
        """Whether these ``gaps`` of ``count`` paths are those that the windows were measured for."""
        windows = self.windows
        return list(windows) == list(gaps) and all(windows[key].fits(x, count) for key, x in gaps.items())

    def show(self, gaps: dict[GapKey, Tensor], count: int) -> dict[GapKey, Placed]:
        """The windows for the ``gaps`` of one more chunk, which has ``count`` paths."""
        if not self._axes:
            return self.windows
        self._waiting.append([gaps[key].movedim(axis, -1) for key, axis in self._axes.items()])
        self._paths_waiting += count
        is_full = self._paths_waiting >= max(_MOST_GAPS // sum(self._sizes), _FEWEST_PATHS)
        if is_full or self._paths_waiting >= max(_FIRST_LOOK, _GROWTH * self._paths_seen):
            # A record of this chunk for the backward pass must not keep the gaps of earlier ones alive.
            with bare_operators() if all(map(is_readable, self._waiting[-1])) else nullcontext():
                self._look()
        return self.windows

    def _look(self) -> None:
        old = [self.windows[key].window for key in self._axes]
        if self._tally is None:
            parts = zip(*[(own.above, own.below, own.has_atom_at_zero) for own in old], strict=True)
            self._tally = Tally.start(*(torch.cat([part.flatten() for part in own]) for own in parts))
        by_key = zip(self._sizes, zip(*self._waiting, strict=True), strict=True)
        table = torch.cat([torch.cat(chunks, -1).reshape(size, -1) for size, chunks in by_key])
        self._tally = tally_after(self._tally, table, self._relative)
        self._paths_seen += self._paths_waiting
        self._waiting, self._paths_waiting = [], 0

        self.windows = dict(self.windows)
        for key, own, new in zip(self._axes, old, self._tally[:3].split(self._sizes, 1), strict=True):
            above, below, has_atom = new.reshape(3, *own.above.shape).to(own.above.dtype, copy=True)
            window = own._replace(above=above, below=below, has_atom_at_zero=has_atom != 0)
            self.windows[key] = self.windows[key]._replace(window=window)
