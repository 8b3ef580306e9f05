"""Symmetry ends here: a plan is stride records, with a real coefficient for each."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from torch_tensor0.stride import Layout, Record
from torch_tensor0.tensor import _su2
from torch_tensor0.tensor._hom import HomSpace
from torch_tensor0.tensor._recoupling import Terms, flip_terms, permutation_terms, twist_terms
from torch_tensor0.tensor._sectors import SU2, Label, SectorType
from torch_tensor0.tensor._spaces import ElementarySpace
from torch_tensor0.tensor._structure import row_major, structure_of
from torch_tensor0.tensor._trees import TreePair, component, skeleton_of, tree_pairs

_CACHED_PLANS = 256


class Plan(NamedTuple):
    layout: Layout
    coefficients: tuple[float, ...] | None  # None if all are 1.


def _plan(entries: Iterable[tuple[Record, float]], src_size: int, dst_size: int) -> Plan:
    listed = list(entries)
    coefficients = tuple(float(coefficient) for _, coefficient in listed)
    layout = Layout([record for record, _ in listed], src_size, dst_size)
    return Plan(layout, None if set(coefficients) <= {1.0} else coefficients)


def _moving(source: HomSpace, target: HomSpace, terms: Terms, legs: Iterable[int]) -> Plan:
    old, new, order = structure_of(source), structure_of(target), list(legs)

    def record(first: int, second: int) -> Record:
        src, dst = old.subblocks[first], new.subblocks[second]
        return Record(dst.shape, [src.strides[leg] for leg in order], src.offset, dst.strides, dst.offset)

    return _plan(((record(first, second), share) for first, second, share in terms), old.size, new.size)


@lru_cache(maxsize=_CACHED_PLANS)
def permuting(
    space: HomSpace, out: tuple[int, ...], into: tuple[int, ...], is_signed: bool
) -> tuple[HomSpace, Plan]:
    target = space.permute(out, into)
    terms = permutation_terms(skeleton_of(space), skeleton_of(target), out + into, is_signed)
    return target, _moving(space, target, terms, out + into)


@lru_cache(maxsize=_CACHED_PLANS)
def twisting(space: HomSpace, legs: tuple[int, ...]) -> Plan:
    return _moving(space, space, twist_terms(skeleton_of(space), legs), range(space.numind))


@lru_cache(maxsize=_CACHED_PLANS)
def flipping(space: HomSpace, legs: tuple[int, ...], is_inverse: bool) -> tuple[HomSpace, Plan]:
    target = space.flip(legs)
    terms = flip_terms(skeleton_of(space), skeleton_of(target), legs, is_inverse)
    return target, _moving(space, target, terms, range(space.numind))


@lru_cache(maxsize=_CACHED_PLANS)
def transposing_blocks(space: HomSpace) -> Plan:
    blocks, _, size = structure_of(space)
    records = [
        Record((rows, columns), (columns, 1), at, (1, rows), at) for at, rows, columns in blocks.values()
    ]
    return _plan(((record, 1.0) for record in records), size, size)


@lru_cache(maxsize=_CACHED_PLANS)
def weighting(space: HomSpace, power: float) -> Plan:
    """Each block times this power of its quantum dimension."""
    (blocks, _, size), dim = structure_of(space), space.sector_spec._dim
    entries = [
        (Record((b.rows * b.columns,), (1,), b.offset, (1,), b.offset), dim(c) ** power)
        for c, b in blocks.items()
    ]
    return _plan(entries, size, size)


@lru_cache(maxsize=_CACHED_PLANS)
def tracing(space: HomSpace) -> Plan:
    (blocks, _, size), dim = structure_of(space), space.sector_spec._dim
    return _plan(
        [(Record((b.rows,), (b.rows + 1,), b.offset, (0,), 0), dim(c)) for c, b in blocks.items()], size, 1
    )


def _invariant(family: SectorType, pair: TreePair, legs: int) -> np.ndarray:
    """What multiplies a subblock in the dense form. It has an axis for each leg."""
    tensor = np.ones((1,) * legs)
    for place in family._places(SU2):
        row, column = (_su2.tree_tensor(*component(tree, place)) for tree in pair)
        tensor = np.kron(tensor, np.tensordot(row, column, (-1, -1)))
    return tensor


def _dense_starts(factor: ElementarySpace) -> dict[Label, int]:
    lengths = [count * factor.sector_spec._dim(label) for label, count in factor.sectors]
    return {label: sum(lengths[:place]) for place, (label, _) in enumerate(factor.sectors)}


@lru_cache(maxsize=32)
def expanding(space: HomSpace, is_inverse: bool) -> Plan:
    """From the packed array to the dense one, or the projection back."""
    family, structure, dims = space.sector_spec, structure_of(space), space.dims
    starts, steps, entries = [_dense_starts(factor) for factor in space._factors], row_major(dims), []
    for pair, packed in zip(tree_pairs(skeleton_of(space)), structure.subblocks, strict=True):
        invariant, labels = _invariant(family, pair, len(dims)), pair[0].uncoupled + pair[1].uncoupled
        strides = [step * length for step, length in zip(steps, invariant.shape, strict=True)]
        for index in np.argwhere(abs(invariant) > 1e-14).tolist():
            at = sum(
                step * (start[label] + i)
                for step, start, label, i in zip(steps, starts, labels, index, strict=True)
            )
            share = float(invariant[tuple(index)])
            if is_inverse:
                entries.append(
                    (
                        Record(packed.shape, strides, at, packed.strides, packed.offset),
                        share / family._dim(pair[0].coupled),
                    )
                )
            else:
                entries.append((Record(packed.shape, packed.strides, packed.offset, strides, at), share))
    sizes = structure.size, row_major((1, *dims))[0]
    return _plan(entries, *(sizes[::-1] if is_inverse else sizes))
