"""The packed SVD and eigendecomposition of a map, and the maps that are made of them, whole or cut."""

from collections.abc import Callable, Sequence

import numpy as np

from torch_tensor0.tensor._backends._backend import Array, Factorisation
from torch_tensor0.tensor._backends._matrices import (
    EIGH,
    SVD,
    WHOLE_EIGH,
    eigh_needs_mixing,
    guarded_isometries,
    mixed_factors,
    svd_needs_mixing,
)
from torch_tensor0.tensor._compiling import breaks_graph, operation
from torch_tensor0.tensor._maps._block_vector import as_map, weighted
from torch_tensor0.tensor._maps._diagonal import DiagonalTensorMap
from torch_tensor0.tensor._maps._packed import backend_of, data_of, new_container
from torch_tensor0.tensor._maps._tensor_map import BlockMap, TensorMap, map_from_whole, whole_of
from torch_tensor0.tensor._operations._selections import FixedBond, KnownPlaces, Selection
from torch_tensor0.tensor._operations._truncation import (
    Truncation,
    fixed_bond,
    kept_places,
    prefers_largest,
    ranking_keys,
)
from torch_tensor0.tensor._planning._cuts import bond_of, factor_spaces
from torch_tensor0.tensor._planning._structure import shapes_of
from torch_tensor0.tensor._spaces._hom import require_square
from torch_tensor0.tensor._spaces._vector_spaces import ElementarySpace
from torch_tensor0.tensor._symmetry._sectors import Label

SvdFactors = tuple[Array, DiagonalTensorMap, Array]
TruncatedSvd = tuple[TensorMap, DiagonalTensorMap, TensorMap, Array]
Eigenpairs = tuple[DiagonalTensorMap, TensorMap]
_DEPENDS_ON_VALUES = "This rule chooses a bond from the values. Fix the bond with truncspace(space) alone."


def _factors(rule: Factorisation, tensor: BlockMap, needs_mixing: Callable[..., Array]) -> Sequence[Array]:
    """The packed factors. Without close values a mixing would only make products dearer, so it is None."""
    backend, shapes = backend_of(tensor), shapes_of(tensor.space)
    factors = mixed_factors(backend, rule, whole_of(tensor), shapes)
    if factors[-1] is None or not backend.may_omit_mixing(factors[0]):
        return factors
    needs = [needs_mixing(backend, *block[:-1]) for block in rule.by_block(backend, factors, shapes)]
    return factors if backend.xp.stack(needs).any() else (*factors[:-1], None)


def _by_sector(diagonal: DiagonalTensorMap) -> dict[Label, Array]:
    labels, counts = zip(*diagonal.index_space.sectors, strict=True)
    return dict(zip(labels, backend_of(diagonal).split(data_of(diagonal), list(counts)), strict=True))


@operation
def svd_factors(tensor: BlockMap) -> SvdFactors:
    """The packed U, the diagonal map S, and the packed Vh."""
    backend = backend_of(as_map("svd_trunc", tensor))
    u, values, vh, mixing = _factors(SVD, tensor, svd_needs_mixing)
    return u, new_container(backend, "DiagonalTensorMap", bond_of(tensor.space), values, mixing), vh


class Svd:
    """The compact SVD of a map, from its ``factors`` if given. ``values`` has all its singular values."""

    def __init__(self, tensor: BlockMap, factors: SvdFactors | None = None) -> None:
        self._tensor, self._backend = tensor, backend_of(tensor)
        self._u, self.values, self._vh = factors or svd_factors(tensor)

    def maps(self, cut: Selection | None = None) -> tuple[TensorMap, DiagonalTensorMap, TensorMap]:
        """U, S and Vh, whole or cut. There is no derivative through the vector of a value that vanishes."""
        backend, tensor, u, s, vh = self._backend, self._tensor, self._u, self.values, self._vh
        if cut is None:
            left, right = factor_spaces(tensor.space, s.index_space)
        else:
            left, right = cut.left_space, cut.right_space
            u, s, vh = cut.columns(u), cut.diagonal(s), cut.rows(vh)
        if backend.may_differentiate(u) and s.index_space.sectors:
            values, all_values = _by_sector(s), _by_sector(self.values)
            us, vhs = backend.unpacked(u, shapes_of(left)), backend.unpacked(vh, shapes_of(right))
            blocks = list(zip(us, values.values(), vhs, strict=True))
            u, vh = guarded_isometries(backend, blocks, [all_values[label] for label in values])
        return map_from_whole(left, u, tensor), s, map_from_whole(right, vh, tensor)

    def error(self, cut: Selection) -> Array:
        """The norm of what ``cut`` drops."""
        return self._backend.vector_norm(cut.dropped(weighted(self.values, 0.5)), 2)


@operation
def eigh_maps(caller: str, tensor: BlockMap, is_whole: bool) -> Eigenpairs:
    """D and V of a square map, from its lower triangles. Unless ``is_whole``, they may be cut afterwards."""
    require_square(caller, as_map(caller, tensor).space)
    backend, bond = backend_of(tensor), bond_of(tensor.space)
    values, vectors, mixing = _factors(WHOLE_EIGH if is_whole else EIGH, tensor, eigh_needs_mixing)
    space, _ = factor_spaces(tensor.space, bond)
    diagonal = new_container(backend, "DiagonalTensorMap", bond, values, mixing)
    return diagonal, map_from_whole(space, vectors, tensor)


def truncated_svd(tensor: BlockMap, rule: Truncation) -> TruncatedSvd:
    """U, S, Vh and the error under any rule. One with a fixed bond reads nothing on the host."""
    wanted = fixed_bond(rule)
    if wanted is None:
        return _svd_whose_bond_depends_on_values(tensor, rule)
    # Dynamo reads the rule's own function, between these two operations.
    factors = svd_factors(tensor)
    keys = None if prefers_largest(rule) else ranking_keys(rule, factors[1])
    return _svd_on_bond(tensor, factors, wanted, keys)


@breaks_graph(_DEPENDS_ON_VALUES)
def _svd_whose_bond_depends_on_values(tensor: BlockMap, rule: Truncation) -> TruncatedSvd:
    svd = Svd(as_map("svd_trunc", tensor))
    cut = KnownPlaces(backend_of(tensor), tensor.space, kept_places(rule, svd.values))
    return *svd.maps(cut), svd.error(cut)


@operation
def _svd_on_bond(
    tensor: BlockMap, factors: SvdFactors, wanted: ElementarySpace, keys: Array | None
) -> TruncatedSvd:
    svd, cut = Svd(tensor, factors), FixedBond(backend_of(tensor), tensor.space, wanted, keys)
    return *svd.maps(cut), svd.error(cut)


def truncated_eigenpairs(values: DiagonalTensorMap, vectors: TensorMap, rule: Truncation) -> Eigenpairs:
    """The real or complex eigenvalues that any rule keeps, in their old order, and their vectors.

    A rule with a fixed bond reads nothing on the host. Call this outside any ``@operation``, so that Dynamo
    reads the rule.
    """
    wanted = fixed_bond(rule)
    if wanted is None:
        return _eigenpairs_whose_bond_depends_on_values(values, vectors, rule)
    return _eigenpairs_on_bond(values, vectors, wanted, ranking_keys(rule, values))


def _eigenpairs(values: DiagonalTensorMap, vectors: TensorMap, cut: Selection) -> Eigenpairs:
    return cut.diagonal(values), map_from_whole(cut.left_space, cut.columns(whole_of(vectors)), vectors)


@breaks_graph(_DEPENDS_ON_VALUES)
def _eigenpairs_whose_bond_depends_on_values(
    values: DiagonalTensorMap, vectors: TensorMap, rule: Truncation
) -> Eigenpairs:
    places = np.sort(kept_places(rule, values))
    return _eigenpairs(values, vectors, KnownPlaces(backend_of(values), vectors.space, places))


@operation
def _eigenpairs_on_bond(
    values: DiagonalTensorMap, vectors: TensorMap, wanted: ElementarySpace, keys: Array
) -> Eigenpairs:
    return _eigenpairs(values, vectors, FixedBond(backend_of(values), vectors.space, wanted, keys))
