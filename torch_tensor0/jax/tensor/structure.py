"""Spaces, and where the blocks of a map lie in its packed array, as in Tensor0's module of this name."""

from dataclasses import dataclass
from typing import Any

from torch_tensor0.ops._arguments import as_int_within
from torch_tensor0.tensor import (
    ComplexSpace,
    FusionTree,
    HomSpace,
    SectorDict,
    SectorType,
    Vect,
    dim,
    direct_sum,
    fuse,
    hom,
    infimum,
    is_epimorphic,
    is_isomorphic,
    is_monomorphic,
    reduced_dim,
    sector_spec,
    space,
    storage_dim,
    supremum,
    unit_space,
    zero_space,
)
from torch_tensor0.tensor._planning._structure import structure_of, subblocks_of
from torch_tensor0.tensor._planning._trees import TreePair, skeleton_of, tree_pairs
from torch_tensor0.tensor._spaces._hom import as_hom
from torch_tensor0.tensor._symmetry._sectors import Label, as_label

__all__ = [
    "BlockStructure",
    "ComplexSpace",
    "DegeneracyStructure",
    "SectorDict",
    "SectorStructure",
    "SectorType",
    "SubblockStructure",
    "Vect",
    "dim",
    "direct_sum",
    "fuse",
    "get_blockstructure",
    "get_degeneracystructure",
    "get_sectorstructure",
    "hom",
    "infimum",
    "is_epimorphic",
    "is_isomorphic",
    "is_monomorphic",
    "reduced_dim",
    "sector_spec",
    "space",
    "storage_dim",
    "supremum",
    "unit_space",
    "zero_space",
]


def _entry(caller: str, entries: tuple[Any, ...], index: int) -> Any:
    place = as_int_within(f"{caller}: index", index, 0, 2**63)
    return entries[place] if place < len(entries) else None


class _Keyed:
    @property
    def static_key(self) -> Any:
        """A hashable value that identifies this structure: the structure itself, which is immutable."""
        return self


@dataclass(frozen=True)
class BlockStructure(_Keyed):
    """A row-major block of ``row_dim`` by ``col_dim`` values, at ``start:stop`` in the packed array."""

    row_dim: int
    col_dim: int
    start: int
    stop: int


@dataclass(frozen=True)
class SubblockStructure(_Keyed):
    """The subblock of a pair of fusion trees, as a strided view of the packed array with an axis per leg."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


@dataclass(frozen=True)
class DegeneracyStructure(_Keyed):
    """The length of a packed array, and its blocks and subblocks in the order of storage."""

    total_dim: int
    blockstructure: tuple[BlockStructure, ...]
    subblockstructure: tuple[SubblockStructure, ...]

    def subblock_at(self, index: int) -> SubblockStructure | None:
        """The subblock with the number ``index``, or None past the last."""
        return _entry("subblock_at", self.subblockstructure, index)


@dataclass(frozen=True)
class SectorStructure(_Keyed):
    """The sectors and fusion trees of a space of maps, which do not depend on its degeneracies."""

    _skeleton: HomSpace
    blocksectors: tuple[Label, ...]
    fusiontree_pairs: tuple[TreePair, ...]

    @property
    def fusiontree_pair_count(self) -> int:
        """The number of pairs of a row tree and a column tree, and so of subblocks."""
        return len(self.fusiontree_pairs)

    def blocksector_index(self, sector: Any) -> int | None:
        """The number of the block of ``sector``, or None if there is none."""
        label = as_label("blocksector_index", self._skeleton.sector_spec, sector)
        return self.blocksectors.index(label) if label in self.blocksectors else None

    def fusiontree_pair_at(self, index: int) -> TreePair | None:
        """The pair of trees with the number ``index``, or None past the last."""
        return _entry("fusiontree_pair_at", self.fusiontree_pairs, index)

    def fusiontree_pair_index(self, row: FusionTree, col: FusionTree) -> int | None:
        """The number of the subblock of these two trees, or None if there is none."""
        return tree_pairs(self._skeleton).get((row, col))


def get_blockstructure(space: HomSpace) -> SectorDict:
    """The :class:`BlockStructure` of each block of a map in ``space``, by label."""
    blocks = structure_of(as_hom("get_blockstructure", space)).blocks
    return SectorDict(
        (coupled, BlockStructure(rows, columns, offset, offset + rows * columns))
        for coupled, (offset, rows, columns) in blocks.items()
    )


def get_degeneracystructure(space: HomSpace) -> DegeneracyStructure:
    """The :class:`DegeneracyStructure` of a map in ``space``."""
    offsets, shapes, strides = subblocks_of(as_hom("get_degeneracystructure", space))
    subblocks = [
        SubblockStructure(tuple(sizes), tuple(steps), offset)
        for sizes, steps, offset in zip(shapes.tolist(), strides.tolist(), offsets.tolist(), strict=True)
    ]
    blocks = get_blockstructure(space).values()
    return DegeneracyStructure(storage_dim(space), tuple(blocks), tuple(subblocks))


def get_sectorstructure(space: HomSpace) -> SectorStructure:
    """The :class:`SectorStructure` of a map in ``space``."""
    skeleton = skeleton_of(as_hom("get_sectorstructure", space))
    return SectorStructure(skeleton, tuple(structure_of(skeleton).blocks), tuple(tree_pairs(skeleton)))
