"""Fractional Gaussian noise and fractional Brownian motion, alone and in correlated pairs."""

from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._domain import correlation, fraction
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.engine.tracing._in_torch import program_sqrt
from torch_tensor0.modelling._arguments import grid_points, horizon, parameter
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.modelling._source import Walk, nan_unless, selected
from torch_tensor0.modelling._values import Values
from torch_tensor0.modelling.dynamics._blocks import complement
from torch_tensor0.modelling.dynamics._root_slopes import table_without_slope
from torch_tensor0.modelling.sources._fractional import FractionalNoise, fgn_table
from torch_tensor0.modelling.sources._grids import IncrementEnds
from torch_tensor0.processes._brownian import PairPaths
from torch_tensor0.processes._process import Process


def _pair_tables(increments: int, *, hurst: Tensor, rho: Tensor, t: Tensor) -> Tables:
    """Of the first noise, and of the part of the second that is independent of it."""
    rho = rho.unsqueeze(-1)
    first = fgn_table(increments, hurst=hurst, t=t)["amplitudes"] * nan_unless(rho.abs() <= 1)
    own_share = table_without_slope(program_sqrt((1 - rho) * (1 + rho)), rho, rho.abs() == 1)
    return {"first": first, "other": first * own_share}


class _Noise(IncrementEnds):
    """Fractional noise that is the result itself, so that no program has to run."""

    variations = ()
    ports = (Port("stream", "x"),)
    most_points = FractionalNoise.most_points

    def tables(self, values: Values) -> Tables:
        return values.tabulate(fgn_table, (values.n,), "hurst", "t")

    def streams(self, walk: Walk, draw: Draw) -> Tables:
        return {"x": selected([draw.stationary(walk.inputs["amplitudes"], walk.n)], walk.columns)[0]}

    def scratch(self, walk: Walk) -> int:
        return 0 if walk.columns is None else walk.n


class _NoisePair(IncrementEnds):
    """Two correlated fractional noises that are the result themselves."""

    variations = ()
    ports = Port("stream", "x1"), Port("stream", "x2")
    most_points = FractionalNoise.most_points

    def tables(self, values: Values) -> Tables:
        return values.tabulate(_pair_tables, (values.n,), "hurst", "rho", "t")

    def streams(self, walk: Walk, draw: Draw) -> Tables:
        noises = [
            draw.stationary(walk.inputs[name], walk.n, site) for site, name in enumerate(("first", "other"))
        ]
        first, other = selected(noises, walk.columns)
        return {"x1": first, "x2": other.add_(walk.inputs["rho"].to(draw.dtype)[..., None, None] * first)}

    def scratch(self, walk: Walk) -> int:
        if walk.values.needs_gradients():
            return 8 * walk.n
        return walk.n if walk.columns is None else 3 * walk.n


class Fgn(Process):
    r"""Fractional Gaussian noise: ``n`` increments of fractional Brownian motion over ``[0, t]``.

    .. math:: \mathrm{Cov}(X_j, X_{j+k}) = \tfrac12 (t/n)^{2H} (|k+1|^{2H} - 2|k|^{2H} + |k-1|^{2H})

    ``hurst`` is :math:`0 < H < 1`. Exact in law, by circulant embedding (Davies and Harte 1987).
    """

    hurst: Value = parameter("TODO", fraction)
    n: int = grid_points()
    t: Value | None = horizon()

    _sources = (_Noise(),)


class Cfgns(Process):
    r"""Two fractional Gaussian noises of ``n`` increments, with one exponent and correlation ``rho``.

    Gives ``(x1, x2)``. Each is an :class:`Fgn`, and their cross-covariance is ``rho`` times its covariance.
    """

    hurst: Value = parameter("TODO", fraction)
    rho: Value = parameter("TODO", correlation)
    n: int = grid_points()
    t: Value | None = horizon()

    _result = PairPaths
    _sources = (_NoisePair(),)


class Fbm(Process):
    r"""Fractional Brownian motion (Mandelbrot and Van Ness 1968) on ``n`` points over ``[0, t]``.

    .. math:: \mathrm{Cov}(B_s, B_t) = \tfrac12 (s^{2H} + t^{2H} - |t - s|^{2H}), \qquad 0 < H < 1

    Exact: it is the running sum of an :class:`Fgn`.
    """

    hurst: Value = parameter("TODO", fraction)
    n: int = grid_points()
    t: Value | None = horizon()

    _sources = (FractionalNoise("noise"),)

    @staticmethod
    def _declare(family: Family, *, noise: Expr, **_: Expr) -> Outputs:
        return {"x": family.running_sum(noise)}


class Cfbms(Process):
    """Two fractional Brownian motions on ``n`` points, with one exponent and correlation ``rho``.

    Gives ``(x1, x2)``, the running sums of a :class:`Cfgns`.
    """

    hurst: Value = parameter("TODO", fraction)
    rho: Value = parameter("TODO", correlation)
    n: int = grid_points()
    t: Value | None = horizon()

    _result = PairPaths
    _sources = (FractionalNoise("first", "other"),)

    @staticmethod
    def _declare(family: Family, *, rho: Expr, first: Expr, other: Expr, **_: Expr) -> Outputs:
        return {
            "x1": family.running_sum(first),
            "x2": family.running_sum(rho * first + complement(rho) * other),
        }
