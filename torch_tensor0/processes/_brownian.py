"""Gaussian noise, and Brownian motions."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Unpack

from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._domain import correlation, finite, nonnegative, positive
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.modelling._parameters import Value, default, vector_length
from torch_tensor0.modelling.dynamics._blocks import correlated_pair
from torch_tensor0.modelling.dynamics._matrices import (
    MAX_DIMENSION,
    correlated_normals,
    correlation_matrix,
    root_table,
)
from torch_tensor0.ops._arguments import as_int_within
from torch_tensor0.processes._process import Common, Process


class Wn(Process):
    r"""White noise: ``n`` independent normal values.

    .. math:: X_i = \mathrm{mean} + \mathrm{std\_dev}\,Z_i
    """

    _domain = finite("mean") + positive("std_dev")

    def __init__(
        self, n: int, mean: Value | None = 0.0, std_dev: Value | None = 1.0, **common: Unpack[Common]
    ) -> None:
        super().__init__(n, {"mean": default(mean, 0.0), "std_dev": default(std_dev, 1.0)}, {}, **common)

    @staticmethod
    def _declare(family: Family, *, mean: Expr, std_dev: Expr) -> Outputs:
        family.step_before_the_first_point()
        return {"x": family.holding(mean + std_dev * family.normal())}


class Increments(Process):
    """Noise that is its own result: ``n`` increments, ``t / n`` apart."""

    @property
    def times(self) -> Tensor:
        """Where each increment ends."""
        return self._grid(self.t, 1, self.n)


def _increments(family: Family, t: Expr, normals: Sequence[Expr]) -> list[Expr]:
    family.step_before_the_first_point()
    return [family.holding((t / (family.steps + 1)).sqrt() * z) for z in normals]


class Gn(Increments):
    r"""``n`` increments of Brownian motion over ``[0, t]``, with no leading zero.

    .. math:: X_i = \sqrt{t / n}\,Z_i
    """

    _domain = positive("t")

    def __init__(self, n: int, t: Value | None = 1.0, **common: Unpack[Common]) -> None:
        super().__init__(n, {"t": default(t, 1.0)}, {}, **common)

    @staticmethod
    def _declare(family: Family, *, t: Expr) -> Outputs:
        return {"x": _increments(family, t, [family.normal()])[0]}


class PairPaths(NamedTuple):
    """Two correlated components."""

    x1: Tensor
    x2: Tensor


class _Pair(Process):
    _domain = correlation("rho") + positive("t")
    _result = PairPaths

    def __init__(self, rho: Value, n: int, t: Value | None = 1.0, **common: Unpack[Common]) -> None:
        super().__init__(n, {"rho": rho, "t": default(t, 1.0)}, {}, **common)


class Cgns(_Pair, Increments):
    r"""``n`` increments of each of two Brownian motions over ``[0, t]``. Gives ``(x1, x2)``.

    .. math:: \mathrm{Cov}(X_{1,i}, X_{2,i}) = \rho\,t / n
    """

    @staticmethod
    def _declare(family: Family, *, rho: Expr, t: Expr) -> Outputs:
        return dict(zip(PairPaths._fields, _increments(family, t, correlated_pair(family, rho)), strict=True))


class Mcgns(Increments):
    r"""``n`` increments of each of k Brownian motions over ``[0, t]``. One path has shape ``(k, n)``.

    .. math:: X_{\cdot,i} = \sqrt{t / n}\,L Z_i, \qquad L L^T = \rho

    ``rho`` is a correlation matrix, and L its lower Cholesky factor.
    """

    _domain = correlation_matrix("rho") + positive("t")

    def __init__(self, rho: Value, n: int, t: Value | None = 1.0, **common: Unpack[Common]) -> None:
        k = vector_length("Mcgns", {"rho": rho}, MAX_DIMENSION)
        super().__init__(n, {"rho": rho, "t": default(t, 1.0)}, {"noises": k}, {"rho": (k, k)}, **common)

    @classmethod
    def _ports(cls, *options: Any) -> tuple[Port, ...]:
        return (Port("param", "root", options[0] ** 2),)

    def _tables(self) -> Tables:
        return self._tabulate(root_table, (), "rho")

    @staticmethod
    def _declare(family: Family, noises: int, *, root: list[Expr], t: Expr, **_: Any) -> Outputs:
        return {"x": _increments(family, t, correlated_normals(family, root, noises))}


class Bm(Process):
    r"""Standard Brownian motion on ``n`` points over ``[0, t]``, starting at 0.

    .. math:: \mathrm{Cov}(W_s, W_u) = \min(s, u)

    Independent normal increments are exact, so ``scheme="exact"`` and ``"euler"`` are the same.
    """

    _domain = positive("t")

    def __init__(
        self, n: int, t: Value | None = 1.0, *, scheme: str | None = "exact", **common: Unpack[Common]
    ) -> None:
        self._scheme(scheme, "exact", "euler")
        super().__init__(n, {"t": default(t, 1.0)}, {}, **common)

    @staticmethod
    def _declare(family: Family, *, t: Expr) -> Outputs:
        return {"x": family.running_sum(family.step_size(t).sqrt() * family.normal())}


class Cbms(_Pair):
    r"""Two standard Brownian motions on ``n`` points over ``[0, t]``, exactly. Gives ``(x1, x2)``.

    .. math:: dW_1\,dW_2 = \rho\,dt
    """

    @staticmethod
    def _declare(family: Family, *, rho: Expr, t: Expr) -> Outputs:
        x1, x2 = (family.running_sum(family.step_size(t).sqrt() * z) for z in correlated_pair(family, rho))
        return {"x1": x1, "x2": x2}


class BrownianBridge(Process):
    r"""Brownian motion from ``x0``, conditioned to end at ``xt`` (Glasserman 2003).

    .. math:: dX = \frac{x_t - X}{t - s}\,ds + \sigma\,dW

    Each step is exact, and both ends are hit.
    """

    _domain = nonnegative("sigma") + finite("x0", "xt") + positive("t")

    def __init__(
        self,
        sigma: Value,
        n: int,
        x0: Value | None = 0.0,
        xt: Value | None = 0.0,
        t: Value | None = 1.0,
        **common: Unpack[Common],
    ) -> None:
        parameters = {"sigma": sigma, "x0": default(x0, 0.0), "xt": default(xt, 0.0), "t": default(t, 1.0)}
        super().__init__(as_int_within("BrownianBridge: n", n, 2, 2**24), parameters, {}, **common)

    @staticmethod
    def _declare(family: Family, *, sigma: Expr, x0: Expr, xt: Expr, t: Expr) -> Outputs:
        x, left = family.state(x0), family.steps - family.index
        noise = sigma * family.step_size(t).sqrt() * (1 - 1 / left).sqrt() * family.normal()
        family.advance(x, (left == 1).where(xt, x + ((xt - x) * (1 / left) + noise)))
        return {"x": x}
