"""Integrals of a curve over time, which stay right where it has steps or kinks."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_tensor0.engine.noise._spectra import counting
from torch_tensor0.modelling._source import nan_unless
from torch_tensor0.modelling.sources._curves import gauss_legendre, interpolate
from torch_tensor0.ops._arguments import constant
from torch_tensor0.ops._dynamo import constant_under_compile
from torch_tensor0.ops._modes import can_read

# A panel is probed at this many points, and one that a polynomial does not fit is cut into _PIECES.
_PROBES, _PIECES = 9, 16
# Of the integral over one panel. A step of 1 meets it after _ROUNDS cuts of a panel of a year.
_TOLERANCE, _ROUNDS = 1e-11, 9
# The first panels leave less than a day between probes, so a spike at the turn of a year is seen.
_PANELS_A_YEAR, _FEWEST_PANELS, _MOST_PANELS = 72, 64, 1 << 13
# Where values cannot be read, as in a compiled graph, the numbers of panels and of cuts in a round are fixed.
_FIXED_PANELS, _FIXED_CUTS = 1 << 12, 1 << 9
_MOST_CUTS = 1 << 15
_GAUSS_NODES = 4


class Panels(NamedTuple):
    """How to partition a span: into ``first`` panels, of which each round ``cuts`` the worst."""

    first: int
    cuts: int
    tolerance: float  # Of the integral over one panel.

    @property
    def total(self) -> int:
        """The number of panels after the last round."""
        return self.first + _ROUNDS * self.cuts * (_PIECES - 1)


def integral_of_array(values: Tensor, position: Tensor) -> Tensor:
    """The integral of ``interpolate(values, u)`` over u from 0 to ``position``."""
    last = values.shape[-1] - 1
    areas = values.cumsum(-1) - (values + values[..., :1]) / 2
    inside = position.clamp(0, last)
    left = inside.detach().floor().clamp(max=max(last - 1, 0))
    before, here = interpolate(values, left), interpolate(values, position)
    return interpolate(areas, left) + (inside - left) * (before + here) / 2 + (position - inside) * here


def integral_of_function(name: str, curve: Callable[[Tensor], Tensor], start: Tensor, end: Tensor) -> Tensor:
    """The integral of ``curve`` from ``start`` to ``end``, which are float64 and broadcast.

    All the intervals share one partition, so the cost of finding the curve's steps does not grow with their
    number. The curve is read only inside their span. One that is too rough to integrate is refused, or gives
    NaN where values cannot be read.
    """
    if not start.numel() or not end.numel():
        return end - start
    times = torch.cat([start.flatten(), end.flatten()]).detach()
    is_finite = times.isfinite()
    edges, is_resolved = _partition(
        name, curve, times.where(is_finite, math.inf).amin(), times.where(is_finite, -math.inf).amax()
    )
    nodes, weights = gauss_legendre(_GAUSS_NODES, edges)

    def within_a_panel(low: Tensor, high: Tensor) -> Tensor:
        width = high - low
        return width * (curve(low.unsqueeze(-1) + width.unsqueeze(-1) * nodes) * weights).sum(-1)

    areas = torch.nn.functional.pad(within_a_panel(edges[:-1], edges[1:]).cumsum(-1), (1, 0))
    # Each end reaches inwards for its edge, so a curve need not be defined at the very ends of the span.
    first = torch.searchsorted(edges, times[: start.numel()].clone(), right=True).clamp(max=len(edges) - 1)
    last = (torch.searchsorted(edges, times[start.numel() :].clone()) - 1).clamp(min=0)
    head = within_a_panel(start.flatten(), edges[first]) - areas[first]
    tail = within_a_panel(edges[last], end.flatten()) + areas[last]
    return (head.reshape(start.shape) + tail.reshape(end.shape)) * nan_unless(is_resolved)


def _partition(
    name: str, curve: Callable[[Tensor], Tensor], low: Tensor, high: Tensor
) -> tuple[Tensor, Tensor]:
    """``smooth_panels``, with only as many as the curve needs where its values can be read."""
    panels = Panels(_FIXED_PANELS, _FIXED_CUTS, _TOLERANCE)
    if can_read(low):
        count = int(((high - low) * _PANELS_A_YEAR).nan_to_num().clamp(_FEWEST_PANELS, _MOST_PANELS))
        panels = panels._replace(first=count)
    edges, is_resolved = smooth_panels(curve, low, high, panels, may_adapt=True)
    if can_read(is_resolved) and not is_resolved:
        raise ValueError(
            f"{name} is too rough to integrate from {float(low):g} to {float(high):g}: it has a pole, or "
            f"more than {_MOST_CUTS} steps and kinks. Give it as an array of its values on the grid."
        )
    return edges, is_resolved


def smooth_panels(
    curve: Callable[[Tensor], Tensor], low: Tensor, high: Tensor, panels: Panels, may_adapt: bool = False
) -> tuple[Tensor, Tensor]:
    """The rising edges of panels on which ``curve`` is smooth or adds next to nothing, and if all are.

    If it ``may_adapt`` and can read the curve, it makes the cuts that are needed, and not ``panels.cuts``.
    """
    widths = ((high - low) / panels.first).expand(panels.first)
    lefts = low + widths * counting(0, panels.first, low)
    edges = [lefts, high.unsqueeze(0)]
    errors = _errors(curve, lefts, widths)
    passed_over = errors.new_zeros(())
    for _ in range(_ROUNDS):
        cuts = min(panels.cuts, len(errors))
        if may_adapt and can_read(errors):
            cuts = int((errors > panels.tolerance).sum())
            if not 0 < cuts <= _MOST_CUTS:
                break
        # Spare cuts go to the first panels. Chosen by rounding, they would differ between devices.
        worst = errors.where(errors > panels.tolerance, 0.0).argsort(descending=True, stable=True)[:cuts]
        passed_over = passed_over.maximum(errors.index_fill(0, worst, 0.0).amax())
        widths = (widths[worst] / _PIECES).unsqueeze(-1).expand(cuts, _PIECES)
        lefts = lefts[worst].unsqueeze(-1) + widths * counting(0, _PIECES, low)
        edges.append(lefts[:, 1:].flatten())
        lefts, widths = lefts.flatten(), widths.flatten()
        errors = _errors(curve, lefts, widths)
    return torch.cat(edges).sort().values, passed_over.maximum(errors.amax()) <= panels.tolerance


def _errors(curve: Callable[[Tensor], Tensor], lefts: Tensor, widths: Tensor) -> Tensor:
    """About the most that a Gauss rule misses on each panel. NaN counts as 0, and spreads to the integral."""
    probes, *filters = (constant(row, lefts.dtype, lefts.device) for row in _probe_rule())
    values = curve(lefts.unsqueeze(-1) + widths.unsqueeze(-1) * probes).detach()
    highest = (values.unsqueeze(-2) * torch.stack(filters)).sum(-1)
    return (widths * highest.abs().sum(-1)).nan_to_num(0.0)


@constant_under_compile
def _probe_rule() -> tuple[tuple[float, ...], ...]:
    return _solved_probe_rule()


@cache
def _solved_probe_rule() -> tuple[tuple[float, ...], ...]:
    """Points in (0, 1), then the weights that give the two highest Chebyshev coefficients of values there.

    They reach almost to the ends, where a step would hide from a Gauss rule.
    """
    points = np.polynomial.chebyshev.chebpts2(_PROBES) * (1 - 1e-10)
    coefficients = np.linalg.inv(np.polynomial.chebyshev.chebvander(points, _PROBES - 1))
    return tuple(tuple(row.tolist()) for row in ((points + 1) / 2, *coefficients[-2:]))
