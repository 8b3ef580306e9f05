"""From the answers to a question, path by path, to their estimates. It serves torch and JAX."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch_tensor0.sampling._estimates import (
    MULTIPLES,
    Arrays,
    Estimate,
    Moments,
    Replicates,
    estimate_of,
    even_shares,
    merged,
    moments_of,
)
from torch_tensor0.sampling._question import Question
from torch_tensor0.sampling._replicates import (
    Controls,
    check_control_count,
    controls_from,
    estimate_from_replicates,
    replicates_for,
)

# The moments of each array of a question, over one range of paths.
Run = list[Moments]


class Averaging(NamedTuple):
    """How one call averages the answers to ``question``, over ``m`` paths from ``first_path`` on."""

    arrays: Arrays
    question: Question
    sampler: str
    axis: int  # That of the paths, which follows the batch axes.
    dtype: Any  # That of the paths.
    m: int
    first_path: int
    is_corrected: bool = True  # The controls, if there are any, correct the estimates.

    @property
    def has_replicates(self) -> bool:
        """Whether the means of a run have a last axis of replicates."""
        return self.sampler == "sobol" or bool(self.question.controls)

    @property
    def has_independent_paths(self) -> bool:
        """Whether an error is the spread of single paths, and not of pairs or replicates."""
        return self.sampler == "independent" and not self.question.controls

    def averageable(self, values: Any) -> Any:
        """``values``, in the paths' dtype if they are whole or half, which would round the mean too much."""
        is_kept = self.arrays.is_inexact(values) and values.dtype.itemsize >= 4
        return values if is_kept else self.arrays.cast(values, self.dtype)

    def run(
        self, values: Sequence[Any], log_weights: Any, first: int, baselines: Sequence[Any] | None = None
    ) -> Run:
        """The moments of ``values``, which belong to the paths from ``first`` on. See ``moments_of``."""
        replicates = None
        if self.question.controls and self.sampler != "sobol":
            first_unit = (first - self.first_path) // MULTIPLES[self.sampler]
            replicates = Replicates(replicates_for(self.sampler, self.m), first_unit)
        return [
            moments_of(
                self.arrays,
                self.sampler,
                self.axis,
                self.averageable(each),
                log_weights,
                replicates,
                baseline,
            )
            for each, baseline in zip(values, baselines or [None] * len(values), strict=True)
        ]

    def means(self, run: Run) -> list[Any]:
        """The plain mean of each array in ``run``."""
        return [each.mean.mean(-1) if self.has_replicates else each.mean for each in run]

    def check_alike(self, first: Run, later: Run) -> None:
        shapes = [[tuple(each.mean.shape) for each in run] for run in (first, later)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                "f must give each path the same shape in every chunk, but its means had the shapes "
                f"{shapes[0]} and then {shapes[1]}. If the paths end at a horizon, give max_events."
            )

    def merged(self, runs: Sequence[Run]) -> Run:
        """The moments over all the paths of ``runs``."""
        for run in runs[1:]:
            self.check_alike(runs[0], run)
        return [merged(self.arrays, column) for column in zip(*runs, strict=True)]

    def estimates(self, runs: Sequence[Run]) -> list[Estimate]:
        """The estimate of each payoff from ``runs``, which make up a range that starts at ``first_path``."""
        whole = self.merged(runs)
        if not self.question.controls:
            return [estimate_of(self.arrays, self.sampler, each) for each in whole]
        units = whole[0].count // (1 if self.sampler == "sobol" else MULTIPLES[self.sampler])
        counts = even_shares(units, replicates_for(self.sampler, self.m), 1)
        means = [each.mean for each in whole]
        if counts[0] != counts[-1]:
            factors = [units / len(counts) / count for count in counts]
            means = [mean * self.arrays.converted(factors, mean.real) for mean in means]
        payoffs = self.question.payoff_count
        controls = self.controls(means[payoffs:], counts)
        return [estimate_from_replicates(self.arrays, mean, counts, controls) for mean in means[:payoffs]]

    def controls(
        self, means: Sequence[Any], counts: Sequence[int], is_pooled: bool = False
    ) -> Controls | None:
        """The question's controls, from the ``means`` of each over replicates of ``counts`` paths.

        Each member of a batch has its own, unless they are pooled: those are their means over the batch.
        """
        if not (means and self.is_corrected):
            return None
        xp, call = self.arrays.xp, self.question.call
        rows, known = [], []
        for mean, known_mean in zip(means, self.question.known_means, strict=True):
            shape = tuple(mean.shape[:-1])
            if mean.dtype != mean.real.dtype:
                raise TypeError(f"{call}: a control must be real, got {mean.dtype}. Stack its two parts.")
            exact = self.arrays.converted(known_mean, mean)
            sizes = zip(reversed(exact.shape), reversed(shape), strict=False)
            if exact.ndim > len(shape) or any([size not in (1, whole) for size, whole in sizes]):
                raise ValueError(
                    f"{call}: a control's known_mean has the shape {tuple(exact.shape)}, which does not "
                    f"broadcast to the shape of its mean, {shape}."
                )
            flat = (*shape[: self.axis], math.prod(shape[self.axis :]))
            rows.append(mean.reshape((*flat, len(counts))))
            known.append(xp.broadcast_to(exact, shape).reshape(flat))
        precision = max([xp.finfo(dtype).eps for dtype in (self.dtype, *[mean.dtype for mean in means])])
        all_rows, all_known = xp.concatenate(rows, -2), xp.concatenate(known, -1)
        check_control_count(call, all_known.shape[-1], len(counts))
        for _ in range(self.axis if is_pooled else 0):
            all_rows, all_known = all_rows.mean(0), all_known.mean(0)
        return controls_from(self.arrays, all_rows, all_known, counts, float(precision))
