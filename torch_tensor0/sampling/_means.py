"""An expectation: its sums in the kernel or its chunks, and any differences that its derivatives need."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.ops._modes import may_be_differentiated_later, may_take_derivatives
from torch_tensor0.sampling._averaging import Averaging
from torch_tensor0.sampling._calls import Call, chunks_for_mean, needs_scores
from torch_tensor0.sampling._differences import MeansOf, differences_for
from torch_tensor0.sampling._error_slopes import with_error_refusals
from torch_tensor0.sampling._estimates import MULTIPLES, Estimate, check_multiple
from torch_tensor0.sampling._expectation import Target, check_shares, expectation_of, progress_bar
from torch_tensor0.sampling._fused import Fused
from torch_tensor0.sampling._points import Selection
from torch_tensor0.sampling._question import Function, Question
from torch_tensor0.sampling._ranks import Ranks
from torch_tensor0.sampling._sampler import Sampler
from torch_tensor0.sampling._sums import Report, summed_expectation
from torch_tensor0.sampling.windows._generators import repeater

# A call with a target may stop long before its m, so its windows are no narrower than for this many paths.
_PATHS_OF_A_TARGET = 1 << 20


def expectation(call: Call, question: Question, stderr: float | None, progress: bool) -> Any:
    """The result of ``Process.expectation``."""
    variant = call.sampler.definition.variant
    check_multiple("expectation", variant.sampler, call.m, call.first_path)
    if stderr is not None and (isinstance(stderr, str) or not stderr > 0):
        raise ValueError(f"expectation: target_stderr must be a number above 0, got {stderr!r}.")
    are_alike = call.noise is None and not (variant.per_path or variant.resumes)
    target = None if stderr is None else Target(float(stderr), may_stop_early=are_alike)
    m = min(call.m, _PATHS_OF_A_TARGET) if target and target.may_stop_early else call.m
    f = call._replace(m=m).function_for(question)
    whole, ranks = call.begin()
    mean = _Mean(f, whole, call.columns, call.averaging(question), m, ranks)
    may_differentiate = may_take_derivatives() or may_be_differentiated_later()
    differences = differences_for(call.sampler, f, whole, call.columns, m) if may_differentiate else None
    is_shown = progress and (ranks is None or ranks.rank == 0)
    with progress_bar(is_shown, call.m // (ranks.size if ranks else 1)) as report:
        if differences is None:
            return question.structured(mean.estimates(call.sampler, target, report)[0])
        repeating = repeater(whole.key.device)
        estimates, count = mean.estimates(differences.held, target, report)
    are_plain = not question.controls
    return question.structured(
        differences.in_estimates(estimates, repeating(mean.plain_means(count)), are_plain)
    )


class _Mean(NamedTuple):
    """The mean of ``f`` over the paths of ``whole``, which is expected to take ``m`` of them."""

    f: Function | Fused
    whole: Draw
    columns: Selection
    averaging: Averaging
    m: int
    ranks: Ranks | None

    def estimates(
        self, sampler: Sampler, target: Target | None, report: Report
    ) -> tuple[list[Estimate], int]:
        """The estimate of each payoff, and the number of paths that it took."""
        f, whole, columns, averaging, m, ranks = self
        is_scored, estimates, count = needs_scores(sampler), None, whole.m
        # A target looks at single paths, and the budget, which cuts streams, must not decide a sum's order.
        if isinstance(f, Fused) and not (target or sampler.has_streams(whole) or is_scored):
            check_shares("expectation", whole.m, MULTIPLES[averaging.sampler], ranks)
            estimates = summed_expectation(sampler, f, averaging, whole, ranks, report)
        if estimates and not averaging.has_replicates:  # The kernel's own squares gave the errors.
            return estimates, count
        if estimates is None:
            chunks = chunks_for_mean(sampler, f, whole, columns, m, None, report)
            estimates, count = expectation_of(chunks, averaging, target, ranks)
        return with_error_refusals(estimates, sampler, f, averaging, is_scored), count

    def plain_means(self, count: int) -> MeansOf:
        """What gives the means of a sampler's first ``count`` paths, without derivatives or controls."""
        averaging = self.averaging._replace(m=count, is_corrected=False)
        mean = self._replace(whole=self.whole._replace(m=count), averaging=averaging)

        def means_of(sampler: Sampler) -> list[Tensor]:
            with torch.no_grad():
                return [
                    estimate.mean.detach() for estimate in mean.estimates(sampler.detached(), None, None)[0]
                ]

        return means_of
