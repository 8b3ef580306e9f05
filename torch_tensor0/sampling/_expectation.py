"""The runs of paths behind an expectation: how many, on which rank, and how they are shown."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.sampling._chunks import Chunks
from torch_tensor0.sampling._estimates import (
    MULTIPLES,
    TORCH,
    Estimate,
    Moments,
    estimate_from,
    estimate_of,
    even_shares,
    merged,
    moments_of,
)
from torch_tensor0.sampling._payoffs import check_one_value
from torch_tensor0.sampling._ranks import Ranks
from torch_tensor0.sampling._stopping import Deviations, deviations_of, verdict_of

# A mean is taken over runs of this many paths whatever the budget, so the budget cannot change its bits.
_PATHS_PER_RUN = 1 << 22
# With fewer, an error that happens to come out small would stop a run too often.
_FIRST_RUN = 1 << 14
# A run that a target calls for has at most this many values of f, if that leaves it a first run's paths.
_VALUES_PER_RUN = 1 << 24
BATCHES = 32


@contextmanager
def progress_bar(is_shown: bool, total: int) -> Iterator[Callable[[int], Any] | None]:
    if not is_shown:
        yield None
        return
    try:
        from tqdm.auto import tqdm  # type: ignore[import-untyped]
    except ImportError:
        raise ImportError("progress=True needs tqdm. Run `pip install tqdm`.") from None
    with tqdm(total=total, unit="path", unit_scale=True) as bar:
        yield bar.update


class Target(NamedTuple):
    stderr: float
    # Values or noise for each path may be in any order, so then the first paths do not stand for the rest.
    may_stop_early: bool


def _averageable(values: Any, dtype: torch.dtype) -> Tensor:
    """``values``, in ``dtype`` if they are whole or half, which would round the mean beyond its error."""
    is_inexact = check_one_value(values, Tensor).is_floating_point() or values.is_complex()
    return values if is_inexact and values.itemsize >= 4 else values.to(dtype)


def expectation_of(
    chunks: Chunks, sampler: str, draw: Draw, target: Target | None, ranks: Ranks | None
) -> Estimate:
    """The mean of ``chunks`` over the paths of ``draw``, or over as few of them as meet ``target``."""
    m = draw.m
    multiple = MULTIPLES[sampler]
    members = 1 if ranks is None else ranks.size
    if ranks is not None and m < members * multiple:
        raise ValueError(f"expectation: m = {m} leaves one of the {members} ranks without paths. Raise it.")
    runs: list[Moments] = []
    deviations: list[Deviations] = []

    def run(count: int, start: int) -> None:
        if ranks is not None:
            shares = even_shares(count, ranks.size, multiple)
            count = shares[ranks.rank]
            start += sum(shares[: ranks.rank])
        values, *weights = chunks.map(count, start, m)
        values = _averageable(values, draw.dtype)
        own = moments_of(TORCH, sampler, chunks.axis, values, weights[0] if weights else None)
        runs.extend([own] if ranks is None else ranks.gathered(own, shares))
        if target is not None:
            seen = deviations_of(values, chunks.axis, sampler)
            deviations.extend([seen] if ranks is None else ranks.gathered(seen, shares))

    may_stop_early = target is not None and target.may_stop_early
    done = 0
    length = (_FIRST_RUN if may_stop_early else _PATHS_PER_RUN) * members
    while done < m:
        length = m - done if m - done < length + members * multiple else length
        run(length, draw.first_path + done)
        done += length
        if target is not None and may_stop_early:
            stderr = estimate_of(TORCH, sampler, runs).stderr
            if (verdict := verdict_of(stderr, deviations, target.stderr)).is_final:
                break
            length = _next_run(verdict.paths_to_add(sampler) / members, stderr.numel()) * members
    estimate = estimate_of(TORCH, sampler, runs)
    if target is not None:
        verdict_of(estimate.stderr, deviations, target.stderr).warn_unless_met()
    return estimate if ranks is None else Estimate(*ranks.with_total_gradients(estimate))


def _next_run(wanted: float, entries: int) -> int:
    """The paths of a rank's next run, for an ``f`` with this many entries. The longest is a power of two."""
    longest = min(_VALUES_PER_RUN >> (entries - 1).bit_length(), _PATHS_PER_RUN)
    return max(min(math.ceil(wanted / _FIRST_RUN) * _FIRST_RUN, longest), _FIRST_RUN)


def _gradients(mean: Tensor, wrt: Sequence[Tensor]) -> Sequence[Tensor]:
    found: Sequence[Any] = [None] * len(wrt)
    if mean.requires_grad:
        found = torch.autograd.grad(mean.sum(), list(wrt), retain_graph=True, allow_unused=True)
    for place, gradient in enumerate(found):
        if gradient is None:
            raise ValueError(
                f"greeks: no gradient of f reaches wrt[{place}]. Pass the very tensor that the process or f "
                "was given, which over a mesh must be a leaf, and do not detach or round the result."
            )
    return found


def greeks_of(batch: Callable[[int], Tensor], counts: Sequence[int], wrt: Sequence[Tensor]) -> list[Estimate]:
    """The mean and its gradients, from independent batches of ``counts`` paths.

    Each batch's mean is differentiated and then let go.
    """
    rows = []
    for number in range(len(counts)):
        with torch.enable_grad():
            mean = batch(number)
            rows.append((mean.detach(), *_gradients(mean, wrt)))
        del mean
    estimates = []
    for column in zip(*rows, strict=True):
        means = torch.stack(column)
        if len(set(counts)) == 1:
            whole = moments_of(TORCH, "independent", 0, means, None)
        else:
            none = torch.zeros_like(means[0].real)
            whole = merged(TORCH, [Moments(*batch, none) for batch in zip(counts, means, strict=True)])
        estimates.append(estimate_from(TORCH, whole.mean, whole.spread, len(counts)))
    return estimates
