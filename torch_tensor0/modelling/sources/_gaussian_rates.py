"""The tables of a Gaussian short rate that reprices a discount curve.

The rate is the curve's forward rate, plus a convexity, plus a factor x with mean 0::

    dx = (u - a x) dt + sigma_1 dW_1,    du = -b u dt + sigma_2 dW_2

A unit of x adds B(s) to the integral of x over the next time s, and a unit of u adds C(s). The *responses*
are 1, B and C, or with one factor just 1 and B. All the noise of a step is made of their integrals against
the Brownian motions, and they stay linearly independent when a speed is 0 or the two are equal.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.modelling._curve_reading import grid_of
from torch_tensor0.modelling._rates import term_structure
from torch_tensor0.modelling._source import Source, nan_unless
from torch_tensor0.modelling._term_structure import TermStructure
from torch_tensor0.modelling._values import Values
from torch_tensor0.modelling._variant import GRID
from torch_tensor0.modelling.dynamics._matrices import flow_integral, matrix_of, step_covariance

# By the number of factors. Each point takes the exponential of a matrix of side 8 or 18.
_MOST_POINTS = {1: 1 << 17, 2: 1 << 15}


class Factors(NamedTuple):
    """The speeds of one factor or two, and the covariance matrix of their noise, which all broadcast."""

    speeds: Sequence[Tensor]
    covariance: Tensor

    def _unit_system(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """The matrix of the responses' linear equation, in units where ``t`` is 1, and their scales."""
        a, b = self.speeds[0] * t, self.speeds[-1] * t
        size = len(self.speeds) + 1
        matrix = matrix_of([0, 0, 0], [1, -a, 0], [0, 1, -b], like=t)[..., :size, :size]
        return matrix, torch.stack([t**power for power in range(size)], -1)

    def responses(self, t: Tensor) -> Tensor:
        """B and any C after the time ``t``, on a last axis."""
        matrix, scales = self._unit_system(t)
        return (scales * flow_integral(matrix, t.new_ones(()))[..., 1])[..., 1:]

    def _unit_products(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """The mean products of the responses up to ``t``, and the scales that they were divided by."""
        matrix, scales = self._unit_system(t)
        start = torch.nn.functional.pad(t.new_ones(1), (0, len(self.speeds)))
        return step_covariance(matrix, start.diag(), t.new_ones(())), scales

    def root(self, h: Tensor) -> Tensor:
        """The Cholesky factor of the responses' integrals against a Brownian motion over a step ``h``."""
        products, scales = self._unit_products(h)
        return (scales * h.sqrt().unsqueeze(-1)).unsqueeze(-1) * torch.linalg.cholesky_ex(products).L

    def variance(self, t: Tensor) -> Tensor:
        """The variance of the integral of x up to ``t``."""
        products, scales = self._unit_products(t)
        return t * _quadratic(self.covariance * products[..., 1:, 1:], scales[..., 1:])

    def convexity(self, t: Tensor) -> Tensor:
        """The mean short rate at ``t`` less the forward rate: half the slope of ``variance``."""
        return _quadratic(self.covariance, self.responses(t)) / 2


def _quadratic(matrix: Tensor, vector: Tensor) -> Tensor:
    return (matrix * vector.unsqueeze(-1) * vector.unsqueeze(-2)).sum((-2, -1))


def factors_from(parameters: Sequence[Tensor]) -> Factors:
    """The factors with a speed and a volatility, or with two speeds, two volatilities and a correlation."""
    if len(parameters) == 2:
        speed, sigma = parameters
        return Factors([speed], matrix_of([sigma * sigma], like=sigma))
    a, b, sigma1, sigma2, rho = parameters
    cross = rho * sigma1 * sigma2
    return Factors([a, b], matrix_of([sigma1 * sigma1, cross], [cross, sigma2 * sigma2], like=cross))


def _factor_tables(names: tuple[str, ...], n: int, /, **given: Tensor) -> Tables:
    factors = factors_from([given[name].unsqueeze(-1) for name in names])
    grid = grid_of(n, given)
    h = grid.diff() if GRID in given else given["t"].unsqueeze(-1) / max(n - 1, 1)
    root, responses = factors.root(h), factors.responses(h)
    tables = {
        "convexity": factors.convexity(grid)[..., 1:],
        "half_variance": factors.variance(grid).diff() / 2,
    }
    for row in range(1, root.shape[-1]):
        tables[f"response{row}"] = responses[..., row - 1]
        tables |= {f"root{row}{column}": root[..., row, column] for column in range(row + 1)}
    return {name: table.expand(*table.shape[:-1], n - 1) for name, table in tables.items()}


def _curve_tables(curve: TermStructure, n: int, /, **given: Tensor) -> Tables:
    grid, curve = grid_of(n, given), curve.with_axes(1)
    forwards = curve(grid)
    return {
        "first_forward": forwards[..., :1] * nan_unless(curve.is_valid()),
        "forward": forwards[..., 1:],
        "growth": curve.integral(grid).diff(),
    }


class FittedFactors(Source):
    """The tables for the argument ``curve``, and the parameters ``names`` that ``factors_from`` takes.

    For each step they are the ``forward`` rate and the ``convexity`` at its end, the ``growth`` and the
    ``half_variance`` that it adds to the mean integral of the rate, the responses, and their ``root``.
    """

    def __init__(self, count: int, *names: str) -> None:
        self.names = names
        self.most_points = _MOST_POINTS[count]
        rows = range(1, count + 1)
        curves = ["forward", "convexity", "growth", "half_variance", *[f"response{row}" for row in rows]]
        curves += [f"root{row}{column}" for row in rows for column in range(row + 1)]
        self.ports = (Port("param", "first_forward", 1), *[Port("curve", name) for name in curves])

    def tables(self, values: Values) -> Tables:
        timing = GRID if values.variant.is_uneven else "t"
        of_curve = values.tabulate(_curve_tables, (term_structure(values, "curve"), values.n), timing)
        return of_curve | values.tabulate(_factor_tables, (self.names, values.n), *self.names, timing)
