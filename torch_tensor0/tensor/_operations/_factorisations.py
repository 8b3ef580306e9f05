"""Factorisations of maps, block by block. The new leg is not dual."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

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
from torch_tensor0.tensor._maps._block_vector import BlockMap, as_map
from torch_tensor0.tensor._maps._diagonal import DiagonalTensorMap, SectorVector
from torch_tensor0.tensor._maps._tensor_map import TensorMap
from torch_tensor0.tensor._operations._truncation import Spectrum, Truncation, notrunc, truncrank
from torch_tensor0.tensor._planning._structure import segments_of, structure_of
from torch_tensor0.tensor._spaces._hom import hom, require_square
from torch_tensor0.tensor._spaces._vector_spaces import ElementarySpace, fuse, sorted_space
from torch_tensor0.tensor._symmetry._sectors import label_dim

Svd = tuple[TensorMap, DiagonalTensorMap, TensorMap]


def _bond(tensor: BlockMap) -> ElementarySpace:
    table = tuple(
        [(c, min(rows, columns)) for c, (_, rows, columns) in structure_of(tensor.space).blocks.items()]
    )
    return ElementarySpace(tensor.space.sector_spec, table, False)


def _diagonal(
    tensor: BlockMap, bond: ElementarySpace, values: Sequence[Array], mixings: Sequence[Array | None]
) -> DiagonalTensorMap:
    mixing = tensor._packed(mixings) if mixings and mixings[0] is not None else None
    return tensor._make("DiagonalTensorMap", bond, tensor._packed(values, 1), mixing)


def _needs_mixing(
    backend: Backend, factors: Sequence[tuple[Array, ...]], is_tied: Callable[..., Array]
) -> bool:
    """Without ties a mixing has no derivative, and would only make each product dearer."""
    if not factors or factors[0][-1] is None:
        return False
    if not backend.may_omit_mixing(factors[0][0]):
        return True
    return bool(backend.xp.stack([is_tied(*block[:-1]) for block in factors]).any())


def _svd_blocks(tensor: BlockMap) -> list[tuple[Array, ...]]:
    backend = tensor._backend
    factors = svd_blocks(backend, tensor._matrices())
    if _needs_mixing(backend, factors, partial(svd_has_ties, backend)):
        return factors
    return [(u, values, vh, None) for u, values, vh, _ in factors]


def _eigh_blocks(name: str, tensor: BlockMap) -> list[tuple[Array, ...]]:
    matrices, backend = _hermitian_blocks(name, tensor), tensor._backend
    factors = eigh_blocks(backend, matrices)
    if _needs_mixing(backend, factors, lambda values, _: has_ties(backend, values)):
        return factors
    return [(values, vectors, None) for values, vectors, _ in factors]


def _columns(factors: Sequence[tuple[Array, ...]], count: int) -> list[Sequence[Array]]:
    return [[row[place] for row in factors] for place in range(count)]


def _svd_maps(tensor: BlockMap, bond: ElementarySpace, factors: Sequence[tuple[Array, ...]]) -> Svd:
    us, values, vhs, mixings = _columns(factors, 4)
    return (
        tensor._from_matrices(hom(tensor.codomain, bond), us),
        _diagonal(tensor, bond, values, mixings),
        tensor._from_matrices(hom(bond, tensor.domain), vhs),
    )


def _eigh_maps(
    tensor: BlockMap, bond: ElementarySpace, factors: Sequence[tuple[Array, ...]]
) -> tuple[DiagonalTensorMap, TensorMap]:
    values, vectors, mixings = _columns(factors, 3)
    return _diagonal(tensor, bond, values, mixings), tensor._from_matrices(
        hom(tensor.codomain, bond), vectors
    )


def _hermitian_blocks(name: str, tensor: BlockMap) -> list[Array]:
    require_square(name, as_map(name, tensor).space)
    return tensor._matrices()


@operation
def qr_compact(tensor: BlockMap) -> tuple[TensorMap, TensorMap]:
    """Q and R. The diagonal of R is real and not negative."""
    bond = _bond(as_map("qr_compact", tensor))
    qs, rs = _columns(qr_blocks(tensor._backend, tensor._matrices()), 2)
    return tensor._from_matrices(hom(tensor.codomain, bond), qs), tensor._from_matrices(
        hom(bond, tensor.domain), rs
    )


@operation
def lq_compact(tensor: BlockMap) -> tuple[TensorMap, TensorMap]:
    """L and Q."""
    q, r = qr_compact(as_map("lq_compact", tensor).to_tensor_map().adjoint())
    return r.adjoint(), q.adjoint()


@operation
def svd_compact(tensor: BlockMap) -> Svd:
    """U, S and Vh. The values descend within each sector."""
    bond = _bond(as_map("svd_compact", tensor))
    return _svd_maps(tensor, bond, [guarded_svd(tensor._backend, block) for block in _svd_blocks(tensor)])


@operation
def svd_full(tensor: BlockMap) -> tuple[TensorMap, TensorMap, TensorMap]:
    """U, S and Vh, of which U and Vh are unitary."""
    backend, (u, s, vh) = as_map("svd_full", tensor)._backend, svd_compact(tensor)
    unitaries, widenings = [], []
    for isometry in (u, vh.adjoint()):
        space = hom(isometry.codomain, fuse(isometry.codomain))
        known = dict(zip(isometry.blocksectors, isometry._matrices(), strict=True))
        matrices = [
            completed(backend, known[c])
            if c in known
            else backend.xp.broadcast_to(backend.eye(rows, rows, u._data), (*u._data.shape[:-1], rows, rows))
            for c, (_, rows, _) in structure_of(space).blocks.items()
        ]
        unitaries.append(isometry._from_matrices(space, matrices))
        widenings.append(u._eye(hom(space.domain, s.index_space), s._data))
    return unitaries[0], widenings[0] @ s @ widenings[1].adjoint(), unitaries[1].adjoint()


@operation
def svd_vals(tensor: BlockMap) -> SectorVector:
    backend = as_map("svd_vals", tensor)._backend
    if backend.may_differentiate(tensor._data):
        values = [values for _, values, _, _ in svd_blocks(backend, tensor._matrices())]
    else:
        values = [singular_values(backend, matrix) for matrix in tensor._matrices()]
    return tensor._make("SectorVector", _bond(tensor), tensor._packed(values, 1))


@operation
def eigh_full(tensor: BlockMap) -> tuple[DiagonalTensorMap, TensorMap]:
    """D and V, from the lower triangle of each block. The values ascend within each sector."""
    factors = _eigh_blocks("eigh_full", tensor)
    return _eigh_maps(tensor, _bond(tensor), factors)


@operation
def eigh_vals(tensor: BlockMap) -> SectorVector:
    matrices, backend = _hermitian_blocks("eigh_vals", tensor), tensor._backend
    if backend.may_differentiate(tensor._data):
        values = [values for values, _, _ in eigh_blocks(backend, matrices)]
    else:
        values = [eigenvalues(backend, matrix) for matrix in matrices]
    return tensor._make("SectorVector", _bond(tensor), tensor._packed(values, 1))


def _keeps_all(trunc: Any) -> bool:
    if not (trunc is None or isinstance(trunc, Truncation)):
        raise TypeError(f"trunc must be a rule such as truncrank(32), or None, got {trunc!r}.")
    return trunc is None or isinstance(trunc, notrunc)


def _chosen(
    full: DiagonalTensorMap, trunc: Truncation, may_reorder: bool
) -> tuple[ElementarySpace, list[Any], np.ndarray]:
    """The new bond, an index into each sector or None if it is emptied, and the places that are dropped."""
    kept = trunc._kept(Spectrum(full._backend, full.index_space, full._data))
    kept, table, indices = kept if may_reorder else np.sort(kept), {}, list[Any]()
    for label, segment in segments_of(full.index_space).items():
        places = (kept[(kept >= segment.start) & (kept < segment.stop)] - segment.start).tolist()
        table[label] = len(places)
        is_run = bool(places) and places == list(range(places[0], places[0] + len(places)))
        indices.append(slice(places[0], places[-1] + 1) if is_run else np.array(places) if places else None)
    return sorted_space(full.index_space.sector_spec, table), indices, kept


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _truncated_svd(
    tensor: BlockMap, trunc: Truncation
) -> tuple[TensorMap, DiagonalTensorMap, TensorMap, Array]:
    backend, factors = as_map("svd_trunc", tensor)._backend, _svd_blocks(tensor)
    full = _diagonal(tensor, _bond(tensor), [values for _, values, _, _ in factors], ())
    bond, indices, kept = _chosen(full, trunc, isinstance(trunc, truncrank))
    parts = [
        guarded_svd(backend, block, index)
        for block, index in zip(factors, indices, strict=True)
        if index is not None
    ]
    dropped = full._weighted(0.5)[np.delete(np.arange(len(full._data)), kept)]
    return *_svd_maps(tensor, bond, parts), backend.vector_norm(dropped, 2)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _truncated_eigh(tensor: BlockMap, trunc: Truncation) -> tuple[DiagonalTensorMap, TensorMap]:
    factors = _eigh_blocks("eigh_trunc", tensor)
    bond, indices, _ = _chosen(
        _diagonal(tensor, _bond(tensor), [row[0] for row in factors], ()), trunc, False
    )
    parts = [
        (values[index], vectors[:, index], kept_mixing(mixing, index))
        for (values, vectors, mixing), index in zip(factors, indices, strict=True)
        if index is not None
    ]
    return _eigh_maps(tensor, bond, parts)


def svd_trunc(
    tensor: BlockMap, *, trunc: Truncation | None = None
) -> tuple[TensorMap, DiagonalTensorMap, TensorMap, Array]:
    """U, S, Vh, and the norm of what was dropped."""
    if not _keeps_all(trunc):
        return _truncated_svd(tensor, trunc)
    u, s, vh = svd_compact(tensor)
    return u, s, vh, s.zero_like().norm()


def eigh_trunc(tensor: BlockMap, *, trunc: Truncation | None = None) -> tuple[DiagonalTensorMap, TensorMap]:
    """D and V. Eigenvalues are ranked by their moduli."""
    return eigh_full(tensor) if _keeps_all(trunc) else _truncated_eigh(tensor, trunc)


def _uses_svd(name: str, alg: str | None, plain: str, trunc: Truncation | None) -> bool:
    if alg not in (None, "svd", plain) or (alg == plain and trunc is not None):
        raise ValueError(f"{name}: alg must be None, 'svd', or without trunc {plain!r}, got {alg!r}.")
    return alg == "svd" or trunc is not None


def left_orth(
    tensor: BlockMap, *, alg: str | None = None, trunc: Truncation | None = None
) -> tuple[TensorMap, TensorMap]:
    """An isometry and the rest: Q and R, or with ``alg="svd"`` or a ``trunc``, U and S @ Vh."""
    if not _uses_svd("left_orth", alg, "qr", trunc):
        return qr_compact(tensor)
    u, s, vh, _ = svd_trunc(tensor, trunc=trunc)
    return u, s @ vh


def right_orth(
    tensor: BlockMap, *, alg: str | None = None, trunc: Truncation | None = None
) -> tuple[TensorMap, TensorMap]:
    """The rest and a co-isometry: L and Q, or with ``alg="svd"`` or a ``trunc``, U @ S and Vh."""
    if not _uses_svd("right_orth", alg, "lq", trunc):
        return lq_compact(tensor)
    u, s, vh, _ = svd_trunc(tensor, trunc=trunc)
    return u @ s, vh


@operation
def rank(tensor: BlockMap, *, atol: float = 0.0, rtol: float | None = None) -> Array:
    """That of the dense matrix, counting singular values above ``max(atol, rtol * largest)``."""
    values = svd_vals(as_map("rank", tensor).detach())
    cut = tensor._cut("rank", atol, rtol, tensor._backend.largest(values._data))
    counts = (label_dim(values.sector_type, label) * (block > cut).sum(-1) for label, block in values.pairs())
    return sum(counts, (values._data[..., :0] > cut).sum(-1))


@operation
def cond(tensor: BlockMap, p: float | None = 2) -> Array:
    """The largest singular value over the smallest of any block. It is infinite if that is 0."""
    if p not in (2, None):
        raise ValueError(f"cond: p must be 2, got {p!r}.")
    values, xp = svd_vals(tensor)._data, tensor._backend.xp
    if not values.shape[-1]:
        raise ValueError(f"cond: {tensor.space!r} has no blocks, and so no singular values.")
    # The derivative of a quotient squares its divisor.
    values = values / tensor._backend.unit(tensor._backend.largest(values), 8)[..., None]
    smallest = xp.amin(values, -1)
    return xp.where(
        smallest == 0, float("inf"), xp.amax(values, -1) * tensor._backend.reciprocal(smallest, smallest != 0)
    )
