"""Where the blocks and subblocks of a map lie in its packed array."""

import math
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np

from torch_tensor0.ops._caches import cached
from torch_tensor0.ops._library import native
from torch_tensor0.tensor._compiling import operation
from torch_tensor0.tensor._planning._trees import FusionTree, TreePair, skeleton_of, tree_pairs
from torch_tensor0.tensor._spaces._hom import HomSpace, as_hom
from torch_tensor0.tensor._spaces._vector_spaces import (
    MAX_SIZE,
    ElementarySpace,
    fusion_of,
)
from torch_tensor0.tensor._symmetry._sectors import Label, as_label, dual_label, is_abelian


class Block(NamedTuple):
    """Where the row-major matrix of one coupled sector lies in a packed array."""

    offset: int
    rows: int
    columns: int


class Structure:
    """The blocks of a packed array, and its length. Most spaces of a network never list their blocks."""

    __slots__ = ("_blocks", "packing", "size")

    def __init__(self, packing: "native.Packing") -> None:
        self.packing, self.size = packing, packing.size
        self._blocks: dict[Label, Block] | None = None

    @property
    def blocks(self) -> dict[Label, Block]:
        if self._blocks is None:
            labels, places = self.packing.blocks()
            self._blocks = dict(zip(labels, starmap(Block, places), strict=True))
        return self._blocks

    def __sizeof__(self) -> int:
        return self.packing.__sizeof__() + 300 * len(self.packing)


@cached
def structure_of(space: HomSpace) -> Structure:
    structure = Structure(native.Packing(fusion_of(space.codomain), fusion_of(space.domain)))
    if structure.size > MAX_SIZE:
        raise ValueError(
            f"A TensorMap of {space!r} packs into {structure.size} values or more, and the limit is 2^48. "
            "Use smaller spaces."
        )
    return structure


def shapes_of(space: HomSpace) -> list[tuple[int, ...]]:
    """The rows and the columns of each block."""
    return [block[1:] for block in structure_of(space).blocks.values()]


@operation
def storage_dim(value: HomSpace) -> int:
    """The length of the packed array of a map in the space ``value``: the total size of its blocks."""
    return structure_of(as_hom("storage_dim", value)).size


@cached
def segments_of(space: ElementarySpace) -> dict[Label, slice]:
    """Where each sector lies in a vector of one value for each degeneracy index."""
    segments, start = {}, 0
    for label, count in space.sectors:
        segments[label] = slice(start, start := start + count)
    return segments


class Subblocks(NamedTuple):
    """The rectangle of each pair of trees, with an axis for each leg."""

    offsets: np.ndarray
    shapes: np.ndarray
    strides: np.ndarray


@cached
def subblocks_of(space: HomSpace) -> Subblocks:
    """The subblocks of a packed array, in the order of ``tree_pairs``."""
    table = structure_of(space).packing.subblocks()
    return Subblocks(table[:, 0], table[:, 1 : 1 + space.numind], table[:, 1 + space.numind :])


@cached
def _pairs_by_labels(skeleton: HomSpace) -> dict[tuple[Label, ...], TreePair]:
    """Each pair of trees by the visible labels of its legs, which fix it if the sectors are abelian."""
    return {
        (*row.uncoupled, *[dual_label(skeleton.sector_spec, c) for c in column.uncoupled]): (row, column)
        for row, column in tree_pairs(skeleton)
    }


class SubblockPlace(NamedTuple):
    """The rectangle of one pair of trees inside its block, and its shape with an axis for each leg."""

    coupled: Label
    rows: slice
    columns: slice
    shape: list[int]


def find_subblock(space: HomSpace, key: Any) -> SubblockPlace:
    """Where the subblock lies whose ``key`` is a pair of trees, or the visible label of each leg."""
    skeleton = skeleton_of(space)
    pair: Any = tuple(key) if isinstance(key, (tuple, list)) else (key,)
    if not (pair and isinstance(pair[0], FusionTree)):
        if not is_abelian(space.sector_spec):
            raise TypeError(
                f"subblock: with {space.sector_spec!r}, labels such as {key!r} do not fix one. Pass a pair "
                "from fusiontrees."
            )
        sectors = (key,) if space.numind == 1 and len(pair) != 1 else pair
        labels = tuple(as_label("subblock", space.sector_spec, sector) for sector in sectors)
        pair = _pairs_by_labels(skeleton).get(labels, ())
    if pair not in tree_pairs(skeleton):
        raise KeyError(f"subblock: {space!r} has no subblock {key!r}. See fusiontrees.")
    number, coupled = tree_pairs(skeleton)[pair], pair[0].coupled
    subblocks, block = subblocks_of(space), structure_of(space).blocks[coupled]
    row, column = divmod(int(subblocks.offsets[number]) - block.offset, block.columns)
    shape = subblocks.shapes[number].tolist()
    height, width = math.prod(shape[: space.numout]), math.prod(shape[space.numout :])
    return SubblockPlace(coupled, slice(row, row + height), slice(column, column + width), shape)
