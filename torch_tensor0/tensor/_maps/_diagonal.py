"""The containers of one value for each degeneracy index of a space."""

from __future__ import annotations

import numbers
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from torch_tensor0.tensor._backends._backend import Array
from torch_tensor0.tensor._backends._powers import (
    divided_differences,
    entropy_terms,
    log_and_slope,
    power_and_slope,
)
from torch_tensor0.tensor._backends._square_root import root_and_slope
from torch_tensor0.tensor._compiling import operation
from torch_tensor0.tensor._maps._block_vector import pseudoinverted, weighted
from torch_tensor0.tensor._maps._packed import Packed, container_class, data_of, mixing_of, new_container
from torch_tensor0.tensor._maps._sector_dict import SectorDict
from torch_tensor0.tensor._maps._tensor_map import (
    BlockMap,
    TensorMap,
    block_product,
    map_from_whole,
    whole_of,
)
from torch_tensor0.tensor._planning import _plans
from torch_tensor0.tensor._planning._structure import segments_of
from torch_tensor0.tensor._spaces._hom import HomSpace
from torch_tensor0.tensor._spaces._vector_spaces import ElementarySpace, Table, labels_of, reduced_dim
from torch_tensor0.tensor._symmetry._sectors import Label, SectorType, as_label


@container_class
class SectorVector(Packed):
    """A vector for each sector of one leg, such as the singular values of a map. It reads like a dict.

    Args:
        space: An :class:`ElementarySpace`. Each sector's vector is as long as its degeneracy.
        storage: The vectors back to back in the order of the sectors, ``reduced_dim(space)`` values in all.
    """

    _space_class = ElementarySpace
    _length = staticmethod(reduced_dim)

    @property
    def sector_type(self) -> SectorType:
        """The :class:`SectorType` of the labels."""
        return self._space.sector_spec

    @property
    def sectors(self) -> Table:
        """Each label with the length of its vector."""
        return self._space.sectors

    @property
    def blocksectors(self) -> tuple[Label, ...]:
        """The label of each sector, in the order of storage."""
        return labels_of(self._space)

    @property
    def structure(self) -> SectorDict:
        """The slice of the packed array that each sector has, by label."""
        return SectorDict(segments_of(self._space))

    def keys(self) -> tuple[Label, ...]:
        """The label of each sector, in the order of storage."""
        return self.blocksectors

    @operation
    def values(self) -> tuple[Array, ...]:
        """The vector of each sector, in the order of storage."""
        return tuple(self._data[..., segment] for segment in segments_of(self._space).values())

    def pairs(self) -> tuple[tuple[Label, Array], ...]:
        """A pair of a label and a vector for each sector, in the order of storage."""
        return tuple(zip(self.keys(), self.values(), strict=True))

    blocks = pairs

    @operation
    def hasblock(self, coupled: Any) -> bool:
        """Whether there is a vector for the sector with the label ``coupled``."""
        return as_label("hasblock", self.sector_type, coupled) in segments_of(self._space)

    @operation
    def block(self, coupled: Any) -> Array:
        """The vector of the sector with the label ``coupled``, or ``KeyError``."""
        label, segments = as_label("block", self.sector_type, coupled), segments_of(self._space)
        if label not in segments:
            raise KeyError(f"block: there is no sector {coupled!r}. The sectors are {self.blocksectors}.")
        return self._data[..., segments[label]]

    def get(self, coupled: Any, default: Any = None) -> Any:
        """The vector of the sector with the label ``coupled``, or ``default`` if there is none."""
        return self.block(coupled) if self.hasblock(coupled) else default

    __getitem__, __contains__ = block, hasblock

    def __iter__(self) -> Iterator[Label]:
        return iter(self.blocksectors)

    @operation
    def to_diagonal(self) -> DiagonalTensorMap:
        """The :class:`DiagonalTensorMap` with these values on its diagonal."""
        return new_container(self._backend, "DiagonalTensorMap", self._space, self._data, mixing_of(self))

    @operation
    def __pow__(self, p: Any) -> SectorVector:
        return (self.to_diagonal() ** p).diag()

    @operation
    def log(self) -> SectorVector:
        """The natural logarithm of each value. That of 0 is minus infinity, and has no derivative."""
        return self.to_diagonal().log().diag()

    @operation
    def entropy(self) -> Array:
        """The entanglement entropy of these singular values, as :func:`entropy` defines it."""
        return self.to_diagonal().entropy()

    @operation
    def similar(self, dtype: Any = None, *, space: ElementarySpace | None = None) -> SectorVector:
        """A vector of zeros on this one's device, and by default in its ``space`` and ``dtype``."""
        target = self._space if space is None else space
        return type(self)(target, self._zeros(reduced_dim(target), dtype))


@container_class
class DiagonalTensorMap(BlockMap):
    """A map from one leg to itself with diagonal blocks, such as the ``S`` of an SVD.

    It stores only the diagonals, and goes wherever a :class:`TensorMap` does.

    Args:
        index_space: The :class:`ElementarySpace` that is both its codomain and its domain.
        storage: The diagonals back to back in the order of the sectors, ``reduced_dim(index_space)`` values.
    """

    _space_class = ElementarySpace
    _length = staticmethod(reduced_dim)

    def __init__(self, index_space: ElementarySpace, storage: Any) -> None:
        super().__init__(index_space, storage)

    @property
    def index_space(self) -> ElementarySpace:
        """The one leg that is both the codomain and the domain."""
        return self._space

    @property
    @operation
    def space(self) -> HomSpace:
        """The :class:`HomSpace` from ``index_space`` to itself."""
        return _plans.square_space(self._space)

    def _spread(self, values: Array, space: HomSpace, along: str) -> Array:
        return self._backend.move(_plans.spreading(self._space, space, along), values)

    def _mixed(self, data: Array, *mixings: Array | None) -> Self:
        present = [mixing for mixing in mixings if mixing is not None]
        return self._of(self._space, data, sum(present[1:], present[0]) if present else None)

    def _mixing_times(self, values: Array, along: str) -> Array | None:
        """The mixing with its ``"rows"`` or ``"columns"`` scaled."""
        mixing = mixing_of(self)
        return None if mixing is None else mixing * self._spread(values, self.space, along)

    def _in_pairs(self, values: Array) -> tuple[Array, Array]:
        """For each entry of the mixing, the one of ``values`` for its row and the one for its column."""
        constants = self._backend.detach(values)
        return self._spread(constants, self.space, "rows"), self._spread(constants, self.space, "columns")

    def _function(self, results: Array, slopes: Array) -> Self:
        """The map of a function's ``results``, where it has these ``slopes``."""
        if self._mixing is None:
            return self._mixed(results)
        pairs = map(self._in_pairs, (self._data, results, slopes))
        return self._mixed(results, mixing_of(self) * divided_differences(self._backend, *pairs))

    def _turned_mixing(self) -> Array | None:
        mixing = mixing_of(self)
        if mixing is None:
            return None
        return self._backend.move(_plans.turning_blocks(self.space)[1], mixing.conj())

    def _part(self, is_real: bool) -> Self:
        """The real or imaginary part: for the mixing, its Hermitian part or its anti-Hermitian one over i."""
        data = self._data.real if is_real else self._data.imag
        mixing, turned = mixing_of(self), self._turned_mixing()
        if mixing is None:
            return self._with(data)
        return self._with(data, (mixing + turned) / 2 if is_real else (mixing - turned) / 2j)

    def _whole(self) -> Array:
        data = self._spread(self._data, self.space, "diagonal")
        return data if self._mixing is None else data + mixing_of(self)

    @operation
    def to_tensor_map(self) -> TensorMap:
        """The diagonal map as a :class:`TensorMap`, with full blocks."""
        return map_from_whole(self.space, self._whole(), self)

    def _times(self, full: TensorMap, along: str) -> TensorMap:
        """The product with ``full``, whose ``"rows"`` or ``"columns"`` this map scales."""
        if self._mixing is not None:
            return block_product(self, full) if along == "rows" else block_product(full, self)
        own = _plans.square_space(self._space)
        sides = (own, full.space) if along == "rows" else (full.space, own)
        space = _plans.composed_space(*sides)
        return map_from_whole(space, whole_of(full) * self._spread(self._data, space, along), self, full)

    def _preceded_by(self, full: TensorMap) -> TensorMap:
        return self._times(full, "columns")

    def _compose(self, other: Any) -> BlockMap:
        if not isinstance(other, DiagonalTensorMap):
            return self._times(other.to_tensor_map(), "rows")
        _plans.composed_space(self.space, other.space)
        ours, theirs = self._data, data_of(other)
        return self._mixed(
            ours * theirs, self._mixing_times(theirs, "columns"), other._mixing_times(ours, "rows")
        )

    @operation
    def diag(self) -> SectorVector:
        """The diagonal of each block, as a :class:`SectorVector`."""
        return new_container(self._backend, "SectorVector", self._space, self._data, mixing_of(self))

    @operation
    def is_diagonal(self) -> Array:
        """True, as a 0-d array."""
        return (self._data[..., :0] == 0).all(-1)

    @operation
    def adjoint(self) -> Self:
        """The diagonal map of the complex conjugates."""
        return self._mixed(self._backend.conj(self._data), self._turned_mixing())

    def _inverse_from(self, inverted: Array) -> Self:
        """The map of these reciprocals. Their slope is applied as two factors, lest it leave range."""
        halfway = self._mixed(inverted, self._mixing_times(-inverted, "rows"))
        return self._mixed(inverted, halfway._mixing_times(inverted, "columns"))

    @operation
    def inverse(self) -> Self:
        """The diagonal map of the reciprocals. A zero gives an infinity or NaN."""
        return self._inverse_from(self._backend.quotient(1, self._data))

    @operation
    def pseudoinverse(self, *, atol: float = 0.0, rtol: float | None = None) -> Self:
        """The diagonal map of the reciprocals, with 0 for a modulus up to ``max(atol, rtol * largest)``.

        By default ``rtol`` is 10 eps times the largest degeneracy.
        """
        inverted = pseudoinverted(self, self._data, atol, rtol, self._backend.largest(self._data))
        inverse = self._inverse_from(inverted)
        if self._mixing is None:
            return inverse
        # The mixing may also couple a value that is inverted to one that is not.
        (first, second), (over_first, over_second) = self._in_pairs(self._data), self._in_pairs(inverted)
        over_gaps = self._backend.reciprocal(first - second, (over_first == 0) != (over_second == 0))
        across = mixing_of(self) * over_gaps * (over_first - over_second)
        return self._mixed(inverted, mixing_of(inverse), across)

    @operation
    def exp(self) -> Self:
        """The diagonal map of the exponentials."""
        powers = self._backend.xp.exp(self._data)
        return self._function(powers, powers)

    @operation
    def sqrt(self) -> Self:
        """The diagonal map of the square roots. The derivative at 0 is taken as 0."""
        roots, slopes = root_and_slope(self._backend, self._data)
        return self._function(roots, slopes)

    @operation
    def tr(self) -> Array:
        """The trace: that of the dense matrix, with no fermionic sign."""
        if self._mixing is not None:  # It is as large as the full blocks, and has entries on their diagonals.
            return self.to_tensor_map().tr()
        return weighted(self, 1).sum(-1)

    trace = tr

    def _exponent(self, p: Any) -> Any:
        """``p`` as an int if it is a whole number, so that negative values have that power too."""
        backend = self._backend
        p = p[()] if isinstance(p, np.ndarray) else p
        is_number = isinstance(p, (numbers.Real, *backend.symbolic_numbers))
        if is_number:
            number = float(p)
            return int(number) if number.is_integer() and abs(number) < 2**31 else number
        if backend.is_array(p) and p.ndim == 0 and not backend.is_complex(p):
            return backend.cast(p, self._data.real.dtype)
        raise TypeError(f"**: the exponent must be a real number or a real 0-d array, got {p!r}.")

    @operation
    def __pow__(self, p: Any) -> Self:
        powers, slopes = power_and_slope(self._backend, self._data, self._exponent(p))
        return self._function(powers, slopes)

    @operation
    def log(self) -> Self:
        """The diagonal map of the natural logarithms. That of 0 is minus infinity, and has no derivative."""
        logarithms, slopes = log_and_slope(self._backend, self._data)
        return self._function(logarithms, slopes)

    @operation
    def entropy(self) -> Array:
        """The entanglement entropy of these singular values, as :func:`entropy` defines it."""
        # A symmetric function of the values needs no mixing.
        amplitudes = data_of(self._with(self._data).normalize())
        return weighted(self._with(entropy_terms(self._backend, amplitudes)), 1).sum(-1)
