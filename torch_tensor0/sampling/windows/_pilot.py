"""The windows of a call. They come from its first paths, and change only if later ones show a cluster."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.tracing._formula import UNSUITED
from torch_tensor0.sampling.windows._gaps import (
    GapKey,
    Placed,
    Sample,
    jump_windows,
    kink_window,
    sample_of,
    sided,
)
from torch_tensor0.sampling.windows._generators import drawing_from_states, random_states
from torch_tensor0.sampling.windows._lookout import Lookout
from torch_tensor0.sampling.windows._passes import SamplingPass
from torch_tensor0.sampling.windows._units import Samples, Units, units_of
from torch_tensor0.sampling.windows._watcher import Key, Watcher

# The paths of a pilot come this many at a time, or the second if the budget is small. Other axes are seldom
# as long, and the second divides the first.
_PIECE, _SMALL_PIECE = 2047, 89
_MOST_PIECES = 16

# It calls the user's functions under a watcher, for the paths from a first one on.
Run = Callable[[Watcher, int], Any]


def sample_size(m: int) -> int:
    """How many of ``m`` paths are measured. A rare event needs more, and only a large call can see one."""
    return _PIECE * min(max(m // (32 * _PIECE), 1), _MOST_PIECES)


class Measured(NamedTuple):
    """The windows of some jumps, and the units of those whose paths have an axis, in the same order."""

    windows: dict[GapKey, Placed]
    units: Units | None


def _measured(samples: Samples, relative: Any, larger: Callable[[int], Samples]) -> Measured:
    windows = jump_windows(samples, relative)
    without_axis = {site for (site, _), sample in samples.items() if sample.axis is None}
    served = {key: windows[key] for key in samples if key[0] not in without_axis}
    return Measured({key: windows[key] for key in samples}, units_of(samples, served, larger))


class Widths:
    """Measures windows on the chunk that they serve, which has ``count`` paths, usually along ``axis``."""

    def __init__(self, relative: Any, axis: int, size: int) -> None:
        self.relative, self.axis, self.size = relative, axis, size

    def of_jumps(self, gaps: dict[GapKey, Tensor], count: int) -> Measured:
        def samples(size: int) -> Samples:
            size = max(size, self.size)
            return {key: sample_of(values, count, self.axis, size) for key, values in gaps.items()}

        windows, units = _measured(samples(self.size), self.relative, samples)
        return Measured(Lookout(windows, self.relative).show(gaps, count), units)

    def of_kink(self, count: int, key: GapKey, gap: Tensor, is_new: bool) -> Placed:
        """The window of a kink. Its ``gap`` ``is_new`` the first time that a chunk asks for that."""
        placed = kink_window(sample_of(sided(gap, gap > 0), count, self.axis, self.size), self.relative)
        return Lookout({key: placed}, self.relative).show({key: _off_the_kink(gap)}, count)[key]


def _off_the_kink(gap: Tensor) -> Tensor:
    return gap.detach().where(gap != 0, torch.inf)


class Pilot(Widths):
    """Measures windows once, when they are first wanted, by a call for the first of ``m`` paths."""

    def __init__(self, relative: Any, axis: int, run: Run, m: int, chunk: int, device: torch.device) -> None:
        super().__init__(relative, axis, min(sample_size(m), m))
        self._run, self._device, self._m, self._chunk = run, device, m, chunk
        self._jumps: dict[frozenset[Key], tuple[Lookout, Units | None]] = {}
        self._kinks: dict[GapKey, Lookout] | None = None

    def of_jumps(self, gaps: dict[GapKey, Tensor], count: int) -> Measured:
        keys = frozenset(key for key, _ in gaps)
        if keys not in self._jumps:
            windows, units = _measured(
                self._samples(keys, self.size), self.relative, partial(self._samples, keys)
            )
            self._jumps[keys] = Lookout(windows, self.relative), units
        lookout, units = self._jumps[keys]
        if lookout.fits(gaps, count):
            return Measured(lookout.show(gaps, count), units)
        return super().of_jumps(gaps, count)  # The function takes another course for this chunk.

    def of_kink(self, count: int, key: GapKey, gap: Tensor, is_new: bool) -> Placed:
        if self._kinks is None:
            self._kinks = {
                own: Lookout({own: kink_window(sample, self.relative)}, self.relative)
                for own, sample in self._samples(None, self.size).items()
            }
        lookout = self._kinks.get(key)
        if lookout is None or not lookout.fits({key: gap}, count):
            return super().of_kink(count, key, gap, is_new)
        return (lookout.show({key: _off_the_kink(gap)}, count) if is_new else lookout.windows)[key]

    def _samples(self, keys: frozenset[Key] | None, size: int) -> Samples:
        size = min(max(size, self.size), self._m)
        piece = _PIECE if self._chunk >= _PIECE else _SMALL_PIECE
        if size > self.size:  # So many paths would take too many calls.
            piece *= max(min(size, self._chunk) // piece, 1)
        passes = []
        with torch.no_grad(), drawing_from_states(random_states(self._device)):
            for done in range(0, size, piece):
                passes.append(SamplingPass(min(piece, size - done), keys))
                self._run(passes[-1], done)
        for each in reversed(passes):
            each.rewind_generators()
        samples = {}
        for key, values in passes[0].gaps.items():
            axis = sample_of(values, passes[0].count, self.axis, self.size).axis
            parts = [each.gaps[key] for each in passes if key in each.gaps]
            with suppress(*UNSUITED):
                parts = [part.flatten() if axis is None else part.movedim(axis, -1) for part in parts]
                samples[key] = Sample(axis, torch.cat(parts, -1)[..., : size * (16 if axis is None else 1)])
        return samples
