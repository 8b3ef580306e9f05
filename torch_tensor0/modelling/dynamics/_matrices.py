"""Correlation matrices, their roots, and the exact step of a linear equation."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from torch_tensor0.engine.ir._arrays import Entries, pattern, product
from torch_tensor0.engine.ir._expr import Expr, node
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._domain import Condition
from torch_tensor0.engine.tracing._family import Family, normals
from torch_tensor0.modelling._source import InstantTable, Source
from torch_tensor0.modelling._variant import VALID
from torch_tensor0.modelling.dynamics._drivers import Profile, factored

# A kernel holds the matrix of a correlated step, and a sum over paths for each of its entries.
MAX_DIMENSION = 255
# A product with a triangle of at most this side may be unrolled, and then skips the zeros that it is shown.
_MOST_MASKED = 16
# A singular matrix passes for definite once this is added to its unit diagonal, or else, as it may have been
# rounded to float32, once TOLERANCE is.
_JITTER, TOLERANCE = 1e-14, 2e-6

Entry = TypeVar("Entry")


def rows_of(flat: Sequence[Entry], width: int) -> list[Sequence[Entry]]:
    return [flat[first : first + width] for first in range(0, len(flat), width)]


def matrix_of(*rows: Sequence[Any], like: Tensor) -> Tensor:
    """A matrix with these ``rows`` of numbers, or of tensors that broadcast to the batch shape."""
    entries = [
        entry if isinstance(entry, Tensor) else like.new_full((), entry) for row in rows for entry in row
    ]
    return torch.stack(torch.broadcast_tensors(*entries), -1).unflatten(-1, (len(rows), -1))


def identity_like(matrix: Tensor) -> Tensor:
    return torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)


def is_semidefinite(matrix: Tensor) -> Tensor:
    scale = matrix.abs().amax((-1, -2), keepdim=True)
    unit = matrix / scale.where(scale != 0, 1)
    is_symmetric = ((unit - unit.mT).abs() <= TOLERANCE).flatten(-2).all(-1)
    raised = (unit + TOLERANCE * identity_like(matrix)).nan_to_num(-1.0)
    return is_symmetric & (torch.linalg.cholesky_ex(raised).info == 0)


def is_correlation(matrix: Tensor) -> Tensor:
    return root_table(matrix=matrix)[VALID].squeeze(-1)


def correlation_matrix(name: str) -> tuple[Condition]:
    """The condition on a parameter that has a ``root_source``."""
    requirement = (
        "must be a correlation matrix: symmetric and positive semidefinite, with ones on its diagonal"
    )
    return (Condition((name,), requirement, is_correlation, is_whole=True, is_tabulated=True),)


class _Factor(NamedTuple):
    root: Tensor
    is_kept: Tensor  # A row of flags. The other columns of the root hold nothing but the jitter.
    failed_pivot: Tensor  # Counted from 1, and 0 if the matrix is semidefinite.


def _factor(unit: Tensor, identity: Tensor) -> _Factor:
    """The Cholesky factor of the symmetric part of a matrix with ones on its diagonal.

    Each call that differentiates the matrix runs this, and on a GPU an operator costs more to launch than to
    run. So there are few of them, and none reads a value back.
    """
    raised = ((unit + unit.mT) / 2).add(identity, alpha=_JITTER)
    needs_more = torch.linalg.cholesky_ex(raised.detach(), upper=True).info.sign()[..., None, None]
    raised = raised.addcmul(identity, needs_more, value=TOLERANCE - _JITTER)
    upper, failed_pivot = torch.linalg.cholesky_ex(raised, upper=True)
    root = upper.mT  # This lies row by row in memory, as a table does.
    is_kept = torch.linalg.vector_norm(root.detach(), dim=-2, keepdim=True) > 10 * _JITTER**0.5
    return _Factor(root, is_kept, failed_pivot)


def lower_root(covariance: Tensor) -> Tensor:
    """The Cholesky factor. A singular matrix gets a column of zeros for each direction that it lacks."""
    variances = covariance.detach().diagonal(0, -2, -1)
    scale = variances.where(variances > 0, 1).sqrt().unsqueeze(-1)
    factor = _factor(covariance / (scale * scale.mT), identity_like(covariance))
    return scale * factor.root * factor.is_kept


def root_table(**given: Tensor) -> Tables:
    """The Cholesky factor of a correlation matrix, and whether it is one.

    At a singular matrix the infinite slope of the factor is given as NaN.
    """
    (matrix,) = given.values()
    identity, entries = identity_like(matrix), matrix.detach()
    factor = _factor(matrix, identity)
    # A column that is divided by 0 gets both the value 0 and the slope NaN.
    root = (factor.root / factor.is_kept).nan_to_num(0.0, 0.0, 0.0)
    expected = entries.mT.lerp(identity, identity)  # The transpose, with ones on its diagonal.
    largest_error = torch.linalg.vector_norm(entries - expected, torch.inf, (-1, -2))
    is_valid = largest_error + factor.failed_pivot <= TOLERANCE
    return {"root": root.flatten(-2), VALID: is_valid.unsqueeze(-1)}


def lower_product(matrix: Entries, vector: Expr) -> Expr:
    """``matrix`` times ``vector``. The matrix is listed row by row, and is 0 above its diagonal."""
    size, entries = vector.size, matrix.array
    if size <= _MOST_MASKED:
        is_lower = pattern(size * size, lambda place: place <= np.floor(place / size) * (size + 1))
        entries = node("where", is_lower, entries, 0.0)
    return product(entries, vector, size)


def correlated_normals(
    family: Family, root: Entries, count: int, drivers: Sequence[str | Mapping[str, Profile]] = ()
) -> Entries:
    """Draw ``count`` normals, mixed by the lower triangular matrix that ``root`` lists row by row.

    ``drivers`` says what each result is, as ``factored`` takes it.
    """
    z = normals(family, count)
    if drivers:
        factored(family, [z], root, drivers)
    return Entries(lower_product(root, z))


def flow_integral(matrix: Tensor, h: Tensor) -> Tensor:
    """The integral of expm(s matrix) over a step. It stays accurate however fast the decay.

    Its constants are made from ``matrix``, so within a payoff all of it is left to PyTorch.
    """
    size = matrix.shape[-1]
    scaled = (matrix * h[..., None, None]).nan_to_num(0.0, 0.0, 0.0)
    top = torch.cat([scaled, scaled.new_ones(size).diag().expand_as(scaled)], -1)
    block = torch.cat([top, torch.zeros_like(top)], -2)
    return torch.linalg.matrix_exp(block)[..., :size, size:] * h[..., None, None]


def step_covariance(matrix: Tensor, covariance: Tensor, h: Tensor) -> Tensor:
    """The integral of expm(s matrix) covariance expm(s matrix)^T over a step."""
    size = matrix.shape[-1]
    identity = matrix.new_ones(size).diag()
    both_sides = (
        matrix[..., :, None, :, None] * identity[:, None, :]
        + identity[:, None, :, None] * matrix[..., None, :, None, :]
    )
    flow = flow_integral(both_sides.flatten(-4, -3).flatten(-2), h)
    return (flow @ covariance.flatten(-2).unsqueeze(-1)).squeeze(-1).unflatten(-1, (size, size))


def linear_tables(matrix: Tensor, covariance: Tensor, h: Tensor) -> Tables:
    """The tables of an exact step of dX = (c + matrix X) dt + noise.

    X gains ``flow`` times its drift, and ``root`` times normals.
    """
    root = lower_root(step_covariance(matrix, covariance, h))
    return {"flow": flow_integral(matrix, h).flatten(-2), "root": root.flatten(-2)}


def root_source(name: str, size: int) -> Source:
    """The source of the input ``root``: the Cholesky factor of the matrix parameter ``name``."""
    return InstantTable(root_table, (name,), Port("param", "root", size * size), takes_n=False)
