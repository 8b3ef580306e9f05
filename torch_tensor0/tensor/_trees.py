"""Fusion trees. Nothing here depends on degeneracies, so it outlives a change of bond dimensions."""

from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

from torch_tensor0.tensor._hom import HomSpace
from torch_tensor0.tensor._sectors import Label, SectorType

# The labels of one factor, in the order of its sectors, and whether it is dual.
Leg = tuple[tuple[Label, ...], bool]
_MAX_TREES = 1 << 20


class FusionTree(NamedTuple):
    """Legs labelled ``uncoupled`` fuse from left to right, by way of ``innerlines``, to ``coupled``."""

    uncoupled: tuple[Label, ...]
    coupled: Label
    is_dual: tuple[bool, ...]
    innerlines: tuple[Label, ...]

    @property
    def vertices(self) -> tuple[int, ...]:
        """All 0, as no fusion here has a multiplicity."""
        return (0,) * max(len(self.uncoupled) - 1, 0)


TreePair = tuple[FusionTree, FusionTree]


def component(tree: FusionTree, place: int) -> tuple[tuple[int, ...], tuple[int, ...], tuple[bool, ...]]:
    """One component of the legs' labels, that of what the first 0, 1, 2, ... fuse to, and the flags."""
    lines = (*tree.uncoupled[:1], *tree.innerlines, tree.coupled)[: len(tree.uncoupled)]
    return (
        tuple(label[place] for label in tree.uncoupled),
        (0, *(label[place] for label in lines)),
        tree.is_dual,
    )


class Skeleton(NamedTuple):
    """A space of maps without its degeneracies."""

    family: SectorType
    codomain: tuple[Leg, ...]
    domain: tuple[Leg, ...]


def skeleton_of(space: HomSpace) -> Skeleton:
    legs = tuple((tuple(label for label, _ in factor.sectors), factor.is_dual) for factor in space._factors)
    return Skeleton(space.sector_spec, legs[: space.numout], legs[space.numout :])


def _check_count(count: int) -> None:
    if count > _MAX_TREES:
        raise ValueError(
            f"This space has over {_MAX_TREES} fusion trees. Fuse some legs, or drop some sectors."
        )


@lru_cache(maxsize=512)
def _trees(family: SectorType, legs: tuple[Leg, ...]) -> dict[Label, list[FusionTree]]:
    """By coupled sector. The last label runs slowest, then what the other legs fuse to."""
    if not legs:
        return {family._unit: [FusionTree((), family._unit, (), ())]}
    shorter, (labels, is_dual) = _trees(family, legs[:-1]), legs[-1]
    found: dict[Label, list[FusionTree]] = defaultdict(list)
    lines, count = sorted(shorter, key=family._order), 0
    for label in labels:
        for line in lines:
            inner = (line,) if len(legs) > 2 else ()
            for coupled in family._fuse(line, label):
                _check_count(count := count + len(shorter[line]))
                found[coupled] += [
                    FusionTree(
                        (*tree.uncoupled, label), coupled, (*tree.is_dual, is_dual), tree.innerlines + inner
                    )
                    for tree in shorter[line]
                ]
    return dict(found)


@lru_cache(maxsize=512)
def block_trees(skeleton: Skeleton) -> tuple[tuple[Label, list[FusionTree], list[FusionTree]], ...]:
    """Each sector that both sides fuse to, in order, with the trees of its rows and of its columns."""
    rows, columns = (_trees(skeleton.family, side) for side in (skeleton.codomain, skeleton.domain))
    shared = sorted(rows.keys() & columns.keys(), key=skeleton.family._order)
    _check_count(sum(len(rows[coupled]) * len(columns[coupled]) for coupled in shared))
    return tuple((coupled, rows[coupled], columns[coupled]) for coupled in shared)


def tree_pairs(skeleton: Skeleton) -> list[TreePair]:
    return [(row, column) for _, rows, columns in block_trees(skeleton) for row in rows for column in columns]
