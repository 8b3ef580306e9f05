"""Means and their standard errors. The formulas serve torch and JAX.

A sampler's paths come in independent units: single paths, antithetic pairs, or whole Sobol replicates. An
error is always that of a mean over such units.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.noise._sobol import REPLICATES
from torch_tensor0.modelling._parameters import as_parameter
from torch_tensor0.ops._arguments import constant, is_inexact

# A number of paths must be a multiple of this.
MULTIPLES = {"independent": 1, "antithetic": 2, "sobol": REPLICATES}


class Estimate(NamedTuple):
    """A Monte Carlo mean and its standard error, as ``expectation`` and ``greeks`` give them.

    Attributes:
        mean: The mean over the paths. It has the shape of ``f``'s result without the axis of the paths.
        stderr: The standard error of each entry, from independent paths, antithetic pairs or Sobol
            replicates. It is NaN if there is only one of those.
    """

    mean: Tensor
    stderr: Tensor


class Moments(NamedTuple):
    """A summary of the units among ``count`` paths.

    If they are in replicates, ``mean`` has a last axis for those, and ``spread`` is 0. An entry is then a
    replicate's sum over the mean size of a replicate, so that runs merge by their counts alone.
    """

    count: int  # type: ignore[assignment]
    mean: Any
    spread: Any  # Their standard deviation, which unlike a variance has the range of the values.


class Replicates(NamedTuple):
    """Unit j of a run is in replicate ``(first_unit + j) % number``."""

    number: int
    first_unit: int


class Arrays(NamedTuple):
    """A library, torch or jax.numpy, with the operations that the two spell differently."""

    xp: Any
    detach: Callable[[Any], Any]
    moveaxis: Callable[[Any, int, int], Any]  # Torch's function of that name fails under vmap.
    cast: Callable[[Any, Any], Any]  # An array in this dtype.
    converted: Callable[[Any, Any], Any]  # Numbers or an array, with the dtype and device of the second.
    is_inexact: Callable[[Any], bool]


def _converted(values: Any, like: Tensor) -> Tensor:
    """``values`` with the dtype and the device of ``like``, without waiting for that device."""
    if isinstance(values, (list, tuple)) and all([isinstance(value, (int, float)) for value in values]):
        return constant(values, like.dtype, like.device)
    given = values if isinstance(values, Tensor) else as_parameter("control", "known_mean", values)
    if isinstance(given, Tensor):
        return given.to(like.device, like.dtype, non_blocking=like.is_cuda)
    return like.new_full((), given)


def _cast(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.to(dtype)


TORCH = Arrays(torch, torch.detach, torch.movedim, _cast, _converted, is_inexact)


def check_multiple(call: str, sampler: str, m: int, first_path: int) -> None:
    if m % MULTIPLES[sampler] or first_path % MULTIPLES[sampler]:
        raise ValueError(
            f"{call}: with sampler={sampler!r}, m and first_path must be multiples of "
            f"{MULTIPLES[sampler]}, got {m} and {first_path}."
        )


def even_shares(m: int, parts: int, multiple: int) -> list[int]:
    """``m`` paths dealt into ``parts`` shares, each a ``multiple``. The larger shares come first."""
    each, spare = divmod(m // multiple, parts)
    return [(each + (part < spare)) * multiple for part in range(parts)]


def scale_of(arrays: Arrays, values: Any) -> Any:
    """A divisor for each row, after which squares neither overflow nor vanish in float32."""
    xp = arrays.xp
    return xp.clip(xp.amax(abs(arrays.detach(values)), axis=-1), 1e-30, 1e30)


def root(xp: Any, variance: Any) -> Any:
    """The square root, with a slope of 0 at 0.

    An infinite slope would turn the gradient of the mean into NaN when compiled.
    """
    is_zero = variance == 0
    return xp.where(is_zero, 0, xp.sqrt(xp.where(is_zero, 1, variance)))


def spread_of(arrays: Arrays, units: Any, mean: Any, log_weights: Any = None) -> Any:
    """The standard deviation along the last axis."""
    if log_weights is None and isinstance(units, Tensor):
        # Torch's own has a slope of 0 at 0, and on a CPU it adds in float64. A small call feels the rest.
        if units.is_cpu or units.dtype == torch.float64:
            return units.std(-1, correction=0)
        scale = scale_of(arrays, units)
        return scale * (units / scale[..., None]).std(-1, correction=0)
    xp, detach = arrays.xp, arrays.detach
    scale = scale_of(arrays, units)
    variance = xp.var(units / scale[..., None], axis=-1, correction=0)
    if log_weights is not None:
        # A variance is a mean of squares, so its derivative takes the likelihood ratio like any other.
        squares = abs((units - mean[..., None]) / scale[..., None]) ** 2
        weighted = (squares + (squares - detach(variance)[..., None]) * xp.expm1(log_weights)).mean(-1)
        variance = detach(variance) + (weighted - detach(weighted))
    return scale * root(xp, variance)


def moments_of(
    arrays: Arrays,
    sampler: str,
    axis: int,
    values: Any,
    log_weights: Any,
    replicates: Replicates | None = None,
    baseline: Any = None,
) -> Moments:
    """The moments of ``values``, which have their paths along ``axis``.

    ``log_weights`` are 0, or None. Their derivatives are the scores of each path's discrete draws. They
    multiply the values less a ``baseline``, which lowers the variance, and must be independent of the paths.
    By default each unit has the mean of the others.
    """
    xp, detach = arrays.xp, arrays.detach
    count, multiple = values.shape[axis], MULTIPLES[sampler]

    def by_unit(array: Any) -> Any:
        """``array`` with the axes (..., unit, path within it)."""
        split = arrays.moveaxis(array, axis, -1)
        split = split.reshape((*split.shape[:-1], count // multiple, multiple))
        return split.mT if sampler == "sobol" else split

    def unit_means(grouped: Any) -> Any:
        return grouped[..., 0] if multiple == 1 else grouped.mean(-1)

    grouped = by_unit(values)
    units = weighted = unit_means(grouped)
    if log_weights is not None:
        if baseline is None:
            own = detach(units)[..., None]
            baseline = (own.sum(-2)[..., None] - own) / max(own.shape[-2] - 1, 1)
        else:
            baseline = baseline[..., None, None]
        scores = by_unit(log_weights.reshape((*log_weights.shape, *[1] * (values.ndim - log_weights.ndim))))
        weighted = units + unit_means((grouped - baseline) * xp.expm1(scores))
        log_weights = unit_means(scores)
    if replicates is not None:
        weighted = _by_replicate(xp, weighted, replicates)
    if replicates is not None or sampler == "sobol":
        return Moments(count, weighted, xp.zeros_like(weighted.real))
    mean = weighted.mean(-1)
    return Moments(count, mean, spread_of(arrays, units, mean, log_weights))


def _by_replicate(xp: Any, units: Any, replicates: Replicates) -> Any:
    """Each replicate's sum of ``units``, over the mean size of a replicate."""
    *shape, count = units.shape
    before = replicates.first_unit % replicates.number
    after = -(before + count) % replicates.number
    if before or after:
        zeros = [xp.broadcast_to(xp.zeros_like(units[..., :1]), (*shape, size)) for size in (before, after)]
        units = xp.concatenate([zeros[0], units, zeros[1]], -1)
    rows = units.reshape((*shape, (before + count + after) // replicates.number, replicates.number))
    return rows.sum(-2) * (replicates.number / count)


def merged(arrays: Arrays, runs: Sequence[Moments]) -> Moments:
    if len(runs) == 1:
        return runs[0]
    xp = arrays.xp
    count = sum(run.count for run in runs)
    # Sums of small differences lose less to rounding, and leave a constant as it is.
    origin = arrays.detach(runs[0].mean)
    origin = xp.where(xp.isfinite(origin), origin, 0)
    mean = origin + xp.stack([run.count / count * (run.mean - origin) for run in runs]).sum(0)
    terms = [(run.count / count) ** 0.5 * term for run in runs for term in (run.spread, abs(run.mean - mean))]
    deviations = xp.stack(terms, -1)
    scale = scale_of(arrays, deviations)
    return Moments(count, mean, scale * root(xp, ((deviations / scale[..., None]) ** 2).sum(-1)))


def estimate_from(arrays: Arrays, mean: Any, spread: Any, units: int) -> Estimate:
    """The estimate from the ``spread`` of this many ``units``. One shows none, so its error is NaN."""
    return Estimate(mean, spread / (units - 1) ** 0.5 if units > 1 else arrays.xp.full_like(spread, math.nan))


def estimate_of(arrays: Arrays, sampler: str, moments: Moments) -> Estimate:
    count, mean, spread = moments
    if sampler == "sobol":
        replicates, mean = mean, mean.mean(-1)
        return estimate_from(arrays, mean, spread_of(arrays, replicates, mean), REPLICATES)
    return estimate_from(arrays, mean, spread, count // MULTIPLES[sampler])
