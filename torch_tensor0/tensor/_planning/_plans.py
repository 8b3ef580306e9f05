"""Symmetry ends here: a plan is stride records with a real coefficient for each, or a list of products."""

import math
from typing import Any

import numpy as np

from torch_tensor0.ops._arguments import as_int_within
from torch_tensor0.ops._caches import cached
from torch_tensor0.ops._library import native
from torch_tensor0.stride._layout import Layout, layout_from_table, prepared_layout
from torch_tensor0.tensor._planning._structure import Block, segments_of, structure_of, subblocks_of
from torch_tensor0.tensor._planning._trees import TreePair, skeleton_of, tree_pairs
from torch_tensor0.tensor._spaces._hom import (
    HomSpace,
    as_legs,
    as_permutation,
    hom,
    hom_factors,
    hom_from_factors,
    permuted_space,
    require_same_legs,
)
from torch_tensor0.tensor._spaces._vector_spaces import MAX_SIZE, ElementarySpace, labels_of, reduced_dim
from torch_tensor0.tensor._symmetry import _su2
from torch_tensor0.tensor._symmetry._sectors import Label, SectorType, label_dim, spin_places

_MAX_DENSE_RECORDS = 1 << 22


class Plan:
    """A linear map between packed arrays: a stride layout, and a real coefficient for each of its records.

    Where a function gives None in place of a plan, the array stays as it is.
    """

    def __init__(self, layout: Layout, coefficients: np.ndarray | None, adds: bool) -> None:
        """``coefficients`` is None if all are 1. With ``adds``, several records may write one element."""
        self.layout = layout
        self.coefficients = coefficients
        self.is_copy = coefficients is None and not adds
        self.on_devices: dict[Any, Any] = {}  # A backend keeps its copies of the coefficients here.

    def __sizeof__(self) -> int:
        """The bytes of the layout, and of the coefficients with one copy for a backend."""
        return 500 + self.layout.__sizeof__() + (0 if self.coefficients is None else 16 * len(self.layout))


def plan_from_table(table: Any, shares: Any, sizes: tuple[int, int], adds: bool = False) -> Plan:
    """A row of ``table`` is a record: its two offsets, its shape, and its two strides."""
    layout = layout_from_table(table if len(table) else np.empty((0, 2)), *sizes)
    return Plan(
        layout, None if shares is None or set(shares) <= {1} else np.asarray(shares, np.float64), adds
    )


def _from_move(move: "native.Move", src_size: int, dst_size: int) -> Plan:
    text, records, coefficients, adds = move
    return Plan(prepared_layout(text, src_size, dst_size, records), coefficients, adds)


def _planar_order(codomain: tuple[int, ...], domain: tuple[int, ...]) -> tuple[int, ...]:
    return codomain + domain[::-1]


@cached
def moving_legs(
    space: HomSpace,
    out: tuple[int, ...],
    into: tuple[int, ...],
    twisted: tuple[int, ...] = (),
    is_signed: bool = True,
    is_turned: bool = False,
) -> tuple[HomSpace, Plan | None]:
    """The space with the legs ``out`` as its codomain and ``into`` as its domain, and the plan to it.

    With ``is_turned``, the source holds each block column by column.
    """
    target = permuted_space(space, out, into)
    old, new = structure_of(space), structure_of(target)
    move = native.permutation_move(
        old.packing, new.packing, out + into, twisted, is_signed, is_turned, _su2.exchange
    )
    return target, None if move is None else _from_move(move, old.size, new.size)


def _sides(space: HomSpace) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return tuple(range(space.numout)), tuple(range(space.numout, space.numind))


@cached
def permuting(space: HomSpace, p: Any) -> tuple[HomSpace, Plan | None]:
    return moving_legs(space, *as_permutation("permute", space, p))


@cached
def transposing(space: HomSpace, p: Any) -> tuple[HomSpace, Plan | None]:
    codomain, domain = _sides(space)
    out, into = as_permutation("transpose", space, (domain[::-1], codomain[::-1]) if p is None else p)
    old, new = _planar_order(codomain, domain), _planar_order(out, into)
    if old and all(new != old[turn:] + old[:turn] for turn in range(len(old))):
        raise ValueError(f"transpose: p = {(out, into)} crosses legs. Use permute.")
    return moving_legs(space, out, into, is_signed=False)


def repartitioning(space: HomSpace, nout: int, nin: int | None) -> tuple[HomSpace, Plan | None]:
    split = as_int_within("repartition: nout", nout, 0, space.numind)
    if nin is not None:
        as_int_within("repartition: nin", nin, space.numind - split, space.numind - split)
    legs = _planar_order(*_sides(space))
    return transposing(space, (legs[:split], legs[split:][::-1]))


def twisting(space: HomSpace, indices: Any) -> tuple[HomSpace, Plan | None]:
    return moving_legs(space, *_sides(space), as_legs("twist", "indices", space, indices))


@cached
def flipping(space: HomSpace, legs: tuple[int, ...], is_inverse: bool) -> tuple[HomSpace, Plan | None]:
    target = space.flip(legs)
    old, new = structure_of(space), structure_of(target)
    move = native.flip_move(old.packing, new.packing, legs, is_inverse)
    return target, None if move is None else _from_move(move, old.size, new.size)


def tracing_legs(space: HomSpace, count: int) -> tuple[HomSpace, Plan]:
    """The plan that joins the last ``count`` legs of the codomain to those of the domain, with no sign."""
    out, into = _sides(space)
    kept = [*out[:-count], *into[:-count]]
    factors = hom_factors(space)
    target = hom_from_factors(space.sector_spec, [factors[leg] for leg in kept], len(out) - count)
    old, new = structure_of(space), structure_of(target)
    return target, _from_move(native.trace_move(old.packing, new.packing), old.size, new.size)


def _blocks_and_size(space: HomSpace) -> tuple[dict[Label, Block], int]:
    structure = structure_of(space)
    return structure.blocks, structure.size


@cached
def turning_blocks(space: HomSpace) -> tuple[HomSpace, Plan]:
    """The space of the adjoint, and the plan that transposes each block."""
    blocks, size = _blocks_and_size(space)
    table = [(at, at, rows, columns, columns, 1, 1, rows) for at, rows, columns in blocks.values()]
    return HomSpace(space.domain, space.codomain), plan_from_table(table, None, (size, size))


@cached
def weighting(space: HomSpace | ElementarySpace, power: float) -> Plan | None:
    """The plan that multiplies each block, or sector of a vector, by a power of its quantum dimension."""
    if not spin_places(space.sector_spec):
        return None
    if isinstance(space, HomSpace):
        runs = {
            c: (block.offset, block.rows * block.columns) for c, block in structure_of(space).blocks.items()
        }
    else:
        runs = {c: (part.start, part.stop - part.start) for c, part in segments_of(space).items()}
    shares = [label_dim(space.sector_spec, c) ** power for c in runs]
    size = sum(count for _, count in runs.values())
    if set(shares) <= {1}:
        return None
    return plan_from_table([(at, at, count, 1, 1) for at, count in runs.values()], shares, (size, size))


@cached
def tracing(space: HomSpace) -> Plan:
    blocks, size = _blocks_and_size(space)
    table = [(at, 0, rows, rows + 1, 0) for at, rows, _ in blocks.values()]
    return plan_from_table(
        table, [label_dim(space.sector_spec, coupled) for coupled in blocks], (size, 1), adds=True
    )


@cached
def marking_diagonals(space: HomSpace) -> Plan:
    """The plan that copies one value to the diagonal of every block."""
    blocks, size = _blocks_and_size(space)
    return plan_from_table(
        [(0, at, min(rows, columns), 0, columns + 1) for at, rows, columns in blocks.values()],
        None,
        (1, size),
    )


@cached
def spreading(index_space: ElementarySpace, space: HomSpace, along: str) -> Plan:
    """The plan that copies a vector to the ``"diagonal"``, ``"rows"`` or ``"columns"`` of each block."""
    blocks, size = _blocks_and_size(space)
    segments = segments_of(index_space)
    table: list[tuple[int, ...]] = []
    for coupled, (at, rows, columns) in blocks.items():
        shape, reads = (rows, columns), (along == "rows", along == "columns")
        axes = (rows, 1, columns + 1) if along == "diagonal" else (*shape, *reads, columns, 1)
        table.append((segments[coupled].start, at, *axes))
    return plan_from_table(table, None, (reduced_dim(index_space), size))


@cached
def square_space(index_space: ElementarySpace) -> HomSpace:
    return hom(index_space, index_space)


def _composed(left: HomSpace, right: HomSpace) -> HomSpace:
    require_same_legs("@", left.domain, right.codomain, ("the left map's domain", "the right map's codomain"))
    return HomSpace(left.codomain, right.domain)


@cached
def composed_space(left: HomSpace, right: HomSpace) -> HomSpace:
    return _composed(left, right)


@cached
def composing(
    left: HomSpace, right: HomSpace, are_turned: tuple[bool, bool] = (False, False)
) -> tuple[HomSpace, str]:
    """The space of ``left @ right``, and the text of its block products."""
    target = _composed(left, right)
    first, second, result = structure_of(left), structure_of(right), structure_of(target)
    return target, native.composition_text(first.packing, second.packing, result.packing, *are_turned)


def _invariant(sector_type: SectorType, pair: TreePair, legs: int) -> np.ndarray:
    """What multiplies a subblock in the dense form. It has an axis for each leg."""
    tensor = np.ones((1,) * legs)
    for place in spin_places(sector_type):
        sides = []
        for tree in pair:
            lines = (*tree.uncoupled[:1], *tree.innerlines, tree.coupled)[: len(tree.uncoupled)]
            spins, chain = (tuple(label[place] for label in labels) for labels in (tree.uncoupled, lines))
            sides.append(_su2.tree_tensor(spins, (0, *chain), tree.is_dual))
        tensor = np.kron(tensor, np.tensordot(sides[0], sides[1], (-1, -1)))
    return tensor


def _dense_starts(factor: ElementarySpace) -> dict[Label, int]:
    lengths = [count * label_dim(factor.sector_spec, label) for label, count in factor.sectors]
    return dict(zip(labels_of(factor), np.cumsum([0, *lengths]).tolist(), strict=False))


@cached
def expanding(space: HomSpace, is_inverse: bool) -> Plan:
    """The plan from the packed array to the dense one or, with ``is_inverse``, the projection back."""
    sector_type, dims = space.sector_spec, space.dims
    starts = [_dense_starts(factor) for factor in hom_factors(space)]
    caller = "from_dense" if is_inverse else "to_dense"
    too_large = f"{caller}: the dense form of {space!r} is too large. Work with its blocks."
    if math.prod(dims) > MAX_SIZE:
        raise ValueError(too_large)
    steps = np.array([math.prod(dims[leg + 1 :]) for leg in range(len(dims))], np.int64)
    table, shares = list[tuple[int, ...]](), list[float]()
    packed = (field.tolist() for field in subblocks_of(space))
    for pair, at, shape, strides in zip(tree_pairs(skeleton_of(space)), *packed, strict=True):
        labels = pair[0].uncoupled + pair[1].uncoupled
        entries = math.prod([label_dim(sector_type, label) for label in labels])
        if len(table) + entries > 16 * _MAX_DENSE_RECORDS:
            raise ValueError(too_large)
        invariant = _invariant(sector_type, pair, len(dims))
        is_present = abs(invariant) > 1e-14
        spread = (steps * invariant.shape).astype(np.int64).tolist()
        corner = np.array([start[label] for start, label in zip(starts, labels, strict=True)], np.int64)
        for place in ((np.argwhere(is_present) + corner) @ steps).tolist():
            table.append(
                (place, at, *shape, *spread, *strides)
                if is_inverse
                else (at, place, *shape, *strides, *spread)
            )
        shares += (
            invariant[is_present] / (label_dim(sector_type, pair[0].coupled) if is_inverse else 1)
        ).tolist()
    sizes = structure_of(space).size, math.prod(dims)
    return plan_from_table(
        table, shares, sizes[::-1] if is_inverse else sizes, adds=bool(spin_places(sector_type))
    )
