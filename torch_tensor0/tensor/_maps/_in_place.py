"""The methods that overwrite a map's packed array, or a piece of it.

Each gives what its plain form gives. It computes that and copies it in, unless the array can be overwritten
as it is read. None is an ``operation``, so that Dynamo sees the write, and that the result is the map itself.
"""

from __future__ import annotations

from typing import Any, Self

import torch
from torch import Tensor

from torch_tensor0.ops._modes import is_differentiated, is_real_tensor, is_unrecorded, may_differentiate
from torch_tensor0.tensor._backends._backend import is_one
from torch_tensor0.tensor._backends._torch_backend import TORCH
from torch_tensor0.tensor._backends._torch_vectors import plus_multiple
from torch_tensor0.tensor._compiling import is_dynamo_reading, operation
from torch_tensor0.tensor._maps._block_vector import BlockVector, as_map
from torch_tensor0.tensor._maps._packed import data_of, kind_of, raw_mixing_of
from torch_tensor0.tensor._maps._pieces import (
    Piece,
    block_piece,
    broadcasts_to,
    fitted,
    replaced,
    subblock_piece,
)
from torch_tensor0.tensor._spaces._hom import require_same_space


def _can_stream(target: Tensor, source: Any) -> bool:
    """Whether ``source``, a number or an array, fits in ``target`` and can be read while that is written."""
    if isinstance(source, int):
        return source.bit_length() < 64
    if isinstance(source, (float, complex)):
        return isinstance(source, float) or target.is_complex()
    if not (
        isinstance(source, Tensor)
        and not may_differentiate((source,))
        and (source.dtype is target.dtype or not source.is_complex())
        and (source.shape == target.shape or source.ndim == 0)
        and source.device == target.device
        and source.is_contiguous()
    ):
        return False
    return not -source.nbytes < source.data_ptr() - target.data_ptr() < target.nbytes


def _check_autograd_allows(caller: str, tensor: BlockVector, *sources: BlockVector) -> None:
    target = data_of(tensor)
    if is_real_tensor(target) and target.requires_grad and target.is_leaf and torch.is_grad_enabled():
        raise RuntimeError(
            f"{caller}: the packed array is a leaf that requires a gradient. Write under "
            "torch.no_grad(), or make a new map."
        )
    # Other maps may share the array, and their mixings could not follow the write.
    mixings = [mixing for mixing in map(raw_mixing_of, (tensor, *sources)) if mixing is not None]
    if mixings and is_differentiated(mixings):
        raise ValueError(
            f"{caller}: a map that carries the derivative of equal singular values or eigenvalues cannot "
            "take part in a write. Use a method that gives a new map, such as add, scale or normalize."
        )


class WritableVector(BlockVector):
    """A map with in-place forms of its sums and multiples, and blocks that can be assigned."""

    def _is_plain_memory(self) -> bool:
        """Whether nothing traces or differentiates the packed array, which is one run of torch's memory."""
        if is_dynamo_reading() or self._backend is not TORCH or self._mixing is not None:
            return False
        return is_unrecorded((self._data,)) and self._data.is_contiguous()

    @operation
    def _values_to_write(self, caller: str, source: BlockVector) -> Tensor:
        """The array that makes this map equal to ``source``, once it is known that it may be written."""
        if self._backend is not TORCH:
            raise TypeError(
                f"{caller}: a {self._backend.name} array is immutable. Use a method that gives a new map, "
                "such as add, scale, normalize, copy or zero_like."
            )
        require_same_space(caller, self.space, as_map(caller, source, self).space)
        if self._kind == "TensorMap":
            source = source.to_tensor_map()
        elif kind_of(source) != self._kind:
            raise TypeError(
                f"{caller}: a {self._kind} cannot hold a {kind_of(source)}. Write to its to_tensor_map()."
            )
        target, values = self._data, data_of(source)
        if values.is_complex() and not target.is_complex():
            raise ValueError(
                f"{caller}: the result is {values.dtype}, and a map of {target.dtype} would lose its "
                "imaginary part. Write to its complex()."
            )
        if not broadcasts_to(values.shape, target.shape):
            raise ValueError(
                f"{caller}: the result has the batch {tuple(values.shape[:-1])}, but the map has "
                f"{tuple(target.shape[:-1])}. Make a new map."
            )
        _check_autograd_allows(caller, self, source)
        return values.clone()  # It may overlap the target.

    def _take(self, caller: str, source: BlockVector) -> Self:
        values = self._values_to_write(caller, source)
        self._data.copy_(values)
        return self

    def copy_(self, other: BlockVector) -> Self:
        """Overwrites this map with ``other``, a map of the same space on any device, and returns it."""
        if self._is_plain_memory() and self._is_like(other) and _can_stream(self._data, data_of(other)):
            self._data.copy_(data_of(other))
            return self
        return self._take("copy_", other)

    def zero_(self) -> Self:
        """Overwrites this map with zeros, and returns it."""
        if not self._is_plain_memory():
            return self._take("zero_", self.zero_like())
        self._data.zero_()
        return self

    def scale_(self, alpha: Any) -> Self:
        """Multiplies this map in place by ``alpha``, which is a number or a 0-d array, and returns it."""
        if self._is_plain_memory() and _can_stream(
            self._data, factor := self._number("scale_: alpha", alpha)
        ):
            self._data.mul_(factor)
            return self
        # Here and below, the copy is what autograd keeps for the backward pass.
        return self._take("scale_", self.copy().scale(alpha))

    def add_(self, other: BlockVector, alpha: Any = 1, beta: Any = 1) -> Self:
        """Overwrites this map with ``alpha * self + beta * other``, and returns it.

        As in :meth:`add`, and unlike in ``torch.Tensor.add_``, the factor of ``other`` is ``beta``.
        """
        if self._is_plain_memory() and self._is_like(other):
            data, term = self._data, data_of(other)
            own, theirs = self._number("add_: alpha", alpha), self._number("add_: beta", beta)
            if _can_stream(data, term) and _can_stream(data, own) and _can_stream(data, theirs):
                plus_multiple(data if is_one(own) else data.mul_(own), term, theirs, data)
                return self
        return self._take("add_", self.copy().add(other, alpha, beta))

    def normalize_(self, p: float = 2) -> Self:
        """Divides this map in place by its ``p``-norm, and returns it."""
        if not self._is_plain_memory():
            return self._take("normalize_", self.copy().normalize(p))
        return self._normalized("normalize_", p, WritableVector._divide_in_place)

    def _divide_in_place(self, divisor: Tensor) -> Self:
        self._data.div_(divisor if divisor.ndim == 0 else divisor[..., None])
        return self

    @operation
    def with_block(self, coupled: Any, values: Any) -> Any:
        """A new ``TensorMap``, which has ``values`` as the block of the sector ``coupled``.

        ``values`` broadcasts to the block's shape, and takes the map's dtype.
        """
        return replaced("with_block", self, block_piece("with_block", self.space, coupled), values)

    @operation
    def with_subblock(self, key: Any, values: Any) -> Any:
        """A new ``TensorMap``, which has ``values`` as its subblock ``key``.

        ``values`` broadcasts to the subblock's shape, and takes the map's dtype.
        """
        return replaced("with_subblock", self, subblock_piece(self.space, key), values)

    @operation
    def _piece_to_write(self, key: Any, values: Any, is_block: bool) -> tuple[Piece, Tensor]:
        """Where a block or subblock lies, and its new rectangle, once it is known that it may be written."""
        caller, plain = ("set_block_", "with_block") if is_block else ("t[key] = values", "with_subblock")
        if self._backend is not TORCH:
            raise TypeError(
                f"{caller}: a {self._backend.name} array is immutable. Use t = t.{plain}({key!r}, values)."
            )
        if self._kind != "TensorMap":
            raise TypeError(
                f"{caller}: a {self._kind} holds no full blocks. Write to diag()[label][:], or use {plain}."
            )
        piece = block_piece(caller, self.space, key) if is_block else subblock_piece(self.space, key)
        _check_autograd_allows(caller, self)
        return piece, fitted(caller, self, piece, values).clone()  # It may overlap the target.

    def _write_piece(self, key: Any, values: Any, is_block: bool) -> None:
        piece, rectangle = self._piece_to_write(key, values, is_block)
        piece.rows_in(self._data)[..., piece.left : piece.left + piece.width].copy_(rectangle)

    def set_block_(self, coupled: Any, values: Any) -> Self:
        """Overwrites the block ``coupled`` with ``values``, which broadcast, and returns the map."""
        self._write_piece(coupled, values, is_block=True)
        return self

    def __setitem__(self, key: Any, values: Any) -> None:
        self._write_piece(key, values, is_block=False)
