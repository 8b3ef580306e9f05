"""The polar forms of a map: an isometry, and a positive map."""

from torch_tensor0.tensor._backends._matrices import SVD
from torch_tensor0.tensor._backends._polar import polar_of_block
from torch_tensor0.tensor._compiling import operation
from torch_tensor0.tensor._maps._block_vector import as_map
from torch_tensor0.tensor._maps._packed import backend_of
from torch_tensor0.tensor._maps._tensor_map import (
    BlockMap,
    TensorMap,
    map_from_matrices,
    matrices_of,
    whole_of,
)
from torch_tensor0.tensor._planning._structure import shapes_of
from torch_tensor0.tensor._spaces._hom import HomSpace
from torch_tensor0.tensor._spaces._vector_spaces import is_monomorphic


@operation
def left_polar(tensor: BlockMap) -> tuple[TensorMap, TensorMap]:
    """The polar form ``(W, P)`` of a map whose domain fits in its codomain, for which ``W @ P`` is the map.

    ``W`` is the nearest isometry in the map's own space. ``P`` maps the domain to itself, and is Hermitian
    and positive semidefinite. If the map lacks full rank, ``W`` is one of many, and there is no derivative.
    """
    space = as_map("left_polar", tensor).space
    if not is_monomorphic(space.domain, space.codomain):
        raise ValueError(
            f"left_polar: the domain {space.domain!r} does not fit in the codomain {space.codomain!r}, so "
            "there is no isometry. Use right_polar, or svd_compact."
        )
    backend, shapes, blocks = backend_of(tensor), shapes_of(space), []
    if shapes:
        svds = SVD.by_block(backend, backend.factors("svd", backend.detach(whole_of(tensor)), shapes), shapes)
        for matrix, (u, values, vh) in zip(matrices_of(tensor), svds, strict=True):
            blocks.append(polar_of_block(backend, matrix, u, values, vh))
    return (
        map_from_matrices(space, [isometry for isometry, _ in blocks], tensor),
        map_from_matrices(HomSpace(space.domain, space.domain), [positive for _, positive in blocks], tensor),
    )


@operation
def right_polar(tensor: BlockMap) -> tuple[TensorMap, TensorMap]:
    """The polar form ``(P, W)`` of a map whose codomain fits in its domain, for which ``P @ W`` is the map.

    ``W`` is in the map's own space, and has orthonormal rows. ``P`` maps the codomain to itself, and is
    Hermitian and positive semidefinite. If the map lacks full rank, there is no derivative.
    """
    space = as_map("right_polar", tensor).space
    if not is_monomorphic(space.codomain, space.domain):
        raise ValueError(
            f"right_polar: the codomain {space.codomain!r} does not fit in the domain {space.domain!r}, so "
            "there is no coisometry. Use left_polar, or svd_compact."
        )
    isometry, positive = left_polar(tensor.to_tensor_map().adjoint())
    return positive, isometry.adjoint()
