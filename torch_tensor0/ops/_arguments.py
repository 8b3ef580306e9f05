"""Conversions of what people pass, shared by both halves of the library."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

_DTYPE_ALIASES = {"f32": "float32", "f64": "float64"}


def as_int(name: str, value: Any) -> int:
    """``value`` as an int. A whole float such as ``1e6`` counts as one."""
    if isinstance(value, int | torch.SymInt) and not isinstance(value, bool):
        return value  # type: ignore[return-value]
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return int(value)
    if not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{name} must be an integer, got {value!r}.")


def as_int_within(name: str, value: Any, low: int, high: int) -> int:
    number = as_int(name, value)
    if not low <= number <= high:
        raise ValueError(f"{name} must be between {low} and {high}, got {number}.")
    return number


def as_dtype(value: Any) -> torch.dtype:
    """A torch dtype from itself, a NumPy dtype, or a name such as ``"float32"`` or ``"f32"``."""
    if isinstance(value, torch.dtype):
        return value
    try:
        name = value.removeprefix("torch.") if isinstance(value, str) else np.dtype(value).name
    except TypeError:
        name = ""
    dtype = getattr(torch, _DTYPE_ALIASES.get(name, name), None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"dtype {value!r} is not a dtype. Pass one such as torch.float32 or 'f64'.")
    return dtype


def constant(values: Sequence[float], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A short vector on ``device``, made without waiting for the device."""
    if device.type != "cuda":
        return torch.tensor(values, dtype=dtype, device=device)
    if values and (torch.compiler.is_compiling() or torch.cuda.is_current_stream_capturing()):
        # A graph cannot hold a copy from host memory that will be gone when it replays.
        return torch.stack([torch.full((), value, dtype=dtype, device=device) for value in values])
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)


def frozen(value: Any) -> Any:
    """Nested lists, ranges and arrays as tuples, which can be the key of a cache."""
    if type(value) is tuple:
        for item in value:
            if type(item) is not int:
                break
        else:
            return value
    elif not isinstance(value, (tuple, list)):
        if hasattr(value, "tolist"):
            return frozen(value.tolist())
        if value is None or isinstance(value, (str, set)) or not isinstance(value, Iterable):
            return value
    return tuple([item if type(item) is int else frozen(item) for item in value])


def is_inexact(tensor: torch.Tensor) -> bool:
    """Whether ``tensor`` holds floating-point or complex numbers, and so can have a derivative."""
    return tensor.is_floating_point() or tensor.is_complex()
