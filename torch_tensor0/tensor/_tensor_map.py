"""A symmetric tensor: a space of maps, and the packed array of its blocks."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from torch_tensor0.ops._arguments import as_int_within
from torch_tensor0.ops._device import DeviceLike
from torch_tensor0.tensor import _backend, _plans
from torch_tensor0.tensor._hom import HomSpace
from torch_tensor0.tensor._recoupling import planar_order
from torch_tensor0.tensor._sectors import SU2, Label
from torch_tensor0.tensor._spaces import ProductSpace
from torch_tensor0.tensor._structure import storage_dim, structure_of
from torch_tensor0.tensor._trees import TreePair, skeleton_of, tree_pairs

Legs = int | Iterable[int]
Permutation = tuple[Iterable[int], Iterable[int]]


class VectorStorage(NamedTuple):
    """The packed array."""

    data: Tensor


class TensorMap:
    """A map from ``space.domain`` to ``space.codomain`` that commutes with a symmetry.

    See docs/tensors.md.
    """

    def __init__(self, space: HomSpace, storage: Any) -> None:
        size, data = (
            storage_dim(space),
            _backend.as_array(storage.data if isinstance(storage, VectorStorage) else storage),
        )
        if data.shape != (size,):
            raise ValueError(
                f"TensorMap: storage has shape {tuple(data.shape)}, but {space!r} packs into ({size},). "
                "For a dense array, use from_dense."
            )
        self.space, self.storage = space, VectorStorage(data)

    @classmethod
    def zeros(cls, space: HomSpace, dtype: Any = None, *, device: DeviceLike | None = None) -> TensorMap:
        return cls(space, _backend.filled(storage_dim(space), 0.0, dtype, device))

    @classmethod
    def ones(cls, space: HomSpace, dtype: Any = None, *, device: DeviceLike | None = None) -> TensorMap:
        """With 1 in every entry of the packed array."""
        return cls(space, _backend.filled(storage_dim(space), 1.0, dtype, device))

    @classmethod
    def from_dense(
        cls, space: HomSpace, data: Any, *, tol: float | None = None, device: DeviceLike | None = None
    ) -> TensorMap:
        """``data`` has an axis for each leg, or is the matrix of the map. It must be symmetric to ``tol``."""
        dense, dims = _backend.as_array(data, device=device), space.dims
        if dense.shape not in (dims, (math.prod(dims[: space.numout]), math.prod(dims[space.numout :]))):
            raise ValueError(
                f"from_dense: data has shape {tuple(dense.shape)}, but the legs have the lengths {dims}."
            )
        tensor = cls(space, _backend.apply_plan(_plans.expanding(space, True), dense.reshape(-1)))
        if not _backend.is_close(tensor.to_dense(), dense.reshape(dims), tol):
            raise ValueError(
                f"from_dense: data is not symmetric under {space!r}. "
                "Check its order of sectors, or raise tol."
            )
        return tensor

    @property
    def dtype(self) -> Any:
        return self.storage.data.dtype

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
    def dims(self) -> tuple[int, ...]:
        return self.space.dims

    @property
    def blocksectors(self) -> tuple[Label, ...]:
        return tuple(structure_of(self.space).blocks)

    @property
    def fusiontrees(self) -> tuple[TreePair, ...]:
        return tuple(tree_pairs(skeleton_of(self.space)))

    def hasblock(self, coupled: Any) -> bool:
        return self.space.sector_spec._label(coupled) in structure_of(self.space).blocks

    def block(self, coupled: Any) -> Tensor:
        """The matrix of one coupled sector, as a view."""
        if not self.hasblock(coupled):
            raise KeyError(f"There is no block {coupled!r}. The blocks are {self.blocksectors}.")
        offset, rows, columns = structure_of(self.space).blocks[self.space.sector_spec._label(coupled)]
        return self.storage.data[offset : offset + rows * columns].reshape(rows, columns)

    def blocks(self) -> tuple[tuple[Label, Tensor], ...]:
        return tuple((coupled, self.block(coupled)) for coupled in self.blocksectors)

    def to_dense(self) -> Tensor:
        return _backend.apply_plan(_plans.expanding(self.space, False), self.storage.data).reshape(self.dims)

    def permute(self, p: Permutation) -> TensorMap:
        """With the legs ``p[0]`` as its codomain and ``p[1]`` as its domain. Odd legs anticommute."""
        return self._moved(*_plans.permuting(self.space, *self.space._permutation(p), True))

    def braid(self, p: Permutation, levels: Iterable[int]) -> TensorMap:
        """The same as :meth:`permute`, since over and under are alike for every family here."""
        if len(listed := tuple(levels)) != self.numind:
            raise ValueError(
                f"braid: levels must have one entry for each of the {self.numind} legs, got {listed}."
            )
        return self.permute(p)

    def transpose(self, p: Permutation | None = None) -> TensorMap:
        """A permutation in which no legs cross, and so without a sign. By default the sides trade places."""
        out, into = self.space._permutation(
            (self.domainind[::-1], self.codomainind[::-1]) if p is None else p
        )
        old, new = planar_order(self.codomainind, self.domainind), planar_order(out, into)
        if old and all(new != old[turn:] + old[:turn] for turn in range(len(old))):
            raise ValueError(f"transpose: p = {(out, into)} crosses legs. Use permute.")
        return self._moved(*_plans.permuting(self.space, out, into, False))

    def repartition(self, nout: int, nin: int | None = None) -> TensorMap:
        """The transpose with ``nout`` legs in its codomain."""
        split = as_int_within("repartition: nout", nout, 0, self.numind)
        if nin is not None:
            as_int_within("repartition: nin", nin, self.numind - split, self.numind - split)
        legs = planar_order(self.codomainind, self.domainind)
        return self.transpose((legs[:split], legs[split:][::-1]))

    def twist(self, indices: Legs, inv: bool = False) -> TensorMap:
        """Times -1 for each of these legs that is odd. It is its own inverse."""
        return self._moved(self.space, _plans.twisting(self.space, self.space._legs("indices", indices)))

    def flip(self, indices: Legs, inv: bool = False) -> TensorMap:
        """With these legs' spaces flipped. ``inv=True`` undoes it."""
        return self._moved(*_plans.flipping(self.space, self.space._legs("indices", indices), bool(inv)))

    def insertleftunit(self, position: int | None = None, *, dual: bool = False) -> TensorMap:
        return TensorMap(self.space.insert_left_unit(position, dual), self.storage)

    def insertrightunit(self, position: int | None = None, *, dual: bool = False) -> TensorMap:
        return TensorMap(self.space.insert_right_unit(position, dual), self.storage)

    def removeunit(self, index: int) -> TensorMap:
        return TensorMap(self.space.remove_unit(index), self.storage)

    def adjoint(self) -> TensorMap:
        data = _backend.apply_plan(_plans.transposing_blocks(self.space), self.storage.data.conj())
        return TensorMap(HomSpace(self.domain, self.codomain), data)

    def inner(self, other: TensorMap) -> Tensor:
        """That of the dense forms, with this one conjugated."""
        _require_equal("inner", self.space, other.space)
        return _backend.vdot(self._weighted(1.0), other.storage.data)

    def norm(self, p: float = 2) -> Tensor:
        """Each block counts as often as its quantum dimension."""
        if not p > 0:
            raise ValueError(f"norm: p must be above 0, got {p!r}.")
        return _backend.vector_norm(self._weighted(1 / p), p)

    def tr(self) -> Tensor:
        """The trace of the dense matrix, with no fermionic sign."""
        if self.codomain != self.domain:
            raise ValueError(f"tr: the codomain {self.codomain!r} is not the domain {self.domain!r}.")
        return _backend.apply_plan(_plans.tracing(self.space), self.storage.data)[0]

    def __repr__(self) -> str:
        return f"TensorMap({self.space!r}, <{len(self.storage.data)} values of {self.dtype}>)"

    def _moved(self, space: HomSpace, plan: _plans.Plan) -> TensorMap:
        return TensorMap(space, _backend.apply_plan(plan, self.storage.data))

    def _weighted(self, power: float) -> Tensor:
        if not self.space.sector_spec._places(SU2):
            return self.storage.data
        return _backend.apply_plan(_plans.weighting(self.space, power), self.storage.data)


def _require_equal(operation: str, left: HomSpace, right: HomSpace) -> None:
    if left == right:
        return
    if (left.numout, left.numin) == (right.numout, right.numin):
        for leg, (first, second) in enumerate(zip(left, right, strict=True)):
            if first != second:
                raise ValueError(
                    f"{operation}: leg {leg} is {first!r} in one tensor and {second!r} in the other."
                )
    raise ValueError(
        f"{operation}: one tensor is in {left!r} and the other in {right!r}. Permute one to match."
    )
