"""Runs torch code inside an XLA computation: on XLA's buffers, through DLPack, and on XLA's CUDA stream."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import jax
import torch
from jax.experimental.buffer_callback import buffer_callback
from torch import Tensor

from torch_tensor0.ops._arguments import as_dtype
from torch_tensor0.ops._device import resolve_device

# It takes the device and then tensors, which it must neither change nor keep.
TorchCode = Callable[..., Sequence[Tensor]]
_OFFER = torch.ops.tensor0._offer.default
_DLPACK_CPU = 1


@cache
def _cuda_stream(handle: int, index: int) -> torch.cuda.ExternalStream:
    return torch.cuda.ExternalStream(handle, resolve_device(index))


@contextmanager
def _with_subnormals() -> Iterator[None]:
    """Keep subnormal numbers, which XLA has its thread flush to zero while it computes.

    A worker that torch starts from that thread would inherit the mode, and keep it for the whole program.
    """
    was_flushing = sys.float_info.min / 2 == 0
    torch.set_flush_denormal(False)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)


def _shared(buffer: Any, device: torch.device) -> Tensor:
    if 0 in buffer.shape:  # It has no address.
        return torch.empty(buffer.shape, dtype=as_dtype(buffer.dtype), device=device)
    return torch.utils.dlpack.from_dlpack(buffer)


def _deliver(results: Sequence[Tensor], targets: list[Tensor]) -> None:
    """Copies the results that no operator wrote in place. One may lie in the target of another."""
    addresses = {target.data_ptr() for target in targets}
    strays = []
    for result, target in zip(results, targets, strict=True):
        if result.shape != target.shape:
            raise RuntimeError(
                f"A result has shape {tuple(result.shape)}, but {tuple(target.shape)} was traced."
            )
        if result.data_ptr() != target.data_ptr() or not result.is_contiguous():
            is_in_the_way = result.untyped_storage().data_ptr() in addresses
            strays.append((target, result.clone() if is_in_the_way else result))
    for target, result in strays:
        target.copy_(result)


def run_in_torch(
    code: TorchCode, results: Sequence[Any], *arrays: jax.Array, reused: int | None = None
) -> list[jax.Array]:
    """``code`` of ``arrays`` as a step of XLA's, with the shapes and dtypes of ``results``.

    Array number ``reused`` is also the first result, and may be changed.
    """

    def callback(context: Any, outputs: list[Any], *inputs: Any) -> None:
        kind, index = outputs[0].__dlpack_device__()
        cuda_stream = None if kind == _DLPACK_CPU else _cuda_stream(context.stream, index)
        device = torch.device("cpu") if cuda_stream is None else cuda_stream.device
        with _with_subnormals(), nullcontext() if cuda_stream is None else torch.cuda.stream(cuda_stream):
            targets, tensors = ([_shared(buffer, device) for buffer in group] for group in (outputs, inputs))
            if reused is not None and tensors[reused].data_ptr() != targets[0].data_ptr():
                # XLA forgets the alias when it shards a call.
                tensors[reused] = targets[0].copy_(tensors[reused])
            _OFFER(targets if reused is None else [])
            try:
                found = code(device, *tensors)
            finally:
                _OFFER([])
            _deliver(found, targets)

    shapes = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results]
    aliases = None if reused is None else {reused: 0}
    return buffer_callback(callback, shapes, input_output_aliases=aliases)(*arrays)
