"""Means and their standard errors. The formulas take torch or jax.numpy as ``xp``.

A sampler's paths come in independent units: single paths, antithetic pairs, or whole Sobol replicates. An
error is always that of a mean over such units.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torch_tensor0.engine._sobol import REPLICATES

# A number of paths must be a multiple of this.
MULTIPLES = {"independent": 1, "antithetic": 2, "sobol": REPLICATES}


class Estimate(NamedTuple):
    """A Monte Carlo mean and its standard error."""

    mean: Tensor
    stderr: Tensor


class Moments(NamedTuple):
    """Of the units among ``count`` paths. For Sobol points, ``mean`` has a last axis for the replicates."""

    count: int  # type: ignore[assignment]
    mean: Any
    variance: Any


def check_multiple(sampler: str, m: int, first_path: int) -> None:
    if m % MULTIPLES[sampler] or first_path % MULTIPLES[sampler]:
        raise ValueError(
            f"expectation: with sampler={sampler!r}, m and first_path must be multiples of "
            f"{MULTIPLES[sampler]}, "
            f"got {m} and {first_path}."
        )


def moments_of(xp: Any, sampler: str, axis: int, values: Any, log_weights: Any, detach: Any) -> Moments:
    """``log_weights`` are 0, or None. Their derivatives are the scores of each path's discrete draws."""
    count, multiple = values.shape[axis], MULTIPLES[sampler]

    def by_unit(array: Any) -> Any:
        """(..., unit, path within it)."""
        split = xp.moveaxis(array, axis, -1)
        split = split.reshape((*split.shape[:-1], count // multiple, multiple))
        return split.mT if sampler == "sobol" else split

    grouped = by_unit(values)
    if log_weights is not None:
        # The mean of the other units is a baseline that lowers the variance and adds no bias.
        own = detach(grouped).mean(-1)[..., None]
        baseline = (own.sum(-2)[..., None] - own) / max(own.shape[-2] - 1, 1)
        aligned = log_weights.reshape((*log_weights.shape, *[1] * (values.ndim - log_weights.ndim)))
        grouped = grouped + (grouped - baseline) * xp.expm1(by_unit(aligned))
    units = grouped[..., 0] if multiple == 1 else grouped.mean(-1)
    if sampler == "sobol":
        return Moments(count, units, xp.zeros_like(units.real))
    return Moments(count, units.mean(-1), xp.var(units, axis=-1, correction=0))


def estimate_of(xp: Any, sampler: str, runs: Sequence[Moments]) -> Estimate:
    count, mean, variance = runs[0]
    if len(runs) > 1:
        count = sum(run.count for run in runs)
        mean = xp.stack([run.count / count * run.mean for run in runs]).sum(0)
        variance = xp.stack(
            [run.count / count * (run.variance + abs(run.mean - mean) ** 2) for run in runs]
        ).sum(0)
    if sampler == "sobol":
        return Estimate(mean.mean(-1), xp.sqrt(xp.var(mean, axis=-1, correction=1) / REPLICATES))
    return Estimate(mean, xp.sqrt(variance / (count // MULTIPLES[sampler] - 1)))
