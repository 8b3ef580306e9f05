"""The gaps of a site by path, and their windows."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tensor0.ops._library import LIBRARY, define_in_python
from torch_tensor0.sampling.windows._clusters import Tally, after
from torch_tensor0.sampling.windows._watcher import Key
from torch_tensor0.sampling.windows._widths import Window, most_repeats, window_of

# A site, and the number of one of its gaps.
GapKey = tuple[Key, int]


class Gap(NamedTuple):
    """The gaps of one call of ``decide`` or ``bend``, without their graph."""

    values: Tensor  # One of 0 is the smallest normal number, with the sign of its side.
    needs_atom: bool = False  # It decides an equality, which only an atom makes possible.
    is_coarse: Tensor | None = None  # Where rounding leaves too few values between two stairs.


class Sample(NamedTuple):
    """Gaps on the first paths of a call."""

    axis: int | None  # Where a gap has its paths. None if they have no axis of their own.
    values: Tensor  # With the paths last. If they have no axis, this has one for all the values.


class Placed(NamedTuple):
    """The window of a gap, whose parts have the shape of the gap without its ``axis`` of paths."""

    axis: int | None
    window: Window
    is_blank: Tensor | bool = False  # All the sample was exactly at the boundary, so it gave no scale.
    limit: Tensor | None = None  # For each entry of the gap, the width that its own noise allows.
    has_lone_atom: Tensor | None = None  # Just one path of the chunk lay in the window and had no noise.

    def fits(self, gap: Tensor, count: int) -> bool:
        shape = list(self.window.above.shape)
        return self.axis is None or list(gap.shape) == [*shape[: self.axis], count, *shape[self.axis :]]

    def beside(self, part: Tensor) -> Tensor:
        """A part of the window, in a shape that broadcasts with the gap."""
        return part if self.axis is None else part.unsqueeze(self.axis)


def sided(gap: Tensor, outcome: Tensor) -> Tensor:
    """``gap`` as the values of a ``Gap``, in which the ``outcome`` decides the side of a 0."""
    if gap.dtype.itemsize < 4:
        raise NotImplementedError(f", whose {gap.dtype} values are too coarse")
    gap = gap.detach()
    return gap.where(gap != 0, (2 * outcome.to(gap.dtype) - 1) * torch.finfo(gap.dtype).tiny)


def is_zero(values: Tensor) -> Tensor:
    """Which values of a ``Gap`` stand for 0."""
    return values.abs() <= torch.finfo(values.dtype).tiny


def sample_of(values: Tensor, count: int, usual_axis: int, size: int) -> Sample:
    """The first ``size`` of the ``count`` paths of ``values``."""
    axes = [axis for axis, length in enumerate(values.shape) if length == count]
    if len(axes) > 1:
        axes = [axis for axis in axes if axis == usual_axis % values.dim()]
    if not axes:
        return Sample(None, values.flatten()[: 16 * size])
    return Sample(axes[0], values.movedim(axes[0], -1)[..., :size])


def _measure(gaps: Tensor, relative: Tensor, has_dates: bool, tally: Tensor | None = None) -> Tensor:
    """The parts of the ``Window`` of ``gaps``. Given the ``Tally`` of earlier gaps, that after these."""
    if tally is not None:
        return after(Tally.unpacked(tally), gaps, relative.to(tally)).packed()
    window = window_of(gaps, relative.to(gaps), has_dates)
    return torch.stack([part.to(gaps.dtype) for part in window])


def _measure_shape(gaps: Tensor, relative: Tensor, has_dates: bool, tally: Tensor | None = None) -> Tensor:
    return (
        gaps.new_empty(len(Window._fields), *gaps.shape[:-1])
        if tally is None
        else tally.new_empty(tally.shape)
    )


def _measure_each(info: Any, in_dims: Any, *args: Any) -> Any:
    def member(index: int) -> list[Any]:
        return [x if dim is None else x.select(dim, index) for x, dim in zip(args, in_dims, strict=True)]

    return torch.stack([_measure_operator(*member(index)) for index in range(info.batch_size)]), 0


# An operator, since a compiler would spend far longer on these many small steps than it could ever save.
_measure_operator = define_in_python(
    "_window(Tensor gaps, Tensor relative, bool has_dates, Tensor? tally=None) -> Tensor", _measure
)
torch.library.register_fake("tensor0::_window", _measure_shape, lib=LIBRARY)
torch.library.register_vmap("tensor0::_window", _measure_each, lib=LIBRARY)


def _as_tensor(relative: Tensor | float, like: Tensor) -> Tensor:
    if isinstance(relative, Tensor):
        return relative
    return torch.full((), relative, dtype=like.dtype, device=like.device)


def _window(gaps: Tensor, relative: Tensor | float, has_dates: bool) -> Window:
    parts = _measure_operator(gaps, _as_tensor(relative, gaps), has_dates)
    above, below, has_atom, is_never_crossed, clearance, is_rounded_shut = parts
    return Window(above, below, has_atom != 0, is_never_crossed != 0, clearance, is_rounded_shut != 0)


def tally_after(tally: Tensor, gaps: Tensor, relative: Tensor | float) -> Tensor:
    """The packed ``tally`` once it has seen these ``gaps``, which have a row for each decision."""
    found: Tensor = _measure_operator(gaps, _as_tensor(relative, gaps), False, tally)
    return found


def kink_window(sample: Sample, relative: Any) -> Placed:
    """The window of a hinge. An atom at the kink itself is in nobody's way, so it is left out."""
    values = sample.values
    window = _window(values.where(~is_zero(values), torch.inf), relative, has_dates=False)
    has_atom = is_zero(values).sum(-1) > most_repeats(values.shape[-1])
    # A kink that is never crossed is none. But a decision may have sent the other side to the atom, and its
    # flips bring that side back.
    width = (window.above + window.below) * has_atom
    above, below = (width.where(window.is_never_crossed, own) for own in (window.above, window.below))
    return Placed(sample.axis, window._replace(above=above, below=below, has_atom_at_zero=has_atom))


def jump_windows(samples: dict[GapKey, Sample], relative: Any) -> dict[GapKey, Placed]:
    """The windows of decisions. Like calls are measured together, since they may be a loop over dates."""
    groups: dict[Any, list[GapKey]] = defaultdict(list)
    for key, sample in samples.items():
        (name, _), number = key
        groups[name, number, str(sample.values.shape), sample.values.dtype].append(key)
    placed = {}
    for keys in groups.values():
        stacked = torch.stack([samples[key].values for key in keys])
        windows = zip(*_window(stacked, relative, has_dates=True), strict=True)
        for key, own in zip(keys, windows, strict=True):
            axis, values = samples[key]
            placed[key] = Placed(axis, Window(*own), is_zero(values).all())
    return placed
