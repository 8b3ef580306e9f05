"""The packed SVD and eigendecomposition of a map, and the maps that are made of them, whole or cut.

The derivative depends on which values stay: see [Close values] in _couplings.py. So a truncation finds its
factors as constants, chooses its cut from those, and only then gives them their derivative.
"""

from collections.abc import Callable, Sequence

import numpy as np

from torch_tensor0.tensor._backends._backend import Array, Factorisation
from torch_tensor0.tensor._backends._eigenvectors import EIG
from torch_tensor0.tensor._backends._matrices import (
    EIGH,
    SVD,
    eigh_needs_mixing,
    guarded_isometries,
    mixed_factors,
    svd_needs_mixing,
    turning_factors,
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
_EIGEN_RULES = {"eigh": EIGH, "eig": EIG}
_NEEDS_MIXING: dict[str, Callable[..., Array]] = {"svd": svd_needs_mixing, "eigh": eigh_needs_mixing}


def _constant_factors(rule: Factorisation, tensor: BlockMap) -> Sequence[Array]:
    """The packed factors, with neither a derivative nor a mixing."""
    backend, shapes = backend_of(tensor), shapes_of(tensor.space)
    array = backend.detach(whole_of(tensor))
    if not shapes:
        return mixed_factors(backend, rule, array, ())[:-1]
    return backend.factors(rule.method, array, shapes)


def _factors(
    rule: Factorisation, tensor: BlockMap, cut: Selection | None = None, found: Sequence[Array] = ()
) -> Sequence[Array]:
    """The packed factors with their derivative. A ``cut`` comes with the constants ``found`` to choose it.

    Without close values a mixing would only make products dearer, so it is None.
    """
    backend, shapes, array = backend_of(tensor), shapes_of(tensor.space), whole_of(tensor)
    if cut is None:
        factors = mixed_factors(backend, rule, array, shapes)
    elif backend.wants_mixing(array):
        kept = cut.flags(found[rule.axes.index("k")].real)
        factors = mixed_factors(backend, rule, array, shapes, kept, *found)
    else:
        return *found, None
    needs_mixing = _NEEDS_MIXING.get(rule.method)
    if needs_mixing is None or factors[-1] is None or not backend.may_omit_mixing(factors[0]):
        return factors
    needs = [needs_mixing(backend, *block[:-1]) for block in rule.by_block(backend, factors, shapes)]
    return factors if backend.xp.stack(needs).any() else (*factors[:-1], None)


def _diagonal(tensor: BlockMap, values: Array, mixing: Array | None = None) -> DiagonalTensorMap:
    return new_container(backend_of(tensor), "DiagonalTensorMap", bond_of(tensor.space), values, mixing)


def _by_sector(diagonal: DiagonalTensorMap) -> dict[Label, Array]:
    labels, counts = zip(*diagonal.index_space.sectors, strict=True)
    return dict(zip(labels, backend_of(diagonal).split(data_of(diagonal), list(counts)), strict=True))


def _svd_maps(
    tensor: BlockMap, factors: SvdFactors, cut: Selection | None
) -> tuple[TensorMap, DiagonalTensorMap, TensorMap]:
    """U, S and Vh, whole or cut. There is no derivative through the vector of a value that vanishes."""
    backend, (u, whole, vh) = backend_of(tensor), factors
    if cut is None:
        s, (left, right) = whole, factor_spaces(tensor.space, whole.index_space)
    else:
        left, right = cut.left_space, cut.right_space
        u, s, vh = cut.columns(u), cut.diagonal(whole), cut.rows(vh)
    if backend.may_differentiate(u) and s.index_space.sectors:
        values, all_values = _by_sector(s), _by_sector(whole)
        us, vhs = backend.unpacked(u, shapes_of(left)), backend.unpacked(vh, shapes_of(right))
        blocks = list(zip(us, values.values(), vhs, strict=True))
        u, vh = guarded_isometries(backend, blocks, [all_values[label] for label in values])
    return map_from_whole(left, u, tensor), s, map_from_whole(right, vh, tensor)


def whole_svd(tensor: BlockMap) -> tuple[TensorMap, DiagonalTensorMap, TensorMap]:
    """U, S and Vh of the compact SVD."""
    u, values, vh, mixing = _factors(SVD, tensor)
    return _svd_maps(tensor, (u, _diagonal(tensor, values, mixing), vh), None)


@operation
def _constant_svd(tensor: BlockMap) -> SvdFactors:
    """The packed U, the diagonal map S, and the packed Vh."""
    u, values, vh = _constant_factors(SVD, as_map("svd_trunc", tensor))
    return u, _diagonal(tensor, values), vh


class Svd:
    """The compact SVD of a map, before it is cut. ``values`` has all its singular values, as constants."""

    def __init__(self, tensor: BlockMap, constants: SvdFactors | None = None) -> None:
        self._tensor = tensor
        self._u, self.values, self._vh = constants or _constant_svd(tensor)

    def _differentiable(self, cut: Selection) -> SvdFactors:
        u, values, vh, mixing = _factors(SVD, self._tensor, cut, (self._u, data_of(self.values), self._vh))
        return u, _diagonal(self._tensor, values, mixing), vh

    def maps(self, cut: Selection) -> tuple[TensorMap, DiagonalTensorMap, TensorMap]:
        """What ``cut`` keeps of U, S and Vh."""
        return _svd_maps(self._tensor, self._differentiable(cut), cut)

    def maps_and_error(self, cut: Selection) -> TruncatedSvd:
        """What ``cut`` keeps of U, S and Vh, and the norm of what it drops."""
        factors = self._differentiable(cut)
        error = cut.backend.vector_norm(cut.dropped(weighted(factors[1], 0.5)), 2)
        return *_svd_maps(self._tensor, factors, cut), error


def truncated_svd(tensor: BlockMap, rule: Truncation) -> TruncatedSvd:
    """U, S, Vh and the error under any rule. One with a fixed bond reads nothing on the host."""
    wanted = fixed_bond(rule)
    if wanted is None:
        return _svd_whose_bond_depends_on_values(tensor, rule)
    # Dynamo reads the rule's own function, between these two operations.
    factors = _constant_svd(tensor)
    keys = None if prefers_largest(rule) else ranking_keys(rule, factors[1])
    return _svd_on_bond(tensor, factors, wanted, keys)


@breaks_graph(_DEPENDS_ON_VALUES)
def _svd_whose_bond_depends_on_values(tensor: BlockMap, rule: Truncation) -> TruncatedSvd:
    svd = Svd(as_map("svd_trunc", tensor))
    cut = KnownPlaces(backend_of(tensor), tensor.space, kept_places(rule, svd.values))
    return svd.maps_and_error(cut)


@operation
def _svd_on_bond(
    tensor: BlockMap, factors: SvdFactors, wanted: ElementarySpace, keys: Array | None
) -> TruncatedSvd:
    svd, cut = Svd(tensor, factors), FixedBond(backend_of(tensor), tensor.space, wanted, keys)
    return svd.maps_and_error(cut)


def _eigenpairs(
    method: str, tensor: BlockMap, values: Array, vectors: Array, mixing: Array | None = None
) -> Eigenpairs:
    space, _ = factor_spaces(tensor.space, bond_of(tensor.space))
    diagonal = _diagonal(tensor, values, mixing)
    if method == "eigh":
        return diagonal, map_from_whole(space, vectors, tensor)
    # Without blocks, the empty factors are real so far.
    return diagonal.complex(), new_container(backend_of(tensor), "TensorMap", space, vectors).complex()


@operation
def whole_eigenpairs(caller: str, method: str, tensor: BlockMap) -> Eigenpairs:
    """D and V of a square map, by the ``method`` ``"eigh"`` or ``"eig"``."""
    require_square(caller, as_map(caller, tensor).space)
    return _eigenpairs(method, tensor, *_factors(_EIGEN_RULES[method], tensor))


def turning_eig(tensor: BlockMap) -> Eigenpairs:
    """D and V of a square map by ``"eig"``. Blurred values refuse no tangent, so only D may be handed on."""
    factors = turning_factors(backend_of(tensor), EIG, whole_of(tensor), shapes_of(tensor.space))
    return _eigenpairs("eig", tensor, *factors)


@operation
def _constant_eigenpairs(method: str, tensor: BlockMap) -> Eigenpairs:
    caller = f"{method}_trunc"
    require_square(caller, as_map(caller, tensor).space)
    return _eigenpairs(method, tensor, *_constant_factors(_EIGEN_RULES[method], tensor))


def truncated_eigenpairs(method: str, tensor: BlockMap, rule: Truncation) -> tuple[Eigenpairs, Eigenpairs]:
    """The eigenvalues that any rule keeps, in their old order, and their vectors. Then all, as constants.

    A rule with a fixed bond reads nothing on the host. Call this outside any ``@operation``, so that Dynamo
    reads the rule.
    """
    found, wanted = _constant_eigenpairs(method, tensor), fixed_bond(rule)
    if wanted is None:
        return _eigenpairs_whose_bond_depends_on_values(method, tensor, found, rule), found
    return _eigenpairs_on_bond(method, tensor, found, wanted, ranking_keys(rule, found[0])), found


def _cut_eigenpairs(method: str, tensor: BlockMap, found: Eigenpairs, cut: Selection) -> Eigenpairs:
    factors = _factors(_EIGEN_RULES[method], tensor, cut, [data_of(factor) for factor in found])
    values, vectors = _eigenpairs(method, tensor, *factors)
    return cut.diagonal(values), map_from_whole(cut.left_space, cut.columns(whole_of(vectors)), vectors)


@breaks_graph(_DEPENDS_ON_VALUES)
def _eigenpairs_whose_bond_depends_on_values(
    method: str, tensor: BlockMap, found: Eigenpairs, rule: Truncation
) -> Eigenpairs:
    values, vectors = found
    cut = KnownPlaces(backend_of(values), vectors.space, np.sort(kept_places(rule, values)))
    return _cut_eigenpairs(method, tensor, found, cut)


@operation
def _eigenpairs_on_bond(
    method: str, tensor: BlockMap, found: Eigenpairs, wanted: ElementarySpace, keys: Array
) -> Eigenpairs:
    return _cut_eigenpairs(method, tensor, found, FixedBond(backend_of(tensor), found[1].space, wanted, keys))
