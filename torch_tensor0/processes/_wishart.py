"""The Wishart process, on positive semidefinite matrices."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from typing import TypeAlias

import torch
from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr, lift
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._spectra import counting
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._domain import Condition, finite, throughout
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.engine.tracing._functions import dot, starting_at
from torch_tensor0.modelling._arguments import grid_points, horizon, parameter, schemes
from torch_tensor0.modelling._draft import Draft
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.modelling._source import InstantTable, Options, Source
from torch_tensor0.modelling.dynamics._matrices import (
    flow_integral,
    identity_like,
    is_semidefinite,
    rows_of,
    step_covariance,
)
from torch_tensor0.modelling.dynamics._root_slopes import Edge, damped
from torch_tensor0.modelling.dynamics._square_root_steps import SquareRoot
from torch_tensor0.modelling.sources._grids import UncompensatedGrid
from torch_tensor0.processes._process import Process

Matrix: TypeAlias = Sequence[Sequence[Expr]]

# A step takes about size^4 instructions.
_MAX_SIZE = 16
# A direction with less than this share of the variance has none.
_NULL_SHARE = 1e-12


def _pivoted_factors(q: Tensor) -> tuple[Tensor, Tensor]:
    """T and w with q = T diag(w) T^T. With pivots, T is well conditioned even where q is singular."""
    size, identity = q.shape[-1], identity_like(q)
    least = _NULL_SHARE * q.detach().diagonal(0, -2, -1).amax(-1, keepdim=True)
    is_free = torch.ones_like(q[..., 0])
    # Pivots that are equal but for rounding are taken in the same order on every device.
    preference = 1 - 1e-6 * counting(0, size, q)
    columns, weights = [], []
    for _ in range(size):
        scores = (q.detach().diagonal(0, -2, -1).clamp(min=least) * preference).where(is_free == 1, -1)
        chosen = identity[scores.argmax(-1, keepdim=True)].squeeze(-2)
        column = (q * chosen.unsqueeze(-2)).sum(-1) * is_free
        pivot = (column * chosen).sum(-1, keepdim=True)
        columns.append((column / pivot.where(pivot > least, 1)).where(pivot > least, chosen))
        weights.append(pivot.where(pivot > least, 0))
        q = q - (weights[-1] * columns[-1]).unsqueeze(-1) * columns[-1].unsqueeze(-2)
        is_free = is_free - chosen
    return torch.stack(columns, -1), torch.cat(weights, -1)


def _tables(n: int, *, b: Tensor, a: Tensor, t: Tensor) -> Tables:
    h = t / max(n - 1, 1)
    basis, spans = _pivoted_factors(step_covariance(b, a.mT @ a, h))
    entry = torch.linalg.inv_ex(basis).inverse @ (identity_like(b) + b @ flow_integral(b, h))
    return {"entry": entry.flatten(-2), "basis": basis.flatten(-2), "spans": spans}


def _symmetric(size: int, entry: Callable[[int, int], Expr]) -> list[list[Expr]]:
    lower = [[entry(i, j) for j in range(i + 1)] for i in range(size)]
    return [[lower[max(i, j)][min(i, j)] for j in range(size)] for i in range(size)]


def _conjugated(m: Matrix, x: Matrix) -> list[list[Expr]]:
    """m x m^T, for a symmetric x."""
    half = [[dot(row, column) for column in x] for row in m]
    return _symmetric(len(x), lambda i, j: dot(half[i], m[j]))


def _cholesky(x: Matrix) -> tuple[list[list[Expr]], Expr]:
    """The rows of the Cholesky factor, and the last pivot. An indefinite x is cut back to semidefinite."""
    rows: list[list[Expr]] = []
    for i in range(len(x)):
        row, rest = list[Expr](), x[i][i].max(0)
        for j, above in enumerate(rows):
            entry = (above[j] > 0).where((x[i][j] - dot(row, above[:j])) / above[j], 0.0)
            row.append(entry.clamp(-rest.sqrt(), rest.sqrt()))
            rest = (rest - row[j] * row[j]).max(0)
        rows.append([*row, (rest > _NULL_SHARE * x[i][i]).where(rest.sqrt(), 0.0)])
    return rows, rest


def _slope_share(diagonal: Expr, layer: Expr) -> Expr:
    """What a root keeps of its slope in ``layer``, for this ``diagonal`` entry of a Cholesky factor."""
    return (diagonal * diagonal < layer).where(diagonal / layer.sqrt(), 1.0)


def _pivot_edge(alpha: Expr, place: int, rate: Expr) -> Edge:
    """The pivot at ``place`` is a squared Bessel process with ``alpha - place`` degrees of freedom."""
    return Edge((alpha - place) * rate, 0.0, 4 * rate)


def _move_coordinate(family: Family, y: list[list[Expr]], j: int, alpha: Expr, spans: Sequence[Expr]) -> None:
    """Move ``y`` in place by the exact step that has noise along coordinate j alone.

    Where the rest is singular, a normal stands for each degree that it frees.
    """
    span, others = spans[j], [i for i in range(len(y)) if i != j]
    (*factor, last), rest = _cholesky([[y[i][k] for k in (*others, j)] for i in (*others, j)])
    moved = [u + span.sqrt() * family.normal() for u in last[:-1]]
    block = SquareRoot(alpha - len(others), lift(0.0), lift(2.0), (span > 0).where(span, 1.0))
    step = block.exact(family, rest)
    diagonal = (span > 0).where(block.steadied(step.value, step), rest) + dot(moved, moved)

    # All of this divides by the other pivots, so its slopes grow as their inverses.
    share = lift(1.0)
    for place, (i, row) in enumerate(zip(others, factor, strict=True)):
        layer = _pivot_edge(alpha, place, spans[i]).euler_layer(lift(1.0))
        share = share.min(_slope_share(row[place], layer) ** 2)
    y[j][j] = damped(diagonal, share, y[j][j] + alpha * span)
    for i, row in zip(others, factor, strict=True):
        y[i][j] = y[j][i] = damped(dot(row, moved[: len(row)]), share, y[i][j])


def _euler_step(
    family: Family, carried: Matrix, alpha: Expr, b: Matrix, a: Matrix, h: Expr
) -> tuple[Matrix, Matrix]:
    """The reported matrix, and the hidden one after a step. Any root of X gives its noise the same law."""
    size, root, columns = len(b), _cholesky(carried)[0], list(zip(*a, strict=True))
    x = _symmetric(size, lambda i, j: dot(root[i][: j + 1], root[j]))
    normals = [[h.sqrt() * family.normal() for _ in range(size)] for _ in range(size)]
    shocks = [[dot(column, row) for row in normals] for column in columns]
    # A column has the root of its own pivot, and divides by the earlier ones.
    earlier = lift(1.0)
    for k, column in enumerate(columns):
        own = _slope_share(root[k][k], 2 * _pivot_edge(alpha, k, dot(column, column)).euler_layer(h))
        for row in root[k:]:
            row[k] = damped(row[k], earlier * own)
        earlier = earlier * own * own

    def half_change(i: int, j: int) -> Expr:
        drift = alpha / 2 * dot(columns[i], columns[j]) + dot(b[i], x[j])
        return drift * h + dot(root[i], shocks[j][: i + 1])

    return x, _symmetric(size, lambda i, j: carried[i][j] + (half_change(i, j) + half_change(j, i)))


class Wishart(Process):
    r"""The Wishart process on positive semidefinite d x d matrices (Bru 1991).

    .. math:: dX = (\alpha a^T a + b X + X b^T)\,dt + \sqrt{X}\,dW\,a + a^T dW^T \sqrt{X}

    ``scheme="exact"`` moves one coordinate at a time (Ahdida and Alfonsi 2013). ``"euler"`` steps a hidden
    state, and cuts it back to a semidefinite matrix.

    Returns:
        ``sample_par(m)`` gives the matrices as a tensor of shape ``(m, n, d, d)``.
    """

    alpha: Value = parameter("The degrees of freedom, at least d - 1.", finite)
    b: Value = parameter("The d x d matrix of the linear drift. A stable one makes X revert.")
    a: Value = parameter("The d x d volatility matrix.")
    x0: Value = parameter("The d x d matrix at time 0, symmetric and positive semidefinite.")
    n: int = grid_points()
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("exact", "euler")

    @staticmethod
    def _domain(options: Options) -> tuple[Condition, ...]:
        least = options["size"] - 1
        return (
            *throughout(finite("b", "a"), axes=2),
            Condition(("x0",), "must be symmetric and positive semidefinite", is_semidefinite, is_whole=True),
            Condition(("alpha",), f"must be at least {least}", lambda alpha: alpha >= least),
        )

    @staticmethod
    def _sources(options: Options) -> list[Source]:
        if options["scheme"] != "exact":
            return []
        size = options["size"]
        ports = Port("param", "entry", size**2), Port("param", "basis", size**2), Port("param", "spans", size)
        # The exact step changes basis and back, which is no sum that could be compensated.
        return [UncompensatedGrid(), InstantTable(_tables, ("b", "a", "t"), *ports)]

    @staticmethod
    def _result(outputs: list[Tensor], options: Options) -> Tensor:
        return outputs[0].mT.contiguous().unflatten(-1, (options["size"], options["size"]))

    @staticmethod
    def _prepare(draft: Draft) -> None:
        draft.options["size"] = size = draft.length_of("b", "a", "x0", most=_MAX_SIZE)
        draft.set_shape((size, size), "b", "a", "x0")

    @staticmethod
    def _declare(
        family: Family, scheme: str, size: int, *, alpha: Expr, t: Expr, **given: list[Expr]
    ) -> Outputs:
        x0, b, a = (rows_of(given[name], size) for name in ("x0", "b", "a"))
        start = _symmetric(size, lambda i, j: (x0[i][j] + x0[j][i]) / 2)
        carried = _symmetric(size, lambda i, j: family.state(start[i][j]))
        if scheme == "euler":
            level, updated = _euler_step(family, carried, alpha, b, a, family.step_size(t))
            x = _symmetric(size, lambda i, j: starting_at(start[i][j], level[i][j]))
        else:
            x, y = carried, _conjugated(rows_of(given["entry"], size), carried)
            for j in range(size):
                _move_coordinate(family, y, j, alpha, given["spans"])
            updated = _conjugated(rows_of(given["basis"], size), y)
        for i in range(size):
            family.advance_all(carried[i][: i + 1], updated[i][: i + 1])
        return {"x": [entry for row in x for entry in row]}
