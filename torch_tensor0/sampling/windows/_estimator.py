"""The results of a function on one chunk, with the derivatives that their mean has across its jumps."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tensor0.ops._arguments import is_inexact
from torch_tensor0.ops._pytrees import tree_flatten, tree_leaves, tree_unflatten
from torch_tensor0.sampling.windows._curvature import ON_A_KINK, WindowOf
from torch_tensor0.sampling.windows._flips import Flips, joined
from torch_tensor0.sampling.windows._gaps import GapKey, Placed, is_zero
from torch_tensor0.sampling.windows._own_noise import OwnNoise, clear_of_atoms
from torch_tensor0.sampling.windows._passes import (
    OTHER_CALLS,
    FlippedPass,
    TruePass,
    Unserved,
    by_path,
    decisions_of,
)
from torch_tensor0.sampling.windows._pilot import Measured, Widths
from torch_tensor0.sampling.windows._refusals import refusal
from torch_tensor0.sampling.windows._units import Units
from torch_tensor0.sampling.windows._watcher import Key, Watcher
from torch_tensor0.sampling.windows._widths import ROUNDED_SHUT

# A kink keeps this many of its widths away from a boundary.
_KINK_REACH = 3
_NO_AXIS = ", whose result has no axis of its own for the paths"
_TOO_RARE = ", since nearly all paths lie exactly on its boundary"
_COARSE = ", whose stairs are too fine for the dtype"
_NOT_FINITE = ", since the function is not finite when that goes the other way near its boundary"
_ONE_SIDED = ", which has an atom at its boundary and may share that with a statistic or a step"
_RARE_ATOM = (
    ", where too few paths of a compiled chunk lie on a cap or another atom. Raise batch_budget, or leave "
    "the call uncompiled"
)
_NOT_REPEATED = ", since the function does not give the same values when it is called again"


class Chunk(NamedTuple):
    """What the estimator needs of a chunk, beside the pass that gave its results."""

    axis: int  # That of the paths in each result.
    dtype: torch.dtype  # That of a result which jumps, and is whole or boolean.
    widths: Widths
    noise: OwnNoise
    seeds: Callable[[], Tensor]  # One uniform for each path, in float64.
    repeat: Callable[[Watcher], Any]  # It gives the results again, under another watcher.
    # A twin lies on either side of its boundary with equal chances. If the function compares on that boundary
    # too, the two terms add up to the jump only with a window on both sides.
    has_twins: bool
    # It knows nothing of the other chunks of its mean, so it cannot wait for a count to show an atom.
    is_isolated: bool = False
    is_one_of_many: bool = False  # An atom that it only just sees is then missed by enough others to matter.


def with_jump_terms(results: Any, first: TruePass, chunk: Chunk) -> tuple[Any, bool]:
    """The ``results`` of the pass ``first``, and whether any jump behind them moves.

    The results that jump gain zeros with the missing derivatives.
    """
    if not (first.sites or first.unserved):
        return results, False
    parts, structure = tree_flatten(results)
    causes = [first.jumps_behind(part) if _has_paths(part, first.count, chunk.axis) else 0 for part in parts]
    behind = [[key for key in first.sites if first.bits[key] & own] for own in causes]
    live = [key for key in first.sites if any(key in keys for keys in behind)]

    first.find_gaps(live)
    windows, units = _windows([key for key in live if key in first.gaps], first, chunk)
    flipped = _flipped(windows, units, first, chunk) if windows else None
    for place, (own, keys) in enumerate(zip(causes, behind, strict=True)):
        zeros = _refusals(first, own, keys)
        if not (keys or zeros):
            continue
        part = _averageable(parts[place], chunk.dtype)
        if flipped is not None and (served := [key for key in keys if key not in first.obstacles]):
            part = _with_flips(part, flipped.parts[place], flipped, served, chunk.axis)
        parts[place] = part - torch.stack(zeros).sum() if zeros else part
    return tree_unflatten(parts, structure), flipped is not None


def _has_paths(part: Any, count: int, axis: int) -> bool:
    """Whether ``part`` is a result for each path. The caller refuses any other."""
    return isinstance(part, Tensor) and part.dim() > axis and bool(part.shape[axis] == count)


def _refusals(first: TruePass, causes: int, keys: list[Key]) -> list[Tensor]:
    """The refusals of a result that rests on ``causes``, among them the jumps ``keys``."""
    unserved = [each for cause, each in first.unserved.items() if cause & causes]
    unserved += [
        Unserved(first.sites[key].operands, 1, key[0], first.obstacles[key])
        for key in keys
        if key in first.obstacles
    ]
    moving: dict[tuple[int, str, str], list[Tensor]] = defaultdict(list)
    by_values = []
    for each in unserved:
        if each.is_due is None:
            moving[each.order, each.name, each.problem] += each.moving
        else:
            by_values.append(refusal(*each))
    return [refusal(tensors, *words) for words, tensors in moving.items()] + by_values


def _averageable(part: Tensor, dtype: torch.dtype) -> Tensor:
    return part if is_inexact(part) and part.dtype.itemsize >= 4 else part.to(dtype)


def _windows(keys: list[Key], first: TruePass, chunk: Chunk) -> Measured:
    """The windows of these sites, in the order of their decisions. A site without paths gets an obstacle."""
    if not keys:
        return Measured({}, None)
    gaps = {(key, number): gap for key in keys for number, gap in enumerate(first.gaps[key])}
    values = {key: gap.values for key, gap in gaps.items()}
    found, units = chunk.widths.of_jumps(values, first.count)
    first.obstacles |= {key: _NO_AXIS for (key, _), placed in found.items() if placed.axis is None}
    served = {key: found[key] for key in gaps if key[0] not in first.obstacles}
    windows = chunk.noise.of_jumps(values, served) if served else {}
    for key, placed in windows.items():
        if chunk.is_isolated:
            placed = clear_of_atoms(placed, values[key])
        if gaps[key].needs_atom:
            placed = placed._replace(window=placed.window.scaled(placed.window.has_atom_at_zero))
        windows[key] = placed
    return Measured(windows, units)


def _narrowed(windows: dict[GapKey, Placed], first: TruePass, widths: Widths) -> WindowOf:
    """The windows of kinks in the second call, which must not reach from a kink to a boundary beside it.

    Such a kink shows as an atom or an end of the decision's gaps, as that of ``abs`` in a narrow range does.
    """
    after_kinks = [placed.window for (key, _), placed in windows.items() if first.sites[key].follows_a_kink]
    usual, relative = first.kink_window, widths.relative  # The graph must not hold the whole pass.

    def window_of(key: GapKey, gap: Tensor) -> Placed:
        placed = usual(key, gap)
        if not after_kinks:
            return placed
        clearances = [own.clearance.where(~own.has_atom_at_zero, torch.inf).amin() for own in after_kinks]
        factor = torch.stack(clearances).amin() / (_KINK_REACH * relative)
        return placed._replace(window=placed.window.scaled(factor.clamp(max=1)))

    return window_of


class _Flipped(NamedTuple):
    parts: list[Tensor]
    weights: Tensor
    has_strayed: Tensor
    refusals: dict[Key, list[Tensor]]  # Those that depend on the values.


def _flipped(
    windows: dict[GapKey, Placed], units: Units | None, first: TruePass, chunk: Chunk
) -> _Flipped | None:
    """What the second call gives. If it fails, that is an obstacle to all its sites, and not to the price."""
    gaps = [first.gaps[key][number].values for key, number in windows]
    planned = [decisions_of(gap, gap > 0, placed) for gap, placed in zip(gaps, windows.values(), strict=True)]
    limits = [by_path(placed.limit, placed) for placed in windows.values() if placed.limit is not None]
    flips = Flips(joined(planned), torch.cat(limits, 1), chunk.seeds(), units)
    second = FlippedPass(first, _narrowed(windows, first, chunk.widths), windows, flips)
    try:
        parts = tree_leaves(chunk.repeat(second))
        if len(second.gaps) < len(windows):
            raise NotImplementedError(OTHER_CALLS)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        failure = f", since the function fails when that goes the other way near its boundary ({error!r})"
        problem = str(error) if type(error) is NotImplementedError else failure
        first.obstacles |= {key: problem for key, _ in windows}
        return None

    refusals: dict[Key, list[Tensor]] = defaultdict(list)
    for ((key, number), placed), decisions in zip(windows.items(), planned, strict=True):
        window, is_blank = placed.window, placed.is_blank
        refused = partial(refusal, [second.gaps[key, number]], name=key[0])
        values, _, is_coarse = first.gaps[key][number]
        refusals[key].append(refused(order=1, problem=_TOO_RARE, is_due=~is_zero(values).all() & is_blank))
        if not first.sites[key].follows_a_jump:  # Counts of days fill a lattice too, and never cross.
            refusals[key].append(refused(order=1, problem=ROUNDED_SHUT, is_due=window.is_rounded_shut))
        if chunk.is_one_of_many:
            refusals[key].append(refused(order=1, problem=_RARE_ATOM, is_due=placed.has_lone_atom))
        if chunk.has_twins:
            size, width, is_one_sided, _ = decisions
            refusals[key].append(refused(order=1, problem=_ONE_SIDED, is_due=is_one_sided & (size < width)))
        if is_coarse is not None:
            refusals[key].append(refused(order=1, problem=_COARSE, is_due=is_coarse.float().mean() > 0.01))
        if first.order != 1 and first.sites[key].follows_a_kink:
            refusals[key].append(refused(order=2, problem=ON_A_KINK, is_due=window.is_open_at_an_atom))
    return _Flipped(parts, flips.weights(), flips.has_strayed(), refusals)


def _with_flips(part: Tensor, other: Tensor, flipped: _Flipped, keys: list[Key], axis: int) -> Tensor:
    """``part`` with the derivatives of the jumps ``keys``, whose flips turn it into ``other``."""
    names = "`, `".join(dict.fromkeys(name for name, _ in keys))
    weights = flipped.weights.reshape(-1, *[1] * (part.dim() - axis - 1))
    change = other.to(part.dtype) - part
    is_finite = change.isfinite()
    term = (change.where(is_finite, 0) * weights).to(part.dtype)
    zeros = [
        refusal([weights], 1, names, _NOT_FINITE, ~is_finite & part.isfinite()),
        refusal([weights], 1, names, _NOT_REPEATED, flipped.has_strayed),
        *[zero for key in keys for zero in flipped.refusals[key]],
    ]
    # To subtract 0 leaves even the sign of a zero alone.
    return part - (term.detach() - term + torch.stack(zeros).sum())
