"""The price of a right to exercise early, and its Greeks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.engine.operators._keys import branched
from torch_tensor0.finance._policy import Policy, fit_policy
from torch_tensor0.finance._trade import Features, Payoff, Trade
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.ops._dynamo import never_compiled
from torch_tensor0.processes._process import Key, Points, Process, key_of
from torch_tensor0.sampling._derivatives import derivatives_from
from torch_tensor0.sampling._estimates import Estimate
from torch_tensor0.sampling._greeks import greeks
from torch_tensor0.sampling._means import expectation
from torch_tensor0.sampling._question import Question
from torch_tensor0.sampling.windows._refusals import refusal_saying

_NO_GAMMA = (
    "bermudan has no second derivatives: they need the move of the exercise boundary, which is held fixed. "
    "Take the difference of the first derivatives from two calls with the same key."
)


@never_compiled
def bermudan(
    process: Process,
    payoff: Payoff,
    m: int,
    *,
    at: Points | None = None,
    at_times: Value | None = None,
    discount: Any = None,
    basis: Features | None = None,
    key: Key | None = None,
    wrt: Sequence[Tensor] | None = None,
) -> Any:
    """The price of a Bermudan option, by the least-squares method of Longstaff and Schwartz (2001).

    An exercise policy is fitted on ``m`` paths by regression in float64, and valued on ``m`` other paths. So
    the result estimates a lower bound. It has first derivatives, which hold each path's exercise date fixed.
    Second derivatives are refused.

    Args:
        process: The model, under the pricing measure and without a batch of parameters.
        payoff: A function that takes a chunk of paths on the exercise dates, and returns the undiscounted
            exercise values, of shape ``(paths, dates)``. A value may depend on earlier dates of its path, but
            not on later ones. A value of 0 or less is never exercised.
        m: The number of paths of the fit, and also of the valuation.
        at: The increasing indices of the grid points on which the holder may exercise. All by default.
        at_times: The times of those points, in place of ``at``.
        discount: A continuously compounded rate, a ``DiscountCurve``, a factor for each date, or a function
            like ``payoff`` that gives each path's factors to time 0. None means no discounting.
        basis: A function of the paths that gives the features to regress on: a tensor of shape ``(paths,
            features, dates)``, or a list of such and of ``(paths, dates)``. A constant is added. By default
            they are polynomials in all the results of the process and in the payoff.
        key: An int or a key tensor. The policy is valued on the paths of ``process.sample_par(m, key=key)``.
        wrt: Tensors that require a gradient, in which to take Greeks.

    Returns:
        The price as an ``Estimate(mean, stderr)``. With ``wrt``, a pair ``(price, greeks)``, where ``greeks``
        has an ``Estimate`` of the gradient in each tensor. Their errors leave out that of the fitted policy.

    Example:
        >>> from torch_tensor0 import finance
        >>> from torch_tensor0.processes import Gbm
        >>> process = Gbm(0.06, 0.2, 51, x0=36.0)
        >>> put = finance.bermudan(process, lambda s: 40 - s, 20_000, at=range(1, 51), discount=0.06, key=1)
        >>> bool(abs(put.mean - 4.478) < 3 * put.stderr)
        True
    """
    derivatives = None if wrt is None else derivatives_from(wrt, 1, False)
    needs_graph = wrt is not None or torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(needs_graph):
        trade = Trade(
            "bermudan", process, payoff, m, at=at, at_times=at_times, discount=discount, basis=basis
        )
        drawn = key_of(process, key)
        policy = policy_apart_from(trade, drawn)
        if derivatives is None:
            return value_of(policy, drawn)
        price, slopes = greeks(trade.call(drawn), _question_of(policy), derivatives, False)
        return price, slopes


def policy_apart_from(trade: Trade, key: Tensor) -> Policy:
    """A policy that is fitted on other paths than those of ``key``."""
    return fit_policy(trade, branched(key, 1))


def value_of(policy: Policy, key: Tensor) -> Estimate:
    """The mean proceeds of ``policy`` on the paths of ``key``."""
    mean, stderr = expectation(policy.trade.call(key), _question_of(policy), None, False)
    # The error is not at its optimum in the policy, so with that held fixed it has no true derivative.
    return Estimate(mean + refusal_saying(_NO_GAMMA, [mean], 2), stderr.detach())


def _question_of(policy: Policy) -> Question:
    trade = policy.trade
    return Question(trade.owner, lambda paths: policy.proceeds(paths).to(trade.process.dtype), None, Tensor)
