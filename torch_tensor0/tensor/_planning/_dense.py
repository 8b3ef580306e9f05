"""The dense form of a pair of fusion trees."""

import math

import numpy as np

from torch_tensor0.ops._caches import cached
from torch_tensor0.tensor._planning._trees import FusionTree, TreePair
from torch_tensor0.tensor._symmetry import _su2
from torch_tensor0.tensor._symmetry._registry import rules_named
from torch_tensor0.tensor._symmetry._sectors import (
    SU2,
    Component,
    SectorType,
    components_of,
    is_anyonic,
    ruled_names,
    ruled_part,
    unit_label,
)
from torch_tensor0.tensor._symmetry._symbols import multiplicities, ruled_dual, vertex_tensor
from torch_tensor0.tensor._symmetry._tree_moves import Tree


def require_dense_form(caller: str, sector_type: SectorType) -> None:
    if is_anyonic(sector_type):
        raise TypeError(
            f"{caller}: {sector_type!r} is anyonic, and a map of anyons has no dense form. Work with its "
            "blocks: see from_blocks, blocks and subblocks."
        )
    for rules in map(rules_named, ruled_names(sector_type)):
        if rules.fusion_tensor(rules.unit, rules.unit, rules.unit) is None:
            raise TypeError(
                f"{caller}: a dense form needs {type(rules).__name__}.fusion_tensor. Define it, or work with "
                "blocks."
            )


@cached
def _ruled_tree_tensor(name: str, tree: Tree, is_dual: tuple[bool, ...]) -> np.ndarray:
    """The dense form of one component's tree, with an axis for each leg and one for what they fuse to."""
    tensor = np.ones(1)
    line = unit = rules_named(name).unit
    for (label, coupled, copy), dual in zip(tree, is_dual, strict=True):
        vertex = vertex_tensor(name, line, label, coupled)[..., copy]
        if dual:
            cup = vertex_tensor(name, ruled_dual((name,), label), label, unit)[..., 0, 0]
            vertex = math.sqrt(len(cup)) * cup.conj() @ vertex
        tensor, line = np.tensordot(tensor, vertex, 1), coupled
    return tensor


def _tree_tensor(sector_type: SectorType, component: Component, tree: FusionTree) -> np.ndarray:
    legs, places = tree.uncoupled, component.places
    lines = (unit_label(sector_type), *legs[:1], *tree.innerlines, tree.coupled)[: len(legs) + 1]
    if component.name == SU2:
        spins, chain = (tuple(label[places.start] for label in labels) for labels in (legs, lines))
        return _su2.tree_tensor(spins, chain, tree.is_dual)
    ruled = [other for other in components_of(sector_type) if other.is_ruled]
    vertices = []
    for before, label, after, copy in zip(lines, legs, lines[1:], (0, *tree.vertices), strict=False):
        triad = [ruled_part(sector_type, sector) for sector in (before, label, after)]
        copies = np.unravel_index(copy, multiplicities(ruled_names(sector_type), *triad))
        vertices.append((label[places], after[places], int(copies[ruled.index(component)])))
    return _ruled_tree_tensor(component.name, tuple(vertices), tree.is_dual)


def invariant_of(sector_type: SectorType, pair: TreePair) -> np.ndarray:
    """What multiplies a subblock in the dense form. It has an axis for each leg."""
    tensor = np.ones((1,) * (len(pair[0].uncoupled) + len(pair[1].uncoupled)))
    for component in components_of(sector_type):
        if component.is_ruled or component.name == SU2:
            row, column = (_tree_tensor(sector_type, component, tree) for tree in pair)
            tensor = np.kron(tensor, np.tensordot(row, column.conj(), (-1, -1)))
    return tensor
