"""The derivatives of an expectation with their errors: from one run if possible, and else in batches."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.sampling._calls import Call
from torch_tensor0.sampling._derivatives import Derivatives, Estimator, unreached_error
from torch_tensor0.sampling._estimates import (
    MULTIPLES,
    TORCH,
    Estimate,
    check_multiple,
)
from torch_tensor0.sampling._expectation import check_shares, progress_bar
from torch_tensor0.sampling._fused import Fused
from torch_tensor0.sampling._in_batches import greeks_in_batches
from torch_tensor0.sampling._one_run import ByReplicate, OneRun
from torch_tensor0.sampling._question import Question
from torch_tensor0.sampling._replicates import estimate_from_replicates
from torch_tensor0.sampling._sums import arrays_in, prices_from


def greeks(call: Call, question: Question, derivatives: Derivatives, progress: bool) -> Any:
    """The result of ``Process.greeks``. Gradients must be enabled."""
    variant = call.sampler.definition.variant
    kind, per_path = variant.sampler, variant.per_path
    multiple = MULTIPLES[kind]
    if not per_path and call.noise is None:
        call = call._replace(m=call.m + -call.m % multiple)
    check_multiple("greeks", kind, call.m, call.first_path)
    f = call.function_for(question)
    whole, ranks = call.begin()
    members = check_shares("greeks", call.m, multiple, ranks)
    with progress_bar(progress and (ranks is None or ranks.rank == 0), call.m // members) as report:
        is_real = not any([tensor.is_complex() for tensor in derivatives.wrt])
        if isinstance(f, Fused) and derivatives.order == 1 and is_real and not per_path:
            run = OneRun(call.sampler, f, whole, derivatives.wrt, derivatives.is_jacobian)
            if run.is_possible:
                return _from_one_run(call, f, derivatives, run(ranks, report))
        return greeks_in_batches(call, question, f, whole, derivatives, ranks, report)


def _from_one_run(call: Call, fused: Fused, derivatives: Derivatives, found: ByReplicate) -> Any:
    question, batch, counts, wrt = fused.question, call.sampler.batch, found.counts, derivatives.wrt
    averaging, payoffs = call.averaging(question), question.payoff_count
    slopes = [each for each in found.slopes if each is not None]
    if len(slopes) < len(wrt):
        raise unreached_error([each is None for each in found.slopes].index(True))
    prices = prices_from(found.means, found.squares, counts, fused, averaging, batch)
    if question.controls:
        control_means = arrays_in(found.means, fused, batch, [len(counts)])[payoffs:]
        estimator = Estimator(averaging, control_means, counts, batch)
    else:
        slopes = _estimated_together(slopes, counts, wrt)

    def estimate(rows: Tensor, shape: Sequence[int], tensor: Tensor) -> Estimate:
        leading = (*batch, *shape) if derivatives.is_jacobian else ()
        rows = rows.reshape(*leading, *tensor.shape, rows.shape[-1])
        if question.controls:
            return Estimate(*(part.to(tensor) for part in estimator(rows)))
        return Estimate(*rows.to(tensor).unbind(-1))

    lengths = fused.sizes[:payoffs] if derivatives.is_jacobian else [1] * payoffs
    by_payoff = zip(*[each.split(lengths, 1) for each in slopes], strict=True) if payoffs > 1 else [slopes]
    lists = [
        [estimate(rows, shape, tensor) for rows, tensor in zip(own, wrt, strict=True)]
        for own, shape in zip(by_payoff, fused.ending.shapes, strict=False)
    ]
    return derivatives.arranged(question, prices, lists)


def _estimated_together(slopes: list[Tensor], counts: list[int], wrt: list[Tensor]) -> list[Tensor]:
    """``slopes`` with a mean and its error in place of the replicates. A small call is mostly launches."""
    both = torch.stack(estimate_from_replicates(TORCH, torch.cat(slopes, 2), counts), -1)
    dtype = reduce(torch.promote_types, {tensor.dtype for tensor in wrt})
    return list(both.to(dtype).split_with_sizes([tensor.numel() for tensor in wrt], 2))
