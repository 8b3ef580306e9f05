"""Symmetry ends here: a plan is stride records with a coefficient for each, or a list of products."""

import math
import numbers
from typing import Any

import numpy as np

from torch_tensor0.ops._arguments import as_int_within
from torch_tensor0.ops._caches import cached
from torch_tensor0.ops._library import native
from torch_tensor0.stride._layout import Layout, layout_from_table, prepared_layout
from torch_tensor0.stride._network import are_complex
from torch_tensor0.tensor._planning._dense import invariant_of, require_dense_form
from torch_tensor0.tensor._planning._structure import Block, segments_of, structure_of, subblocks_of
from torch_tensor0.tensor._planning._trees import skeleton_of, tree_pairs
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
from torch_tensor0.tensor._symmetry._sectors import (
    Label,
    is_abelian,
    is_anyonic,
    label_dim,
    ruled_names,
)
from torch_tensor0.tensor._symmetry._tree_moves import Flip, Rearrangement, Trace, crossings, planar_order

Legs = tuple[int, ...]
Levels = tuple[float, ...]
# Of the dense forms of trees. Most of their entries are zero, and only the others become records.
_MAX_DENSE_ENTRIES = 16 * native.MAX_RECORDS
# Smaller entries of a dense form are what rounding leaves of a sum that cancels.
_NEGLIGIBLE = 1e-14


class Plan:
    """A linear map between packed arrays: a stride layout, and a coefficient for each of its records.

    The coefficients are float64 or complex128, and complex ones make a real array complex.
    Where a function gives None in place of a plan, the array stays as it is.
    """

    def __init__(self, layout: Layout, coefficients: np.ndarray | None, adds: bool) -> None:
        """``coefficients`` is None if all are 1. With ``adds``, several records may write one element."""
        self.layout = layout
        self.coefficients = coefficients
        self.is_copy = coefficients is None and not adds
        self.is_complex = are_complex(coefficients)
        self.on_devices: dict[Any, Any] = {}  # A backend keeps its copies of the coefficients here.

    def __sizeof__(self) -> int:
        """The bytes of the layout, and of the coefficients with one copy for a backend."""
        return (
            500
            + self.layout.__sizeof__()
            + (0 if self.coefficients is None else 2 * self.coefficients.nbytes)
        )


def plan_from_table(table: Any, shares: Any, sizes: tuple[int, int], adds: bool = False) -> Plan:
    """A row of ``table`` is a record: its two offsets, its shape, and its two strides."""
    layout = layout_from_table(table if len(table) else np.empty((0, 2)), *sizes)
    if shares is None or set(shares) <= {1}:
        return Plan(layout, None, adds)
    coefficients = np.asarray(shares, np.complex128)
    is_real = abs(coefficients.imag).max() <= _NEGLIGIBLE
    return Plan(layout, coefficients.real.copy() if is_real else coefficients, adds)


def _from_move(move: "native.Move", src_size: int, dst_size: int) -> Plan:
    text, records, coefficients, adds = move
    return Plan(prepared_layout(text, src_size, dst_size, records), coefficients, adds)


def _dual_flags(space: HomSpace) -> tuple[bool, ...]:
    return tuple([factor.is_dual for factor in hom_factors(space)])


def _planar_orders(space: HomSpace, out: Legs, into: Legs) -> tuple[Legs, Legs]:
    """The legs as they go round the map, before and after ``out`` and ``into`` become its sides."""
    return planar_order(tuple(range(space.numind)), space.numout), planar_order(out + into, len(out))


def _crossing_levels(space: HomSpace, out: Legs, into: Legs, levels: Levels | None) -> Levels:
    """The levels of legs that may cross. Anyons need them, and for other sectors any will do."""
    if not is_anyonic(space.sector_spec):
        return (0,) * space.numind
    for _, left, right in crossings(*_planar_orders(space, out, into)):
        if levels is None:
            raise ValueError(
                f"permute: p = {(out, into)} crosses legs of the anyonic {space.sector_spec!r}. Use braid, "
                "which says which passes over, or transpose, which turns the legs round without a crossing."
            )
        if levels[left] == levels[right]:
            raise ValueError(
                f"braid: legs {left} and {right} cross, but both have the level {levels[left]}. Give the one "
                "that passes over a lower level."
            )
    return levels or (0,) * space.numind


@cached
def moving_legs(
    space: HomSpace,
    out: Legs,
    into: Legs,
    twisted: Legs = (),
    is_signed: bool = True,
    is_turned: bool = False,
    levels: Levels | None = None,
    is_twist_inverse: bool = False,
) -> tuple[HomSpace, Plan | None]:
    """The space with the legs ``out`` as its codomain and ``into`` as its domain, and the plan to it.

    With ``is_signed`` the legs cross, anyons by their ``levels``. Without, they take no sign. Sectors of
    ``SectorRules`` then only turn round the map, and must keep their cyclic order. With ``is_turned``, the
    source holds each block column by column.
    """
    target = permuted_space(space, out, into)
    old, new = structure_of(space), structure_of(target)
    ruled = None
    if names := ruled_names(space.sector_spec):
        levels = _crossing_levels(space, out, into, levels) if is_signed else None
        ruled = Rearrangement(
            names, _dual_flags(space), space.numout, out, into, levels, twisted, is_twist_inverse
        )
    move = native.permutation_move(
        old.packing, new.packing, out + into, twisted, is_signed, is_turned, _su2.exchange, ruled
    )
    return target, None if move is None else _from_move(move, old.size, new.size)


def _sides(space: HomSpace) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return tuple(range(space.numout)), tuple(range(space.numout, space.numind))


@cached
def permuting(space: HomSpace, p: Any) -> tuple[HomSpace, Plan | None]:
    return moving_legs(space, *as_permutation("permute", space, p))


@cached
def braiding(space: HomSpace, p: Any, levels: tuple[Any, ...]) -> tuple[HomSpace, Plan | None]:
    if len(levels) != space.numind:
        raise ValueError(
            f"braid: levels must have one entry for each of the {space.numind} legs, got {levels}."
        )
    out, into = as_permutation("braid", space, p)
    if not is_anyonic(space.sector_spec):
        return moving_legs(space, out, into)
    if not all(isinstance(level, numbers.Real) and math.isfinite(level) for level in levels):
        raise ValueError(f"braid: levels must be finite numbers, got {levels}.")
    return moving_legs(space, out, into, levels=levels)


@cached
def transposing(space: HomSpace, p: Any) -> tuple[HomSpace, Plan | None]:
    codomain, domain = _sides(space)
    out, into = as_permutation("transpose", space, (domain[::-1], codomain[::-1]) if p is None else p)
    old, new = _planar_orders(space, out, into)
    if old and all(new != old[turn:] + old[:turn] for turn in range(len(old))):
        raise ValueError(f"transpose: p = {(out, into)} crosses legs. Use permute or braid.")
    return moving_legs(space, out, into, is_signed=False)


def repartitioning(space: HomSpace, nout: int, nin: int | None) -> tuple[HomSpace, Plan | None]:
    split = as_int_within("repartition: nout", nout, 0, space.numind)
    if nin is not None:
        as_int_within("repartition: nin", nin, space.numind - split, space.numind - split)
    legs = planar_order(tuple(range(space.numind)), space.numout)
    return transposing(space, (legs[:split], legs[split:][::-1]))


def twisting(space: HomSpace, indices: Any, is_inverse: bool) -> tuple[HomSpace, Plan | None]:
    legs = as_legs("twist", "indices", space, indices)
    return moving_legs(space, *_sides(space), legs, is_twist_inverse=is_inverse)


@cached
def flipping(space: HomSpace, legs: tuple[int, ...], is_inverse: bool) -> tuple[HomSpace, Plan | None]:
    target = space.flip(legs)
    old, new = structure_of(space), structure_of(target)
    names = ruled_names(space.sector_spec)
    ruled = Flip(names, _dual_flags(space), legs, is_inverse) if names else None
    move = native.flip_move(old.packing, new.packing, legs, is_inverse, ruled)
    return target, None if move is None else _from_move(move, old.size, new.size)


def tracing_legs(space: HomSpace, count: int) -> tuple[HomSpace, Plan]:
    """The plan that joins the last ``count`` legs of the codomain to those of the domain, with no sign."""
    out, into = _sides(space)
    kept = [*out[:-count], *into[:-count]]
    factors = hom_factors(space)
    target = hom_from_factors(space.sector_spec, [factors[leg] for leg in kept], len(out) - count)
    old, new = structure_of(space), structure_of(target)
    names = ruled_names(space.sector_spec)
    move = native.trace_move(old.packing, new.packing, Trace(names, count) if names else None)
    return target, _from_move(move, old.size, new.size)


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
    if is_abelian(space.sector_spec):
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


def _dense_starts(factor: ElementarySpace) -> dict[Label, int]:
    lengths = [count * label_dim(factor.sector_spec, label) for label, count in factor.sectors]
    return dict(zip(labels_of(factor), np.cumsum([0, *lengths]).tolist(), strict=False))


@cached
def expanding(space: HomSpace, is_inverse: bool) -> Plan:
    """The plan from the packed array to the dense one or, with ``is_inverse``, the projection back."""
    sector_type, dims = space.sector_spec, space.dims
    caller = "from_dense" if is_inverse else "to_dense"
    require_dense_form(caller, sector_type)
    too_large = f"{caller}: the dense form of {space!r} is too large. Work with its blocks."
    if math.prod(dims) > MAX_SIZE:
        raise ValueError(too_large)
    starts = [_dense_starts(factor) for factor in hom_factors(space)]
    steps = np.array([math.prod(dims[leg + 1 :]) for leg in range(len(dims))], np.int64)
    table, shares = list[tuple[int, ...]](), list[complex]()
    packed = (field.tolist() for field in subblocks_of(space))
    for pair, at, shape, strides in zip(tree_pairs(skeleton_of(space)), *packed, strict=True):
        labels = pair[0].uncoupled + pair[1].uncoupled
        entries = math.prod([label_dim(sector_type, label) for label in labels])
        if len(table) + entries > _MAX_DENSE_ENTRIES:
            raise ValueError(too_large)
        invariant = invariant_of(sector_type, pair)
        is_present = abs(invariant) > _NEGLIGIBLE
        spread = (steps * invariant.shape).astype(np.int64).tolist()
        corner = np.array([start[label] for start, label in zip(starts, labels, strict=True)], np.int64)
        for place in ((np.argwhere(is_present) + corner) @ steps).tolist():
            table.append(
                (place, at, *shape, *spread, *strides)
                if is_inverse
                else (at, place, *shape, *strides, *spread)
            )
        present = invariant[is_present]
        shares += (
            present.conj() / label_dim(sector_type, pair[0].coupled) if is_inverse else present
        ).tolist()
    sizes = structure_of(space).size, math.prod(dims)
    return plan_from_table(
        table, shares, sizes[::-1] if is_inverse else sizes, adds=not is_abelian(sector_type)
    )
