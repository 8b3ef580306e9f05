"""What a leg operation does to pairs of fusion trees. Degeneracies play no part."""

import itertools
import math
from functools import lru_cache

from torch_tensor0.tensor import _su2
from torch_tensor0.tensor._sectors import PARITY, SU2, Label, SectorType
from torch_tensor0.tensor._trees import Skeleton, TreePair, component, tree_pairs

# The numbers of a source pair and a target pair, and the share of the one that goes to the other.
Terms = tuple[tuple[int, int, float], ...]


def planar_order(codomain: tuple[int, ...], domain: tuple[int, ...]) -> tuple[int, ...]:
    return codomain + domain[::-1]


def _straightened(
    family: SectorType, pair: TreePair
) -> tuple[tuple[Label, ...], tuple[_su2.Chain, ...], float]:
    """The pair as a multiple of one tree with its legs in planar order: its labels and chains of spins."""
    row, column = pair
    chains, factor = [], 1.0
    for place in family._places(SU2):
        bent = component(column, place)
        chains.append(component(row, place)[1] + bent[1][-2::-1])
        factor *= _su2.bending(*bent)
    return (*row.uncoupled, *map(family._dual, column.uncoupled[::-1])), tuple(chains), factor


@lru_cache(maxsize=256)
def permutation_terms(source: Skeleton, target: Skeleton, legs: tuple[int, ...], is_signed: bool) -> Terms:
    """Leg i of the target is leg ``legs[i]`` of the source. With ``is_signed``, odd legs anticommute."""
    family, numout, split = source.family, len(source.codomain), len(target.codomain)
    old, new = (
        planar_order(tuple(range(numout)), tuple(range(numout, len(legs)))),
        planar_order(legs[:split], legs[split:]),
    )
    places, origins = tuple(new.index(leg) for leg in old), [old.index(leg) for leg in new]
    crossings = [(i, j) for i, j in itertools.combinations(range(len(legs)), 2) if places[i] > places[j]]
    parities, spins = family._places(PARITY) if is_signed else [], family._places(SU2)
    straight = [_straightened(family, pair) for pair in tree_pairs(target)]
    targets = {(labels, chains): (number, factor) for number, (labels, chains, factor) in enumerate(straight)}
    terms = []
    for number, pair in enumerate(tree_pairs(source)):
        labels, chains, factor = _straightened(family, pair)
        factor *= (-1) ** sum(labels[i][place] * labels[j][place] for place in parities for i, j in crossings)
        moved = tuple(labels[origin] for origin in origins)
        sums = [
            _su2.reordered(tuple(label[place] for label in labels), chain, places)
            for place, chain in zip(spins, chains, strict=True)
        ]
        for choice in itertools.product(*sums):
            other, divisor = targets[moved, tuple(chain for chain, _ in choice)]
            terms.append((number, other, factor * math.prod(weight for _, weight in choice) / divisor))
    return tuple(terms)


def _label_of(pair: TreePair, leg: int) -> Label:
    return (pair[0].uncoupled + pair[1].uncoupled)[leg]


@lru_cache(maxsize=256)
def twist_terms(skeleton: Skeleton, legs: tuple[int, ...]) -> Terms:
    return tuple(
        (number, number, math.prod(skeleton.family._sign(_label_of(pair, leg), PARITY) for leg in legs))
        for number, pair in enumerate(tree_pairs(skeleton))
    )


@lru_cache(maxsize=256)
def flip_terms(source: Skeleton, target: Skeleton, legs: tuple[int, ...], is_inverse: bool) -> Terms:
    def labels(pair: TreePair) -> tuple[tuple[Label, ...], ...]:
        return tuple((*tree.uncoupled, *tree.innerlines, tree.coupled) for tree in pair)

    def factor(pair: TreePair, leg: int) -> int:
        twist, indicator = (source.family._sign(_label_of(pair, leg), kind) for kind in (PARITY, SU2))
        is_dual = (source.codomain + source.domain)[leg][1] != is_inverse
        if leg < len(source.codomain):
            return indicator * twist if is_dual else 1
        return indicator if is_dual else twist

    targets = {labels(pair): number for number, pair in enumerate(tree_pairs(target))}
    return tuple(
        (number, targets[labels(pair)], math.prod(factor(pair, leg) for leg in legs))
        for number, pair in enumerate(tree_pairs(source))
    )
