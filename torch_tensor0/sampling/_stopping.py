"""When an expectation has met its target error.

A sample's variance says nothing of payouts that it has not met, and little when a few paths make up most of
it. So an error counts only once no single path dominates it.
"""

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# An error counts once no path gives more than one part in this many of the variance. For a digital payoff
# that takes as many payouts, which fix its error to about a tenth.
_FEWEST_PARTS = 20
# A value is taken for a constant after this many paths at least. A payout's chance is then below 2e-7.
_PATHS_OF_A_CONSTANT = 1 << 24


class Deviations(NamedTuple):
    """The sum and the largest of the squared deviations from their mean, among ``count`` paths."""

    count: int  # type: ignore[assignment]
    total: Tensor
    largest: Tensor


def deviations_of(values: Tensor, axis: int, sampler: str) -> Deviations:
    units = values.detach().movedim(axis, -1).to(torch.promote_types(values.dtype, torch.float64))
    if sampler == "antithetic":
        units = units.unflatten(-1, (-1, 2)).mean(-1)
    shifted = units - units[..., :1]  # A constant becomes exactly 0, which its mean might not give.
    squares = (shifted - shifted.mean(-1, keepdim=True)).abs().square()
    return Deviations(values.shape[axis], squares.sum(-1), squares.amax(-1))


class Verdict(NamedTuple):
    """How the errors after ``done`` paths stand against ``target``."""

    target: float
    done: int
    worst: float  # The largest error, or NaN if any is.
    has_constant: bool  # Some entry has not varied.
    has_rare: bool  # A few paths make up the variance of some entry.

    @property
    def is_final(self) -> bool:
        if math.isnan(self.worst):
            return True
        # With none in n paths a payout's chance is below 3 / n, so one of size 1 would be within the target.
        may_hide = self.has_constant and self.done < max(_PATHS_OF_A_CONSTANT, 3 / self.target)
        return self.worst <= self.target and not self.has_rare and not may_hide

    def paths_to_add(self, sampler: str) -> float:
        # Sobol points are balanced at powers of two.
        if sampler == "sobol" or self.has_constant or self.has_rare:
            return self.done
        return self.done * min(1.05 * min(self.worst / self.target, 9) ** 2 - 1, 7)

    def warn_unless_met(self) -> None:
        if not self.worst <= self.target:
            problem = f"the standard error is {self.worst:.3g} after {self.done} paths, not {self.target}"
            remedy = "Raise m"
        elif self.has_rare:
            problem = f"a few of the {self.done} paths make up the variance, so the error is unreliable"
            remedy = "Raise m"
        elif self.has_constant:
            problem = f"a value of f did not vary in {self.done} paths, so its error of 0 proves nothing"
            remedy = "If it is a constant, leave it out. If not, it takes more paths, and no target_stderr"
        else:
            return
        warnings.warn(f"expectation: {problem}. {remedy}.", RuntimeWarning, 6)


def verdict_of(stderr: Tensor, runs: Sequence[Deviations], target: float) -> Verdict:
    total = torch.stack([run.total for run in runs]).sum(0)
    largest = torch.stack([run.largest for run in runs]).amax(0)
    is_constant = (total == 0) | (stderr == 0)
    columns = [stderr.detach().double(), is_constant.double(), (total < _FEWEST_PARTS * largest).double()]
    errors, constant, rare = torch.stack(columns).reshape(3, stderr.numel()).tolist()
    worst = max(errors, key=lambda error: (math.isnan(error), error), default=0.0)
    return Verdict(target, sum(run.count for run in runs), worst, any(constant), any(rare))
