"""A symmetric tensor: a space of maps, and the packed array of its blocks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch_tensor0.tensor._backends import _matrices
from torch_tensor0.tensor._backends._backend import Array, Backend
from torch_tensor0.tensor._backends._square_root import square_root
from torch_tensor0.tensor._compiling import operation
from torch_tensor0.tensor._maps._assembly import BySector, packed_from_sectors
from torch_tensor0.tensor._maps._block_vector import as_map, pseudoinverted
from torch_tensor0.tensor._maps._from_dense import packed_from_dense
from torch_tensor0.tensor._maps._leg_moves import LegMoves
from torch_tensor0.tensor._maps._packed import backend_of, container_class, data_of, mixing_of, new_container
from torch_tensor0.tensor._maps._sector_dict import SectorDict
from torch_tensor0.tensor._planning import _plans
from torch_tensor0.tensor._planning._structure import find_subblock, shapes_of, storage_dim
from torch_tensor0.tensor._planning._trees import FusionTree, TreePair
from torch_tensor0.tensor._spaces._hom import HomSpace, Side, as_hom, hom, require_square
from torch_tensor0.tensor._spaces._vector_spaces import is_isomorphic, is_monomorphic


def _require_isomorphic(caller: str, space: HomSpace) -> None:
    if not is_isomorphic(space.codomain, space.domain):
        raise ValueError(
            f"{caller}: the codomain {space.codomain!r} is not isomorphic to the domain {space.domain!r}. "
            "For such a map there are isometry and pseudoinverse."
        )


def _isometric_space(caller: str, codomain: Side, domain: Side) -> HomSpace:
    space = hom(codomain, domain)
    if not is_monomorphic(space.domain, space.codomain):
        raise ValueError(
            f"{caller}: the domain {space.domain!r} does not fit in the codomain {space.codomain!r}. "
            "Exchange them, and take the adjoint."
        )
    return space


class BlockMap(LegMoves["TensorMap"]):
    """A full or a diagonal map, which is what every function of maps takes."""

    # Each kind of map has these in its own way.
    diag: Callable[..., Any]
    exp: Callable[..., Any]
    inverse: Callable[..., Any]
    is_diagonal: Callable[..., Any]
    pseudoinverse: Callable[..., Any]
    sqrt: Callable[..., Any]

    def to_tensor_map(self) -> TensorMap:
        raise NotImplementedError

    def _preceded_by(self, full: TensorMap) -> TensorMap:
        """The product ``full @ self``."""
        raise NotImplementedError

    def _moved(self, space: HomSpace, plan: _plans.Plan | None) -> TensorMap:
        whole = self._backend.move(plan, self._whole())
        if plan is not None and plan.is_complex:
            return new_container(self._backend, "TensorMap", space, whole)
        return map_from_whole(space, whole, self)


@container_class
class TensorMap(BlockMap):
    """A linear map from ``space.domain`` to ``space.codomain`` that commutes with a symmetry.

    It holds one matrix, its block, for each sector that both sides fuse to. Maps add, subtract, scale by
    numbers and compose with ``@``. A map is a pytree, so autograd, ``torch.func`` and ``torch.compile`` take
    it. docs/tensors.md is the manual.

    Args:
        space: Its :class:`HomSpace`, from :func:`hom`.
        storage: The row-major blocks back to back, ``storage_dim(space)`` values in all. An array is kept
            without a copy. :meth:`from_dense` and :meth:`from_blocks` take other forms.

    Example:
        >>> from torch_tensor0 import tensor as t0
        >>> half = t0.space(t0.SU2Irrep, {1: 1})
        >>> exchange = t0.TensorMap(t0.hom([half, half], [half, half]), [-0.75, 0.25])  # Singlet, triplet.
        >>> exchange.to_dense().reshape(4, 4).diagonal()
        tensor([ 0.2500, -0.2500, -0.2500,  0.2500])
    """

    _space_class = HomSpace
    _length = staticmethod(storage_dim)

    @classmethod
    def _new(cls, space: HomSpace, data: Array) -> TensorMap:
        return new_container(cls._backend, "TensorMap", space, data)

    @classmethod
    def _filled(cls, space: HomSpace, value: float, dtype: Any, device: Any) -> TensorMap:
        like = cls._backend.as_array(0.0, dtype, device)
        return cls._new(space, cls._backend.filled(storage_dim(space), value, like))

    @classmethod
    def _eye(cls, space: HomSpace, dtype: Any, device: Any) -> TensorMap:
        return eye_map(cls._backend, space, cls._backend.as_array(0.0, dtype, device))

    @classmethod
    @operation
    def zeros(cls, space: HomSpace, dtype: Any = None, *, device: Any = None) -> TensorMap:
        """The zero map in the :class:`HomSpace` ``space``, in the default dtype unless one is given."""
        return cls._filled(as_hom("zeros", space), 0.0, dtype, device)

    @classmethod
    @operation
    def ones(cls, space: HomSpace, dtype: Any = None, *, device: Any = None) -> TensorMap:
        """The map in the :class:`HomSpace` ``space`` that has 1 in every entry of every block."""
        return cls._filled(as_hom("ones", space), 1.0, dtype, device)

    @classmethod
    @operation
    def from_dense(
        cls, space: HomSpace, data: Any, *, charge: Any = None, tol: float | None = None, device: Any = None
    ) -> TensorMap:
        """The map whose dense form is ``data``, which must have the symmetry.

        An array that lacks it raises ``ValueError``, or gives NaN where its values cannot be read, as in a
        compiled graph. If the array is an operator of one charge, the error names that charge.

        Args:
            space: The :class:`HomSpace` of the map.
            data: An array with an axis for each leg, or the matrix of the map.
            charge: The label of the sector that a charged operator, such as S+, adds to a state. The map
                then has a further leg at the end of its domain, with that sector alone. For a multiplet,
                ``data`` has a last axis for the components.
            tol: No entry may differ from that of the nearest symmetric array by more than ``tol`` times the
                sum of its own modulus and the largest. By default it is the root of the dtype's eps.
            device: The device of the map, by default that of ``data``.

        Returns:
            A :class:`TensorMap` in ``space``, with one more leg if there is a ``charge``.

        Example:
            >>> from torch_tensor0 import tensor as t0
            >>> site = t0.space(t0.U1Irrep, {1: 1, -1: 1})
            >>> sz = t0.from_dense(t0.hom([site], [site]), [[0.5, 0.0], [0.0, -0.5]])
            >>> sz.block(-1)
            tensor([[-0.5000]])
            >>> raising = t0.from_dense(sz.space, [[0.0, 1.0], [0.0, 0.0]], charge=2)
            >>> raising.domain[1]
            Vect[U1Irrep]({2: 1})
        """
        space, dense = as_hom("from_dense", space), cls._backend.as_array(data, device=device)
        return cls._new(*packed_from_dense(cls._backend, space, dense, tol, charge))

    @classmethod
    @operation
    def from_blocks(
        cls, space: HomSpace, blocks: BySector, dtype: Any = None, *, device: Any = None
    ) -> TensorMap:
        """The map in ``space`` with these ``blocks``: a mapping, or pairs, of each label and its matrix."""
        space = as_hom("from_blocks", space)
        data = packed_from_sectors(cls._backend, space, blocks, dtype, device, are_diagonals=False)
        return cls._new(space, data)

    @classmethod
    @operation
    def diagm(cls, codomain: Side, domain: Side, values: BySector, *, device: Any = None) -> TensorMap:
        """The map from ``domain`` to ``codomain`` whose blocks have the diagonals ``values``, by label."""
        space = hom(codomain, domain)
        data = packed_from_sectors(cls._backend, space, values, None, device, are_diagonals=True)
        return cls._new(space, data)

    @classmethod
    @operation
    def identity(cls, space: Side, *, dtype: Any = None, device: Any = None) -> TensorMap:
        """The identity map on ``space``, which is one leg or a sequence of legs."""
        if isinstance(space, HomSpace):
            raise TypeError(f"identity takes the space of one side, got {space!r}. Pass its codomain.")
        side = tuple(space) if isinstance(space, Iterator) else space
        return cls._eye(hom(side, side), dtype, device)

    @classmethod
    @operation
    def isomorphism(cls, codomain: Side, domain: Side, *, dtype: Any = None, device: Any = None) -> TensorMap:
        """The unitary map from ``domain`` to an isomorphic ``codomain`` whose blocks are identities."""
        _require_isomorphic("isomorphism", space := hom(codomain, domain))
        return cls._eye(space, dtype, device)

    unitary = isomorphism

    @classmethod
    @operation
    def isometry(cls, codomain: Side, domain: Side, *, dtype: Any = None, device: Any = None) -> TensorMap:
        """The isometry from ``domain`` into ``codomain`` that has ones on the diagonal of each block."""
        return cls._eye(_isometric_space("isometry", codomain, domain), dtype, device)

    @classmethod
    def random_normal(cls, key: Any, space: HomSpace, *, dtype: Any = None, device: Any = None) -> TensorMap:
        """A map in the :class:`HomSpace` ``space`` whose packed entries are independent standard normals.

        Args:
            key: An integer seed, which gives the same map on any device, or a ``torch.Generator``. In JAX it
                is a seed or a JAX key.
            space: The space of the map, from :func:`hom`.
            dtype: float32, float64, complex64 or complex128, or the name of one.
            device: The device of the map.
        """
        size = storage_dim(as_hom("random_normal", space))
        return cls._new(space, cls._backend.normal(key, size, dtype, device))

    @classmethod
    def random_isometry(
        cls, key: Any, codomain: Side, domain: Side, *, dtype: Any = None, device: Any = None
    ) -> TensorMap:
        """An isometry from ``domain`` into ``codomain`` whose blocks follow the Haar measure.

        ``key`` is a seed or a generator, as for :meth:`random_normal`.
        """
        space = _isometric_space("random_isometry", codomain, domain)
        return cls.random_normal(key, space, dtype=dtype, device=device)._orthonormalised()

    @operation
    def _orthonormalised(self) -> TensorMap:
        q, _ = _matrices.qr_factors(self._backend, self._whole(), shapes_of(self.space))
        return map_from_whole(self.space, q, self)

    def to_tensor_map(self) -> TensorMap:
        """This map itself. A diagonal map has the same method, which fills in its blocks."""
        return self

    def _whole(self) -> Array:
        return self._data if self._mixing is None else self._data + mixing_of(self)

    def _with(self, data: Array, mixing: Array | None = None) -> Any:
        if mixing is not None and self._backend.is_complex(data):
            return self._new(self._space, data + mixing)
        return new_container(self._backend, "TensorMap", self._space, data, mixing)

    @operation
    def similar(self, space: HomSpace | None = None, dtype: Any = None) -> TensorMap:
        """A map of zeros on this map's device, and by default in its ``space`` and ``dtype``."""
        target = self.space if space is None else as_hom("similar", space)
        return self._new(target, self._zeros(storage_dim(target), dtype))

    @operation
    def subblock(self, key: Any, col_tree: FusionTree | None = None) -> Array:
        """The part of a block that belongs to one pair of fusion trees, with an axis for each leg.

        ``key`` is a pair from ``fusiontrees``, or its row tree beside ``col_tree``. With only Zn, U(1) and
        parity, it may also be the label of each visible leg. ``t[key]`` is the same.
        """
        place = find_subblock(self.space, key if col_tree is None else (key, col_tree))
        rectangle = self.block(place.coupled)[..., place.rows, place.columns]
        return rectangle.reshape((*self._data.shape[:-1], *place.shape))

    def __getitem__(self, key: Any) -> Array:
        return self.subblock(key)

    def _only_value(self, caller: str) -> Array:
        if self.numind:
            raise TypeError(f"{caller}: the map has {self.numind} legs. Contract them, or remove unit legs.")
        if self.batch_shape:
            raise TypeError(f"{caller}: the map has the batch {tuple(self.batch_shape)}. Use scalar().")
        return self._data[0]

    def __float__(self) -> float:
        value = self._only_value("float")
        if self._backend.is_complex(value):
            raise TypeError(f"float: the map is {self.dtype}. Use complex(t), or float(t.real()).")
        return float(value)

    def __complex__(self) -> complex:
        return complex(self._only_value("complex"))

    __iter__ = None  # Python would otherwise iterate by calling __getitem__ with 0, 1, 2, ...

    @operation
    def subblocks(self) -> tuple[tuple[TreePair, Array], ...]:
        """Each pair of fusion trees with its :meth:`subblock`."""
        return tuple((pair, self.subblock(pair)) for pair in self.fusiontrees)

    @operation
    def diag(self) -> SectorDict:
        """The diagonal of each block, in a ``SectorDict``. A diagonal map gives a ``SectorVector``."""
        return SectorDict(
            (coupled, self._backend.xp.linalg.diagonal(block)) for coupled, block in self.blocks()
        )

    @operation
    def is_diagonal(self) -> Array:
        """Whether every block is exactly zero off its diagonal, as a 0-d array."""
        diagonals = data_of(eye_map(self._backend, self.space, self._data))
        return ((self._data == 0) | (diagonals != 0)).all(-1)

    @operation
    def adjoint(self) -> TensorMap:
        """The conjugate transpose, which maps the codomain to the domain."""
        space, plan = _plans.turning_blocks(self._space)
        return map_from_whole(space, self._backend.move(plan, self._whole().conj()), self)

    def _compose(self, other: Any) -> TensorMap:
        return other._preceded_by(self)

    def _preceded_by(self, full: TensorMap) -> TensorMap:
        return block_product(full, self)

    @operation
    def inverse(self) -> TensorMap:
        """The inverse of a map between isomorphic sides. A singular block gives infinities or NaN."""
        identity = eye_map(self._backend, HomSpace(self.codomain, self.codomain), self._data)
        return solution("inverse", self, identity)

    @operation
    def pseudoinverse(self, *, atol: float = 0.0, rtol: float | None = None) -> TensorMap:
        """The Moore-Penrose inverse, which inverts the singular values above ``max(atol, rtol * largest)``.

        By default ``rtol`` is 10 eps times the longest side of any block.
        """
        (data,) = self._backend.in_full_precision(
            lambda data: (self._new(self.space, data)._pseudoinverse(atol, rtol),), self._whole()
        )
        return map_from_whole(HomSpace(self.domain, self.codomain), data, self)

    def _pseudoinverse(self, atol: float, rtol: float | None) -> Array:
        backend, shapes = self._backend, shapes_of(self.space)
        factors = _matrices.turning_factors(backend, _matrices.SVD, self._whole(), shapes)
        largest = backend.largest(factors[1])
        matrices = []
        for u, values, vh, mixing in _matrices.SVD.by_block(backend, factors, shapes):
            inverted = pseudoinverted(self, values, atol, rtol, largest)
            scaled = backend.adjoint(vh) * inverted[..., None, :]
            if mixing is not None:
                scaled = scaled - scaled @ mixing * inverted[..., None, :]
            matrices.append(scaled @ backend.adjoint(u))
        return packed_like(self, matrices)

    @operation
    def exp(self) -> TensorMap:
        """The matrix exponential of a map from a space to itself."""
        require_square("exp", self.space)
        return map_from_matrices(self.space, map(self._backend.matrix_exp, matrices_of(self)), self)

    @operation
    def sqrt(self) -> TensorMap:
        """The principal root of a map from a space to itself. A block that has none in its dtype is NaN."""
        require_square("sqrt", self.space)
        roots = [square_root(self._backend, matrix) for matrix in matrices_of(self)]
        return map_from_matrices(self.space, roots, self)


def whole_of(tensor: BlockMap) -> Array:
    """The packed array of the full map, with its mixing, which may make it complex for a real map."""
    return tensor._whole()


def map_from_whole(space: HomSpace, whole: Array, *operands: BlockMap) -> TensorMap:
    """The map of an array that was computed from the whole arrays of ``operands``.

    If those maps are all real then so is the result, and any imaginary part is a mixing.
    """
    backend = backend_of(operands[0])
    if not backend.is_complex(whole) or any(backend.is_complex(data_of(tensor)) for tensor in operands):
        return new_container(backend, "TensorMap", space, whole)
    # Where it is not real, as the root of a negative number, real arithmetic would have given NaN.
    imaginary = whole.imag
    rounding = backend.eps(whole) ** 0.5 * backend.largest(whole)[..., None]
    real = backend.xp.where(abs(imaginary) > rounding, math.nan, whole.real)
    return new_container(backend, "TensorMap", space, real, 1j * (imaginary - backend.detach(imaginary)))


def matrices_of(tensor: BlockMap) -> list[Array]:
    """The blocks of the whole array."""
    return backend_of(tensor).unpacked(tensor._whole(), shapes_of(tensor.space))


def packed_like(tensor: BlockMap, matrices: Iterable[Array]) -> Array:
    """Matrices back to back. They have the batch of ``tensor``."""
    data, listed = data_of(tensor), list(matrices)
    return backend_of(tensor).packed(listed, data) if listed else data[..., :0]


def map_from_matrices(space: HomSpace, matrices: Iterable[Array], *operands: BlockMap) -> TensorMap:
    """The map of blocks that were computed from those of ``operands``, with the batch of the first."""
    return map_from_whole(space, packed_like(operands[0], matrices), *operands)


def eye_map(backend: Backend, space: HomSpace, like: Array) -> TensorMap:
    """The map with ones on the diagonal of each block, in the dtype and on the device of ``like``."""
    data = backend.move(_plans.marking_diagonals(space), backend.filled(1, 1.0, like))
    return new_container(backend, "TensorMap", space, data)


def block_product(left: BlockMap, right: BlockMap) -> TensorMap:
    """``left @ right``, by products of full blocks."""
    space, products = _plans.composing(left.space, right.space)
    whole = backend_of(left).multiply(products, left._whole(), right._whole())
    return map_from_whole(space, whole, left, right)


def solution(caller: str, operator: TensorMap, right_side: BlockMap) -> TensorMap:
    """The map ``x`` for which ``operator @ x`` is ``right_side``."""
    _require_isomorphic(caller, operator.space)
    backend = backend_of(operator)
    known = as_map(caller, right_side, operator).to_tensor_map()
    matrices = dict(zip(operator.blocksectors, matrices_of(operator), strict=True))
    solved: list[Array] = []
    for coupled, side in zip(known.blocksectors, matrices_of(known), strict=True):
        system = backend.promoted(matrices[coupled], side)
        solved += backend.in_full_precision(lambda *arrays: (backend.solve(*arrays),), *system)
    batched = known if data_of(known).ndim >= data_of(operator).ndim else operator
    return map_from_matrices(HomSpace(operator.domain, known.domain), solved, batched, operator, known)
