"""The containers of one value for each degeneracy index of a space."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Self

from torch_tensor0.tensor._backends._backend import Array
from torch_tensor0.tensor._backends._square_root import root_and_slope
from torch_tensor0.tensor._compiling import operation
from torch_tensor0.tensor._maps._block_vector import BlockMap
from torch_tensor0.tensor._maps._packed import Packed, SectorDict, container
from torch_tensor0.tensor._maps._tensor_map import TensorMap
from torch_tensor0.tensor._planning import _plans
from torch_tensor0.tensor._planning._structure import segments_of
from torch_tensor0.tensor._spaces._hom import HomSpace
from torch_tensor0.tensor._spaces._vector_spaces import ElementarySpace, Table, labels_of, reduced_dim
from torch_tensor0.tensor._symmetry._sectors import Label, SectorType, as_label


@container
class SectorVector(Packed):
    """A vector for each sector of ``space``, in the order of its sectors, such as singular values."""

    _space_class = ElementarySpace
    _length = staticmethod(reduced_dim)

    @property
    def sector_type(self) -> SectorType:
        return self._space.sector_spec

    @property
    def sectors(self) -> Table:
        return self._space.sectors

    @property
    def blocksectors(self) -> tuple[Label, ...]:
        return labels_of(self._space)

    @property
    def structure(self) -> SectorDict:
        """The slice of the packed array that each sector has."""
        return SectorDict(segments_of(self._space))

    def keys(self) -> tuple[Label, ...]:
        return self.blocksectors

    @operation
    def values(self) -> tuple[Array, ...]:
        return tuple(self._data[..., segment] for segment in segments_of(self._space).values())

    def pairs(self) -> tuple[tuple[Label, Array], ...]:
        return tuple(zip(self.keys(), self.values(), strict=True))

    blocks = pairs

    @operation
    def hasblock(self, coupled: Any) -> bool:
        return as_label("hasblock", self.sector_type, coupled) in segments_of(self._space)

    @operation
    def block(self, coupled: Any) -> Array:
        if not self.hasblock(coupled):
            raise KeyError(f"There is no sector {coupled!r}. The sectors are {self.blocksectors}.")
        return self._data[..., segments_of(self._space)[as_label("block", self.sector_type, coupled)]]

    def get(self, coupled: Any, default: Any = None) -> Any:
        return self.block(coupled) if self.hasblock(coupled) else default

    __getitem__, __contains__ = block, hasblock

    def __iter__(self) -> Iterator[Label]:
        return iter(self.blocksectors)

    @operation
    def to_diagonal(self) -> DiagonalTensorMap:
        return self._make("DiagonalTensorMap", self._space, self._data, self._zero_mixing())

    @operation
    def similar(self, dtype: Any = None, *, space: ElementarySpace | None = None) -> SectorVector:
        """Zeros, by default in this space and dtype, on this device."""
        target = self._space if space is None else space
        return type(self)(target, self._zeros(reduced_dim(target), dtype))


@container
class DiagonalTensorMap(BlockMap):
    """A map from ``index_space`` to itself with diagonal blocks.

    ``storage`` runs over its sectors in order.
    """

    _space_class = ElementarySpace
    _length = staticmethod(reduced_dim)

    def __init__(self, index_space: ElementarySpace, storage: Any) -> None:
        super().__init__(index_space, storage)

    @property
    def index_space(self) -> ElementarySpace:
        return self._space

    @property
    @operation
    def space(self) -> HomSpace:
        return _plans.square_space(self._space)

    def _spread(self, values: Array, space: HomSpace, along: str) -> Array:
        return self._backend.move(_plans.spreading(self._space, space, along), values)

    def _mixed(self, data: Array, *mixings: Array | None) -> Self:
        present = [mixing for mixing in mixings if mixing is not None]
        return self._of(self._space, data, sum(present[1:], present[0]) if present else None)

    def _mixing_times(self, values: Array) -> Array | None:
        """It couples only equal values, so scaling its rows and scaling its columns are the same."""
        mixing = self._zero_mixing()
        return None if mixing is None else mixing * self._spread(values, self.space, "rows")

    def _turned_mixing(self) -> Array | None:
        mixing = self._zero_mixing()
        return (
            None
            if mixing is None
            else self._backend.move(_plans.turning_blocks(self.space)[1], mixing.conj())
        )

    def _part(self, is_real: bool) -> Self:
        """As functions of a matrix, these are its Hermitian part and its anti-Hermitian one over i."""
        data = self._data.real if is_real else self._data.imag
        mixing, turned = self._zero_mixing(), self._turned_mixing()
        if mixing is None:
            return self._with(data)
        return self._with(data, (mixing + turned) / 2 if is_real else (mixing - turned) / 2j)

    def _whole(self) -> Array:
        data = self._spread(self._data, self.space, "diagonal")
        return data if self._mixing is None else data + self._zero_mixing()

    @operation
    def to_tensor_map(self) -> TensorMap:
        return self._result(self.space, self._whole())

    def _times(self, full: TensorMap, along: str) -> TensorMap:
        """Composed with ``full``, whose ``"rows"`` or ``"columns"`` it scales."""
        first, second = (self, full) if along == "rows" else (full, self)
        if self._mixing is not None:
            space, products = _plans.composing(first.space, second.space)
            return self._result(
                space, self._backend.multiply(products, first._whole(), second._whole()), full
            )
        space = _plans.composed_space(first.space, second.space)
        return self._result(space, full._whole() * self._spread(self._data, space, along), full)

    def _compose(self, other: BlockMap) -> BlockMap:
        if not isinstance(other, DiagonalTensorMap):
            return self._times(other.to_tensor_map(), "rows")
        _plans.composed_space(self.space, other.space)
        return self._mixed(
            self._data * other._data, self._mixing_times(other._data), other._mixing_times(self._data)
        )

    @operation
    def diag(self) -> SectorVector:
        return self._make("SectorVector", self._space, self._data, self._zero_mixing())

    @operation
    def is_diagonal(self) -> Array:
        return (self._data[..., :0] == 0).all(-1)

    @operation
    def adjoint(self) -> Self:
        return self._mixed(self._backend.conj(self._data), self._turned_mixing())

    def _inverse_from(self, inverted: Array) -> Self:
        """The slope is applied as two factors, since their product may be out of range."""
        halfway = self._mixed(inverted, self._mixing_times(-inverted))
        return self._mixed(inverted, halfway._mixing_times(inverted))

    @operation
    def inverse(self) -> Self:
        inverted = self._backend.quotient(1, self._data)
        return self._inverse_from(inverted)

    @operation
    def pseudoinverse(self, *, atol: float = 0.0, rtol: float | None = None) -> Self:
        inverted = self._inverted(self._data, atol, rtol, self._backend.largest(self._data))
        return self._inverse_from(inverted)

    @operation
    def exp(self) -> Self:
        powers = self._backend.xp.exp(self._data)
        return self._mixed(powers, self._mixing_times(powers))

    @operation
    def sqrt(self) -> Self:
        """Entry by entry. The derivative at 0 is taken as 0."""
        roots, slopes = root_and_slope(self._backend, self._data)
        return self._mixed(roots, self._mixing_times(slopes))
