"""What full and diagonal maps share: their legs, their vector space, and the leg operations."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from torch_tensor0.ops._arguments import frozen
from torch_tensor0.ops._dynamo import teach_dynamo_operators
from torch_tensor0.tensor._backends._backend import Array
from torch_tensor0.tensor._compiling import operation
from torch_tensor0.tensor._maps._packed import Packed
from torch_tensor0.tensor._planning import _plans
from torch_tensor0.tensor._planning._structure import storage_dim, structure_of
from torch_tensor0.tensor._planning._trees import TreePair, skeleton_of, tree_pairs
from torch_tensor0.tensor._spaces._hom import HomSpace, as_legs, require_same_space, require_square
from torch_tensor0.tensor._spaces._vector_spaces import ProductSpace
from torch_tensor0.tensor._symmetry._sectors import Label, as_label, spin_places

if TYPE_CHECKING:
    from torch_tensor0.tensor._maps._tensor_map import TensorMap

Legs = int | Iterable[int]
Permutation = tuple[Iterable[int], Iterable[int]]


_Map = TypeVar("_Map", bound="BlockMap")


def as_map(operation: str, value: _Map, beside: Packed | None = None) -> _Map:
    if not isinstance(value, BlockMap):
        raise TypeError(
            f"{operation} takes a TensorMap, got {type(value).__name__}. For an array, use from_dense."
        )
    if beside is not None and value._backend is not beside._backend:
        raise TypeError(
            f"{operation}: one map holds a {beside._backend.name} array and the other a "
            f"{value._backend.name} "
            "array. Convert one of them."
        )
    return value


def _norm_order(operation: str, p: float) -> float:
    if isinstance(p, str) or not p > 0:
        raise ValueError(f"{operation}: p must be a number above 0, or math.inf, got {p!r}.")
    return float(p)


class BlockMap(Packed):
    # Each kind of map has these in its own way.
    adjoint: Callable[..., Any]
    diag: Callable[..., Any]
    exp: Callable[..., Any]
    inverse: Callable[..., Any]
    is_diagonal: Callable[..., Any]
    pseudoinverse: Callable[..., Any]
    sqrt: Callable[..., Any]

    @property
    def space(self) -> HomSpace:
        return self._space

    def to_tensor_map(self) -> TensorMap:
        raise NotImplementedError

    def _whole(self) -> Array:
        """The packed array of the full map, with its mixing. So it may be complex where the map is real."""
        raise NotImplementedError

    def _result(self, space: HomSpace, whole: Array, *others: BlockMap) -> TensorMap:
        """The map of an array that was computed from the whole arrays of this map and ``others``.

        If those maps are all real then so is the result, and any imaginary part is a mixing.
        """
        backend = self._backend
        if not backend.is_complex(whole) or any(backend.is_complex(t._data) for t in (self, *others)):
            return self._make("TensorMap", space, whole)
        # Where it is not real, as the root of a negative number, real arithmetic would have given NaN.
        imaginary, rounding = whole.imag, backend.eps(whole) ** 0.5 * backend.largest(whole)[..., None]
        real = backend.xp.where(abs(imaginary) > rounding, math.nan, whole.real)
        return self._make("TensorMap", space, real, 1j * (imaginary - backend.detach(imaginary)))

    def _compose(self, other: BlockMap) -> BlockMap:
        raise NotImplementedError

    def _summed(self, other: Self, sign: int) -> Self:
        data = self._data + other._data if sign > 0 else self._data - other._data
        mixing, term = self._zero_mixing(), other._zero_mixing()
        if term is not None:
            mixing = sign * term if mixing is None else mixing + sign * term
        return self._with(data, mixing)

    @property
    def codomain(self) -> ProductSpace:
        return self.space.codomain

    @property
    def domain(self) -> ProductSpace:
        return self.space.domain

    @property
    def numout(self) -> int:
        return self.space.numout

    @property
    def numin(self) -> int:
        return self.space.numin

    @property
    def numind(self) -> int:
        return self.space.numind

    @property
    def codomainind(self) -> tuple[int, ...]:
        return tuple(range(self.numout))

    @property
    def domainind(self) -> tuple[int, ...]:
        return tuple(range(self.numout, self.numind))

    @property
    def allind(self) -> tuple[int, ...]:
        return tuple(range(self.numind))

    @property
    def dim(self) -> int:
        """The packed length of a full map of this space."""
        return storage_dim(self.space)

    @property
    def dims(self) -> tuple[int, ...]:
        return self.space.dims

    @property
    @operation
    def blocksectors(self) -> tuple[Label, ...]:
        return tuple(structure_of(self.space).blocks)

    @property
    @operation
    def fusiontrees(self) -> tuple[TreePair, ...]:
        return tuple(tree_pairs(skeleton_of(self.space)))

    ndim, output_axes, input_axes, axes = numind, codomainind, domainind, allind
    shape, block_sectors = dims, blocksectors

    @operation
    def hasblock(self, coupled: Any) -> bool:
        return as_label("hasblock", self.space.sector_spec, coupled) in structure_of(self.space).blocks

    @operation
    def block(self, coupled: Any) -> Array:
        """The matrix of one coupled sector. That of a ``TensorMap`` is a view."""
        if not self.hasblock(coupled):
            raise KeyError(f"There is no block {coupled!r}. The blocks are {self.blocksectors}.")
        offset, rows, columns = structure_of(self.space).blocks[
            as_label("block", self.space.sector_spec, coupled)
        ]
        data = self.to_tensor_map()._data
        return data[..., offset : offset + rows * columns].reshape(*data.shape[:-1], rows, columns)

    @operation
    def blocks(self) -> tuple[tuple[Label, Array], ...]:
        full = self.to_tensor_map()
        return tuple((coupled, full.block(coupled)) for coupled in self.blocksectors)

    def _matrices(self) -> list[Array]:
        """The blocks by one split, whose gradient is one concatenation."""
        blocks, data = structure_of(self.space).blocks.values(), self._whole()
        runs = self._backend.split(data, [rows * columns for _, rows, columns in blocks]) if blocks else []
        return [run.reshape(*data.shape[:-1], *block[1:]) for run, block in zip(runs, blocks, strict=True)]

    def _packed(self, pieces: Iterable[Array], axes: int = 2) -> Array:
        """Matrices, or real vectors, back to back. They were made from this map."""
        batch = self._data.shape[:-1]
        runs = [
            piece.reshape(*batch, piece.shape[-1] * (piece.shape[-2] if axes == 2 else 1)) for piece in pieces
        ]
        if not runs:
            return self._data[..., :0] if axes == 2 else self._data[..., :0].real
        return runs[0] if len(runs) == 1 else self._backend.xp.concatenate(runs, -1)

    def _from_matrices(self, space: HomSpace, matrices: Iterable[Array], *others: BlockMap) -> TensorMap:
        return self._result(space, self._packed(matrices), *others)

    def _moved(self, space: HomSpace, plan: _plans.Plan | None) -> TensorMap:
        return self._result(space, self._backend.move(plan, self._whole()))

    @operation
    def to_dense(self) -> Array:
        dense = self._backend.move(_plans.expanding(self.space, False), self.to_tensor_map()._data)
        return dense.reshape((*dense.shape[:-1], *self.dims))

    @operation
    def scalar(self) -> Array:
        """The value of a tensor with no legs."""
        if self.numind:
            raise ValueError(
                f"scalar: the tensor has {self.numind} legs. Contract them, or remove unit legs."
            )
        return self._data[..., 0]

    @operation
    def permute(self, p: Permutation) -> TensorMap:
        """With the legs ``p[0]`` as its codomain and ``p[1]`` as its domain. Odd legs anticommute."""
        return self._moved(*_plans.permuting(self.space, frozen(p)))

    def braid(self, p: Permutation, levels: Iterable[int]) -> TensorMap:
        """The same as :meth:`permute`, since over and under are alike for every sector_type here."""
        if len(listed := tuple(levels)) != self.numind:
            raise ValueError(
                f"braid: levels must have one entry for each of the {self.numind} legs, got {listed}."
            )
        return self.permute(p)

    @operation
    def transpose(self, p: Permutation | None = None) -> TensorMap:
        """A permutation in which no legs cross, and so without a sign. By default the sides trade places."""
        return self._moved(*_plans.transposing(self.space, frozen(p)))

    @operation
    def repartition(self, nout: int, nin: int | None = None) -> TensorMap:
        """The transpose with ``nout`` legs in its codomain."""
        return self._moved(*_plans.repartitioning(self.space, nout, nin))

    @operation
    def twist(self, indices: Legs, inv: bool = False) -> TensorMap:
        """Times -1 for each of these legs that is odd. It is its own inverse."""
        return self._moved(*_plans.twisting(self.space, indices))

    @operation
    def flip(self, indices: Legs, inv: bool = False) -> TensorMap:
        """With these legs' spaces flipped. ``inv=True`` undoes it."""
        return self._moved(
            *_plans.flipping(self.space, as_legs("flip", "indices", self.space, indices), bool(inv))
        )

    @operation
    def insertleftunit(self, position: int | None = None, *, dual: bool = False) -> TensorMap:
        return self._moved(self.space.insert_left_unit(position, dual), None)

    @operation
    def insertrightunit(self, position: int | None = None, *, dual: bool = False) -> TensorMap:
        return self._moved(self.space.insert_right_unit(position, dual), None)

    @operation
    def removeunit(self, index: int) -> TensorMap:
        return self._moved(self.space.remove_unit(index), None)

    @operation
    def zero_like(self) -> Self:
        return self._mapped(self._backend.xp.zeros_like)

    def _number(self, name: str, value: Any) -> Any:
        """Something that multiplies the packed array."""
        if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.ndim == 0):
            value = value.item()
        if not self._backend.is_array(value):
            if isinstance(value, (numbers.Number, *self._backend.symbolic_numbers)):
                return value
        elif value.ndim == 0:
            return value
        elif value.shape == self._data.shape[:-1]:
            return value[..., None]
        raise TypeError(f"{name} must be a number or a 0-d array, got {value!r}. To compose maps, use @.")

    @operation
    def scale(self, alpha: Any) -> Self:
        factor = self._number("A factor", alpha)
        return self._mapped(lambda data: data * factor)

    def _plus(self, name: str, other: Any, sign: int) -> Any:
        require_same_space(name, self.space, as_map(name, other, self).space)
        if self._kind == other._kind:
            return self._summed(other, sign)
        return self.to_tensor_map()._summed(other.to_tensor_map(), sign)

    @operation
    def add(self, other: BlockMap, alpha: Any = 1, beta: Any = 1) -> Any:
        """``alpha * self + beta * other``."""
        first, second = (
            term if type(factor) is int and factor == 1 else term.scale(factor)
            for term, factor in ((self, alpha), (as_map("add", other), beta))
        )
        return first._plus("add", second, 1)

    @operation
    def __add__(self, other: BlockMap) -> Any:
        return self._plus("+", other, 1) if isinstance(other, BlockMap) else NotImplemented

    @operation
    def __sub__(self, other: BlockMap) -> Any:
        return self._plus("-", other, -1) if isinstance(other, BlockMap) else NotImplemented

    @operation
    def __neg__(self) -> Self:
        return self._mapped(lambda data: -data)

    def __mul__(self, alpha: Any) -> Self:
        return self.scale(alpha)

    __rmul__ = __mul__

    @operation
    def __truediv__(self, alpha: Any) -> Self:
        divisor = self._number("A divisor", alpha)
        return self._mapped(lambda data: self._backend.divide(data, divisor))

    @operation
    def __matmul__(self, other: BlockMap) -> Any:
        return self._compose(as_map("@", other, self)) if isinstance(other, BlockMap) else NotImplemented

    @operation
    def real(self) -> Self:
        return (
            self._part(is_real=True)
            if self._backend.is_complex(self._data)
            else self._mapped(lambda data: data)
        )

    @operation
    def imag(self) -> Self:
        return self._part(is_real=False) if self._backend.is_complex(self._data) else self.zero_like()

    def _part(self, is_real: bool) -> Self:
        """The real or the imaginary part of a complex map."""
        return self._with(self._data.real if is_real else self._data.imag)

    @operation
    def complex(self) -> Self:
        xp = self._backend.xp
        return self._mapped(lambda data: self._backend.cast(data, xp.promote_types(data.dtype, xp.complex64)))

    def _weighted(self, power: float) -> Array:
        if not spin_places(self._space.sector_spec):
            return self._data
        return self._backend.move(_plans.weighting(self._space, power), self._data)

    @operation
    def inner(self, other: BlockMap) -> Array:
        """That of the dense forms, with this one conjugated."""
        require_same_space("inner", self.space, as_map("inner", other, self).space)
        backend, left = self._backend, self._whole()
        if spin_places(self._space.sector_spec):
            left = backend.move(_plans.weighting(self.space, 1), left)
        product = backend.inner(left, other._whole())
        return product if backend.is_complex(self._data) or backend.is_complex(other._data) else product.real

    dot = inner

    @operation
    def norm(self, p: float = 2) -> Array:
        """Each block counts as often as its quantum dimension."""
        order = _norm_order("norm", p)
        return self._backend.vector_norm(self._weighted(1 / order), order)

    @operation
    def normalize(self, p: float = 2) -> Self:
        """This map over its norm, even where that norm is beyond the range of the dtype."""
        backend, order = self._backend, _norm_order("normalize", p)
        if (norm := backend.norm_if_in_range(self._weighted(1 / order), order)) is not None:
            return self._mapped(lambda data: data / norm)
        scaled = self / backend.unit(backend.largest(self._data), order)
        return scaled / backend.unscaled_norm(scaled._weighted(1 / order), order)

    normalized = normalize

    @operation
    def tr(self) -> Array:
        """The trace of the dense matrix, with no fermionic sign."""
        require_square("tr", self.space)
        return self._backend.move(_plans.tracing(self.space), self.to_tensor_map()._data)[..., 0]

    trace = tr

    def _inverted(self, values: Array, atol: float, rtol: float | None, largest: Array) -> Array:
        """The reciprocals of those above the cut of ``pseudoinverse``, and 0 for the rest."""
        xp, is_kept = self._backend.xp, abs(values) > self._cut("pseudoinverse", atol, rtol, largest, 10)
        return xp.where(is_kept, self._backend.quotient(1, xp.where(is_kept, values, 1)), 0)

    def _cut(self, name: str, atol: float, rtol: float | None, largest: Array, margin: int = 1) -> Array:
        if rtol is None:
            side = max((max(block[1:]) for block in structure_of(self.space).blocks.values()), default=0)
            rtol = margin * side * self._backend.eps(self._data)
        check_tolerances(name, atol, rtol)
        return self._backend.xp.clip(largest * rtol, atol)[..., None]


teach_dynamo_operators(BlockMap)


def check_tolerances(name: str, atol: float, rtol: float) -> None:
    for argument, value in (("atol", atol), ("rtol", rtol)):
        if isinstance(value, str) or value is None or not value >= 0:
            raise ValueError(f"{name}: {argument} must be a number that is at least 0, got {value!r}.")
