"""Packed arrays from an array for each sector."""

from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any

from torch_tensor0.tensor._backends._backend import Array, Backend
from torch_tensor0.tensor._maps._sector_dict import SectorDict
from torch_tensor0.tensor._planning._structure import structure_of
from torch_tensor0.tensor._spaces._hom import HomSpace
from torch_tensor0.tensor._symmetry._sectors import as_label

BySector = Mapping[Any, Any] | Iterable[tuple[Any, Any]]


def packed_from_sectors(
    backend: Backend, space: HomSpace, given: BySector, dtype: Any, device: Any, *, are_diagonals: bool
) -> Array:
    """The packed array of the matrix of each block, or of the diagonal of each, in their widest dtype."""
    caller = "diagm" if are_diagonals else "from_blocks"
    blocks = structure_of(space).blocks
    pairs = [
        (as_label(caller, space.sector_spec, label), value) for label, value in SectorDict(given).items()
    ]
    labels = [label for label, _ in pairs]
    if sorted(labels) != sorted(blocks):
        raise ValueError(f"{caller}: the sectors are {labels}. Give each of {list(blocks)} once.")
    if not blocks:
        return backend.filled(0, 0.0, backend.as_array(0.0, dtype, device))
    values, runs = dict(pairs), []
    for coupled, (_, rows, columns) in blocks.items():
        array = backend.as_array(values[coupled], dtype, device)
        shape = (min(rows, columns),) if are_diagonals else (rows, columns)
        if tuple(array.shape) != shape:
            raise ValueError(
                f"{caller}: sector {coupled} has shape {tuple(array.shape)}, but it must be {shape}."
            )
        matrix = backend.diagonal_matrix(array, rows, columns) if are_diagonals else array
        runs.append(matrix.reshape(-1))
    widest = reduce(backend.xp.promote_types, [run.dtype for run in runs])
    return backend.xp.concatenate([backend.cast(run, widest) for run in runs], -1)
