"""New values for one piece of a map: a block, or the subblock of a pair of fusion trees."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from torch_tensor0.tensor._backends._backend import Array, Backend
from torch_tensor0.tensor._backends._torch_backend import TORCH
from torch_tensor0.tensor._compiling import portable
from torch_tensor0.tensor._maps._block_vector import BlockVector
from torch_tensor0.tensor._maps._packed import backend_of, data_of, mixing_of, with_arrays
from torch_tensor0.tensor._planning._structure import find_subblock, structure_of
from torch_tensor0.tensor._spaces._hom import HomSpace
from torch_tensor0.tensor._symmetry._sectors import as_label


@portable
class Piece(NamedTuple):
    """A rectangle in a packed array. It has the columns from ``left`` on of ``height`` rows of a block."""

    start: int  # Of the first of those rows.
    height: int
    row_length: int
    left: int
    width: int
    shape: tuple[int, ...]  # In which users see it.

    def rows_in(self, array: Array) -> Array:
        """The whole rows that the rectangle lies in. In torch they are a view."""
        run = array[..., self.start : self.start + self.height * self.row_length]
        return run.reshape((*array.shape[:-1], self.height, self.row_length))


def block_piece(caller: str, space: HomSpace, coupled: Any) -> Piece:
    blocks, label = structure_of(space).blocks, as_label(caller, space.sector_spec, coupled)
    if label not in blocks:
        raise KeyError(f"{caller}: there is no block {coupled!r}. The blocks are {tuple(blocks)}.")
    offset, rows, columns = blocks[label]
    return Piece(offset, rows, columns, 0, columns, (rows, columns))


def subblock_piece(space: HomSpace, key: Any) -> Piece:
    coupled, rows, columns, shape = find_subblock(space, key)
    block = structure_of(space).blocks[coupled]
    start = block.offset + rows.start * block.columns
    height, width = rows.stop - rows.start, columns.stop - columns.start
    return Piece(start, height, block.columns, columns.start, width, tuple(shape))


def broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(length in (1, wanted) for length, wanted in pairs)


def _as_array_like(caller: str, backend: Backend, values: Any, like: Array) -> Array:
    if backend is not TORCH:
        return backend.as_array(values, like.dtype)
    if isinstance(values, (int, float, *backend.symbolic_numbers)):
        number: Any = values  # As a float, it cannot overflow torch's integers.
        return backend.filled(1, 0.0, like)[0] + number * 1.0
    if not backend.is_array(values):
        given, values = values, np.asarray(values)  # Torch would read a list in single precision.
        if values.dtype.kind not in "biufc":
            raise TypeError(f"{caller}: the values must be numbers or an array, got {given!r}.")
    return backend.as_array(values, like.dtype, like.device)


def fitted(caller: str, tensor: BlockVector, piece: Piece, values: Any) -> Array:
    """A user's ``values`` as the rectangle of ``piece``, with the dtype, device and batch of ``tensor``."""
    backend, data = backend_of(tensor), data_of(tensor)
    array = _as_array_like(caller, backend, values, data)
    batch = tuple(data.shape[:-1])
    if not broadcasts_to(array.shape, shape := (*batch, *piece.shape)):
        raise ValueError(
            f"{caller}: the values have shape {tuple(array.shape)}, which does not broadcast to {shape}."
        )
    return backend.xp.broadcast_to(array, shape).reshape((*batch, piece.height, piece.width))


def replaced(caller: str, tensor: BlockVector, piece: Piece, values: Any) -> Any:
    """A new full map, which has ``values`` in ``piece`` and is ``tensor`` elsewhere."""
    full, backend = tensor.to_tensor_map(), backend_of(tensor)
    xp = backend.xp

    def spliced(array: Array, rectangle: Array) -> Array:
        rows = piece.rows_in(array)
        rows = xp.concatenate([rows[..., : piece.left], rectangle, rows[..., piece.left + piece.width :]], -1)
        stop = piece.start + piece.height * piece.row_length
        return backend.packed([array[..., : piece.start], rows, array[..., stop:]], array)

    rectangle, mixing = fitted(caller, full, piece, values), mixing_of(full)
    if mixing is not None:
        mixing = spliced(mixing, xp.zeros_like(rectangle, dtype=mixing.dtype))
    return with_arrays(full, backend, spliced(data_of(full), rectangle), mixing)
