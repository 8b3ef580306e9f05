"""The runs of paths behind an expectation: how many, on which rank, and how they are shown."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from torch_tensor0.sampling._averaging import Averaging, Run
from torch_tensor0.sampling._chunks import Chunks
from torch_tensor0.sampling._error_slopes import with_tripwires
from torch_tensor0.sampling._estimates import MULTIPLES, Estimate, even_shares
from torch_tensor0.sampling._ranks import Ranks
from torch_tensor0.sampling._stopping import Deviations, deviations_of, verdict_of

# A mean is taken over runs of this many paths whatever the budget, so the budget cannot change its bits.
PATHS_PER_RUN = 1 << 22
# With fewer, an error that happens to come out small would stop a run too often.
_FIRST_RUN = 1 << 14
# A run that a target calls for has at most this many values of f, if that leaves it a first run's paths.
_VALUES_PER_RUN = 1 << 24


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


def check_shares(call: str, m: int, multiple: int, ranks: Ranks | None) -> int:
    """The number of ranks, once each is known to get a ``multiple`` of the ``m`` paths."""
    members = 1 if ranks is None else ranks.size
    if m < members * multiple:
        raise ValueError(f"{call}: m = {m} leaves one of the {members} ranks without paths. Raise it.")
    return members


def expectation_of(
    chunks: Chunks, averaging: Averaging, target: Target | None, ranks: Ranks | None
) -> tuple[list[Estimate], int]:
    """The mean of each payoff over all the paths, or as few as meet ``target``, and how many it took.

    ``chunks`` gives the answers to the question of ``averaging``.
    """
    question, sampler, m = averaging.question, averaging.sampler, averaging.m
    multiple = MULTIPLES[sampler]
    members = check_shares(question.call, m, multiple, ranks)
    runs: list[Run] = []
    deviations: list[Deviations] = []
    tripwires: list[torch.Tensor] = []

    def run(count: int, start: int) -> None:
        if ranks is not None:
            shares = even_shares(count, ranks.size, multiple)
            count = shares[ranks.rank]
            start += sum(shares[: ranks.rank])
        answers, *weights = chunks.map(count, start, m)
        if chunks.has_tripwire:
            tripwire, *weights = weights
            tripwires.append(tripwire)
        values = question.flattened(answers)
        own = averaging.run(values, weights[0] if weights else None, start)
        runs.extend([own] if ranks is None else ranks.gathered_runs(own, shares))
        if target is not None:
            each = [deviations_of(payoff, chunks.axis, sampler) for payoff in values[: question.payoff_count]]
            seen = Deviations(
                count, _joined([part.total for part in each]), _joined([part.largest for part in each])
            )
            deviations.extend([seen] if ranks is None else ranks.gathered(seen, shares))

    may_stop_early = target is not None and target.may_stop_early
    done = 0
    length = (_FIRST_RUN if may_stop_early else PATHS_PER_RUN) * members
    while done < m:
        length = m - done if m - done < length + members * multiple else length
        run(length, averaging.first_path + done)
        done += length
        if target is not None and may_stop_early:
            stderr = _joined([estimate.stderr for estimate in averaging.estimates(runs)])
            if (verdict := verdict_of(stderr, deviations, target.stderr)).is_final:
                break
            length = _next_run(verdict.paths_to_add(sampler) / members, stderr.numel()) * members
    estimates = averaging.estimates(runs)
    if target is not None:
        stderr = _joined([estimate.stderr for estimate in estimates])
        verdict_of(stderr, deviations, target.stderr).warn_unless_met()
    if ranks is not None:
        estimates = ranks.estimates_with_total_gradients(estimates)
    return with_tripwires(estimates, tripwires), done


def _joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    """The entries of all the payoffs, in one vector."""
    return torch.cat([tensor.flatten() for tensor in tensors])


def _next_run(wanted: float, entries: int) -> int:
    """The paths of a rank's next run, for an ``f`` with this many entries. The longest is a power of two."""
    longest = min(_VALUES_PER_RUN >> (entries - 1).bit_length(), PATHS_PER_RUN)
    return max(min(math.ceil(wanted / _FIRST_RUN) * _FIRST_RUN, longest), _FIRST_RUN)
