"""The fractional Brownian surface."""

import math
from typing import Unpack

from torch import Tensor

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
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.ops._arguments import as_int_within
from torch_tensor0.ops._library import native
from torch_tensor0.processes._pipeline import Pipeline, nan_unless
from torch_tensor0.processes._process import Common


def _tables(m: int, n: int, *, hurst: Tensor, r: Tensor) -> Tables:
    guard = nan_unless((hurst > 0) & (hurst < 1) & (r > 0) & (r < math.inf))
    scale = ((hurst * (r * math.sqrt(2)).log()).exp() * guard).unsqueeze(-1)
    slope = scale * surface_constants(hurst)[1].sqrt().unsqueeze(-1)
    return {
        "amplitudes": scale * amplitudes_of(surface_covariance(hurst, m, n)),
        "down": slope * counting(0, m, r) / (m - 1),
        "across": slope * counting(0, n, r) / (n - 1),
    }


class Fbs(Pipeline):
    r"""The isotropic fractional Brownian surface on an ``m`` by ``n`` grid over a square of side ``r``.

    .. math:: \mathrm{Cov}(X_p, X_q) = |p|^{2H} + |q|^{2H} - |p - q|^{2H}, \qquad 0 < H < 1

    That is twice the convention of :class:`Fbm`. Entry ``(0, 0)`` is the origin, where the field is 0. One
    sample has shape ``(m, n)``; ``at`` and ``times`` refer to its last axis. Exact, by the embedding of Stein
    (2002), which takes a transform of 15 to 30 times ``m * n`` points.
    """

    _variations = ()
    _domain = fraction("hurst") + positive("r")
    r: Tensor

    _components = 1

    def __init__(self, hurst: Value, m: int, n: int, r: Value, **common: Unpack[Common]) -> None:
        m, n = (
            as_int_within(f"Fbs: {name}", size, 2, self._most_points) for name, size in (("m", m), ("n", n))
        )
        if surface_length(m, n) > native.LONGEST_TRANSFORM:
            raise ValueError(f"Fbs: a grid of m={m} by n={n} is too large. Use at most 35 million points.")
        super().__init__(n, {"hurst": hurst, "r": r}, {"m": m}, **common)

    @property
    def m(self) -> int:
        return self._options["m"]

    @property
    def times(self) -> Tensor:
        """The coordinates along the last axis."""
        return self._grid(self.r, 0, self.n - 1)

    def _tables(self) -> Tables:
        return self._tabulate(_tables, (self.m, self.n), "hurst", "r")

    def _path_values(self, columns: list[int] | None) -> int:
        return self.m * super()._path_values(columns)

    def _scratch_values(self, columns: list[int] | None) -> int:
        return self.m * (surface_period(self.n) + 3 * self.n)

    def _sample(self, inputs: Tables, draw: Draw, columns: list[int] | None) -> list[Tensor]:
        shape = (self.m, surface_period(self.n))
        field = draw.stationary(inputs["amplitudes"], shape[0] * shape[1]).unflatten(-1, shape)[..., : self.n]
        # The stationary field lacks a quadratic term of the variogram, which a random plane supplies.
        z = draw.normals(2)
        down, across = inputs["down"].unsqueeze(-2) * z[:, :1], inputs["across"].unsqueeze(-2) * z[:, 1:]
        return self._select([field - field[..., :1, :1] + down.unsqueeze(-1) + across.unsqueeze(-2)], columns)
