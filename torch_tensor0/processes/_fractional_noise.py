"""Fractional Gaussian noise and fractional Brownian motion, alone and in correlated pairs."""

from typing import Any, ClassVar, Unpack

import torch
from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._spectra import fgn_amplitudes
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._coefficient import program_sqrt
from torch_tensor0.engine.tracing._domain import correlation, fraction, positive
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.modelling._parameters import Value, default
from torch_tensor0.modelling.dynamics._blocks import complement
from torch_tensor0.modelling.dynamics._root_slopes import table_without_slope
from torch_tensor0.processes._brownian import Increments, PairPaths
from torch_tensor0.processes._pipeline import Pipeline, nan_unless
from torch_tensor0.processes._process import Common


def fgn_table(increments: int, *, hurst: Tensor, t: Tensor) -> Tables:
    guard = nan_unless((hurst > 0) & (hurst < 1) & (t > 0) & (t < torch.inf))
    return {"amplitudes": fgn_amplitudes(hurst, t / max(increments, 1), increments) * guard.unsqueeze(-1)}


def _pair_tables(increments: int, *, hurst: Tensor, rho: Tensor, t: Tensor) -> Tables:
    """Of the first noise, and of the part of the second that is independent of it."""
    rho = rho.unsqueeze(-1)
    first = fgn_table(increments, hurst=hurst, t=t)["amplitudes"] * nan_unless(rho.abs() <= 1)
    own_share = table_without_slope(program_sqrt((1 - rho) * (1 + rho)), rho, rho.abs() == 1)
    return {"first": first, "other": first * own_share}


class FractionalDriven(Pipeline):
    """A recursion whose streams, named in ``_noises``, are independent increments of fractional motion."""

    _noises: ClassVar[tuple[str, ...]] = ("noise",)

    @classmethod
    def _ports(cls, *options: Any) -> tuple[Port, ...]:
        return tuple(Port("stream", name) for name in cls._noises)

    def _tables(self) -> Tables:
        return self._tabulate(fgn_table, (self.n - 1,), "hurst", "t")

    def _streams(self, inputs: Tables, draw: Draw) -> Tables:
        return {
            name: draw.stationary(inputs["amplitudes"], self.n - 1, site)
            for site, name in enumerate(self._noises)
        }

    def _scratch_values(self, columns: list[int] | None) -> int:
        return (1 + self._needs_gradients()) * len(self._noises) * self.n


class _Increments(Increments, Pipeline):
    _variations = ()


class Fgn(_Increments):
    r"""Fractional Gaussian noise: ``n`` increments of fractional Brownian motion over ``[0, t]``.

    .. math:: \mathrm{Cov}(X_j, X_{j+k}) = \tfrac12 (t/n)^{2H} (|k+1|^{2H} - 2|k|^{2H} + |k-1|^{2H})

    ``hurst`` is :math:`0 < H < 1`. Exact in law, by circulant embedding (Davies and Harte 1987).
    """

    _domain = fraction("hurst") + positive("t")
    _components = 1

    def __init__(self, hurst: Value, n: int, t: Value | None = 1.0, **common: Unpack[Common]) -> None:
        super().__init__(n, {"hurst": hurst, "t": default(t, 1.0)}, {}, **common)

    def _tables(self) -> Tables:
        return self._tabulate(fgn_table, (self.n,), "hurst", "t")

    def _scratch_values(self, columns: list[int] | None) -> int:
        return 0 if columns is None else self.n

    def _sample(self, inputs: Tables, draw: Draw, columns: list[int] | None) -> list[Tensor]:
        return self._select([draw.stationary(inputs["amplitudes"], self.n)], columns)


class Cfgns(_Increments):
    r"""Two fractional Gaussian noises of ``n`` increments, with one exponent and correlation ``rho``.

    Gives ``(x1, x2)``. Each is an :class:`Fgn`, and their cross-covariance is ``rho`` times its covariance.
    """

    _domain = fraction("hurst") + correlation("rho") + positive("t")
    _result, _components = PairPaths, 2

    def __init__(
        self, hurst: Value, rho: Value, n: int, t: Value | None = 1.0, **common: Unpack[Common]
    ) -> None:
        super().__init__(n, {"hurst": hurst, "rho": rho, "t": default(t, 1.0)}, {}, **common)

    def _tables(self) -> Tables:
        return self._tabulate(_pair_tables, (self.n,), "hurst", "rho", "t")

    def _scratch_values(self, columns: list[int] | None) -> int:
        return self.n * (8 if self._needs_gradients() else 1 if columns is None else 3)

    def _sample(self, inputs: Tables, draw: Draw, columns: list[int] | None) -> list[Tensor]:
        noises = [draw.stationary(inputs[name], self.n, site) for site, name in enumerate(("first", "other"))]
        first, other = self._select(noises, columns)
        return [first, other.add_(inputs["rho"].to(self.dtype)[..., None, None] * first)]


class Fbm(FractionalDriven):
    r"""Fractional Brownian motion (Mandelbrot and Van Ness 1968) on ``n`` points over ``[0, t]``.

    .. math:: \mathrm{Cov}(B_s, B_t) = \tfrac12 (s^{2H} + t^{2H} - |t - s|^{2H}), \qquad 0 < H < 1

    Exact: it is the running sum of an :class:`Fgn`.
    """

    _domain = fraction("hurst") + positive("t")

    def __init__(self, hurst: Value, n: int, t: Value | None = 1.0, **common: Unpack[Common]) -> None:
        super().__init__(n, {"hurst": hurst, "t": default(t, 1.0)}, {}, **common)

    @staticmethod
    def _declare(family: Family, *, noise: Expr, **_: Expr) -> Outputs:
        return {"x": family.running_sum(noise)}


class Cfbms(FractionalDriven):
    """Two fractional Brownian motions on ``n`` points, with one exponent and correlation ``rho``.

    Gives ``(x1, x2)``, the running sums of a :class:`Cfgns`.
    """

    _domain = fraction("hurst") + correlation("rho") + positive("t")
    _result, _components = PairPaths, 2
    _noises = ("first", "other")

    def __init__(
        self, hurst: Value, rho: Value, n: int, t: Value | None = 1.0, **common: Unpack[Common]
    ) -> None:
        super().__init__(n, {"hurst": hurst, "rho": rho, "t": default(t, 1.0)}, {}, **common)

    @staticmethod
    def _declare(family: Family, *, rho: Expr, first: Expr, other: Expr, **_: Expr) -> Outputs:
        return {
            "x1": family.running_sum(first),
            "x2": family.running_sum(rho * first + complement(rho) * other),
        }
