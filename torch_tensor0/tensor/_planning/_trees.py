"""Fusion trees, as arrays.

Nothing here depends on degeneracies, so it outlives a change of bond dimensions.
"""

from typing import NamedTuple

import numpy as np

from torch_tensor0.tensor._caches import cached
from torch_tensor0.tensor._compiling import portable
from torch_tensor0.tensor._spaces._hom import HomSpace, hom_factors
from torch_tensor0.tensor._spaces._vector_spaces import check_fusions, labels_of
from torch_tensor0.tensor._symmetry._sectors import (
    Label,
    SectorType,
    fused_labels,
    sorted_labels,
    spin_places,
    unit_label,
)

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
    """

    uncoupled: Labels
    coupled: Label
    is_dual: tuple[bool, ...]
    innerlines: Labels

    @property
    def vertices(self) -> tuple[int, ...]:
        """The multiplicity index of each fusion. All are 0, as no sector type has multiplicities."""
        return (0,) * max(len(self.uncoupled) - 1, 0)


TreePair = tuple[FusionTree, FusionTree]


class Skeleton(NamedTuple):
    """A space of maps without its degeneracies."""

    sector_type: SectorType
    numout: int
    labels: tuple[Labels, ...]  # Of each factor, in the order of its sectors.
    is_dual: tuple[bool, ...]


def skeleton_of(space: HomSpace) -> Skeleton:
    factors = hom_factors(space)
    labels = tuple([labels_of(factor) for factor in factors])
    flags = tuple([factor.is_dual for factor in factors])
    return Skeleton(space.sector_spec, space.numout, labels, flags)


class _Level(NamedTuple):
    """All trees of some legs, numbered by coupled sector and then in their order, without listing them.

    They come in runs that share the last leg's label and what the other legs fuse to.
    """

    sectors: dict[Label, range]
    run_starts: np.ndarray
    runs: np.ndarray  # For each: the choice of label, a number less that of its shorter tree, and its spins.


@cached
def _level(sector_type: SectorType, legs: tuple[Labels, ...]) -> _Level:
    if not legs:
        return _Level({unit_label(sector_type): range(1)}, np.empty(0), np.empty(0))
    shorter = _level(sector_type, legs[:-1]).sectors
    found: dict[Label, list[tuple[int, range]]] = {}
    check_fusions(len(shorter) * len(legs[-1]))
    for choice, label in enumerate(legs[-1]):
        for line, trees in shorter.items():
            for coupled in fused_labels(sector_type, line, label):
                found.setdefault(coupled, []).append((choice, trees))
    sectors, runs, count = {}, [], 0
    for coupled in sorted_labels(sector_type, found):
        first, spins = count, [coupled[place] for place in spin_places(sector_type)]
        for choice, trees in found[coupled]:
            runs.append((count, choice, count - trees.start, *spins))
            count += trees.stop - trees.start
        sectors[coupled] = range(first, count)
    check_fusions(count >> 40)
    table = np.array(runs, np.int64).reshape(-1, 3 + len(spin_places(sector_type)))
    return _Level(sectors, table[:, 0].copy(), table[:, 1:])


class Trees(NamedTuple):
    """The trees of one side of a map, block by block."""

    choices: np.ndarray  # (tree, leg): the place of the leg's label among its sectors.
    chains: np.ndarray  # (SU2 component, tree, k): what the first k legs fuse to.
    blocks: np.ndarray  # The block of each tree.
    firsts: np.ndarray  # The first tree of each block.


def _ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The integers of the ranges with these starts and lengths, one range after another."""
    return np.repeat(starts - np.cumsum(lengths) + lengths, lengths) + np.arange(lengths.sum())


def _trees(sector_type: SectorType, legs: tuple[Labels, ...], wanted: list[range]) -> Trees:
    counts = np.array([len(trees) for trees in wanted], np.int64)
    numbers = _ranges(np.array([trees.start for trees in wanted], np.int64), counts)
    choices = np.empty((len(numbers), len(legs)), np.int64)
    chains = np.zeros((len(spin_places(sector_type)), len(numbers), len(legs) + 1), np.int64)
    for leg in reversed(range(len(legs))):
        level = _level(sector_type, legs[: leg + 1])
        runs = level.runs[level.run_starts.searchsorted(numbers, "right") - 1]
        choices[:, leg], chains[:, :, leg + 1], numbers = runs[:, 0], runs[:, 2:].T, numbers - runs[:, 1]
    return Trees(choices, chains, np.repeat(np.arange(len(wanted)), counts), np.cumsum(counts) - counts)


class Pairs(NamedTuple):
    """The pairs of trees of a map, in their order."""

    sectors: list[Label]
    rows: Trees
    columns: Trees
    row: np.ndarray  # The row tree of each pair.
    column: np.ndarray

    @property
    def choices(self) -> np.ndarray:
        return np.concatenate([self.rows.choices[self.row], self.columns.choices[self.column]], 1)

    @property
    def chains(self) -> tuple[np.ndarray, np.ndarray]:
        return self.rows.chains[:, self.row], self.columns.chains[:, self.column]


@cached
def pairs_of(skeleton: Skeleton) -> Pairs:
    sector_type = skeleton.sector_type
    sides = skeleton.labels[: skeleton.numout], skeleton.labels[skeleton.numout :]
    above, below = (_level(sector_type, side).sectors for side in sides)
    shared = [coupled for coupled in above if coupled in below]
    check_fusions(sum(len(above[coupled]) * len(below[coupled]) for coupled in shared))
    rows = _trees(sector_type, sides[0], [above[coupled] for coupled in shared])
    columns = _trees(sector_type, sides[1], [below[coupled] for coupled in shared])
    widths = np.bincount(columns.blocks, minlength=len(shared))[rows.blocks]
    row = np.repeat(np.arange(len(widths)), widths)
    return Pairs(shared, rows, columns, row, _ranges(columns.firsts[rows.blocks], widths))


def _spelt_out(skeleton: Skeleton, trees: Trees, legs: slice) -> list[FusionTree]:
    sector_type = skeleton.sector_type
    places = spin_places(sector_type)
    found = []
    for choices, chains in zip(trees.choices.tolist(), trees.chains.transpose(1, 2, 0).tolist(), strict=True):
        uncoupled = tuple(
            labels[choice] for labels, choice in zip(skeleton.labels[legs], choices, strict=True)
        )
        lines = [unit_label(sector_type)]
        for label, spins in zip(uncoupled, chains[1:], strict=True):
            options = fused_labels(sector_type, lines[-1], label)
            lines.append(next(line for line in options if [line[place] for place in places] == spins))
        found.append(FusionTree(uncoupled, lines[-1], skeleton.is_dual[legs], tuple(lines[2:-1])))
    return found


@cached
def tree_pairs(skeleton: Skeleton) -> dict[TreePair, int]:
    """Each pair of a row tree and a column tree, with its number in the order of ``pairs_of``."""
    pairs = pairs_of(skeleton)
    rows = _spelt_out(skeleton, pairs.rows, slice(skeleton.numout))
    columns = _spelt_out(skeleton, pairs.columns, slice(skeleton.numout, None))
    listed = zip(pairs.row.tolist(), pairs.column.tolist(), strict=True)
    return {(rows[row], columns[column]): number for number, (row, column) in enumerate(listed)}


def per_leg(values: list[list[int]], choices: np.ndarray) -> np.ndarray:
    """``values[leg][choice]`` for each entry of ``choices``."""
    starts = np.cumsum([0, *map(len, values)])[:-1]
    return np.array([value for leg in values for value in leg], np.int64)[choices + starts]
