"""Where the blocks and subblocks of a map lie in its packed array."""

import math
from typing import Any, NamedTuple

import numpy as np

from torch_tensor0.tensor._caches import cached
from torch_tensor0.tensor._compiling import operation
from torch_tensor0.tensor._planning._trees import (
    FusionTree,
    Skeleton,
    TreePair,
    Trees,
    pairs_of,
    per_leg,
    skeleton_of,
    tree_pairs,
)
from torch_tensor0.tensor._spaces._hom import HomSpace, as_hom
from torch_tensor0.tensor._spaces._vector_spaces import (
    MAX_SIZE,
    ElementarySpace,
    ProductSpace,
    fused_degeneracies,
)
from torch_tensor0.tensor._symmetry._sectors import Label, as_label, dual_label, spin_places


class Block(NamedTuple):
    """Where the row-major matrix of one coupled sector lies in a packed array."""

    offset: int
    rows: int
    columns: int


class Structure(NamedTuple):
    blocks: dict[Label, Block]
    size: int


@cached
def structure_of(space: HomSpace) -> Structure:
    heights, widths = (
        fused_degeneracies(space.sector_spec, tuple([factor.sectors for factor in side.spaces]))
        for side in (space.codomain, space.domain)
    )
    blocks, size = {}, 0
    for coupled, height in heights.items():
        if coupled in widths:
            blocks[coupled] = Block(size, height, widths[coupled])
            size += height * widths[coupled]
    if size > MAX_SIZE:
        raise ValueError(
            f"A TensorMap of {space!r} packs into {size} values, and the limit is 2^48. Use smaller spaces."
        )
    return Structure(blocks, size)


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


def _stacked(side: ProductSpace, trees: Trees) -> Subblocks:
    """Where each tree of one side lies along the rows, or the columns, of its block."""
    shapes = per_leg([[count for _, count in factor.sectors] for factor in side.spaces], trees.choices)
    spans = np.ones((len(shapes), len(side) + 1), np.int64)
    np.cumprod(shapes[:, ::-1], 1, out=spans[:, 1:])
    starts = np.cumsum(spans[:, -1]) - spans[:, -1]
    return Subblocks(starts - starts[trees.firsts][trees.blocks], shapes, spans[:, -2::-1])


@cached
def subblocks_of(space: HomSpace, is_turned: bool = False) -> Subblocks:
    """The subblocks of a packed array, which with ``is_turned`` holds each block column by column."""
    starts, heights, widths = np.array(list(structure_of(space).blocks.values()), np.int64).reshape(-1, 3).T
    pairs = pairs_of(skeleton_of(space))
    rows, columns = _stacked(space.codomain, pairs.rows), _stacked(space.domain, pairs.columns)
    if is_turned:
        pitch = heights[pairs.columns.blocks]
        columns = Subblocks(columns.offsets * pitch, columns.shapes, columns.strides * pitch[:, None])
    else:
        pitch = widths[pairs.rows.blocks]
        rows = Subblocks(rows.offsets * pitch, rows.shapes, rows.strides * pitch[:, None])
    return Subblocks(
        (starts[pairs.rows.blocks] + rows.offsets)[pairs.row] + columns.offsets[pairs.column],
        np.concatenate([rows.shapes[pairs.row], columns.shapes[pairs.column]], 1),
        np.concatenate([rows.strides[pairs.row], columns.strides[pairs.column]], 1),
    )


@cached
def _pairs_by_labels(skeleton: Skeleton) -> dict[tuple[Label, ...], TreePair]:
    """Each pair of trees by the visible labels of its legs, which fix it if there is no SU(2)."""
    return {
        (*row.uncoupled, *[dual_label(skeleton.sector_type, c) for c in column.uncoupled]): (row, column)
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
        if spin_places(space.sector_spec):
            raise TypeError(
                f"subblock: with SU2, labels such as {key!r} do not fix one. Pass a pair from fusiontrees."
            )
        sectors = (key,) if space.numind == 1 and len(pair) != 1 else pair
        labels = tuple(as_label("subblock", space.sector_spec, sector) for sector in sectors)
        pair = _pairs_by_labels(skeleton).get(labels, ())
    if pair not in tree_pairs(skeleton):
        raise KeyError(f"subblock: {space!r} has no subblock {key!r}. See fusiontrees.")
    number, coupled = tree_pairs(skeleton)[pair], pair[0].coupled
    subblocks, block = subblocks_of(space, False), structure_of(space).blocks[coupled]
    row, column = divmod(int(subblocks.offsets[number]) - block.offset, block.columns)
    shape = subblocks.shapes[number].tolist()
    height, width = math.prod(shape[: space.numout]), math.prod(shape[space.numout :])
    return SubblockPlace(coupled, slice(row, row + height), slice(column, column + width), shape)
