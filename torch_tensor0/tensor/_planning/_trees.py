"""Fusion trees as users see them. Planning keeps them in native code, in csrc/core/symmetry."""

import json
from typing import NamedTuple

from torch_tensor0.ops._caches import cached
from torch_tensor0.ops._library import native
from torch_tensor0.tensor._compiling import portable
from torch_tensor0.tensor._spaces._hom import HomSpace, hom_factors, hom_from_factors
from torch_tensor0.tensor._spaces._vector_spaces import fusion_of, without_degeneracies
from torch_tensor0.tensor._symmetry._sectors import Label

Labels = tuple[Label, ...]


@portable
class FusionTree(NamedTuple):
    """One way for the legs on one side of a map to fuse, from left to right, to a single sector.

    A pair of trees from ``TensorMap.fusiontrees`` is the key of a subblock.

    Attributes:
        uncoupled: The label of each leg.
        coupled: The sector that they fuse to.
        is_dual: Whether each leg is a dual space.
        innerlines: What the first two legs fuse to, the first three, and so on, short of ``coupled``.
        copies: The ``vertices``, or nothing if they are all 0.
    """

    uncoupled: Labels
    coupled: Label
    is_dual: tuple[bool, ...]
    innerlines: Labels
    copies: tuple[int, ...] = ()

    @property
    def vertices(self) -> tuple[int, ...]:
        """The multiplicity index of each fusion: which copy of its sector it gives, counted from 0."""
        return self.copies or (0,) * max(len(self.uncoupled) - 1, 0)

    @property
    def static_key(self) -> str:
        """The JSON text that identifies this tree. Equal trees have equal texts."""
        return json.dumps(self)


TreePair = tuple[FusionTree, FusionTree]


@cached
def skeleton_of(space: HomSpace) -> HomSpace:
    """``space`` with every degeneracy 1. It has the same trees, and outlives a change of bond dimensions."""
    factors = [without_degeneracies(factor) for factor in hom_factors(space)]
    return hom_from_factors(space.sector_spec, factors, space.numout)


@cached
def tree_pairs(skeleton: HomSpace) -> dict[TreePair, int]:
    """Each pair of a row tree and a column tree, with its number in the order in which they are stored."""
    sides = skeleton.codomain, skeleton.domain
    above, below, pairs = native.Packing(*map(fusion_of, sides)).trees()
    flags = [tuple([factor.is_dual for factor in side]) for side in sides]
    rows, columns = (
        [
            FusionTree(uncoupled, lines[-1], is_dual, lines[2:-1], copies[1:] if any(copies) else ())
            for uncoupled, lines, copies in trees
        ]
        for trees, is_dual in zip((above, below), flags, strict=True)
    )
    return {(rows[row], columns[column]): number for number, (row, column) in enumerate(pairs)}
