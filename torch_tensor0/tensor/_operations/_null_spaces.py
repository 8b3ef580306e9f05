"""Orthonormal bases of what a map does not reach, and of what it sends to zero."""

import numpy as np

from torch_tensor0.tensor._backends._backend import Array, Refusal
from torch_tensor0.tensor._backends._couplings import ROUNDING
from torch_tensor0.tensor._backends._matrices import QR, completed, qr_factors
from torch_tensor0.tensor._compiling import breaks_graph, operation
from torch_tensor0.tensor._maps._block_vector import as_map, cutoff
from torch_tensor0.tensor._maps._packed import backend_of, data_of
from torch_tensor0.tensor._maps._tensor_map import BlockMap, TensorMap, map_from_matrices, matrices_of
from torch_tensor0.tensor._operations._selections import KnownPlaces
from torch_tensor0.tensor._operations._spectral import Svd
from torch_tensor0.tensor._spaces._hom import hom
from torch_tensor0.tensor._spaces._vector_spaces import ElementarySpace, fuse
from torch_tensor0.tensor._symmetry._sectors import Label

_LOST_RANK = Refusal(
    "A derivative was taken through left_null or right_null of a block that lacks full rank, without a "
    "tolerance. The result is then an arbitrary part of the null space. Pass rtol or atol to get all of it.",
    is_sure=False,
)


def _complement(tensor: BlockMap, isometries: dict[Label, Array]) -> TensorMap:
    """The isometry onto the rest of the codomain of ``tensor``, beside ``isometries`` in some sectors."""
    backend, like = backend_of(tensor), data_of(tensor)
    matrices = {}
    for label, rows in fuse(tensor.codomain).sectors:
        if label not in isometries:
            eye = backend.eye(rows, rows, like)
            matrices[label] = backend.xp.broadcast_to(eye, (*like.shape[:-1], rows, rows))
        elif (rank := isometries[label].shape[-1]) < rows:
            matrices[label] = completed(backend, isometries[label])[..., rank:]
    table = tuple([(label, matrix.shape[-1]) for label, matrix in matrices.items()])
    leg = ElementarySpace(tensor.space.sector_spec, table, False)
    return map_from_matrices(hom(tensor.codomain, leg), matrices.values(), tensor)


@operation
def _null_by_shape(tensor: BlockMap) -> TensorMap:
    backend = backend_of(tensor)
    # Only a tall block leaves anything, and of any other only the shape is read.
    isometries = dict(zip(tensor.blocksectors, matrices_of(tensor), strict=True))
    tall = {label: matrix for label, matrix in isometries.items() if matrix.shape[-2] > matrix.shape[-1]}
    if not tall:
        return _complement(tensor, isometries)
    shapes = tuple([tuple(matrix.shape[-2:]) for matrix in tall.values()])
    factors = qr_factors(backend, backend.packed(tall.values(), data_of(tensor)), shapes)
    for label, (q, r) in zip(tall, QR.by_block(backend, factors, shapes), strict=True):
        if backend.may_differentiate(q):
            is_lost = abs(backend.xp.linalg.diagonal(r)) <= ROUNDING * backend.eps(r) * backend.largest(r.mT)
            q = backend.refusing_derivative(q, is_lost.any(-1), _LOST_RANK)
        isometries[label] = q
    return _complement(tensor, isometries)


@breaks_graph(
    "With atol or rtol, a null space depends on the values. For a map of full rank, leave them out."
)
def _null_by_tolerance(caller: str, tensor: BlockMap, atol: float, rtol: float | None) -> TensorMap:
    backend = backend_of(tensor)
    if data_of(tensor).ndim > 1 or not backend.is_readable(data_of(tensor)):
        raise ValueError(
            f"{caller}: with atol or rtol the new leg depends on the values, so it cannot run under vmap, "
            "jit or export. Call it outside, or leave the tolerances out for a map of full rank."
        )
    svd = Svd(tensor)
    values = data_of(svd.values)
    excess = backend.to_host(values - cutoff(caller, tensor, atol, rtol, backend.largest(values)))
    if np.isnan(excess).any():
        raise ValueError(f"{caller}: the map has NaN or infinity in it. Check the steps that made it.")
    u, _, _ = svd.maps(KnownPlaces(backend, tensor.space, np.flatnonzero(excess > 0)))
    return _complement(tensor, dict(zip(u.blocksectors, matrices_of(u), strict=True)))


def _left_null(caller: str, tensor: BlockMap, atol: float | None, rtol: float | None) -> TensorMap:
    if atol is None and rtol is None:
        return _null_by_shape(tensor)
    return _null_by_tolerance(caller, tensor, 0.0 if atol is None else atol, rtol)


def left_null(tensor: BlockMap, *, atol: float | None = None, rtol: float | None = None) -> TensorMap:
    """An isometry ``N`` from one new leg to the codomain of a map, for which ``N.adjoint() @ tensor`` is 0.

    A sector of the codomain that has no block belongs to it whole.

    Without a tolerance, a block gives as many vectors as it has more rows than columns. That is the whole
    null space only if the map has full rank, but it depends on the spaces alone, and so compiles.

    With ``atol`` or ``rtol``, the singular values that :func:`rank` would not count are taken for 0, and
    their vectors are included. The new leg then depends on the values.

    Example:
        >>> from torch_tensor0 import tensor as t0
        >>> a = t0.ones(t0.hom(t0.Vect(3), t0.Vect(2)))
        >>> t0.left_null(a).dims, t0.left_null(a, rtol=1e-5).dims
        ((3, 1), (3, 2))
    """
    return _left_null("left_null", as_map("left_null", tensor), atol, rtol)


def right_null(tensor: BlockMap, *, atol: float | None = None, rtol: float | None = None) -> TensorMap:
    """A map ``N`` from the domain of a map to one new leg, for which ``tensor @ N.adjoint()`` is 0.

    ``N`` has orthonormal rows. It is the adjoint of :func:`left_null` of the adjoint, with these tolerances.
    """
    return _left_null("right_null", as_map("right_null", tensor).adjoint(), atol, rtol).adjoint()
