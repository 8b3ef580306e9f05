"""The fractional Brownian surface."""

import math

from torch import Tensor

from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._circulant import amplitudes_of
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._spectra import (
    counting,
    surface_constants,
    surface_covariance,
    surface_length,
    surface_period,
)
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._domain import fraction, positive
from torch_tensor0.modelling._arguments import grid_points, parameter, whole_number
from torch_tensor0.modelling._draft import Draft
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.modelling._source import Grid, Options, Source, Walk, nan_unless, selected
from torch_tensor0.modelling._values import Values
from torch_tensor0.ops._library import native
from torch_tensor0.processes._process import Process, definition_of


def _tables(m: int, n: int, *, hurst: Tensor, r: Tensor) -> Tables:
    guard = nan_unless((hurst > 0) & (hurst < 1) & (r > 0) & (r < math.inf))
    scale = ((hurst * (r * math.sqrt(2)).log()).exp() * guard).unsqueeze(-1)
    slope = scale * surface_constants(hurst)[1].sqrt().unsqueeze(-1)
    return {
        "amplitudes": scale * amplitudes_of(surface_covariance(hurst, m, n)),
        "down": slope * counting(0, m, r) / (m - 1),
        "across": slope * counting(0, n, r) / (n - 1),
    }


class _Surface(Grid):
    """The whole surface of ``m`` rows, which is the result itself."""

    variations = ()
    most_points = native.LONGEST_TRANSFORM // 2

    def __init__(self, m: int) -> None:
        self.m = m
        self.ports = (Port("stream", "x", m),)

    def times(self, values: Values) -> Tensor:
        return values.even_times(values.tensors["r"], 0, values.n - 1)

    def tables(self, values: Values) -> Tables:
        return values.tabulate(_tables, (self.m, values.n), "hurst", "r")

    def streams(self, walk: Walk, draw: Draw) -> Tables:
        inputs, shape = walk.inputs, (self.m, surface_period(walk.n))
        field = draw.stationary(inputs["amplitudes"], shape[0] * shape[1]).unflatten(-1, shape)[..., : walk.n]
        # The stationary field lacks a quadratic term of the variogram, which a random plane supplies.
        z = draw.normals(2)
        down, across = inputs["down"].unsqueeze(-2) * z[:, :1], inputs["across"].unsqueeze(-2) * z[:, 1:]
        surface = field - field[..., :1, :1] + down.unsqueeze(-1) + across.unsqueeze(-2)
        return {"x": selected([surface], walk.columns)[0]}

    def scratch(self, walk: Walk) -> int:
        return self.m * (surface_period(walk.n) + 3 * walk.n)


class _WithRows(Process):
    @property
    def m(self) -> int:
        """The number of rows of the surface."""
        return definition_of(self).options["m"]


class Fbs(_WithRows):
    r"""The isotropic fractional Brownian surface, on a grid over a square.

    .. math:: \mathrm{Cov}(X_p, X_q) = |p|^{2H} + |q|^{2H} - |p - q|^{2H}

    That is twice the convention of :class:`Fbm`. Entry ``(0, 0)`` is the origin, where the field is 0. The
    method is exact: the embedding of Stein (2002), which takes a transform of 15 to 30 times ``m * n``
    points.

    Returns:
        ``sample_par(count)`` gives shape ``(count, m, n)``. ``at`` and ``times`` refer to the last axis.
    """

    hurst: Value = parameter("The Hurst exponent H, which is larger for a smoother surface.", fraction)
    m: int = whole_number("The number of rows of the grid.", 2, _Surface.most_points)
    n: int = grid_points("The number of columns of the grid.", fewest=2)
    r: Value = parameter("The length of a side of the square.", positive)

    @staticmethod
    def _sources(options: Options) -> list[Source]:
        return [_Surface(options["m"])]

    @staticmethod
    def _prepare(draft: Draft) -> None:
        m, n = draft.options["m"], draft.n
        if surface_length(m, n) > native.LONGEST_TRANSFORM:
            raise ValueError(
                f"{draft.owner}: a grid of m={m} by n={n} is too large. Use at most 35 million points."
            )
