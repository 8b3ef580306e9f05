"""Where the blocks and subblocks of a map lie in its packed array."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from torch_tensor0.tensor._hom import HomSpace
from torch_tensor0.tensor._sectors import Label
from torch_tensor0.tensor._spaces import ProductSpace
from torch_tensor0.tensor._trees import FusionTree, block_trees, skeleton_of


class Block(NamedTuple):
    """A row-major matrix."""

    offset: int
    rows: int
    columns: int


class Subblock(NamedTuple):
    """The rectangle of one pair of trees, with an axis for each leg."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class Structure(NamedTuple):
    blocks: dict[Label, Block]
    subblocks: list[Subblock]  # In the order of the pairs of trees.
    size: int


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _stacked(side: ProductSpace, trees: list[FusionTree]) -> tuple[list[Subblock], int]:
    """The trees along one side of a block, and its length."""
    tables, pieces, length = [dict(factor.sectors) for factor in side], [], 0
    for tree in trees:
        shape = tuple(table[label] for table, label in zip(tables, tree.uncoupled, strict=True))
        pieces.append(Subblock(shape, row_major(shape), length))
        length += math.prod(shape)
    return pieces, length


@lru_cache(maxsize=512)
def structure_of(space: HomSpace) -> Structure:
    blocks, subblocks, size = {}, list[Subblock](), 0
    for coupled, row_trees, column_trees in block_trees(skeleton_of(space)):
        (rows, height), (columns, width) = (
            _stacked(space.codomain, row_trees),
            _stacked(space.domain, column_trees),
        )
        blocks[coupled] = Block(size, height, width)
        for row in rows:
            strides, start = tuple(stride * width for stride in row.strides), size + row.offset * width
            subblocks += [
                Subblock(row.shape + c.shape, strides + c.strides, start + c.offset) for c in columns
            ]
        size += height * width
    return Structure(blocks, subblocks, size)


def storage_dim(value: HomSpace) -> int:
    """The length of the packed array."""
    if not isinstance(value, HomSpace):
        raise TypeError(f"Expected a space of maps, got {value!r}. Make one with hom(codomain, domain).")
    return structure_of(value).size
