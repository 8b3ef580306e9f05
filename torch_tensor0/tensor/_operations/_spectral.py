"""The packed SVD and eigendecomposition of a map, and the maps that are made of them, whole or cut."""

from collections.abc import Callable, Sequence
from functools import partial

from torch_tensor0.tensor._backends._backend import Array, Factorisation
from torch_tensor0.tensor._backends._matrices import (
    EIGH,
    SVD,
    guarded_isometries,
    has_ties,
    mixed_factors,
    svd_has_ties,
)
from torch_tensor0.tensor._maps._block_vector import weighted
from torch_tensor0.tensor._maps._diagonal import DiagonalTensorMap
from torch_tensor0.tensor._maps._packed import backend_of, data_of, mixing_of, new_container
from torch_tensor0.tensor._maps._tensor_map import BlockMap, TensorMap, map_from_whole, whole_of
from torch_tensor0.tensor._planning._cuts import Cut, bond_of, factor_spaces
from torch_tensor0.tensor._planning._structure import shapes_of
from torch_tensor0.tensor._symmetry._sectors import Label


def _factors(rule: Factorisation, tensor: BlockMap, is_tied: Callable[..., Array]) -> Sequence[Array]:
    """The packed factors. Without ties a mixing would only make products dearer, so it is None."""
    backend, shapes = backend_of(tensor), shapes_of(tensor.space)
    factors = mixed_factors(backend, rule, whole_of(tensor), shapes)
    if factors[-1] is None or not backend.may_omit_mixing(factors[0]):
        return factors
    ties = [is_tied(*block[:-1]) for block in rule.by_block(backend, factors, shapes)]
    return factors if backend.xp.stack(ties).any() else (*factors[:-1], None)


def _kept(diagonal: DiagonalTensorMap, cut: Cut) -> DiagonalTensorMap:
    backend, mixing = backend_of(diagonal), mixing_of(diagonal)
    if mixing is not None:
        mixing = backend.move(cut.mixing(), mixing)
    return new_container(backend, "DiagonalTensorMap", cut.bond, data_of(diagonal)[cut.kept], mixing)


def _by_sector(diagonal: DiagonalTensorMap) -> dict[Label, Array]:
    labels, counts = zip(*diagonal.index_space.sectors, strict=True)
    return dict(zip(labels, backend_of(diagonal).split(data_of(diagonal), list(counts)), strict=True))


class Svd:
    """The compact SVD of a map. ``values`` has all its singular values."""

    def __init__(self, tensor: BlockMap) -> None:
        self._tensor, self._backend = tensor, backend_of(tensor)
        self._u, values, self._vh, mixing = _factors(SVD, tensor, partial(svd_has_ties, self._backend))
        self.values = new_container(self._backend, "DiagonalTensorMap", bond_of(tensor.space), values, mixing)

    def maps(self, cut: Cut | None = None) -> tuple[TensorMap, DiagonalTensorMap, TensorMap]:
        """U, S and Vh, whole or cut. There is no derivative through the vector of a value that vanishes."""
        backend, tensor, u, s, vh = self._backend, self._tensor, self._u, self.values, self._vh
        if cut is None:
            left, right = factor_spaces(tensor.space, s.index_space)
        else:
            left, right = cut.left_space, cut.right_space
            u, s, vh = backend.move(cut.left, u), _kept(s, cut), backend.move(cut.right, vh)
        if backend.may_differentiate(u) and s.index_space.sectors:
            values, all_values = _by_sector(s), _by_sector(self.values)
            us, vhs = backend.unpacked(u, shapes_of(left)), backend.unpacked(vh, shapes_of(right))
            blocks = list(zip(us, values.values(), vhs, strict=True))
            u, vh = guarded_isometries(backend, blocks, [all_values[label] for label in values])
        return map_from_whole(left, u, tensor), s, map_from_whole(right, vh, tensor)

    def error(self, cut: Cut) -> Array:
        """The norm of what ``cut`` drops."""
        return self._backend.vector_norm(weighted(self.values, 0.5)[cut.dropped], 2)


class Eigh:
    """The eigendecomposition of a map from a space to itself, from its lower triangles."""

    def __init__(self, tensor: BlockMap) -> None:
        self._tensor, backend = tensor, backend_of(tensor)
        values, self._vectors, mixing = _factors(EIGH, tensor, lambda values, _: has_ties(backend, values))
        self.values = new_container(backend, "DiagonalTensorMap", bond_of(tensor.space), values, mixing)

    def maps(self, cut: Cut | None = None) -> tuple[DiagonalTensorMap, TensorMap]:
        """D and V, whole or cut."""
        tensor = self._tensor
        if cut is None:
            space, _ = factor_spaces(tensor.space, self.values.index_space)
            return self.values, map_from_whole(space, self._vectors, tensor)
        vectors = backend_of(tensor).move(cut.left, self._vectors)
        return _kept(self.values, cut), map_from_whole(cut.left_space, vectors, tensor)
