"""Turns coefficients, in every form that people pass, into what the operators take."""

import numbers
from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from torch_tensor0.ops._arguments import constant, is_inexact
from torch_tensor0.ops._dtensor import is_dtensor
from torch_tensor0.ops._modes import is_real_tensor, transforms_active

Coefficient: TypeAlias = complex | Tensor
Coefficients: TypeAlias = Coefficient | np.ndarray | Sequence[Coefficient | None] | None

_PYTHON_REALS = (int, float)
_PYTHON_NUMBERS = frozenset({int, float, complex, bool, type(None)})


def number_dtype(storage: torch.dtype, is_complex: bool = False) -> torch.dtype:
    """The dtype that a Python number takes: the precision in which ``storage`` computes."""
    if storage in (torch.float64, torch.complex128):
        return torch.complex128 if is_complex else torch.float64
    return torch.complex64 if is_complex else torch.float32


def _beside(tensor: Tensor, storage: Any) -> Tensor:
    """``tensor`` as a replicated ``DTensor`` if ``storage`` is one, and otherwise as it is."""
    if type(storage) is Tensor or not is_dtensor(storage) or is_dtensor(tensor):
        return tensor
    return type(storage).from_local(tensor, storage.device_mesh)


def as_tensor(name: str, value: Any, storage: Tensor) -> Tensor:
    return _beside(_converted(name, value, storage), storage)


def _converted(name: str, value: Any, storage: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        # As elsewhere in torch, a 0-d tensor may stay on the host.
        return value.to(storage.device) if value.dim() == 0 and value.is_cpu and not storage.is_cpu else value
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.copy()).to(storage.device)
    if not isinstance(value, numbers.Complex):
        raise TypeError(f"{name} must be a number or a tensor, got {value!r}.")
    is_complex = not isinstance(value, numbers.Real)
    number = complex(value) if is_complex else float(value)  # type: ignore[arg-type]
    if is_complex or number_dtype(storage.dtype) == torch.float32:
        # Through the widest type, so that a number too large for the storage becomes inf and not an error.
        widest = torch.full((), number, dtype=number_dtype(torch.float64, is_complex), device=storage.device)
        return widest.to(number_dtype(storage.dtype, is_complex))
    return torch.full((), number, dtype=torch.float64, device=storage.device)


def tensor_or_number(name: str, value: Any, storage: Tensor) -> tuple[Tensor | None, float]:
    """A coefficient as the two arguments of the update operator, which takes a real number as it is."""
    if type(value) in _PYTHON_REALS or isinstance(value, numbers.Real):
        return None, float(value)
    return as_tensor(name, value, storage), 0.0


def has_record_axis(shape: Sequence[int], batch: Sequence[int], records: int) -> bool:
    """Whether a coefficient's last axis runs over the records. If it could be the batch's, it does."""
    return len(shape) > 0 and (shape[-1] == records or shape != batch)


def check_count(operation: str, count: int, records: int) -> None:
    if count != records:
        raise ValueError(
            f"{operation}: there are {count} coefficients for {records} records. Give one for each."
        )


def per_record(operation: str, value: Any, storage: Tensor, records: int) -> Tensor:
    """One tensor whose last axis runs over the records, or has length 1."""
    if not isinstance(value, (list, tuple)):
        tensor = as_tensor(f"{operation}: coefficients", value, storage)
        is_per_member = tensor.dim() > 0 and not has_record_axis(tensor.shape, storage.shape[:-1], records)
        return tensor.unsqueeze(-1) if is_per_member else tensor
    check_count(operation, len(value), records)
    if (
        is_real_tensor(storage)
        and not transforms_active()
        and (types := set(map(type, value))) <= _PYTHON_NUMBERS
    ):
        return _table(tuple(value), number_dtype(storage.dtype, complex in types), storage)
    return _stacked(operation, value, storage)


def _numbers(values: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    return constant([1 if value is None else value for value in values], dtype, device)


@lru_cache(maxsize=256)
def _cached_numbers(
    values: tuple[Any, ...], dtype: torch.dtype, device: torch.device, cuda_stream: int
) -> Tensor:
    with torch.inference_mode(False):
        return _numbers(values, dtype, device)


def _table(values: tuple[Any, ...], dtype: torch.dtype, storage: Tensor) -> Tensor:
    """A list of numbers as a tensor, which reaches the device of ``storage`` once for each CUDA stream.

    Only ``dtype`` tells the cache that the numbers are complex, since ``1 + 0j`` equals 1.
    """
    if storage.is_cpu:
        return _cached_numbers(values, dtype, storage.device, 0)
    if torch.cuda.is_current_stream_capturing():
        return _numbers(values, dtype, storage.device)
    cuda_stream = torch.cuda.current_stream(storage.device).cuda_stream
    return _cached_numbers(values, dtype, storage.device, cuda_stream)


def _stacked(operation: str, values: Sequence[Any], storage: Tensor) -> Tensor:
    if all(value is None or isinstance(value, (int, float, complex)) for value in values):
        dtype = number_dtype(storage.dtype, any(isinstance(value, complex) for value in values))
        return _beside(_numbers(values, dtype, storage.device), storage)
    batch, tensors = storage.shape[:-1], []
    for index, value in enumerate(values):
        tensor = as_tensor(f"{operation}: coefficient {index}", 1 if value is None else value, storage)
        if tensor.shape not in ((), (1,), batch):
            raise ValueError(
                f"{operation}: coefficient {index} has shape {tuple(tensor.shape)}. "
                f"Give it shape (), (1,) or the batch shape {tuple(batch)}."
            )
        if not is_inexact(tensor):
            tensor = tensor.to(number_dtype(storage.dtype))
        tensors.append(tensor.reshape(()) if tensor.shape == (1,) else tensor)
    dtype = reduce(torch.promote_types, [tensor.dtype for tensor in tensors])
    return torch.stack([tensor.to(dtype) for tensor in torch.broadcast_tensors(*tensors)], -1)
