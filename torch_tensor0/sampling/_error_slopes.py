"""Refuses the derivatives of a standard error where they would lack a term.

What gives a mean its derivatives across jumps and counts is linear in the payoff, and an error rests on its
square. Only a kernel that sums the squares itself has their terms too.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.engine.ir._expr import operands_first
from torch_tensor0.engine.payoffs._ending import Ending
from torch_tensor0.ops._arguments import is_inexact
from torch_tensor0.ops._pytrees import tree_leaves
from torch_tensor0.sampling._averaging import Averaging
from torch_tensor0.sampling._estimates import Estimate
from torch_tensor0.sampling._fused import Fused
from torch_tensor0.sampling._model_jumps import ORDERS, hidden_in, marked_opcode, may_move
from torch_tensor0.sampling._question import Function
from torch_tensor0.sampling._sampler import Sampler
from torch_tensor0.sampling._zero_rates import moves_scores, rates_of
from torch_tensor0.sampling.windows._refusals import refused_if_used, resting_on

ERROR_WAY_OUT = "Return the square of the payoff from f too, and make the variance from the two means."
NO_SLOPE_ACROSS_COUNTS = (
    "Cannot take the derivative of stderr in a rate of events or a chance of absorption, if the paths are "
    f"not independent or there is a control. {ERROR_WAY_OUT}"
)
_NO_SLOPE_ACROSS = {
    1: f"Cannot take the derivative of stderr across a comparison, a jump or a rate of 0. {ERROR_WAY_OUT}",
    2: f"Cannot take the second derivative of stderr across a kink. {ERROR_WAY_OUT}",
}


def tripwire(results: Any) -> Tensor:
    """A zero that refuses every derivative of the ``results`` of a payoff which jumps in PyTorch."""
    parts = [part for part in tree_leaves(results) if is_inexact(part)]
    return refused_if_used(resting_on(parts), 1, _NO_SLOPE_ACROSS[1])


def with_tripwires(estimates: list[Estimate], tripwires: list[Tensor]) -> list[Estimate]:
    """``estimates``, whose errors rest on the ``tripwires`` of their paths."""
    if not any([_may_move(each) for each in tripwires]):
        return estimates
    zero = torch.stack([each.sum() for each in tripwires]).sum()
    # Each error weighs it by its own size, so that the zeros of two errors do not cancel in their difference.
    return [
        Estimate(mean, stderr - zero.to(stderr.dtype) * stderr.detach().nan_to_num(0.0, 0.0))
        for mean, stderr in estimates
    ]


def with_error_refusals(
    estimates: list[Estimate], sampler: Sampler, f: Function | Fused, averaging: Averaging, is_scored: bool
) -> list[Estimate]:
    """``estimates`` from single paths or from replicates, for the breaks and counts inside the kernel."""
    if not any([_may_move(estimate.stderr) for estimate in estimates]):
        return estimates
    orders = [
        each.order
        for each in hidden_in(sampler.definition)
        if any([may_move(tensor) for tensor in each.among(sampler.inputs)])
    ]
    if isinstance(f, Fused):
        orders += _orders_in(f.ending)
    if is_scored:
        if not averaging.has_independent_paths and moves_scores(sampler):
            return _refused(estimates, 1, NO_SLOPE_ACROSS_COUNTS)
        rates = rates_of(sampler)
        if rates.zero or rates.needs_twins:
            orders.append(1)
        elif rates.unread and isinstance(f, Fused):  # On stored paths, such a rate has NaN slopes already.
            are_zero = torch.stack([(sampler.inputs[name] == 0).any() for name in rates.unread])
            estimates = _refused(estimates, 1, _NO_SLOPE_ACROSS[1], are_zero)
    return _refused(estimates, min(orders), _NO_SLOPE_ACROSS[min(orders)]) if orders else estimates


def _may_move(tensor: Tensor) -> bool:
    """Dynamo takes a payoff that only jumps for a constant, since it does not see the terms of its jumps."""
    return torch.compiler.is_dynamo_compiling() or may_move(tensor)


@lru_cache(maxsize=1024)
def _orders_in(ending: Ending) -> tuple[int, ...]:
    """1 if the payoff of ``ending`` jumps, and 2 if it bends."""
    values = operands_first([*ending.noted.values(), *ending.values])
    return tuple(order for mark, order in ORDERS.items() if any(marked_opcode(x, mark) for x in values))


def _refused(
    estimates: list[Estimate], order: int, message: str, is_due: Tensor | None = None
) -> list[Estimate]:
    return [
        Estimate(mean, stderr - refused_if_used(stderr, order, message, is_due)) for mean, stderr in estimates
    ]
