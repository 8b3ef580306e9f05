"""A symmetric tensor: a space of maps, and the packed array of its blocks."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

from torch_tensor0.tensor._backends import _matrices
from torch_tensor0.tensor._backends._backend import Array
from torch_tensor0.tensor._backends._square_root import square_root
from torch_tensor0.tensor._caches import cached
from torch_tensor0.tensor._compiling import operation
from torch_tensor0.tensor._maps._block_vector import BlockMap, as_map
from torch_tensor0.tensor._maps._packed import SectorDict, container
from torch_tensor0.tensor._planning import _plans
from torch_tensor0.tensor._planning._structure import storage_dim, structure_of, subblocks_of
from torch_tensor0.tensor._planning._trees import FusionTree, Skeleton, TreePair, skeleton_of, tree_pairs
from torch_tensor0.tensor._spaces._hom import HomSpace, Side, as_hom, hom, require_square
from torch_tensor0.tensor._spaces._vector_spaces import is_isomorphic, is_monomorphic
from torch_tensor0.tensor._symmetry._sectors import Label, as_label, dual_label, spin_places

BySector = Mapping[Any, Any] | Iterable[tuple[Any, Any]]


def require_isomorphic(operation: str, space: HomSpace) -> None:
    if not is_isomorphic(space.codomain, space.domain):
        raise ValueError(
            f"{operation}: the codomain {space.codomain!r} is not isomorphic to the domain {space.domain!r}. "
            "For such a map there are isometry and pseudoinverse."
        )


def _isometric_space(operation: str, codomain: Side, domain: Side) -> HomSpace:
    space = hom(codomain, domain)
    if not is_monomorphic(space.domain, space.codomain):
        raise ValueError(
            f"{operation}: the domain {space.domain!r} does not fit in the codomain {space.codomain!r}. "
            "Exchange them, and take the adjoint."
        )
    return space


@cached(64)
def _pairs_by_labels(skeleton: Skeleton) -> dict[tuple[Label, ...], TreePair]:
    return {
        (*row.uncoupled, *[dual_label(skeleton.sector_type, c) for c in column.uncoupled]): (row, column)
        for row, column in tree_pairs(skeleton)
    }


@container
class TensorMap(BlockMap):
    """A map from ``space.domain`` to ``space.codomain`` that commutes with a symmetry.

    ``storage`` is its packed array, which it keeps without a copy. See docs/tensors.md.
    """

    _space_class = HomSpace
    _length = staticmethod(storage_dim)

    @classmethod
    def _new(cls, space: HomSpace, data: Array) -> TensorMap:
        return cls._backend.classes["TensorMap"]._of(space, data)

    @classmethod
    def _filled(cls, space: HomSpace, value: float, dtype: Any, device: Any) -> TensorMap:
        backend = cls._backend
        return cls._new(
            space, backend.filled(storage_dim(space), value, backend.as_array(0.0, dtype, device))
        )

    @classmethod
    @operation
    def zeros(cls, space: HomSpace, dtype: Any = None, *, device: Any = None) -> TensorMap:
        return cls._filled(space, 0.0, dtype, device)

    @classmethod
    @operation
    def ones(cls, space: HomSpace, dtype: Any = None, *, device: Any = None) -> TensorMap:
        """With 1 in every entry of the packed array."""
        return cls._filled(space, 1.0, dtype, device)

    @classmethod
    @operation
    def from_dense(
        cls, space: HomSpace, data: Any, *, tol: float | None = None, device: Any = None
    ) -> TensorMap:
        """``data`` has an axis for each leg, or is the matrix of the map.

        No entry may differ from that of the nearest symmetric array by more than ``tol`` times the sum of its
        own modulus and the largest. By default ``tol`` is the root of the dtype's eps.

        Where its values cannot be read, as in a compiled graph, an array that is not symmetric gives NaN.
        """
        backend, dims = cls._backend, as_hom("from_dense", space).dims
        if tol is not None and (isinstance(tol, str) or not tol >= 0):
            raise ValueError(f"from_dense: tol must be None or a number that is at least 0, got {tol!r}.")
        dense = backend.as_array(data, device=device)
        if tuple(dense.shape) not in (
            dims,
            (math.prod(dims[: space.numout]), math.prod(dims[space.numout :])),
        ):
            raise ValueError(
                f"from_dense: data has shape {tuple(dense.shape)}, but the legs have the lengths {dims}."
            )
        flat, allowed = dense.reshape(-1), backend.eps(dense) ** 0.5 if tol is None else tol
        packed = backend.move(_plans.expanding(space, True), flat)
        again = backend.move(_plans.expanding(space, False), backend.detach(packed))
        is_symmetric = (abs(again - flat) <= allowed * backend.largest(flat) + allowed * abs(flat)).all()
        if not backend.is_readable(is_symmetric):
            return cls._new(space, backend.xp.where(is_symmetric, packed, math.nan))
        if not is_symmetric:
            raise ValueError(
                f"from_dense: data is not symmetric under {space!r}. "
                "Check its order of sectors, or raise tol, which is relative to its largest entry."
            )
        return cls._new(space, packed)

    @classmethod
    def _by_sector(
        cls, name: str, space: HomSpace, given: BySector, axes: int, dtype: Any, device: Any
    ) -> list[Array]:
        """An array for each block, in one dtype: its matrix, or its diagonal."""
        blocks, backend = structure_of(space).blocks, cls._backend
        pairs = [
            (as_label(name, space.sector_spec, label), value) for label, value in SectorDict(given).items()
        ]
        if sorted(label for label, _ in pairs) != sorted(blocks):
            raise ValueError(
                f"{name}: the sectors are {[label for label, _ in pairs]}. Give each of {list(blocks)} once."
            )
        values, arrays, widest = dict(pairs), [], None
        for coupled, (_, rows, columns) in blocks.items():
            array, shape = (
                backend.as_array(values[coupled], dtype, device),
                (rows, columns) if axes == 2 else (min(rows, columns),),
            )
            if tuple(array.shape) != shape:
                raise ValueError(
                    f"{name}: sector {coupled} has shape {tuple(array.shape)}, but it must be {shape}."
                )
            arrays.append(array)
            widest = array.dtype if widest is None else backend.xp.promote_types(widest, array.dtype)
        return [backend.cast(array, widest) for array in arrays]

    @classmethod
    def _assembled(cls, space: HomSpace, matrices: list[Array], dtype: Any, device: Any) -> TensorMap:
        if not matrices:
            return cls.zeros(space, dtype, device=device)
        return cls._new(space, cls._backend.xp.concatenate([matrix.reshape(-1) for matrix in matrices], -1))

    @classmethod
    @operation
    def from_blocks(
        cls, space: HomSpace, blocks: BySector, dtype: Any = None, *, device: Any = None
    ) -> TensorMap:
        """From the matrix of each coupled sector."""
        return cls._assembled(
            space,
            cls._by_sector("from_blocks", as_hom("from_blocks", space), blocks, 2, dtype, device),
            dtype,
            device,
        )

    @classmethod
    @operation
    def diagm(cls, codomain: Side, domain: Side, values: BySector, *, device: Any = None) -> TensorMap:
        """From the diagonal of each block."""
        space = hom(codomain, domain)
        diagonals = zip(
            cls._by_sector("diagm", space, values, 1, None, device),
            structure_of(space).blocks.values(),
            strict=True,
        )
        matrices = [cls._backend.diagonal_matrix(diagonal, *block[1:]) for diagonal, block in diagonals]
        return cls._assembled(space, matrices, None, device)

    @classmethod
    def _eye(cls, space: HomSpace, like: Array) -> TensorMap:
        return cls._new(
            space, cls._backend.move(_plans.marking_diagonals(space), cls._backend.filled(1, 1.0, like))
        )

    @classmethod
    @operation
    def identity(cls, space: Side, *, dtype: Any = None, device: Any = None) -> TensorMap:
        if isinstance(space, HomSpace):
            raise TypeError(f"identity takes the space of one side, got {space!r}. Pass its codomain.")
        side = space if hasattr(space, "sector_spec") else tuple(space)
        return cls._eye(hom(side, side), cls._backend.as_array(0.0, dtype, device))

    @classmethod
    @operation
    def isomorphism(cls, codomain: Side, domain: Side, *, dtype: Any = None, device: Any = None) -> TensorMap:
        """Each block is an identity matrix, so it is unitary too."""
        require_isomorphic("isomorphism", space := hom(codomain, domain))
        return cls._eye(space, cls._backend.as_array(0.0, dtype, device))

    unitary = isomorphism

    @classmethod
    @operation
    def isometry(cls, codomain: Side, domain: Side, *, dtype: Any = None, device: Any = None) -> TensorMap:
        """Each block has ones on its diagonal."""
        return cls._eye(
            _isometric_space("isometry", codomain, domain), cls._backend.as_array(0.0, dtype, device)
        )

    @classmethod
    def random_normal(cls, key: Any, space: HomSpace, *, dtype: Any = None, device: Any = None) -> TensorMap:
        """Packed entries of variance 1.

        ``key`` is a seed, which gives the same on any device, or a generator.
        """
        return cls._new(space, cls._backend.normal(key, storage_dim(space), dtype, device))

    @classmethod
    def random_isometry(
        cls, key: Any, codomain: Side, domain: Side, *, dtype: Any = None, device: Any = None
    ) -> TensorMap:
        """Each block follows the Haar measure."""
        normal = cls.random_normal(
            key, _isometric_space("random_isometry", codomain, domain), dtype=dtype, device=device
        )
        return normal._orthonormalised()

    @operation
    def _orthonormalised(self) -> TensorMap:
        return self._from_matrices(
            self.space, (q for q, _ in _matrices.qr_blocks(self._backend, self._matrices()))
        )

    def to_tensor_map(self) -> TensorMap:
        return self

    def _whole(self) -> Array:
        return self._data if self._mixing is None else self._data + self._zero_mixing()

    def _with(self, data: Array, mixing: Array | None = None) -> Any:
        if mixing is not None and self._backend.is_complex(data):
            return self._new(self._space, data + mixing)
        return self._make("TensorMap", self._space, data, mixing)

    @operation
    def similar(self, space: HomSpace | None = None, dtype: Any = None) -> TensorMap:
        """Zeros, by default in this space and dtype, on this device."""
        target = self.space if space is None else space
        return self._new(target, self._zeros(storage_dim(target), dtype))

    @operation
    def subblock(self, key: Any, col_tree: FusionTree | None = None) -> Array:
        """With an axis for each leg. ``key`` is a pair of trees or, without SU2, each leg's visible label."""
        skeleton, pair = skeleton_of(self.space), key if col_tree is None else (key, col_tree)
        listed = tuple(pair) if isinstance(pair, (tuple, list)) else (pair,)
        if not (listed and isinstance(listed[0], FusionTree)):
            if spin_places(skeleton.sector_type):
                raise TypeError(
                    f"With SU2, labels such as {key!r} do not fix a subblock. Pass a pair from fusiontrees."
                )
            labels = (pair,) if self.numind == 1 and len(listed) != 1 else listed
            listed = _pairs_by_labels(skeleton).get(
                tuple(as_label("subblock", skeleton.sector_type, c) for c in labels), ()
            )
        if listed not in tree_pairs(skeleton):
            raise KeyError(f"{self.space!r} has no subblock {pair!r}. See fusiontrees.")
        number, coupled = tree_pairs(skeleton)[listed], listed[0].coupled
        (offsets, shapes, _), block = (
            subblocks_of(self.space, False),
            structure_of(self.space).blocks[coupled],
        )
        (row, column), shape = (
            divmod(int(offsets[number]) - block.offset, block.columns),
            shapes[number].tolist(),
        )
        rows, columns = math.prod(shape[: self.numout]), math.prod(shape[self.numout :])
        return self.block(coupled)[..., row : row + rows, column : column + columns].reshape(
            (*self._data.shape[:-1], *shape)
        )

    def __getitem__(self, key: Any) -> Array:
        return self.subblock(key)

    __iter__ = None  # Python would otherwise iterate by calling __getitem__ with 0, 1, 2, ...

    @operation
    def subblocks(self) -> tuple[tuple[TreePair, Array], ...]:
        return tuple((pair, self.subblock(pair)) for pair in self.fusiontrees)

    @operation
    def diag(self) -> SectorDict:
        """The diagonal of each block."""
        return SectorDict(
            (coupled, self._backend.xp.linalg.diagonal(block)) for coupled, block in self.blocks()
        )

    @operation
    def is_diagonal(self) -> Array:
        return ((self._data == 0) | (self._eye(self.space, self._data)._data != 0)).all(-1)

    @operation
    def adjoint(self) -> TensorMap:
        space, plan = _plans.turning_blocks(self._space)
        return self._result(space, self._backend.move(plan, self._whole().conj()))

    def _compose(self, other: BlockMap) -> BlockMap:
        if not isinstance(other, TensorMap):
            return other._times(self, "columns")  # type: ignore[attr-defined]
        space, products = _plans.composing(self._space, other._space)
        return self._result(space, self._backend.multiply(products, self._whole(), other._whole()), other)

    def _solve(self, name: str, right_side: BlockMap) -> TensorMap:
        require_isomorphic(name, self.space)
        backend, known = self._backend, as_map(name, right_side, self).to_tensor_map()
        matrices = dict(zip(self.blocksectors, self._matrices(), strict=True))
        solved = [
            backend.in_full_precision(
                lambda *system: (backend.solve(*system),), *backend.promoted(matrices[c], side)
            )[0]
            for c, side in zip(known.blocksectors, known._matrices(), strict=True)
        ]
        like = known if known._data.ndim >= self._data.ndim else self
        return like._from_matrices(HomSpace(self.domain, known.domain), solved, self, known)

    @operation
    def inverse(self) -> TensorMap:
        """A singular block gives infinities or NaN."""
        return self._solve("inverse", self._eye(HomSpace(self.codomain, self.codomain), self._data))

    @operation
    def pseudoinverse(self, *, atol: float = 0.0, rtol: float | None = None) -> TensorMap:
        """It inverts the singular values above ``max(atol, rtol * largest)``, and drops the rest."""
        (data,) = self._backend.in_full_precision(
            lambda data: (self._new(self.space, data)._pseudoinverse(atol, rtol),), self._whole()
        )
        return self._result(HomSpace(self.domain, self.codomain), data)

    def _pseudoinverse(self, atol: float, rtol: float | None) -> Array:
        backend, factors, matrices = self._backend, _matrices.svd_blocks(self._backend, self._matrices()), []
        largest = backend.largest(self._packed((values for _, values, _, _ in factors), 1))
        for u, values, vh, mixing in factors:
            inverted = self._inverted(values, atol, rtol, largest)
            v = backend.adjoint(vh)
            scaled = v * inverted[..., None, :]
            if mixing is not None:
                scaled = scaled - scaled @ mixing * inverted[..., None, :]
            matrices.append(scaled @ backend.adjoint(u))
        return self._packed(matrices)

    @operation
    def exp(self) -> TensorMap:
        """The exponential of a map from a space to itself."""
        require_square("exp", self.space)
        return self._from_matrices(self.space, map(self._backend.matrix_exp, self._matrices()))

    @operation
    def sqrt(self) -> TensorMap:
        """The principal root of a map from a space to itself. A block that has none in this dtype is NaN."""
        require_square("sqrt", self.space)
        return self._from_matrices(
            self.space, (square_root(self._backend, matrix) for matrix in self._matrices())
        )
