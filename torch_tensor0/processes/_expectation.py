"""The runs of paths behind an expectation: how many, on which rank, and how they are shown."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.processes._chunks import Chunks, check_one_value
from torch_tensor0.processes._estimates import MULTIPLES, Estimate, Moments, estimate_of, moments_of
from torch_tensor0.processes._ranks import Ranks

# A mean is taken over runs of this many paths whatever the budget, so the budget cannot change its bits.
_PATHS_PER_RUN = 1 << 22
# With fewer, an error that happens to come out small would stop a run too often.
_FIRST_RUN = 1 << 14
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


def _run(chunks: Chunks, sampler: str, dtype: torch.dtype, count: int, first: int, total: int) -> Moments:
    values, *weights = chunks.map(count, first, total)
    if not (check_one_value(values, Tensor).is_floating_point() or values.is_complex()):
        values = values.to(dtype)
    return moments_of(torch, sampler, chunks.axis, values, weights[0] if weights else None, torch.detach)


def expectation_of(
    chunks: Chunks,
    sampler: str,
    dtype: torch.dtype,
    m: int,
    first: int,
    target: float | None,
    ranks: Ranks | None,
) -> Estimate:
    multiple, members = MULTIPLES[sampler], 1 if ranks is None else ranks.size
    if ranks is not None and m < members * multiple:
        raise ValueError(f"expectation: m = {m} leaves one of the {members} ranks without paths. Raise it.")
    runs: list[Moments] = []
    done, longest = 0, _PATHS_PER_RUN * members
    length = longest if target is None else _FIRST_RUN * members
    while done < m:
        length = m - done if m - done < length + members * multiple else length
        if ranks is None:
            runs.append(
                _run(chunks, sampler, dtype, length, first + done, m if target is None else chunks.size + 1)
            )
        else:
            shares = ranks.even_shares(length, multiple)
            runs += ranks.gathered(
                _run(chunks, sampler, dtype, shares[ranks.rank], first + done + sum(shares[: ranks.rank]), m),
                shares,
            )
        done += length
        if target is not None:
            excess = (
                max(
                    estimate_of(torch, sampler, runs).stderr.flatten().tolist(),
                    key=lambda x: (x != x, x),
                    default=0.0,
                )
                / target
            )
            if not excess > 1:
                break
            # Sobol points are balanced at powers of two.
            wanted = done if sampler == "sobol" else min(done * (1.05 * min(excess, 9) ** 2 - 1), 7 * done)
            length = min(max(math.ceil(wanted / (members * _FIRST_RUN)), 1) * members * _FIRST_RUN, longest)
    estimate = estimate_of(torch, sampler, runs)
    if target is not None and not excess <= 1:
        warnings.warn(
            f"expectation: the standard error is {excess * target:.3g} after {done} paths, not {target}. "
            "Raise m.",
            RuntimeWarning,
            3,
        )
    return estimate if ranks is None else Estimate(*ranks.with_total_gradients(estimate))


def greeks_of(batch: Callable[[int], Tensor], wrt: Sequence[Tensor]) -> tuple[Estimate, tuple[Estimate, ...]]:
    """From ``BATCHES`` independent means, each of which is differentiated and then let go."""
    rows = []
    for number in range(BATCHES):
        with torch.enable_grad():
            mean = batch(number)
            rows.append((mean.detach(), *torch.autograd.grad(mean.sum(), list(wrt), retain_graph=True)))
        del mean
    columns = (torch.stack(column) for column in zip(*rows, strict=True))
    price, *slopes = (Estimate(column.mean(0), column.std(0) / BATCHES**0.5) for column in columns)
    return price, tuple(slopes)
