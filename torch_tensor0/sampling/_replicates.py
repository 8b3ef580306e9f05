"""Estimates from the means of independent replicates, with control variates. They serve torch and JAX.

Controls are fitted by least squares on the replicates' means, each weighted by its share of the paths. The
estimate is the value of the fit at the controls' known means, with the standard error of that prediction.
Replicates run along the last axis of every array here.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch_tensor0.engine.noise._sobol import REPLICATES
from torch_tensor0.sampling._estimates import (
    MULTIPLES,
    Arrays,
    Estimate,
    estimate_from,
    root,
    scale_of,
    spread_of,
)

_MOST_REPLICATES = 256
# With this many units, the mean of a replicate is about normal.
_UNITS_PER_REPLICATE = 256
# A control adds nothing if what is new in it is within this many roundings of its means.
_ROUNDINGS = 4


def replicates_for(sampler: str, m: int) -> int:
    """How many replicates ``m`` paths make. Unit j, a path or an antithetic pair, is in number j mod that."""
    if sampler == "sobol":
        return REPLICATES
    units, replicates = m // MULTIPLES[sampler], REPLICATES
    while replicates < _MOST_REPLICATES and 2 * replicates * _UNITS_PER_REPLICATE <= units:
        replicates *= 2
    return min(replicates, units)


class Controls(NamedTuple):
    """Control variates, as orthonormal directions among the replicates. A redundant one's direction is 0."""

    directions: list[Any]  # Each has the shape (*B, replicates).
    misses: list[Any]  # How far the sample lies from the known means along each. The shape is (*B, 1).
    rank: Any  # How many directions are not 0, in that shape too.


def check_control_count(call: str, count: int, replicates: int) -> None:
    """With over half as many controls as replicates, fitting them would more than double the variance."""
    most = max(min(replicates // 2, replicates - 2), 0)
    if count > most:
        raise ValueError(
            f"{call}: control has {count} entries, but the {replicates} replicates of this call can fit at "
            f"most {most}. Combine some of them."
        )


def controls_from(
    arrays: Arrays, means: Any, known: Any, counts: Sequence[int], precision: float
) -> Controls:
    """The controls whose replicates have these ``means``, of shape ``(*B, controls, replicates)``.

    ``known`` has their exact means, without the last axis. ``precision`` is the relative rounding of a value.
    """
    xp, detach = arrays.xp, arrays.detach
    scale = scale_of(arrays, means)[..., None]
    mean, rows = _centred(arrays, means / scale, counts)
    misses = detach(mean[..., None] - known[..., None] / scale)
    roundings = xp.full_like(misses, _ROUNDINGS * precision)
    found = Controls([], [], xp.zeros_like(misses.sum(-2)))
    # Gram and Schmidt's method, which unlike a library's factorisations never waits for the device.
    for _ in range(means.shape[-2]):
        length = root(xp, (rows[..., :1, :] ** 2).sum(-1))[..., None]
        is_redundant = length <= roundings[..., :1, :]
        factor = xp.where(is_redundant, 0, 1 / xp.where(is_redundant, 1, length))
        direction = factor * rows[..., :1, :]
        miss = detach(factor) * misses[..., :1, :]
        overlaps = (rows[..., 1:, :] * direction).sum(-1)[..., None]
        rows = rows[..., 1:, :] - overlaps * direction
        misses = misses[..., 1:, :] - detach(overlaps) * miss
        roundings = roundings[..., 1:, :] + detach(abs(overlaps) * factor) * roundings[..., :1, :]
        found = Controls(
            [*found.directions, direction[..., 0, :]],
            [*found.misses, miss[..., 0, :]],
            xp.where(is_redundant[..., 0, :], found.rank, found.rank + 1),
        )
    return found


def estimate_from_replicates(
    arrays: Arrays, means: Any, counts: Sequence[int], controls: Controls | None = None
) -> Estimate:
    """The estimate from independent replicates with these ``means`` and these ``counts`` of paths.

    The axes of ``means`` begin with the batch axes of ``controls``. The correction that those make is
    detached, so the mean has the derivatives of the plain one.
    """
    xp, replicates = arrays.xp, len(counts)
    if controls is None and min(counts) == max(counts):
        mean = means.mean(-1)
        return estimate_from(arrays, mean, spread_of(arrays, means, mean), replicates)
    mean, residuals = _centred(arrays, means, counts)
    scale = scale_of(arrays, residuals)
    residuals = residuals / scale[..., None]
    if controls is None:
        return estimate_from(arrays, mean, scale * root(xp, (abs(residuals) ** 2).sum(-1)), replicates)

    def aligned(array: Any) -> Any:
        array = arrays.converted(array, scale)
        return array.reshape((*array.shape[:-1], *[1] * (means.ndim - array.ndim), array.shape[-1]))

    leverage = 0
    for direction, miss in zip(controls.directions, controls.misses, strict=True):
        weight = (residuals * aligned(direction)).sum(-1)
        residuals = residuals - weight[..., None] * aligned(direction)
        mean = mean - arrays.detach(scale * weight * aligned(miss)[..., 0])
        leverage = leverage + aligned(miss)[..., 0] ** 2
    freedom = replicates - 1 - aligned(controls.rank)[..., 0]
    return Estimate(mean, scale * root(xp, (abs(residuals) ** 2).sum(-1) * (1 + leverage) / freedom))


def _centred(arrays: Arrays, means: Any, counts: Sequence[int]) -> tuple[Any, Any]:
    """The mean of all paths, and each replicate's deviation from it times the root of its share."""
    xp, total = arrays.xp, sum(counts)
    # Sums of small differences lose less to rounding, and leave a constant as it is.
    origin = arrays.detach(means[..., :1])
    origin = xp.where(xp.isfinite(origin), origin, 0)
    shifted = means - origin
    if min(counts) == max(counts):
        offset = shifted.mean(-1)
        return origin[..., 0] + offset, (shifted - offset[..., None]) / math.sqrt(len(counts))
    shares = arrays.converted([count / total for count in counts], means.real)
    offset = (shares * shifted).sum(-1)
    return origin[..., 0] + offset, (shifted - offset[..., None]) * xp.sqrt(shares)
