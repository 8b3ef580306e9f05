"""Factorisations of maps, block by block. The new leg is not dual."""

from typing import Any

from torch_tensor0.tensor._backends._backend import Array, Factorisation
from torch_tensor0.tensor._backends._matrices import EIGH, SVD, completed, qr_factors, spectrum
from torch_tensor0.tensor._compiling import operation
from torch_tensor0.tensor._maps._block_vector import as_map, cutoff
from torch_tensor0.tensor._maps._diagonal import DiagonalTensorMap, SectorVector
from torch_tensor0.tensor._maps._packed import backend_of, data_of, new_container
from torch_tensor0.tensor._maps._tensor_map import (
    BlockMap,
    TensorMap,
    eye_map,
    map_from_matrices,
    map_from_whole,
    matrices_of,
    whole_of,
)
from torch_tensor0.tensor._operations._randomised import randomised_svd
from torch_tensor0.tensor._operations._spectral import (
    TruncatedSvd,
    truncated_eigenpairs,
    truncated_svd,
    whole_eigenpairs,
    whole_svd,
)
from torch_tensor0.tensor._operations._truncation import Truncation, truncates
from torch_tensor0.tensor._planning._cuts import bond_of, factor_spaces
from torch_tensor0.tensor._planning._structure import segments_of, shapes_of, structure_of
from torch_tensor0.tensor._spaces._hom import hom, require_square
from torch_tensor0.tensor._spaces._vector_spaces import fuse
from torch_tensor0.tensor._symmetry._sectors import label_dim


def _values(rule: Factorisation, tensor: BlockMap) -> SectorVector:
    backend = backend_of(tensor)
    values = spectrum(backend, rule, whole_of(tensor), shapes_of(tensor.space))
    return new_container(backend, "SectorVector", bond_of(tensor.space), values)


@operation
def qr_compact(tensor: BlockMap) -> tuple[TensorMap, TensorMap]:
    """The QR factorisation ``(Q, R)`` of a map, block by block, for which ``Q @ R`` is the map.

    ``Q`` is an isometry from one new leg to the codomain. ``R`` has upper triangular blocks, whose diagonals
    are real and not negative.
    """
    space = as_map("qr_compact", tensor).space
    left, right = factor_spaces(space, bond_of(space))
    q, r = qr_factors(backend_of(tensor), whole_of(tensor), shapes_of(space))
    return map_from_whole(left, q, tensor), map_from_whole(right, r, tensor)


@operation
def lq_compact(tensor: BlockMap) -> tuple[TensorMap, TensorMap]:
    """The LQ factorisation ``(L, Q)`` of a map, block by block, for which ``L @ Q`` is the map.

    ``Q`` maps the domain to one new leg, and has orthonormal rows. ``L`` has lower triangular blocks, whose
    diagonals are real and not negative.
    """
    q, r = qr_compact(as_map("lq_compact", tensor).to_tensor_map().adjoint())
    return r.adjoint(), q.adjoint()


@operation
def svd_compact(tensor: BlockMap) -> tuple[TensorMap, DiagonalTensorMap, TensorMap]:
    """The singular value decomposition ``(U, S, Vh)`` of a map, for which ``U @ S @ Vh`` is the map.

    ``U`` and ``Vh.adjoint()`` are isometries from one new leg. ``S`` is a real :class:`DiagonalTensorMap` on
    that leg, whose values descend within each sector.
    """
    return whole_svd(as_map("svd_compact", tensor))


@operation
def svd_full(tensor: BlockMap) -> tuple[TensorMap, TensorMap, TensorMap]:
    """The singular value decomposition ``(U, S, Vh)`` of a map, with unitary ``U`` and ``Vh``.

    ``S`` is a :class:`TensorMap` from the fused domain to the fused codomain, whose blocks may be oblong.
    """
    u, s, vh = svd_compact(as_map("svd_full", tensor))
    backend, like = backend_of(u), data_of(u)
    unitaries, widenings = [], []
    for isometry in (u, vh.adjoint()):
        space = hom(isometry.codomain, fuse(isometry.codomain))
        known = dict(zip(isometry.blocksectors, matrices_of(isometry), strict=True))
        matrices = [
            completed(backend, known[c])
            if c in known
            else backend.xp.broadcast_to(backend.eye(rows, rows, like), (*like.shape[:-1], rows, rows))
            for c, (_, rows, _) in structure_of(space).blocks.items()
        ]
        unitaries.append(map_from_matrices(space, matrices, isometry))
        widenings.append(eye_map(backend, hom(space.domain, s.index_space), data_of(s)))
    return unitaries[0], widenings[0] @ s @ widenings[1].adjoint(), unitaries[1].adjoint()


@operation
def svd_vals(tensor: BlockMap) -> SectorVector:
    """The singular values of each block of a map, descending, as a :class:`SectorVector`."""
    return _values(SVD, as_map("svd_vals", tensor))


@operation
def eigh_full(tensor: BlockMap) -> tuple[DiagonalTensorMap, TensorMap]:
    """The eigendecomposition ``(D, V)`` of a Hermitian map, which is ``V @ D @ V.adjoint()``.

    Only the lower triangle of each block is read. ``D`` is a real :class:`DiagonalTensorMap`, whose values
    ascend within each sector, and ``V`` is unitary.
    """
    return whole_eigenpairs("eigh_full", "eigh", tensor)


@operation
def eigh_vals(tensor: BlockMap) -> SectorVector:
    """The eigenvalues of each block of a Hermitian map, ascending, as a :class:`SectorVector`."""
    require_square("eigh_vals", as_map("eigh_vals", tensor).space)
    return _values(EIGH, tensor)


def svd_trunc(
    tensor: BlockMap, *, trunc: Truncation | None = None, alg: str | None = None, key: Any = 0
) -> TruncatedSvd:
    """A singular value decomposition that keeps only the values that a rule chooses.

    :class:`truncspace` fixes the new leg, and so compiles. With other rules that leg depends on the values,
    so they break a compiled graph, and cannot run under ``vmap`` or ``jax.jit``.

    Args:
        tensor: The map to factorise.
        trunc: :class:`truncrank`, :class:`trunctol`, :class:`truncerror` or :class:`truncspace`, or such
            rules joined by ``&`` and ``|``, or inside :class:`truncmultiplets`. ``None`` keeps every value.
        alg: By default, or with ``"svd"``, every value is found to full accuracy before any is dropped.
            ``"randomized"`` finds only the largest, from a random sketch. That is faster where few are kept,
            and as good only if the values fall off. ``error`` is the true one either way.
        key: The seed or generator of that sketch, as for :func:`random_normal`.

    Returns:
        ``(U, S, Vh, error)``: the factors of :func:`svd_compact` on a smaller leg, and the norm of what was
        dropped, as a 0-d array. Nothing is renormalised.

    Example:
        >>> from torch_tensor0 import tensor as t0
        >>> v = t0.space(t0.Z2Irrep, {0: 2, 1: 1})
        >>> a = t0.diagm(v, v, {0: [4.0, 1.0], 1: [3.0]})
        >>> u, s, vh, error = t0.svd_trunc(a, trunc=t0.truncrank(2))
        >>> s.storage.data, error
        (tensor([4., 3.]), tensor(1.))
    """
    if alg not in (None, "svd", "randomized"):
        raise ValueError(f"svd_trunc: alg must be None, 'svd' or 'randomized', got {alg!r}.")
    if truncates(trunc, "svd_trunc"):
        if alg == "randomized":
            return randomised_svd(as_map("svd_trunc", tensor), trunc, key)
        return truncated_svd(tensor, trunc)
    u, s, vh = svd_compact(tensor)
    return u, s, vh, s.zero_like().norm()


def eigh_trunc(tensor: BlockMap, *, trunc: Truncation | None = None) -> tuple[DiagonalTensorMap, TensorMap]:
    """An eigendecomposition of a Hermitian map that keeps only the eigenvalues that a rule chooses.

    Args:
        tensor: A map from a space to itself. Only the lower triangle of each block is read.
        trunc: A rule of :func:`svd_trunc`, which ranks the eigenvalues by their moduli, or
            :class:`trunclowest`, which sees their signs. ``None`` keeps every value.

    Returns:
        ``(D, V)``: a real :class:`DiagonalTensorMap` whose values ascend within each sector, and an isometry,
        for which ``tensor @ V`` is ``V @ D``.
    """
    if truncates(trunc, "eigh_trunc"):
        return truncated_eigenpairs("eigh", tensor, trunc)[0]
    return whole_eigenpairs("eigh_trunc", "eigh", tensor)


def _uses_svd(caller: str, alg: str | None, other_alg: str, trunc: Truncation | None) -> bool:
    if alg not in (None, "svd", "randomized", other_alg) or (alg == other_alg and trunc is not None):
        raise ValueError(
            f"{caller}: alg must be None, 'svd', 'randomized', or without trunc {other_alg!r}, got {alg!r}."
        )
    return alg in ("svd", "randomized") or trunc is not None


def left_orth(
    tensor: BlockMap, *, alg: str | None = None, trunc: Truncation | None = None
) -> tuple[TensorMap, TensorMap]:
    """Splits a map into ``(isometry, rest)``, for which ``isometry @ rest`` is the map.

    Args:
        tensor: The map to split.
        alg: ``"qr"``, or an ``alg`` of :func:`svd_trunc`. The default is ``"qr"``, or with a rule ``"svd"``.
        trunc: A rule of :func:`svd_trunc`. The product is then the truncated map.

    Returns:
        ``(Q, R)`` from :func:`qr_compact`, or ``(U, S @ Vh)`` from :func:`svd_trunc`.
    """
    if not _uses_svd("left_orth", alg, "qr", trunc):
        return qr_compact(tensor)
    u, s, vh, _ = svd_trunc(tensor, trunc=trunc, alg=alg)
    return u, s @ vh


def right_orth(
    tensor: BlockMap, *, alg: str | None = None, trunc: Truncation | None = None
) -> tuple[TensorMap, TensorMap]:
    """Splits a map into ``(rest, coisometry)``, for which ``rest @ coisometry`` is the map.

    Args:
        tensor: The map to split.
        alg: ``"lq"``, or an ``alg`` of :func:`svd_trunc`. The default is ``"lq"``, or with a rule ``"svd"``.
        trunc: A rule of :func:`svd_trunc`. The product is then the truncated map.

    Returns:
        ``(L, Q)`` from :func:`lq_compact`, or ``(U @ S, Vh)`` from :func:`svd_trunc`.
    """
    if not _uses_svd("right_orth", alg, "lq", trunc):
        return lq_compact(tensor)
    u, s, vh, _ = svd_trunc(tensor, trunc=trunc, alg=alg)
    return u @ s, vh


@operation
def rank(tensor: BlockMap, *, atol: float = 0.0, rtol: float | None = None) -> Array:
    """The rank of a map's dense matrix, as a 0-d array.

    It counts the singular values above ``max(atol, rtol * largest)``, each as often as its quantum dimension.
    By default ``rtol`` is eps times the longest side of any block.
    """
    values = svd_vals(as_map("rank", tensor).detach())
    backend = backend_of(values)
    cut = cutoff("rank", tensor, atol, rtol, backend.largest(data_of(values)))
    dims = [label_dim(values.sector_type, label) for label in values]
    is_counted = data_of(values) > cut
    if any(isinstance(size, float) for size in dims):  # Or the sum would take the default precision.
        is_counted = backend.cast(is_counted, values.dtype)
    parts = segments_of(bond_of(tensor.space)).values()
    counts = (size * is_counted[..., part].sum(-1) for size, part in zip(dims, parts, strict=True))
    return sum(counts, is_counted[..., :0].sum(-1))


@operation
def cond(tensor: BlockMap, p: float | None = 2) -> Array:
    """The condition number of a map: its largest singular value over the smallest of any block.

    The result is a 0-d array, which is infinite if a singular value is 0. ``p`` must be 2 or ``None``.
    """
    if p not in (2, None):
        raise ValueError(f"cond: p must be 2, got {p!r}.")
    backend = backend_of(as_map("cond", tensor))
    values = data_of(svd_vals(tensor))
    if not values.shape[-1]:
        raise ValueError(f"cond: {tensor.space!r} has no blocks, and so no singular values.")
    # The derivative of a quotient squares its divisor.
    values = values / backend.unit(backend.largest(values), 8)[..., None]
    smallest, largest = backend.xp.amin(values, -1), backend.xp.amax(values, -1)
    ratio = largest * backend.reciprocal(smallest, smallest != 0)
    return backend.xp.where(smallest == 0, float("inf"), ratio)
