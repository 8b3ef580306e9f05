"""Finds out whether a device can run our kernels."""

from typing import NamedTuple

import torch

from torch_tensor0.ops._dynamo import constant_under_compile
from torch_tensor0.ops._errors import DeviceError, reraise_typed
from torch_tensor0.ops._library import native

DeviceLike = str | int | torch.device


class DeviceInfo(NamedTuple):
    """The description of a device that :func:`probe_device` returns.

    Attributes:
        name: The name of the processor or GPU.
        backend: ``"cpu"`` or ``"cuda"``.
        precisions: The floating-point types that its kernels have, as ``"f32"`` and ``"f64"``.
    """

    name: str
    backend: str
    precisions: tuple[str, ...]


@constant_under_compile
def _cuda_devices() -> tuple[int, int]:
    """The number of CUDA devices, and the index of the current one."""
    return (torch.cuda.device_count(), torch.cuda.current_device()) if torch.cuda.is_available() else (0, 0)


def resolve_device(device: DeviceLike) -> torch.device:
    """``device`` with its index filled in, once it is known to exist."""
    if not isinstance(device, str | int | torch.device):
        raise TypeError(f"device must be a string such as 'cuda:0' or a torch.device, got {device!r}.")
    name = f"cuda:{device}" if isinstance(device, int) else str(device)
    backend, colon, index = name.partition(":")
    if backend not in ("cpu", "cuda"):
        raise ValueError(f"device {name!r}: torch-tensor0 has no {backend!r} backend. Use 'cpu' or 'cuda'.")
    if colon and not index.isdecimal():
        raise ValueError(f"device {name!r} has no valid index. Write it like '{backend}:0'.")
    if backend == "cpu":
        return torch.device("cpu")
    if not native.WITH_CUDA:
        raise ValueError(
            f"device {name!r}: this build of torch-tensor0 has no CUDA kernels. "
            "Reinstall it with nvcc on the path and TENSOR0_CUDA=1."
        )
    count, current = _cuda_devices()
    if int(index or 0) >= count:
        remedy = "Choose one of them" if count else "Check the driver and that torch is a CUDA build"
        raise DeviceError(
            "unavailable",
            f"{name} is not available: torch sees {count} CUDA device(s). {remedy}, or use 'cpu'.",
        )
    return torch.device("cuda", int(index) if index else current)


def native_hardware(device: DeviceLike) -> native.Hardware:
    resolved = resolve_device(device)
    if resolved.type == "cpu":
        return native.cpu_hardware(torch.get_num_threads())
    try:
        return native.cuda_hardware(resolved.index)
    except RuntimeError as error:
        reraise_typed(error)


def probe_device(device: DeviceLike = "cpu") -> DeviceInfo:
    """Check that ``device`` can run our kernels, and describe it.

    Args:
        device: ``"cpu"``, a name such as ``"cuda:0"``, a ``torch.device``, or the index of a GPU.

    Raises:
        DeviceError: With ``kind == "unavailable"``, if the device is not there.
        ValueError: If the backend does not exist or is not in this build.

    Example:
        >>> from torch_tensor0 import probe_device
        >>> probe_device("cpu").precisions
        ('f32', 'f64')
    """
    properties = native_hardware(device).properties()
    return DeviceInfo(properties["name"], properties["backend"], ("f32", "f64"))
