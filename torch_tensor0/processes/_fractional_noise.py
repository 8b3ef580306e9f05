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
    """The spectra of the first noise, and of the part of the second that is independent of it."""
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
    r"""Fractional Gaussian noise: the increments of fractional Brownian motion.

    .. math:: \mathrm{Cov}(X_j, X_{j+k}) = \tfrac12 (t/n)^{2H} (|k+1|^{2H} - 2|k|^{2H} + |k-1|^{2H})

    It is exact in law, by circulant embedding (Davies and Harte 1987).

    Returns:
        ``sample_par(m)`` gives the increments, with no leading 0, as a tensor of shape ``(m, n)``.

    Example:
        >>> from torch_tensor0.processes import Fgn
        >>> noise = Fgn(hurst=0.7, n=16, t=16.0, seed=0).sample_par(10_000)
        >>> noise.shape, round((noise[:, 1:] * noise[:, :-1]).mean().item(), 1)
        (torch.Size([10000, 16]), 0.3)
    """

    hurst: Value = parameter("The Hurst exponent H. Above 1/2, increments correlate positively.", fraction)
    n: int = grid_points("The number of increments, each over a time of ``t / n``.")
    t: Value | None = horizon("The time at which the last increment ends.")

    _sources = (_Noise(),)


class Cfgns(Process):
    """Two correlated fractional Gaussian noises with one Hurst exponent, exactly.

    Each is an :class:`Fgn` of ``n`` increments, and their cross-covariance is ``rho`` times its covariance.
    """

    hurst: Value = parameter("The Hurst exponent H of both noises.", fraction)
    rho: Value = parameter("The correlation of the two increments over one step.", correlation)
    n: int = grid_points("The number of increments, each over a time of ``t / n``.")
    t: Value | None = horizon("The time at which the last increment ends.")

    _sources = (_NoisePair(),)
    _result = PairPaths


class Fbm(Process):
    r"""Fractional Brownian motion (Mandelbrot and Van Ness 1968), exactly, as the sum of an :class:`Fgn`.

    .. math:: \mathrm{Cov}(B_s, B_t) = \tfrac12 (s^{2H} + t^{2H} - |t - s|^{2H}), \qquad 0 < H < 1

    Example:
        >>> from torch_tensor0.processes import Fbm
        >>> b = Fbm(hurst=0.25, n=17, t=4.0, seed=0).sample_par(50_000)
        >>> round(b[:, -1].var().item(), 1)  # The variance is t ** (2 * hurst).
        2.0
    """

    hurst: Value = parameter("The Hurst exponent H. Above 1/2, increments correlate positively.", fraction)
    n: int = grid_points()
    t: Value | None = horizon()

    _sources = (FractionalNoise("noise"),)

    @staticmethod
    def _declare(family: Family, *, noise: Expr, **_: Expr) -> Outputs:
        return {"x": family.running_sum(noise)}


class Cfbms(Process):
    """Two correlated fractional Brownian motions with one exponent: the running sums of a :class:`Cfgns`."""

    hurst: Value = parameter("The Hurst exponent H of both motions.", fraction)
    rho: Value = parameter("The correlation of the two motions at any one time.", correlation)
    n: int = grid_points()
    t: Value | None = horizon()

    _sources = (FractionalNoise("first", "other"),)
    _result = PairPaths

    @staticmethod
    def _declare(family: Family, *, rho: Expr, first: Expr, other: Expr, **_: Expr) -> Outputs:
        return {
            "x1": family.running_sum(first),
            "x2": family.running_sum(rho * first + complement(rho) * other),
        }
