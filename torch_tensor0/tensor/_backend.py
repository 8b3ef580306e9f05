"""What the tensors ask of an array library, beyond operators, slicing, ``reshape`` and ``conj``."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_tensor0 import stride
from torch_tensor0.ops._arguments import as_dtype
from torch_tensor0.ops._device import DeviceLike, resolve_device
from torch_tensor0.tensor._plans import Plan

_DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)


def as_array(values: Any, dtype: Any = None, device: DeviceLike | None = None) -> Tensor:
    """Integers take torch's default dtype."""
    wanted, place = (
        None if dtype is None else as_dtype(dtype),
        None if device is None else resolve_device(device),
    )
    array = torch.as_tensor(
        np.ascontiguousarray(values).reshape(values.shape) if isinstance(values, np.ndarray) else values,
        dtype=wanted,
        device=place,
    )
    if wanted is None and not (array.is_floating_point() or array.is_complex()):
        array = array.to(torch.get_default_dtype())
    if array.dtype not in _DTYPES:
        raise ValueError(
            f"A TensorMap holds float32, float64, complex64 or complex128, not {array.dtype}. Convert it."
        )
    return array


def filled(size: int, value: float, dtype: Any, device: DeviceLike | None) -> Tensor:
    return as_array(value, dtype, device).expand(size).clone()


def apply_plan(plan: Plan, data: Tensor) -> Tensor:
    return stride.accumulate(data, plan.layout, plan.coefficients)


def vdot(left: Tensor, right: Tensor) -> Tensor:
    dtype = torch.promote_types(left.dtype, right.dtype)
    return torch.vdot(left.to(dtype), right.to(dtype))


def vector_norm(data: Tensor, p: float) -> Tensor:
    """Its gradient at 0 is 0."""
    return torch.linalg.vector_norm(data, p if len(data) else 1)


def is_close(left: Tensor, right: Tensor, tolerance: float | None) -> bool:
    allowed = torch.finfo(left.dtype).eps ** 0.5 if tolerance is None else tolerance
    return torch.allclose(left, right, rtol=allowed, atol=allowed)
