"""The SVD and the eigendecomposition of a map as maps, and the parts of them that a truncation keeps."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from torch_tensor0.tensor._backends._backend import Array, Factorisation
from torch_tensor0.tensor._backends._matrices import (
    EIGH,
    SVD,
    guarded_isometries,
    has_ties,
    mixed_factors,
    svd_has_ties,
)
from torch_tensor0.tensor._caches import cached
from torch_tensor0.tensor._maps._block_vector import weighted
from torch_tensor0.tensor._maps._diagonal import DiagonalTensorMap
from torch_tensor0.tensor._maps._packed import backend_of, data_of, mixing_of, new_container
from torch_tensor0.tensor._maps._tensor_map import (
    BlockMap,
    TensorMap,
    map_from_whole,
    matrices_of,
    shapes_of,
    whole_of,
)
from torch_tensor0.tensor._planning._plans import square_space
from torch_tensor0.tensor._planning._selection import Selection, selecting, selecting_values, selection_of
from torch_tensor0.tensor._planning._structure import structure_of
from torch_tensor0.tensor._spaces._hom import HomSpace, hom
from torch_tensor0.tensor._spaces._vector_spaces import ElementarySpace
from torch_tensor0.tensor._symmetry._sectors import Label


@cached
def bond_of(space: HomSpace) -> ElementarySpace:
    """The new leg of a compact factorisation: in each sector, the shorter side of the block."""
    table = tuple([(c, min(rows, columns)) for c, (_, rows, columns) in structure_of(space).blocks.items()])
    return ElementarySpace(space.sector_spec, table, False)


def _factors(rule: Factorisation, tensor: BlockMap, is_tied: Callable[..., Array]) -> Sequence[Array]:
    """The packed factors. Without ties a mixing would only make products dearer, so it is None."""
    backend, shapes = backend_of(tensor), shapes_of(tensor.space)
    factors = mixed_factors(backend, rule, whole_of(tensor), shapes)
    if factors[-1] is None or not backend.may_omit_mixing(factors[0]):
        return factors
    ties = [is_tied(*block[:-1]) for block in rule.by_block(backend, factors, shapes)]
    return factors if backend.xp.stack(ties).any() else (*factors[:-1], None)


def kept_values(diagonal: DiagonalTensorMap, selection: Selection) -> DiagonalTensorMap:
    """The diagonal map on the selected part of its leg."""
    backend, mixing = backend_of(diagonal), mixing_of(diagonal)
    if mixing is not None:
        mixing = backend.move(selecting(square_space(selection.old), selection, "both")[1], mixing)
    values = backend.move(selecting_values(selection), data_of(diagonal))
    return new_container(backend, "DiagonalTensorMap", selection.new, values, mixing)


def kept_vectors(vectors: TensorMap, selection: Selection, along: str) -> TensorMap:
    """The selected ``"rows"`` or ``"columns"`` of a map whose codomain or domain is that one leg."""
    space, plan = selecting(vectors.space, selection, along)
    return map_from_whole(space, backend_of(vectors).move(plan, whole_of(vectors)), vectors)


def dropped_norm(diagonal: DiagonalTensorMap, kept: np.ndarray) -> Array:
    """The norm of what a diagonal map has outside the places ``kept``."""
    is_dropped = np.ones(len(data_of(diagonal)), bool)
    is_dropped[kept] = False
    return backend_of(diagonal).vector_norm(weighted(diagonal, 0.5)[np.flatnonzero(is_dropped)], 2)


class Svd(NamedTuple):
    """The factors of an SVD, before any derivative is refused. Users get only those of ``guarded``."""

    u: TensorMap
    s: DiagonalTensorMap
    vh: TensorMap

    def part(self, places: np.ndarray) -> "Svd":
        """The values at these places of the packed ``s``, with their vectors."""
        selection = selection_of(self.s.index_space, places)
        return Svd(
            kept_vectors(self.u, selection, "columns"),
            kept_values(self.s, selection),
            kept_vectors(self.vh, selection, "rows"),
        )

    def guarded(self, part: "Svd") -> tuple[TensorMap, DiagonalTensorMap, TensorMap]:
        """A ``part`` of these factors, with no derivative through the vector of a value that vanishes."""
        (u, s, vh), backend = part, backend_of(self.u)
        if not (backend.may_differentiate(data_of(u)) and s.index_space.sectors):
            return u, s, vh
        values, all_values = (_by_sector(diagonal) for diagonal in (s, self.s))
        blocks = list(zip(matrices_of(u), values.values(), matrices_of(vh), strict=True))
        left, right = guarded_isometries(backend, blocks, [all_values[label] for label in values])
        return map_from_whole(u.space, left, u), s, map_from_whole(vh.space, right, vh)


def _by_sector(diagonal: DiagonalTensorMap) -> dict[Label, Array]:
    labels, counts = zip(*diagonal.index_space.sectors, strict=True)
    return dict(zip(labels, backend_of(diagonal).split(data_of(diagonal), list(counts)), strict=True))


def full_svd(tensor: BlockMap) -> Svd:
    """The compact SVD of a map."""
    backend, bond = backend_of(tensor), bond_of(tensor.space)
    u, values, vh, mixing = _factors(SVD, tensor, partial(svd_has_ties, backend))
    return Svd(
        map_from_whole(hom(tensor.codomain, bond), u, tensor),
        new_container(backend, "DiagonalTensorMap", bond, values, mixing),
        map_from_whole(hom(bond, tensor.domain), vh, tensor),
    )


def full_eigh(tensor: BlockMap) -> tuple[DiagonalTensorMap, TensorMap]:
    """The eigenvalues and the eigenvectors of a map from a space to itself, from its lower triangles."""
    backend, bond = backend_of(tensor), bond_of(tensor.space)
    values, vectors, mixing = _factors(EIGH, tensor, lambda values, _: has_ties(backend, values))
    d = new_container(backend, "DiagonalTensorMap", bond, values, mixing)
    return d, map_from_whole(hom(tensor.codomain, bond), vectors, tensor)
