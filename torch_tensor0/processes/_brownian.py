"""Gaussian noise, and Brownian motions."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any, NamedTuple

from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.tracing._domain import correlation, finite, nonnegative, positive
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.modelling._arguments import grid_points, horizon, parameter, schemes
from torch_tensor0.modelling._draft import Draft
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.modelling._source import Options, Source
from torch_tensor0.modelling.dynamics._blocks import correlated_pair
from torch_tensor0.modelling.dynamics._matrices import (
    MAX_DIMENSION,
    correlated_normals,
    correlation_matrix,
    root_source,
)
from torch_tensor0.modelling.sources._grids import IncrementEnds
from torch_tensor0.processes._process import Process


class Wn(Process):
    r"""White noise: ``n`` independent normal values.

    .. math:: X_i = \mathrm{mean} + \mathrm{std\_dev}\,Z_i
    """

    n: int = grid_points()
    mean: Value | None = parameter("TODO", finite, default=0.0)
    std_dev: Value | None = parameter("TODO", positive, default=1.0)

    @staticmethod
    def _declare(family: Family, *, mean: Expr, std_dev: Expr) -> Outputs:
        family.step_before_the_first_point()
        return {"x": family.holding(mean + std_dev * family.normal())}


def _increments(family: Family, t: Expr, normals: Sequence[Expr]) -> list[Expr]:
    family.step_before_the_first_point()
    return [family.holding((t / (family.steps + 1)).sqrt() * z) for z in normals]


class Gn(Process):
    r"""``n`` increments of Brownian motion over ``[0, t]``, with no leading zero.

    .. math:: X_i = \sqrt{t / n}\,Z_i
    """

    n: int = grid_points()
    t: Value | None = horizon()

    _sources = (IncrementEnds(),)

    @staticmethod
    def _declare(family: Family, *, t: Expr) -> Outputs:
        return {"x": _increments(family, t, [family.normal()])[0]}


class PairPaths(NamedTuple):
    """Two correlated components."""

    x1: Tensor
    x2: Tensor


class Cgns(Process):
    r"""``n`` increments of each of two Brownian motions over ``[0, t]``. Gives ``(x1, x2)``.

    .. math:: \mathrm{Cov}(X_{1,i}, X_{2,i}) = \rho\,t / n
    """

    rho: Value = parameter("TODO", correlation)
    n: int = grid_points()
    t: Value | None = horizon()

    _result = PairPaths
    _sources = (IncrementEnds(),)

    @staticmethod
    def _declare(family: Family, *, rho: Expr, t: Expr) -> Outputs:
        return dict(zip(PairPaths._fields, _increments(family, t, correlated_pair(family, rho)), strict=True))


class Mcgns(Process):
    r"""``n`` increments of each of k Brownian motions over ``[0, t]``. One path has shape ``(k, n)``.

    .. math:: X_{\cdot,i} = \sqrt{t / n}\,L Z_i, \qquad L L^T = \rho

    ``rho`` is a correlation matrix, and L its lower Cholesky factor.
    """

    rho: Value = parameter("TODO")
    n: int = grid_points()
    t: Value | None = horizon()

    _domain = correlation_matrix("rho")

    @staticmethod
    def _prepare(draft: Draft) -> None:
        draft.options["noises"] = size = draft.length_of("rho", most=MAX_DIMENSION)
        draft.set_shape((size, size), "rho")

    @staticmethod
    def _sources(options: Options) -> list[Source]:
        return [IncrementEnds(), root_source("rho", options["noises"])]

    @staticmethod
    def _declare(family: Family, noises: int, *, root: list[Expr], t: Expr, **_: Any) -> Outputs:
        return {"x": _increments(family, t, correlated_normals(family, root, noises))}


class Bm(Process):
    r"""Standard Brownian motion on ``n`` points over ``[0, t]``, starting at 0.

    .. math:: \mathrm{Cov}(W_s, W_u) = \min(s, u)

    Independent normal increments are exact, so ``scheme="exact"`` and ``"euler"`` are the same.
    """

    n: int = grid_points()
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("exact", "euler")

    @staticmethod
    def _declare(family: Family, *, t: Expr) -> Outputs:
        return {"x": family.running_sum(family.step_size(t).sqrt() * family.normal())}


class Cbms(Process):
    r"""Two standard Brownian motions on ``n`` points over ``[0, t]``, exactly. Gives ``(x1, x2)``.

    .. math:: dW_1\,dW_2 = \rho\,dt
    """

    rho: Value = parameter("TODO", correlation)
    n: int = grid_points()
    t: Value | None = horizon()

    _result = PairPaths

    @staticmethod
    def _declare(family: Family, *, rho: Expr, t: Expr) -> Outputs:
        x1, x2 = (family.running_sum(family.step_size(t).sqrt() * z) for z in correlated_pair(family, rho))
        return {"x1": x1, "x2": x2}


class BrownianBridge(Process):
    r"""Brownian motion from ``x0``, conditioned to end at ``xt`` (Glasserman 2003).

    .. math:: dX = \frac{x_t - X}{t - s}\,ds + \sigma\,dW

    Each step is exact, and both ends are hit.
    """

    sigma: Value = parameter("TODO", nonnegative)
    n: int = grid_points(fewest=2)
    x0: Value | None = parameter("TODO", finite, default=0.0)
    xt: Value | None = parameter("TODO", finite, default=0.0)
    t: Value | None = horizon()

    @staticmethod
    def _declare(family: Family, *, sigma: Expr, x0: Expr, xt: Expr, t: Expr) -> Outputs:
        x, left = family.state(x0), family.steps - family.index
        noise = sigma * family.step_size(t).sqrt() * (1 - 1 / left).sqrt() * family.normal()
        family.advance(x, (left == 1).where(xt, x + ((xt - x) * (1 / left) + noise)))
        return {"x": x}
