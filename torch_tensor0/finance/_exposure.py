"""The future values of a trade by path and date, and the profiles of exposure that follow from them."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.operators._keys import branched
from torch_tensor0.finance._bermudan import policy_apart_from
from torch_tensor0.finance._policy import Policy
from torch_tensor0.finance._regression import Fit, blocks_backward, fitted, observed_in_chunks
from torch_tensor0.finance._trade import Features, Observed, Payoff, Trade, decided
from torch_tensor0.modelling._parameters import Value, as_parameter
from torch_tensor0.ops._dynamo import never_compiled
from torch_tensor0.processes._process import Key, Points, Process, key_of
from torch_tensor0.sampling._estimates import Estimate
from torch_tensor0.sampling._means import expectation
from torch_tensor0.sampling._question import Question
from torch_tensor0.sampling.windows._refusals import refusal_saying

_NO_CURVATURE = (
    "exposure has no second derivatives: they need the move of the regression, which is held fixed. Take the "
    "difference of the first derivatives from two calls with the same key."
)
_NO_SLOPE = (
    "exposure has no derivatives with early_exercise=True: they need the move of the exercise boundary, "
    "which is held fixed. Take the difference of two calls with the same key."
)


class Exposure(NamedTuple):
    """The result of :func:`exposure`: what a trade is worth on each date, just after any payment on it.

    Attributes:
        times: The times of the dates.
        values: The value V on each path and date, in the money of that date, with the shape ``(m, dates)``.
            It has no derivatives.
        positive: The discounted expected positive exposure E[D max(V, 0)] on each date, with its error. D is
            the discount factor to time 0.
        negative: The discounted expected negative exposure E[D min(V, 0)].
    """

    times: Tensor
    values: Tensor
    positive: Estimate
    negative: Estimate

    def quantile(self, q: Value) -> Tensor:
        """The potential future exposure: quantiles over the paths of the trade's value on each date.

        Args:
            q: The level of the quantile, between 0 and 1, or an array of levels.

        Returns:
            A tensor of shape ``(*q.shape, dates)``. It is not discounted, and not floored at 0.
        """
        levels = torch.as_tensor(as_parameter("quantile", "q", q), dtype=torch.float64)
        if not ((levels >= 0) & (levels <= 1)).all():
            raise ValueError(f"quantile: q must be between 0 and 1, got {q!r}.")
        levels = levels.to(self.values)
        # Date by date, since torch takes at most 2^24 values.
        by_date = [column.quantile(levels.flatten()) for column in self.values.T]
        return torch.stack(by_date, -1).reshape(*levels.shape, len(by_date))


@never_compiled
def exposure(
    process: Process,
    payoff: Payoff,
    m: int,
    *,
    at: Points | None = None,
    at_times: Value | None = None,
    discount: Any = None,
    basis: Features | None = None,
    key: Key | None = None,
    early_exercise: bool = False,
) -> Exposure:
    """The future values of a trade by path and date, and its expected positive and negative exposures.

    The values come from a regression of each path's later cash flows on its state, in float64. The expected
    exposures use that regression only for the sign of the value: they average the later cash flows themselves
    over ``m`` other paths. So its errors enter them only at second order. They have first derivatives.

    Args:
        process: The model, under the pricing measure and without a batch of parameters.
        payoff: A function that takes a chunk of paths on the dates, and returns the undiscounted cash flow on
            each, of either sign, with the shape ``(paths, dates)``.
        m: The number of paths of the regression, and also of the expected exposures.
        at: The increasing indices of the grid points that are the dates. All by default.
        at_times: The times of those points, in place of ``at``.
        discount: A rate, a ``DiscountCurve``, a factor for each date, or a function of the paths, as in
            :func:`bermudan`. None means no discounting.
        basis: A function of the paths that gives the features to regress on, as in :func:`bermudan`.
        key: An int or a key tensor. The values belong to the paths of ``process.sample_par(m, key=key)``.
        early_exercise: Whether the trade is a Bermudan option, which is settled in cash and is then worth 0.
            ``payoff`` then returns the exercise values, with 0 on the dates without a right to exercise, and
            the results have no derivatives.

    Returns:
        The :class:`Exposure` ``(times, values, positive, negative)``.

    Example:
        >>> import torch
        >>> from torch_tensor0 import finance
        >>> from torch_tensor0.processes import Gbm
        >>> is_last = torch.arange(5) == 4
        >>> found = finance.exposure(Gbm(0.0, 0.2, 5, x0=100.0), lambda s: (s - 100) * is_last, 50_000, key=1)
        >>> bool(abs(found.positive.mean[2] - 5.637) < 3 * found.positive.stderr[2])  # A call to that date.
        True
    """
    if early_exercise not in (True, False):
        raise TypeError(f"exposure: early_exercise must be True or False, got {early_exercise!r}.")
    trade = Trade("exposure", process, payoff, m, at=at, at_times=at_times, discount=discount, basis=basis)
    drawn = key_of(process, key)
    values = torch.empty(trade.dates, trade.m, dtype=process.dtype, device=process.device)
    if early_exercise:
        policy = policy_apart_from(trade, drawn)
        _regress_option(policy, drawn, values)
        parts, refusal = _option_parts(policy), (_NO_SLOPE, 1)
    else:
        parts, refusal = _flow_parts(trade, _regress_flows(trade, drawn, values)), (_NO_CURVATURE, 2)
    mean, stderr = expectation(
        trade.call(branched(drawn, 2)), Question("exposure", parts, None, Tensor), None, False
    )
    message, order = refusal
    positive, negative = map(Estimate, mean + refusal_saying(message, [mean], order), stderr.detach())
    return Exposure(trade.times.detach(), values.T, positive, negative)


def _sums_after(flows: Tensor, axis: int) -> Tensor:
    """For each date along ``axis``, the sum of the ``flows`` on later dates."""
    running = flows.cumsum(axis)
    return running.narrow(axis, flows.shape[axis] - 1, 1) - running


@torch.no_grad()
def _regress_flows(trade: Trade, key: Tensor, values: Tensor) -> Fit:
    """The value of the later cash flows. It fills ``values`` (dates, paths) for the paths of ``key``."""
    beyond_block = torch.zeros(trade.m, dtype=torch.float64, device=values.device)
    for block in blocks_backward(trade, key):
        flows = block.amounts * block.discounts
        later = _sums_after(flows, 0) + beyond_block
        beyond_block = later[0] + flows[0]
        features = block.fit.basis.features(block.centred)
        coefficients = fitted(features, later / block.discounts)
        values[block.dates] = (coefficients @ features)[:, 0]
        block.fit.coefficients[block.dates] = coefficients
    return block.fit


def _flow_parts(trade: Trade, value: Fit) -> Payoff:
    """A function of the paths whose mean has the positive and the negative exposure on each date."""
    soundness = value.soundness()

    def are_positive(observed: Observed) -> Tensor:
        return torch.cat([piece > 0 for piece, _ in value.in_pieces(trade, observed)], 1).T

    def parts(paths: Any) -> Tensor:
        observed = trade.observe(paths)
        is_positive = decided(observed.amounts.detach(), partial(are_positive, observed))
        later = _sums_after(observed.amounts * observed.discounts, 1) * soundness
        return torch.stack([later * is_positive, later * ~is_positive], 1).to(trade.process.dtype)

    return parts


def _option_parts(policy: Policy) -> Payoff:
    """A function like that of ``_flow_parts`` for the holder of an option, whose value is never negative."""
    trade = policy.trade

    def parts(paths: Any) -> Tensor:
        observed = trade.observe(paths)
        stops = policy.stops(observed)
        is_held = torch.arange(trade.dates, device=stops.device) < stops[:, None]
        later = policy.proceeds_at(observed, stops)[:, None] * is_held
        return torch.stack([later, torch.zeros_like(later)], 1).to(trade.process.dtype)

    return parts


@torch.no_grad()
def _regress_option(policy: Policy, key: Tensor, values: Tensor) -> None:
    """Fill ``values`` (dates, paths) with the value of ``policy`` on the paths of ``key``."""
    trade = policy.trade
    stops, proceeds = map(torch.cat, zip(*_outcomes(policy, key), strict=True))
    dates = torch.arange(trade.dates, device=values.device)[:, None]
    for block in blocks_backward(trade, key):
        is_held, is_in_money = dates[block.dates] < stops, block.amounts > 0
        targets = proceeds / block.discounts
        value = torch.zeros_like(block.amounts)
        # One polynomial cannot follow both the slope in the money and the flat tail out of it.
        for region in (is_held & is_in_money, is_held & ~is_in_money):
            features = block.fit.basis.features(block.centred, region)
            value += (fitted(features, targets.expand_as(value)) @ features)[:, 0]
        values[block.dates] = value.clamp_(min=0)


def _outcomes(policy: Policy, key: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The dates of exercise and the proceeds, for one chunk of the paths of ``key`` after another."""
    for observed in observed_in_chunks(policy.trade, key):
        stops = policy.stops(observed)
        yield stops, policy.proceeds_at(observed, stops)
