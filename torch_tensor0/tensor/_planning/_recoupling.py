"""What a leg operation does to pairs of fusion trees. Degeneracies play no part."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from torch_tensor0.tensor._caches import cached
from torch_tensor0.tensor._planning._trees import Pairs, Skeleton, pairs_of, per_leg
from torch_tensor0.tensor._symmetry import _su2
from torch_tensor0.tensor._symmetry._sectors import parity_places, spin_places

_MAX_TERMS = 1 << 22
# Smaller shares are what rounding leaves of a sum that cancels.
_NEGLIGIBLE = 1e-14


class Terms(NamedTuple):
    """For each term, a source pair, a target pair, and the share of the one that goes to the other."""

    sources: np.ndarray
    targets: np.ndarray
    shares: np.ndarray


def planar_order(codomain: tuple[int, ...], domain: tuple[int, ...]) -> tuple[int, ...]:
    return codomain + domain[::-1]


def _codes(rows: np.ndarray) -> np.ndarray:
    """An integer for each row, equal only for equal rows."""
    radices = (rows.max(0, initial=0) + 1).tolist()
    if math.prod(radices) >= 2**63:
        return np.unique(rows, axis=0, return_inverse=True)[1].reshape(-1)
    return rows @ np.cumprod([1, *radices])[:-1]


def _places_in(known: list[np.ndarray], wanted: list[np.ndarray]) -> np.ndarray:
    """The number of each wanted row among the known ones. Each list holds groups of columns."""
    codes = _codes(np.concatenate([np.concatenate(known, 1), np.concatenate(wanted, 1)]))
    order = codes[: len(known[0])].argsort()
    return order[codes[order].searchsorted(codes[len(order) :])]


def _component(skeleton: Skeleton, places: list[int], choices: np.ndarray) -> np.ndarray:
    """The sum of the components ``places`` of the label, for each pair and leg."""
    return per_leg([[sum([label[p] for p in places]) for label in leg] for leg in skeleton.labels], choices)


def _signs(skeleton: Skeleton, places: list[int], choices: np.ndarray, legs: list[int]) -> np.ndarray:
    """The product over ``legs`` of the twists if ``places`` are parities, or of the indicators if spins."""
    if not (places and legs):
        return np.ones(len(choices))
    return 1.0 - 2 * (_component(skeleton, places, choices)[:, legs].sum(1) % 2)


def _straightened(skeleton: Skeleton, pairs: Pairs) -> tuple[np.ndarray, np.ndarray]:
    """Each pair as a multiple of one tree with its legs in planar order: its chains, and the multiple."""
    numout, columns = skeleton.numout, pairs.columns
    factors, is_dual = np.ones(len(columns.choices)), np.array(skeleton.is_dual[numout:], bool)
    for place, chains in zip(spin_places(skeleton.sector_type), columns.chains, strict=True):
        spins = per_leg(
            [[label[place] for label in leg] for leg in skeleton.labels[numout:]], columns.choices
        )
        factors *= _su2.bending(spins, chains, is_dual)
    above, below = pairs.chains
    return np.concatenate([above, below[:, :, -2::-1]], 2), factors[pairs.column]


class _Sum(NamedTuple):
    """Straight trees, each a term of its source pair."""

    sources: np.ndarray
    chains: np.ndarray
    shares: np.ndarray


def _exchanged(terms: _Sum, component: int, place: int, spins: np.ndarray) -> _Sum:
    """``terms`` with leg ``place`` and the next exchanged. ``spins`` has those two for each source pair."""
    sources, chains, shares = terms
    corners = np.concatenate([chains[component, :, place : place + 3], spins[sources]], 1)
    _, firsts, kinds = np.unique(_codes(corners), return_index=True, return_inverse=True)
    sums = [_su2.exchange(*corner) for corner in corners[firsts].tolist()]
    width = max(map(len, sums))
    if len(sources) * width > 8 * _MAX_TERMS:
        raise ValueError(
            f"A permutation of a TensorMap has over {_MAX_TERMS} terms. Fuse some legs, or drop some sectors."
        )
    table = np.array([(*options, *[(0, 0.0)] * (width - len(options))) for options in sums])[kinds]
    kept, option = table[:, :, 1].nonzero()
    sources, chains, shares = sources[kept], chains[:, kept], shares[kept] * table[kept, option, 1]
    chains[component, :, place + 1] = table[kept, option, 0]
    if width == 1:
        return _Sum(sources, chains, shares)
    codes = _codes(np.concatenate([*chains, sources[:, None]], 1))
    _, firsts, kinds = np.unique(codes, return_index=True, return_inverse=True)
    shares = np.bincount(kinds, shares)
    is_kept = abs(shares) > _NEGLIGIBLE
    return _Sum(sources[firsts[is_kept]], chains[:, firsts[is_kept]], shares[is_kept])


def _reordered(
    terms: _Sum, skeleton: Skeleton, choices: np.ndarray, old: tuple[int, ...], new: tuple[int, ...]
) -> _Sum:
    """``terms`` taken from the planar order ``old`` to ``new``, by exchanges of neighbours."""
    for component, place in enumerate(spin_places(skeleton.sector_type)):
        spins, legs = _component(skeleton, [place], choices), list(old)
        for end, leg in enumerate(new):
            for i in reversed(range(end, legs.index(leg))):
                terms = _exchanged(terms, component, i, spins[:, legs[i : i + 2]])
                legs[i : i + 2] = legs[i + 1], legs[i]
    return terms


@cached
def permutation_terms(
    source: Skeleton, target: Skeleton, legs: tuple[int, ...], is_signed: bool, twisted: tuple[int, ...]
) -> Terms:
    """The terms of a permutation: leg i of the target is leg ``legs[i]`` of the source.

    The source's legs ``twisted`` are twisted. With ``is_signed``, odd legs anticommute.
    """
    spins, parities = spin_places(source.sector_type), parity_places(source.sector_type)
    before, after = pairs_of(source), pairs_of(target)
    old = planar_order(tuple(range(source.numout)), tuple(range(source.numout, len(legs))))
    new = planar_order(legs[: target.numout], legs[target.numout :])
    choices = before.choices
    numbers = np.arange(len(choices))
    shares = _signs(source, parities, choices, list(twisted))
    if is_signed and parities:
        crosses = np.zeros((len(legs), len(legs)), np.int64)
        for first, second in itertools.combinations(old, 2):
            crosses[first, second] = new.index(first) > new.index(second)
        for place in parities:
            is_odd = _component(source, [place], choices)
            shares *= 1 - 2 * ((is_odd @ crosses * is_odd).sum(1) % 2)
    moved = choices[:, list(legs)]
    if not (spins and len(choices)):
        return Terms(numbers, _places_in([after.choices], [moved]), shares)
    (chains, factors), (known, divisors) = _straightened(source, before), _straightened(target, after)
    sources, chains, shares = _reordered(_Sum(numbers, chains, shares * factors), source, choices, old, new)
    targets = _places_in([after.choices, *known], [moved[sources], *chains])
    return Terms(sources, targets, shares / divisors[targets])


@cached
def flip_terms(source: Skeleton, target: Skeleton, legs: tuple[int, ...], is_inverse: bool) -> Terms:
    spins, parities = spin_places(source.sector_type), parity_places(source.sector_type)
    before, after = pairs_of(source), pairs_of(target)
    dual = [leg for leg in legs if source.is_dual[leg] != is_inverse]
    twisted = [leg for leg in legs if (leg in dual) == (leg < source.numout)]
    choices = before.choices
    shares = _signs(source, parities, choices, twisted) * _signs(source, spins, choices, dual)
    places = [
        [new.index(label) for label in old] for old, new in zip(source.labels, target.labels, strict=True)
    ]
    targets = _places_in(
        [after.choices, *itertools.chain(*after.chains)],
        [per_leg(places, choices), *itertools.chain(*before.chains)],
    )
    return Terms(np.arange(len(choices)), targets, shares)


@cached
def trace_terms(source: Skeleton, target: Skeleton) -> Terms:
    """The terms of the trace over the legs that the target lacks, which are the last on each side."""
    before, after = pairs_of(source), pairs_of(target)
    rows, columns = target.numout, len(target.labels) - target.numout
    above, below = before.chains
    out, into = np.split(before.choices, [source.numout], 1)
    do_labels_match = (out[:, rows:] == into[:, columns:]).all(1)
    do_chains_match = (above[..., rows:] == below[..., columns:]).all((0, 2))
    (sources,) = (do_labels_match & do_chains_match).nonzero()
    above, below = above[:, sources], below[:, sources]
    targets = _places_in(
        [after.choices, *itertools.chain(*after.chains)],
        [out[sources, :rows], into[sources, :columns], *above[..., : rows + 1], *below[..., : columns + 1]],
    )
    return Terms(sources, targets, ((above[..., -1] + 1) / (above[..., rows] + 1)).prod(0))
