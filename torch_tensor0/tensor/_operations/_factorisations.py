"""Factorisations of maps, block by block. The new leg is not dual."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeGuard

import numpy as np

from torch_tensor0.ops._dynamo import never_compiled
from torch_tensor0.tensor._backends._backend import Array, Backend
from torch_tensor0.tensor._backends._matrices import (
    completed,
    eigenvalues,
    eigh_blocks,
    guarded_svd,
    has_ties,
    kept_mixing,
    qr_blocks,
    singular_values,
    svd_blocks,
    svd_has_ties,
)
from torch_tensor0.tensor._compiling import operation
from torch_tensor0.tensor._maps._block_vector import as_map, cutoff, weighted
from torch_tensor0.tensor._maps._diagonal import DiagonalTensorMap, SectorVector
from torch_tensor0.tensor._maps._packed import backend_of, data_of, new_container
from torch_tensor0.tensor._maps._tensor_map import (
    BlockMap,
    TensorMap,
    eye_map,
    map_from_matrices,
    matrices_of,
    packed_like,
)
from torch_tensor0.tensor._operations._truncation import Truncation, kept_places, notrunc, truncrank
from torch_tensor0.tensor._planning._structure import segments_of, structure_of
from torch_tensor0.tensor._spaces._hom import hom, require_square
from torch_tensor0.tensor._spaces._vector_spaces import ElementarySpace, fuse, sorted_space
from torch_tensor0.tensor._symmetry._sectors import label_dim

Svd = tuple[TensorMap, DiagonalTensorMap, TensorMap]


def _bond(tensor: BlockMap) -> ElementarySpace:
    """The new leg of a compact factorisation: in each sector, the shorter side of the block."""
    table = tuple(
        [(c, min(rows, columns)) for c, (_, rows, columns) in structure_of(tensor.space).blocks.items()]
    )
    return ElementarySpace(tensor.space.sector_spec, table, False)


def _diagonal(
    tensor: BlockMap, bond: ElementarySpace, values: Sequence[Array], mixings: Sequence[Array | None]
) -> DiagonalTensorMap:
    mixing = packed_like(tensor, mixings) if mixings and mixings[0] is not None else None
    data = packed_like(tensor, values, axes=1)
    return new_container(backend_of(tensor), "DiagonalTensorMap", bond, data, mixing)


def _needs_mixing(
    backend: Backend, factors: Sequence[tuple[Array, ...]], is_tied: Callable[..., Array]
) -> bool:
    """Whether to keep the mixing. Without ties it has no derivative, and only makes products dearer."""
    if not factors or factors[0][-1] is None:
        return False
    if not backend.may_omit_mixing(factors[0][0]):
        return True
    return bool(backend.xp.stack([is_tied(*block[:-1]) for block in factors]).any())


def _svd_blocks(tensor: BlockMap) -> list[tuple[Array, ...]]:
    backend = backend_of(tensor)
    factors = svd_blocks(backend, matrices_of(tensor))
    if _needs_mixing(backend, factors, partial(svd_has_ties, backend)):
        return factors
    return [(u, values, vh, None) for u, values, vh, _ in factors]


def _eigh_blocks(caller: str, tensor: BlockMap) -> list[tuple[Array, ...]]:
    matrices, backend = _hermitian_blocks(caller, tensor), backend_of(tensor)
    factors = eigh_blocks(backend, matrices)
    if _needs_mixing(backend, factors, lambda values, _: has_ties(backend, values)):
        return factors
    return [(values, vectors, None) for values, vectors, _ in factors]


def _columns(factors: Sequence[tuple[Array, ...]], count: int) -> list[Sequence[Array]]:
    return [[row[place] for row in factors] for place in range(count)]


def _svd_maps(tensor: BlockMap, bond: ElementarySpace, factors: Sequence[tuple[Array, ...]]) -> Svd:
    us, values, vhs, mixings = _columns(factors, 4)
    return (
        map_from_matrices(hom(tensor.codomain, bond), us, tensor),
        _diagonal(tensor, bond, values, mixings),
        map_from_matrices(hom(bond, tensor.domain), vhs, tensor),
    )


def _eigh_maps(
    tensor: BlockMap, bond: ElementarySpace, factors: Sequence[tuple[Array, ...]]
) -> tuple[DiagonalTensorMap, TensorMap]:
    values, vectors, mixings = _columns(factors, 3)
    d = _diagonal(tensor, bond, values, mixings)
    return d, map_from_matrices(hom(tensor.codomain, bond), vectors, tensor)


def _hermitian_blocks(caller: str, tensor: BlockMap) -> list[Array]:
    require_square(caller, as_map(caller, tensor).space)
    return matrices_of(tensor)


@operation
def qr_compact(tensor: BlockMap) -> tuple[TensorMap, TensorMap]:
    """The QR factorisation ``(Q, R)`` of a map, block by block, for which ``Q @ R`` is the map.

    ``Q`` is an isometry from one new leg to the codomain. ``R`` has upper triangular blocks, whose diagonals
    are real and not negative.
    """
    bond = _bond(as_map("qr_compact", tensor))
    qs, rs = _columns(qr_blocks(backend_of(tensor), matrices_of(tensor)), 2)
    q = map_from_matrices(hom(tensor.codomain, bond), qs, tensor)
    return q, map_from_matrices(hom(bond, tensor.domain), rs, tensor)


@operation
def lq_compact(tensor: BlockMap) -> tuple[TensorMap, TensorMap]:
    """The LQ factorisation ``(L, Q)`` of a map, block by block, for which ``L @ Q`` is the map.

    ``Q`` maps the domain to one new leg, and has orthonormal rows. ``L`` has lower triangular blocks, whose
    diagonals are real and not negative.
    """
    q, r = qr_compact(as_map("lq_compact", tensor).to_tensor_map().adjoint())
    return r.adjoint(), q.adjoint()


@operation
def svd_compact(tensor: BlockMap) -> Svd:
    """The singular value decomposition ``(U, S, Vh)`` of a map, for which ``U @ S @ Vh`` is the map.

    ``U`` and ``Vh.adjoint()`` are isometries from one new leg. ``S`` is a real :class:`DiagonalTensorMap` on
    that leg, whose values descend within each sector.
    """
    bond = _bond(as_map("svd_compact", tensor))
    return _svd_maps(tensor, bond, [guarded_svd(backend_of(tensor), block) for block in _svd_blocks(tensor)])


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
    backend = backend_of(as_map("svd_vals", tensor))
    if backend.may_differentiate(data_of(tensor)):
        values = [values for _, values, _, _ in svd_blocks(backend, matrices_of(tensor))]
    else:
        values = [singular_values(backend, matrix) for matrix in matrices_of(tensor)]
    return new_container(backend, "SectorVector", _bond(tensor), packed_like(tensor, values, axes=1))


@operation
def eigh_full(tensor: BlockMap) -> tuple[DiagonalTensorMap, TensorMap]:
    """The eigendecomposition ``(D, V)`` of a Hermitian map, which is ``V @ D @ V.adjoint()``.

    Only the lower triangle of each block is read. ``D`` is a real :class:`DiagonalTensorMap`, whose values
    ascend within each sector, and ``V`` is unitary.
    """
    factors = _eigh_blocks("eigh_full", tensor)
    return _eigh_maps(tensor, _bond(tensor), factors)


@operation
def eigh_vals(tensor: BlockMap) -> SectorVector:
    """The eigenvalues of each block of a Hermitian map, ascending, as a :class:`SectorVector`."""
    matrices, backend = _hermitian_blocks("eigh_vals", tensor), backend_of(tensor)
    if backend.may_differentiate(data_of(tensor)):
        values = [values for values, _, _ in eigh_blocks(backend, matrices)]
    else:
        values = [eigenvalues(backend, matrix) for matrix in matrices]
    return new_container(backend, "SectorVector", _bond(tensor), packed_like(tensor, values, axes=1))


def _truncates(trunc: Any, caller: str) -> TypeGuard[Truncation]:
    if not (trunc is None or isinstance(trunc, Truncation)):
        raise TypeError(f"{caller}: trunc must be a rule such as truncrank(32), or None, got {trunc!r}.")
    return not (trunc is None or isinstance(trunc, notrunc))


def _chosen(
    full: DiagonalTensorMap, trunc: Truncation, may_reorder: bool
) -> tuple[ElementarySpace, list[Any], np.ndarray]:
    """The new bond, an index into each sector or None if it is emptied, and all places that are kept."""
    kept = kept_places(trunc, full)
    if not may_reorder:
        kept = np.sort(kept)
    table, indices = {}, list[Any]()
    for label, segment in segments_of(full.index_space).items():
        places = (kept[(kept >= segment.start) & (kept < segment.stop)] - segment.start).tolist()
        table[label] = len(places)
        is_run = bool(places) and places == list(range(places[0], places[0] + len(places)))
        indices.append(slice(places[0], places[-1] + 1) if is_run else np.array(places) if places else None)
    return sorted_space(full.index_space.sector_spec, table), indices, kept


@never_compiled
def _truncated_svd(
    tensor: BlockMap, trunc: Truncation
) -> tuple[TensorMap, DiagonalTensorMap, TensorMap, Array]:
    backend = backend_of(as_map("svd_trunc", tensor))
    factors = _svd_blocks(tensor)
    full = _diagonal(tensor, _bond(tensor), [values for _, values, _, _ in factors], ())
    bond, indices, kept = _chosen(full, trunc, may_reorder=isinstance(trunc, truncrank))
    parts = [
        guarded_svd(backend, block, index)
        for block, index in zip(factors, indices, strict=True)
        if index is not None
    ]
    dropped = weighted(full, 0.5)[np.delete(np.arange(len(data_of(full))), kept)]
    return *_svd_maps(tensor, bond, parts), backend.vector_norm(dropped, 2)


@never_compiled
def _truncated_eigh(tensor: BlockMap, trunc: Truncation) -> tuple[DiagonalTensorMap, TensorMap]:
    factors = _eigh_blocks("eigh_trunc", tensor)
    full = _diagonal(tensor, _bond(tensor), [values for values, _, _ in factors], ())
    bond, indices, _ = _chosen(full, trunc, may_reorder=False)
    parts = [
        (values[index], vectors[:, index], kept_mixing(mixing, index))
        for (values, vectors, mixing), index in zip(factors, indices, strict=True)
        if index is not None
    ]
    return _eigh_maps(tensor, bond, parts)


def svd_trunc(
    tensor: BlockMap, *, trunc: Truncation | None = None
) -> tuple[TensorMap, DiagonalTensorMap, TensorMap, Array]:
    """A singular value decomposition that keeps only the values that a rule chooses.

    The new leg depends on the values, so a rule breaks a compiled graph, and cannot run under ``vmap``.

    Args:
        tensor: The map to factorise.
        trunc: :class:`truncrank`, :class:`trunctol`, :class:`truncerror` or :class:`truncspace`, or such
            rules joined by ``&`` and ``|``. ``None`` keeps every value.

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
    if _truncates(trunc, "svd_trunc"):
        return _truncated_svd(tensor, trunc)
    u, s, vh = svd_compact(tensor)
    return u, s, vh, s.zero_like().norm()


def eigh_trunc(tensor: BlockMap, *, trunc: Truncation | None = None) -> tuple[DiagonalTensorMap, TensorMap]:
    """The ``(D, V)`` of :func:`eigh_full`, with only the eigenvalues that the rule ``trunc`` keeps.

    The rules are those of :func:`svd_trunc`, and they rank the eigenvalues by their moduli.
    """
    return _truncated_eigh(tensor, trunc) if _truncates(trunc, "eigh_trunc") else eigh_full(tensor)


def _uses_svd(caller: str, alg: str | None, other_alg: str, trunc: Truncation | None) -> bool:
    if alg not in (None, "svd", other_alg) or (alg == other_alg and trunc is not None):
        raise ValueError(f"{caller}: alg must be None, 'svd', or without trunc {other_alg!r}, got {alg!r}.")
    return alg == "svd" or trunc is not None


def left_orth(
    tensor: BlockMap, *, alg: str | None = None, trunc: Truncation | None = None
) -> tuple[TensorMap, TensorMap]:
    """Splits a map into ``(isometry, rest)``, for which ``isometry @ rest`` is the map.

    They are ``(Q, R)`` by default or with ``alg="qr"``. With ``alg="svd"``, or with a rule ``trunc`` as for
    :func:`svd_trunc`, they are ``(U, S @ Vh)``.
    """
    if not _uses_svd("left_orth", alg, "qr", trunc):
        return qr_compact(tensor)
    u, s, vh, _ = svd_trunc(tensor, trunc=trunc)
    return u, s @ vh


def right_orth(
    tensor: BlockMap, *, alg: str | None = None, trunc: Truncation | None = None
) -> tuple[TensorMap, TensorMap]:
    """Splits a map into ``(rest, coisometry)``, for which ``rest @ coisometry`` is the map.

    They are ``(L, Q)`` by default or with ``alg="lq"``. With ``alg="svd"``, or with a rule ``trunc`` as for
    :func:`svd_trunc`, they are ``(U @ S, Vh)``.
    """
    if not _uses_svd("right_orth", alg, "lq", trunc):
        return lq_compact(tensor)
    u, s, vh, _ = svd_trunc(tensor, trunc=trunc)
    return u @ s, vh


@operation
def rank(tensor: BlockMap, *, atol: float = 0.0, rtol: float | None = None) -> Array:
    """The rank of a map's dense matrix, as a 0-d array.

    It counts the singular values above ``max(atol, rtol * largest)``, each as often as its quantum dimension.
    By default ``rtol`` is eps times the longest side of any block.
    """
    values = svd_vals(as_map("rank", tensor).detach())
    cut = cutoff("rank", tensor, atol, rtol, backend_of(tensor).largest(data_of(values)))
    counts = (label_dim(values.sector_type, label) * (block > cut).sum(-1) for label, block in values.pairs())
    return sum(counts, (data_of(values)[..., :0] > cut).sum(-1))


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
