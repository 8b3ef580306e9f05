"""Finds out whether a device can run our kernels."""

import os
from typing import NamedTuple

import torch

from torch_tensor0.ops._dynamo import constant_under_compile
from torch_tensor0.ops._errors import DeviceError, typed_errors
from torch_tensor0.ops._library import native

DeviceLike = str | int | torch.device


class DeviceInfo(NamedTuple):
    """The description of a device that :func:`probe_device` returns.

    Attributes:
        name: The name of the processor or GPU.
        backend: ``"cpu"`` or ``"cuda"``.
        precisions: The floating-point types that its kernels have, as ``"f32"`` and ``"f64"``.
        ordinal: The index of a GPU, such as 1 for ``"cuda:1"``. None for the CPU.
    """

    name: str
    backend: str
    precisions: tuple[str, ...]
    ordinal: int | None = None


@constant_under_compile
def _cuda_devices() -> tuple[int, int]:
    """The number of CUDA devices, and the index of the current one."""
    return (torch.cuda.device_count(), torch.cuda.current_device()) if torch.cuda.is_available() else (0, 0)


def resolve_device(device: DeviceLike, origin: str = "device") -> torch.device:
    """``device`` with its index filled in, once it is known to exist. Errors call it ``origin``."""
    if not isinstance(device, str | int | torch.device):
        raise TypeError(f"device must be a string such as 'cuda:0' or a torch.device, got {device!r}.")
    name = f"cuda:{device}" if isinstance(device, int) else str(device)
    backend, colon, index = name.partition(":")
    if backend not in ("cpu", "cuda"):
        raise ValueError(f"{origin} {name!r}: torch-tensor0 has no {backend!r} backend. Use 'cpu' or 'cuda'.")
    if colon and not index.isdecimal():
        raise ValueError(f"{origin} {name!r} has no valid index. Write it like '{backend}:0'.")
    if backend == "cpu":
        return torch.device("cpu")
    if not native.WITH_CUDA:
        raise ValueError(
            f"{origin} {name!r}: this build of torch-tensor0 has no CUDA kernels. "
            "Install a wheel, or build it with nvcc on the path and TENSOR0_CUDA=1."
        )
    count, current = _cuda_devices()
    if int(index or 0) >= count:
        remedy = "Choose one of them" if count else "Check the driver and that torch is a CUDA build"
        raise DeviceError(
            "unavailable",
            f"{origin} {name} is not available: torch sees {count} CUDA device(s). {remedy}, or use 'cpu'.",
        )
    return torch.device("cuda", int(index) if index else current)


@constant_under_compile
def _device_setting() -> str:
    return os.environ.get("TENSOR0_DEVICE", "")


def default_device() -> torch.device:
    """The device of a process that nothing else places: ``TENSOR0_DEVICE``, or else torch's default."""
    setting = _device_setting()
    return resolve_device(setting, "TENSOR0_DEVICE") if setting else resolve_device(torch.empty(0).device)


def native_hardware(device: DeviceLike) -> native.Hardware:
    resolved = resolve_device(device)
    if resolved.type == "cpu":
        return native.cpu_hardware(torch.get_num_threads())
    with typed_errors():
        return native.cuda_hardware(resolved.index)


def probe_device(device: DeviceLike = "cpu") -> DeviceInfo:
    """Check that ``device`` can run the kernels of this build, and describe it.

    Args:
        device: ``"cpu"``, a name such as ``"cuda:0"``, a ``torch.device``, or the index of a GPU.

    Returns:
        The device's name, backend, precisions and ordinal.

    Raises:
        DeviceError: With ``kind == "unavailable"``, if the device is not there, its driver is too old, or
            this build has no code for it. The message says what to do.
        ValueError: If the backend does not exist or is not in this build.

    Example:
        >>> from torch_tensor0 import probe_device
        >>> probe_device("cpu").precisions
        ('f32', 'f64')
    """
    resolved = resolve_device(device)
    name = native_hardware(resolved).properties()["name"]
    if resolved.type == "cuda":
        with typed_errors(), torch.cuda.device(resolved):
            native.require_cuda_kernels(resolved.index)
    return DeviceInfo(name, resolved.type, ("f32", "f64"), resolved.index)
