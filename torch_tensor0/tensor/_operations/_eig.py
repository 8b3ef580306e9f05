"""The eigendecomposition of a general map from a space to itself."""

from torch_tensor0.tensor._backends._eigenvectors import DEFECTIVE, defective_values
from torch_tensor0.tensor._compiling import operation
from torch_tensor0.tensor._maps._block_vector import as_map
from torch_tensor0.tensor._maps._diagonal import DiagonalTensorMap, SectorVector
from torch_tensor0.tensor._maps._packed import backend_of, data_of, mixing_of, new_container
from torch_tensor0.tensor._maps._tensor_map import BlockMap, TensorMap, matrices_of, whole_of
from torch_tensor0.tensor._operations._spectral import (
    Eigenpairs,
    truncated_eigenpairs,
    turning_eig,
    whole_eigenpairs,
)
from torch_tensor0.tensor._operations._truncation import Truncation, truncates
from torch_tensor0.tensor._planning._cuts import bond_of
from torch_tensor0.tensor._planning._structure import shapes_of
from torch_tensor0.tensor._spaces._hom import require_square


@operation
def _guarded_eig(kept: Eigenpairs, whole: Eigenpairs) -> Eigenpairs:
    """The ``kept`` part of D and V, with no derivative in a block that keeps a defective value."""
    values, vectors = kept
    backend = backend_of(values)
    if not (backend.may_differentiate(data_of(values)) and values.index_space.sectors):
        return kept
    all_values = whole[0].diag()
    all_vectors = dict(zip(whole[1].blocksectors, matrices_of(whole[1]), strict=True))
    blocks = []
    for (label, row), matrix in zip(values.diag().pairs(), matrices_of(vectors), strict=True):
        is_kept = (all_values[label][..., None] == row[..., None, :]).any(-1)
        is_refused = (is_kept & defective_values(backend, all_values[label], all_vectors[label])).any(-1)
        factors = row[..., None, :], matrix
        blocks.append(tuple([backend.refusing_derivative(each, is_refused, DEFECTIVE) for each in factors]))
    packed_values, packed_vectors = backend.packed_factors(blocks, data_of(values))
    return (
        new_container(backend, "DiagonalTensorMap", values.index_space, packed_values, mixing_of(values)),
        new_container(backend, "TensorMap", vectors.space, packed_vectors),
    )


@operation
def eig_full(tensor: BlockMap) -> tuple[DiagonalTensorMap, TensorMap]:
    """The eigendecomposition ``(D, V)`` of a map from a space to itself: ``tensor @ V`` is ``V @ D``.

    Both are complex, even for a real map. Within each sector the moduli descend. Among equal moduli the
    larger real part comes first, and then the larger imaginary part. Each column of a block of ``V`` has
    norm 1, and its first entry of the largest modulus is positive. A defective block has a singular ``V``,
    and no derivative.

    Example:
        >>> from torch_tensor0 import tensor as t0
        >>> a = t0.from_dense(t0.hom(t0.Vect(2), t0.Vect(2)), [[1.0, 5.0], [0.0, -2.0]])
        >>> d, v = t0.eig_full(a)
        >>> d.storage.data
        tensor([-2.+0.j,  1.+0.j])
    """
    whole = whole_eigenpairs("eig_full", "eig", tensor)
    return _guarded_eig(whole, whole)


@operation
def eig_vals(tensor: BlockMap) -> SectorVector:
    """The complex eigenvalues of each block of a map, in the order of :func:`eig_full`."""
    require_square("eig_vals", as_map("eig_vals", tensor).space)
    backend, array, shapes = backend_of(tensor), whole_of(tensor), shapes_of(tensor.space)
    if not shapes or backend.may_differentiate(array):
        whole = turning_eig(tensor)
        return _guarded_eig(whole, whole)[0].diag()
    (values,) = backend.factors("eig_values", array, shapes)
    return new_container(backend, "SectorVector", bond_of(tensor.space), values)


def eig_trunc(tensor: BlockMap, *, trunc: Truncation | None = None) -> tuple[DiagonalTensorMap, TensorMap]:
    """An eigendecomposition of a general map that keeps only the eigenvalues that a rule chooses.

    Args:
        tensor: A map from a space to itself.
        trunc: A rule of :func:`svd_trunc`, which ranks the eigenvalues by their moduli, or
            :class:`trunclowest`, which ranks their real parts. ``None`` keeps every value.

    Returns:
        The complex ``(D, V)``, ordered and normalised as by :func:`eig_full`. ``tensor @ V`` is ``V @ D``.
    """
    if truncates(trunc, "eig_trunc"):
        return _guarded_eig(*truncated_eigenpairs("eig", tensor, trunc))
    whole = whole_eigenpairs("eig_trunc", "eig", tensor)
    return _guarded_eig(whole, whole)
