"""Gaussian noise, and Brownian motions."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any, NamedTuple

from torch import Tensor

from torch_tensor0.engine.ir._arrays import Entries
from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.tracing._domain import correlation, finite, nonnegative, positive
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.modelling._arguments import grid_points, horizon, parameter, schemes
from torch_tensor0.modelling._draft import Draft
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.modelling._source import Options, Source
from torch_tensor0.modelling.dynamics._blocks import correlated_pair
from torch_tensor0.modelling.dynamics._drivers import brownian
from torch_tensor0.modelling.dynamics._matrices import (
    MAX_DIMENSION,
    correlated_normals,
    correlation_matrix,
    root_source,
)
from torch_tensor0.modelling.sources._grids import IncrementEnds
from torch_tensor0.processes._process import Process


class Wn(Process):
    r"""Gaussian white noise: independent normal values.

    .. math:: X_i = \mathrm{mean} + \mathrm{std\_dev}\,Z_i
    """

    n: int = grid_points("The number of values.")
    mean: Value | None = parameter("The mean of each value.", finite, default=0.0)
    std_dev: Value | None = parameter("The standard deviation of each value.", positive, default=1.0)

    @staticmethod
    def _declare(family: Family, *, mean: Expr, std_dev: Expr) -> Outputs:
        family.step_before_the_first_point()
        return {"x": family.holding(mean + std_dev * family.normal())}


def _increments(family: Family, t: Expr, normals: Sequence[Expr]) -> list[Expr]:
    family.step_before_the_first_point()
    return [family.holding((t / (family.steps + 1)).sqrt() * z) for z in normals]


class Gn(Process):
    r"""Gaussian noise: the increments of Brownian motion over ``[0, t]``, with no leading zero.

    .. math:: X_i = \sqrt{t / n}\,Z_i
    """

    n: int = grid_points("The number of increments.")
    t: Value | None = horizon("The time at which the last increment ends.")

    _sources = (IncrementEnds(),)

    @staticmethod
    def _declare(family: Family, *, t: Expr) -> Outputs:
        return {"x": _increments(family, t, [family.normal()])[0]}


class PairPaths(NamedTuple):
    """``x1`` and ``x2`` are the two correlated components: increments for a noise, levels for a motion."""

    x1: Tensor
    x2: Tensor


class Cgns(Process):
    r"""Correlated Gaussian noises: the increments of two Brownian motions over ``[0, t]``.

    .. math:: \mathrm{Cov}(X_{1,i}, X_{2,i}) = \rho\,t / n
    """

    rho: Value = parameter("The correlation of the two increments of a step.", correlation)
    n: int = grid_points("The number of increments of each motion.")
    t: Value | None = horizon("The time at which the last increment ends.")

    _result = PairPaths
    _sources = (IncrementEnds(),)

    @staticmethod
    def _declare(family: Family, *, rho: Expr, t: Expr) -> Outputs:
        return dict(zip(PairPaths._fields, _increments(family, t, correlated_pair(family, rho)), strict=True))


class Mcgns(Process):
    r"""Correlated Gaussian noises: the increments of k Brownian motions over ``[0, t]``.

    .. math:: X_{\cdot,i} = \sqrt{t / n}\,L Z_i, \qquad L L^T = \rho

    Returns:
        ``sample_par(m)`` gives the increments as a tensor of shape ``(m, k, n)``.
    """

    rho: Value = parameter("The k x k correlation matrix of the motions. L is its lower Cholesky factor.")
    n: int = grid_points("The number of increments of each motion.")
    t: Value | None = horizon("The time at which the last increment ends.")

    _domain = correlation_matrix("rho")

    @staticmethod
    def _sources(options: Options) -> list[Source]:
        return [IncrementEnds(), root_source("rho", options["noises"])]

    @staticmethod
    def _prepare(draft: Draft) -> None:
        draft.options["noises"] = size = draft.length_of("rho", most=MAX_DIMENSION)
        draft.set_shape((size, size), "rho")

    @staticmethod
    def _declare(family: Family, noises: int, *, root: Entries, t: Expr, **_: Any) -> Outputs:
        return {"x": _increments(family, t, [correlated_normals(family, root, noises).array])}


class Bm(Process):
    r"""Standard Brownian motion, starting at 0.

    .. math:: \mathrm{Cov}(W_s, W_u) = \min(s, u)

    Independent normal increments are exact, so ``scheme="exact"`` and ``"euler"`` are the same.

    Example:
        >>> from torch_tensor0.processes import Bm
        >>> w = Bm(n=101, t=4.0, seed=1).sample_par(10_000)
        >>> w.shape, round(w[:, -1].std().item(), 1)
        (torch.Size([10000, 101]), 2.0)
    """

    n: int = grid_points()
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("exact", "euler")

    @staticmethod
    def _declare(family: Family, *, t: Expr) -> Outputs:
        return {"x": family.running_sum(family.step_size(t).sqrt() * brownian(family))}


class Cbms(Process):
    r"""Two correlated standard Brownian motions, starting at 0. Each step is exact.

    .. math:: dW_1\,dW_2 = \rho\,dt
    """

    rho: Value = parameter("The correlation of the two motions.", correlation)
    n: int = grid_points()
    t: Value | None = horizon()

    _result = PairPaths

    @staticmethod
    def _declare(family: Family, *, rho: Expr, t: Expr) -> Outputs:
        x1, x2 = (family.running_sum(family.step_size(t).sqrt() * z) for z in correlated_pair(family, rho))
        return {"x1": x1, "x2": x2}


class BrownianBridge(Process):
    r"""The Brownian bridge: Brownian motion that is conditioned on its last value (Glasserman 2003).

    .. math:: dX = \frac{x_t - X}{t - s}\,ds + \sigma\,dW

    Each step is exact, and both ends are hit.
    """

    sigma: Value = parameter("The volatility, in the units of X.", nonnegative)
    n: int = grid_points(fewest=2)
    x0: Value | None = parameter("The value at time 0.", finite, default=0.0)
    xt: Value | None = parameter("The value at time t.", finite, default=0.0)
    t: Value | None = horizon()

    @staticmethod
    def _declare(family: Family, *, sigma: Expr, x0: Expr, xt: Expr, t: Expr) -> Outputs:
        x, left = family.state(x0), family.steps - family.index
        noise = sigma * family.step_size(t).sqrt() * (1 - 1 / left).sqrt() * family.normal()
        family.advance(x, (left == 1).where(xt, x + ((xt - x) * (1 / left) + noise)))
        return {"x": x}
