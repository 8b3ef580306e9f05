"""An upper bound on a Bermudan, by the nested simulation of Andersen and Broadie (2004).

The policy's own value process gives a martingale M, and E[max(discounted payoff - M)] bounds the price. Less
the policy's value, the term of a date is what exercise there gains over the policy, less all that the policy
gained by exercising on earlier dates. Each gain needs the value of waiting, which is a mean over branches.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.operators._keys import branched
from torch_tensor0.finance._bermudan import policy_apart_from, value_of
from torch_tensor0.finance._policy import Policy
from torch_tensor0.finance._regression import paths_in_a_chunk
from torch_tensor0.finance._trade import Features, Payoff, Trade
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.ops._arguments import as_int_within
from torch_tensor0.ops._dynamo import never_compiled
from torch_tensor0.ops._pytrees import tree_leaves, tree_map
from torch_tensor0.processes._process import Key, Points, Process, key_of
from torch_tensor0.sampling._estimates import TORCH, Estimate, check_multiple, estimate_of, moments_of
from torch_tensor0.sampling._resuming import check_resumable

_MOST_PATHS = 1 << 24


class Bounds(NamedTuple):
    """The result of :func:`bermudan_bounds`: estimates of a lower and an upper bound on a price.

    Attributes:
        lower: The value of the fitted policy, as from :func:`bermudan`.
        upper: The dual bound. Its error includes that of ``lower``.
        gap: ``upper`` less ``lower``, which bounds what the policy loses. Its error is much smaller.
    """

    lower: Estimate
    upper: Estimate
    gap: Estimate


@never_compiled
@torch.no_grad()
def bermudan_bounds(
    process: Process,
    payoff: Payoff,
    m: int,
    *,
    at: Points | None = None,
    at_times: Value | None = None,
    discount: Any = None,
    basis: Features | None = None,
    key: Key | None = None,
    outer: int = 512,
    inner: int = 1024,
) -> Bounds:
    """A lower and an upper bound on the price of a Bermudan option.

    The lower bound is the estimate of :func:`bermudan`. The upper one is the dual bound of Andersen and
    Broadie (2004), from a nested simulation whose cost grows with the square of the number of dates.

    Args:
        process: The model, under the pricing measure and without a batch of parameters. It must support
            ``sample_state``.
        payoff: A function that takes a chunk of paths on the exercise dates, and returns the undiscounted
            exercise values, of shape ``(paths, dates)``.
        m: The number of paths on which the policy is fitted, and also of those for the lower bound.
        at: The increasing indices of the grid points on which the holder may exercise. All by default.
        at_times: The times of those points, in place of ``at``.
        discount: A rate, a ``DiscountCurve``, a factor for each date, or a function of the paths, as in
            :func:`bermudan`. None means no discounting.
        basis: A function of the paths that gives the features to regress on, as in :func:`bermudan`.
        key: An int or a key tensor that fixes all the paths.
        outer: The number of paths over which the gap between the bounds is averaged.
        inner: The number of continuations of each outer path from each date. Their noise raises the upper
            bound, so more of them tighten it.

    Returns:
        The :class:`Bounds` ``(lower, upper, gap)``, each an ``Estimate(mean, stderr)`` without derivatives.

    Example:
        >>> from torch_tensor0 import finance
        >>> from torch_tensor0.processes import Gbm
        >>> process = Gbm(0.06, 0.2, 5, x0=36.0)
        >>> put = finance.bermudan_bounds(process, lambda s: 40 - s, 20_000, discount=0.06, key=1, outer=64)
        >>> bool(0 <= put.gap.mean < 0.05)
        True
    """
    owner = "bermudan_bounds"
    trade = Trade(owner, process, payoff, m, at=at, at_times=at_times, discount=discount, basis=basis)
    outer = as_int_within(f"{owner}: outer", outer, 1, _MOST_PATHS)
    inner = as_int_within(f"{owner}: inner", inner, 1, _MOST_PATHS)
    sampler = trade.sampler.definition.variant.sampler
    check_multiple(f"{owner}: outer", sampler, outer, 0)
    check_resumable(trade.sampler.definition)
    drawn = key_of(process, key)
    policy = policy_apart_from(trade, drawn)
    lower = value_of(policy, drawn)
    gaps = _gaps(policy, branched(drawn, 2), outer, inner).to(process.dtype)
    gap = estimate_of(TORCH, sampler, moments_of(TORCH, sampler, 0, gaps, None))
    return Bounds(lower, Estimate(lower.mean + gap.mean, torch.hypot(lower.stderr, gap.stderr)), gap)


def _gaps(policy: Policy, key: Tensor, outer: int, inner: int) -> Tensor:
    """How far the bound lies above the policy's value, on each of ``outer`` paths of ``key``."""
    trade = policy.trade
    paths = trade.draw(key, outer, 0)
    observed = trade.observe(paths)
    exercises = torch.cat(list(policy.waits(observed)), 1).T == 0
    payoffs = observed.amounts.clamp(min=0) * observed.discounts
    waiting = torch.zeros_like(payoffs)
    for date in range(trade.dates - 1):
        waiting[:, date] = _value_of_waiting(policy, paths, key, date, outer, inner)
    gains = payoffs - waiting
    taken = gains.where(exercises, 0.0)
    terms = gains - taken.cumsum(1)
    # To exercise for nothing is never best before the last date, so those terms could only add noise.
    terms[:, :-1].masked_fill_(payoffs[:, :-1] == 0, -torch.inf)
    return terms.amax(1)


def _value_of_waiting(policy: Policy, paths: Any, key: Tensor, date: int, outer: int, inner: int) -> Tensor:
    """For each of the ``paths``, the mean proceeds of its branches from ``date``, which wait on that date."""
    trade = policy.trade
    process, point, later = trade.process, trade.points[date], trade.points[date + 1 :]
    if point:
        source: dict[str, Any] = {
            "start": process.sample_state(outer, at=point, key=key).branch(inner, key=key)
        }
    elif any((result[..., 0] != result[:1, ..., 0]).any() for result in tree_leaves(paths)):
        raise ValueError(
            f"{trade.owner}: the paths start at random, and cannot branch there. Leave 0 out of at."
        )
    else:
        source = {"key": branched(key, 1)}
    proceeds = torch.empty(outer * inner, dtype=torch.float64, device=process.device)
    chunk = paths_in_a_chunk(trade)
    for done in range(0, len(proceeds), chunk):
        count = min(chunk, len(proceeds) - done)
        parents = torch.arange(done, done + count, device=process.device) // inner
        branches = process.sample_par(count, at=later, first_path=done, **source)
        proceeds[done : done + count] = policy.proceeds(_spliced(paths, parents, branches), date + 1)
    return proceeds.view(outer, inner).mean(1)


def _spliced(paths: Any, parents: Tensor, branches: Any) -> Any:
    """The ``branches`` on all dates, since a payoff may read the past: that of their ``parents``."""

    def splice(whole: Tensor, rest: Tensor) -> Tensor:
        return torch.cat([whole[..., : -rest.shape[-1]].index_select(0, parents), rest], -1)

    return tree_map(splice, paths, branches)
