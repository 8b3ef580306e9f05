"""What the levels drawn so far say about the bias of their sum, and about the paths that each needs.

Every tensor has a row for each level, and a column for each entry of the payoffs or of their derivatives.
"""

import math

import torch
from torch import Tensor

# The share of the mean square error that is left to the bias.
BIAS_SHARE = 0.25
# Weak orders: that of a running extreme, and that of most schemes. A higher one is not relied on.
_LOWEST_ORDER, _HIGHEST_ORDER = 0.5, 1.0
# The order is fitted on at most so many of the finest levels, and the size of the bias on one fewer.
_FITTED_LEVELS = 4
# A mean shows an order only if it lies so many errors from 0.
_CLEAR = 3.0
# A correction that few paths have may be missed. So a variance is taken to fall by at most this factor.
_STEEPEST_FALL = 8.0
# A sum is believed only if no path moves it by more than the target over this.
_FEWEST_PAYOUTS = 5.0
# A payoff that has never varied may be a rare one. It is believed after paths with so many steps in all.
_STEPS_OF_A_CONSTANT = 1 << 22


def paths_for_error(variances: Tensor, costs: list[int], targets: Tensor | float) -> Tensor:
    """The paths of each level that meet all ``targets`` at about the least cost (Giles 2008)."""
    rows = list(variances)
    for level in range(2, len(rows)):
        rows[level] = rows[level].maximum(rows[level - 1] / _STEEPEST_FALL)
    spreads, root_costs = torch.stack(rows).sqrt() / targets, variances.new_tensor(costs).sqrt().unsqueeze(-1)
    return (spreads / root_costs * (spreads * root_costs).sum(0)).amax(-1) / (1 - BIAS_SHARE)


def paths_for_belief(largest: Tensor, costs: list[int], target: float) -> Tensor:
    """The paths after which a level's variance does not rest on a few rare payouts, or on none.

    ``largest`` is the furthest that one path has moved the sum of a level's terms.
    """
    paths = largest.amax(-1) * _FEWEST_PAYOUTS / target
    if (largest[0] == 0).any():
        paths[0].clamp_(min=_STEPS_OF_A_CONSTANT / costs[0])
    return paths


def bias_of(means: Tensor, errors: Tensor) -> Tensor:
    """The size of the sum of all the finer levels' means, if they go on falling geometrically.

    The mean of the finest level is noisy, so those before it are carried to it and weighed in. Where the
    means change their sign, that would hide what the finest one shows clearly, which then counts instead.
    """
    means, errors = means[1:][-_FITTED_LEVELS:], errors[1:][-_FITTED_LEVELS:]
    heights = torch.arange(1 - len(means), 1, dtype=means.dtype, device=means.device).unsqueeze(-1)
    order = _weak_order(heights, means, errors)
    factors = (order * heights).exp2()
    carried, spreads = ((each * factors)[1 - _FITTED_LEVELS :] for each in (means, errors))
    weights = (-2 * spreads.clamp(min=torch.finfo(spreads.dtype).tiny).log()).softmax(0)
    finest = (weights * carried).sum(0).abs().maximum(means[-1].abs() - 2 * errors[-1])
    return finest / (order.exp2() - 1)


def _weak_order(heights: Tensor, means: Tensor, errors: Tensor) -> Tensor:
    """The slope of -log2 |mean| over the levels with a clear mean. With fewer than two, it is the lowest."""
    is_clear = means.abs() > _CLEAR * errors
    count = is_clear.sum(0)
    centred = (heights - (heights * is_clear).sum(0) / count.clamp(min=1)) * is_clear
    slope = (centred * means.abs().where(is_clear, 1).log2()).sum(0) / centred.square().sum(0)
    return (-slope).where(count > 1, _LOWEST_ORDER).clamp(_LOWEST_ORDER, _HIGHEST_ORDER)


def is_too_large(bias: Tensor, targets: Tensor | float) -> Tensor:
    return bias > math.sqrt(BIAS_SHARE) * targets
