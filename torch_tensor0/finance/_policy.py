"""When to exercise: the method of Longstaff and Schwartz (2001)."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tensor0.finance._regression import Fit, blocks_backward, inverse_grams
from torch_tensor0.finance._trade import Observed, Trade, decided

# With fewer paths in the money for each feature a fit is noise, and the holder waits.
_PATHS_PER_FEATURE = 2


class Policy(NamedTuple):
    """Exercise on the first date on which the payoff is above both 0 and the ``continuation`` value."""

    trade: Trade
    continuation: Fit
    soundness: Tensor  # See ``Fit.soundness``.

    def waits(self, observed: Observed) -> Iterator[Tensor]:
        """1 where a holder who is still there waits, and else 0, in pieces of shape (dates, paths)."""
        for continuation, amounts in self.continuation.in_pieces(self.trade, observed):
            yield continuation.clamp_(min=0).ge_(amounts)  # A payoff of NaN is taken, and shows in the price.

    def stops(self, observed: Observed, earliest: int = 0) -> Tensor:
        """The date on which each path exercises, from ``earliest`` on. It is the number of dates if never."""
        dates = self.trade.dates

        def decide() -> Tensor:
            numbers = torch.arange(earliest, dates, dtype=torch.float64, device=observed.amounts.device)
            firsts = [
                waits[earliest:].mul_(dates).add_(numbers[:, None]).amin(0) for waits in self.waits(observed)
            ]
            return torch.cat(firsts).long().clamp_(max=dates)

        return decided(observed.amounts.detach(), decide)

    def proceeds(self, paths: Any, earliest: int = 0) -> Tensor:
        """What the policy earns on each path, discounted to time 0, in float64."""
        observed = self.trade.observe(paths)
        return self.proceeds_at(observed, self.stops(observed, earliest))

    def proceeds_at(self, observed: Observed, stops: Tensor) -> Tensor:
        """The discounted payoff of each path on its date in ``stops``, or 0 if that is past the last."""
        amounts, discounts, _ = observed
        chosen = stops.clamp(max=self.trade.dates - 1)[:, None]
        paid = amounts.gather(1, chosen) * discounts.expand_as(amounts).gather(1, chosen)
        return paid[:, 0].where(stops < self.trade.dates, 0.0) * self.soundness


@torch.no_grad()
def fit_policy(trade: Trade, key: Tensor) -> Policy:
    """The policy from the paths of ``key``.

    The target is a path's later proceeds, discounted to time 0. So the features are weighted by its discount
    factor, and by 0 out of the money, and the coefficients give a value in the money of their own date.
    Decisions are held as 0 and 1 in float64, on which a CPU is several times as fast as on booleans.
    """
    proceeds = torch.zeros(trade.m, dtype=torch.float64, device=trade.process.device)
    for block in blocks_backward(trade, key):
        is_in_money = torch.gt(block.amounts, 0, out=proceeds.new_empty(block.amounts.shape))
        is_sparse = is_in_money.sum(1, keepdim=True) < _PATHS_PER_FEATURE * block.fit.basis.size
        if block.dates.stop == trade.dates:
            is_sparse[-1:].fill_(False)  # There is nothing to wait for.
        weights = is_in_money.mul_(block.discounts * ~is_sparse)
        features = block.fit.basis.features(block.centred, weights)
        inverses = inverse_grams(features)
        coefficients = block.fit.coefficients[block.dates, 0]
        by_date = zip(features, features.mT, inverses, block.amounts * weights, coefficients, strict=True)
        # On a GPU the five launches of this loop are most of the time of a fit.
        for rows, columns, inverse, gains, fit in reversed(list(by_date)):
            torch.mv(inverse, torch.mv(rows, proceeds), out=fit)
            proceeds.lerp_(gains, torch.mv(columns, fit).lt_(gains))
        coefficients[:, :1].masked_fill_(is_sparse, torch.inf)
    return Policy(trade, block.fit, block.fit.soundness())
