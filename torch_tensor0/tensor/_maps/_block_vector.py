"""What full and diagonal maps share: their legs and blocks, and their sums, multiples and norms."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any, Self, TypeVar

import numpy as np

from torch_tensor0.tensor._backends._backend import Array
from torch_tensor0.tensor._compiling import operation
from torch_tensor0.tensor._maps._packed import (
    Packed,
    backend_of,
    data_of,
    is_alike,
    kind_of,
    mixing_of,
    raw_mixing_of,
    space_of,
)
from torch_tensor0.tensor._planning import _plans
from torch_tensor0.tensor._planning._structure import storage_dim, structure_of
from torch_tensor0.tensor._planning._trees import TreePair, skeleton_of, tree_pairs
from torch_tensor0.tensor._spaces._hom import HomSpace, require_same_space, require_square
from torch_tensor0.tensor._spaces._vector_spaces import ProductSpace
from torch_tensor0.tensor._symmetry._sectors import Label, as_label, is_abelian

_Map = TypeVar("_Map", bound="BlockVector")


def as_map(caller: str, value: _Map, beside: Packed | None = None) -> _Map:
    """``value``, checked to be a map, and of the same array library as ``beside``."""
    if not isinstance(value, BlockVector):
        raise TypeError(
            f"{caller} takes a TensorMap, got {type(value).__name__}. For an array, use from_dense."
        )
    if beside is not None and backend_of(value) is not backend_of(beside):
        raise TypeError(
            f"{caller}: one map holds a {backend_of(beside).name} array and the other a "
            f"{backend_of(value).name} array. Convert one of them."
        )
    return value


def _norm_order(caller: str, p: float) -> float:
    if isinstance(p, str) or not p > 0:
        raise ValueError(f"{caller}: p must be a number above 0, or math.inf, got {p!r}.")
    return float(p)


class BlockVector(Packed):
    """A map as an element of a vector space. Its subclasses add the operations that give a ``TensorMap``."""

    @property
    def space(self) -> HomSpace:
        """The :class:`HomSpace` of the map."""
        return self._space

    def to_tensor_map(self) -> BlockVector:
        """The map as a ``TensorMap``, with full blocks."""
        raise NotImplementedError

    def _whole(self) -> Array:
        """The packed array of the full map, with its mixing, which may make it complex for a real map."""
        raise NotImplementedError

    def _compose(self, other: BlockVector) -> BlockVector:
        raise NotImplementedError

    def _is_like(self, other: Any) -> bool:
        """Whether ``other`` is a map with no mixing, whose packed array matches this one's entry by entry."""
        return isinstance(other, BlockVector) and is_alike(self, other)

    def _weighting(self) -> _plans.Plan | None:
        """The plan that multiplies each block of the packed array by its quantum dimension."""
        return None if is_abelian(self._space.sector_spec) else _plans.weighting(self._space, 1)

    @property
    def codomain(self) -> ProductSpace:
        """The legs that the map maps to, which index the rows of its blocks."""
        return self.space.codomain

    @property
    def domain(self) -> ProductSpace:
        """The legs that the map maps from, which index the columns of its blocks."""
        return self.space.domain

    @property
    def numout(self) -> int:
        """The number of legs in the codomain."""
        return self.space.numout

    @property
    def numin(self) -> int:
        """The number of legs in the domain."""
        return self.space.numin

    @property
    def numind(self) -> int:
        """The number of legs, in the codomain and the domain together."""
        return self.space.numind

    @property
    def codomainind(self) -> tuple[int, ...]:
        """The numbers of the codomain's legs, which come first."""
        return tuple(range(self.numout))

    @property
    def domainind(self) -> tuple[int, ...]:
        """The numbers of the domain's legs, which come last."""
        return tuple(range(self.numout, self.numind))

    @property
    def allind(self) -> tuple[int, ...]:
        """The numbers of all legs, from 0."""
        return tuple(range(self.numind))

    @property
    def dim(self) -> int:
        """The packed length of a full map in this map's space."""
        return storage_dim(self.space)

    @property
    def dims(self) -> tuple[int, ...]:
        """The dense dimension of each leg, which is the shape of ``to_dense()``."""
        return self.space.dims

    @property
    @operation
    def blocksectors(self) -> tuple[Label, ...]:
        """The label of each block, in the order of storage: the sectors that both sides fuse to."""
        return tuple(structure_of(self.space).blocks)

    @property
    @operation
    def fusiontrees(self) -> tuple[TreePair, ...]:
        """Each pair of a codomain's :class:`FusionTree` and a domain's that has a subblock."""
        return tuple(tree_pairs(skeleton_of(self.space)))

    ndim, output_axes, input_axes, axes = numind, codomainind, domainind, allind
    shape, block_sectors = dims, blocksectors

    @operation
    def hasblock(self, coupled: Any) -> bool:
        """Whether the map has a block for the sector with the label ``coupled``."""
        return as_label("hasblock", self.space.sector_spec, coupled) in structure_of(self.space).blocks

    @operation
    def block(self, coupled: Any) -> Array:
        """The matrix of the sector ``coupled``, or ``KeyError``. In a torch ``TensorMap`` it is a view."""
        label = as_label("block", self.space.sector_spec, coupled)
        blocks = structure_of(self.space).blocks
        if label not in blocks:
            raise KeyError(f"block: there is no block {coupled!r}. The blocks are {self.blocksectors}.")
        offset, rows, columns = blocks[label]
        data = data_of(self.to_tensor_map())
        return data[..., offset : offset + rows * columns].reshape(*data.shape[:-1], rows, columns)

    @operation
    def blocks(self) -> tuple[tuple[Label, Array], ...]:
        """A pair of a label and a matrix for each block, in the order of storage."""
        full = self.to_tensor_map()
        return tuple((coupled, full.block(coupled)) for coupled in self.blocksectors)

    @operation
    def to_dense(self) -> Array:
        """The map as an ordinary array with an axis for each leg, the codomain's first."""
        dense = self._backend.move(_plans.expanding(self.space, False), data_of(self.to_tensor_map()))
        return dense.reshape((*dense.shape[:-1], *self.dims))

    @operation
    def scalar(self) -> Array:
        """The value of a map with no legs, such as a closed network, as a 0-d array."""
        if self.numind:
            raise ValueError(
                f"scalar: the tensor has {self.numind} legs. Contract them, or remove unit legs."
            )
        return self._data[..., 0]

    @operation
    def zero_like(self) -> Self:
        """A map of zeros with the same space, dtype and device."""
        return self._mapped(self._backend.xp.zeros_like)

    def _number(self, name: str, value: Any) -> Any:
        """``value`` as a factor of the packed array: a number, or one for each member of the batch."""
        if type(value) is float or type(value) is int:
            return value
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
        """The map times ``alpha``, which is a number or a 0-d array."""
        factor = self._number("scale: alpha", alpha)
        return self._mapped(lambda data: data * factor)

    def _sum(self, caller: str, other: Any, alpha: Any, beta: Any) -> Any:
        """``alpha * self + beta * other``, for factors that ``_number`` has checked."""
        if not self._is_like(other):
            require_same_space(caller, self.space, as_map(caller, other, self).space)
            if kind_of(other) != self._kind:
                return self.to_tensor_map()._sum(caller, other.to_tensor_map(), alpha, beta)
        data = self._backend.combination(self._data, alpha, data_of(other), beta)
        if self._mixing is None and raw_mixing_of(other) is None:
            return self._with(data)
        terms = ((mixing_of(self), alpha), (mixing_of(other), beta))
        mixings = [mixing * factor for mixing, factor in terms if mixing is not None]
        return self._with(data, sum(mixings[1:], mixings[0]))

    @operation
    def add(self, other: BlockVector, alpha: Any = 1, beta: Any = 1) -> Any:
        """The map ``alpha * self + beta * other``, for a map ``other`` of the same space."""
        own, theirs = self._number("add: alpha", alpha), as_map("add", other)._number("add: beta", beta)
        return self._sum("add", other, own, theirs)

    @operation
    def __add__(self, other: BlockVector) -> Any:
        return self._sum("+", other, 1, 1) if isinstance(other, BlockVector) else NotImplemented

    @operation
    def __sub__(self, other: BlockVector) -> Any:
        return self._sum("-", other, 1, -1) if isinstance(other, BlockVector) else NotImplemented

    @operation
    def __neg__(self) -> Self:
        return self._mapped(lambda data: -data)

    def __mul__(self, alpha: Any) -> Self:
        return self.scale(alpha)

    __rmul__ = __mul__

    def _over(self, alpha: Any) -> Self:
        divisor = self._number("/: the divisor", alpha)
        return self._mapped(lambda data: self._backend.divide(data, divisor))

    @operation
    def __truediv__(self, alpha: Any) -> Self:
        return self._over(alpha)

    @operation
    def __matmul__(self, other: BlockVector) -> Any:
        return self._compose(as_map("@", other, self)) if isinstance(other, BlockVector) else NotImplemented

    @operation
    def real(self) -> Self:
        """The map of the real parts of the packed entries, in a real dtype."""
        if self._backend.is_complex(self._data):
            return self._part(is_real=True)
        return self._mapped(lambda data: data)

    @operation
    def imag(self) -> Self:
        """The map of the imaginary parts of the packed entries, in a real dtype."""
        return self._part(is_real=False) if self._backend.is_complex(self._data) else self.zero_like()

    def _part(self, is_real: bool) -> Self:
        """The real or the imaginary part of a complex map."""
        return self._with(self._data.real if is_real else self._data.imag)

    @operation
    def complex(self) -> Self:
        """The map in the complex dtype of its precision."""
        xp = self._backend.xp
        return self._mapped(lambda data: self._backend.cast(data, xp.promote_types(data.dtype, xp.complex64)))

    @operation
    def inner(self, other: BlockVector) -> Array:
        """The inner product ``vdot(dense(self), dense(other))`` with a map of the same space."""
        backend = self._backend
        if self._mixing is None and self._is_like(other):
            return backend.inner(self._data, data_of(other), self._weighting())
        require_same_space("inner", self.space, as_map("inner", other, self).space)
        product = backend.inner(self._whole(), other._whole(), _plans.weighting(self.space, 1))
        return (
            product if backend.is_complex(self._data) or backend.is_complex(data_of(other)) else product.real
        )

    dot = inner

    @operation
    def norm(self, p: float = 2) -> Array:
        """The ``p``-norm of the map's entries as a 0-d array, for any ``p`` above 0 or ``math.inf``.

        Each block counts as often as its quantum dimension, so ``p=2`` is the Frobenius norm of the dense
        form.
        """
        order = _norm_order("norm", p)
        if (
            order == 2
            and (norm := self._backend.norm_if_in_range(self._data, 2, self._weighting())) is not None
        ):
            return norm
        return self._backend.vector_norm(weighted(self, 1 / order), order)

    @operation
    def normalize(self, p: float = 2) -> Self:
        """The map over its ``p``-norm, even where that norm is beyond the range of the dtype."""
        return self._normalized("normalize", p, BlockVector._over)

    def _normalized(self, caller: str, p: float, divide: Callable[[Any, Array], Any]) -> Self:
        """This map over its norm, where ``divide(map, divisor)`` gives a quotient."""
        backend, order = self._backend, _norm_order(caller, p)
        if order == 2:
            norm = backend.norm_if_in_range(self._data, 2, self._weighting())
        else:
            norm = backend.norm_if_in_range(weighted(self, 1 / order), order)
        if norm is not None:
            return divide(self, norm)
        scaled = divide(self, backend.unit(backend.largest(self._data), order))
        return divide(scaled, backend.unscaled_norm(weighted(scaled, 1 / order), order))

    normalized = normalize

    @operation
    def tr(self) -> Array:
        """The trace of a map from a space to itself: that of its dense matrix, with no fermionic sign."""
        require_square("tr", self.space)
        return self._backend.move(_plans.tracing(self.space), data_of(self.to_tensor_map()))[..., 0]

    trace = tr


def weighted(tensor: BlockVector, power: float) -> Array:
    """The packed array, with each block multiplied by this power of its quantum dimension."""
    space = space_of(tensor)
    if is_abelian(space.sector_spec):
        return data_of(tensor)
    return backend_of(tensor).move(_plans.weighting(space, power), data_of(tensor))


def check_tolerances(name: str, atol: float, rtol: float) -> None:
    for argument, value in (("atol", atol), ("rtol", rtol)):
        if isinstance(value, str) or value is None or not value >= 0:
            raise ValueError(f"{name}: {argument} must be a number that is at least 0, got {value!r}.")


def cutoff(
    caller: str, tensor: BlockVector, atol: float, rtol: float | None, largest: Array, margin: int = 1
) -> Array:
    """``max(atol, rtol * largest)``. ``rtol`` defaults to ``margin`` eps times a block's longest side."""
    backend = backend_of(tensor)
    if rtol is None:
        side = max((max(block[1:]) for block in structure_of(tensor.space).blocks.values()), default=0)
        rtol = margin * side * backend.eps(data_of(tensor))
    check_tolerances(caller, atol, rtol)
    return backend.xp.clip(largest * rtol, atol)[..., None]


def pseudoinverted(
    tensor: BlockVector, values: Array, atol: float, rtol: float | None, largest: Array
) -> Array:
    """The reciprocals of the singular ``values`` that ``pseudoinverse`` keeps, and 0 for the rest."""
    backend = backend_of(tensor)
    is_kept = abs(values) > cutoff("pseudoinverse", tensor, atol, rtol, largest, margin=10)
    return backend.xp.where(is_kept, backend.quotient(1, backend.xp.where(is_kept, values, 1)), 0)
