"""A truncated SVD from a random sketch of the range of each block (Halko, Martinsson and Tropp 2011)."""

import math
from typing import Any

from torch_tensor0.tensor._backends._matrices import qr_factors
from torch_tensor0.tensor._compiling import breaks_graph
from torch_tensor0.tensor._maps._packed import backend_of, data_of
from torch_tensor0.tensor._maps._tensor_map import BlockMap, TensorMap, map_from_whole, whole_of
from torch_tensor0.tensor._operations._selections import FixedBond, KnownPlaces, Selection
from torch_tensor0.tensor._operations._spectral import Svd, TruncatedSvd
from torch_tensor0.tensor._operations._spectrum import require_readable
from torch_tensor0.tensor._operations._truncation import (
    Truncation,
    fixed_bond,
    kept_places,
    most_kept,
    prefers_largest,
)
from torch_tensor0.tensor._planning._cuts import bond_of, bond_within
from torch_tensor0.tensor._planning._structure import segments_of, shapes_of, storage_dim
from torch_tensor0.tensor._spaces._hom import hom
from torch_tensor0.tensor._spaces._vector_spaces import ElementarySpace, dim
from torch_tensor0.tensor._symmetry._sectors import Label

_POWER_STEPS = 2
# A sketch has this many columns more than are kept of it, and a quarter on top.
_SPARE_COLUMNS, _SPARE_SHARE = 10, 0.25
_FIRST_GUESS = 32  # Of what a sector keeps, if the rule does not say.


def _with_spares(count: float) -> int:
    return math.ceil(count * (1 + _SPARE_SHARE)) + _SPARE_COLUMNS


def _orthonormal(tall: TensorMap) -> TensorMap:
    q, _ = qr_factors(backend_of(tall), whole_of(tall), shapes_of(tall.space))
    return map_from_whole(tall.space, q, tall)


def _range_of(tensor: TensorMap, widths: dict[Label, int], key: Any) -> TensorMap:
    """An isometry of these ``widths``, whose columns nearly span the leading left singular vectors."""
    space = hom(tensor.domain, ElementarySpace(tensor.space.sector_spec, tuple(widths.items()), False))
    like = data_of(tensor)
    noise = backend_of(tensor).normal(key, storage_dim(space), like.dtype, tensor.device)
    basis, adjoint = _orthonormal(tensor @ map_from_whole(space, noise, tensor)), tensor.adjoint()
    for _ in range(_POWER_STEPS):
        basis = _orthonormal(tensor @ _orthonormal(adjoint @ basis))
    return basis


def _sketch_on_bond(whole: TensorMap, wanted: ElementarySpace, key: Any) -> tuple[TensorMap, Svd, Selection]:
    """The basis of a sketch for a fixed bond, the SVD of the map in that basis, and what stays of it."""
    ranks, counts = dict(bond_of(whole.space).sectors), bond_within(whole.space, wanted).sectors
    basis = _range_of(whole, {c: min(ranks[c], _with_spares(count)) for c, count in counts}, key)
    projected = basis.adjoint() @ whole
    return basis, Svd(projected), FixedBond(backend_of(whole), projected.space, wanted, None)


def _widened_sketch(whole: TensorMap, trunc: Truncation, key: Any) -> tuple[TensorMap, Svd, Selection]:
    """The basis of a sketch, the SVD of the map in that basis, and what ``trunc`` keeps of it.

    A sector's sketch is widened for as long as the rule keeps too much of it to leave the spare columns.
    """
    most = most_kept(trunc)
    require_readable(whole)
    full = bond_of(whole.space)
    ranks = dict(full.sectors)
    guesses = {c: _FIRST_GUESS if most == math.inf else rank * most / dim(full) for c, rank in ranks.items()}
    widths = {c: min(ranks[c], _with_spares(guess)) for c, guess in guesses.items()}
    while True:
        basis = _range_of(whole, widths, key)
        projected = basis.adjoint() @ whole
        sketched = Svd(projected)
        unseen = float((whole - basis @ projected).detach().norm()) if widths != ranks else 0.0
        kept = kept_places(trunc, sketched.values, unseen)
        segments = segments_of(sketched.values.index_space)
        counts = {c: int(((kept >= part.start) & (kept < part.stop)).sum()) for c, part in segments.items()}
        narrow = [c for c in widths if widths[c] < min(ranks[c], _with_spares(counts[c]))]
        if not narrow:
            return basis, sketched, KnownPlaces(backend_of(whole), projected.space, kept)
        widths |= {c: min(ranks[c], 2 * widths[c]) for c in narrow}


@breaks_graph(
    "A randomised truncation draws its sketch outside the graph. Leave alg out, and use truncspace."
)
def randomised_svd(tensor: BlockMap, trunc: Truncation, key: Any) -> TruncatedSvd:
    """The factors that ``trunc`` keeps, and the norm of what they miss."""
    whole, wanted = tensor.to_tensor_map(), fixed_bond(trunc)
    if wanted is not None and prefers_largest(trunc):
        basis, sketched, cut = _sketch_on_bond(whole, wanted, key)
    else:
        basis, sketched, cut = _widened_sketch(whole, trunc, key)
    u, s, vh = sketched.maps(cut)
    u = basis @ u
    return u, s, vh, (whole - u @ s @ vh).norm()
